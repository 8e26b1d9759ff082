"""Fronts that grow from data with zeros, where any error of the model starts a front of its own."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.integrate import solve_ivp

import highdim_tf as hd
from highdim_tf._runtime import job
from highdim_tf._solvers import adaptive_solver
from tests.support import assert_right, relative_rms, slow, solve, solve_loosely

GRID, SPACING = np.linspace(-50, 50, 2001, retstep=True)
SHAPES = {
    "bump": (lambda y: tf.nn.relu(1 - y**2), np.maximum(1 - GRID**2, 0)),
    "step": (lambda y: tf.cast(y < 0, y.dtype), np.clip(0.5 - GRID / SPACING, 0, 1)),
}


def build_invasion(shape, span, dim=1, **location):
    """Return Fisher-KPP along the diagonal, and u(t, y) from finite differences."""
    compute_g, initial = SHAPES[shape]

    def compute_rate(_, u):
        return np.diff(np.r_[u[0], u, u[-1]], 2) / SPACING**2 / 2 + u * (1 - u)

    def evaluate_reference(t, y):
        u = solve_ivp(compute_rate, (0, t), initial, t_eval=[t], rtol=1e-7, atol=1e-18).y[:, 0]
        return np.interp(y, GRID, u)

    problem = hd.PIDEProblem(
        lambda x: compute_g(tf.reduce_sum(x, -1) / dim**0.5),
        lambda u: u * (1 - u),
        sigma=1,
        tspan=(0, span),
        **location,
    )
    return problem, evaluate_reference


@pytest.mark.parametrize("dim", [1, *slow(5)])
def test_value_in_the_front_matches_finite_differences(dim):
    problem, evaluate_reference = build_invasion("bump", 8, dim, x0=[8.5 / dim**0.5] * dim)
    solution = solve(problem, rtol=3e-2)
    assert "Poisson regression" in [decision.choice for decision in solution.stats.decisions]
    assert_right(solution, evaluate_reference(8, 8.5), 3e-2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_later_evaluations_and_a_warm_start_keep_the_tail(dtype):
    problem, evaluate_reference = build_invasion("bump", 8, x0=[8.5])
    solution, y = solve(problem, rtol=3e-2, dtype=dtype), np.linspace(5, 12, 50)
    assert relative_rms(solution(6, y[:, None]), evaluate_reference(6, y)) < 0.1
    again = solve(problem, rtol=2e-2, dtype=dtype, initial=solution)
    assert "cold start" not in [decision.choice for decision in again.stats.decisions]
    assert_right(again, evaluate_reference(8, 8.5), 2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_region_that_reaches_past_the_front_converges(seed, tmp_path):
    region, y = hd.UniformSampling([-2], [18.9]), np.linspace(-2, 18.9, 500)
    problem, evaluate_reference = build_invasion("bump", 10, x0_sample=region)
    solution = solve(problem, rtol=1e-2, seed=seed)
    actual = solution(10, y[:, None])
    assert relative_rms(actual, evaluate_reference(10, y)) < solution.region_error <= 1e-2
    assert actual.min() >= 0
    assert relative_rms(solution(0.15, y[:, None]), evaluate_reference(0.15, y)) < 0.05
    solution.save(tmp_path / "front.hdtf")
    np.testing.assert_array_equal(hd.load(tmp_path / "front.hdtf")(10, y[:, None]), actual)


@pytest.mark.slow
def test_long_span_from_a_step_is_within_its_bound(monkeypatch):
    monkeypatch.setattr(job, "DEFAULT_WORK", 10)
    problem, evaluate_reference = build_invasion("step", 20, x0=[24])
    solution = solve_loosely(problem, rtol=1e-2)
    assert abs(solution.value - evaluate_reference(20, 24)) < solution.error < 0.05


def test_errors_of_least_squares_that_grow_to_saturation_are_in_the_bound(monkeypatch):
    """That model is 1 everywhere, where the equation is stable and its residual is tiny."""
    monkeypatch.setattr(job, "DEFAULT_WORK", 1.5)
    monkeypatch.setattr(adaptive_solver, "detect_growth_from_zero", lambda job: None)
    problem, evaluate_reference = build_invasion("step", 20, x0=[24])
    with pytest.warns(hd.ConvergenceWarning):
        solution = solve(problem, rtol=1e-2)
    assert 0.5 < solution.value - evaluate_reference(20, 24) < solution.error
