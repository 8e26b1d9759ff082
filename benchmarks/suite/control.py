"""Control problems as they are written on paper, with answers found without the library."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import tensorflow as tf
from scipy.integrate import solve_ivp

import highdim_tf as hd
from benchmarks.suite.case import Case
from benchmarks.suite.classical import riccati

NOISE = 0.5


def total(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(x, -1)


def regulator(
    dim: int, by_hand: bool = False
) -> tuple[hd.PIDEProblem, np.ndarray, float, np.ndarray]:
    """Dense matrices and half as many controls as states. u is x.Px + c, and the policy is Kx.

    Returns the problem, P, c and K. `by_hand` states it with the minimum worked out.
    """
    rng = np.random.default_rng(0)
    drift, push, running, final = (
        rng.normal(0, dim**-0.5, (dim, k)) for k in (dim, dim // 2, dim, dim)
    )
    drift = drift / 2 - 0.2 * np.eye(dim)
    a, b, q, r = (np.float32(item) for item in (drift.T, push.T, running, final))
    problem = hd.PIDEProblem(
        g=lambda x: total((x @ r) ** 2),
        f=lambda x, control: total((x @ q) ** 2) + total(control**2),
        mu=lambda x, control: x @ a + control @ b,
        sigma=NOISE,
        x0=rng.normal(0, 0.5, dim),
        tspan=(0, 1),
        terminal=True,
        control=hd.Control([-np.inf] * (dim // 2), np.inf),
    )
    if by_hand:
        problem = problem.replace(
            f=lambda x, grad_u: total((x @ q) ** 2) - total((grad_u @ b.T) ** 2) / 4,
            mu=lambda x: x @ a,
            control=None,
        )
    square, constant = riccati(drift, push, running @ running.T, final @ final.T, NOISE, 1)
    return problem, square, constant, -push.T @ square


def regulator_value(dim: int) -> float:
    problem, square, constant, _ = regulator(dim)
    return float(problem.x0 @ square @ problem.x0 + constant)


def well(x: tf.Tensor) -> tf.Tensor:
    return 1 - tf.exp(-(x**2))


def fleet(dim: int, cost: Callable[[tf.Tensor], tf.Tensor], limit: float) -> hd.PIDEProblem:
    """Agents that each steer toward 0, at a speed of at most `limit`."""
    return hd.PIDEProblem(
        g=lambda x: total(well(x)),
        f=lambda control: total(cost(control)),
        mu=lambda control: control,
        sigma=NOISE,
        x0=[0.8] * dim,
        tspan=(0, 1),
        terminal=True,
        control=hd.Control([-limit] * dim, limit),
    )


def one_agent(hamiltonian: Callable[[np.ndarray], np.ndarray], jumps: float = 0) -> np.ndarray:
    """u at t = 0 on `GRID`, by central differences. A jump, at that rate, moves x by 0.5."""
    step = GRID[1] - GRID[0]
    count = int(2 * NOISE**2 / step**2)
    u, shift = 1 - np.exp(-(GRID**2)), round(0.5 / step)

    def change(u: np.ndarray) -> np.ndarray:
        wide = np.pad(u, (1, shift), "edge")
        before, after = wide[: len(u)], wide[2 : len(u) + 2]
        spreading = NOISE**2 / 2 * (before - 2 * u + after) / step**2
        return (
            spreading + hamiltonian((after - before) / (2 * step)) + jumps * (wide[-len(u) :] - u)
        )

    for _ in range(count):
        u = u + change(u + change(u) / (2 * count)) / count
    return u


GRID = np.linspace(-6, 6, 1201)
# The cost of a speed, its limit, and the least of cost + speed * p.
FLEETS = {
    "limited": (lambda a: a**2 / 2, 0.3, lambda p: (a := (-p).clip(-0.3, 0.3)) * (p + a / 2)),
    "bang_bang": (lambda a: 0 * a, 0.3, lambda p: -0.3 * np.abs(p)),
    "quartic": (lambda a: a**4, np.inf, lambda p: -0.75 * np.abs(p) * np.cbrt(np.abs(p) / 4)),
}


def fleet_value(name: str, dim: int) -> float:
    return dim * float(np.interp(0.8, GRID, one_agent(FLEETS[name][2])))


def quickest_way_out() -> hd.PIDEProblem:
    """u'' / 2 - |u'| + 1 = 0 between absorbing ends."""
    return hd.PIDEProblem(
        g=None,
        f=1,
        mu=lambda control: control,
        sigma=1,
        x0=[0.2],
        tspan=(0, np.inf),
        dirichlet=hd.Dirichlet(hd.Box(-1, 1)),
        control=hd.Control(-1, 1),
    )


