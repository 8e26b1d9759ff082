"""A network for u over the region at path time 0, which corrects the model's first step."""

from typing import Any

import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._model.conditioned import compute_free_fraction
from highdim_tf._model.conditions import ValueAndGradient
from highdim_tf._model.network import apply_silu
from highdim_tf._model.part import Part, Trained, Weight


class StartNetwork(Part):
    """Dense SiLU layers on standardised x. It has seen only the box from `low` to `high`."""

    centre: Weight
    inverse_scale: Weight
    low: Weight
    high: Weight
    # The path time over which the correction decays to 0.
    duration: Weight
    # `[input + 1, output]` per layer. The last row is the bias.
    kernels: Trained

    def call(self, x: Tensor, gradient: bool = False) -> ValueAndGradient:
        hidden, derivatives = (x - self.centre) * self.inverse_scale, []
        for kernel in self.kernels[:-1]:
            hidden, derivative = apply_silu(hidden @ kernel[:-1] + kernel[-1])
            derivatives.append(derivative)
        head = self.kernels[-1]
        u = tf.squeeze(hidden @ head[:-1] + head[-1], 1)
        if not gradient:
            return ValueAndGradient(u, None)
        cotangent = tf.transpose(head[:-1])
        for kernel, derivative in zip(self.kernels[-2::-1], derivatives[::-1], strict=True):
            cotangent = tf.matmul(cotangent * derivative, kernel[:-1], transpose_b=True)
        return ValueAndGradient(u, cotangent * self.inverse_scale)

    def evaluate_model(self, inner: Any, x: Tensor, when: Tensor, gradient: bool) -> Tensors:
        """Return the outputs of the `ValueFunction` `inner`, plus the difference from it.

        The difference is taken at the nearest point of the box, so the derivative in a coordinate
        that the region fixes is that of `inner`. It vanishes on a Dirichlet boundary.
        """
        outputs: Tensors = inner.call(x, when, gradient)
        nearest = tf.minimum(tf.maximum(x, self.low), self.high)
        own, first = self.call(nearest, gradient), inner.evaluate_first_node(nearest, gradient)
        difference = ValueAndGradient(own.u - first["u"], None)
        if gradient:
            is_inside = tf.cast((x > self.low) & (x < self.high), x.dtype)
            difference = difference._replace(
                gradient=is_inside * (own.gradient - first["gradient"])
            )
        weight = tf.nn.relu(1 - tf.cast(when[0], x.dtype) / self.duration)
        u = ValueAndGradient(outputs["u"], outputs.get("gradient"))
        if inner.edge:
            free = compute_free_fraction(inner, x, when[0], gradient)
            if gradient:
                u = u._replace(gradient=u.gradient + weight * difference.u[:, None] * free.gradient)
            weight *= free.u
        u = u.add_scaled(weight, difference)
        return outputs | {name: each for name, each in u._asdict().items() if each is not None}
