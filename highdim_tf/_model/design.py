"""Choose the default model's features and hidden units from a sample of the paths.

An index is a sum of one polynomial per coordinate, as in a multi-index model.
"""

from typing import Any, NamedTuple

import numpy as np

from highdim_tf._core.types import Array, Arrays
from highdim_tf._model.features import (
    PAYOFF,
    Block,
    Features,
    LogCoordinates,
    Payoff,
    PolynomialSums,
    SoftExtremes,
)
from highdim_tf._model.indices import Index, find_indices

# Up to this dimension, every coordinate is a feature.
MAX_LOW_DIM = 12
# Up to this dimension, fourth powers are cheap enough to keep.
MAX_QUARTIC_DIM = 32
# The lowest inverse temperature of the log-sum-exp features, per standard deviation, and the number
# of temperatures, each half the one before.
EXTREME_RATE, OCTAVES = 1.5, 3
# Indices that leave this fraction of the gradients unexplained may be sampling artefacts.
POOR_FIT_RESIDUAL = 0.3
# Below this unexplained fraction, the indices count as exact.
GOOD_FIT_RESIDUAL = 0.001
# The importance of g, and the minimum importance of features that no gradient supports.
PAYOFF_IMPORTANCE, MIN_GENERIC_IMPORTANCE = 0.7, 0.1
# A linear regression of g needs this many points per coordinate.
POINTS_PER_COEFFICIENT = 8
# A coordinate is dominant if it carries this fraction of a gradient's squared norm.
DOMINANT_FRACTION = 0.9
# If this fraction of the coordinates is dominant somewhere, no linear index is kept.
MIN_DOMINANT_COVERAGE = 0.75
# Soft maxima or minima are dropped if the other kind predicts this many times more dominant
# coordinates.
MAX_SIGN_RATIO = 4
# Paths with a lower skewness count as normal.
MIN_SKEW = 0.3
# The probabilities that a unit mixes one to four features. Most of u varies along single ones.
MIXTURE_PROBABILITIES = (0.45, 0.25, 0.15, 0.15)
# The range of a unit's half-width, in quantiles, and the factor by which it narrows on a kink.
QUANTILE_WIDTH_RANGE, STEEPENING = (0.12, 0.6), 2.5
# A coordinate has heavy tails if its range is this many times that without this mass at each end.
HEAVY_TAIL_RANGE, TAIL_MASS = 5, 0.03


class DominantCoordinates(NamedTuple):
    """Points, and the index of the dominant coordinate of the gradient at each."""

    points: Array
    indices: Array


