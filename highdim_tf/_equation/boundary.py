"""Boundary conditions of a path step: reflection (Neumann) and absorption (Dirichlet)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced, compute_digest
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.binding import Binder, BoundFunction
from highdim_tf._equation.box import Box
from highdim_tf._equation.dynamics import Stepper, with_parameters
from highdim_tf._equation.faces import Planes, create_faces
from highdim_tf._problem.boundaries import Dirichlet
from highdim_tf._problem.problem import Constant

# The minimum standard deviation of a distance, relative to its magnitude; it keeps ratios finite.
MIN_RELATIVE_NOISE = 1e-4
# The maximum correction of the increment that puts a path on the boundary, in standard deviations.
MAX_NOISE_CORRECTION = 8
# Beyond this argument erfc underflows, and the Mills ratio is replaced by its asymptote.
MILLS_LIMITS = {"float32": 10.0, "float64": 30.0}


@dataclass(frozen=True)
class FreeStep:
    """A step from `start` to `end`, ignoring absorption. `advance(length, noise)` repeats it."""

    start: Tensor
    end: Tensor
    t: Tensor
    t_end: Tensor
    h: Tensor
    noise: Tensor
    advance: Callable[[Tensor, Tensor], Tensor]


class Exit(NamedTuple):
    """The probability `probability` that a path exits during a step, and the conditional exit data.

    `step_fraction` is the exit time as a fraction of the step, and `noise` the Brownian increment
    up to that time. `value` is u at the exit `point`.
    """

    probability: Tensor
    step_fraction: Tensor
    point: Tensor
    value: Tensor
    noise: Tensor


class Boundary:
    """The base class of boundary conditions, which itself imposes none."""

    def confine(self, state: Tensor) -> Tensor:
        """Reflect `state` into any Neumann box, and wrap it into any periodic cell."""
        return state

    def step(self, free_step: FreeStep) -> tuple[Tensor, Exit | None]:
        """Return the state at the end of the step, and the exit data if paths can be absorbed."""
        return free_step.end, None


class NeumannBoundary(Boundary):
    """A reflecting (Neumann) boundary."""

    def __init__(self, box: Box, dim: int) -> None:
        self.box, self.dim = box, dim

    def confine(self, state: Tensor) -> Tensor:
        return with_parameters(self.box.reflect(state[:, : self.dim]), state)


class DirichletBoundary(Boundary):
    """An absorbing (Dirichlet) boundary, with Brownian-bridge exit probabilities.

    The distance to each face is modelled as a Brownian bridge between the ends of the step, which
    is exact for a plane and constant coefficients. Faces are assumed to be hit independently.
    """

    def __init__(
        self,
        binder: Binder,
        dirichlet: Dirichlet,
        stepper: Stepper,
        outer_boundary: Boundary,
        reward: BoundFunction | None,
    ) -> None:
        """`reward` is the obstacle of American stopping, which also applies just before an exit."""
        self.dim, self.dtype, self.state_dim = binder.dim, binder.dtype, binder.trial["x"].shape[1]
        self.stepper, self.outer_boundary, self.reward = stepper, outer_boundary, reward
        self.face_groups = [
            piece
            for index, shape in enumerate(dirichlet.shapes)
            for piece in create_faces(binder, f"dirichlet domain {index}", shape, stepper)
        ]
        *self.first_faces, self.face_count = accumulate(
            (piece.face_count for piece in self.face_groups), initial=0
        )
        value = dirichlet.value if callable(dirichlet.value) else Constant(dirichlet.value)
        self.value = binder.bind("dirichlet value", value, ("t", "x"), derivatives=("x",))
        self.is_constant = not callable(dirichlet.value)
        self.is_moving = any(piece.is_moving for piece in self.face_groups)
        self.fingerprint = compute_digest(
            self.value.traced.fingerprint, *(piece.fingerprint for piece in self.face_groups)
        )

    @property
    def is_flat(self) -> bool:
        return all(isinstance(piece, Planes) for piece in self.face_groups)

    @property
    def has_exact_probabilities(self) -> bool:
        """Whether the distances are independent Brownian motions, for any step length."""
        planes, stepper = [p for p in self.face_groups if isinstance(p, Planes)], self.stepper
        if not (self.is_flat and stepper.is_exact) or stepper.is_mean_reverting:
            return False
        axes = {axis for piece in planes for axis in piece.axes}
        are_independent = len(axes) == self.face_count and (
            self.face_count == 1 or not stepper.is_correlated
        )
        return are_independent and all(piece.is_log == piece.is_geometric for piece in planes)

    @cached_property
    def geometry(self) -> Traced:
        """A graph for saved models: `distances`, and the nearest `point` on each row's `face`."""

        def compute_geometry(inputs: Tensors) -> Tensors:
            t, x = inputs["t"], inputs["x"]
            return {
                "distances": self.compute_distances(t, x),
                "point": self.project(t, x, inputs["face"]),
            }

        specs = {"t": tf.TensorSpec([], self.dtype), "face": tf.TensorSpec([None], tf.int32)}
        return Traced.from_function(
            compute_geometry, specs | {"x": tf.TensorSpec([None, self.state_dim], self.dtype)}
        )

    def confine(self, state: Tensor) -> Tensor:
        return self.outer_boundary.confine(state)

    def compute_distances(self, t: Tensor, state: Tensor) -> Tensor:
        """Return the distance to each face, `[row_count, face_count]`, positive inside."""
        return tf.concat([piece.compute_distances(t, state) for piece in self.face_groups], 1)

    def compute_volatilities(self, t: Tensor, state: Tensor) -> Tensor:
        """Return the volatility of the distance to each face, `[row_count, face_count]`."""
        zeros = tf.zeros_like(state[:, :1])
        return tf.concat(
            [p.compute_volatilities(t, state, self.stepper) + zeros for p in self.face_groups], 1
        )

    def apply_sigma(self, t: Tensor, state: Tensor, noise: Tensor) -> Tensor:
        """Return the first-order change of each distance due to the Brownian increment `noise`."""
        return tf.concat(
            [piece.apply_sigma(t, state, self.stepper, noise) for piece in self.face_groups], 1
        )

    def contains(self, t: Tensor | Array, state: Tensor) -> Tensor:
        return tf.reduce_min(self.compute_distances(t, state), 1) > 0

    def normal(self, t: Tensor, state: Tensor, face: Tensor) -> Tensor:
        return self._dispatch_by_face("normal", t, state, face)

    def project(self, t: Tensor, state: Tensor, face: Tensor) -> Tensor:
        """Return the nearest state on each row's `face`."""
        return self.confine(
            with_parameters(self._dispatch_by_face("project", t, state, face), state)
        )

    def evaluate_value(self, t: Tensor, state: Tensor) -> Tensor:
        return self.value.traced("value", t=t, x=state)[0]

    def step(self, free_step: FreeStep) -> tuple[Tensor, Exit]:
        """Return the end state and exit data. A path that exits with probability 1 stays inside.

        That keeps its row usable for later steps.
        """
        start, end = free_step.start, free_step.end
        distances = (
            self.compute_distances(free_step.t, start),
            self.compute_distances(free_step.t_end, end),
        )
        min_deviation = (
            MIN_RELATIVE_NOISE * (abs(distances[0]) + abs(distances[1])) + np.finfo(self.dtype).tiny
        )
        start_distance, end_distance = (
            distance
            / tf.maximum(
                tf.sqrt(free_step.h) * self._compute_mean_volatilities(t, state), min_deviation
            )
            for distance, t, state in zip(
                distances, (free_step.t, free_step.t_end), (start, end), strict=True
            )
        )
        # Coefficients may be undefined outside.
        end_distance = tf.where(
            tf.math.is_nan(end_distance),
            distances[1] / min_deviation * MIN_RELATIVE_NOISE,
            end_distance,
        )
        was_inside = tf.reduce_min(distances[0], 1) > 0
        start_distance = tf.nn.relu(start_distance)
        hit_probabilities = tf.exp(-2 * start_distance * tf.nn.relu(end_distance))
        exit_probability = -tf.math.expm1(tf.reduce_sum(tf.math.log1p(-hit_probabilities), 1))
        exit_probability = tf.where(was_inside, exit_probability, tf.ones_like(exit_probability))

        # Among the faces that were probably hit, select the one that was probably hit first.
        span = start_distance + abs(end_distance)
        face = tf.argmax(hit_probabilities * (1 - start_distance / (span + 1)), 1, tf.int32)
        start_distance, span = (
            tf.gather(each, face, batch_dims=1) for each in (start_distance, span)
        )
        exit_fraction = tf.where(
            was_inside,
            _compute_mean_hitting_time(start_distance, span),
            tf.zeros_like(start_distance),
        )
        point, value, noise = self._locate_exit(free_step, face, exit_fraction[:, None])
        if self.reward:
            value = tf.maximum(value, self.reward.traced("value", t=free_step.t, x=point)[0])
        exit_data = Exit(
            exit_probability,
            exit_fraction,
            tf.where(was_inside[:, None], point, start),
            tf.where(was_inside, value, self.evaluate_value(free_step.t, start)),
            tf.where(was_inside[:, None], noise, tf.zeros([], self.dtype)),
        )
        fallback = start
        if self.is_moving:
            reflected = self.confine(2 * self.project(free_step.t_end, end, face) - end)
            fallback = tf.where(
                self.contains(free_step.t_end, reflected)[:, None], reflected, start
            )
        return tf.where(exit_probability[:, None] >= 1, fallback, end), exit_data

    def _locate_exit(
        self, free_step: FreeStep, face: Tensor, fraction: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the exit point, the boundary value there, and the increment that leads to it.

        The tangential increment is scaled to the fraction `fraction` of its variance, which gives
        the correct law. The normal increment is the one that reaches `face`.
        """

        def interpolate_to_exit(evaluate: Callable[[Tensor], Tensor], varies: bool) -> Tensor:
            start_value = evaluate(free_step.t)
            return (
                start_value + fraction[:, 0] * (evaluate(free_step.t_end) - start_value)
                if varies
                else start_value
            )

        def compute_distance(state: Tensor) -> Tensor:
            face_distance = interpolate_to_exit(
                lambda t: tf.gather(self.compute_distances(t, state), face, batch_dims=1),
                self.is_moving,
            )
            return face_distance[:, None]

        length, noise = fraction * free_step.h, tf.sqrt(fraction) * free_step.noise
        state = free_step.advance(length, noise)
        normal_exposure = self.stepper.apply_sigma_transpose(
            free_step.t, free_step.start, self.normal(free_step.t, state, face)
        )
        volatility = tf.norm(normal_exposure, axis=1, keepdims=True)
        normal_exposure = tf.math.divide_no_nan(normal_exposure, volatility)
        limit = MAX_NOISE_CORRECTION * tf.sqrt(free_step.h)

        def correct_noise(noise: Tensor, state: Tensor) -> Tensor:
            correction = tf.math.divide_no_nan(compute_distance(state), volatility)
            return noise - normal_exposure * tf.clip_by_value(correction, -limit, limit)

        noise = correct_noise(noise, state)
        state = free_step.advance(length, noise)
        value = interpolate_to_exit(
            lambda t: self.evaluate_value(t, self.project(t, state, face)),
            self.is_moving or "t" in self.value.names,
        )
        return self.project(free_step.t, state, face), value, correct_noise(noise, state)

    def _compute_mean_volatilities(self, t: Tensor, state: Tensor) -> Tensor:
        zeros = tf.zeros_like(state[:, :1])
        volatilities = [
            piece.compute_mean_volatilities(t, state, self.stepper) + zeros
            for piece in self.face_groups
        ]
        return tf.concat(volatilities, 1)

    def _dispatch_by_face(self, method: str, t: Tensor, state: Tensor, face: Tensor) -> Tensor:
        """Call `method` of the boundary piece that contains each row's `face`."""
        result = None
        for piece, first_face in zip(self.face_groups, self.first_faces, strict=True):
            piece_result = getattr(piece, method)(t, state, face - first_face)
            result = (
                piece_result
                if result is None
                else tf.where(face[:, None] >= first_face, piece_result, result)
            )
        return tf.ensure_shape(result, [None, self.dim])


def _compute_mean_hitting_time(before: Tensor, span: Tensor) -> Tensor:
    """Return the mean first time at 0 of a Brownian bridge on [0, 1], given that it hits 0.

    It starts at `before`, and `span` is `before` plus the absolute end value. The mean is `before`
    times the Mills ratio of `span`.
    """
    return before * tf.cast(compute_mills_ratio(tf.cast(span, tf.float64)), before.dtype)


def compute_mills_ratio(score: Tensor) -> Tensor:
    """Return the standard normal's probability above `score`, divided by its density there."""
    limit = MILLS_LIMITS[score.dtype.name]
    z, large = tf.minimum(score, limit) / np.sqrt(2), tf.maximum(score, limit)
    mills = np.sqrt(np.pi / 2) * tf.exp(z * z) * tf.math.erfc(z)
    return tf.where(score < limit, mills, 1 / (large + 1 / large))
