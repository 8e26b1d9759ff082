"""Adaptive refinement of a fitted model and its residual estimator."""

import math
from contextlib import suppress
from dataclasses import replace

from highdim_tf._core.accuracy import ErrorParts
from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.stats import SolveStats
from highdim_tf._core.traced import compute_digest
from highdim_tf._estimation.estimator import Estimator
from highdim_tf._estimation.extrapolation import Extrapolation
from highdim_tf._estimation.point import PointEstimator
from highdim_tf._estimation.region import RegionEstimator
from highdim_tf._estimation.residual_estimator import ResidualEstimator
from highdim_tf._estimation.richardson import Richardson
from highdim_tf._estimation.track import compute_track, match_start_value
from highdim_tf._fitting.coverage import compute_covered_ranges
from highdim_tf._fitting.labels import can_label
from highdim_tf._fitting.network_stages import resample_network
from highdim_tf._fitting.sweep import NotPositiveError
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.growth_rates import measure_peak_exchange_rate
from highdim_tf._pilot.policy_pilot import StationaryPolicy
from highdim_tf._pilot.rare_events import RareEvents
from highdim_tf._pilot.trajectories import ControlTrajectories
from highdim_tf._runtime.job import Job, OutOfTimeError
from highdim_tf._solvers.actions import Action
from highdim_tf._solvers.branches import Coverage, find_branches
from highdim_tf._solvers.controller import Approximation, Candidate, select_candidate
from highdim_tf._solvers.controller_settings import SETTINGS
from highdim_tf._solvers.discretisation import (
    Discretisation,
    count_halvings,
)
from highdim_tf._solvers.estimators import (
    add_rounding_remedy,
    create_deferred_stages,
    create_estimator,
    estimate_centre,
    select_residual,
)
from highdim_tf._solvers.first_round import (
    MIN_SIZE,
    can_afford_first_round,
    plan_first_round,
    run_time_scan,
)
from highdim_tf._solvers.network_solver import NetworkSolver
from highdim_tf._solvers.planner import Attempt, Planner
from highdim_tf._solvers.solver import Outcome, describe_shortfall, search_rare_events

# Other branches are checked once the target is met, or this fraction of the budget is spent.
FIRST_BRANCH_FRACTION = 0.1
# Branches that could change the answer by less than this fraction of the target get no fit.
MINOR_LOSS = 0.2
# A fit on a quarter of the step costs this many times as much.
REFINEMENT_COST = 4
# Limits distort the tails of an unbounded u, so they must reduce the error by this factor.
MIN_STABILISATION_GAIN = 1.5
DIVERGENCE_MESSAGE = (
    "Refinement diverged: the bias {bias:.2g} exceeds the answer's magnitude at {step_count} "
    "steps, so the solution probably blows up. Shorten tspan, or if you set dt, lower it."
)
TIMEOUT_MESSAGE = (
    "max_seconds={max_seconds:g} ran out before any fit was accurate enough to give an answer. "
    "Raise max_seconds to {suggested:g}, or omit it. If more time does not help, shorten tspan."
)
# After a timeout, the message suggests this multiple of max_seconds, and at least so many seconds.
TIMEOUT_FACTOR, MIN_SUGGESTED_SECONDS = 4, 120


def _create_blow_up_error(estimator: Estimator) -> DivergenceError:
    step_count = len(estimator.main_level.nodes) - 1
    return DivergenceError(
        DIVERGENCE_MESSAGE.format(bias=estimator.significant_errors.bias, step_count=step_count)
    )


