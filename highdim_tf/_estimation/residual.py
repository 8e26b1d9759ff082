"""The pathwise residual: the sum of a model's defects along fresh paths.

The sum, weighted by the adjoint of the linearised equation, is one Newton step from the model: its
mean is u minus the model, up to terms of second order in the model's error. The adjoint grows at
the rate dF/du, drifts with dF/d(grad u), jumps to y where F depends on u(y), and ends where
stopping is optimal.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import subdivide_grid
from highdim_tf._estimation import adjoint_jumps, exercise_levels
from highdim_tf._estimation.pointwise import ResidualQuadrature
from highdim_tf._estimation.survivors import Survivors
from highdim_tf._estimation.switches import apply_switch
from highdim_tf._model.approximant import Approximant
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation import (
    doob_transform,
    flux,
    mean_curvature,
    model_eval,
    scheme,
    stepping,
)
from highdim_tf._simulation.blocks import block, composite
from highdim_tf._simulation.boundary_variate import compute_layer_variate, has_boundary_layer
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.feynman_kac import simulate_payoffs
from highdim_tf._simulation.martingale_variate import VARIATE_NAMES, MartingaleVariate
from highdim_tf._simulation.noise import Noise, compute_jump_weight
from highdim_tf._simulation.paths import Accumulator, PathState, simulate_paths
from highdim_tf._simulation.replicas import Shards

# Columns of `Residual.sums`. The three control variates have mean zero; the last of them is the
# importance weight less 1. `UNRESOLVED` is the part of u that met an abrupt decrease in the rate.
COLUMN_COUNT = 6
DEFECT, FIRST_ORDER, SECOND_ORDER, DRAW_BIAS, UNRESOLVED, WEIGHT = range(COLUMN_COUNT)
CONTROL_VARIATES = [FIRST_ORDER, SECOND_ORDER, WEIGHT]
# A path with a smaller weight is far outside the training region, and may overflow there.
NEGLIGIBLE_WEIGHT = 1e-4
# Operations, and passes over one element per path, in a step apart from the move and the model.
STEP_OPERATIONS, STEP_PASSES = 120, 40


@dataclass(frozen=True)
class Level:
    """One discretisation: a time grid, the substeps per step, and the order of the scheme."""

    nodes: Array
    substeps: int
    order: int
    # Whether it averages the discounted payoffs of an affine equation instead of defects.
    is_model_free: bool = False
    # Paths stop once the margin is below this many of its standard deviations over a step.
    boundary_shift: float = 0.0
    # See `JumpSchedule`.
    max_inflation: float = adjoint_jumps.MAX_INFLATION
    # The evaluations per node of a pointwise residual, if that replaces the defects; otherwise 0.
    probe_count: int = 0

    @property
    def cost(self) -> float:
        """The cost per path in model evaluations, of which a substep or g costs a third."""
        evaluation_count = (len(self.nodes) - 2) * (not self.is_model_free)
        return evaluation_count + len(self.nodes) * self.probe_count + len(self.fine_nodes) / 3

    @property
    def fine_nodes(self) -> Array:
        """The fine grid, with a point at the end of each substep."""
        return subdivide_grid(self.nodes, self.substeps)


@dataclass
class PathSnapshot:
    """The paths at one node. `adjoint` includes their importance weights."""

    x: Shards
    adjoint: Shards
    margin: Shards | None


@dataclass
class Residual:
    # `[path, column]`
    sums: Shards
    snapshots: dict[int, PathSnapshot] = field(default_factory=dict)


def simulate_residual(
    engine: Engine,
    model: ValueFunction,
    level: Level,
    start: dict[str, Shards],
    noise: Noise,
    seed: int,
    snapshot_nodes: tuple[int, ...] = (),
    from_x0: bool = False,
    check_deadline: Callable[[], None] = lambda: None,
    arrival: Shards | None = None,
    for_all_levels: bool = False,
) -> Residual:
    """Return the adjoint-weighted defects of `model` along the paths that `noise` drives.

    `start` is the model's evaluation at the first node, and `noise` is on the level's fine grid or
    a refinement of it. Calls with the same `seed` share their draws of y at common nodes.
    `snapshot_nodes` lists the nodes at which to record the paths. `from_x0` says that all paths
    start at one point and estimate one value. `check_deadline` is called before each step, and may
    raise. Events at the first node count only if `arrival` gives the states before them.
    `for_all_levels` returns the sums of all levels side by side; see `exercise_levels`.
    """
    accumulator = _ResidualAccumulator(
        engine, model, level, start, noise, seed, snapshot_nodes, from_x0, arrival, for_all_levels
    )
    return simulate_paths(
        engine, level.nodes, start["x"], noise, accumulator, level.substeps, check_deadline
    )


@dataclass
class _ResidualAccumulator(Accumulator[Residual]):
    """See `simulate_residual`. `evaluation` is the model's at the current node."""

    engine: Engine
    model: ValueFunction
    level: Level
    evaluation: dict[str, Shards]
    noise: Noise
    seed: int
    recorded_nodes: tuple[int, ...]
    from_x0: bool
    before_first_events: Shards | None
    for_all_levels: bool

    def init(self, state: PathState) -> None:
        engine, equation = self.engine, self.engine.equation
        # The per-path tensors that kernels carry from step to step, such as `adjoint` and `sums`.
        self.carry = _initialise_paths(engine, self.evaluation, self.noise)
        self.level_names: tuple[str, ...] = ()
        if self.for_all_levels:
            level_carry = exercise_levels.initialise_levels(engine, self.carry["sums"])
            self.carry, self.level_names = self.carry | level_carry, tuple(level_carry)
        self.sums_name = "level_sums" if self.for_all_levels else "sums"
        self.rng = np.random.default_rng([self.seed, 0])
        self.main_seed = state.x.draw_seeds(np.random.default_rng(self.seed + 1))
        self.jump_schedule = None
        if equation.source.nonlocal_count:
            self.jump_schedule = adjoint_jumps.JumpSchedule(
                engine, self.model, self.from_x0, self.level.max_inflation
            )
        # Jumps and draws of y are indexed by row and shared by the levels, so they need all rows.
        needs_all_rows = self.recorded_nodes or self.jump_schedule or equation.jump_process
        may_terminate = equation.dirichlet or (equation.obstacle and not equation.is_switching)
        self.survivors = None
        if may_terminate and not needs_all_rows:
            self.survivors = Survivors(engine, self.carry[self.sums_name])
        self.quadrature = None
        if self.level.probe_count:
            self.quadrature = ResidualQuadrature(engine, self.model, self.carry["adjoint"])
        # Whether the obstacle applies at the end of the latest step.
        self.may_stop = False
        # Whether `evaluation` cannot start the next step.
        self.is_stale = True
        self.visits: dict[int, PathSnapshot] = {}
        self._record_visit(0, self.before_first_events or state.x, self.carry["adjoint"], None)

    def advance(self, state: PathState) -> None:
        engine, equation, model = self.engine, self.engine.equation, self.model
        evaluation, carry, span = self.evaluation, self.carry, state.fine_span
        if self.survivors and state.index and (equation.dirichlet or self.may_stop):
            evaluation, carry, self.noise = self.survivors.compact(
                evaluation, carry, carry[self.sums_name], self.noise, span[0]
            )
        x = evaluation["x"]
        self.may_stop = equation.may_stop(state.end_time) and bool(equation.obstacle)
        arguments: dict[str, Any] = {"step_inputs": state.build_step_inputs(self.noise)}
        if self.quadrature:
            if self.is_stale:
                self.quadrature.evaluate_residual(state, evaluation, 1, self.rng)
            self.quadrature.add_half_step(state, carry["adjoint"])
        elif mean_curvature.should_probe_curvature(equation, model):
            arguments["hessian"] = mean_curvature.estimate_curvature(
                engine, model, evaluation, carry["adjoint"], self.noise, span
            )
            engine.cost.add(products=x.size * equation.diffusion.noise_dim**2)
        if self.jump_schedule:
            weights = compute_path_weights(engine, carry, self.noise)
            carry["adjoint"], arguments["jumping"] = self.jump_schedule.plan_step(
                evaluation, carry, weights, state.step_size, self.rng
            )
        self.rng = np.random.default_rng([self.seed, span[1]])
        arguments |= engine.prepare_evaluation(model, state.end_time, -1, x, self.rng)
        if equation.source.terms:
            arguments["at"] |= engine.prepare_main_draws(self.main_seed, span[1])
        carry.pop("flux_sums", None)
        outputs = engine.run(
            step_residual,
            model.approximant,
            current=evaluation,
            path={name: carry[name] for name in carry.keys() - self.level_names},
            rule=scheme.make_rule(state.step_size, self.level.order),
            switches=np.array([model.log_link, self.may_stop and not self.level_names], np.float64),
            follows_control=self.level.order == 2 and equation.has_gradient_term,
            is_tilted=model.log_link and not (equation.source.terms or equation.feedback),
            **arguments,
        )
        engine.cost.add(
            operations=len(x) * STEP_OPERATIONS,
            elements=x.size * (STEP_PASSES + 2 * equation.state_dim),
        )
        stepped = {name: outputs.pop(name) for name in (*carry, "flux_sums") if name in outputs}
        self.carry = model_eval.select_keys(carry, *self.level_names) | stepped
        self.adjoint_before_stopping = outputs.pop("arriving")
        self.evaluation, state.x = outputs, outputs["x"]
        if self.quadrature:
            self.quadrature.evaluate_residual(state, outputs, -1, self.rng)
            self.quadrature.add_half_step(state, self.carry["adjoint"])

    def update(self, state: PathState) -> None:
        """Apply early stopping, switching and the explicit rule's drift at the step's end."""
        engine, equation, s = self.engine, self.engine.equation, state.end_time
        evaluation, carry, node_index = self.evaluation, self.carry, state.index + 1
        adjoint = self.adjoint_before_stopping
        if self.for_all_levels:
            carry |= exercise_levels.update_levels(
                engine, carry, evaluation, state.nodes, node_index
            )
            adjoint = carry.pop("arriving")
        elif self.level.boundary_shift and node_index < len(state.nodes) - 1:
            shift = self.level.boundary_shift * state.step_size**0.5
            carry |= exercise_levels.apply_early_exercise(engine, carry, evaluation, s, shift)
            carry.pop("flux_sums", None)
        margin = evaluation["margin"] if self.may_stop else None
        self._record_visit(node_index, state.x, adjoint, margin)
        self.is_stale = equation.is_time_in(s, equation.breakpoints)
        self.is_stale |= self.may_stop and bool(self.jump_schedule)
        if self.may_stop and equation.is_switching:
            inputs = model_eval.select_keys(evaluation, "x", "margin", "transfer")
            outputs = engine.run(
                apply_switch, arriving=adjoint, seed=state.x.draw_seeds(self.rng), **inputs
            )
            state.x, carry["adjoint"], self.is_stale = outputs["x"], outputs["adjoint"], True
        if self.level.order == 1 and "control" in evaluation:
            # The explicit rule steps without the gradient term's drift, so it applies afterwards.
            h = np.asarray(state.step_size, engine.dtype)
            state.x = engine.run(
                stepping.apply_control, x=state.x, control=evaluation["control"], h=h
            )["x"]
            self.is_stale = True

    def apply_events(self, state: PathState, node_index: int) -> None:
        """Also evaluate the model again, if the step's evaluation cannot start the next step."""
        engine, s = self.engine, state.nodes[node_index]
        x = state.x if node_index else self.before_first_events
        if not x or node_index == len(state.nodes) - 1:
            return
        if node_index and (self.is_stale or engine.get_event_inputs(s)):
            state.x = engine.apply_event_moves(x, s)
            self.evaluation = engine.evaluate_model(self.model, s, 1, state.x, self.rng)
        if engine.get_event_inputs(s):
            derivative = engine.apply_event_values(x, s, self.evaluation["u"])["slope"]
            self.carry["adjoint"] = engine.replicas.map_shards(
                tf.math.multiply_no_nan, derivative, self.carry["adjoint"]
            )
            self.carry.pop("flux_sums", None)

    def finalize(self, state: PathState) -> Residual:
        sums = self.carry[self.sums_name]
        if self.survivors:
            sums = self.survivors.merge_sums(sums)
        if self.quadrature:
            sums = self.engine.replicas.map_shards(_replace_defects, sums, self.quadrature.total)
        if weights := compute_path_weights(self.engine, self.carry, self.noise):
            sums = self.engine.replicas.map_shards(_apply_weights, sums, weights)
        return Residual(sums, self.visits)

    def _record_visit(
        self, node_index: int, x: Shards, adjoint: Shards, margin: Shards | None
    ) -> None:
        if node_index in self.recorded_nodes:
            weights = compute_path_weights(self.engine, self.carry, self.noise)
            self.visits[node_index] = PathSnapshot(
                x, _multiply_shards(self.engine, adjoint, weights), margin
            )


