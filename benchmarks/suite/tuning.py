"""The cases that the solvers' defaults are tuned on.

Each states its equation twice: in d dimensions for the library, and reduced by hand for a
classical solver. `Answer` describes the arguments of the second.
"""

import math

import numpy as np
import tensorflow as tf

import highdim_tf as hd
from benchmarks.suite.case import Case
from benchmarks.suite.classical import (
    Array,
    geometric_basket,
    integrate,
    riccati,
    solve_box,
    solve_line,
    solve_radial,
)


def dot(x: tf.Tensor, weights: Array) -> tf.Tensor:
    """Contracts the last axis of x with the first of a constant vector or matrix."""
    return tf.tensordot(x, tf.constant(weights, x.dtype), 1)


def squared_norm(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(x), -1)


def squares(x: Array) -> Array:
    return np.sum(x * x, -1)


def direction(dim: int, seed: int) -> Array:
    """A unit vector that favours no axis and no diagonal."""
    vector = np.random.RandomState(seed).normal(size=dim)  # this stream is frozen across releases
    return vector / np.linalg.norm(vector)


def equicorrelation(dim: int, correlation: float) -> Array:
    return correlation + (1 - correlation) * np.eye(dim)


def stiff_logistic() -> Case:
    """Growth at rate 30 to 60 towards a capacity that varies in space."""
    dim, sigma, horizon = 20, 0.6, 1.0
    x0 = 1.5 * direction(dim, 1)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: 0.2 + 0.3 * tf.exp(-squared_norm(x) / 10),
            f=lambda x, u: 30 * u * (1 + tf.exp(-squared_norm(x) / 4) - u),
            sigma=sigma,
            x0=x0,
            tspan=(0.0, horizon),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        def rate(s: Array, u: Array, _u_s: Array, laplacian: Array, _blurred: Array) -> Array:
            return sigma**2 / 2 * laplacian + on * 30 * u * (1 + np.exp(-s / 4) - u)

        return solve_radial(
            lambda s: 0.2 + 0.3 * np.exp(-s / 10), rate, dim, squares(x), 200, age, rtol=rtol
        )

    return Case.from_answer("stiff_logistic", problem, answer, "stiff", "off-centre")


def bistable_front() -> Case:
    """A smooth step sharpens into a travelling front, which reaches x0 near the horizon."""
    dim, horizon, ahead = 25, 1.0, -0.7
    axis = direction(dim, 2)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: tf.sigmoid(2 * dot(x, axis)),
            f=lambda u: 12 * u * (1 - u) * (u - 0.25),
            sigma=1.0,
            x0=ahead * axis,
            tspan=(0.0, horizon),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        return solve_line(
            lambda z: 1 / (1 + np.exp(-2 * z)),
            lambda t, z, u, u_z, u_zz: u_zz / 2 + on * 12 * u * (1 - u) * (u - 0.25),
            (-9, 9),
            x @ axis,
            age,
            rtol=rtol,
        )

    return Case.from_answer("bistable_front", problem, answer, "stiff", "off-centre")


