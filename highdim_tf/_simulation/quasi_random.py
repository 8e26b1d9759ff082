"""Brownian increments from scrambled Sobol points, in replicates with their own digital shifts."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._simulation.blocks import block
from highdim_tf._simulation.noise import build_mode_basis

# The dimension limit of TensorFlow's Sobol points, and the number of fine steps beyond which the
# product with `_build_bridge` would cost more than the steps.
MAX_DIMENSIONS, MAX_FINE_STEPS = 21_200, 2048
BITS = 30


@dataclass(frozen=True)
class Replicates:
    """The assignment of Sobol points to a batch.

    `rows` holds each row's replicate and point index, counted from `first`. Batches with the same
    `seed` continue one sequence. `direction` is the combination of the Brownian motions that gets
    the leading, most uniform Sobol coordinates.
    """

    seed: int
    rows: Array
    first: int = 0
    direction: Array | None = None

    def get_kernel_inputs(self, fine_nodes: Array, noise_dim: int, dtype: str) -> dict[str, Array]:
        """Return the argument `net` of `compute_sobol_increments`."""
        step_count = len(fine_nodes) - 1
        (replicate_count, point_count) = map(int, self.rows[-1] + 1)
        rng = np.random.default_rng(self.seed)
        inputs = {
            "table": _generate_sobol_table(self.first, point_count, step_count, noise_dim),
            "shifts": rng.integers(
                2**BITS, size=(replicate_count, noise_dim, step_count), dtype=np.int32
            ),
            "bridge": _build_bridge(fine_nodes.tobytes()).astype(dtype),
        }
        if self.direction is not None:
            inputs["mirror"] = _build_reflection(self.direction).astype(dtype)
        return inputs


def index_replicates(
    replicates: int, points: int, copies: int = 1, by_point: bool = False
) -> Array:
    """Return `Replicates.rows` in the order `[replicate, point, copy]`, or with the point first."""
    pairs = np.moveaxis(np.indices((replicates, points), np.int32), 0, -1)
    return np.repeat((pairs.swapaxes(0, 1) if by_point else pairs).reshape(-1, 2), copies, 0)


def supports_sobol(equation: Equation, fine_nodes: int) -> bool:
    """Return whether Sobol points can drive `fine_nodes` fine steps."""
    return (
        fine_nodes <= MAX_FINE_STEPS and fine_nodes * equation.diffusion.noise_dim <= MAX_DIMENSIONS
    )


def has_leading_direction(equation: Equation) -> bool:
    """Return whether one combination of several Brownian motions can dominate at all times."""
    return equation.has_exact_paths and equation.diffusion.noise_dim > 1


@lru_cache(maxsize=4)
def _generate_sobol_table(first: int, points: int, steps: int, noise_dim: int) -> Array:
    """Return scrambled Sobol points as `BITS`-bit integers, `[point, noise_dim, mode]`."""
    samples, skipped = np.zeros((points, steps * noise_dim)), max(first - 1, 0)
    # The sequence starts at the origin, which TensorFlow leaves out.
    if requested_count := first + points - 1 - skipped:
        samples[-requested_count:] = tf.math.sobol_sample(
            steps * noise_dim, requested_count, skipped, tf.float64
        )
    table = _scramble_digits((samples * 2**BITS).astype(np.int32), (first + points).bit_length())
    return np.ascontiguousarray(table.reshape(-1, steps, noise_dim).swapaxes(1, 2))


def _scramble_digits(table: Array, digits: int) -> Array:
    """Apply Matousek's scrambling: each of the leading `digits` bits flips some later ones.

    With a shift alone, all points would have the same offset in their cells, and correlated errors.
    """
    rng, result = np.random.default_rng(0), table.copy()
    for bit in range(BITS - 1, BITS - 1 - min(digits, BITS), -1):
        result ^= (table >> bit & 1) * rng.integers(2**bit, size=table.shape[1], dtype=np.int32)
    return result


@lru_cache(maxsize=8)
def _build_bridge(packed: bytes) -> Array:
    """Return the map from modes to increments, `[fine step, mode]`, for the grid in `packed`.

    The first mode is the end point, and the second the time integral.
    """
    fine_grid = np.frombuffer(packed)
    return np.asarray(
        (build_mode_basis(fine_grid, np.eye(len(fine_grid) - 1)) * np.sqrt(np.diff(fine_grid))).T
    )


def _build_reflection(direction: Array) -> Array:
    """Return the Householder vector, of norm sqrt(2), that maps the first axis to `direction`."""
    normal = np.array(direction, np.float64)
    normal[0] += np.copysign(np.linalg.norm(normal), normal[0])
    return np.asarray(np.nan_to_num(normal * np.sqrt(2 / (normal @ normal))))


@block
def compute_sobol_increments(equation: Equation, rows: Tensor, net: Tensors) -> Tensors:
    """Return the `increments`, `[fine step, row, noise_dim]`."""
    digits = tf.bitwise.bitwise_xor(
        tf.gather(net["table"], rows[:, 1]), tf.gather(net["shifts"], rows[:, 0])
    )
    # Each sample is the midpoint of its cell, at a precision where that is still below 1.
    bit_count = min(np.finfo(equation.dtype).nmant, BITS)
    uniform_samples = (
        tf.cast(tf.bitwise.right_shift(digits, BITS - bit_count), equation.dtype) + 0.5
    ) / 2**bit_count
    modes = equation.diffusion.get_noise_law(tf.ones([], equation.dtype)).quantile(uniform_samples)
    step_count, noise_dim = tf.shape(modes)[2], equation.diffusion.noise_dim
    increments = tf.matmul(net["bridge"], tf.reshape(modes, [-1, step_count]), transpose_b=True)
    if "mirror" in net:
        flat, normal = tf.reshape(increments, [-1, noise_dim]), net["mirror"][None]
        increments = flat - tf.matmul(flat, normal, transpose_b=True) @ normal
    return {"increments": tf.reshape(increments, [step_count, -1, noise_dim])}