def design_features(
    points: Array,
    gradients: list[tuple[Array, Array]],
    dim: int,
    additive: bool = False,
    kinked_g: Array | None = None,
    log_floor: Array | None = None,
) -> tuple[Features, Array, float]:
    """Return features for `points`, their importances, and the unexplained gradient fraction.

    The features have the dtype of `points`. `gradients` holds (points, gradients) of functions that
    u is built from, and `kinked_g` holds g at `points` if it has a kink. With `additive`, each
    power of each coordinate is a feature, unless one or two indices explain the gradients.
    """
    dtype = points.dtype.name
    state_dim = points.shape[1]
    degree = 4 if state_dim <= MAX_QUARTIC_DIM else 3
    if log_floor is not None:
        gradients = [
            (
                _to_log_coordinates(log_floor, locations),
                derivatives * np.where(log_floor > 0, locations, 1),
            )
            for locations, derivatives in gradients
        ]
        points = _to_log_coordinates(log_floor, points)
    centre, scale = points.mean(0, np.float64), points.std(0, np.float64)
    scale = np.where(scale > 0, scale, 1)

    def create_monomial(power: int, coordinates: int | slice) -> Array:
        coefficients = np.zeros((degree, state_dim))
        coefficients[power - 1, coordinates] = 1
        return coefficients

    learned: list[Index] = []
    unexplained, dominance = 0.0, None
    for locations, derivatives in gradients:
        new_indices, residual_fraction = find_indices(
            (locations - centre) / scale, derivatives * scale, degree
        )
        if (
            sampled := _find_dominant_coordinates(locations[:, :dim], derivatives[:, :dim])
        ) is not None:
            # Indices that fit poorly only reflect which coordinates were dominant most often.
            is_symmetric = len(np.unique(sampled.indices)) > MIN_DOMINANT_COVERAGE * dim
            new_indices = (
                [] if is_symmetric or residual_fraction > POOR_FIT_RESIDUAL else new_indices
            )
            dominance = dominance or sampled
        learned, unexplained = learned + new_indices, max(unexplained, residual_fraction)
    if (
        kinked_g is not None
        and not learned
        and not dominance
        and POINTS_PER_COEFFICIENT * state_dim < len(points)
    ):
        # A step function has no gradient, but a linear regression of its values has a slope.
        trend = np.zeros((degree, state_dim))
        trend[0] = np.linalg.lstsq((points - centre) / scale, kinked_g - kinked_g.mean())[0]
        learned, unexplained = [(trend, 1.0)], POOR_FIT_RESIDUAL
    # Diffusion smooths a kink, so units avoid a kinked g if other indices can replace it.
    payoff_importance = (
        min(unexplained, POOR_FIT_RESIDUAL) * (unexplained > 10 * GOOD_FIT_RESIDUAL)
        if kinked_g is not None and (learned or dominance)
        else PAYOFF_IMPORTANCE
    )
    generic_importance = (
        MIN_GENERIC_IMPORTANCE + unexplained
        if learned
        else MIN_GENERIC_IMPORTANCE
        if dominance
        else 1.0
    )
    all_coordinates, zeros = slice(dim), np.zeros((degree, state_dim))
    indices = [
        (zeros, 0.0),
        (create_monomial(2, all_coordinates), generic_importance / 2),
        (zeros, payoff_importance),
        *learned,
    ]
    indices += [
        (create_monomial(k, all_coordinates), generic_importance / 3)
        for k in range(1, degree + 1)
        if k != 2 and dim > 1
    ]
    indices += [(create_monomial(1, i), 1.0) for i in range(dim, state_dim)]
    if dim <= MAX_LOW_DIM:
        indices += [
            (create_monomial(1, i), max(2 * generic_importance / dim, 1 / dim**2))
            for i in range(dim)
        ]
    needs_additive = (
        generic_importance > MIN_GENERIC_IMPORTANCE + GOOD_FIT_RESIDUAL or len(learned) > 2
    )
    if additive and (dim <= MAX_LOW_DIM or needs_additive):
        min_power = 2 if dim <= MAX_LOW_DIM else 1
        indices += [
            (create_monomial(k, i), 0.0) for k in range(min_power, degree + 1) for i in range(dim)
        ]
    extremes = _design_soft_extremes(dominance, centre, scale) if dominance else {}
    extreme_count = OCTAVES * len(extremes.get("signs", ()))
    indices += [(zeros, 1.0)] * extreme_count

    coefficients, columns = np.stack([row for row, _ in indices], -1), np.eye(len(indices))
    blocks: list[Block] = [PolynomialSums(dtype=dtype, kernel=list(coefficients))]
    if extremes:
        blocks.append(SoftExtremes(dtype=dtype, kernel=columns[-extreme_count:], **extremes))
    features = Features(
        dtype=dtype,
        centre=centre,
        inverse_scale=1 / scale,
        bias=columns[0],
        payoff=Payoff(dtype=dtype, kernel=columns[PAYOFF]),
        blocks=blocks,
        logarithm=None if log_floor is None else LogCoordinates(dtype=dtype, floor=log_floor),
    )
    return (
        features,
        np.array([importance for _, importance in indices]),
        unexplained * (not dominance),
    )


def standardise_features(features: Features, sample: Array) -> tuple[Array, Array]:
    """Rescale `features` in place so that `sample` has mean 0 and variance 1.

    Returns the rescaled sample, and a mask of the non-constant features.
    """
    std, magnitude = sample.std(0), np.abs(sample).max(0)
    is_constant = std <= 1e-6 * magnitude
    std = np.where(is_constant, magnitude + (magnitude == 0), std)
    bias = -sample.mean(0) / std
    bias[0] = 1
    # Without centring, the model reproduces g exactly at its own step, however small g is.
    bias[PAYOFF] *= abs(bias[PAYOFF]) > 3
    rescaled = (sample - features.bias) / std + bias
    features.rescale(1 / std, bias)
    return rescaled, ~is_constant


def choose_log_floor(points: Array, dim: int) -> Array | None:
    """Return the lower clip for log x if `points` is positive and closer to log-normal than normal.

    Parameter coordinates get a negative entry, which leaves them as they are.
    """
    x = points[:, : min(dim, 64)].astype(np.float64)
    if points[:, :dim].min() <= 0 or not np.ptp(x, axis=0).all():
        return None
    # Paths that approach zero, as reflected ones do, would give the log huge derivatives. Widely
    # spread prices come as close, but are about symmetric in log x.
    down, up = np.diff(np.log(np.quantile(x, [0, 0.5, 1], axis=0)), axis=0)
    if (down > np.maximum(np.log(100), 2 * up)).any():
        return None
    standard = ((a - a.mean(0)) / a.std(0) for a in (x, np.log(x)))
    skews = [np.median((z * z * z).mean(0)) for z in standard]
    if skews[0] < MIN_SKEW or abs(skews[1]) > skews[0]:
        return None
    return np.r_[points[:, :dim].min(0) / 3, -np.ones(points.shape[1] - dim)]


