"""Policy iteration, for a control that enters sigma.

Each round fits the value of a policy, then fits the next policy to the Hamiltonian's optimum at
that value. The best policy is then evaluated as an ordinary equation, and its optimality gap is
added to the error.
"""

from dataclasses import dataclass, replace

import numpy as np

from highdim_tf._core.accuracy import CONFIDENCE_FACTOR
from highdim_tf._core.errors import DivergenceError, DomainError
from highdim_tf._core.traced import Traced
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation.improvement import Improvement, PolicyImprover
from highdim_tf._fitting.policy import PolicyFit
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.time_scan import TimeScan
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.controller_settings import SETTINGS
from highdim_tf._solvers.deep_splitting import DeepSplitting
from highdim_tf._solvers.discretisation import DEFAULT_DRAWS
from highdim_tf._solvers.ensemble import fit_ensemble
from highdim_tf._solvers.horizon import choose_horizon
from highdim_tf._solvers.solver import Outcome, Solver, describe_error

# The margin for using the fitted paths and Hessian in place of the optimal ones.
SAFETY_FACTOR = 1.25
# The iteration ends at a gap of this fraction of the tolerance, or of the second once it stalls.
GAP_FRACTION, STALLED_GAP_FRACTION = 0.25, 0.6
# A round that leaves this fraction of the smallest gap has stalled, and the next fit is larger.
STALL_RATIO = 0.6
FIRST_SIZE, LAST_SIZE, MAX_ROUNDS = 1, 3, 12
# The Hessian averages few independent fits, and many once the gap is below this many tolerances.
FEW_FITS, MANY_FITS, LARGE_GAP_RATIO = 2, 4, 12
# The budget fraction for the rounds while the gap exceeds the tolerance, and once it does not.
BUDGET_FRACTIONS = (0.7, 0.35)
# The policy's evaluation gets at least this fraction of the tolerance, or of a gap that exceeds it.
MIN_TOLERANCE_FRACTION = 0.25
# The fits determine the magnitude of u, and so the tolerance, only within this factor.
SIZE_MARGIN = 1.05
# If the gap is below this fraction of the other errors, the message keeps their remedy.
MINOR_GAP_FRACTION = 0.1
# Near a kink of g the policy switches faster, so breakpoints leave these fractions of the span.
GRADING = (0.5, 0.2, 0.05)
# The Hamiltonian counts as unbounded at this fraction of the points, in this many rounds in a row.
UNBOUNDED_FRACTION, UNBOUNDED_ROUNDS = 0.5, 3


@dataclass
class Round:
    """One evaluated policy. `magnitude` is the RMS of u."""

    policy: Traced
    equation: Equation
    model: ValueFunction
    improvement: Improvement
    # Bounds the policy's distance from the optimum; over a region, its root mean square.
    gap: float
    magnitude: float
    unbounded_fraction: float


