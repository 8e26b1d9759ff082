"""Add and refine populations until their moments at one time meet the tolerance."""

from dataclasses import replace

import numpy as np

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.time_limit import compute_allowed_seconds, create_time_limit_error
from highdim_tf._core.types import Array
from highdim_tf._density import controller, pilot
from highdim_tf._density.attempt import (
    COARSE_DIVISOR,
    Attempt,
    add_populations,
    create_attempt,
    estimate_work,
)
from highdim_tf._density.controller import MIN_POPULATION_COUNT, Action
from highdim_tf._density.equation import get_density_equation
from highdim_tf._density.guide import Guide
from highdim_tf._density.simulation import CollapseError, Resolution
from highdim_tf._density.snapshot import Snapshot
from highdim_tf._equation.grid import subdivide_grid
from highdim_tf._runtime.job import Job, OutOfTimeError

# The first populations have this many particles times rtol ** -2, within this part of the budget.
FIRST_PARTICLE_FACTOR, FIRST_BUDGET_FRACTION = 0.1, 0.05
MAX_POPULATION_ELEMENTS = 2**24
# A guide is tried beyond this much work, and kept if it divides the variance by more than its cost.
GUIDE_WORK, MIN_GUIDE_GAIN = 0.5, 1.5
# Reruns of a round that diverged, and the longest stand-in for an infinite span.
MAX_RETRY_COUNT, MAX_SPAN = 3, 4.0**12


