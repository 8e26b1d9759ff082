"""Estimate one quantity at given points, with a solution's model as the control variate."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._estimation import quantities
from highdim_tf._estimation.multilevel import Multilevel, Result
from highdim_tf._estimation.readout import PathSampler
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.rare_events import find_rare_events
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.reuse import adapt_model

# Points are estimated in chunks of about this many output entries.
CHUNK_ELEMENTS = 2**12
# Draws of y per point; the bias of a dict of integrals falls with their number.
DRAWS, KEYED_DRAWS = 3, 16
REMEDIES = {
    "sampling": "loosen rtol, raise max_seconds, or give atol if the answer is near zero",
    "time_step": "loosen rtol, raise max_seconds, or solve again with a smaller rtol",
    "difference": "u varies too fast at x for finite differences; loosen rtol or move x",
    "fit": "solve again with a smaller rtol, at these points and values of the variables",
    "variance": "every sampled path gave one value, so move x closer to where g or f varies",
}


@dataclass(frozen=True)
class Query:
    """The quantity `kind` at the path time `s` and the states `points`."""

    kind: type[quantities.Quantity]
    s: float
    points: Array
    # For a `Sensitivity`, the weights of the one sum over the points that is differentiated.
    point_weights: Array | None = None
    # For a `ParameterDerivative`, the parameters' coordinates in the state.
    parameter_axes: tuple[int, ...] = ()


class Answer(NamedTuple):
    """`value` and `error` have a leading axis for the points."""

    value: Array
    error: Array
    tolerance: float
    # The name of the largest error component if `tolerance` was missed, and otherwise "".
    limit: str
    work: float

    def describe_shortfall(self, remedies: dict[str, str] = REMEDIES) -> str:
        return (
            f"The error {np.linalg.norm(self.error):.2g} misses the tolerance "
            f"{self.tolerance:.2g}. Its largest part is {self.limit}: {remedies[self.limit]}."
        )


def answer_query(job: Job, model: ValueFunction, query: Query) -> Answer:
    """Estimate `query` until the norm of the error is within the job's tolerance."""
    job = job.with_sampling(KEYED_DRAWS if job.engine.equation.source.keys else DRAWS, None)
    model = adapt_model(job, model)
    if query.point_weights is None:
        results, tolerance_floor = _estimate_chunks(job, model, query), 0.0
    else:
        result, tolerance_floor = _estimate_weighted_sum(job, model, query)
        results = [result]
    value = np.concatenate([each.value for each in results])
    error = np.concatenate([each.error for each in results])
    tolerance, limit = max(job.get_tolerance(_norm(value)), tolerance_floor), ""
    if _norm(error) > tolerance:
        limit = max(results, key=lambda each: _norm(each.error)).largest_part or "sampling"
    return Answer(value, error, tolerance, limit, job.engine.work)


def _estimate_weighted_sum(job: Job, model: ValueFunction, query: Query) -> tuple[Result, float]:
    """Return the sensitivity of the weighted sum, and the lower limit of its tolerance.

    At the minimum of a loss the terms cancel, and no relative tolerance can be met. The limit
    refers to the norm that the sum would have if the weights had random signs.
    """
    assert query.point_weights is not None
    total = np.abs(query.point_weights).sum()
    # The error floor of a single point then bounds that of the sum.
    weights = query.point_weights / total
    readout = PathSampler(job, model, query.s, query.points, point_weights=np.abs(weights))
    estimator = Multilevel(readout, query.kind, job.rtol, job.create_rng("estimate"))
    floor = job.rtol * _norm(weights) * _norm(estimator.sample_roughly())
    readout.point_weights = weights
    result = estimator.run(lambda value: max(job.rtol * _norm(value), floor), job.budget)
    result = estimator.validate_bound(result)
    return replace(result, value=total * result.value, error=total * result.error), total * floor


def _norm(array: Array) -> float:
    return float(np.linalg.norm(array))


def _estimate_chunks(job: Job, model: ValueFunction, query: Query) -> list[Result]:
    """Return one result per chunk of the points of `query`."""
    equation, proposal, rare = job.engine.equation, None, None
    kind, s, points = query.kind, query.s, query.points
    if s == equation.horizon:
        outputs = job.engine.evaluate_model(
            model, model.nodes[-1], -1, job.engine.to_device(points, 1)
        )
        value = (
            outputs["gradient"].values()[:, : equation.dim] if kind.order else outputs["u"].values()
        )
        return [Result(value, np.zeros_like(value), np.zeros_like(value))]
    if s == 0 and len(points) == 1:
        # The search starts from the equation's centre.
        equation.centre = points[0].astype(equation.dtype)
        rare = find_rare_events(job, model.nodes)
        proposal = rare.proposal
    chunk_size = max(CHUNK_ELEMENTS // max(equation.state_dim, 8) ** max(kind.order, 1), 1)
    watched = equation.watched_variable
    if watched and quantities.Sensitivity.is_large_for(watched, len(points)):
        chunk_size = 1 if kind is quantities.Sensitivity else chunk_size
    chunks = np.array_split(points, math.ceil(len(points) / chunk_size))
    results: list[Result] = []
    for index, chunk in enumerate(chunks):
        # Tolerances of this form add up to `job.atol` in the Euclidean norm.
        atol = job.atol * math.sqrt(len(chunk) / len(points))

        def get_target_error(value: Array, atol: float = atol) -> float:
            relative = job.rtol * float(np.linalg.norm(value))
            return atol + relative if len(chunks) == 1 else math.hypot(atol, relative)

        readout = PathSampler(job, model, s, chunk, proposal, parameter_axes=query.parameter_axes)
        estimator = Multilevel(
            readout, kind, job.rtol or 1e-2, job.create_rng("estimate", index), rare_events=rare
        )
        budget = job.engine.work + job.work_left / (len(chunks) - index)
        result = estimator.run(
            get_target_error, math.inf if job.max_seconds and len(chunks) == 1 else budget
        )
        results.append(estimator.validate_bound(result))
    return results
