"""A model in the user's time and coordinates: u(t, x), its gradient, and its region of validity."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.clock import Clock
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._solution.marks import mark_evaluation
from highdim_tf._solution.rows import evaluate_at_row_times

# Times this close to a node, as a fraction of the span, are rounded to that node.
TIME_TOLERANCE = 1e-6
# The float32 rounding error of t is added, up to this fraction: far from t = 0 it exceeds the span.
ROUNDING_TOLERANCE = 1e-5
# A path time that selects the first step's interpolant, and changes no value.
SMALLEST_TIME = 1e-100
# Rows with distinct times each need their own weights. A block holds about this many elements.
BLOCK_ELEMENTS = 2**21


@dataclass(frozen=True)
class Domain:
    """The metadata of a problem that its solution keeps."""

    dim: int
    tspan: tuple[float, float]
    terminal: bool
    dtype: str
    parameters: dict[str, tuple[float, float]]
    # x0 or the region's centre, then the middle of each parameter's range.
    centre: list[float]
    neumann: list[list[float]] | None
    # If so, `tspan` is the finite horizon of the solve, and u is evaluated at its end opposite g.
    is_stationary: bool = False

    @property
    def horizon(self) -> float:
        return self.tspan[1] - self.tspan[0]

    @property
    def time_tolerance(self) -> float:
        """The absolute tolerance within which a time equals a node."""
        largest = max(map(abs, self.tspan))
        single, double = (largest * float(np.finfo(kind).eps) for kind in ("float32", "float64"))
        return (
            TIME_TOLERANCE * self.horizon + min(single, ROUNDING_TOLERANCE * self.horizon) + double
        )

    @property
    def time_dtype(self) -> str:
        """The dtype in which t has enough precision."""
        return "float64" if Clock(self.tspan, self.dtype).origin else self.dtype

    def contains_time(self, t: Any) -> Any:
        if self.is_stationary:
            return t == t
        return (self.tspan[0] - 2 * self.time_tolerance <= t) & (
            t <= self.tspan[1] + 2 * self.time_tolerance
        )

    def to_user_time(self, s: Any) -> Any:
        return self.tspan[0] + s if self.terminal else self.tspan[1] - s

    def to_path_time(self, t: Any) -> Any:
        if self.is_stationary:
            # The product keeps a tensor connected to t, so that its gradient is 0 and not None.
            return tf.math.multiply_no_nan(t, 0) if tf.is_tensor(t) else np.zeros_like(t)
        return t - self.tspan[0] if self.terminal else self.tspan[1] - t


class Surface:
    """Evaluates a `ValueFunction` at the user's t, with the outputs that a solution exposes."""

    def __init__(self, model: ValueFunction, domain: Domain) -> None:
        self.model, self.domain = model, domain
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def get_function(self, *requested: str, per_row: bool = False, group_rows: bool = True) -> Any:
        """Return a cached function of (t, state) for the outputs `requested`, at any batch size.

        With `per_row` it takes one time per point; see `evaluate_at_row_times` for `group_rows`.
        """
        if (key := (*requested, per_row, group_rows)) not in self._compiled:
            with tf.init_scope():
                weights = self.model.tensors

            def evaluate_outputs(t: Tensor, state: Tensor) -> Tensors:
                results = self.evaluate(
                    weights, t, state, bool({"gradient", "policy"} & {*requested})
                )
                return {name: results[name] for name in requested}

            def evaluate_rows(t: Tensor, state: Tensor) -> Tensors:
                return evaluate_at_row_times(
                    evaluate_outputs, t, state, self.block_size, group_rows
                )

            function = tf.function(evaluate_rows if per_row else evaluate_outputs, autograph=False)
            self._compiled[key] = function.get_concrete_function(
                tf.TensorSpec([None] * per_row, tf.float64),
                tf.TensorSpec([None, len(self.domain.centre)], self.domain.dtype),
            )
        return self._compiled[key]

    @property
    def block_size(self) -> int:
        """The number of rows with distinct times to evaluate at once."""
        per_step = sum(map(np.size, self.model.arrays.values())) // len(self.model.nodes)
        return max(BLOCK_ELEMENTS // (per_step + len(self.domain.centre)), 1)

    def evaluate(self, weights: Tensors, t: Tensor, state: Tensor, gradient: bool) -> Tensors:
        """Return `u`, `covered`, and any of `gradient`, `policy` and `stop`, as graph code."""
        domain, layers = self.domain, self.model.approximant.bind(weights)
        nodes = layers.time_basis.nodes
        unrounded = domain.to_path_time(t)
        s = tf.clip_by_value(unrounded, 0, domain.horizon)
        # TensorFlow Lite has no tf.searchsorted.
        row = tf.reduce_sum(tf.cast(nodes[:-1] < s - domain.time_tolerance, tf.int32))
        on_node = tf.gather(nodes, row) <= s + domain.time_tolerance
        s = tf.stop_gradient(tf.where(on_node, tf.gather(nodes, row), s))
        in_span = tf.abs(unrounded - s) <= 2 * domain.time_tolerance
        # Exactly 0, with the gradient of the unrounded time.
        shift = tf.where(in_span, unrounded - tf.stop_gradient(unrounded), tf.zeros_like(unrounded))

        def call_model(s: Tensor, state: Tensor) -> tuple[Tensors, Tensor]:
            # The obstacle takes the solver's internal t, whose origin may be shifted.
            internal_time = layers.time_basis.times[0] + (s if domain.terminal else -s)
            return layers.call(state, tf.stack([s, s, internal_time]), gradient), internal_time

        # Row 0 of the time table is constant in s, so the gradient at s = 0 comes from row 1.
        min_time = max(SMALLEST_TIME, float(np.finfo(s.dtype.name).tiny))
        interior = tf.maximum(s, tf.constant(min_time, s.dtype)) + shift
        if self._starts_on_date:
            results, internal_time = call_model(s + shift, state)
            after_date = call_model(interior, tf.stop_gradient(state))[0]
            for name in ("u", "gradient")[: 1 + gradient]:
                change = after_date[name] - tf.stop_gradient(after_date[name])
                results[name] += tf.where((s == 0) & (change == 0), change, tf.zeros_like(change))
        else:
            results, internal_time = call_model(interior, state)

        results["covered"] = self._covers(results, state, row, s == nodes[-1]) & in_span
        if gradient:
            results["gradient"] = tf.ensure_shape(results["gradient"], state.shape)
            if layers.policy:
                policy_inputs = {
                    "t": tf.cast(internal_time, state.dtype),
                    "x": state,
                    "u": results["u"],
                }
                (results["policy"],) = layers.policy(
                    "control", **policy_inputs, grad_u=results["gradient"]
                )
        if "margin" in results:
            is_date = on_node & tf.gather(self.model.exercise_nodes, row)
            results["stop"] = (is_date | self.model.is_american) & (results["margin"] <= 0)
        return results

    @property
    def _starts_on_date(self) -> bool:
        """Whether an event or an exercise date makes u discontinuous in time at s = 0."""
        model = self.model
        has_event = bool(model.events and np.any(model.events.acts[0]))
        return has_event or bool(model.exercise_nodes[0] and not model.is_american)

    def mark_at_node(self, node: int, results: Tensors, state: Tensor) -> Tensor:
        """Return u from a step network's `results`, tagged as an evaluation of this solution."""
        nodes = self.model.nodes
        covered = self._covers(results, state, node, node == len(nodes) - 1)
        t = tf.constant(self.domain.to_user_time(nodes[node]), tf.float64)
        return mark_evaluation(results["u"], covered, state, t, self.domain.dim)

    def _covers(self, results: Tensors, state: Tensor, row: Tensor, at_g: Tensor) -> Tensor:
        domain = self.domain
        inside = self._in_trained_range(results["features"], row) & tf.math.is_finite(results["u"])
        if self.model.diagnostics.cluster_boxes.size:
            x, cell = state[:, : domain.dim], self.model.cell
            inside &= self._is_in_cluster(cell.call(x) if cell else x)
        # At g itself the solution is exact everywhere.
        covered = inside | at_g
        if "absorbed" in results:
            covered |= results["absorbed"]
        if domain.neumann or domain.parameters:
            box = domain.neumann or [[-np.inf] * domain.dim, [np.inf] * domain.dim]
            limits = np.c_[box, np.reshape(list(domain.parameters.values()), (-1, 2)).T]
            limits += np.array([[-1], [1]]) * 1e-6 * np.abs(limits)
            covered &= _is_within(state, *limits.astype(domain.dtype))
        return covered

    def _is_in_cluster(self, x: Tensor) -> Tensor:
        diagnostics, dtype = self.model.diagnostics, self.domain.dtype
        projections = tf.expand_dims(x @ diagnostics.cluster_axes.astype(dtype), 1)
        low, high = diagnostics.cluster_boxes.astype(dtype).swapaxes(0, 1)
        return tf.reduce_any(tf.reduce_all((projections >= low) & (projections <= high), 2), 1)

    def _in_trained_range(self, features: Tensor, row: Tensor) -> Tensor:
        """Test the ranges by two matrix products, which beat comparisons along so short an axis."""
        ranges, dtype = self.model.diagnostics.covered, self.domain.dtype
        is_checked = np.isfinite(ranges[0, 0])
        selection = np.eye(len(is_checked), dtype=dtype)[:, is_checked]
        limits = np.c_[ranges[:, 0, is_checked], -ranges[:, 1, is_checked]].astype(dtype)
        excess = tf.nn.relu(
            tf.nn.bias_add(features @ np.c_[-selection, selection], tf.gather(limits, row))
        )
        return tf.reshape(excess @ np.ones((limits.shape[1], 1), dtype), [-1]) == 0


def _is_within(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return tf.reduce_all(tf.clip_by_value(values, low, high) == values, 1)
