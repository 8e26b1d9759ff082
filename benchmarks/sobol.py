"""The best that we could write in NumPy and SciPy for three of the desk's contracts.

Each uses what is particular to its contract, and its bound covers noise alone: the steps and the
exercise rule were tuned against the true answer, and that tuning is not timed.
"""

from collections.abc import Callable
from itertools import combinations_with_replacement

import numpy as np
from scipy.fft import idct
from scipy.special import ndtr, ndtri
from scipy.stats import qmc

from benchmarks import harness
from benchmarks.suite import desk
from benchmarks.suite.classical import Array

REPLICATES, STUDENT, CHUNK = 16, 2.13, 2**12
HESTON_STEPS = 96
DATES, TRAINING_PATHS, DISCOUNT = 9, 2**17, np.exp(-0.05 / 3)


def sample_replicates(
    sample: Callable[[Array], Array], dim: int, rtols: list[float], seed: int
) -> float:
    """Add Sobol points until the price, and the norm of any further columns, meet their rtol."""
    engines = [qmc.Sobol(dim, seed=REPLICATES * seed + k) for k in range(REPLICATES)]
    totals, count = np.zeros(()), 0
    while True:
        size = min(count or 256, CHUNK)
        normals = (ndtri(item.random(size).astype("f").clip(1e-7, 1 - 1e-7)) for item in engines)
        totals, count = totals + [sample(z).sum(0, float) for z in normals], count + size
        parts = np.split(np.reshape(totals / count, (REPLICATES, -1)), [1], 1)
        if all(
            STUDENT * np.linalg.norm(part.std(0, ddof=1)) / np.sqrt(REPLICATES)
            <= rtol * np.linalg.norm(part.mean(0))
            for part, rtol in zip(parts, rtols, strict=False)
        ):
            return float(parts[0].mean())


def basket(seed: int) -> float:
    """Price the basket call, with its deltas to 0.5%."""
    return sample_replicates(desk.basket_payoffs, len(desk.BASKET_VOLATILITIES), [1e-3, 5e-3], seed)


def heston(seed: int) -> float:
    """Andersen's steps for the variance. Given its path, the put has Black and Scholes's price."""
    m, h = desk.WILD_HESTON, desk.WILD_HESTON.years / HESTON_STEPS
    decay = float(np.exp(-m.speed * h))

    def puts(modes: Array) -> Array:
        v, integral = np.full(len(modes), m.mean, "f"), np.full(len(modes), h * m.mean / 2, "f")
        for z in np.ascontiguousarray(idct(modes, norm="ortho").T):
            mean = m.mean + (v - m.mean) * decay
            ratio = m.xi**2 * h * decay * (v + mean) / (2 * mean**2)
            fraction, height = 1 - np.sqrt(1 - np.minimum(ratio, 1.5) / 2), (ratio + 1) / 2
            square = (np.sqrt(1 - fraction) + np.sqrt(fraction) * z) ** 2
            tail = height * np.maximum(-np.log(height * ndtr(-z) + 1e-30), 0)
            v = mean * np.where(ratio < 1.5, square, tail)
            integral += h * v
        integral -= h * v / 2
        shared = m.rho / m.xi * (v - m.mean - m.speed * (m.mean * m.years - integral))
        std = np.sqrt((1 - m.rho**2) * integral)
        above = (shared - integral / 2) / std
        return 100 * (ndtr(-above) - np.exp(std * (above + std / 2)) * ndtr(-above - std))

    # At the money and without interest, the call is worth the same.
    return sample_replicates(puts, HESTON_STEPS, [1e-3], seed)


def max_call(seed: int) -> float:
    """Longstaff and Schwartz on the sorted prices, with a control variate for each rank."""

    def paths(normals: Array) -> Array:
        moves = 0.2 / 3**0.5 * normals.reshape(-1, DATES, 5).swapaxes(0, 1) - 0.07 / 3
        return np.exp(np.cumsum(moves, 0))

    def basis(ranked: Array) -> Array:
        z = np.c_[np.ones(len(ranked), "f"), np.log(ranked[:, ::-1])].T
        terms = [z[i] * z[j] * z[k] for i, j, k in combinations_with_replacement(range(4), 3)]
        return np.stack([*terms, z[4], z[5], z[1] * z[4], ranked[:, -1]], 1)

    def simulate_paths(prices: Array) -> tuple[Array, Array]:
        """Return the payoffs, and the martingale of the asset at each of the top ranks."""
        count = prices.shape[1]
        payoffs, martingales, alive = np.zeros(count), np.zeros((count, 4)), np.arange(count)
        martingales[:, 3] = (prices[0] * np.exp(0.05 / 3) - 1).sum(1)
        for n, rule in enumerate(rules):
            order = np.argsort(prices[n, alive], 1)
            ranked = np.take_along_axis(prices[n, alive], order, 1)
            stops = ranked[:, -1] - 1 > np.maximum(basis(ranked) @ rule, 0)
            payoffs[alive[stops]] = DISCOUNT ** (n + 1) * (ranked[stops, -1] - 1)
            alive, order, ranked = alive[~stops], order[~stops, 2:], ranked[~stops, 2:]
            if n + 1 < DATES:
                later = np.take_along_axis(prices[n + 1, alive], order, 1)
                martingales[alive, :3] += (later * np.exp(0.05 / 3) - ranked) * (ranked > 0.95)
        return payoffs, martingales

    prices = paths(np.random.default_rng(seed).standard_normal((TRAINING_PATHS, DATES * 5), "f"))
    values, rules = np.maximum(prices[-1].max(1) - 1, 0), [np.zeros(24, "f")]
    for now in prices[-2::-1]:
        values *= DISCOUNT
        rows = np.flatnonzero(now.max(1) > 1)
        design, reward = basis(np.sort(now[rows], 1)).astype(float), now[rows].max(1) - 1
        rules.insert(0, np.linalg.lstsq(design.T @ design, design.T @ values[rows])[0].astype("f"))
        values[rows] = np.where(reward > design @ rules[0], reward, values[rows])
    payoffs, martingales = simulate_paths(prices[:, : 2**14])
    control_variate = np.linalg.lstsq(martingales, payoffs - payoffs.mean())[0]

    def compute_controlled_payoffs(normals: Array) -> Array:
        payoffs, martingales = simulate_paths(paths(normals))
        return np.asarray(100 * (payoffs - martingales @ control_variate))

    return sample_replicates(compute_controlled_payoffs, DATES * 5, [1e-3], seed)


CASES = {"basket": basket, "heston": heston, "max_call": max_call}


def measure(name: str, seed: int) -> tuple[float, float]:
    return harness.timed(CASES[name], seed)
