"""Periodic boundary conditions, as graph code."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced, compute_digest
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.binding import Binder, BoundFunction
from highdim_tf._equation.boundary import Boundary
from highdim_tf._problem.boundaries import Shape

# The name of the graph nodes that count the periods by which a point is shifted.
SHIFT_NODE = "periodic_shift"


def wrap_points(x: Tensor, low: Tensor, period: Tensor) -> Tensor:
    """Shift `x` by whole periods into `[low, low + period)`. A period of 0 exempts a coordinate."""
    return x - period * tf.floor(tf.math.divide_no_nan(x - low, period), SHIFT_NODE)


def remove_wrapping(function: Traced) -> Traced:
    """Return `function` without the wrapping of its arguments.

    Its intermediate results are then continuous across the faces of the problem's cell.
    """
    graph = copy.deepcopy(function.graph)
    shifts = [node for node in graph.node if node.op == "Floor" and SHIFT_NODE in node.name]
    for node in shifts:
        node.op = "ZerosLike"
    return replace(function, graph=graph, _eager_functions={}) if shifts else function


class PeriodicBoundary(Boundary):
    """Wraps states into one period, the *cell*, after the conditions of `outer_boundary`.

    User functions always get x in the problem's own cell. Paths and models may use a translate of
    it, so that the paths from a start near a face form one cluster and not 2**d.
    """

    def __init__(self, low: Array, period: Array, outer_boundary: Boundary) -> None:
        """`low` and `period` are `[state_dim]`, and 0 for a coordinate that is not periodic."""
        self.low, self.period, self.outer_boundary = low, period, outer_boundary
        self.fingerprint = compute_digest(low, period)

    @classmethod
    def from_ends(cls, ends: tuple[Array, Array], binder: Binder, outer_boundary: Boundary) -> Self:
        """Return the boundary for the problem's own cell, whose `ends` may be infinite."""
        low, high = (np.broadcast_to(end, binder.dim) for end in ends)
        padding = 0, binder.trial["x"].shape[1] - binder.dim
        low, period = (
            np.pad(np.where(np.isfinite(low), each, 0), padding).astype(binder.dtype)
            for each in (low, high - low)
        )
        return cls(low, period, outer_boundary)

    def centre_on(self, state: Array, shapes: Sequence[Shape], dim: int) -> PeriodicBoundary:
        """Return the translate around `state`, along the axes that no Dirichlet shape bounds."""
        is_free = self.period > 0
        for shape in shapes:
            is_free[:dim] &= np.isinf(shape.bounds[0])
        low = np.where(is_free, state - self.period / 2, self.low)
        return PeriodicBoundary(low, self.period, self.outer_boundary)

    def wrap(self, points: Tensor) -> Tensor:
        """Wrap `points`, whose last axis is x or the full state."""
        width = points.shape[-1]
        return wrap_points(points, self.low[:width], self.period[:width])

    def confine(self, state: Tensor) -> Tensor:
        return self.wrap(self.outer_boundary.confine(state))

    def correlate_phases(self, first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
        """Return the correlations of cos and sin of the periodic coordinates of two point sets.

        The points are `[batch, row, d]` and `weights` is `[batch, row]`. Unlike the correlation of
        x itself, these cannot all vanish for a rotation, or for clusters that straddle a face.
        """
        axes, columns = np.flatnonzero(self.period), []
        for points in (first, second):
            phases = tf.gather(points, axes, axis=2) * (2 * np.pi / self.period[axes])
            features = tf.stack([tf.cos(phases), tf.sin(phases)], 3)
            features -= tf.einsum("br,brak->bak", weights, features)[:, None]
            variances = tf.einsum("br,brak->ba", weights, tf.square(features)) / 2
            columns.append(tf.math.divide_no_nan(features, tf.sqrt(variances)[:, None, :, None]))
        products = tf.einsum("braj,brak->bajk", columns[0] * weights[..., None, None], columns[1])
        return tf.reshape(products, [-1, 4 * len(axes)])

    def wrap_result(self, binder: Binder, move: BoundFunction) -> BoundFunction:
        """Return the function `move`, whose value is a point, with that point wrapped."""

        def evaluate(inputs: Tensors) -> Tensors:
            (x,) = move.traced("value", **inputs)
            zeros = tf.zeros_like(inputs["x"][:, : binder.dim])
            return {"value": self.wrap(tf.ensure_shape(x + zeros, [None, binder.dim]))}

        specs = binder.make_specs(list(move.traced.inputs))
        return replace(move, traced=Traced.from_function(evaluate, specs))