class DensitySolver:
    """Solves up to the last of the path times `times`, and records the others on the way.

    For an infinite span, `times` are a half, three quarters and the end of the first span to try.
    The solve starts from the settings of the attempt `previous`, if there is one, and takes at
    least `min_total` particles.
    """

    def __init__(
        self, job: Job, times: Array, previous: Attempt | None = None, min_total: float = 0
    ) -> None:
        self.job, self.equation = job, get_density_equation(job)
        self.times, self.min_total, self.attempt_count = times, min_total, 0
        self.is_guided = self.has_tried_guide = bool(previous and previous.fine.guide)
        self.is_resolved = True
        if previous:
            nodes, required = previous.coarse.nodes, self._list_required_times()
            nodes = pilot.distribute_nodes(nodes, np.ones(len(nodes) - 1), required)
            self.resolution = replace(previous.fine, nodes=nodes, guide=None)
            self.is_resolved = previous.is_resolved
        else:
            min_count = pilot.get_min_particle_count(self.equation.dim)
            self.resolution = Resolution(
                self._create_grid(), min_count, self.equation.partner_count
            )
        size = max(
            FIRST_PARTICLE_FACTOR / (job.rtol or 1) ** 2, min_total / MIN_POPULATION_COUNT / 2
        )
        fraction = 0.5 if min_total else FIRST_BUDGET_FRACTION
        size = min(size, fraction * self._count_affordable() / MIN_POPULATION_COUNT)
        count = min(2 ** round(np.log2(max(size, 1))), self._max_particle_count)
        self.resolution = replace(
            self.resolution, particle_count=max(count, self.resolution.particle_count)
        )
        work = estimate_work(
            job, self.resolution, MIN_POPULATION_COUNT * self.resolution.particle_count
        )
        if job.max_seconds and not previous and work > compute_allowed_seconds(job.max_seconds):
            raise create_time_limit_error(
                work, f"for {len(self.resolution.nodes) - 1:,} coarse steps"
            )

    def solve(self) -> tuple[Attempt, str]:
        """Return the last complete attempt, and why it missed the tolerance, or ""."""
        job, attempt = self.job, self._start_attempt()
        job.has_answer = True
        while True:
            snapshot = attempt.snapshots[-1]
            ratios = self._compute_ratios(snapshot)
            mass = float(np.exp(snapshot.log_mass.value))
            tolerance = job.get_tolerance(mass)
            job.monitor.report_estimate(mass, ratios.total * tolerance, tolerance)
            action = controller.choose_action(snapshot, ratios)
            is_converged = action.kind == "stop" and attempt.is_resolved
            if is_converged and (growth := self.min_total / np.prod(attempt.sizes)) > 1:
                action = Action("sample", growth, "more particles were requested")
            try:
                if action.kind == "stop" or not (updated := self._apply(action, attempt)):
                    break
            except OutOfTimeError:
                break
            attempt = updated
        limitation = describe_limitation(attempt)
        snapshots = [replace(each, limitation=limitation) for each in attempt.snapshots]
        snapshots[-1] = replace(snapshots[-1], is_final=True)
        message = "" if is_converged else limitation or self._describe_miss(snapshot)
        return replace(attempt, snapshots=snapshots), message

    def has_steady_mass(self, snapshot: Snapshot) -> bool:
        """Return whether the mass of an infinite span has a finite, positive limit."""
        equation, rate = self.equation, snapshot.growth_rate
        if equation.is_mass_conserved:
            return True
        # Only an interaction can hold the mass at a level; a rate merely close to 0 cannot.
        is_regulated = bool(equation.interactions.keys() & equation.growth.names)
        return is_regulated and bool(abs(rate.value) <= rate.error + self.job.rtol / self.times[-1])

    def _apply(self, action: Action, attempt: Attempt) -> Attempt | None:
        """Return the attempt after `action`, or None if the budget does not allow it."""
        job, resolution = self.job, self.resolution
        if not attempt.is_resolved:
            return None
        if action.kind != "lengthen" and self._is_guide_worth_trying(attempt, action):
            return self._try_guide(attempt)
        if action.kind == "lengthen":
            # Doubling the span squares a correlation that decays exponentially.
            is_near = controller.has_mixed(attempt.snapshots[-1], 2 * controller.MAX_CORRELATION)
            self.times = self.times * (2 if is_near else 4)
            if self.times[-1] > MAX_SPAN or job.work_left <= 0:
                return None
            self.resolution = replace(resolution, nodes=self._create_grid())
        elif action.kind == "refine":
            partner_count = resolution.partner_count * self.equation.partner_divisor // 2
            nodes = subdivide_grid(resolution.nodes, 1 if self.equation.has_exact_grid else 2)
            self.resolution = replace(resolution, nodes=nodes, partner_count=partner_count)
        limits = self._count_affordable(attempt.fine.guide), self._max_particle_count
        if not (sizes := controller.plan_sizes(action, attempt.sizes, *limits)):
            return None
        if self.resolution is resolution and sizes.particle_count == resolution.particle_count:
            return add_populations(job, attempt, sizes.population_count)
        self.resolution = replace(self.resolution, particle_count=sizes.particle_count)
        choice = f"{action.kind} from {len(attempt.fine.nodes) - 1} steps"
        choice += f" and {resolution.particle_count} particles per population"
        job.record_decision("refinement", choice, action.reason)
        return self._start_attempt()

    def _start_attempt(self, retry_count: int = 0) -> Attempt:
        """Return the first populations at the current settings, refined while they diverge."""
        self.attempt_count += 1
        label = f"{self.attempt_count}-{self.times[-1]:.12g}-{self.min_total:.0f}"
        try:
            attempt = create_attempt(self.job, self.resolution, self.times, self.is_guided, label)
            attempt = replace(attempt, is_resolved=self.is_resolved)
            return add_populations(self.job, attempt, MIN_POPULATION_COUNT)
        except DivergenceError as error:
            if retry_count == MAX_RETRY_COUNT:
                raise
            self.job.record_decision("refinement", "retry", str(error))
            if isinstance(error, CollapseError):
                size = min(4 * self.resolution.particle_count, self._max_particle_count)
                self.resolution = replace(self.resolution, particle_count=size)
            else:
                self.resolution = replace(
                    self.resolution, nodes=subdivide_grid(self.resolution.nodes, 2)
                )
        return self._start_attempt(retry_count + 1)

    def _list_required_times(self) -> Array:
        return pilot.merge_times(np.r_[self.times, self.equation.observation_times], self.times[-1])

    def _create_grid(self) -> Array:
        job, required = self.job, self._list_required_times()
        grid = job.run_checkpointed(f"grid-{required[-1]:.12g}", pilot.create_grid, job, required)
        nodes, self.is_resolved = grid["nodes"], bool(grid["resolved"])
        if job.dt is None:
            return nodes
        if nodes[-1] / job.dt > pilot.MAX_STEP_COUNT * 2:
            raise ValueError(
                f"dt={job.dt:g} needs {nodes[-1] / job.dt:,.0f} steps; the limit for a density is "
                f"{pilot.MAX_STEP_COUNT * 2:,}. Raise dt or omit it."
            )
        coarse_step = job.dt * self.equation.substep_count
        return pilot.distribute_nodes(nodes, np.maximum(np.diff(nodes) / coarse_step, 1), required)

    def _is_guide_worth_trying(self, attempt: Attempt, action: Action) -> bool:
        equation, particle_count = self.equation, np.prod(attempt.sizes) * action.growth
        # Interactions need the population's own law at every time, which a guide undersamples.
        return bool(
            not (equation.interactions or equation.has_infinite_span or self.has_tried_guide)
            and (equation.growth.bound or equation.log_likelihood)
            and estimate_work(self.job, self.resolution, particle_count) > GUIDE_WORK
        )

    def _try_guide(self, unguided: Attempt) -> Attempt:
        self.is_guided = self.has_tried_guide = True
        try:
            guided = self._start_attempt(MAX_RETRY_COUNT)
        except DivergenceError, np.linalg.LinAlgError:
            guided = unguided
        before, after = (_measure_variance(each.snapshots[-1]) for each in (unguided, guided))
        self.is_guided = bool(MIN_GUIDE_GAIN * after < before)
        choice = "guided particles" if self.is_guided else "unguided particles"
        reason = f"a guide changes the variance of mass and mean from {before:.2g} to {after:.2g}"
        self.job.record_decision("sampling", choice, reason)
        return guided if self.is_guided else unguided

    def _compute_ratios(self, snapshot: Snapshot) -> controller.ErrorRatios:
        has_mass = not self.equation.has_infinite_span or self.has_steady_mass(snapshot)
        quantities = "log_mass" if has_mass else "growth_rate", "mean", "covariance"
        return controller.compute_error_ratios(snapshot, quantities, self.job.rtol, self.job.atol)

    def _count_affordable(self, guide: Guide | None = None) -> float:
        """Return how many particles the remaining budget pays for, at the current resolution."""
        resolution = replace(self.resolution, guide=guide)
        return self.job.work_left / estimate_work(self.job, resolution, 1, xla=True)

    @property
    def _max_particle_count(self) -> int:
        return 1 << (MAX_POPULATION_ELEMENTS // self.equation.state_dim).bit_length() - 1

    def _describe_miss(self, snapshot: Snapshot) -> str:
        ratios, job = self._compute_ratios(snapshot), self.job
        remedy = "Give atol, since it may be 0."
        if ratios.quantity != "growth_rate" or ratios.total * job.rtol < 1:
            seconds = 4 * job.engine.work * ratios.total**2
            name, tolerance = ("rtol", job.rtol) if job.rtol else ("atol", job.atol)
            remedy = (
                f"Pass {name}={2 * ratios.total * tolerance:.2g}, or max_seconds={seconds:.0f}."
            )
        quantity = ratios.quantity.removeprefix("log_")
        return f"The error of {quantity} is {ratios.total:.2g} times its tolerance. {remedy}"


def _measure_variance(snapshot: Snapshot) -> float:
    """Return a fine population's relative variance in mass and mean, from both resolutions."""
    total_variance = np.trace(snapshot.covariance.value) or np.inf
    fine, coarse = (
        level.log_mass.var() + level.mean.var(0).sum() / total_variance
        for level in (snapshot.fine, snapshot.coarse)
    )
    return float(fine + coarse / COARSE_DIVISOR) / 2


def describe_limitation(attempt: Attempt) -> str:
    """Return why no error bound holds, or ""."""
    snapshot = attempt.snapshots[-1]
    if not attempt.is_resolved:
        return (
            f"{len(attempt.fine.nodes) - 1:,} steps do not resolve the equation's time scales, "
            "so there is no error bound. Shorten tspan, or cap the fastest rate."
        )
    if snapshot.has_collapsed:
        return (
            f"The weights collapsed onto {np.median(snapshot.fine.effective_count):.0f} of "
            f"{attempt.fine.particle_count:,} particles, so there is no error bound. Widen "
            "log_likelihood, move initial towards where p grows, or raise max_seconds."
        )
    if not controller.has_mixed(snapshot):
        return (
            f"No steady state was reached by t = {attempt.times[-1]:.3g}: individuals still "
            "depend on their earlier positions, so there is no error bound. Give a finite "
            "tspan, or raise max_seconds if they mix slowly."
        )
    return ""
