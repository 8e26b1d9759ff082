"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of the gradients' covariance along each axis.

A network's basis functions are nearly collinear, so plain Adam would need far more steps than the
budget allows. Steps are graph code; the bases are updated on the host, between rounds.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._simulation.replicas import Replicas, Shards

# The decay per step of the first moment, and of the second moment and the covariances.
MOMENTUM, SQUARES_DECAY = 0.85, 0.98
# A longer axis is not rotated, since its eigendecomposition would cost more than a round.
MAX_ROTATED_SIZE = 320
# The second moment is at least this fraction of its block's mean, so that a direction without any
# gradient but rounding error takes no steps.
MIN_SQUARE_FRACTION = 1e-6
MIN_SLICE_LENGTH = 2**13


@dataclass(frozen=True)
class WeightLayout:
    """The names and shapes of the weights in the flat vector. Kernels are traced per layout."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for _, shape in self.shapes]

    @property
    def indices(self) -> Arrays:
        """The positions of each weight's entries in the flat vector."""
        return self.unflatten(np.arange(sum(self.sizes), dtype=np.int32))

    @cached_property
    def blocks(self) -> list[Array]:
        """The `indices` of each tensor that is preconditioned as a whole."""
        return list(self.indices.values())

    @property
    def rotated_axes(self) -> list[tuple[int, int, int]]:
        """The block index, the axis and its size, for each axis that has an eigenbasis."""
        return [
            (index, axis, size)
            for index, block in enumerate(self.blocks)
            for axis, size in enumerate(block.shape)
            if 1 < size <= MAX_ROTATED_SIZE
        ]

    @property
    def multiply_adds(self) -> int:
        """The multiply-adds of one step: two rotations and a covariance per axis."""
        return 3 * sum(self.blocks[index].size * size for index, _, size in self.rotated_axes)

    def flatten(self, arrays: Arrays, dtype: Any) -> Array:
        """Concatenate `arrays`, each broadcast to the shape of its weight."""
        parts = [np.broadcast_to(arrays[name], shape).ravel() for name, shape in self.shapes]
        return np.concatenate(parts, dtype=dtype)

    def unflatten(self, flat: Array) -> Arrays:
        parts = zip(self.shapes, np.split(flat, np.cumsum(self.sizes)[:-1]), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}

    def split(self, flat: Tensor) -> Tensors:
        """Like `unflatten`, as graph code."""
        parts = zip(self.shapes, tf.split(flat, self.sizes), strict=True)
        return {name: tf.reshape(part, shape) for (name, shape), part in parts}

    def ensure_shapes(self, state: Tensors) -> Tensors:
        """Return `state`, the `flat` weights and the optimizer's moments, with static shapes."""
        shapes = {name: each.shape for name, each in initialise_optimizer(self, "bool")[0].items()}
        shapes["flat"] = (sum(self.sizes),)
        return {name: tf.ensure_shape(each, shapes[name]) for name, each in state.items()}


def initialise_optimizer(layout: WeightLayout, dtype: str) -> tuple[Arrays, Arrays]:
    """Return zero moments, which steps update, and identity bases, with which SOAP is Adam."""
    moments, bases = {"count": np.zeros((), dtype)}, {}
    for index, block in enumerate(layout.blocks):
        moments[f"momentum{index}"] = moments[f"squares{index}"] = np.zeros(block.shape, dtype)
    for index, axis, size in layout.rotated_axes:
        moments[f"covariance{index}_{axis}"] = np.zeros((size, size), dtype)
        bases[f"{index}_{axis}"] = np.eye(size, dtype=dtype)
    return moments, bases


