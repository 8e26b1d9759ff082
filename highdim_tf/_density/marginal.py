"""Fit the log density of one standardised coordinate, as a table on a grid."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy.special import ndtri

from highdim_tf._core.types import Array, Tensor

# The grid is uniform in asinh(y / WARP_SCALE), and passes the data by this fraction of its range.
NODE_COUNT, WARP_SCALE, GRID_MARGIN = 256, 2.0, 0.05
# The candidate models of the log density: polynomials in y, and bumps on the grid.
DEGREES, BUMP_COUNTS = (2, 4, 6), (8, 12, 18, 27, 40)
# A parameter must gain this much log likelihood per effective sample, twice Akaike's penalty.
PARAMETER_PENALTY = 2.0
MAX_WORSE_CANDIDATES = 4
MAX_NEWTON_STEPS, RIDGE = 40, 1e-9


class Marginal(NamedTuple):
    """The `log_density` at the `nodes`. Fields may have a leading axis of coordinates."""

    nodes: Array
    log_density: Array

    def compute_normal_scores(self) -> Array:
        """Return the standard normal quantile of the distribution function at each node."""
        density = np.exp(self.log_density)
        masses = (density[..., 1:] + density[..., :-1]) / 2 * np.diff(self.nodes)
        cumulative = np.insert(np.cumsum(masses, -1), 0, 0, -1)
        epsilon = np.finfo(np.float32).eps
        return np.asarray(ndtri((cumulative / cumulative[..., -1:]).clip(epsilon, 1 - epsilon)))


def interpolate(nodes: Array, table: Array, y: Tensor) -> Tensor:
    """Return `table`, `[d, node]`, at `y`, `[row, d]`; it is constant beyond the nodes."""
    low, high = np.arcsinh(nodes[:, [0, -1]].T / WARP_SCALE)
    last = nodes.shape[1] - 1
    position = (tf.asinh(y / WARP_SCALE) - low) * (last / (high - low))
    position = tf.clip_by_value(position, 0, last)
    index = tf.clip_by_value(tf.cast(position, tf.int32), 0, last - 1)
    flat_index = index + np.arange(len(nodes), dtype=np.int32) * (last + 1)
    left, right = (tf.gather(table.ravel(), flat_index + side) for side in (0, 1))
    return left + (position - tf.cast(index, y.dtype)) * (right - left)


def fit_marginal(y: Array, weights: Array, effective_count: float) -> Marginal:
    """Return the candidate of the best penalised likelihood. `weights` sum to 1."""
    low, high = np.arcsinh(np.array([y.min(), y.max()]) / WARP_SCALE)
    margin = GRID_MARGIN * (high - low)
    warped, spacing = np.linspace(low - margin, high + margin, NODE_COUNT, retstep=True)
    nodes = WARP_SCALE * np.sinh(warped)
    bins = np.rint((np.arcsinh(y / WARP_SCALE) - warped[0]) / spacing).astype(np.intp)
    counts = effective_count * np.bincount(bins, weights, NODE_COUNT)
    log_widths = np.log(WARP_SCALE * np.cosh(warped) * spacing)
    polynomials = np.polynomial.legendre.legvander(nodes / np.abs(nodes).max(), max(DEGREES))
    bases = [polynomials[:, : degree + 1] for degree in DEGREES]
    for count in BUMP_COUNTS:
        centres, width = np.linspace(low, high, count - 3, retstep=True)
        bumps = np.exp(-(((warped[:, None] - centres) / width) ** 2) / 2)
        bases.append(np.hstack([polynomials[:, :3], bumps]))
    fits, scores = [], []
    for basis in bases:
        fits.append(_fit_counts(basis, counts, log_widths))
        scores.append(counts @ fits[-1] - PARAMETER_PENALTY * basis.shape[1])
        if len(scores) - np.argmax(scores) > MAX_WORSE_CANDIDATES:
            break
    return Marginal(nodes, fits[int(np.argmax(scores))])


def _fit_counts(basis: Array, counts: Array, log_widths: Array) -> Array:
    """Return the normalised log density of a Poisson regression, by damped Newton steps."""

    def solve_weighted(weights: Array, right_side: Array) -> Array:
        gram = basis.T * weights @ basis
        return np.linalg.solve(
            gram + RIDGE * np.trace(gram) * np.eye(len(gram)), basis.T @ right_side
        )

    def compute_likelihood(values: Array) -> float:
        return float(counts @ values - np.exp(values + log_widths).sum())

    smoothed = counts + 0.5
    values = basis @ solve_weighted(smoothed, smoothed * (np.log(smoothed) - log_widths))
    values = values - np.logaddexp.reduce(values + log_widths) + np.log(counts.sum())
    for _ in range(MAX_NEWTON_STEPS):
        expected, likelihood = np.exp(values + log_widths), compute_likelihood(values)
        step = basis @ solve_weighted(expected, counts - expected)
        if (counts - expected) @ step < 0.01:
            break
        for _ in range(MAX_NEWTON_STEPS):
            if compute_likelihood(values + step) >= likelihood:
                values = values + step
                break
            step = step / 2
    return np.asarray(values - np.logaddexp.reduce(values + log_widths))
