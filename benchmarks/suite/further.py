"""Ten more cases, with the conventions of `tuning`. They too have informed the defaults."""

import math

import numpy as np
import tensorflow as tf
from scipy.interpolate import BarycentricInterpolator, CubicSpline
from scipy.stats import norm

import highdim_tf as hd
from benchmarks.suite.case import Case
from benchmarks.suite.classical import Array, geometric_basket, integrate, solve_line
from benchmarks.suite.tuning import direction, dot, equicorrelation, squared_norm
from references.spectral import derivative


def radiative_balance() -> Case:
    """Fourth-power cooling against a striped heat source; it relaxes at rates of 15 to 60."""
    dim, sigma, horizon, position = 30, 0.8, 0.6, -0.5
    axis = direction(dim, 101)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: 1.2 + 0.3 * tf.cos(dot(x, axis)),
            f=lambda x, u: 10 * (1 + 0.7 * tf.sin(2 * dot(x, axis)) - u * tf.abs(u) ** 3),
            sigma=sigma,
            x0=position * axis,
            tspan=(0.0, horizon),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        def rate(_t: float, z: Array, u: Array, _u_z: Array, u_zz: Array) -> Array:
            return sigma**2 / 2 * u_zz + on * 10 * (1 + 0.7 * np.sin(2 * z) - u**4)

        return solve_line(lambda z: 1.2 + 0.3 * np.cos(z), rate, (-5, 4), x @ axis, age, rtol=rtol)

    return Case.from_answer("radiative_balance", problem, answer, "stiff", "off-centre")


