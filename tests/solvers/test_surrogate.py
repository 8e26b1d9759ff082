"""Regions of affine equations with rough data, served by a network for the answer's time."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import ndtr

import highdim_tf as hd
from benchmarks import surfaces as benchmark
from benchmarks.suite import surfaces
from highdim_tf._runtime import job
from highdim_tf._solvers import surrogate
from tests.support import norm2, relative_rms, solve, solve_loosely

RNG = np.random.default_rng(0)
SPOTS, VOLATILITIES = RNG.uniform(0.8, 1.2, (500, 1)), RNG.uniform(0.1, 0.4, 500)


def define_call(**changes):
    arguments = {
        "g": lambda x: tf.nn.relu(x[..., 0] - 1),
        "process": hd.GeometricBrownianMotion(0, lambda volatility: volatility),
        "x0_sample": hd.UniformSampling([0.8], [1.2]),
        "parameters": {"volatility": (0.1, 0.4)},
    }
    return hd.PIDEProblem(tspan=(0, 1), terminal=True, **arguments | changes)


def price_call(spot, volatility, age=1.0):
    std = volatility * np.sqrt(age)
    return spot * ndtr(np.log(spot) / std + std / 2) - ndtr(np.log(spot) / std - std / 2)


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    return solve(define_call(), rtol=2e-3, checkpoint_dir=directory), directory


def test_prices_are_within_the_bound(call):
    solution, expected = call[0], price_call(SPOTS[:, 0], VOLATILITIES)
    assert solution.stats.model == "start_network" and solution.region_error <= 2e-3
    assert relative_rms(solution(0, SPOTS, volatility=VOLATILITIES), expected) < 2e-3
    assert solution.value == pytest.approx(price_call(1, 0.25), abs=2 * solution.error)


def test_later_times_keep_the_model_of_all_times(call):
    for t in (0.03, 0.5):
        actual = call[0](t, SPOTS, volatility=VOLATILITIES)
        assert relative_rms(actual, price_call(SPOTS[:, 0], VOLATILITIES, 1 - t)) < 0.05


def test_prices_are_never_negative(call):
    spots = np.linspace(0.5, 0.9, 200)[:, None]
    assert min(call[0](t, spots, volatility=0.1).min() for t in (0, 0.5, 0.9)) >= 0


@pytest.mark.slow
def test_gradient_is_the_derivative_of_the_price(call):
    solution, x = call[0], tf.constant(SPOTS, tf.float32)
    delta = ndtr(np.log(SPOTS[:, 0]) / VOLATILITIES + VOLATILITIES / 2)
    assert relative_rms(solution.gradient(0, x, volatility=VOLATILITIES)[:, 0], delta) < 0.01
    up, down = (solution(0.02, x + h, volatility=VOLATILITIES) for h in (1e-3, -1e-3))
    actual = solution.gradient(0.02, x, volatility=VOLATILITIES)[:, 0]
    assert relative_rms(actual, (up - down) / 2e-3) < 2e-3


@pytest.mark.slow
def test_surrogate_saves_exports_and_resumes(call, tmp_path, monkeypatch):
    solution, directory = call
    t, inputs = np.resize([0, 0.03, 0.5], 500), {"volatility": np.float32(VOLATILITIES)}
    expected = solution(t, SPOTS, **inputs)
    solution.save(tmp_path / "call.hdtf")
    np.testing.assert_array_equal(hd.load(tmp_path / "call.hdtf")(t, SPOTS, **inputs), expected)
    solution.export(tmp_path / "export")
    served = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    actual = served(t=np.float32(t), x=np.float32(SPOTS), **inputs)["u"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    first_step = solution.networks[0](np.c_[SPOTS, VOLATILITIES])[:, 0]
    np.testing.assert_allclose(first_step, solution(0, SPOTS, **inputs), atol=1e-5)
    monkeypatch.setattr(surrogate, "train_start_network", None)
    resumed = solve(define_call(), rtol=2e-3, checkpoint_dir=directory)
    assert resumed.region_error == solution.region_error


@pytest.mark.slow
def test_fixed_spot_keeps_its_delta_on_two_devices():
    problem = define_call(x0_sample=None, x0=[1.0])
    mirrored = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    solution, x = solve(problem, rtol=1e-3, strategy=mirrored), np.ones((500, 1))
    assert solution.stats.model == "start_network"
    assert relative_rms(solution(0, x, volatility=VOLATILITIES), price_call(1, VOLATILITIES)) < 1e-3
    delta = solution.gradient(0, x, volatility=VOLATILITIES)[:, 0]
    assert relative_rms(delta, ndtr(VOLATILITIES / 2)) < 0.05


@pytest.mark.slow
def test_barrier_price_matches_the_reflection_formula():
    """The region reaches beyond the barrier, where the price is 0."""
    barrier, spots = 0.85, SPOTS[:, 0]
    problem = define_call(dirichlet=hd.Dirichlet(hd.Box(barrier, np.inf)))
    solution = solve(problem, rtol=2e-3)
    image = spots / barrier * price_call(barrier**2 / spots, VOLATILITIES)
    expected = (price_call(spots, VOLATILITIES) - image) * (spots > barrier)
    actual = solution(0, SPOTS, volatility=VOLATILITIES)
    assert relative_rms(actual, expected) < 2e-3 and not actual[spots < barrier].any()


@pytest.mark.slow
def test_inexact_steps_are_extrapolated():
    problem = define_call(process=None, sigma=lambda x, volatility: volatility[..., None] * x)
    solution = solve(problem, rtol=3e-3)
    actual = solution(0, SPOTS, volatility=VOLATILITIES)
    assert relative_rms(actual, price_call(SPOTS[:, 0], VOLATILITIES)) < 3e-3


@pytest.mark.slow
def test_bound_includes_a_spike_on_a_small_part_of_the_region(monkeypatch):
    """The spike covers 0.02% of the region, so a thousand plain start points would miss it."""

    def g(x):
        return 1 + tf.abs(x[..., 0] - 0.3) + 5 * tf.exp(-norm2(x - 0.4) / (2 * 0.008**2))

    monkeypatch.setattr(job, "DEFAULT_WORK", 8)
    region = hd.UniformSampling([-1, -1], [1, 1])
    solution = solve_loosely(hd.PIDEProblem(g, sigma=0.002, x0_sample=region, tspan=(0, 1)))
    x = np.stack(np.meshgrid(*[np.linspace(0.35, 0.45, 101)] * 2), -1).reshape(-1, 2)
    variance = 0.008**2 + 0.002**2
    spike = 5 * 0.008**2 / variance * np.exp(-np.sum((x - 0.4) ** 2, 1) / (2 * variance))
    errors = solution(1, x) - (0.7 + x[:, 0] + spike)
    # The window is 1/400 of the region, over which the RMS of u is below 1.6.
    assert np.sqrt(np.mean(errors**2) / 400) / 1.6 < solution.region_error


@pytest.mark.slow
def test_basket_over_ten_inputs_has_accurate_derivatives():
    solution = solve(surfaces.geometric_basket(), rtol=1e-3)
    price_error, derivative_error = benchmark.measure_basket(solution, np.random.default_rng(0))
    assert price_error < 1e-3 and derivative_error < 0.03
