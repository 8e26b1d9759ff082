"""Densities and fronts, which are solved for log u."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.logarithm import LOG_OF_ZERO, build_log_g
from highdim_tf._pilot.positivity import find_positive_g_maximum
from highdim_tf._solvers.completion import run_locally
from tests.support import assert_right, norm2, relative_rms, solve

DIM = 10


def density(t, x):
    """Of dX = -X dt + dW from N(1, 1/4), and its gradient."""
    variance, offset = 0.5 - np.exp(-2 * t) / 4, x - np.exp(-t)
    u = np.exp(-np.sum(offset**2, -1) / (2 * variance)) / (2 * np.pi * variance) ** (DIM / 2)
    return u, -u[..., None] * offset / variance


def create_equation(g, f=None, x0=(0.0, 0.0)):
    return Equation(hd.PIDEProblem(g, f, sigma=3, x0=x0, tspan=(0, 1)), "float32")


@pytest.fixture(scope="module")
def spreading():
    problem = hd.PIDEProblem(
        g=lambda x: tf.exp(-2 * norm2(x - 1)) / (np.pi / 2) ** (DIM / 2),
        f=lambda u: DIM * u,
        mu=lambda x: x,
        sigma=1,
        tspan=(0, 1),
        x0=[0.5] * DIM,
        x0_sample=hd.NormalSampling(0.7, shifted=True),
    )
    recorded = []
    record = keras.callbacks.LambdaCallback(on_train_end=recorded.append)
    return problem, solve(problem, rtol=2e-2, callbacks=[record]), recorded[0]


@pytest.mark.slow
def test_density_stays_positive_and_keeps_its_mass(spreading):
    _, solution, logs = spreading
    x = np.random.default_rng(0).normal(np.exp(-1), 0.68, (4000, DIM))
    u, gradient = density(1, x)
    assert solution.converged
    assert_right(solution, density(1, np.full(DIM, 0.5))[0], 2e-2)
    assert logs["value"] == pytest.approx(solution.value)
    assert abs(solution.us[-1] - solution.value) <= solution.us_error[-1] < 0.03 * solution.value
    assert solution(1.0, 3 * x).min() >= 0
    proposal = np.exp(-np.sum((x - np.exp(-1)) ** 2, 1) / (2 * 0.68**2))
    assert np.sum(solution(1.0, x) / proposal) == pytest.approx(np.sum(u / proposal), rel=0.02)
    assert relative_rms(solution(1.0, x), u) < min(solution.surface_error.u, 0.03)
    assert relative_rms(solution.gradient(1.0, x), gradient) < solution.surface_error.gradient < 0.3


@pytest.mark.slow
def test_density_has_a_gradient_and_is_saved(spreading, tmp_path):
    problem, solution, _ = spreading
    centre = np.full(DIM, 0.5)
    expected = density(1, centre)[1]
    assert (
        np.mean(np.abs(solution.gradient(1.0, centre) - expected) <= solution.gradient_error) > 0.7
    )
    assert np.linalg.norm(solution.gradient_error) < np.linalg.norm(expected)
    solution.save(tmp_path / "density.hdtf")
    loaded = hd.load(tmp_path / "density.hdtf")
    assert loaded(0.5, centre) == solution(0.5, centre)
    actual = hd.estimate(problem, loaded, t=0.1, x=centre + 0.4, rtol=0.02, seed=0)
    assert abs(actual.value - density(0.1, centre + 0.4)[0]) <= actual.error


@pytest.mark.parametrize(
    ("g", "expected"),
    [
        (lambda x: 3 * tf.exp(-norm2(x)) / 2, np.log(1.5) - 800),
        (lambda x: 1 / (1 + tf.exp(10 * x[..., 0])) ** 2, -400),
        (lambda x: tf.reduce_prod(tf.sigmoid(-10 * x), -1), -400),
        (lambda x: tf.reduce_sum(tf.exp(-x * x), -1), np.log(2) - 400),
        (lambda x: tf.reduce_sum(x**2 * tf.exp(x) * tf.exp(-x * x), -1), np.log(800) - 380),
        (lambda x: tf.nn.relu(1 - x[..., 0]) * tf.exp(x[..., 1]), LOG_OF_ZERO),
    ],
)
def test_logarithm_of_g_is_finite_where_g_underflows(g, expected):
    x = np.float32([[20, 20], [0.1, 0.2]])
    (actual,) = build_log_g(create_equation(g)).traced("value", x=x)
    np.testing.assert_allclose(actual, [expected, np.log(g(x)[1])], rtol=1e-5)


@pytest.mark.parametrize(
    ("g", "f", "expected"),
    [
        (lambda x: tf.exp(-10 * norm2(x)), lambda u: u * (1 - u), True),
        (lambda x: tf.exp(-10 * norm2(x)), lambda u: u - 0.1, False),
        (lambda x: tf.nn.relu(tf.exp(x[..., 0]) - 1), None, False),
        (lambda x: tf.exp(-10 * norm2(x)), lambda grad_u: 3 * grad_u[..., 0], True),
        (lambda x: tf.exp(x[..., 0]), lambda grad_u: -norm2(grad_u), False),
        (lambda x: 2 + tf.cos(x[..., 0]), None, False),
        (lambda x: tf.exp(x[..., 0]) - 0.5, None, False),
    ],
)
def test_only_a_positive_u_of_wide_range_takes_the_logarithm(g, f, expected):
    assert bool(run_locally(create_equation(g, f), find_positive_g_maximum, 0)) == expected


@pytest.mark.parametrize("floor", [0, -5])
def test_smoothing_is_suggested_only_for_g_with_zeros(floor):
    def g(x):
        return tf.where(x[..., 0] < 0, 5.0, floor)

    problem = hd.PIDEProblem(g, lambda u: u * u, sigma=1, x0=[0], tspan=(0, 2))
    with pytest.raises(hd.DivergenceError) as failure:
        solve(problem, dt=0.25)
    assert ("tf.sigmoid" in str(failure.value)) == (floor == 0)
