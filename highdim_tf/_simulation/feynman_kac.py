"""The Feynman-Kac payoff of each path, for an equation that is affine in u. It needs no model."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._simulation import conditioning, events, flux, model_eval, scheme, stepping
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.martingale_variate import (
    VARIATE_NAMES,
    MartingaleVariate,
    update_variates,
)
from highdim_tf._simulation.noise import Noise
from highdim_tf._simulation.paths import Accumulator, PathState, simulate_paths
from highdim_tf._simulation.replicas import Shards

# Operations, and passes over one element per path, in a step apart from `stepping.advance`.
STEP_OPERATIONS, STEP_PASSES = 60, 12


def simulate_payoffs(
    engine: Engine,
    nodes: Array,
    x: Shards,
    noise: Noise,
    control_variate: MartingaleVariate | None,
    xla: bool,
    passive: Arrays | None = None,
) -> dict[str, Shards]:
    """Return each path's discounted payoff `u`, and the `unresolved` fraction of its discount.

    Also return the zero-mean `VARIATE_NAMES` of `control_variate`, and any `log_ratio` of the
    jumps. With a `passive` coordinate, `u` is the conditional expectation over that coordinate's
    own noise.
    """
    return simulate_paths(
        engine, nodes, x, noise, _DiscountedPayoff(control_variate, xla, passive), 1
    )


@dataclass
class _DiscountedPayoff(Accumulator[dict[str, Shards]]):
    control_variate: MartingaleVariate | None
    xla: bool
    passive: Arrays | None

    def init(self, state: PathState) -> None:
        map_shards, x = state.engine.replicas.map_shards, state.x
        ones = map_shards(lambda shard: tf.ones(len(shard), tf.float64), x)
        zeros = map_shards(tf.zeros_like, ones)
        self.carry = {"x": x, "discount": ones} | dict.fromkeys(
            ("u", "unresolved", *VARIATE_NAMES), zeros
        )
        if state.draw_noise().boosted:
            self.carry["log_ratio"] = zeros
        if self.passive:
            zeros = map_shards(lambda shard: tf.zeros_like(shard[:, 0]), x)
            self.carry |= {"variance": zeros, "left_out": zeros}

    def advance(self, state: PathState) -> None:
        engine, x, work_before = state.engine, state.x, state.engine.work
        time_left = state.nodes[-1] - (state.start_time + state.end_time) / 2
        self.carry = engine.run(
            _step,
            path=self.carry,
            step_inputs=state.build_step_inputs(),
            rule=scheme.make_rule(state.step_size, 2),
            held=self.control_variate
            and self.control_variate.get_kernel_inputs(time_left, engine.dtype),
            passive=self.passive,
            xla=self.xla,
        )
        state.x = self.carry["x"]
        engine.count_functions(2 * x.size, "f")
        engine.cost.add(operations=len(x) * STEP_OPERATIONS, elements=x.size * STEP_PASSES)
        if self.xla and not engine.kernels.equation.is_xla_unsupported:
            engine.cost.count_as_fused(work_before)

    def update(self, state: PathState) -> None:
        if self.passive:
            past_nodes = state.nodes[: state.index + 2]
            conditioning.check_passive(state.engine, self.carry, past_nodes, self.passive)

    def apply_events(self, state: PathState, node_index: int) -> None:
        if arguments := state.engine.get_event_inputs(state.nodes[node_index]):
            self.carry |= state.engine.run(_apply_events, path=self.carry, **arguments)
            state.x = self.carry["x"]

    def finalize(self, state: PathState) -> dict[str, Shards]:
        engine, carry, row_count = state.engine, self.carry, state.x.size
        if not self.passive:
            engine.count_functions(row_count, "g")
            return carry | engine.run(
                _add_final_payoff, path=carry, t=engine.equation.to_time(state.nodes[-1])
            )
        engine.count_functions(row_count * conditioning.QUADRATURE_POINTS, "g")
        engine.cost.add(elements=row_count * conditioning.QUADRATURE_POINTS * STEP_PASSES)
        root_span = np.sqrt(np.ptp(state.nodes)).astype(engine.dtype)
        return carry | engine.run(
            _add_expected_payoff, path=carry, root=root_span, passive=self.passive
        )


def _evaluate_source(equation: Equation, t: Tensor, x: Tensor) -> Tensors:
    """Return the inputs of `scheme.compute_defect` at u = 0."""
    inputs = {"t": t, "x": x, "u": tf.zeros_like(x[:, 0])}
    outputs = model_eval.select_keys(inputs, "u")
    if not equation.source.is_zero:
        outputs["source"] = equation.source.evaluate(inputs, [])
        if derivatives := equation.source.differentiate(inputs, [], ("u",)):
            outputs["rate"] = derivatives["u"]
    return outputs


def _step(
    equation: Equation,
    path: Tensors,
    step_inputs: Tensors,
    rule: Tensor,
    held: Tensors | None = None,
    passive: Tensors | None = None,
) -> Tensors:
    """Return `path` after one step. `held` comes from `MartingaleVariate.get_kernel_inputs`."""
    multiply, discount, times = tf.math.multiply_no_nan, path["discount"], step_inputs["times"][0]
    noise = tf.reshape(step_inputs["noise"], [-1, equation.diffusion.noise_dim])
    if passive:
        noise, own_increment = conditioning.split_passive_noise(equation, noise, passive)
    if equation.jump_process:
        moved = stepping.advance(equation, x=path["x"], step_inputs=step_inputs)
    else:
        moved = stepping.take_single_step(equation, path["x"], noise, times)
    step_start = _evaluate_source(equation, times[0], path["x"])
    step_end = _evaluate_source(equation, times[1], moved["x"])
    step_end = flux.apply_flux(equation, path | step_start, step_end, moved, times)
    step_terms = scheme.compute_defect(step_start, step_end, None, rule)
    reward, growth = step_terms["defect"], step_terms.get("growth", tf.ones_like(discount))
    if equation.dirichlet:
        reward = scheme.compute_stopped_defect(reward, step_start, moved, None, rule)
        growth = multiply(growth, moved["survival"])
    results = path | model_eval.select_keys(moved, "x", "jump_rounds")
    results |= {"u": path["u"] + multiply(reward, discount), "discount": multiply(growth, discount)}
    if held is not None:
        # These are the step's own arguments, so XLA computes the common terms only once.
        t, t_end, h, sign = tf.unstack(times, 4)
        innovations = equation.diffusion.compute_innovations(t, t_end, h, path["x"], sign * noise)
        # Without its own noise, a passive coordinate lags behind its mean.
        lag = tf.exp(passive["in_logs"] * path["variance"] / 2) if passive else 1
        results |= update_variates(equation, path, innovations, held, lag)
    if passive:
        middle = (times[0] + times[1]) / 2, (path["x"] + moved["x"]) / 2
        results["variance"] += times[2] * conditioning.compute_passive_variance(
            equation, *middle, passive
        )
        results["left_out"] += own_increment
    if "unresolved" in step_terms:
        results["unresolved"] += multiply(step_terms["unresolved"], discount)
    if "log_ratio" in moved:
        results["log_ratio"] += scheme.to_float64(moved["log_ratio"])
    return results


def _apply_events(equation: Equation, path: Tensors, t: Tensor, acts: Tensor) -> Tensors:
    """Return the state, the accumulated `u` and the `discount` after a date's events."""
    x, multiply = path["x"], tf.math.multiply_no_nan
    affine_terms = events.apply_values(equation, x, t, acts, tf.zeros_like(x[:, 0]))
    return events.apply_moves(equation, x, t, acts) | {
        "u": path["u"] + multiply(scheme.to_float64(affine_terms["u"]), path["discount"]),
        "discount": multiply(affine_terms["slope"], path["discount"]),
    }


def _add_expected_payoff(
    equation: Equation, path: Tensors, root: Tensor, passive: Tensors
) -> Tensors:
    """Add the discounted conditional expectation of g. `root` is the square root of the span."""
    g = conditioning.integrate_g(
        equation, path["x"], path["variance"], path["left_out"] / root, passive
    )
    return {"u": path["u"] + g * path["discount"]}


def _add_final_payoff(equation: Equation, path: Tensors, t: Tensor) -> Tensors:
    """Add the discounted g, or the boundary value for a state outside the domain."""
    x = path["x"]
    (g,) = equation.g.traced("value", x=x)
    if boundary := equation.dirichlet:
        g = tf.where(boundary.contains(t, x), g, boundary.evaluate_value(t, x))
    return {"u": path["u"] + tf.math.multiply_no_nan(scheme.to_float64(g), path["discount"])}
