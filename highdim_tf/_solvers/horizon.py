"""Choose a finite horizon at which a stationary problem no longer depends on g."""

import copy
from collections import Counter
from dataclasses import replace

import numpy as np

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.types import Arrays
from highdim_tf._pilot.adjoint_decay import estimate_initial_horizon, estimate_truncation
from highdim_tf._pilot.policy_pilot import StationaryPolicy
from highdim_tf._pilot.time_scales import measure_rate_profile
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.discretisation import Discretisation, make_time_grid
from highdim_tf._solvers.first_round import relax_to_budget
from highdim_tf._solvers.horizon_continuation import HorizonContinuation
from highdim_tf._solvers.network_solver import NetworkSolver
from highdim_tf._solvers.solver import Outcome

# The truncation error may take this fraction of the tolerance; a longer horizon aims at a third of
# it.
TRUNCATION_FRACTION, TARGET_FRACTION = 0.1, 1 / 3
# The surviving mass at the first horizon per unit of rtol, and the range to which rtol is clipped.
MASS_PER_RTOL, RTOL_RANGE = 0.02, (1e-7, 1e-2)
# Each trial multiplies the horizon by a factor in this range.
HORIZON_GROWTH_RANGE = (1.2, 4.0)
MAX_TRIALS = 7
# There is no steady state if a perturbation still grows by e to this power over the span.
MAX_LOG_GROWTH = 20
# Trial fits that diverge are repeated with a quarter of the step, down to this many halvings.
MAX_HALVINGS = 4
NO_STEADY_STATE = (
    "The problem seems to have no steady state: {}. With tspan=(0, np.inf), paths must reach a "
    "dirichlet boundary, or f must fall with u, faster than f makes u grow. If it has one, give "
    "a g that is closer to it, or state a population as a DensityProblem."
)
BLOW_UP = "u or the paths blow up"
SLOW_RELAXATION = (
    "u approaches a steady state too slowly: it needs t = {horizon:.3g}, where the fits take more "
    "steps than the limit. Give a g that is closer to it, or state a "
    "population as a DensityProblem."
)
# While the adjoint grows, a fit whose u falls to this fraction of an earlier one has missed the
# data. So has one whose g, at the ends of the paths, falls to this fraction's fourth power.
LOST_FRACTION = 0.01
# The rtol of a finite span whose value replaces a steady state that has no error bound.
FALLBACK_RTOL = 0.05


class UnsampledSteadyStateError(Exception):
    """The paths leave the data as fast as f amplifies them, so no truncation can be bounded."""


def solve_finite_span(job: Job, solver: NetworkSolver) -> Outcome:
    """Return the solution at the equation's horizon, at an unknown distance from the limit."""
    equation = copy.copy(job.engine.equation)
    equation.is_stationary, equation.traces, equation.call_counts = False, {}, Counter()
    finite_job = job.with_equation(equation)
    finite_job.rtol = max(job.rtol, FALLBACK_RTOL)
    reason = "the paths leave the support of g while f amplifies them"
    job.record_decision("horizon", f"finite span of {equation.horizon:.3g}", reason)
    outcome = solver.run(finite_job)
    return replace(outcome, evidence=replace(outcome.evidence, is_truncated=True))


def choose_horizon(job: Job, solver: NetworkSolver) -> StationaryPolicy | None:
    """Set the equation's horizon. Return a policy, if the training paths must follow one."""
    try:
        _extend_horizon(job, solver, None)
    except DivergenceError:
        if not job.engine.equation.has_gradient_term:
            raise
        reason = "the fit of the controlled equation on the whole horizon diverged"
        job.record_decision("horizon", "continuation from shorter horizons", reason)
        continuation = HorizonContinuation(job, solver)
        _extend_horizon(job, solver, continuation)
        return continuation.policy
    return None


