"""Start a solve from an earlier solution's grid, model size and weights.

The estimator treats the earlier model like any other, so the error bound does not depend on it.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from highdim_tf._core.errors import DivergenceError
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.frozen import get_field_names
from highdim_tf._estimation.extrapolation import Extrapolation
from highdim_tf._estimation.point import PointEstimator
from highdim_tf._fitting import network_design as design
from highdim_tf._fitting.labels import can_label
from highdim_tf._fitting.network_stages import initialise_network
from highdim_tf._fitting.training_plan import STEP_COUNT_RANGE, TrainingPlan, estimate_training_work
from highdim_tf._model.bodies import LimitedHeads, LinearHeads
from highdim_tf._model.network import SpaceTimeNetwork
from highdim_tf._model.pilot_statistics import PilotStatistics, TrainingProgress
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._pilot.positivity import detect_growth_from_zero
from highdim_tf._runtime.job import Job
from highdim_tf._solution.solution import PIDESolution
from highdim_tf._solvers.affine import AffineRefinement
from highdim_tf._solvers.completion import DeferredStages
from highdim_tf._solvers.controller import run_adaptively
from highdim_tf._solvers.controller_settings import SETTINGS
from highdim_tf._solvers.discretisation import UNIT_COUNTS, Discretisation
from highdim_tf._solvers.estimators import create_estimator
from highdim_tf._solvers.first_round import can_afford_first_round
from highdim_tf._solvers.network_solver import NetworkSolver
from highdim_tf._solvers.planner import Attempt
from highdim_tf._solvers.refinement import Refinement
from highdim_tf._solvers.reuse import PILOT_PATHS, adapt_model, check_match
from highdim_tf._solvers.solver import Outcome, Solver

# A model is reused if x0 has moved by at most this many standard deviations of its paths (RMS).
MAX_CENTRE_SHIFT = 1.0
# The largest size of a network that `_recover_progress` considers.
MAX_NETWORK_SIZE = 12


def find_unsupported_feature(equation: Equation) -> str | None:
    """Return the feature of `equation` that rules out a warm start, if any."""
    features = {
        "a PIDESystem": equation.coupling,
        "an infinite tspan": equation.is_stationary,
        "a control in sigma": equation.feedback,
        "mean_field or a sigma that names u or an integral": get_field_names(equation.problem),
    }
    return next((name for name, is_present in features.items() if is_present), None)


def check_initial(initial: object, equation: Equation, solver: Solver) -> None:
    """Raise unless a solve of `equation` by `solver` can start from `initial`."""
    if feature := find_unsupported_feature(equation):
        raise ValueError(f"initial cannot be used with {feature}; omit initial.")
    if not (isinstance(solver, NetworkSolver) and solver.may_train):
        raise ValueError(
            "initial needs DeepSplitting with order=2 and without settings for per-step training; "
            "omit initial or solver."
        )
    if not isinstance(initial, PIDESolution):
        raise TypeError(
            f"initial must be a PIDESolution from solve or load, got a {type(initial).__name__}."
        )
    if not initial._has_model:
        raise ValueError("initial has no model, as it comes from MultilevelPicard; omit initial.")
    check_match(equation, initial._domain, get_fitted_model(initial), "initial")


def get_fitted_model(solution: PIDESolution) -> ValueFunction | None:
    """Return the model that gave the answer of `solution`, without running any deferred fit."""
    return solution._record.model


def try_warm_start(
    job: Job, solver: NetworkSolver, create_refinement: partial[Any]
) -> Outcome | None:
    """Return the outcome of a warm start, or None if it is not applicable or it diverges."""
    model = job.initial and get_fitted_model(job.initial)
    if not model or model.exponentiates:
        if job.initial:
            reason = "initial has no fitted model of u itself"
            job.record_decision("model", "cold start", reason)
        return None
    if model.log_link:
        detect_growth_from_zero(job)
    is_affine = create_refinement.func is AffineRefinement
    try:
        refinement_type = WarmAffineRefinement if is_affine else WarmRefinement
        return run_adaptively(job, refinement_type(*create_refinement.args))
    except DivergenceError as error:
        job.record_decision("model", "cold start", f"the warm start failed: {error}")
        return None


class WarmRefinement(Refinement):
    """A refinement whose first round continues from `job.initial`.

    Least squares is fitted again, on the same grid and at the same size. A network is first tried
    unchanged. If it serves for the answer, its training is deferred to the first evaluation.
    """

    def run_first_round(self) -> None:
        job, initial = self.job, self.job.initial
        model = initial and get_fitted_model(initial)
        assert initial and model
        start = replace(self.first, trained=False)
        if isinstance(model.body, LimitedHeads) and self._may_stabilise(start):
            start = self._stabilise(start)
        base_count = len(replace(start, halvings=0).make_time_grid(self.equation, None)) - 1
        halvings = 0 if job.dt else round(math.log2((len(model.nodes) - 1) / base_count))
        while start.halvings < halvings and self._is_affordable(start.halve_steps(1)):
            start = start.halve_steps(1)
        self.initial_model = self._adapt_initial_model(initial, model)
        if self.initial_model and self.initial_model.progress:
            size = self.initial_model.progress.size or 0
            self._start_from_network(replace(start, size=size, trained=True))
            return
        if isinstance(model.body, LinearHeads):
            size = int(np.searchsorted(UNIT_COUNTS, model.body.units[0].width))
            while start.size < size and self._is_affordable(replace(start, size=start.size + 1)):
                start = replace(start, size=start.size + 1)
        else:
            start = self.first
        self._attempt_with_retries(start, "the grid and size of initial")
        self.initial_model = None

    def build_outcome(self) -> Outcome:
        outcome, initial_model = super().build_outcome(), self.initial_model
        best = self.planner.select_best()
        progress = initial_model and initial_model.progress
        if self.equation.is_region or not (progress and best.estimator.model.progress is progress):
            return outcome
        reason = "the network of initial sufficed for the answer"
        self.job.record_decision("model", "training deferred to the first evaluation", reason)
        assert isinstance(outcome.completion, DeferredStages)
        first_fit = partial(self._train_deferred, best)
        return replace(outcome, completion=replace(outcome.completion, first_fit=first_fit))

    def _is_affordable(self, discretisation: Discretisation) -> bool:
        return self.planner.may_halve(discretisation, 0) and can_afford_first_round(
            self.job, self.solver, discretisation
        )

    def _adapt_initial_model(
        self, initial: PIDESolution, model: ValueFunction
    ) -> ValueFunction | None:
        """Return `model` for this equation, or None if its weights are of no use."""
        job, equation = self.job, self.equation
        shift = (equation.centre - initial._domain.centre) / model.diagnostics.scale
        is_near = np.sqrt(np.mean(shift**2)) <= MAX_CENTRE_SHIFT
        # Least squares starts from nothing, but its paths follow the gradient of an earlier fit.
        is_useful = can_label(equation) if model.is_network else equation.has_gradient_term
        is_default_body = model.is_network or isinstance(model.body, LinearHeads)
        if not (is_near and is_useful and is_default_body and model.dtype == equation.dtype):
            return None
        adapted = adapt_model(job.with_sampling(self.first.draws, None), model)
        shared = job.engine.replicas.broadcast(adapted.pilot_stats.to_arrays())
        adapted.pilot_stats = PilotStatistics.from_arrays(shared)
        return _resume_network(job, adapted, model.progress) if model.is_network else adapted

    def _start_from_network(self, start: Discretisation) -> None:
        """Estimate with the network unchanged; train it, or discard it, if that does not serve."""
        job, planner, model = self.job, self.planner, self.initial_model
        assert model
        job.record_decision("refinement", "reuse the network of initial", "it may need no training")
        try:
            self._run_attempt(*self._resolve_time_scales(start))
            is_usable = planner.attempts[-1].is_usable
        except DivergenceError:
            is_usable = False
        if is_usable and not self._needs_training(planner.attempts[-1]):
            return
        planner.attempts, job.has_answer = [], False
        if is_usable:
            self.initial_model = _mark_for_training(model)
            self._attempt_with_retries(start, "training costs less than sampling")
        else:
            self.initial_model, planner.tried, planner.may_train = None, [], self.may_train
            self._attempt_with_retries(self.first, "the network of initial is unusable")
        self.initial_model = None

    def _needs_training(self, attempt: Attempt) -> bool:
        estimate, target_error = attempt.summarize(), self.planner.get_target_error(attempt)
        training_work = estimate_training_work(attempt.estimator.engine)
        training_work *= SETTINGS.cost_factors["fit"] ** attempt.discretisation.size
        return estimate.errors.total > target_error and (
            estimate.significant_errors.fit > SETTINGS.costly_bias_fraction * target_error
            or estimate.estimate_sampling_work(target_error) > training_work
        )

    def _finalise_model(self, point: PointEstimator, answer: Extrapolation) -> ValueFunction:
        self.answer = answer
        return super()._finalise_model(point, answer)

    def _train_deferred(self, attempt: Attempt, job: Job) -> ValueFunction:
        """Return the network of `attempt` after training on this equation, for evaluations."""
        estimator, discretisation = attempt.estimator, attempt.discretisation
        job = job.with_sampling(discretisation.draws, estimator.rare_events.proposal)
        previous = _mark_for_training(estimator.model)
        model = self.solver.fit(job, previous.nodes, discretisation, previous, "deferred")
        point = create_estimator(
            job,
            self.solver,
            model,
            discretisation,
            estimator.richardson,
            estimator.rare_events,
            "deferred",
        )
        assert isinstance(point, PointEstimator)
        point.sample(0)
        return self._finalise_model(point, self.answer)


class WarmAffineRefinement(WarmRefinement, AffineRefinement):
    """A `WarmRefinement` that may switch to model-free paths."""


def _mark_for_training(model: ValueFunction) -> ValueFunction:
    """Return the network `model`, such that a fit at its size continues to train it."""
    progress, marked = model.progress, model.replace()
    assert progress
    marked.progress = replace(progress, size=(progress.size or 0) - 1)
    return marked


def _resume_network(
    job: Job, model: ValueFunction, progress: TrainingProgress | None
) -> ValueFunction:
    """Return the network `model` with a training state, and in this equation's time modes."""
    body, nodes = model.body, model.nodes
    assert isinstance(body, SpaceTimeNetwork)
    pilot = PilotRun(job.engine, nodes, PILOT_PATHS, job.create_rng("resume"), None, None)
    fresh = initialise_network(pilot, model, None).progress
    assert fresh
    progress = replace(
        progress or _recover_progress(job, model, fresh),
        trusts_gradients=fresh.trusts_gradients,
        restarts=0,
        trajectories=None,
    )
    modes = design.build_time_modes(
        job.engine.equation,
        nodes,
        progress.polynomials,
        model.diagnostics.kinked,
        progress.stiffness,
    )
    change_of_basis = np.linalg.lstsq(modes, body.modes, rcond=None)[0]
    weights = {
        name: np.tensordot(change_of_basis, getattr(body, name), 1) for name in design.MODE_WEIGHTS
    }
    model = model.replace(body=body.replace(modes=modes, **weights))
    model.progress = progress
    return model