def compute_direction(
    layout: WeightLayout, gradient: Tensor, moments: Tensors, bases: Tensors
) -> tuple[Tensor, Tensors]:
    """Return the flat descent direction, whose entries are of order 1, and the new `moments`."""
    count = moments["count"] + 1
    updated, directions = {"count": count}, []

    def accumulate(name: str, decay: float, term: Tensor) -> Tensor:
        updated[name] = decay * moments[name] + (1 - decay) * term
        return updated[name] / (1 - decay**count)

    for index, block in enumerate(layout.blocks):
        axes = [axis for block_index, axis, _ in layout.rotated_axes if block_index == index]
        rotated = part = tf.reshape(_gather(gradient, block.ravel()), block.shape)
        for axis in axes:
            others = [other for other in range(block.ndim) if other != axis]
            covariance = tf.tensordot(part, part, [others, others])
            accumulate(f"covariance{index}_{axis}", SQUARES_DECAY, covariance)
            rotated = _rotate(rotated, bases[f"{index}_{axis}"], axis, False)
        squares = accumulate(f"squares{index}", SQUARES_DECAY, tf.square(rotated))
        floor = MIN_SQUARE_FRACTION * tf.reduce_mean(squares) + np.finfo(np.float32).tiny
        direction = accumulate(f"momentum{index}", MOMENTUM, rotated) * tf.math.rsqrt(
            squares + floor
        )
        for axis in axes:
            direction = _rotate(direction, bases[f"{index}_{axis}"], axis, True)
        directions.append(tf.reshape(direction, [-1]))
    positions = np.argsort(np.concatenate([block.ravel() for block in layout.blocks]))
    return _gather(tf.concat(directions, 0), positions.astype(np.int32)), updated


def update_bases(layout: WeightLayout, moments: Arrays, bases: Arrays) -> tuple[Arrays, Arrays]:
    """Return `moments` expressed in the eigenbases of their covariances, and those bases."""
    moments, new_bases = dict(moments), {}
    for index, axis, _ in layout.rotated_axes:
        key = f"{index}_{axis}"
        new_bases[key] = np.linalg.eigh(moments[f"covariance{key}"])[1]
        overlap = bases[key].T @ new_bases[key]
        for name, matrix in ((f"momentum{index}", overlap), (f"squares{index}", overlap**2)):
            moments[name] = np.moveaxis(np.tensordot(moments[name], matrix, (axis, 0)), -1, axis)
    return moments, new_bases


def average_replicas(replicas: Replicas, outputs: dict[str, Shards]) -> Arrays:
    """Return the mean of a round's `outputs` over all devices; raise if one is not finite."""
    count = replicas.strategy.num_replicas_in_sync
    means = {
        name: np.asarray(replicas.sum_shards(shards) / count, shards[0].dtype.name)
        for name, shards in sorted(outputs.items())
    }
    if not all(np.isfinite(each).all() for each in means.values()):
        raise DivergenceError(
            "Training reached NaN or infinity. If the solution blows up, shorten tspan; "
            "otherwise use a smaller dt."
        )
    return means


def _gather(flat: Tensor, indices: Array) -> Tensor:
    """Return `flat[indices]`. A long run of consecutive indices is a slice, which is far faster."""
    ends = np.r_[0, np.flatnonzero(np.diff(indices) != 1) + 1, len(indices)]
    start, stop = ends[np.diff(ends).argmax() :][:2]
    if stop - start < MIN_SLICE_LENGTH:
        return tf.gather(flat, indices)
    run = flat[indices[start] : indices[stop - 1] + 1]
    return tf.concat([tf.gather(flat, indices[:start]), run, tf.gather(flat, indices[stop:])], 0)


def _rotate(block: Tensor, basis: Tensor, axis: int, inverse: bool) -> Tensor:
    """Return the coordinates of `block` along `axis` in the columns of `basis`, or the reverse."""
    shape = block.shape.as_list()
    basis = tf.ensure_shape(basis, [shape[axis]] * 2)
    if axis == len(shape) - 1:
        product = tf.matmul(tf.reshape(block, [-1, shape[-1]]), basis, transpose_b=inverse)
    else:
        slices = [math.prod(shape[:axis])] * bool(axis)
        matrices = tf.reshape(block, [*slices, shape[axis], -1])
        product = tf.matmul(basis, matrices, transpose_a=not inverse)
    return tf.reshape(product, shape)