def pendulums(count: int, angle: float, horizon: float, by_hand: bool = False) -> hd.PIDEProblem:
    """A chain of inverted pendulums with torques of at most 2."""
    springs = np.eye(count, k=1) + np.eye(count, k=-1)
    springs = np.float32(springs - np.diag(springs.sum(1))) / 2

    def mu(x: tf.Tensor, control: tf.Tensor) -> tf.Tensor:
        angles, speeds = x[..., :count], x[..., count:]
        return tf.concat([speeds, tf.sin(angles) + angles @ springs - 0.1 * speeds + control], -1)

    def cost(x: tf.Tensor, weight: float) -> tf.Tensor:
        return total(2 * (1 - tf.cos(x[..., :count])) + weight * x[..., count:] ** 2)

    def compute_hamiltonian(x: tf.Tensor, grad_u: tf.Tensor) -> tf.Tensor:
        torque = tf.clip_by_value(-grad_u[..., count:], -2, 2)
        return cost(x, 0.1) + total(torque * (torque / 2 + grad_u[..., count:]))

    problem = hd.PIDEProblem(
        g=lambda x: cost(x, 0.5),
        f=lambda x, control: cost(x, 0.1) + total(control**2) / 2,
        mu=mu,
        sigma=np.repeat([0, 0.3], count),
        x0=np.repeat([angle, 0], count),
        tspan=(0, horizon),
        terminal=True,
        control=hd.Control([-2] * count, 2),
    )
    return (
        problem.replace(f=compute_hamiltonian, mu=lambda x: mu(x, 0), control=None)
        if by_hand
        else problem
    )


VOLATILITIES, INTEREST = (0.15, 0.25), 0.1
# Calls to hold by strike, the years to expiry, and whether the highest price is wanted.
OPTIONS = {
    "butterfly": ({90: 1, 100: -2, 110: 1}, 0.25, False),
    "call_spread": ({100: 1, 110: -1}, 0.5, True),
}


def uncertain_volatility(name: str, dim: int) -> hd.PIDEProblem:
    """An option on the geometric mean of independent assets, each with its own volatility."""
    calls, years, is_highest = OPTIONS[name]

    def g(x: tf.Tensor) -> tf.Tensor:
        mean = tf.exp(tf.reduce_mean(tf.math.log(x), -1))
        return sum(count * tf.nn.relu(mean - strike) for strike, count in calls.items())

    return hd.PIDEProblem(
        g=g,
        f=lambda u: -INTEREST * u,
        mu=lambda x: INTEREST * x,
        sigma=lambda x, control: control * x,
        x0=[100] * dim,
        tspan=(0, years),
        terminal=True,
        control=hd.Control([VOLATILITIES[0]] * dim, VOLATILITIES[1], maximize=is_highest),
    )


