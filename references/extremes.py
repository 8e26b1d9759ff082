"""Equations whose g is a function of the largest of d independent Brownian motions.

Without f, the solution v at any point is an integral in one variable, because the distribution
function of a maximum is a product. The small effect of f is then simulated, with v along the
paths. The public functions return a value and an estimate of its error.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

Array = NDArray[np.float64]
Map = Callable[[Array], Array]

STEPS = 16
PATH_NODES = 32  # only the small correction rests on these
START_NODES = 256


def expected_payoff(
    payoff: Map, slope: Map, y: Array, spread: float, nodes: int, floor: float = -math.inf
) -> Array:
    """E payoff(max(floor, max_i(y_i + spread Z_i))) per row of y, integrated by parts."""
    top = y.max(axis=1)
    low = np.maximum(top - 6 * spread, floor)
    total = payoff(low)
    if spread == 0:
        return total
    half = np.maximum(top + 7 * spread - low, 0) / 2
    for node, weight in zip(*np.polynomial.legendre.leggauss(nodes), strict=True):
        level = low + half * (node + 1)
        total = total + weight * half * slope(level) * exceedance(level, y, spread)
    return total


def exceedance(level: Array, y: Array, spread: float) -> Array:
    """P(max_i(y_i + spread Z_i) > level) per row of y."""
    return 1 - ndtr((level[:, None] - y) / spread).prod(axis=1)


def flow(f: Map, u: Array, duration: float, steps: int = 64) -> Array:
    """Solves u' = f(u) for each entry, by the classical Runge-Kutta method."""
    dt = duration / steps
    for _ in range(steps):
        k1 = f(u)
        k2 = f(u + dt / 2 * k1)
        k3 = f(u + dt / 2 * k2)
        u = u + dt / 6 * (k1 + 2 * k2 + 2 * k3 + f(u + dt * k3))
    return u


def reaction(
    f: Map, payoff: Map, slope: Map, sigma: float, dim: int, horizon: float, paths: int
) -> tuple[float, float]:
    """du/dt = sigma^2/2 Laplace u + f(u) from payoff(max x_i), at the origin.

    The guess is v carried along the flow of u' = f(u). One Newton step corrects it, and leaves
    an error of second order in the correction.
    """
    rng = np.random.default_rng(0)
    start = expected_payoff(
        payoff, slope, np.zeros((1, dim)), sigma * math.sqrt(horizon), START_NODES
    )
    y, along_paths = np.zeros((paths, dim)), [np.repeat(start, paths)]
    for steps_left in reversed(range(STEPS)):
        y += sigma * math.sqrt(horizon / STEPS) * rng.standard_normal(y.shape)
        std = sigma * math.sqrt(horizon * steps_left / STEPS)
        along_paths.append(expected_payoff(payoff, slope, y, std, PATH_NODES))

    def sensitivity(v: Array, duration: float) -> Array:
        return (flow(f, v + 1e-4, duration) - flow(f, v - 1e-4, duration)) / 2e-4

    def newton_step(v: list[Array]) -> Array:
        """Strang splitting: the guess misses the flow's curvature over each increment of v."""
        dt = horizon / (len(v) - 1)
        total, growth, before = np.zeros(paths), np.ones(paths), horizon
        for n in range(len(v) - 1):
            left = horizon - (n + 0.5) * dt
            tangent = sensitivity(v[n], left)
            growth *= sensitivity(v[n], before) / tangent
            change = flow(f, v[n + 1], left) - flow(f, v[n], left)
            total += growth * (change - tangent * (v[n + 1] - v[n]))
            before = left
        return total

    correction, error = _combine(newton_step(along_paths), newton_step(along_paths[::2]))
    curvature = np.diff(1 / sensitivity(start + np.array([-0.01, 0.01]), horizon))[0] / 0.02
    return float(flow(f, start, horizon)[0]) + correction, error + abs(curvature) * correction**2


def different_rates(dim: int, horizon: float, paths: int) -> tuple[float, float]:
    """The price is a supremum over rates in [4%, 6%]; this is the value of one good policy.

    The policy borrows whenever the hedge of the price v at 5% does, so the result is a lower
    bound whose gap is of second order in the spread of the rates. The error leaves that gap out.
    """
    middle, half_std, sigma = 0.05, 0.01, 0.2
    rng = np.random.default_rng(0)
    calls = ((120, 1), (150, -2))  # strike and number held

    def loan_at(log_x: Array, left: float) -> Array:
        """Return x . grad v - v: for a call, the discounted strike times P(exercise)."""
        y, std = log_x + (middle - sigma**2 / 2) * left, sigma * math.sqrt(left)
        strike_values = [
            held * strike * exceedance(np.log([strike]), y, std) for strike, held in calls
        ]
        return math.exp(-middle * left) * np.sum(strike_values, axis=0)

    start = np.full((1, dim), math.log(100))

    def gain(steps: int) -> Array:
        """The discounted integral of (rate - 5%) * loan, by the midpoint rule."""
        dt = horizon / steps
        log_x, total, discount = np.repeat(start, paths, axis=0), np.zeros(paths), np.ones(paths)
        rate = middle + half_std * np.sign(loan_at(start, horizon))
        for n in range(steps):
            move = dt if n else dt / 2
            log_x += (rate[:, None] - sigma**2 / 2) * move
            log_x += sigma * math.sqrt(move) * rng.standard_normal(log_x.shape)
            discount *= np.exp(-rate * move)
            loan = loan_at(log_x, horizon - (n + 0.5) * dt)
            rate = middle + half_std * np.sign(loan)
            total += discount * half_std * abs(loan) * dt
        return total

    correction, error = _combine(gain(4 * STEPS), gain(2 * STEPS))
    y, std = start + (middle - sigma**2 / 2) * horizon, sigma * math.sqrt(horizon)
    payout = sum(
        held * (expected_payoff(np.exp, np.exp, y, std, START_NODES, math.log(strike))[0] - strike)
        for strike, held in calls
    )
    return math.exp(-middle * horizon) * payout + correction, error


def _combine(fine: Array, coarse: Array) -> tuple[float, float]:
    """The mean over paths, and two standard errors plus the effect of doubling the step."""
    noise = 2 * fine.std() / math.sqrt(fine.size)
    return float(fine.mean()), float(noise + abs(fine.mean() - coarse.mean()))
