"""Multilevel Picard iteration (E, Hutzenthaler, Jentzen and Kruse): u at x0 without networks.

With U_0 = g, the iterate U_n is the mean of g at the paths' ends plus, for each l < n, the time
integral of F(U_l) - F(U_(l-1)) from M^(n - l) samples. At x0 each of these terms is sampled
until it is precise enough, and terms are added until they become negligible.
"""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np
import tensorflow as tf

from highdim_tf._core import checks
from highdim_tf._core.accuracy import (
    CONFIDENCE_FACTOR,
    ErrorParts,
    Evidence,
    bound_two_level_bias,
    estimate_rounding_error,
)
from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.stats import SolveStats
from highdim_tf._core.types import Arrays
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import make_grid, make_pilot_grid
from highdim_tf._estimation.running_mean import RunningMean
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._pilot.time_scan import TimeScan, estimate_unresolved_error
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.replicas import Shards
from highdim_tf._solvers.controller import Approximation, run_adaptively
from highdim_tf._solvers.picard_tree import PAYOFF_TERM, PicardTree
from highdim_tf._solvers.solver import Outcome, Solver, describe_shortfall, search_rare_events

# Three increments are the fewest that show the decay rate of the series.
FIRST_LEVELS = 3
# No budget reaches these limits, and one sample with more paths would not fit in memory.
MAX_LEVELS, MAX_SUBSTEPS, MAX_PATHS = 10, 256, 2**24
# The initial samples of the payoff term. Each level takes fewer, down to enough for its variance.
FIRST_SAMPLES, MIN_SAMPLES = 2048, 32
# With a decay rate closer to 1, sampling error alone would make the tail estimate unbounded.
MAX_DECAY = 0.9
# The fractions of the target error for one bias, and for the measured bias of the substeps.
BIAS_FRACTION, STEPPING_FRACTION = 0.4, 0.25
# The last term, and the tail, are significant beyond these many standard errors.
SIGNIFICANT_TERM_ERRORS, SIGNIFICANT_TAIL_ERRORS = 1.5, 6
# A new level or step size needs this many times its initial work to remain in the budget.
WORK_MARGIN = 3
# The maximum work of a batch, so that the clock is polled and checkpoints are written often.
BATCH_WORK = 2
# The term index of the samples that measure the bias of the substeps.
STEPPING_TERM = -2


@dataclass(frozen=True, eq=False, repr=False)
class MultilevelPicard(Solver):
    """A network-free solver for u at x0, to check another method against.

    It handles f of `t, x, u`, summed integrals and Neumann boxes. Its cost grows exponentially
    with the horizon times the rate dF/du.

    Args:
        levels: The number of Picard iterations, at least 2. By default as many as are needed.
        branching: M, the factor by which the inner samples grow from level to level.
    """

    _: KW_ONLY
    levels: int | None = None
    branching: int = 4

    def __post_init__(self) -> None:
        self._set("branching", checks.check_integer("branching", self.branching, minimum=2))
        if self.levels is not None:
            self._set("levels", checks.check_integer("levels", self.levels, minimum=2))
        if (paths := (2 * self.branching) ** ((self.levels or FIRST_LEVELS) - 1)) > MAX_PATHS:
            raise ValueError(
                f"levels and branching ask for about {paths:,} paths per sample; the limit is "
                f"{MAX_PATHS:,}. Lower them."
            )

    def check(self, equation: Equation, dt: float | None) -> None:
        self._reject_unsupported(
            {
                "a gradient term": equation.source.names & {"grad_u", "grad_u_y"},
                "a dict of integrals": equation.source.keys,
                "jumps": equation.jump_process,
                "an obstacle": equation.obstacle,
                "dirichlet": equation.dirichlet,
                "a Robin flux": equation.robin,
                "events": equation.events,
                "an infinite tspan": equation.is_stationary,
                "x0_sample or parameters": equation.is_region,
                "breakpoints in mu or sigma": equation.breakpoints.size
                and not equation.diffusion.is_exact,
            }
        )
        make_grid(equation, dt or equation.horizon)

    def run(self, job: Job) -> Outcome:
        return run_adaptively(job, PicardSeries(job, self))


