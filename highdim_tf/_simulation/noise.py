"""The random inputs of a batch of paths, and their importance sampling."""

from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf
from numpy.polynomial.legendre import legvander

from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._problem.samplers import get_distributions
from highdim_tf._simulation.replicas import Shards

# The fraction of paths that jump at a raised rate. Weights are then at most 1 / (1 - fraction).
BOOSTED_FRACTION = 0.5


@dataclass
class Noise:
    """A batch's random inputs on the fine grid `fine_nodes`. Coarser steps sum its `increments`."""

    fine_nodes: Array
    increments: list[Shards]
    # `[half of a fine step, 2]` for each shard.
    jump_seeds: Shards | None = None
    # Each path's likelihood ratio: the true law of the increments over the sampled one.
    weight: Shards | None = None
    # Which paths have `extra_rate` added to their rate of jumps.
    boosted: Shards | None = None
    extra_rate: float = 0.0
    # The cache of `mean_curvature`, by fine grid index.
    curvatures: dict[int, Shards] = field(default_factory=dict)


@dataclass(frozen=True)
class PathProposal:
    """An importance-sampling law that makes rare events more frequent.

    The *modes* of a Brownian motion are its standardised integrals against a few `profiles` in
    time, given as `[mode, Legendre polynomial]`. They are drawn from a mixture of independent
    normals, with weights `probabilities`, and `means` and `scales` of shape `[component, mode,
    noise_dim]`. The rest of the path keeps its law.
    """

    profiles: Array
    probabilities: Array
    means: Array
    scales: Array
    extra_rate: float = 0.0

    @property
    def is_tilted(self) -> bool:
        return len(self.probabilities) > 1

    def with_tilted_fraction(self, fraction: float) -> PathProposal:
        """Return a copy with total weight `fraction` on all components but the true law."""
        others = self.probabilities[1:]
        return replace(self, probabilities=np.r_[1 - fraction, fraction * others / others.sum()])

    def compute_weights(self, fraction: float, weights: Array) -> Array:
        """Convert importance `weights` to those under `with_tilted_fraction(fraction)`."""
        ratio = fraction / (1 - self.probabilities[0])
        return np.asarray(weights / (ratio + (1 - ratio) * weights))

    def get_kernel_inputs(self, fine_nodes: Array, dtype: str) -> dict[str, Array]:
        """Return the `proposal` of `tilt_increments`, in the modes that `fine_nodes` resolve."""
        basis = build_mode_basis(fine_nodes, self.profiles)
        means, scales = (a[:, : len(basis)].reshape(len(a), -1) for a in (self.means, self.scales))
        constants = np.log(self.probabilities) - (np.log(scales) + (means / scales) ** 2 / 2).sum(1)
        return {
            "basis": basis.astype(dtype),
            "roots": np.sqrt(np.diff(fine_nodes)).astype(dtype),
            "probabilities": self.probabilities,
            "means": means,
            "scales": scales,
            "constants": constants,
        }


def build_mode_basis(fine_nodes: Array, profiles: Array) -> Array:
    """Return orthonormal rows, `[mode, fine step]`, that map standardised increments to modes."""
    midpoints = (fine_nodes[1:] + fine_nodes[:-1] - 2 * fine_nodes[0]) / (
        fine_nodes[-1] - fine_nodes[0]
    ) - 1
    degrees = np.arange(len(profiles))
    polynomials = legvander(midpoints, degrees[-1]) * np.sqrt(2 * degrees + 1)
    columns = (polynomials @ profiles.T)[:, : len(midpoints)]
    basis, triangle = np.linalg.qr(columns * np.sqrt(np.diff(fine_nodes))[:, None])
    return np.asarray((basis * np.where(np.diag(triangle) < 0, -1, 1)).T)


def sample_increments(equation: Equation, seed: Tensor, size: Tensor, scale: Tensor) -> Tensors:
    """Draw increments with standard deviation `scale`. `size` is (rows, copies of each)."""
    law = equation.diffusion.get_noise_law(scale)
    increment = law.sample([size[0], equation.diffusion.noise_dim], seed=seed)
    return {"noise": tf.tile(increment, [size[1], 1])}


def tilt_increments(
    equation: Equation, increments: Tensor, seed: Tensor, proposal: Tensors
) -> Tensors:
    """Resample the modes of `increments`, `[fine step, row, noise_dim]`, and return the weights."""
    basis, roots, means, scales = (proposal[k] for k in ("basis", "roots", "means", "scales"))
    by_mode = tf.einsum("kt,trm->rkm", basis / roots, increments)
    standard = tf.cast(tf.reshape(by_mode, [tf.shape(by_mode)[0], -1]), tf.float64)
    uniform = get_distributions().Uniform(np.float64(0), np.float64(1))
    uniform_samples = uniform.sample(tf.shape(standard)[0], seed=seed)
    component = tf.searchsorted(tf.cumsum(proposal["probabilities"])[:-1], uniform_samples)
    modes = tf.gather(means, component) + tf.gather(scales, component) * standard
    # Each component's log density less the standard one is a quadratic in the modes.
    log_ratios = (
        tf.matmul(tf.square(modes), (1 - scales**-2) / 2, transpose_b=True)
        + tf.matmul(modes, means / tf.square(scales), transpose_b=True)
        + proposal["constants"]
    )
    change = tf.reshape(tf.cast(modes - standard, increments.dtype), tf.shape(by_mode))
    # Transposing first spares einsum a transpose of its far larger result.
    by_step = tf.einsum("kt,krm->trm", basis * roots, tf.transpose(change, [1, 0, 2]))
    return {
        "increments": increments + by_step,
        "weight": tf.exp(-tf.reduce_logsumexp(log_ratios, 1)),
    }


def compute_jump_weight(log_ratio: Tensor) -> Tensor:
    """Return the weight of a path whose jumps are `exp(log_ratio)` times as likely when boosted."""
    return 1 / (1 - BOOSTED_FRACTION + BOOSTED_FRACTION * tf.exp(tf.cast(log_ratio, tf.float64)))
