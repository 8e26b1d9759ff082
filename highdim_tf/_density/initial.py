"""Draw the particles of p(t0)."""

from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._density.equation import DensityEquation
from highdim_tf._density.guide import Guide
from highdim_tf._density.particles import MAX_MATCHED_DIM
from highdim_tf._problem.samplers import (
    as_distribution,
    get_distributions,
    get_support_bijector,
    is_normal,
)

# One in this many guided particles comes from `initial` itself, which bounds every weight.
DEFENSIVE_STRIDE = 8


def draw_population(
    equation: DensityEquation, shape: tuple[int, int], seed: Tensor, guide: Guide | None
) -> Tensors:
    """Return `shape` = (population count, particle count) particles, with unnormalised weights."""
    problem, dtype = equation.density_problem, equation.dtype
    law = as_distribution(problem.initial, "float64")
    log_weights = tf.zeros(shape, tf.float64)
    if is_normal(law) and not guide:
        positions = _draw_matched_normals(shape, *_get_normal_parameters(law), seed, dtype)
    elif isinstance(law, np.ndarray):
        seeds = tf.random.split(seed, shape[0])
        positions = tf.stack([problem.draw_initial(shape[1], each) for each in seeds])
    else:
        positions = tf.reshape(problem.draw_initial(shape[0] * shape[1], seed), [*shape, -1])
        if guide and (is_normal(law) or _has_density(law, equation.dim)):
            positions, log_weights = _tilt_draws(law, positions, ~seed, guide)
    return {
        "positions": tf.cast(positions, dtype),
        "log_weights": tf.cast(log_weights - np.log(shape[1]), dtype),
        "log_mass": tf.fill(shape[:1], np.log(problem.mass)),
    }


def _tilt_draws(law: Any, draws: Tensor, seed: Tensor, guide: Guide) -> tuple[Tensor, Tensor]:
    """Replace most `draws` by those of a normal fit to `law` times the guide's initial tilt."""
    (population_count, particle_count, dim), draws = draws.shape, tf.cast(draws, tf.float64)
    rows = np.asarray(draws).reshape(-1, dim)
    inverse = np.linalg.inv(np.atleast_2d(np.cov(rows.T)))
    curvature, gradient = guide.initial_tilt
    covariance = np.linalg.inv(inverse + curvature)
    mean = covariance @ (inverse @ rows.mean(0) + gradient + curvature @ guide.initial_centre)
    root, own_count = np.linalg.cholesky(covariance), particle_count // DEFENSIVE_STRIDE
    shape = population_count, particle_count - own_count
    x = tf.concat([draws[:, :own_count], _draw_matched_normals(shape, mean, root, seed)], 1)
    is_supported = tf.ones(x.shape[:2], bool)
    if not is_normal(law):
        preimage = get_support_bijector(law, dim).inverse(tf.cast(x, law.dtype))
        is_supported = tf.reduce_all(tf.math.is_finite(preimage), 2)
        x = tf.where(is_supported[..., None], x, draws)
    log_density = tf.cast(law.log_prob(tf.cast(x, law.dtype)), tf.float64)
    log_density = log_density if law.event_shape.rank else tf.reduce_sum(log_density, 2)
    whitened = (x - mean) @ np.linalg.inv(root).T
    log_proposal = -tf.reduce_sum(tf.square(whitened), 2) / 2
    log_proposal -= np.log(np.diag(root)).sum() + dim / 2 * np.log(2 * np.pi)
    fraction = own_count / particle_count
    log_weights = -tf.math.softplus(log_proposal - log_density + np.log(1 / fraction - 1))
    return x, tf.where(is_supported, log_weights - np.log(fraction), np.float64(-np.inf))


def _draw_matched_normals(
    shape: tuple[int, int], mean: Array, root: Array, seed: Tensor, dtype: str = "float64"
) -> Tensor:
    """Return normal draws whose mean and covariance are exact in each population."""
    z = tf.random.stateless_normal([*shape, len(mean)], seed, dtype=dtype)
    z -= tf.reduce_mean(z, 1, keepdims=True)
    if len(mean) > MAX_MATCHED_DIM:
        return mean.astype(dtype) + z @ root.T.astype(dtype)
    own_root = tf.linalg.cholesky(tf.matmul(z, z, transpose_a=True) / shape[1])
    transform = tf.linalg.triangular_solve(own_root, root.T.astype(dtype), adjoint=True)
    return mean.astype(dtype) + z @ transform


def _get_normal_parameters(law: Any) -> tuple[Array, Array]:
    """Return the mean, and a matrix whose product with its transpose is the covariance."""
    mean = np.atleast_1d(np.asarray(law.mean(), np.float64))
    if isinstance(law, get_distributions().MultivariateNormalLinearOperator):
        return mean, np.asarray(law.scale.to_dense(), np.float64)
    return mean, np.diag(np.asarray(law.stddev(), np.float64) + np.zeros_like(mean))


def _has_density(law: Any, dim: int) -> bool:
    return law.dtype.is_floating and get_support_bijector(law, dim) is not None
