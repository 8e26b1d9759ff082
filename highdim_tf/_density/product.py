"""A density that is a product along learned linear coordinates: independent components."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor
from highdim_tf._density.marginal import Marginal, fit_marginal, interpolate

# The search for a first rotation: its rows, its iterations, and the bound on a whitened value.
SEARCH_ROW_COUNT, SEARCH_ITERATION_COUNT, SEARCH_LIMIT = 2**16, 40, 4.0
# Newton steps on the likelihood, and the floor of the eigenvalues of their 2 x 2 Hessians.
NEWTON_STEP_COUNT, MIN_CURVATURE = 2, 0.05


class Product(NamedTuple):
    """The coordinates `(x - mean) @ unmixing` are independent, with the tabulated log densities."""

    mean: Array
    unmixing: Array
    nodes: Array
    log_densities: Array

    def transform(self, x: Tensor) -> Tensor:
        return tf.matmul(x - self.mean, self.unmixing)

    def evaluate(self, y: Tensor) -> Tensor:
        """Return the log density of x at `y = transform(x)`, with normal tails beyond the nodes."""
        inside = tf.clip_by_value(y, self.nodes[:, 0], self.nodes[:, -1])
        terms = interpolate(self.nodes, self.log_densities, y) - (y * y - inside * inside) / 2
        return tf.reduce_sum(terms, 1) + np.linalg.slogdet(self.unmixing)[1]

    def compute_normal_scores(self, y: Tensor) -> Array:
        """Return coordinates that are independent standard normals under this density."""
        table = Marginal(self.nodes, self.log_densities).compute_normal_scores()
        return np.asarray(interpolate(self.nodes, table, y))

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return `count` draws of y."""
        table = Marginal(self.nodes, self.log_densities).compute_normal_scores()
        pairs = zip(table, self.nodes, strict=True)
        return np.stack([np.interp(rng.standard_normal(count), *pair) for pair in pairs], 1)


def fit_product(x: Array, weights: Array) -> Product:
    """Return the maximum-likelihood fit to the rows of `x`, whose `weights` sum to 1."""
    mean, effective_count = weights @ x, 1 / (weights @ weights)
    centred = x - mean
    scale = np.sqrt(weights @ centred**2)
    eigenvalues, vectors = np.linalg.eigh((centred.T * weights @ centred) / np.outer(scale, scale))
    # The symmetric root keeps the user's axes, which are often the independent ones.
    unmixing = vectors / np.sqrt(eigenvalues) @ vectors.T / scale[:, None]
    stride = max(len(x) // SEARCH_ROW_COUNT, 1)
    unmixing = unmixing @ _find_rotation(centred[::stride] @ unmixing, weights[::stride])
    for step in range(NEWTON_STEP_COUNT + 1):
        columns = unmixing.T @ centred.T
        marginals = [fit_marginal(column, weights, effective_count) for column in columns]
        nodes, log_densities = map(np.array, zip(*marginals, strict=True))
        if step == NEWTON_STEP_COUNT or len(columns) == 1:
            break
        slopes = np.gradient(log_densities, axis=1) / np.gradient(nodes, axis=1)
        scores = -np.asarray(interpolate(nodes, slopes, tf.constant(columns.T)))
        unmixing = unmixing - unmixing @ _compute_newton_step(columns, scores, weights)
    return Product(mean, unmixing, nodes, log_densities)


def _find_rotation(z: Array, weights: Array) -> Array:
    """Return the rotation of whitened `z` that maximises the squared skewness and kurtosis."""
    weights = (weights / weights.sum()).astype(np.float32)
    z, rotation = z.astype(np.float32), np.eye(z.shape[1], dtype=np.float32)
    for _ in range(SEARCH_ITERATION_COUNT * (len(rotation) > 1)):
        y = (z @ rotation).clip(-SEARCH_LIMIT, SEARCH_LIMIT)
        squares = y * y
        variance = weights @ squares
        second, third = squares - variance, y * (squares - 3 * variance)
        contrast = second * (weights @ (second * y) / 2) + third * (weights @ (third * y) / 6)
        left, _, right = np.linalg.svd(z.T * weights @ contrast)
        rotation = left @ right
    left, _, right = np.linalg.svd(rotation.astype(np.float64))
    return np.asarray(left @ right)


def _compute_newton_step(columns: Array, scores: Array, weights: Array) -> Array:
    """Return the relative step of the unmixing matrix, with one 2 x 2 Hessian per pair of axes."""
    gradient = columns * weights @ scores
    curvature = np.outer(columns**2 @ weights, weights @ scores**2)
    smallest = (curvature + curvature.T - np.sqrt((curvature - curvature.T) ** 2 + 4)) / 2
    curvature += (MIN_CURVATURE - smallest).clip(0)
    step = (curvature.T * gradient - gradient.T) / (curvature * curvature.T - 1)
    np.fill_diagonal(step, 0)
    return np.asarray(step / max(2 * np.linalg.norm(step, 2), 1))
