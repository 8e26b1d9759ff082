"""Batched box-constrained minimisation in k variables, one problem per row, as graph code."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor

# Maps points `[row_count, k]` to values `[row_count]` and gradients `[row_count, k]`.
Objective = Callable[[Tensor], list[Tensor]]
# The number of start points in the box. The descent stays in the basin of the best one.
START_COUNT = 16
# Ties between starts, such as the two bounds of an angle, are broken by the decrease along a
# feasible descent step of this relative length.
PROBE_STEP = 1e-3
# A descent that has not converged by then is nearly converged, or its objective is unbounded.
MAX_ITERATIONS = 100
# The factor by which a step shrinks after a rejection, and grows where there is no curvature.
STEP_GROWTH = 4
# A point beyond this multiple of (scale + initial gradient magnitude) counts as infinite.
UNBOUNDED_DISTANCE = 1e12


@dataclass(frozen=True)
class Bounds:
    low: Array
    high: Array

    @property
    def nearest_to_zero(self) -> Array:
        """The feasible point nearest to 0."""
        return np.zeros_like(self.low).clip(self.low, self.high)

    @property
    def closed(self) -> Array:
        """A mask of the entries with two finite bounds."""
        return np.asarray(np.isfinite(self.low) & np.isfinite(self.high))

    @property
    def scale(self) -> Array:
        """The length of each entry's interval, or a typical magnitude if that is infinite."""
        return np.where(
            self.closed, self.high - self.low, np.maximum(np.abs(self.nearest_to_zero), 1)
        )

    def interpolate(self, fractions: Array) -> Array:
        """Map `fractions` in [0, 1], `[point_count, k]`, to the box, truncated if infinite."""
        half_width = 2 * self.scale
        low = np.where(np.isfinite(self.low), self.low, self.nearest_to_zero - half_width)
        high = np.where(np.isfinite(self.high), self.high, self.nearest_to_zero + half_width)
        return self.clip((low + fractions * (high - low)).astype(self.low.dtype))

    def sample_hypercube(self, count: int) -> Array:
        """Return a Latin hypercube of `count` points that includes the faces of the box."""
        levels = np.tile(np.linspace(0, 1, count)[:, None], len(self.low))
        return self.interpolate(np.random.default_rng(0).permuted(levels, axis=0))

    def clip(self, points: Tensor) -> Tensor:
        if isinstance(points, np.ndarray):
            return points.clip(self.low, self.high)
        return tf.minimum(tf.maximum(points, self.low), self.high)


@dataclass(frozen=True)
class QuadraticMinimiser:
    """The closed form for a constant `hessian`: diagonal, or positive definite and unconstrained.

    The minimiser is infinite where the objective is linear in an entry and decreases toward an
    infinite bound.
    """

    bounds: Bounds
    hessian: Array

    @staticmethod
    def is_applicable(bounds: Bounds, hessian: Array) -> bool:
        """Return whether the closed form applies to `bounds` and `hessian`."""
        is_unconstrained = np.isinf([bounds.low, bounds.high]).all()
        return is_diagonal(hessian) or bool(is_unconstrained and _is_definite(hessian))

    def __call__(self, objective: Objective, zeros: Tensor) -> Tensor:
        bounds, reference = self.bounds, self.bounds.nearest_to_zero
        curvature = np.diag(self.hessian)
        gradient = objective(zeros + reference)[1]
        if not is_diagonal(self.hessian):
            return reference - gradient @ np.linalg.inv(self.hessian).astype(reference.dtype)
        is_convex = curvature > 0
        vertex = bounds.clip(reference - gradient / np.where(is_convex, curvature, 1))
        if is_convex.all():
            return vertex
        # For a linear or concave entry, the gradient at the midpoint selects the better bound.
        middle = np.where(
            bounds.closed, bounds.interpolate(np.full_like(reference, 0.5)), reference
        )
        gradient += curvature * (middle - reference)
        tie = np.where(curvature < 0, bounds.low, reference)
        end = tf.where(gradient > 0, bounds.low, tf.where(gradient < 0, bounds.high, tie))
        return tf.where(is_convex, vertex, end)


