"""The loop over time steps that all forward simulations on a fixed grid share.

`simulate_paths` owns the grid, the order of steps and events, and polling. `PathState` draws the
increments and takes the step, which counts their work. An `Accumulator` computes the result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._equation.grid import subdivide_grid
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation import flux, stepping
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.noise import Noise
from highdim_tf._simulation.replicas import Shards

# Increments for the whole grid or a refinement of it, or a generator that draws them step by step.
NoiseSource = Noise | np.random.Generator


@dataclass
class PathState:
    """A batch of paths at `x`, `[row, state_dim]`, during step `index` of the grid `nodes`."""

    engine: Engine
    nodes: Array
    x: Shards
    noise_source: NoiseSource
    substep_count: int
    index: int = 0
    # The outputs of `stepping.advance` in the latest call of `advance`.
    step_outputs: dict[str, Shards] = field(default_factory=dict)
    # The states before that call.
    previous_x: Shards | None = None

    @property
    def start_time(self) -> float:
        return self.nodes[self.index]

    @property
    def end_time(self) -> float:
        return self.nodes[self.index + 1]

    @property
    def step_size(self) -> float:
        return self.end_time - self.start_time

    @property
    def fine_span(self) -> tuple[int, int]:
        """The indices of the step's ends in the fine grid of its `Noise`."""
        if not isinstance(self.noise_source, Noise):
            return 0, self.substep_count
        stride = len(self.noise_source.increments) // (len(self.nodes) - 1)
        return self.index * stride, (self.index + 1) * stride

    def draw_noise(self) -> Noise:
        """Return a `Noise` that covers the step. With a generator, each call draws a new one."""
        if isinstance(self.noise_source, Noise):
            return self.noise_source
        fine_grid = subdivide_grid(self.nodes[self.index : self.index + 2], self.substep_count)
        return self.engine.sample_noise(self.x, fine_grid, self.noise_source)

    def build_step_inputs(self, noise: Noise | None = None, scale: float = 1) -> dict[str, Any]:
        """Return `Engine.prepare_step` for `scale` times `noise`, by default `draw_noise()`."""
        noise = noise or self.draw_noise()
        return self.engine.prepare_step(noise, self.fine_span, self.substep_count, scale)

    def advance(
        self, control: Shards | None = None, noise: Noise | None = None, scale: float = 1
    ) -> None:
        """Move `x` to the end of the step, with `control` added to the drift."""
        inputs = self.build_step_inputs(noise, scale)
        outputs = self.engine.run(stepping.advance, x=self.x, step_inputs=inputs, control=control)
        self.previous_x, self.x, self.step_outputs = self.x, outputs["x"], outputs

    def integrate_flux(self, u: Array | None = None) -> tuple[Array, Array]:
        """Return what a Robin flux adds to `u` in the latest step, and the sum's derivative.

        `u` is the value at the step's end, and defaults to g.
        """
        engine, x = self.engine, self.x
        if not engine.equation.robin:
            return np.zeros(x.size), np.ones(x.size)
        terms = engine.run(
            flux.integrate_flux,
            x=self.previous_x,
            moved={name: self.step_outputs[name] for name in ("x", "contact")},
            times=engine.get_step_times(self.start_time, self.end_time),
            u=None if u is None else x.shard_like(u, engine.dtype),
        )
        return terms["change"].values(), terms["growth"].values()


class Accumulator[Result](ABC):
    """A quantity computed along paths. By default the paths follow the uncontrolled process."""

    def init(self, state: PathState) -> None:  # noqa: B027
        """Initialise the sums at the first node, before its events."""

    def advance(self, state: PathState) -> None:
        """Take the step. An override adds a control, or fuses the step with its sums."""
        state.advance()

    def update(self, state: PathState) -> None:  # noqa: B027
        """Account for the step just taken, before the events at its end."""

    def apply_events(self, state: PathState, node_index: int) -> None:
        """Move the paths through the events at `nodes[node_index]`, if there are any."""
        state.x = state.engine.apply_event_moves(state.x, state.nodes[node_index])

    @abstractmethod
    def finalize(self, state: PathState) -> Result:
        """Return the result, after the events at the last node."""


def simulate_paths[Result](
    engine: Engine,
    nodes: Array,
    x: Shards,
    noise_source: NoiseSource,
    accumulator: Accumulator[Result],
    substep_count: int | None = None,
    poll: Callable[[], None] = lambda: None,
) -> Result:
    """Simulate paths from `x` over the time grid `nodes`, and return the accumulator's result.

    `substep_count` defaults to the equation's. `poll` is called before each step, and may raise.
    """
    state = PathState(engine, nodes, x, noise_source, substep_count or engine.equation.substeps)
    accumulator.init(state)
    accumulator.apply_events(state, 0)
    for index in range(len(nodes) - 1):
        poll()
        state.index = index
        accumulator.advance(state)
        accumulator.update(state)
        accumulator.apply_events(state, index + 1)
    return accumulator.finalize(state)


def evaluate_control(
    engine: Engine, model: ValueFunction | None, s: float, x: Shards, rng: np.random.Generator
) -> Shards | None:
    """Return the drift dF/d(grad u) under `model` for a step from `s`, if F has a gradient term."""
    if not (model and engine.equation.has_gradient_term):
        return None
    return engine.evaluate_model(model, s, 1, x, rng).get("control")


class PathEnds(NamedTuple):
    x: Shards
    # g, or the boundary value in proportion to the probability of an exit. It is not discounted.
    payoff: Array
    # The log likelihood ratio of the jumps under the raised rate; see `compute_jump_weight`.
    jump_log_ratio: Array


class PayoffAccumulator(Accumulator[PathEnds]):
    """Accumulates on the host the payoff of paths that may exit at a Dirichlet boundary."""

    def init(self, state: PathState) -> None:
        self.payoff, self.jump_log_ratio = np.zeros((2, state.x.size))
        self.survival = np.ones(state.x.size)

    def update(self, state: PathState) -> None:
        outputs = state.step_outputs
        if "log_ratio" in outputs:
            self.jump_log_ratio += outputs["log_ratio"].values()
        if "survival" in outputs:
            self.payoff += self.survival * outputs["exit_payoff"].values()
            self.survival *= outputs["survival"].values()

    def finalize(self, state: PathState) -> PathEnds:
        g = state.engine.evaluate_g(state.x)["u"].values()
        return PathEnds(state.x, self.payoff + self.survival * g, self.jump_log_ratio)
