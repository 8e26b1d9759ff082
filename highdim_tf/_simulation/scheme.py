"""The time-stepping scheme, expressed as the defect of a model over one step, in float64.

Order 2 is an exponential trapezoidal rule. It freezes the rate dF/du at the step's start,
integrates that linear part exactly, and interpolates the rest of F between the step's ends, so
stiff reactions are stable. Order 1 is the explicit rule of the deep splitting papers.

`current` and `following` are evaluations at a step's start and end. `control` is the drift that the
path followed in addition to the equation's own, and `rule` is (step size, order - 1).
"""

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.equation import Equation

# Below this abs(z), the series of `compute_phi` is more accurate than its closed form.
SERIES_THRESHOLD = 1e-4
# The change of the rate over a step may remove this fraction of u before it is damped. Smooth stiff
# reactions stay below it.
DAMPING_THRESHOLD = 0.25


def make_rule(h: float, order: int) -> Array:
    return np.array([h, order - 1], np.float64)


def to_float64(tensor: Tensor) -> Tensor:
    return tf.cast(tensor, tf.float64)


def compute_phi(z: Tensor) -> tuple[Tensor, Tensor]:
    """Return (e^z - 1) / z and (e^z - 1 - z) / z^2."""
    divide = tf.math.divide_no_nan
    closed_form = divide(divide(tf.math.expm1(z), z) - 1, z)
    phi2 = tf.where(tf.abs(z) < SERIES_THRESHOLD, 1 / 2 + z / 6, closed_form)
    return 1 + z * phi2, phi2


def compute_running_cost(evaluation: Tensors, control: Tensor | None) -> Tensor:
    """Return F less control . grad u, which a path that follows `control` accounts for."""
    if control is None:
        return evaluation["source"]
    return evaluation["source"] - to_float64(tf.reduce_sum(control * evaluation["gradient"], 1))


def predict_start(step_end: Tensors, control: Tensor | None, rule: Tensor) -> Tensor:
    """Return a first-order prediction of u at a step's start from its end alone."""
    h, is_second_order = tf.unstack(rule, 2)
    u = to_float64(step_end["u"])
    if "survival" in step_end:
        u = step_end["exit_payoff"] + tf.math.multiply_no_nan(u, step_end["survival"])
        h *= step_end["survival"] + step_end["elapsed"]
    if "source" not in step_end:
        return u
    duration = (
        h * compute_phi(is_second_order * h * to_float64(step_end["rate"]))[0]
        if "rate" in step_end
        else h
    )
    return u + duration * compute_running_cost(step_end, control)


def compute_defect(
    step_start: Tensors, step_end: Tensors, control: Tensor | None, rule: Tensor
) -> Tensors:
    """Return the `defect` that the step adds to u at its start.

    If F depends on u, also return `growth`, the defect's derivative in u at the end, and
    `unresolved`, the fraction of that u which may be wrong because the rate changes too much within
    the step. With a Robin boundary, `step_end` comes from `flux.apply_flux`.
    """
    terms = _integrate_source(step_start, step_end, control, rule)
    if "flux_growth" in step_end:
        terms["growth"] = terms.get("growth", 1) * step_end["flux_growth"]
    return terms


def _integrate_source(
    step_start: Tensors, step_end: Tensors, control: Tensor | None, rule: Tensor
) -> Tensors:
    h, is_second_order = tf.unstack(rule, 2)
    u = to_float64(step_end["u"])
    change = u - to_float64(step_start["u"])
    if "source" not in step_start:
        return {"defect": change}
    sources = compute_running_cost(step_start, control), compute_running_cost(step_end, control)
    if "rate" not in step_start:
        start_weight = is_second_order * h / 2
        return {"defect": change + start_weight * sources[0] + (h - start_weight) * sources[1]}
    rate = is_second_order * to_float64(step_start["rate"])
    z = h * rate
    phi1, phi2 = compute_phi(z)
    start_weight = is_second_order * h * phi2
    end_weight = h * phi1 - start_weight
    # The rule is explicit in the rate's change over the step. A large decrease would remove more
    # than all of u, so beyond `DAMPING_THRESHOLD` the factor decays exponentially.
    rate_change = end_weight * (to_float64(step_end["rate"]) - rate)
    decrease = tf.minimum(is_second_order * rate_change, -DAMPING_THRESHOLD)
    damping = (
        (1 - DAMPING_THRESHOLD) * tf.exp((decrease + DAMPING_THRESHOLD) / (1 - DAMPING_THRESHOLD))
        - 1
    ) / decrease
    lost_fraction = tf.math.expm1(tf.minimum(is_second_order * rate_change, 0))
    # The factor on `change` is e^z - end_weight * rate, which is positive for any stiffness.
    undamped = (
        (1 + start_weight * rate) * change + start_weight * sources[0] + end_weight * sources[1]
    )
    return {
        "defect": undamped + (damping - 1) * end_weight * (sources[1] - rate * u),
        "growth": 1 + z * phi1 + damping * rate_change,
        "unresolved": tf.square(tf.square(lost_fraction)),
    }


