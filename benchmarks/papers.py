"""Models from papers that the catalogue lacks, stated as the README describes.

python -m benchmarks.papers [names...] [--seeds 1] [--rtol 1e-2]

Each `define_*` function returns a problem, a function from its solution to the published quantity,
and that quantity's value from an independent method.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.integrate import quad, solve_ivp
from scipy.special import expit

import highdim_tf as hd
from benchmarks import harness
from benchmarks.densities.grid import Line

tfd = tfp.distributions
Model = tuple[Any, Callable[[Any], Any], float]


def define_kuramoto() -> Model:
    """The order parameter of noisy oscillators with normal frequencies (Sakaguchi, 1988)."""
    coupling, sigma, deviation, end_time = 2.0, 0.5, 0.5, 6.0
    problem = hd.DensityProblem(
        tfd.Normal([0.0, 0.0], [1.5, deviation]),
        drift=lambda x, pull: [x[..., 1] + coupling * pull, 0],
        sigma=[sigma, 0],
        interactions={"pull": hd.Interaction(lambda x, y: tf.sin(y[..., 0] - x[..., 0]))},
        periodic=([-np.pi, -np.inf], [np.pi, np.inf]),
        tspan=(0, end_time),
    )
    frequencies = deviation * np.linspace(-6, 6, 241)
    weights = np.exp(-((frequencies / deviation) ** 2) / 2)
    weights, orders = weights / weights.sum(), np.arange(1, 41)[:, None]

    def compute_rate(_: float, flat: np.ndarray) -> np.ndarray:
        """The rate of E[exp(i n phase) | frequency]."""
        modes = flat.reshape(len(orders), -1)
        padded = np.vstack([np.ones_like(weights), modes, np.zeros_like(weights)])
        pull = coupling / 2 * (modes[0] @ weights).real * (padded[:-2] - padded[2:])
        return (orders * ((1j * frequencies - sigma**2 / 2 * orders) * modes + pull)).ravel()

    initial = (np.exp(-((1.5 * orders) ** 2) / 2) + 0j * weights).ravel()
    final = solve_ivp(compute_rate, (0, end_time), initial, t_eval=[end_time], rtol=1e-8).y[:, 0]
    expected = (final[: len(weights)] @ weights).real
    return problem, lambda solution: solution.expectation(lambda x: tf.cos(x[..., 0])), expected


def define_neural_field() -> Model:
    """The activity beside a bump in a plane, under a Mexican-hat kernel (Amari, 1977)."""
    gains, widths, end_time = (3.0, -2.0), (0.5, 1.0), 3.0
    problem = hd.PIDEProblem(
        g=lambda x: tf.exp(-tf.reduce_sum(x**2, -1)),
        f=lambda u: -u,
        sigma=0,
        integral=[
            hd.Expectation(
                lambda u_y, gain=gain: gain * tf.sigmoid(6 * (u_y - 0.4)),
                hd.NormalSampling(width, shifted=True),
            )
            for gain, width in zip(gains, widths, strict=True)
        ],
        x0=[0.5, 0],
        tspan=(0, end_time),
    )
    count, spacing = 256, 1 / 16
    squares = np.add.outer(*[(spacing * np.fft.fftfreq(count, 1 / count)) ** 2] * 2)
    wavenumbers = np.add.outer(*[(2 * np.pi * np.fft.fftfreq(count, spacing)) ** 2] * 2)
    kernel = sum(a * np.exp(-wavenumbers * b**2 / 2) for a, b in zip(gains, widths, strict=True))

    def compute_rate(_: float, u: np.ndarray) -> np.ndarray:
        firing = expit(6 * (u.reshape(count, count) - 0.4))
        return np.fft.ifft2(kernel * np.fft.fft2(firing)).real.ravel() - u

    options = {"t_eval": [end_time], "rtol": 1e-7}
    u = solve_ivp(compute_rate, (0, end_time), np.exp(-squares).ravel(), **options).y[:, 0]
    return problem, lambda solution: solution, u[round(0.5 / spacing)]


def define_bounded_confidence() -> Model:
    """The variance of opinions that average within a radius (Wang, Li, E and Chazelle, 2017)."""
    radius, sigma, end_time = 0.2, 0.03, 20.0

    def attract(x: Any, y: Any) -> Any:
        return tf.where(tf.abs(y - x) < radius, y - x, 0)

    problem = hd.DensityProblem(
        tfd.Beta(2.0, 2.0),
        drift=lambda pull: pull,
        sigma=sigma,
        interactions={"pull": hd.Interaction(attract)},
        neumann=(0, 1),
        tspan=(0, end_time),
    )
    line = Line(0, 1, 500)
    offsets = line.x - line.x[:, None]
    kernel = offsets * np.clip(0.5 + (radius - np.abs(offsets)) / line.spacing, 0, 1) * line.spacing
    p = line.evolve(
        6 * line.x * (1 - line.x),
        lambda _, p: line.compute_transport(p, kernel @ p, sigma),
        (0, end_time),
    )
    return problem, lambda solution: solution.covariance(), line.integrate((line.x - 0.5) ** 2 * p)


def define_cell_division() -> Model:
    """The growth rate of cells that divide in half at a rate that rises with size (Perthame and
    Ryzhik, 2005)."""
    problem = hd.DensityProblem(
        tfd.LogNormal(0.0, 0.3),
        drift=1,
        sigma=0,
        growth=lambda x: x[..., 0],
        jumps=hd.Jumps(lambda x: 2 * x[..., 0], tfd.Deterministic(0.5), lambda x, z: x * z),
        tspan=(0, np.inf),
    )
    # The count N and the total size M obey N' = M and M' = N.
    return problem, lambda solution: solution.growth_rate, 1.0


def define_systemic_risk() -> Model:
    """A bank's cost in a lending game (Carmona, Fouque and Sun, 2015)."""
    reversion, incentive, running, terminal, sigma = 1.0, 1.0, 2.0, 1.0, 0.6

    def compute_cost(x: Any, control: Any, mean: Any) -> Any:
        gap, rate = (mean - x)[..., 0], control[..., 0]
        return rate**2 / 2 - incentive * rate * gap + running / 2 * gap**2

    problem = hd.PIDEProblem(
        g=lambda x, mean: terminal / 2 * (mean - x)[..., 0] ** 2,
        f=compute_cost,
        mu=lambda x, control, mean: reversion * (mean - x) + control,
        sigma=sigma,
        x0=[1.0],
        tspan=(0, 1),
        terminal=True,
        control=hd.Control(-np.inf, np.inf),
        mean_field=hd.MeanField(tfd.Normal(0.2, 0.5), {"mean": hd.Interaction(lambda y: y)}),
    )

    def compute_rate(_: float, state: np.ndarray) -> list[float]:
        curvature = state[0]
        riccati = running - incentive**2 - 2 * (reversion + incentive) * curvature - curvature**2
        return [riccati, sigma**2 / 2 * curvature]

    curvature, constant = solve_ivp(compute_rate, (0, 1), [terminal, 0], rtol=1e-9).y[:, -1]
    return problem, lambda solution: solution, curvature / 2 * 0.8**2 + constant


