"""Create the estimators of a fitted model, and what a solution needs from them."""

from dataclasses import replace

import numpy as np

from highdim_tf._core.accuracy import CONFIDENCE_FACTOR
from highdim_tf._equation.grid import subdivide_grid
from highdim_tf._equation.rate_profile import STEPS_PER_INTERVAL
from highdim_tf._estimation.estimator import Estimator
from highdim_tf._estimation.exercise_check import check_boundary_shifts
from highdim_tf._estimation.point import PointEstimator
from highdim_tf._estimation.pointwise import count_probes
from highdim_tf._estimation.region import RegionEstimator
from highdim_tf._estimation.residual_estimator import ResidualEstimator
from highdim_tf._estimation.richardson import Richardson
from highdim_tf._fitting.network_stages import resample_network
from highdim_tf._fitting.smoothness import uses_pointwise_residual
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.adjoint_decay import estimate_truncation
from highdim_tf._pilot.rare_events import RareEvents
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.completion import DeferredStages
from highdim_tf._solvers.discretisation import Discretisation
from highdim_tf._solvers.first_round import count_training_paths
from highdim_tf._solvers.network_solver import NetworkSolver
from highdim_tf._solvers.planner import Attempt, Planner

# The estimate at a region's centre may take this fraction of an attempt's work.
CENTRE_WORK_FRACTION = 0.1
MAX_FIRST_PATHS = 2**15
# A pointwise residual varies fastest at the ends of the span, so the coarsest grid's first and last
# steps are split at these fractions.
FIRST_SPLITS, LAST_SPLITS = (0.3,), (0.6, 0.88)
# The first batch of a pointwise residual has about this many probes per node.
FIRST_PROBES = 2**13


def select_residual(
    job: Job, model: ValueFunction, richardson: Richardson
) -> tuple[ValueFunction, Richardson]:
    """Return `model` and `richardson` for the pointwise residual, or unchanged for the defects."""
    equation = job.engine.equation
    if not (richardson.extrapolates and uses_pointwise_residual(equation, model)):
        return model, richardson
    coarsest = richardson.levels[-1].nodes
    added = np.r_[
        np.interp(FIRST_SPLITS, [0, 1], coarsest[:2]), np.interp(LAST_SPLITS, [0, 1], coarsest[-2:])
    ]
    nodes = subdivide_grid(np.union1d(coarsest, added), STEPS_PER_INTERVAL)
    graded = Richardson.from_nodes(equation, nodes, 2, False)
    levels = tuple(replace(each, probe_count=count_probes(equation)) for each in graded.levels)
    return resample_network(job, model, nodes), replace(richardson, levels=levels)


def create_estimator(
    job: Job,
    solver: NetworkSolver,
    model: ValueFunction,
    discretisation: Discretisation,
    richardson: Richardson,
    rare_events: RareEvents,
    label: str,
) -> ResidualEstimator:
    """Return the estimator of `model` at x0 or over the region, before its first batch."""
    equation = job.engine.equation
    if equation.is_stationary:
        tail = job.run_checkpointed(
            f"{label}-tail", estimate_truncation, job.engine, model, job.create_rng(label)
        )
        model.pilot_stats = replace(model.pilot_stats, truncation=float(tail["truncation"]))
    richardson = check_boundary_shifts(job, model, richardson, label)
    if model.is_network and equation.is_region:
        # The first batch also measures the remainder, which a larger network needs less.
        discretisation = replace(discretisation, size=0)
    path_count = min(count_training_paths(job, solver, discretisation), MAX_FIRST_PATHS)
    if probe_count := richardson.levels[0].probe_count:
        path_count = FIRST_PROBES // probe_count
    path_count *= not job.is_out_of_time
    arguments = job, model, richardson, rare_events, f"{label}-estimator"
    if equation.is_region:
        return RegionEstimator(*arguments, path_count)
    # If the variance of the training paths is small for the tolerance, fewer paths suffice.
    target_error = job.get_tolerance(model.pilot_stats.g_magnitude) / 5
    if CONFIDENCE_FACTOR**2 * model.diagnostics.scatter < target_error**2 * path_count / 4:
        path_count //= 4
    return PointEstimator(*arguments, path_count)


def estimate_centre(job: Job, planner: Planner, attempt: Attempt) -> PointEstimator:
    """Return an estimator at the region's centre for `value`, even if the budget is spent."""
    region = attempt.estimator
    centre_job, label = replace(region.job, has_answer=False), f"{region.label}_centre"
    path_count = 0 if job.is_out_of_time else region.paths
    point = PointEstimator(
        centre_job, region.model, region.richardson, region.rare_events, label, path_count
    )
    point.sample(0)
    centre = replace(attempt, estimator=point)
    # One batch of a pointwise residual is already more accurate than the model.
    max_work = CENTRE_WORK_FRACTION * attempt.cost * (not region.main_level.probe_count)
    while point.work < max_work and centre.sample(planner.get_target_error(centre)):
        pass
    return point


def add_rounding_remedy(estimator: Estimator, remedies: dict[str, str]) -> dict[str, str]:
    """Return `remedies`, with advice to use float64 if rounding dominates the fit error."""
    if estimator.error_parts.fit < 2 * estimator.rounding:
        return remedies | {"fit": 'that is rounding error, so pass dtype="float64" or loosen rtol'}
    return remedies


def create_deferred_stages(estimator: Estimator, solver: NetworkSolver) -> DeferredStages:
    """Return the deferred stages of a solution whose answer came from the estimator `estimator`."""
    job, engine = estimator.job, estimator.engine
    may_refit = solver.may_refit and not job.dt
    return DeferredStages(
        engine.equation,
        engine.draws,
        estimator.rare_events.proposal,
        job.rtol,
        job.atol,
        job.budget,
        may_refit,
    )
