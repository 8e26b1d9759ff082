"""Find an equation's natural coordinates among the intermediate results of its functions.

A rotation, a logarithm or the differences along a graph's edges appear in the frozen graphs of g, f
and the coefficients. Two results are functions of each other exactly if their gradients are
parallel everywhere, so a result is new if the ratios of its derivatives along random directions are
new.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import finite_or_zero, zero_non_finite
from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.binding import BoundFunction
from highdim_tf._equation.dependence import find_polynomial_terms
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.periodic import remove_wrapping
from highdim_tf._model.network import NaturalCoordinates
from highdim_tf._simulation.cost import PRODUCT_COST, estimate_point_cost
from highdim_tf._solution.marks import is_mark
from highdim_tf._solution.purity import is_pure

# At this many points, unrelated results agree with negligible probability.
PROBE_COUNT = 24
# The finite-difference step, in standard deviations: small, but far above float32 rounding.
DIFFERENCE_STEP = 0.01
# A relative change below this is rounding error.
ROUNDING_TOLERANCE = 2e-5
# The mean cosine of twice the angle above which two gradients count as parallel.
PARALLEL_THRESHOLD = 0.95
# Each natural coordinate costs as much as one of x, so their number is capped at this many per
# coordinate of x, plus a constant for low dimensions.
COLUMNS_PER_COORDINATE, EXTRA_COLUMNS = 4, 32
# The largest RMS gradient of a standardised coordinate, per standard deviation of x. Training steps
# in a steeper one would swamp the gradient of u.
MAX_SLOPE = 2
# The frozen graph holds about this many passes: forward, back twice, and forward again.
GRAPH_PASSES = 4
# Points fill an axis of a box if their standard deviation exceeds this fraction of its length.
MIN_BOX_FILL = 0.15


@dataclass
class ColumnSelection:
    """The selected `columns` of the graph node `name`, which has `width` columns."""

    name: str
    width: int
    columns: Array


def find_natural_coordinates(
    equation: Equation, points: Array, rng: np.random.Generator
) -> tuple[NaturalCoordinates | None, list[int]]:
    """Return the natural coordinates, standardised over `points`, and their count per result."""
    directions = (
        rng.standard_normal((2, 1, PROBE_COUNT, equation.state_dim))
        * DIFFERENCE_STEP
        * points.std(0)
    )
    probes = points[:PROBE_COUNT] + directions * np.array([1, -1])[:, None, None]
    probes = probes.reshape(-1, equation.state_dim).astype(equation.dtype)
    known = _encode_derivative_ratios(probes)
    capacity = COLUMNS_PER_COORDINATE * equation.state_dim + EXTRA_COLUMNS
    picks: dict[Traced, list[ColumnSelection]] = {}
    # The network's quadratic form already represents any function of degree 2 or less.
    for bound in (each for each in equation.binder.bound.values() if find_degree_in_x(each) > 2):
        traced = remove_wrapping(bound.traced) if equation.periodic else bound.traced
        for name, result in _evaluate_intermediates(traced, probes, capacity):
            ratios = _encode_derivative_ratios(result)
            nonzero_count = np.square(ratios).sum(0)
            is_new = (nonzero_count > PROBE_COUNT / 3) & (
                (known.T @ ratios).max(0) < PARALLEL_THRESHOLD * nonzero_count
            )
            if 0 < len(new_columns := np.flatnonzero(is_new)) <= capacity:
                picks.setdefault(traced, []).append(
                    ColumnSelection(name, result.shape[1], new_columns)
                )
                known, capacity = np.c_[known, ratios[:, new_columns]], capacity - len(new_columns)
    picks |= _build_cosines(equation, points)
    counts = [len(pick.columns) for selections in picks.values() for pick in selections]
    if not picks:
        return None, []
    try:
        graph = _freeze_selections(equation, picks, sum(counts))
    except LookupError:
        # One of their operations has no derivative.
        return None, []
    sample = graph("value", x=points)[0].numpy().astype(np.float64)
    tangents = (points.std(0) * rng.standard_normal(points.shape)).astype(points.dtype)
    slopes = graph("pushed", x=points, tangent=tangents)[0].numpy().astype(np.float64)
    std = np.maximum(sample.std(0), np.sqrt(np.mean(slopes**2, 0)) / MAX_SLOPE)
    inverse_scale = 1 / np.where(std > 0, std, np.inf)
    natural = NaturalCoordinates(
        dtype=equation.dtype,
        graph=graph,
        centre=sample.mean(0),
        inverse_scale=inverse_scale,
        multiply_adds=round(
            estimate_point_cost(graph, equation.state_dim) / PRODUCT_COST / GRAPH_PASSES
        ),
    )
    return natural, counts


def _build_cosines(equation: Equation, points: Array) -> dict[Traced, list[ColumnSelection]]:
    """Return the first Neumann eigenfunction of each axis of the box that `points` fill.

    u is flat at the faces, so it is a much lower polynomial in that cosine than in x.
    """
    if not (box := equation.box) or equation.robin:
        return {}
    low, high = (np.broadcast_to(end, equation.dim) for end in (box.low, box.high))
    axes = np.flatnonzero(points[:, : equation.dim].std(0) > MIN_BOX_FILL * (high - low))
    if not axes.size:
        return {}

    def compute_cosines(inputs: Tensors) -> Tensors:
        x = tf.gather(inputs["x"], axes, axis=1)
        return {"value": tf.cos((x - low[axes]) * (np.pi / (high - low)[axes]))}

    spec = tf.TensorSpec([None, equation.state_dim], equation.dtype)
    traced = Traced.from_function(compute_cosines, {"x": spec})
    return {traced: [ColumnSelection(traced.outputs["value"], axes.size, np.arange(axes.size))]}


def find_highest_degree(equation: Equation) -> int:
    return max(map(find_degree_in_x, equation.binder.bound.values()))


def find_degree_in_x(bound: BoundFunction) -> int:
    """Return the polynomial degree in x; 3 stands for higher degrees and for non-polynomials."""
    return max(degree for degree, _ in find_polynomial_terms(bound.traced, "value", ["x"]))


def _evaluate_intermediates(
    function: Traced, probes: Array, max_columns: int
) -> Iterator[tuple[str, Array]]:
    """Yield (name, values at `probes`) for each real per-point result that depends on x alone."""
    if not (names := _find_x_only_nodes(function)):
        return
    exposed = function.with_outputs(names)
    # A second batch size tells which results have a row per point.
    small_batch = dict(zip(names, exposed(*names, x=probes[:3]), strict=True))
    small_batch = {
        name: result
        for name, result in small_batch.items()
        if result.dtype.is_floating and result.shape[:1] == [3]
    }
    if any(math.prod(result.shape[1:]) > max_columns for result in small_batch.values()):
        names = [
            name for name in small_batch if math.prod(small_batch[name].shape[1:]) <= max_columns
        ]
    for name, result in zip(names, exposed(*names, x=probes) if names else (), strict=True):
        if name in small_batch and result.shape == [len(probes), *small_batch[name].shape[1:]]:
            yield name, result.numpy().reshape(len(probes), -1)


def _find_x_only_nodes(function: Traced) -> list[str]:
    """Return the pure operations behind the value that depend on x alone, in topological order."""
    nodes = {node.name: node for node in function.graph.node}
    dependencies = {node: {name} for name, node in function.inputs.items()}
    pending, order = [function.outputs["value"].split(":")[0]], []
    while pending:
        node = nodes[pending[-1]]
        sources = [each.lstrip("^").split(":")[0] for each in node.input]
        if missing := [source for source in sources if source not in dependencies]:
            pending += missing
        elif pending.pop() not in dependencies:
            dependencies[node.name] = set().union(*(dependencies[source] for source in sources))
            calls = any(attr.HasField("func") or attr.list.func for attr in node.attr.values())
            # After a StopGradient, as inside tf.reduce_logsumexp, a derivative may be incomplete.
            if calls or is_mark(node) or not is_pure(node.op) or node.op == "StopGradient":
                dependencies[node.name].add("opaque")
            if dependencies[node.name] == {"x"} and node.op not in ("NoOp", "Assert"):
                order.append(f"{node.name}:0")
    return order


def _encode_derivative_ratios(results: Array) -> Array:
    """Return unit vectors at twice the angle of each column's two differences, or 0."""
    values = finite_or_zero(results.astype(np.float64)).reshape(2, 2, PROBE_COUNT, -1)
    first, second = values[:, 0] - values[:, 1]
    angle = 2 * np.arctan2(second, first)
    is_nonzero = np.hypot(first, second) > ROUNDING_TOLERANCE * np.abs(values[0, 0])
    return np.r_[np.cos(angle) * is_nonzero, np.sin(angle) * is_nonzero].astype(np.float32)


