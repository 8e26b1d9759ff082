"""The work that is deferred until a solution is evaluated, so that `value` alone stays cheap."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.errors import DivergenceError, DomainError
from highdim_tf._core.process_state import numerical_context
from highdim_tf._core.time_limit import TimeLimitError, compute_allowed_seconds
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation.duality import estimate_stopping_bounds
from highdim_tf._estimation.start_gradient import anchor_gradient
from highdim_tf._estimation.surface_error import estimate_surface_error
from highdim_tf._estimation.track import inherit_estimates
from highdim_tf._fitting.clusters import find_clusters, may_have_clusters
from highdim_tf._fitting.refit import needs_refit, refit_model
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.checkpoints import Checkpoints
from highdim_tf._runtime.deadline import DeadlineCost, DeadlineExceededError
from highdim_tf._runtime.job import Job
from highdim_tf._runtime.monitor import Monitor
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.noise import PathProposal
from highdim_tf._solution.pending import StageContext
from highdim_tf._solution.record import Record
from highdim_tf._solution.surface import Surface

# The largest relative tolerance of a stage. A gradient aims at its square root, so a larger one
# would be uninformative.
MAX_RTOL = 0.04
# Each stage may take this fraction of the solve's budget.
BUDGET_FRACTION = 0.3
# A refit gets this fraction of max_seconds.
REFIT_FRACTION = 0.5


def run_locally[T](
    equation: Equation,
    work: Callable[[Job], T],
    seed: int,
    device: str | None = None,
    **options: Any,
) -> T:
    """Return `work(job)` for a silent single-worker job on `device`, or on the default device.

    `options` are fields of `Job`. It runs in a new thread, outside any strategy scope, gradient
    tape or trace of the caller.
    """

    def run() -> T:
        engine = Engine(equation, tf.distribute.get_strategy())
        settings: dict[str, Any] = {
            "dt": None,
            "rtol": 0.0,
            "atol": 0.0,
            "max_seconds": None,
        } | options
        monitor = Monitor(equation, False, 1, (), True)
        checkpoints = Checkpoints(None, engine.replicas)
        job = Job(engine, monitor, checkpoints, seed, start_time=time.monotonic(), **settings)
        jobs.append(job)
        with tf.device(device) if device else nullcontext(), numerical_context():
            return work(job)

    jobs: list[Job] = []
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(run).result()
        except KeyboardInterrupt:
            for job in jobs:
                job.engine.cost.set_total(np.inf)
            raise


def _remove_anchor(model: ValueFunction) -> ValueFunction:
    """Return `model` without its anchor: the structure for which kernels are already compiled."""
    return model.replace(anchor=None)


@dataclass
class DeferredStages:
    """The `Completion` of a solve that has a model."""

    equation: Equation
    draws: int
    proposal: PathProposal | None
    rtol: float
    atol: float
    # The solve's budget, in units of work.
    budget: float
    # Whether the user left the steps and the fit to the library.
    may_refit: bool
    # Fits the model of a solve whose answer came from model-free paths.
    first_fit: Callable[[Job], ValueFunction] | None = None

    def model(self, record: Record, context: StageContext) -> Record:
        """Fit the model if there is none yet, and refit it if that improves evaluations."""
        if self.first_fit:
            options = {"rtol": self.rtol, "atol": self.atol, "max_seconds": context.max_seconds}
            try:
                model = run_locally(
                    self.equation, self.first_fit, record.seed, context.device, **options
                )
            except TimeLimitError as error:
                raise TimeLimitError(
                    "solution.value needed no model, and fitting one for evaluation or saving "
                    f"has the solve's time limit. Solve again: {error}"
                ) from None
            record = replace(record, model=model)
        previous_model, equation = record.model, self.equation
        assert previous_model
        supports_refit = not (
            equation.is_region
            or equation.coupling
            or equation.source.nonlocal_count
            or equation.events
            or equation.is_stationary
            or equation.growth_rate_at_zero
        )
        if not (self.may_refit and supports_refit and needs_refit(previous_model)):
            return record

        def work(job: Job) -> Record:
            if (model := refit_model(job, previous_model, BUDGET_FRACTION * self.budget)) is None:
                return record
            inherit_estimates(job.engine, model, previous_model)
            return replace(record, model=model)

        # The refit is optional, so it leaves time for the gradient of the same request.
        max_seconds = context.max_seconds and REFIT_FRACTION * context.max_seconds
        return self._run(work, record, context._replace(max_seconds=max_seconds))

    def clusters(self, record: Record, context: StageContext) -> Record:
        """Add the clusters of the paths to the model's diagnostics, for `covers`."""
        if not may_have_clusters(self.equation):
            return record

        def work(job: Job) -> Record:
            assert record.model
            engine = job.engine.with_sampling(self.draws, self.proposal)
            # A solver's own settings, such as explore_drift, may train beyond the clusters.
            clusters = find_clusters(
                engine, record.model, job.create_rng("clusters"), self.may_refit
            )
            if clusters is None:
                return record
            model = record.model.replace()
            model.__dict__["diagnostics"] = replace(
                model.diagnostics, cluster_axes=clusters[0], cluster_boxes=clusters[1]
            )
            return replace(record, model=model)

        # Skipping this stage would make `covers` wrong, and it costs one pass of the paths.
        return self._run(work, record, context._replace(max_seconds=None))

    def surface_error(self, record: Record, context: StageContext) -> Record:
        assert record.model
        model, surface = _remove_anchor(record.model), Surface(record.model, record.domain)

        def work(job: Job) -> Record:
            rtol = self._get_relative_tolerance(record)
            errors = estimate_surface_error(job, model, surface, rtol)
            by_name = dict(zip(self.equation.parameters, errors[2:], strict=False))
            return replace(record, surface_error=errors[:2], parameter_errors=by_name)

        return self._run(work, replace(record, surface_error=[np.inf] * 2), context)

    def bounds(self, record: Record, context: StageContext) -> Record:
        """Add the primal and dual bounds of an optimal stopping problem."""
        equation = self.equation
        has_dual = not (
            equation.source.nonlocal_count
            or equation.has_dirichlet_or_events
            or equation.is_stationary
        )
        if not (equation.obstacle and has_dual) or equation.is_switching:
            return record

        def work(job: Job) -> Record:
            assert record.model
            model, budget = _remove_anchor(record.model), BUDGET_FRACTION * self.budget
            interval = estimate_stopping_bounds(
                job, model, record.parts.fit, self.rtol, self.atol, budget
            )
            return replace(record, bounds=interval)

        return self._run(work, replace(record, bounds=[-np.inf, np.inf]), context)

    def gradient(self, record: Record, context: StageContext) -> Record:
        """Estimate the gradient at x0 and its error, and anchor the model to it."""

        def work(job: Job) -> Record:
            assert record.model
            bias = record.parts.fit + record.parts.draws + record.model.pilot_stats.truncation
            model, error = anchor_gradient(
                job,
                record.model,
                self.proposal,
                bias,
                self._get_relative_tolerance(record),
                BUDGET_FRACTION * self.budget,
            )
            return replace(record, model=model, gradient_error=error.tolist())

        return self._run(
            work, replace(record, gradient_error=[np.inf] * self.equation.dim), context
        )

    def _get_relative_tolerance(self, record: Record) -> float:
        """Return the tolerance relative to the answer, at most `MAX_RTOL`."""
        return min(self.rtol + self.atol / max(abs(record.value), 1e-300), MAX_RTOL)

    def _run(
        self, work: Callable[[Job], Record], fallback: Record, context: StageContext
    ) -> Record:
        """Return `work(job)`; or `fallback` at the time limit, or if new paths leave the domain."""

        def run(job: Job) -> Record:
            if context.max_seconds:
                deadline = context.start_time + compute_allowed_seconds(context.max_seconds)
                job.engine.cost = DeadlineCost(job.engine.cost, deadline)
            return work(job.with_sampling(self.draws, None))

        max_seconds = context.max_seconds and BUDGET_FRACTION * context.max_seconds
        try:
            return run_locally(
                self.equation, run, fallback.seed, context.device, max_seconds=max_seconds
            )
        except DeadlineExceededError, DivergenceError, DomainError, np.linalg.LinAlgError:
            return fallback
