"""Values away from x0, their error bounds, and the bounds on stopping."""

import math
import warnings

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from highdim_tf._runtime import job
from highdim_tf._simulation.martingale_variate import create_martingale_variate
from tests.support import (
    black_scholes,
    european,
    growing_bump,
    growing_bump_truth,
    norm2,
    relative_rms,
    slow,
    solve,
    solve_loosely,
)


@pytest.fixture(scope="module")
def call():
    return solve(european(lambda x: tf.nn.relu(x[..., 0] - 100)), rtol=3e-3)


@pytest.mark.parametrize("t", [0, 0.05, 0.5, 0.9, 0.97, 0.98])
def test_covered_values_of_a_call_match_reference(call, t):
    spots = np.linspace(5, 400, 800)
    covered = call.covers(t, spots)
    assert covered[np.abs(np.log(spots / 100) - 0.03) <= 0.4].all()
    price, delta = black_scholes(spots[covered], 1 - t)
    np.testing.assert_allclose(call(t, spots[covered]), price, atol=0.005 * call.value)
    np.testing.assert_allclose(call.gradient(t, spots[covered])[:, 0], delta, atol=0.02)


def test_far_out_of_the_money_delta_is_bounded_relative_to_its_magnitude():
    solution = solve(european(lambda x: tf.nn.relu(x[..., 0] - 190)), rtol=5e-3)
    delta = black_scholes(100, 1, strike=190)[1]
    assert abs(solution.gradient(0)[0] - delta) < 1.6 * solution.gradient_error[0] < 0.12 * delta


def test_second_fit_keeps_the_answer(call):
    assert call(0) == pytest.approx(call.value, rel=1e-5)
    assert len(call.us) == len(call.losses) == len(call.networks) == len(call.ts)
    expected = black_scholes(100, 1 - call.ts[:-1])[0]
    assert np.all(np.abs(call.us[:-1] - expected) <= call.us_error[:-1])


def test_surface_error_bounds_the_evaluation_error(call, bump):
    normals = np.random.default_rng(0).standard_normal((4000, 3))
    for t in (0.1, 0.6, 0.999):
        spots = 100 * np.exp(0.03 * t + 0.2 * math.sqrt(t) * normals[:, 0])
        price, delta = black_scholes(spots, 1 - t)
        x = 0.3 + 0.5 * math.sqrt(1 - t) * normals
        u = growing_bump_truth(t, x)
        gradients = -x * u[:, None] / (1 + t / 4)
        with warnings.catch_warnings():
            # A few of so many points are not covered.
            warnings.simplefilter("error")
            assert relative_rms(call(t, spots), price) < call.surface_error.u < 0.02
            actual = call.gradient(t, spots)[:, 0]
            assert relative_rms(actual, delta) < call.surface_error.gradient < 0.25
            assert relative_rms(bump(t, x), u) < bump.surface_error.u < 0.05
            assert relative_rms(bump.gradient(t, x), gradients) < bump.surface_error.gradient < 0.25


@pytest.mark.slow
def test_surface_resolves_an_initial_layer():
    solution = solve(growing_bump(g=0.2, f=lambda u: 40 * u * (1 - u)), rtol=1e-2)
    for t in (0.01, 0.04, 0.1):
        assert solution(t) == pytest.approx(1 / (1 + 4 * math.exp(-40 * t)), rel=0.02)


def bermudan_put(spot, dates):
    """By a binomial tree with 500 steps between dates."""
    steps = 500 * dates
    up, growth = math.exp(0.2 / math.sqrt(steps)), math.exp(0.05 / steps)
    probability, values = (growth - 1 / up) / (up - 1 / up), np.zeros(steps + 2)
    for n in range(steps, -1, -1):
        values = (probability * values[1:] + (1 - probability) * values[:-1]) / growth
        if n and n % 500 == 0:
            values = np.maximum(values, 100 - spot * up ** np.arange(-n, n + 1, 2.0))
    return values[0]


