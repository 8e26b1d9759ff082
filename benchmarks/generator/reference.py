"""Solve a `RandomEquation` by finite differences, without the library."""

from itertools import count

import numpy as np
from scipy.linalg import solve_banded
from scipy.signal import fftconvolve
from scipy.stats import norm

from benchmarks.generator.equations import RandomEquation

# An answer is accepted if two grids agree to this relative difference, and it exceeds the second.
MAX_GRID_CHANGE, MIN_VALUE = 1.5e-3, 1e-5
# Grid points per shortest length scale, and the minimum step count, on the coarser grid.
POINT_DENSITY, MIN_STEP_COUNT = 16, 400


def draw_solved_equation(index: int) -> tuple[RandomEquation, float]:
    """Return the first draw of equation `index` whose answer the grids resolve, and that answer."""
    for attempt in count():
        equation = RandomEquation.draw(index, attempt)
        with np.errstate(all="ignore"):
            coarse, fine = (solve_on_grid(equation, refinement) for refinement in (1, 2))
        if fine > MIN_VALUE and abs(fine - coarse) < MAX_GRID_CHANGE * fine:
            return equation, fine + (fine - coarse) / 3
    raise AssertionError("count() does not end")


def solve_on_grid(equation: RandomEquation, refinement: int) -> float:
    """Return u(0, 0) by an implicit-explicit second-order backward differentiation formula."""
    features, y = set(equation.features), _make_grid(equation, refinement)
    spacing, g = y[1] - y[0], equation.compute_g(y, np)
    step_count = refinement * 8 * int(max(MIN_STEP_COUNT, 20 * equation.stiffness) / 8)
    step = equation.span / step_count
    is_absorbing = "dirichlet" in features and (y[0], y[-1]) == equation.domain
    is_reflecting = "neumann" in features and (y[0], y[-1]) == equation.domain

    def get_boundary_values(points: np.ndarray) -> np.ndarray:
        has_g = "obstacle" in features or equation.variant[1] < 0.5
        return equation.compute_g(points, np) if has_g else np.full(len(points), 0.5)

    def average_shifted(u: np.ndarray, mean: float, scale: float) -> np.ndarray:
        """Return the mean of u(y + z) over the normal z, truncated to any Neumann interval."""
        half_width = int((7 * scale + abs(mean)) / spacing) + 1
        offsets = np.arange(1, half_width + 1) * spacing
        padded = np.pad(u, half_width, "constant" if is_reflecting else "edge")
        if is_absorbing:
            padded[:half_width] = get_boundary_values(y[0] - offsets[::-1])
            padded[-half_width:] = get_boundary_values(y[-1] + offsets)
        if is_reflecting:
            padded[[half_width, -half_width - 1]] /= 2
        weights = norm.pdf(np.r_[-offsets[::-1], 0, offsets], -mean, scale)
        return fftconvolve(padded, weights / weights.sum(), "valid")

    rate, *jump_law = equation.jump_law
    inside = average_shifted(np.ones_like(y), *jump_law) if is_reflecting else 1

    def compute_source(u: np.ndarray) -> np.ndarray:
        source = np.zeros_like(u)
        if "reaction" in features:
            source += equation.compute_reaction(u)
        if "potential" in features:
            source += equation.compute_potential(y, u, np)
        if "gradient_term" in features:
            source[1:-1] += equation.compute_gradient_term((u[2:] - u[:-2]) / (2 * spacing))
        if "jumps" in features:
            source += rate * (average_shifted(u, *jump_law) - inside * u)
        if "integral" in features:
            vacancy = average_shifted(1 - u, 0, equation.spread) if is_reflecting else None
            vacancy = 1 - average_shifted(u, 0, equation.spread) if vacancy is None else vacancy
            source += equation.competition * u * vacancy
        return source

    diffusion = equation.compute_sigma(y, np) ** 2 / 2 / spacing**2
    advection = equation.compute_drift(y, np) / (2 * spacing)
    below, above = diffusion - advection, diffusion + advection
    below[-1], above[0] = 2 * diffusion[-1], 2 * diffusion[0]
    generator = np.array([np.roll(above, 1), -2 * diffusion, np.roll(below, -1)])
    if is_absorbing:
        generator[[0, 1, 1, 2], [1, 0, -1, -2]] = 0
    dates = equation.exercise_times if "obstacle" in features else ()

    u, history, multiplier = g.copy(), None, np.zeros_like(g)
    for index in reversed(range(step_count)):
        source = compute_source(u)
        if history is None:
            weight, right = 1.0, u + step * source
        else:
            weight, right = 1.5, 2 * u - history[0] / 2 + step * (2 * source - history[1])
        right += step * multiplier
        if is_absorbing:
            right[[0, -1]] = weight * get_boundary_values(y[[0, -1]])
        history, matrix = (u, source), np.outer([0, weight, 0], np.ones_like(y)) - step * generator
        u = solve_banded((1, 1), matrix, right, check_finite=False)
        if dates is None:
            # Ikonen and Toivanen's splitting for the complementarity problem.
            projected = np.maximum(u - step * multiplier / weight, g)
            u, multiplier = projected, np.maximum(multiplier + weight * (g - u) / step, 0)
        elif np.isclose(index * step, dates).any():
            u, history = np.maximum(u, g), None
        if "event" in features and 8 * index == 3 * step_count:
            u, history = equation.apply_event(u), None
            u = np.maximum(u, g) if dates is None else u
    nearest = np.argsort(np.abs(y))[:4]
    return float(np.polyfit(y[nearest] / spacing, u[nearest], 3)[-1]) if np.isfinite(u).all() else 0


def _make_grid(equation: RandomEquation, refinement: int) -> np.ndarray:
    """Return evenly spaced points over the domain, or over the part of it that affects y = 0."""
    features = set(equation.features)
    free_half_width = (12 + 2 * min(equation.stiffness, 10)) * equation.length
    half_width = 30 * equation.spread if "reversion" in features else free_half_width
    half_width += equation.speed * equation.span
    low, high = equation.domain
    if min(-low, high) > half_width:
        low, high = -half_width, half_width
    shortest = min(
        equation.data_width * equation.spread, equation.length / (1 + equation.stiffness) ** 0.5
    )
    interval_count = int(np.clip(POINT_DENSITY * (high - low) / shortest, 200, 4000))
    return np.linspace(low, high, refinement * interval_count + 1)
