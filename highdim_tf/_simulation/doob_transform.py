"""Importance sampling along the gradient of log u, which is Doob's h-transform.

Ahead of a front, u comes from the few paths that run toward it. With this drift all paths do, and
the adjoint times u stays bounded.
"""

import tensorflow as tf

from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._simulation.blocks import block

# The largest shift of a step's increment, in standard deviations, since a model's tail is poor.
MAX_SHIFT = 1.5


@block
def tilt_step(
    equation: Equation, current: Tensors, adjoint: Tensor, noise: Tensor, times: Tensor
) -> Tensors:
    """Return the shifted `noise` of a step, its likelihood `ratio`, and `adjoint` times that.

    `current` is the model's evaluation at the step's start, and `times` has a row per substep.
    """
    t, durations = times[0, 0], times[:, 2]
    h = tf.reduce_sum(durations)
    log_gradient = current["gradient"][:, : equation.dim] / current["u"][:, None]
    drift = zero_non_finite(equation.diffusion.apply_sigma_transpose(t, current["x"], log_gradient))
    drift = zero_non_finite(tf.clip_by_norm(drift, MAX_SHIFT * tf.math.rsqrt(h), 1))
    if equation.needs_substeps:
        increment, shift = tf.reduce_sum(noise, 0), durations[:, None, None] * drift
    else:
        increment, shift = noise, h * drift
    ratio = tf.exp(-tf.cast(tf.reduce_sum(drift * (increment + h / 2 * drift), 1), tf.float64))
    return {"noise": noise + shift, "ratio": ratio, "adjoint": adjoint * ratio}