def _extend_horizon(
    job: Job, solver: NetworkSolver, continuation: HorizonContinuation | None
) -> None:
    """Set the equation's horizon, by coarse fits on longer ones until the truncation is small."""
    engine, equation = job.engine, job.engine.equation
    mass = MASS_PER_RTOL * float(np.clip(job.rtol or RTOL_RANGE[1], *RTOL_RANGE))
    outputs = job.run_checkpointed(
        "horizon", estimate_initial_horizon, engine, job.create_rng("horizon"), mass
    )
    horizon, onset = float(outputs["horizon"]), float(outputs["onset"])
    if np.isinf(horizon):
        # Only a fit can show the damping of an F that has none at g.
        if not (equation.may_decay or equation.obstacle):
            raise DivergenceError(NO_STEADY_STATE.format("some paths never reach the boundary"))
        horizon = onset = 1.0
    halvings, max_magnitude, last_horizon = 0, 0.0, horizon
    error, decay, max_g_magnitude = np.inf, 0.0, 0.0
    for trial in range(MAX_TRIALS):
        equation.set_horizon(horizon, onset)
        measure_rate_profile(job)
        relax_to_budget(job, solver)
        solver.check(equation, job.dt)
        if continuation:
            outputs = _run_continued_trial(job, continuation, onset, trial)
        else:
            is_relaxing = error < max_magnitude and decay > 0
            failure = SLOW_RELAXATION if is_relaxing else NO_STEADY_STATE.format(BLOW_UP)
            failure = failure.format(horizon=horizon)
            outputs, halvings = _run_trial(job, solver, halvings, f"horizon{trial}", failure)
        names = "truncation", "size", "decay", "g_magnitude"
        error, magnitude, decay, g_magnitude = (float(outputs[name]) for name in names)
        target_error = TRUNCATION_FRACTION * job.get_tolerance(magnitude)
        if error <= target_error or (
            error < magnitude and (job.is_out_of_time or trial == MAX_TRIALS - 1)
        ):
            reason = f"the truncation error is {error:.2g}, and its target {target_error:.2g}"
            job.record_decision("horizon", f"{horizon:.3g}", reason)
            return
        is_lost = magnitude <= LOST_FRACTION * max_magnitude
        is_lost |= g_magnitude < LOST_FRACTION**4 * max_g_magnitude
        if np.isinf(error) and is_lost and not continuation:
            equation.set_horizon(last_horizon, onset)
            raise UnsampledSteadyStateError
        max_magnitude, last_horizon = max(max_magnitude, magnitude), horizon
        max_g_magnitude = max(max_g_magnitude, g_magnitude)
        if decay * horizon < -MAX_LOG_GROWTH:
            break
        extension = (
            np.log(error / (TARGET_FRACTION * target_error + 1e-300)) / decay
            if decay > 0
            else np.inf
        )
        horizon *= float(np.clip(1 + extension / horizon, *HORIZON_GROWTH_RANGE))
    raise DivergenceError(
        NO_STEADY_STATE.format(f"u still changes after t = {equation.horizon:.3g}")
    )


def _run_continued_trial(
    job: Job, continuation: HorizonContinuation, onset: float, trial: int
) -> Arrays:
    """Return the outputs of `truncation` for a fit that follows the policy of the last one."""
    engine, horizon, label = job.engine, job.engine.equation.horizon, f"continued{trial}"
    try:
        if not trial:
            continuation.approach(horizon, onset)
            engine.equation.set_horizon(horizon, onset)
        model = continuation.fit(label)
    except DivergenceError as error:
        raise DivergenceError(NO_STEADY_STATE.format(BLOW_UP)) from error
    return job.run_checkpointed(
        f"{label}-tail", estimate_truncation, engine, model, job.create_rng(label)
    )


def _run_trial(
    job: Job, solver: NetworkSolver, first: int, label: str, failure: str
) -> tuple[Arrays, int]:
    """Fit from `first` halvings on. Return the outputs of `truncation`, and the halvings needed.

    If every fit diverges, raise `DivergenceError` with the message `failure`.
    """
    engine, halvings = job.engine, first
    while True:
        nodes, fit_label = make_time_grid(engine.equation, job.dt, halvings), f"{label}_{halvings}"
        try:
            model = solver.fit(
                job, nodes, Discretisation(halvings, size=-1, trained=False), None, fit_label
            )
            return job.run_checkpointed(
                f"{fit_label}-tail", estimate_truncation, engine, model, job.create_rng(fit_label)
            ), halvings
        except DivergenceError as error:
            if job.dt or halvings >= MAX_HALVINGS:
                raise DivergenceError(failure) from error
            halvings += 2