@dataclass(frozen=True)
class SearchMinimiser:
    """Multistart followed by a local descent that needs only first derivatives.

    With `is_separable`, each entry has its own start and line search, which also converges to a
    non-differentiable minimum. The minimiser of an unbounded objective is returned as infinite.
    """

    bounds: Bounds
    is_separable: bool
    # A constant Hessian. If positive definite, the minimum is unique and the first step is
    # Newton's.
    hessian: Array | None = None

    @property
    def row_size(self) -> int:
        return len(self.bounds.low) ** (1 if self.is_separable else 2)

    def __call__(self, objective: Objective, zeros: Tensor, starts: int = START_COUNT) -> Tensor:
        start = zeros + self.bounds.nearest_to_zero
        if self._is_convex:
            return self.descend(objective, start)
        if self.is_separable and len(self.bounds.low) > 1:
            start = self._search_by_entry(objective, start, starts)
            # The midpoint is a fallback if `start` lies outside the objective's domain.
            points = self.bounds.interpolate(np.full((1, len(self.bounds.low)), 0.5))
        else:
            points = self.bounds.sample_hypercube(starts)
        return self.descend(objective, _select_best_start(self.bounds, objective, start, points))

    def descend(self, objective: Objective, start: Tensor) -> Tensor:
        descent = _Descent(self.bounds, objective, start)
        if self.is_separable:
            return descent.run_secant()
        return descent.run_bfgs(self.hessian if self._is_convex else None)

    @property
    def _is_convex(self) -> bool:
        return self.hessian is not None and _is_definite(self.hessian)

    def _search_by_entry(self, objective: Objective, start: Tensor, count: int) -> Tensor:
        """Return each entry's best of `count + 1` nodes, for a separable objective.

        Integrating the gradient along the diagonal of the box gives the profiles of all entries at
        once.
        """
        nodes = self.bounds.interpolate(np.linspace(0, 1, count + 1)[:, None])
        zeros, midpoints = tf.zeros_like(start), (nodes[1:] + nodes[:-1]) / 2

        def compare_next(
            index: Tensor, profile: Tensor, min_value: Tensor, best: Tensor
        ) -> list[Tensor]:
            profile += tf.ensure_shape(
                objective(zeros + tf.gather(midpoints, index))[1], zeros.shape
            )
            best = tf.where(profile < min_value, tf.gather(nodes, index + 1), best)
            return [index + 1, profile, tf.minimum(profile, min_value), best]

        state = [0, zeros, zeros, zeros + nodes[0]]
        return tf.while_loop(lambda index, *_: index < count, compare_next, state)[-1]