def simulate_payoff_residual(
    engine: Engine,
    level: Level,
    x: Shards,
    u: float,
    noise: Noise,
    control_variate: MartingaleVariate | None,
    xla: bool = False,
    passive: Arrays | None = None,
) -> Shards:
    """Return the sums of a model-free level: each payoff from `x`, before any events, less `u`."""
    outputs = simulate_payoffs(engine, level.nodes, x, noise, control_variate, xla, passive)
    columns = model_eval.select_keys(outputs, "u", *VARIATE_NAMES, "unresolved")
    mixing = control_variate.mixing if control_variate else np.zeros((len(VARIATE_NAMES), 2))
    sums = engine.run(_compute_payoff_sums, path=columns, level=np.float64(u), mixing=mixing)[
        "sums"
    ]
    weights = compute_path_weights(engine, outputs, noise)
    return sums if weights is None else engine.replicas.map_shards(_apply_weights, sums, weights)


def _compute_payoff_sums(
    equation: Equation, path: Tensors, level: Tensor, mixing: Tensor
) -> Tensors:
    terminal, persistent = tf.unstack(
        tf.matmul(mixing, [path[name] for name in VARIATE_NAMES], True), 2
    )
    columns = {
        DEFECT: path["u"] - level,
        FIRST_ORDER: terminal,
        SECOND_ORDER: persistent,
        UNRESOLVED: path["unresolved"] * abs(level),
    }
    return {
        "sums": tf.stack([columns.get(k, tf.zeros_like(path["u"])) for k in range(COLUMN_COUNT)], 1)
    }


