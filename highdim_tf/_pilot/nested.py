"""Reject a problem whose functions evaluate another solution outside its training region.

A copy of each such function runs on pilot paths, with a probe in place of every marked evaluation.
The probe perturbs the result, which measures how much of the solution's influence on the function
comes from uncovered points. Evaluations that the function masks out therefore do not count.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
import tensorflow as tf

from highdim_tf._core.errors import DomainError
from highdim_tf._core.traced import GraphDef, Traced, canonicalise_graph, iterate_nodes
from highdim_tf._core.types import Array, Arrays
from highdim_tf._equation.binding import BoundFunction
from highdim_tf._equation.equation import Equation
from highdim_tf._pilot.pilot_paths import SNAPSHOT_COUNT, Drift, PilotPaths, simulate_pilot_paths
from highdim_tf._simulation.engine import Engine
from highdim_tf._solution.marks import is_mark

# Uncovered points may carry this fraction of a solution's influence. They then lie just outside its
# training region, where it is still accurate.
MAX_UNCOVERED_FRACTION = 2e-3
# Enough paths to distinguish that fraction from zero.
PATH_COUNT = 4096
# Above this dimension, a bounding box of the paths has hardly any of its volume near them.
MAX_BOX_DIM = 3
# The suggested region is wider than the pilot's points by this factor, for unsampled paths.
MARGIN = 1.2


def check_nested_solutions(
    engine: Engine, nodes: Array, rng: np.random.Generator, drift: Drift | None = None
) -> None:
    """Raise `DomainError` if a user function depends on a solution at uncovered points."""
    equation = engine.equation
    nested = {
        label: bound
        for label, bound in equation.binder.bound.items()
        if any(map(is_mark, iterate_nodes(bound.traced.graph)))
    }
    if not nested:
        return
    paths = simulate_pilot_paths(engine, nodes, PATH_COUNT, rng, drift)
    for label, bound in nested.items():
        probe = Probe(bound.traced)
        influences = [
            probe.measure_influence(*call) for call in _generate_inputs(equation, bound, paths, rng)
        ]
        uncovered, total = engine.replicas.sum_workers(np.sum(influences, 0))
        if uncovered > MAX_UNCOVERED_FRACTION * total:
            raise DomainError(
                f"{label} reads a solution outside the region that it covers: "
                f"{100 * uncovered / total:.3g}% of what {label} takes from it would be "
                f"extrapolated. {probe.format_advice()}"
            )


class Probe:
    """A user function whose evaluations of solutions are recorded and can be perturbed."""

    def __init__(self, traced: Traced) -> None:
        # For each mark and call: the coverage mask, x, the parameters and t.
        self.evaluations: dict[int, list[tuple[Array, ...]]] = defaultdict(list)
        graph = GraphDef()
        graph.CopyFrom(traced.graph)
        # The perturbations of covered and uncovered points. A loop or branch could not be fed a
        # tensor.
        self._shift = np.zeros(2)
        callbacks = [
            _call_python(node, partial(self._intercept, mark))
            for mark, node in enumerate(filter(is_mark, iterate_nodes(graph)))
        ]
        for definition in (*iterate_nodes(graph), *graph.library.function):
            definition.attr.pop("_XlaMustCompile", None)
        canonicalise_graph(graph)
        self._traced = Traced(graph, traced.inputs, traced.outputs, (traced, callbacks))

    def measure_influence(self, inputs: Arrays, weight: Array | float) -> list[float]:
        """Return the function's change if the uncovered points are perturbed, and if all are."""
        baseline = self._evaluate(inputs, 0, 0)
        changes = [
            sum(np.abs(self._evaluate(inputs, sign * inside, sign) - baseline) for sign in (1, -1))
            for inside in (0, 1)
        ]
        return [float(np.sum(np.nan_to_num(change, posinf=1e30).T * weight)) for change in changes]

    def format_advice(self) -> str:
        """Describe the region to solve over, for the mark with the most uncovered points."""
        if not self.evaluations:
            return ""
        records = max(
            self.evaluations.values(), key=lambda calls: sum(np.sum(~c[0]) for c in calls)
        )
        _, x, parameters, t = map(np.concatenate, zip(*records, strict=True))
        x = x[np.isfinite(x).all(1)].astype(np.float64)
        requirements = [
            f"x0_sample={_format_sampler(x)}",
            f"a tspan that holds t = {_format_range(t)}",
        ]
        if parameters.size:
            requirements.append(
                f"parameter ranges that hold {', '.join(map(_format_range, parameters.T))}"
            )
        return f"Solve the inner problem again with {' and '.join(requirements)}."

    def _evaluate(self, inputs: Arrays, inside: float, outside: float) -> Array:
        self._shift[:] = inside, outside
        return np.asarray(self._traced("value", **inputs)[0], np.float64)

    def _intercept(self, mark: int, *tensors: Array) -> tuple[Array, ...]:
        """Record the evaluation at `mark`, or perturb its value if a perturbation is set."""
        value, covered, state, t, dim = tensors
        if not self._shift.any():
            rows, dim = state.reshape(-1, state.shape[-1]).copy(), np.max(dim)
            self.evaluations[mark].append(
                (covered.flatten(), rows[:, :dim], rows[:, dim:], t.flatten())
            )
            return tensors
        shift = np.where(covered, self._shift[0], self._shift[1])
        shift = shift.reshape(shift.shape + (1,) * (value.ndim - shift.ndim))
        if value.dtype == bool:
            return (value ^ (shift != 0), *tensors[1:])
        magnitude = np.abs(value[np.isfinite(value)]).sum() / max(value.size, 1) or 1
        return ((value + shift * magnitude).astype(value.dtype), *tensors[1:])


