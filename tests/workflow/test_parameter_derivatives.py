"""Derivatives of u in `parameters`, from `estimate` and from a solution, against closed forms."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import ndtr

import highdim_tf as hd
from tests.support import ROOT, relative_rms, solve_loosely
from tests.workflow.support import (
    RATE,
    assert_estimate_is_accurate,
    create_call_problem,
    price_call,
)

CALL_RANGES = {"strike": (90, 110), "volatility": (0.1, 0.4)}
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(60)


def create_call():
    def require_range(volatility):
        """Return NaN outside the range, which no difference may leave."""
        return volatility + 0 * tf.sqrt((volatility - 0.0999) * (0.4001 - volatility))

    return create_call_problem(require_range, parameters=CALL_RANGES)


def create_hamilton_jacobi():
    return hd.PIDEProblem(
        g=lambda x, a: a * tf.cos(x[..., 0]),
        f=lambda grad_u: tf.reduce_sum(grad_u**2, -1) / 2,
        sigma=lambda: 1.0,
        x0=[0.5],
        tspan=(0, 1),
        parameters={"a": (0.5, 1)},
    )


def differentiate_hamilton_jacobi(t, x, a):
    """Return the derivative of log E[exp(a cos(x + W_t))] in a."""
    cosines = np.cos(np.reshape(x, (-1, 1)) + np.sqrt(t) * NODES)
    weights = WEIGHTS * np.exp(np.reshape(a, (-1, 1)) * cosines)
    return (weights * cosines).sum(1) / weights.sum(1)


@pytest.mark.slow
def test_estimate_of_a_call_inside_and_at_the_ends_of_the_ranges():
    strikes, volatilities = np.array([90, 100, 110]), np.array([0.4, 0.25, 0.1])
    named = {"strike": strikes, "volatility": volatilities}
    problem = create_call()
    solution = solve_loosely(problem, rtol=3e-2)
    d2 = (np.log(100 / strikes) + RATE) / volatilities - volatilities / 2
    by_strike, vega = -np.exp(-RATE) * ndtr(d2), price_call(100, strikes, volatilities)[2]
    actual = hd.estimate(problem, solution, ["volatility", "strike"], parameters=named, seed=0)
    assert_estimate_is_accurate(actual, [vega, by_strike], 1e-2)
    actual = hd.estimate(problem, solution, "strike", seed=0)
    assert np.shape(actual.value) == ()
    assert_estimate_is_accurate(actual, by_strike[1], 1e-2)


@pytest.mark.slow
def test_estimate_of_a_nonlinear_equation_without_solution():
    amplitudes = np.array([0.5, 0.51])
    actual = hd.estimate(create_hamilton_jacobi(), None, "a", parameters={"a": amplitudes}, seed=0)
    assert_estimate_is_accurate(actual, differentiate_hamilton_jacobi(1, 0.5, amplitudes), 1e-2)


@pytest.mark.slow
def test_surface_error_bounds_the_derivative_in_a_parameter():
    solution, rng = hd.solve(create_hamilton_jacobi(), rtol=1e-2, seed=0), np.random.default_rng(0)
    errors = []
    for t in (1, 0.7, 0.3, 0.05):
        x, a = 0.5 + np.sqrt(1 - t) * rng.normal(size=(500, 1)), rng.uniform(0.5, 1, 500)
        is_covered = solution.covers(t, x, a=a)
        x, a = x[is_covered], a[is_covered]
        actual = solution.gradient(t, x, wrt="a", a=a)
        errors.append(relative_rms(actual, differentiate_hamilton_jacobi(t, x, a)))
    bounds = solution.surface_error
    assert max(errors) < bounds.parameters["a"] < 4 * max(errors)
    assert pickle.loads(pickle.dumps(solution)).surface_error.parameters == bounds.parameters


def test_file_without_the_bounds_has_infinite_ones():
    record = hd.load(ROOT / "tests/fixtures/format2/parameters.hdtf")._record
    bounds = hd.PIDESolution(replace(record, surface_error=[0.1, 0.2])).surface_error
    assert bounds == (0.1, 0.2) and bounds.parameters == {"rate": np.inf}


@pytest.mark.parametrize(
    ("quantity", "message"),
    [("vega", r"got 'vega'. The parameters are \['strike'\]"), (["strike"] * 2, "parameter twice")],
)
def test_invalid_names_are_rejected(quantity, message):
    with pytest.raises(ValueError, match=message):
        hd.estimate(create_call_problem(0.2), None, quantity)
