"""A scheme for coordinates whose noise vanishes at zero, such as prices, variances and populations.

A Gaussian step could cross zero. This scheme matches the mean and variance of the Gaussian step
with a distribution that respects the boundary.
"""

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import MAX_UNSTACKED_COLUMNS
from highdim_tf._core.traced import compute_digest
from highdim_tf._core.types import Array, Tensor
from highdim_tf._equation.binding import Binder
from highdim_tf._equation.boundary import DirichletBoundary
from highdim_tf._equation.dynamics import Coefficient, GeneralStepper, Stepper, with_parameters

PLAIN, PROPORTIONAL, ROOT = range(3)
# The additional memory passes per coordinate of each kind in a step, for the cost model.
PASSES_BY_KIND = (2, 5, 18)
# The observed weak order if a square-root coordinate often reaches zero; otherwise it is near 2.
ROOT_ORDER = 1.6
# A variance ~ x^p near zero is of kind ROOT for p in this range, and PROPORTIONAL above it.
ROOT_POWERS = (0.15, 1.75)
# Below this power, paths can cross zero if sigma goes on beyond it.
CROSSING_POWER = 0.9
# The exponent p is estimated between these fractions of x.
PROBE_FRACTIONS = (1e-4, 4e-4)
# A square root may be clipped above zero: its variance at zero may be this fraction of that nearby.
MAX_VARIANCE_AT_ZERO = 0.02
# A probe moves all coordinates whose indices are congruent modulo one of these. No two coordinates
# move together in all probes.
MODULI = (64, 67)
# A classification is verified at this many times, on points with this total element count, at
# distances from x0 between these multiples of 1 + |x0|.
PROBE_TIMES, PROBE_ELEMENTS, PROBE_OFFSETS = 16, 1024, (0.01, 100)
# Andersen's threshold on variance / mean^2, above which the distribution has an atom at zero.
EXPONENTIAL_THRESHOLD = 1.5
# A step is lognormal only if the variance of its logarithm is at most this.
MAX_LOG_VARIANCE = 4.0
# Rows of sigma count as orthogonal within this fraction of a step's standard deviation.
MAX_LEAKAGE = 1e-3
# The rows of sigma for one group of coordinates, split by group of Brownian motions.
Row = list[Tensor]


