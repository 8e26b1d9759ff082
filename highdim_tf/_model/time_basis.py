"""Interpolation between the time steps."""

from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import build_interpolation_table
from highdim_tf._model.part import Part, Weight

# Cubic interpolation is as accurate between the steps as the fit is on them.
STENCIL_SIZE = 4


class Instant(NamedTuple):
    """The path time `s`, the node indices `stencil`, and their interpolation weights `weights`."""

    s: Tensor
    stencil: Tensor
    weights: Tensor


class TimeBasis(Part):
    """Lagrange polynomials between breakpoints, in the layout of `build_interpolation_table`."""

    nodes: Weight
    times: Weight
    stencil: Weight
    slopes: Weight
    offsets: Weight
    stops: Weight

    @classmethod
    def from_nodes(
        cls, equation: Equation, nodes: Array, points: int = STENCIL_SIZE, kinked: bool = False
    ) -> Self:
        return cls(dtype="float64", **build_interpolation_table(equation, nodes, points, kinked))

    @property
    def dates(self) -> Array:
        """Whether the obstacle applies at each node."""
        ends_row = np.asarray(self.stencil)[:, -1] == np.arange(self.nodes.shape[0])
        return np.asarray(ends_row & np.asarray(self.stops).any(1))

    def call(self, s: Tensor, lookup: Tensor) -> tuple[Tensor, Instant]:
        """Return the table row that contains `lookup`, and that row's weights at `s`."""
        # Counting takes a third of the operations that tf.searchsorted traces.
        passed = self.nodes < tf.minimum(lookup, tf.reduce_max(self.nodes))
        row = tf.reduce_sum(tf.cast(passed, tf.int32))
        stencil, slopes, offsets = (
            tf.gather(table, row) for table in (self.stencil, self.slopes, self.offsets)
        )
        return row, Instant(
            s, stencil, tf.reduce_prod(slopes * self._to_local(s, row) + offsets, 1)
        )

    def get_next_date(self, row: Tensor, now: Instant) -> tuple[Instant, Tensor]:
        """Return the stencil's last node and its t. Only an exercise date has weight."""
        last = now.stencil[-1]
        date = Instant(tf.gather(self.nodes, last), now.stencil, tf.gather(self.stops, row))
        return date, tf.gather(self.times, last)

    def select_node(self, node: int) -> Self:
        """Return the basis of a model that has only the time step `node`."""
        # Row 0 depends on the first node alone.
        table = {name: np.array(getattr(self, name))[:1] for name in self.roles}
        table["nodes"][0], table["times"][0] = self.nodes[node], self.times[node]
        table["stops"][0, 0] = self.dates[node]
        return self.replace(**table)

    def _to_local(self, s: Tensor, row: Tensor) -> Tensor:
        return s


class LocalTimeBasis(TimeBasis):
    """A time basis whose row r is in the variable s - nodes[r], so it is accurate in float32.

    Exports use it, because TensorFlow Lite has no float64 arithmetic.
    """

    @classmethod
    def from_basis(cls, basis: TimeBasis, dtype: str) -> Self:
        table = dict(basis.named_weights())
        table["offsets"] = basis.offsets + basis.slopes * basis.nodes[:, None, None]
        return cls(dtype=dtype, **table)

    def _to_local(self, s: Tensor, row: Tensor) -> Tensor:
        return s - tf.gather(self.nodes, row)
