"""Interactions of weighted particles, as graph code whose cost is linear in the particle count.

A particle's state is x followed by the values of its interactions, so that steppers and
boundaries treat those values like parameters.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced, compute_digest
from highdim_tf._core.types import Tensor, Tensors, UserFunction
from highdim_tf._equation.arguments import match_arguments
from highdim_tf._equation.binding import Binder, BoundFunction, Shape
from highdim_tf._equation.frozen import FieldBinder
from highdim_tf._problem.density import Interaction

BROADCAST_TOLERANCE = 1e-2


def _match_kernel_shape(shape: Shape, dim: int) -> Shape | None:
    """one number or one vector per pair of points, shape [...] or [..., k]"""
    return shape if len(shape) <= 1 else None


class BoundInteraction:
    """A traced `Interaction`. It occupies `column_count` columns of the state."""

    def __init__(self, binder: Binder, name: str, interaction: Interaction) -> None:
        kernel = interaction.kernel if callable(interaction.kernel) else lambda: interaction.kernel
        label = f"The kernel of interactions[{name!r}]"
        self.kernel = binder.bind(label, kernel, ("t", "x", "y"), _match_kernel_shape)
        self.is_normalized, self.column_count = interaction.normalize, math.prod(self.kernel.shape)
        self.is_pairwise = "x" in self.kernel.names
        self.broadcasting_kernel = None
        if {"x", "y"} <= set(self.kernel.names):
            self.broadcasting_kernel = _trace_broadcasting(binder, kernel, self.kernel)
        graphs = filter(None, (self.kernel.traced, self.broadcasting_kernel))
        self.fingerprint = compute_digest(
            name, *(each.fingerprint for each in graphs), self.is_normalized
        )

    def evaluate(
        self, t: Tensor, x: Tensor, weights: Tensor, mass: Tensor, partners: Tensor
    ) -> Tensor:
        """Return the interaction at each particle, `[population, particle, column]`.

        `x` is `[population, particle, d]`, each row of `weights` sums to 1, and `mass` is
        `[population]`. A kernel that names x is summed over k partners: `partners`, `[group, k]`,
        lists them for the particles whose index is `group` modulo the number of groups.
        """
        shape, dim = tf.shape(weights), x.shape[2]
        if self.is_pairwise:
            partner_count = tf.shape(partners)[1]
            groups = tf.transpose(tf.reshape(x, [shape[0], partner_count, -1, dim]), [0, 2, 1, 3])
            y = tf.gather(x, partners, axis=1)
            values = self.evaluate_pairs(t, groups[:, :, :, None], y[:, :, None])
            # XLA vectorises this as a product, and not as a reduction.
            total = tf.einsum("pgijc,pgj->pigc", values, tf.gather(weights, partners, axis=1))
            total *= tf.cast(shape[1] / partner_count, x.dtype)
            total = tf.reshape(total, [shape[0], shape[1], self.column_count])
        else:
            rows = tf.reshape(x, [-1, dim])
            (values,) = self.kernel.traced("value", t=t, x=rows, y=rows)
            if self.kernel.per_point:
                values = weights[:, None] @ tf.reshape(
                    values, [shape[0], shape[1], self.column_count]
                )
            total = tf.reshape(values, [-1, 1, self.column_count])
        total = total if self.is_normalized else total * mass[:, None, None]
        return tf.broadcast_to(total, [shape[0], shape[1], self.column_count])

    def evaluate_pairs(self, t: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Return the kernel on the broadcast of `x` and `y`, with a last axis of columns."""
        shape = tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(y))
        if self.broadcasting_kernel:
            (values,) = self.broadcasting_kernel("value", t=t, x=x, y=y)
        else:
            x, y = (tf.reshape(tf.broadcast_to(each, shape), [-1, x.shape[-1]]) for each in (x, y))
            (values,) = self.kernel.traced("value", t=t, x=x, y=y)
        return tf.reshape(values, tf.concat([shape[:-1], [self.column_count]], 0))


def _trace_broadcasting(
    binder: Binder, kernel: UserFunction, bound: BoundFunction
) -> Traced | None:
    """Return the kernel for x and y that broadcast, if it gives the values of explicit pairs.

    What it computes from x alone or from y alone then costs one pass per particle, not per pair.
    """
    names, call = match_arguments("kernel", kernel, ("t", "x", "y"), (), False)
    dim, dtype = binder.dim, binder.dtype

    def evaluate(inputs: Tensors) -> Tensors:
        given = {name: binder._build_argument(name, inputs, bound.form) for name in names}
        return {"value": tf.cast(call(given), dtype)}

    points = np.vstack([binder.trial["x"][:6], binder.trial["y"][:6]]).astype(dtype)
    t, x = binder.trial["t"].astype(dtype), points.reshape(2, 2, 3, 1, dim)
    y = np.roll(points, 5, 0).reshape(2, 2, 1, 3, dim)
    pairs = [each.reshape(-1, dim) for each in np.broadcast_arrays(x, y)]
    expected = bound.traced("value", t=t, x=pairs[0], y=pairs[1])[0].numpy()
    specs = {"x": [None] * 4 + [dim], "y": [None] * 4 + [dim], "t": []}
    try:
        traced = Traced.from_function(
            evaluate, {k: tf.TensorSpec(shape, dtype) for k, shape in specs.items()}
        )
        actual = traced("value", t=t, x=x, y=y)[0].numpy().reshape(expected.shape)
    except Exception:
        return None
    # The trial points are close together, so compare with the variation and not the magnitude.
    variation = np.ptp(expected)
    is_equal = np.abs(actual - expected).max() <= BROADCAST_TOLERANCE * variation
    return traced if variation and is_equal else None


class InteractionBinder(FieldBinder):
    """Binds functions that name interactions, and calls mu by its name in a `DensityProblem`."""

    def bind(self, label: str, *arguments: Any, **options: Any) -> BoundFunction:
        return super().bind("drift" if label == "mu" else label, *arguments, **options)
