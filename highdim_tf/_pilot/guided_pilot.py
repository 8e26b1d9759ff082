"""A pilot run that stays near given control trajectories.

Between two branches u has a shock. A model that is trained on both sides of it must resolve it,
so this pilot's pool holds, for each time, only points near the trajectories at that time.
"""

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.pilot_paths import Drift, PilotPaths
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._pilot.trajectories import ControlTrajectories
from highdim_tf._simulation.engine import Engine

# A pool point lies further from its trajectory than a path does, by up to this fraction. Its
# jitter is the second fraction of the noise.
MAX_STRETCH, JITTER = 1.0, 0.15
# It also has what the feedback leaves of an offset at time 0, of up to this multiple of the noise.
MAX_INITIAL_OFFSET = 1.5
# At each time, exploration paths restart from the points within this fraction of the span.
TIME_WINDOW = 0.03


class GuidedPilot(PilotRun):
    """A `PilotRun` whose `pool` is sorted by time."""

    def __init__(
        self,
        engine: Engine,
        nodes: Array,
        count: int,
        rng: np.random.Generator,
        previous: ValueFunction | None,
        trajectories: ControlTrajectories,
    ) -> None:
        self.trajectories = trajectories
        super().__init__(engine, nodes, count, rng, previous, None)

    def _simulate_paths(self, drift: Drift | None) -> PilotPaths:
        return super()._simulate_paths(drift or self.trajectories.get_control)

    def _build_pool(self, path_sets: list[PilotPaths], nonlocal_points: list[Array]) -> Array:
        paths, rng, equation, count = self.main_paths, self.rng, self.equation, max(self.count, 512)
        offsets = np.stack(
            [
                self.trajectories.find_nearest(*item)[1]
                for item in zip(paths.times, paths.points, strict=True)
            ]
        )
        times = np.linspace(0, equation.horizon, count)
        position = np.interp(times, paths.times, np.arange(len(paths.times)))
        step = np.minimum(position.astype(int), len(paths.times) - 2)
        rows = rng.integers(paths.points.shape[1], size=count)
        start, end = paths.points[step, rows], paths.points[step + 1, rows]
        centres = start + (position - step)[:, None] * (end - start)
        shifts = MAX_STRETCH * rng.random((count, 1)) * offsets[step + 1, rows]
        jitter = self.trajectories.scale * rng.standard_normal(centres.shape)
        shifts += JITTER * jitter
        jitter *= MAX_INITIAL_OFFSET * rng.random((count, 1))
        for index, s in enumerate(paths.times[1:]):
            shifts[step == index] += self.trajectories.transport_offsets(s, jitter[step == index])
        shifts[:, equation.dim :] = 0
        points = self._replace_outside(centres + shifts, centres)
        return np.asarray(equation.confine(points.astype(equation.dtype)))


def draw_pool_indices(
    pilot: PilotRun | None, pool_size: int, s: float, count: int, rng: np.random.Generator
) -> Array:
    """Return the indices of the pool's points from which exploration paths restart at time `s`."""
    if not isinstance(pilot, GuidedPilot):
        return rng.integers(pool_size, size=count)
    ends = np.clip(s / pilot.equation.horizon + np.array([-1, 1]) * TIME_WINDOW, 0, 1)
    return rng.integers(int(ends[0] * pool_size), int(ends[1] * pool_size), size=count)