def randomly_exercised_put() -> Case:
    """A put on a geometric basket that may be exercised at Poisson times, four a year."""
    dim, volatility, correlation, horizon = 7, 0.3, 0.5, 2.0
    interest, probabilities, spot, strike = 0.08, 4.0, 95.0, 100.0

    def payoff(x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(strike - tf.exp(tf.reduce_mean(tf.math.log(x), -1)))

    def problem() -> hd.PIDEProblem:
        matrix = equicorrelation(dim, correlation)
        return hd.PIDEProblem(
            g=payoff,
            f=lambda x, u: probabilities * tf.nn.relu(payoff(x) - u) - interest * u,
            process=hd.GeometricBrownianMotion(interest, volatility, matrix),
            x0=[spot] * dim,
            tspan=(0.0, horizon),
            terminal=True,
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        variance = geometric_basket(dim, volatility, correlation)[0] ** 2

        def put(z: Array) -> Array:
            return np.maximum(-strike * np.expm1(z), 0)

        def rate(_t: float, z: Array, u: Array, u_z: Array, u_zz: Array) -> Array:
            gain = probabilities * np.maximum(put(z) - u, 0) - interest * u
            return (interest - volatility**2 / 2) * u_z + variance / 2 * u_zz + on * gain

        return solve_line(put, rate, (-1.6, 1.6), np.log(x / strike).mean(1), age, rtol=2 * rtol)

    return Case.from_answer("randomly_exercised_put", problem, answer, "kink", "terminal")


def ambiguous_straddle() -> Case:
    """The worst case of a straddle on an index, over all drifts in a ball."""
    dim, sigma, horizon, radius, position = 100, 1.0, 1.0, 0.3, 0.4
    weights = direction(dim, 102)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: tf.abs(dot(x, weights)),
            f=lambda grad_u: radius * tf.sqrt(squared_norm(grad_u) + 1e-12),
            sigma=sigma,
            x0=position * weights,
            tspan=(0.0, horizon),
            terminal=True,
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        return solve_line(
            lambda z: z,
            lambda t, z, u, u_z, u_zz: sigma**2 / 2 * u_zz + on * radius * u_z,
            (0, 8),  # u is even, and rises with |z|
            abs(x @ weights),
            age,
            rtol=rtol,
        )

    return Case.from_answer(
        "ambiguous_straddle", problem, answer, "kink", "gradient", "off-centre", "terminal"
    )


def growing_interface() -> Case:
    """Kardar-Parisi-Zhang growth without forcing, from ripples along twelve oblique axes."""
    dim, sigma, horizon, growth = 12, 0.7, 1.0, 1.0
    axes = np.linalg.qr(np.stack([direction(dim, 110 + k) for k in range(dim)], axis=1))[0]
    amplitudes, phases = 0.9 * 0.8 ** np.arange(dim), np.linspace(1.5, -1.0, dim)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: dot(tf.cos(dot(x, axes)), amplitudes),
            f=lambda grad_u: growth / 2 * squared_norm(grad_u),
            sigma=sigma,
            x0=axes @ phases,
            tspan=(0.0, horizon),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        nodes, weights = np.polynomial.hermite_e.hermegauss(100)
        heights = amplitudes * np.cos(x @ axes + sigma * math.sqrt(age) * nodes[:, None, None])
        if not on:
            return np.average(heights, 0, weights).sum(1)
        scale = sigma**2 / growth  # exp(u / scale) solves the heat equation
        return scale * np.log(np.average(np.exp(heights / scale), 0, weights)).sum(1)

    return Case.from_answer(
        "growing_interface", problem, answer, "quadratic-gradient", "many-directions", "off-centre"
    )


def burgers_fisher() -> Case:
    """A pulse grows logistically while it carries itself towards x0."""
    dim, sigma, horizon, position = 50, 0.8, 1.0, 1.2
    axis = direction(dim, 103)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: 0.8 * tf.exp(-tf.square(dot(x, axis)) / 2),
            f=lambda u, grad_u: u * (1 - u - dot(grad_u, axis)),
            sigma=sigma,
            x0=position * axis,
            tspan=(0.0, horizon),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        return solve_line(
            lambda z: 0.8 * np.exp(-(z**2) / 2),
            lambda t, z, u, u_z, u_zz: sigma**2 / 2 * u_zz + on * u * (1 - u - u_z),
            (-7, 8),
            x @ axis,
            age,
            rtol=rtol,
        )

    return Case.from_answer("burgers_fisher", problem, answer, "burgers", "off-centre")


def neural_field() -> Case:
    """Amari's equation: a sigmoid of u, gathered from three times as far as the paths go."""
    dim, sigma, horizon, kernel_scale, position = 8, 0.25, 1.5, 0.9, 0.6
    axis = direction(dim, 104)

    def problem() -> hd.PIDEProblem:
        sampler = hd.NormalSampling(kernel_scale, shifted=True)
        return hd.PIDEProblem(
            g=lambda x: 0.3 + 0.7 * tf.cos(dot(x, axis)),
            f=lambda u: -u,
            sigma=sigma,
            x0=position * axis,
            tspan=(0.0, horizon),
            integral=hd.Expectation(lambda u_y: 2 * tf.sigmoid(5 * (u_y - 0.6)), sampler),
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        ends = np.linspace(0, 2 * math.pi, 257)
        z = ends[:-1]
        squared_modes = np.arange(z.size // 2 + 1) ** 2
        kernel_spectrum = np.exp(-(kernel_scale**2) / 2 * squared_modes)

        def rhs(_: float, u: Array) -> Array:
            firing = np.fft.rfft(2 / (1 + np.exp(-5 * (u - 0.6))))
            decay = on + sigma**2 / 2 * squared_modes
            return np.fft.irfft(on * kernel_spectrum * firing - decay * np.fft.rfft(u))

        u = integrate(rhs, 0.3 + 0.7 * np.cos(z), age)
        return CubicSpline(ends, np.append(u, u[0]), bc_type="periodic")(x @ axis)

    return Case.from_answer("neural_field", problem, answer, "wide-kernel", "off-centre")


def controlled_queues() -> Case:
    """Queues that are often empty, with a holding cost and extra service at a quadratic cost."""
    dim, horizon = 5, 2.0
    drift, sigma = np.linspace(-1.0, -0.2, dim), np.linspace(1.0, 0.6, dim)
    holding, x0 = np.linspace(0.5, 1.5, dim), np.linspace(0.0, 0.6, dim)

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: squared_norm(x) / 2,
            f=lambda x, grad_u: dot(x, holding) - squared_norm(grad_u) / 2,
            mu=drift,
            sigma=sigma,
            x0=x0,
            tspan=(0.0, horizon),
            neumann=(0.0, math.inf),
            terminal=True,
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        def queue(mu: float, noise: float, cost: float, start: Array) -> Array:
            def rate(_t: float, x: Array, _u: Array, u_x: Array, u_xx: Array) -> Array:
                return mu * u_x + noise**2 / 2 * u_xx + on * (cost * x - u_x**2 / 2)

            return solve_line(lambda x: x**2 / 2, rate, (0, 7), start, age, cells=140, rtol=rtol)

        return sum(map(queue, drift, sigma, holding, x.T, strict=True))

    tags = "reflection", "quadratic-gradient", "many-directions", "terminal"
    return Case.from_answer("controlled_queues", problem, answer, *tags)


def allele_steering() -> Case:
    """Costly selection against four alleles under Wright-Fisher noise, which dies at 0 and 1."""
    dim, noise, mutation, horizon = 4, 0.5, 0.4, 1.5
    harm, x0 = np.linspace(1.0, 2.5, dim), np.linspace(0.15, 0.85, dim)

    def heterozygosity(x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(x * (1 - x))

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: dot(tf.square(x), harm),
            f=lambda x, grad_u: -tf.reduce_sum(heterozygosity(x) * tf.square(grad_u), -1) / 2,
            mu=lambda x: mutation * (1 - 2 * x),
            sigma=lambda x: noise * tf.sqrt(heterozygosity(x)),
            x0=x0,
            tspan=(0.0, horizon),
            terminal=True,
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        # The drift points inward where the noise dies, so collocation needs no boundary condition.
        z = (1 - np.cos(np.linspace(0, math.pi, 32))) / 2
        d_dx = derivative(z)

        def rhs(_: float, u: Array) -> Array:
            u_x = d_dx @ u
            spreading = z * (1 - z) * (noise**2 * d_dx @ u_x - on * u_x**2) / 2
            return mutation * (1 - 2 * z) * u_x + spreading

        def locus(cost: float, start: Array) -> Array:
            u = integrate(rhs, cost * z**2, age, "LSODA")
            return BarycentricInterpolator(z, u)(start)

        return sum(map(locus, harm, x.T, strict=True))

    tags = "state-dependent", "degenerate", "quadratic-gradient", "many-directions", "terminal"
    return Case.from_answer("allele_steering", problem, answer, *tags)


def lifetime_consumption() -> Case:
    """Twenty years of Merton's problem at risk aversion 2, with a mean-reverting Sharpe ratio."""
    dim, reversion, sigma, horizon, factor = 15, 0.25, 0.15, 20.0, 0.3
    loadings = direction(dim, 105)

    def f(x: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
        sharpe = 0.35 + dot(x, loadings)
        return 0.1 * tf.sqrt(tf.maximum(u, 1e-6)) - (0.04 + tf.square(sharpe) / 4) * u

    def problem() -> hd.PIDEProblem:
        return hd.PIDEProblem(
            g=lambda x: 0.25 * tf.ones_like(x[..., 0]),
            f=f,
            process=hd.OrnsteinUhlenbeck(reversion, 0.0, sigma),
            x0=factor * loadings,
            tspan=(0.0, horizon),
            terminal=True,
        )

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        def rate(_t: float, z: Array, u: Array, u_z: Array, u_zz: Array) -> Array:
            utility = 0.1 * np.sqrt(u) - (0.04 + (0.35 + z) ** 2 / 4) * u
            return sigma**2 / 2 * u_zz - reversion * z * u_z + on * utility

        return solve_line(
            lambda z: np.full_like(z, 0.25), rate, (-1.5, 1.5), x @ loadings, age, rtol=rtol
        )

    return Case.from_answer(
        "lifetime_consumption", problem, answer, "long", "off-centre", "terminal"
    )


def island_epidemic() -> Case:
    """An outbreak crosses a rectangle by distant contacts; the recovered can catch it again."""
    low, high, x0, horizon = [0.0, 0.0], [2.0, 1.0], [1.6, 0.8], 3.0
    sigma, kernel_scale, contacts, recovery = [0.3, 0.15], 0.5, 3.0, 0.6
    modes = math.pi / np.array(high)

    def problem() -> hd.PIDEProblem:
        sampler = hd.NormalSampling(kernel_scale, shifted=True)
        return hd.PIDEProblem(
            g=lambda x: 0.1 * tf.reduce_prod(1 + tf.cos(x * modes), -1),
            f=lambda u: -recovery * u,
            sigma=sigma,
            x0=x0,
            tspan=(0.0, horizon),
            integral=hd.Expectation(lambda u, u_y: contacts * (1 - u) * u_y, sampler),
            neumann=(low, high),
        )

    def side(i: int, size: int = 16) -> tuple[Array, Array, Array]:
        """Return Gauss nodes, the weak-form diffusion (with natural Neumann ends) and kernel."""
        nodes, weights = np.polynomial.legendre.leggauss(size)
        x, weights = high[i] * (nodes + 1) / 2, high[i] * weights / 2
        d_dx = derivative(x)
        diffusion = -(sigma[i] ** 2) / 2 * (d_dx.T * weights) @ d_dx / weights[:, None]
        return x, diffusion, norm.pdf(x[:, None], x, kernel_scale) * weights

    def answer(x: Array, age: float, on: float, rtol: float) -> Array:
        (east, along_x, blur_x), (north, along_y, blur_y) = side(0), side(1)

        def rhs(_: float, flat: Array) -> Array:
            u = flat.reshape(east.size, north.size)
            infection = contacts * (1 - u) * (blur_x @ u @ blur_y.T)
            return np.ravel(along_x @ u + u @ along_y.T + on * (infection - recovery * u))

        start = 0.1 * np.outer(1 + np.cos(east * modes[0]), 1 + np.cos(north * modes[1]))
        u = integrate(rhs, start.ravel(), age).reshape(start.shape)
        shares = BarycentricInterpolator(north, np.eye(north.size))(x[:, 1])
        return np.sum(BarycentricInterpolator(east, u)(x[:, 0]) * shares, 1)

    return Case.from_answer(
        "island_epidemic", problem, answer, "wide-kernel", "reflection", "long", "off-centre"
    )


CASES = (
    radiative_balance(),
    randomly_exercised_put(),
    ambiguous_straddle(),
    growing_interface(),
    burgers_fisher(),
    neural_field(),
    controlled_queues(),
    allele_steering(),
    lifetime_consumption(),
    island_epidemic(),
)
