"""A baseline: deep splitting with fixed random features and one least-squares fit per step.

Our own NumPy version of the method of Neufeld, Schmocker and Wu. It keeps their explicit
first-order step, and gives the method a constant feature, standardised inputs and float32
arithmetic. Paths are drawn backwards as Brownian bridges, so only one time slice is in memory and
the features are evaluated once per step.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]

# With fewer, the tuning overfits its settings to the seeds.
SEEDS = range(20)
WIDTHS = (2, 8, 32, 128, 512)


@dataclass(frozen=True)
class Equation:
    """g takes the Brownian motion at the horizon, scaled to unit variance."""

    horizon: float
    g: Callable[[Array], Array]
    f: Callable[[Array], Array]


@dataclass(frozen=True)
class Trial:
    """A setting, its relative errors over the seeds, and the median seconds per solve."""

    steps: int
    paths: int
    width: int
    rms: float
    bias: float
    seconds: float


def _rational_bump(z: Array) -> Array:
    """1 / (2 + 0.4 |x|^2), where each coordinate of x has variance 2 T = 0.6."""
    return 1 / (2 + 0.4 * 0.6 * np.einsum("ij,ij->i", z, z))


EQUATIONS = {
    "semilinear_heat": Equation(0.3, _rational_bump, lambda u: (1 - u * u) / (1 + u * u)),
    "allen_cahn": Equation(0.3, _rational_bump, lambda u: u - u * u * u),
    "default_risk": Equation(
        1.0,
        lambda z: 100 * np.exp(0.2 * z.min(axis=1)),  # the drift cancels volatility^2 / 2
        lambda u: -((0.02 + 0.18 * np.clip((70 - u) / 20, 0, 1)) / 3 + 0.02) * u,
    ),
}


def solve(case: str, dim: int, steps: int, paths: int, width: int, seed: int) -> float:
    """Return the value of the catalogue problem `case` at its default horizon."""
    equation, rng = EQUATIONS[case], np.random.Generator(np.random.SFC64(seed))
    dt = equation.horizon / steps
    weights = rng.standard_normal((dim, width), np.float32) / math.sqrt(dim)
    biases = rng.standard_normal(width, np.float32)
    z = rng.standard_normal((paths, dim), np.float32)
    noise, features = np.empty_like(z), np.empty((paths, width), np.float32)
    u = equation.g(z)
    for step in range(steps - 1, 0, -1):
        rng.standard_normal(dtype=np.float32, out=noise)
        noise *= math.sqrt(1 / (step + 1))
        z *= math.sqrt(step / (step + 1))
        z += noise
        np.matmul(z, weights, out=features)
        features += biases
        u = _fit_least_squares(np.tanh(features, out=features), u + dt * equation.f(u))
    return float(np.mean(u + dt * equation.f(u), dtype=np.float64))


def tune(
    case: str, dim: int, truth: float, target_rms: float, max_seconds: float = 10.0
) -> Trial | None:
    """The fastest setting found whose RMS relative error over the seeds is below the target.

    For each width, it doubles the steps while bias dominates and the paths while noise does,
    then trims both. A setting is dropped as soon as one solve takes longer than `max_seconds` or
    clearly longer than the best so far. Returns None if no setting meets the target.
    """
    passed: list[Trial] = []

    def run_trial(steps: int, paths: int, width: int) -> Trial | None:
        limit = min([max_seconds, *(2 * trial.seconds for trial in passed)])
        errors, seconds = [], []
        for seed in SEEDS:
            start_time = time.perf_counter()
            errors.append(solve(case, dim, steps, paths, width, seed) / truth - 1)
            seconds.append(time.perf_counter() - start_time)
            if min(seconds) > limit:
                return None
            if len(errors) >= 5 and np.sum(np.square(errors)) > len(SEEDS) * target_rms**2:
                break
        rms, bias = math.sqrt(np.mean(np.square(errors))), float(np.mean(errors))
        trial = Trial(steps, paths, width, rms, bias, float(np.median(seconds)))
        if rms < target_rms:
            passed.append(trial)
        return trial

    for width in WIDTHS:
        trial = run_trial(1, max(64, 4 * width), width)
        while trial and trial.rms >= target_rms:
            if 2 * trial.bias**2 > trial.rms**2:
                trial = run_trial(2 * trial.steps, trial.paths, width)
            else:
                trial = run_trial(trial.steps, 2 * trial.paths, width)
        for step_factor, path_factor in ((0.75, 1), (1, 0.75)):
            while trial:
                steps, paths = int(trial.steps * step_factor), int(trial.paths * path_factor)
                trimmed = run_trial(steps, paths, width) if steps and paths > width else None
                if trimmed is None or trimmed.rms >= target_rms:
                    break
                trial = trimmed
    return min(passed, key=lambda trial: trial.seconds, default=None)


def _fit_least_squares(features: Array, target: Array) -> Array:
    """Return the least-squares prediction. Centring both sides is a stable constant feature."""
    paths, width = features.shape
    features -= np.full(paths, 1 / paths, np.float32) @ features
    mean = float(np.mean(target, dtype=np.float64))
    gram = (features.T @ features).astype(np.float64)
    gram += 1e-6 * np.trace(gram) / width * np.eye(width)
    coefficients = np.linalg.solve(gram, (target - mean) @ features)
    return mean + features @ coefficients.astype(np.float32)