@pytest.mark.slow
def test_stopping_surface_and_bounds_match_reference(call, tmp_path):
    def put(x):
        return tf.nn.relu(100 - x[..., 0])

    problem = european(put, obstacle=put, exercise_times=[0.25, 0.5, 0.75, 1])
    solution, expected = solve(problem, rtol=3e-3), bermudan_put(100, 4)
    lower, upper = solution.bounds
    assert lower < expected < upper < 1.01 * lower
    delta = (bermudan_put(102, 4) - bermudan_put(98, 4)) / 4
    assert abs(solution.gradient(0) - delta) < 1.6 * solution.gradient_error < 0.05

    paths = hd.simulate(problem, solution, paths=20_000, seed=0)
    np.testing.assert_allclose(np.unique(paths.stopped_at), problem.exercise_times)
    earned = np.exp(-0.05 * paths.stopped_at) * np.maximum(100 - paths.x[:, -1, 0], 0)
    np.testing.assert_allclose(paths.payoff, earned, atol=1e-3)
    assert paths.payoff.mean() == pytest.approx(expected, rel=0.025)

    solution.save(tmp_path / "put.hdtf")
    loaded = hd.load(tmp_path / "put.hdtf")
    assert (loaded.bounds, loaded.surface_error) == (solution.bounds, solution.surface_error)
    assert call.bounds is None


@pytest.mark.slow
def test_region_is_covered_to_its_corners():
    region = hd.UniformSampling(-0.5, 0.5)
    solution = solve(growing_bump(12, x0_sample=region), rtol=1e-2)
    corners = np.r_[np.random.default_rng(0).choice([-0.5, 0.5], (100, 12)), [[0.5] * 12]]
    assert solution.covers(1, corners).all()
    np.testing.assert_allclose(solution(1, corners), growing_bump_truth(1, corners), rtol=0.02)


@pytest.mark.parametrize("dim", [5, *slow(3)])
def test_region_error_includes_a_narrow_peak(dim, monkeypatch):
    monkeypatch.setattr(job, "DEFAULT_WORK", 0.5)
    problem = hd.PIDEProblem(
        lambda x: 1 + 5 * tf.exp(-norm2(x - 0.5) / 0.005),
        sigma=0.03,
        x0_sample=hd.UniformSampling([-1] * dim, [1] * dim),
        tspan=(0, 1),
    )
    with pytest.warns(hd.ConvergenceWarning) as caught:
        solution = solve(problem, rtol=1e-4)
    assert f"The region_error {solution.region_error:.2g} misses" in str(caught[0].message)
    # Half of the points are drawn around the peak, and all are weighted by the mixture's density.
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(-1, 1, (20_000, dim)), rng.normal(0.5, 0.06, (20_000, dim))]
    squares = ((x - 0.5) ** 2).sum(1)
    weights = 1 / (1 + (2 / (0.06 * math.sqrt(2 * math.pi))) ** dim * np.exp(-squares / 0.0072))
    expected = 1 + 5 * (0.005 / 0.0068) ** (dim / 2) * np.exp(-squares / 0.0068)
    with warnings.catch_warnings(action="ignore", category=hd.CoverageWarning):
        error = math.sqrt(weights @ (solution(1, x) - expected) ** 2 / (weights @ expected**2))
    assert error < solution.region_error < 2 * error


def build_heston_family():
    def compute_sigma(x):
        volatility = tf.sqrt(tf.nn.relu(x[..., 1]))
        return [[volatility * x[..., 0], 0], [-0.27 * volatility, 0.36 * volatility]]

    return hd.PIDEProblem(
        lambda x, strike: tf.nn.relu(x[..., 0] - strike),
        lambda u: -0.03 * u,
        lambda x: [0.03 * x[..., 0], 2.5 * (0.06 - x[..., 1])],
        compute_sigma,
        [100, 0.05],
        (0, 1),
        terminal=True,
        parameters={"strike": (80, 120)},
    )


def test_control_variate_of_a_family_has_one_rate_per_coordinate():
    equation = Equation(build_heston_family(), "float32")
    control_variate = create_martingale_variate(equation, np.array([1.0, 0.0]), np.ones(2))
    np.testing.assert_allclose(control_variate.rates, [0, 2.5], atol=1e-3)


@pytest.mark.slow
def test_heston_family_evaluates_and_saves(tmp_path):
    solve_loosely(build_heston_family(), rtol=2e-2).save(tmp_path / "heston.hdtf")
    # From Heston's characteristic function.
    assert hd.load(tmp_path / "heston.hdtf")(0, strike=100) == pytest.approx(10.553, abs=0.2)
