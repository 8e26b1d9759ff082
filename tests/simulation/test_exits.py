"""The exit probability of one step at a Dirichlet boundary, without a model."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.integrate import quad
from scipy.stats import norm

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from highdim_tf._simulation import stepping
from tests.support import norm2


def stepper(domain, x0, value=0.0, **dynamics):
    boundary = hd.Dirichlet(domain, value)
    problem = hd.PIDEProblem(0, x0=x0, tspan=(0, 1), terminal=True, dirichlet=boundary, **dynamics)
    equation = Equation(problem, "float64")

    def step(x, noise, h):
        step_inputs = {"noise": noise, "times": np.array([[0, h, h, 1.0]])}
        return {
            k: v.numpy()
            for k, v in stepping.advance(equation, x=x, step_inputs=step_inputs).items()
        }

    return step


def test_one_step_is_exact_for_a_plane():
    """By quadrature over the noise, with a drift and two correlated coordinates."""
    sigma, drift = np.array([[1, 0], [0.6, 0.8]]), np.array([-0.7, 0.3])
    half_plane = hd.Box([0, -np.inf], np.inf)
    step = stepper(half_plane, [0.5, 0], lambda x: x[..., 1], sigma=sigma, mu=drift)
    across, dz = np.linspace(-8, 8, 8001, retstep=True)
    noise = np.stack(np.meshgrid(across, [-1.0, 1.0]), -1).reshape(-1, 2)
    weights = norm.pdf(noise[:, 0]) * dz / 2
    actual = step(np.tile([0.5, 0], (len(noise), 1)), noise, 1.0)

    def survival(t):
        return norm.cdf((0.5 - 0.7 * t) / t**0.5) - np.exp(0.7) * norm.cdf(
            (-0.5 - 0.7 * t) / t**0.5
        )

    lifetime = quad(survival, 0, 1)[0]
    assert weights @ actual["survival"] == pytest.approx(survival(1), abs=1e-6)
    assert weights @ (actual["survival"] + actual["elapsed"]) == pytest.approx(lifetime, abs=1e-6)
    stopped = actual["exit_payoff"] + actual["survival"] * actual["x"][:, 1]
    assert weights @ stopped == pytest.approx(drift[1] * lifetime, abs=1e-6)
    np.testing.assert_allclose(weights @ actual["overshoot"], 0, atol=1e-6)


@pytest.mark.parametrize(
    "ball",
    [hd.Ball(0, 1), hd.Domain(lambda x: tf.exp(-norm2(x)) - np.exp(-1))],
    ids=["true", "warped"],
)
@pytest.mark.slow
def test_exit_scheme_has_the_expected_order_on_a_curved_boundary(ball):
    """The mean time to leave the unit disc from its centre is 1/2.

    The radius is a Markov chain, so the scheme's answer comes from quadrature and has no noise.
    """
    step, radii = stepper(ball, [0, 0], sigma=1), np.linspace(0, 1 - 1e-9, 201)
    z = np.linspace(-5, 5, 41)
    noise = np.stack(np.meshgrid(z + 0.01, z), -1).reshape(-1, 2)
    weights = norm.pdf(noise).prod(1) / norm.pdf(noise).prod(1).sum()
    x, rows = np.repeat(np.outer(radii, [1, 0]), len(noise), 0), np.repeat(range(201), len(noise))
    weights, steps, errors = np.tile(weights, 201), 2.0 ** -np.arange(4, 8), []
    for h in steps:
        actual = step(x, np.tile(noise, (201, 1)) * h**0.5, h)
        # Cubic interpolation between the radii.
        grid_position = np.linalg.norm(actual["x"], axis=1) / radii[1]
        first, chain = (grid_position.astype(int) - 1).clip(0, 197), np.zeros((201, 201))
        for k in range(4):
            weight = np.prod([(grid_position - first - j) / (k - j) for j in range(4) if j != k], 0)
            np.add.at(chain, (rows, first + k), weights * actual["survival"] * weight)
        lived = h * np.bincount(rows, weights * (actual["survival"] + actual["elapsed"]))
        errors.append(abs(np.linalg.solve(np.eye(201) - chain, lived)[0] - 0.5))
    assert np.polyfit(np.log(steps), np.log(errors), 1)[0] > 0.9
