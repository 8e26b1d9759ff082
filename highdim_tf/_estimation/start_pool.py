"""An importance sample of a region's start points, for errors that sit in a small part of it.

Many candidates get a cheap, noisy score of the model's squared error. If some scores are outliers,
further candidates are drawn around those, and all are weighted by the mixture's density.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Arrays
from highdim_tf._equation.equation import Equation
from highdim_tf._problem.samplers import (
    BuiltinSampler,
    UniformSampling,
    compute_log_density,
    get_support_bijector,
)
from highdim_tf._simulation.engine import Engine

# An outlier exceeds this quantile of the scores by this ratio. Normal noise reaches a ratio of 3.
BULK_QUANTILE, OUTLIER_RATIO = 0.99, 10
# Scores without outliers still need a pool if those above the quantile hold this much of the sum.
CONCENTRATED_FRACTION = 0.4
# The rounds draw these fractions of the candidates' number, and each adds this many centres.
ROUND_FRACTIONS, CENTRE_COUNT = (0.125, 0.125, 0.125, 0.5), 16
# The kernels' standard deviations, relative to the region's.
BANDWIDTHS = np.array([0.3, 0.12, 0.05, 0.02])
# Above this width, kernels around a few points no longer overlap a peak.
MAX_ADAPTED_WIDTH = 32
# The fractions of starts that follow the region's law, the scores, and the outliers' scores.
MIXTURE_WEIGHTS = np.array([0.6, 0.2, 0.2])


def build_start_pool(
    engine: Engine,
    compute_log_scores: Callable[[Array], Array],
    candidate_count: int,
    rng: np.random.Generator,
) -> Arrays:
    """Return `points`, their `weights` in a mean over the region, and sampling `probabilities`.

    `compute_log_scores` returns `[point, score]`. Column 0 scores the error, and the others only
    guide the search. The result is empty if column 0 has no outliers, so that plain draws suffice.
    """
    equation = engine.equation
    points = equation.sample_starts(candidate_count, rng)
    log_scores, log_weights = compute_log_scores(points), np.zeros(len(points))
    thresholds = np.quantile(log_scores, BULK_QUANTILE, axis=0) + math.log(OUTLIER_RATIO)
    has_outliers = engine.replicas.sum_workers(log_scores.max(0) > thresholds) > 0
    if has_outliers.any() and equation.state_dim <= MAX_ADAPTED_WIDTH and has_density(equation):
        points, log_scores, log_weights = _adapt(
            engine, compute_log_scores, points, log_scores, has_outliers, rng
        )
    log_masses, is_outlier = log_scores[:, 0] + log_weights, log_scores[:, 0] > thresholds[0]
    bulk_end = thresholds[0] - math.log(OUTLIER_RATIO)
    tail_mass = _normalize(log_masses)[log_scores[:, 0] > bulk_end].sum()
    if not (is_outlier.any() or tail_mass > CONCENTRATED_FRACTION):
        return {}
    # The noise of single paths inflates the bulk's scores, so outliers get their own component.
    outlier_masses = np.where(is_outlier | ~is_outlier.any(), log_masses, -np.inf)
    mixture = np.stack([_normalize(item) for item in (log_weights, log_masses, outlier_masses)])
    return {"points": points, "weights": mixture[0], "probabilities": MIXTURE_WEIGHTS @ mixture}


def _adapt(
    engine: Engine,
    compute_log_scores: Callable[[Array], Array],
    candidates: Array,
    candidate_scores: Array,
    guiding_columns: Array,
    rng: np.random.Generator,
) -> tuple[Array, Array, Array]:
    """Return `candidates` and draws around the highest scores, with log scores and log weights.

    Each round's draws only place the next round's kernels. Keeping them would bias the weights.
    """
    equation, scale = engine.equation, _measure_scale(candidates)
    points, log_scores, centres = candidates, candidate_scores, candidates[:0]
    log_weights = np.zeros(len(points))
    for fraction in ROUND_FRACTIONS:
        # Weighting moves the search on from a peak that already has many candidates.
        ranking = np.argsort(-log_scores[:, guiding_columns] - log_weights[:, None], axis=0)
        centres = np.r_[centres[-CENTRE_COUNT:], points[ranking.ravel()[:CENTRE_COUNT]]]
        draw_count = math.ceil(fraction * len(candidates))
        means = centres[rng.integers(len(centres), size=draw_count)]
        offsets = rng.choice(BANDWIDTHS, (draw_count, 1)) * rng.standard_normal(means.shape)
        draws = (means + scale * offsets).astype(equation.dtype)
        is_inside = np.isfinite(_compute_log_density(equation, draws))
        # The user's functions are not evaluated outside the region.
        draw_scores = compute_log_scores(np.where(is_inside[:, None], draws, means))
        points = np.r_[candidates, draws[is_inside]]
        log_scores = np.r_[candidate_scores, draw_scores[is_inside]]
        # The balance heuristic: the region's density over the sum of count * density.
        log_ratios = _compute_kernel_log_sum(points, centres, scale)
        log_ratios += math.log(draw_count / len(centres) / len(candidates))
        log_weights = -np.logaddexp(0, log_ratios - _compute_log_density(equation, points))
        engine.cost.add(elements=4 * len(BANDWIDTHS) * len(points) * len(centres))
    return points, log_scores, log_weights


def _normalize(log_values: Array) -> Array:
    values = np.exp(log_values - log_values.max())
    return np.asarray(values / values.sum())


def _measure_scale(points: Array) -> Array:
    """Return the standard deviation of a normal law with each column's interquartile range."""
    low, high = np.quantile(points.astype(np.float64), [0.25, 0.75], axis=0)
    return np.asarray((high - low) / 1.35)


