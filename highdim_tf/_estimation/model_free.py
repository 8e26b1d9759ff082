"""Estimate u at x0 from discounted payoffs on Sobol points, without a model.

Such paths cost at most a tenth of the residual's, and a payoff has a low effective dimension, which
suits quasi-Monte Carlo.
"""

import numpy as np

from highdim_tf._core.types import Arrays
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation.extrapolation import build_outlier_weights
from highdim_tf._estimation.payoff_pilot import PayoffPilot
from highdim_tf._estimation.reductions import concatenate_columns
from highdim_tf._estimation.replicated import ReplicatedEstimator
from highdim_tf._estimation.residual import (
    COLUMN_COUNT,
    DEFECT,
    simulate_payoff_residual,
)
from highdim_tf._estimation.richardson import Richardson
from highdim_tf._estimation.sobol_paths import FIRST_POINTS, get_max_points
from highdim_tf._model.pilot_statistics import PilotStatistics
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.noise import Noise
from highdim_tf._simulation.replicas import Shards

# The point count doubles until it fills this many calls, then grows by the reciprocal fraction.
DOUBLING_CALLS = 4
# XLA is used after this much work, about the cost of compiling. It is faster only up to this state
# dimension, and if a step with the user's functions costs less than this per path.
XLA_MIN_WORK, XLA_MAX_DIM, XLA_MAX_STEP_COST = 0.8, 12, 1e-6


def supports_model_free(equation: Equation) -> bool:
    """Whether payoffs suffice.

    A curved or non-constant Dirichlet boundary needs the model to cancel the bias of the exits.
    """
    is_flat = not equation.dirichlet or (
        equation.dirichlet.is_constant and equation.dirichlet.is_flat
    )
    return is_flat and not (equation.is_stationary or equation.obstacle) and equation.is_affine


def should_use_xla(engine: Engine, work: float) -> bool:
    """Whether to compile after `work`. XLA drops the jump checks, and no policy gains from it."""
    equation = engine.equation
    is_differentiated = equation.watched_variable and equation.watched_variable.differentiated_count
    is_simple = not (equation.jump_process or equation.feedback or is_differentiated)
    is_cheap = equation.state_dim <= XLA_MAX_DIM and engine.estimate_step_cost() < XLA_MAX_STEP_COST
    return bool(is_simple and is_cheap and work > XLA_MIN_WORK)


class ModelFreeEstimator(ReplicatedEstimator):
    def __init__(self, job: Job, pilot: PayoffPilot, richardson: Richardson, label: str) -> None:
        super().__init__(
            job,
            PilotStatistics(np.zeros(0), pilot.g_magnitude),
            richardson,
            pilot.rare_events,
            label,
        )
        self.pilot, self.fitted = pilot, pilot.mean

    def _run_batch(self, work_fraction: float) -> Arrays:
        engine, pilot, kind = self.engine, self.pilot, self.next_kind
        levels, local = self._get_levels(kind), engine.replicas.local_count
        xla = should_use_xla(engine, engine.work - pilot.start_work)
        max_points = local * get_max_points(engine.equation, levels[0])
        first = self.points.get(kind, 0)
        requested = first or max(
            self.points.values(), default=min(local * FIRST_POINTS, max_points)
        )
        if first >= DOUBLING_CALLS * max_points:
            requested = max_points * (first // max_points // DOUBLING_CALLS)
        if xla and first < max_points:
            # XLA compiles once per shape, and one full call costs less than the discarded points
            # did.
            first, requested = 0, max_points

        def simulate_sums(x: Shards, noise: Noise) -> Shards:
            arguments = (x, pilot.mean, noise, pilot.control_variate, xla, pilot.passive)
            return concatenate_columns(
                engine, [simulate_payoff_residual(engine, level, *arguments) for level in levels]
            )

        outlier_weights = build_outlier_weights(np.eye(COLUMN_COUNT)[DEFECT], 0, len(levels))
        calls = range(first, first + requested, min(max_points, requested))
        return self._run_sobol_batch(
            kind, calls, simulate_sums, outlier_weights, pilot.direction, xla
        )
