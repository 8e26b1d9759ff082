"""The interface between `solve` and a solver, and the message for a missed tolerance."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from highdim_tf._core.accuracy import ErrorParts, Evidence
from highdim_tf._core.settings import Settings
from highdim_tf._core.stats import SolveStats
from highdim_tf._core.traced import compute_digest
from highdim_tf._core.types import Array
from highdim_tf._equation.equation import Equation
from highdim_tf._model.pilot_statistics import PilotStatistics
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.rare_events import RareEvents, find_rare_events
from highdim_tf._runtime.job import Job
from highdim_tf._solution.pending import Completion

# An answer whose error bound is below this fraction of the magnitude of g may be zero.
NEAR_ZERO_FRACTION = 0.1
# The largest max_seconds that a message suggests.
MAX_ADVISED_SECONDS = 3600
# For each error component, why it can exceed the answer, and the remedy.
FAILURE_ADVICE = {
    "sampling": "a few paths dominate the answer, or it is near zero; give atol, or shorten tspan",
    "time_step": "the steps do not resolve the equation; shorten tspan, or smooth a steep term",
    "fit": "the model has not learned u; shorten tspan, or solve from later times in stages",
    "draws": "too few draws of y hit the integrand; centre and scale the sampler on its mass",
}


@dataclass
class Outcome:
    value: float
    error_parts: ErrorParts
    # Why the tolerance was missed and what to do about it; empty if it was met.
    message: str
    model: ValueFunction | None = None
    region_error: float | None = None
    completion: Completion | None = None
    evidence: Evidence = field(default_factory=Evidence)
    # `solve` adds the dtype, the work and the decisions.
    stats: SolveStats | None = None
    # The RMS of u over the region, to which `region_error` is relative.
    region_norm: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Solver(Settings, ABC):
    @abstractmethod
    def check(self, equation: Equation, dt: float | None) -> None:
        """Raise `ValueError`, naming the feature, if this solver does not support `equation`."""

    @abstractmethod
    def run(self, job: Job) -> Outcome: ...

    def fingerprint(self, equation: Equation) -> str:
        """Return a hash of the settings, which identifies the solver in a checkpoint."""
        return compute_digest(type(self).__name__, *vars(self).values())

    def _reject_unsupported(self, unsupported: dict[str, object]) -> None:
        """Raise `ValueError` that names each feature in `unsupported` whose value is truthy."""
        if names := [name for name, present in unsupported.items() if present]:
            raise ValueError(
                f"{type(self).__name__} cannot solve a problem with {' or '.join(names)}; "
                "use DeepSplitting."
            )


def search_rare_events(job: Job, nodes: Array) -> RareEvents:
    """Run `find_rare_events` on the grid `nodes`, and record a decision to use its proposal."""
    events = find_rare_events(job, nodes)
    if events.proposal:
        job.record_decision("sampling", "importance sampling", "rare events affect the answer")
    return events


def describe_error(job: Job, magnitude: float) -> tuple[str, float]:
    """Return the solution's attribute that the tolerance applies to, and that attribute's unit."""
    return (
        ("region_error", max(magnitude, 1e-300))
        if job.engine.equation.is_region
        else ("error", 1.0)
    )


def describe_shortfall(
    job: Job,
    parts: ErrorParts,
    magnitude: float,
    pilot_stats: PilotStatistics,
    remedies: dict[str, str],
) -> str:
    """Return a message with the largest component of `parts` and its remedy, or "" if converged.

    `magnitude` is the answer's magnitude. `remedies` overrides the advice by component.
    """
    if pilot_stats.missed_mass > 0:
        remedies = remedies | {
            "draws": "a sampler misses the mass of its integral; centre and scale it on that mass"
        }
    if np.isinf(pilot_stats.missed_mass):
        return f"An integrand was zero at every draw. Unless you meant that, {remedies['draws']}."
    tolerance = job.get_tolerance(magnitude)
    if parts.total <= tolerance:
        return ""
    largest = max(vars(parts), key=vars(parts).__getitem__)
    name, unit = describe_error(job, magnitude)
    component_text = f"Its largest part is {largest} ({vars(parts)[largest] / unit:.2g})"
    summary = f"The {name} {parts.total / unit:.2g} misses the tolerance {tolerance / unit:.2g}."
    if (
        magnitude / 2 <= parts.total < NEAR_ZERO_FRACTION * pilot_stats.g_magnitude
        and largest not in remedies
    ):
        advice = "the answer is indistinguishable from zero, so give an absolute tolerance atol"
    elif magnitude <= parts.total:
        summary = (
            f"The solve failed: its {name} {parts.total / unit:.2g} exceeds the answer itself."
        )
        advice = remedies.get(largest, FAILURE_ADVICE[largest])
    else:
        # The sampling error falls with the square root of the work, and the others at least as
        # fast.
        seconds = (
            1.5
            * (parts.total / max(tolerance, 1e-150)) ** 2
            * max(job.engine.work, job.max_seconds or 0, 1)
        )
        advice = f"loosen rtol to {float(f'{1.05 * parts.total / magnitude:.2g}'):g}"
        if seconds <= MAX_ADVISED_SECONDS:
            advice += f", or try max_seconds={float(f'{seconds:.2g}'):g}"
        else:
            advice += ", since max_seconds would have to exceed an hour"
        advice = remedies.get(largest, advice)
    return f"{summary} {component_text}: {advice}."
