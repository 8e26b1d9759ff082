"""Withdraw an error bound whose assumptions the solve did not meet.

Every solver's outcome passes through `validate_bound`.
"""

import math
from dataclasses import replace

from highdim_tf._core.accuracy import MAX_STEP_RATIO
from highdim_tf._core.errors import DivergenceError
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.solver import Outcome, describe_error

NO_VARIANCE = (
    "The error has no bound: every sampled path gave the value {value:.6g}, also in the search for "
    "rare events, so the answer may come from where no path went. Widen the region in which g or f "
    "varies, or move x0 closer to it."
)
NOT_FINITE = "The fit diverged, and gave the value {value}. Shorten tspan, or raise max_seconds."
TRUNCATED = (
    "The error has no bound: the paths leave the support of g while f amplifies them, as for a "
    "density, so the value is that at t = {horizon:.3g}. State it as a DensityProblem."
)
MISSED_FRONT = (
    "The {name} {error:.2g} misses the tolerance, since a front travels to x0 from beyond the "
    "sampled paths, and the model did not follow it. Shorten tspan, or move x0 closer to the "
    "front."
)


def validate_bound(job: Job, outcome: Outcome) -> Outcome:
    """Return `outcome`, with an infinite error and a message if its samples support no bound.

    Raise `DivergenceError` if its value is not finite.
    """
    if not math.isfinite(outcome.value):
        raise DivergenceError(NOT_FINITE.format(value=outcome.value))
    evidence = outcome.evidence
    if evidence.step_ratio > MAX_STEP_RATIO:
        parts = replace(outcome.error_parts, time_step=math.inf)
        message = _describe_long_steps(job, evidence.step_ratio)
    elif evidence.is_truncated:
        parts = replace(outcome.error_parts, time_step=math.inf)
        message = TRUNCATED.format(horizon=job.engine.equation.horizon)
    elif evidence.lacks_variance:
        parts = replace(outcome.error_parts, sampling=math.inf)
        message = f"{NO_VARIANCE.format(value=outcome.value)} {outcome.message}".rstrip()
    else:
        return _add_missed_fronts(job, outcome)
    job.record_decision("error_bound", "withdrawn", message)
    region_error = None if outcome.region_error is None else math.inf
    return replace(outcome, error_parts=parts, message=message, region_error=region_error)


def _add_missed_fronts(job: Job, outcome: Outcome) -> Outcome:
    """Return `outcome`, with the effect of a front that its value lacks added to its errors."""
    fronts = job.engine.equation.fronts or ()
    effect = max((front.estimate_missed_effect(outcome.value) for front in fronts), default=0)
    if not effect > 0:
        return outcome
    reason = "a front travels to x0 from beyond the sampled paths"
    job.record_decision("error_bound", f"widened by {effect:.2g}", reason)
    outcome = replace(
        outcome, error_parts=replace(outcome.error_parts, fit=outcome.error_parts.fit + effect)
    )
    magnitude, error = abs(outcome.value), outcome.error_parts.total
    if outcome.region_error is not None:
        # The effect is known at the centre alone, so it is charged to the whole region.
        magnitude = max(outcome.region_norm or magnitude, 1e-300)
        error = outcome.region_error * magnitude + effect
        outcome.region_error = error / magnitude
    if error > job.get_tolerance(magnitude):
        name, unit = describe_error(job, magnitude)
        outcome.message = MISSED_FRONT.format(name=name, error=error / unit)
    return outcome


def _describe_long_steps(job: Job, step_ratio: float) -> str:
    if job.dt:
        remedy = f"Lower dt to {job.dt / step_ratio:.2g}, or leave it to the library."
    elif job.max_seconds:
        remedy = f"Raise max_seconds to {math.ceil(2 * step_ratio * job.max_seconds)}."
    else:
        remedy = f"Divide the span by {math.ceil(step_ratio)}, or remove the fastest time scale."
    return (
        f"The error has no bound: the time steps are {step_ratio:.3g} times too long for the "
        f"equation's fastest time scale. {remedy}"
    )