@composite
def step_residual(
    equation: Equation,
    approximant: Approximant,
    current: Tensors,
    path: Tensors,
    step_inputs: Tensors,
    rule: Tensor,
    switches: Tensor,
    follows_control: bool,
    is_tilted: bool = False,
    jumping: Tensors | None = None,
    hessian: Tensor | None = None,
    **read: Any,
) -> Tensors:
    """Take one step, and return the evaluation at its end with the new entries of `path`.

    `switches` says whether the model outputs log u, and whether paths may stop at the step's end.
    """
    control = likelihood_ratio = None
    if is_tilted:
        tilted = doob_transform.tilt_step(
            equation,
            current=model_eval.select_keys(current, "x", "u", "gradient"),
            adjoint=path["adjoint"],
            **model_eval.select_keys(step_inputs, "noise", "times"),
        )
        step_inputs = step_inputs | {"noise": tilted["noise"]}
        path, likelihood_ratio = path | {"adjoint": tilted["adjoint"]}, tilted["ratio"]
    if follows_control:
        (control,) = _correct_control(
            equation, control=current["control"], displacement=path["displacement"], rule=rule
        ).values()
    moved = stepping.advance(equation, x=current["x"], step_inputs=step_inputs, control=control)
    transport = {"staying": path["adjoint"], "x": moved["x"]}
    if jumping:
        transport |= model_eval.select_keys(current, "rate")
        transport = adjoint_jumps.apply_jumps(
            equation,
            current=adjoint_jumps.select_draws(current),
            jumping=jumping,
            rule=rule,
            **transport,
        )
    end_evaluation = model_eval.evaluate_all(equation, approximant, transport.pop("x"), **read)
    common_names = "u", "source", "rate", "control", "draw_bias"
    # For log u, a path terminates outside the training region, where nothing would confine it.
    end_names = ["margin", *["inside"] * equation.is_logarithm]
    following = model_eval.select_keys(
        end_evaluation, *common_names, *end_names, *["gradient"] * equation.has_gradient_term
    )
    exits = model_eval.select_keys(moved, *stepping.EXIT_OUTPUTS)
    if has_boundary_layer(equation):
        exits["layer"] = compute_layer_variate(
            equation, approximant, current["x"], step_inputs, read
        )
    results = _accumulate_defect(
        equation,
        current=model_eval.select_keys(
            current, *common_names, "x", "gradient", "curvature", "boundary_jump"
        ),
        following=flux.apply_flux(equation, current, following, moved, step_inputs["times"][0]),
        flow=transport,
        sums=path["sums"],
        control=control,
        exits=exits,
        hessian=hessian,
        likelihood_ratio=likelihood_ratio,
        noise=step_inputs["noise"],
        times=step_inputs["times"],
        rule=rule,
        switches=switches,
    )
    if "jump_rounds" in moved:
        results["jump_rounds"] = moved["jump_rounds"]
    if "log_ratio" in moved:
        results["log_ratio"] = path["log_ratio"] + moved["log_ratio"]
    if jumping:
        results |= adjoint_jumps.compute_flux_sums(
            equation, current=adjoint_jumps.select_draws(end_evaluation), adjoint=results["adjoint"]
        )
    return end_evaluation | results


