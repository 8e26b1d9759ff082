"""Optimizer steps on one round's labels, as graph code. The trained weights are one flat vector.

The affine part of u at each time is by far the stiffest direction of the loss, and would limit the
learning rate for all others. So it has a small weight in the loss, and takes Newton steps.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._fitting.labels import get_label_columns, split_label_columns
from highdim_tf._fitting.soap import MAX_ROTATED_SIZE, WeightLayout, compute_direction
from highdim_tf._model.approximant import Approximant
from highdim_tf._model.features import Inputs

# A mini-batch is this many times, and this many paths at each.
GROUPS_PER_STEP, PATHS_PER_GROUP = 8, 32
# The weight of u in the loss. Its label is about as noisy as a whole gradient's, and as informative
# as one entry of it.
VALUE_WEIGHT = 0.5
# The weight that the affine error keeps in the loss. Without it, the hidden layers would add affine
# terms that vary in time too fast for the Newton steps on the modes to cancel.
AFFINE_WEIGHT = 0.3


class NetworkLayout(WeightLayout):
    """The layout of a `SpaceTimeNetwork`."""

    @cached_property
    def blocks(self) -> list[Array]:
        """The two dense layers, and the last layer as one matrix as far as that can be rotated."""
        indices = self.indices
        blocks = [
            np.concatenate([indices["first"], indices["from_features"], indices["biases"][:, 0]]),
            np.concatenate([indices["second"], indices["biases"][:, 1]]),
        ]
        last_layer = indices["affine"][:, 0]
        for name in ("heads", "linear", "ridges", "quadratic"):
            columns = indices[name].reshape(len(last_layer), -1)
            if last_layer.shape[1] + columns.shape[1] <= MAX_ROTATED_SIZE:
                last_layer = np.concatenate([last_layer, columns], 1)
            else:
                blocks.append(indices[name])
        return [*blocks, last_layer]


@dataclass(frozen=True)
class Descent:
    """A kernel that takes one step per row of `plan["picks"]`.

    Each row indexes `GROUPS_PER_STEP` groups of `PATHS_PER_GROUP` rows of `table`. `duals` projects
    a function of the time onto the modes. Without `trusts_gradients`, only the labels of u count.
    Returns the new `state`, which holds the `flat` weights and the optimizer's moments, and the
    means over the steps of the `loss`, the `weights`, and the loss's `gradient`.
    """

    layout: WeightLayout

    def __call__(
        self,
        equation: Equation,
        approximant: Approximant,
        table: Tensor,
        weights: Tensors,
        state: Tensors,
        bases: Tensors,
        plan: Tensors,
        trusts_gradients: bool,
    ) -> Tensors:
        layout, step_count = self.layout, tf.shape(plan["rates"])[0]
        path_groups = tf.reshape(
            table, [-1, PATHS_PER_GROUP, sum(get_label_columns(equation).values())]
        )
        groups_per_time = tf.shape(path_groups)[0] // tf.shape(table)[0]
        shapes = dict(layout.shapes)
        units = tf.ensure_shape(plan["units"], [sum(layout.sizes)])

        def train_step(index: Tensor, state: Tensors, sums: Tensors) -> tuple[Tensor, ...]:
            flat, picks = state["flat"], tf.ensure_shape(plan["picks"][index], [GROUPS_PER_STEP])
            mixture, duals = (
                tf.ensure_shape(
                    tf.gather(each, picks // groups_per_time),
                    [GROUPS_PER_STEP, shapes["affine"][0]],
                )
                for each in (weights["body.modes"], plan["duals"])
            )
            trained = {f"body.{name}": each for name, each in layout.split(flat).items()}
            # The hand-written derivative needs a symmetric quadratic form.
            form = trained["body.quadratic"]
            trained["body.quadratic"] = (form + tf.linalg.matrix_transpose(form)) / 2
            model, batch = approximant.bind(weights | trained), tf.gather(path_groups, picks)
            row_weights = tf.gather(
                tf.reshape(plan["row_weights"], [-1, PATHS_PER_GROUP, 1]), picks
            )
            loss, gradient, affine = _compute_loss(
                equation, model, flat, mixture, batch, row_weights, trusts_gradients
            )
            relative_gradient = gradient / plan["amplitude"] * (units / plan["amplitude"])
            direction, moments = compute_direction(layout, relative_gradient, state, bases)
            constant, linear = tf.split(tf.matmul(duals, affine, True), [1, equation.state_dim], 1)
            newton = [
                tf.reshape(tf.pad(part, [[0, 0], [0, shapes[name][2] - part.shape[1]]]), [-1])
                for name, part in (("affine", constant), ("linear", linear))
            ]
            newton.append(tf.zeros(sum(layout.sizes[2:]), flat.dtype))
            flat -= plan["rates"][index] * plan["factors"] * units * direction + tf.concat(
                newton, 0
            )
            flat = tf.ensure_shape(flat, units.shape)
            terms = {"loss": loss, "weights": flat, "gradient": gradient}
            return index + 1, moments | {"flat": flat}, {k: sums[k] + terms[k] for k in sums}

        zeros = tf.zeros_like(units)
        sums = {"loss": tf.zeros([], units.dtype), "weights": zeros, "gradient": zeros}
        _, state, sums = tf.while_loop(
            lambda index, *_: index < step_count, train_step, (0, layout.ensure_shapes(state), sums)
        )
        return state | {name: sums[name] / tf.cast(step_count, units.dtype) for name in sums}


def _compute_loss(
    equation: Equation,
    model: Any,
    flat: Tensor,
    mixture: Tensor,
    batch: Tensor,
    row_weights: Tensor,
    trusts_gradients: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean squared error of u and its gradient, dloss/d`flat`, and the affine error.

    The affine error is `[time, 1 + state_dim]`, and counts in the others by `AFFINE_WEIGHT`.
    """
    body, state_dim, labels = model.body, equation.state_dim, split_label_columns(equation, batch)

    weight = labels["weight"] * row_weights
    is_valid = tf.sign(weight)
    normalised_weight = tf.math.divide_no_nan(weight, tf.reduce_sum(weight, 1, keepdims=True))

    def to_rows(tensor: Tensor) -> Tensor:
        return tf.reshape(tensor, [GROUPS_PER_STEP * PATHS_PER_GROUP, tensor.shape[2]])

    def to_groups(tensor: Tensor, length: int) -> Tensor:
        return tf.reshape(tensor, [GROUPS_PER_STEP, PATHS_PER_GROUP, length])

    def mask_invalid(tensor: Tensor) -> Tensor:
        return tf.math.multiply_no_nan(tensor, is_valid)

    def mean(tensor: Tensor) -> Tensor:
        return tf.matmul(normalised_weight, tensor, transpose_a=True)

    x, g = to_rows(labels["x"]), tf.reshape(labels["g"], [-1])
    features, scaled, pull_back = model.features.linearise(x, g)
    coordinates = body.compute_coordinates(Inputs(features, scaled, g, x))
    coordinates = mask_invalid(to_groups(coordinates, body.first.shape[0]))
    features = mask_invalid(to_groups(features, body.from_features.shape[0]))
    derivatives = body.differentiate(mixture, state_dim, coordinates, features, labels["g"])

    by_scaled, by_natural = tf.split(to_rows(derivatives.by_coordinates), [state_dim, -1], 1)
    by_features = to_rows(derivatives.by_features)
    by_g = derivatives.by_g + to_groups(model.features.payoff.pull_back(by_features), 1)
    direct = to_groups(pull_back(by_features, by_scaled), state_dim) + by_g * labels["g_slope"]
    gradient = direct
    if body.natural:
        gradient += to_groups(body.natural.pull_back(x, by_natural), state_dim)
    # Gradients are compared in standardised coordinates.
    stretch = to_groups(model.features.get_local_scale(x), state_dim)
    u_error, gradient_error = (
        derivatives.pre_activation - labels["u"],
        mask_invalid((gradient - labels["gradient"]) * stretch),
    )
    mean_gradient_error = mean(gradient_error) * float(trusts_gradients)
    linear_error = tf.reduce_sum(
        mean_gradient_error * coordinates[..., :state_dim], 2, keepdims=True
    )
    offset = mean(mask_invalid(u_error - linear_error))
    u_error = mask_invalid(u_error - (1 - AFFINE_WEIGHT) * (linear_error + offset))
    gradient_error -= (1 - AFFINE_WEIGHT) * mean_gradient_error
    gradient_error *= float(trusts_gradients)

    outputs, errors = [derivatives.pre_activation], [weight * u_error * (VALUE_WEIGHT / state_dim)]
    if trusts_gradients:
        outputs.append(direct)
        errors.append(weight * gradient_error * stretch)
        if body.natural:
            outputs.append(by_natural)
            errors.append(body.natural.push_forward(x, to_rows(errors[1])))
    (loss_gradient,) = tf.gradients(outputs, flat, errors)
    squares = [tf.reduce_sum(weight * tf.square(each)) for each in (u_error, gradient_error)]
    loss = (squares[0] / state_dim + squares[1]) / (GROUPS_PER_STEP * PATHS_PER_GROUP)
    return loss, loss_gradient, tf.concat([offset, mean_gradient_error], 2)[:, 0]