def find_clipping_limits(points: Array) -> tuple[Array, Array] | None:
    """Return the limits for `ClippedCoordinates`, if a coordinate of `points` has heavy tails."""
    lowest, low, high, highest = np.quantile(points, [0, TAIL_MASS, 1 - TAIL_MASS, 1], axis=0)
    width = high - low
    is_heavy = (highest - lowest > HEAVY_TAIL_RANGE * width) & (width > 0)
    margin = np.where(is_heavy, width / 2, np.finfo(np.float32).max / 2)
    return (low - margin, high + margin) if is_heavy.any() else None


def _to_log_coordinates(floor: Array, points: Array) -> Array:
    return np.where(floor > 0, np.log(np.maximum(points, np.abs(floor))), points)


def _find_dominant_coordinates(points: Array, gradients: Array) -> DominantCoordinates | None:
    """Return the dominant coordinates if they vary, as for a soft maximum or minimum."""
    is_nonzero = gradients.any(1)
    squares = gradients[is_nonzero] ** 2
    if points.shape[1] < 3 or not is_nonzero.any():
        return None
    dominant = squares.argmax(1)
    is_single = np.median(squares.max(1) / squares.sum(1)) >= DOMINANT_FRACTION
    is_varying = np.bincount(dominant).max() <= DOMINANT_FRACTION * len(dominant)
    return DominantCoordinates(points[is_nonzero], dominant) if is_single and is_varying else None


def _design_soft_extremes(
    sample: DominantCoordinates, centre: Array, scale: Array
) -> dict[str, Any]:
    """Return the fields of `SoftExtremes` that best predict the dominant coordinates.

    Coordinates are compared either by value or by displacement from `centre`.
    """
    (points, dominant), dim = sample, sample.points.shape[1]
    inverse_temperature = EXTREME_RATE / scale[:dim].mean()

    def count_matches(offset: Array) -> Array:
        scores = inverse_temperature * (points - centre[:dim]) + offset
        return np.sum([scores.argmax(1) == dominant, scores.argmin(1) == dominant], 1)

    value_offset = inverse_temperature * (centre[:dim] - centre[dominant].mean())
    lead = max(value_offset, np.zeros(dim), key=lambda lead: count_matches(lead).sum())
    rate, lead = (
        np.pad(each, (0, len(scale) - dim)) for each in (inverse_temperature * scale[:dim], lead)
    )
    signs = np.array([1, -1])[
        MAX_SIGN_RATIO * (match_counts := count_matches(lead[:dim])) >= match_counts.max()
    ]
    return {"rate": rate, "lead": lead, "octaves": OCTAVES, "signs": signs.tolist()}


def initialise_units(
    sample: Array,
    importance: Array,
    count: int,
    rng: np.random.Generator,
    kinks: Array,
) -> Arrays:
    """Return weights of `count` tanh units, each spanning two quantiles of a feature mixture.

    A third of them are steeper, and are centred on points drawn in proportion to `kinks`.
    """
    probabilities = (importance + 1e-12) / (importance + 1e-12).sum()
    # Sorting by log probability plus Gumbel noise samples without replacement.
    ranks = np.argsort(
        np.argsort(-np.log(probabilities) - rng.gumbel(size=(count, len(probabilities))))
    )
    mixture_sizes = rng.choice([1, 2, 3, 4], count, p=MIXTURE_PROBABILITIES)
    directions = (
        (ranks < mixture_sizes[:, None]) * rng.standard_normal(ranks.shape) * np.sqrt(probabilities)
    )
    projected = sample @ directions.T
    centres = (rng.permutation(count) + 0.5) / count
    half_width = np.exp(
        rng.uniform(np.log(QUANTILE_WIDTH_RANGE[0]), np.log(QUANTILE_WIDTH_RANGE[1]), count)
    )
    if kinks.any():
        steep = np.arange(count // 3)
        on_kink = projected[rng.choice(len(kinks), len(steep), p=kinks / kinks.sum()), steep]
        centres[steep] = (projected[:, steep] < on_kink).mean(0)
        half_width[steep] /= STEEPENING
    projected = np.sort(projected, axis=0)
    quantiles = (centres + np.outer([-1, 0, 1], half_width)).clip(0.002, 0.998)
    low, middle, high = np.take_along_axis(projected, (quantiles * len(sample)).astype(int), axis=0)
    width = np.where(high > low, high - low, projected.std(0)) + 0.003 * projected.std(0)
    slope = 2 / np.where(width > 1e-9, width, np.inf)
    return {"kernel": directions.T * slope, "bias": -middle * slope}
