"""Models that combine features. Each function returns a `DensityProblem` and its `Reference`."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.interpolate import make_interp_spline
from scipy.linalg import expm
from scipy.stats import expon, norm

import highdim_tf as hd
from benchmarks.densities.grid import Line, Reference, multiply_factors
from benchmarks.densities.models import Model

tfd = tfp.distributions


def define_marine_reserve() -> Model:
    """The steady state of a stock that disperses out of a reserve and competes for two resources.

    The coordinates are a position in (0, 4), outside which fish are caught, and a trait in [0, 1].
    """
    coast, trait = Line(0, 4, 400), Line(0, 1, 100)
    # Diffusion with absorbing ends, and jumps that are lost if they land outside.
    motion = coast.create_generator(0, 0.5) - 0.4 * np.eye(400)
    motion[[0, -1], [0, -1]] -= 0.25 / coast.spacing**2
    motion += 0.4 * coast.spacing * norm.pdf(coast.x[:, None] - coast.x, 0.3, 1)
    rates, modes = np.linalg.eig(motion)
    coast_rate, profile = rates.real.max(), np.abs(modes[:, rates.real.argmax()])
    uptake, supply = np.stack([trait.x, 1 - trait.x]) ** 2, np.array([3.0, 2.0])

    def compute_rate(_: float, p: np.ndarray) -> np.ndarray:
        intake = supply / (1 + trait.integrate(uptake * p)) @ uptake
        return trait.compute_transport(p, 0, 0.2) + (intake - 0.5 + coast_rate) * p

    def compute_uptake(y: tf.Tensor) -> tf.Tensor:
        return tf.stack([y[..., 1], 1 - y[..., 1]], -1) ** 2

    def compute_growth(x: tf.Tensor, consumption: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(compute_uptake(x) * [3.0, 2.0] / (1 + consumption), -1) - 0.5

    problem = hd.DensityProblem(
        [[1.0, 0.4], [2.0, 0.5], [3.5, 0.45]],
        mass=0.05,
        sigma=[0.5, 0.2],
        growth=compute_growth,
        interactions={"consumption": hd.Interaction(compute_uptake)},
        jumps=hd.Jumps(0.4, tfd.Normal(0.3, 1.0), lambda x, z: x + z * [1.0, 0.0]),
        dirichlet=hd.Dirichlet(hd.Box([0, -np.inf], [4, np.inf])),
        neumann=([-np.inf, 0], [np.inf, 1]),
        tspan=(0, np.inf),
    )
    factors = profile / coast.integrate(profile), trait.evolve(np.ones(100), compute_rate, (0, 80))
    return problem, replace(multiply_factors([coast, trait], factors), growth_rate=0)


def define_seasonal_herd(dim: int = 3) -> Model:
    """A herd on a circular range follows the season, aggregates, and disperses faster if crowded.

    The other coordinates are traits under stabilising selection. It starts at three release sites.
    """
    ring, line, end = Line(0, 2 * np.pi, 400), Line(-4, 4, 401), 4.0
    distances, sites = ring.x - ring.x[:, None], [100, 130, 260]
    kernels = ring.spacing * np.stack([np.sin(distances), np.exp(2 * np.cos(distances) - 2)])

    def compute_kernel(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        distance = y[..., 0] - x[..., 0]
        return tf.stack([tf.sin(distance), tf.exp(2 * tf.cos(distance) - 2)], -1)

    def compute_sigma(neighbours: tf.Tensor) -> tf.Tensor:
        dispersal = tf.sqrt(0.2 + 0.3 * neighbours[..., 1])
        return tf.stack([dispersal] + [0.4 * tf.ones_like(dispersal)] * (dim - 1), -1)

    def compute_growth(t: tf.Tensor, x: tf.Tensor, neighbours: tf.Tensor) -> tf.Tensor:
        selection = tf.reduce_sum(x[..., 1:] ** 2, -1) / 2
        return 1 + 0.8 * tf.cos(x[..., 0] - 2 - t) - selection - neighbours[..., 1]

    def compute_rate(t: float, p: np.ndarray) -> np.ndarray:
        attraction, crowding = kernels @ p
        growth = 1 + 0.8 * np.cos(ring.x - 2 - t) - (dim - 1) * 0.2 * np.tanh(0.4 * t) - crowding
        padded = (np.pad(a, 1, "wrap") for a in (p, attraction / 2, np.sqrt(0.2 + 0.3 * crowding)))
        return ring.compute_transport(*padded)[1:-1] + growth * p

    problem = hd.DensityProblem(
        np.c_[ring.x[sites], np.zeros((3, dim - 1))],
        mass=0.3,
        drift=lambda neighbours: neighbours[..., :1] * ([0.5] + [0.0] * (dim - 1)),
        sigma=compute_sigma,
        growth=compute_growth,
        interactions={"neighbours": hd.Interaction(compute_kernel)},
        periodic=([0] + [-np.inf] * (dim - 1), [2 * np.pi] + [np.inf] * (dim - 1)),
        tspan=(0, end),
    )
    p = ring.evolve(0.1 * np.eye(400)[sites].sum(0) / ring.spacing, compute_rate, (0, end))
    trait = line.create_normal(0, np.sqrt(0.4 * np.tanh(0.4 * end)))
    return problem, multiply_factors([ring] + [line] * (dim - 1), [p] + [trait] * (dim - 1))


def define_count_filter(dim: int = 5) -> Model:
    """Reflected intensities with bursts in the first, seen in Poisson counts at irregular times.

    The prior is an ensemble of 40 points.
    """
    line, rng = Line(0, 12, 480), np.random.default_rng(1)
    times, cells = np.sort(rng.uniform(0, 5, 24)), rng.integers(10, 120, (40, dim))
    counts = rng.poisson(1.5 + 3 * np.outer(np.exp(3 - times) * (times > 3), np.eye(dim)[0]))
    diffusion = line.create_generator(1 - line.x, 0.7)
    distances = line.x[:, None] - line.x
    landing = expon.cdf(distances + line.spacing / 2) - expon.cdf(distances - line.spacing / 2)
    bursts = 0.3 * (landing - np.eye(480))
    # factors[i, :, j] is the density of coordinate i from the ensemble's point j.
    factors = np.eye(480)[cells].transpose(1, 2, 0) / line.spacing
    for (start, end), count in zip(pairwise([0, *times]), counts, strict=True):
        factors[0] = expm((end - start) * (diffusion + bursts)) @ factors[0]
        factors[1:] = expm((end - start) * diffusion) @ factors[1:]
        factors *= ((line.x + 0.2) ** count[:, None] * np.exp(-line.x - 0.2))[..., None]

    def compute_log_likelihood(x: tf.Tensor, observation: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(observation * tf.math.log(x + 0.2) - x - 0.2, -1)

    problem = hd.DensityProblem(
        line.x[cells],
        drift=lambda x: 1 - x,
        sigma=0.7,
        jumps=hd.Jumps(0.3, tfd.Exponential(1.0), lambda x, z: x + z * tf.one_hot(0, dim)),
        observations=hd.Observations(times, counts, compute_log_likelihood),
        neumann=(0, np.inf),
        tspan=(0, times[-1]),
    )
    parts = [multiply_factors(line, each) for each in factors.transpose(2, 0, 1)]
    masses, means = np.array([each.mass for each in parts]), np.array([each.mean for each in parts])
    covariance = np.average([each.covariance for each in parts], 0, masses)
    covariance += np.cov(means.T, aweights=masses, ddof=0)

    def compute_log_density(x: np.ndarray) -> np.ndarray:
        values = [make_interp_spline(line.x, f)(z) for f, z in zip(factors, x.T, strict=True)]
        return np.log(np.prod(values, 0).mean(1))

    mean = np.average(means, 0, masses)
    return problem, Reference(masses.mean(), mean, covariance, compute_log_density)
