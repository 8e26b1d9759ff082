"""Serve an affine equation's region by a network that is trained on model-free payoffs.

A model of all times must resolve the kinks of g, boundaries and events. At path time 0 they are
smoothed out, so a network for that time alone is far more accurate.
"""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.stats import SolveStats
from highdim_tf._core.types import Arrays
from highdim_tf._estimation.model_free import ModelFreeEstimator, supports_model_free
from highdim_tf._estimation.region import RegionEstimator
from highdim_tf._estimation.region_payoffs import PayoffRegionEstimator, PayoffSampler
from highdim_tf._estimation.start_pool import has_density
from highdim_tf._fitting.start_training import (
    add_start_network,
    estimate_step_work,
    train_start_network,
)
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.actions import Action
from highdim_tf._solvers.affine import has_rough_data
from highdim_tf._solvers.controller import Candidate, improve_approximation, select_candidate
from highdim_tf._solvers.controller_settings import SETTINGS
from highdim_tf._solvers.estimators import add_rounding_remedy
from highdim_tf._solvers.forecast import Forecast
from highdim_tf._solvers.network_solver import NetworkSolver
from highdim_tf._solvers.payoffs import PayoffApproximation
from highdim_tf._solvers.refinement import Refinement
from highdim_tf._solvers.solver import Outcome, describe_shortfall

# Beyond this state dimension, labels without gradients are too few for a network.
MAX_STATE_DIM = 32
# Least squares is refined unless the solve would exceed this work, or it is this many times from
# its target. The estimate at the centre may then take the last fraction of the budget.
MODEL_WORK, MAX_MODEL_ERROR_RATIO, CENTRE_WORK_FRACTION = 2.0, 8, 0.1
# The start points, the Sobol points of each, and the optimizer's steps, at size 0. Each size
# doubles the steps and multiplies the payoffs by 4, which divides the error by about the ratio.
START_COUNT, POINT_COUNT, STEP_COUNT, SIZE_ERROR_RATIO = 2**14, 64, 1000, 2.7
# From this size on, only the points per start grow.
MAX_START_SIZE = 3
# A training may take this fraction of the remaining work.
MAX_WORK_FRACTION = 0.8


def may_use_surrogate(job: Job, solver: NetworkSolver) -> bool:
    """Whether a `StartNetwork` suits this equation and these settings."""
    equation = job.engine.equation
    is_supported = equation.is_region and solver.may_refit and not (job.dt or equation.coupling)
    return bool(
        is_supported
        and equation.state_dim <= MAX_STATE_DIM
        and not (equation.feedback or equation.periodic or equation.get_event_mask(0).any())
        and supports_model_free(equation)
        and has_rough_data(equation)
        and has_density(equation)
    )