def compute_exit_defect(
    equation: Equation,
    defect: Tensor,
    step_start: Tensors,
    exits: Tensors,
    control: Tensor | None,
    t: Tensor,
    rule: Tensor,
) -> Tensor:
    """Return `compute_stopped_defect` plus the noise after the exit, projected on the gradient.

    That term has mean zero, and keeps the first-order control variate effective for paths that
    exit.
    """
    exposure = equation.diffusion.apply_sigma_transpose(
        t, step_start["x"], step_start["gradient"][:, : equation.dim]
    )
    correction = to_float64(tf.reduce_sum(exposure * exits["overshoot"], -1))
    return compute_stopped_defect(defect, step_start, exits, control, rule) + correction


def compute_stopped_defect(
    defect: Tensor, step_start: Tensors, exits: Tensors, control: Tensor | None, rule: Tensor
) -> Tensor:
    """Combine the survivors' `defect` with that of an exponential Euler step up to the exit."""
    h, is_second_order = tf.unstack(rule, 2)
    change = exits["exit_payoff"] - tf.math.multiply_no_nan(
        to_float64(step_start["u"]), exits["exit_probability"]
    )
    if "source" in step_start:
        source_integral = h * exits["elapsed"] * compute_running_cost(step_start, control)
        if "rate" in step_start:
            exit_fraction = tf.math.divide_no_nan(exits["elapsed"], exits["exit_probability"])
            z = is_second_order * h * exit_fraction * to_float64(step_start["rate"])
            change, source_integral = tf.exp(z) * change, compute_phi(z)[0] * source_integral
        change += tf.where(exits["elapsed"] > 0, source_integral, np.float64(0))
    return tf.math.multiply_no_nan(defect, exits["survival"]) + change


def compute_post_exit_variates(
    equation: Equation, step_start: Tensors, exits: Tensors, t: Tensor, h: Tensor, noise: Tensor
) -> Tensor:
    """Return the part of the second-order control variates that accrued after an exit."""
    if equation.needs_substeps or equation.jump_process:
        # The overshoot is then a mean over several exits, which does not determine its square.
        return np.float64(0)
    exit_probability, elapsed = (
        tf.expand_dims(exits[name], 1) for name in ("exit_probability", "elapsed")
    )
    noise_until_exit = noise - tf.math.divide_no_nan(
        exits["overshoot"], tf.cast(exit_probability, noise.dtype)
    )
    full_step, until_exit = (
        compute_variates(equation, step_start, t, h, each)[1] for each in (noise, noise_until_exit)
    )
    # Without noise, the variates are minus their expected squares.
    expected = -compute_variates(equation, step_start, t, h, tf.zeros_like(noise))[1]
    unused = (
        tf.math.multiply_no_nan(full_step - until_exit, exit_probability)
        - (exit_probability - elapsed) * expected
    )
    return zero_non_finite(unused)


def compute_variates(
    equation: Equation, step_start: Tensors, t: Tensor, h: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Return zero-mean control variates: the first-order change of u, and two of second order.

    The latter, `[row, 2]`, are the centred square of `noise` overall and along the gradient.
    """
    exposure = equation.diffusion.apply_sigma_transpose(
        t, step_start["x"], step_start["gradient"][:, : equation.dim]
    )
    products = (exposure * noise, tf.square(exposure), tf.square(noise))
    martingale_increment, variance_rate, square = (
        to_float64(tf.reduce_sum(product, 1)) for product in products
    )
    noise_dim = equation.diffusion.noise_dim
    ratio = tf.math.divide_no_nan(tf.square(martingale_increment), h * variance_rate)
    along_gradient = tf.where(variance_rate > 1e-30, ratio - 1, np.float64(0))
    return martingale_increment, tf.stack(
        [(square / h - noise_dim) / np.sqrt(noise_dim), along_gradient], 1
    )
