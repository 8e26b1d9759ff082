"""Solve a density at its end time, and compute its other results when they are first asked for."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from highdim_tf._core.stats import SolveStats
from highdim_tf._core.types import Array
from highdim_tf._density import pilot
from highdim_tf._density.attempt import KEPT_ELEMENTS, SAVED_ELEMENTS, Attempt
from highdim_tf._density.equation import DensityEquation, get_density_equation
from highdim_tf._density.fitting import fit_density, has_density
from highdim_tf._density.history import History, record_history
from highdim_tf._density.model import DensityModel
from highdim_tf._density.record import DensityRecord
from highdim_tf._density.snapshot import Snapshot
from highdim_tf._density.solver import DensitySolver
from highdim_tf._equation.grid import subdivide_grid
from highdim_tf._problem.boundaries import Box
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.completion import run_locally

# `ts` has this many equal intervals, unless the number of observation times is within this range.
INTERVAL_COUNT, OBSERVATION_COUNTS = 8, range(4, 17)
# Above this dimension, covariances are too large to record at every one of `ts` in one run.
MAX_SHARED_RUN_DIM = 128
# `density_error` aims at this many times rtol, with this many particles per parameter and variance.
DENSITY_RTOL_FACTOR, PARTICLES_PER_PARAMETER = 3, 3
# The step is halved once if the bound on a density's bias exceeds this multiple of that aim.
MAX_BIAS_FACTOR = 2


@dataclass
class DensityCompletion:
    """Runs further solves of the equation, on the device and with the settings of the first.

    Attributes:
        attempt: The last attempt of the first solve, without its snapshots.
        samples: Snapshots by time, with more particles than the record's, until they are fitted.
    """

    equation: DensityEquation
    record: DensityRecord
    attempt: Attempt
    samples: dict[float, Snapshot]
    device: str
    dt: float | None
    max_seconds: float | None
    is_refined: bool = False

    def solve_at(self, t: float) -> Snapshot:
        return self._solve([t])[0].subsample(SAVED_ELEMENTS)

    def improve_snapshot(self, t: float, growth: float) -> Snapshot:
        """Return a snapshot that aims at `t`, with `growth` times the particles if it can."""
        snapshot = self.record.snapshots[t]
        # If the first solve ran out of budget, so would another.
        if self.record.message or (snapshot.is_final and not growth):
            return snapshot
        if not growth:
            return self.solve_at(t)
        return self._get_sample(t, 2 * growth * snapshot.fine.log_weights.size, [t])

    def fit_density(self, t: float) -> DensityModel | None:
        record, dim = self.record, self.equation.dim
        if t in self.samples and not has_density(self.samples[t]):
            return None
        target = DENSITY_RTOL_FACTOR * (record.rtol or pilot.INDICATOR_RTOL)
        # The parameters are an unmixing matrix, and several per marginal.
        particle_count = PARTICLES_PER_PARAMETER * (dim + 4.5) ** 2 / target**2
        is_shared = t in record.ts and not self.attempt.fine.guide and dim <= MAX_SHARED_RUN_DIM
        sample = self._get_sample(t, particle_count, record.ts if is_shared else [t])
        if not has_density(sample):
            del self.samples[t]
            return None
        model, bias = self._fit(sample, target, t)
        if model.sampling_error > target:
            particle_count = 2 * sample.fine.log_weights.size * (model.error / target) ** 2
            if (larger := self._get_sample(t, particle_count, [t])) is not sample:
                model, bias = self._fit(larger, target, t)
        del self.samples[t]
        if bias > MAX_BIAS_FACTOR * target and not (self.dt or record.message or self.is_refined):
            refined = self._refined.fit_density(t)
            return refined if refined and refined.error < model.error else model
        return model

    @cached_property
    def _refined(self) -> DensityCompletion:
        """A completion on half of the step. Unlike the moments, a density is not extrapolated."""
        coarse = replace(self.attempt.coarse, nodes=subdivide_grid(self.attempt.coarse.nodes, 2))
        attempt, record = replace(self.attempt, coarse=coarse), replace(self.record, snapshots={})
        return replace(self, record=record, attempt=attempt, samples={}, is_refined=True)

    def record_history(self) -> History:
        return self._run(lambda job: record_history(job, self.attempt.fine.nodes))

    def _get_sample(self, t: float, particle_count: float, times: list[float]) -> Snapshot:
        """Return a snapshot with half of `particle_count` or more, solving at `times` if needed."""
        particle_count = min(particle_count, KEPT_ELEMENTS / self.equation.dim)
        sample = self.samples.get(t) or self.record.snapshots.get(t)
        if not sample or (
            2 * sample.fine.log_weights.size < particle_count and not self.record.message
        ):
            snapshots = self._solve(times, particle_count)
            self.samples |= zip(times[-len(snapshots) :], snapshots, strict=True)
            # A solve that turned to a guide records its last time alone.
            return (
                self.samples[t]
                if t in times[-len(snapshots) :]
                else self._get_sample(t, particle_count, [t])
            )
        return self.samples.setdefault(t, sample)

    def _solve(self, times: list[float], particle_count: float = 0) -> list[Snapshot]:
        path_times = np.array(times) - self.record.tspan[0]
        if self.equation.has_infinite_span:
            path_times = self.attempt.times

        def solve(job: Job) -> list[Snapshot]:
            return DensitySolver(job, path_times, self.attempt, particle_count).solve()[0].snapshots

        return self._run(solve)

    def _fit(self, snapshot: Snapshot, target: float, t: float) -> tuple[DensityModel, float]:
        settings = *_find_support(self.equation), self.record.has_finite_mass, target
        return self._run(lambda job: fit_density(snapshot, *settings, job.create_rng("fit", t)))

    def _run[T](self, work: Callable[[Job], T]) -> T:
        record = self.record
        options = {"rtol": record.rtol, "atol": record.atol, "dt": self.dt}
        return run_locally(
            self.equation, work, record.seed, self.device, max_seconds=self.max_seconds, **options
        )


def solve_density(job: Job) -> DensityCompletion:
    """Solve to the end of the span. The result's `record` holds the answer."""
    equation = get_density_equation(job)
    (t0, t1), is_infinite = equation.density_problem.tspan, equation.has_infinite_span
    times = pilot.merge_times(equation.observation_times, equation.horizon)
    if len(times) - 1 not in OBSERVATION_COUNTS:
        times = np.linspace(0, equation.horizon, INTERVAL_COUNT + 1)
    ts = [t0] if is_infinite else [*(t0 + times[:-1]).tolist(), t1]
    times = times if equation.dim <= MAX_SHARED_RUN_DIM else times[-1:]
    solver = DensitySolver(job, np.array([0.5, 0.75, 1]) if is_infinite else times)
    attempt, message = solver.solve()
    snapshots, nodes = attempt.snapshots, attempt.fine.nodes
    has_finite_mass, growth_rate = True, None
    if is_infinite:
        has_finite_mass, rate = solver.has_steady_mass(snapshots[-1]), snapshots[-1].growth_rate
        is_zero = has_finite_mass and (equation.is_mass_conserved or np.isfinite(rate.error))
        growth_rate = [0.0, 0.0] if is_zero else [float(rate.value), float(rate.error)]
    reason = message or "the errors are within the tolerance"
    job.record_decision("termination", "not converged" if message else "converged", reason)
    paths = attempt.sizes.population_count * attempt.sizes.particle_count
    stats = SolveStats("none", "particles", len(nodes) - 1, paths, dtype=equation.dtype)
    samples = dict(zip(ts[-len(snapshots) :], snapshots, strict=True))
    record = DensityRecord(
        *(equation.dim, [t0, t1], ts, equation.dtype, job.rtol, job.atol, job.seed),
        time.monotonic() - job.start_time,
        message,
        replace(stats, work=float(job.engine.work), decisions=tuple(job.decisions)),
        growth_rate,
        has_finite_mass,
        {t: snapshot.subsample(SAVED_ELEMENTS) for t, snapshot in samples.items()},
    )
    device, attempt = job.engine.tile_x0()[0].device, replace(attempt, snapshots=[])
    return DensityCompletion(equation, record, attempt, samples, device, job.dt, job.max_seconds)


def _find_support(equation: DensityEquation) -> tuple[Array, Array]:
    """Return the ends, `[2, d]`, of the smallest box that the boundaries imply, and the periods."""
    problem = equation.density_problem
    shapes = problem.dirichlet.shapes if problem.dirichlet else ()
    boxes = [(each.low, each.high) for each in shapes if isinstance(each, Box) and each.inside]
    low, high = np.full(equation.dim, -np.inf), np.full(equation.dim, np.inf)
    for ends in filter(None, (problem.neumann, problem.periodic, *boxes)):
        low, high = np.maximum(low, ends[0]), np.minimum(high, ends[1])
    periods = equation.periodic.period[: equation.dim] if equation.periodic else np.zeros_like(low)
    return np.array([low, high]), periods.astype(np.float64)
