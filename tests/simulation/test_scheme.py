"""The one-step defect of the time-stepping scheme, on given values and without a solve."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from scipy.integrate import quad
from scipy.optimize import newton

from highdim_tf._simulation import scheme


def as_rows(*values):
    return tf.constant(values, tf.float64)


def evaluate_reaction(u, reaction, derivative):
    """Return the scheme's inputs at one row, for F = `reaction(u)` and dF/du = `derivative(u)`."""
    return {"u": as_rows(u), "source": as_rows(reaction(u)), "rate": as_rows(derivative(u))}


def evaluate_affine(u, rate, constant):
    return evaluate_reaction(u, lambda u: rate * u + constant, lambda _: rate)


def evaluate_logistic(u):
    return evaluate_reaction(u, lambda u: u * (1 - u), lambda u: 1 - 2 * u)


def integrate_affine(u, rate, constant, duration):
    return (u + constant / rate) * np.exp(rate * duration) - constant / rate


def compute_step(step_start, step_end, h, order=2, control=None):
    outputs = scheme.compute_defect(step_start, step_end, control, scheme.make_rule(h, order))
    return {name: float(tensor[0]) for name, tensor in outputs.items()}


@pytest.mark.parametrize("z", [-300, -1, -1.1e-4, -0.9e-4, 0, 1e-12, 0.9e-4, 1.1e-4, 0.3, 20])
def test_phi_functions_match_their_integrals(z):
    expected = [quad(lambda s, k=k: np.exp((1 - s) * z) * s**k, 0, 1)[0] for k in (0, 1)]
    np.testing.assert_allclose(np.ravel(scheme.compute_phi(as_rows(z))), expected, rtol=1e-8)


@pytest.mark.parametrize("rate", [-1e4, -3, 0.5])
def test_order_two_is_exact_for_an_affine_source_of_any_stiffness(rate):
    step_start = evaluate_affine(integrate_affine(2, rate, 3, 0.5), rate, 3)
    step_end = evaluate_affine(2, rate, 3)
    outputs = compute_step(step_start, step_end, 0.5)
    expected = {"defect": 0, "growth": np.exp(rate / 2), "unresolved": 0}
    assert outputs == pytest.approx(expected, abs=1e-10)
    predicted = scheme.predict_start(step_end, None, scheme.make_rule(0.5, 2))
    np.testing.assert_allclose(predicted, step_start["u"], rtol=0, atol=1e-10)


def test_order_one_is_the_explicit_euler_rule():
    outputs = compute_step(evaluate_logistic(0.3), evaluate_logistic(0.2), 0.5, order=1)
    assert outputs["defect"] == pytest.approx(0.2 + 0.5 * 0.2 * 0.8 - 0.3)
    assert outputs["growth"] == pytest.approx(1 + 0.5 * 0.6)


@pytest.mark.parametrize(("order", "quadrature"), [(1, 7), (2, 6)])
def test_source_without_a_rate_uses_the_rectangle_or_trapezoidal_rule(order, quadrature):
    step_start = {"u": as_rows(1), "source": as_rows(5)}
    step_end = {"u": as_rows(3), "source": as_rows(7)}
    assert compute_step(step_start, step_end, 0.5, order) == {"defect": 2 + 0.5 * quadrature}


def test_defect_without_a_source_is_the_change_in_u():
    assert compute_step({"u": as_rows(1)}, {"u": as_rows(3)}, 0.5) == {"defect": 2}


@pytest.mark.parametrize("order", [1, 2])
def test_logistic_growth_converges_at_the_stated_order(order):
    def compute_error(step_count):
        def compute_defect(u, step_end):
            return compute_step(evaluate_logistic(u), step_end, 1 / step_count, order)["defect"]

        u = 0.1
        for _ in range(step_count):
            u = newton(compute_defect, u, args=(evaluate_logistic(u),), tol=1e-12)
        return abs(u - 1 / (1 + 9 / np.e))

    assert np.log2(compute_error(8) / compute_error(16)) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize("order", [1, 2])
def test_growth_is_the_derivative_of_the_defect_in_the_end_value(order):
    lower, middle, upper = (
        compute_step(evaluate_logistic(0.3), evaluate_logistic(u), 0.25, order)
        for u in (0.2 - 1e-5, 0.2, 0.2 + 1e-5)
    )
    assert (upper["defect"] - lower["defect"]) / 2e-5 == pytest.approx(middle["growth"], 1e-8)


@pytest.mark.parametrize("killing_rate", [0.1, 0.5, 0.6, 3, 30, 1e6])
def test_killing_rate_that_starts_within_a_step_keeps_u_non_negative(killing_rate):
    outputs = compute_step(evaluate_affine(1, 0, 0), evaluate_affine(1, -killing_rate, 0), 1)
    assert -1e-12 <= 1 + outputs["defect"] < 1
    assert outputs["growth"] == pytest.approx(1 + outputs["defect"], abs=1e-12)
    assert outputs["unresolved"] == pytest.approx(np.expm1(-killing_rate / 2) ** 4)


def test_control_drift_is_subtracted_from_the_source():
    values = {"u": as_rows(1), "source": as_rows(5), "gradient": as_rows([1, 2])}
    assert compute_step(values, values, 0.5, control=as_rows([3, -1])) == {"defect": 0.5 * 4}


def test_exit_value_is_discounted_from_the_mean_exit_time():
    """A quarter of the weight exits halfway through the step, at a boundary value of 5."""
    exits = {
        "exit_probability": 0.25,
        "survival": 0.75,
        "exit_payoff": 0.25 * 5,
        "elapsed": 0.25 * 0.5,
    }
    exits = {name: as_rows(value) for name, value in exits.items()}
    step_start, rule = evaluate_affine(2, -3, 1), scheme.make_rule(0.4, 2)
    actual = scheme.compute_stopped_defect(as_rows(0.1), step_start, exits, None, rule)
    exit_defect = integrate_affine(5, -3, 1, 0.2) - 2
    np.testing.assert_allclose(actual, 0.75 * 0.1 + 0.25 * exit_defect, rtol=1e-12)


def test_certain_exit_ignores_a_nan_defect_outside_the_domain():
    exits = {"exit_probability": 1, "survival": 0, "exit_payoff": 5, "elapsed": 0.5}
    exits = {name: as_rows(value) for name, value in exits.items()}
    rule = scheme.make_rule(1, 2)
    assert scheme.compute_stopped_defect(as_rows(np.nan), {"u": as_rows(2)}, exits, None, rule) == 3


@pytest.mark.parametrize("gradient", [(1, -2), (0, 0)])
def test_control_variates_have_mean_zero(gradient):
    """Gauss-Hermite quadrature is exact, since the variates are quadratic in the increments."""
    h, (nodes, weights) = 0.3, np.polynomial.hermite_e.hermegauss(3)
    increments = np.sqrt(h) * np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 2)
    diffusion = SimpleNamespace(
        noise_dim=2, apply_sigma_transpose=lambda t, x, gradient: 0.5 * gradient
    )
    step_start = {"x": tf.zeros((9, 2)), "gradient": as_rows(*[gradient] * 9)}
    first_order, second_order = scheme.compute_variates(
        SimpleNamespace(dim=2, diffusion=diffusion), step_start, 0, h, tf.constant(increments)
    )
    np.testing.assert_allclose(first_order, 0.5 * increments @ gradient, atol=1e-15)
    means = np.outer(weights, weights).ravel() @ np.column_stack([first_order, second_order])
    np.testing.assert_allclose(means, 0, atol=1e-14)
