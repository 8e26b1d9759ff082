"""The state of a sequence of fits, which connects a running solve to `choose_action`."""

import math
from dataclasses import dataclass, replace

from highdim_tf._equation.grid import MAX_STEPS
from highdim_tf._estimation.residual_estimator import ResidualEstimator
from highdim_tf._fitting.initial_model import has_missing_features
from highdim_tf._fitting.training_plan import estimate_training_work
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.actions import (
    Action,
    AttemptSummary,
    GridLimits,
    History,
    assess_variance_trial,
    choose_action,
    compute_target_error,
)
from highdim_tf._solvers.controller import Candidate, select_candidate
from highdim_tf._solvers.controller_settings import SETTINGS
from highdim_tf._solvers.discretisation import (
    TARGET_PATH_BYTES,
    Discretisation,
    estimate_path_bytes,
    make_time_grid,
)
from highdim_tf._solvers.forecast import Forecast, select_best_estimate


@dataclass
class Attempt(Forecast):
    """One fit on `discretisation`, and its estimator."""

    estimator: ResidualEstimator
    discretisation: Discretisation

    @property
    def is_usable(self) -> bool:
        """Whether the bias is small enough beside the answer for the attempt to be usable."""
        estimator = self.estimator
        bias = estimator.error_parts.bias - estimator.branch_error
        return bias < SETTINGS.usable_bias_fraction * estimator.magnitude

    @property
    def has_diverged(self) -> bool:
        """Whether a network's bias exceeds the magnitude of u.

        Its damped control keeps even a blow-up finite, so this is the only symptom of one.
        """
        magnitude = max(self.estimator.magnitude, self.estimator.pilot_stats.g_magnitude)
        bias = self.estimator.significant_errors.bias - self.estimator.branch_error
        return bool(self.discretisation.trained and bias > magnitude)

    def predict_model_error(self, work: float) -> float:
        """Return the fit and sampling errors, which depend on the model, after `work` more."""
        errors = self.estimator.significant_errors
        return self.summarize().forecast_error(work) - errors.time_step - errors.draws

    def summarize_attempt(self) -> AttemptSummary:
        model = self.estimator.model
        flags = has_missing_features(model), bool(model.diagnostics.kinked), model.log_link
        is_pointwise = bool(self.estimator.main_level.probe_count)
        return AttemptSummary(self.summarize(), self.discretisation, *flags, is_pointwise)


