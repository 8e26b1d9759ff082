"""Each function returns a `DensityProblem` and its `Reference`."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

import highdim_tf as hd
from benchmarks.densities.grid import Line, Reference, create_rotation, multiply_factors

tfd = tfp.distributions
type Model = tuple[hd.DensityProblem, Reference]


def rotate(x: tf.Tensor, rotation: np.ndarray) -> tf.Tensor:
    return tf.tensordot(x, rotation.astype(np.float32), 1)


def create_normal(mean: np.ndarray, deviation: float) -> tfd.Distribution:
    return tfd.MultivariateNormalDiag(np.float32(mean), np.float32([deviation] * len(mean)))


def define_langevin(dim: int = 2) -> Model:
    """A steady state with noise in the last coordinate alone, which is the first one's velocity."""
    line = Line(-5, 5, 2000)

    def compute_drift(x: tf.Tensor) -> tf.Tensor:
        position, velocity = x[..., 0], x[..., 1]
        return tf.stack([velocity, position * (1 - position * position) + 0.2 - velocity], -1)

    initial = create_normal([1, 0], 0.3)
    problem = hd.DensityProblem(initial, drift=compute_drift, sigma=[0, 1], tspan=(0, np.inf))
    factors = np.exp([line.x**2 - line.x**4 / 2 + 0.4 * line.x, -(line.x**2)])
    reference = multiply_factors(line, factors / line.integrate(factors)[:, None])
    return problem, replace(reference, growth_rate=0)