@block
def _correct_control(
    equation: Equation, control: Tensor, displacement: Tensor, rule: Tensor
) -> Tensors:
    """Return `control` plus the `displacement` that the previous step omitted, per unit time.

    The trapezoidal rule counts the control's change over a step for half of that step, but the path
    used the initial value. Without this correction, the error in the model's gradient enters in
    first order.
    """
    return {"control": control + displacement / tf.cast(rule[0], equation.dtype)}


@block
def _accumulate_defect(
    equation: Equation,
    current: Tensors,
    following: Tensors,
    flow: Tensors,
    sums: Tensor,
    noise: Tensor,
    times: Tensor,
    rule: Tensor,
    switches: Tensor,
    control: Tensor | None = None,
    exits: Tensors | None = None,
    hessian: Tensor | None = None,
    likelihood_ratio: Tensor | None = None,
) -> Tensors:
    """Add a step's defect and control variates to `sums`, and propagate the `adjoint`.

    `arriving` is the adjoint before stopping, and `displacement` the next step's input to
    `_correct_control`.
    """
    h, staying, multiply = rule[0], flow["staying"], tf.math.multiply_no_nan
    log_link, may_stop = tf.unstack(switches, 2)
    step_terms = scheme.compute_defect(current, following, control, rule)
    if exits:
        step_terms["defect"] = scheme.compute_exit_defect(
            equation, step_terms["defect"], current, exits, control, times[0, 0], rule
        )
        step_terms["growth"] = multiply(
            step_terms.get("growth", tf.ones_like(staying)), exits["survival"]
        )
        if "landing" in flow:
            flow = flow | {"landing": flow["landing"] * (exits["survival"] + exits["elapsed"])}
    increment = tf.reduce_sum(noise, 0) if equation.needs_substeps else noise
    first_order, squares = scheme.compute_variates(equation, current, times[0, 0], h, increment)
    second_order = h * tf.reduce_sum(scheme.to_float64(current["curvature"]) * squares, 1)
    if hessian is not None:
        second_order += mean_curvature.compute_variate(hessian, increment, h)
    if exits:
        unused = scheme.compute_post_exit_variates(
            equation, current, exits, times[0, 0], h, increment
        )
        step_terms["defect"] += h * tf.reduce_sum(
            scheme.to_float64(current["curvature"]) * unused, 1
        )
        if "layer" in exits:
            second_order += scheme.to_float64(current["boundary_jump"] * exits["layer"])
    if equation.source.terms or equation.feedback:
        # For log u, the exponential's third-order term is known too, and is odd in the noise.
        u = scheme.to_float64(current["u"])
        third_order = first_order * (
            second_order - tf.square(tf.math.divide_no_nan(first_order, u)) / 3
        )
        second_order = tf.where(log_link > 0, second_order * u + third_order, second_order)
    if likelihood_ratio is not None:
        second_order = scheme.to_float64(current["u"]) * (1 - 1 / likelihood_ratio)
    if "flux_variate" in following:
        first_order += following["flux_variate"]
    zeros = tf.zeros_like(first_order)
    bias = (
        h / 2 * (current["draw_bias"] + following["draw_bias"]) if "draw_bias" in current else zeros
    )
    unresolved = (
        step_terms["unresolved"] * tf.abs(scheme.to_float64(following["u"]))
        if "unresolved" in step_terms
        else zeros
    )
    terms = tf.stack([step_terms["defect"], first_order, second_order, bias, unresolved, zeros], 1)
    adjoint = multiply(step_terms["growth"], staying) if "growth" in step_terms else staying
    if "landing" in flow:
        adjoint += flow["landing"]
    weight = multiply(flow["gain"], staying) if "gain" in flow else staying
    results = {"sums": sums + multiply(terms, tf.expand_dims(weight, 1)), "arriving": adjoint}
    if "margin" in following:
        adjoint = multiply(adjoint, 1 - may_stop * tf.cast(following["margin"] < 0, tf.float64))
    if "inside" in following:
        adjoint = multiply(adjoint, tf.cast(following["inside"], tf.float64))
    if "control" in current:
        duration = tf.cast(h / 2, equation.dtype) * tf.cast(staying != 0, equation.dtype)
        results["displacement"] = multiply(
            following["control"] - current["control"], tf.expand_dims(duration, 1)
        )
    return results | {"adjoint": adjoint}


