"""A local correction that matches the model's gradient at x0 to its Monte Carlo estimate."""

import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._model.conditions import ValueAndGradient
from highdim_tf._model.part import Part, Weight


class Anchor(Part):
    """A linear function times a Gaussian window at `centre`, decaying to 0 over the first step."""

    centre: Weight
    slope: Weight
    inverse_radius: Weight
    duration: Weight

    def call(
        self,
        x: Tensor,
        s: Tensor,
        results: Tensors,
        boundary_factor: ValueAndGradient | None = None,
    ) -> Tensors:
        """Return the corrected `u`, and the corrected `gradient` if `results` has one.

        `boundary_factor` is an extra factor on the correction that vanishes on a Dirichlet
        boundary.
        """
        offset = x - self.centre
        scaled = offset * self.inverse_radius
        time_factor = tf.nn.relu(1 - tf.cast(s, x.dtype) / self.duration)
        window = time_factor * tf.exp(-tf.reduce_sum(tf.square(scaled), 1, keepdims=True) / 2)
        correction = window * tf.reduce_sum(offset * self.slope, 1, keepdims=True)
        correction_gradient = None
        if "gradient" in results:
            correction_gradient = window * self.slope - correction * scaled * self.inverse_radius
        u = ValueAndGradient(results["u"], results.get("gradient"))
        if boundary_factor is None:
            boundary_factor = ValueAndGradient(tf.ones_like(u.u), None)
        u = u.add_scaled(
            boundary_factor.u, ValueAndGradient(tf.squeeze(correction, 1), correction_gradient)
        )
        if u.gradient is None:
            return {"u": u.u}
        boundary_term = (
            0 if boundary_factor.gradient is None else correction * boundary_factor.gradient
        )
        return {"u": u.u, "gradient": u.gradient + boundary_term}
