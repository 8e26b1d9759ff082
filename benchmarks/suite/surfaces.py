"""Equations with exact solutions over a region, for `benchmarks.surfaces`.

All but the families in `HELD_OUT` informed the defaults; one that guides a change leaves that dict.
"""

import numpy as np
import tensorflow as tf
from scipy.special import logsumexp, ndtr, softmax

import highdim_tf as hd
from benchmarks.suite.classical import Array
from benchmarks.suite.coupled import Member, differentiated, times, total

BASKET_RANGES = {"strike": (90, 110), "rho": (0, 0.8), "rate": (0, 0.06), "dividend": (0, 0.03)}
BASKET_RANGES |= dict.fromkeys(("v1", "v2", "v3"), (0.15, 0.4))


def chain(dim: int, seed: int = 0) -> Member:
    """Steering towards double wells that springs join. Cole-Hopf gives a chain of 1-d integrals."""
    rng = np.random.default_rng(seed)
    depth, x0 = rng.uniform(0.2, 0.6, dim), rng.normal(0, 0.6, dim)
    stiffness, sigma, grid = 0.5, 0.7, np.linspace(-5, 5, 201)
    spring = np.exp(-stiffness * np.subtract.outer(grid, grid) ** 2 / sigma**2)

    def g(x: tf.Tensor) -> tf.Tensor:
        return total(depth * (x**2 - 1) ** 2) + stiffness * total((x[..., 1:] - x[..., :-1]) ** 2)

    def truth(x: Array, age: float = 1.0) -> tuple[Array, Array]:
        energy = depth[:, None] * (grid**2 - 1) ** 2 + (grid - x[..., None]) ** 2 / (2 * age)
        sites = np.exp(-energy / sigma**2) * np.ptp(grid[:2]) / (sigma * np.sqrt(2 * np.pi * age))
        marginals = sites.copy()
        for order in (range(dim), range(dim)[::-1]):
            message = np.ones(len(grid))
            for index in order:
                marginals[:, index] *= message
                message = (message * sites[:, index]) @ spring
        mass = marginals.sum(2)
        return -(sigma**2) * np.log(mass[:, 0]), (x - marginals @ grid / mass) / age

    problem = hd.PIDEProblem(
        g, lambda grad_u: -total(grad_u**2) / 2, sigma=sigma, x0=x0, tspan=(0, 1), terminal=True
    )
    return problem, truth


def drifting_mixture(dim: int, seed: int = 0) -> Member:
    """-log of a mixture of five normals under an Ornstein-Uhlenbeck process, over N(0, 4 I)."""
    centres = np.random.default_rng(seed).uniform(-1, 1, (5, dim))

    def g(x: tf.Tensor) -> tf.Tensor:
        distances = total((x[..., None, :] - tf.constant(centres, x.dtype)) ** 2)
        return float(np.log(5) + dim * np.log(4 * np.pi) / 2) - tf.reduce_logsumexp(
            -distances / 4, -1
        )

    def truth(x: Array, age: float = 1.0) -> tuple[Array, Array]:
        variance, offsets = (1 + 3 * np.exp(-2 * age)) / 2, x[:, None] - np.exp(-age) * centres
        logits = -np.sum(offsets**2, 2) / (2 * variance)
        u = dim * np.log(2 * np.pi * variance) / 2 - logsumexp(logits, 1, 1 / 5)
        return u, np.sum(softmax(logits, 1)[..., None] * offsets, 1) / variance

    problem = hd.PIDEProblem(
        g,
        lambda grad_u: -dim - total(grad_u**2) / 2,
        mu=lambda x: x,
        sigma=1,
        x0=np.zeros(dim),
        tspan=(0, 1),
        terminal=True,
        x0_sample=hd.NormalSampling(2.0),
    )
    return problem, truth


