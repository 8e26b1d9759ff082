"""Find the equilibrium of each population within the corrections of one approximation of u."""

from dataclasses import dataclass, replace

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._coupling.costates import fit_costates
from highdim_tf._coupling.equation import CoupledEquation
from highdim_tf._coupling.fixed_point import FixedPoint
from highdim_tf._coupling.simulation import Approximation, Noise, Paths, Simulation
from highdim_tf._runtime.job import Job

MAX_ITERATIONS = 40
# Rounding limits the residual to about this many times the machine epsilon.
ROUNDING_FACTOR = 100
# The variation of u over a population counts as at least this fraction of u.
MIN_VARIATION = 1e-3


@dataclass(frozen=True)
class Equilibrium:
    """The best iterate, and the same moved by the estimated distance to the fixed point.

    `relative_residual` is relative to the variation of u over the population. It is infinite if
    the paths diverged.
    """

    approximation: Approximation
    extrapolated: Approximation
    relative_residual: float = 0.0
    iteration_count: int = 0
    damping: float = 1.0


def find_equilibrium(job: Job, noise: Noise, start: Approximation, rtol: float) -> Equilibrium:
    """Iterate on the correction of `start` until the relative residual is within `rtol`."""
    equation, start = job.engine.equation, start.resample(noise)
    assert isinstance(equation, CoupledEquation)
    if not equation.is_population_controlled:
        return Equilibrium(start, start)
    # The constant matters only if the motion or the cost depends on u itself.
    has_constant = not equation.population or "u" in equation.source.names
    magnitudes: list[float] = []

    def compute_residual(coefficients: Array) -> Array:
        simulation = Simulation(job.engine, noise, replace(start, coefficients=coefficients))
        (paths,) = simulation.run()
        costs = paths.compute_costs()
        if not (np.isfinite(costs).all() and paths.survival.any(1).all()):
            return coefficients * np.nan
        fit = fit_costates if equation.uses_costates else _fit_residuals
        residual = fit(simulation, paths, costs - paths.records["u"])
        residual[..., 0] *= has_constant
        if not magnitudes or np.linalg.norm(residual) < iteration.norm:
            mean_weight = 0 if has_constant else 1 - MIN_VARIATION
            variation = costs - mean_weight * costs.mean(2, keepdims=True)
            magnitudes.append(float(np.linalg.norm(variation) / np.sqrt(costs.shape[2])))
        return residual

    def get_relative_residual() -> float:
        return float(iteration.norm / max(magnitudes[-1], 1e-300)) if magnitudes else np.inf

    def should_stop() -> bool:
        target = max(rtol / iteration.amplification, ROUNDING_FACTOR * np.finfo(equation.dtype).eps)
        is_exhausted = len(iteration.norms) >= MAX_ITERATIONS or job.is_out_of_time
        return bool(get_relative_residual() <= target or is_exhausted)

    iteration = FixedPoint(start.coefficients)
    iteration.iterate(compute_residual, should_stop)
    distance = iteration.amplification * iteration.residual if iteration.residual.size else 0
    return Equilibrium(
        replace(start, coefficients=iteration.point),
        replace(start, coefficients=iteration.point + distance),
        get_relative_residual(),
        len(iteration.norms),
        iteration.damping,
    )


def _fit_residuals(simulation: Simulation, paths: Paths, residuals: Array) -> Array:
    """Return the coefficients that fit `residuals`, `[node, population, particle]`."""
    approximation, records = simulation.approximation, paths.records
    basis = approximation.basis
    positions = [state[..., : basis.dim] for state in records["state"]]
    fits, martingale = np.zeros(approximation.coefficients.shape), np.zeros(residuals.shape[1:])
    for node in reversed(range(len(fits))):
        if node + 1 < len(fits):
            # The update's own martingale would otherwise return as noise in the next residual.
            gradient = basis.compute_gradient(fits[node + 1], positions[node])
            martingale = records["carry"][node] * martingale
            martingale += np.vecdot(gradient, records["shock"][node])
        targets = residuals[node] - martingale
        fits[node] = basis.fit(positions[node], targets, records["weight"][node])
    if not np.ptp(positions[0], axis=1).any():
        # A single point determines no derivative, so those of the next node replace them.
        z = (positions[0][0, 0] - basis.centre) / basis.scale
        monomials = np.r_[z, (np.outer(z, z).ravel() if basis.is_full else z**2) / 2]
        fits[0, :, 1:] = fits[1, :, 1:]
        fits[0, :, 0] -= fits[0, :, 1:] @ monomials
    elements = residuals.size * basis.feature_count
    simulation.engine.cost.add(elements=3 * elements, products=2 * elements * basis.feature_count)
    return fits
