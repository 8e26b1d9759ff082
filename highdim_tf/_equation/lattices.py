"""Randomly shifted rank-1 lattices that stratify the draws of y at each point and along a path."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from highdim_tf._core.types import Array, Tensor

# The number of coordinates that are optimised, and the candidates for each; the rest are random.
SEARCHED_DIMENSIONS, CANDIDATE_COUNT = 24, 256
# Larger lattices are uniform enough without the search, which would be slow.
MAX_POINTS = 256
# A path's draws should complement those of about this many previous steps.
LAG_DECAY = 4
# The weight of each coordinate in the criterion.
KERNEL_WEIGHT = 0.3


class Lattice(NamedTuple):
    """The `points` from `build_lattice`, and the `seed` of the second lattice's random shifts."""

    points: Tensor
    seed: Tensor


@lru_cache(maxsize=16)
def build_lattice(
    auxiliary_draws: int, draws: int, dim: int, dtype: str, fine_index: int = 0
) -> Array:
    """Return a lattice of `auxiliary_draws` points, then one of `draws`, in `dim + 2` columns.

    Column 0 is the index of the lattice; each gets its own random shift. The second is translated
    in proportion to `fine_index`, so a path that keeps its shift fills the gaps of its earlier
    draws.
    """
    (first, _), (second, translation) = (
        _search_lattice(auxiliary_draws, dim + 1),
        _search_lattice(draws, dim + 1),
    )
    points = np.r_[first, (second + fine_index * translation) % 1]
    return np.c_[np.repeat([0, 1], [auxiliary_draws, draws]), points].astype(dtype)


@lru_cache(maxsize=16)
def _search_lattice(count: int, dim: int) -> tuple[Array, Array]:
    """Return a lattice and its translation per time index, by component-by-component search.

    The criterion is the worst-case integration error for smooth periodic functions.
    """
    rng, lags = np.random.default_rng(0), np.arange(3 * LAG_DECAY)
    coprime = [k for k in range(1, max(count // 2, 1) + 1) if math.gcd(k, count) == 1]
    multipliers, translations = rng.choice(coprime, dim), rng.random(dim)
    # `[point, lag]`: the reproducing kernel between the origin and each point at later time
    # indices.
    kernel = np.where(lags, 2 * np.exp(-lags / LAG_DECAY), 1)
    for j in range(min(dim, SEARCHED_DIMENSIONS) * (count <= MAX_POINTS)):
        candidates = rng.choice(coprime, CANDIDATE_COUNT), rng.random(CANDIDATE_COUNT)
        x = (np.outer(candidates[0], range(count)) / count)[..., None]
        x = (x + np.outer(candidates[1], lags)[:, None]) % 1
        kernels = kernel * (1 + KERNEL_WEIGHT * 2 * np.pi**2 * (x * x - x + 1 / 6))
        best = kernels.sum((1, 2)).argmin()
        kernel, multipliers[j], translations[j] = (
            kernels[best],
            candidates[0][best],
            candidates[1][best],
        )
    return np.outer(np.arange(count), multipliers) % count / count, translations
