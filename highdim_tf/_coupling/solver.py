"""Solve a coupled problem: freeze its field, solve that equation, and correct the value.

The first field comes from an equilibrium whose u is g plus a quadratic, which needs no fit. Each
later one comes from the equilibrium around the previous round's model.
"""

from dataclasses import dataclass, replace

import numpy as np

from highdim_tf._core.accuracy import ErrorParts, Evidence
from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array
from highdim_tf._coupling.assessment import Assessment, assess_field
from highdim_tf._coupling.correction import MAX_DIAGONAL_HESSIAN_DIM, QuadraticBasis
from highdim_tf._coupling.equation import CoupledEquation
from highdim_tf._coupling.equilibrium import Equilibrium, find_equilibrium
from highdim_tf._coupling.freezing import freeze_field
from highdim_tf._coupling.simulation import (
    MAX_ELEMENTS,
    POPULATION_COUNT,
    Approximation,
    Noise,
    Paths,
    Simulation,
)
from highdim_tf._coupling.solution import MeanFieldStages, PopulationTask
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.frozen import FrozenEquation
from highdim_tf._equation.grid import make_grid, subdivide_grid
from highdim_tf._runtime.job import Job, OutOfTimeError
from highdim_tf._solvers.completion import DeferredStages
from highdim_tf._solvers.discretisation import make_time_grid
from highdim_tf._solvers.network_solver import NetworkSolver
from highdim_tf._solvers.solver import Outcome, Solver
from highdim_tf._solvers.validity import validate_bound


@dataclass(frozen=True)
class CouplingSettings:
    # The coarsest grid, and the particles per population: at least, and per regression feature.
    step_count: int = 8
    min_particle_count: int = 512
    particles_per_feature: int = 10
    partner_count: int = 16
    # Where no regression needs more: the coordinates per population, and the fewest particles.
    small_element_count: int = 2**13
    min_small_particle_count: int = 16
    # The landmarks of a kernel expansion in the first round. Each later round adds as many.
    landmark_count: int = 24
    # The frozen equation's fraction of the tolerance.
    solve_fraction: float = 0.65
    # The largest target for the relative residual, and the rtol below which steps start halved.
    max_residual_rtol: float = 3e-3
    halving_rtol: float = 2e-3
    # The fraction of the remaining work that the frozen equation leaves for its assessment.
    reserved_fraction: float = 0.25
    # An iteration has not settled while its relative residual exceeds this.
    max_relative_residual: float = 0.03
    max_round_count: int = 6
    max_retry_count: int = 2


SETTINGS = CouplingSettings()
UNSETTLED = (
    "The error has no bound: the fixed-point iteration for {feature} did not settle, and its "
    "relative residual is {residual:.2g} after {count} iterations. {remedy}"
)
TOO_LARGE = (
    "The particles for {feature} in {dim:,} dimensions would exceed the memory limit. Use fewer "
    "dimensions, or a mean_field with continuous g, f, mu and sigma, kernels that do not name x, "
    "and no jumps or dirichlet."
)


@dataclass
class Round:
    """The solve of one frozen equation, and its assessment."""

    equation: FrozenEquation
    outcome: Outcome
    assessment: Assessment
    # The equilibrium from which the field was frozen.
    source: Approximation

    @property
    def value(self) -> float:
        return self.outcome.value + self.assessment.change

    @property
    def is_settled(self) -> bool:
        return self.assessment.fine.relative_residual <= SETTINGS.max_relative_residual

    @property
    def error_parts(self) -> ErrorParts:
        parts = self.assessment.add_to(self.outcome.error_parts)
        return parts if self.is_settled else replace(parts, fit=np.inf)


