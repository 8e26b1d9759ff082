"""Ridge regression from sums over the rows of all replicas."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards

# A smaller penalty would give weights whose rounding error shows in u.
MIN_PENALTY = {"float32": 1e-9, "float64": 1e-12}
# The number of penalties tried between that and 1, about three per decade.
PENALTY_COUNT = 28
# Plain cross-validation sometimes overfits; inflating the degrees of freedom by this prevents it.
GCV_INFLATION = 1.4
# The prior scale of the intercept, which leaves it almost unpenalised.
INTERCEPT_PRIOR_SCALE = 100.0


def run_and_sum(engine: Engine, kernel: Callable[..., Tensors], **arguments: Any) -> Array:
    """Run `kernel`, and return its output `sums` added over all shards."""
    return sum_gram_shards(
        engine, engine.run(kernel, **arguments)["sums"], arguments["features"].size
    )


def sum_gram_shards(engine: Engine, sums: Shards, rows: int) -> Array:
    """Add the shards' Gram matrices `sums`, and count the work for `rows` rows in all."""
    engine.cost.add(products=2 * rows * sums[0].shape.num_elements())
    return engine.replicas.sum_shards(sums)


def solve_ridge(
    engine: Engine, gram: Array, right: Array, total: float, count: float, prior_scale: Any = 1.0
) -> tuple[Array, float]:
    """Return the ridge solution chosen by generalised cross-validation, and its score.

    `gram`, `right` and `total` are X^T X, X^T y and y^T y over `count` rows. `prior_scale` is the
    prior scale of each weight; 0 excludes a column.
    """
    if not (np.isfinite(gram).all() and np.isfinite(right).all()):
        return np.full(len(right), np.nan), np.inf
    engine.cost.add(products=20 * len(gram) ** 3)
    prior_scales = np.r_[INTERCEPT_PRIOR_SCALE, np.ones(len(right) - 1)] * prior_scale
    eigenvalues, eigenvectors = np.linalg.eigh(gram * np.outer(prior_scales, prior_scales))
    eigenvalues, eigenvectors = eigenvalues.clip(0), eigenvectors * prior_scales[:, None]
    projections = right @ eigenvectors
    shifted = (
        eigenvalues + count * np.geomspace(MIN_PENALTY[engine.dtype], 1, PENALTY_COUNT)[:, None]
    )
    shrinkage = eigenvalues / shifted
    residual_sum = (total - (projections**2 * (2 - shrinkage) / shifted).sum(1)).clip(1e-14 * total)
    scores = residual_sum / (1 - GCV_INFLATION * shrinkage.sum(1) / count).clip(1e-3) ** 2
    return eigenvectors @ (projections / shifted[scores.argmin()]), float(scores.min())


def weight_rows(columns: Tensor, weight: Tensor) -> Tensor:
    """Return `columns` times sqrt(`weight`) in float64. Rows of weight 0 may be NaN."""
    return tf.math.multiply_no_nan(tf.cast(columns, tf.float64), tf.expand_dims(tf.sqrt(weight), 1))


def compute_gram(equation: Equation, features: Tensor, weight: Tensor, target: Tensor) -> Tensors:
    """Return as `sums` the weighted Gram matrix of `features` with `target` as a last column."""
    columns = tf.concat([tf.cast(features, tf.float64), tf.expand_dims(target, 1)], 1)
    columns = weight_rows(columns, weight)
    return {"sums": tf.matmul(columns, columns, transpose_a=True)}


def project_features(equation: Equation, features: Tensor, matrix: Tensor) -> Tensors:
    return {"product": features @ matrix}
