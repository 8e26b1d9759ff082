"""The answer depends on data that ordinary paths do not reach."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import stats

import highdim_tf as hd
from highdim_tf._equation.determinism import is_deterministic
from highdim_tf._equation.equation import Equation
from highdim_tf._runtime import job
from tests.support import assert_right, norm2, slow, solve, solve_loosely

tfd = tfp.distributions


def build_heat_problem(g, dim=3, **changes):
    return hd.PIDEProblem(g, **{"sigma": 1, "x0": [0] * dim, "tspan": (0, 1)} | changes)


def build_indicator(radius):
    return lambda x: tf.cast(norm2(x - 1) < radius**2, x.dtype)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"g": 2}, True),
        ({"g": lambda x: tf.ones_like(x[..., 1]) + 0 * norm2(x)}, True),
        ({"g": lambda x: tf.exp(x[..., 0]) * x[..., 2]}, True),
        ({"g": lambda x: tf.unstack(x, axis=-1)[2] ** 2}, True),
        ({"g": lambda x: tf.cast(x[..., 1] > 1e9, x.dtype)}, False),
        ({"g": norm2}, False),
        ({"g": 2, "f": lambda x, u: tf.nn.relu(x[..., 1] - 99) * u}, False),
        ({"g": 2, "dirichlet": hd.Dirichlet(hd.Ball(0, 99))}, False),
    ],
)
def test_graph_analysis_proves_independence_of_a_random_coordinate(changes, expected):
    equation = Equation(build_heat_problem(**changes), "float32")
    assert is_deterministic(equation, np.array([False, True, False])) == expected


def test_payoff_that_needs_six_jumps_matches_reference():
    problem = build_heat_problem(
        lambda x: tf.nn.relu(x[..., 0] - 5.5),
        1,
        sigma=0.01,
        jumps=hd.Jumps(0.3, tfd.Normal(1, 0.01)),
    )
    counts = np.arange(6, 30)
    assert_right(solve(problem, rtol=1e-2), stats.poisson.pmf(counts, 0.3) @ (counts - 5.5), 1e-2)


def test_small_support_matches_reference():
    solution = solve(build_heat_problem(build_indicator(0.05)), rtol=5e-2)
    assert_right(solution, stats.ncx2.cdf(0.05**2, 3, 3), 5e-2)


def test_support_that_no_search_finds_gives_no_bound():
    with pytest.warns(hd.ConvergenceWarning, match="every sampled path gave the value 0"):
        solution = solve(build_heat_problem(build_indicator(1e-4)), atol=1e-3)
    assert solution.error == np.inf


def test_distant_threshold_meets_an_absolute_tolerance():
    problem = build_heat_problem(lambda x: tf.cast(x[..., 0] > 20, x.dtype), 1)
    assert abs(solve(problem, atol=1e-4).value) < 1e-80


@pytest.mark.parametrize("widths_behind", [1, *slow(5)])
@pytest.mark.slow
def test_bistable_front_from_beyond_the_paths_is_in_the_bound(widths_behind):
    rate, diffusivity, span = 40, 0.02, 4
    speed, width = 0.6 * (rate * diffusivity / 2) ** 0.5, (2 * diffusivity / rate) ** 0.5
    problem = hd.PIDEProblem(
        lambda x: 1 + tf.sigmoid(-x[..., 0] / width),
        lambda u: rate * (u - 1) * (2 - u) * (u - 1.2),
        sigma=(2 * diffusivity) ** 0.5,
        x0=[speed * span - widths_behind * width],
        tspan=(0, span),
    )
    solution = solve_loosely(problem, rtol=1e-2)
    assert abs(solution.value - 1 - 1 / (1 + np.exp(-widths_behind))) <= solution.error < 2


def build_langevin_density(end_time):
    """The density of dy = v dt, dv = -(y + v) dt + dW."""
    return hd.PIDEProblem(
        lambda x: tf.exp(-2 * norm2(x - [1.0, 0.0])) * 2 / np.pi,
        lambda u: u,
        lambda x: [-x[..., 1], x[..., 0] + x[..., 1]],
        [0, 1],
        [0.3, -0.2],
        (0, end_time),
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 4])
def test_stationary_density_is_not_reported_as_zero(seed):
    with pytest.warns(hd.ConvergenceWarning, match="DensityProblem"):
        solution = solve(build_langevin_density(np.inf), rtol=1e-2, seed=seed)
    assert solution.error == np.inf
    assert solution.value == pytest.approx(np.exp(-0.13) / np.pi, 0.2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_tail_of_a_density_that_real_paths_miss_does_not_meet_atol(monkeypatch, seed):
    """The drift expands the paths 400-fold, and the density is stationary to 0.5%."""
    monkeypatch.setattr(job, "DEFAULT_WORK", 10)
    problem = build_langevin_density(12)
    solution = solve_loosely(problem, rtol=1e-2, atol=1e-3, seed=seed)
    assert abs(solution.value - np.exp(-0.13) / np.pi) < solution.error


@pytest.mark.slow
def test_solution_without_a_bound_is_saved_and_evaluated(tmp_path):
    problem = build_heat_problem(build_indicator(1e-4))
    solution = solve_loosely(problem, atol=1e-3)
    solution.save(tmp_path / "unbounded.hdtf")
    loaded = hd.load(tmp_path / "unbounded.hdtf")
    loaded.summary()
    assert loaded.error == np.inf and not loaded.converged and loaded(1, [0, 0, 0]) == 0
    with pytest.warns(hd.ConvergenceWarning, match="every sampled path gave one value"):
        assert hd.estimate(problem, solution, atol=1e-3, seed=0).error == np.inf
