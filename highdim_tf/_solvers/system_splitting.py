"""Deep splitting for a system: one fit of all components serves each one's estimator."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from highdim_tf._core.types import Array
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.system import SystemEquation
from highdim_tf._fitting.joint import extract_component, fit_jointly
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.deep_splitting import DeepSplitting
from highdim_tf._solvers.discretisation import (
    MAX_STEP_TIMES_EXCHANGE,
    TARGET_PATH_BYTES,
    Discretisation,
    estimate_path_bytes,
)
from highdim_tf._solvers.solver import Solver

# More steps than this in a first round would use up the budget.
MAX_STEPS = 1024


@dataclass(frozen=True, eq=False, repr=False)
class SystemSplitting(DeepSplitting):
    """Caches the joint fits of one solve of one system, so an instance is not reusable."""

    # Each joint model and the work that it took, by its discretisation.
    fits: dict[Any, tuple[ValueFunction, float]] = field(default_factory=dict, kw_only=True)

    @classmethod
    def from_solver(cls, solver: Solver) -> Self:
        """Return an instance with the settings of `solver`; raise `ValueError` if unsupported."""
        if not isinstance(solver, DeepSplitting):
            raise ValueError(
                f"{type(solver).__name__} cannot solve a PIDESystem; use DeepSplitting."
            )
        if solver.trains_per_step:
            raise ValueError(
                "A PIDESystem is fitted by least squares, so DeepSplitting cannot be given a "
                "network, optimizer, learning_rates, batch_size, maxiters or abstol."
            )
        return cls(**{each.name: getattr(solver, each.name) for each in fields(solver)})

    @property
    def may_train(self) -> bool:
        return False

    def check(self, equation: Equation, dt: float | None) -> None:
        # With dt, the estimator's finest steps are a quarter of it.
        rate, finest_step = equation.exchange_rate, dt / 4 if dt else equation.horizon / MAX_STEPS
        if rate * finest_step > MAX_STEP_TIMES_EXCHANGE:
            remedy = "lower dt" if dt else "shorten tspan, or merge the components that equalise"
            raise ValueError(
                f"The components exchange at a rate of {rate:.3g}, which needs time steps below "
                f"{4 * MAX_STEP_TIMES_EXCHANGE / rate:.2g}; {remedy}."
            )
        super().check(equation, dt)

    def count_paths(self, equation: Equation, steps: int, size: int) -> int:
        max_paths = TARGET_PATH_BYTES / (
            equation.component_count * estimate_path_bytes(equation, steps)
        )
        return max(min(super().count_paths(equation, steps, size), int(max_paths)), self.min_paths)

    def fit(
        self,
        job: Job,
        nodes: Array,
        discretisation: Discretisation,
        previous: ValueFunction | None,
        label: str,
    ) -> ValueFunction:
        engine, equation, start_work = job.engine, job.engine.equation, job.engine.work
        assert isinstance(equation, SystemEquation)
        if (key := (discretisation, nodes.tobytes(), previous is None)) not in self.fits:
            pilot = self._run_pilot(job, nodes, discretisation, previous, label)
            model = self._initialise_model(pilot, discretisation)
            model = fit_jointly(job, pilot, model, self.order, label)
            self.fits[key] = model, engine.work - start_work
        joint, work = self.fits[key]
        # The controller forecasts finer fits from this work, so every component is charged for it.
        engine.cost.set_total(start_work + work)
        return extract_component(joint, equation.index)
