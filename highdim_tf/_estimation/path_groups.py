"""Estimate the model's error from groups of paths that share a start, net of sampling noise."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from highdim_tf._core.types import Array

# Path groups that start at x0, for the error of `us`. They follow all other groups.
TRACK_GROUPS = 4


class BoundFractions(NamedTuple):
    """Fractions of a bound on a mean square error.

    More paths would probably remove `reducible`. `estimate` is unbiased, with standard `error`.
    """

    reducible: float = 1.0
    estimate: float = -np.inf
    error: float = 0.0


@dataclass
class PathGroups:
    """Each path group's estimate of one error, and the variance of that estimate."""

    means: Array
    variances: Array

    def denoise(self, weight: Array) -> tuple[Array, BoundFractions]:
        """Shrink `means` so that their `weight`ed mean square bounds the noise-free one."""
        means, variances = self.means[: len(weight)], self.variances[: len(weight)]
        signal = weight * (means**2 - variances)
        null_error = math.sqrt(2) * float(np.linalg.norm(weight * variances))
        standard_error = signal.std() * math.sqrt(len(signal))
        bound = max(signal.sum(), 0) + standard_error + 1e-300
        shrinkage = math.sqrt(min(bound / (weight @ means**2 + 1e-300), 1))
        fractions = BoundFractions(
            min(2.5 * null_error / bound, 1), signal.sum() / bound, standard_error / bound
        )
        return shrinkage * means, fractions

    @property
    def error_at_x0(self) -> float:
        """An upper bound on the absolute error that the last `TRACK_GROUPS` groups measure."""
        means, variances = self.means[-TRACK_GROUPS:], self.variances[-TRACK_GROUPS:]
        bound = abs(means.mean()) + 2 * math.sqrt(variances.mean() / TRACK_GROUPS)
        return float(bound) if np.isfinite(bound) else np.inf


def compute_pooling_gain(estimates: Array, errors: Array) -> float:
    """Return the mean of independent upper bounds minus one upper bound on their mean."""
    pooled = max(estimates.mean(), 0) + np.linalg.norm(errors) / len(errors)
    return float(np.mean(estimates.clip(0) + errors) - pooled)
