"""Compare a solution's gradient and surface with the reference, and with its error bounds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import highdim_tf as hd
from benchmarks.harness import relative
from benchmarks.suite.case import Truth

# Fractions of the span from x0, at which u is checked on this many paths.
FRACTIONS, PATHS = (0.02, 0.15, 0.5, 0.85, 0.98), 300


@dataclass(frozen=True)
class SurfaceErrors:
    # The fraction of the entries of the true gradient at x0 that are inside `gradient_error`.
    inside: float
    # Each pair is a relative error and its bound: of that gradient, and of the worst surfaces.
    at_x0: tuple[float, float]
    u: tuple[float, float]
    gradient: tuple[float, float]


def measure_surface_errors(problem: hd.PIDEProblem, solution: Any, truth: Truth) -> SurfaceErrors:
    (start, end), span = problem.tspan[:: 1 if problem.terminal else -1], np.ptp(problem.tspan)
    gradient = truth(np.array([problem.x0], float), span)[1][0]
    deviation, error_bound = solution.gradient(start) - gradient, solution.gradient_error
    paths, errors = hd.simulate(problem, solution, paths=PATHS, seed=1), []
    order = np.argsort(np.abs(paths.ts - start))
    elapsed, x = np.abs(paths.ts[order] - start) / span, paths.x[:, order]
    for fraction in FRACTIONS:
        # Paths are recorded at the nodes. Linear interpolation between them is accurate enough.
        n = np.searchsorted(elapsed, fraction)
        weight = (fraction - elapsed[n - 1]) / (elapsed[n] - elapsed[n - 1])
        t, points = start + fraction * (end - start), (1 - weight) * x[:, n - 1] + weight * x[:, n]
        points = points[solution.covers(t, points)].astype(float)
        u, gradients = truth(points, (1 - fraction) * span)
        deviations = solution(t, points) - u, solution.gradient(t, points) - gradients
        errors.append(list(map(relative, deviations, (u, gradients), strict=True)))
    worst, bounds = np.max(errors, 0).tolist(), solution.surface_error
    return SurfaceErrors(
        float(np.mean(np.abs(deviation) <= error_bound)),
        (relative(deviation, gradient), relative(error_bound, gradient)),
        (worst[0], bounds.u),
        (worst[1], bounds.gradient),
    )
