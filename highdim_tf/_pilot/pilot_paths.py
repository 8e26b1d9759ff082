"""Pilot paths, which show where the process goes before any model exists."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from highdim_tf._core.types import Array, Arrays
from highdim_tf._equation.grid import subdivide_grid
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.noise import Noise, PathProposal
from highdim_tf._simulation.paths import Accumulator, PathState, simulate_paths
from highdim_tf._simulation.replicas import Shards

SNAPSHOT_COUNT = 8
Drift = Callable[[float, Shards], Shards | None]


@dataclass
class PilotPaths:
    """Pilot paths at some of the nodes: `points` is `[snapshot, path, state_dim]`."""

    points: Array
    times: Array
    # Each step's start and noise, if the dynamics can rotate the directions along which u varies.
    steps: list[tuple[Shards, Noise]]
    end: Shards
    payoff: Array
    payoff_gradient: Shards

    @property
    def visited_points(self) -> Array:
        """The states of all snapshots after the first, `[row, state_dim]`."""
        return self.points[1:].reshape(-1, self.points.shape[-1])


def run_on_host(engine: Engine, kernel: Any, x: Array, *approximant: Any, **inputs: Any) -> Arrays:
    """Run `kernel` on the same rows `x` on every device, and return the first one's outputs."""
    rows = Shards([np.asarray(x, engine.dtype)] * engine.replicas.local_count)
    outputs = engine.run(kernel, *approximant, x=rows, **inputs)
    return {name: np.array(parts[0]) for name, parts in outputs.items()}


def simulate_pilot_paths(
    engine: Engine,
    nodes: Array,
    count: int,
    rng: np.random.Generator,
    drift: Drift | None = None,
    feature_count: int = 0,
    proposal: PathProposal | None = None,
    from_x0: bool = False,
) -> PilotPaths:
    """Simulate about `count` paths, with `drift` added to the equation's own.

    `feature_count` is the width of any model that `drift` evaluates, which limits the shard size.
    """
    equation = engine.equation
    depends_on_x = any("x" in coefficient.names for coefficient in equation.diffusion.coefficients)
    rotates_gradients = bool(equation.problem.process or depends_on_x) and equation.dim > 2
    x = engine.sample_starts(count, rng, feature_count)
    x = engine.tile_x0(len(x), len(x[0])) if from_x0 else x
    # A proposal changes the increments of the whole path at once.
    fine_grid = subdivide_grid(nodes, equation.substeps)
    noise_source = engine.sample_noise(x, fine_grid, rng, proposal=proposal) if proposal else rng
    recorder = _SnapshotRecorder(drift, rotates_gradients and not proposal)
    return simulate_paths(engine, nodes, x, noise_source, recorder)


@dataclass
class _SnapshotRecorder(Accumulator[PilotPaths]):
    drift: Drift | None
    stores_steps: bool

    def init(self, state: PathState) -> None:
        positions = np.linspace(0, len(state.nodes) - 1, SNAPSHOT_COUNT + 1)
        self.node_indices = np.unique(positions.round().astype(int))
        self.snapshots: list[Array] = []
        self.steps: list[tuple[Shards, Noise]] = []

    def advance(self, state: PathState) -> None:
        if state.index in self.node_indices:
            self.snapshots.append(state.x.numpy())
        noise = state.draw_noise()
        if self.stores_steps:
            self.steps.append((state.x, noise))
        state.advance(self.drift(state.start_time, state.x) if self.drift else None, noise)

    def finalize(self, state: PathState) -> PilotPaths:
        points, g = np.stack([*self.snapshots, state.x.numpy()]), state.engine.evaluate_g(state.x)
        times = state.nodes[self.node_indices]
        return PilotPaths(points, times, self.steps, state.x, g["u"].values(), g["gradient"])
