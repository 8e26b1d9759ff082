"""The solution of a mean-field problem, whose population is solved as a density on first use."""

import inspect
import threading
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.errors import ConvergenceWarning
from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Tensor, Tensors, UserFunction
from highdim_tf._coupling import kernels
from highdim_tf._coupling.assessment import Assessment
from highdim_tf._coupling.equation import CoupledEquation
from highdim_tf._coupling.freezing import freeze_approximation
from highdim_tf._coupling.policy_error import POLICY_FRACTION, refine_policy
from highdim_tf._coupling.population import MOMENTS, Population, unpack_population
from highdim_tf._coupling.simulation import Approximation
from highdim_tf._density.completion import solve_density
from highdim_tf._density.equation import DensityEquation
from highdim_tf._equation.arguments import find_named_roles
from highdim_tf._equation.dependence import depends_on
from highdim_tf._problem.density import DensityProblem
from highdim_tf._solution.pending import DeferredWork, View, keep_record
from highdim_tf._solution.record import Record
from highdim_tf._solution.solution import PIDESolution
from highdim_tf._solvers.completion import DeferredStages, run_locally


@dataclass
class PopulationTask:
    """The equilibrium of `assessment`, whose frozen field came from the equilibrium `source`."""

    equation: CoupledEquation
    assessment: Assessment
    source: Approximation
    is_settled: bool
    # The `rtol`, `atol`, `dt` and `max_seconds` of the solve.
    options: dict[str, Any]

    def solve(self, seed: int, device: str) -> Population:
        options, tolerances = self.options, {k: self.options[k] for k in ("rtol", "atol")}
        policy, errors = run_locally(
            self.equation,
            lambda job: refine_policy(job, self.assessment, self.source),
            seed,
            device,
            **options,
        )
        for name in MOMENTS:
            errors[name] = np.where(
                self.is_settled & np.isfinite(errors[name]), errors[name], np.inf
            )
        if self.equation.problem.control:
            options = options | {k: (1 - POLICY_FRACTION) * v for k, v in tolerances.items()}
        equation = DensityEquation(self._create_problem(policy), self.equation.dtype)
        completion = run_locally(equation, solve_density, seed, device, **options)
        vars(completion.record).update(tolerances)
        return Population(completion.record, errors, completion)

    def _create_problem(self, policy: Approximation) -> DensityProblem:
        equation, problem = self.equation, self.equation.problem
        assert problem.mean_field
        functions, f = [problem.mu, problem.sigma], equation.source.f
        if problem.control and f and "d_grad_u" in f.traced.outputs:
            functions += [problem.f] * depends_on(f.traced, "d_grad_u", ["x"])
        interactions = {
            name: each
            for name, each in problem.mean_field.interactions.items()
            if any(find_named_roles(function, [name]) for function in functions)
        }
        return DensityProblem(
            problem.mean_field.initial,
            drift=self._create_drift(policy, list(interactions)) if problem.control else problem.mu,
            sigma=problem.sigma,
            interactions=interactions,
            tspan=problem.tspan,
            jumps=problem.jumps,
            neumann=problem.neumann,
            dirichlet=problem.dirichlet and problem.dirichlet.replace(value=0),
        )

    def _create_drift(self, policy: Approximation, names: list[str]) -> UserFunction:
        """Return mu under `policy`, as a function of t, x and `names`."""
        equation, dim, dtype = self.equation, self.equation.dim, self.equation.dtype
        evaluate_u = freeze_approximation(equation, policy)

        def evaluate(inputs: Tensors) -> Tensors:
            t, state = inputs["t"], inputs["x"]
            outputs = kernels.evaluate_hamiltonian(
                equation, t, state, *evaluate_u(t, state[:, :dim])
            )
            return {
                "drift": outputs["drift"][:, :dim] + equation.diffusion.coefficients[0](t, state)
            }

        traced = Traced.from_function(evaluate, equation.binder.make_specs(["t", "x"]))

        def compute_drift(t: Tensor, x: Tensor, **values: Tensor) -> Tensor:
            columns = [tf.cast(x, dtype)]
            for name, each in equation.interactions.items():
                value = values.get(name, each.kernel.sample.ravel()[: each.column_count])
                value = tf.reshape(tf.cast(value, dtype), [-1, each.column_count])
                columns.append(value + tf.zeros_like(columns[0][:, :1]))
            t = tf.cast(t - equation.clock.origin, dtype)
            return traced("drift", t=t, x=tf.concat(columns, 1))[0]

        kind = inspect.Parameter.KEYWORD_ONLY
        signature = inspect.Signature([inspect.Parameter(n, kind) for n in ("t", "x", *names)])
        vars(compute_drift)["__signature__"] = signature
        return compute_drift


@dataclass(kw_only=True)
class MeanFieldStages(DeferredStages):
    population_task: PopulationTask


class MeanFieldSolution(PIDESolution):
    """A `PIDESolution` of a problem with `mean_field`, which adds `population`."""

    def __init__(self, record: Record, deferred: DeferredWork | None = None) -> None:
        super().__init__(record, deferred)
        self._deferred, self._lock = deferred, threading.Lock()
        self._population: Population | None = None

    @property
    def population(self) -> Population:
        """The law of the population, as a `DensitySolution` with the tolerance of the solve."""
        with self._lock:
            if self._population is None and self._deferred:
                stages, device, _ = self._deferred
                assert isinstance(stages, MeanFieldStages)
                self._population = stages.population_task.solve(self._record.seed, device)
                self._deferred = None
                if self._population.message:
                    warnings.warn(self._population.message, ConvergenceWarning, stacklevel=2)
            elif self._population is None:
                self._population = unpack_population(self._record.population or b"")
            return self._population

    def __reduce__(self) -> tuple[Any, ...]:
        return MeanFieldSolution, (self._complete_record(),)

    def _complete_record(self) -> Record:
        population = self._record.population or self.population.pack()
        return replace(super()._complete_record(), population=population)


def create_solution(
    record: Record, deferred: DeferredWork | None = None, view: View = keep_record
) -> PIDESolution:
    """Return the solution of the class that suits `record`, which was solved or loaded."""
    is_mean_field = record.population or (deferred and isinstance(deferred[0], MeanFieldStages))
    return (
        MeanFieldSolution(record, deferred)
        if is_mean_field
        else PIDESolution(record, deferred, view)
    )