class CoupledSolver:
    def __init__(self, job: Job, solver: Solver) -> None:
        assert isinstance(job.engine.equation, CoupledEquation)
        self.job, self.solver, self.equation = job, solver, job.engine.equation
        feature, draws = self.equation.feature, self.equation.initial_draws
        if not isinstance(solver, NetworkSolver):
            raise ValueError(
                f"{type(solver).__name__} cannot solve a problem with {feature}; use DeepSplitting."
            )
        if job.engine.replicas.worker_count > 1:
            raise ValueError(f"A problem with {feature} needs a strategy with one worker.")
        self.rng, self.halvings = (
            job.create_rng("coupling"),
            1 + (0 < job.rtol < SETTINGS.halving_rtol),
        )
        dim = self.equation.dim
        has_gradient = bool(self.equation.population) or dim <= MAX_DIAGONAL_HESSIAN_DIM
        self.basis = QuadraticBasis(draws.mean(0), np.ones_like(draws[0]), has_gradient)
        count = SETTINGS.particles_per_feature * self.basis.feature_count
        self.particle_count = max(SETTINGS.min_particle_count, 1 << (count - 1).bit_length())
        if self.equation.uses_costates or not (has_gradient or self.equation.integrals):
            count = SETTINGS.small_element_count >> (dim - 1).bit_length()
            self.particle_count = max(SETTINGS.min_small_particle_count, count)
        step_count = SETTINGS.step_count << self.halvings
        if POPULATION_COUNT * self.particle_count * dim * step_count > MAX_ELEMENTS:
            raise ValueError(TOO_LARGE.format(feature=feature, dim=dim))
        # The target of the relative residual, which is tightened if the value requires it.
        self.residual_rtol = min(job.rtol or 1, SETTINGS.max_residual_rtol)

    def solve(self) -> tuple[Equation, Outcome]:
        """Return the frozen equation of the best round, and its corrected outcome."""
        job, rounds = self.job, []
        source, groups = self._find_first_equilibrium()
        for index in range(SETTINGS.max_round_count):
            start_work, count = job.engine.work, SETTINGS.landmark_count * (index + 1)
            frozen = freeze_field(job.engine, source, groups, count, self.rng)
            try:
                rounds.append(last := self._run_round(frozen, source, groups[0], index))
            except DivergenceError, OutOfTimeError:
                if not rounds:
                    raise
                break
            is_affordable = job.engine.work - start_work < job.work_left and not job.is_out_of_time
            if not (is_affordable and self._needs_new_field(last)):
                break
            source, groups = last.assessment.fine.approximation, last.assessment.groups
        best = min(reversed(rounds), key=lambda each: each.error_parts.total)
        return best.equation, self._build_outcome(best)

    def _find_first_equilibrium(self) -> tuple[Approximation, list[Paths]]:
        """Return an equilibrium without a model, and its paths. Steps shrink while they diverge."""
        job, equation = self.job, self.equation
        nodes = make_grid(equation, equation.horizon / SETTINGS.step_count)
        for _ in range(SETTINGS.max_retry_count + 1):
            noise = self._draw_noise(subdivide_grid(nodes, 2**self.halvings))
            coefficients = np.zeros(
                (len(noise.nodes), POPULATION_COUNT, self.basis.coefficient_count)
            )
            start = Approximation(self.basis, noise.nodes, coefficients)
            groups = Simulation(job.engine, noise, start).run(True)
            if np.isfinite(groups[0].compute_costs()).all():
                break
            nodes = subdivide_grid(nodes, 4)
        else:
            raise DivergenceError(
                f"The paths of the problem with {equation.feature} blow up at every step size "
                "tried. Check that g, f, mu, sigma and the kernels are finite where they go, or "
                "shorten tspan."
            )
        states = np.array(groups[0].records["state"])[..., : equation.dim]
        scale = np.sqrt(states.var(2).mean((0, 1)))
        self.basis = replace(
            self.basis, centre=states.mean((0, 1, 2)), scale=np.where(scale > 0, scale, 1)
        )
        start = replace(start, basis=self.basis)
        coarse = find_equilibrium(job, noise.coarsen(), start, 3 * self.residual_rtol)
        is_settled = coarse.relative_residual <= SETTINGS.max_relative_residual
        fine = find_equilibrium(
            job, noise, coarse.approximation if is_settled else start, self.residual_rtol
        )
        self._record_equilibrium("equilibrium without a model", fine)
        if not fine.iteration_count or fine.relative_residual > SETTINGS.max_relative_residual:
            return start, groups
        return fine.approximation, Simulation(job.engine, noise, fine.approximation).run(True)

    def _run_round(self, frozen: Traced, source: Approximation, paths: Paths, index: int) -> Round:
        """Solve the equation with the field `frozen`, and assess it to the remaining tolerance."""
        job, coupled = self.job, self.equation
        # A resumed solve must not reuse the checkpoints of another field.
        job.run_checkpointed("field", lambda _: {}, frozen.fingerprint)
        starts = self._choose_training_starts(paths)
        equation = FrozenEquation(coupled.problem, coupled.dtype, frozen, starts)
        self.solver.check(equation, job.dt)
        frozen_job = replace(
            job.with_equation(equation),
            seed=job.seed + index,
            rtol=SETTINGS.solve_fraction * job.rtol,
            atol=SETTINGS.solve_fraction * job.atol,
        )
        outcome = self._solve_frozen(frozen_job)
        model, stages = outcome.model, outcome.completion
        if not model and not coupled.population:
            assert isinstance(stages, DeferredStages) and stages.first_fit
            model = stages.first_fit(frozen_job)
        coupled.add_breakpoints(equation.breakpoints)
        start = replace(
            source,
            coefficients=0 * source.coefficients,
            model=model,
            equation=frozen_job.engine.kernels.equation,
        )
        nodes, best = make_time_grid(equation, None, 0), None
        while True:
            start_work, noise = (
                job.engine.work,
                self._draw_noise(subdivide_grid(nodes, 2**self.halvings)),
            )
            assessment = assess_field(job, noise, start, frozen, self.residual_rtol)
            self._record_equilibrium(f"equilibrium {index + 1}", assessment.fine, assessment)
            last = Round(equation, outcome, assessment, source)
            best = last if not best or last.error_parts.total < best.error_parts.total else best
            job.monitor.report_estimate(
                last.value, last.error_parts.total, self._get_tolerance(last)
            )
            if not self._refine_assessment(last, job.engine.work - start_work):
                return best
            start = assessment.fine.approximation.pool() if last.is_settled else start

    def _choose_training_starts(self, population: Paths) -> Array | None:
        """Return the points besides x0 from which the model's training paths start."""
        equation = self.equation
        if equation.population:
            return equation.initial_draws if equation.problem.control else None
        # A model fitted near x0 alone extrapolates badly at early times, and sigma reads it.
        states = np.array(population.records["state"])[..., : equation.dim]
        return states.reshape(-1, equation.dim)[np.ravel(population.records["weight"]) > 0]

    def _solve_frozen(self, job: Job) -> Outcome:
        """Run the solver on a budget that leaves work for the assessment."""
        cost, fraction = job.engine.cost, SETTINGS.reserved_fraction
        reserved = 0.0 if job.max_seconds else fraction * max(job.work_left, 0)
        job = replace(job, max_seconds=job.max_seconds and (1 - fraction) * job.max_seconds)
        cost.set_total(cost.total + reserved)
        try:
            return validate_bound(job, self.solver.run(job))
        finally:
            cost.set_total(cost.total - reserved)

    def _refine_assessment(self, last: Round, work: float) -> bool:
        """Refine the setting that limits `last`, whose assessment took `work`, if that helps."""
        job, assessment, noise = self.job, last.assessment, last.assessment.noise
        tolerance = self._get_tolerance(last)
        if last.error_parts.total <= tolerance or job.is_out_of_time:
            return False
        errors = {name: getattr(assessment, name) for name in ("sampling", "time_step", "residual")}
        largest = max(errors, key=errors.__getitem__) if last.is_settled else "time_step"
        if last.is_settled:
            # Errors that no assessment reduces.
            floor = (
                max(assessment.freezing - assessment.sampling, 0) + last.outcome.error_parts.total
            )
            if sum(errors.values()) < (floor / 4 if floor > tolerance else 0):
                return False
            if self._needs_new_field(last) and errors[largest] < assessment.freezing / 2:
                return False
        elif self.halvings > 1 + SETTINGS.max_retry_count * np.isinf(
            assessment.fine.relative_residual
        ):
            return False
        growth = {"sampling": 4, "time_step": 2, "residual": 1}[largest]
        if growth * work > job.work_left or growth * noise.element_count > MAX_ELEMENTS:
            return False
        if largest == "residual":
            self.residual_rtol /= 10
            return assessment.fine.relative_residual <= 10 * self.residual_rtol
        self.particle_count *= growth if largest == "sampling" else 1
        self.halvings += largest == "time_step"
        return True

    def _needs_new_field(self, last: Round) -> bool:
        """Return whether the round missed the tolerance, and freezing is a large part of that."""
        total, freezing = last.error_parts.total, last.assessment.freezing
        is_large = freezing > min((total - self._get_tolerance(last)) / 2, total / 4)
        return last.is_settled and self._get_tolerance(last) < total < np.inf and is_large

    def _get_tolerance(self, last: Round) -> float:
        return self.job.get_tolerance(abs(last.value))

    def _draw_noise(self, nodes: Array) -> Noise:
        partner_count = min(SETTINGS.partner_count << (self.halvings - 1), self.particle_count // 2)
        noise = Noise.draw(self.equation, nodes, self.particle_count, partner_count, self.rng)
        self.job.engine.cost.add(draws=noise.increments.size)
        return noise

    def _record_equilibrium(
        self, name: str, equilibrium: Equilibrium, assessment: Assessment | None = None
    ) -> None:
        step_count = len(equilibrium.approximation.nodes) - 1
        choice = f"{name} on {step_count} steps with {self.particle_count} particles"
        reason = (
            f"{equilibrium.iteration_count} iterations with damping {equilibrium.damping:g} leave "
            f"the relative residual {equilibrium.relative_residual:.2g}"
        )
        if assessment:
            reason += f"; the value changes by {assessment.change:.2g}, with the errors "
            names = "sampling", "time_step", "residual", "freezing"
            reason += ", ".join(f"{name} {getattr(assessment, name):.2g}" for name in names)
        self.job.record_decision("fixed_point", choice, reason)

    def _build_outcome(self, best: Round) -> Outcome:
        job, outcome, stages = self.job, best.outcome, best.outcome.completion
        assert isinstance(stages, DeferredStages)
        if self.equation.population:
            options = {name: getattr(job, name) for name in ("rtol", "atol", "dt", "max_seconds")}
            task = PopulationTask(
                self.equation, best.assessment, best.source, best.is_settled, options
            )
            stages = MeanFieldStages(**vars(stages), population_task=task)
        return replace(
            outcome,
            value=best.value,
            error_parts=best.error_parts,
            message=self._describe_miss(best),
            completion=stages,
            evidence=Evidence(),
        )

    def _describe_miss(self, best: Round) -> str:
        total, tolerance, fine = (
            best.error_parts.total,
            self._get_tolerance(best),
            best.assessment.fine,
        )
        own_error, feature = best.outcome.error_parts.total, self.equation.feature
        if not best.is_settled:
            remedy = "Shorten tspan, weaken the coupling, or raise sigma."
            return UNSETTLED.format(
                feature=feature,
                residual=fine.relative_residual,
                count=fine.iteration_count,
                remedy="Raise max_seconds." if self.job.is_out_of_time else remedy,
            )
        if total <= tolerance:
            return ""
        if best.outcome.message and not own_error < abs(best.value):
            return best.outcome.message
        remedy = (
            f"loosen rtol to {1.2 * total / max(abs(best.value), 1e-300):.2g}, or raise max_seconds"
        )
        if not total < abs(best.value):
            remedy = "give atol if the answer is near zero, or shorten tspan"
        return (
            f"The error {total:.2g} misses the tolerance {tolerance:.2g}. It includes "
            f"{total - own_error:.2g} from the fixed point for {feature}: {remedy}."
        )
