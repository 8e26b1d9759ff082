"""Sample a model's pathwise residual, and decide when to measure its second-order remainder."""

import math
from abc import abstractmethod

import numpy as np

from highdim_tf._core.types import Array, Arrays
from highdim_tf._estimation.estimator import Estimator
from highdim_tf._estimation.moments import compute_level_weights
from highdim_tf._estimation.reductions import compute_second_moments, concatenate_columns
from highdim_tf._estimation.remainder import Remainder, select_measured_nodes, supports_costates
from highdim_tf._estimation.residual import Level, PathSnapshot, simulate_residual
from highdim_tf._estimation.richardson import Richardson
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.rare_events import RareEvents
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.replicas import Shards

# A batch's noise must fit in each device's memory, and larger batches are no faster per path.
NOISE_ELEMENTS, MAX_PATHS = 2**26, 2**16
# The fewest paths that give a usable variance estimate.
MIN_PATHS = 128
# The remainder is measured again only on this many times the paths.
REMAINDER_GROWTH = 3
# Its noise must also exceed this fraction of the sampling error and of the tolerance. The second
# fraction applies at a point, where the two noises add in quadrature.
REMAINDER_NOISE = (0.1, 0.25)
# If that noise exceeds this multiple of the tolerance, a gradient term uses labelled paths.
LABELLING_NOISE = 1.5
# A labelled path costs as much as this many probes of a pointwise residual.
PROBES_PER_LABEL = 2


class ResidualEstimator(Estimator):
    starts_labelled = False

    def __init__(
        self,
        job: Job,
        model: ValueFunction,
        richardson: Richardson,
        rare_events: RareEvents,
        label: str,
        paths: int,
    ) -> None:
        """`paths` is the minimum batch size."""
        super().__init__(job, model.pilot_stats, richardson, rare_events, label)
        self.model, self.paths = model, paths

    @property
    def is_labelled(self) -> bool:
        return bool(self.remainder.get("labelled", self.starts_labelled))

    @property
    def _needs_labels(self) -> bool:
        if self.is_labelled or not (self.batch_count and supports_costates(self.engine.equation)):
            return False
        is_noisy = self.remainder["noise"] > LABELLING_NOISE * self.job.get_tolerance(
            self.magnitude
        )
        return bool(is_noisy and not self.model.is_network)

    @property
    def _remainder_noise(self) -> float:
        """The remainder's reducible noise, which is 0 once its batch cannot grow."""
        max_count = self._limit_path_count(math.inf, (self.main_level,))
        return float(
            self.remainder["noise"] * (REMAINDER_GROWTH * self.remainder["paths"] <= max_count)
        )

    def _limit_path_count(self, count: float, levels: tuple[Level, ...]) -> int:
        """Return `count`, limited to the paths whose noise fits in memory."""
        replica_count = self.engine.replicas.strategy.num_replicas_in_sync
        per_path = len(levels[0].fine_nodes) * max(self.engine.equation.state_dim, 16)
        return int(
            max(min(count, min(NOISE_ELEMENTS // per_path, MAX_PATHS) * replica_count), MIN_PATHS)
        )

    def _count_remainder_paths(self) -> int:
        """Return the path count for measuring the remainder, or 0 if the last result suffices."""
        levels, factor = (self.main_level,), 1
        if supports_costates(self.engine.equation):
            factor = max(self.main_level.probe_count // PROBES_PER_LABEL, 1)
        if not self.batch_count:
            return 0 if self.remainder else self._limit_path_count(factor * self.paths / 2, levels)
        if self._needs_labels:
            return int(self.remainder["paths"])
        count = self._limit_path_count(factor * self.path_count / 4, levels)
        min_count = REMAINDER_GROWTH * self.remainder["paths"]
        reference_error = max(self.error_parts.sampling, self.job.get_tolerance(self.magnitude))
        is_noisy = self.remainder["noise"] > REMAINDER_NOISE[self.from_x0] * reference_error
        return count if is_noisy and count >= min_count else 0

    def _simulate_residuals(
        self, x: Shards, levels: tuple[Level, ...], rng: np.random.Generator
    ) -> tuple[Shards, Array, Arrays]:
        """Return the levels' concatenated sums, their Gram matrix, and any new remainder."""
        engine, count = self.engine, self._count_remainder_paths()
        start = self._evaluate_start(engine.apply_event_moves(x, 0), rng)
        noise = engine.sample_noise(
            start["x"], levels[0].fine_nodes, rng, proposal=self.rare_events.proposal
        )
        visit = select_measured_nodes(engine, self.main_level) if count else ()
        seed, is_shared = int(rng.integers(2**63)), self.richardson.shares_steps
        residuals = [
            simulate_residual(
                engine,
                self.model,
                level,
                start,
                noise,
                seed,
                visit * (level is self.main_level),
                self.from_x0,
                self._check_deadline,
                arrival=x,
                for_all_levels=is_shared,
            )
            for level in (levels[:1] if is_shared else levels)
        ]
        del noise
        sums = concatenate_columns(engine, [residual.sums for residual in residuals])
        moments, measured = compute_second_moments(engine, sums), {}
        if count:
            initial_work, main = engine.work, self._get_main_index(levels)
            combination = compute_level_weights(moments, main)
            remainder = Remainder(
                engine, self.model, self.main_level, combination, rng, self._check_deadline
            )
            labelled = self.is_labelled or self._needs_labels
            measured = remainder.run(
                self._weight_snapshots(residuals[main].snapshots), count, labelled
            )
            measured |= {"paths": np.array(count), "labelled": np.array(labelled)}
            measured["remainder_work"] = engine.replicas.average_workers(engine.work - initial_work)
        return sums, moments, measured

    @abstractmethod
    def _evaluate_start(self, x: Shards, rng: np.random.Generator) -> dict[str, Shards]:
        """Evaluate the model at `x`, where the paths of all levels start."""

    def _weight_snapshots(self, snapshots: dict[int, PathSnapshot]) -> dict[int, PathSnapshot]:
        """Return `snapshots` with the adjoints by which the remainder is averaged."""
        return snapshots

    def _get_main_index(self, levels: tuple[Level, ...]) -> int:
        return self.richardson.main if len(levels) > 1 else 0
