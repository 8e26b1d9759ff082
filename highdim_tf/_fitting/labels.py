"""Compute training labels for u and its gradient: the model's value plus its later defects.

Paths follow the model's control. Along them the gradient, or costate, obeys the linearised equation
with the source dF/dx, so each point gives d more labels. A defect is measured on an antithetic pair
of increments, which cancels its first-order noise. `ProbeSequence` reduces the second order.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import finite_or_zero, zero_non_finite
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._fitting.probes import ProbeSequence
from highdim_tf._model.approximant import Approximant
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.guided_pilot import draw_pool_indices
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._simulation import flux, kernels, model_eval, scheme, stepping
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.paths import Accumulator, PathState, simulate_paths
from highdim_tf._simulation.replicas import Shards

# In one step, a control may move a path this fraction of the paths' overall standard deviation.
MAX_CONTROL_STEP = 0.7
# Labels are clipped at this many amplitudes from the model, since outlier paths exceed it.
TRUST_RADIUS = 4
# A point has weight 1/2 where the scaled gradient is this many amplitudes.
STEEPNESS_SCALE = 1.5
# Operations, and passes over the state, in making one step's labels.
LABEL_OPERATIONS, LABEL_PASSES = 250, 12
# Along segments of this many standard deviations, a continuous function's gradient explains all but
# this fraction of its change.
SEGMENT_LENGTH, MAX_MISSED_FRACTION = 0.03, 0.1
# The maximum difference step for the model's curvature, in standard deviations of the paths.
MAX_SECANT_STEP = 0.3
# The outputs of an evaluation that a label needs.
KEPT_OUTPUTS = ("u", "gradient", "cost", "slope", "rate", "control", "margin")


@dataclass
class Labels:
    # `[step, path, column]`, in the layout that `get_label_columns` gives.
    table: Shards
    # `[step, path]` on the host: the labels of u, and the norms of those of its gradient.
    values: Array
    gradient_norms: Array
    # `[path, 1 + state_dim]`: what the labels at the first node add to u and to its gradient.
    first_defects: Shards


@dataclass
class Explorers:
    """Paths that restart from `pool` after each step, with their `restart_probability`."""

    pool: Tensor
    restart_probability: Array
    pilot: PilotRun


def get_label_columns(equation: Equation) -> dict[str, int]:
    """Return the names and widths of the column groups of `Labels.table`."""
    width = equation.state_dim
    return {"x": width, "g": 1, "g_slope": width, "u": 1, "gradient": width, "weight": 1}


def split_label_columns(equation: Equation, rows: Any) -> dict[str, Any]:
    """Return the column groups of `rows` of `Labels.table`, an array or a tensor."""
    widths = get_label_columns(equation)
    ends = accumulate(widths.values())
    return {
        name: rows[..., end - widths[name] : end] for name, end in zip(widths, ends, strict=True)
    }


def can_label(equation: Equation) -> bool:
    """Return whether labels support `equation`.

    They ignore exits, events, components and a truncated horizon, and are too noisy under a policy
    that switches.
    """
    is_unsupported = equation.has_dirichlet_or_events or equation.coupling or equation.is_stationary
    return not (is_unsupported or equation.feedback)


def gradients_are_unbiased(engine: Engine, points: Array, rng: np.random.Generator) -> bool:
    """Test around `points` whether pathwise differentiation gives the gradient of u.

    It misses discontinuities in x: a step in g or f, or a jump probability that depends on x.
    """
    equation, dtype = engine.equation, engine.dtype
    step = SEGMENT_LENGTH * points.std(0) * rng.standard_normal(points.shape)
    x = np.concatenate([points - step, points + step]).astype(dtype)
    seed = rng.integers(2**31, size=2, dtype=np.int32)
    arguments = {"t": equation.to_time(0.4 * equation.horizon), "seed": seed}
    outputs = engine.run(
        _evaluate_functions, x=Shards([x] * engine.replicas.local_count), **arguments
    )
    for name in ("g", "f"):
        if name in outputs:
            (low, high), gradients = (
                np.split(np.asarray(outputs[n][0]), 2) for n in (name, f"d_{name}")
            )
            change = finite_or_zero(high - low)
            unexplained = finite_or_zero(change - np.sum(sum(gradients) * step, 1))
            if np.abs(unexplained).sum() > MAX_MISSED_FRACTION * np.abs(
                change
            ).sum() + 1e-5 * np.nansum(np.abs(low)):
                return False
    if equation.jump_process:
        # Only jumps that translate all points equally leave a gradient unchanged.
        low, high = np.split(np.asarray(outputs["shift"][0]), 2)
        is_rigid = np.abs(high - low).sum() <= 0.01 * np.abs(step).sum()
        return bool(is_rigid) and "x" not in equation.jump_process.rate.names
    return not (equation.box and any(term.shifted for term in equation.source.terms))


def _evaluate_functions(equation: Equation, x: Tensor, t: Tensor, seed: Tensor) -> Tensors:
    """Return g, and f at a fixed u, with their gradients; and the `shift` by one common jump."""
    g, g_gradient = model_eval.evaluate_g(equation, x=x).values()
    outputs, source, pair_count = {"g": g, "d_g": g_gradient}, equation.source, tf.shape(x)[0] // 2
    if source.varies_in_x:
        u, gradient = tf.tile(g[:pair_count], [2]), tf.tile(g_gradient[:pair_count], [2, 1])
        inputs, integrals = {"t": t, "x": x, "u": u, "grad_u": gradient}, [u] * len(source.keys)
        outputs |= {
            "f": source.evaluate(inputs, integrals),
            "d_f": source.differentiate(inputs, integrals, ("x",))["x"],
        }
    if jump_process := equation.jump_process:
        z = tf.tile(jump_process.sizes("z", count=pair_count, seed=seed)[0], [2, 1])
        outputs["shift"] = jump_process.apply.traced("value", x=x, z=z)[0] - x[:, : equation.dim]
    return outputs


def simulate_labels(
    engine: Engine,
    model: ValueFunction,
    nodes: Array,
    x: Shards,
    decay_time: float,
    amplitude: float,
    rng: np.random.Generator,
    explorers: Explorers | None = None,
    costate: Callable[[float, Shards], Shards] | None = None,
    probes: ProbeSequence | None = None,
) -> Labels:
    """Simulate paths from `x` over `nodes`, and compute their labels in a backward pass.

    A defect's weight in earlier gradient labels decays with the time constant `decay_time`.
    `costate(s, x)`, if given, replaces the model's gradient in the control. Without `probes`,
    defects are measured on the paths' own increments.
    """
    equation, map_shards = engine.equation, engine.replicas.map_shards
    scale = model.pilot_stats.scale
    recorder = _StepRecorder(engine, model, rng, explorers, costate, probes)
    steps = simulate_paths(engine, nodes, x, rng, recorder, 1)
    rows: list[dict[str, Shards]] = []
    next_labels, has_feedback = None, equation.has_gradient_term and not costate
    while steps:
        x, step_start, step_end, step_inputs, start, end, continues = steps.pop()
        switches = [np.exp((start - end) / decay_time), equation.may_stop(end), amplitude]
        model_inputs = engine.prepare_evaluation(model, start, 1, x, None) if has_feedback else {}
        outputs = engine.run(
            _compute_labels,
            model.approximant,
            weights=model_inputs.get("weights"),
            at=model_inputs.get("at"),
            x=x,
            current=step_start,
            following=step_end,
            later=next_labels or {name: step_start[name] for name in ("u", "gradient")},
            is_active=x.shard_like(continues & bool(next_labels), engine.dtype),
            noise=step_inputs["noise"],
            times=step_inputs["times"],
            switches=np.array(switches, engine.dtype),
            scale=scale.astype(engine.dtype),
            has_probes=bool(probes),
        )
        engine.count_functions(x.size, "g", "step", "step")
        engine.cost.add(
            operations=len(x) * LABEL_OPERATIONS,
            elements=LABEL_PASSES * x.size * equation.state_dim,
        )
        next_labels = {name: outputs.pop(name) for name in ("u", "gradient")}
        defects = outputs.pop("defect")
        rows.insert(0, outputs)
    table, summary = (
        map_shards(lambda *parts: tf.stack(parts), *(row[name] for row in rows))
        for name in ("row", "summary")
    )
    values, gradient_norms = np.moveaxis(np.concatenate(summary, 1, dtype=np.float64), 2, 0)
    return Labels(table, values, gradient_norms, defects)


class _RecordedStep(NamedTuple):
    x: Shards
    # Outputs of `_evaluate_linearised`. The end has the paths' rows, then either the antithetic
    # ones or an antithetic pair of probes.
    step_start: dict[str, Shards]
    step_end: dict[str, Shards]
    step_inputs: dict[str, Any]
    start_time: float
    end_time: float
    # Whether each path continues from the step's end, and does not restart.
    continues: Array


@dataclass
class _StepRecorder(Accumulator[list[_RecordedStep]]):
    """The forward pass of `simulate_labels`."""

    engine: Engine
    model: ValueFunction
    rng: np.random.Generator
    explorers: Explorers | None
    costate: Callable[[float, Shards], Shards] | None
    probes: ProbeSequence | None

    def init(self, state: PathState) -> None:
        self.steps: list[_RecordedStep] = []

    def advance(self, state: PathState) -> None:
        engine, x, h = self.engine, state.x, state.step_size
        start = self._linearise(state.start_time, 1, x, h)
        noise = state.draw_noise()
        if self.probes:
            increments = self.probes.append_probes(noise.increments[0], state.index, h)
        else:
            increments = engine.replicas.map_shards(_append_antithetic, noise.increments[0])
        inputs = state.build_step_inputs(replace(noise, increments=[increments]))
        block_count = increments.size // x.size
        control = engine.tile_rows(start["control"], block_count) if "control" in start else None
        y = engine.run(
            stepping.advance,
            x=engine.tile_rows(x, block_count),
            step_inputs=inputs,
            control=control,
        )
        end = self._linearise(state.end_time, -1, y["x"], h)
        controls = {"old": start.get("control"), "new": end.get("control")}
        state.x = engine.run(
            _continue_paths, x=x, y=y["x"], h=np.asarray(h, engine.dtype), **controls
        )["x"]
        times = state.start_time, state.end_time
        self.steps.append(_RecordedStep(x, start, end, inputs, *times, np.ones(x.size, bool)))

    def update(self, state: PathState) -> None:
        if not (explorers := self.explorers):
            return
        x, indices = state.x, np.full(state.x.size, -1)
        restarts = self.rng.random(x.size) < explorers.restart_probability
        indices[restarts] = draw_pool_indices(
            explorers.pilot, len(explorers.pool), state.end_time, int(restarts.sum()), self.rng
        )
        self.steps[-1].continues[:] = indices < 0
        pool_index = x.shard_like(indices, np.int32)
        state.x = self.engine.run(
            kernels.restart_paths, x=x, pool=explorers.pool, index=pool_index
        )["x"]

    def finalize(self, state: PathState) -> list[_RecordedStep]:
        return self.steps

    def _linearise(self, s: float, side: int, x: Shards, h: float) -> dict[str, Shards]:
        engine, model = self.engine, self.model
        arguments = engine.prepare_evaluation(model, s, side, x, self.rng)
        del arguments["at_g"], arguments["with_source"]
        # F is evaluated again for dF/dx and for the clipped control.
        engine.count_functions(x.size, "f")
        if engine.equation.has_gradient_term:
            max_control = (
                MAX_CONTROL_STEP * np.sqrt(engine.equation.state_dim) * model.pilot_stats.scale / h
            )
            arguments["at"]["inverse_limit"] = (1 / max_control).astype(engine.dtype)
        if self.costate:
            arguments["at"]["costate"] = self.costate(s, x)
        return engine.run(_evaluate_linearised, model.approximant, x=x, **arguments)


def _append_antithetic(noise: Tensor) -> Tensor:
    return tf.concat([noise, -noise], 0)


def _evaluate_linearised(
    equation: Equation, approximant: Approximant, x: Tensor, weights: Tensors, at: Tensors
) -> Tensors:
    """Evaluate the model, with F split as `cost` + control . grad u, and dF/dx as `slope`."""
    outputs = model_eval.evaluate_model(
        equation, approximant, x=x, weights=weights, when=at["when"]
    )
    source, u, gradient = equation.source, outputs["u"], outputs["gradient"]
    if source.is_zero:
        return {name: outputs[name] for name in KEPT_OUTPUTS if name in outputs}

    def terms(gradient: Tensor, at: Tensors, x: Tensor = x) -> Tensors:
        return model_eval.evaluate_source(
            equation,
            approximant,
            x=x,
            u=u,
            gradient=gradient if equation.has_gradient_term else None,
            weights=weights if source.terms else None,
            at=at,
        )

    if "costate" in at:
        at = dict(at)
        gradient = tf.zeros_like(gradient) + at.pop("costate")
    if equation.has_gradient_term:
        # Linearising at a shorter gradient gives a smaller control together with its true cost, so
        # the labels remain those of a policy whatever the model's error.
        limit, at = at["inverse_limit"], at | {"inverse_limit": 0 * at["inverse_limit"]}
        excess = tf.norm(terms(gradient, at)["control"] * limit, axis=1, keepdims=True)
        gradient /= tf.maximum(excess, 1)
    point = tf.identity(x)
    outputs |= terms(gradient, at, point)
    cost = scheme.compute_running_cost(outputs | {"gradient": gradient}, outputs.get("control"))
    outputs["cost"] = tf.cast(cost, x.dtype)
    if source.terms:
        outputs["slope"] = _backpropagate(outputs["source"], point, None, tf.zeros_like(x))
    elif source.varies_in_x:
        inputs = {"t": tf.cast(at["when"][2], x.dtype), "x": x, "u": u, "grad_u": gradient}
        outputs["slope"] = source.differentiate(inputs, [], ("x",))["x"]
    return {name: outputs[name] for name in KEPT_OUTPUTS if name in outputs}


def _backpropagate(output: Tensor, x: Tensor, by_output: Tensor | None, default: Tensor) -> Tensor:
    """Return the vector-Jacobian product with `by_output`, or `default` if there is none."""
    try:
        (product,) = tf.gradients(output, x, by_output, stop_gradients=x)
    except LookupError:
        product = None
    return default if product is None else tf.convert_to_tensor(product)


def _continue_paths(
    equation: Equation,
    x: Tensor,
    y: Tensor,
    h: Tensor,
    old: Tensor | None = None,
    new: Tensor | None = None,
) -> Tensors:
    """Return the next states, by Heun's rule for the control. A non-finite path stays at `x`."""
    row_count = tf.shape(x)[0]
    y = (
        y[:row_count]
        if new is None
        else stepping.apply_control(equation, y[:row_count], new[:row_count] - old, h / 2)["x"]
    )
    return {"x": tf.where(tf.math.is_finite(tf.reduce_sum(y, 1, keepdims=True)), y, x)}


