"""Simulate and store the paths on which a model is trained."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array
from highdim_tf._equation.grid import subdivide_grid
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.guided_pilot import draw_pool_indices
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._pilot.policy_pilot import StationaryPolicy
from highdim_tf._pilot.trajectories import ControlTrajectories
from highdim_tf._simulation import kernels
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.noise import Noise
from highdim_tf._simulation.paths import Accumulator, PathState, evaluate_control, simulate_paths
from highdim_tf._simulation.replicas import Shards

# The restart probability per step of short-lived exploration paths. The others restart about twice.
FAST_RESTART_PROBABILITY = 0.8


@dataclass
class StepStart:
    """The states and control at the start of a step, and the seed of its noise."""

    x: Shards
    control: Shards | None
    seed: int


class TrainingPaths(Accumulator[None]):
    """Main paths run from x0 to g. Exploration paths restart from `pool`, to widen the region.

    With a `guide`, paths follow the drift that its gradient term implies. That control takes as
    much memory as the states, so it is stored only if `keeps_controls`.
    """

    def __init__(
        self,
        engine: Engine,
        model: ValueFunction,
        count: int,
        rng: np.random.Generator,
        guide: ValueFunction | ControlTrajectories | StationaryPolicy | None,
        pool: Array | None,
        keeps_controls: bool = False,
        pilot: PilotRun | None = None,
    ) -> None:
        self.engine, self.nodes = engine, model.nodes
        self.substeps = engine.equation.substeps
        self.rng, self.guide, self.pilot = rng, guide, pilot
        self.keeps_controls = keeps_controls
        self.pool = None if pool is None else tf.constant(pool)
        x = engine.sample_starts(count, rng, model.feature_count)
        self.is_main = (np.arange(x.size) % 2 == 0) | (pool is None)
        self.main = engine.replicas.map_shards(tf.identity, x.shard_like(self.is_main, np.float64))
        model.diagnostics.explored = pool is not None
        self.step_starts: list[StepStart] = []
        # Only the starts of steps are stored, so the last step is not taken.
        simulate_paths(engine, self.nodes[:-1], x, rng, self)

    def advance(self, state: PathState) -> None:
        control = self._record_departure(state)
        state.advance(control, self.sample_noise(state.index))

    def finalize(self, state: PathState) -> None:
        self._record_departure(state)

    def _record_departure(self, state: PathState) -> Shards | None:
        """Restart exploration paths, store the start of the next step, and return its control."""
        engine, rng, x, index = self.engine, self.rng, state.x, len(self.step_starts)
        s, slow_turnover = self.nodes[index], min(2 / (len(self.nodes) - 1), 0.5)
        turnover = np.where(np.arange(x.size) % 4 == 1, FAST_RESTART_PROBABILITY, slow_turnover)
        restarts = ~self.is_main & (rng.random(x.size) < (turnover if index else 1))
        if self.pool is not None:
            indices = draw_pool_indices(self.pilot, len(self.pool), s, x.size, rng)
            pool_index = x.shard_like(np.where(restarts, indices, -1), np.int32)
            x = state.x = engine.run(kernels.restart_paths, x=x, pool=self.pool, index=pool_index)[
                "x"
            ]
        if isinstance(self.guide, ControlTrajectories | StationaryPolicy):
            control = self.guide.get_control(s, x)
        else:
            control = evaluate_control(engine, self.guide, s, x, rng)
        stored_control = control if self.keeps_controls else None
        self.step_starts.append(StepStart(x, stored_control, int(rng.integers(2**63))))
        return control

    def sample_noise(self, n: int) -> Noise:
        """Regenerate the noise of step `n` from its seed, which is cheaper than storing it."""
        start = self.step_starts[n]
        fine_grid = subdivide_grid(self.nodes[n : n + 2], self.substeps)
        return self.engine.sample_noise(start.x, fine_grid, np.random.default_rng(start.seed))

    def simulate_step(self, n: int, noise: Noise, control: Shards | None) -> Shards:
        """Return the states after step `n` and the events at its end."""
        start = self.step_starts[n]
        return self.engine.advance(start.x, noise, (0, self.substeps), self.substeps, control)
