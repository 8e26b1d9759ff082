"""Integrate the characteristics of an equation with a gradient term.

A costate p(s) gives the control b = dF/d(grad u) and the running cost F - b . p. A rollout moves x
forward under that control, and integrates the value and its adjoint backward from g.
"""

from itertools import pairwise

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.components import VALUE, get_slot_roles
from highdim_tf._equation.equation import Equation
from highdim_tf._model.conditions import Events, ValueAndGradient
from highdim_tf._pilot.pilot_paths import run_on_host
from highdim_tf._simulation import model_eval, scheme, stepping
from highdim_tf._simulation.engine import Engine

# The difference step for second derivatives of F, as a fraction of the costate's residual.
DIFFERENCE_STEP = 0.03
# A step is invalid if its value raises step * dF/du by more than this.
MAX_ADDED_GROWTH = 1.0
# The operations and the passes over the state in one step of a rollout, for the work model.
STEP_OPERATIONS, STEP_PASSES = 250, 25
# The additional operations of an exit test, and of one pass of the Hamiltonian's inner search.
EXIT_OPERATIONS, SEARCH_OPERATIONS = 1000, 60


class Rollout:
    """Rollouts on the time grid `nodes`. Every device computes the same rows."""

    def __init__(self, engine: Engine, nodes: Array) -> None:
        self.engine, self.equation, self.nodes = engine, engine.equation, nodes
        self.step_count, equation = len(nodes) - 1, engine.equation
        self.grid = {
            "times": np.array([engine.get_step_times(*ends) for ends in pairwise(nodes)]),
            "dates": equation.to_time(nodes),
            "acts": np.array([equation.get_event_mask(s) for s in nodes], bool),
            "stops": np.array([equation.may_stop(s) for s in nodes], bool),
        }

    def integrate(
        self, starts: Array, costates: Array, noise: Array | None = None, u: Array | None = None
    ) -> Arrays:
        """Integrate `costates`, `[row, step, state_dim]`, from `starts`, `[row, state_dim]`.

        `noise` holds Brownian increments. `u`, `[row, step]`, replaces g as the value in the
        control. The outputs are `states` and `values` by node, and by step `controls`, `adjoints`,
        `residuals` (adjoint minus costate) and `gradients` (of the first value by the costate).
        """
        engine, row_count = self.engine, len(costates)
        if noise is None:
            noise = np.zeros((1, self.step_count, self.equation.diffusion.noise_dim))
        inputs = {"costates": costates, "noise": noise} | ({} if u is None else {"u": u})
        outputs = run_on_host(
            self.engine,
            _integrate,
            np.broadcast_to(starts, (row_count, self.equation.state_dim)),
            grid=self.grid,
            inputs={name: np.asarray(a, engine.dtype).swapaxes(0, 1) for name, a in inputs.items()},
        )
        self._count_work(row_count, self.step_count)
        outputs = {name: array.swapaxes(0, 1) for name, array in outputs.items()}
        survival, growth = outputs.pop("survival"), outputs.pop("growth")
        if self.equation.dirichlet or self.equation.obstacle:
            # A trajectory stays where it exits or stops.
            is_alive = np.cumprod(survival, 1) > 0.5
            indices = np.minimum(np.arange(self.step_count + 1), is_alive.sum(1)[:, None])
            outputs["states"] = np.take_along_axis(outputs["states"], indices[..., None], 1)
        outputs["gradients"][:, 1:] *= np.cumprod(survival * growth, 1)[:, :-1, None]
        return outputs

    def evaluate_source(self, x: Array, costates: Array, u_shift: float = 0) -> Arrays:
        """Return `g`, its `gradient`, and the `source` and `control` at u = g + `u_shift`."""
        dtype, t = self.engine.dtype, self.equation.to_time(0.4 * self.equation.horizon)
        self.engine.count_functions(len(x), "g", "f")
        gradient = np.broadcast_to(costates, x.shape).astype(dtype)
        return run_on_host(
            self.engine,
            _evaluate_source,
            x,
            gradient=gradient,
            t=t,
            u_shift=np.asarray(u_shift, dtype),
        )

    def _count_work(self, row_count: int, step_count: int) -> None:
        equation, point_count = self.equation, row_count * step_count
        operations = STEP_OPERATIONS + EXIT_OPERATIONS * bool(equation.dirichlet)
        operations += SEARCH_OPERATIONS * (
            equation.hamiltonian.passes if equation.hamiltonian else 0
        )
        self.engine.count_functions(point_count, "g", "f", "f", "step", "step")
        self.engine.cost.add(
            operations=step_count * operations,
            elements=STEP_PASSES * point_count * equation.state_dim,
        )


