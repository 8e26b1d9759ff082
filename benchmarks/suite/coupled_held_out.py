"""Coupled families that were written after the network's defaults were fixed.

They follow the conventions of `coupled`. A family that has guided a change belongs there.
"""

from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.integrate import solve_ivp

import highdim_tf as hd
from benchmarks.suite.classical import Array
from benchmarks.suite.coupled import Member, case, differentiated, times, total


def consensus_survival(dim: int, seed: int = 0) -> Member:
    """Agents on a random graph drift together, and die at a rate that grows with their discord."""
    rng = np.random.default_rng(seed)
    links = np.triu(rng.random((dim, dim)) < 4 / dim, 1)
    links = (links | links.T) / 4
    laplacian = np.diag(links.sum(1)) - links
    sigma = 0.5 * np.eye(dim) + rng.normal(0, 0.25 / dim**0.5, (dim, dim))
    hazard, x0 = laplacian * 3 / dim, rng.normal(0, 0.6, dim)

    @cache
    def riccati(age: float) -> tuple[float, Array]:
        covariance = sigma @ sigma.T

        def rate(_age: float, state: Array) -> Array:
            form = state[1:].reshape(dim, dim)
            change = hazard - laplacian @ form - form @ laplacian - 2 * form @ covariance @ form
            return np.append(np.trace(covariance @ form), change)

        end = solve_ivp(rate, (0, age), np.zeros(1 + dim**2), rtol=1e-9, atol=1e-12).y[:, -1]
        return end[0], end[1:].reshape(dim, dim)

    def truth(x: Array, age: float = 1.0) -> tuple[Array, Array]:
        constant, form = riccati(age)
        u = np.exp(-constant - np.sum(x @ form * x, 1))
        return u, -2 * u[:, None] * (x @ form)

    def f(x: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
        return -total(times(x, hazard) * x) * u

    problem = hd.PIDEProblem(1, f, lambda x: -times(x, laplacian), sigma, x0, (0, 1), terminal=True)
    return problem, truth


def shaken_waves(dim: int, seed: int = 0) -> Member:
    """Sine-Gordon with jumps of all coordinates at once, made so that u is a sum of waves."""
    rng = np.random.default_rng(seed)
    waves, speed = rng.normal(0, 1 / dim**0.5, (dim, dim)), rng.uniform(-2, 2, dim)
    weight, x0 = rng.normal(0, 0.7 / dim**0.5, dim), rng.normal(0, 0.5, dim)
    sigma, rate, spread = 0.5, 1.5, 0.4
    squares = np.sum(waves**2, 0)
    decay = sigma**2 / 2 * squares - rate * np.expm1(-(spread**2) * squares / 2)

    def phase(t: Any, x: tf.Tensor) -> tf.Tensor:
        return times(x, waves) + t * tf.constant(speed, x.dtype)

    def exact(t: Any, x: tf.Tensor) -> tf.Tensor:
        return 1.5 + total(weight * tf.sin(phase(t, x)))

    def f(t: tf.Tensor, x: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
        change = speed * tf.cos(phase(t, x)) + decay * tf.sin(phase(t, x))
        return tf.sin(2 * u) - tf.sin(2 * exact(t, x)) + total(weight * change)

    jumps = hd.Jumps(rate, tfp.distributions.Normal(np.zeros(dim), spread))
    problem = hd.PIDEProblem(lambda x: exact(0.0, x), f, 0, sigma, x0, (0, 1), jumps=jumps)
    return problem, differentiated(exact)


def funded_book(dim: int, seed: int = 0) -> Member:
    """A book of smooth options on random baskets, whose hedge costs a spread on its size."""
    rng = np.random.default_rng(seed)
    baskets, volatility = rng.normal(0, 4 / dim**0.5, (dim, dim)), rng.uniform(0.15, 0.35, dim)
    amount, ageing = rng.uniform(0, 2 / dim, dim), rng.uniform(-1, 1, dim)
    x0, spread = rng.uniform(0.8, 1.2, dim), 0.3
    drift, variance = volatility**2 @ baskets / 2, volatility**2 @ baskets**2

    def moneyness(t: Any, x: tf.Tensor) -> tf.Tensor:
        return times(tf.math.log(x), baskets) + t * tf.constant(ageing, x.dtype)

    def exact(t: Any, x: tf.Tensor) -> tf.Tensor:
        return total(amount * tf.nn.softplus(moneyness(t, x)))

    def f(t: tf.Tensor, x: tf.Tensor, grad_u: tf.Tensor) -> tf.Tensor:
        delta = tf.sigmoid(moneyness(t, x))
        made = total(amount * delta * (ageing + drift - variance / 2 * (1 - delta)))
        held = (x * grad_u, times(amount * delta, baskets.T))
        own, intended = (tf.sqrt(total(position**2) + 1e-4) for position in held)
        return made + spread * (own - intended)

    process = hd.GeometricBrownianMotion(0, volatility)
    problem = hd.PIDEProblem(lambda x: exact(0.0, x), f, x0=x0, tspan=(0, 1), process=process)
    return problem, differentiated(exact)


FAMILIES = {family.__name__: family for family in (consensus_survival, shaken_waves, funded_book)}
CASES = [case(*family, dim) for family in FAMILIES.items() for dim in (20, 100)]
