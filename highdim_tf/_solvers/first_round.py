"""Prepare the time grid for a first fit, and size that fit to the budget."""

from dataclasses import replace
from functools import partial

import numpy as np

from highdim_tf._core.types import Arrays
from highdim_tf._equation.grid import make_grid
from highdim_tf._equation.rate_profile import MIN_STEP_FRACTION, STEPS_PER_INTERVAL
from highdim_tf._pilot.growth_rates import measure_exchange_rate
from highdim_tf._pilot.time_scan import TimeScan
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.discretisation import (
    Discretisation,
    make_time_grid,
)
from highdim_tf._solvers.network_solver import NetworkSolver

# With this many intervals between breakpoints, the first fit adds no nodes inside them.
MANY_BREAKPOINTS = 32
# Model evaluations per step and path in one round, and if the estimator subdivides the grid.
EVALUATIONS_PER_STEP, FIXED_GRID_EVALUATIONS = 8, 14
# The work of one evaluation, independent of the path count.
EVALUATION_OVERHEAD = 7e-4
# The first round shrinks until it takes at most this fraction of the budget, down to this size.
FIRST_ROUND_FRACTION, MIN_SIZE = 0.5, -4


def run_time_scan(job: Job, solver: NetworkSolver) -> TimeScan:
    """Run a `TimeScan`, and add the discontinuities that it finds to the equation's breakpoints."""
    scan, equation = TimeScan(job), job.engine.equation
    if (breakpoints := scan.find_breakpoints()).size:
        job.record_decision(
            "time_grid", f"{breakpoints.size} breakpoints", "a coefficient jumps there"
        )
        equation.add_breakpoints(breakpoints)
        solver.check(equation, job.dt)
    measure_exchange_rate(job)
    relax_to_budget(job, solver)
    return scan


def relax_to_budget(job: Job, solver: NetworkSolver) -> None:
    """Lengthen the steps that the rates require, until the smallest first round is affordable."""
    equation = job.engine.equation
    min_step_count = len(make_grid(equation, equation.horizon / 2)) * STEPS_PER_INTERVAL
    while (
        not job.dt
        and len(make_time_grid(equation, None, 0)) > 2 * min_step_count
        and equation.rate_profile.relaxation < 1 / MIN_STEP_FRACTION
        and not can_afford_first_round(job, solver, Discretisation(size=MIN_SIZE))
    ):
        profile = equation.rate_profile
        equation.rate_profile = replace(profile, relaxation=2 * profile.relaxation)
        choice = f"steps {2 * profile.relaxation:g} times longer than the time scales require"
        job.record_decision("time_grid", choice, "the first round would exceed the budget")


def estimate_round_work(job: Job, solver: NetworkSolver, discretisation: Discretisation) -> float:
    """Estimate the work of a least-squares fit on `discretisation` and of its first batch."""
    engine = job.engine.with_sampling(discretisation.draws, None)
    step_count = len(discretisation.make_time_grid(engine.equation, job.dt)) - 1
    evaluation_count = (
        FIXED_GRID_EVALUATIONS if job.dt or discretisation.halvings < 0 else EVALUATIONS_PER_STEP
    )
    path_count = solver.count_paths(engine.equation, step_count + 1, discretisation.size)
    evaluation_work = EVALUATION_OVERHEAD + path_count * engine.estimate_step_cost()
    return evaluation_count * step_count * evaluation_work / engine.replicas.local_count


def count_training_paths(job: Job, solver: NetworkSolver, discretisation: Discretisation) -> int:
    equation = job.engine.equation
    node_count = len(discretisation.make_time_grid(equation, job.dt))
    return solver.count_paths(equation, node_count, discretisation.size)


def can_afford_first_round(job: Job, solver: NetworkSolver, discretisation: Discretisation) -> bool:
    return estimate_round_work(job, solver, discretisation) < FIRST_ROUND_FRACTION * job.budget


def plan_first_round(job: Job, solver: NetworkSolver, draws: int) -> Arrays:
    """Return the default `halvings` and `size`, reduced to `FIRST_ROUND_FRACTION`."""
    equation, count_paths = job.engine.equation, partial(count_training_paths, job, solver)
    interval_count = len(make_grid(equation, equation.horizon)) - 1
    halvings = -2 * (interval_count >= MANY_BREAKPOINTS)
    first = Discretisation(halvings, int(equation.is_region), draws)
    while not can_afford_first_round(job, solver, first):
        smaller = replace(first, size=first.size - 1)
        if count_paths(smaller) == count_paths(first) and first.size < MIN_SIZE:
            first = replace(first, halvings=-2 * (interval_count > 2))
            break
        first = smaller
    return {"halvings": np.array(first.halvings), "size": np.array(first.size)}
