"""Estimate the RMS error of the model at path time 0 over a region."""

import math
from dataclasses import replace

import numpy as np
import tensorflow as tf

from highdim_tf._core.accuracy import CONFIDENCE_FACTOR, ErrorParts
from highdim_tf._core.types import Array, Arrays
from highdim_tf._equation.grid import get_breakpoints
from highdim_tf._estimation.error_model import bound_region_bias
from highdim_tf._estimation.estimator import Estimator
from highdim_tf._estimation.moments import compute_best_weights, compute_covariance
from highdim_tf._estimation.reductions import compute_group_moments, compute_second_moments
from highdim_tf._estimation.residual import COLUMN_COUNT, DRAW_BIAS, PathSnapshot, simulate_residual
from highdim_tf._estimation.residual_estimator import ResidualEstimator
from highdim_tf._estimation.richardson import Richardson
from highdim_tf._estimation.start_pool import build_start_pool
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.rare_events import RareEvents
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.replicas import Shards

# The limits on the start points of one batch. Within them, each gets the paths that bring its noise
# down to the error, which estimates the squared error with the least work.
MIN_GROUPS, MAX_GROUPS = 32, 256
# Screening the start points takes this fraction of the work of a first batch.
SCREENING_FRACTION = 0.6
# The limits on the number of screened candidates.
MIN_CANDIDATES, MAX_CANDIDATES = 1024, 8192
# Importance weights have a heavy tail, so the pool's sample variance is usually too low.
POOL_QUANTILE = 2 * CONFIDENCE_FACTOR
# Above this RMS adjoint, the linearisation is unstable, and the Newton steps that measure the error
# for the remainder may show only half of it. The remainder is quadratic in that error.
UNSTABLE_ADJOINT, UNSTABLE_MARGIN = 10.0, 4.0
# A pointwise residual's bias is that of a quadrature, which is of fourth order once extrapolated.
# So its last change counts by this factor, beside that of defects.
QUADRATURE_FACTOR = 0.5


