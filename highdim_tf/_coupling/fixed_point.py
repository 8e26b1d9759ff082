"""Damped Anderson acceleration for x = x + residual(x). It does no simulation."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from highdim_tf._core.types import Array

# The number of earlier iterates that an update combines, and the ridge of their normal equations.
MEMORY, RIDGE = 5, 1e-6
# An iterate is rejected if its residual exceeds the smallest by this factor.
MAX_GROWTH = 3.0
# The iteration has stalled after this many iterates that leave this fraction of the residual.
STALL_COUNT, STALL_RATIO = 8, 0.9
MAX_AMPLIFICATION = 100.0


@dataclass
class FixedPoint:
    """The state of one iteration.

    Attributes:
        point: The iterate with the smallest residual so far.
        residual: Its residual, and `norm` the Euclidean norm of that.
        damping: The fraction of a residual that an update adds. Each rejection halves it.
        amplification: The largest ratio of a step to the change of the residual, at least 1. For
            a contraction by q it is 1 / (1 - q), so `amplification * norm` estimates the distance
            to the fixed point.
    """

    point: Array
    residual: Array = field(default_factory=lambda: np.zeros(0))
    norm: float = np.inf
    damping: float = 1.0
    amplification: float = 1.0
    norms: list[float] = field(default_factory=list)
    history: list[tuple[Array, Array]] = field(default_factory=list)

    @property
    def has_stalled(self) -> bool:
        earlier = self.norms[:-STALL_COUNT]
        return bool(self.norms) and (
            self.norm == np.inf or (bool(earlier) and self.norm > STALL_RATIO * min(earlier))
        )

    def iterate(
        self, compute_residual: Callable[[Array], Array], should_stop: Callable[[], bool]
    ) -> None:
        """Update at least once, and then until `should_stop()` or the iteration has stalled."""
        point = self.update(self.point, compute_residual(self.point))
        while not (self.has_stalled or should_stop()):
            point = self.update(point, compute_residual(point))

    def update(self, point: Array, residual: Array) -> Array:
        """Record the `residual` at `point`, which may be NaN, and return the next point."""
        norm = float(np.nan_to_num(np.linalg.norm(residual), nan=np.inf, posinf=np.inf))
        self.norms.append(norm)
        if norm == np.inf or norm > MAX_GROWTH * self.norm:
            self.damping, self.history = self.damping / 2, [(self.point, self.residual)]
            return self.point + self.damping * self.residual if self.residual.size else point
        if self.history and (change := np.linalg.norm(residual - self.history[-1][1])):
            ratio = float(np.linalg.norm(point - self.history[-1][0]) / change)
            self.amplification = min(max(self.amplification, ratio), MAX_AMPLIFICATION)
        if norm < self.norm:
            self.point, self.residual, self.norm = point, residual, norm
        self.history = [*self.history[-MEMORY:], (point, residual)]
        steps, changes = (
            np.diff(np.reshape(each, (len(each), -1)), axis=0)
            for each in zip(*self.history, strict=True)
        )
        gram = changes @ changes.T
        gram += np.diag(RIDGE * np.diag(gram) + np.finfo(float).tiny)
        weights = np.linalg.solve(gram, changes @ residual.reshape(-1))
        extrapolation = (weights @ (steps + self.damping * changes)).reshape(point.shape)
        # Where the residual hardly changes, the secant step would be arbitrarily long.
        excess = float(np.linalg.norm(extrapolation)) / (MAX_AMPLIFICATION * norm or 1)
        return np.asarray(point + self.damping * residual - extrapolation / max(excess, 1))
