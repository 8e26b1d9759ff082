"""Dated events, with their functions traced and their dates converted to path time."""

from dataclasses import dataclass

import numpy as np

from highdim_tf._core.traced import compute_digest
from highdim_tf._core.types import Array
from highdim_tf._equation import binding
from highdim_tf._equation.binding import Binder, BoundFunction
from highdim_tf._equation.derivatives import require_derivative
from highdim_tf._equation.periodic import PeriodicBoundary
from highdim_tf._problem.events import Event


@dataclass(frozen=True)
class DatedEvent:
    # In the path time s.
    times: Array
    move: BoundFunction | None
    value: BoundFunction | None

    @classmethod
    def from_event(
        cls,
        binder: Binder,
        index: int,
        event: Event,
        times: Array,
        periodic: PeriodicBoundary | None,
    ) -> DatedEvent:
        """Bind the functions of `event`, number `index`, which occurs at the path `times`."""
        move = value = None
        if event.move is not None:
            label = f"move of events[{index}]"
            move = binder.bind(label, event.move, ("t", "x"), _match_point)
            require_derivative(label, move.traced, "value", binder.trial)
            move = periodic.wrap_result(binder, move) if periodic else move
        if event.value is not None:
            label = f"value of events[{index}]"
            value = binder.bind(label, event.value, ("t", "x", "u"), derivatives=("x", "u"))
        return cls(np.asarray(times), move, value)

    @property
    def fingerprint(self) -> str:
        return compute_digest(
            *(each and each.traced.fingerprint for each in (self.move, self.value))
        )

    @property
    def depends_on_u(self) -> bool:
        return bool(self.value and "u" in self.value.names)


def _match_point(shape: binding.Shape, dim: int) -> binding.Shape | None:
    """the new x, shape [..., d]"""
    return (dim,) if shape == (dim,) or (shape, dim) == ((), 1) else None
