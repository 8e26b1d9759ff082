"""Recover the indices of a multi-index model from samples of its gradient.

If u = F(z_1, ..., z_r), with each index z_j a sum of one polynomial per coordinate, then every
gradient is a linear combination of the indices' gradients. A few hundred gradients determine those
in any dimension, where a fit to values would need many times d samples.
"""

import numpy as np

from highdim_tf._core.types import Array

# With more indices than these, random units no longer cover the reduced space.
MAX_LINEAR, MAX_ADDITIVE = 8, 4
# The fraction of the gradients' squared norm that float32 rounding accounts for.
RESIDUAL_TOLERANCE = 1e-6
# The first and each later additive index must reduce the residual by this factor.
FIRST_GAIN, LATER_GAIN = 0.85, 0.6
# A linear index with less importance adds nothing to additive ones.
MIN_IMPORTANCE = 0.15
# Coefficients `[degree, d]` of x, x^2, ..., and the importance of the index, from 0 to 1.
Index = tuple[Array, float]


def find_indices(x: Array, gradients: Array, degree: int) -> tuple[list[Index], float]:
    """Return indices for standardised `x` and `gradients`, and the unexplained fraction."""
    norms = np.linalg.norm(gradients, axis=1)
    usable = np.isfinite(norms) & (norms > 0)
    if usable.sum() < 4:
        return [], 0.0
    x, norms = x[usable], norms[usable, None]
    gradients = gradients[usable] / (norms + np.median(norms) / 4)
    gradients /= np.linalg.norm(gradients)
    linear, unexplained = _find_linear_indices(gradients, degree)
    if unexplained < 100 * RESIDUAL_TOLERANCE and len(linear) <= max(x.shape[1] // 2, 1):
        return linear, 0.0
    additive, unexplained = _find_additive_indices(x, gradients, degree)
    if unexplained < 1000 * RESIDUAL_TOLERANCE:
        return additive, unexplained
    return additive + [
        (row, importance * unexplained**0.25)
        for row, importance in linear
        if importance > MIN_IMPORTANCE
    ], unexplained


def _find_linear_indices(gradients: Array, degree: int) -> tuple[list[Index], float]:
    """Return linear indices by principal component analysis, and the unexplained fraction."""
    is_wide = gradients.shape[0] < gradients.shape[1]
    eigenvalues, vectors = np.linalg.eigh(
        gradients @ gradients.T if is_wide else gradients.T @ gradients
    )
    kept = [k for k in np.argsort(-eigenvalues)[:MAX_LINEAR] if eigenvalues[k] > RESIDUAL_TOLERANCE]
    indices = []
    for k in kept:
        coefficients = np.zeros((degree, gradients.shape[1]))
        coefficients[0] = vectors[:, k] @ gradients if is_wide else vectors[:, k]
        indices.append((coefficients, float(np.sqrt(eigenvalues[k]))))
    return indices, float(1 - eigenvalues[kept].sum())


def _find_additive_indices(x: Array, gradients: Array, degree: int) -> tuple[list[Index], float]:
    """Return polynomial indices, added greedily, and the unexplained fraction."""
    powers = [np.ones_like(x)]
    while len(powers) < 2 * degree - 1:
        powers.append(powers[-1] * x)
    moments = [gradients * power for power in powers[:degree]]
    loadings, residual, unexplained = np.zeros((len(x), 0)), gradients, 1.0
    indices: list[Index] = []
    while len(indices) < min(MAX_ADDITIVE, x.shape[1] // 2) and unexplained > RESIDUAL_TOLERANCE:
        guess = np.c_[loadings, _compute_leading_loading([residual, residual * x])]
        loadings, coefficients = _alternate_least_squares(guess, powers, moments)
        basis = sum(powers[k][:, None] * coefficients[:, k] for k in range(degree))
        terms = basis * loadings[:, :, None]
        residual = gradients - terms.sum(1)
        remaining = float(np.vdot(residual, residual))
        if remaining > (LATER_GAIN if indices else FIRST_GAIN) * unexplained:
            break
        unexplained = remaining
        importances = np.sqrt(np.einsum("nrd,nrd->r", terms, terms)).clip(0.2, 1)
        integrated = coefficients / np.arange(1, degree + 1)[:, None]
        indices = list(zip(integrated, map(float, importances), strict=True))
    return indices, unexplained


def _compute_leading_loading(blocks: list[Array]) -> Array:
    """Return the leading left singular vector of the joined `blocks`, by power iteration."""
    loading = np.cos(np.arange(len(blocks[0]))) + 0.5
    for _ in range(8):
        loading = np.sum([block @ (loading @ block) for block in blocks], 0)
        loading /= np.linalg.norm(loading) + 1e-300
    return loading


def _alternate_least_squares(
    loadings: Array, powers: list[Array], moments: list[Array]
) -> tuple[Array, Array]:
    """Fit each point's loadings and each coordinate's polynomials by alternating least squares."""
    (point_count, rank), degree, dim = loadings.shape, len(moments), powers[0].shape[1]
    hankel, unexplained = np.add.outer(np.arange(degree), np.arange(degree)), 1.0
    for _ in range(8 * rank):
        loadings = loadings / (np.linalg.norm(loadings, axis=0) + 1e-300)
        pairs = (loadings[:, :, None] * loadings[:, None, :]).reshape(point_count, -1)
        sums = np.stack([pairs.T @ power for power in powers])[hankel]
        normal = sums.reshape(degree, degree, rank, rank, dim).transpose(4, 2, 0, 3, 1)
        right = np.stack([loadings.T @ moment for moment in moments]).T
        solved = _solve_regularised(normal.reshape(dim, rank * degree, -1), right.reshape(dim, -1))
        coefficients = np.ascontiguousarray(solved.reshape(dim, rank, degree).transpose(1, 2, 0))
        overlap = np.sum([moments[k] @ coefficients[:, k].T for k in range(degree)], 0)
        products = np.zeros((len(powers), rank, rank, dim))
        for (j, k), power in np.ndenumerate(hankel):
            products[power] += coefficients[:, None, j] * coefficients[:, k]
        squares = sum(map(np.inner, powers, products.reshape(len(powers), -1, dim), strict=True))
        loadings = _solve_regularised(np.reshape(squares, (point_count, rank, rank)), overlap)
        previous, unexplained = unexplained, 1 - np.vdot(loadings, overlap)
        if unexplained < RESIDUAL_TOLERANCE / 10 or unexplained > 0.99 * previous:
            break
    return loadings, coefficients


def _solve_regularised(matrices: Array, vectors: Array) -> Array:
    """Solve a batch of normal equations with a tiny ridge."""
    ridge = 1e-10 * np.trace(matrices, axis1=1, axis2=2) + 1e-300
    shifted = matrices + ridge[:, None, None] * np.eye(matrices.shape[1])
    return np.asarray(np.linalg.solve(shifted, vectors[..., None])[..., 0])