def _recover_progress(job: Job, model: ValueFunction, fresh: TrainingProgress) -> TrainingProgress:
    """Infer the training state that a file omits. `fresh` is that of an untrained network."""
    body, state_dim = model.body, job.engine.equation.state_dim
    assert isinstance(body, SpaceTimeNetwork)
    natural_count = len(body.first) - state_dim
    blocks = fresh.blocks
    if blocks.sum() != len(body.first):
        blocks = np.array([state_dim, *[natural_count] * bool(natural_count)])
    arguments = job.engine.equation, model.nodes, 1, model.diagnostics.kinked, fresh.stiffness
    polynomials = max(body.modes.shape[1] + 1 - design.build_time_modes(*arguments).shape[1], 1)
    step_count = int(np.clip(len(model.nodes) - 1, *STEP_COUNT_RANGE))
    plans = (TrainingPlan.from_size(k, step_count, state_dim, 1) for k in range(MAX_NETWORK_SIZE))
    unit_count = body.first.shape[1]
    size = next(
        (
            plan.size
            for plan in plans
            if plan.polynomials >= polynomials and plan.units >= unit_count
        ),
        MAX_NETWORK_SIZE,
    )
    return replace(
        fresh,
        blocks=blocks,
        size=size,
        polynomials=polynomials,
        grid=model.nodes,
        ranges=model.diagnostics.ranges,
        losses=model.diagnostics.losses[0],
    )