class PolicyIteration:
    def __init__(self, job: Job) -> None:
        self.job, self.equation = job, job.engine.equation
        assert self.equation.feedback
        self.feedback, self.policies = self.equation.feedback, PolicyFit(job)
        self.is_kinked = False
        if self.equation.source.names & {"u_y", "grad_u_y"}:
            raise ValueError(
                "sigma names control, which cannot be combined with an integral that reads "
                "u at y. State such a term as jumps."
            )

    def solve(self, solver: Solver) -> tuple[Equation, Outcome]:
        """Return the equation under the best policy found, and its outcome."""
        best = self._iterate()
        reason = f"its optimality gap {best.gap:.2g} is the smallest, and is added to the error"
        self.job.record_decision("policy", "evaluate the best policy", reason)
        gap_fraction = best.gap / (self.job.get_tolerance(max(best.magnitude, best.gap)) or 1)
        tolerance_fraction = max(
            1 - SIZE_MARGIN * gap_fraction, MIN_TOLERANCE_FRACTION * max(gap_fraction, 1)
        )
        job = self._create_policy_job(best.policy)
        outcome = solver.run(
            replace(job, rtol=tolerance_fraction * job.rtol, atol=tolerance_fraction * job.atol)
        )
        return job.engine.equation, self._add_gap(outcome, best)

    def _iterate(self) -> Round:
        """Improve the policy until its gap is small or the budget ends; return the best round."""
        job, size, start_work = self.job, FIRST_SIZE, self.job.engine.work
        job.record_decision("policy", "policy iteration", "the control enters sigma")
        initial_control = PolicyImprover(self.feedback, job.engine).choose_initial_control()
        rounds = [
            self._run_round(
                self.feedback.make_constant_policy(initial_control), size, FEW_FITS, "policy0"
            )
        ]
        last = best = rounds[0]
        has_stalled = False
        for index in range(1, MAX_ROUNDS):
            tolerance, size = job.get_tolerance(best.magnitude), size + has_stalled
            if best.gap <= (STALLED_GAP_FRACTION if has_stalled else GAP_FRACTION) * tolerance:
                break
            expected_work = (job.engine.work - start_work) * (
                SETTINGS.cost_factors["fit"] if has_stalled else 1
            )
            if size > LAST_SIZE or not self._can_afford(expected_work, best.gap < tolerance):
                break
            start_work, label, targets = job.engine.work, f"policy{index}", last.improvement.targets
            reason = f"the optimality gap is {best.gap:.2g}, and the tolerance {tolerance:.2g}"
            job.record_decision("policy", f"improvement {index}", reason)
            policy = self.policies.fit(last.equation, last.model, targets, label)
            fit_count = (
                MANY_FITS if has_stalled or best.gap < LARGE_GAP_RATIO * tolerance else FEW_FITS
            )
            try:
                last = self._run_round(policy, size, fit_count, label)
            except DivergenceError, DomainError:
                # The paths left the functions' domain, so the next update is halved.
                targets.control = (targets.control + last.improvement.controls) / 2
                has_stalled = False
                continue
            rounds.append(last)
            if len(rounds) >= UNBOUNDED_ROUNDS and _are_unbounded(rounds):
                break
            has_stalled = bool(last.gap > STALL_RATIO * best.gap) and not _are_unbounded([last])
            best = min(best, last, key=lambda each: each.gap)
        if _are_unbounded(rounds) and best.gap > job.get_tolerance(best.magnitude):
            raise ValueError(self.feedback.unbounded_message)
        return best

    def _can_afford(self, work: float, is_good: bool) -> bool:
        """Whether the budget allows `work` more. `is_good`: the gap meets the tolerance."""
        job, fraction = self.job, BUDGET_FRACTIONS[1 if is_good else 0]
        if job.max_seconds:
            return not replace(job, max_seconds=fraction * job.max_seconds).is_out_of_time
        total = job.engine.replicas.average_workers(job.engine.work + work)
        return bool(total < fraction * job.budget) and not job.is_out_of_time

    def _run_round(self, policy: Traced, size: int, fits: int, label: str) -> Round:
        """Evaluate `policy` by `fits` independent fits of `size`, and bound its gap."""
        job = self._create_policy_job(self.feedback.stop_policy_gradient(policy)).with_sampling(
            DEFAULT_DRAWS, None
        )
        equation, replicas = job.engine.equation, job.engine.replicas
        if equation.is_stationary:
            choose_horizon(job, DeepSplitting())
        equation.add_breakpoints(TimeScan(job).find_breakpoints())
        models = fit_ensemble(job, size, fits, label)
        model = models[0]
        self.is_kinked |= bool(model.diagnostics.kinked)
        improvement = PolicyImprover(self.feedback, job.engine).improve_along_paths(
            models, job.create_rng(label, "paths")
        )
        gaps = improvement.gaps ** (2 if equation.is_region else 1)
        sums = [
            gaps.mean(),
            gaps.var() / len(gaps),
            np.mean(improvement.values**2),
            improvement.unbounded_fraction,
        ]
        mean, variance, mean_square, unbounded_fraction = replicas.average_workers(sums)
        gap = (mean + CONFIDENCE_FACTOR * np.sqrt(variance)) ** (0.5 if equation.is_region else 1)
        return Round(
            policy,
            equation,
            model,
            improvement,
            SAFETY_FACTOR * gap,
            np.sqrt(mean_square),
            unbounded_fraction,
        )

    def _create_policy_job(self, policy: Traced) -> Job:
        """Return the job that evaluates `policy`, on the same budget."""
        equation = Equation(self.equation.problem, self.equation.dtype, policy=policy)
        if self.is_kinked and not equation.is_stationary:
            equation.add_breakpoints(equation.horizon * (1 - np.array(GRADING)))
        return self.job.with_equation(equation)

    def _add_gap(self, outcome: Outcome, best: Round) -> Outcome:
        """Add the optimality gap of `best` to the errors of `outcome`, and update its message."""
        error, magnitude, gap = outcome.error_parts.total, abs(outcome.value), best.gap
        outcome.error_parts = replace(outcome.error_parts, fit=outcome.error_parts.fit + gap)
        if outcome.region_error is not None:
            error, magnitude = outcome.region_error * best.magnitude, best.magnitude
            outcome.region_error += gap / max(magnitude, 1e-300)
        tolerance = self.job.get_tolerance(magnitude)
        total, is_minor = error + gap, gap < MINOR_GAP_FRACTION * error
        if total <= tolerance:
            # The evaluation may have missed only its fraction of the tolerance. An integrand that
            # was zero at every draw still fails.
            misses_integrand = outcome.model and np.isinf(outcome.model.pilot_stats.missed_mass)
            outcome.message = outcome.message if misses_integrand else ""
        elif not (outcome.message and is_minor):
            name, unit = describe_error(self.job, magnitude)
            outcome.message = (
                f"The {name} {total / unit:.2g} misses the tolerance {tolerance / unit:.2g}. It "
                f"includes {gap / unit:.2g}, by which the policy may miss the best one: "
                "loosen rtol to "
                f"{1.1 * total / max(magnitude, 1e-300):.2g}, or raise max_seconds."
            )
        return outcome


def _are_unbounded(rounds: list[Round]) -> bool:
    """Whether the Hamiltonian was unbounded in the last `UNBOUNDED_ROUNDS` of `rounds`."""
    return all(each.unbounded_fraction > UNBOUNDED_FRACTION for each in rounds[-UNBOUNDED_ROUNDS:])
