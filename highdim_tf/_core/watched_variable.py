"""Snapshots of the variables in which u is differentiated. Graphs read them at run time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from highdim_tf._core import checks
from highdim_tf._core.types import Array, Tensor, Tensors

# An entry's scale is at least this fraction of its variable's RMS, or this if that is 0.
MIN_SCALE_FRACTION = 0.1


class WatchedVariable:
    """The `copies` of the differentiated `variables`. The originals are never modified.

    `value` is their flattened concatenation.
    """

    def __init__(self, *differentiated: Any) -> None:
        self.variables: list[tf.Variable] = list(map(checks.find_variable, differentiated))
        self.differentiated_count = len(self.variables)
        with tf.init_scope():
            self.copies = [tf.Variable(each.read_value()) for each in self.variables]
        # A function that calls a dependent graph captures a handle, and so inherits the watch.
        for index, copy in enumerate(self.copies):
            copy.handle.watched_variable, copy.handle.variable_index = self, index
        # All variables that the traced functions read, differentiated or not, by `id`.
        self.read_variables: dict[int, tf.Variable] = {}
        self._is_network_weight = [
            isinstance(each, keras.Variable) and each.name in ("kernel", "bias")
            for each in differentiated
        ]
        self.value = np.concatenate([np.zeros(0), *map(np.ravel, self.copies)])

    @property
    def layout(self) -> tuple[Any, ...]:
        """What compiled code depends on: everything but the values. Empty without variables."""
        return tuple((tuple(copy.shape), copy.dtype.name) for copy in self.copies)

    def find_index(self, variable: Any) -> int | None:
        """Return the index of `variable` in `variables`, or None if it is not differentiated."""
        return next((i for i, each in enumerate(self.variables) if each is variable), None)

    def substitute_handles(self, captures: Sequence[Tensor]) -> list[Tensor]:
        """Return `captures`, with these copies for those of a snapshot with the same `layout`."""
        return [
            self.copies[each.variable_index].handle if hasattr(each, "variable_index") else each
            for each in captures
        ]

    def split_entries(self, flat: Array) -> list[Array]:
        """Split the last axis of `flat` into the shapes of the differentiated variables."""
        shapes = [copy.shape for copy in self.copies]
        parts = np.split(flat, np.cumsum([shape.num_elements() for shape in shapes])[:-1], -1)
        return [a.reshape((*a.shape[:-1], *b)) for a, b in zip(parts, shapes, strict=True)]

    def estimate_scales(self) -> Array:
        """Return a length for each entry of `value`: its magnitude, unless that is near zero.

        The kernels and biases of Keras layers share their RMS as a lower limit, since a small one
        says nothing about its scale.
        """
        parts = [np.abs(part).ravel() for part in self.split_entries(self.value)]
        pairs = list(zip(parts, self._is_network_weight, strict=True))
        weights = np.concatenate([np.zeros(0), *(part for part, is_weight in pairs if is_weight)])
        scales = []
        for part, is_weight in pairs:
            rms = np.sqrt(np.mean((weights if is_weight else part) ** 2))
            floor = rms if is_weight else MIN_SCALE_FRACTION * rms
            scales.append(np.maximum(part, floor or MIN_SCALE_FRACTION))
        return np.concatenate(scales)

    @contextmanager
    def perturb(self, change: Array) -> Iterator[None]:
        """Add `change` to the `value` that graphs read, for the duration of the block."""
        self._assign(self.value + change.reshape(-1))
        try:
            yield
        finally:
            self._assign(self.value)

    def _assign(self, flat: Array) -> None:
        for copy, part in zip(self.copies, self.split_entries(flat), strict=True):
            copy.assign(part)


def compute_gradients(
    outputs: Any, sources: Tensors, watched: WatchedVariable | None, cotangents: Any = None
) -> Tensors:
    """Return the gradients of `outputs` in `sources` by name, in a graph.

    If `watched` differentiates any variables, `by_variable` is the gradient in its `value`.
    """
    variables = watched.copies if watched else []
    inputs = [*sources.values(), *variables]
    gradients = [
        tf.zeros_like(source) if gradient is None else tf.convert_to_tensor(gradient)
        for source, gradient in zip(inputs, tf.gradients(outputs, inputs, cotangents), strict=True)
    ]
    results = dict(zip(sources, gradients, strict=False))
    if flat := [tf.cast(tf.reshape(each, [-1]), tf.float64) for each in gradients[len(sources) :]]:
        results["by_variable"] = tf.concat(flat, 0)
    return results
