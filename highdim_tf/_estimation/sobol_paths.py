"""Batches of paths from x0, as independently randomised replicates of the same Sobol points."""

import math

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation.residual import Level
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.rare_events import RareEvents
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.noise import Noise
from highdim_tf._simulation.quasi_random import Replicates, has_leading_direction, index_replicates
from highdim_tf._simulation.replicas import Shards

REPLICATE_COUNT = 64
# Points per replicate: in the first batch, and at most in one call on one device.
FIRST_POINTS, MAX_POINTS = 128, 1024
# The largest element count of the noise or the states in one call.
CALL_ELEMENTS = 2**24


def get_max_points(equation: Equation, level: Level) -> int:
    """Return the largest point count per replicate in one call on one device."""
    diffusion = equation.diffusion
    per_path = max(
        (len(level.fine_nodes) - 1) * diffusion.noise_dim,
        4 * equation.state_dim,
        4 * diffusion.row_size,
    )
    return min(2 ** int(math.log2(max(CALL_ELEMENTS / per_path / REPLICATE_COUNT, 1))), MAX_POINTS)


def find_leading_direction(
    engine: Engine, model: ValueFunction, s: float, point: Array
) -> Array | None:
    """Return the combination of the Brownian motions to which u is most sensitive, if any."""
    equation = engine.equation
    if not has_leading_direction(equation):
        return None
    x = engine.apply_event_moves(engine.to_device(point[None], 1), s)
    gradient = engine.evaluate_model(model, s, 1, x)["gradient"][0][:, : equation.dim]
    return np.nan_to_num(
        equation.diffusion.apply_sigma_transpose(equation.to_time(s), x[0], gradient)[0]
    )


def sample_sobol_paths(
    engine: Engine,
    level: Level,
    rare_events: RareEvents,
    seed: int,
    rng: np.random.Generator,
    first: int,
    points: int,
    direction: Array | None = None,
    xla: bool = False,
) -> tuple[Shards, Noise]:
    """Return start points and noise for `points` points per replicate, from index `first` on."""
    replicates = Replicates(
        seed, index_replicates(REPLICATE_COUNT, points, by_point=True), first, direction
    )
    x = engine.tile_x0(rows=len(replicates.rows) // engine.replicas.local_count)
    return x, engine.sample_noise(
        x, level.fine_nodes, rng, proposal=rare_events.proposal, replicates=replicates, xla=xla
    )
