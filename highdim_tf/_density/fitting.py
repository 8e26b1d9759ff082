"""Fit a `DensityModel` to a snapshot's particles, and bound its error.

Two halves of the populations are fitted apart and their log densities averaged. The difference
gives the sampling error, and each half tests the other's fit.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array
from highdim_tf._density import goodness_of_fit
from highdim_tf._density.correction import evaluate_correction, fit_correction
from highdim_tf._density.model import DensityModel, Member, Support
from highdim_tf._density.product import fit_product
from highdim_tf._density.snapshot import Replicates, Snapshot

# Populations are pooled into this many groups in each half.
GROUP_COUNT = 8
# Safety factors on the sampling error, and on the approximation error, which a test sees in part.
SAMPLING_MARGIN, APPROXIMATION_MARGIN = 1.2, 1.5
# A face of the support matters if particles come within this many standard deviations of it.
FACE_DISTANCE = 0.05
# p has no density if a correlation eigenvalue is below the first, or independent populations share
# more than the second fraction of their positions.
MIN_EIGENVALUE, MAX_SHARED_FRACTION = 1e-7, 0.05
# `covers` excludes this fraction of the population, where the density is lowest.
UNCOVERED_FRACTION = 1e-3
PROBE_COUNT = 2**15
# A test's result is significant beyond this many standard errors.
SIGNIFICANCE = 3
# The bias in a boundary layer may fall only like the square root of the step.
LAYER_BIAS_FACTOR = 1 / (2**0.5 - 1)


class Half(NamedTuple):
    """Mapped particles `[group, particle, d]`, and weights that sum to 1 in each group."""

    z: Array
    weights: Array

    def flatten(self) -> tuple[Array, Array]:
        return self.z.reshape(-1, self.z.shape[-1]), self.weights.ravel() / GROUP_COUNT


class SquaredErrors(NamedTuple):
    """Mean squares of errors in log p. `held_out` is a test's, with the standard error `noise`."""

    sampling: float
    held_out: float
    noise: float

    @property
    def approximation(self) -> float:
        # One half's fit has twice the sampling variance of the average.
        return max(self.held_out - 2 * self.sampling, 0)

    @property
    def sampling_bound(self) -> float:
        return SAMPLING_MARGIN**2 * self.sampling + 2 * self.noise


def has_density(snapshot: Snapshot) -> bool:
    """Return False if the particles lie in a subspace or on atoms."""
    covariance, x = snapshot.covariance.value, snapshot.fine.positions
    scale = np.sqrt(np.diag(covariance))
    if (scale <= snapshot.rounding * np.abs(snapshot.mean.value)).any():
        return False
    if np.linalg.eigvalsh(covariance / np.outer(scale, scale))[0] < MIN_EIGENVALUE:
        return False
    first, second = x[:2, :1024].transpose(0, 2, 1)
    shared = max(np.isin(*pair).mean() for pair in zip(first, second, strict=True))
    return bool(shared < MAX_SHARED_FRACTION)