class SurrogateRefinement(Refinement):
    """A refinement that continues with a `StartNetwork`, if that beats the fit of all times."""

    is_trial_pending = True
    # The latest network's estimate, if one is in use, and its size.
    surrogate: Forecast | None = None
    size = 0

    @property
    def meets_target(self) -> bool:
        if not (surrogate := self.surrogate):
            return super().meets_target
        return bool(surrogate.estimator.error_parts.total <= surrogate.target_error)

    @property
    def predicted_error_ratio(self) -> float:
        if not (surrogate := self.surrogate):
            return super().predicted_error_ratio
        error = surrogate.summarize().forecast_error(self.job.work_left)
        return error / max(surrogate.target_error, 1e-300)

    def refine(self) -> bool:
        if not (surrogate := self.surrogate):
            return super().refine()
        estimate, target_error = surrogate.summarize(), surrogate.target_error
        errors = estimate.significant_errors
        is_reducible = errors.fit > errors.time_step and not estimate.is_bias_uncertain
        if not (is_reducible and estimate.needs_bias_reduction(target_error)):
            return False
        reduction = errors.fit / (SETTINGS.region_error_fraction * target_error)
        increment = max(round(math.log(reduction, SIZE_ERROR_RATIO)), 1)
        sizes = [
            self.size + k for k in range(1, increment + 1) if self._is_affordable(self.size + k)
        ]
        if not sizes:
            return False
        assert isinstance(surrogate.estimator, PayoffRegionEstimator)
        reason = f"the bias {errors.bias:.2g} is large for the target {target_error:.2g}"
        self.surrogate = self._train(surrogate.estimator.model, sizes[-1], reason)
        return True

    def sample(self) -> bool:
        surrogate = self.surrogate
        return surrogate.sample(surrogate.target_error) if surrogate else super().sample()

    def build_outcome(self) -> Outcome:
        outcome = super().build_outcome()
        if not self.surrogate:
            return outcome
        estimator, centre = self.surrogate.estimator, self.sampler.centre
        assert isinstance(estimator, PayoffRegionEstimator) and outcome.model
        parts, magnitude = estimator.error_parts, estimator.magnitude
        remedies = add_rounding_remedy(estimator, {})
        step_count = len(estimator.main_level.nodes) - 1
        return replace(
            outcome,
            value=centre.value,
            error_parts=centre.error_parts,
            message=describe_shortfall(self.job, parts, magnitude, estimator.pilot_stats, remedies),
            model=outcome.model.replace(start_network=estimator.model.start_network),
            region_error=parts.total / max(magnitude, 1e-300),
            region_norm=magnitude,
            evidence=centre.evidence,
            stats=SolveStats("start_network", "model_free", step_count, estimator.path_count),
        )

    def _refine_to(self, action: Action) -> bool:
        last, finer = self.planner.attempts[-1], action.discretisation
        is_far = last.estimator.significant_errors.bias > MAX_MODEL_ERROR_RATIO * last.target_error
        next_work = SETTINGS.refit_multiple * last.cost * bool(finer)
        is_due = self.job.engine.work + next_work > MODEL_WORK
        is_due |= bool(finer and (is_far or finer.trained))
        if self.is_trial_pending and is_due:
            self.is_trial_pending = False
            with suppress(DivergenceError):
                self.surrogate = self._run_trial()
        return bool(self.surrogate) or super()._refine_to(action)

    def _run_trial(self) -> Forecast | None:
        """Return the first network's estimate, if its forecast beats that of least squares."""
        job, best = self.job, self.planner.select_best()
        payoffs = PayoffApproximation(job, self.solver, self.scan)
        improve_approximation(job, payoffs, job.engine.work + CENTRE_WORK_FRACTION * job.budget)
        assert isinstance(payoffs.best.estimator, ModelFreeEstimator)
        assert isinstance(best.estimator, RegionEstimator)
        self.sampler = PayoffSampler(job, payoffs.best.estimator, best.estimator.pool)
        if not self._is_affordable(0):
            return None
        model = add_start_network(job, best.estimator.model)
        trial = self._train(model, 0, "least squares converges slowly over the region")
        bias, model_bias = (each.estimator.significant_errors.bias for each in (trial, best))
        candidates: list[Candidate[Forecast | None]] = [
            Candidate(trial, "start_network", bias / SIZE_ERROR_RATIO),
            Candidate(None, "least_squares", model_bias),
        ]
        selected = select_candidate(job, "model", "forecast bias", *candidates)
        if selected:
            self.planner.attempts, self.planner.fallback = [best], None
        return selected

    def _get_counts(self, size: int) -> tuple[int, int, int]:
        """Return the start points, the Sobol points of each, and the optimizer's steps."""
        start_size = min(size, MAX_START_SIZE)
        point_count = POINT_COUNT * 2 ** (2 * size - start_size)
        return START_COUNT * 2**start_size, point_count, STEP_COUNT * 2**size

    def _is_affordable(self, size: int) -> bool:
        start_count, point_count, step_count = self._get_counts(size)
        work = start_count * point_count * self.sampler.path_work
        work /= self.job.engine.replicas.strategy.num_replicas_in_sync
        work += step_count * estimate_step_work(self.equation.state_dim)
        return work < MAX_WORK_FRACTION * self.job.work_left

    def _train(self, model: ValueFunction, size: int, reason: str) -> Forecast:
        """Continue to train the `StartNetwork` of `model` at `size`, and start its estimate."""
        job, replicas, start_work = self.job, self.job.engine.replicas, self.job.engine.work
        job.record_decision("refinement", f"train the start network at size {size}", reason)
        start_count, point_count, step_count = self._get_counts(size)
        label, rng = f"surrogate{size}", job.create_rng("surrogate", size)

        def train() -> Arrays:
            count = start_count // replicas.strategy.num_replicas_in_sync * replicas.local_count
            starts = self.equation.sample_starts(count, rng)
            labels = self.sampler.sample_means(starts, point_count, rng)[:, 0]
            if replicas.sum_workers(not np.isfinite(labels).all()):
                raise DivergenceError("The payoffs reached NaN or infinity.")
            return train_start_network(job, model, starts, labels, step_count, rng)

        kernels = job.run_checkpointed(label, train)
        assert model.start_network
        network = model.start_network.replace(kernels=[kernels[n] for n in sorted(kernels)])
        estimator = PayoffRegionEstimator(
            self.sampler, model.replace(start_network=network), point_count, f"{label}-estimator"
        )
        estimator.sample(0)
        self.size = size
        return Forecast(estimator, job.engine.work - start_work)
