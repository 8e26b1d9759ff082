"""Options whose prices and Greeks are known without the library. All last a year."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.special import log_ndtr, ndtr, ndtri
from scipy.stats import norm, qmc

import highdim_tf as hd
from benchmarks.suite.classical import Array
from benchmarks.suite.coupled import Member, case
from references import extremes

RATE, STRIKE = 0.05, 100.0
# Published bounds on the price of `max_call`.
MAX_CALL = (26.14, 26.17)


def european(g: Any, x0: Any, volatility: Any, correlation: Any = None) -> hd.PIDEProblem:
    process = hd.GeometricBrownianMotion(RATE, volatility, correlation)
    return hd.PIDEProblem(
        g, lambda u: -RATE * u, x0=x0, tspan=(0, 1), process=process, terminal=True
    )


def black(sign: int, forward: Array, spread: float) -> tuple[Array, Array]:
    """The mean of a call (sign 1) or put (-1) on a lognormal, and its derivative in the forward."""
    above = np.log(forward / STRIKE) / spread + spread / 2
    gradient = sign * ndtr(sign * above)
    return forward * gradient - sign * STRIKE * ndtr(sign * (above - spread)), gradient


def geometric(sign: int, dim: int, seed: int = 0) -> Member:
    """An option on the geometric mean of independent assets. With one, it is Black-Scholes's."""
    volatility = np.random.default_rng(seed).uniform(0.15, 0.4, dim) if dim > 1 else np.array([0.2])
    variance = volatility @ volatility / dim**2
    growth = RATE - np.mean(volatility**2) / 2 + variance / 2

    def g(x: tf.Tensor) -> tf.Tensor:
        mean = tf.exp(tf.reduce_mean(tf.math.log(x), -1)) if dim > 1 else x[..., 0]
        return tf.nn.relu(sign * (mean - STRIKE))

    def truth(x: Array, age: float = 1.0) -> tuple[Array, Array]:
        forward, discount = np.exp(np.log(x).mean(1) + growth * age), np.exp(-RATE * age)
        mean, gradient = black(sign, forward, np.sqrt(variance * age))
        return discount * mean, (discount * gradient * forward / dim)[:, None] / x

    return european(g, [100] * dim, volatility), truth


def digital(dim: int, seed: int = 0) -> Member:
    def truth(x: Array, age: float = 1.0) -> tuple[Array, Array]:
        std, discount = 0.2 * np.sqrt(age), np.exp(-RATE * age)
        above = (np.log(x / STRIKE) + RATE * age) / std - std / 2
        return discount * ndtr(above[:, 0]), discount * norm.pdf(above) / (std * x)

    return european(lambda x: tf.cast(x[..., 0] > STRIKE, x.dtype), [100], 0.2), truth


def average(dim: int, seed: int = 0) -> Member:
    """A call on the time integral of a Brownian motion, which is a coordinate without noise."""

    def truth(x: Array, age: float = 1.0) -> tuple[Array, Array]:
        std = np.sqrt(age**3 / 3)
        above = (x @ [age, 1] - 0.2) / std
        return std * (above * ndtr(above) + norm.pdf(above)), np.outer(ndtr(above), [age, 1])

    problem = hd.PIDEProblem(
        lambda x: tf.nn.relu(x[..., 1] - 0.2),
        mu=lambda x: [0, x[..., 0]],
        sigma=[1, 0],
        x0=[0, 0],
        tspan=(0, 1),
        terminal=True,
    )
    return problem, truth