def uncertain_price(name: str, dim: int) -> float:
    """Finite differences in the mean's logarithm, which only the mean variance moves."""
    calls, years, is_highest = OPTIONS[name]

    def price(points: int) -> float:
        half_width = INTEREST * years + 6 * VOLATILITIES[1] * np.sqrt(years / dim)
        z, step = np.linspace(-half_width, half_width, points + 1, retstep=True)
        # Averages over the cells keep the order wherever the strikes fall.
        cells = 100 * np.exp(z[:, None] + step * np.linspace(-0.495, 0.495, 100))
        u = sum(count * (cells - strike).clip(0).mean(1) for strike, count in calls.items())
        steps = int(2 * years * VOLATILITIES[1] ** 2 / dim / step**2)
        for _ in range(steps):
            gradient, curvature = (u[2:] - u[:-2]) / (2 * step), np.diff(u, 2) / step**2
            exposure = (curvature / dim - gradient) / 2
            variance = np.where((exposure > 0) == is_highest, *np.square(VOLATILITIES[::-1]))
            u[1:-1] += years / steps * (variance * exposure + INTEREST * gradient)
        return float(np.exp(-INTEREST * years) * u[points // 2])

    return (4 * price(800) - price(400)) / 3


SAFE_RATE, AVERSION = 0.02, 3.0


def merton(assets: int) -> tuple[hd.PIDEProblem, float, np.ndarray]:
    """Return Merton's portfolio problem for power utility, with u and the optimal weights."""
    order = np.arange(assets)
    volatility = np.linspace(0.15, 0.35, assets)
    covariance = np.outer(volatility, volatility) * 0.5 ** np.abs(order[:, None] - order)
    premium = volatility * (0.25 + 0.05 * np.cos(order))
    loadings, excess = np.float32(np.linalg.cholesky(covariance)), np.float32(premium)
    problem = hd.PIDEProblem(
        g=lambda x: x[..., 0] ** (1 - AVERSION) / (1 - AVERSION),
        mu=lambda x, control: x * (SAFE_RATE + total(control * excess)[..., None]),
        sigma=lambda x, control: (x * (control @ loadings))[..., None, :],
        x0=[1],
        tspan=(0, 1),
        terminal=True,
        control=hd.Control([-np.inf] * assets, np.inf, maximize=True),
    )
    shares = np.linalg.solve(covariance, premium) / AVERSION
    growth = SAFE_RATE + premium @ shares / 2
    return problem, float(np.exp((1 - AVERSION) * growth) / (1 - AVERSION)), shares


# By asset: the price of risk per unit of its factor, and that factor's mean, noise and reversion.
FACTORS = np.array(
    [
        [1.5, 1.1, 2.0, 0.8, 0.5, 1.7, 0.9, 1.0, 0.9],
        [0.1, 0.2, 0.3, 0.4, 0.25, 0.15, 0.18, 0.08, 0.91],
        [0.2, 0.15, 0.11, 0.12, 0.13, 0.1, 0.14, 0.11, 0.15],
        [1.0, 0.8, 1.1, 1.3, 0.95, 0.99, 1.02, 1.06, 1.6],
    ]
)
RISK_AVERSION = 0.5


def stochastic_volatility(assets: int, leverage: float = 0.0) -> hd.PIDEProblem:
    """Exponential utility, with an Ornstein-Uhlenbeck factor v behind each asset's volatility.

    After Pham, Warin and Germain. x is the wealth and then the factors, and the control is the
    amount in each asset times its volatility. `leverage` correlates an asset with its factor.
    """
    price, mean, noise, reversion = np.float32(FACTORS[:, :assets])
    of_factors = np.float32(np.kron([leverage, np.sqrt(1 - leverage**2)], np.diag(noise)))

    def mu(x: tf.Tensor, control: tf.Tensor) -> tf.Tensor:
        v = x[..., 1:]
        return tf.concat([total(control * price * v)[..., None], reversion * (mean - v)], -1)

    def sigma(control: tf.Tensor) -> tf.Tensor:
        of_wealth = tf.concat([control, tf.zeros_like(control)], -1)[..., None, :]
        return tf.concat([of_wealth, of_factors + 0 * of_wealth], -2)

    return hd.PIDEProblem(
        g=lambda x: -tf.exp(-RISK_AVERSION * x[..., 0]),
        mu=mu,
        sigma=sigma,
        x0=[1, *mean],
        tspan=(0, 1),
        terminal=True,
        control=hd.Control([-np.inf] * assets, np.inf, maximize=True),
    )


def stochastic_volatility_value(assets: int, leverage: float = 0.0) -> float:
    """u = -exp(-CAUTION x - the sum of a v^2 / 2 + b v + c), with Riccati equations for a, b, c."""
    price, mean, noise, reversion = FACTORS[:, :assets]
    pull, uncontrolled = reversion + leverage * noise * price, noise**2 * (1 - leverage**2)

    def change(_: float, state: np.ndarray) -> np.ndarray:
        a, b, _c = state.reshape(3, -1)
        return np.r_[
            price**2 - 2 * pull * a - uncontrolled * a**2,
            reversion * mean * a - pull * b - uncontrolled * a * b,
            reversion * mean * b + noise**2 * a / 2 - uncontrolled * b**2 / 2,
        ]

    end = solve_ivp(change, (0, 1), np.zeros(3 * assets), rtol=1e-10, atol=1e-12).y[:, -1]
    a, b, c = end.reshape(3, -1)
    return float(-np.exp(-RISK_AVERSION - np.sum(a * mean**2 / 2 + b * mean + c)))


CASES = [
    *(
        Case(
            f"uncertain_{name}",
            partial(uncertain_volatility, name, dim),
            cache(partial(uncertain_price, name, dim)),
        )
        for name, dim in (("butterfly", 1), ("call_spread", 10))
    ),
    Case("merton", lambda: merton(10)[0], lambda: merton(10)[1]),
    Case(
        "stochastic_volatility",
        partial(stochastic_volatility, 9),
        cache(partial(stochastic_volatility_value, 9)),
    ),
    Case("quickest_way_out", quickest_way_out, lambda: 0.8 - (np.exp(-0.4) - np.exp(-2)) / 2),
    Case("steered_regulator", lambda: regulator(6)[0], cache(partial(regulator_value, 6))),
    *(
        Case(f"{name}_fleet", partial(fleet, 3, cost, limit), cache(partial(fleet_value, name, 3)))
        for name, (cost, limit, _) in FLEETS.items()
    ),
]