class StraightRollout(Rollout):
    """For a constant costate, where only g depends on t, x or u. It needs no loop to be traced."""

    def integrate(
        self, starts: Array, costates: Array, noise: Array | None = None, u: Array | None = None
    ) -> Arrays:
        engine, horizon, step_count = self.engine, self.equation.horizon, self.step_count
        costate = np.asarray(costates[:, 0], engine.dtype)
        starts = np.broadcast_to(starts, costate.shape).astype(engine.dtype)
        noise = np.zeros((1, 1, self.equation.diffusion.noise_dim)) if noise is None else noise
        terms = self.evaluate_source(starts, costate)
        end = run_on_host(
            self.engine,
            _move,
            starts + horizon * terms["control"],
            noise=np.broadcast_to(noise.sum(1), (len(starts), noise.shape[2])).astype(engine.dtype),
            times=engine.get_step_times(0, horizon),
        )["x"]
        final = self.evaluate_source(end, costate)
        residual = final["gradient"] - costate
        shifted = self.evaluate_source(starts, costate + DIFFERENCE_STEP * residual)["control"]
        cost = terms["source"] - (terms["control"] * costate).sum(1)
        by_step = {
            "controls": terms["control"],
            "residuals": residual,
            "adjoints": final["gradient"],
        }
        by_step["gradients"] = (shifted - terms["control"]) * (
            horizon / step_count / DIFFERENCE_STEP
        )
        fractions = (self.nodes / horizon).astype(engine.dtype)
        return {
            name: np.repeat(array[:, None], step_count, 1) for name, array in by_step.items()
        } | {
            "states": starts[:, None] + fractions[:, None] * (end - starts)[:, None],
            "values": final["g"][:, None] + horizon * (1 - fractions) * cost[:, None],
        }


def _move(equation: Equation, x: Tensor, noise: Tensor, times: Tensor) -> Tensors:
    return {"x": stepping.move_paths(equation, x, noise, times)}


def _linearise_source(equation: Equation, t: Tensor, x: Tensor, u: Tensor, p: Tensor) -> Tensors:
    """Return F as `source` and its derivatives. Additive integrals count as 0, named ones as u.

    Another component of a system differs from u as its g does from the own g.
    """
    source, inputs = equation.source, {"t": t, "x": x, "u": u, "grad_u": p}
    integrals, offset_gradients = [u] * len(source.keys), {}
    for slot in equation.coupling.get_slots(VALUE) if equation.coupling else ():
        role, partner = get_slot_roles(slot)[VALUE], equation.coupling.to_partner_state(x, slot)
        own, other = (model_eval.evaluate_g(equation, x=each) for each in (x, partner))
        inputs[role] = u + other["u"] - own["u"]
        offset_gradients[role] = other["gradient"] - own["gradient"]
    outputs = {"x": tf.zeros_like(x), "u": tf.zeros_like(u), "grad_u": tf.zeros_like(x)}
    outputs |= source.differentiate(inputs, integrals, (*outputs, *offset_gradients))
    for role in sorted(offset_gradients.keys() & outputs.keys()):
        outputs["u"] += outputs[role]
        outputs["x"] += outputs[role][:, None] * offset_gradients[role]
    return outputs | {"source": tf.cast(source.evaluate(inputs, integrals), x.dtype)}


