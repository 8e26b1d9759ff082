"""The components of an error bound, and the conditions under which the bound is valid."""

from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import numpy as np

# Above the normal 97.5% quantile, 1.96, to allow for optional stopping and heavy tails.
CONFIDENCE_FACTOR = 2.2

# A step may exceed the one that resolves the equation's time scales by the first factor without a
# penalty. Beyond the second, comparing step sizes does not bound the bias.
FREE_STEP_RATIO, MAX_STEP_RATIO = 1.5, 4.0


class Estimate(NamedTuple):
    """A `value`, the half-width `error` of a 95% interval for each entry, and `converged`."""

    value: Any
    error: Any
    converged: bool


@dataclass(frozen=True)
class Evidence:
    """The conditions under which an estimate's `ErrorParts` were measured.

    Attributes:
        step_ratio: The finest step divided by the longest that resolves the time scales.
        lacks_variance: Whether the sample variance is 0 without a proof of determinism.
        is_truncated: Whether a finite horizon approximates an infinite one, with unknown error.
    """

    step_ratio: float = 0.0
    lacks_variance: bool = False
    is_truncated: bool = False


@dataclass(frozen=True)
class ErrorParts:
    """The components of an error bound, which is their sum.

    Attributes:
        sampling: The Monte Carlo error, at 95% confidence.
        time_step: Bias from the time grid, and for American stopping the gap to continuous time.
        fit: Bias from the networks' approximation error and from rounding. For
            `MultilevelPicard`, the truncation error of the Picard iteration.
        draws: Bias from finitely many draws of y, and any part of an integral that they miss.
    """

    sampling: float = 0.0
    time_step: float = 0.0
    fit: float = 0.0
    draws: float = 0.0

    def __post_init__(self) -> None:
        for name, component in vars(self).items():
            object.__setattr__(self, name, float(component))

    @property
    def bias(self) -> float:
        return self.time_step + self.fit + self.draws

    @property
    def total(self) -> float:
        return self.sampling + self.bias

    def __repr__(self) -> str:
        return "ErrorParts(sampling={:.2g}, time_step={:.2g}, fit={:.2g}, draws={:.2g})".format(
            *astuple(self)
        )


def compute_unresolved_fraction(step_ratio: float) -> float:
    """Return the relative error allowed for time steps with this `Evidence.step_ratio`."""
    return 0.0 if step_ratio <= FREE_STEP_RATIO else (min(step_ratio / MAX_STEP_RATIO, 1) / 2) ** 2


def estimate_rounding_error(dtype: str, magnitude: float, g_magnitude: float) -> float:
    """Return the rounding error of a value of `magnitude`, if g has `g_magnitude`."""
    return 4 * float(np.finfo(dtype).eps) * (magnitude + g_magnitude)


def bound_two_level_bias(difference: float, standard_error: float) -> float:
    """Bound the bias of V(h) from `difference`, V(h) - V(2h), for an order of about 1 or more."""
    return 1.5 * abs(difference) + 2 * standard_error
