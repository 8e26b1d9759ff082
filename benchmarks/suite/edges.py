"""Dirichlet boundaries, steady states and dated events, with independent reference values."""

from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.integrate import quad
from scipy.interpolate import CubicSpline
from scipy.stats import norm

import highdim_tf as hd
from benchmarks.suite.case import Case

INFINITE_SPAN = (0, np.inf)


def _square(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(x), -1)


def _black(forward: Any, strike: float, variance: float) -> Any:
    """The mean of (S - strike)^+ for a lognormal S."""
    high = (np.log(forward / strike) + variance / 2) / np.sqrt(variance)
    return forward * norm.cdf(high) - strike * norm.cdf(high - np.sqrt(variance))


def _surviving(end: float, barrier: float, drift: float, volatility: float, years: float) -> Any:
    """The density of a log return that ends at `end` without having fallen to `barrier`."""
    variance = volatility**2 * years
    free = norm.pdf(end, (drift - volatility**2 / 2) * years, np.sqrt(variance))
    return free * -np.expm1(2 * barrier * (end - barrier) / variance)


def _option(
    g: Any, x0: Any, years: float, rate: float, process: Any, **terms: Any
) -> hd.PIDEProblem:
    discount = (lambda u: -rate * u) if rate else None
    return hd.PIDEProblem(
        g, discount, x0=x0, tspan=(0, years), terminal=True, process=process, **terms
    )


def _call(strike: float, coordinate: int = 0) -> Any:
    return lambda x: tf.nn.relu(x[..., coordinate] - strike)


def down_and_out(barrier: float) -> hd.PIDEProblem:
    process = hd.GeometricBrownianMotion(0.05, 0.25)
    boundary = hd.Dirichlet(hd.Box(barrier, np.inf))
    return _option(_call(100), [100], 0.5, 0.05, process, dirichlet=boundary)


def down_and_out_value(barrier: float) -> float:
    def paid(end: float) -> Any:
        return 100 * np.expm1(end) * _surviving(end, np.log(barrier / 100), 0.05, 0.25, 0.5)

    return np.exp(-0.025) * quad(paid, 0, 3)[0]


def outside_barrier() -> hd.PIDEProblem:
    process = hd.GeometricBrownianMotion(0.08, 0.2, 0.5)
    boundary = hd.Dirichlet(hd.Box([-np.inf, 95], np.inf))
    return _option(_call(90), [100, 100], 0.5, 0.08, process, dirichlet=boundary)


def outside_barrier_value() -> float:
    """Condition on the second asset's final value, given which the first is lognormal."""
    barrier, mean, variance = np.log(0.95), 0.03, 0.02 * (1 - 0.5**2)

    def paid(end: float) -> Any:
        forward = 100 * np.exp(mean + 0.5 * (end - mean) + variance / 2)
        return _black(forward, 90, variance) * _surviving(end, barrier, 0.08, 0.2, 0.5)

    return np.exp(-0.04) * quad(paid, barrier, 3)[0]


def no_touch() -> hd.PIDEProblem:
    boundary = hd.Dirichlet(hd.Box(70, np.inf))
    return _option(1, [100] * 10, 1, 0, hd.GeometricBrownianMotion(0, 0.2), dirichlet=boundary)


def no_touch_value() -> float:
    return quad(_surviving, np.log(0.7), 3, (np.log(0.7), 0, 0.2, 1))[0] ** 10


def cooling_cube() -> hd.PIDEProblem:
    return hd.PIDEProblem(
        lambda x: tf.reduce_prod(tf.sin(np.pi * x), -1),
        sigma=2**0.5,
        x0=[0.5] * 10,
        tspan=(0, 0.01),
        dirichlet=hd.Dirichlet(hd.Box(0, 1)),
    )


def committor() -> hd.PIDEProblem:
    shell = [hd.Ball(0, 2), hd.Ball(0, 1, inside=False)]
    boundary = hd.Dirichlet(shell, lambda x: tf.cast(_square(x) > 1.5**2, x.dtype))
    return hd.PIDEProblem(
        None, sigma=1, x0=1.1 * np.eye(10)[0], tspan=INFINITE_SPAN, dirichlet=boundary
    )


def committor_at(radius: Any) -> Any:
    return (1 - radius**-8.0) / (1 - 2.0**-8)


def poisson() -> hd.PIDEProblem:
    """u = |x|^2. The boundary's value differs from that inside."""
    boundary = hd.Dirichlet(hd.Box(0, 1), lambda x: _square(x) + 5 * tf.reduce_min(x * (1 - x), -1))
    return hd.PIDEProblem(
        None, -100, sigma=2**0.5, x0=[0.5] * 50, tspan=INFINITE_SPAN, dirichlet=boundary
    )


