"""Estimate u at x0 as the model's value plus the mean of its pathwise residual."""

import math
from functools import cached_property

import numpy as np

from highdim_tf._core.types import Array, Arrays
from highdim_tf._estimation.extrapolation import build_outlier_weights
from highdim_tf._estimation.moments import JOINT, compute_level_weights
from highdim_tf._estimation.reductions import compute_max_deviations, compute_second_moments
from highdim_tf._estimation.remainder import Remainder
from highdim_tf._estimation.replicated import ReplicatedEstimator
from highdim_tf._estimation.residual import simulate_residual
from highdim_tf._estimation.residual_estimator import ResidualEstimator
from highdim_tf._estimation.richardson import Richardson
from highdim_tf._estimation.sobol_paths import (
    REPLICATE_COUNT,
    find_leading_direction,
    get_max_points,
)
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.rare_events import RareEvents
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.engine import SHARD_ELEMENTS, Engine
from highdim_tf._simulation.mean_curvature import should_probe_curvature
from highdim_tf._simulation.noise import Noise
from highdim_tf._simulation.quasi_random import supports_sobol
from highdim_tf._simulation.replicas import Shards

# A batch with fewer Sobol points per call than this uses pseudo-random ones.
MIN_SOBOL_POINTS = 8


def evaluate_continuation(engine: Engine, model: ValueFunction) -> float:
    """Return the model's u at x0 and path time 0, including events but not stopping."""
    x0 = engine.tile_x0()
    u = engine.evaluate_model(model, 0, 1, engine.apply_event_moves(x0, 0))["u"]
    return float(
        (engine.apply_event_values(x0, 0, u)["u"] if engine.get_event_inputs(0) else u).values()[0]
    )


class PointEstimator(ResidualEstimator, ReplicatedEstimator):
    def __init__(
        self,
        job: Job,
        model: ValueFunction,
        richardson: Richardson,
        rare_events: RareEvents,
        label: str,
        paths: int,
    ) -> None:
        engine, equation = job.engine, job.engine.equation
        richardson = richardson.with_single_step(equation).with_shared_steps(equation)
        super().__init__(job, model, richardson, rare_events, label, paths)
        x0, self.fitted = engine.tile_x0(), evaluate_continuation(engine, model)
        is_inside = (
            not equation.dirichlet or equation.dirichlet.contains(equation.to_time(0), x0[0])[0]
        )
        if equation.obstacle and equation.may_stop(0) and is_inside:
            self.reward = float(
                equation.obstacle.traced("value", t=equation.to_time(0), x=x0[0])[0][0]
            )

    def _run_batch(self, work_fraction: float) -> Arrays:
        engine, moments, kind = self.engine, self.moments, self.next_kind
        if (
            kind != self.richardson.main or self._uses_sobol(kind)
        ) and self._count_remainder_paths():
            kind = JOINT
        levels, rng = self._get_levels(kind), self.job.create_rng(self.label, self.batch_count)
        count = work_fraction * moments.cost / moments.costs[kind]
        # Each kind grows gradually, so that the choice between the kinds is revisited.
        max_count = moments.cost / moments.costs[kind] / (2 if kind == JOINT else 1)
        # Batches of one shard per replica reuse their memory, and allocation is slow.
        replica_count = engine.replicas.strategy.num_replicas_in_sync
        max_count = min(max_count, SHARD_ELEMENTS // engine.equation.state_dim * replica_count)
        count = self._limit_path_count(max(self.paths, min(count, max_count)), levels)
        if self._uses_sobol(kind):
            return self._sample_sobol(kind, count / replica_count, rng)
        x = engine.tile_x0(*engine.plan_shards(count, self.model.feature_count))
        sums, gram, remainder = self._simulate_residuals(x, levels, rng)
        main = self._get_main_index(levels)
        outlier_weights = build_outlier_weights(
            compute_level_weights(gram, main), main, len(levels)
        )
        distances = compute_max_deviations(engine, sums, gram, outlier_weights)
        return remainder | {"kind": np.array(kind), "moments": gram, "distances": distances}

    def _measure_start_remainder(self, correction: float) -> float:
        engine, rng = self.engine, self.job.create_rng(self.label, "start")
        combination = compute_level_weights(self.moments.sums[JOINT], 0)
        level = self.richardson.levels[0]
        remainder = Remainder(engine, self.model, level, combination, rng, self._check_deadline)
        return remainder.measure_start(engine.tile_x0, self.fitted + correction, correction)

    def _uses_sobol(self, kind: int) -> bool:
        """Whether `kind` uses Sobol points, which paths that interact cannot."""
        equation, step_count = self.engine.equation, len(self._get_levels(kind)[0].fine_nodes) - 1
        is_independent = not (
            should_probe_curvature(equation, self.model) or equation.source.nonlocal_count
        )
        return (
            kind != JOINT
            and is_independent
            and supports_sobol(equation, step_count)
            and self._get_max_points(kind) >= MIN_SOBOL_POINTS
        )

    def _get_max_points(self, kind: int) -> int:
        """Return the largest point count per replicate in one shard."""
        rows = self.engine.get_max_shard_rows(self.model.feature_count)
        return min(
            get_max_points(self.engine.equation, self._get_levels(kind)[0]), rows // REPLICATE_COUNT
        )

    def _sample_sobol(self, kind: int, paths: float, rng: np.random.Generator) -> Arrays:
        """Simulate a batch of about `paths` paths per device on Sobol points."""
        engine, (level,), local = (
            self.engine,
            self._get_levels(kind),
            self.engine.replicas.local_count,
        )
        # A block of Sobol points is balanced if its size is a power of two that divides its offset.
        first = self.points.get(kind, 0)
        points = 2 ** int(
            math.log2(np.clip(1.5 * paths / REPLICATE_COUNT, 1, self._get_max_points(kind)))
        )
        points = local * math.gcd(points, first // local)

        path_moments: Arrays = {}

        def simulate_sums(x: Shards, noise: Noise) -> Shards:
            start = self._evaluate_start(engine.apply_event_moves(x, 0), rng)
            seed = int(rng.integers(2**63))
            sums = simulate_residual(
                engine,
                self.model,
                level,
                start,
                noise,
                seed,
                check_deadline=self._check_deadline,
                arrival=x,
            ).sums
            path_moments["moments"] = compute_second_moments(engine, sums)
            return sums

        outlier_weights = build_outlier_weights(
            compute_level_weights(self.moments.sums[JOINT], kind), 0, 1
        )
        calls = range(first, first + points, points)
        return (
            self._run_sobol_batch(kind, calls, simulate_sums, outlier_weights, self._direction)
            | path_moments
        )

    @cached_property
    def _direction(self) -> Array | None:
        return find_leading_direction(self.engine, self.model, 0, self.engine.equation.centre)

    def _evaluate_start(self, x: Shards, rng: np.random.Generator) -> dict[str, Shards]:
        engine = self.engine
        if engine.equation.source.terms:
            return engine.evaluate_model(self.model, 0, 1, x, rng)
        first_row = engine.evaluate_model(
            self.model, 0, 1, engine.replicas.map_shards(lambda p: p[:1], x), rng
        )
        return {
            name: engine.tile_rows(rows, len(x[0]))
            for name, rows in first_row.items()
            if name != "x"
        } | {"x": x}
