"""Forecast the wall-clock time to a first answer, and reject a `max_seconds` that is too short.

The work model counts seconds of one reference machine, so the forecast times one step of the
equation on the solve's own devices.
"""

import math
import time
from typing import NamedTuple

import numpy as np

from highdim_tf._core.time_limit import (
    GRACE_SECONDS,
    compute_allowed_seconds,
    create_time_limit_error,
)
from highdim_tf._equation.grid import get_breakpoints, subdivide_grid
from highdim_tf._estimation.richardson import Richardson
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.quasi_random import supports_sobol
from highdim_tf._solvers.discretisation import make_time_grid
from highdim_tf._solvers.network_solver import NetworkSolver

# The overhead of a step of the first round, in probe steps: with a model, the part that events add
# to that, and without a model.
MODEL_OVERHEAD, EVENT_OVERHEAD, PAYOFF_OVERHEAD = 36, 16, 5
# The arithmetic of a step, in probe steps on the fewest paths: in the fit and the estimator, in
# those on a fixed grid, whose estimator subdivides it, and in the search for rare events.
MODEL_PASSES, FIXED_GRID_PASSES, SEARCH_PASSES = 8, 14, 8
MAX_SEARCH_STEPS = 32
# Tracing takes as long as the overhead of this many probe steps.
TRACING_OVERHEAD = 800
# A region has a second estimator, for its centre, which may only start after max_seconds.
REGION_FACTOR = 2
# The overhead of a probe step on the reference machine, in seconds.
REFERENCE_OVERHEAD = 4e-4
# No probe is run if the first round is less work than this, or fits max_seconds this many times.
MIN_PROBED_WORK, SAFE_MULTIPLE = 0.25, 64
# The work of the probe step that measures arithmetic, and the bound on its rows.
PROBE_WORK, MAX_PROBE_ROWS = 0.01, 2**14


class _FirstRound(NamedTuple):
    step_count: int
    # In probe steps.
    overhead: float
    # In work.
    arithmetic: float


def check_time_limit(job: Job, solver: NetworkSolver, fits_model: bool) -> None:
    """Raise `ValueError` if the smallest first round would exceed the limit of `job.max_seconds`.

    Otherwise set `job.slowdown`, so that larger rounds are planned for the measured speed.
    `fits_model` is False if model-free paths are tried first and may give the answer.
    """
    if not job.max_seconds:
        return
    first_round = _count_first_round(job, solver, fits_model)
    work = REFERENCE_OVERHEAD * first_round.overhead + first_round.arithmetic
    if work < MIN_PROBED_WORK or SAFE_MULTIPLE * work < job.max_seconds:
        return
    overhead_seconds, seconds_per_work = job.engine.replicas.average_workers(
        _measure_speed(job.engine)
    )
    seconds = overhead_seconds * first_round.overhead + seconds_per_work * first_round.arithmetic
    # Rounding keeps most timing noise out of the plans, and so out of a seed's answer.
    job.slowdown = 2.0 ** max(round(math.log2(seconds / work)), 0)
    seconds += min(TRACING_OVERHEAD * overhead_seconds, GRACE_SECONDS)
    if seconds > compute_allowed_seconds(job.max_seconds):
        equation = job.engine.equation
        reason = f"for {first_round.step_count:,} time steps at dim={equation.dim}"
        raise create_time_limit_error(seconds, reason, equation.component_count)


def _count_first_round(job: Job, solver: NetworkSolver, fits_model: bool) -> _FirstRound:
    """Return the steps, overhead and arithmetic of the smallest first round."""
    equation = job.engine.equation
    engine = job.engine.with_sampling(solver.get_initial_draws(job.engine.equation), None)
    has_dates = len(get_breakpoints(equation)) > 2
    step_count = len(make_time_grid(equation, job.dt, -2 * has_dates)) - 1
    overhead = step_count * (MODEL_OVERHEAD + EVENT_OVERHEAD * bool(equation.events))
    passes = step_count * (FIXED_GRID_PASSES if has_dates or job.dt else MODEL_PASSES)
    if not fits_model:
        nodes = make_time_grid(equation, None, int(math.log2(equation.substeps)))
        fine_step_count = len(Richardson.for_payoffs(equation, nodes).levels[0].nodes) - 1
        if supports_sobol(equation, fine_step_count):
            overhead, passes = fine_step_count * PAYOFF_OVERHEAD, fine_step_count * MODEL_PASSES
    factor = REGION_FACTOR if equation.is_region else 1
    passes = factor * passes + SEARCH_PASSES * min(step_count, MAX_SEARCH_STEPS)
    arithmetic = (
        passes * solver.min_paths * engine.estimate_step_cost() / engine.replicas.local_count
    )
    return _FirstRound(step_count, factor * overhead, arithmetic)


def _measure_speed(engine: Engine) -> tuple[float, float]:
    """Return the seconds of a step of one path, and the seconds per unit of arithmetic work."""
    # A new engine has its own work counter.
    engine = Engine(engine.equation, engine.replicas.strategy)
    row_work = engine.estimate_step_cost()
    row_count = int(
        np.clip(PROBE_WORK / row_work, 2, min(engine.get_max_shard_rows(), MAX_PROBE_ROWS))
    )
    _time_step(engine, 1)
    # A step of one row may already take seconds, and is then not repeated.
    repeats = 11 if row_work < PROBE_WORK else 1
    overhead, _ = np.median([_time_step(engine, 1) for _ in range(repeats)], 0)
    seconds, work = np.median([_time_step(engine, row_count) for _ in range(repeats // 4 + 1)], 0)
    seconds_per_row = max(seconds - overhead, seconds / 4) / (row_count - 1)
    overhead = max(overhead - seconds_per_row, min(overhead, REFERENCE_OVERHEAD))
    return overhead, seconds_per_row * row_count / work


def _time_step(engine: Engine, row_count: int) -> tuple[float, float]:
    """Return the seconds and the work to move `row_count` paths per device and evaluate g."""
    equation, x = engine.equation, engine.tile_x0(rows=row_count)
    fine_times = subdivide_grid(np.array([0, 1e-5 * equation.horizon]), equation.substeps)
    start_time, start_work = time.monotonic(), engine.work
    increments = engine.sample_noise(x, fine_times, np.random.default_rng(0))
    x = engine.advance(x, increments, (0, equation.substeps), equation.substeps)
    engine.evaluate_g(x)["u"].numpy()
    return time.monotonic() - start_time, engine.work - start_work