class Planner:
    """Holds the latest two attempts, and applies the controller's decisions to them.

    `remedies` maps each error component that user settings pin to the advice for it.
    """

    def __init__(self, job: Job, remedies: dict[str, str], min_paths: int, may_train: bool) -> None:
        self.job, self.equation, self.min_paths = job, job.engine.equation, min_paths
        self.remedies = remedies
        if job.dt is not None:
            self.remedies["time_step"] = "lower dt, or leave it to the library"
        self.attempts: list[Attempt] = []
        self.tried: list[Discretisation] = []
        # Whether the network is still untried, and the least-squares attempt that it must beat.
        self.may_train = may_train
        self.fallback: Attempt | None = None
        # The `Action.variance_trial` of the latest attempt, and `History.work_ratios`.
        self.variance_trial = ""
        self.work_ratios = dict(SETTINGS.initial_work_ratios)
        if not self.equation.source.terms:
            del self.work_ratios["draws"]

    def get_target_error(self, attempt: Attempt) -> float:
        """Return the target error of `attempt`; see `compute_target_error`."""
        return compute_target_error(attempt.summarize(), self.remedies)

    def plan_action(self) -> Action:
        """Return the controller's action after the latest attempt, and update the state for it."""
        action = choose_action(self._build_history())
        self.variance_trial = action.variance_trial
        if action.pins_fit:
            self.remedies["fit"] = self.remedies["time_step"]
        return action

    def add(self, attempt: Attempt) -> None:
        """Keep `attempt`, unless it shows that the network does worse than least squares did."""
        if attempt.discretisation.trained and self.may_train:
            self.may_train, self.variance_trial = False, ""
            self.fallback, self.attempts = self.attempts[-1] if self.attempts else None, []
        self.attempts = [*self.attempts[-1:], attempt]
        if fallback := self.fallback:
            work = self.job.work_left / 2
            weight = max(SETTINGS.network_error_multiple / 2**attempt.discretisation.size, 1)
            candidates = (
                Candidate(attempt, "network", attempt.predict_model_error(work)),
                Candidate(fallback, "least_squares", weight * fallback.predict_model_error(work)),
            )
            if (
                select_candidate(self.job, "model", "weighted forecast error", *candidates)
                is fallback
            ):
                self.attempts, self.fallback, self.variance_trial = [fallback], None, ""

    def review_variance_trial(self) -> None:
        """If the latest attempt was a variance trial, learn from it, and revert it if it failed."""
        if self.variance_trial:
            is_kept, self.work_ratios = assess_variance_trial(
                self._build_history(), self.variance_trial
            )
            if not is_kept:
                reason = "it raised the work-normalized variance and reduced no bias"
                self.job.record_decision("refinement", "revert the last fit", reason)
                self.attempts = self.attempts[:1]

    def propose_after_divergence(self, discretisation: Discretisation) -> Discretisation | None:
        """Return a fit of the other kind of model, if that helps more than shorter steps."""
        if discretisation.trained and (fallback := self.fallback) and fallback.is_usable:
            self.job.record_decision("model", "least_squares", "the network diverged")
            self.attempts, self.fallback = [fallback], None
            return self.plan_action().discretisation
        is_off_policy = self._may_be_off_policy and not discretisation.trained
        if is_off_policy and self.can_afford_training(discretisation.draws):
            return self.adapt_to_network(replace(discretisation, size=0))
        return None

    def select_best(self) -> Attempt:
        """Return the attempt on which to spend the remaining work."""
        latest, attempts = self.attempts[-1], [*self.attempts, *filter(None, [self.fallback])]
        return select_best_estimate(
            attempts, latest, self.get_target_error(latest), self.job.work_left
        )

    def can_afford_training(self, draws: int) -> bool:
        max_work = SETTINGS.refinement_work_fraction * self.job.work_left
        return self._estimate_training_work(draws) < max_work

    def adapt_to_network(self, discretisation: Discretisation) -> Discretisation:
        return self._compute_grid_limits().switch_to_network(discretisation)

    def may_halve(self, discretisation: Discretisation, halvings: int) -> bool:
        return self._compute_grid_limits().allows_halving(discretisation, halvings)

    @property
    def _may_be_off_policy(self) -> bool:
        """Whether a gradient term may explain a poor fit. Shorter steps are tried first."""
        return self.equation.has_gradient_term and len(self.tried) > 1

    def _estimate_training_work(self, draws: int) -> float:
        return (
            estimate_training_work(self.job.engine.with_sampling(draws, None))
            if self.may_train
            else math.inf
        )

    def _compute_grid_limits(self) -> GridLimits:
        """Return the limits that dt, `MAX_STEPS` and the memory of the training paths set."""
        if self.job.dt is not None:
            return GridLimits(1, -math.inf)
        base_count, limit = len(make_time_grid(self.equation, None, 0)) - 1, -math.inf
        for halvings in range(-2, SETTINGS.max_halvings + 1):
            step_count = int(base_count * 2**halvings)
            byte_count = self.min_paths * estimate_path_bytes(self.equation, step_count)
            if step_count <= MAX_STEPS and byte_count < 2 * TARGET_PATH_BYTES:
                limit = halvings
        return GridLimits(base_count, limit)

    def _build_history(self) -> History:
        equation = self.equation
        return History(
            latest=self.attempts[-1].summarize_attempt(),
            previous=self.attempts[0].summarize_attempt(),
            attempted=tuple(self.tried),
            work_ratios=self.work_ratios,
            pinned_components=tuple(self.remedies),
            spent_work=self.job.engine.work,
            remaining_work=self.job.work_left,
            grid_limits=self._compute_grid_limits(),
            estimate_training_work=self._estimate_training_work,
            may_be_off_policy=self._may_be_off_policy,
            has_gradient_term=equation.has_gradient_term,
            has_hamiltonian=bool(equation.hamiltonian),
            has_named_integrals=bool(equation.source.keys),
            is_region=equation.is_region,
        )