def _evaluate_source(
    equation: Equation, x: Tensor, gradient: Tensor, t: Tensor, u_shift: Tensor
) -> Tensors:
    g, g_gradient = model_eval.evaluate_g(equation, x=x).values()
    terms = _linearise_source(equation, t, x, g + u_shift, gradient)
    exposure = equation.diffusion.apply_sigma_transpose(t, x, gradient[:, : equation.dim])
    outputs = {"g": g, "gradient": g_gradient, "variance": tf.reduce_sum(exposure**2, 1)}
    return outputs | {"source": terms["source"], "control": terms["grad_u"]}


def _integrate(equation: Equation, x: Tensor, grid: Tensors, inputs: Tensors) -> Tensors:
    """The kernel of `Rollout.integrate`. Arrays have the step on their first axis."""
    step_count, state_shape = tf.shape(grid["times"])[0], [None, equation.state_dim]
    events = Events.from_equation(equation) if equation.events else None

    def get_step_inputs(n: Tensor, arrival: Tensor) -> tuple[Tensor, ...]:
        start = (
            events.apply_moves(arrival, grid["dates"][n], grid["acts"][n])[-1]
            if events
            else arrival
        )
        times = tf.ensure_shape(grid["times"][n], [4])
        noise = tf.broadcast_to(inputs["noise"][n], [tf.shape(x)[0], equation.diffusion.noise_dim])
        costate = tf.ensure_shape(inputs["costates"][n], state_shape)
        return tf.ensure_shape(start, state_shape), costate, noise, times

    def step_forward(carry: Tensors, n: Tensor) -> Tensors:
        start, costate, noise, times = get_step_inputs(n, carry["x"])
        u = inputs["u"][n] if "u" in inputs else model_eval.evaluate_g(equation, x=start)["u"]
        terms = _linearise_source(equation, (times[0] + times[1]) / 2, start, u, costate)
        end = stepping.move_paths(equation, start, noise, times, terms["grad_u"])
        outputs = {"x": end, "u": u, "control": terms["grad_u"], "source": terms["source"]}
        return stepping.match_shapes(outputs | {"source_gradient": terms["x"]}, carry)

    vector, scalar = tf.zeros_like(x), tf.zeros_like(x[:, 0])
    first = {"x": x, "u": scalar, "control": vector, "source": scalar, "source_gradient": vector}
    forward = tf.scan(step_forward, tf.range(step_count), first)
    states = tf.concat([x[None], forward.pop("x")], 0)

    def apply_dates(
        n: Tensor, arrival: Tensor, after: ValueAndGradient
    ) -> tuple[ValueAndGradient, Tensor]:
        """Return the value before the events and the stopping at node n, and where it stops."""
        t, stops = grid["dates"][n], tf.zeros_like(scalar, tf.bool)
        if events:
            after = events.call(arrival, t, grid["acts"][n], lambda _: after)
        if obstacle := equation.obstacle:
            reward, *gradient = obstacle.traced(*obstacle.traced.outputs, t=t, x=arrival)
            stops = grid["stops"][n] & (reward > after.u)
            gradient = tf.where(stops[:, None], gradient[0] if gradient else vector, after.gradient)
            after = ValueAndGradient(tf.where(stops, reward, after.u), gradient)
        return after, stops

    def step_backward(carry: Tensors, n: Tensor) -> Tensors:
        arrival = tf.ensure_shape(states[n], state_shape)
        start, costate, noise, times = get_step_inputs(n, arrival)
        stored = {name: tf.stop_gradient(table[n]) for name, table in forward.items()}
        outputs = _step_backward(equation, start, costate, noise, times, stored, carry)
        before, stops = apply_dates(
            n, arrival, ValueAndGradient(outputs["values"], outputs["value_gradient"])
        )
        outputs["survival"] *= 1 - tf.cast(stops, x.dtype)
        return stepping.match_shapes(
            outputs | {"values": before.u, "value_gradient": before.gradient}, carry
        )

    arrival = end = tf.ensure_shape(states[step_count], state_shape)
    if events:
        end = events.apply_moves(arrival, grid["dates"][step_count], grid["acts"][step_count])[-1]
    final, _ = apply_dates(
        step_count, arrival, ValueAndGradient(*model_eval.evaluate_g(equation, x=end).values())
    )
    last = dict.fromkeys(("adjoints", "residuals", "gradients"), vector)
    last |= {"survival": scalar, "growth": scalar}
    last |= stepping.match_shapes(
        {"values": final.u, "value_gradient": final.gradient},
        {"values": scalar, "value_gradient": vector},
    )
    outputs = tf.scan(step_backward, tf.range(step_count), last, reverse=True)
    del outputs["value_gradient"]
    outputs["values"] = tf.concat([outputs["values"], last["values"][None]], 0)
    return {**outputs, "states": states, "controls": forward["control"]}


