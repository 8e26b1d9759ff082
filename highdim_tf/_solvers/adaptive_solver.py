"""The pipeline that all solvers with a fitted model share."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from highdim_tf._core.errors import DivergenceError
from highdim_tf._pilot.positivity import (
    detect_growth_from_zero,
    find_positive_g_maximum,
    has_zeros,
)
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.affine import (
    AffineRefinement,
    finish_without_model,
    may_skip_model,
    try_payoffs_first,
)
from highdim_tf._solvers.controller import Candidate, run_adaptively, select_candidate
from highdim_tf._solvers.horizon import UnsampledSteadyStateError, choose_horizon, solve_finite_span
from highdim_tf._solvers.network_solver import NetworkSolver
from highdim_tf._solvers.positive import clamp_negative_values, solve_plain_or_log
from highdim_tf._solvers.refinement import Refinement
from highdim_tf._solvers.solver import Outcome
from highdim_tf._solvers.surrogate import SurrogateRefinement, may_use_surrogate
from highdim_tf._solvers.warm_start import try_warm_start

STEP_DATA_ADVICE = "A front that grows out of a step needs a positive g: smooth it with tf.sigmoid."


@dataclass(frozen=True, eq=False, repr=False)
class AdaptiveSolver(NetworkSolver):
    def run(self, job: Job) -> Outcome:
        """Choose the horizon, the estimator and the transform, then refine to the tolerance."""
        try:
            policy = choose_horizon(job, self) if job.engine.equation.is_stationary else None
        except UnsampledSteadyStateError:
            return solve_finite_span(job, self)
        if policy:
            return run_adaptively(job, Refinement(job, self, policy=policy))
        create_refinement: partial[Any] = partial(Refinement, job, self)
        if may_skip_model(job, self):
            payoffs = try_payoffs_first(job, self)
            if payoffs and (outcome := finish_without_model(job, self, payoffs)):
                return outcome
            create_refinement = partial(AffineRefinement, job, self, payoffs)
        elif may_use_surrogate(job, self):
            create_refinement = partial(SurrogateRefinement, job, self)
        else:
            reason = "model-free paths do not apply to this equation with these settings"
            job.record_decision("estimator", "fit a model", reason)
        if not job.initial:
            return self._run_cold(job, create_refinement)
        start_work, warm = job.engine.work, try_warm_start(job, self, create_refinement)
        is_stopped = job.engine.replicas.sum_workers(job.monitor.is_stop_requested)
        if warm and (not warm.message or is_stopped or job.max_seconds):
            return warm
        return self._retry_cold(job, create_refinement, warm, job.engine.work - start_work)

    def _retry_cold(
        self,
        job: Job,
        create_refinement: partial[Any],
        warm: Outcome | None,
        warm_work: float,
    ) -> Outcome:
        """Solve without `job.initial`, on the budget that there was before the warm start.

        Return the better of that outcome and `warm`.
        """
        cost, job.has_answer = job.engine.cost, False
        if warm:
            job.record_decision("model", "cold start", "the warm start missed the tolerance")
        cost.set_total(cost.total - warm_work)
        try:
            cold = self._run_cold(job, create_refinement)
        except DivergenceError:
            if warm:
                return warm
            raise
        finally:
            cost.set_total(cost.total + warm_work)
        if not (warm and cold.message):
            return cold
        candidates = (
            Candidate(each, name, each.region_error or each.error_parts.total)
            for each, name in ((cold, "cold start"), (warm, "warm start"))
        )
        return select_candidate(job, "model", "error", *candidates)

    def _run_cold(self, job: Job, create_refinement: partial[Any]) -> Outcome:
        if self.may_train and (max_g := find_positive_g_maximum(job)):
            return clamp_negative_values(
                job, solve_plain_or_log(job, self, create_refinement, max_g)
            )
        if self.may_train:
            detect_growth_from_zero(job)
        try:
            return clamp_negative_values(job, run_adaptively(job, create_refinement()))
        except DivergenceError as error:
            if "u" in job.engine.equation.source.names and has_zeros(job):
                error.args = (f"{error} {STEP_DATA_ADVICE}",)
            raise