def _compute_control_response(
    equation: Equation,
    approximant: Approximant,
    x: Tensor,
    current: Tensors,
    defect: Tensor,
    h: Tensor,
    scale: Tensor,
    weights: Tensors,
    at: Tensors,
) -> Tensor:
    """Return what a step adds to the gradient's `defect` through the control's response to it.

    This makes a training round one step of Newton's method. Without it the labels overshoot, by a
    factor that grows exponentially with the horizon where the dynamics are unstable.
    """
    source, gradient = equation.source, current["gradient"]
    inputs = {"t": tf.cast(at["when"][2], x.dtype), "x": x, "u": current["u"]}
    before, after = (
        source.differentiate(
            inputs | {"grad_u": each}, [current["u"]] * len(source.keys), ("x", "grad_u")
        )
        for each in (gradient, gradient + defect)
    )
    if "grad_u" not in before:
        return tf.zeros_like(defect)
    displacement = h * (after["grad_u"] - before["grad_u"])
    excess = tf.norm(displacement / scale, axis=1, keepdims=True) / MAX_SECANT_STEP
    divisor = tf.maximum(excess, 1)
    moved = equation.confine(x + displacement / divisor)
    displaced = model_eval.evaluate_model(
        equation, approximant, x=moved, weights=weights, when=at["when"]
    )
    change = (displaced["gradient"] - gradient) * divisor
    if "x" in before:
        change += h * (after["x"] - before["x"])

    def ratio(vector: Tensor) -> Tensor:
        norms = (tf.norm(each * scale, axis=1, keepdims=True) for each in (vector, defect))
        return tf.math.divide_no_nan(*norms)

    # A stiff response removes no more than the whole defect.
    stiffness = ratio(change)
    change *= tf.math.divide_no_nan(-tf.math.expm1(-stiffness), stiffness)
    # On a ridge of u the response would enlarge the defect, and its noise exponentially.
    return zero_non_finite((defect + change) / tf.maximum(ratio(defect + change), 1) - defect)


