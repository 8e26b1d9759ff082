"""Compact a batch by dropping the paths that have exited or been exercised."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.noise import Noise
from highdim_tf._simulation.replicas import Shards

# Rows are dropped once at most this fraction is active, since copying costs part of a step.
COMPACTION_THRESHOLD = 0.75
# Smaller shards cost no less to simulate.
MIN_ROWS = 256
Batch = dict[str, Any]


class Survivors:
    """Tracks the indices of the rows that are still simulated, and the sums of the others."""

    def __init__(self, engine: Engine, sums: Shards) -> None:
        self.engine, self.map_shards, self.sums = engine, engine.replicas.map_shards, sums
        self.rows = self.map_shards(lambda part: tf.range(len(part)), sums)

    def compact(
        self, current: Batch, path: Batch, sums: Shards, noise: Noise, fine_index: int
    ) -> tuple[Batch, Batch, Noise]:
        """Return `current`, `path` and `noise`, without rows of zero adjoint if there are enough.

        Increments before the fine grid index `fine_index` are not needed again, and keep all their
        rows.
        """
        map_shards, adjoint = self.map_shards, path["adjoint"]
        active_count = max(*map(int, map_shards(tf.math.count_nonzero, adjoint)), MIN_ROWS)
        if active_count > COMPACTION_THRESHOLD * adjoint[0].shape[0]:
            return current, path, noise
        indices = map_shards(
            lambda part: tf.argsort(tf.cast(part == 0, tf.int32), stable=True)[:active_count],
            adjoint,
        )

        def select_rows(rows: Shards) -> Shards:
            self.engine.cost.add(
                calls=len(rows), elements=indices.size * rows[0].shape[1:].num_elements()
            )
            return map_shards(tf.gather, rows, indices)

        self.sums, self.rows = self.merge_sums(sums), select_rows(self.rows)
        increments = [
            *noise.increments[:fine_index],
            *map(select_rows, noise.increments[fine_index:]),
        ]
        current, path = (
            {name: select_rows(rows) for name, rows in batch.items()} for batch in (current, path)
        )
        return current, path, replace(noise, increments=increments)

    def merge_sums(self, sums: Shards) -> Shards:
        """Return the sums of all original rows, given the `sums` of the remaining ones."""
        return self.map_shards(
            lambda whole, rows, own: tf.tensor_scatter_nd_update(whole, rows[:, None], own),
            *(self.sums, self.rows, sums),
        )