class _Descent:
    """A local descent that freezes converged rows, so that results do not depend on the batch."""

    def __init__(self, bounds: Bounds, objective: Objective, start: Tensor) -> None:
        self.bounds, self.objective, self.start = bounds, objective, start
        self.value, self.gradient = objective(start)
        self.first_step = (bounds.scale / START_COUNT).astype(bounds.low.dtype)
        self.max_magnitude = UNBOUNDED_DISTANCE * (bounds.scale + tf.abs(self.gradient))

    def run_secant(self) -> Tensor:
        """Find the zero of each entry's derivative by secant steps, safeguarded by bisection."""
        low, high = self.bounds.low, self.bounds.high

        def iterate(
            point: Tensor,
            gradient: Tensor,
            previous_point: Tensor,
            previous_gradient: Tensor,
            left: Tensor,
            right: Tensor,
        ) -> list[Tensor]:
            # An infinite derivative at a bound, as of a logarithm, has been replaced by 0.
            is_singular = (gradient == 0) & ((point == low) | (point == high))
            is_increasing = tf.where(is_singular, point == high, gradient > 0)
            left = tf.where(is_increasing, left, point)
            right = tf.where(is_increasing, point, right)
            secant = point - gradient * (point - previous_point) / (gradient - previous_gradient)
            is_inside = (left < secant) & (secant < right) & ~is_singular
            step = tf.where(is_inside, secant, (left + right) / 2) - point
            max_step = self._get_max_step(point)
            new = self.bounds.clip(point + tf.maximum(tf.minimum(step, max_step), -max_step))
            predicted_decrease = tf.abs(gradient * (new - point))
            is_active = (is_singular & (new != point)) | self._exceeds_rounding(
                predicted_decrease, point
            )
            is_active &= tf.abs(point) < self.max_magnitude
            new = tf.where(is_active, new, point)
            previous_point = tf.where(is_active, point, previous_point)
            previous_gradient = tf.where(is_active, gradient, previous_gradient)
            return [
                is_active,
                new,
                self.objective(new)[1],
                previous_point,
                previous_gradient,
                left,
                right,
            ]

        infinity = tf.zeros_like(self.start) + np.inf
        state = [self.start, self.gradient, self.start, self.gradient, -infinity, infinity]
        point = _iterate_to_convergence(iterate, state)
        is_worse = ~(self.objective(point)[0] <= self.value) & tf.math.is_finite(self.value)
        is_worse = tf.expand_dims(is_worse, 1) & (tf.abs(point) < self.max_magnitude)
        return self._mark_unbounded(tf.where(is_worse, self.start, point))

    def run_bfgs(self, hessian: Array | None) -> Tensor:
        """Minimise by monotone projected BFGS, starting from the inverse of `hessian` if given."""
        bounds = self.bounds

        def iterate(
            point: Tensor,
            value: Tensor,
            gradient: Tensor,
            inverse_hessian: Tensor,
            step_fraction: Tensor,
        ) -> list[Tensor]:
            is_constrained = ((point <= bounds.low) & (gradient > 0)) | (
                (point >= bounds.high) & (gradient < 0)
            )
            free = 1 - tf.cast(is_constrained, point.dtype)
            step = -free * _multiply_rows(inverse_hessian, free * gradient)
            excess = tf.reduce_max(tf.abs(step) / self._get_max_step(point), 1, keepdims=True)
            step *= step_fraction / tf.maximum(excess, 1) if hessian is None else step_fraction
            is_active = self._exceeds_rounding(
                tf.reduce_sum(-step * gradient, 1, keepdims=True), point
            )
            is_active &= tf.reduce_all(tf.abs(point) < self.max_magnitude, 1, keepdims=True)
            new = bounds.clip(point + step)
            new_value, new_gradient = self.objective(new)
            is_better = is_active & tf.expand_dims(new_value <= value, 1)
            new = tf.where(is_better, new, point)
            new_gradient = tf.where(is_better, new_gradient, gradient)
            next_fraction = tf.where(
                is_better, tf.minimum(STEP_GROWTH * step_fraction, 1), step_fraction / STEP_GROWTH
            )
            return [
                is_active,
                new,
                tf.where(is_better[:, 0], new_value, value),
                new_gradient,
                _update_bfgs(inverse_hessian, new - point, free * (new_gradient - gradient)),
                next_fraction * tf.cast(is_active, step_fraction.dtype),
            ]

        if hessian is None:
            gradient_scale = tf.reduce_max(
                tf.abs(self.gradient * self.first_step), 1, keepdims=True
            )
            inverse_hessian = tf.linalg.diag(
                self.first_step**2 / tf.where(gradient_scale > 0, gradient_scale, 1)
            )
        else:
            inverse_hessian = tf.zeros_like(self.start)[:, None] + np.linalg.inv(hessian)
        state = [
            self.start,
            self.value,
            self.gradient,
            inverse_hessian,
            tf.ones_like(self.start[:, :1]),
        ]
        return self._mark_unbounded(_iterate_to_convergence(iterate, state))

    def _get_max_step(self, point: Tensor) -> Tensor:
        """Return the maximum step from `point`, which keeps the descent in its initial basin."""
        return self.first_step + STEP_GROWTH * tf.abs(point - self.start)

    def _exceeds_rounding(self, gain: Tensor, point: Tensor) -> Tensor:
        """Return whether the predicted decrease `gain` exceeds the objective's rounding error."""
        magnitude = tf.abs(self.value) + tf.reduce_sum(tf.abs(self.gradient * point), 1)
        return gain > np.finfo(point.dtype.name).eps * tf.expand_dims(magnitude, 1) / point.shape[1]

    def _mark_unbounded(self, point: Tensor) -> Tensor:
        """Replace the entries of `point` beyond `max_magnitude` by signed infinity."""
        return tf.where(tf.abs(point) < self.max_magnitude, point, point * np.inf)