def _initialise_paths(engine: Engine, start: dict[str, Shards], noise: Noise) -> dict[str, Any]:
    """Return the initial tensors that `step_residual` carries as `path`."""
    map_shards, x = engine.replicas.map_shards, start["x"]
    carry = {
        "adjoint": map_shards(lambda part: tf.ones(len(part), tf.float64), x),
        "sums": map_shards(lambda part: tf.zeros([len(part), COLUMN_COUNT], tf.float64), x),
    }
    if "control" in start:
        carry["displacement"] = map_shards(tf.zeros_like, x)
    if noise.boosted:
        carry["log_ratio"] = map_shards(tf.zeros_like, start["u"])
    return carry


def compute_path_weights(engine: Engine, path: dict[str, Any], noise: Noise) -> Shards | None:
    """Return the likelihood ratios of the increments and jumps so far, or None if all are 1."""
    if not noise.boosted:
        return noise.weight
    return _multiply_shards(
        engine, engine.replicas.map_shards(compute_jump_weight, path["log_ratio"]), noise.weight
    )


def _multiply_shards(engine: Engine, rows: Shards, factor: Shards | None) -> Shards:
    return engine.replicas.map_shards(tf.multiply, rows, factor) if factor else rows


def _replace_defects(sums: Tensor, integral: Tensor) -> Tensor:
    """Return `sums` with `integral` for the defects, and without their control variates."""
    is_draw_bias, is_defect = np.eye(COLUMN_COUNT)[[DRAW_BIAS, DEFECT]]
    return tf.math.multiply_no_nan(sums, is_draw_bias) + integral[:, None] * is_defect


def _apply_weights(sums: Tensor, weight: Tensor) -> Tensor:
    """Multiply `sums` by the importance `weight`, and fill the `WEIGHT` columns."""
    weight = weight[:, None]
    is_discarded = (weight < NEGLIGIBLE_WEIGHT) & ~tf.math.is_finite(sums)
    is_weight = np.float64(np.arange(sums.shape[1]) % COLUMN_COUNT == WEIGHT)
    return weight * tf.where(is_discarded, np.float64(0), sums) + (weight - 1) * is_weight
