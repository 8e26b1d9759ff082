"""The resolution of one fit: its time grid, model size, draws and memory."""

from dataclasses import dataclass, replace

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import make_grid, subdivide_grid
from highdim_tf._pilot.policy_pilot import StationaryPolicy
from highdim_tf._pilot.trajectories import ControlTrajectories

MAX_PATH_BYTES = 6e9
TARGET_PATH_BYTES = 1e9
# The largest product of a step and a system's exchange rate. The adjoint changes component at most
# once per step, so on longer steps all levels share a bias.
MAX_STEP_TIMES_EXCHANGE = 0.3
DEFAULT_DRAWS = 3
MAX_INITIAL_HALVINGS = 6
# The times left to g at which a graded grid splits its last interval, as fractions of the span.
GRADED_FRACTIONS = (0.2, 0.07, 0.025, 0.008)
UNIT_COUNTS = (40, 72, 112, 144, 192, 256, 320)


@dataclass(frozen=True)
class Discretisation:
    # Halvings of the default step, which is a quarter of that of the coarsest grid through all
    # breakpoints.
    halvings: int = 0
    # Each increment adds training paths, and widens the network or trains it longer.
    size: int = 0
    draws: int = DEFAULT_DRAWS
    log_link: bool = True
    # Whether to train the space-time network. With None, the pilot statistics decide.
    trained: bool | None = False
    # The first policy of a fit that has no previous model, if that is not the control at g.
    trajectories: ControlTrajectories | None = None
    # The same for a stationary problem, from a fit to a shorter horizon.
    policy: StationaryPolicy | None = None
    # Whether least squares uses `LimitedHeads`, and with a gradient term shorter steps toward g.
    is_stabilised: bool = False

    def __repr__(self) -> str:
        """This text labels random streams, so any change to it changes all seeded results."""
        return (
            f"Discretisation(halvings={self.halvings!r}, size={self.size!r}, draws={self.draws!r}, "
            f"log_link={self.log_link!r}, trained={self.trained!r}, "
            f"route={self.trajectories or self.policy!r}{', stabilised' * self.is_stabilised})"
        )

    def make_time_grid(self, equation: Equation, dt: float | None) -> Array:
        is_graded = self.is_stabilised and equation.has_gradient_term
        # Between the last two nodes, a log link is zero wherever g is.
        is_graded |= bool(equation.growth_rate_at_zero)
        return make_time_grid(equation, dt, self.halvings, is_graded)

    def halve_steps(self, times: int) -> Discretisation:
        """Return a copy with `times` more halvings of the step."""
        # The log link is enabled again, since the long step may have made u change sign.
        return replace(self, halvings=self.halvings + times, log_link=self.log_link or times > 0)

    @property
    def units(self) -> int:
        return UNIT_COUNTS[min(max(self.size, 0), len(UNIT_COUNTS) - 1)]


def estimate_path_bytes(equation: Equation, steps: int) -> float:
    """Return the bytes per training path: states, controls or targets per step, and work arrays."""
    element_count = (steps * (1 + equation.has_gradient_term) + 16) * equation.state_dim
    return float(element_count * np.dtype(equation.dtype).itemsize + 32 * steps)


def count_halvings(equation: Equation, max_step: float) -> int:
    """Return the halvings that bring all steps below `max_step`, up to `MAX_INITIAL_HALVINGS`."""
    ratio = np.diff(make_time_grid(equation, None, 0)).max() / max_step
    return min(int(np.ceil(np.log2(max(ratio, 1)) - 1e-6)), MAX_INITIAL_HALVINGS)


def make_time_grid(
    equation: Equation, dt: float | None, halvings: int, is_graded: bool = False
) -> Array:
    """Return the nodes in path time for the step `dt`, or if that is None, for `halvings`.

    With `is_graded` the steps shorten toward g, where a gradient term is stiffest.
    """
    if dt is not None:
        return make_grid(equation, dt)
    max_interval = 4 * MAX_STEP_TIMES_EXCHANGE / max(equation.exchange_rate, 1e-300)
    coarsest = make_grid(
        equation, min(max_interval, equation.horizon / (2 if equation.state_dim <= 500 else 1))
    )
    coarsest = equation.rate_profile.refine_grid(coarsest)
    if is_graded:
        times_left = equation.horizon * np.array(GRADED_FRACTIONS)
        times_left = times_left[times_left < 0.7 * (coarsest[-1] - coarsest[-2])]
        coarsest = np.union1d(coarsest, equation.horizon - times_left)
    return subdivide_grid(coarsest, 2 ** (2 + halvings))