def define_double_exponential_jumps() -> Model:
    """A call on a price whose logarithm takes asymmetric exponential jumps (Kou, 2002)."""
    rate, sigma, intensity, rise, up, down = 0.05, 0.16, 1.0, 0.4, 10.0, 5.0

    def compute_jump_moment(z: complex) -> complex:
        return rise * up / (up - z) + (1 - rise) * down / (down + z)

    drift = rate - intensity * (compute_jump_moment(1).real - 1)
    sizes = tfd.Mixture(
        tfd.Categorical(probs=[rise, 1 - rise]),
        [tfd.Exponential(up), tfp.bijectors.Scale(-1.0)(tfd.Exponential(down))],
    )
    problem = hd.PIDEProblem(
        g=lambda x: tf.nn.relu(x[..., 0] - 98),
        f=lambda u: -rate * u,
        process=hd.GeometricBrownianMotion(drift, sigma),
        jumps=hd.Jumps(intensity, sizes, lambda x, z: x * tf.exp(z)),
        x0=[100],
        tspan=(0, 0.5),
        terminal=True,
    )

    def compute_integrand(frequency: float) -> float:
        z = 0.5 + 1j * frequency
        exponent = z * drift + sigma**2 / 2 * z * (z - 1) + intensity * (compute_jump_moment(z) - 1)
        return (np.exp(0.5 * exponent) * (100 / 98) ** z).real / (frequency**2 + 0.25)

    expected = (
        100 - 98 * np.exp(-0.5 * rate) / np.pi * quad(compute_integrand, 0, 200, limit=200)[0]
    )
    return problem, lambda solution: solution, expected


MODELS = {
    name.removeprefix("define_"): function
    for name, function in globals().copy().items()
    if name.startswith("define_")
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=MODELS)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--rtol", type=float, default=1e-2)
    settings = parser.parse_args()
    harness.start_table("Model", "Seed", "Expected", "Value", "Bound", "Converged", "Seconds")
    for name in settings.names or MODELS:
        problem, get_quantity, expected = MODELS[name]()
        for seed in range(settings.seeds):
            solution = hd.solve(problem, rtol=settings.rtol, seed=seed, verbose=False)
            quantity = get_quantity(solution)
            value, error = (float(np.squeeze(each)) for each in (quantity.value, quantity.error))
            figures = f"{expected:.5g}", f"{value:.5g}", f"{error:.2g}", solution.converged
            harness.row(name, seed, *figures, f"{solution.seconds:.1f}")


if __name__ == "__main__":
    main()
