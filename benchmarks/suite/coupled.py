"""Families of equations whose solutions depend on every direction, with exact answers.

None reduces to a radius, a ridge or a few sums. Each function draws one member from `seed`, over a
horizon of 1, and returns the problem and its `Truth`. All six informed the network's defaults.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline
from scipy.stats import ortho_group

import highdim_tf as hd
from benchmarks.suite.case import Case, Truth
from benchmarks.suite.classical import Array

Member = tuple[hd.PIDEProblem, Truth]


def total(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(x, -1)


def times(x: tf.Tensor, matrix: Array) -> tf.Tensor:
    return tf.tensordot(x, tf.constant(matrix, x.dtype), 1)


def differentiated(exact: Callable[[Any, tf.Tensor], tf.Tensor]) -> Truth:
    """Return the `Truth` of a manufactured solution `exact(age, x)`."""

    def truth(x: Array, age: float = 1.0) -> tuple[Array, Array]:
        points = tf.constant(x, tf.float64)
        with tf.GradientTape() as tape:
            tape.watch(points)
            u = exact(age, points)
        return u.numpy(), tape.gradient(u, points).numpy()

    return truth


def rotated_wells(dim: int, seed: int = 0) -> Member:
    """Steering between double wells along hidden axes, on each of which Cole-Hopf applies."""
    rng = np.random.default_rng(seed)
    axes = ortho_group.rvs(dim, random_state=rng)
    depth, tilt, x0 = rng.uniform(0.2, 0.8, dim), rng.uniform(-1, 1, dim), rng.normal(0, 0.5, dim)
    sigma = 0.8

    def g(x: tf.Tensor) -> tf.Tensor:
        square = times(x, axes) ** 2
        return total(depth * (square - 1) ** 2 / (1 + square))

    def f(x: tf.Tensor, grad_u: tf.Tensor) -> tf.Tensor:
        return total(1 + tilt * tf.sin(2 * times(x, axes))) / 4 - total(grad_u**2) / 2

    @cache
    def profiles(age: float) -> list[CubicSpline]:
        """Strang splitting for exp(-u / sigma^2), which obeys a linear equation."""
        z, steps = np.linspace(-8, 8, 256, endpoint=False), 1000
        scaled = np.exp(-depth[:, None] * (z**2 - 1) ** 2 / (1 + z**2) / sigma**2)
        half = np.exp(-age / steps * (1 + tilt[:, None] * np.sin(2 * z)) / (8 * sigma**2))
        waves = 2 * np.pi * np.fft.rfftfreq(len(z), z[1] - z[0])
        heat = np.exp(-age / steps * (sigma * waves) ** 2 / 2)
        for _ in range(steps):
            scaled = half * np.fft.irfft(heat * np.fft.rfft(half * scaled))
        inner = np.abs(z) < 4
        return [CubicSpline(z[inner], -(sigma**2) * np.log(row[inner])) for row in scaled]

    def truth(x: Array, age: float = 1.0) -> tuple[Array, Array]:
        pairs = list(zip(profiles(age), (x @ axes).T, strict=True))
        u, gradients = (np.array([spline(z, order) for spline, z in pairs]) for order in (0, 1))
        return u.sum(0), (axes @ gradients).T

    return hd.PIDEProblem(g, f, sigma=sigma, x0=x0, tspan=(0, 1), terminal=True), truth


def regulator(dim: int, seed: int = 0) -> Member:
    """Linear-quadratic control with dense matrices and half as many controls as states."""
    rng = np.random.default_rng(seed)
    drift, inputs, running, final = (
        rng.normal(0, dim**-0.5, (dim, columns)) for columns in (dim, dim // 2, dim, dim)
    )
    drift, x0, sigma = drift / 2 - 0.2 * np.eye(dim), rng.normal(0, 0.5, dim), 0.5

    @cache
    def riccati(age: float) -> tuple[float, Array]:
        gain, cost = inputs @ inputs.T, running @ running.T

        def rate(_age: float, state: Array) -> Array:
            form = state[1:].reshape(dim, dim)
            change = cost + drift.T @ form + form @ drift - form @ gain @ form
            return np.append(sigma**2 * np.trace(form), change)

        start = np.append(0, final @ final.T)
        end = solve_ivp(rate, (0, age), start, t_eval=[age], rtol=1e-8, atol=1e-10).y[:, 0]
        return end[0], end[1:].reshape(dim, dim)

    def truth(x: Array, age: float = 1.0) -> tuple[Array, Array]:
        constant, form = riccati(age)
        return constant + np.sum(x @ form * x, 1), 2 * x @ form

    problem = hd.PIDEProblem(
        g=lambda x: total(times(x, final) ** 2),
        f=lambda x, grad_u: total(times(x, running) ** 2) - total(times(grad_u, inputs) ** 2) / 4,
        mu=lambda x: times(x, drift.T),
        sigma=sigma,
        x0=x0,
        tspan=(0, 1),
        terminal=True,
    )
    return problem, truth


def ring(dim: int, seed: int = 0) -> Member:
    """Allen-Cahn with a source, made so that u couples each coordinate with the next."""
    rng = np.random.default_rng(seed)
    weight, x0, sigma = rng.normal(0, 0.6 / dim**0.5, dim), rng.normal(0, 0.5, dim), 0.8

    def exact(t: Any, x: tf.Tensor) -> tf.Tensor:
        return 1 + total(weight * tf.sin(x + tf.cos(tf.roll(x, -1, -1)) + t))

    def f(t: tf.Tensor, x: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
        after, made = tf.roll(x, -1, -1), exact(t, x)
        phase = x + tf.cos(after) + t
        curvature = tf.sin(phase) * (1 + tf.sin(after) ** 2) + tf.cos(phase) * tf.cos(after)
        return (
            u - u**3 - (made - made**3) + total(weight * (tf.cos(phase) + sigma**2 / 2 * curvature))
        )

    problem = hd.PIDEProblem(lambda x: exact(0.0, x), f, sigma=sigma, x0=x0, tspan=(0, 1))
    return problem, differentiated(exact)


def crowded_waves(dim: int, seed: int = 0) -> Member:
    """Logistic growth with non-local crowding, made so that u is a sum of oblique waves."""
    rng = np.random.default_rng(seed)
    waves, speed = rng.normal(0, 1.2 / dim**0.5, (dim, dim)), rng.uniform(-1.5, 1.5, dim)
    weight, x0, sigma, kernel_scale = (
        rng.normal(0, 0.4 / dim**0.5, dim),
        rng.normal(0, 0.5, dim),
        0.7,
        0.5,
    )
    squares = np.sum(waves**2, 0)

    def phase(t: Any, x: tf.Tensor) -> tf.Tensor:
        return times(x, waves) + t * tf.constant(speed, x.dtype)

    def exact(t: Any, x: tf.Tensor, damping: Any = 1.0) -> tf.Tensor:
        return 1 + total(weight * damping * tf.cos(phase(t, x)))

    def f(t: tf.Tensor, x: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
        made, crowd = exact(t, x), exact(t, x, np.exp(-(kernel_scale**2) * squares / 2))
        change = sigma**2 / 2 * squares * tf.cos(phase(t, x)) - speed * tf.sin(phase(t, x))
        return u - made * (1 - crowd) + total(weight * change)

    crowding = hd.Expectation(
        lambda u, u_y: -u * u_y, hd.NormalSampling(kernel_scale, shifted=True)
    )
    problem = hd.PIDEProblem(
        lambda x: exact(0.0, x), f, sigma=sigma, x0=x0, tspan=(0, 1), integral=crowding
    )
    return problem, differentiated(exact)


def wavy_stopping(dim: int, seed: int = 0) -> Member:
    """American stopping, made so that u leaves the obstacle smoothly across a wavy surface."""
    rng = np.random.default_rng(seed)
    axes = ortho_group.rvs(dim, random_state=rng)
    height, weight = rng.normal(0, [[0.4 / dim**0.5], [0.7 / dim**0.5]], (2, dim))
    x0, sigma, interest, growth = rng.normal(0, 0.5, dim), 0.6, 0.3, 0.6
    offset = weight @ np.sin(x0 @ axes)

    def obstacle(x: tf.Tensor) -> tf.Tensor:
        return 1 + total(height * tf.cos(x))

    def depth(age: Any, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(total(weight * tf.sin(times(x, axes))) - offset + growth * age)

    def exact(age: Any, x: tf.Tensor) -> tf.Tensor:
        return obstacle(x) + depth(age, x) ** 2

    def f(t: tf.Tensor, x: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
        """Where u rests on the obstacle, the last term makes waiting strictly worse."""
        z = times(x, axes)
        shrinking = 2 * depth(1 - t, x) * (growth + sigma**2 / 2 * total(weight * tf.sin(z)))
        smooth = interest * (exact(1 - t, x) - u) + sigma**2 / 2 * (obstacle(x) - 1) + shrinking
        return smooth - sigma**2 * total((weight * tf.cos(z)) ** 2)

    problem = hd.PIDEProblem(
        lambda x: exact(0.0, x),
        f,
        sigma=sigma,
        x0=x0,
        tspan=(0, 1),
        terminal=True,
        obstacle=obstacle,
    )
    return problem, differentiated(exact)


def oscillators(dim: int, seed: int = 0) -> Member:
    """Steered Kuramoto oscillators on a random graph, with noise that the neighbours modulate."""
    rng = np.random.default_rng(seed)
    boundaries, nodes = 3 * dim // 2, np.eye(dim)
    tails = rng.integers(dim, size=boundaries)
    heads = (tails + rng.integers(1, dim, boundaries)) % dim
    incidence = nodes[:, heads] - nodes[:, tails]
    weight, speed = (
        rng.uniform(0.3, 1, boundaries) / boundaries**0.5,
        rng.uniform(-1, 1, boundaries),
    )
    x0 = rng.normal(0, 0.7, dim)

    def pull(x: tf.Tensor) -> tf.Tensor:
        return -0.3 * times(tf.sin(times(x, incidence)), incidence.T)

    def sigma(x: tf.Tensor) -> tf.Tensor:
        return 0.5 + 0.15 * tf.tanh(times(tf.cos(times(x, incidence)), np.abs(incidence.T)) - 1)

    def phase(t: Any, x: tf.Tensor) -> tf.Tensor:
        return times(x, incidence) + t * tf.constant(speed, x.dtype)

    def exact(t: Any, x: tf.Tensor) -> tf.Tensor:
        return 1 + total(weight * (1 - tf.cos(phase(t, x))))

    def f(t: tf.Tensor, x: tf.Tensor, grad_u: tf.Tensor) -> tf.Tensor:
        sines, cosines = weight * tf.sin(phase(t, x)), weight * tf.cos(phase(t, x))
        gradient, curvature = times(sines, incidence.T), times(cosines, np.abs(incidence.T))
        made = total(speed * sines) - total(pull(x) * gradient + sigma(x) ** 2 / 2 * curvature)
        return made + total(gradient**2 - grad_u**2) / 2

    problem = hd.PIDEProblem(lambda x: exact(0.0, x), f, pull, sigma, x0, (0, 1))
    return problem, differentiated(exact)


FAMILIES = {
    family.__name__: family
    for family in (rotated_wells, regulator, ring, crowded_waves, wavy_stopping, oscillators)
}


def case(name: str, family: Callable[[int], Member], dim: int, tag: str = "coupled") -> Case:
    member = cache(partial(family, dim))

    def truth() -> float:
        problem, answer = member()
        return float(answer(np.asarray(problem.x0, float)[None])[0][0])

    def surface(x: Array, age: float = 1.0) -> tuple[Array, Array]:
        return member()[1](x, age)

    return Case(f"{name}_{dim}", lambda: member()[0], truth, tags=(tag,), surface=surface)


CASES = [case(*family, dim) for family in FAMILIES.items() for dim in (20, 100)]