class RegionNormEstimator(Estimator):
    """Bounds an RMS error over the region, from unbiased estimates of its square at points."""

    # Over the start points, the weighted sums of the rows of `_summarise_batch`, and their Gram
    # matrix with squared weights.
    sums: Array = np.zeros(7)
    gram: Array = np.zeros((7, 7))
    # The result of `build_start_pool`, and the variance that it adds.
    pool: Arrays
    pool_variance = 0.0
    # The constant that the model lacks at path time 0. The bound holds once that is added.
    shift = 0.0

    def _draw_starts(self, count: int, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Return start points, their importance weights, and their probabilities in the pool."""
        if not self.pool:
            return self.engine.equation.sample_starts(count, rng), np.ones(count), np.zeros(count)
        # Stratified by importance weight, so the variance of independent draws is an upper bound.
        order = np.argsort(self.pool["weights"] / (self.pool["probabilities"] + 1e-300))
        cumulative = np.cumsum(self.pool["probabilities"][order])
        indices = order[
            np.searchsorted(cumulative[:-1], (np.arange(count) + rng.random(count)) / count)
        ]
        points, weights, probabilities = (
            self.pool[name][indices] for name in ("points", "weights", "probabilities")
        )
        return points, weights / probabilities, probabilities

    def _summarise_batch(
        self, rows: Array, weights: Array, path_count: int, pool_weights: Array
    ) -> Arrays:
        """Return a batch from the start points' `weights`, and `rows` of unbiased estimates there.

        They are the squares of the error, of the extrapolation's correction and last change, of u,
        and of the bias of the draws of y; then the error itself, or 0 to rule out a `shift`.
        `pool_weights` are the start points' weights in the pool, or 0 if they are not from it.
        """
        # The pool is itself a sample, whose error no further batch reduces.
        pool_variance = (weights * pool_weights) @ rows[0] ** 2
        table = np.r_[np.ones((1, len(weights))), rows] * weights
        sums = {"sums": table.sum(1), "gram": table @ table.T, "extra": [path_count, pool_variance]}
        return {name: self.engine.replicas.sum_workers(each) for name, each in sums.items()}

    def _add_batch(self, batch: Arrays) -> None:
        self.sums, self.gram = self.sums + batch["sums"], self.gram + batch["gram"]
        self.path_count += int(batch["extra"][0])
        self.pool_variance += batch["extra"][1]
        total, (one, square, *_, signed) = self.sums[0], np.eye(len(self.sums))

        def compute_variance(combination: Array) -> float:
            """Return the sampling variance of the mean of a `combination` of the rows."""
            centred = combination - one * (combination @ self.sums) / total
            return float(max(centred @ self.gram @ centred, 0) / total**2)

        mean, mean_variance = signed @ self.sums / total, compute_variance(signed)
        self.shift = mean if mean**2 > (CONFIDENCE_FACTOR**2) * mean_variance else 0.0
        # A shift adds the variance of its estimate, by which the sample also understates the rest.
        square += self.shift * (self.shift * one - 2 * signed)
        square += one * 2 * mean_variance * bool(self.shift)
        means = np.r_[square @ self.sums, self.sums[2:-1]] / total
        # The shift removes the constant part of the grid's error.
        means[1] -= self.shift**2
        error, correction, change, self.value, draw_bias = map(float, np.sqrt(means.clip(0)))
        # The model's magnitude may be mostly its own error.
        is_relative = self.engine.equation.is_logarithm
        lowest = max(self.value - error - abs(self.shift), self.value / 2)
        self.magnitude = self.value if is_relative else lowest
        bound = math.sqrt(error**2 + CONFIDENCE_FACTOR * math.sqrt(compute_variance(square)))
        pool_bound = math.sqrt(bound**2 + POOL_QUANTILE * math.sqrt(self.pool_variance / total))
        if self.main_level.probe_count:
            # A pointwise residual's steps are unrelated to those that the model was trained on.
            correction, change = 0.0, QUADRATURE_FACTOR * change
        grid_error, measurement_bias = bound_region_bias(error, correction, change)
        fit, draws = self._compute_error_floor(self.magnitude, draw_bias)
        self.error_parts = ErrorParts(
            bound - error,
            grid_error + measurement_bias + self._estimate_unresolved_error(self.magnitude),
            error - grid_error + fit + pool_bound - bound,
            draws,
        )


class RegionEstimator(RegionNormEstimator, ResidualEstimator):
    """Estimates the RMS error from groups of paths that share a start point."""

    def __init__(
        self,
        job: Job,
        model: ValueFunction,
        richardson: Richardson,
        rare_events: RareEvents,
        label: str,
        paths: int,
    ) -> None:
        super().__init__(job, model, richardson, rare_events, label, paths)
        # The importance weight of each start point in the current batch.
        self.start_weights = np.zeros(0)
        self.best_group_size = 0.0
        levels = richardson.levels
        # A single level has exact steps, so one step between breakpoints suffices.
        self.screening_level = (
            replace(levels[-1], probe_count=0)
            if richardson.has_three_levels
            else replace(levels[0], nodes=get_breakpoints(self.engine.equation))
        )
        cost_ratio = sum(level.cost for level in levels) / (self.screening_level.cost + 1)
        count = np.clip(SCREENING_FRACTION * cost_ratio * paths, MIN_CANDIDATES, MAX_CANDIDATES)
        count = (
            self._limit_path_count(count, (self.screening_level,))
            // self.engine.replicas.worker_count
        )
        rng = job.create_rng(label, "pool")
        self.pool = job.run_checkpointed(
            f"{label}-pool",
            lambda: build_start_pool(
                self.engine, lambda points: self._compute_log_scores(points, rng), count, rng
            ),
        )

    def _compute_log_scores(self, points: Array, rng: np.random.Generator) -> Array:
        """Return the logs of the squared residual of one coarse path, and of g's squared gradient.

        The gradient shows a peak of g from further away than rounding lets its value.
        """
        engine, level = self.engine, self.screening_level
        shard_count, rows = engine.plan_shards(
            len(points) * engine.replicas.worker_count, self.model.feature_count
        )
        x = engine.to_device(np.resize(points, (shard_count * rows, points.shape[1])), shard_count)
        start = self._evaluate_start(engine.apply_event_moves(x, 0), rng)
        noise, seed = engine.sample_noise(x, level.fine_nodes, rng), int(rng.integers(2**63))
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
        combination = compute_best_weights(
            compute_covariance(compute_second_moments(engine, sums)), np.ones(1)
        )
        gradients = engine.evaluate_g(x)["gradient"].values() * self.pilot_stats.scale
        scores = np.c_[np.square(sums.values() @ combination), np.square(gradients).sum(1)]
        log_scores = np.log(scores + 1e-300)
        if engine.equation.is_logarithm:
            log_scores += 2 * start["u"].values()[:, None]
        # A coarse path may overflow where the estimator's own would not.
        medians = np.ma.median(np.ma.masked_invalid(log_scores), 0).filled(0)
        return np.where(np.isfinite(log_scores), log_scores, medians)[: len(points)]

    def _weight_snapshots(self, snapshots: dict[int, PathSnapshot]) -> dict[int, PathSnapshot]:
        """Scale the adjoints so that the mean remainder estimates its RMS over the start points.

        A start's remainder is taken to be proportional to its mean adjoint. Where u is unstable,
        as ahead of a front, that is large on a small part of the region.
        """
        root_weights, weighted = np.sqrt(self.start_weights)[:, None], {}
        is_unstable = False
        for node, visit in snapshots.items():
            shape = len(visit.adjoint), len(root_weights), -1
            adjoints = root_weights * visit.adjoint.values().reshape(shape)
            magnitudes = np.nan_to_num(np.abs(adjoints), posinf=0)
            means, path_count = magnitudes.mean((0, 2)), magnitudes[:, 0].size
            mean_square = np.mean(means**2 - magnitudes.var((0, 2), ddof=1) / path_count)
            concentration = np.fmax(np.sqrt(mean_square) / means.mean(), 1)
            is_unstable |= bool(mean_square > UNSTABLE_ADJOINT**2)
            weighted[node] = concentration * adjoints.ravel()
        margin, map_shards = UNSTABLE_MARGIN if is_unstable else 1, self.engine.replicas.map_shards
        return {
            node: replace(
                visit,
                adjoint=map_shards(
                    tf.identity, visit.adjoint.shard_like(margin * weighted[node], float)
                ),
            )
            for node, visit in snapshots.items()
        }

    def _run_batch(self, work_fraction: float) -> Arrays:
        engine, levels = self.engine, self.richardson.levels
        local = self.engine.replicas.local_count
        count = self._limit_path_count(max(self.paths, work_fraction * self.path_count), levels)
        shard_count, rows = engine.plan_shards(count, self.model.feature_count)
        groups = int(np.clip(count / max(self.best_group_size, 1), MIN_GROUPS, MAX_GROUPS))
        groups = min(
            max(groups // engine.replicas.worker_count, 4), max(shard_count * rows // 8, 4)
        )
        repeats = max(rows // groups, 1 if shard_count > 1 else 2)
        starts, self.start_weights, probabilities = self._draw_starts(
            groups, self.job.create_rng(self.label, "starts", self.batch_count)
        )
        x = engine.replicas.map_shards(
            lambda part: tf.repeat(part, repeats, 0), [starts.astype(engine.dtype)] * shard_count
        )
        rng = self.job.create_rng(self.label, self.batch_count)
        sums, gram, remainder = self._simulate_residuals(x, levels, rng)
        main, covariance = np.eye(len(levels))[self.richardson.main], compute_covariance(gram)
        errors = [
            compute_best_weights(covariance, weights)
            for weights in self.richardson.build_extrapolation_weights()
        ]
        mixing = np.stack([*errors, np.kron(main, np.eye(COLUMN_COUNT)[DRAW_BIAS])], 1)
        means, variances, group_size = compute_group_moments(engine, sums, groups, mixing[None])
        # The square of a mean, less its sampling variance, is unbiased for the squared error.
        squares = means**2 - variances / group_size
        start_rows = engine.to_device(np.tile(starts, (local, 1)), local)
        u = engine.evaluate_model(self.model, 0, 1, start_rows)["u"]
        squares = np.insert(squares, 3, np.square(u[0], dtype=np.float64), 0)
        tolerance = self.job.get_tolerance(
            math.sqrt(engine.replicas.average_workers(squares[3].mean()))
        )
        rows = np.r_[squares, means[:1] * self._may_shift]
        if engine.equation.is_logarithm:
            tolerance = self.job.rtol
            # An error in log u is one in u, relative to u there.
            relative_squares = np.exp(2 * (np.asarray(u[0], np.float64) - np.max(u[0])))
            rows[3] = 1
            rows *= relative_squares / np.average(relative_squares, weights=self.start_weights)
        # The weight is the inverse variance of a squared mean, if the error is at the tolerance.
        path_variance = engine.replicas.average_workers(np.median(variances[0]))
        noise_ratio = min(float(path_variance) / group_size / (tolerance**2 + 1e-100), 1e12)
        weight = self.start_weights / (1 + noise_ratio) ** 2
        batch = self._summarise_batch(rows, weight, x.size, self.start_weights * probabilities)
        return remainder | batch | {"path_variance": path_variance}

    def _add_batch(self, batch: Arrays) -> None:
        super()._add_batch(batch)
        error = max(self.error_parts.bias, self.job.get_tolerance(self.magnitude), 1e-100)
        self.best_group_size = float(batch["path_variance"]) / error**2

    @property
    def _may_shift(self) -> bool:
        """Whether a shift of the model's first step adds the same constant to u, or log u."""
        equation, model = self.engine.equation, self.model
        is_nonlinear = model.log_link or model.body.is_constrained
        others = equation.has_dirichlet_or_events, equation.obstacle, equation.coupling
        return not (is_nonlinear or any(others))

    def _evaluate_start(self, x: Shards, rng: np.random.Generator) -> dict[str, Shards]:
        return self.engine.evaluate_model(self.model, 0, 1, x, rng)
