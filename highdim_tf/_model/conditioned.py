"""Evaluate a model that has a Dirichlet boundary or events. Its link is the identity."""

from typing import Protocol

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import clip_with_mask
from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._model.bodies import Body
from highdim_tf._model.conditions import (
    AbsorbingEdge,
    BoundaryProjection,
    Events,
    ValueAndGradient,
    backpropagate,
    evaluate_with_gradient,
)
from highdim_tf._model.features import RADIUS, Features, Inputs
from highdim_tf._model.obstacle import Obstacle
from highdim_tf._model.part import Weight
from highdim_tf._model.time_basis import Instant, TimeBasis

# The cost of projecting onto the boundary, in passes over the faces and the coordinates.
DIRICHLET_PASSES = 4


class ModelLayers(Protocol):
    """The members of `ValueFunction` that this module uses."""

    g: Traced
    features: Features
    body: Body
    time_basis: TimeBasis
    obstacle: Obstacle | None
    edge: AbsorbingEdge | None
    events: Events | None
    truncation_radius: Weight

    def build_design(self, x: Tensor) -> Tensors: ...


def evaluate_model(model: ModelLayers, x: Tensor, when: Tensor, gradient: bool) -> Tensors:
    """Return the outputs of `ValueFunction.call`; with an edge, `absorbed` and `boundary_jump`.

    The node of an event date holds u after the events. The value before them replaces that node in
    the time interpolation, so the events are applied exactly on the date.
    """
    s, lookup, t = tf.unstack(when, 3)
    basis, dtype = model.time_basis, x.dtype
    row, now = basis.call(s, lookup)
    last_node, post_event_outputs = now.stencil[-1], {}
    is_last = tf.cast(now.stencil == last_node, s.dtype)
    if events := model.events:
        acts = tf.gather(events.acts, last_node)
        is_event = is_last * tf.cast(tf.reduce_any(acts), s.dtype)
        first_of_last = is_last * tf.cast(tf.cumsum(is_last) == 1, s.dtype)
        on_date = Instant(tf.gather(basis.nodes, last_node), now.stencil, first_of_last)

        def evaluate_after_events(points: Tensor) -> ValueAndGradient:
            u, outputs = _evaluate_with_boundary(model, points, on_date, gradient)
            post_event_outputs.update(outputs)
            return u

        date_time = tf.cast(tf.gather(basis.times, last_node), dtype)
        pre_event = events.call(x, date_time, acts, evaluate_after_events)

    def evaluate_continuation(instant: Instant) -> tuple[ValueAndGradient, Tensors]:
        if not events:
            return _evaluate_with_boundary(model, x, instant, gradient)
        weight = tf.cast(tf.reduce_sum(instant.weights * is_event), dtype)
        other_nodes = instant._replace(weights=instant.weights * (1 - is_event))
        u, outputs = _evaluate_with_boundary(model, x, other_nodes, gradient, pre_event, weight)
        is_on_date = (instant.s == on_date.s) & tf.reduce_any(acts)
        outputs["features"] = tf.where(
            is_on_date, post_event_outputs["features"], outputs["features"]
        )
        return u, outputs

    u, results = evaluate_continuation(now)
    if obstacle := model.obstacle:
        continuation, weight = u, lookup <= s
        if not obstacle.is_american:
            date, t = basis.get_next_date(row, now)
            continuation = evaluate_continuation(date)[0]
            weight = tf.reduce_sum(now.weights * date.weights)
        reward = evaluate_with_gradient(obstacle.reward, gradient, x=x, t=tf.cast(t, dtype))
        margin = obstacle.call(continuation.u, reward.u)
        if model.edge:
            margin = tf.where(results["absorbed"], np.finfo(dtype.name).max, margin)
        stopped = tf.cast(weight, dtype) * tf.cast(margin < 0, dtype)
        u = u.add_scaled(stopped, reward.add_scaled(tf.constant(-1, dtype), continuation))
        results |= {"margin": margin, "reward": reward.u, "continuation": continuation.u}
        if gradient and obstacle.is_american:
            results["reward_gradient"] = reward.gradient
    return results | {"u": u.u} | ({"gradient": u.gradient} if gradient else {})


def build_design(model: ModelLayers, x: Tensor, s: Tensor, basis: Tensor) -> Tensors:
    """Return the `basis` constrained to 0 on the boundary, and the `offset` that it adds to u."""
    assert model.edge
    near, t = _project_to_boundary(model, x, s)
    value = _evaluate_boundary_value(model, near, t, False).u
    weight = tf.where(near.is_inside, near.weight, tf.ones_like(value))
    basis -= weight[:, None] * model.build_design(near.point)["basis"]
    basis = tf.where(near.is_inside[:, None], basis, tf.zeros([], x.dtype))
    return {"basis": basis, "offset": tf.math.multiply_no_nan(value, weight)}


def compute_free_fraction(
    model: ModelLayers, x: Tensor, s: Tensor, gradient: bool
) -> ValueAndGradient:
    """Return 1 minus the boundary weight: 0 on the boundary and outside, and 1 far inside."""
    near = _project_to_boundary(model, x, s)[0]
    factor = tf.where(near.is_inside, 1 - near.weight, tf.zeros([], x.dtype))
    return ValueAndGradient(
        factor, backpropagate([factor], x, [tf.ones_like(factor)]) if gradient else None
    )