def best_of(dim: int, seed: int = 0) -> Member:
    """The largest of independent Brownian motions. Its distribution function is a product."""
    x0 = np.random.default_rng(seed).normal(0, 0.3, dim)

    def truth(x: Array, age: float = 1.0) -> tuple[Array, Array]:
        z, step = np.linspace(-5, 7, 121, retstep=True)
        levels = x.max(1, keepdims=True) + np.sqrt(age) * z
        above = (levels[..., None] - x[:, None]) / np.sqrt(age)
        below = log_ndtr(above)
        leads = step * np.exp(norm.logpdf(above) + below.sum(-1, keepdims=True) - below)
        return np.sum(levels * leads.sum(-1), 1), leads.sum(1)

    def g(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(x, -1)

    return hd.PIDEProblem(g, sigma=1, x0=x0, tspan=(0, 1), terminal=True), truth


# These ignore the dimension that they are given, or are meant for one asset.
ONE_ASSET = {
    "call": partial(geometric, 1),
    "put": partial(geometric, -1),
    "digital": digital,
    "average": average,
}
MANY_ASSETS = {"geometric_basket": partial(geometric, 1), "best_of": best_of}
CASES = [case(*family, 1, "kink") for family in ONE_ASSET.items()]
CASES += [case(*family, dim, "kink") for family in MANY_ASSETS.items() for dim in (20, 100)]


def differences(function: Callable[[Array], Any], at: Array, step: float) -> Array:
    moves = step * np.eye(len(at))
    return np.array([(function(at + move) - function(at - move)) / (2 * step) for move in moves])


@dataclass
class Basket:
    """A call on the mean of assets that each have their own spot, volatility and correlations."""

    spots: Array
    volatilities: Array
    correlation: Array

    @classmethod
    def drawn(cls, dim: int, seed: int = 0) -> Basket:
        rng = np.random.default_rng(seed)
        loadings = np.c_[rng.uniform(0.4, 0.8, dim), rng.uniform(-0.4, 0.4, dim)]
        correlation = loadings @ loadings.T
        np.fill_diagonal(correlation, 1)
        return cls(rng.uniform(90, 110, dim), rng.uniform(0.15, 0.4, dim), correlation)

    def problem(self, volatility: Any) -> hd.PIDEProblem:
        def g(x: tf.Tensor) -> tf.Tensor:
            return tf.nn.relu(tf.reduce_mean(x, -1) - STRIKE)

        return european(g, self.spots, volatility, self.correlation)

    def greeks(self) -> dict[str, Array]:
        """Exact along the first principal factor, and by Sobol points across it."""
        variances, axes = np.linalg.eigh(self.correlation)
        root = (axes * np.sqrt(variances))[:, ::-1]
        first = np.abs(root[:, 0])
        others = ndtri(qmc.Sobol(len(root) - 1, seed=0).random(2**13)) @ root[:, 1:].T

        def exercised(spots: Array, volatilities: Array) -> tuple[Array, Array]:
            """Each asset's discounted mean where the call pays, and that of its Brownian motion."""
            slopes, exercise_threshold = volatilities * first, np.zeros((len(others), 1))
            parts = spots / len(spots) * np.exp(volatilities * others - volatilities**2 / 2)
            for _ in range(8):
                terms = parts * np.exp(RATE + slopes * exercise_threshold)
                mean = terms.sum(1, keepdims=True)
                exercise_threshold -= (
                    np.log(mean / STRIKE) * mean / (terms * slopes).sum(1, keepdims=True)
                )
            parts, probability = parts * np.exp(slopes**2 / 2), ndtr(slopes - exercise_threshold)
            density = np.exp(-((slopes - exercise_threshold) ** 2) / 2) / np.sqrt(2 * np.pi)
            motion = (others + first * slopes) * probability + first * density
            return (parts * probability).mean(0), (parts * motion).mean(0)

        held, motion = exercised(self.spots, self.volatilities)
        return {
            "deltas": held / self.spots,
            "vegas": motion - self.volatilities * held,
            "gammas": differences(
                lambda spots: exercised(spots, self.volatilities)[0] / spots, self.spots, 1e-2
            ),
        }


@dataclass(frozen=True)
class Heston:
    """A call from 100, with a variance that starts at its mean and often reaches zero."""

    rate: float = 0.03
    speed: float = 1.5
    xi: float = 0.9
    rho: float = -0.7
    mean: float = 0.04
    years: float = 1.0

    def problem(self) -> hd.PIDEProblem:
        rate, speed, xi, rho, mean, years = astuple(self)

        def sigma(x: tf.Tensor) -> Any:
            root = tf.sqrt(tf.nn.relu(x[..., 1]))
            return [[root * x[..., 0], 0], [rho * xi * root, xi * (1 - rho**2) ** 0.5 * root]]

        return hd.PIDEProblem(
            lambda x: tf.nn.relu(x[..., 0] - STRIKE),
            lambda u: -rate * u,
            lambda x: [rate * x[..., 0], speed * (mean - x[..., 1])],
            sigma,
            [100, mean],
            (0, years),
            terminal=True,
        )

    def price(self, x: Array | None = None) -> float:
        """By Lewis's Fourier integral."""
        rate, speed, xi, rho, mean, years = astuple(self)
        spot, variance = (100, mean) if x is None else x
        waves = np.linspace(0, 400, 20_001)
        z = waves - 0.5j
        pull = speed - 1j * rho * xi * z
        root = np.sqrt(pull**2 + xi**2 * (z**2 + 1j * z))
        ratio, decay = (pull - root) / (pull + root), np.exp(-root * years)
        logarithm = np.log((1 - ratio * decay) / (1 - ratio))
        exponent = speed * mean * ((pull - root) * years - 2 * logarithm)
        exponent += variance * (pull - root) * (1 - decay) / (1 - ratio * decay)
        terms = np.exp(1j * waves * (np.log(spot / STRIKE) + rate * years) + exponent / xi**2).real
        integral = np.trapezoid(terms / (waves**2 + 0.25), waves)
        return float(spot - np.sqrt(spot * STRIKE * np.exp(-rate * years)) * integral / np.pi)


def heston() -> tuple[hd.PIDEProblem, Array]:
    model = Heston()
    return model.problem(), differences(model.price, np.array([100, model.mean]), 1e-5)


def default_risk() -> tuple[hd.PIDEProblem, Array]:
    """The assets are alike, so each has a hundredth of the derivative in their common spot."""

    def f(u: Array) -> Array:
        return -(np.interp(u, (50, 70), (0.2, 0.02)) / 3 + 0.02) * u

    def price(spot: Array) -> float:
        def cheapest(top: Array) -> Array:
            return np.asarray(spot[0] * np.exp(-top))

        return extremes.reaction(f, cheapest, lambda top: -cheapest(top), 0.2, 100, 1.0, 3000)[0]

    gradient = differences(price, np.array([100.0]), 1.0)
    return hd.problems.default_risk(), np.repeat(gradient / 100, 100)


def max_call(dim: int = 5) -> hd.PIDEProblem:
    """Bermudan, with nine dates over three years and a dividend of 10%."""

    def g(x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(tf.reduce_max(x, -1) - STRIKE)

    return european(g, [100] * dim, 0.2).replace(
        process=hd.GeometricBrownianMotion(RATE - 0.1, 0.2),
        tspan=(0, 3),
        obstacle=g,
        exercise_times=np.linspace(0, 3, 10),
    )
