"""The smooth pieces of a Dirichlet boundary, as graph code.

Each face has a level-set function, its *distance*, which is positive inside and need not be
Euclidean. Methods take the full state. `face` has one index per row, relative to the first face of
the piece.
"""

from abc import ABC, abstractmethod

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import compute_digest
from highdim_tf._core.types import Array, Tensor
from highdim_tf._equation.binding import Binder
from highdim_tf._equation.derivatives import require_derivative
from highdim_tf._equation.dynamics import GeometricStepper, Stepper, with_parameters
from highdim_tf._problem import boundaries

# Newton iterations to project onto a curved face; enough from within its radius of curvature.
PROJECTION_STEPS = 4
# The range to which the ratio of gradient norms is clipped; beyond it, the Newton step failed.
GRADIENT_RATIO_RANGE = (0.5, 2.0)


class Faces(ABC):
    """A piece of the boundary with `face_count` faces, which depend on t if `is_moving`."""

    face_count = 1
    dim: int
    fingerprint: str
    is_moving = False

    @abstractmethod
    def compute_distances(self, t: Tensor, state: Tensor) -> Tensor:
        """Return the distances, `[row_count, face_count]`."""

    @abstractmethod
    def normal(self, t: Tensor, state: Tensor, face: Tensor | None) -> Tensor:
        """Return the gradient in x of the distance to `face`."""

    @abstractmethod
    def project(self, t: Tensor, state: Tensor, face: Tensor) -> Tensor:
        """Return the nearest x on `face`."""

    def compute_volatilities(self, t: Tensor, state: Tensor, stepper: Stepper) -> Tensor:
        """Return the volatilities of the distances, `[row_count, face_count]`."""
        return _compute_norm(stepper.apply_sigma_transpose(t, state, self.normal(t, state, None)))

    def compute_mean_volatilities(self, t: Tensor, state: Tensor, stepper: Stepper) -> Tensor:
        """Return `compute_volatilities`, with the normal averaged between x and the face."""
        return self.compute_volatilities(t, state, stepper)

    def apply_sigma(self, t: Tensor, state: Tensor, stepper: Stepper, noise: Tensor) -> Tensor:
        """Return the first-order effect of `noise` on the distances, `[row_count, face_count]`."""
        exposure = stepper.apply_sigma_transpose(t, state, self.normal(t, state, None))
        return tf.reduce_sum(exposure * noise, 1, keepdims=True)


class Planes(Faces):
    """The lower (`sign` 1) or upper (`sign` -1) faces of a box.

    With `geometric` paths, the distance to a positive bound is measured in log x, in which the
    paths are Brownian motions.
    """

    def __init__(self, ends: Array, sign: int, geometric: bool) -> None:
        self.dim, self.axes = len(ends), np.flatnonzero(np.isfinite(ends)).astype(np.int32)
        self.face_count, self.ends, self.sign = len(self.axes), ends, sign
        self.is_geometric = geometric
        self.is_log = geometric and bool((ends[self.axes] > 0).all())
        self.fingerprint = compute_digest(ends, sign, self.is_log)

    def compute_distances(self, t: Tensor, state: Tensor) -> Tensor:
        ends = self.ends[self.axes]
        distances = self._select_axes(state) - ends
        if self.is_log:
            distances = tf.math.log1p(tf.maximum(distances / ends, np.finfo(ends.dtype).eps - 1))
        return distances if self.sign > 0 else -distances

    def normal(self, t: Tensor, state: Tensor, face: Tensor | None) -> Tensor:
        unit = self.sign * self._get_unit_vector(face, state)
        return tf.math.divide_no_nan(unit, state[:, : self.dim]) if self.is_log else unit

    def project(self, t: Tensor, state: Tensor, face: Tensor) -> Tensor:
        return tf.where(self._get_unit_vector(face, state) > 0, self.ends, state[:, : self.dim])

    def compute_volatilities(self, t: Tensor, state: Tensor, stepper: Stepper) -> Tensor:
        volatilities = stepper.compute_volatilities(t, state, log_scale=self.is_log)
        return self._select_axes(volatilities + tf.zeros([1, self.dim], state.dtype))

    def apply_sigma(self, t: Tensor, state: Tensor, stepper: Stepper, noise: Tensor) -> Tensor:
        return self.sign * self._select_axes(
            stepper.apply_sigma(t, state, noise, log_scale=self.is_log)
        )

    def _select_axes(self, columns: Tensor) -> Tensor:
        """Select the `columns` of the coordinates that have a finite bound."""
        if self.axes[-1] - self.axes[0] == self.face_count - 1:
            return columns[:, self.axes[0] : self.axes[-1] + 1]
        return tf.gather(columns, self.axes, axis=1)

    def _get_unit_vector(self, face: Tensor, state: Tensor) -> Tensor:
        """Return the one-hot vector of the coordinate that each row's `face` bounds."""
        axis = tf.gather(self.axes, tf.clip_by_value(face, 0, self.face_count - 1))
        return tf.one_hot(axis, self.dim, dtype=state.dtype)


class Sphere(Faces):
    def __init__(self, ball: boundaries.Ball, dim: int, dtype: str) -> None:
        self.dim, self.centre = dim, np.asarray(ball.center, dtype)
        self.radius, self.sign = ball.radius, 1.0 if ball.inside else -1.0
        self.fingerprint = compute_digest(self.centre, self.radius, self.sign)

    def compute_distances(self, t: Tensor, state: Tensor) -> Tensor:
        return self.sign * (self.radius - _compute_norm(state[:, : self.dim] - self.centre))

    def normal(self, t: Tensor, state: Tensor, face: Tensor | None) -> Tensor:
        offset = state[:, : self.dim] - self.centre
        # The offset selects an arbitrary direction at the centre.
        offset += np.finfo(self.centre.dtype).eps ** 2 * self.radius
        return offset * (-self.sign / _compute_norm(offset))

    def project(self, t: Tensor, state: Tensor, face: Tensor) -> Tensor:
        return self.centre - self.sign * self.radius * self.normal(t, state, face)