class VanishingNoise(GeneralStepper):
    """Andersen's quadratic-exponential step for `ROOT` coordinates; lognormal for `PROPORTIONAL`.

    The step operates on `groups` of coordinates of one kind, and on `noise_groups`, the groups of
    Brownian motions.
    """

    def __init__(self, stepper: GeneralStepper, kinds: Array) -> None:
        vars(self).update(vars(stepper))
        self.kinds = kinds
        self.is_columnwise = max(self.dim, self.noise_dim) <= MAX_UNSTACKED_COLUMNS
        if self.is_columnwise:
            self.groups, self.noise_groups = (list(np.c_[:n]) for n in (self.dim, self.noise_dim))
        else:
            self.groups = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
            self.noise_groups = [np.arange(self.noise_dim)]
        self.roots = [k for k, group in enumerate(self.groups) if kinds[group[0]] == ROOT]
        self.others = [k for k in range(len(self.groups)) if k not in self.roots]
        self.has_roots, self.has_independent_noise = bool(self.roots), False
        self.weak_order = ROOT_ORDER if self.roots else 1
        self.passes = (
            int(np.take(PASSES_BY_KIND, kinds).sum()) + bool(self.roots) * 4 * self.mixing_size
        )

    @classmethod
    def wrap_if_needed(
        cls, stepper: Stepper, binder: Binder, dirichlet: DirichletBoundary | None
    ) -> Stepper:
        """Return this scheme if a coordinate's noise vanishes at zero, and otherwise `stepper`."""
        if not isinstance(stepper, GeneralStepper) or "x" not in stepper.sigma.names:
            return stepper
        t, x = (binder.trial[name].astype(binder.dtype) for name in ("t", "x"))
        try:
            with np.errstate(all="ignore"):
                kinds = _classify_coordinates(stepper, dirichlet, t, x[1:2])
                for kind in {*kinds.tolist()} - {PLAIN}:
                    kinds[(kinds == kind) & _has_noise_at_zero(stepper, binder, kinds == kind)] = (
                        PLAIN
                    )
        except tf.errors.InvalidArgumentError:
            # sigma cannot be evaluated at zero.
            return stepper
        return cls(stepper, kinds) if (kinds != PLAIN).any() else stepper

    @property
    def fingerprint(self) -> str:
        return compute_digest(super().fingerprint, self.kinds)

    def step(self, t: Tensor, t_end: Tensor, h: Tensor, state: Tensor, noise: Tensor) -> Tensor:
        return self._step(t, t_end, h, state, noise)[0]

    def split_step(
        self, t: Tensor, t_end: Tensor, h: Tensor, state: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        return Stepper.split_step(self, t, t_end, h, state, noise)

    def compute_innovations(
        self, t: Tensor, t_end: Tensor, h: Tensor, state: Tensor, noise: Tensor
    ) -> Tensor:
        return self._step(t, t_end, h, state, noise)[1]

    def _step(
        self, t: Tensor, t_end: Tensor, h: Tensor, state: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return x after the step, and the zero-mean increments for `compute_innovations`."""

        def evaluate(coefficient: Coefficient, t: Tensor, parts: list[Tensor]) -> Tensor:
            x = self._join_groups(parts)
            return coefficient(t, with_parameters(self.box.reflect(x) if self.box else x, state))

        starts, drifts = (
            _split_groups(a, self.groups) for a in (state[:, : self.dim], self.mu(t, state))
        )
        means, midpoints = (
            [x + length * drift for x, drift in zip(starts, drifts, strict=True)]
            for length in (h, h / 2)
        )
        noises = self._split_noise(noise)
        rows = self._split_sigma(evaluate(self.sigma, (t + t_end) / 2, midpoints))
        shocks = [self._compute_shock(rows, k, noises) for k in range(len(rows))]
        variances = [h * self._sum_squares(row) for row in rows]
        is_non_negative, root_weights, halfway = {}, {}, list(midpoints)
        for k in self.roots:
            is_non_negative[k] = (starts[k] >= 0) & (means[k] > 0) & (variances[k] > 0)
            mean, variance = (_where(is_non_negative[k], each[k], 1) for each in (means, variances))
            increment = sample_quadratic_exponential(
                mean, variance, shocks[k] * tf.math.rsqrt(variance)
            )
            root_weights[k] = [
                _where(is_non_negative[k], h / variance * each, 0)
                for each in (shocks[k], increment)
            ]
            halfway[k] += _where(is_non_negative[k], increment / 2, 0)
            shocks[k] = tf.where(is_non_negative[k], increment, shocks[k])
        innovations = self._join_groups(shocks)
        if self.roots and self.others:
            midpoint_rows = self._split_sigma(evaluate(self.sigma, (t + t_end) / 2, halfway))
            for k, shock, are_independent in self._compute_conditional_shocks(
                rows, midpoint_rows, noises, root_weights, variances
            ):
                shocks[k] = tf.where(are_independent, shock, shocks[k])
                variances[k] = tf.where(
                    are_independent, h * self._sum_squares(midpoint_rows[k]), variances[k]
                )
        for k in (k for k in self.others if self.kinds[self.groups[k][0]] == PROPORTIONAL):
            denominator = _where(midpoints[k] != 0, midpoints[k], 1)
            lognormal = midpoints[k] * tf.math.expm1(
                (shocks[k] - variances[k] / (2 * denominator)) / denominator
            )
            # Where sigma does not vanish with the coordinate after all, paths must cross zero.
            is_proportional = variances[k] <= MAX_LOG_VARIANCE * tf.square(midpoints[k])
            shocks[k] = tf.where(is_proportional, lognormal, shocks[k])
        ends = list(map(tf.add, means, shocks, strict=True))
        if {"t", "x"} & set(self.mu.names):
            end_drifts = _split_groups(evaluate(self.mu, t_end, ends), self.groups)
            ends = [x + h / 2 * (b - a) for x, a, b in zip(ends, drifts, end_drifts, strict=True)]
        for k in self.roots:
            ends[k] = tf.where(is_non_negative[k], tf.nn.relu(ends[k]), ends[k])
        return self._join_groups(ends), innovations

    def apply_sigma(
        self, t: Tensor, state: Tensor, noise: Tensor, log_scale: bool = False
    ) -> Tensor:
        rows, noises = self._split_sigma(self.sigma(t, state)), self._split_noise(noise)
        return self._join_groups([self._compute_shock(rows, k, noises) for k in range(len(rows))])

    def _compute_conditional_shocks(
        self,
        rows: list[Row],
        later: list[Row],
        noises: list[Tensor],
        shares: dict[int, list[Tensor]],
        variances: list[Tensor],
    ) -> list[tuple[int, Tensor, Tensor]]:
        """Return (group, increment, validity mask) for the other groups, given the `ROOT` steps.

        The increment follows the actual `ROOT` increments to the extent that it shares their noise.
        If the `ROOT` noises are orthogonal, the remainder is independent of them and may use the
        midpoint sigma, `later`.
        """
        if not self.is_full_matrix:
            return [(k, self._compute_shock(later, k, noises), True) for k in self.others]
        normal, actual = (
            [
                tf.add_n(
                    [self.multiply_rows(rows[k][j], shares[k][which], True) for k in self.roots]
                )
                for j in range(len(noises))
            ]
            for which in range(2)
        )
        residual, are_independent = list(map(tf.subtract, noises, normal, strict=True)), True
        for k in self.roots if np.sum(self.kinds == ROOT) > 1 else ():
            is_small = (
                tf.square(self._compute_shock(rows, k, residual)) <= MAX_LEAKAGE**2 * variances[k]
            )
            are_independent &= tf.reduce_all(is_small, 1, keepdims=True)
        return [
            (
                k,
                self._compute_shock(rows, k, actual) + self._compute_shock(later, k, residual),
                are_independent,
            )
            for k in self.others
        ]

    def _split_sigma(self, sigma: Tensor) -> list[Row]:
        """Split `sigma` into one `Row` per group of coordinates."""
        sigma = tf.ensure_shape(sigma, [None, *self.sigma.shape])
        if not (self.is_full_matrix and self.is_columnwise):
            return [[row] for row in _split_groups(sigma, self.groups)]
        rows = tf.unstack(sigma, axis=1)
        return [[entry[:, None, None] for entry in tf.unstack(row, axis=1)] for row in rows]

    def _split_noise(self, noise: Tensor) -> list[Tensor]:
        return _split_groups(noise, self.noise_groups if self.is_full_matrix else self.groups)

    def _compute_shock(self, rows: list[Row], k: int, noises: list[Tensor]) -> Tensor:
        """Return sigma times the Brownian increments for the coordinate group `k`."""
        return tf.add_n(
            list(
                map(
                    self.multiply_rows,
                    rows[k],
                    noises if self.is_full_matrix else [noises[k]],
                    strict=True,
                )
            )
        )

    def _sum_squares(self, row: Row) -> Tensor:
        """Return the variance per unit time of each coordinate of a group."""
        squares = tf.add_n(list(map(tf.square, row)))
        return tf.reduce_sum(squares, 2) if self.is_full_matrix else squares

    def _join_groups(self, parts: list[Tensor]) -> Tensor:
        """Concatenate the groups' columns `parts` in the original order of the coordinates."""
        x, order = tf.concat(parts, 1), np.argsort(np.concatenate(self.groups))
        x = x if (np.diff(order) > 0).all() else tf.gather(x, order, axis=1)
        return tf.ensure_shape(x, [None, self.dim])


def sample_quadratic_exponential(mean: Tensor, variance: Tensor, z: Tensor) -> Tensor:
    """Map a standard normal `z` to a zero-mean increment of this `variance` that is >= -`mean`."""
    ratio = variance / mean / mean
    quadratic_ratio = tf.minimum(ratio, EXPONENTIAL_THRESHOLD)
    exponential_ratio = tf.clip_by_value(ratio, EXPONENTIAL_THRESHOLD, 1e30)
    # A scaled noncentral chi-square, in which z^2 contributes this fraction of the mean.
    fraction = quadratic_ratio / 2 / (1 + tf.sqrt(1 - quadratic_ratio / 2))
    square = 2 * tf.sqrt(fraction * (1 - fraction) + 1e-30) * z + fraction * (z * z - 1)
    # An exponential variable with probability 1 / `exponential_mean`, and otherwise zero.
    exponential_mean = (exponential_ratio + 1) / 2
    tail = tf.maximum(tf.math.erfc(z / np.sqrt(2)) / 2, 1e-30)
    exponential = exponential_mean * tf.nn.relu(-tf.math.log(exponential_mean * tail)) - 1
    return mean * tf.where(ratio <= EXPONENTIAL_THRESHOLD, square, exponential)


def _where(condition: Tensor, value: Tensor, otherwise: float) -> Tensor:
    return tf.where(condition, value, tf.constant(otherwise, value.dtype))


def _split_groups(tensor: Tensor, groups: list[Array]) -> list[Tensor]:
    """Split `tensor` along axis 1 by `groups`. An axis of length 1 is broadcast to all groups."""
    if len(groups) == 1 or tensor.shape[1] == 1:
        return [tensor] * len(groups)
    return [
        tensor[:, int(group[0]) : int(group[-1]) + 1]
        if group[-1] - group[0] < len(group)
        else tf.gather(tensor, group, axis=1)
        for group in groups
    ]


def _has_noise_at_zero(stepper: GeneralStepper, binder: Binder, is_chosen: Array) -> Array:
    """Return a mask of the coordinates with noise at zero at some other time or state.

    The coordinates `is_chosen` are set to zero. A boundary-preserving step would wrongly keep such
    paths from crossing zero.
    """
    rng, centre = np.random.default_rng(0), binder.trial["x"][0]
    shape = max(PROBE_ELEMENTS // max(stepper.row_size, len(centre)), 1), len(centre)
    offsets = rng.standard_normal(shape) * np.geomspace(*PROBE_OFFSETS, shape[0])[:, None]
    points = (
        np.where(np.arange(len(centre)) < stepper.dim, offsets * (1 + np.abs(centre)), 0) + centre
    )
    mask = np.pad(is_chosen, (0, len(centre) - stepper.dim))
    has_noise = np.zeros(stepper.dim, bool)
    fractions = (
        (np.arange(PROBE_TIMES) + 0.5) / PROBE_TIMES if "t" in stepper.sigma.names else [0.5]
    )
    for fraction in fractions:
        t = tf.constant(binder.clock.start + fraction * binder.clock.horizon, binder.dtype)
        at_zero, near_zero = (
            np.square(
                stepper.compute_volatilities(
                    t, tf.constant(np.where(mask, x, points), binder.dtype)
                )
            )
            for x in (0, PROBE_FRACTIONS[0] * centre)
        )
        has_noise |= (at_zero > MAX_VARIANCE_AT_ZERO * near_zero).any(0)
    return has_noise


def _classify_coordinates(
    stepper: GeneralStepper, dirichlet: DirichletBoundary | None, t: Array, state: Array
) -> Array:
    """Classify each coordinate by the exponent with which its variance vanishes at zero."""
    dim, index = stepper.dim, np.arange(stepper.dim)
    groups = [index % modulus for modulus in MODULI[: 1 + (dim > MODULI[0])]]

    def create_probes(group: Array, fraction: float) -> Tensor:
        points = np.repeat(state, group.max() + 1, 0)
        points[group, index] *= fraction
        return tf.constant(points)

    def compute_variances(group: Array, fraction: float) -> Array:
        volatilities = stepper.compute_volatilities(tf.constant(t), create_probes(group, fraction))
        return np.square(
            np.broadcast_to(volatilities, (group.max() + 1, dim))[group, index], dtype="d"
        )

    at_negative, zero, near, nearer = (
        np.array([compute_variances(group, fraction) for group in groups])
        for fraction in (-PROBE_FRACTIONS[1], 0, *PROBE_FRACTIONS[::-1])
    )
    power = np.fmin.reduce(np.log(near / nearer) / np.log(PROBE_FRACTIONS[1] / PROBE_FRACTIONS[0]))
    is_root = (power >= ROOT_POWERS[0]) & (power < ROOT_POWERS[1]) & (state[0, :dim] > 0)
    is_root &= (power >= CROSSING_POWER) | ~(at_negative > zero).any(0)
    is_root &= (zero <= MAX_VARIANCE_AT_ZERO * nearer).all(0)
    if dirichlet:
        # Exit probabilities assume a Gaussian step, so a coordinate that can exit keeps that step.
        is_root &= np.any(
            [np.asarray(dirichlet.contains(t, create_probes(g, 0)))[g] for g in groups], 0
        )
    is_proportional = (power >= ROOT_POWERS[1]) & (zero == 0).all(0)
    return np.select([is_root, is_proportional], [ROOT, PROPORTIONAL], PLAIN)
