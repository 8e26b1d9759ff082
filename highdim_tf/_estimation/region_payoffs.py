"""Estimate an affine equation's u at many start points, from payoffs on Sobol points."""

from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation.model_free import ModelFreeEstimator
from highdim_tf._estimation.reductions import concatenate_columns
from highdim_tf._estimation.region import RegionNormEstimator
from highdim_tf._estimation.residual import COLUMN_COUNT, DEFECT, simulate_payoff_residual
from highdim_tf._estimation.sobol_paths import REPLICATE_COUNT, get_max_points
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.quasi_random import Replicates, index_replicates

# The start points of a first batch, and the largest of later ones.
MIN_STARTS, MAX_STARTS = 1024, 4096
# The points per start are these multiples of the training labels', in the first batch and at most.
MIN_POINT_FACTOR, MAX_POINT_FACTOR = 4, 32


@dataclass(frozen=True)
class PayoffSampler:
    """Samples with the levels and importance sampling that `centre` found at the centre."""

    job: Job
    centre: ModelFreeEstimator
    # The start points at which an error may be concentrated; see `build_start_pool`.
    pool: Arrays

    @property
    def path_work(self) -> float:
        """The work per path on all levels."""
        step_count = sum(len(level.nodes) - 1 for level in self.centre.richardson.levels)
        return step_count * self.job.engine.estimate_step_cost() / 2

    def sample_means(self, starts: Array, point_count: int, rng: np.random.Generator) -> Array:
        """Return `[start, 3]`: u, its extrapolation's correction, and that one's last change.

        Each start has its own randomisation of `point_count` Sobol points, a power of 2.
        """
        engine, pilot, richardson = self.job.engine, self.centre.pilot, self.centre.richardson
        levels, device_count = richardson.levels, engine.replicas.local_count
        mixing = np.kron(richardson.build_extrapolation_weights(), np.eye(COLUMN_COUNT)[DEFECT]).T
        max_rows = REPLICATE_COUNT * get_max_points(engine.equation, levels[0])
        call_size = device_count * max(max_rows // point_count, 1)
        call_size = min(call_size, device_count * -(-len(starts) // device_count))
        rows, means = index_replicates(call_size, point_count), []
        for first in range(0, len(starts), call_size):
            self.job.check_deadline()
            points = np.resize(starts[first : first + call_size], (call_size, starts.shape[1]))
            x = engine.replicas.map_shards(
                lambda part: tf.repeat(part, point_count, 0), engine.to_device(points, device_count)
            )
            replicates = Replicates(int(rng.integers(2**63)), rows, 0, pilot.direction)
            noise = engine.sample_noise(
                x, levels[0].fine_nodes, rng, 1, pilot.rare_events.proposal, replicates
            )
            sums = [
                simulate_payoff_residual(engine, level, x, 0.0, noise, None) for level in levels
            ]
            outputs = engine.run(
                _average_points,
                sums=concatenate_columns(engine, sums),
                mixing=mixing,
                point_count=np.int32(point_count),
            )
            means.append(outputs["means"].values())
        return np.concatenate(means)[: len(starts)]


class PayoffRegionEstimator(RegionNormEstimator):
    """Estimates the RMS error of `model` from two independent means of payoffs per start point."""

    def __init__(
        self, sampler: PayoffSampler, model: ValueFunction, point_count: int, label: str
    ) -> None:
        centre = sampler.centre
        super().__init__(
            sampler.job, model.pilot_stats, centre.richardson, centre.rare_events, label
        )
        self.sampler, self.model, self.point_count = sampler, model, point_count
        self.pool = sampler.pool

    def _run_batch(self, work_fraction: float) -> Arrays:
        engine, rng = self.engine, self.job.create_rng(self.label, self.batch_count)
        # More points per start reduce the noise faster than more starts do.
        path_count = max(
            work_fraction * self.path_count, 2 * MIN_STARTS * MIN_POINT_FACTOR * self.point_count
        )
        factor = min(path_count / self.point_count / MIN_STARTS / 2, MAX_POINT_FACTOR)
        doublings = int(np.log2(factor))
        point_count, device_count = self.point_count * 2**doublings, engine.replicas.local_count
        start_count = min(path_count / point_count / 2, MAX_STARTS)
        start_count /= engine.replicas.strategy.num_replicas_in_sync
        starts, start_weights, probabilities = self._draw_starts(
            device_count * int(start_count), rng
        )
        x = engine.to_device(starts, device_count)
        u = engine.evaluate_model(self.model, 0, 1, x)["u"].values()
        first, second = (
            self.sampler.sample_means(starts, point_count, rng) - np.outer(u, [1, 0, 0])
            for _ in range(2)
        )
        squares = np.c_[first * second, u**2, np.zeros((len(u), 2))].T
        weights = start_weights * float(point_count) ** 2
        pool_weights = start_weights * probabilities
        return self._summarise_batch(squares, weights, 2 * len(u) * point_count, pool_weights)

    def _add_batch(self, batch: Arrays) -> None:
        """Add `batch`. The bias is at least that at the centre, whose bound has more safeguards."""
        super()._add_batch(batch)
        parts = self.error_parts
        shortfall = self.sampler.centre.significant_errors.time_step - parts.time_step
        self.error_parts = replace(parts, time_step=parts.time_step + max(shortfall, 0))


def _average_points(
    equation: Equation, sums: Tensor, mixing: Tensor, point_count: Tensor
) -> Tensors:
    totals = tf.reduce_mean(tf.reshape(sums, [-1, point_count, tf.shape(sums)[1]]), 1)
    return {"means": totals @ mixing}
