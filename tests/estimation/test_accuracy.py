"""Orders of convergence, and error bounds that hold."""

import math

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import logsumexp
from scipy.stats import chi2, norm

import highdim_tf as hd
from benchmarks.suite import further, tuning
from tests.support import (
    BUMP,
    assert_right,
    growing_bump,
    norm2,
    ones,
    regulator,
    relative_rms,
    slow,
    solve,
    solve_loosely,
)

BOX = hd.UniformSampling(0, 1)
ORDER_CASES = {
    "non-local": (
        hd.PIDEProblem(
            lambda x: 2 * ones(x),
            sigma=0.1,
            x0=[0.5],
            tspan=(0, 1),
            integral=hd.Integral(lambda u_y: -(u_y**2) / 2, BOX),
        ),
        1.0,
    ),
    "gradient": (
        hd.PIDEProblem(norm2, lambda grad_u: -norm2(grad_u), 0, 2**0.5, [0] * 5, (0, 0.5)),
        2.5 * math.log(3),
    ),
    "time-dependent": (
        hd.PIDEProblem(
            lambda x: x[..., 0],
            lambda t, u: tf.exp(t) * u,
            lambda t: t**2,
            lambda t: t / 9,
            [1],
            (0, 1),
        ),
        4 / 3 * math.exp(math.e - 1),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", ORDER_CASES)
def test_convergence_order_in_dt_matches_theory(name, order):
    problem, expected = ORDER_CASES[name]
    steps = problem.tspan[1] / np.array([4, 8, 16])
    solutions = [
        solve_loosely(problem, hd.DeepSplitting(order=order), dt=dt, rtol=2e-4) for dt in steps
    ]
    errors = np.array([abs(solution.value - expected) for solution in solutions])
    assert np.polyfit(np.log(steps), np.log(errors), 1)[0] == pytest.approx(order, abs=0.3)
    error_bounds = np.array([solution.error for solution in solutions])
    assert (errors <= error_bounds).all()
    assert error_bounds[0] < 3 * errors[0]


def test_order_one_is_the_explicit_scheme_of_the_papers():
    problem = hd.PIDEProblem(ones, lambda u: u, 0, 0.1, [0], (0, 1))
    with pytest.warns(hd.ConvergenceWarning, match="time_step.*lower dt"):
        solution = solve(problem, hd.DeepSplitting(order=1), dt=0.1)
    assert solution.value == pytest.approx(1.1**10, rel=1e-5)
    assert not solution.converged
    assert solution.error > math.e - 1.1**10


@pytest.mark.slow
def test_error_bounds_have_nominal_coverage_and_are_tight():
    solutions = [solve(growing_bump(), rtol=1e-2, seed=seed) for seed in range(40)]
    errors = np.array([solution.value - BUMP for solution in solutions])
    error_bounds = np.array([solution.error for solution in solutions])
    assert (np.abs(errors) <= error_bounds).sum() >= 36
    assert np.median(error_bounds) < 4 * np.sqrt(np.mean(errors**2))
    assert solutions[0].error == pytest.approx(sum(vars(solutions[0].error_parts).values()))


@pytest.mark.parametrize("case", (*further.CASES, *slow(*tuning.CASES)), ids=lambda case: case.name)
@pytest.mark.slow
def test_calibration_equation_matches_reference(case):
    assert_right(solve(case.problem(), rtol=3e-2), case.truth(), 3.2e-2)


@pytest.mark.parametrize(
    ("size", "offset", "lengths", "duration"),
    [(1e6, 0, 1, 1), (1e-6, 0, 1, 10), (1, 100, 1, 0.01), (1, 0.01, [1e-3, 1, 1e3], 1)],
)
@pytest.mark.slow
def test_solution_is_invariant_under_change_of_units(size, offset, lengths, duration):
    lengths = np.broadcast_to(lengths, 3).astype(float)
    problem = hd.PIDEProblem(
        g=lambda x: size * tf.exp(-norm2((x - offset) / lengths) / 2),
        f=lambda u: 0.5 * u / duration,
        sigma=0.5 * lengths / math.sqrt(duration),
        x0=offset + 0.3 * lengths,
        tspan=(0, duration),
    )
    assert_right(solve(problem), size * BUMP)


def test_float64_reaches_what_float32_cannot():
    problem = hd.PIDEProblem(lambda x: 1e4 + norm2(x), sigma=1, x0=[0, 0], tspan=(0, 1))
    with pytest.warns(hd.ConvergenceWarning, match="float64"):
        solve(problem, rtol=1e-7)
    solution = solve(problem, rtol=1e-7, dtype="float64")
    assert_right(solution, 1e4 + 2, 1e-7)
    assert solution(0.5, [0, 0]).dtype == np.float64


def test_zero_value_warning_suggests_atol():
    problem = growing_bump(g=lambda x: tf.sin(x[..., 0]), f=lambda u: -(u**3), x0=[0] * 3)
    with pytest.warns(hd.ConvergenceWarning, match="atol"):
        solution = solve(problem)
    assert abs(solution.value) < 1.6 * solution.error < 1e-3
    assert solve(problem, atol=1e-3).converged


def test_max_seconds_returns_the_best_answer_so_far():
    with pytest.warns(hd.ConvergenceWarning, match="max_seconds"):
        solution = solve(growing_bump(), rtol=3e-6, max_seconds=1)
    assert not solution.converged
    assert_right(solution, BUMP, 1e-2)


@pytest.mark.parametrize("options", [{}, {"dt": 0.1}, {"dt": 0.5}], ids=str)
@pytest.mark.slow
def test_blow_up_raises(options):
    with pytest.raises(hd.DivergenceError, match="tspan"):
        solve(hd.PIDEProblem(ones, lambda u: u**2, 0, 0.1, [0], (0, 1.5)), **options)


@pytest.mark.slow
def test_very_strong_gradient_term_is_bounded_or_reported():
    squares = np.geomspace(1e-4, 400, 100_001)
    exponent = chi2.logpdf(squares, 100) - 50 * np.log(0.5 + squares)
    expected = -logsumexp(exponent, b=np.gradient(squares)) / 50
    problem = hd.problems.hjb().replace(f=lambda grad_u: -50 * norm2(grad_u))
    assert_right(solve(problem, rtol=1e-2), expected, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("coupled_by", ["drift", "control"])
def test_coupled_linear_quadratic_control_matches_reference(coupled_by):
    problem, p, c = regulator(14, coupled_by)
    solution, x0 = solve(problem, rtol=2e-3), np.asarray(problem.x0)
    assert_right(solution, x0 @ p @ x0 + c, 2e-3)
    assert relative_rms(solution.gradient(0, x0), 2 * p @ x0) < 0.02


def test_discontinuous_g_matches_reference():
    problem = growing_bump(10, g=lambda x: tf.cast(tf.reduce_sum(x, -1) > 4, x.dtype))
    assert_right(solve(problem, rtol=5e-3), math.exp(0.5) * norm.sf(2 / math.sqrt(10)), 5e-3)


def far_mass(centre):
    def h(y, u_y):
        return u_y * tf.exp(-norm2(y - centre) / 0.08) / (0.08 * math.pi) ** 1.5

    integral = hd.Integral(h, hd.NormalSampling(0.1))
    return hd.PIDEProblem(ones, sigma=0.1, x0=[0] * 3, tspan=(0, 1), integral=integral)


@pytest.mark.slow
def test_mass_that_the_sampler_misses_is_found_or_reported():
    assert_right(solve(far_mass(2), rtol=3e-3), math.e, 3e-3)
    with pytest.warns(hd.ConvergenceWarning, match="misses the mass"):
        assert not solve(far_mass(500)).converged


@pytest.mark.slow
def test_bound_holds_where_coarse_levels_fit_the_order_by_coincidence():
    def f(t, x, u, grad_u):
        total, growth = tf.reduce_sum(x, -1), tf.exp((1 - t) / 2)
        forcing = (tf.cos(total) + 0.2 * tf.sin(total)) * growth
        forcing -= (tf.sin(total) * tf.cos(total) * growth**2) ** 2 / 2
        return forcing + (u * tf.reduce_mean(grad_u, -1)) ** 2 / 2

    problem = hd.PIDEProblem(
        lambda x: tf.cos(tf.reduce_sum(x, -1)), f, 0.02, 0.1**0.5, [1] * 10, (0, 1), terminal=True
    )
    expected = math.cos(10) * math.exp(0.5)
    runs = [solve(problem, seed=seed) for seed in range(7)]
    assert all(abs(run.value - expected) <= run.error for run in runs)
