"""Systems of equations, with answers found without the library."""

from collections.abc import Callable
from functools import cache

import numpy as np
import tensorflow as tf
from scipy import sparse
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import highdim_tf as hd
from benchmarks.suite.case import Case

VOLATILITIES = {"calm": 0.15, "usual": 0.25, "wild": 0.35}
RATE, SWITCHING = 0.05, 0.5


def regimes() -> hd.PIDESystem:
    """A call whose volatility switches between three levels."""
    return hd.PIDESystem(
        {
            name: {"process": hd.GeometricBrownianMotion(RATE, volatility)}
            for name, volatility in VOLATILITIES.items()
        },
        g=lambda x: tf.nn.relu(x[..., 0] - 100),
        f=lambda u, calm, usual, wild: SWITCHING * (calm + usual + wild - 3 * u) - RATE * u,
        x0=[100],
        tspan=(0, 1),
        terminal=True,
    )


@cache
def regimes_values() -> np.ndarray:
    """Lewis's Fourier integral, with a matrix exponential for the characteristic function."""
    nodes, weights = np.polynomial.legendre.leggauss(1000)
    k, weights = 40 * (nodes + 1), 40 * weights
    variances = np.square(list(VOLATILITIES.values()))
    generator = SWITCHING * (np.ones((3, 3)) - 3 * np.eye(3))
    exponents = generator - (k**2 + 0.25)[:, None, None] * np.diag(variances) / 2
    integral = (weights * np.cos(k * RATE) / (k**2 + 0.25)) @ expm(exponents).sum(2)
    return np.asarray(100 - 100 * np.exp(-RATE / 2) * integral / np.pi)


SIGMAS = 0.3, 0.8


def _species(square: Callable, exp: Callable) -> tuple[Callable, ...]:
    return (lambda x: 0.5 + exp(-2 * square(x)), lambda x: 0.3 + 0.4 * exp(-square(x)))


def predation(dim: int) -> hd.PIDESystem:
    """Lotka and Volterra's reactions, with a predator that spreads faster than its prey."""
    prey, predator = _species(lambda x: tf.reduce_mean(x**2, -1), tf.exp)
    return hd.PIDESystem(
        {
            "prey": {
                "g": prey,
                "f": lambda prey, predator: prey * (1 - predator),
                "sigma": SIGMAS[0],
            },
            "predator": {
                "g": predator,
                "f": lambda prey, predator: predator * (prey - 1),
                "sigma": SIGMAS[1],
            },
        },
        x0=[0] * dim,
        tspan=(0, 1),
    )


@cache
def predation_values(dim: int, points: int = 1500) -> np.ndarray:
    """Finite differences in s = |x|^2 / dim, where the Laplacian is 4 s u'' / dim + 2 u'."""
    s, step = np.linspace(0, 6, points, retstep=True)
    second = sparse.diags([1.0, -2, 1], [-1, 0, 1], (points, points)).tolil()
    # Information comes from larger s, so the first derivative looks that way.
    first = sparse.diags([-1 / 3, -1 / 2, 1, -1 / 6], [-1, 0, 1, 2], (points, points)).tolil()
    first[0, :3], first[-2:], second[-2:] = [-1.5, 2, -0.5], 0, 0
    laplacian = sparse.diags(4 * s / dim) @ second.tocsr() / step**2 + 2 * first.tocsr() / step
    spreading = sparse.block_diag([std**2 / 2 * laplacian for std in SIGMAS]).tocsc()

    def change(_: float, state: np.ndarray) -> np.ndarray:
        prey, predator = state.reshape(2, -1)
        return spreading @ state + np.r_[prey * (1 - predator), predator * (prey - 1)]

    start = np.concatenate([g(s) for g in _species(lambda s: s, np.exp)])
    end = solve_ivp(change, (0, 1), start, "BDF", jac=spreading, rtol=1e-8, atol=1e-10).y[:, -1]
    return np.asarray(end[::points])


WAVE_NOISE = 0.4


