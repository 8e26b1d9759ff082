"""Fit a normal proposal to weighted draws: one step of the cross-entropy method."""

import numpy as np

from highdim_tf._core.types import Array

# An entry this many standard errors from the median is not shrunk.
OUTLIER_SCORE = 3.5
# The factor on a fitted scale: a proposal that is too narrow costs far more than a wide one.
SCALE_INFLATION = 1.08


def compute_effective_size(mass: Array) -> float:
    """Return the effective sample size of the weights `mass`."""
    relative = mass / (mass.max() or 1)
    return float(relative.sum() ** 2 / ((relative**2).sum() or 1))


def has_enough_samples(mass: Array, dim: int) -> bool:
    """Whether the effective sample size suffices to fit a mean and a scale in `dim` coordinates."""
    return compute_effective_size(mass) >= min(20 + 10 * dim, len(mass) / 8)


def temper_weights(mass: Array, dim: int) -> Array:
    """Return `mass`, tempered until `has_enough_samples` holds or its nonzero entries are equal."""
    weights = mass / mass.max()
    for _ in range(30):
        if has_enough_samples(weights, dim):
            break
        weights = weights**0.7
    return weights


def fit_normal(draws: Array, weights: Array) -> tuple[Array, Array]:
    """Return the weighted mean and scale of each column of `draws`, with James-Stein shrinkage."""
    count = compute_effective_size(weights)
    mean = np.average(draws, 0, weights)
    variance = np.average((draws - mean) ** 2, 0, weights)
    # With a small effective sample size, the variance shrinks toward the unweighted one.
    sample_weight = count / (count + 2)
    scale = np.sqrt(sample_weight * variance + (1 - sample_weight) * draws.var(0) / 4) + 1e-300
    return _shrink_to_median(mean, scale / np.sqrt(count)), np.exp(
        _shrink_to_median(np.log(scale), (2 * count) ** -0.5)
    )


def _shrink_to_median(values: Array, errors: Array | float) -> Array:
    """Apply James-Stein shrinkage toward the median to the entries that are not outliers.

    In many dimensions the noise of all entries accumulates in a proposal's weights.
    """
    centre = np.median(values)
    scores = (values - centre) / errors
    is_inlier = np.abs(scores) < OUTLIER_SCORE
    shrinkage = max(
        1 - max(is_inlier.sum() - 3, 0) / (scores[is_inlier] @ scores[is_inlier] + 1e-300), 0
    )
    return np.where(is_inlier, centre + shrinkage * (values - centre), values)
