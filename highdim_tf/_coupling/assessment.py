"""Measure how the value at x0 changes from a frozen field to the equilibrium's."""

from dataclasses import dataclass

import numpy as np

from highdim_tf._core.accuracy import ErrorParts
from highdim_tf._core.traced import Traced
from highdim_tf._coupling.equation import CoupledEquation
from highdim_tf._coupling.equilibrium import Equilibrium, find_equilibrium
from highdim_tf._coupling.simulation import (
    POPULATION_COUNT,
    Approximation,
    Noise,
    Paths,
    Simulation,
)
from highdim_tf._runtime.job import Job

# The 97.5% quantile of Student's t for `POPULATION_COUNT` samples, with a margin for stopping.
CONFIDENCE_FACTOR = 2.6
# The change is a first-order estimate that relies on the model beyond its quadratic correction.
# This fraction of it counts as error.
CHANGE_FRACTION = 0.5


@dataclass(frozen=True)
class Assessment:
    """The `change` of the value, and the components of its error.

    Attributes:
        sampling: From the finite populations, including their feedback on the correction.
        time_step: From the time step and the number of partners.
        residual: From stopping the fixed-point iteration.
        freezing: From the distance between the frozen field and the equilibrium's.
        groups: The population and the paths from x0 under `fine`.
    """

    change: float
    sampling: float
    time_step: float
    residual: float
    freezing: float
    noise: Noise
    fine: Equilibrium
    coarse: Equilibrium
    groups: list[Paths]

    def add_to(self, parts: ErrorParts) -> ErrorParts:
        """Return `parts`, the error of the frozen equation's value, with this error added."""
        return ErrorParts(
            np.hypot(parts.sampling, self.sampling),
            parts.time_step + self.time_step,
            parts.fit + self.residual + self.freezing,
            parts.draws,
        )


def assess_field(
    job: Job, noise: Noise, start: Approximation, frozen: Traced, rtol: float
) -> Assessment:
    """Find the equilibrium with `noise` and on a coarser grid, and compare it with `frozen`."""
    equation, coarse_noise = job.engine.equation, noise.coarsen()
    assert isinstance(equation, CoupledEquation)
    coarse = find_equilibrium(job, coarse_noise, start, rtol)
    fine = find_equilibrium(job, noise, coarse.approximation, rtol)
    differences = []
    for level_noise, equilibrium in ((coarse_noise, coarse), (noise, fine)):
        groups = Simulation(job.engine, level_noise, equilibrium.approximation).run(True, frozen)
        live_costs, frozen_costs = (paths.compute_costs()[0] for paths in groups[1:])
        differences.append(live_costs - frozen_costs)
    residual = 0.0
    if fine.iteration_count:
        moved = Simulation(job.engine, noise, fine.extrapolated).run(True)[1].compute_costs()[0]
        residual = np.sqrt(np.mean((moved - live_costs).mean(1) ** 2))
    coarse_changes, fine_changes = (
        each.reshape(POPULATION_COUNT, -1).mean(1) for each in differences
    )
    extrapolation = (fine_changes - coarse_changes) / (2**equation.weak_order - 1)
    changes = fine_changes + extrapolation
    # A change e of u costs E int grad(e) . H_pp grad(e) / 2 dt at second order, and the pathwise
    # difference has the variance E int |sigma^T grad(e)|^2 dt. The paths give their ratio.
    power, variance = (np.abs(groups[1].records[name]).sum() for name in ("power", "variance"))
    centred = [each - each.mean(1, keepdims=True) for each in differences]
    # The levels draw partners independently, so their covariance excludes that noise.
    has_partners = any(each.is_pairwise for each in equation.interactions.values())
    covariance = abs(np.mean(centred[0 if has_partners else 1] * centred[1]))
    second_order = covariance * power / (2 * variance) if variance else 0.0
    errors = (
        CONFIDENCE_FACTOR * changes.std(ddof=1) / np.sqrt(POPULATION_COUNT),
        abs(extrapolation.mean()),
        residual,
        CHANGE_FRACTION * abs(changes.mean()) + second_order,
    )
    sampling, time_step, residual, freezing = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
    change = float(np.nan_to_num(changes.mean(), posinf=0, neginf=0))
    return Assessment(
        change, sampling, time_step, residual, freezing, noise, fine, coarse, groups[:2]
    )