def waves(dim: int) -> tuple[hd.PIDESystem, Callable]:
    """Made to have a known solution: `a` is carried along b's gradient, and `b` feeds on a nearby.

    Also returns the values of both at t and x.
    """
    w = np.float32(np.cos(np.arange(dim)) + 0.3)
    w /= np.linalg.norm(w)

    def exact(t: float, x: tf.Tensor) -> tuple[tf.Tensor, ...]:
        phase = tf.reduce_sum(w * x, -1)
        odd, even = tf.exp(-t) * tf.sin(phase), tf.exp(-t) * tf.cos(phase)
        return 2 + odd, 1 + even / 2, odd, even

    def f_of_a(t: float, x: tf.Tensor, a: tf.Tensor, b: tf.Tensor, grad_b: tf.Tensor) -> tf.Tensor:
        true_a, true_b, odd, _ = exact(t, x)
        carried = tf.reduce_sum(w * grad_b, -1) + odd / 2
        return true_a * true_b - a * b + carried - (1 - 0.5**2 / 2) * odd

    def f_of_b(t: float, x: tf.Tensor, u: tf.Tensor, food: tf.Tensor) -> tf.Tensor:
        _, true_b, odd, even = exact(t, x)
        true_food = 2 + odd * np.exp(-(WAVE_NOISE**2) / 2)
        return (u * food - true_b * true_food) / 4 - (1 - 0.9**2 / 2) * even / 2

    food = hd.Expectation(lambda a_y: a_y, hd.NormalSampling(WAVE_NOISE, shifted=True))
    system = hd.PIDESystem(
        {
            "a": {"g": lambda x: exact(0.0, x)[0], "f": f_of_a, "sigma": 0.5},
            "b": {
                "g": lambda x: exact(0.0, x)[1],
                "f": f_of_b,
                "sigma": 0.9,
                "integral": {"food": food},
            },
        },
        x0=0.7 * w,
        tspan=(0, 1),
    )
    return system, lambda t, x: np.array(exact(float(t), np.float32(x))[:2])


START_UP, SHUT_DOWN, PRICE_NOISE = 0.15, 0.05, 0.6


def plant(price: float = 0.0, dates: int | None = None) -> hd.PIDESystem:
    """A plant that earns the price while it is on, and pays to start up and to shut down."""
    return hd.PIDESystem(
        {
            "on": {"f": lambda x: x[..., 0], "obstacle": lambda off: off - SHUT_DOWN},
            "off": {"obstacle": lambda on: on - START_UP},
        },
        g=0.2,
        sigma=PRICE_NOISE,
        x0=[price],
        tspan=(0, 2),
        terminal=True,
        exercise_times=dates and np.linspace(0, 2, dates + 1),
    )


@cache
def plant_values(price: float = 0.0, dates: int | None = None, points: int = 801) -> np.ndarray:
    """Solve by explicit finite differences, with switching after every step or on the dates."""
    x, step = np.linspace(-5, 5, points, retstep=True)
    between = int(np.ceil(6 * PRICE_NOISE**2 / step**2 / (dates or 1)))
    u, count = np.full((2, points), 0.2), between * (dates or 1)
    for n in range(1, count + 1):
        u[:, 1:-1] += PRICE_NOISE**2 * np.diff(u, 2) / step**2 / count
        u[0] += 2 * x / count
        if not dates or n % between == 0:
            u = np.maximum(u, u[::-1] - [[SHUT_DOWN], [START_UP]])
    return np.array([np.interp(price, x, item) for item in u])


def _waves_values(dim: int) -> np.ndarray:
    system, truth = waves(dim)
    return truth(1, system.problems["a"].x0)


def _case(name: str, system: Callable, values: Callable, component: str) -> Case:
    def truth() -> float:
        return float(values()[list(system().problems).index(component)])

    return Case(name, system, cache(truth), tags=("system",), component=component)


CASES = [
    _case("three_regimes", regimes, regimes_values, "calm"),
    _case("predation_10", lambda: predation(10), lambda: predation_values(10), "predator"),
    _case("predation_100", lambda: predation(100), lambda: predation_values(100), "prey"),
    _case("carried_waves", lambda: waves(3)[0], lambda: _waves_values(3), "b"),
    _case("plant_on_dates", lambda: plant(0.0, 8), lambda: plant_values(0.0, 8), "off"),
]