def define_valley(dim: int = 4) -> Model:
    """A population crosses from a low fitness peak to a higher one, under logistic competition."""
    line, rotation, end = Line(-4.5, 4.5, 600), create_rotation(dim), 12.0

    def compute_fitness(z: tf.Tensor) -> tf.Tensor:
        return 0.3 * z - (z * z - 1) * (z * z - 1) / 2

    def compute_growth(x: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        z = rotate(x, rotation)
        return 1 + compute_fitness(z[..., 0]) - tf.reduce_sum(z[..., 1:] ** 2, -1) / 4 - total

    def compute_rate(_: float, state: np.ndarray) -> np.ndarray:
        p, q = state.reshape(2, -1)
        selection = -(line.x**2) / 4
        mean_selection = line.integrate(selection * q)
        growth = 1 + compute_fitness(line.x) + (dim - 1) * mean_selection - line.integrate(p)
        rates = growth * p, (selection - mean_selection) * q
        return np.ravel([line.compute_transport(each, 0, 0.35) for each in (p, q)]) + np.ravel(
            rates
        )

    start = np.r_[0.2 * line.create_normal(-1, 0.2), line.create_normal(0, 0.2)]
    p, q = line.evolve(start, compute_rate, (0, end)).reshape(2, -1)
    problem = hd.DensityProblem(
        create_normal(-rotation[:, 0], 0.2),
        0.2,
        sigma=0.35,
        growth=compute_growth,
        interactions={"total": hd.Interaction(1)},
        tspan=(0, end),
    )
    return problem, multiply_factors(line, [p] + [q] * (dim - 1), rotation)


def define_bistable_filter(dim: int = 4) -> Model:
    """A double-well signal along hidden axes, observed through a saturating sensor."""
    line, rotation, times = Line(-4, 4, 300), create_rotation(dim), np.arange(1, 9) / 4
    values = 0.5 + np.random.default_rng(0).normal(0, 0.7, (len(times), dim))

    def compute_drift(x: tf.Tensor) -> tf.Tensor:
        z = rotate(x, rotation)
        return rotate(z * (1 - z * z), rotation.T)

    def compute_log_likelihood(x: tf.Tensor, observation: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_sum(tf.square(tf.tanh(rotate(x, rotation)) - observation), -1)

    def compute_rate(_: float, p: np.ndarray) -> np.ndarray:
        return line.compute_transport(p, line.x - line.x**3, 0.8)

    factors = []
    for column in values.T:
        p = line.create_normal(0, 0.6)
        for span, value in zip(pairwise([0, *times]), column, strict=True):
            p = line.evolve(p, compute_rate, span) * np.exp(-((np.tanh(line.x) - value) ** 2))
        factors.append(p)
    problem = hd.DensityProblem(
        create_normal([0] * dim, 0.6),
        drift=compute_drift,
        sigma=0.8,
        observations=hd.Observations(times, values, compute_log_likelihood),
        tspan=(0, 2),
    )
    return problem, multiply_factors(line, factors, rotation)


def define_absorbing_box(dim: int = 3) -> Model:
    """The limiting shape of a Brownian population that (0, 1)^dim absorbs."""
    line = Line(0, 1)
    problem = hd.DensityProblem(
        [[0.3] * dim], sigma=0.5, growth=1, dirichlet=hd.Dirichlet(hd.Box(0, 1)), tspan=(0, np.inf)
    )
    reference = multiply_factors(line, [np.pi / 2 * np.sin(np.pi * line.x)] * dim)
    return problem, replace(reference, mass=None, growth_rate=1 - dim * np.pi**2 / 8)


def define_reflected_selection(dim: int = 5) -> Model:
    """Drift and selection in a reflecting box, from a uniform start."""
    line = Line(0, 1, 200)

    def compute_rate(_: float, p: np.ndarray) -> np.ndarray:
        return line.compute_transport(p, 0.2, 0.3) - 2 * (line.x - 0.3) ** 2 * p

    problem = hd.DensityProblem(
        tfd.Uniform([0.0] * dim, 1.0),
        drift=0.2,
        sigma=0.3,
        growth=lambda x: -2 * tf.reduce_sum(tf.square(x - 0.3), -1),
        neumann=(0, 1),
        tspan=(0, 1),
    )
    return problem, multiply_factors(line, [line.evolve(np.ones(200), compute_rate, (0, 1))] * dim)


def define_saturating_competition(dim: int = 1) -> Model:
    """Mutation by jumps, and growth that is nonlinear in a competition kernel."""
    line = Line(-4, 4)
    distances = line.x[:, None] - line.x
    kernel, mutation = (
        np.exp(-4 * distances**2),
        np.exp(-(distances**2) / 0.18) / 0.3 / np.sqrt(2 * np.pi),
    )

    def compute_rate(_: float, p: np.ndarray) -> np.ndarray:
        growth = 2 / (1 + 3 * line.integrate(kernel * p)) - 0.5 - line.x**2 / 2
        return (
            line.compute_transport(p, 0, 0.1)
            + (growth - 0.7) * p
            + 0.7 * line.integrate(mutation * p)
        )

    problem = hd.DensityProblem(
        tfd.Normal(0.7, 0.3),
        sigma=0.1,
        growth=lambda x, crowding: 2 / (1 + 3 * crowding) - 0.5 - x[..., 0] ** 2 / 2,
        interactions={"crowding": hd.Interaction(lambda x, y: tf.exp(-4 * (x - y)[..., 0] ** 2))},
        jumps=hd.Jumps(0.7, tfd.Normal(0.0, 0.3)),
        tspan=(0, 4),
    )
    return problem, multiply_factors(
        line, [line.evolve(line.create_normal(0.7, 0.3), compute_rate, (0, 4))]
    )


def define_ring(dim: int = 2) -> Model:
    """A rotating population on a ring, whose steady state is no product along any axes."""
    radius = np.linspace(0, 3, 3001)
    profile = np.exp(-2 * (radius**2 - 1) ** 2)
    total = 2 * np.pi * np.trapezoid(radius * profile, radius)
    variance = np.pi * np.trapezoid(radius**3 * profile, radius) / total

    def compute_drift(x: tf.Tensor) -> tf.Tensor:
        return x * (1 - tf.reduce_sum(x * x, -1, keepdims=True)) + x[..., ::-1] * [0.5, -0.5]

    def compute_log_density(x: np.ndarray) -> np.ndarray:
        return -2 * ((x * x).sum(1) - 1) ** 2 - np.log(total)

    problem = hd.DensityProblem([[1, 0]], drift=compute_drift, sigma=0.5, tspan=(0, np.inf))
    return problem, Reference(1, np.zeros(2), variance * np.eye(2), compute_log_density, 0)


def define_granular_wells(dim: int = 10) -> Model:
    """A McKean-Vlasov law in tilted double wells along hidden axes, attracted to its own mean."""
    line, rotation = Line(-3.5, 3.5, 280), create_rotation(dim)

    def compute_drift(x: tf.Tensor, center: tf.Tensor) -> tf.Tensor:
        z = rotate(x, rotation)
        return rotate(0.1 + z * (1 - z * z), rotation.T) + (center - x) / 2

    def compute_rate(_: float, p: np.ndarray) -> np.ndarray:
        attraction = (line.integrate(line.x * p) - line.x) / 2
        return line.compute_transport(p, 0.1 + line.x - line.x**3 + attraction, 0.6)

    problem = hd.DensityProblem(
        create_normal([0] * dim, 0.4),
        drift=compute_drift,
        sigma=0.6,
        interactions={"center": hd.Interaction(lambda y: y, normalize=True)},
        tspan=(0, 3),
    )
    p = line.evolve(line.create_normal(0, 0.4), compute_rate, (0, 3))
    return problem, multiply_factors(line, [p] * dim, rotation)
