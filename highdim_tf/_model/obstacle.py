"""The obstacle of an optimal stopping problem."""

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Tensor
from highdim_tf._model.part import Part, Weight


class Obstacle(Part):
    reward: Traced
    is_american: bool
    # A lower bound on u. At or below it, only noise can favour stopping.
    floor: Weight = -np.inf

    def call(self, continuation: Tensor, reward: Tensor) -> Tensor:
        """Return `continuation - reward`, or the largest float where `reward <= floor`."""
        max_margin = tf.constant(np.finfo(reward.dtype.name).max)
        return tf.where(reward <= self.floor, max_margin, continuation - reward)