def cubic_on_ball(dim: int) -> hd.PIDEProblem:
    """u is `exact`, which is 1 at the centre. The boundary's value differs from it inside."""
    a = np.linspace(0.5, 1.5, dim, dtype=np.float32)

    def wave(x: tf.Tensor) -> tf.Tensor:
        return tf.sin(tf.reduce_sum(a * x, -1)) / 2

    def exact(x: tf.Tensor) -> tf.Tensor:
        return 1 + wave(x) + tf.reduce_sum(a * x * x, -1)

    def f(x: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
        return float(a @ a) * wave(x) - 2 * float(a.sum()) + dim / 10 * (exact(x) ** 3 - u**3)

    boundary = hd.Dirichlet(hd.Ball(0, 1), lambda x: exact(x) + 3 * (1 - _square(x)))
    return hd.PIDEProblem(
        None, f, sigma=2**0.5, x0=np.zeros(dim), tspan=INFINITE_SPAN, dirichlet=boundary
    )


def asian_call(
    fixings: int = 13,
    spot: float = 120,
    volatility: float = 0.5,
    rate: float = 0.02,
    years: float = 0.25,
) -> hd.PIDEProblem:
    """At the money. The second coordinate collects the average."""
    fixing = hd.Event(
        np.linspace(0, years, fixings + 1)[1:],
        move=lambda x: tf.stack([x[..., 0], x[..., 1] + x[..., 0] / fixings], -1),
    )
    process = hd.GeometricBrownianMotion([rate, 0], [volatility, 0])
    return _option(_call(spot, 1), [spot, 0], years, rate, process, events=[fixing])


def asian_call_value(
    fixings: int = 13,
    spot: float = 120,
    volatility: float = 0.5,
    rate: float = 0.02,
    years: float = 0.25,
) -> float:
    """The sum of the prices is R1 (1 + R2 (1 + ...)). Build its log's density outward."""
    step, variance = years / fixings, volatility**2 * years / fixings
    y, dy = np.linspace(-2, 3 + np.log(fixings), 3001, retstep=True)
    mean, std = rate * step - variance / 2, np.sqrt(variance)
    density = norm.pdf(y, mean, std)
    kernel = norm.pdf(y[:, None], np.logaddexp(0, y) + mean, std) * dy
    for _ in range(fixings - 1):
        density = kernel @ density
    paid = CubicSpline(y, spot * (np.exp(y) / fixings - 1) * density)
    return np.exp(-rate * years) * float(paid.integrate(np.log(fixings), y[-1]))


def dividend_call() -> hd.PIDEProblem:
    process, drop = hd.GeometricBrownianMotion(0, 0.2), hd.Event(27 / 365, lambda x: x - 40)
    return _option(_call(2800), [2900], 28 / 365, 0, process, obstacle=_call(2800), events=[drop])


def dividend_call_value() -> float:
    """Without interest, exercise can pay only just before the drop."""
    z, dz = np.linspace(-8, 8, 100_001, retstep=True)
    variance = 0.04 * 27 / 365
    spot = 2900 * np.exp(np.sqrt(variance) * z - variance / 2)
    return float(np.maximum(spot - 2800, _black(spot - 40, 2800, 0.04 / 365)) @ norm.pdf(z) * dz)


CASES = [
    *(
        Case(
            f"down_and_out_{barrier}",
            partial(down_and_out, barrier),
            partial(down_and_out_value, barrier),
            tags=("edge",),
        )
        for barrier in (90, 99)
    ),
    Case("outside_barrier", outside_barrier, outside_barrier_value, tags=("edge",)),
    Case("no_touch", no_touch, no_touch_value, tags=("edge",)),
    Case("cooling_cube", cooling_cube, lambda: np.exp(-(np.pi**2) / 10), tags=("edge",)),
    Case("committor", committor, partial(committor_at, 1.1), tags=("edge", "stationary")),
    Case("poisson", poisson, lambda: 12.5, tags=("edge", "stationary")),
    *(
        Case(
            f"cubic_on_ball_{dim}",
            partial(cubic_on_ball, dim),
            lambda: 1.0,
            tags=("edge", "stationary"),
        )
        for dim in (50, 100)
    ),
    Case("asian_call", asian_call, cache(asian_call_value), tags=("events",)),
    Case("dividend_call", dividend_call, dividend_call_value, tags=("events", "stopping")),
]
