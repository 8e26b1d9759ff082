"""Small array helpers."""

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor

# Up to this many coordinates, arithmetic on single columns is several times faster.
MAX_UNSTACKED_COLUMNS = 3


def dot_rows(rows: Tensor, vector: Tensor, column_count: int) -> Tensor:
    """Return the dot product of each of `rows`, `[row_count, state_dim]`, with `vector`."""
    if column_count > MAX_UNSTACKED_COLUMNS:
        return tf.reduce_sum(rows * vector, 1)
    return tf.add_n(
        list(
            map(
                tf.multiply,
                tf.unstack(rows, column_count, 1),
                tf.unstack(vector, column_count),
                strict=True,
            )
        )
    )


def finite_or_zero(values: Array) -> Array:
    """Replace NaN and infinity by 0, since a weight of 0 would not remove a diverged row."""
    return values if np.isfinite(values).all() else np.nan_to_num(values, posinf=0, neginf=0)


def zero_non_finite(values: Tensor) -> Tensor:
    """Replace NaN and infinity by 0: the TensorFlow version of `finite_or_zero`."""
    return tf.where(tf.math.is_finite(values), values, tf.constant(0, values.dtype))


def clip_with_mask(values: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Return `values` clipped to `[low, high]`, and the derivative of that: 1 inside, else 0."""
    clipped = tf.minimum(tf.maximum(values, low), high)
    return clipped, tf.cast(clipped == values, values.dtype)
