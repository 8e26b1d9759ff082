"""Layers that build a Dirichlet boundary and dated events into u."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array, Tensor
from highdim_tf._equation.equation import Equation
from highdim_tf._model.part import Part, Weight

# The boundary weight is truncated to 0 where it falls below this.
MIN_BOUNDARY_WEIGHT = 1e-3


class ValueAndGradient(NamedTuple):
    """A value `[batch]`, and its gradient `[batch, state_dim]` if requested."""

    u: Tensor
    gradient: Tensor | None

    def add_scaled(self, factor: Tensor, other: ValueAndGradient) -> ValueAndGradient:
        """Return `self + factor * other`. Where `factor` is 0, `other` may be NaN."""
        u = self.u + tf.math.multiply_no_nan(other.u, factor)
        if self.gradient is None:
            return ValueAndGradient(u, None)
        column = tf.reshape(factor, [-1, 1])
        return ValueAndGradient(u, self.gradient + tf.math.multiply_no_nan(other.gradient, column))

    def split_in_half(self) -> list[ValueAndGradient]:
        """Split the rows into two equal halves."""
        gradients = [None] * 2 if self.gradient is None else tf.split(self.gradient, 2)
        return list(map(ValueAndGradient, tf.split(self.u, 2), gradients, strict=True))

    def where(self, mask: Tensor, other: ValueAndGradient) -> ValueAndGradient:
        u = tf.where(mask, self.u, other.u)
        if self.gradient is None:
            return ValueAndGradient(u, None)
        return ValueAndGradient(
            u, tf.where(tf.reshape(mask, [-1, 1]), self.gradient, other.gradient)
        )


def evaluate_with_gradient(function: Traced, gradient: bool, **inputs: Tensor) -> ValueAndGradient:
    """Evaluate a user function, and if `gradient` is set its gradient in x (0 if it has none)."""
    if gradient and "d_x" in function.outputs:
        return ValueAndGradient(*function("value", "d_x", **inputs))
    return ValueAndGradient(
        function("value", **inputs)[0], tf.zeros_like(inputs["x"]) if gradient else None
    )


class BoundaryProjection(NamedTuple):
    """The projection `point` of x onto the boundary, and the `weight` of the residual there."""

    is_inside: Tensor
    point: Tensor
    weight: Tensor


class AbsorbingEdge(Part):
    """u(x) = N(x) + w(x) (value(y) - N(y)), for the fitted function N and y on the boundary.

    The weight w is the probability that a Brownian motion from x hits the boundary before the time
    of g, so it has the shape of the boundary layer that forms where g and the value disagree. The
    value is never evaluated inside, and the correction vanishes where N is exact.
    """

    geometry: Traced
    value: Traced
    # Per face: the volatility of the distance, and the maximum width of the boundary layer.
    volatility: Weight
    widest: Weight
    # t at s = 0, dt/ds, and s at g.
    clock: Weight

    def compute_layer_width(self, time_to_g: Tensor) -> Tensor:
        """Return the width of each face's boundary layer at the time `time_to_g` from g."""
        width = tf.minimum(self.volatility * tf.sqrt(2 * tf.maximum(time_to_g, 0)), self.widest)
        return tf.maximum(width, np.finfo(time_to_g.dtype.name).eps * self.widest)

    def project(self, x: Tensor, t: Tensor, time_to_g: Tensor) -> BoundaryProjection:
        """Project `x` onto the face that is nearest in units of its layer's width."""
        (distances,) = self.geometry("distances", t=t, x=x)
        depths = distances / self.compute_layer_width(time_to_g)
        is_inside = tf.reduce_min(distances, 1) > 0
        # A sum of logarithms has a cheaper derivative than a product.
        survival = tf.maximum(tf.math.erf(depths), np.finfo(x.dtype.name).eps)
        weight = tf.nn.relu(
            1 - tf.exp(tf.reduce_sum(tf.math.log(survival), 1)) / (1 - MIN_BOUNDARY_WEIGHT)
        )
        (point,) = self.geometry("point", t=t, x=x, face=tf.argmin(depths, 1, tf.int32))
        point = tf.where(((weight > 0) & is_inside)[:, None], point, x)
        return BoundaryProjection(is_inside, tf.ensure_shape(point, x.shape), weight)

    def call(
        self,
        x: Tensor,
        projection: BoundaryProjection,
        fitted: ValueAndGradient,
        mismatch: ValueAndGradient,
    ) -> ValueAndGradient:
        """Return u from `fitted` = N(x) and `mismatch` = N - value at `projection.point`."""
        u = fitted.u - tf.math.multiply_no_nan(mismatch.u, projection.weight)
        if fitted.gradient is None:
            return ValueAndGradient(u, None)
        by_point = tf.math.multiply_no_nan(mismatch.gradient, projection.weight[:, None])
        return ValueAndGradient(
            u,
            fitted.gradient
            - backpropagate([projection.weight, projection.point], x, [mismatch.u, by_point]),
        )

    def _cast(self, weight: Any) -> Any:
        """Keep the dtype, so that `clock` stays in float64."""
        return weight