class BoxExterior(Faces):
    """The exterior of a box, where the Euclidean distance is differentiable."""

    def __init__(self, low: Array, high: Array) -> None:
        self.dim, self.low, self.high = len(low), low, high
        self.fingerprint = compute_digest("outside", low, high)

    def compute_distances(self, t: Tensor, state: Tensor) -> Tensor:
        x = state[:, : self.dim]
        excess = tf.maximum(self.low - x, x - self.high)
        max_excess = tf.reduce_max(excess, 1, keepdims=True)
        return tf.where(max_excess > 0, _compute_norm(tf.nn.relu(excess)), max_excess)

    def normal(self, t: Tensor, state: Tensor, face: Tensor | None) -> Tensor:
        x = state[:, : self.dim]
        excess = tf.maximum(self.low - x, x - self.high)
        nearest = tf.one_hot(tf.argmax(excess, 1), self.dim, dtype=x.dtype)
        direction = tf.where(
            tf.reduce_max(excess, 1, keepdims=True) > 0, tf.nn.relu(excess), nearest
        )
        return tf.where(self.low - x > x - self.high, -direction, direction) / _compute_norm(
            direction
        )

    def project(self, t: Tensor, state: Tensor, face: Tensor) -> Tensor:
        x = state[:, : self.dim] - self.compute_distances(t, state) * self.normal(t, state, face)
        return tf.clip_by_value(x, self.low, self.high)


class LevelSet(Faces):
    """The zero level set of the user's `Domain.distance`."""

    def __init__(self, binder: Binder, label: str, domain: boundaries.Domain) -> None:
        bound = binder.bind(label, domain.distance, ("t", "x"), derivatives=("x",))
        if "x" not in bound.names or not bound.per_point:
            raise ValueError(f"{label} must depend on x: positive inside and negative outside.")
        require_derivative(label, bound.traced, "d_x", binder.trial)
        self.dim, self.traced, self.is_moving = binder.dim, bound.traced, "t" in bound.names
        self.fingerprint = bound.traced.fingerprint
        t, x = (binder.trial[name].astype(binder.dtype) for name in ("t", "x"))
        if np.isin(bound.sample, (-1, 0, 1)).all() and not np.any(self.normal(t, x, None)):
            raise ValueError(
                f"{label} is flat around x0, like an indicator function. Give a smooth function "
                "that changes sign at the boundary, such as 1 - tf.reduce_sum(x**2, -1)."
            )

    def compute_distances(self, t: Tensor, state: Tensor) -> Tensor:
        return tf.reshape(self.traced("value", t=t, x=state)[0], [-1, 1])

    def normal(self, t: Tensor, state: Tensor, face: Tensor | None) -> Tensor:
        return self.traced("d_x", t=t, x=state)[0][:, : self.dim]

    def project(self, t: Tensor, state: Tensor, face: Tensor) -> Tensor:
        for _ in range(PROJECTION_STEPS):
            state = self._take_newton_step(t, state, 1.0)
        return state[:, : self.dim]

    def compute_mean_volatilities(self, t: Tensor, state: Tensor, stepper: Stepper) -> Tensor:
        halfway = self._take_newton_step(t, state, 0.5)
        ratio = _compute_norm(self.normal(t, halfway, None)) / _compute_norm(
            self.normal(t, state, None)
        )
        ratio = tf.where(tf.math.is_finite(ratio), ratio, tf.ones_like(ratio))
        return self.compute_volatilities(t, state, stepper) * tf.clip_by_value(
            ratio, *GRADIENT_RATIO_RANGE
        )

    def _take_newton_step(self, t: Tensor, state: Tensor, fraction: float) -> Tensor:
        """Return `state` after a `fraction` of a Newton step toward the zero level set."""
        distance, gradient = self.traced("value", "d_x", t=t, x=state)
        gradient = gradient[:, : self.dim]
        step_length = tf.math.divide_no_nan(
            fraction * distance, tf.reduce_sum(tf.square(gradient), 1)
        )
        x = state[:, : self.dim] - step_length[:, None] * gradient
        x = tf.where(tf.math.is_finite(x), x, state[:, : self.dim])
        return with_parameters(tf.ensure_shape(x, [None, self.dim]), state)


def create_faces(
    binder: Binder, label: str, shape: boundaries.Shape, stepper: Stepper
) -> list[Faces]:
    if isinstance(shape, boundaries.Domain):
        return [LevelSet(binder, f"distance of {label}", shape)]
    if isinstance(shape, boundaries.Ball):
        return [Sphere(shape, binder.dim, binder.dtype)]
    assert isinstance(shape, boundaries.Box)
    low, high = (np.full(binder.dim, end, binder.dtype) for end in (shape.low, shape.high))
    if not shape.inside:
        return [BoxExterior(low, high)]
    geometric = isinstance(stepper, GeometricStepper)
    sides = Planes(low, 1, geometric), Planes(high, -1, geometric)
    return [side for side in sides if side.face_count]


def _compute_norm(vectors: Tensor) -> Tensor:
    """Return the row norms, `[row_count, 1]`, with a finite derivative at zero."""
    squares = tf.reduce_sum(tf.square(vectors), 1, keepdims=True)
    return tf.sqrt(tf.maximum(squares, np.finfo(vectors.dtype.name).tiny))