def has_density(equation: Equation) -> bool:
    """Whether `_compute_log_density` is the density of `equation.sample_starts`."""
    sampler = equation.problem.x0_sample
    if isinstance(sampler, UniformSampling | None):
        return True
    has_support = isinstance(sampler, BuiltinSampler) or get_support_bijector(sampler, equation.dim)
    return bool(has_support and not equation.box)


def _compute_log_density(equation: Equation, points: Array) -> Array:
    """Return the log density of the coordinates that vary, which is -inf outside the region."""
    sampler, result = equation.problem.x0_sample, np.zeros(len(points))
    if sampler is not None:
        shift = equation.problem.x0 if getattr(sampler, "shifted", False) else 0
        x = tf.constant(np.asarray(points[:, : equation.dim] - shift), equation.dtype)
        result += compute_log_density(sampler, x).numpy()
        if not isinstance(sampler, BuiltinSampler):
            preimage = get_support_bijector(sampler, equation.dim).inverse(
                tf.cast(x, sampler.dtype)
            )
            result[np.isnan(preimage).any(1)] = -np.inf
    for column, (low, high) in zip(
        points[:, equation.dim :].T, equation.parameters.values(), strict=True
    ):
        result -= math.log(high - low) * (np.ptp(column) > 0)
        result[(column < low) | (column > high)] = -np.inf
    return np.where(np.isfinite(result), result, -np.inf)


def _compute_kernel_log_sum(points: Array, centres: Array, scale: Array) -> Array:
    """Return the log of the sum over `centres` of each one's mixture of normal densities."""
    varies = scale > 0
    x, means = ((a[:, varies] - centres[0, varies]) / scale[varies] for a in (points, centres))
    squares = ((x * x).sum(1)[:, None] - 2 * x @ means.T + (means * means).sum(1)).clip(0)
    # A point that was chosen as a centre was not drawn from its own kernel.
    squares[squares < 1e-10] = np.inf
    densities = sum(
        np.exp(-squares / (2 * bandwidth**2)).sum(1) / bandwidth ** x.shape[1]
        for bandwidth in BANDWIDTHS
    )
    log_volume = np.log(math.sqrt(2 * math.pi) * scale[varies]).sum()
    return np.asarray(np.log(densities / len(BANDWIDTHS) + 1e-300) - log_volume)
