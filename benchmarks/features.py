"""Seconds for each feature on a small and a large equation, at rtol=1e-2 with tracing counted.

python -m benchmarks.features
"""

import io
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

import highdim_tf as hd
from benchmarks import harness

DIMS = (5, 200)


def mean_square(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.square(x), -1)


def build_plain_problem(dim: int) -> hd.PIDEProblem:
    return hd.PIDEProblem(
        g=lambda x: 1 / (1 + mean_square(x)) + 0.3 * tf.sin(x[..., 0]),
        f=lambda u: tf.sin(u),
        sigma=0.4,
        x0=np.linspace(0.1, 0.9, dim),
        tspan=(0, 0.7),
    )


def build_control_cost(power: int) -> Callable[[tf.Tensor], tf.Tensor]:
    return lambda control: tf.reduce_sum(control**power, -1)


def build_ring_system(base: hd.PIDEProblem, count: int) -> hd.PIDESystem:
    """Return a system in which each component's f names the next, so f is built from text."""
    components = {
        f"c{k}": {
            "f": eval(f"lambda u, c{(k + 1) % count}: tf.sin(u + c{(k + 1) % count}) / 2"),
            "sigma": 0.4 + k / 50,
        }
        for k in range(count)
    }
    return hd.PIDESystem(components, g=base.g, x0=base.x0, tspan=base.tspan)


def list_solves(dim: int) -> dict[str, tuple[Any, dict[str, Any]]]:
    base = build_plain_problem(dim)
    nearby = hd.Expectation(lambda u, u_y: -u * u_y, hd.NormalSampling(0.2, shifted=True))
    limits = hd.Control([-1] * dim, 1)
    option = {"g": lambda x: tf.nn.relu(tf.reduce_mean(x, -1) - 0.5), "f": lambda u: -0.05 * u}
    ones = np.ones(dim, "f")
    changes: dict[str, dict[str, Any]] = {
        "plain": {},
        "linear": {"f": None},
        "region": {"x0_sample": hd.UniformSampling(0, 1)},
        "Neumann": {"neumann": (0, 1)},
        "Neumann with drift": {"neumann": (0, 1), "mu": 0.3},
        "functions of t": {"f": lambda t, u: tf.cos(t) * tf.sin(u), "sigma": lambda t: 0.3 + t / 4},
        "non-local": {"integral": nearby},
        "gradient term": {"f": lambda grad_u: -tf.reduce_sum(tf.square(grad_u), -1)},
        "control": {"mu": lambda control: control, "f": build_control_cost(2), "control": limits},
        "searched control": {
            "mu": lambda control: control,
            "f": build_control_cost(4),
            "control": limits,
        },
        "control in sigma": {
            "sigma": lambda control: control,
            "control": hd.Control(0.3, 0.5),
        },
        "full sigma": {"sigma": 0.4 * np.linalg.cholesky(0.3 + 0.7 * np.eye(dim))},
        "square-root noise": {
            "mu": lambda x: 0.5 - x,
            "sigma": lambda x: 0.4 * tf.sqrt(tf.nn.relu(x)),
        },
        "stopping": {"f": lambda u: -0.2 * u, "obstacle": base.g, "exercise_times": [0.2, 0.5]},
        "American stopping": {"f": lambda u: -0.2 * u, "obstacle": base.g},
        "option": option,
        "option with stochastic volatility": option
        | {"mu": lambda x: 0.5 - x, "sigma": lambda x: tf.sqrt(tf.nn.relu(x[..., :1])) * ones},
        "parameters": {"f": lambda u, a: a * tf.sin(u), "parameters": {"a": (0.5, 1.5)}},
        "jumps": {"jumps": hd.Jumps(1, tfp.distributions.Normal(0.0, 0.2))},
        "Dirichlet box": {"dirichlet": hd.Dirichlet(hd.Box(-1, 2), 0.5)},
        "Dirichlet ball": {"dirichlet": hd.Dirichlet(hd.Ball(0.5, 0.45 * dim**0.5), 0.5)},
        "stationary": {
            "f": lambda u: tf.sin(u),
            "dirichlet": hd.Dirichlet(hd.Ball(0.5, 0.45 * dim**0.5), 0.5),
            "tspan": (0, np.inf),
        },
        "events": {"events": [hd.Event([0.2, 0.5], lambda x: 0.9 * x, lambda u: u + 0.1)]},
    }
    network = keras.Sequential([keras.layers.Dense(50, "tanh"), keras.layers.Dense(1)])
    options: dict[str, dict[str, Any]] = {
        "DeepBSDE": {"solver": hd.DeepBSDE()},
        "MultilevelPicard": {"solver": hd.MultilevelPicard()},
        "own network": {"solver": hd.DeepSplitting(network)},
        "float64": {"dtype": "float64"},
        "OneDeviceStrategy": {"strategy": tf.distribute.OneDeviceStrategy("CPU:0")},
        "MirroredStrategy": {"strategy": tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])},
    }
    problems: dict[str, Any] = {name: base.replace(**change) for name, change in changes.items()}
    problems |= {f"system of {count}": build_ring_system(base, count) for count in (1, 2, 10)}
    return {name: (problem, {}) for name, problem in problems.items()} | {
        name: (base, item) for name, item in options.items()
    }


