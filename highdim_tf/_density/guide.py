"""Importance sampling that steers particles towards the growth and observations still to come.

The equation is linearised along a pilot population and its log weights are fitted by quadratics.
The backward equation of that model has a closed form, which gives the guide. Likelihood ratios
keep the answer unbiased however poor the fit is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._density.equation import DensityEquation
from highdim_tf._density.particles import normalize

# Above this dimension, a fitted quadratic has no cross terms.
MAX_CROSS_TERM_DIM = 24
RIDGE = 1e-6


class Quadratic(NamedTuple):
    """z . gradient - z . curvature z / 2, where z is the offset from a node's centre."""

    curvature: Array
    gradient: Array


class LinearStep(NamedTuple):
    """The regression z' = offset + z @ transition + increments @ loading + residual."""

    offset: Array
    transition: Array
    loading: Array
    residual_covariance: Array


@dataclass(frozen=True)
class Guide:
    """The arguments of `steer` and `evaluate_lookahead` for each step, and the initial tilt."""

    steps: list[Arrays]
    initial_centre: Array
    initial_tilt: Quadratic


def fit_quadratic(z: Array, values: Array) -> Quadratic:
    """Return the least-squares quadratic, with negative curvatures set to 0."""
    dim, is_finite = z.shape[1], np.isfinite(values) & np.isfinite(z).all(1)
    rows, columns = np.triu_indices(dim) if dim <= MAX_CROSS_TERM_DIM else np.diag_indices(dim)
    z = z[is_finite]
    coefficients = _regress(np.hstack([z, z[:, rows] * z[:, columns]]), values[is_finite, None])
    triangle = np.zeros((dim, dim))
    triangle[rows, columns] = coefficients[1 + dim :, 0]
    eigenvalues, vectors = np.linalg.eigh(-triangle - triangle.T)
    return Quadratic(vectors * eigenvalues.clip(0) @ vectors.T, coefficients[1 : 1 + dim, 0])


def fit_step(start: Array, increments: Array, end: Array) -> LinearStep:
    dim, features = start.shape[1], np.hstack([start, increments])
    coefficients = _regress(features, end - start)
    residuals = end - start - coefficients[0] - features @ coefficients[1:]
    transition, loading = np.eye(dim) + coefficients[1 : 1 + dim], coefficients[1 + dim :]
    return LinearStep(coefficients[0], transition, loading, residuals.T @ residuals / len(end))


def create_guide(
    centres: list[Array], potentials: list[Quadratic], steps: list[LinearStep], dtype: str
) -> Guide:
    """Run the Riccati recursion. `potentials[n]` is the log growth on arrival at node n."""
    (curvature, gradient), arguments = potentials[-1], []
    for index, (offset, transition, loading, residual) in reversed(list(enumerate(steps))):
        damping = np.linalg.inv(np.eye(len(gradient)) + curvature @ residual)
        curvature, gradient = damping @ curvature, damping @ gradient
        covariance = np.linalg.inv(np.eye(len(loading)) + loading @ curvature @ loading.T)
        root, gain = np.linalg.cholesky(covariance), loading.T @ covariance
        step = {
            "centre": centres[index],
            "shift": (gradient - offset @ curvature) @ gain,
            "gain": -transition @ curvature @ gain,
            "root": root.T,
            "log_determinant": np.log(np.diag(root)).sum(),
        }
        damping = np.eye(len(gradient)) - curvature @ gain @ loading
        curvature, gradient = damping @ curvature, damping @ gradient
        gradient = transition @ (gradient - curvature @ offset)
        curvature = transition @ curvature @ transition.T
        step |= {"curvature": curvature, "slope": gradient}
        arguments.append({name: np.asarray(value, dtype) for name, value in step.items()})
        curvature = curvature + potentials[index].curvature
        gradient = gradient + potentials[index].gradient
    return Guide(arguments[::-1], centres[0], Quadratic(curvature, gradient))


def evaluate_lookahead(equation: DensityEquation, positions: Tensor, guide: Tensors) -> Tensors:
    """Return the logarithm of each particle's expected future growth, up to a constant."""
    z = positions - guide["centre"]
    return {"log_lookahead": tf.reduce_sum(z * (guide["slope"] - z @ guide["curvature"] / 2), 2)}


def steer(
    equation: DensityEquation, population: Tensors, increments: Tensor, guide: Tensors
) -> Tensors:
    """Return the guided `increments`, and the weights times their likelihood ratio."""
    z = population["positions"] - guide["centre"]
    steered = guide["shift"] + z @ guide["gain"] + increments @ guide["root"]
    log_ratio = tf.reduce_sum(tf.square(increments) - tf.square(steered), 2) / 2
    return normalize(population, log_ratio + guide["log_determinant"]) | {"increments": steered}


def _regress(features: Array, targets: Array) -> Array:
    """Return the intercept, followed by the coefficients of `features`."""
    means, target_means = features.mean(0), targets.mean(0)
    centred = features - means
    gram = centred.T @ centred
    gram += np.diag(RIDGE * np.diag(gram) + (np.diag(gram) == 0))
    slopes = np.linalg.solve(gram, centred.T @ (targets - target_means))
    return np.vstack([target_means - means @ slopes, slopes])
