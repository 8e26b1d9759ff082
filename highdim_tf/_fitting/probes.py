"""The increments on which the defects of training labels are measured.

The noise of an antithetic pair's defect is a quadratic form of its increment, less the form's
trace. Over an orthogonal basis those sum to zero, so consecutive probes of a path are orthogonal,
and their noise cancels as far as the curvature of u stays constant. The paths take independent
increments. Each probe is therefore normal given its state, and each defect is unbiased.
"""

import numpy as np
import tensorflow as tf
from scipy.special import chdtri

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards

# The probes' lengths are this many quantiles of their law. A stride near the golden section spreads
# those of consecutive steps evenly.
QUANTILE_COUNT, QUANTILE_STRIDE = 4181, 2584


class ProbeSequence:
    """The probes of the paths `x` over `step_count` steps: one random basis, with random signs."""

    def __init__(
        self, engine: Engine, x: Shards, step_count: int, rng: np.random.Generator
    ) -> None:
        self.engine, noise_dim = engine, engine.equation.diffusion.noise_dim
        basis = np.linalg.qr(rng.standard_normal((noise_dim, min(noise_dim, step_count))))[0].T
        lengths = np.sqrt(chdtri(noise_dim, (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT))
        lengths *= np.sqrt(noise_dim / np.mean(lengths**2))
        signs = x.shard_like(rng.choice([-1, 1], (x.size, noise_dim)), engine.dtype)
        offsets = x.shard_like(rng.integers(len(basis) * QUANTILE_COUNT, size=x.size), np.int32)
        self.inputs = {
            "basis": tf.constant(basis, engine.dtype),
            "lengths": tf.constant(lengths, engine.dtype),
            "signs": engine.replicas.map_shards(tf.identity, signs),
            "offsets": engine.replicas.map_shards(tf.identity, offsets),
        }

    def append_probes(self, increments: Shards, step_index: int, step_size: float) -> Shards:
        """Return the paths' `increments`, followed by the step's probes and their negatives."""
        scale = np.sqrt(step_size).astype(self.engine.dtype)
        return self.engine.run(
            _append_probes,
            increments=increments,
            probes=self.inputs,
            index=np.int32(step_index),
            scale=scale,
        )["increments"]


def _append_probes(
    equation: Equation, increments: Tensor, probes: Tensors, index: Tensor, scale: Tensor
) -> Tensors:
    basis, offsets = probes["basis"], probes["offsets"]
    directions = tf.gather(basis, (offsets // QUANTILE_COUNT + index) % tf.shape(basis)[0])
    lengths = tf.gather(probes["lengths"], (offsets + QUANTILE_STRIDE * index) % QUANTILE_COUNT)
    probe = scale * lengths[:, None] * probes["signs"] * directions
    return {"increments": tf.concat([increments, probe, -probe], 0)}
