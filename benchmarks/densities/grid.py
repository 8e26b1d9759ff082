"""Finite volumes for a density on a line, and products of such densities along rotated axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.integrate import solve_ivp
from scipy.interpolate import make_interp_spline


@dataclass(frozen=True)
class Reference:
    """The exact results at the end of the span. `mass` is None if it has no finite limit."""

    mass: float | None
    mean: np.ndarray
    covariance: np.ndarray
    compute_log_density: Callable[[np.ndarray], np.ndarray]
    growth_rate: float | None = None


class Line:
    """Cells on (low, high), whose ends reflect."""

    def __init__(self, low: float, high: float, cell_count: int = 400) -> None:
        self.spacing = (high - low) / cell_count
        self.x = low + self.spacing * (np.arange(cell_count) + 0.5)

    def create_normal(self, mean: float, deviation: float) -> np.ndarray:
        return np.exp(-(((self.x - mean) / deviation) ** 2) / 2) / deviation / np.sqrt(2 * np.pi)

    def integrate(self, values: np.ndarray) -> Any:
        return values.sum(-1) * self.spacing

    def compute_transport(self, p: np.ndarray, drift: Any, sigma: Any) -> np.ndarray:
        """Return -(drift p)' + (sigma**2 p)'' / 2."""
        advected = drift * p
        flux = (advected[1:] + advected[:-1] - np.diff(sigma**2 * p) / self.spacing) / 2
        return -np.diff(flux, prepend=0, append=0) / self.spacing

    def create_generator(self, drift: Any, sigma: Any) -> np.ndarray:
        """Return the matrix of `compute_transport`."""
        return np.transpose([self.compute_transport(p, drift, sigma) for p in np.eye(len(self.x))])

    def evolve(self, p: np.ndarray, compute_rate: Callable, span: Sequence[float]) -> np.ndarray:
        options = {"t_eval": span[1:], "rtol": 1e-7, "atol": 1e-16}
        return solve_ivp(compute_rate, span, p, **options).y[:, 0]


def create_rotation(dim: int) -> np.ndarray:
    """Return an orthogonal matrix whose columns are the hidden axes."""
    return np.linalg.qr(np.random.default_rng(dim).normal(size=(dim, dim)))[0]


def multiply_factors(
    lines: Line | list[Line], factors: Sequence[np.ndarray], rotation: np.ndarray | None = None
) -> Reference:
    """Return the reference for the product of densities along the columns of `rotation`."""
    axes = np.eye(len(factors)) if rotation is None else rotation
    lines = lines if isinstance(lines, list) else [lines] * len(factors)
    pairs = list(zip(lines, factors, strict=True))
    moments = [line.integrate(p * line.x ** np.arange(3)[:, None]) for line, p in pairs]
    masses, means, squares = np.transpose(moments)
    means, variances = means / masses, squares / masses - (means / masses) ** 2
    splines = [make_interp_spline(line.x, p, k=3) for line, p in pairs]

    def compute_log_density(x: np.ndarray) -> np.ndarray:
        return sum(np.log(spline(z)) for spline, z in zip(splines, (x @ axes).T, strict=True))

    return Reference(masses.prod(), axes @ means, axes * variances @ axes.T, compute_log_density)