def geometric_basket() -> hd.PIDEProblem:
    """A call on the geometric mean of three assets, over their spots and seven parameters."""
    return hd.PIDEProblem(
        lambda x, strike: tf.nn.relu(tf.exp(tf.reduce_mean(tf.math.log(x), -1)) - strike),
        lambda u, rate: -rate * u,
        process=hd.GeometricBrownianMotion(
            lambda rate, dividend: rate - dividend,
            lambda v1, v2, v3: tf.stack([v1, v2, v3], -1),
            lambda rho: rho,
        ),
        x0_sample=hd.UniformSampling([80] * 3, [120] * 3),
        tspan=(0, 1),
        terminal=True,
        parameters=BASKET_RANGES,
    )


def price_basket(spots: Array, parameters: dict[str, Array]) -> Array:
    """Return Black's formula for `geometric_basket`, whose mean is lognormal."""
    volatilities = np.stack([parameters[name] for name in ("v1", "v2", "v3")])
    rho, rate, strike = (parameters[name] for name in ("rho", "rate", "strike"))
    variance = rho * volatilities.mean(0) ** 2 + (1 - rho) * np.mean(volatilities**2, 0) / 3
    drift = rate - parameters["dividend"] - np.mean(volatilities**2, 0) / 2
    moneyness, std = np.log(spots / strike[:, None]).mean(1) + drift, np.sqrt(variance)
    asset = np.exp(moneyness + variance / 2) * ndtr(moneyness / std + std)
    return np.exp(-rate) * strike * (asset - ndtr(moneyness / std))


def gaussian_targets(dim: int, seed: int = 0) -> Member:
    """Steering towards the nearest of six targets, with the option of giving up at a fixed cost."""
    rng = np.random.default_rng(seed)
    centres, heights = rng.normal(0, 0.8, (6, dim)), rng.uniform(0.5, 1.5, 6)
    width, sigma = dim / 5, 0.8

    def exact(age: float, x: tf.Tensor) -> tf.Tensor:
        variance = width + sigma**2 * age
        distances = total((x[..., None, :] - tf.constant(centres, x.dtype)) ** 2)
        bumps = total(heights * (width / variance) ** (dim / 2) * tf.exp(-distances / variance / 2))
        return -(sigma**2) * tf.math.log(0.05 + bumps)

    problem = hd.PIDEProblem(
        lambda x: exact(0.0, x),
        lambda grad_u: -total(grad_u**2) / 2,
        sigma=sigma,
        x0=rng.normal(0, 0.3, dim),
        tspan=(0, 1),
        terminal=True,
    )
    return problem, differentiated(exact)


def wave_products(dim: int, seed: int = 0) -> Member:
    """A saturating reaction, made so that u is a sum of products of two travelling waves."""
    rng = np.random.default_rng(seed)
    left, right = rng.normal(0, 0.9 / dim**0.5, (2, dim, dim))
    weight, speed, sigma = rng.normal(0, 1 / dim**0.5, dim), rng.uniform(-1, 1, dim), 0.7

    def exact(t: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        phase = times(x, left) + t * tf.constant(speed, x.dtype)
        return 1.5 + total(weight * tf.sin(phase) * tf.cos(times(x, right)))

    def f(t: tf.Tensor, x: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
        phase, other = times(x, left) + t * tf.constant(speed, x.dtype), times(x, right)
        curvature = np.sum(left**2 + right**2, 0) * tf.sin(phase) * tf.cos(other)
        curvature += 2 * np.sum(left * right, 0) * tf.cos(phase) * tf.sin(other)
        change = speed * tf.cos(phase) * tf.cos(other) + sigma**2 / 2 * curvature
        return tf.tanh(u) - tf.tanh(exact(t, x)) + total(weight * change)

    x0 = rng.normal(0, 0.5, dim)
    problem = hd.PIDEProblem(lambda x: exact(0.0, x), f, sigma=sigma, x0=x0, tspan=(0, 1))
    return problem, differentiated(exact)


HELD_OUT = {family.__name__: family for family in (gaussian_targets,)}
