"""The log transform, for a positive u whose main contributions ordinary paths miss."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from highdim_tf._core.accuracy import ErrorParts
from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.types import Array
from highdim_tf._equation.logarithm import LogEquation, get_log_limit
from highdim_tf._fitting.coverage import compute_covered_ranges
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.positivity import may_undershoot_zero
from highdim_tf._runtime.job import Job, OutOfTimeError
from highdim_tf._runtime.monitor import Monitor
from highdim_tf._solution.pending import Completion, StageContext
from highdim_tf._solution.record import Record
from highdim_tf._solution.surface import Surface
from highdim_tf._solvers.controller import (
    Approximation,
    Candidate,
    improve_approximation,
    select_candidate,
)
from highdim_tf._solvers.network_solver import NetworkSolver
from highdim_tf._solvers.refinement import Refinement
from highdim_tf._solvers.refit_sequence import RefitSequence, start_refit_sequence
from highdim_tf._solvers.solver import Outcome, describe_shortfall

# Budget fractions: the first form may take the first before the other is tried, and both together
# the second. The form with the smaller forecast error gets the rest.
TRIAL_FRACTIONS, REGION_FRACTIONS = (0.04, 0.4), (0.5, 0.8)
# The second form is not refined if its first forecast error is this many times larger.
MAX_ERROR_RATIO = 100
# An integrand is evaluated at a clipped u, so log u must stay this far above the clipping limit.
CLIPPING_MARGIN = 5
# Error bounds stay below e to this power, so that they are finite.
MAX_LOG_BOUND = 700
UNDERFLOW = (
    "u is about exp({log_u:.3g}), where {dtype} underflows in the integrand. Pass "
    'dtype="float64", or rescale u.'
)
FIRST_REASON = "u is positive and spans orders of magnitude, so log u is a candidate"


def solve_plain_or_log(
    job: Job, solver: NetworkSolver, plain: Callable[..., Refinement], g_magnitude: float
) -> Outcome:
    """Try the equations for u and for log u, and finish the one with the smaller forecast error.

    `plain` creates the refinement for u. For a point it comes first, since it is cheaper. For a
    region log u does, since the model must stay positive.
    """
    create_log_refinement = partial(LogApproximation, job, solver, g_magnitude)
    forms: list[Callable[[], Refinement | LogApproximation]] = [create_log_refinement, plain]
    fractions = REGION_FRACTIONS
    if not job.engine.equation.is_region:
        forms = [partial(plain, TRIAL_FRACTIONS[0] * job.budget), create_log_refinement]
        fractions = TRIAL_FRACTIONS
    trials: list[Refinement | LogApproximation] = []
    failures: list[DivergenceError] = []
    for form, fraction in zip(forms, fractions, strict=True):
        if trials and (
            trials[0].predicted_error_ratio <= 1 or job.is_out_of_time or job.work_left <= 0
        ):
            break
        name = "log" if form is create_log_refinement else "none"
        reason = (
            "the first form misses the tolerance or diverged"
            if trials or failures
            else FIRST_REASON
        )
        job.record_decision("transform", f"try {name}", reason)
        try:
            trial = form()
            if (
                not trials
                or trial.predicted_error_ratio < MAX_ERROR_RATIO * trials[0].predicted_error_ratio
            ):
                improve_approximation(trial.job, trial, fraction * job.budget)
            trials.append(trial)
        except DivergenceError as failure:
            failures.append(failure)
        except OutOfTimeError:
            break
        job.has_answer = bool(trials)
        if any(isinstance(each, LogApproximation) and each.uses_refits for each in trials):
            # The adjoint of the equation for u is as unstable as that for log u.
            break
    while trials:
        candidates = (
            Candidate(
                each,
                "log" if isinstance(each, LogApproximation) else "none",
                each.predicted_error_ratio,
            )
            for each in trials
        )
        trial = select_candidate(job, "transform", "forecast error over tolerance", *candidates)
        trials.remove(trial)
        try:
            improve_approximation(trial.job, trial)
            return trial.build_outcome()
        except DivergenceError as failure:
            failures.append(failure)
    raise failures[0]


def clamp_negative_values(job: Job, outcome: Outcome) -> Outcome:
    """Return `outcome`, with its model clamped at 0 if u is non-negative."""
    model = outcome.model
    if not model or model.exponentiates or model.log_link or not may_undershoot_zero(job):
        return outcome
    job.record_decision("model", "clamp at 0", "the equation keeps u non-negative")
    return replace(outcome, model=model.replace(is_nonnegative=True))


class LogApproximation(Approximation):
    """Approximates log u, and reports u. atol becomes a tolerance relative to `g_magnitude`."""

    def __init__(self, job: Job, solver: NetworkSolver, g_magnitude: float) -> None:
        self.user_job, self.job = job, job.with_equation(LogEquation(job.engine.equation))
        self.job.rtol, self.job.atol = float(np.log1p(job.rtol)), job.atol / g_magnitude
        self.job.monitor = _ExponentiatingMonitor(job)
        self.inner = start_refit_sequence(self.job, solver) or Refinement(self.job, solver)

    @property
    def meets_target(self) -> bool:
        return self.inner.meets_target

    @property
    def predicted_error_ratio(self) -> float:
        return self.inner.predicted_error_ratio

    @property
    def uses_refits(self) -> bool:
        return isinstance(self.inner, RefitSequence)

    def refine(self) -> bool:
        return self.inner.refine()

    def sample(self) -> bool:
        return self.inner.sample()

    def build_outcome(self) -> Outcome:
        log_outcome, equation = self.inner.build_outcome(), self.job.engine.equation
        assert log_outcome.model and log_outcome.completion and log_outcome.stats
        is_clipped = log_outcome.value < CLIPPING_MARGIN - get_log_limit(equation.dtype)
        if equation.source.terms and is_clipped and not equation.is_region:
            raise DivergenceError(UNDERFLOW.format(log_u=log_outcome.value, dtype=equation.dtype))
        log_outcome.stats = replace(log_outcome.stats, transform="log")
        model = _exponentiate_model(log_outcome.model)
        u = np.exp(model.diagnostics.track[0])
        track = np.stack([u, u * np.expm1(model.diagnostics.track[1])])
        # Errors are relative here, however small u is beside g.
        model.pilot_stats = replace(model.pilot_stats, g_magnitude=0.0)
        covered = compute_covered_ranges(model, track)
        model.__dict__["diagnostics"] = replace(model.diagnostics, track=track, covered=covered)
        value, parts = _exponentiate_estimate(log_outcome.value, log_outcome.error_parts)
        if log_outcome.region_error is not None:
            log_outcome.region_error = float(np.expm1(log_outcome.region_error))
            log_outcome.region_norm = value
        magnitude, bounded_parts = _exponentiate_estimate(log_outcome.value, self.inner.error_parts)
        log_outcome.message = describe_shortfall(
            self.user_job, bounded_parts, magnitude, model.pilot_stats, self.inner.remedies
        )
        completion = _ExponentiatingCompletion(log_outcome.completion, log_outcome)
        return replace(
            log_outcome, value=value, error_parts=parts, model=model, completion=completion
        )


def _exponentiate_estimate(log_u: float, parts: ErrorParts) -> tuple[float, ErrorParts]:
    """Convert log u = `log_u` and its error components `parts` to those of u."""
    # u may underflow although its upper bound does not.
    upper_bound = np.exp(min(log_u + parts.total, MAX_LOG_BOUND))
    factor = upper_bound * -np.expm1(-parts.total) / (parts.total or 1)
    return float(np.exp(log_u)), ErrorParts(*(factor * part for part in vars(parts).values()))


def _exponentiate_model(model: ValueFunction) -> ValueFunction:
    return model.replace(exponentiates=True)


class _ExponentiatingMonitor(Monitor):
    """A monitor for the solve of log u, which reports u to the monitor of `job`."""

    def __init__(self, job: Job) -> None:
        self.user_monitor, self.model = job.monitor, job.monitor.model
        self.get_tolerance = job.get_tolerance

    def report_step(self, model: ValueFunction, node: int, losses: Array) -> None:
        self.user_monitor.report_step(
            _exponentiate_model(model) if self.model else model, node, losses
        )

    def report_estimate(self, value: float, error: float, tolerance: float) -> None:
        u = float(np.exp(value))
        self.user_monitor.report_estimate(u, u * float(np.expm1(error)), self.get_tolerance(u))


class _ExponentiatingCompletion:
    """Applies a `Completion` for log u to records of u."""

    def __init__(self, log_completion: Completion, log_outcome: Outcome) -> None:
        self.log_completion, self.value = log_completion, log_outcome.value
        self.parts = log_outcome.error_parts

    def model(self, record: Record, context: StageContext) -> Record:
        return record

    def bounds(self, record: Record, context: StageContext) -> Record:
        return record

    def clusters(self, record: Record, context: StageContext) -> Record:
        model = self.log_completion.clusters(self._to_log_record(record), context).model
        assert model
        return replace(record, model=_exponentiate_model(model))

    def surface_error(self, record: Record, context: StageContext) -> Record:
        log_record = self.log_completion.surface_error(self._to_log_record(record), context)
        errors = log_record.parameter_errors
        return replace(record, surface_error=log_record.surface_error, parameter_errors=errors)

    def gradient(self, record: Record, context: StageContext) -> Record:
        log_record = self.log_completion.gradient(self._to_log_record(record), context)
        domain = record.domain
        assert log_record.model and log_record.gradient_error
        model, x0 = _exponentiate_model(log_record.model), np.array([domain.centre], domain.dtype)
        outputs: Any = Surface(model, domain).get_function("gradient")(
            np.float64(domain.to_user_time(0)), x0
        )
        error = np.abs(outputs["gradient"][0, : domain.dim]) * np.expm1(self.parts.total)
        error += (record.value + record.parts.total) * np.array(log_record.gradient_error)
        return replace(record, model=model, gradient_error=error.tolist())

    def _to_log_record(self, record: Record) -> Record:
        assert record.model
        model = record.model.replace(exponentiates=False)
        return replace(record, model=model, value=self.value, parts=self.parts)
