"""Coefficients that change in t between the nodes of a first grid, and long horizons."""

import math

import numpy as np
import pytest
import tensorflow as tf
from scipy.integrate import quad
from scipy.linalg import expm
from scipy.stats import norm

import highdim_tf as hd
from highdim_tf._estimation.point import PointEstimator
from tests.support import BUMP, assert_right, growing_bump, norm2, solve, solve_loosely

SEASONAL_NOISE = hd.PIDEProblem(
    norm2, sigma=lambda t: 1 + 0.5 * tf.sin(2 * math.pi * t), x0=[1] * 3, tspan=(0, 8)
)


def growth(rate, horizon=1, **options):
    return hd.PIDEProblem(1, lambda t, u: rate(t) * u, 0, 1, [0], (0, horizon), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "horizon", "integral"),
    [
        (lambda t: 0.5 * tf.cos(2 * math.pi * t), 8, 0),
        (lambda t: t / 30 + 0.005 * tf.cos(2 * math.pi * t), 8, 32 / 30),
        (lambda t: 10 * tf.exp(-(((t - 0.31) / 0.01) ** 2)), 1, 0.1 * math.sqrt(math.pi)),
    ],
    ids=["season", "ripple on a trend", "pulse"],
)
def test_changes_between_nodes_are_detected(rate, horizon, integral):
    assert_right(solve(growth(rate, horizon), rtol=1e-2), math.exp(integral), 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [hd.DeepSplitting(), hd.DeepBSDE(), hd.MultilevelPicard()])
def test_every_solver_resolves_a_periodic_sigma(solver):
    assert_right(solve(SEASONAL_NOISE, solver, rtol=2e-2), 30, 2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 0.01, 0.1])
def test_periodicity_in_a_deterministic_coordinate_is_detected(noise):
    def f(x, u):
        return 0.5 * tf.cos(2 * math.pi * x[..., 0]) * u

    problem = hd.PIDEProblem(1, f, [1, 0], [noise, 1], [0, 0], (0, 8))
    # u is periodic in the first coordinate, and its Fourier coefficients obey a linear ODE.
    waves = 2j * math.pi * np.arange(-12, 13)
    generator = np.diag(waves + (noise * waves) ** 2 / 2) + (np.eye(25, k=1) + np.eye(25, k=-1)) / 4
    assert_right(solve(problem, rtol=1e-2), expm(8 * generator)[:, 12].sum().real, 1e-2)


@pytest.mark.slow
def test_narrow_source_crossed_between_nodes_is_detected():
    def f(x, u):
        return -10 * tf.exp(-(((x[..., 0] - 0.62) / 0.02) ** 2)) * u

    problem = hd.PIDEProblem(1, f, 2, 0, [0], (0, 1))
    assert_right(solve(problem, rtol=1e-2), math.exp(-0.1 * math.sqrt(math.pi)), 1e-2)


@pytest.mark.parametrize("by_gradient", [False, True])
@pytest.mark.parametrize("age", [0, 60])
@pytest.mark.slow
def test_rate_that_jumps_at_an_age_takes_few_steps(age, by_gradient):
    def f(x, u, grad_u):
        at_risk = (x[..., 0] > age + 2.8) & (x[..., 0] < age + 3.4)
        return by_gradient * grad_u[..., 0] - 0.8 * tf.cast(at_risk, u.dtype) * u

    problem = hd.PIDEProblem(1, f, [1 - by_gradient, 0], [0, 1], [age, 0], (0, 10), terminal=True)
    solution = solve(problem, rtol=2e-3)
    assert_right(solution, math.exp(-0.48), 2e-3)
    assert len(solution.ts) < 100


def test_threshold_crossed_at_random_times_is_left_to_sampling():
    def f(x):
        return tf.cast(x[..., 0] > 0.6, x.dtype)

    problem = hd.PIDEProblem(1, f, lambda x: [x[..., 1], 0], [0, 0.5], [0, 1], (0, 1))
    solution = solve(problem, rtol=3e-3)
    assert_right(solution, 1 + quad(lambda t: norm.cdf(t, 0.6, t**1.5 / 12**0.5), 0, 1)[0], 3e-3)
    assert len(solution.ts) < 40


@pytest.mark.parametrize("knot", np.random.default_rng(0).uniform(0.1, 0.9, 5).round(3))
@pytest.mark.slow
def test_bound_holds_for_a_rate_with_a_kink_in_t(knot):
    solution = solve(growth(lambda t: 3 * tf.abs(t - knot)), rtol=2e-3)
    assert abs(solution.value - math.exp(1.5 * (knot**2 + (1 - knot) ** 2))) <= solution.error


def test_dt_that_aliases_a_periodic_coefficient_is_reported():
    with pytest.warns(hd.ConvergenceWarning, match="lower dt"):
        solution = solve(SEASONAL_NOISE, dt=4, rtol=1e-2)
    assert abs(solution.value - 30) < solution.error


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_jumps_in_t_become_breakpoints(dtype, terminal):
    problem = growth(lambda t: 2 * tf.cast((t > 0.28) & (t < 0.33), dtype), terminal=terminal)
    solution = solve(problem, rtol=1e-5, dtype=dtype)
    assert solution.value == pytest.approx(math.exp(0.1), rel=20 * float(np.finfo(dtype).eps))
    assert len(solution.ts) < 20
    assert all(np.abs(solution.ts - t).min() < 1e-6 for t in (0.28, 0.33))


@pytest.mark.slow
def test_selection_and_mutation_run_to_equilibrium(monkeypatch):
    monkeypatch.setattr("highdim_tf._runtime.job.DEFAULT_WORK", 3)
    problem = hd.PIDEProblem(
        g=lambda x: tf.exp(-norm2(x) / 0.2) / (0.2 * math.pi) ** 2.5,
        f=lambda x, u: u * (2 - norm2(x)),
        sigma=math.sqrt(0.02),
        x0=[0] * 5,
        tspan=(0, 8),
        integral=hd.Integral(lambda u, u_y: -u * u_y, hd.NormalSampling(0.3)),
    )
    # g has the stationary variance 0.1, and the mass settles at 2 - 5 * 0.1.
    expected = 1.5 / (0.2 * math.pi) ** 2.5
    assert solve_loosely(problem, atol=10).value == pytest.approx(expected, rel=0.2)


def test_late_divergent_path_triggers_time_step_refinement(monkeypatch):
    batch = PointEstimator._run_batch

    def corrupted(self, count):
        actual = batch(self, count)
        actual["moments"][1:] *= np.nan if self.batch_count and len(self.model.nodes) == 9 else 1
        return actual

    monkeypatch.setattr(PointEstimator, "_run_batch", corrupted)
    solution = solve(growing_bump(), rtol=3e-4)
    assert_right(solution, BUMP, 3e-4)
    assert len(solution.ts) > 30