def measure_min_seconds(function: Callable[[], object]) -> float:
    function()
    return min(timeit.repeat(function, number=1, repeat=30))


def measure_uses(solution: hd.PIDESolution, dim: int, directory: Path) -> dict[str, float]:
    x = (
        build_plain_problem(dim).x0 + 0.1 * np.random.default_rng(0).normal(size=(100_000, dim))
    ).astype("f")
    problem = build_plain_problem(dim)
    seconds = {
        "gradient_error": harness.timed(getattr, solution, "gradient_error")[1],
        "surface_error": harness.timed(getattr, solution, "surface_error")[1],
        "estimate of the gradient, to 3%": harness.timed(
            hd.estimate, problem, solution, "gradient", rtol=3e-2, seed=0
        )[1],
        "simulate": harness.timed(hd.simulate, problem, solution, seed=0)[1],
        "save": harness.timed(solution.save, directory / "saved")[1],
        "load": harness.timed(hd.load, directory / "saved")[1],
        "export": harness.timed(solution.export, directory / "model")[1],
        "plot": harness.timed(lambda: solution.plot().figure.savefig(io.BytesIO()))[1],
        "2-d slice": harness.timed(
            lambda: solution.plot_slice((0, 1)).figure.savefig(io.BytesIO())
        )[1],
    }
    network, points, t = solution.networks[-1], tf.constant(x), tf.constant(0.3)
    bare, model = tf.function(network), tf.saved_model.load(directory / "model")

    @tf.function
    def bare_with_gradient(points: tf.Tensor) -> list[tf.Tensor]:
        u = network(points)
        return [u, *tf.gradients(u, points)]

    calls = {
        "u, one point": lambda: solution(0.3, x[0]),
        "u, an array of 100,000 points": lambda: solution(0.3, x),
        "the bare network on that array": lambda: bare(x),
        "u, a tensor of 100,000 points": lambda: solution(0.3, points),
        "the bare network on that tensor": lambda: bare(points),
        "export: u and gradient, 100,000 points": lambda: model.signatures["serving_default"](
            t=t, x=points
        ),
        "the bare network and its gradient on those": lambda: bare_with_gradient(points),
    }
    return seconds | {name: measure_min_seconds(call) for name, call in calls.items()}


def measure_features(dim: int) -> dict[str, float]:
    devices = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
    # TensorFlow's start-up would otherwise be charged to the first row alone.
    hd.solve(hd.problems.sine_gordon(10), rtol=0.1)
    solutions = {
        name: hd.solve(problem, rtol=1e-2, seed=0, **options)
        for name, (problem, options) in list_solves(dim).items()
    }
    seconds = {name: s.seconds if s.converged else np.nan for name, s in solutions.items()}
    with tempfile.TemporaryDirectory() as directory:
        return seconds | measure_uses(solutions["plain"], dim, Path(directory))


def main() -> None:
    columns = [harness.in_fresh_process(measure_features, dim) for dim in DIMS]
    harness.start_table("Feature", *(f"d = {dim}, s" for dim in DIMS))
    for name in columns[0]:
        harness.row(name, *(f"{column[name]:.3g}" for column in columns))


if __name__ == "__main__":
    main()
