"""`covers` where paths form separate clusters."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import highdim_tf as hd
from tests.support import slow, solve_loosely

tfd = tfp.distributions


def solve_cosine(**arguments):
    defaults = {"sigma": 0.3, "x0": [0], "tspan": (0, 1), "terminal": True}
    problem = hd.PIDEProblem(lambda x: 2 + tf.cos(2 * x[..., 0]), **defaults | arguments)
    return solve_loosely(problem, rtol=0.3)


@pytest.mark.parametrize("is_saved", [False, *slow(True)])
@pytest.mark.slow
def test_gaps_between_jumps_are_not_covered(is_saved, tmp_path):
    solution = solve_cosine(jumps=hd.Jumps(1.0, tfd.Deterministic(10.0)))
    if is_saved:
        solution.save(tmp_path / "jumps.hdtf")
        solution = hd.load(tmp_path / "jumps.hdtf")
    rng = np.random.default_rng(0)
    visited = 10 * rng.poisson(0.5, 2000) + 0.3 * rng.normal(0, 0.5**0.5, 2000)
    assert solution.covers(0.5, visited).mean() > 0.99
    assert not solution.covers(0.5, [3, 5, 7, 15, 25, 65]).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "covered", "uncovered"),
    [
        (
            {"x0": [0, 0], "jumps": hd.Jumps(1.0, tfd.Deterministic([10.0, 10.0]))},
            [[0, 0], [10, 10]],
            [[5, 5], [10, 0], [0, 10]],
        ),
        ({"events": [hd.Event([0.25], move=lambda x: x + 10)]}, [[10]], [[5]]),
        (
            {
                "x0": None,
                "x0_sample": tfd.MixtureSameFamily(
                    tfd.Categorical([0.0, 0.0]), tfd.MultivariateNormalDiag([[-5.0], [5.0]], [0.3])
                ),
            },
            [[-5], [5]],
            [[0]],
        ),
        (
            {"integral": hd.Expectation(lambda u_y: u_y, hd.UniformSampling(9, 10))},
            [[0], [9.5]],
            [[5]],
        ),
        # A deterministic coordinate passes the values between its nodes.
        (
            {
                "x0": [0, 0],
                "mu": [0, 50],
                "sigma": [0.3, 0],
                "jumps": hd.Jumps(1.0, tfd.Normal(0.0, [0.3, 1e-9])),
            },
            [[0, 20 + k / 3] for k in range(12)],
            [[0, 200]],
        ),
    ],
    ids=["diagonal jumps", "event", "two modes", "distant draws", "age"],
)
def test_clusters_from_other_sources_are_detected(arguments, covered, uncovered):
    solution = solve_cosine(**arguments)
    assert solution.covers(0.5, covered).all()
    assert not solution.covers(0.5, uncovered).any()
