"""Equations whose structure differs from what a probe near x0 suggests."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import stats

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from highdim_tf._pilot.obstacle_kinks import detect_obstacle_kink
from highdim_tf._solvers.completion import run_locally
from tests.support import assert_right, geometric_mean, slow, solve

relu = tf.nn.relu


def build_american_problem(payoff, x0=(110,)):
    process = hd.GeometricBrownianMotion(0.02, 0.2)
    return hd.PIDEProblem(
        payoff, process=process, x0=x0, tspan=(0, 1), terminal=True, obstacle=payoff
    )


def compute_butterfly(x):
    return relu(10 - tf.abs(x[..., 0] - 100))


def test_volatility_that_varies_only_near_the_start_matches_reference():
    problem = hd.PIDEProblem(
        lambda x: relu(x[..., 0] - 10),
        mu=lambda x: [2.0, -x[..., 1]],
        sigma=lambda x: [0.3 + relu(1 - x[..., 0] ** 2) ** 2, 1.0],
        x0=[0, 0],
        tspan=(0, 5),
    )
    # By finite differences.
    assert_right(solve(problem, rtol=1e-2), 0.35207, 1e-2)


@pytest.mark.parametrize("vanishing", [lambda x: 0.01 * x, lambda x: 0.01 * tf.sqrt(relu(x))])
def test_noise_that_vanishes_at_zero_only_at_first_matches_reference(vanishing):
    problem = hd.PIDEProblem(
        lambda x: relu(-x[..., 0]),
        sigma=lambda t, x: vanishing(x) + tf.cast(t > 0.5, x.dtype),
        x0=[0.1],
        tspan=(0, 1),
        terminal=True,
    )
    scale = 0.5**0.5
    expected = scale * stats.norm.pdf(0.1 / scale) - 0.1 * stats.norm.cdf(-0.1 / scale)
    assert solve(problem, rtol=1e-2).value == pytest.approx(expected, 0.015)


@pytest.mark.parametrize(
    ("payoff", "expected"),
    [
        (compute_butterfly, True),
        (lambda x: tf.cast(x[..., 0] < 100, x.dtype), True),
        (lambda x: relu(tf.reduce_min(x, -1) - 100), True),
        (lambda x: relu(tf.reduce_max(x, -1) - 100), False),
        (lambda x: relu(100 - x[..., 0]), False),
        (lambda x: relu(geometric_mean(x) - 100), False),
    ],
)
def test_concave_kinks_of_an_obstacle_are_found(payoff, expected):
    equation = Equation(build_american_problem(payoff, (110, 110)), "float32")
    run_locally(equation, detect_obstacle_kink, 0)
    assert equation.has_obstacle_kink == expected


@pytest.mark.parametrize("rtol", [3e-2, *slow(1e-2)])
@pytest.mark.slow
def test_american_butterfly_matches_reference(rtol):
    # By finite differences.
    assert_right(solve(build_american_problem(compute_butterfly), rtol=rtol), 6.4643, rtol)


@pytest.mark.slow
def test_cauchy_jumps_converge():
    problem = hd.PIDEProblem(
        lambda x: 0.3 + 0.5 * tf.cos(x[..., 0]),
        lambda u: -0.2 * u * u,
        sigma=0,
        x0=[0],
        tspan=(0, 1),
        jumps=hd.Jumps(3.0, tfp.distributions.Cauchy(0.0, 0.3)),
    )
    solution = solve(problem, rtol=3e-3)
    # By a spectral method.
    assert_right(solution, 0.4726, 3e-3)
    assert np.abs(solution(1, [[0.1]]) - 0.4726) < 0.05
