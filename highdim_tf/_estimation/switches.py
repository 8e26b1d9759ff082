"""Optimal switching: where a path switches, its adjoint continues in the new component."""

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.components import with_component
from highdim_tf._equation.equation import Equation


def apply_switch(
    equation: Equation, x: Tensor, margin: Tensor, transfer: Tensor, arriving: Tensor, seed: Tensor
) -> Tensors:
    """Return the new `x` and `adjoint`. A component is sampled by its weight in `transfer`."""
    weights = tf.cast(transfer, tf.float64)
    cumulative = tf.cumsum(tf.abs(weights), 1)
    uniform_samples = tf.random.stateless_uniform(
        tf.shape(arriving), seed, dtype=tf.float64, alg="philox"
    )
    index = tf.reduce_sum(
        tf.cast(cumulative[:, :-1] <= uniform_samples[:, None] * cumulative[:, -1:], tf.int32), 1
    )
    factor = tf.sign(tf.gather(weights, index, batch_dims=1)) * cumulative[:, -1]
    is_switching = margin < 0
    return {
        "x": tf.where(is_switching[:, None], with_component(x, index), x),
        "adjoint": tf.math.multiply_no_nan(arriving, tf.where(is_switching, factor, np.float64(1))),
    }