def funded_call_spread() -> Case:
    """A call spread on a geometric basket, hedged by lending at 1% and borrowing at 10%."""
    dim, volatility, correlation, horizon = 20, 0.3, 0.4, 1.0
    lending, borrowing, lower, upper = 0.01, 0.10, 95.0, 115.0

    def g(x: tf.Tensor) -> tf.Tensor:
        basket = tf.exp(tf.reduce_mean(tf.math.log(x), -1))
        return tf.clip_by_value(basket - lower, 0.0, upper - lower)

    def f(x: tf.Tensor, u: tf.Tensor, grad_u: tf.Tensor) -> tf.Tensor:
        return -lending * u + (borrowing - lending) * tf.nn.relu(tf.reduce_sum(x * grad_u, -1) - u)

    def problem() -> hd.PIDEProblem:
        process = hd.GeometricBrownianMotion(lending, volatility, equicorrelation(dim, correlation))
        return hd.PIDEProblem(
            g=g, f=f, process=process, x0=[100.0] * dim, tspan=(0.0, horizon), terminal=True
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        variance = geometric_basket(dim, volatility, correlation)[0] ** 2
        gap = math.log(upper / lower)  # z is the log of the basket over the lower strike

        def rate(_t: float, _z: Array, u: Array, u_z: Array, u_zz: Array) -> Array:
            funding = -lending * u + (borrowing - lending) * np.maximum(u_z - u, 0)
            return (lending - volatility**2 / 2) * u_z + variance / 2 * u_zz + on * funding

        return solve_line(
            lambda z: np.clip(lower * np.expm1(z), 0, upper - lower),
            rate,
            (-10 * gap, 10 * gap),
            np.log(x / lower).mean(1),
            age,
            rtol=rtol,
        )

    return Case.from_answer("funded_call_spread", problem, answer, "kink", "gradient", "terminal")


def counterparty_risk() -> Case:
    """A capped five-year forward on a geometric basket, whose positive value may be lost."""
    dim, volatility, correlation, horizon, drift, loss_rate = 50, 0.25, 0.3, 5.0, 0.04, 0.06

    def problem() -> hd.PIDEProblem:
        process = hd.GeometricBrownianMotion(drift, volatility, equicorrelation(dim, correlation))
        return hd.PIDEProblem(
            g=lambda x: tf.minimum(tf.exp(tf.reduce_mean(tf.math.log(x), -1)), 1.0) - 0.7,
            f=lambda u: -loss_rate * tf.nn.relu(u),
            process=process,
            x0=[0.8] * dim,
            tspan=(0.0, horizon),
            terminal=True,
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        variance = geometric_basket(dim, volatility, correlation)[0] ** 2

        def rate(_t: float, _z: Array, u: Array, u_z: Array, u_zz: Array) -> Array:
            loss = loss_rate * np.maximum(u, 0)
            return (drift - volatility**2 / 2) * u_z + variance / 2 * u_zz - on * loss

        return solve_line(
            lambda z: np.exp(np.minimum(z, 0)) - 0.7,
            rate,
            (-2.5, 2.5),
            np.log(x).mean(1),
            age,
            rtol=rtol,
        )

    return Case.from_answer("counterparty_risk", problem, answer, "kink", "long", "terminal")


def viscous_burgers() -> Case:
    """A wave steepens under noise from three common factors."""
    dim, horizon, position = 10, 1.0, 0.9
    axis = direction(dim, 3)
    loadings = np.stack([0.5 * axis, 0.7 * direction(dim, 4), 0.7 * direction(dim, 5)], axis=1)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: 0.75 - 0.75 * tf.tanh(dot(x, axis)),
            f=lambda u, grad_u: -u * dot(grad_u, axis),
            sigma=loadings,
            x0=position * axis,
            tspan=(0.0, horizon),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        variance = np.sum((axis @ loadings) ** 2)
        return solve_line(
            lambda z: 0.75 - 0.75 * np.tanh(z),
            lambda t, z, u, u_z, u_zz: variance / 2 * u_zz - on * u * u_z,
            (-8, 8),
            x @ axis,
            age,
            rtol=rtol,
        )

    return Case.from_answer("viscous_burgers", problem, answer, "burgers", "degenerate")


def buckley_leverett() -> Case:
    """Water displaces oil in one dimension, with the flux u^2 / (u^2 + (1 - u)^2)."""
    sigma, horizon, x0 = 0.5, 0.8, 0.7

    def speed(u: Array | tf.Tensor) -> Array | tf.Tensor:
        mobility = u * u + (1 - u) * (1 - u)
        return 2 * u * (1 - u) / (mobility * mobility)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: tf.sigmoid(-4 * x[..., 0]),
            f=lambda u, grad_u: -speed(u) * grad_u[..., 0],
            sigma=sigma,
            x0=[x0],
            tspan=(0.0, horizon),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        return solve_line(
            lambda x: 1 / (1 + np.exp(4 * x)),
            lambda t, x, u, u_x, u_xx: sigma**2 / 2 * u_xx - on * speed(u) * u_x,
            (-4, 5),
            x[:, 0],
            age,
            rtol=rtol,
        )

    return Case.from_answer("buckley_leverett", problem, answer, "burgers", "off-centre")


def competing_targets() -> Case:
    """Steering at quadratic cost to any of four targets; exp(-u) solves the heat equation."""
    dim, sigma, horizon, variance = 10, 0.7, 1.0, 1.0
    targets = np.stack([(1.5 + 0.3 * k) * direction(dim, 10 + k) for k in range(4)])
    half_norms = np.sum(targets**2, axis=1) / 2

    def g(x: tf.Tensor) -> tf.Tensor:
        nearness = (dot(x, targets.T) - half_norms) / variance
        return squared_norm(x) / (2 * variance) - tf.reduce_logsumexp(nearness, -1)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=g,
            f=lambda grad_u: -(sigma**2) / 2 * squared_norm(grad_u),
            sigma=sigma,
            x0=[0.0] * dim,
            tspan=(0.0, horizon),
            terminal=True,
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        std = sigma**2 * age
        if on:
            widened = variance + std
            nearness = np.logaddexp.reduce((x @ targets.T - half_norms) / widened, axis=1)
            return dim / 2 * math.log(widened / variance) + squares(x) / (2 * widened) - nearness
        # The soft minimum sees only the four projections of x on the targets.
        nodes, weights = np.polynomial.hermite_e.hermegauss(24)
        points = np.indices([nodes.size] * 4).reshape(4, -1).T
        projections = nodes[points] @ np.linalg.cholesky(std * targets @ targets.T).T
        projections = projections + (x @ targets.T)[:, None]
        nearness = np.logaddexp.reduce((projections - half_norms) / variance, axis=2)
        mean = np.average(nearness, 1, weights=weights[points].prod(axis=1))
        return (squares(x) + dim * std) / (2 * variance) - mean

    return Case.from_answer(
        "competing_targets", problem, answer, "quadratic-gradient", "many-directions", "terminal"
    )


def regulated_chain() -> Case:
    """Linear-quadratic control of a chain in which each state drives the next: u = x.Px + c."""
    dim, sigma, horizon = 16, 0.4, 1.0
    coupling = -0.5 * np.eye(dim) + 0.9 * np.eye(dim, k=-1) - 0.3 * np.eye(dim, k=1)
    final_cost = np.linspace(0.2, 1.0, dim)
    x0 = np.cos(0.5 * np.arange(dim))

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: dot(tf.square(x), final_cost),
            f=lambda x, grad_u: 0.1 * squared_norm(x) - squared_norm(grad_u) / 4,
            mu=lambda x: dot(x, coupling.T),
            sigma=sigma,
            x0=x0,
            tspan=(0.0, horizon),
            terminal=True,
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        eye, final = np.eye(dim), np.diag(final_cost)
        p, c = riccati(coupling, on**0.5 * eye, on * 0.1 * eye, final, sigma, age)
        return c + np.sum(x @ p * x, 1)

    tags = "quadratic-gradient", "coupled-drift", "many-directions", "off-centre", "terminal"
    return Case.from_answer("regulated_chain", problem, answer, *tags)


def bounded_steering() -> Case:
    """Each coordinate is steered at a speed of at most 0.5; u is a sum over coordinates."""
    dim, horizon, speed = 6, 1.5, 0.5
    sigma, x0 = np.linspace(0.4, 0.9, dim), np.linspace(-1.0, 1.5, dim)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: tf.reduce_sum(tf.abs(x), -1),
            f=lambda grad_u: -speed * tf.reduce_sum(tf.abs(grad_u), -1),
            sigma=sigma,
            x0=x0,
            tspan=(0.0, horizon),
            terminal=True,
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        def coordinate(noise: float, start: Array) -> Array:
            return solve_line(
                lambda x: x,
                lambda t, x, u, u_x, u_xx: noise**2 / 2 * u_xx - on * speed * u_x,
                (0, 10),  # u is even, and rises with |x|
                abs(start),
                age,
                rtol=rtol,
            )

        return sum(map(coordinate, sigma, x.T, strict=True))

    return Case.from_answer(
        "bounded_steering", problem, answer, "kink", "gradient", "many-directions", "terminal"
    )


def wide_competition() -> Case:
    """Competition through a kernel that reaches twice as far as the paths do."""
    dim, sigma, horizon, kernel_scale = 5, 0.3, 1.5, 0.75
    x0 = 0.8 * direction(dim, 6)
    mass = (2 * math.pi * kernel_scale**2) ** (dim / 2)

    def h(x: tf.Tensor, y: tf.Tensor, u: tf.Tensor, u_y: tf.Tensor) -> tf.Tensor:
        return -2 * u * u_y * tf.exp(-squared_norm(x - y) / (2 * kernel_scale**2)) / mass

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: tf.exp(-squared_norm(x) / 4),
            f=lambda u: 1.5 * u,
            sigma=sigma,
            x0=x0,
            tspan=(0.0, horizon),
            integral=hd.Integral(h, hd.NormalSampling(0.8, shifted=True)),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        def rate(_s: Array, u: Array, _u_s: Array, laplacian: Array, blurred: Array) -> Array:
            return sigma**2 / 2 * laplacian + on * u * (1.5 - 2 * blurred)

        return solve_radial(
            lambda s: np.exp(-s / 4),
            rate,
            dim,
            squares(x),
            200,
            age,
            kernel_scale=kernel_scale,
            rtol=rtol,
        )

    return Case.from_answer("wide_competition", problem, answer, "wide-kernel", "off-centre")


def shifting_optimum() -> Case:
    """Selection pulls a Gaussian population to an optimum, at a different rate in each trait."""
    dim, sigma, horizon, start_variance = 5, 0.3, 1.0, 0.25
    selection, optimum = np.linspace(0.5, 2.5, dim), np.linspace(-0.4, 0.6, dim)
    x0 = optimum / 2

    def fitness(x: tf.Tensor) -> tf.Tensor:
        return -dot(tf.square(x - optimum), selection) / 2

    def problem() -> hd.PIDEProblem:
        peak = (2 * math.pi * start_variance) ** (-dim / 2)
        return hd.PIDEProblem(
            g=lambda x: peak * tf.exp(-squared_norm(x) / (2 * start_variance)),
            f=lambda x, u: u * fitness(x),
            sigma=sigma,
            x0=x0,
            tspan=(0.0, horizon),
            integral=hd.Integral(lambda y, u, u_y: -u * u_y * fitness(y), hd.NormalSampling(0.6)),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        def moments(_: float, state: Array) -> Array:
            mean, variance = np.split(state, 2)
            pull = on * selection * variance
            return np.append(pull * (optimum - mean), sigma**2 - pull * variance)

        mean, variance = np.split(integrate(moments, np.repeat([0, start_variance], dim), age), 2)
        densities = np.exp(-((x - mean) ** 2) / (2 * variance)) / np.sqrt(2 * np.pi * variance)
        return densities.prod(1)

    return Case.from_answer(
        "shifting_optimum", problem, answer, "wide-kernel", "many-directions", "off-centre"
    )


def shared_resource() -> Case:
    """Growth limited by the whole population of a box; u is a heat solution times a logistic."""
    dim, side, sigma, horizon, growth, crowding = 10, 1.2, 0.35, 1.0, 1.5, 0.15
    amplitudes, x0 = np.linspace(0.1, 0.5, dim), np.linspace(0.1, 0.8, dim)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: tf.reduce_prod(1 + tf.cos(math.pi / side * x) * amplitudes, -1),
            f=lambda u: growth * u,
            sigma=sigma,
            x0=x0,
            tspan=(0.0, horizon),
            integral=hd.Integral(lambda u, u_y: -crowding * u * u_y, hd.UniformSampling(0.0, side)),
            neumann=(0.0, side),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        decay = math.exp(-((sigma * math.pi / side) ** 2) / 2 * age)
        shape = np.prod(1 + amplitudes * decay * np.cos(math.pi / side * x), 1)
        gained = math.expm1(on * growth * age)
        return shape * (1 + gained) / (1 + gained * crowding * side**dim / growth)

    return Case.from_answer(
        "shared_resource", problem, answer, "wide-kernel", "reflection", "many-directions"
    )


def gompertz_in_a_current() -> Case:
    """Drift presses paths against the boundary; with f = -u log u, u is a product of factors."""
    dim, sigma, horizon = 8, 0.6, 1.0
    drift, x0 = np.linspace(-0.6, 1.2, dim), np.linspace(0.95, 0.1, dim)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: tf.exp(0.4 * tf.reduce_sum(tf.square(x), -1)),
            f=lambda u: -u * tf.math.log(tf.maximum(u, 1e-6)),
            mu=drift,
            sigma=sigma,
            x0=x0,
            tspan=(0.0, horizon),
            neumann=(0.0, 1.0),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        def coordinate(mu: float, start: Array) -> Array:
            return solve_line(
                lambda x: np.exp(0.4 * x**2),
                lambda t, x, u, u_x, u_xx: mu * u_x + sigma**2 / 2 * u_xx - on * u * np.log(u),
                (0, 1),
                start,
                age,
                cells=50,
                rtol=rtol,
            )

        return math.prod(map(coordinate, drift, x.T, strict=True))

    return Case.from_answer(
        "gompertz_in_a_current", problem, answer, "reflection", "many-directions", "off-centre"
    )


def crowded_corner() -> Case:
    """Correlated noise, drift and a kernel that sticks out of the box, near a corner."""
    low, high, x0, horizon, kernel_scale = [0.0, -0.5], [1.5, 0.5], [0.2, 0.35], 1.0, 0.3
    drift, sigma = [-0.3, 0.2], [[0.5, 0.0], [0.24, 0.32]]

    def problem() -> hd.PIDEProblem:
        sampler = hd.NormalSampling(kernel_scale, shifted=True)
        return hd.PIDEProblem(
            g=lambda x: 1 + 0.6 * tf.sin(2 * x[..., 0] - 3 * x[..., 1]),
            f=lambda u: 1.5 * u,
            mu=drift,
            sigma=sigma,
            x0=x0,
            tspan=(0.0, horizon),
            integral=hd.Expectation(lambda u, u_y: -u * u_y, sampler),
            neumann=(low, high),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        return solve_box(
            lambda x: 1 + 0.6 * np.sin(2 * x[..., 0] - 3 * x[..., 1]),
            low,
            high,
            x,
            age,
            rtol=5 * rtol,
            sigma=sigma,
            mu=drift,
            f=lambda u: on * 1.5 * u,
            h=lambda u, u_y: -on * u * u_y,
            kernel_scale=kernel_scale,
        )

    return Case.from_answer(
        "crowded_corner", problem, answer, "reflection", "wide-kernel", "many-directions"
    )


def square_root_factors() -> Case:
    """Discounting by ten Cox-Ingersoll-Ross factors, whose sum is one, and a quadratic loss."""
    dim, reversion, level, volatility, horizon = 10, 0.5, 0.04, 0.18, 5.0
    x0 = np.linspace(0.01, 0.09, dim)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: 1 / (0.5 + tf.reduce_sum(x, -1)),
            f=lambda x, u: -tf.reduce_mean(x, -1) * u - 0.1 * tf.square(u),
            mu=lambda x: reversion * (level - x),
            sigma=lambda x: volatility * tf.sqrt(tf.nn.relu(x)),
            x0=x0,
            tspan=(0.0, horizon),
            terminal=True,
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        def rate(_t: float, z: Array, u: Array, u_z: Array, u_zz: Array) -> Array:
            moving = reversion * (dim * level - z) * u_z + volatility**2 / 2 * z * u_zz
            return moving - on * (z / dim * u + 0.1 * u**2)

        return solve_line(lambda z: 1 / (0.5 + z), rate, (0.01, 2), x.sum(1), age, rtol=rtol)

    return Case.from_answer(
        "square_root_factors", problem, answer, "state-dependent", "degenerate", "long", "terminal"
    )


def kinetic_invasion() -> Case:
    """Only the velocities p are noisy, and g sees only the positions q: u = w(t, a.(q + t p))."""
    half, sigma, horizon = 6, 1.0, 1.5
    axis, zeros = direction(half, 7), np.zeros(half)
    position, velocity = -1.5, 0.4

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: tf.sigmoid(3 * dot(x[..., :half], axis)),
            f=lambda u: 1.5 * u * (1 - u),
            mu=lambda x: tf.concat([x[..., half:], tf.zeros_like(x[..., half:])], -1),
            sigma=np.append(zeros, zeros + sigma),
            x0=np.append(position * axis, velocity * axis),
            tspan=(0.0, horizon),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        return solve_line(
            lambda z: 1 / (1 + np.exp(-3 * z)),
            lambda t, z, u, u_z, u_zz: (sigma * t) ** 2 / 2 * u_zz + on * 1.5 * u * (1 - u),
            (-9, 9),
            (x[:, :half] + age * x[:, half:]) @ axis,
            age,
            rtol=rtol,
        )

    return Case.from_answer(
        "kinetic_invasion", problem, answer, "degenerate", "coupled-drift", "off-centre"
    )


def seasonal_growth() -> Case:
    """Drift, noise and growth all vary in time, so the direction of time matters."""
    dim, horizon, position = 12, 2.0, 0.5
    axis = direction(dim, 8)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: 0.1 + tf.exp(-tf.square(dot(x, axis))),
            f=lambda t, u: u * (1 + tf.cos(4 * t) - u),
            mu=lambda t, x: tf.sin(3 * t) * tf.constant(axis, x.dtype) - 0.5 * t * x,
            sigma=lambda t: 0.3 + 0.4 * t,
            x0=position * axis,
            tspan=(0.0, horizon),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        def rate(t: float, z: Array, u: Array, u_z: Array, u_zz: Array) -> Array:
            moving = (math.sin(3 * t) - 0.5 * t * z) * u_z + (0.3 + 0.4 * t) ** 2 / 2 * u_zz
            return moving + on * u * (1 + math.cos(4 * t) - u)

        return solve_line(lambda z: 0.1 + np.exp(-(z**2)), rate, (-7, 7), x @ axis, age, rtol=rtol)

    return Case.from_answer("seasonal_growth", problem, answer, "time-dependent", "off-centre")


def slow_colonisation() -> Case:
    """Ten time units of logistic growth in a habitat that worsens away from the origin."""
    dim, reversion, sigma, horizon = 5, 0.3, 0.5, 10.0
    x0 = direction(dim, 9)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: 0.1 * tf.exp(-squared_norm(x) / 8),
            f=lambda x, u: u * (tf.exp(-squared_norm(x) / 4) - 0.3 - 0.5 * u),
            process=hd.OrnsteinUhlenbeck(reversion, 0.0, sigma),
            x0=x0,
            tspan=(0.0, horizon),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        def rate(s: Array, u: Array, u_s: Array, laplacian: Array, _blurred: Array) -> Array:
            growth = u * (np.exp(-s / 4) - 0.3 - 0.5 * u)
            return sigma**2 / 2 * laplacian - 2 * reversion * s * u_s + on * growth

        return solve_radial(
            lambda s: 0.1 * np.exp(-s / 8), rate, dim, squares(x), 60, age, rtol=rtol
        )

    return Case.from_answer("slow_colonisation", problem, answer, "long", "off-centre")


def forced_waves() -> Case:
    """Manufactured: u = 1 + three travelling waves, under a sine reaction and self-advection."""
    dim, sigma, horizon = 40, 0.8, 1.0
    waves = np.stack([(1 + 0.25 * k) * direction(dim, 20 + k) for k in range(3)], axis=1)
    amplitudes, frequencies = np.array([0.6, 0.4, 0.3]), np.array([1.0, -0.5, 1.5])
    damping = sigma**2 / 2 * np.sum(waves**2, axis=0)
    wind, x0 = waves.sum(axis=1) / 4, 2 * direction(dim, 23)

    def nonlinearity(u: tf.Tensor, directional_derivative: tf.Tensor) -> tf.Tensor:
        return 1.5 * tf.sin(2 * u) - u * directional_derivative

    def f(t: tf.Tensor, x: tf.Tensor, u: tf.Tensor, grad_u: tf.Tensor) -> tf.Tensor:
        phase = dot(x, waves) + t * frequencies
        sines, cosines = tf.sin(phase) * amplitudes, tf.cos(phase) * amplitudes
        exact = nonlinearity(1 + tf.reduce_sum(sines, -1), dot(cosines, wind @ waves))
        forcing = dot(cosines, frequencies) + dot(sines, damping) - exact
        return nonlinearity(u, dot(grad_u, wind)) + forcing

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: 1 + dot(tf.sin(dot(x, waves)), amplitudes),
            f=f,
            sigma=sigma,
            x0=x0,
            tspan=(0.0, horizon),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        if on:
            return 1 + np.sin(x @ waves + frequencies * age) @ amplitudes
        return 1 + np.sin(x @ waves) @ (amplitudes * np.exp(-damping * age))

    return Case.from_answer(
        "forced_waves", problem, answer, "burgers", "time-dependent", "many-directions"
    )


def ignition() -> Case:
    """Arrhenius heating against cooling, with a conductivity that grows with the radius."""
    dim, horizon = 100, 1.0
    x0 = 4 * direction(dim, 24)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: 2 / (1 + squared_norm(x) / 40),
            f=lambda u: 0.6 * tf.exp(u / (1 + 0.3 * tf.abs(u))) - 0.5 * u,
            sigma=lambda x: (
                0.5 * tf.sqrt(1 + tf.expand_dims(squared_norm(x), -1) / 50) * tf.ones_like(x)
            ),
            x0=x0,
            tspan=(0.0, horizon),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        def rate(s: Array, u: Array, _u_s: Array, laplacian: Array, _blurred: Array) -> Array:
            heating = 0.6 * np.exp(u / (1 + 0.3 * abs(u))) - 0.5 * u
            return 0.5**2 / 2 * (1 + s / 50) * laplacian + on * heating

        return solve_radial(lambda s: 2 / (1 + s / 40), rate, dim, squares(x), 1e5, age, rtol=rtol)

    return Case.from_answer("ignition", problem, answer, "state-dependent", "off-centre")


CASES = (
    stiff_logistic(),
    bistable_front(),
    funded_call_spread(),
    counterparty_risk(),
    viscous_burgers(),
    buckley_leverett(),
    competing_targets(),
    regulated_chain(),
    bounded_steering(),
    wide_competition(),
    shifting_optimum(),
    shared_resource(),
    gompertz_in_a_current(),
    crowded_corner(),
    square_root_factors(),
    kinetic_invasion(),
    seasonal_growth(),
    slow_colonisation(),
    forced_waves(),
    ignition(),
)