class Refinement(Approximation):
    """A sequence of fits, each with its own estimator, as directed by a `Planner`."""

    def __init__(
        self,
        job: Job,
        solver: NetworkSolver,
        max_work: float = math.inf,
        policy: StationaryPolicy | None = None,
    ) -> None:
        """Run the first fit and estimate.

        A fit that diverges is not retried once the total work exceeds `max_work`. The training
        paths of a stationary problem follow `policy`, if one is given.
        """
        self.max_work = max_work
        self.job, self.solver, self.equation = job, solver, job.engine.equation
        may_train = solver.may_train and can_label(self.equation)
        self.planner = Planner(job, solver.get_fixed_remedies(), solver.min_paths, may_train)
        self.may_train = may_train
        self.scan = run_time_scan(job, solver)
        self.branches = find_branches(job, solver.bind_explore_drift(job))
        if self.branches and not job.dt:
            self.equation.add_breakpoints(self.branches.compute_breakpoints())
        # The latest attempt whose error includes the branches that its model misses.
        self.checked_attempt: Attempt | None = None

        draws = solver.get_initial_draws(self.equation)
        first_round = job.run_checkpointed("first round", plan_first_round, job, solver, draws)
        # Whether refinement has ended, so that only the remaining attempt is sampled further.
        self.is_final = False
        trained = None if self.planner.can_afford_training(draws) else False
        self.first = Discretisation(
            int(first_round["halvings"]), int(first_round["size"]), draws, trained=trained
        )
        has_front = self.equation.exchange_rate or self.equation.fronts
        if has_front and self._may_stabilise(self.first):
            self.first = replace(self.first, is_stabilised=True)
        if policy:
            halvings = max(count_halvings(self.equation, policy.max_step), self.first.halvings)
            self.first = replace(self.first, halvings=halvings, policy=policy)
        # The model that a warm start gives to the first fit.
        self.initial_model: ValueFunction | None = None
        self.run_first_round()

    def run_first_round(self) -> None:
        self._attempt_with_retries(self.first, "the first round")

    @property
    def meets_target(self) -> bool:
        return self._is_within_target and not (self._needs_guided_refit or self._needs_branch_check)

    @property
    def predicted_error_ratio(self) -> float:
        """The forecast error after sampling to the end of the budget, over the tolerance."""
        best = self.planner.select_best()
        # Where u is amplified, the standard error of `fit` hardly falls with more paths.
        error = (
            best.summarize().forecast_error(self.job.work_left) + best.estimator.bias_uncertainty[1]
        )
        error = min(error, best.estimator.error_parts.total)
        return float(error / max(self.job.get_tolerance(best.estimator.magnitude), 1e-300))

    @property
    def error_parts(self) -> ErrorParts:
        """The components of the error to which the tolerance applies."""
        return self.planner.select_best().estimator.error_parts

    @property
    def remedies(self) -> dict[str, str]:
        """The advice for the components of the error that more work would not reduce."""
        return add_rounding_remedy(self.planner.select_best().estimator, self.planner.remedies)

    def refine(self) -> bool:
        last = self.planner.attempts[-1]
        if self._needs_branch_check:
            self._fit_other_branches(last)
            return True
        if self.is_final:
            return False
        if self._needs_guided_refit:
            reason = "the training paths can now follow the fitted gradient"
            return self._refine_to(Action(last.discretisation, reason))
        return self._refine_to(self.planner.plan_action())

    def sample(self) -> bool:
        planner = self.planner
        last = planner.attempts[-1]
        try:
            if last.sample(planner.get_target_error(last)):
                return True
        except DivergenceError:
            # A rare path can diverge long after the first batch.
            planner.attempts = planner.attempts[:-1]
            cost = last.cost + last.estimator.work
            self._attempt_with_retries(
                self._recover_from_divergence(last.discretisation, cost), "a path diverged"
            )
            return True
        best = planner.select_best()
        planner.attempts, planner.fallback, self.is_final = [best], None, True
        if best is not last:
            reason = "its forecast error at the end of the budget is lower"
            self.job.record_decision("refinement", "return to an earlier fit", reason)
        return best is not last

    def build_outcome(self) -> Outcome:
        best = self.planner.select_best()
        if self.branches:
            self._check_branches(best)
        return self._build_outcome(best)

    @property
    def _is_within_target(self) -> bool:
        last = self.planner.attempts[-1]
        return last.estimator.error_parts.total <= self.planner.get_target_error(last)

    @property
    def _needs_branch_check(self) -> bool:
        if not self.branches or self.planner.attempts[-1] is self.checked_attempt:
            return False
        is_late = self.job.engine.work > FIRST_BRANCH_FRACTION * self.job.budget
        return bool(self._is_within_target or is_late or self.checked_attempt)

    @property
    def _needs_guided_refit(self) -> bool:
        """Whether the first fit on a fixed grid is biased because it had no gradient to follow.

        Training paths can follow a gradient term only from the second round on.
        """
        last = self.planner.attempts[-1]
        is_first = len(self.planner.tried) == 1 and not last.discretisation.trained
        is_biased = last.estimator.significant_errors.bias > self.job.get_tolerance(
            last.estimator.magnitude
        )
        return bool(self.equation.has_gradient_term and is_first and is_biased and self.job.dt)

    def _refine_to(self, action: Action) -> bool:
        self._attempt_with_retries(action.discretisation, action.reason)
        return action.discretisation is not None

    def _check_branches(self, attempt: Attempt) -> Coverage:
        """Add the possible effect of the branches that the model misses to the attempt's error."""
        assert self.branches
        planner, coverage = self.planner, self.branches.measure_coverage(attempt)
        attempt.estimator.set_branch_error(coverage.error)
        self.checked_attempt = attempt
        planner.remedies.pop("fit", None)
        max_bias = SETTINGS.max_bias_fraction * attempt.target_error
        if coverage.error > max(max_bias, attempt.estimator.significant_errors.fit / 2):
            planner.remedies["fit"] = coverage.remedy
        planner.remedies |= self.solver.get_fixed_remedies()
        return coverage

    def _fit_other_branches(self, best: Attempt) -> None:
        """Initialise a fit on each branch that may matter, and keep the best attempt."""
        assert self.branches
        planner, branches, previous = self.planner, self.branches, self.checked_attempt
        coverage = self._check_branches(best)
        if (
            previous
            and best.discretisation.trajectories
            and coverage.error > max(previous.estimator.error_parts.total, best.target_error)
        ):
            # The refinement has left the branch of the attempt before it.
            self.is_final = previous.discretisation.trained == best.discretisation.trained
            best, planner.attempts, planner.fallback = previous, [previous], None
            coverage = self._check_branches(best)
        while (
            rows := coverage.next_rows
        ) is not None and coverage.error > MINOR_LOSS * best.target_error:
            planner.fallback, planner.variance_trial, self.is_final = None, "", False
            may_train, planner.may_train = planner.may_train, False
            alternative = self._fit_branch(best, branches.start_fit(rows))
            branches.is_completed[rows] = True
            if alternative:
                branches.is_fitted[rows] = alternative.is_usable
                pairs = [(each, self._check_branches(each)) for each in (alternative, best)]
                best = branches.select_attempt(*pairs)
            planner.attempts = [best]
            if best is alternative:
                may_train = self.may_train and not best.discretisation.trained
            planner.may_train = may_train
            coverage = self._check_branches(best)

    def _fit_branch(self, best: Attempt, trajectories: ControlTrajectories) -> Attempt | None:
        """Fit along `trajectories` at rising cost until one is usable; return the best fit."""
        planner, attempts = self.planner, []
        first = replace(self.first, trained=False, trajectories=trajectories)
        options = [
            first,
            replace(first.halve_steps(planner.may_halve(first, 1)), size=first.size + 1),
        ]
        if self.may_train:
            options.append(planner.adapt_to_network(replace(first, size=0)))
        if planner.may_halve(first, 3):
            options.append(first.halve_steps(3))
        for discretisation in options:
            with suppress(DivergenceError, NotPositiveError):
                resolved = self._resolve_time_scales(discretisation)
                self._record_attempt(*resolved, "another branch may change the answer")
                self._run_attempt(*resolved)
                attempts.append(planner.attempts[-1])
            planner.attempts = [best]
            if (attempts and attempts[-1].is_usable) or self.job.work_left <= 0:
                break
        return min(attempts, key=lambda each: each.estimator.error_parts.total, default=None)

    def _attempt_with_retries(self, discretisation: Discretisation | None, reason: str) -> None:
        """Run an attempt on `discretisation` for `reason`, and retry if it fails."""
        while discretisation:
            discretisation, richardson = self._resolve_time_scales(discretisation)
            self._record_attempt(discretisation, richardson, reason)
            start_work = self.job.engine.work
            try:
                self._run_attempt(discretisation, richardson)
                self.planner.review_variance_trial()
                self._try_stabilised_fit()
                return
            except NotPositiveError:
                discretisation = replace(discretisation, log_link=False)
                reason = "the targets of the log link changed sign"
            except DivergenceError:
                reason = "the last attempt diverged"
                discretisation = self._recover_from_divergence(
                    discretisation, self.job.engine.work - start_work
                )

    def _may_stabilise(self, discretisation: Discretisation) -> bool:
        is_plain = not (discretisation.is_stabilised or discretisation.trained)
        # Limits would leave only the positive errors where u is zero, and those would grow.
        is_suitable = not (self.equation.is_affine or self.equation.growth_rate_at_zero)
        return is_plain and is_suitable and self.solver.may_train

    def _stabilise(self, discretisation: Discretisation) -> Discretisation:
        """Return `discretisation` with limits on u, and cover all that a kernel may reach."""
        measure_peak_exchange_rate(self.job)
        return replace(discretisation, is_stabilised=True)

    def _try_stabilised_fit(self) -> None:
        """Repeat the first unusable fit with limits on u, and keep the better of the two."""
        job, planner = self.job, self.planner
        last = planner.attempts[-1]
        is_tried = any(each.is_stabilised for each in planner.tried)
        if last.is_usable or is_tried or not self._may_stabilise(last.discretisation):
            return
        if job.is_out_of_time or job.work_left < last.cost:
            return
        earlier = planner.attempts
        stabilised = self._stabilise(last.discretisation)
        with suppress(DivergenceError, NotPositiveError, OutOfTimeError):
            resolved = self._resolve_time_scales(stabilised)
            self._record_attempt(*resolved, "the last fit is unusable, and may be unstable")
            self._run_attempt(*resolved)
            new = planner.attempts[-1]
            errors = [each.estimator.error_parts.total for each in (last, new)]
            candidates = (
                Candidate(earlier, "without limits", errors[0]),
                Candidate([new], "with limits", MIN_STABILISATION_GAIN * errors[1]),
            )
            planner.attempts = select_candidate(job, "model", "weighted error", *candidates)

    def _record_attempt(
        self, discretisation: Discretisation, richardson: Richardson, reason: str
    ) -> None:
        step_count = len(richardson.levels[richardson.main].nodes) - 1
        choice = "train the network" if discretisation.trained else "fit"
        choice += f" on {step_count} steps at size {discretisation.size}"
        choice += f" with {discretisation.draws} draws" * bool(self.equation.source.terms)
        choice += ", stabilised" * (discretisation.is_stabilised and not discretisation.trained)
        self.job.record_decision("refinement", choice, reason)

    def _recover_from_divergence(
        self, failed: Discretisation, cost: float
    ) -> Discretisation | None:
        """Return the next discretisation, or None to keep an earlier attempt; otherwise re-raise.

        Call it while handling the `DivergenceError` of the fit on `failed`, whose work was `cost`.
        """
        job, planner = self.job, self.planner
        job.has_answer, planner.variance_trial = bool(planner.attempts), ""
        may_retry = len(planner.tried) <= 2 or not (
            job.is_out_of_time or job.engine.work > self.max_work
        )
        if may_retry and (alternative := planner.propose_after_divergence(failed)):
            # Between several optima u has a ridge, where the smallest network's gradient is poor.
            is_first_network = alternative.trained and not failed.trained
            return (
                replace(alternative, size=1) if self.branches and is_first_network else alternative
            )
        may_halve = planner.may_halve(failed, 2) and REFINEMENT_COST * cost <= job.work_left
        if may_retry and self._may_stabilise(failed) and cost <= job.work_left:
            return self._stabilise(failed).halve_steps(may_halve)
        if may_retry and may_halve:
            return failed.halve_steps(2)
        if not any(attempt.is_usable for attempt in planner.attempts):
            self._raise_if_timed_out(cost)
            raise
        self.is_final = True
        return None

    def _raise_if_timed_out(self, cost: float) -> None:
        """Raise if `max_seconds` rules out a finer fit than the last one, whose work was `cost`."""
        job = self.job
        if job.max_seconds and (job.is_out_of_time or REFINEMENT_COST * cost > job.work_left):
            suggested = max(TIMEOUT_FACTOR * job.max_seconds, MIN_SUGGESTED_SECONDS)
            raise DivergenceError(
                TIMEOUT_MESSAGE.format(max_seconds=job.max_seconds, suggested=suggested)
            )

    def _run_attempt(self, discretisation: Discretisation, richardson: Richardson) -> None:
        """Fit a model, sample its estimator's first batch, and add the attempt to the planner."""
        job, planner, start_work = self.job, self.planner, self.job.engine.work
        planner.tried.append(discretisation)
        # A resumed solve with another max_seconds may take other rounds.
        label = f"round{len(planner.tried)}_{compute_digest(*planner.tried)[:8]}"
        last = planner.attempts[-1] if planner.attempts else None
        nodes = richardson.levels[richardson.main].nodes
        # After a divergence the search for rare events is repeated, since that grid may have misled
        # it.
        if discretisation.policy and not self.equation.jump_process:
            # The search for rare events follows uncontrolled paths, which go elsewhere.
            rare = RareEvents(None, 0.0, 0.0)
        else:
            rare = last.estimator.rare_events if last else search_rare_events(job, nodes)
        attempt_job = job.with_sampling(discretisation.draws, rare.proposal)
        # The network adapts its own training paths, and a poor least-squares fit would mislead it.
        reuses_model = last and last.discretisation.trained == bool(discretisation.trained)
        reuses_model = (
            reuses_model
            and last
            and last.discretisation.trajectories == discretisation.trajectories
            and last.discretisation.is_stabilised == discretisation.is_stabilised
        )
        previous = last.estimator.model if last and reuses_model else None
        initial = None if last else self.initial_model
        if initial and initial.is_network == bool(discretisation.trained):
            previous = initial
        model = self.solver.fit(attempt_job, nodes, discretisation, previous, f"{label}-fit")
        if model.is_network and not discretisation.trained:
            discretisation, richardson = self._resolve_time_scales(
                planner.adapt_to_network(discretisation)
            )
            model = resample_network(attempt_job, model, richardson.levels[richardson.main].nodes)
        discretisation = replace(discretisation, trained=model.is_network)
        model, richardson = select_residual(job, model, richardson)
        estimator = create_estimator(
            attempt_job, self.solver, model, discretisation, richardson, rare, label
        )
        if last and model.progress and model.progress is last.estimator.model.progress:
            # The same network on another grid has the same error.
            estimator.remainder = last.estimator.remainder
        estimator.starts_labelled = bool(last and last.estimator.is_labelled)
        estimator.sample(0)
        estimator.set_branch_error(last.estimator.branch_error if last else 0.0)
        # A network that was only moved to another grid has not become cheaper to train.
        min_work = last.cost if last and previous and previous.is_network else 0
        attempt = Attempt(estimator, max(job.engine.work - start_work, min_work), discretisation)
        if attempt.has_diverged and discretisation.size > 0:
            raise _create_blow_up_error(estimator)
        planner.add(attempt)
        job.has_answer = True

    def _resolve_time_scales(
        self, discretisation: Discretisation
    ) -> tuple[Discretisation, Richardson]:
        """Return `discretisation` and its levels, halved until they resolve the coefficients."""

        def build_levels(discretisation: Discretisation) -> Richardson:
            nodes = discretisation.make_time_grid(self.equation, self.job.dt)
            is_short = not self.job.dt and discretisation.halvings < 0
            return Richardson.from_nodes(
                self.equation,
                nodes,
                self.solver.scheme_order,
                bool(self.job.dt or is_short),
                is_short,
            )

        def may_halve(times: int) -> bool:
            smallest = replace(discretisation.halve_steps(times), size=MIN_SIZE)
            return self.planner.may_halve(discretisation, times) and can_afford_first_round(
                self.job, self.solver, smallest
            )

        halvings, unresolved_fraction = self.scan.count_halvings(
            build_levels(discretisation).levels[0].nodes, may_halve
        )
        discretisation = discretisation.halve_steps(halvings)
        return discretisation, replace(build_levels(discretisation), unresolved=unresolved_fraction)

    def _build_outcome(self, attempt: Attempt) -> Outcome:
        """Return the outcome of `attempt`; raise `DivergenceError` if its bias exceeds u."""
        estimator = attempt.estimator
        fit_bias = (
            0
            if "fit" in self.planner.remedies
            else (estimator.significant_errors.fit - estimator.branch_error) / 10
        )
        g_magnitude = max(estimator.pilot_stats.g_magnitude, estimator.rare_events.hidden_range)
        magnitude = max(estimator.magnitude, g_magnitude)
        has_diverged = estimator.significant_errors.time_step + fit_bias > magnitude
        # The search for fronts has shown that u stays finite, however poor the model is.
        if (attempt.has_diverged or has_diverged) and not self.equation.fronts:
            self._raise_if_timed_out(attempt.cost)
            raise _create_blow_up_error(estimator)
        if isinstance(estimator, PointEstimator):
            point, region_error = estimator, None
        else:
            assert isinstance(estimator, RegionEstimator)
            point = estimate_centre(self.job, self.planner, attempt)
            if estimator.shift:
                estimator.model.shift_initial_value(0, estimator.shift)
            region_error = estimator.error_parts.total / max(estimator.magnitude, 1e-300)
        model = self._finalise_model(point, point)
        message = self._describe_shortfall(
            estimator, add_rounding_remedy(estimator, self.planner.remedies)
        )
        completion = create_deferred_stages(estimator, self.solver)
        stats = SolveStats(
            self.solver.get_model_kind(model),
            "residual" if region_error is None else "region_residual",
            len(estimator.main_level.nodes) - 1,
            estimator.path_count,
        )
        return Outcome(
            point.value,
            point.error_parts,
            message,
            model,
            region_error,
            completion,
            estimator.evidence,
            stats,
            None if region_error is None else estimator.magnitude,
        )

    def _finalise_model(self, point: PointEstimator, answer: Extrapolation) -> ValueFunction:
        """Return the model of `point`, corrected to match `answer`, with its diagnostics set."""
        model = point.model
        if not self.equation.is_region:
            match_start_value(point.engine, model, answer.continuation)
        model.diagnostics.track = compute_track(point, answer)
        model.diagnostics.covered = compute_covered_ranges(model, model.diagnostics.track)
        return model

    def _describe_shortfall(self, estimator: ResidualEstimator, remedies: dict[str, str]) -> str:
        return describe_shortfall(
            self.job, estimator.error_parts, estimator.magnitude, estimator.pilot_stats, remedies
        )
