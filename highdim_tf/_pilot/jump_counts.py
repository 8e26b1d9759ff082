"""Find answers that need more jumps than a typical path has, and a rate that samples them."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from highdim_tf._core.errors import DomainError
from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import subdivide_grid
from highdim_tf._simulation import model_eval
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.noise import PathProposal, compute_jump_weight
from highdim_tf._simulation.paths import PathState, PayoffAccumulator, simulate_paths
from highdim_tf._simulation.replicas import Shards

# Extra jumps per path, in standard deviations of the usual count. The last are tried only while no
# path has changed the payoff.
EXTRA_COUNTS, FURTHER_COUNTS = (2.5, 7.0), (20.0, 50.0)
# With more jumps per path than this, trials would cost as much as the solve.
MAX_EXPECTED_COUNT = 30
# A rate is used if it divides the payoff's second moment by at least this factor.
MIN_GAIN = 3.0


class JumpTrial(NamedTuple):
    """Moments of the payoff's distance from its median, with `extra_rate` on half of the paths."""

    extra_rate: float
    mean: float = 0.0
    # The second moments of the weighted distance, and of the distance under the true rate.
    second_moment: float = 0.0
    plain_second_moment: float = 0.0


def choose_extra_rate(
    engine: Engine, nodes: Array, expected_count: float, path_count: int, rng: np.random.Generator
) -> tuple[float, bool]:
    """Return the rate to add to the jumps, or 0, and whether any trial's payoffs varied."""
    if expected_count > MAX_EXPECTED_COUNT:
        return 0.0, False
    unit = max(expected_count, 1) ** 0.5 / engine.equation.horizon
    trials: list[JumpTrial] = []
    for count in (*EXTRA_COUNTS, *FURTHER_COUNTS):
        if count in FURTHER_COUNTS and any(trial.mean for trial in trials):
            break
        try:
            trials.append(_run_trial(engine, nodes, count * unit, path_count, rng))
        except DomainError:
            # Extra jumps led to states that true paths do not reach.
            break
    if not (max_mean := max((trial.mean for trial in trials), default=0)):
        return 0.0, False
    best = min(
        (trial for trial in trials if trial.mean >= max_mean / 2),
        key=lambda trial: trial.second_moment / trial.mean**2,
    )
    gain = max(trial.plain_second_moment for trial in trials) / best.second_moment
    return best.extra_rate * (gain >= MIN_GAIN), True


def _run_trial(
    engine: Engine, nodes: Array, extra_rate: float, path_count: int, rng: np.random.Generator
) -> JumpTrial:
    x = engine.tile_x0(*engine.plan_shards(path_count))
    fine_grid = subdivide_grid(nodes, engine.equation.substeps)
    proposal = PathProposal(np.eye(1), np.ones(1), np.zeros(0), np.zeros(0), extra_rate)
    noise = engine.sample_noise(x, fine_grid, rng, proposal=proposal)
    _, payoff, log_ratio = simulate_paths(engine, nodes, x, noise, _TermAccumulator())
    payoff = finite_or_zero(payoff)
    assert noise.boosted
    distance = np.abs(payoff - np.median(payoff[~noise.boosted.numpy()]))
    weighted = np.asarray(compute_jump_weight(log_ratio)) * distance
    moments = np.mean([weighted, weighted**2, weighted * distance], 1)
    return JumpTrial(extra_rate, *engine.replicas.average_workers(moments))


class _TermAccumulator(PayoffAccumulator):
    """Adds f, the obstacle and the events at u = g; any may be large only after many jumps."""

    def update(self, state: PathState) -> None:
        super().update(state)
        engine, equation = state.engine, state.engine.equation
        t = equation.to_time(state.end_time, -1)
        if equation.source.f and "x" in equation.source.f.names:
            engine.count_functions(state.x.size, "g", "f")
            self._add(state.step_size, engine.run(_evaluate_f, x=state.x, t=t)["f"])
        if equation.obstacle and not equation.is_switching:
            engine.count_functions(state.x.size, "g", "obstacle")
            excess = engine.run(_evaluate_obstacle_excess, x=state.x, t=t)["excess"]
            self._add(state.step_size / equation.horizon, excess)

    def apply_events(self, state: PathState, node_index: int) -> None:
        engine, s, before = state.engine, state.nodes[node_index], state.x
        super().apply_events(state, node_index)
        if engine.get_event_inputs(s):
            g = engine.evaluate_g(state.x)["u"]
            self._add(1, engine.apply_event_values(before, s, g)["u"])
            self._add(-1, g)

    def _add(self, factor: float, values: Shards) -> None:
        self.payoff += factor * self.survival * finite_or_zero(values.values())


def _evaluate_obstacle_excess(equation: Equation, x: Tensor, t: Tensor) -> Tensors:
    assert equation.obstacle
    (obstacle,), (g,) = equation.obstacle.traced("value", t=t, x=x), equation.g.traced("value", x=x)
    return {"excess": tf.nn.relu(obstacle - g)}


def _evaluate_f(equation: Equation, x: Tensor, t: Tensor) -> Tensors:
    """Return `f`, with g in place of u and of the named integrals."""
    assert equation.source.f
    g, gradient = model_eval.evaluate_g(equation, x=x).values()
    integrals = dict.fromkeys(equation.source.keys, g)
    return {"f": equation.source.f.traced("value", t=t, x=x, u=g, grad_u=gradient, **integrals)[0]}