def _step_backward(
    equation: Equation,
    x: Tensor,
    costate: Tensor,
    noise: Tensor,
    times: Tensor,
    stored: Tensors,
    later: Tensors,
) -> Tensors:
    """Take one exponential Euler step of the value and its adjoint, back from the step's end."""
    t, h, value, adjoint = (
        (times[0] + times[1]) / 2,
        times[2],
        later["values"],
        later["value_gradient"],
    )
    x, control = tf.identity(x), tf.ensure_shape(stored["control"], x.shape)
    u, source, source_gradient = stored["u"], stored["source"], stored["source_gradient"]
    rate, cost = tf.zeros_like(value), source - tf.reduce_sum(control * costate, 1)
    base_control = control
    if "u" in equation.source.names or equation.coupling:
        # Linearised at `value`, a nonlinear F would damp the control's cost only where `value` is
        # large. The step would not be monotone, and the cost would have spurious local minima.
        reaction = _linearise_source(equation, t, x, u, 0 * costate)
        u = value + h * (cost - reaction["source"])
        terms = _linearise_source(equation, t, x, u, costate)
        rate, source_gradient, base_control = terms["u"], terms["x"], terms["grad_u"]
        cost = terms["source"] - tf.reduce_sum(base_control * costate, 1) - rate * u
        # A control so costly that it drives u to a much faster growth would appear as a gain.
        cost = tf.where(
            h * (rate - tf.nn.relu(reaction["u"])) > MAX_ADDED_GROWTH, np.nan * cost, cost
        )
    growth = tf.exp(h * rate)
    duration = h * tf.cast(scheme.compute_phi(scheme.to_float64(h * rate))[0], x.dtype)

    end, boundary_exit = stepping.step_with_exit(equation, x, noise, times, control)
    survival = active = tf.ones_like(value)
    if boundary_exit is not None:
        exit_probability, fraction, boundary_value = (
            tf.cast(each, x.dtype)
            for each in (
                boundary_exit.probability,
                boundary_exit.step_fraction,
                boundary_exit.value,
            )
        )
        survival = 1 - exit_probability
        active = 1 - exit_probability + tf.math.multiply_no_nan(fraction, exit_probability)
        value = tf.math.multiply_no_nan(value, survival) + tf.math.multiply_no_nan(
            boundary_value, exit_probability
        )
    value = growth * value + duration * active * cost
    cotangents = [(growth * survival)[:, None] * zero_non_finite(adjoint), tf.ones_like(value)]
    try:
        by_state, by_control = (
            zero_non_finite(tf.convert_to_tensor(each))
            for each in tf.gradients(
                [end, value][: 1 + (boundary_exit is not None)],
                [x, control],
                cotangents[: 1 + (boundary_exit is not None)],
                stop_gradients=[x, control, cost, growth, duration],
                unconnected_gradients="zero",
            )
        )
    except LookupError:
        # An operation in mu or sigma has no derivative.
        by_state, by_control = cotangents[0], h * cotangents[0]
    weight = (duration * active)[:, None]
    residual = (by_control - weight * costate) / h
    shifted = _linearise_source(equation, t, x, u, costate + DIFFERENCE_STEP * residual)
    response = zero_non_finite(shifted["x"] - source_gradient) / DIFFERENCE_STEP
    return {
        "values": value,
        "value_gradient": by_state + weight * zero_non_finite(source_gradient) + h * response,
        "adjoints": by_control / h,
        "residuals": residual,
        "gradients": h * zero_non_finite(shifted["grad_u"] - base_control) / DIFFERENCE_STEP,
        "survival": survival,
        "growth": growth,
    }
