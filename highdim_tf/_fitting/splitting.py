"""The splitting scheme's targets and loss for one time step, as graph code.

u at the step's start is fitted twice: to a predictor, which needs only the step's end, and then to
a corrector, which also uses that first fit. Each function returns rows, which stay on their device,
and a vector of `totals` over them. `main` is 1 on main paths and 0 on exploration paths.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import clip_with_mask, zero_non_finite
from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._fitting.coverage import compute_extremes
from highdim_tf._model.approximant import Approximant
from highdim_tf._model.features import PAYOFF, RADIUS
from highdim_tf._model.links import Link
from highdim_tf._simulation import flux, model_eval, scheme, stepping
from highdim_tf._simulation.blocks import block
from highdim_tf._simulation.boundary_variate import compute_layer_variate, has_boundary_layer
from highdim_tf._simulation.scheme import to_float64

# The number of quantile bins within which rows are compared.
BIN_COUNT = 12
# Exploration paths are downweighted where u's squared change exceeds the typical one by this
# factor.
OUTLIER_RATIO = 4
# On exploration paths the correction is clipped at this multiple of the step's local change.
MAX_CORRECTION = 10
# Beyond this product of step and growth rate, the trapezoidal rule changes sign.
UNSTABLE_GROWTH = 2
# The outputs at the step's end that the corrector needs.
END_OUTPUTS = ("u", "source", "rate", "draw_bias", "layer", *stepping.EXIT_OUTPUTS)
ZERO = np.float64(0)


def compute_predictor(
    equation: Equation,
    approximant: Approximant,
    x: Tensor,
    forward: Tensors,
    mirrored: Tensors,
    rule: Tensor,
    control: Tensor | None = None,
    **read: Any,
) -> Tensors:
    """Return the predictor `guess` of u at `x`, and the `END_OUTPUTS` of both steps as `[2, row]`.

    The antithetic pair `forward` and `mirrored` cancels the first-order noise of the predictor.
    For `LimitedHeads`, also return the `limits`, as `compute_extremes` does.
    """
    moves = [
        stepping.advance(equation, x=x, step_inputs=step_inputs, control=control)
        for step_inputs in (forward, mirrored)
    ]
    step_end = model_eval.evaluate_all(
        equation, approximant, tf.concat([each["x"] for each in moves], 0), **read
    )
    evaluation = step_end
    step_end = model_eval.select_keys(step_end, *END_OUTPUTS, *["gradient"] * (control is not None))
    if equation.robin:
        pairs = {name: tf.concat([m[name] for m in moves], 0) for name in ("x", "contact")}
        step_start = {"x": tf.concat([x, x], 0)}
        step_end = flux.apply_flux(equation, step_start, step_end, pairs, forward["times"][0])
    exits = {
        name: tf.stack([m[name] for m in moves])
        for name in stepping.EXIT_OUTPUTS
        if equation.dirichlet
    }
    if has_boundary_layer(equation):
        layers = [
            compute_layer_variate(equation, approximant, x, each, read)
            for each in (forward, mirrored)
        ]
        exits["layer"] = tf.stack(layers)
    results = _predict_start(equation, following=step_end, rule=rule, control=control, exits=exits)
    if "body.limits" in read["weights"]:
        ends = results
        if equation.has_gradient_term:
            # The range of u evolves as at an extremum, where the gradient is zero.
            flat = model_eval.evaluate_source(
                equation,
                approximant,
                **model_eval.select_keys(evaluation, "x", "u"),
                gradient=tf.zeros_like(evaluation["x"]),
                weights=read["weights"] if equation.source.nonlocal_count else None,
                at=read["at"],
            )
            flat = model_eval.select_keys(step_end | flat, *END_OUTPUTS)
            ends = _predict_start(equation, following=flat, rule=rule, exits=exits)
        ends = model_eval.select_keys(ends, *END_OUTPUTS)
        results |= _limit_guess(equation, guess=results["guess"], ends=ends, rule=rule)
    if equation.jump_process:
        results |= {"x": x, "jump_rounds": moves[0]["jump_rounds"] + moves[1]["jump_rounds"]}
    return results


@block
def _limit_guess(equation: Equation, guess: Tensor, ends: Tensors, rule: Tensor) -> Tensors:
    """Return the range of the predictions from `ends` as `limits`, and `guess` clipped to it."""
    predictions = tf.reshape(scheme.predict_start(ends, None, rule), [-1, 1])
    limits = compute_extremes(predictions, [to_float64(tf.math.is_finite(predictions[:, 0]))])
    return {"guess": clip_with_mask(guess, -limits[0, 0], limits[0, 1])[0], "limits": limits}


@block
def _predict_start(
    equation: Equation,
    following: Tensors,
    rule: Tensor,
    control: Tensor | None = None,
    exits: Tensors | None = None,
) -> Tensors:
    if control is not None:
        following["source"] = scheme.compute_running_cost(
            following, tf.concat([control, control], 0)
        )
    shape = tf.constant([2, -1])
    ends = {
        name: to_float64(tf.reshape(following[name], shape))
        for name in END_OUTPUTS
        if name in following
    }
    ends |= exits or {}
    return ends | {"guess": tf.reduce_mean(scheme.predict_start(ends, None, rule), 0)}


def compute_row_weights(
    link: Link, guess: Tensor, pre_activation: Tensor, features: Tensor, main: Tensor
) -> Tensors:
    """Return each row's `weight`, and the `change` from `pre_activation` to that of `guess`.

    Exploration paths are downweighted where u changes far faster than on the main paths. The
    `totals` are of `guess` squared on main paths, of usable rows, and of negative values of
    `guess`.
    """
    change = link.invert_exactly(guess) - pre_activation
    squares = tf.square(change)
    is_usable = tf.math.is_finite(squares + to_float64(tf.reduce_sum(features, 1)))
    usable, squares = to_float64(is_usable), tf.where(is_usable, squares, ZERO)
    bins, usable_main = _assign_bins(features), usable * main
    bin_mean = _average_in_bins(bins, squares)
    main_mean = tf.math.divide_no_nan(tf.reduce_sum(squares * main), tf.reduce_sum(main))
    median = tf.reduce_min(tf.math.top_k(bin_mean, tf.size(bin_mean) // 2 + 1, sorted=False).values)
    threshold = OUTLIER_RATIO * tf.maximum(main_mean, median) + np.finfo(np.float64).tiny
    return {
        "change": change,
        "weight": tf.maximum(usable_main, usable * threshold / tf.maximum(bin_mean, threshold)),
        "bins": bins,
        "extremes": compute_extremes(features, [usable_main, usable]),
        "totals": sum_columns(
            _weight_squares(main, guess), usable, to_float64(link.sign * guess < 0)
        ),
    }


def compute_corrector(
    equation: Equation,
    current: Tensors,
    t: Tensor,
    main: Tensor,
    predicted: Tensors,
    rule: Tensor,
    control: Tensor | None = None,
    limits: Tensor | None = None,
) -> Tensors:
    """Return the corrector's `target`, given the first fit's outputs `current` at the step's start.

    The `totals` are of squares on main paths: of the target, of u, and of the corrections on rows
    where the step is unstable. The target is clipped to `limits`.
    """
    if control is not None:
        current = current | {"source": scheme.compute_running_cost(current, control)}
    u, h = to_float64(current["u"]), rule[0]
    defects = scheme.compute_defect(current, predicted, None, rule)["defect"]
    if "draw_bias" in current:
        defects -= h / 2 * (current["draw_bias"] + predicted["draw_bias"])
    if equation.dirichlet:
        defects = scheme.compute_exit_defect(equation, defects, current, predicted, None, t, rule)
    if "layer" in predicted:
        defects -= to_float64(current["boundary_jump"] * predicted["layer"])
    correction = tf.reduce_mean(defects, 0)
    checked = [u + correction, u]
    if "rate" in current:
        checked.append(
            tf.where(h * to_float64(current["rate"]) > UNSTABLE_GROWTH, correction, ZERO)
        )

    # The corrector can overshoot where exploration paths are too far out for this step size.
    squared_change = tf.square(predicted["guess"] - u) + tf.reduce_mean(
        tf.square(predicted["u"] - u), 0
    )
    squared_change = zero_non_finite(squared_change) * tf.sign(predicted["weight"])
    limit = MAX_CORRECTION * tf.sqrt(_average_in_bins(predicted["bins"], squared_change))
    clipped = tf.maximum(tf.minimum(zero_non_finite(correction), limit), -limit)
    target = u + tf.where(main > 0, correction, clipped)
    return {
        "target": target if limits is None else clip_with_mask(target, *tf.unstack(limits, 2))[0],
        "totals": tf.reduce_sum(_weight_squares(main, tf.stack(checked)), 1),
    }


def compute_loss(residual: Tensor, weight: Tensor, main: Tensor) -> Tensors:
    """Return the `totals` of the weighted loss, the weights, and the loss on main paths."""
    return {
        "totals": sum_columns(
            _weight_squares(weight, residual), weight, _weight_squares(main, residual)
        )
    }


def sum_columns(*columns: Tensor) -> Tensor:
    return tf.reduce_sum(tf.stack(columns), 1)


def _weight_squares(weight: Tensor, values: Tensor) -> Tensor:
    return tf.math.multiply_no_nan(tf.square(values), weight)


def _assign_bins(features: Tensor) -> Tensor:
    """Return `[radius or g, row, bin]`: orthonormal indicators of their quantile bins."""
    keys = zero_non_finite(tf.transpose(tf.gather(features, [RADIUS, PAYOFF], axis=1)))
    row_count = tf.shape(keys)[1]
    ascending = -tf.math.top_k(-keys, row_count).values
    bin_edges = tf.gather(
        ascending, row_count * np.arange(1, BIN_COUNT, dtype=np.int32) // BIN_COUNT, axis=1
    )
    indicators = tf.one_hot(
        tf.raw_ops.LowerBound(sorted_inputs=bin_edges, values=keys), BIN_COUNT, 1.0 + ZERO
    )
    return tf.math.divide_no_nan(indicators, tf.sqrt(tf.reduce_sum(indicators, 1, keepdims=True)))


def _average_in_bins(bins: Tensor, values: Tensor) -> Tensor:
    """Return the mean of `values` over each row's radius bin or g bin, whichever is larger."""
    return tf.reduce_max(
        bins @ tf.matmul(bins, tf.expand_dims(values, 1), transpose_a=True), [0, 2]
    )
