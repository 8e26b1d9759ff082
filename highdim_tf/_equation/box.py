"""The geometry of a Neumann box, as graph code."""

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor


class Box:
    def __init__(self, ends: tuple[Array, Array], dtype: str) -> None:
        self.low, self.high = (end.astype(dtype) for end in np.broadcast_arrays(*ends))
        self.closed = np.isfinite(self.low) & np.isfinite(self.high)

    def contains(self, x: Tensor) -> Tensor:
        return tf.reduce_all((x >= self.low) & (x <= self.high), -1)

    def reflect(self, x: Tensor) -> Tensor:
        """Reflect `x` at the faces until it is inside the box, from any distance."""
        if (closed := self.closed).any():
            period = np.where(closed, 2 * (self.high - self.low), 1).astype(self.low.dtype)
            middle = np.where(closed, self.low, 0) + period / 4
            x -= tf.floor((x - middle) * (closed / period) + 0.5) * period
        x = tf.maximum(x, 2 * self.low - x)
        return tf.clip_by_value(tf.minimum(x, 2 * self.high - x), self.low, self.high)
