"""A population whose law enters the coefficients of a `PIDEProblem`."""

from dataclasses import dataclass
from typing import Any

from highdim_tf._core.settings import Settings
from highdim_tf._problem.density import DensityProblem
from highdim_tf._problem.problem import PIDEProblem


@dataclass(frozen=True, eq=False, repr=False)
class MeanField(Settings):
    """A population of mass 1 that follows `mu` and `sigma` under the solution's policy.

    Args:
        initial: Its law at t0: a tfp distribution, or points `[n, d]`.
        interactions: `{"name": Interaction(kernel)}`, which `g`, `f`, `mu` and `sigma` may name.
    """

    initial: Any
    interactions: Any

    def __post_init__(self) -> None:
        population = self.create_population()
        if not population.interactions:
            raise ValueError('MeanField needs interactions, such as {"name": Interaction(kernel)}.')
        self._set("initial", population.initial)
        self._set("interactions", population.interactions)

    def create_population(self) -> DensityProblem:
        """Return the population at rest."""
        return DensityProblem(self.initial, sigma=0, interactions=self.interactions, tspan=(0, 1))

    def check_problem(self, problem: PIDEProblem) -> None:
        """Raise `ValueError` unless this population can follow the dynamics of `problem`."""
        if not problem.terminal:
            raise ValueError("mean_field needs the backward form; pass terminal=True.")
        if (dim := self.create_population().dim) != problem.dim:
            raise ValueError(
                f"The initial law of mean_field has {dim} dimensions, but x0 has {problem.dim}."
            )