class Change(Part):
    """One event: a map of x, a map of u, or both."""

    move: Traced | None = None
    value: Traced | None = None

    def apply_move(self, x: Tensor, t: Tensor, acts: Tensor) -> Tensor:
        """Return `x` after the event if `acts`, and otherwise unchanged."""
        if not self.move:
            return x
        (moved_x,) = self.move("value", t=t, x=x)
        dim = moved_x.shape[1]
        moved_x += tf.zeros_like(x[:, :dim])
        if dim != x.shape[1]:
            moved_x = tf.concat([moved_x, x[:, dim:]], 1)
        return tf.ensure_shape(tf.where(acts, moved_x, x), x.shape)


class Events(Part):
    """All events, with `changes` in the order in which a path meets them."""

    changes: list[Change]
    # `[node, change]`: whether each event applies at each node.
    acts: Weight

    @classmethod
    def from_equation(cls, equation: Equation, nodes: Array | tuple[()] = ()) -> Self:
        changes = [
            Change(
                dtype=equation.dtype,
                move=e.move.traced if e.move else None,
                value=e.value.traced if e.value else None,
            )
            for e in equation.events
        ]
        acts = np.array([equation.get_event_mask(s) for s in nodes], bool)
        return cls(dtype=equation.dtype, changes=changes, acts=acts)

    def apply_moves(self, x: Tensor, t: Tensor, acts: Tensor) -> list[Tensor]:
        """Return `x`, followed by its image after each event."""
        points = [x]
        for index, change in enumerate(self.changes):
            points.append(change.apply_move(points[-1], t, acts[index]))
        return points

    def apply_values(
        self, points: list[Tensor], t: Tensor, acts: Tensor, u: Tensor
    ) -> tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]:
        """Return u before the events, given `u` after them, and its derivative in `u`.

        The third result pairs points of `points` with the gradient in each.
        """
        u_derivative = tf.ones_like(u)
        point_gradients: list[tuple[Tensor, Tensor]] = []
        for index, change in reversed(list(enumerate(self.changes))):
            if not change.value:
                continue
            x, names = points[index], list(change.value.outputs)
            outputs = dict(zip(names, change.value(*names, t=t, x=x, u=u), strict=True))
            u = tf.where(acts[index], outputs["value"], u)
            event_derivative = tf.where(
                acts[index], outputs.get("d_u", tf.zeros_like(u)), tf.ones_like(u)
            )
            u_derivative, point_gradients = (
                event_derivative * u_derivative,
                [
                    (point, event_derivative[:, None] * gradient)
                    for point, gradient in point_gradients
                ],
            )
            if "d_x" in outputs:
                point_gradients.append((x, tf.where(acts[index], outputs["d_x"], tf.zeros_like(x))))
        return u, u_derivative, point_gradients

    def call(
        self, x: Tensor, t: Tensor, acts: Tensor, evaluate: Callable[[Tensor], ValueAndGradient]
    ) -> ValueAndGradient:
        """Return u before the events. `evaluate` evaluates u after them."""
        states = self.apply_moves(x, t, acts)
        after = evaluate(states[-1])
        u, u_derivative, point_gradients = self.apply_values(states, t, acts, after.u)
        if after.gradient is None:
            return ValueAndGradient(u, None)
        last = states[-1], tf.math.multiply_no_nan(after.gradient, u_derivative[:, None])
        points, cotangents = zip(*point_gradients, last, strict=True)
        return ValueAndGradient(u, backpropagate(list(points), x, list(cotangents)))


def backpropagate(outputs: list[Tensor], x: Tensor, by_outputs: list[Tensor]) -> Tensor:
    """Return the vector-Jacobian product of `outputs` in `x`, with non-finite entries set to 0."""
    (gradient,) = tf.gradients(outputs, x, by_outputs, unconnected_gradients="zero")
    return zero_non_finite(tf.convert_to_tensor(gradient))
