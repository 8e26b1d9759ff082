"""A pilot run under a stationary policy.

Over a long horizon, uncontrolled paths go far from where the controlled ones stay.
"""

from dataclasses import dataclass, field

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.pilot_paths import Drift, PilotPaths
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards


@dataclass(frozen=True)
class StationaryPolicy:
    """The control of `model` at s = 0, applied at all times. Without a model it is zero."""

    label: str
    engine: Engine = field(compare=False, repr=False)
    model: ValueFunction | None = field(compare=False, repr=False)
    # The longest time step that resolves the closed-loop drift.
    max_step: float = field(default=np.inf, compare=False, repr=False)

    def get_control(self, s: float, x: Shards) -> Shards | None:
        if not self.model:
            return None
        # Only the draws of an integral use `rng`, and any control gives the same equation.
        rng = np.random.default_rng(0)
        return self.engine.evaluate_model(self.model, 0, 1, x, rng).get("control")


class PolicyPilot(PilotRun):
    def __init__(
        self,
        engine: Engine,
        nodes: Array,
        count: int,
        rng: np.random.Generator,
        previous: ValueFunction | None,
        policy: StationaryPolicy,
    ) -> None:
        self.policy = policy
        super().__init__(engine, nodes, count, rng, previous, None)
        # The next policy may take paths through zero, where a logarithm would be clipped.
        self.log_floor = None

    def _simulate_paths(self, drift: Drift | None) -> PilotPaths:
        return super()._simulate_paths(drift or self.policy.get_control)
