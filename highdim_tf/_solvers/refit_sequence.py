"""Bound the error of log u by comparing independent fits of increasing resolution.

Under competition the adjoint's jumps cancel its growth only on average, so the variance of the
residual estimator grows exponentially with the span. The backward fit is as stable as the equation.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from highdim_tf._core.accuracy import ErrorParts, Evidence, estimate_rounding_error
from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.stats import SolveStats
from highdim_tf._core.types import Array
from highdim_tf._fitting.coverage import compute_covered_ranges
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.adjoint_decay import estimate_truncation
from highdim_tf._pilot.pilot_run import MAX_COVERED_DIM
from highdim_tf._pilot.time_scan import estimate_unresolved_error
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.replicas import Shards
from highdim_tf._solution.pending import StageContext
from highdim_tf._solution.record import Record
from highdim_tf._solvers.branches import find_branches
from highdim_tf._solvers.completion import DeferredStages
from highdim_tf._solvers.controller import Approximation
from highdim_tf._solvers.discretisation import MAX_INITIAL_HALVINGS, Discretisation, make_time_grid
from highdim_tf._solvers.first_round import run_time_scan
from highdim_tf._solvers.network_solver import NetworkSolver
from highdim_tf._solvers.solver import Outcome

FIT_COUNT, POINT_COUNT = 3, 2048
# The bound is this multiple of the distance between the last two fits, so it holds if each fit
# removes a third of the error. Two fits may agree by chance, so the distance counts as at least the
# previous one over a factor: the first at a point, and the second for a region.
SAFETY_FACTOR, MAX_CONTRACTIONS = 2.0, (4.0, 8.0)
# A fit costs at most this many times the one before it.
COST_GROWTH = 7
# The first fit's size, and the fraction of the budget in which a stable step must be found.
FIRST_SIZE, FIRST_FIT_FRACTION = -1, 0.05
# The limits on the adjoint's expected jumps of each sign, and the times at which they are counted.
MIN_NEGATIVE_JUMPS, MAX_POSITIVE_JUMPS, JUMP_RATE_TIMES = 8, 1, 5


def start_refit_sequence(job: Job, solver: NetworkSolver) -> RefitSequence | None:
    """Return the first three fits, or None unless the equation for log u needs and suits them."""
    equation = job.engine.equation
    # In more dimensions, all fits may lack the same feature of u.
    if "u_y" not in equation.source.names or equation.state_dim > MAX_COVERED_DIM or job.dt:
        return None
    sequence = RefitSequence(job, solver)
    if (jump_counts := sequence.run_first_fit()) is None:
        return None
    # A positive flux carries u in from beyond the training region, which every fit would miss.
    negative_jumps, positive_jumps = jump_counts
    if not (negative_jumps > MIN_NEGATIVE_JUMPS and positive_jumps < MAX_POSITIVE_JUMPS):
        return None
    # So may a second branch, unless the training region is a whole box.
    if not (equation.box and equation.box.closed.all()) and find_branches(job, None):
        return None
    reason = f"the adjoint would change sign about {negative_jumps:.2g} times"
    job.record_decision("estimator", "independent fits", reason)
    while len(sequence.fits) < FIT_COUNT:
        sequence.add_finer_fit()
    return sequence


@dataclass
class _Fit:
    model: ValueFunction
    discretisation: Discretisation
    # log u at the comparison points, of which the first is the centre.
    log_u: Array
    work: float


class RefitSequence(Approximation):
    """Fits of log u. Each has half the step of the one before, and more paths and units."""

    def __init__(self, job: Job, solver: NetworkSolver) -> None:
        self.job, self.solver, self.equation = job, solver, job.engine.equation
        self.scan = run_time_scan(job, solver)
        engine, rng = job.engine, job.create_rng("refit points")
        points = engine.replicas.broadcast({"x": self.equation.sample_starts(POINT_COUNT, rng)})
        self.points = np.r_[self.equation.centre[None], points["x"]]
        self.fits: list[_Fit] = []
        self.remedies = solver.get_fixed_remedies()

    def run_first_fit(self) -> Array | None:
        """Fit on the coarsest grid with a step per jump of the adjoint, if that is affordable.

        Return the adjoint's expected numbers of negative and positive jumps, or None.
        """
        job, draws = self.job, self.solver.get_initial_draws(self.equation)
        max_work = job.engine.work + FIRST_FIT_FRACTION * job.budget
        for halvings in range(MAX_INITIAL_HALVINGS + 1):
            with suppress(DivergenceError):
                self.fits = []
                self._add_fit(Discretisation(halvings, FIRST_SIZE, draws))
                counts, required_steps = self._count_jumps()
                if required_steps < len(self.fits[0].model.nodes):
                    return counts
            if job.engine.replicas.sum_workers(job.engine.work > max_work):
                break
        return None

    def _count_jumps(self) -> tuple[Array, float]:
        """Return the adjoint's negative and positive jumps, and the steps that resolve them."""
        engine, model, rng = self.job.engine, self.fits[-1].model, self.job.create_rng("jump rates")
        x, terms = self._shard_points(), range(len(self.equation.source.terms))
        times = np.linspace(0, self.equation.horizon, JUMP_RATE_TIMES)
        evaluations = [engine.evaluate_model(model, s, -1, x, rng) for s in times]
        rates = np.array(
            [[each[f"nonlocal_rate{j}"].values() for each in evaluations] for j in terms]
        )
        negative, positive = (np.maximum(sign * rates, 0).sum(0) for sign in (-1, 1))
        # On steps that are too long the population may die out, so the rates at g count too.
        means = [negative.mean(), positive.mean(), np.sqrt(np.mean(negative[-1] ** 2))]
        counts = self.equation.horizon * engine.replicas.average_workers(means)
        return counts[:2], float(counts[[0, 2]].max())

    def add_finer_fit(self) -> None:
        last = self.fits[-1].discretisation
        # The bias of an f that is nonlinear in an integral must shrink too.
        draws = 2 * last.draws + 1 if self.equation.source.keys else last.draws
        self._add_fit(replace(last.halve_steps(1), size=last.size + 1, draws=draws))

    @property
    def meets_target(self) -> bool:
        return self.predicted_error_ratio <= 1

    @property
    def predicted_error_ratio(self) -> float:
        return self.error_parts.total / max(self.job.get_tolerance(1.0), 1e-300)

    @property
    def error_parts(self) -> ErrorParts:
        """The bound on the relative error of the last fit's u."""
        model = self.fits[-1].model
        stats, (earlier, latest) = model.pilot_stats, self._compute_distances()
        fit = SAFETY_FACTOR * max(latest, earlier / MAX_CONTRACTIONS[self.equation.is_region])
        unresolved = self.scan.count_halvings(model.nodes, lambda _: False)[1]
        return ErrorParts(
            time_step=stats.truncation + estimate_unresolved_error(unresolved, 1.0, stats),
            fit=fit + estimate_rounding_error(self.equation.dtype, 1.0, stats.g_magnitude),
            draws=stats.estimate_draw_error(self.equation.horizon),
        )

    def refine(self) -> bool:
        if is_affordable := COST_GROWTH * self.fits[-1].work < self.job.work_left:
            self.add_finer_fit()
        return is_affordable

    def sample(self) -> bool:
        return False

    def build_outcome(self) -> Outcome:
        """Return the outcome for log u, without a message."""
        job, equation, fit, parts = self.job, self.equation, self.fits[-1], self.error_parts
        model, x0 = fit.model, job.engine.tile_x0()
        old, new = (
            np.array(
                [job.engine.evaluate_model(m, s, -1, x0)["u"].values()[0] for s in model.nodes]
            )
            for m in (self.fits[-2].model, model)
        )
        errors = np.maximum(SAFETY_FACTOR * np.abs(new - old), parts.total)
        model.diagnostics.track = np.stack([new, np.r_[errors[:-1], 0]])
        model.diagnostics.covered = compute_covered_ranges(model, model.diagnostics.track)
        steps, draws = len(model.nodes) - 1, fit.discretisation.draws
        paths = self.solver.count_paths(equation, steps + 1, fit.discretisation.size)
        return Outcome(
            float(fit.log_u[0]),
            replace(parts, fit=parts.fit + errors[0] - parts.total),
            "",
            model,
            parts.total if equation.is_region else None,
            _StagesWithoutAdjoint(equation, draws, None, job.rtol, job.atol, job.budget, False),
            Evidence(equation.rate_profile.compute_max_step_ratio(model.nodes)),
            SolveStats(self.solver.get_model_kind(model), "refits", steps, paths),
        )

    def _shard_points(self) -> Shards:
        """Return one copy of the comparison points on each device."""
        shard_count = self.job.engine.replicas.local_count
        return self.job.engine.to_device(np.tile(self.points, (shard_count, 1)), shard_count)

    def _add_fit(self, discretisation: Discretisation) -> None:
        job = self.job.with_sampling(discretisation.draws, None)
        engine, start_work = job.engine, job.engine.work
        nodes = make_time_grid(self.equation, None, discretisation.halvings)
        label = f"refit{discretisation.halvings}_{discretisation.size}"
        choice = f"fit on {len(nodes) - 1} steps at size {discretisation.size}"
        job.record_decision("refinement", choice, "it may bound the error of other fits")
        previous = self.fits[-1].model if self.fits else None
        model = self.solver.fit(job, nodes, discretisation, previous, label)
        if self.equation.is_stationary:
            arguments = engine, model, job.create_rng(label, "tail")
            tail = job.run_checkpointed(f"{label}-tail", estimate_truncation, *arguments)
            model.pilot_stats = replace(model.pilot_stats, truncation=float(tail["truncation"]))
        log_u = engine.evaluate_model(model, 0, -1, self._shard_points())["u"].values()
        work = float(engine.replicas.average_workers(engine.work - start_work))
        fit = _Fit(model, discretisation, log_u[: len(self.points)], work)
        self.fits = [*self.fits[1 - FIT_COUNT :], fit]
        if len(self.fits) == FIT_COUNT:
            job.has_answer = True
            job.monitor.report_estimate(log_u[0], self.error_parts.total, job.get_tolerance(1.0))

    def _compute_distances(self) -> list[float]:
        """Return the RMS distances in u between consecutive fits, relative to the last fit."""
        u = np.exp([fit.log_u - self.fits[-1].log_u.max() for fit in self.fits])
        distances = np.linalg.norm(np.diff(u, axis=0), axis=1) / np.linalg.norm(u[-1])
        return [float(each) if np.isfinite(each) else math.inf for each in distances]


class _StagesWithoutAdjoint(DeferredStages):
    """Leaves out the stages that need the residual estimator, whose bounds stay infinite."""

    def surface_error(self, record: Record, context: StageContext) -> Record:
        return replace(record, surface_error=[np.inf] * 2)

    def gradient(self, record: Record, context: StageContext) -> Record:
        return replace(record, gradient_error=[np.inf] * self.equation.dim)
