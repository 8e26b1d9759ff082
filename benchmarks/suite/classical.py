"""Classical solvers and formulas in one or two variables: the references for benchmarks and tests.

The solvers take the initial-value form and return u at the horizon, at one point or many. Each
refines its grid until two successive answers agree to `rtol`, and raises if they never do.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.integrate import solve_ivp
from scipy.interpolate import BarycentricInterpolator, CubicSpline, RectBivariateSpline
from scipy.linalg import expm
from scipy.special import ndtr
from scipy.stats import poisson

from references.spectral import derivative, radial_grid

Array = NDArray[np.float64]
Map = Callable[[Array], Array]


def solve_line(
    g: Map,
    rate: Callable[[float, Array, Array, Array, Array], Array],
    interval: tuple[float, float],
    x0: ArrayLike,
    horizon: float,
    *,
    cells: int = 200,
    rtol: float = 2e-6,
) -> Array:
    """du/dt = rate(t, x, u, u_x, u_xx) with u_x = 0 at both ends, by finite differences.

    For the whole line, put the ends far away. Put any kink of g on a node of the first grid,
    which has `cells` cells: later grids keep its nodes.
    """

    def on_grid(cells: int) -> Array:
        x, dx = np.linspace(*interval, cells + 1, retstep=True)

        def rhs(t: float, u: Array) -> Array:
            left, right = np.append(u[1], u[:-1]), np.append(u[1:], u[-2])
            return rate(t, x, u, (right - left) / (2 * dx), (right - 2 * u + left) / dx**2)

        return CubicSpline(x, integrate(rhs, g(x), horizon, "LSODA", lband=1, uband=1))(x0)

    return _refine_until_converged(_richardson(on_grid(cells << level) for level in range(6)), rtol)


def solve_radial(
    g: Map,
    rate: Callable[[Array, Array, Array, Array, Array], Array],
    dim: int,
    s0: Array,
    s_max: float,
    horizon: float,
    *,
    kernel_scale: float = 0.0,
    rtol: float = 2e-6,
) -> Array:
    """du/dt = rate(s, u, u_s, Laplace u, blurred u) in s = |x|^2, by Chebyshev collocation.

    g takes s, and must be smooth in it. `blurred u` is the mean of u under N(x, kernel_scale^2 I).
    The drift must not carry anything in from `s_max`.
    """

    def on_grid(nodes: int) -> Array:
        s, laplacian = radial_grid(dim, nodes, s_max)
        z = np.log1p(s / 5)  # the variable in which the nodes are Chebyshev's
        d_ds = derivative(z) / (s + 5)[:, None]
        d_ds[-1] = 0
        blur = expm(kernel_scale**2 / 2 * laplacian)

        def rhs(_: float, u: Array) -> Array:
            return rate(s, u, d_ds @ u, laplacian @ u, blur @ u)

        u = integrate(rhs, g(s), horizon, "LSODA")
        return BarycentricInterpolator(z, u)(np.log1p(s0 / 5))

    return _refine_until_converged(map(on_grid, (40, 56, 80, 112)), rtol)


def solve_box(
    g: Callable[[Array], Array],
    low: ArrayLike,
    high: ArrayLike,
    x0: ArrayLike,
    horizon: float,
    *,
    sigma: ArrayLike,
    mu: ArrayLike = 0.0,
    f: Map | None = None,
    h: Callable[[Array, Array], Array] | None = None,
    kernel_scale: float | None = None,
    rtol: float = 1e-5,
) -> Array:
    """The library's equation in a 2-d box with du/dx_i = 0 on face i, by finite differences.

    Args:
        g: Takes points `[..., 2]`.
        low: The lower corner, a number or `[2]`.
        high: The upper corner.
        x0: Where to evaluate, as `[..., 2]`; it may lie on the boundary.
        horizon: The length of the time span.
        sigma: A number, a diagonal `[2]` or a matrix `[2, m]`.
        mu: The constant drift, a number or `[2]`.
        f: The reaction f(u).
        h: With `kernel_scale`, adds `Expectation(h, NormalSampling(kernel_scale, shifted=True))`,
            in which y outside the box counts as zero. h(u, u_y) must be affine in u_y.
        kernel_scale: The kernel's standard deviation.
        rtol: How well two extrapolated answers must agree.
    """
    if (h is None) != (kernel_scale is None):
        raise ValueError("Give both h and kernel_scale, or neither.")
    low, high, mu = (np.broadcast_to(vector, 2) for vector in (low, high, mu))
    noise = np.asarray(sigma) if np.ndim(sigma) == 2 else np.diag(np.broadcast_to(sigma, 2))
    covariance = noise @ noise.T

    def on_grid(cells: int) -> Array:
        axes = [np.linspace(low[i], high[i], cells + 1) for i in range(2)]
        gradients, curvatures = zip(*map(_mirrored_differences, axes), strict=True)
        along = [mu[i] * gradients[i] + covariance[i, i] / 2 * curvatures[i] for i in range(2)]
        kernels = [_kernel_weights(axis, kernel_scale or 1.0) for axis in axes]
        inside = np.outer(*(kernel.sum(axis=1) for kernel in kernels))

        def rhs(_: float, flat: Array) -> Array:
            u = flat.reshape(inside.shape)
            change = (
                along[0] @ u + u @ along[1].T + covariance[0, 1] * gradients[0] @ u @ gradients[1].T
            )
            if f is not None:
                change += f(u)
            if h is not None:
                change += inside * h(u, kernels[0] @ u @ kernels[1].T / inside)
            return change.ravel()

        start = g(np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1))
        u = integrate(rhs, np.ravel(start), horizon, "RK45", rtol=1e-8)
        spline = RectBivariateSpline(axes[0], axes[1], u.reshape(inside.shape), kx=5, ky=5)
        return spline.ev(*np.transpose(x0))

    return _refine_until_converged(_richardson(map(on_grid, (10, 20, 40, 80, 160))), rtol)


def riccati(
    drift: Array, inputs: Array, running: Array, final: Array, sigma: float, horizon: float
) -> tuple[Array, float]:
    """P and c of the least cost x.Px + c of steering dx = (drift x + inputs a) dt + sigma dW.

    The cost is x.running x + |a|^2 per unit of time, and x.final x at the horizon.
    """

    def change(_: float, state: Array) -> Array:
        p = state[1:].reshape(final.shape)
        gradient = drift.T @ p + p @ drift + running - p @ inputs @ inputs.T @ p
        return np.append(sigma**2 * np.trace(p), gradient)

    state = integrate(change, np.append(0, final), horizon)
    return state[1:].reshape(final.shape), float(state[0])


def integrate(
    rhs: Callable[[float, Array], Array],
    start: Array,
    horizon: float,
    method: str = "DOP853",
    rtol: float = 1e-10,
    **options: Any,
) -> Array:
    """The state of an ordinary differential equation at the horizon."""
    run = solve_ivp(rhs, (0, horizon), start, method, [horizon], rtol=rtol, atol=rtol, **options)
    if not run.success:
        raise RuntimeError(run.message)
    return run.y[:, -1]


def black_scholes(
    spot: float,
    strike: float,
    horizon: float,
    volatility: float,
    rate: float = 0.0,
    dividend: float = 0.0,
    *,
    put: bool = False,
) -> float:
    """A European call or put."""
    asset, cash = spot * math.exp(-dividend * horizon), strike * math.exp(-rate * horizon)
    std, sign = volatility * math.sqrt(horizon), -1 if put else 1
    upper = math.log(asset / cash) / std + std / 2
    return float(sign * (asset * ndtr(sign * upper) - cash * ndtr(sign * (upper - std))))


def margrabe(
    spots: Sequence[float], volatilities: Sequence[float], correlation: float, horizon: float
) -> float:
    """The claim max(S_1 - S_2, 0) on assets without dividends; the rate does not enter."""
    first, second = volatilities
    volatility = math.sqrt(first**2 + second**2 - 2 * correlation * first * second)
    return black_scholes(spots[0], spots[1], horizon, volatility)


def merton_call(
    spot: float,
    strike: float,
    horizon: float,
    volatility: float,
    rate: float,
    jump_rate: float,
    jump_mean: float,
    jump_std: float,
) -> float:
    """A call when log S jumps by N(jump_mean, jump_std^2), with the drift compensated."""
    log_growth, expected = jump_mean + jump_std**2 / 2, jump_rate * horizon
    total = 0.0
    for jumps in range(math.ceil(4 * expected * max(1, math.exp(log_growth))) + 40):
        shifted = spot * math.exp(jumps * log_growth - expected * math.expm1(log_growth))
        widened = math.sqrt(volatility**2 + jumps * jump_std**2 / horizon)
        price = black_scholes(shifted, strike, horizon, widened, rate)
        total += float(poisson.pmf(jumps, expected)) * price
    return total


def binomial_tree(
    payoff: Map,
    spot: float,
    horizon: float,
    volatility: float,
    rate: float,
    dividend: float = 0.0,
    *,
    exercise_times: Sequence[float] | None = None,
    steps: int = 7200,
) -> float:
    """An American option, or a Bermudan one with `exercise_times`; good to about 1e-4.

    The payoff is always due at the horizon. Exercise times move to the nearest step.
    """
    dt = horizon / steps
    up = math.exp(volatility * math.sqrt(dt))
    up_probability = (math.exp((rate - dividend) * dt) - 1 / up) / (up - 1 / up)
    allowed = range(steps) if exercise_times is None else {round(t / dt) for t in exercise_times}
    payoffs = payoff(spot * up ** np.arange(-steps, steps + 1.0))
    value = payoffs[::2]
    for step in reversed(range(steps)):
        value = math.exp(-rate * dt) * (
            up_probability * value[1:] + (1 - up_probability) * value[:-1]
        )
        if step in allowed:
            value = np.maximum(value, payoffs[steps - step : steps + step + 1 : 2])
    return float(value[0])


def geometric_basket(
    dim: int, volatility: float, correlation: float = 0.0, dividend: float = 0.0
) -> tuple[float, float]:
    """The volatility and dividend of the geometric mean of like assets, itself such an asset."""
    variance = volatility**2 * (1 + (dim - 1) * correlation) / dim
    return math.sqrt(variance), dividend + (volatility**2 - variance) / 2


def _mirrored_differences(x: Array) -> tuple[Array, Array]:
    """Return central first and second differences, with a Neumann condition at each end."""
    right, left, dx = np.eye(x.size, k=1), np.eye(x.size, k=-1), x[1] - x[0]
    left[0, 1] = right[-1, -2] = 1
    return (right - left) / (2 * dx), (right + left - 2 * np.eye(x.size)) / dx**2


def _kernel_weights(x: Array, scale: float) -> Array:
    """Integrates the spline through values at x against N(x_i, scale^2), over the interval."""
    nodes, weights = np.polynomial.legendre.leggauss(400)
    half = (x[-1] - x[0]) / 2
    y = x[0] + half * (nodes + 1)
    density = np.exp(-(((x[:, None] - y) / scale) ** 2) / 2) / (scale * math.sqrt(2 * math.pi))
    return (half * weights * density) @ CubicSpline(x, np.eye(x.size))(y)


def _richardson(values: Iterable[Array]) -> Iterator[Array]:
    """Remove the second-order error from answers on grids that double."""
    return ((4 * fine - coarse) / 3 for coarse, fine in pairwise(values))


def _refine_until_converged(values: Iterable[Array], rtol: float) -> Array:
    for coarse, fine in pairwise(values):
        if np.linalg.norm(fine - coarse) <= rtol * np.linalg.norm(fine):
            return fine
    raise RuntimeError(f"The two finest grids differ by more than rtol={rtol}.")
