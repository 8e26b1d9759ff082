"""Independent populations at one time, and the estimates and error bounds that they give.

The `fine` populations give the values, and their difference from the `coarse` ones the bias.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from highdim_tf._core.accuracy import CONFIDENCE_FACTOR
from highdim_tf._core.types import Array, Arrays

# A difference is significant beyond this many standard errors.
SIGNIFICANCE = 2.5
# Replicates are not normal enough for a bound below this effective sample size.
MIN_EFFECTIVE_COUNT = 16
# Each tolerance in units of rtol times its quantity's scale.
COVARIANCE_RTOL_FACTOR = 3


class Measurement(NamedTuple):
    """A `value`, with the parts of its 95% error bound for each entry.

    `significant_bias` and `truncation` are the parts of the differences between the resolutions,
    and over the last half of an infinite span, that sampling error cannot explain.
    """

    value: Array
    sampling: Array
    bias: Array
    significant_bias: float
    truncation: Array

    @property
    def error(self) -> Array:
        return np.asarray(self.sampling + self.bias + self.truncation)


@dataclass(frozen=True)
class Replicates:
    """One row per population. The first of them also keep particles, with normalised weights.

    For an infinite span, `rates` holds the growth rates over the last two quarters, and
    `changes` the changes of log mass, mean and covariance over the last half, side by side.
    """

    log_mass: Array
    mean: Array
    covariance: Array
    positions: Array
    log_weights: Array
    effective_count: Array
    rates: Array
    changes: Array
    correlation: Array

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        names = [each.name for each in fields(cls)]
        return cls(**{name: np.concatenate([vars(p)[name] for p in parts]) for name in names})

    def compute_second_moments(self) -> Array:
        """Return each population's second moments about the mean of all."""
        offsets = self.mean - self.mean.mean(0)
        return np.asarray(self.covariance + offsets[:, :, None] * offsets[:, None])

    def compute_weights(self) -> Array:
        weights = np.exp(self.log_weights.astype(np.float64))
        return np.asarray(weights / weights.sum(1, keepdims=True))


@dataclass(frozen=True)
class Snapshot:
    """The populations at one time.

    Attributes:
        bias_factor: The bias of `fine` is at most this times its difference from `coarse`.
        rounding: The relative rounding error of a position.
        mass_floor: The relative error of the mass from rounding and from where no particle went.
        limitation: Why no error bound holds, or "".
        is_final: Whether a solve aimed at this time, so that another would not do better.
    """

    fine: Replicates
    coarse: Replicates
    bias_factor: float
    rounding: float
    mass_floor: float
    limitation: str = ""
    is_final: bool = False

    @property
    def has_collapsed(self) -> bool:
        return bool(np.median(self.fine.effective_count) < MIN_EFFECTIVE_COUNT)

    @cached_property
    def log_mass(self) -> Measurement:
        fine, coarse = self.fine.log_mass, self.coarse.log_mass
        result = self.measure(fine, coarse, self.fine.changes[:, :1].reshape(-1))
        # The mean of the logarithms is low by half of their variance, to first order.
        correction = np.logaddexp.reduce(fine - result.value) - np.log(len(fine))
        return result._replace(
            value=result.value + correction, sampling=result.sampling + self.mass_floor
        )

    @cached_property
    def mean(self) -> Measurement:
        changes = self.fine.changes[:, 1 : 1 + self.fine.mean.shape[1]]
        return self.measure(self.fine.mean, self.coarse.mean, changes)

    @cached_property
    def covariance(self) -> Measurement:
        fine, coarse = self.fine.compute_second_moments(), self.coarse.compute_second_moments()
        return self.measure(fine, coarse, self.fine.changes[:, 1 + fine.shape[1] :])

    @cached_property
    def growth_rate(self) -> Measurement:
        fine, coarse = self.fine.rates, self.coarse.rates
        return self.measure(fine.mean(1), coarse.mean(1), np.diff(fine)[:, 0])

    def compute_tolerance(self, quantity: str, rtol: float, atol: float) -> float:
        """Return the largest norm of the error of `quantity` that counts as converged."""
        covariance = self.covariance.value
        match quantity:
            case "log_mass":
                return float(np.log1p(rtol + (atol and atol * np.exp(-self.log_mass.value))))
            case "growth_rate":
                return float(atol + rtol * abs(self.growth_rate.value))
            case "mean":
                spread, size = np.sqrt(np.trace(covariance)), np.linalg.norm(self.mean.value)
                # A population at one point has no spread to compare with.
                return float(atol + rtol * (spread if spread > self.rounding * size else size))
        return float(atol + COVARIANCE_RTOL_FACTOR * rtol * np.linalg.norm(covariance))

    def measure(self, fine: Array, coarse: Array, changes: Array | None = None) -> Measurement:
        """Return the measurement from one sample per population of each resolution."""
        value, variance = fine.mean(0), _compute_variance_of_mean(fine)
        bias, significant_bias = _bound_difference(
            value - coarse.mean(0), variance + _compute_variance_of_mean(coarse)
        )
        truncation = np.zeros_like(value)
        if changes is not None and changes.size:
            changes = changes.reshape(fine.shape)
            bound, significant = _bound_difference(
                changes.mean(0), _compute_variance_of_mean(changes)
            )
            truncation = bound * (significant > 0)
        sampling = CONFIDENCE_FACTOR * np.sqrt(variance) + self.rounding * np.abs(value)
        if self.limitation or self.has_collapsed:
            sampling = sampling + np.inf
        factor = self.bias_factor
        return Measurement(value, sampling, factor * bias, factor * significant_bias, truncation)

    def subsample(self, element_count: int) -> Self:
        """Return a copy whose fine populations keep at most `element_count` coordinates in all."""
        fine = self.fine
        stride = math.ceil(fine.positions.size / element_count)
        kept = {name: vars(fine)[name][:, ::stride].copy() for name in ("positions", "log_weights")}
        return replace(self, fine=replace(fine, **kept))

    def to_arrays(self) -> Arrays:
        arrays = {each.name: vars(self)[each.name] for each in fields(self)}
        for level in ("fine", "coarse"):
            arrays |= {f"{level}.{k}": v for k, v in vars(arrays.pop(level)).items()}
        return {name: np.asarray(value) for name, value in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        fine, coarse = (
            Replicates(**{each.name: arrays[f"{level}.{each.name}"] for each in fields(Replicates)})
            for level in ("fine", "coarse")
        )
        return cls(fine, coarse, *(arrays[each.name].item() for each in fields(cls)[2:]))


def _compute_variance_of_mean(samples: Array) -> Array:
    return np.asarray(samples.var(0, ddof=1) / len(samples))


def _bound_difference(difference: Array, variance: Array) -> tuple[Array, float]:
    """Return the size of each entry less its noise, and the norm if that is significant."""
    square, noise = np.sum(difference**2), np.sum(variance)
    excess = max(square - noise, 0)
    shrunk = np.abs(difference) * np.sqrt(excess / square) if square else np.abs(difference)
    bound = np.maximum(shrunk, np.abs(difference) - SIGNIFICANCE * np.sqrt(variance))
    # The squared norm of pure noise has the variance 2 * sum(variance**2), or up to twice that
    # for a symmetric matrix. The threshold is SIGNIFICANCE standard errors for a single entry.
    threshold = (SIGNIFICANCE**2 - 1) * np.sqrt(np.sum(variance**2)) + noise * (
        variance.size > 1
    ) / 2
    return bound, float(np.sqrt(excess) * (excess > threshold))
