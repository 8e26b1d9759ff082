"""Reduce per-path sums on their devices to the statistics that the estimators need."""

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards


def concatenate_columns(engine: Engine, blocks: list[Shards]) -> Shards:
    """Concatenate the columns of `blocks`, shard by shard."""
    return engine.replicas.map_shards(lambda *shards: tf.concat(shards, 1), *blocks)


def compute_second_moments(engine: Engine, sums: Shards) -> Array:
    """Return the Gram matrix of a column of ones and `sums`, over all workers."""

    def compute_gram(shard: Tensor) -> Tensor:
        columns = tf.pad(shard, [[0, 0], [1, 0]], constant_values=1)
        return tf.matmul(columns, columns, transpose_a=True)

    engine.cost.add(calls=len(sums), elements=4 * sums.size * sums[0].shape[1])
    return engine.replicas.sum_shards(engine.replicas.map_shards(compute_gram, sums))


def compute_max_deviations(engine: Engine, sums: Shards, moments: Array, mixing: Array) -> Array:
    """Return the largest deviation of a path from the mean, for each column of `sums @ mixing`."""
    means = moments[0, 1:] / moments[0, 0] @ mixing
    maxima = engine.replicas.map_shards(
        lambda shard: tf.reduce_max(abs(shard @ mixing - means), 0), sums
    )
    return engine.replicas.average_workers(np.max(maxima, 0))


def compute_group_moments(
    engine: Engine, sums: Shards, groups: int, mixing: Array
) -> tuple[Array, Array, int]:
    """Return the means and variances, `[output, group]`, of path groups, and the group size.

    Each shard's rows are `[variant, group, path]`, and `mixing` is `[variant, column, output]`.
    """

    def compute_moments(shard: Tensor) -> Tensor:
        shaped = tf.reshape(shard, [len(mixing), groups, -1, shard.shape[1]])
        samples = tf.reduce_sum(shaped @ mixing[:, None], 0)
        return tf.stack([tf.reduce_sum(samples, 1), tf.reduce_sum(tf.square(samples), 1)])

    count = sums.size // (len(mixing) * groups)
    mean, square = (
        np.sum(engine.replicas.map_shards(compute_moments, sums), 0).transpose(0, 2, 1) / count
    )
    return mean, (square - mean**2).clip(0) * count / (count - 1), count
