"""Statistics that are attached to a model during a solve, and are not saved."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from highdim_tf._core.types import Array, Arrays


@dataclass(frozen=True)
class PilotStatistics:
    """The statistics of the equation that pilot paths measured."""

    # The standard deviation of each coordinate along the paths, and the RMS of g at their ends.
    scale: Array
    g_magnitude: float = 0.0
    # The mass of the non-local terms that draws of y may miss; infinite if an integrand was 0 on
    # all.
    missed_mass: float = 0.0
    # By `IntegralTerm.proposal_name`, for the terms that have one.
    proposals: Arrays = field(default_factory=dict)
    # The fraction of the gradients of g and f that the model's features do not explain.
    unexplained: float = 0.0
    # For a stationary problem, the truncation error of the finite horizon.
    truncation: float = 0.0
    # For a system, each component's `g_magnitude`. All workers compute the same ones.
    g_magnitudes: tuple[float, ...] = ()

    def to_arrays(self) -> Arrays:
        numbers = np.array([self.g_magnitude, self.missed_mass, self.unexplained, self.truncation])
        return self.proposals | {"scale": self.scale, "numbers": numbers}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        proposals = dict(arrays)
        scale = proposals.pop("scale")
        (g_size, missed_mass, *others) = proposals.pop("numbers").tolist()
        return cls(scale, g_size, missed_mass, proposals, *others)

    def estimate_draw_error(self, horizon: float) -> float:
        """Return the error from missed mass over `horizon`; 0 if unbounded (the solve fails)."""
        return self.missed_mass * horizon if np.isfinite(self.missed_mass) else 0.0


@dataclass(frozen=True)
class TrainingProgress:
    """The training state of a space-time network."""

    # The number of coordinates in x, and in each block of natural ones.
    blocks: Array
    trusts_gradients: bool
    restarts: int
    # How far the control at g would move a path over the whole span, in standard deviations.
    stiffness: float
    # The `ControlTrajectories` that its first policy follows, if that is not g's.
    trajectories: Any = None
    # None until the first training.
    size: int | None = None
    polynomials: int = 0
    amplitude: float = np.inf
    has_left_region: bool = False
    # The last training's nodes, the features' ranges at each, and its loss in each round.
    grid: Array = field(default_factory=lambda: np.zeros(0))
    ranges: Array = field(default_factory=lambda: np.zeros(0))
    losses: Array = field(default_factory=lambda: np.zeros(0))
