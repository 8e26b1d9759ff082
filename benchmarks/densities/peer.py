"""Compare the time and error of `solve` with plain weighted particles in NumPy.

python -m benchmarks.densities.peer [names...] [--seeds 2]

The peer has no error bound, and gets several settings. Both call the same coefficient functions.
Only the first seed of `solve` pays for tracing. The error is the RMS over seeds of the norm of the
relative errors of the mass, the mean (in standard deviations) and a third of the covariance.
"""

import argparse
import inspect
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import highdim_tf as hd
from benchmarks import harness
from benchmarks.densities.__main__ import MODELS
from benchmarks.densities.grid import Reference

NAMES = "granular_wells", "bistable_filter", "valley"
# Pairs of particle count and step count, and the tolerances of `solve`.
PEER_SETTINGS, RTOLS = ((2**15, 32), (2**17, 32), (2**17, 64)), (2e-2, 1e-2)

type Moments = tuple[Any, np.ndarray, np.ndarray]


def evaluate_coefficient(function: Any, **arguments: np.ndarray) -> Any:
    if not callable(function):
        return np.float32(0 if function is None else function)
    names = inspect.signature(function).parameters
    return function(**{name: tf.constant(arguments[name]) for name in names}).numpy()


def simulate_peer(
    problem: hd.DensityProblem, particle_count: int, step_count: int, seed: int
) -> Moments:
    """Run Heun's rule with systematic resampling. Kernels may name y alone."""
    rng, h = np.random.default_rng(seed), problem.tspan[1] / step_count
    x = problem.initial.sample(particle_count, seed=(0, seed)).numpy()
    weights = np.full(particle_count, problem.mass / particle_count, np.float32)

    def compute_rates(x: np.ndarray, weights: np.ndarray) -> list[Any]:
        values = {}
        for name, each in (problem.interactions or {}).items():
            kernel = evaluate_coefficient(each.kernel, y=x)
            total = weights @ kernel if kernel.ndim else kernel * weights.sum()
            values[name] = total / weights.sum() if each.normalize else total
        return [evaluate_coefficient(f, x=x, **values) for f in (problem.drift, problem.growth)]

    for index in range(1, step_count + 1):
        drift, growth = compute_rates(x, weights)
        x = x + h * drift + np.float32(problem.sigma * h**0.5) * rng.standard_normal(x.shape, "f")
        end_drift, end_growth = compute_rates(x, weights * np.exp(h * growth))
        x += h / 2 * (end_drift - drift)
        weights *= np.exp(h / 2 * (growth + end_growth))
        if data := problem.observations:
            for value in np.float32(data.values[np.isclose(data.times, index * h)]):
                weights *= np.exp(evaluate_coefficient(data.log_likelihood, x=x, observation=value))
        if index < step_count and (weights / weights.mean()).var() > 0.3:
            cumulative = np.cumsum(weights, dtype=float)
            targets = (np.arange(particle_count) + rng.random()) / particle_count * cumulative[-1]
            x, weights[:] = x[np.searchsorted(cumulative, targets)], weights.mean()
    return weights.sum(dtype=float), np.average(x, 0, weights), np.cov(x.T, aweights=weights)


def solve_moments(problem: hd.DensityProblem, rtol: float, seed: int) -> Moments:
    solution = hd.solve(problem, rtol=rtol, seed=seed, verbose=False)
    return solution.mass().value, solution.mean().value, solution.covariance().value


def measure_method(
    method: Callable[[int], Moments], reference: Reference, seed_count: int
) -> tuple[float, float, float]:
    """Return the seconds of the first seed and of the last, and the error."""
    seconds, squares = [], []
    for seed in range(seed_count):
        start_time = time.perf_counter()
        mass, mean, covariance = method(seed)
        seconds.append(time.perf_counter() - start_time)
        squares.append(
            (mass / reference.mass - 1) ** 2
            + np.sum((mean - reference.mean) ** 2) / np.trace(reference.covariance)
            + np.sum((covariance - reference.covariance) ** 2) / np.sum(reference.covariance**2) / 9
        )
    return seconds[0], seconds[-1], np.sqrt(np.mean(squares))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=NAMES)
    parser.add_argument("--seeds", type=int, default=2)
    settings = parser.parse_args()
    warnings.simplefilter("ignore")
    harness.start_table("Model", "Method", "First seconds", "Last seconds", "Error")
    for name in settings.names or NAMES:
        problem, reference = MODELS[name]()
        methods = {f"solve, rtol={r:g}": partial(solve_moments, problem, r) for r in RTOLS}
        for count, step_count in PEER_SETTINGS:
            label = f"peer, {count:,} particles, {step_count} steps"
            methods[label] = partial(simulate_peer, problem, count, step_count)
        for label, method in methods.items():
            figures = measure_method(method, reference, settings.seeds)
            harness.row(name, label, *(f"{each:.3g}" for each in figures))


if __name__ == "__main__":
    main()
