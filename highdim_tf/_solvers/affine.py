"""Decide whether an affine equation's answer comes from a model or from model-free paths."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.traced import NONSMOOTH_OPS
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation.extrapolation import Extrapolation
from highdim_tf._estimation.model_free import supports_model_free
from highdim_tf._estimation.point import PointEstimator
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.time_scales import measure_rate_profile
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.actions import Action
from highdim_tf._solvers.completion import DeferredStages
from highdim_tf._solvers.controller import (
    Candidate,
    improve_approximation,
    run_adaptively,
    select_candidate,
)
from highdim_tf._solvers.controller_settings import SETTINGS
from highdim_tf._solvers.discretisation import Discretisation
from highdim_tf._solvers.first_round import estimate_round_work, run_time_scan
from highdim_tf._solvers.network_solver import NetworkSolver
from highdim_tf._solvers.payoffs import PayoffApproximation
from highdim_tf._solvers.refinement import Refinement
from highdim_tf._solvers.solver import Outcome
from highdim_tf._solvers.time_forecast import check_time_limit

# Before any fit, model-free paths may take this multiple of the work of a first round, whose
# tracing counts as the second number.
MAX_WORK_MULTIPLE, TRACING_WORK = 4, 1.0
# After a fit, they are tried once sampling the residual needs this much work, which is about that
# of tracing them; or once the model's steps have been halved this often.
TRIAL_WORK, MODEL_HALVINGS = 0.25, 2
# The further variance reduction expected of Sobol points, beyond what their batches show.
MAX_COST_RATIO = 2
# Above this many intervals in the coarsest grid, a fit costs more than trying model-free paths.
MANY_INTERVALS = 16


def may_skip_model(job: Job, solver: NetworkSolver) -> bool:
    """Whether model-free paths can give the answer for this equation and these settings."""
    equation = job.engine.equation
    is_supported = solver.scheme_order == 2 and not equation.is_region
    return (
        is_supported
        and supports_model_free(equation)
        and (not job.dt or equation.has_exact_payoffs)
    )


def has_rough_data(equation: Equation) -> bool:
    """Whether g may have a kink or a jump, or Dirichlet boundaries or events may cause one."""
    return bool(equation.has_dirichlet_or_events or equation.g.traced.operations & NONSMOOTH_OPS)


def prefers_payoffs(job: Job, solver: NetworkSolver) -> bool:
    """Whether to try model-free paths before any fit.

    They come first where a model would reduce the variance little, as with kinks, Dirichlet
    boundaries and events, and where a fit would take many steps.
    """
    equation = job.engine.equation
    if job.dt or equation.feedback or not solver.may_refit:
        return False
    if has_rough_data(equation):
        return True
    measure_rate_profile(job)
    return len(equation.rate_profile.refine_grid(np.array([0, equation.horizon]))) > MANY_INTERVALS


def try_payoffs_first(job: Job, solver: NetworkSolver) -> PayoffApproximation | None:
    """Return a model-free estimate on a limited budget; None if not preferred or if it diverges."""
    if not prefers_payoffs(job, solver):
        reason = "the equation is affine, but its data are smooth or the settings ask for a fit"
        job.record_decision("estimator", "fit a model", reason)
        return None
    reason = "the equation is affine, with kinks, boundaries, events or many time steps"
    job.record_decision("estimator", "try model-free paths", reason)
    try:
        payoffs = PayoffApproximation(job, solver, run_time_scan(job, solver))
        fit_work = TRACING_WORK + estimate_round_work(job, solver, Discretisation())
        improve_approximation(job, payoffs, job.engine.work + MAX_WORK_MULTIPLE * fit_work)
    except DivergenceError as error:
        job.record_decision("estimator", "fit a model", f"model-free paths failed: {error}")
        return None
    return payoffs


def finish_without_model(
    job: Job, solver: NetworkSolver, payoffs: PayoffApproximation
) -> Outcome | None:
    """Return the outcome of `payoffs` with a deferred fit, or None if a model is needed now.

    It is needed if `payoffs` missed the target with budget left, or if callbacks observe the fit.
    """
    is_finished = payoffs.meets_target or job.work_left <= 0 or job.is_out_of_time
    if not is_finished or job.engine.replicas.sum_workers(bool(job.monitor.model)):
        reason = "callbacks observe the fit" if is_finished else "model-free paths converge slowly"
        job.record_decision("estimator", "fit a model", reason)
        return None
    job.record_decision("model", "deferred to the first evaluation", "the answer needs no model")
    outcome = payoffs.build_outcome()
    assert isinstance(outcome.completion, DeferredStages)
    first_fit = partial(_fit_deferred_model, solver, payoffs)
    return replace(outcome, completion=replace(outcome.completion, first_fit=first_fit))


def _fit_deferred_model(
    solver: NetworkSolver, payoffs: PayoffApproximation, job: Job
) -> ValueFunction:
    """Run the deferred fit, for a solve whose answer came from `payoffs`."""
    check_time_limit(job, solver, fits_model=True)
    refinement = AffineRefinement(job, solver, payoffs)
    refinement.is_answered = True
    model = run_adaptively(job, refinement).model
    assert model
    return model


class AffineRefinement(Refinement):
    """A refinement that switches to model-free paths if a trial shows that they are cheaper.

    The model is then no longer refined, and serves only evaluations.
    """

    def __init__(
        self,
        job: Job,
        solver: NetworkSolver,
        payoffs: PayoffApproximation | None,
        max_work: float = math.inf,
    ) -> None:
        super().__init__(job, solver, max_work)
        self.payoffs, self.is_trial_pending = payoffs, True
        self.is_answered = bool(payoffs and payoffs.meets_target)
        self.selected_payoffs: PayoffApproximation | None = None

    @property
    def meets_target(self) -> bool:
        return (
            (self.is_answered or self.selected_payoffs.meets_target)
            if self.selected_payoffs
            else super().meets_target
        )

    @property
    def predicted_error_ratio(self) -> float:
        if not self.selected_payoffs:
            return super().predicted_error_ratio
        best = self.selected_payoffs.best
        return best.summarize().forecast_error(self.job.work_left) / max(best.target_error, 1e-300)

    def refine(self) -> bool:
        if not self.selected_payoffs:
            return super().refine()
        with suppress(DivergenceError):
            return self.selected_payoffs.refine() or self.selected_payoffs.sample()
        # A rare path can diverge long after the first batch.
        self.job.record_decision("estimator", "residual", "a model-free path diverged")
        self.selected_payoffs = self.payoffs = None
        return True

    def sample(self) -> bool:
        return not self.selected_payoffs and super().sample()

    def build_outcome(self) -> Outcome:
        point, payoffs = self.planner.select_best().estimator, self.selected_payoffs or self.payoffs
        if not payoffs:
            return super().build_outcome()
        answer = payoffs.best.estimator
        candidates = [Candidate(True, "model_free", answer.error_parts.total)]
        if not self.is_answered:
            candidates.append(Candidate(False, "residual", point.error_parts.total))
        if not select_candidate(self.job, "estimator", "error", *candidates):
            return super().build_outcome()
        assert isinstance(point, PointEstimator) and isinstance(answer, Extrapolation)
        outcome = payoffs.build_outcome()
        assert outcome.stats
        stats = replace(outcome.stats, model=self.solver.get_model_kind(point.model))
        return replace(outcome, model=self._finalise_model(point, answer), stats=stats)

    def _refine_to(self, action: Action) -> bool:
        if self.is_trial_pending and self._is_trial_due(action.discretisation):
            self.is_trial_pending = False
            with suppress(DivergenceError):
                self.selected_payoffs = self.payoffs if self.is_answered else self._run_trial()
        return bool(self.selected_payoffs) or super()._refine_to(action)

    def _is_trial_due(self, finer: Discretisation | None) -> bool:
        """Whether to try model-free paths before the planned refinement `finer`.

        Halvings of the model's steps come first, up to `MODEL_HALVINGS`, since evaluations gain
        from them.
        """
        planner, last = self.planner, self.planner.attempts[-1]
        current = last.discretisation
        is_same_model = finer and finer.trained == current.trained and not planner.variance_trial
        if finer and is_same_model and finer.halvings > current.halvings:
            return current.halvings >= MODEL_HALVINGS
        return last.summarize().estimate_sampling_work(planner.get_target_error(last)) > TRIAL_WORK

    def _run_trial(self) -> PayoffApproximation | None:
        """Return the model-free estimate if its work-normalized variance beats the residual's."""
        last = self.planner.attempts[-1]
        halvings, rare = max(last.discretisation.halvings, 0), last.estimator.rare_events
        payoffs = self.payoffs or PayoffApproximation(
            self.job, self.solver, self.scan, halvings, rare
        )
        trial = payoffs.best.estimator
        max_bias = SETTINGS.costly_bias_fraction * self.planner.get_target_error(last)
        allowed_bias = max(last.estimator.error_parts.time_step, max_bias, 1e-300)
        step_factor = max(trial.significant_errors.time_step / allowed_bias, 1)
        new, old = (
            each.standard_error**2 * each.work_factor * each.work
            for each in (trial, last.estimator)
        )
        candidates: list[Candidate[PayoffApproximation | None]] = [
            Candidate(payoffs, "model_free", step_factor * new),
            Candidate(None, "residual", MAX_COST_RATIO * old),
        ]
        return select_candidate(self.job, "estimator", "work-normalized variance", *candidates)
