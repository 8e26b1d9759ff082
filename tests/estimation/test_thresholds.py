"""Exercise at the start, and rates that switch on at a threshold."""

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from benchmarks.suite import classical, further
from tests.support import assert_right, option, solve

DATES = np.linspace(0, 1, 5)


def put(x):
    return tf.nn.relu(100 - x[..., 0])


def build_bermudan_put(spot):
    later = classical.binomial_tree(
        lambda s: np.maximum(100 - s, 0), spot, 1, 0.2, 0.05, exercise_times=DATES[1:]
    )
    return max(later, 100 - spot)


@pytest.mark.slow
@pytest.mark.parametrize("terminal", [True, False])
@pytest.mark.parametrize("spot", [70, 90])
def test_exercise_date_at_the_start_matches_reference(spot, terminal):
    problem = option(put, spot, obstacle=put, exercise_times=DATES, terminal=terminal)
    solution, t = solve(problem, rtol=3e-3), 0 if terminal else 1
    assert_right(solution, build_bermudan_put(spot), 3e-3)
    assert solution(t) == pytest.approx(solution.value, rel=1e-5)
    assert solution.exercise(t) == (spot == 70)


def test_exercise_date_at_the_start_of_a_region_matches_reference():
    problem = option(put, 90, obstacle=put, exercise_times=DATES)
    solution = solve(problem.replace(x0_sample=hd.UniformSampling(70, 110)), rtol=1e-2)
    assert_right(solution, build_bermudan_put(90), 1e-2)
    spots = [72, 90, 105]
    np.testing.assert_allclose(solution(0, spots), list(map(build_bermudan_put, spots)), atol=0.15)


def test_smooth_stiff_reaction_is_not_classified_as_a_threshold():
    case = further.radiative_balance()
    assert solve(case.problem(), rtol=3e-3).value == pytest.approx(case.truth(), rel=2e-3)


@pytest.mark.parametrize(("rate", "expected"), [(1e2, 8.158), (1e3, 7.883)])
def test_steep_killing_rate_behind_a_threshold_matches_reference(rate, expected):
    """The references are by finite differences. Without the killing the call is worth 9.41."""

    def f(x, u):
        return -(0.03 + rate * tf.cast(x[..., 0] < 90, u.dtype)) * u

    problem = option(lambda x: tf.nn.relu(x[..., 0] - 100), interest=0.03).replace(f=f)
    for seed in range(2):
        solution = solve(problem, rtol=5e-2, seed=seed)
        assert abs(solution.value - expected) < solution.error
