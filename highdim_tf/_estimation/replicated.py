"""Randomised quasi-Monte Carlo batches, with standard errors from independent replicates."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation.extrapolation import Extrapolation
from highdim_tf._estimation.sobol_paths import REPLICATE_COUNT, sample_sobol_paths
from highdim_tf._simulation.noise import Noise
from highdim_tf._simulation.replicas import Shards

# The replicates' variance is inflated for their small number and for the fitted coefficients.
VARIANCE_INFLATION = 1.2


class ReplicatedEstimator(Extrapolation):
    """Any kind of batch may use Sobol points, provided that all batches of that kind do."""

    @cached_property
    def points(self) -> dict[int, int]:
        """The point count per replicate on this worker, by kind of batch."""
        return {}

    @cached_property
    def totals(self) -> dict[int, Array]:
        """Each replicate's sums over all workers, by kind of batch."""
        return {}

    def _run_sobol_batch(
        self,
        kind: int,
        calls: range,
        simulate_sums: Callable[[Shards, Noise], Shards],
        watched: Array,
        direction: Array | None = None,
        xla: bool = False,
    ) -> Arrays:
        """Simulate the blocks of Sobol points that start at `calls`. 0 resets the totals.

        `simulate_sums` returns the levels' concatenated sums, and `watched` weights them for
        `distances`.
        """
        engine, level = self.engine, self._get_levels(kind)[0]
        seed, totals, distances = int(self.job.create_rng(self.label, kind).integers(2**63)), [], []
        for start in calls:
            self._check_deadline()
            rng = self.job.create_rng(self.label, kind, start)
            sums = simulate_sums(
                *sample_sobol_paths(
                    engine, level, self.rare_events, seed, rng, start, calls.step, direction, xla
                )
            )
            outputs = engine.run(_reduce_replicates, sums=sums, watched=watched)
            engine.cost.add(elements=2 * sums.size * len(watched))
            totals.append(np.sum(outputs["totals"], 0))
            distances.append(np.max(outputs["distances"], 0))
        return {
            "kind": np.array(kind),
            "points": np.array(calls[-1] + calls.step),
            "totals": engine.replicas.sum_workers(np.sum(totals, 0))
            + (calls.start and self.totals[kind]),
            "distances": engine.replicas.average_workers(np.max(distances, 0)),
        }

    def _record_moments(self, kind: int, batch: Arrays) -> None:
        """Record replicates as the Gram matrix of independent paths of equal standard error."""
        if "totals" not in batch:
            super()._record_moments(kind, batch)
            return
        self.points[kind], self.totals[kind] = int(batch["points"]), batch["totals"]
        points = self.points[kind] * self.engine.replicas.worker_count
        means = np.c_[np.ones(REPLICATE_COUNT), self.totals[kind] / points]
        gram = VARIANCE_INFLATION * points * np.cov(means.T) + np.outer(
            means.mean(0), means.mean(0)
        )
        if "moments" in batch:
            self.moments.add(kind, batch["moments"], REPLICATE_COUNT * points * gram)
        else:
            self.moments.set_sums(kind, REPLICATE_COUNT * points * gram)


def _reduce_replicates(equation: Equation, sums: Tensor, watched: Tensor) -> Tensors:
    mixed = sums @ watched
    return {
        "totals": tf.reduce_sum(tf.reshape(sums, [-1, REPLICATE_COUNT, tf.shape(sums)[1]]), 0),
        "distances": tf.reduce_max(abs(mixed - tf.reduce_mean(mixed, 0)), 0),
    }
