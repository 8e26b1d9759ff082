"""Estimate a density model's mean squared log error from populations that it was not fitted to.

To first order that is the sum of the squared coefficients of p / model in an orthonormal basis.
Products of the coefficients from independent populations estimate the squares without bias.
"""

from collections import Counter
from functools import cache
from itertools import combinations_with_replacement
from math import comb, factorial

import numpy as np
from scipy.special import ndtr

from highdim_tf._core.types import Array

MAX_FACTOR_COUNT, MAX_DEGREE, SCORE_LIMIT = 70, 8, 4.5
# Frequencies of the cosines that test each marginal on scales finer than the polynomials'.
FREQUENCIES = np.arange(4, 20, dtype=np.float32)
MAX_COSINE_DIM, CHUNK_ROW_COUNT, RIDGE = 30, 4096, 1e-6


def compute_coefficients(scores: Array, weights: Array) -> Array:
    """Return the weighted means of Hermite products and cosines of the normal `scores`."""
    rows, columns = _select_pairs(scores.shape[1])
    frequencies = np.pi * FREQUENCIES[: None if scores.shape[1] <= MAX_COSINE_DIM else 0]
    total = np.zeros(1)
    for first in range(0, len(scores), CHUNK_ROW_COUNT):
        chunk = slice(first, first + CHUNK_ROW_COUNT)
        z, own_weights = scores[chunk].astype(np.float32), weights[chunk].astype(np.float32)
        factors = evaluate_factors(z)
        cosines = np.cos(np.multiply.outer(frequencies, ndtr(z.T))) @ own_weights
        products = (factors * own_weights @ factors.T)[rows, columns]
        total = total + np.r_[products, 2**0.5 * cosines.ravel()]
    return total


def compute_whitened_differences(
    scores: Array, weights: Array, model_samples: list[tuple[Array, Array]]
) -> Array:
    """Return coefficients for a model known through weighted samples, one row per population.

    `scores` is `[population, particle, d]`, and `model_samples` has scores and weights for each.
    """
    gram, differences = 0, []
    for own, own_weights, (drawn, drawn_weights) in zip(
        scores, weights, model_samples, strict=True
    ):
        factors = evaluate_factors(own)
        gram = gram + factors * own_weights @ factors.T / len(scores)
        differences.append(factors @ own_weights - evaluate_factors(drawn) @ drawn_weights)
    root = np.linalg.cholesky(gram + RIDGE * np.eye(len(differences[0])))
    return np.asarray(np.linalg.solve(root, np.transpose(differences)).T)


def estimate_squared_norm(coefficients: Array) -> tuple[float, float]:
    """Return the squared norm of the expected row of `coefficients`, and its standard error."""
    products = (coefficients @ coefficients.T)[np.triu_indices(len(coefficients), 1)]
    return float(products.mean()), float(products.std() / np.sqrt(len(products)))


def evaluate_factors(scores: Array) -> Array:
    """Return orthonormal Hermite polynomials of low degree, `[factor, row]`."""
    factors = _list_factors(scores.shape[1])
    degree = max(sum(factor.values()) for factor in factors)
    z = scores.T.clip(-SCORE_LIMIT, SCORE_LIMIT)
    powers = [np.ones_like(z), z]
    for n in range(1, degree):
        powers.append(z * powers[n] - n * powers[n - 1])
    result = np.ones((len(factors), len(scores)), scores.dtype)
    for row, factor in zip(result, factors, strict=True):
        for axis, power in factor.items():
            row *= powers[power][axis] / factorial(power) ** 0.5
    return result


@cache
def _list_factors(dim: int) -> list[Counter[int]]:
    """Return the power of each axis in all polynomials up to a degree, and in some single ones."""
    degree = max(n for n in range(MAX_DEGREE + 1) if comb(dim + n, n) <= MAX_FACTOR_COUNT)
    monomials = [
        axes for n in range(degree + 1) for axes in combinations_with_replacement(range(dim), n)
    ]
    single_degree = 4 if dim <= MAX_COSINE_DIM else 2
    monomials += [(axis,) * n for n in range(degree + 1, single_degree + 1) for axis in range(dim)]
    return list(map(Counter, monomials))


@cache
def _select_pairs(dim: int) -> tuple[Array, Array]:
    """Return the indices of factors on disjoint axes whose products are distinct and not 1."""
    factors, pairs = _list_factors(dim)[: 4 * MAX_FACTOR_COUNT], {}
    for (row, left), (column, right) in combinations_with_replacement(enumerate(factors), 2):
        powers = left + right
        is_low = powers.total() <= (MAX_DEGREE if dim <= 3 else 4)
        if powers and is_low and not left.keys() & right.keys():
            pairs[frozenset(powers.items())] = row, column
    rows, columns = np.array(list(pairs.values())).T
    return rows, columns