class PicardSeries(Approximation):
    """The Picard series at x0, with a `RunningMean` per term."""

    def __init__(self, job: Job, solver: MultilevelPicard) -> None:
        self.job, self.solver, self.equation = job, solver, job.engine.equation
        self.moments: dict[int, RunningMean] = {}
        self.batch_count, self.unresolved = 0, 0.0
        has_exact_paths = self.equation.has_exact_paths
        self.substeps = (
            1
            if has_exact_paths
            else 2 * math.ceil(self.equation.horizon / job.dt / 2)
            if job.dt
            else 8
        )
        self.scan = None if has_exact_paths else TimeScan(job, with_f=False)
        self._resolve_coefficients()
        nodes = make_pilot_grid(self.equation, 8)
        self.rare_events = search_rare_events(job, nodes)
        pilot = PilotRun(job.engine, nodes, 2048, job.create_rng("pilot"), None, None)
        self.pilot_stats = pilot.broadcast_statistics()
        job.engine.cost.set_total(0)
        self._restart()
        self._update()

    @property
    def meets_target(self) -> bool:
        return self.error_parts.total <= self.target_error

    def _update(self) -> None:
        self.value, self.error_parts = self._estimate()
        magnitude, error = abs(self.value), self.error_parts.total
        self.target_error = self.job.get_target_error(
            magnitude, error, self.pilot_stats.g_magnitude
        )
        self.job.monitor.report_estimate(self.value, error, self.job.get_tolerance(magnitude))

    def build_outcome(self) -> Outcome:
        job, value, parts = self.job, self.value, self.error_parts
        magnitude = max(abs(self.moments[PAYOFF_TERM].mean), self.pilot_stats.g_magnitude)
        if parts.fit > max(abs(value), magnitude):
            raise DivergenceError(
                "The Picard iterates do not converge: tspan is too long for this f, or the "
                "solution blows up. Shorten tspan, or use DeepSplitting."
            )
        remedies = {"fit": "raise levels or max_seconds, or use DeepSplitting"}
        remedies |= {"time_step": "lower dt"} if job.dt else {}
        nodes = np.linspace(0, self.equation.horizon, self.substeps + 1)
        step_ratio = self.equation.rate_profile.compute_max_step_ratio(nodes)
        rounding = estimate_rounding_error(
            self.equation.dtype, abs(value), self.pilot_stats.g_magnitude
        )
        is_constant = self.moments[PAYOFF_TERM].standard_error <= rounding
        evidence = Evidence(
            step_ratio * (self.substeps > 1), self.rare_events.is_flat and is_constant
        )
        message = describe_shortfall(job, parts, abs(value), self.pilot_stats, remedies)
        path_count = int(sum(accumulator.sums[0] for accumulator in self.moments.values()))
        stats = SolveStats("none", "multilevel_picard", self.substeps, path_count)
        return Outcome(value, parts, message, evidence=evidence, stats=stats)

    def _resolve_coefficients(self) -> None:
        """Double `substeps` until they resolve the variation of mu and sigma."""
        if self.scan:
            halvings, self.unresolved = self.scan.count_halvings(
                np.linspace(0, self.equation.horizon, self.substeps + 1),
                lambda times: not self.job.dt and self.substeps * 2**times <= MAX_SUBSTEPS,
            )
            self.substeps *= 2**halvings

    def _restart(self) -> None:
        """Discard all samples, and take the initial samples of each term."""
        levels = 0 if self.equation.source.is_zero else self.solver.levels or FIRST_LEVELS
        self.moments = {}
        for term in (*[STEPPING_TERM] * (self.substeps > 1), PAYOFF_TERM, *range(levels)):
            self._sample(term, self._get_initial_count(term))

    def _get_initial_count(self, term: int) -> int:
        return max(FIRST_SAMPLES // self.solver.branching ** max(term, 0), MIN_SAMPLES)

    def _estimate(self) -> tuple[float, ErrorParts]:
        """Return the sum of the terms and its error components. `fit` bounds the series' tail."""
        terms = [accumulator for term, accumulator in self.moments.items() if term != STEPPING_TERM]
        value = sum(accumulator.mean for accumulator in terms)
        sampling = CONFIDENCE_FACTOR * math.hypot(
            *(accumulator.standard_error for accumulator in terms)
        )
        sampling += self.rare_events.bound_unsampled(self.moments[PAYOFF_TERM].sums[0])
        stepping = self.moments.get(STEPPING_TERM)
        time_step = (
            bound_two_level_bias(stepping.mean, stepping.standard_error) if stepping else 0.0
        )
        time_step += estimate_unresolved_error(self.unresolved, abs(value), self.pilot_stats)
        tail = estimate_rounding_error(
            self.equation.dtype, abs(value), self.pilot_stats.g_magnitude
        )
        if len(terms) > 2:
            previous, last = terms[-2:]
            # The tail is assumed to decay like the RMS of the last two terms' samples.
            decay = min(
                math.sqrt(last.square / previous.square) if previous.square else 0, MAX_DECAY
            )
            tail += max(abs(last.mean) + last.standard_error, decay * abs(previous.mean) / 2) * max(
                decay / (1 - decay), 1
            )
        missed_mass = self.pilot_stats.estimate_draw_error(self.equation.horizon)
        parts = ErrorParts(sampling, time_step, tail, missed_mass)
        if not math.isfinite(value + parts.total):
            raise DivergenceError(
                "The Picard iterates reached NaN or infinity. Shorten tspan, check that f is "
                "finite for all u, or use DeepSplitting."
            )
        return value, parts

    def refine(self) -> bool:
        """Add a level or halve the step, if its bias is significant and the budget allows it."""
        job, top_level, parts = self.job, max(self.moments), self.error_parts
        target_error = self.target_error
        last, stepping = self.moments[top_level], self.moments.get(STEPPING_TERM)
        if (
            top_level > 0
            and parts.fit > BIAS_FRACTION * target_error
            and (
                abs(last.mean) > SIGNIFICANT_TERM_ERRORS * last.standard_error
                or parts.fit > SIGNIFICANT_TAIL_ERRORS * last.standard_error
            )
        ):
            growth = (2 + bool(self.equation.source.terms) * 2) * self.solver.branching
            cost = growth * last.work / last.sums[0] * self._get_initial_count(top_level + 1)
            if (
                not self.solver.levels
                and top_level + 1 < MAX_LEVELS
                and cost < job.work_left / WORK_MARGIN
            ):
                reason = f"the tail {parts.fit:.2g} is large for the target {target_error:.2g}"
                job.record_decision("refinement", f"{top_level + 2} Picard levels", reason)
                self._sample(top_level + 1, self._get_initial_count(top_level + 1))
                self._update()
                return True
        needs_steps = stepping and abs(stepping.mean) > max(
            STEPPING_FRACTION * target_error, 2 * stepping.standard_error
        )
        needs_steps = (
            needs_steps
            or estimate_unresolved_error(self.unresolved, 0, self.pilot_stats)
            > BIAS_FRACTION * target_error
        )
        is_affordable = (
            WORK_MARGIN * sum(accumulator.work for accumulator in self.moments.values())
            < job.work_left
        )
        if needs_steps and is_affordable and not job.dt and self.substeps < MAX_SUBSTEPS:
            self.substeps *= 2
            self._resolve_coefficients()
            reason = f"the bias {parts.time_step:.2g} is large for the target {target_error:.2g}"
            job.record_decision("refinement", f"{self.substeps} steps", reason)
            self._restart()
            self._update()
            return True
        return False

    def sample(self) -> bool:
        """Sample the term with the largest error reduction per unit of work."""
        top_level, parts = max(self.moments), self.error_parts
        last, stepping = self.moments[top_level], self.moments.get(STEPPING_TERM)
        # The error reduction from doubling each term's samples, up to a common factor.
        total = parts.sampling / CONFIDENCE_FACTOR
        gains = {
            term: CONFIDENCE_FACTOR * accumulator.standard_error**2 / (total or 1)
            for term, accumulator in self.moments.items()
        }
        gains[top_level] += last.standard_error * (top_level > 0)
        if stepping:
            gains[STEPPING_TERM] = 2 * stepping.standard_error
        gains[PAYOFF_TERM] += 2 * (
            self.rare_events.bound_unsampled(self.moments[PAYOFF_TERM].sums[0])
            - self.rare_events.neglected
        )
        if sum(gains.values()) <= 0.05 * parts.total:
            return False
        term = max(
            gains,
            key=lambda term: (
                (gains[term] + 1e-300 * (term == PAYOFF_TERM)) / self.moments[term].work
            ),
        )
        accumulator = self.moments[term]
        self._sample(term, int(accumulator.sums[0] * min(1, BATCH_WORK / accumulator.work)))
        self._update()
        return True

    def _sample(self, term: int, count: int) -> None:
        engine, accumulator = self.job.engine, self.moments.setdefault(term, RunningMean())
        start_work, self.batch_count = engine.work, self.batch_count + 1
        label = f"picard{self.batch_count}-substeps{self.substeps}"
        accumulator.add_sums(self.job.run_checkpointed(label, self._run_batch, term, count)["sums"])
        accumulator.work += engine.work - start_work

    def _run_batch(self, term: int, count: int) -> Arrays:
        """Return `sums`: the count, sum and sum of squares of about `count` samples of `term`."""
        replicas = self.job.engine.replicas
        count = math.ceil(count / replicas.strategy.num_replicas_in_sync)
        start = Shards(np.zeros((replicas.local_count, 1))), self.job.engine.tile_x0()

        def sample_term(term: int, merged: int = 1) -> Shards:
            tree = PicardTree(
                self.job,
                self.solver.branching,
                self.substeps,
                merged,
                self.pilot_stats,
                (self.batch_count, term),
            )
            return tree.sample_term(term, *start, count, self.rare_events.proposal)

        if term == STEPPING_TERM:
            leading = [PAYOFF_TERM] if self.equation.source.is_zero else [PAYOFF_TERM, 0, 1]
            differences = (
                replicas.map_shards(tf.subtract, sample_term(each), sample_term(each, 2))
                for each in leading
            )
            values = replicas.map_shards(lambda *parts: tf.add_n(parts), *differences)
        else:
            values = sample_term(term)
        powers = replicas.map_shards(
            lambda v: tf.reduce_sum(tf.concat([tf.ones_like(v), v, v * v], 0), 1), values
        )
        return {"sums": replicas.sum_shards(powers)}
