"""Contracts that a trading desk prices every day, with answers found without the library."""

from functools import cache, partial

import numpy as np
import tensorflow as tf
from scipy.signal import fftconvolve
from scipy.special import ndtri
from scipy.stats import qmc

import highdim_tf as hd
from benchmarks.suite import edges, options
from benchmarks.suite.case import Case
from benchmarks.suite.classical import Array

BASKET_RATE, BASKET_CORRELATION = 0.03, 0.3
BASKET_VOLATILITIES = np.linspace(0.1, 0.4, 10)
WILD_HESTON = options.Heston(rate=0, speed=0.5, xi=1, rho=0.1)
LONG_HESTON = options.Heston(rate=0, speed=0.5, xi=1, rho=-0.9, years=10)
# Fixings, spot, volatility, rate and years.
MONTHLY_ASIAN = (12, 100, 0.4, 0.03, 1.0)


def basket() -> hd.PIDEProblem:
    return hd.PIDEProblem(
        lambda x: tf.nn.relu(tf.reduce_mean(x, -1) - 100),
        lambda u: -BASKET_RATE * u,
        x0=[100] * len(BASKET_VOLATILITIES),
        tspan=(0, 1),
        process=hd.GeometricBrownianMotion(BASKET_RATE, BASKET_VOLATILITIES, BASKET_CORRELATION),
        terminal=True,
    )


def basket_payoffs(normals: Array) -> Array:
    """The discounted payoff and its deltas, with the principal factors first."""
    volatility, dim = BASKET_VOLATILITIES, len(BASKET_VOLATILITIES)
    correlation = BASKET_CORRELATION + (1 - BASKET_CORRELATION) * np.eye(dim)
    variances, axes = np.linalg.eigh(np.outer(volatility, volatility) * correlation)
    growth = np.exp(normals @ (axes * np.sqrt(variances))[:, ::-1].T - volatility**2 / 2)
    payoff = 100 * np.maximum(growth.mean(-1, keepdims=True) - np.exp(-BASKET_RATE), 0)
    return np.concatenate([payoff, (payoff > 0) * growth / dim], -1)


def basket_value() -> float:
    points = qmc.Sobol(len(BASKET_VOLATILITIES), seed=0).random(2**20)
    return float(basket_payoffs(ndtri(points.clip(1e-12)))[:, 0].mean())


def cir_bond(dim: int = 1) -> hd.PIDEProblem:
    """Over ten years, on the sum of independent short rates that each often reach zero."""
    return hd.PIDEProblem(
        1,
        lambda x, u: -tf.reduce_sum(x, -1) * u,
        lambda x: 0.1 * (0.1 - x),
        lambda x: 0.5 * tf.sqrt(tf.nn.relu(x)),
        [0.05] * dim,
        (0, 10),
        terminal=True,
    )


def cir_bond_value(dim: int = 1) -> float:
    root = np.hypot(0.1, 0.5 * np.sqrt(2))
    divisor = (root + 0.1) * np.expm1(10 * root) + 2 * root
    level = (2 * root * np.exp(5 * (root + 0.1)) / divisor) ** (2 * 0.01 / 0.25)
    return float(level * np.exp(-0.1 * np.expm1(10 * root) / divisor)) ** dim


def put_on_product(dim: int = 40) -> hd.PIDEProblem:
    """American, with a strike of 1 and assets from 1."""

    def g(x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(1 - tf.reduce_prod(x, -1))

    return options.european(g, [1] * dim, 0.2).replace(obstacle=g)


def put_on_product_value(dim: int = 40) -> float:
    """The product is one lognormal asset. Extrapolates from 512 and 1,024 dates."""

    def bermudan(dates: int) -> float:
        z, step = np.linspace(-8, 8, 24_001, retstep=True)
        moves = step * np.arange(-1000, 1001)
        shift = (options.RATE / 0.2 - 0.1) * np.sqrt(dim) / dates
        kernel = np.exp(-dates * (moves + shift) ** 2 / 2)
        kernel *= np.exp(-options.RATE / dates) / kernel.sum()
        u = reward = np.maximum(-np.expm1(0.2 * np.sqrt(dim) * z), 0)
        for _ in range(dates):
            u = np.maximum(reward, fftconvolve(np.pad(u, 1000, "edge"), kernel, "valid"))
        return float(u[len(z) // 2])

    return 2 * bermudan(1024) - bermudan(512)


def _digital_value() -> float:
    return float(options.digital(1)[1](np.array([[100.0]]))[0][0])


CASES = [
    Case("desk_basket", basket, cache(basket_value)),
    Case("desk_digital", lambda: options.digital(1)[0], _digital_value),
    Case(
        "monthly_asian",
        partial(edges.asian_call, *MONTHLY_ASIAN),
        cache(partial(edges.asian_call_value, *MONTHLY_ASIAN)),
    ),
    Case("ten_year_bond", cir_bond, cir_bond_value),
    Case("mild_heston", options.Heston().problem, options.Heston().price),
    Case("wild_heston", WILD_HESTON.problem, WILD_HESTON.price),
    Case("long_heston", LONG_HESTON.problem, LONG_HESTON.price),
    Case("put_on_product", put_on_product, cache(put_on_product_value)),
]
