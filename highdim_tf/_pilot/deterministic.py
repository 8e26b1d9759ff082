"""Find the nearly deterministic coordinates, which drift with almost no noise, such as an age."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial.legendre import legvander

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array
from highdim_tf._pilot.pilot_paths import PilotPaths
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards

# The largest relative change of their velocity between steps. Pure noise gives 1.4.
MAX_ROUGHNESS = 0.4
# The degree of the Legendre polynomials in time that smooth a trajectory.
DEGREE = 4


@dataclass(eq=False)
class DeterministicPaths:
    """Smoothed pilot trajectories, as coefficients `[point, Legendre polynomial, coordinate]`."""

    coefficients: Shards
    horizon: float

    def get_kernel_inputs(self, s: Array, dtype: str) -> dict[str, Any]:
        """Return the arguments with which `scan` evaluates the trajectories at path times `s`."""
        return {"route": self.coefficients, "basis": _evaluate_basis(s, self.horizon).astype(dtype)}


def fit_deterministic_paths(
    engine: Engine, pilot_paths: PilotPaths, points: Array
) -> DeterministicPaths | None:
    """Fit the deterministic coordinates of `pilot_paths`, or return `None` if there are none.

    The other coordinates keep their values in `points`.
    """
    velocity = np.diff(pilot_paths.points, axis=0) / np.diff(pilot_paths.times)[:, None, None]
    squares = [
        finite_or_zero(item**2).mean((0, 1)) for item in (velocity, np.diff(velocity, axis=0))
    ]
    velocity_square, change_square = engine.replicas.sum_workers(squares)
    if not (is_deterministic := change_square < MAX_ROUGHNESS**2 * velocity_square).any():
        return None
    paths = np.resize(
        pilot_paths.points.swapaxes(0, 1), (len(points), *pilot_paths.points.shape[::2])
    )
    horizon = engine.equation.horizon
    pseudoinverse = np.linalg.pinv(_evaluate_basis(pilot_paths.times, horizon))
    coefficients = pseudoinverse @ np.where(is_deterministic, paths, points[:, None])
    return DeterministicPaths(engine.to_device(coefficients, engine.replicas.local_count), horizon)


def _evaluate_basis(s: Array, horizon: float) -> Array:
    return legvander(2 * np.asarray(s, np.float64) / horizon - 1, DEGREE)