def _call_python(node: tf.compat.v1.NodeDef, callback: partial[tuple[Array, ...]]) -> tf.Graph:
    """Turn the mark `node` into a call of `callback`, which lives as long as the returned graph."""
    with tf.Graph().as_default() as owner:
        token = tf.numpy_function(callback, [], tf.bool).op.get_attr("token")
    node.op, node.attr["token"].s = "PyFunc", token
    for name in ("Tin", "Tout"):
        node.attr[name].CopyFrom(node.attr["T"])
    del node.attr["T"]
    return owner


def _generate_inputs(
    equation: Equation, bound: BoundFunction, pilot_paths: PilotPaths, rng: np.random.Generator
) -> Iterator[tuple[Arrays, Array | float]]:
    """Yield arguments like those that the solve passes to `bound`, and the weight of each row."""
    times = pilot_paths.times
    if bound is equation.g:
        times = times[-1:]
    elif bound is equation.obstacle and equation.exercise_times.size:
        dates = equation.exercise_times
        times = dates[np.unique(np.linspace(0, len(dates) - 1, SNAPSHOT_COUNT).round().astype(int))]
    # No model exists yet, so g at the end of each path approximates u.
    u, gradient = pilot_paths.payoff, pilot_paths.payoff_gradient.numpy()
    for s in times:
        x = pilot_paths.points[
            min(np.searchsorted(pilot_paths.times, s), len(pilot_paths.times) - 1)
        ]
        arguments = {"t": equation.to_time(s), "x": x, "u": u, "u_y": u}
        arguments |= {"grad_u": gradient, "grad_u_y": gradient} | dict.fromkeys(
            equation.source.keys, u
        )
        seed, weight = tf.constant(rng.integers(2**31 - 99, size=2, dtype=np.int32)), 1.0
        for term in equation.source.terms:
            if bound is term.h:
                drawn = term.draw(tf.constant(x), seed)
                arguments["y"], weight = drawn["y"], drawn["weight"].numpy()
        if equation.jump_process and bound is equation.jump_process.apply:
            (arguments["z"],) = equation.jump_process.sizes("z", count=len(x), seed=seed)
        yield {name: np.asarray(value, equation.dtype) for name, value in arguments.items()}, weight


def _format_sampler(x: Array) -> str:
    """Return source code for a sampler whose draws surround the points `x`."""
    if x.shape[1] <= MAX_BOX_DIM:
        low, high = x.min(0), x.max(0)
        width = np.where(high > low, high - low, 0.1 * np.maximum(np.abs(low), 1))
        return (
            f"hd.UniformSampling({_format_values(low, width)}, "
            f"{_format_values(low + width, width)})"
        )
    distribution = "LogNormal" if (x > 0).all() else "Normal"
    x = np.log(x) if distribution == "LogNormal" else x
    scale = MARGIN * np.maximum(x.std(0), 1e-3 * np.abs(x).mean())
    return (
        f"tfp.distributions.{distribution}({_format_values(x.mean(0), scale)}, "
        f"{_format_values(scale, scale)})"
    )


def _format_values(values: Array, scales: Array) -> str:
    """Format `values` to a hundredth of `scales`, as one repeated value if they nearly agree."""
    digits = 2 - np.floor(np.log10(scales)).astype(int)
    if len(values) > MAX_BOX_DIM and np.ptp(values) < 0.2 * scales.min():
        return f"[{round(float(values.mean()), int(digits.max()))}] * {len(values)}"
    return str([round(float(value), int(n)) for value, n in zip(values, digits, strict=True)])


def _format_range(values: Array) -> str:
    return " to ".join(dict.fromkeys(f"{end:.7g}" for end in (values.min(), values.max())))
