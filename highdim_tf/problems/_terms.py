"""Terms that several equations share. No term is a lambda or a closure, so problems pickle."""

import tensorflow as tf


def squared_norm(x: tf.Tensor) -> tf.Tensor:
    """Return |x|^2 over the last axis."""
    return tf.reduce_sum(tf.square(x), -1)


def sine(u: tf.Tensor) -> tf.Tensor:
    """Return the sine-Gordon reaction sin u."""
    return tf.sin(u)


def double_well(u: tf.Tensor) -> tf.Tensor:
    """Return the Allen-Cahn reaction u - u^3."""
    return u * (1 - tf.square(u))
