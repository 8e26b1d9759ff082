"""Solve the nonlinear equation on a grid along one line, as if u were constant across it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.special import exprel

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.components import get_component_index
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import make_pilot_grid
from highdim_tf._model.approximant import Approximant
from highdim_tf._pilot.pilot_paths import run_on_host
from highdim_tf._simulation import events, model_eval, stepping
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards

# The step times the fastest rate, the limits on the steps and on the points of each side, and the
# points per standard deviation of one step.
STEP_TIMES_RATE, STEP_COUNTS, POINT_COUNTS, POINT_DENSITY = 0.25, (16, 512), (64, 4096), 4
LINE_ELEMENTS = 2**18
# The three-point Gauss-Hermite rule for one step's noise.
NOISE_NODES, NOISE_WEIGHTS = np.array([-(3**0.5), 0, 3**0.5]), np.array([1, 4, 1]) / 6
# Draws of y per point, and samples of a step's jumps per node of that rule.
DRAW_COUNT = 8


class LineInterpolant(Approximant):
    """Interpolates `weights["table"]`, `[variant, component, point]`, in place of a model.

    A state's position in it is `(x - origin) . normal`, and row i reads `variants[i]`. Unless
    `is_local`, draws of y read variant 0.
    """

    def __init__(self) -> None:
        self.fingerprint = "line"

    def evaluate(
        self, weights: Tensors, x: Tensor, when: Tensor, gradient: bool = False
    ) -> Tensors:
        table, variants = weights["table"], weights["variants"]
        variants = tf.tile(variants, [tf.shape(x)[0] // tf.shape(variants)[0]])
        components = get_component_index(x, tf.shape(table)[1])
        position = tf.reduce_sum((x - weights["origin"]) * weights["normal"], 1)
        last = tf.shape(table)[2] - 1
        left = tf.clip_by_value(tf.cast(position, tf.int32), 0, last - 1)
        fraction = tf.clip_by_value(position - tf.cast(left, x.dtype), 0, 1)

        def interpolate(variants: Tensor) -> Tensor:
            low, high = (
                tf.gather_nd(table, tf.stack([variants, components, left + k], 1)) for k in (0, 1)
            )
            return low + fraction * (high - low)

        inside = tf.fill(tf.shape(variants), weights["is_local"])
        return {"u": interpolate(variants), "g": interpolate(0 * variants), "inside": inside}


def expand_components(equation: Equation, x: Array) -> Array:
    """Return the states `x` once for each component: `[component * row, state_dim]`."""
    states = np.tile(x, (equation.component_count, 1)).astype(equation.dtype)
    if equation.coupling:
        states[:, -1] = np.arange(len(states)) // len(x)
    return states


def linearise_source(
    engine: Engine, s: float, x: Array, u: Array, weights: Arrays, rng: np.random.Generator
) -> Arrays:
    """Return the outputs of `model_eval.evaluate_source`, for a `LineInterpolant` of `weights`."""
    equation, seed = engine.equation, rng.integers(2**31, size=2, dtype=np.int32)
    at: dict[str, Any] = {"when": np.array([s, s, equation.to_time(s, 1)]), "tilt": np.ones(2)}
    if equation.source.terms:
        main_seed = Shards([~seed] * engine.replicas.local_count)
        at |= engine.prepare_main_draws(main_seed, 0) | {
            "seed": seed,
            "draws": np.int32(engine.draws),
        }
    engine.count_functions(len(x), "f", *["h"] * (engine.draws + 1))
    engine.cost.add(draws=x.size * (engine.draws + 1) * len(equation.source.terms))
    weights = {
        name: array.astype(engine.dtype) if array.dtype.kind == "f" else array
        for name, array in weights.items()
    }
    arguments = {"u": u.astype(engine.dtype), "weights": weights, "at": at}
    return run_on_host(engine, model_eval.evaluate_source, x, LineInterpolant(), **arguments)


@dataclass
class LineSolver:
    """A line that follows the path without noise from `start`.

    Attributes:
        tangent: `[state_dim]`: the displacement along it of one standard deviation over the span.
        direction: `[noise_dim]`: the unit Brownian motion that moves along it.
        radius: Its half length, in multiples of `tangent`.
        rate: The fastest rate that its steps must resolve.
    """

    engine: Engine
    rng: np.random.Generator
    start: Array
    tangent: Array
    direction: Array
    radius: float
    rate: float

    def __post_init__(self) -> None:
        self.engine = self.engine.with_sampling(DRAW_COUNT, None)
        equation = self.equation = self.engine.equation
        step_count = int(np.clip(self.rate * equation.horizon / STEP_TIMES_RATE, *STEP_COUNTS))
        self.nodes = make_pilot_grid(equation, step_count)
        self.normal = self.tangent / (self.tangent @ self.tangent + 1e-300)
        width = equation.state_dim * equation.component_count
        width *= DRAW_COUNT if equation.source.terms or equation.jump_process else 1
        half_count = min(POINT_DENSITY * self.radius * step_count**0.5, LINE_ELEMENTS / width)
        self.offsets = self.radius * np.linspace(
            -1, 1, 2 * int(np.clip(half_count, *POINT_COUNTS)) + 1
        )

    def solve(self, sampled_radius: float) -> Array:
        """Return u at s = 0, `[variant, component, point]`.

        Variant 1 lacks the data that lie beyond `sampled_radius`.
        """
        engine, offsets, nodes = self.engine, self.offsets, self.nodes
        # The line's centre at each node, before and after the events there.
        arrivals, departures = [self.start], []
        for index, s in enumerate(nodes):
            departures.append(self._apply_event_moves(arrivals[-1][None], s)[0])
            if index + 1 < len(nodes):
                times = engine.get_step_times(s, nodes[index + 1])
                arrivals += [
                    run_on_host(engine, _move_freely, departures[-1][None], times=times)["x"][0]
                ]
        g = run_on_host(engine, model_eval.evaluate_g, self._build_states(departures[-1]))["u"]
        u = np.tile(finite_or_zero(g).reshape(-1, len(offsets)), (2, 1, 1)).astype(np.float64)
        for index in reversed(range(len(nodes))):
            if index + 1 < len(nodes):
                sampled = offsets.clip(-sampled_radius, sampled_radius)
                u[1] = [np.interp(sampled, offsets, each) for each in u[1]]
                u = self._diffuse(u, index, departures[index], arrivals[index + 1])
                u = self._react(u, index, departures[index])
            u = self._apply_dates(u, nodes[index], arrivals[index], departures[index])
        return u

    def _build_states(self, centre: Array, copies: int = 1) -> Array:
        """Return the line through `centre`: `[copy * component * point, state_dim]`."""
        states = expand_components(self.equation, centre + self.offsets[:, None] * self.tangent)
        return np.tile(self.equation.confine(states), (copies, 1))

    def _interpolate(self, u: Array, x: Array, centre: Array) -> Array:
        """Return `u` at `x`, which has the layout of `_build_states`: `[variant, row]`."""
        positions = finite_or_zero((x - centre) @ self.normal).reshape(-1, *u.shape[1:])
        values = [
            [np.interp(positions[:, k], self.offsets, each) for k, each in enumerate(variant)]
            for variant in u
        ]
        return np.swapaxes(values, 1, 2).reshape(len(u), -1)

    def _diffuse(self, u: Array, index: int, start: Array, end: Array) -> Array:
        """Return the expectation of `u` over step `index`, in which the centre moves to `end`."""
        engine, span = self.engine, self.nodes[index : index + 2]
        sample_count = DRAW_COUNT if self.equation.jump_process else 1
        x = self._build_states(start, sample_count * len(NOISE_NODES))
        increments = np.repeat(NOISE_NODES, len(x) // len(NOISE_NODES)) * np.ptp(span) ** 0.5
        moved = run_on_host(
            engine,
            _move_with_noise,
            x,
            noise=np.outer(increments, self.direction).astype(engine.dtype),
            times=engine.get_step_times(*span),
            seed=self.rng.integers(2**31, size=2, dtype=np.int32),
        )
        engine.count_functions(len(x), "step", "jump")
        values = self._interpolate(u, moved["x"], end)
        values = moved.get("exit_payoff", 0) + moved.get("survival", 1) * values
        means = values.reshape(len(u), len(NOISE_NODES), sample_count, -1).mean(2)
        return np.reshape(NOISE_WEIGHTS @ means, u.shape)

    def _react(self, u: Array, index: int, centre: Array) -> Array:
        """Return `u` after a step of du/dt = F, by the exponential trapezoidal rule."""
        (s, end), x = self.nodes[index : index + 2], self._build_states(centre, len(u))
        weights = {
            "variants": np.repeat(np.arange(len(u), dtype=np.int32), u[0].size),
            "origin": centre - self.radius * self.tangent,
            "normal": self.normal / (self.offsets[1] - self.offsets[0]),
            # Training covers the draws of a sampler that is not shifted, however distant they are.
            "is_local": np.array(any(term.shifted for term in self.equation.source.terms)),
        }

        def evaluate(u: Array) -> list[Array]:
            terms = linearise_source(self.engine, s, x, u.ravel(), weights | {"table": u}, self.rng)
            return [np.resize(terms.get(name, 0.0), u.shape) for name in ("source", "rate")]

        source, rate = evaluate(u)
        duration = (end - s) * exprel((end - s) * rate)
        change = duration * source
        if self.equation.source.nonlocal_count:
            # Without non-local terms `rate` is the whole Jacobian, and one stage has second order.
            change += duration / 2 * (evaluate(u + change)[0] - source - rate * change)
        return np.asarray(u + change)

    def _apply_event_moves(self, x: Array, s: float) -> Array:
        date = self.engine.get_event_inputs(s)
        return run_on_host(self.engine, events.apply_moves, x, **date)["x"] if date else x

    def _apply_dates(self, u: Array, s: float, arrival: Array, departure: Array) -> Array:
        """Return `u` before the events and the stopping at `s`, which move the centre."""
        engine, equation = self.engine, self.equation
        if date := engine.get_event_inputs(s):
            x = self._build_states(arrival)
            after = self._interpolate(u, self._apply_event_moves(x, s), departure)
            before = [
                run_on_host(engine, events.apply_values, x, u=each, **date)["u"]
                for each in after.astype(engine.dtype)
            ]
            u = np.reshape(before, u.shape).astype(np.float64)
        if equation.obstacle and equation.may_stop(s):
            inputs = {"t": equation.to_time(s), "x": self._build_states(arrival)}
            u = np.maximum(u, np.reshape(equation.obstacle.traced("value", **inputs), u.shape[1:]))
        return u


def _move_freely(equation: Equation, x: Tensor, times: Tensor) -> Tensors:
    """Return `x` after a step without noise and without a Dirichlet boundary."""
    t, t_end, step, _ = tf.unstack(times, 4)
    noise = tf.zeros([tf.shape(x)[0], equation.diffusion.noise_dim], x.dtype)
    return {"x": equation.confine(equation.step(t, t_end, step, x, noise))}


def _move_with_noise(
    equation: Equation, x: Tensor, noise: Tensor, times: Tensor, seed: Tensor
) -> Tensors:
    moved = stepping.take_single_step(equation, x, noise, times)
    if equation.jump_process:
        moved["x"] = equation.jump_process(times[0], times[2], moved["x"], seed)[0]
    return model_eval.select_keys(moved, "x", "exit_payoff", "survival")