def compute_point_cost(model: ModelLayers, elementwise: float, products: float) -> list[float]:
    """Return the two costs of a full evaluation, given those of the fitted function alone."""
    if model.edge:
        face_count, state_dim = len(model.edge.widest), len(model.features.centre)
        elementwise = 2 * elementwise + DIRICHLET_PASSES * (face_count + state_dim)
        products = 2 * products
    evaluation_count = 1 + bool(model.events)
    if model.obstacle and not model.obstacle.is_american and (model.edge or model.events):
        evaluation_count += 1
    return [evaluation_count * elementwise, evaluation_count * products]


def _project_to_boundary(
    model: ModelLayers, x: Tensor, s: Tensor
) -> tuple[BoundaryProjection, Tensor]:
    """Return the boundary projection of `x`, and t.

    t depends on `s` alone, so u at a node is the same from both sides.
    """
    assert model.edge
    start_time, direction, horizon = tf.unstack(model.edge.clock, 3)
    t = tf.cast(start_time + direction * s, x.dtype)
    return model.edge.project(x, t, tf.cast(horizon - s, x.dtype)), t


def _evaluate_boundary_value(
    model: ModelLayers, projection: BoundaryProjection, t: Tensor, gradient: bool
) -> ValueAndGradient:
    """Return u at `projection.point`: the boundary value, or the limit from inside."""
    assert model.edge
    value = evaluate_with_gradient(model.edge.value, gradient, t=t, x=projection.point)
    if not (model.obstacle and model.obstacle.is_american):
        return value
    reward = evaluate_with_gradient(model.obstacle.reward, gradient, t=t, x=projection.point)
    return reward.where(projection.is_inside & (reward.u > value.u), value)


def _evaluate_with_boundary(
    model: ModelLayers,
    x: Tensor,
    instant: Instant,
    gradient: bool,
    other: ValueAndGradient | None = None,
    other_weight: Tensor | float = 0.0,
) -> tuple[ValueAndGradient, Tensors]:
    """Return u without the obstacle, and the auxiliary outputs.

    `other` enters with the interpolation weight `other_weight`, which the nodes of `instant` leave
    out.
    """
    limits = model.body.get_limits(instant)
    if not (edge := model.edge):
        u, results = _evaluate_fit(model, x, instant, gradient)
        if limits:
            u = _clip_fit(u, results, *limits)
        return u.add_scaled(other_weight, other) if other else u, results
    near, t = _project_to_boundary(model, x, instant.s)
    stacked_points = tf.ensure_shape(tf.concat([x, near.point], 0), [None, x.shape[1]])
    fitted, outputs = _evaluate_fit(model, stacked_points, instant, gradient)
    at_x, at_boundary = fitted.split_in_half()
    results = {name: tf.split(value, 2)[0] for name, value in outputs.items()}
    value = _evaluate_boundary_value(model, near, t, gradient)
    boundary_residual = at_boundary.add_scaled(tf.cast(other_weight, x.dtype) - 1, value)
    u = edge.call(x, near, at_x, boundary_residual)
    if limits:
        # u must still tend to the boundary value.
        limit = (1 - tf.cast(other_weight, x.dtype)) * value.u
        limit = tf.where(near.weight > 0, limit, limits[0])
        u = _clip_fit(u, results, tf.minimum(limits[0], limit), tf.maximum(limits[1], limit))
    u = u.add_scaled(other_weight, other) if other else u
    # Keep the part of the residual due to g's jump at the boundary; the fit may cancel the rest.
    jump = tf.split(outputs["g"], 2)[1] - value.u
    jump = tf.clip_by_value(boundary_residual.u, tf.minimum(jump, 0), tf.maximum(jump, 0))
    results["boundary_jump"] = tf.where(
        (near.weight > 0) & near.is_inside, jump, tf.zeros([], x.dtype)
    )
    results["g"] = tf.where(near.is_inside, results["g"], value.u)
    results |= {"inside": results["inside"] & near.is_inside, "absorbed": ~near.is_inside}
    return u.where(near.is_inside, value), results


def _clip_fit(u: ValueAndGradient, results: Tensors, low: Tensor, high: Tensor) -> ValueAndGradient:
    """Return `u` clipped to `[low, high]`, and zero the curvature in `results` where it is."""
    clipped, mask = clip_with_mask(u.u, low, high)
    results["curvature"] *= mask[:, None]
    return ValueAndGradient(clipped, None if u.gradient is None else u.gradient * mask[:, None])


def _evaluate_fit(
    model: ModelLayers, x: Tensor, instant: Instant, gradient: bool
) -> tuple[ValueAndGradient, Tensors]:
    """Return the fitted function without boundary, events or obstacle, and auxiliary outputs."""
    g = evaluate_with_gradient(model.g, gradient, x=x)
    features, scaled, pull_back = model.features.linearise(x, g.u)
    (output,), body_vjp = model.body.linearise(Inputs(features, scaled, g.u, x), [instant])
    u_gradient = None
    if gradient:
        by_features, by_scaled, by_g = body_vjp([None])[:3]
        by_features += tf.zeros_like(features)
        total_by_g = model.features.payoff.pull_back(by_features) + (0 if by_g is None else by_g)
        u_gradient = pull_back(by_features, by_scaled) + total_by_g[:, None] * g.gradient
    inside = features[:, RADIUS] < model.truncation_radius
    results = {"g": g.u, "features": features, "curvature": output[:, 1:], "inside": inside}
    return ValueAndGradient(output[:, 0], u_gradient), results