def _freeze_selections(
    equation: Equation, picks: dict[Traced, list[ColumnSelection]], count: int
) -> Traced:
    """Return the graph of `NaturalCoordinates` for `picks`, which has `count` columns.

    Non-finite results become 0, so a point outside a function's domain, or on a kink, does not
    invalidate a whole batch.
    """

    def graph(inputs: Tensors) -> Tensors:
        x, blocks = inputs["x"], []
        for function, selections in picks.items():
            names = [pick.name for pick in selections]
            for pick, result in zip(
                selections, function.with_outputs(names)(*names, x=x), strict=True
            ):
                block = tf.cast(tf.reshape(result, [-1, pick.width]), x.dtype)
                is_whole = len(pick.columns) == pick.width
                blocks.append(block if is_whole else tf.gather(block, pick.columns, axis=1))
        value = tf.concat(blocks, 1)

        def linear(output: Tensor, source: Tensor, by_output: Tensor) -> Tensor:
            (image,) = tf.gradients(output, source, by_output, unconnected_gradients="zero")
            return tf.convert_to_tensor(image)

        # The vector-Jacobian product is linear, and its transpose is the Jacobian-vector product.
        zeros = tf.zeros_like(value)
        pushed = linear(linear(value, x, zeros), zeros, inputs["tangent"])
        results = {"value": value, "pulled": linear(value, x, inputs["cotangent"])}
        return {
            name: zero_non_finite(each) for name, each in (results | {"pushed": pushed}).items()
        }

    state = tf.TensorSpec([None, equation.state_dim], equation.dtype)
    cotangent = tf.TensorSpec([None, count], equation.dtype)
    return Traced.from_function(graph, {"x": state, "cotangent": cotangent, "tangent": state})