def fit_density(
    snapshot: Snapshot,
    ends: Array,
    periods: Array,
    has_mass: bool,
    target_error: float,
    rng: np.random.Generator,
) -> tuple[DensityModel, float]:
    """Return a fit to particles in the box `ends`, `[2, d]`, and the bias in its `error`.

    Unless `has_mass`, the mass is 1.
    """
    x = snapshot.fine.positions.reshape(-1, ends.shape[1])
    deviation = np.sqrt(np.diag(snapshot.covariance.value))
    is_near = np.abs([x.min(0), x.max(0)] - ends) < FACE_DISTANCE * deviation
    support = Support(ends, np.where(is_near, ends, [[-np.inf], [np.inf]]), 2 * deviation, periods)
    halves, weights = _split_populations(snapshot.fine, support), snapshot.fine.compute_weights()
    probes = tf.constant(
        x[rng.choice(len(x), PROBE_COUNT, p=weights.ravel() / len(weights))], tf.float64
    )
    probe_z = support.transform(probes)[0]

    def measure_distance(first: list[Member], second: list[Member]) -> float:
        """Return the mean square difference of two ensembles' log densities."""
        values = [np.mean([each.evaluate(probe_z) for each in own], 0) for own in (first, second)]
        return float(np.mean((values[0] - values[1]) ** 2))

    def measure_errors(members: list[Member], halves: list[Half]) -> SquaredErrors:
        tests = [
            _test_member(member, half, rng)
            for member, half in zip(members, halves[::-1], strict=True)
        ]
        held_out, noise = np.mean(tests, 0)
        return SquaredErrors(
            measure_distance(members[:1], members[1:]) / 4, held_out, noise / 2**0.5
        )

    members = [Member(fit_product(*half.flatten()), []) for half in halves]
    errors, training_change = measure_errors(members, halves), 0.0
    significant = APPROXIMATION_MARGIN**2 * (errors.approximation - SIGNIFICANCE * errors.noise)
    if significant > max(target_error**2, errors.sampling_bound):
        stages = map(_correct_member, members, halves, [rng, rng], strict=True)
        halfway, final = map(list, zip(*stages, strict=True))
        if _compute_held_out_likelihood(final, halves) > _compute_held_out_likelihood(
            members, halves
        ):
            members, training_change = final, measure_distance(halfway, final)
            errors = measure_errors(members, halves)
    coarse = measure_errors(members, _split_populations(snapshot.coarse, support))
    excess = coarse.held_out - errors.held_out
    bias = _measure_moment_bias(snapshot)
    if excess > SIGNIFICANCE * np.hypot(coarse.noise, errors.noise):
        factor = LAYER_BIAS_FACTOR if is_near.any() else snapshot.bias_factor
        bias = max(bias, factor * excess**0.5)
    log_mass, mass_error = (
        (snapshot.log_mass.value, snapshot.log_mass.error) if has_mass else (0, 0)
    )
    squares = (
        errors.sampling_bound + APPROXIMATION_MARGIN**2 * errors.approximation + training_change
    )
    error = (
        np.sqrt(squares + bias**2 + mass_error**2)
        if np.isfinite(snapshot.mean.error).all()
        else np.inf
    )
    model = DensityModel(
        support, members, float(log_mass), float(error), errors.sampling_bound**0.5
    )
    threshold = float(np.quantile(model.evaluate(probes), UNCOVERED_FRACTION))
    return replace(model, threshold=threshold), bias


def _split_populations(level: Replicates, support: Support) -> list[Half]:
    count = len(level.positions) - len(level.positions) % (2 * GROUP_COUNT)
    weights = level.compute_weights()[:count].reshape(2, GROUP_COUNT, -1)
    x = tf.cast(level.positions[:count].reshape(weights.size, -1), tf.float64)
    z = np.asarray(support.transform(x)[0]).reshape(*weights.shape, -1)
    return list(map(Half, z, weights / weights.sum(2, keepdims=True), strict=True))


def _compute_held_out_likelihood(members: list[Member], halves: list[Half]) -> float:
    pairs = zip(members, map(Half.flatten, halves[::-1]), strict=True)
    return sum(float(weights @ np.asarray(member.evaluate(z))) for member, (z, weights) in pairs)


def _correct_member(member: Member, half: Half, rng: np.random.Generator) -> list[Member]:
    """Return the member with a normalised network, halfway through training and at its end."""
    product, (z, weights) = member.product, half.flatten()
    y = np.asarray(product.transform(z))
    stages = fit_correction(y, weights, lambda count: product.draw(count, rng), rng)
    drawn = product.draw(max(len(z), 8 * PROBE_COUNT), rng)
    for layers in stages:
        layers[-1][-1] -= np.log(np.mean(np.exp(evaluate_correction(layers, drawn))))
    return [Member(product, layers) for layers in stages]


def _test_member(member: Member, half: Half, rng: np.random.Generator) -> tuple[float, float]:
    """Return the member's mean squared log error on `half`, and its standard error."""
    product, (z, weights) = member.product, half
    scores = np.array([product.compute_normal_scores(product.transform(each)) for each in z])
    if not member.layers:
        coefficients = np.array(
            list(map(goodness_of_fit.compute_coefficients, scores, weights, strict=True))
        )
    else:
        drawn = [tf.constant(product.draw(2 * z.shape[1], rng)) for _ in z]
        samples = [
            (
                product.compute_normal_scores(y),
                np.asarray(tf.nn.softmax(evaluate_correction(member.layers, y))),
            )
            for y in drawn
        ]
        coefficients = goodness_of_fit.compute_whitened_differences(scores, weights, samples)
    return goodness_of_fit.estimate_squared_norm(coefficients)


def _measure_moment_bias(snapshot: Snapshot) -> float:
    """Return the RMS change of a normal log density by the biases of the mean and covariance."""
    whitening = np.linalg.inv(np.linalg.cholesky(snapshot.covariance.value)).T
    samples = [
        np.hstack(
            [
                level.mean @ whitening,
                (whitening.T @ level.compute_second_moments() @ whitening).reshape(
                    len(level.mean), -1
                )
                / 2**0.5,
            ]
        )
        for level in (snapshot.fine, snapshot.coarse)
    ]
    return float(np.linalg.norm(snapshot.measure(*samples).bias))