def _compute_labels(
    equation: Equation,
    approximant: Approximant,
    x: Tensor,
    current: Tensors,
    following: Tensors,
    later: Tensors,
    is_active: Tensor,
    noise: Tensor,
    times: Tensor,
    switches: Tensor,
    scale: Tensor,
    has_probes: bool,
    **read: Tensors,
) -> Tensors:
    """Return one step's `row` of the table, and the `u` and `gradient` for the previous step."""
    decay, may_stop, amplitude = tf.unstack(switches, 3)
    h, row_count = times[0, 2], tf.shape(x)[0]

    def tile_rows(tensor: Tensor) -> Tensor:
        return tf.concat([tensor] * (2 + has_probes), 0)

    def weight_pair(terms: Tensor, path_terms: Tensor) -> Tensor:
        """Return half of the antithetic pair's `terms`, with `path_terms` added to the paths'."""
        first = path_terms if has_probes else path_terms + terms[:row_count] / 2
        return tf.concat([first, terms[row_count:] / 2], 0)

    def stack_outputs(evaluation: Tensors) -> Tensor:
        return tf.concat([evaluation["u"][:, None], evaluation["gradient"]], 1)

    def stack_sources(evaluation: Tensors) -> Tensor:
        """Return the sources of u and of its gradient, `[row, 1 + state_dim]`."""
        gradient_source = evaluation.get("slope", tf.zeros_like(evaluation["gradient"]))
        if "rate" in evaluation:
            gradient_source += evaluation["rate"][:, None] * evaluation["gradient"]
        return tf.concat(
            [evaluation.get("cost", tf.zeros_like(evaluation["u"]))[:, None], gradient_source], 1
        )

    # The exponential trapezoidal rule of `scheme.compute_defect`, for u and its gradient side by
    # side.
    rate = current.get("rate", tf.zeros_like(current["u"]))[:, None]
    phi1, phi2 = (
        tf.cast(each, x.dtype) for each in scheme.compute_phi(scheme.to_float64(h * rate))
    )
    start_weight, end_weight = h * phi2, h * (phi1 - phi2)
    u_factor, start, ends = (
        1 + start_weight * rate,
        stack_outputs(current),
        stack_outputs(following),
    )
    # The defects of later steps, including the correction by Heun's rule. Stopping discards them.
    carried = is_active[:, None] * (1 + h * rate * phi1) * (stack_outputs(later) - ends[:row_count])
    if "margin" in following:
        carried *= 1 - may_stop * tf.cast(following["margin"][:row_count, None] < 0, x.dtype)
    ends = tile_rows(u_factor) * ends + tile_rows(end_weight) * stack_sources(following)
    ends = weight_pair(ends, carried)

    origin, control = tile_rows(x), tile_rows(current["control"]) if "control" in current else None
    increment = noise[0] if equation.needs_substeps else noise
    moved = stepping.move_paths(equation, origin, increment, times[0], control)
    start_gradient = _backpropagate(moved, origin, ends[:, 1:], ends[:, 1:])
    ends = tf.concat([ends[:, :1], start_gradient], 1)
    if equation.robin:
        values = following["u"], tile_rows(current["u"])
        growth, added = flux.linearise_flux(equation, origin, increment, times[0], control, *values)
        ends = growth * ends + weight_pair(tile_rows(u_factor) * added, tf.zeros_like(carried))
    defect = (
        tf.add_n(tf.split(ends, 2 + has_probes))
        - u_factor * start
        + start_weight * stack_sources(current)
    )

    g, g_gradient = model_eval.evaluate_g(equation, x=x).values()
    is_finite = tf.math.is_finite(tf.reduce_sum(defect, 1) + g)[:, None]
    defect = tf.where(is_finite, defect, tf.zeros([], x.dtype))
    radius, median = TRUST_RADIUS * amplitude, tf.sort(defect[:, 0])[row_count // 2]
    excess = tf.norm(defect[:, 1:] * scale, axis=1, keepdims=True) / radius
    u_defect = tf.clip_by_value(defect[:, :1], median - 2 * radius, median + 2 * radius)
    defect = tf.concat([u_defect, defect[:, 1:] / tf.maximum(excess, 1)], 1)
    half_response = tf.zeros_like(defect)
    if read:
        response = _compute_control_response(
            equation, approximant, x, current, defect[:, 1:], h, scale, **read
        )
        half_response = tf.pad(response / 2, [[0, 0], [1, 0]])
    defect += half_response
    # The labels of u carry whole defects, so that their mean does not depend on the model's.
    decays = tf.concat([tf.ones_like(decay)[None], tf.fill([equation.state_dim], decay)], 0)
    label, carried_label = start + defect, start + decays * (defect + half_response)
    # Where u is steep its labels are noisy in proportion.
    steepness = tf.norm(start[:, 1:] * scale, axis=1, keepdims=True) / (STEEPNESS_SCALE * amplitude)
    row = tf.concat([g[:, None], g_gradient, label, 1 / (1 + tf.square(steepness))], 1)
    gradient_norm = tf.norm(label[:, 1:] * scale, axis=1, keepdims=True)
    return {
        "row": tf.concat([x, tf.where(is_finite, row, tf.zeros([], x.dtype))], 1),
        "summary": tf.where(is_finite, tf.concat([label[:, :1], gradient_norm], 1), np.nan),
        "defect": defect,
        "u": carried_label[:, 0],
        "gradient": carried_label[:, 1:],
    }
