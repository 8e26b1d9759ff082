"""The region where a model was trained, as ranges of its features."""

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor
from highdim_tf._model.features import RADIUS
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation.replicas import Replicas, Shards

# The region of the exploration paths is covered only if the error at x0 is below this fraction of
# u's magnitude.
TRUSTED_ERROR = 0.05
# Each range is padded by this fraction of its width, plus this absolute amount.
PADDING, MIN_PADDING = 0.15, 1e-3


def compute_extremes(features: Tensor, masks: list[Tensor]) -> Tensor:
    """Return `[mask, 2 * feature]`: minus the minima, then the maxima, over each mask's rows."""
    chosen = tf.expand_dims(tf.stack(masks), 2) > 0
    lowest = tf.constant(-np.inf, features.dtype)
    return tf.reduce_max(tf.where(chosen, tf.concat([-features, features], 1), lowest), 1)


def reduce_trained_ranges(replicas: Replicas, shards: Shards) -> Array:
    """Return `[mask, low or high, feature]` at one step, from each shard's `compute_extremes`."""
    maxima = np.max([np.asarray(shard) for shard in shards], 0)
    return replicas.average_workers(maxima.reshape(len(maxima), 2, -1) * [[-1], [1]])


def compute_covered_ranges(model: ValueFunction, track: Array) -> Array:
    """Return `[time table row, low or high, feature]`. `track` is (u, error) at x0 by node."""
    diagnostics = model.diagnostics
    ranges = np.concatenate([diagnostics.ranges, diagnostics.ranges[-1:]])
    u, error = track
    trusted = error <= TRUSTED_ERROR * np.maximum(np.abs(u), model.pilot_stats.g_magnitude)
    # Exploration paths have the same distribution at every step, so all steps' ranges are pooled.
    explored = np.stack([ranges[:, 1, 0].min(0), ranges[:, 1, 1].max(0)])
    chosen = np.where((trusted & diagnostics.explored)[:, None, None], explored, ranges[:, 0])
    # Row r serves the times between nodes r - 1 and r.
    before = np.concatenate([chosen[:1], chosen[:-1]])
    low, high = np.minimum(chosen, before)[:, 0], np.maximum(chosen, before)[:, 1]
    is_checked = (diagnostics.importance > 0) | (np.arange(low.shape[1]) == RADIUS)
    padding = np.where(is_checked, PADDING * (high - low) + MIN_PADDING, np.inf)
    return np.stack([low - padding, high + padding], 1)
