"""Dated events, against closed forms and quadrature."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.stats import norm

import highdim_tf as hd
from benchmarks.suite.edges import dividend_call, dividend_call_value
from tests.support import assert_right, relative_rms, solve, solve_loosely

NODES, WEIGHTS = np.linspace(-8, 8, 4001), norm.pdf(np.linspace(-8, 8, 4001)) * 16 / 4000


def square(events, **changes):
    """Without events, u = x^2 + the time from g."""
    arguments = {"sigma": 1, "x0": [1], "tspan": (0, 1), "terminal": True, "events": events}
    return hd.PIDEProblem(lambda x: x[..., 0] ** 2, **arguments | changes)


def shift(times):
    return hd.Event(times, lambda x: x + 1)


def double(times):
    return hd.Event(times, lambda x: 2 * x, lambda x, u: 3 * u + x[..., 0])


@pytest.mark.slow
@pytest.mark.parametrize("date", [0, 0.5, 1])
@pytest.mark.parametrize("terminal", [True, False])
def test_events_on_one_date_apply_in_calendar_order(date, terminal):
    solution = solve(square([shift(date), double(date)], terminal=terminal), rtol=3e-3)
    age = 1 - date if terminal else date

    def on_date(x):
        if terminal:
            return 3 * ((2 * (x + 1)) ** 2 + age) + x + 1
        return 3 * ((2 * x + 1) ** 2 + age) + x

    assert_right(solution, WEIGHTS @ on_date(1 + (1 - age) ** 0.5 * NODES), 3e-3)
    x = np.linspace(0.9, 1.1, 5) if age < 1 else np.ones(1)
    assert relative_rms(solution(date, x), on_date(x)) < 0.01
    gradients = (on_date(x + 1e-5) - on_date(x)) / 1e-5
    assert relative_rms(solution.gradient(date, x)[..., 0], gradients) < 0.03


def test_value_that_is_nonlinear_in_u_matches_reference():
    solution = solve(square(hd.Event([0.5], value=lambda u: tf.minimum(u, 2))), rtol=5e-3)
    assert_right(solution, WEIGHTS @ np.minimum((1 + 0.5**0.5 * NODES) ** 2 + 0.5, 2), 5e-3)


@pytest.mark.slow
def test_pulsed_harvests_of_a_logistic_stock_match_reference(tmp_path):
    harvest = hd.Event([0.5, 1.2, 2], value=lambda t, u: u / (1 + t * u))
    problem = hd.PIDEProblem(
        0.4, lambda u: u * (1 - u), sigma=1, x0=[0.5], tspan=(0, 2), neumann=(0, 1), events=harvest
    )
    u, before = 0.4, 0
    for t in harvest.times:
        u = 1 / (1 + (1 / u - 1) * np.exp(before - t))
        u, before = u / (1 + t * u), t
    solution = solve(problem)
    assert_right(solution, u)
    solution.save(tmp_path / "harvest.hdtf")
    assert hd.load(tmp_path / "harvest.hdtf")(2) == pytest.approx(u, rel=2e-3)
    np.testing.assert_allclose(solution.networks[-1](np.full((1, 1), 0.5)), u, rtol=2e-3)


def test_american_call_is_exercised_before_its_dividend():
    solution = solve(dividend_call(), rtol=2e-3)
    assert_right(solution, dividend_call_value(), 2e-3)
    assert solution.exercise(27 / 365, 3000) and not solution.exercise(27 / 365, 2750)


def test_move_across_a_boundary_matches_reference():
    boundary = hd.Dirichlet(hd.Box(0, np.inf))
    problem = square(hd.Event(0.5, lambda x: x - 0.5), dirichlet=boundary).replace(g=1)
    x = 1 + 0.5**0.5 * NODES
    alive = -np.expm1(-4 * x.clip(0)) * (2 * norm.cdf((x - 0.5).clip(0) / 0.5**0.5) - 1)
    assert_right(solve(problem, rtol=1e-2), WEIGHTS @ alive, 1e-2)


@pytest.mark.slow
def test_rare_coupon_matches_reference():
    coupon = hd.Event(0.5, value=lambda x, u: u + tf.cast(x[..., 0] > 4, u.dtype))
    solution = solve(square(coupon).replace(g=0), rtol=0.05)
    assert_right(solution, norm.sf(3 / 0.5**0.5), 0.05)


def test_many_dates_take_one_step_each():
    dates = np.arange(1, 65) / 64
    solution = solve_loosely(square(hd.Event(dates, lambda x: x + 1 / 64)), rtol=1e-2)
    assert_right(solution, 5, 1e-2)
    assert len(solution.ts) == 65
