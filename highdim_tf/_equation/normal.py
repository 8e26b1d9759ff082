"""The normal distribution of the increments. Sampling it is 25% or more of a solve at large d."""

from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Tensor
from highdim_tf._problem.samplers import get_distributions


def create_centred_normal(scale: Tensor) -> Any:
    """Return N(0, `scale`^2) for a scalar `scale`. Only float32 has vectorised sine kernels."""
    distribution_class = (
        _get_box_muller_class() if scale.dtype == tf.float32 else get_distributions().Normal
    )
    return distribution_class(tf.zeros_like(scale), scale)


@cache
def _get_box_muller_class() -> Any:
    class BoxMuller(get_distributions().Normal):  # type: ignore[misc]
        """Vectorised Box-Muller sampling, twice as fast as TensorFlow's pairwise kernel."""

        def _sample_n(self, n: Tensor, seed: Tensor) -> Tensor:
            radial_uniform, angular_uniform = tf.unstack(
                tf.random.stateless_uniform([2, (n + 1) // 2], seed), 2
            )
            radius = self.scale * tf.sqrt(-2 * tf.math.log(1 - radial_uniform))
            angle = 2 * np.pi * angular_uniform
            return tf.concat([radius * tf.cos(angle), radius * tf.sin(angle)], 0)[:n]

    return BoxMuller
