"""Problems with closed-form solutions, for the tests of repeated solves and estimates."""

import numpy as np
import tensorflow as tf
from scipy.special import ndtr

import highdim_tf as hd

RATE = 0.05


def create_call_problem(volatility, **changes):
    arguments = {
        "g": lambda x, strike: tf.nn.relu(x[..., 0] - strike),
        "f": lambda u: -RATE * u,
        "process": hd.GeometricBrownianMotion(RATE, volatility),
        "parameters": {"strike": (70, 130)},
    }
    return hd.PIDEProblem(**arguments | changes, x0=[100], tspan=(0, 1), terminal=True)


def price_call(spot, strike, volatility):
    """Return Black and Scholes's price, delta and vega."""
    d1 = (np.log(spot / strike) + RATE) / volatility + volatility / 2
    price = spot * ndtr(d1) - strike * np.exp(-RATE) * ndtr(d1 - volatility)
    return price, ndtr(d1), spot * np.exp(-(d1**2) / 2) / np.sqrt(2 * np.pi)


def create_competition_problem(growth, competition, sigma):
    """Return a population on [0, pi] whose death rate is proportional to its mean density."""
    return hd.PIDEProblem(
        g=lambda x: 1 + tf.cos(x[..., 0]) / 2,
        f=lambda u: growth * u,
        integral=hd.Expectation(
            lambda u, u_y: -competition * u * u_y, hd.UniformSampling(0, np.pi)
        ),
        sigma=sigma,
        neumann=(0, np.pi),
        x0=[0.7],
        tspan=(0, 1),
    )


def solve_competition_exactly(growth, competition, sigma, x=0.7):
    """The mean density is logistic, and the cosine mode decays relative to it."""
    mean = 1 / (np.exp(-growth) - competition * np.expm1(-growth) / growth)
    return mean * (1 + np.exp(-(sigma**2) / 2) * np.cos(x) / 2)


def differentiate_competition(values, x=0.7):
    """Return the derivatives of `solve_competition_exactly` in its three coefficients."""
    steps = 1e-5 * np.eye(3)
    up, down = (
        np.array([solve_competition_exactly(*(values + sign * step), x) for step in steps])
        for sign in (1, -1)
    )
    return (up - down) / 2e-5


def assert_estimate_is_accurate(estimate, expected, rtol):
    """Check the bound's norm, and the error to about four standard errors."""
    error = np.linalg.norm(estimate.error)
    assert estimate.converged and error <= 1.1 * rtol * np.linalg.norm(expected)
    assert np.linalg.norm(np.subtract(estimate.value, expected)) <= 2 * error