def _iterate_to_convergence(iterate: Callable[..., list[Tensor]], state: list[Tensor]) -> Tensor:
    """Iterate until no row is active, and return the first entry of the final `state`.

    `iterate` returns a mask of the active rows, followed by the new state.
    """

    def body(_: Tensor, *state: Tensor) -> list[Tensor]:
        is_active, *new = iterate(*state)
        return [
            tf.reduce_any(is_active),
            *map(tf.ensure_shape, new, (s.shape for s in state), strict=True),
        ]

    start = [tf.constant(True), *state]
    return tf.while_loop(
        lambda is_any_active, *_: is_any_active, body, start, maximum_iterations=MAX_ITERATIONS
    )[1]


def _multiply_rows(inverse_hessian: Tensor, vector: Tensor) -> Tensor:
    return tf.reduce_sum(inverse_hessian * tf.expand_dims(vector, 1), 2)


def _update_bfgs(inverse_hessian: Tensor, move: Tensor, change: Tensor) -> Tensor:
    """Update `inverse_hessian` for the step `move` and the gradient difference `change`."""
    curvature = tf.reduce_sum(move * change, 1, keepdims=True)
    has_curvature = curvature > np.sqrt(np.finfo(move.dtype.name).tiny)
    inverse = tf.where(has_curvature, 1 / curvature, 0)
    image = inverse * _multiply_rows(inverse_hessian, change)
    coefficient = inverse * (1 + tf.reduce_sum(change * image, 1, keepdims=True)) / 2
    half = tf.expand_dims(move, 2) * tf.expand_dims(coefficient * move - image, 1)
    is_flat = ~has_curvature & tf.reduce_any(move != 0, 1, keepdims=True)
    growth = tf.where(is_flat, tf.constant(STEP_GROWTH, move.dtype), 1)
    return tf.expand_dims(growth, 2) * inverse_hessian + half + tf.transpose(half, [0, 2, 1])


def is_diagonal(matrix: Array) -> bool:
    return np.array_equal(matrix, np.diag(np.diag(matrix)))


def _is_definite(hessian: Array) -> bool:
    """Return whether `hessian`, scaled to a unit diagonal, is positive definite beyond rounding."""
    diagonal = np.diag(hessian)
    if (diagonal <= 0).any():
        return False
    min_eigenvalue = np.linalg.eigvalsh(hessian / np.sqrt(np.outer(diagonal, diagonal)))[0]
    return bool(min_eigenvalue > len(hessian) * np.finfo(hessian.dtype).eps)


def _select_best_start(
    bounds: Bounds, objective: Objective, start: Tensor, points: Array
) -> Tensor:
    """Return for each row the best of `start` and `points`."""
    zeros, probe_length = tf.zeros_like(start), (PROBE_STEP * bounds.scale).astype(bounds.low.dtype)

    def compute_score(point: Tensor) -> Tensor:
        value, gradient = objective(point)
        descent_step = bounds.clip(point - probe_length * tf.sign(gradient)) - point
        return tf.ensure_shape(value + tf.reduce_sum(gradient * descent_step, 1), [None])

    def compare_next(index: Tensor, min_value: Tensor, best: Tensor) -> list[Tensor]:
        point = zeros + tf.gather(points, index)
        value = compute_score(point)
        is_lower = (value < min_value) | tf.math.is_nan(min_value)
        best = tf.where(tf.expand_dims(is_lower, 1), point, best)
        return [index + 1, tf.where(is_lower, value, min_value), best]

    state = [0, compute_score(start), start]
    return tf.while_loop(lambda index, *_: index < len(points), compare_next, state)[-1]
