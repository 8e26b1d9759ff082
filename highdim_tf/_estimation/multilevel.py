"""Multilevel Monte Carlo for u or a derivative: many paths on a cheap level, few on the others.

The estimate sums up to three independent terms. `base` is the cheap level, `check` is the bias of
reverse-mode differentiation on that level, and `joint` is the extrapolation minus the cheap level.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from highdim_tf._core.accuracy import CONFIDENCE_FACTOR, Evidence, estimate_rounding_error
from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array
from highdim_tf._estimation import error_model
from highdim_tf._estimation.error_model import SIGNIFICANCE_FACTOR, LevelDifferences, Measurement
from highdim_tf._estimation.exercise_levels import STRIDES
from highdim_tf._estimation.model_free import should_use_xla, supports_model_free
from highdim_tf._estimation.moments import compute_covariance, compute_level_weights
from highdim_tf._estimation.quantities import DerivativeMethod, Quantity, Sensitivity
from highdim_tf._estimation.readout import (
    GROUP_COUNT,
    Batch,
    DirectScheme,
    PathSampler,
    PathScheme,
    build_levels,
)
from highdim_tf._estimation.reductions import compute_second_moments, concatenate_columns
from highdim_tf._estimation.remainder import Remainder, select_measured_nodes
from highdim_tf._estimation.residual import COLUMN_COUNT, DEFECT, DRAW_BIAS, UNRESOLVED
from highdim_tf._estimation.richardson import Richardson
from highdim_tf._estimation.running_mean import RunningMean
from highdim_tf._pilot.rare_events import RareEvents

# The element count of the first batch's start points, and the limits on its path count.
FIRST_ELEMENTS, MIN_PATHS, FIRST_PATHS = 2**18, 256, 4096
# A loose tolerance starts on fewer paths.
PATHS_TIMES_RTOL = 30
# Limits on a batch's noise elements and paths. Larger batches are no faster per path.
NOISE_ELEMENTS, MAX_PATHS = 2**23, 2**16
# A model-free path needs this many times less memory.
MODEL_FREE_BATCH_FACTOR = 8
# The fewest groups that give a usable variance estimate.
MIN_GROUPS = 12
# Each group of a weighted sum takes its own reverse pass, whose overhead equals the arithmetic of
# about this many paths. So it starts with fewer groups.
REVERSE_PATHS, MIN_WEIGHTED_GROUPS = 2048, 6
# The difference step is this multiple of sqrt(rtol), so its bias is a small fraction of rtol.
STEP_FACTOR, MIN_STEP, MAX_STEP = 0.6, 0.01, 0.12
# The relative bias of a difference over its squared step, if u varies on the paths' scale.
TRUNCATION_FACTOR = 0.25
# Halve the difference step or the time step once its bias exceeds this fraction of the target.
BIAS_FRACTION = 0.4
MAX_REFINEMENTS = 6
# Tuning discards all samples, so it needs a forecast work of this many first batches.
TUNING_WORK_MULTIPLE = 15
# It may lengthen the difference step to this, or until its bias is this fraction of the target.
MAX_TUNED_STEP, TUNED_BIAS_FRACTION = 0.2, 0.3
# Tracing a reverse pass takes about this much work.
TRACING_WORK = 1.5
# The relative difference step of `check`. The first batch must still sample discontinuities.
CHECK_STEP_FACTOR = 0.1
# Single-step paths start with this many times the samples, so `check` can be as much shorter.
DIRECT_PATHS = 10
# The cost of a single-step path, in model evaluations.
DIRECT_COST = 0.5
# A derivative gains less than u from the model's control variates, and reverse passes through the
# model cost more. Together that favours single-step paths by about this factor.
DIRECT_GAIN = 30.0
# Sobol points gain about this factor on a payoff, and again over the model for each derivative.
SOBOL_GAIN = 4.0
# The relative perturbation of a variable that measures the remainder's dependence on it.
TRIAL_PERTURBATION = 0.05
# The sums without their control variates, which often differ least between two levels.
PLAIN_WEIGHTS = np.eye(COLUMN_COUNT)[DEFECT] - np.eye(COLUMN_COUNT)[DRAW_BIAS]


@dataclass
class Result:
    value: Array
    error: Array
    # The standard error of `value`.
    standard_error: Array
    # The name of the largest error component, if the error exceeds the target.
    largest_part: str = ""


class Multilevel:
    """Estimates a `Quantity`. A pilot run on u selects the control variates and the cheap level."""

    # The cheap level's index, its column weights, and the column weights for level differences.
    base_level: int
    base_weights: Array
    joint_weights: Array
    # The single step to g, if it is exact enough, and whether it is the cheap level.
    direct: DirectScheme | None
    is_direct: bool

    def __init__(
        self,
        readout: PathSampler,
        kind: type[Quantity],
        rtol: float,
        rng: np.random.Generator,
        bias: float | None = None,
        rare_events: RareEvents | None = None,
    ) -> None:
        """`bias` bounds the effect of the model's approximation error on u; `None` measures it."""
        self.readout, self.job, self.engine = readout, readout.job, readout.engine
        self.equation, self.rng, self.rare_events = readout.equation, rng, rare_events
        self.halvings, self.is_weighted = 0, readout.point_weights is not None
        self.difference_step = float(np.clip(STEP_FACTOR * math.sqrt(rtol), MIN_STEP, MAX_STEP))
        requested = min(FIRST_ELEMENTS // self.equation.state_dim, PATHS_TIMES_RTOL / rtol)
        self.first_path_count = int(np.clip(requested, MIN_PATHS, FIRST_PATHS))
        self.kind = kind
        self.quantity = kind(readout, self._run_pilot(kind.order))
        if not self.quantity.order:
            # `_compute_result` takes the maximum of the reward and the continuation value.
            readout.stopped[:] = False
        self.bias: float = self._estimate_approximation_error() if bias is None else bias
        self.variable_error_fraction: float | None = None
        self.terms: dict[str, RunningMean] = {}
        # Whether `base` and `joint` use reverse mode, and which have not tried the other method.
        self.uses_reverse = {"base": False, "joint": False}
        self.untried = set(self.uses_reverse if self.quantity.may_reverse else ())
        # The work of all terms' first batches.
        self.initial_work = 0.0

    def run(self, target_error: Callable[[Array], float], budget: float) -> Result:
        """Sample until the error's norm is `target_error(value)`, or the work is `budget`."""
        refinements, is_tuned, best = 0, not self.quantity.order, None
        self._initialise_terms()
        while True:
            result, parts, biases = self._compute_result()
            target, error = target_error(result.value), _norm(result.error)
            if error <= target:
                return result
            result.largest_part = max(parts, key=parts.__getitem__)
            best = min(best or result, result, key=lambda candidate: _norm(candidate.error))
            work_left = budget - self.engine.work
            if work_left <= 0 or self.job.is_out_of_time:
                return best
            biased = [name for name in biases if biases[name] > BIAS_FRACTION * target]
            if not self.richardson.may_refine:
                biased = [name for name in biased if name != "time_step"]
            irreducible = parts["fit"] + sum(biases.values())
            if biased and refinements < MAX_REFINEMENTS and 3 * self.initial_work < work_left:
                refinements += 1
                self._refine(biased)
                continue
            if irreducible > target and error - irreducible < irreducible / 2:
                return best
            growth = (
                (error - irreducible) / max(target - irreducible, irreducible / 4, 1e-300)
            ) ** 2
            name = self._select_term()
            term_work, group = self.terms[name].work, "joint" if name == "joint" else "base"
            if group in self.untried and min(growth * term_work, work_left) > TRACING_WORK:
                self._try_other_method(group)
            elif (
                not is_tuned
                and min(growth * term_work, work_left) > TUNING_WORK_MULTIPLE * self.initial_work
            ):
                is_tuned = True
                self._tune_differences(
                    result.standard_error,
                    0 if refinements else target / (parts["difference"] + 1e-300),
                )
            else:
                self._sample_more(name, min(np.clip(growth - 1, 0.2, 2) * term_work, work_left))

    def sample_roughly(self) -> Array:
        """Return an estimate from one batch on the cheap level, without an error bound."""
        reverse = self.quantity.needs_reverse and self._can_reverse("base")
        scheme = self._get_scheme(self.base_level, self.base_weights)
        repeats = math.ceil(MIN_PATHS / len(self.readout.points))
        batch = self.readout.create_batch(1, repeats, scheme.level, self.rng)
        method = DerivativeMethod(self.difference_step, reverse)
        return finite_or_zero(self.quantity.sample_variate(batch, scheme, method)[0])

    @property
    def evidence(self) -> Evidence:
        nodes = self.richardson.levels[0].nodes
        is_constant = _norm(self._total_error) <= self._rounding
        lacks_variance = bool(self.rare_events and self.rare_events.is_flat and is_constant)
        return Evidence(self.equation.rate_profile.compute_max_step_ratio(nodes), lacks_variance)

    def validate_bound(self, result: Result) -> Result:
        """Return `result`, with an infinite error if its samples support no bound."""
        if not (limit := error_model.find_violated_assumption(self.evidence)):
            return result
        return Result(
            result.value, np.full_like(result.error, np.inf), result.standard_error, limit
        )

    def _build_levels(self, halvings: int, is_model_free: bool) -> Richardson:
        equation, readout = self.equation, self.readout
        richardson = build_levels(equation, readout.s, readout.model.nodes, halvings, is_model_free)
        if richardson.has_boundary_shifts and readout.model.diagnostics.has_narrow_stopping_region:
            richardson = richardson.for_narrow_stopping_region(equation)
        if self.kind is Sensitivity and equation.source.nonlocal_count and not equation.is_american:
            # The adjoint's jumps are accurate to first order. For u they weight only small defects,
            # but here they weight the derivative of F itself.
            return replace(richardson, biases=tuple(STRIDES))
        return richardson

    def _run_pilot(self, order: int) -> Array:
        """Select levels and control variates, and return the paths' standard deviation by point."""
        readout, engine, model = self.readout, self.engine, self.readout.model
        self.richardson = self._build_levels(0, False)
        levels, count = self.richardson.levels, len(readout.points)
        batch = readout.create_batch(
            1, max(self.first_path_count // 2 // count, GROUP_COUNT), levels[0], self.rng
        )
        x, last = readout.to_device(batch.x), len(levels[0].nodes) - 1
        self.measured_nodes = select_measured_nodes(engine, levels[0])
        self.pilot_nodes = levels[0].nodes
        start, finest = readout.compute_residual(
            batch, levels[0], x, snapshot_nodes=(*self.measured_nodes, last)
        )
        sums = [finest.sums]
        # Only the single step to g takes the explicit rule.
        sums += [
            readout.compute_residual(batch, level, x)[1].sums
            for level in levels[1:]
            if level.order > 1
        ]
        self.snapshots, self.direct = finest.snapshots, None
        if len(sums) < len(levels):
            self.direct = DirectScheme(
                levels[-1], PLAIN_WEIGHTS, self._estimate_discount(batch, last)
            )
            defects = readout(batch, self.direct).ravel() - start["u"].values()
            sums.append(x.shard_like(np.outer(defects, np.eye(COLUMN_COUNT)[DEFECT]), np.float64))
        moments = compute_second_moments(engine, concatenate_columns(engine, sums))
        self.combination = compute_level_weights(moments, 0)
        self.is_unresolved = self.richardson.has_three_levels and _has_unresolved_rate(moments, 2)
        relative_cost = self._choose_base_level(moments, order)
        if readout.shared_paths:
            self._try_model_free(math.inf, order)
        elif not self.direct and supports_model_free(self.equation):
            self._try_model_free(relative_cost, order)

        u = start["u"].values() + finest.sums.numpy() @ self.combination
        u = u.reshape(-1, count).mean(0)
        self.pilot_u, self.correction = u, u - start["u"].values().reshape(-1, count).mean(0)
        readout.stopped = readout.evaluate_reward(readout.points) > u
        self.magnitude = float(np.abs(u).max())
        self.draw_bias = abs(moments[0, 1 + DRAW_BIAS] / moments[0, 0])
        end_points = self.snapshots[last].x.values().reshape(batch.x.shape[1:])
        model_scale = model.diagnostics.scale * math.sqrt(1 - readout.s / self.equation.horizon)
        path_scale = np.nan_to_num(end_points.std(0))
        return np.where(
            path_scale > 1e-3 * model_scale, np.minimum(path_scale, model_scale), model_scale
        )[:, : self.equation.dim]

    def _try_model_free(self, cost: float, order: int) -> None:
        """Switch to model-free levels if `_choose_base_level` rates them below `cost`."""
        readout = self.readout
        previous = (self.richardson, self.base_level, self.base_weights, self.joint_weights)
        previous_direct, self.direct = (self.direct, self.is_direct), None
        # A weighted sum is the gradient of a loss. Its tolerance is loose, so it starts coarser.
        halvings = -int(math.log2(self.equation.substeps)) if self.is_weighted else 0
        self.richardson = self._build_levels(halvings, True)
        levels = self.richardson.levels
        repeats = max(self.first_path_count // len(readout.points), GROUP_COUNT)
        batch = readout.create_batch(1, repeats, levels[0], self.rng)
        sums = [
            readout.compute_residual(batch, level, readout.to_device(batch.x))[1].sums
            for level in levels
        ]
        # Differences between the points' means are not sampling variance.
        paths = (
            concatenate_columns(self.engine, sums)
            .values()
            .reshape(repeats, len(readout.points), -1)
        )
        paths = np.c_[np.ones(sums[0].size), (paths - paths.mean(0)).reshape(sums[0].size, -1)]
        if self._choose_base_level(paths.T @ paths, order) < cost:
            self.halvings = halvings
        else:
            self.richardson, self.base_level, self.base_weights, self.joint_weights = previous
            self.direct, self.is_direct = previous_direct

    def _estimate_discount(self, batch: Batch, last: int) -> float:
        """Return the mean discount factor of g: the adjoint at the end of the pilot's paths."""
        weight = batch.noises[0].weight
        adjoint = finite_or_zero(self.snapshots[last].adjoint.values())
        return float(adjoint.mean() / (weight.values().mean() if weight else 1))

    def _choose_base_level(self, moments: Array, order: int) -> float:
        """Select the cheap level and the weights, and return sqrt(work) per unit of variance."""
        levels, covariance = self.richardson.levels, compute_covariance(moments)
        identity = np.eye(len(levels))
        target = identity[0] + self.richardson.build_contrasts()[0]
        # The model is also evaluated at both ends.
        costs = [level.cost + 2 for level in levels]
        if levels[0].is_model_free:
            costs = [level.cost / SOBOL_GAIN ** (1 + order) for level in levels]
        costs[-1] = DIRECT_COST * DIRECT_GAIN**-order if self.direct else costs[-1]

        def compute_variance(weights: Array) -> float:
            return max(float(np.nan_to_num(weights @ covariance @ weights, nan=np.inf)), 0)

        def evaluate_option(index: int, shared: Array) -> tuple[float, int, Array, Array]:
            level_weights = compute_level_weights(moments, index)
            root_work = math.sqrt(
                compute_variance(np.kron(identity[index], level_weights)) * costs[index]
            )
            root_work += math.sqrt(
                compute_variance(np.kron(target - identity[index], shared)) * sum(costs)
            )
            return root_work, index, level_weights, shared

        options = [
            evaluate_option(i, shared)
            for i in range(len(levels))
            for shared in (PLAIN_WEIGHTS, self.combination)
        ]
        root_work, self.base_level, self.base_weights, self.joint_weights = min(
            options, key=lambda option: option[0]
        )
        self.is_direct = bool(self.direct) and self.base_level == len(levels) - 1
        return root_work

    def _estimate_approximation_error(self) -> float:
        """Bound the second-order remainder, the bias of the draws of y, and the truncation."""
        pilot_stats = self.readout.model.pilot_stats
        missed_mass = pilot_stats.estimate_draw_error(self.equation.horizon)
        self.remainder = self._estimate_remainder()
        start_remainder = self._make_remainder().measure_start(
            lambda: self.readout.to_device(self.readout.points), self.pilot_u, self.correction
        )
        draw_bias = error_model.bound_draw_bias(self.draw_bias, self.engine.draws)
        return self.remainder + start_remainder + missed_mass + pilot_stats.truncation + draw_bias

    def _estimate_remainder(self) -> float:
        if self.equation.is_linear:
            return 0.0
        visits = {n: self.snapshots[n] for n in self.measured_nodes}
        return float(self._make_remainder().run(visits, 2 * self.first_path_count)["bound"])

    def _make_remainder(self) -> Remainder:
        model = self.readout.model
        level = build_levels(self.equation, self.readout.s, model.nodes, 0).levels[0]
        return Remainder(self.engine, model, level, self.combination, self.rng, lambda: None)

    def _initialise_terms(self) -> None:
        """Sample the first batches.

        Reverse mode is slow to trace, so they use it only for single-step paths or if required.
        """
        if self.quantity.may_reverse and (self.is_direct or self.quantity.needs_reverse):
            self.uses_reverse["base"] = self._can_reverse("base")
            self.uses_reverse["joint"] = self.uses_reverse["base"] and not self.is_direct
        if self.quantity.needs_reverse:
            self.untried -= {group for group, reverses in self.uses_reverse.items() if reverses}
        self._restart_terms("joint")
        self._restart_terms("base")
        self.initial_work = sum(term.work for term in self.terms.values())

    def _refine(self, biased: list[str]) -> None:
        """Halve the steps that `biased` names, and restart the affected terms."""
        readout, initial_work = self.readout, self.engine.work
        self.difference_step /= 2 if "difference" in biased else 1
        self.halvings += "time_step" in biased
        is_model_free = self.richardson.levels[0].is_model_free
        self.richardson = self._build_levels(self.halvings, is_model_free)
        if self.is_unresolved and "time_step" in biased:
            # The shorter steps may resolve the rate.
            levels = self.richardson.levels[:3:2]
            repeats = self.first_path_count // len(readout.points)
            batch = readout.create_batch(1, max(repeats, GROUP_COUNT), levels[0], self.rng)
            x = readout.to_device(batch.x)
            sums = concatenate_columns(
                self.engine, [readout.compute_residual(batch, k, x)[1].sums for k in levels]
            )
            self.is_unresolved = _has_unresolved_rate(compute_second_moments(self.engine, sums), 1)
        self._restart_terms("joint")
        if "difference" in biased or not self.is_direct:
            self._restart_terms("base")
        self.initial_work = self.engine.work - initial_work

    def _tune_differences(self, standard_error: Array, bias_headroom: float) -> None:
        """Adapt finite differences to `standard_error`. `bias_headroom` is target / bias."""
        if self.uses_reverse["base"]:
            return
        joint, base = self.terms["joint"], self.terms["base"]
        # If a longer difference is nearly independent, as at a jump, it is also less noisy.
        step_change_error = 3 * _norm(joint.student_error[1]) * math.sqrt(joint.paths / base.paths)
        longer_step = min(
            self.difference_step * math.sqrt(TUNED_BIAS_FRACTION * bias_headroom), MAX_TUNED_STEP
        )
        lengthens = (
            step_change_error > _norm(base.student_error) / 2
            and longer_step > 1.2 * self.difference_step
        )
        if self.quantity.reallocate_paths(standard_error) or lengthens:
            self.difference_step = longer_step if lengthens else self.difference_step
            self._restart_terms("joint")
            self._restart_terms("base")

    def _can_reverse(self, term_name: str) -> bool:
        path_scheme = self._get_scheme(
            0 if term_name == "joint" else self.base_level, self.base_weights
        )
        try:
            self.readout.differentiate(
                self.readout.create_batch(1, 8, path_scheme.level, self.rng), path_scheme
            )
        except LookupError:
            # An operation has no derivative.
            self.quantity.may_reverse, self.untried = False, set()
        return self.quantity.may_reverse

    def _try_other_method(self, term_name: str) -> None:
        """Keep finite differences or reverse mode for `term_name`, whichever is more efficient."""

        def estimate_cost() -> float:
            return sum(
                _norm(self._get_standard_error(k)) * math.sqrt(v.work)
                for k, v in self.terms.items()
            )

        self.untried.remove(term_name)
        previous_effort, state = estimate_cost(), (dict(self.terms), dict(self.uses_reverse))
        if self.uses_reverse[term_name] or self._can_reverse(term_name):
            self.uses_reverse[term_name] ^= True
            self._restart_terms(term_name)
            if not estimate_cost() < previous_effort:
                self.terms, self.uses_reverse = state

    def _restart_terms(self, term_name: str) -> None:
        """Restart the term `term_name`, and with `base` also `check`."""
        names = [term_name]
        if term_name == "base":
            self.terms.pop("check", None)
            names += ["check"] * self.uses_reverse[term_name]
        min_groups = (
            MIN_WEIGHTED_GROUPS if self.is_weighted and self.quantity.groups == 1 else MIN_GROUPS
        )
        for name in names:
            self.terms[name] = RunningMean()
            while self.terms[name].groups < min_groups:
                self._sample(name, 0)

    def _get_standard_error(self, name: str) -> Array:
        return np.asarray(self.terms[name].student_error[0])

    @property
    def _total_error(self) -> Array:
        """The standard error of the sum of the terms."""
        return np.asarray(
            np.linalg.norm([self._get_standard_error(name) for name in self.terms], axis=0)
        )

    def _bound_time_step_bias(self) -> Measurement:
        joint = self.terms["joint"]
        rows = map(Measurement, joint.mean[2:], joint.student_error[2:], strict=True)
        differences = LevelDifferences(*rows)
        return error_model.bound_entrywise_bias(self.richardson, differences, self.is_unresolved)

    def _select_term(self) -> str:
        """Return the name of the term with the largest error reduction per unit of work."""
        squares = {name: _norm(self._get_standard_error(name)) ** 2 for name in self.terms}
        total = math.sqrt(sum(squares.values())) + 1e-300
        gains = {name: CONFIDENCE_FACTOR * square / total for name, square in squares.items()}
        # The noise of a bias estimate adds to the error bound too.
        gains["joint"] += _norm(self._bound_time_step_bias().standard_error)
        return max(gains, key=lambda name: gains[name] / self.terms[name].work)

    def _sample_more(self, name: str, work: float) -> None:
        term = self.terms[name]
        # A few large groups would give an unreliable variance.
        target_work, max_paths = term.work + work, term.paths * min(3, self.quantity.groups / 4)
        while term.work < target_work and not self.job.is_out_of_time:
            self._sample(name, min((target_work - term.work) / term.work * term.paths, max_paths))

    def _sample(self, name: str, paths: float) -> None:
        """Add a batch of about `paths` paths per point to a term, and at least a first batch."""
        quantity, count, initial_work = self.quantity, len(self.readout.points), self.engine.work
        level = self.richardson.levels[0 if name == "joint" else self.base_level]
        factor = DIRECT_PATHS if self.is_direct and name != "joint" else 1
        min_rows = factor * self.first_path_count * min(quantity.groups / MIN_GROUPS, 1)
        if self.is_weighted:
            min_rows = max(min_rows, REVERSE_PATHS)
        shared = self.readout.shared_paths
        if shares_paths := bool(shared and level.is_model_free and not quantity.moves_points):
            assert shared
            count = len(shared.simulated)
        if self.readout.shares_noise:
            # The points' errors are correlated, so each needs enough paths for its own variance.
            min_rows = max(min_rows, count * MIN_PATHS * quantity.groups / GROUP_COUNT)
        # A reverse pass keeps the state at every node.
        max_rows = NOISE_ELEMENTS // (
            max(len(level.fine_nodes), 8) * max(self.equation.state_dim, 16)
        )
        method = self._get_method(name)
        max_rows = min(
            max_rows
            * (MODEL_FREE_BATCH_FACTOR if level.is_model_free and not method.reverse else 1),
            MAX_PATHS,
        )
        rows = min(max(paths * count, min_rows), max_rows)
        cycles = math.ceil(rows / (quantity.groups * count * quantity.cycle))
        # Short differences need distinct paths, or none might cross a discontinuity.
        is_quasi = (level.is_model_free or factor > 1) and (
            name == "base" or method.step_factor == 1 or self.is_weighted
        )
        # Sobol points are balanced in powers of two.
        repeats = quantity.cycle * (2 ** round(math.log2(cycles)) if is_quasi else cycles)
        batch = self.readout.create_batch(quantity.groups, repeats, level, self.rng)
        batch.cycle = quantity.cycle * is_quasi
        batch.shares_noise, batch.shares_paths = self.readout.shares_noise, shares_paths
        batch.xla = bool(level.is_model_free and rows == max_rows) and should_use_xla(
            self.engine, initial_work
        )
        # The control variate of a model with a kink is discontinuous, which short differences
        # amplify.
        is_plain = method.step_factor < 1 and self.readout.model.diagnostics.kinked
        combination = (
            PLAIN_WEIGHTS
            if is_plain and not self.equation.source.nonlocal_count
            else self.joint_weights
        )
        if name == "joint":
            means = self._sample_joint(batch, combination, method)
        elif name == "check":
            means = [
                np.subtract(
                    *quantity.sample(batch, self._get_scheme(self.base_level, combination), method)
                )
            ]
        else:
            means = [
                quantity.sample_variate(
                    batch, self._get_scheme(self.base_level, self.base_weights), method
                )
            ]
        self.terms[name].add(means, repeats, self.engine.work - initial_work)

    def _get_method(self, name: str) -> DerivativeMethod:
        reverse = self.uses_reverse["joint" if name == "joint" else "base"]
        # If paths are discontinuous in their start, short differences only add noise. The same
        # holds between levels that end at the same points, where the kinks of g cancel.
        is_discontinuous = self.equation.obstacle or self.equation.has_dirichlet_or_events
        if not reverse or is_discontinuous or (self.direct and name == "joint"):
            return DerivativeMethod(self.difference_step, reverse)
        return DerivativeMethod(
            self.difference_step, True, CHECK_STEP_FACTOR / (DIRECT_PATHS if self.is_direct else 1)
        )

    def _sample_joint(self, batch: Batch, shared: Array, method: DerivativeMethod) -> list[Array]:
        """Return the extrapolation minus the cheap level, the finite-difference bias, and then the
        fields of `LevelDifferences`."""
        quantity, identity = self.quantity, np.eye(len(self.richardson.levels))
        differences = error_model.compute_difference_weights(self.richardson)
        weights = np.r_[[identity[0] + differences[0] - identity[self.base_level]], differences]
        means = {
            index: quantity.sample(batch, self._get_scheme(index, shared), method)[0]
            for index in range(len(identity))
            if weights[:, index].any() or index == self.base_level
        }
        longer = exact = means[cheapest := max(means)]
        if quantity.order:
            doubled = method._replace(difference_step=2 * method.difference_step)
            longer = quantity.sample(batch, self._get_scheme(cheapest, shared), doubled)[0]
        terms = np.tensordot(weights[:, list(means)], list(means.values()), 1)
        return [terms[0], (longer - exact) / 3, *terms[1:]]

    def _get_scheme(self, index: int, combination: Array) -> PathScheme:
        level = self.richardson.levels[index]
        return self.direct if self.direct and level.order == 1 else PathScheme(level, combination)

    def _compute_result(self) -> tuple[Result, dict[str, float], dict[str, float]]:
        """Return the estimate, the norms of its error components, and the significant biases."""
        quantity, joint = self.quantity, self.terms["joint"]
        value = np.sum([term.mean[0] for term in self.terms.values()], 0)
        standard_error = self._total_error
        if not np.isfinite([value, standard_error]).all():
            raise DivergenceError(
                "The estimate reached NaN or infinity. Check that the problem's functions are "
                "finite around these points, and that the solution covers them."
            )
        time_step, truncation = self._bound_time_step_bias(), np.abs(joint.mean[1])
        measured = truncation * _compute_significant_fraction(truncation, joint.student_error[1])
        paths = self.terms["base"].paths
        rare_event_error = (
            self.rare_events.bound_unsampled(paths)
            if self.rare_events and not quantity.order
            else 0
        )
        # Of the two differences in a Hessian, one is never shortened.
        nominal = sum(
            TRUNCATION_FACTOR
            * (quantity.order - 1 + self._get_method(name).step_factor ** 2)
            * np.abs(part)
            for name, part in (("joint", joint.mean[0]), ("base", value - joint.mean[0]))
        ) * (self.difference_step**2 * bool(quantity.order))
        parts = {
            "sampling": CONFIDENCE_FACTOR * standard_error + rare_event_error,
            "time_step": time_step.value,
            "difference": np.maximum(nominal, 1.5 * measured),
            "fit": self._compute_error_floor(value),
        }
        fraction = _compute_significant_fraction(*time_step)
        biases = {
            "time_step": fraction * _norm(time_step.value),
            "difference": _norm(parts["difference"]),
        }
        # The noise of the bias estimate and that of the value add in quadrature.
        bias_noise = time_step.value * (1 - fraction)
        parts["time_step"] += (
            np.hypot(parts["sampling"], bias_noise) - parts["sampling"] - bias_noise
        )
        error = np.sum(list(parts.values()), 0)
        if not quantity.order:
            reward = self.readout.evaluate_reward(self.readout.points)
            error = np.where(reward > value + error, self._rounding, error)
            value = np.maximum(value, reward)
        return Result(value, error, standard_error), {k: _norm(v) for k, v in parts.items()}, biases

    @property
    def _rounding(self) -> float:
        return estimate_rounding_error(
            self.engine.dtype, self.magnitude, self.readout.model.pilot_stats.g_magnitude
        )

    def _compute_error_floor(self, value: Array) -> Array:
        """Return the error that more paths cannot reduce. The model's error varies on u's scale."""
        quantity, scale = self.quantity, self.quantity.scale
        entries = tuple(range(1, value.ndim))
        magnitudes = np.abs(value * scale)
        fractions = magnitudes / (np.sqrt(np.sum(magnitudes**2, entries, keepdims=True)) + 1e-300)
        fractions = np.maximum(fractions, 1 / math.sqrt(value[0].size))
        floor = (
            fractions
            * (self.bias + self._rounding / (2 * self.difference_step) ** quantity.order)
            / scale
        )
        if isinstance(quantity, Sensitivity):
            if self.variable_error_fraction is None:
                self.variable_error_fraction = self._estimate_cross_term(quantity, value)
            floor += self.variable_error_fraction * np.abs(value)
        return np.asarray(floor)

    def _estimate_cross_term(self, quantity: Sensitivity, value: Array) -> float:
        """Bound the remainder's derivative in the variable, as a fraction of `value`.

        The model does not depend on the variable, so its error enters this derivative linearly. The
        remainder is a quadratic form in that error, so its values before and after a perturbation
        bound its derivative.
        """
        if not self.remainder:
            return 0.0
        perturbation = TRIAL_PERTURBATION * quantity.magnitudes * np.where(value.sum(0) < 0, -1, 1)
        with quantity.watched_variable.perturb(perturbation):
            perturbed_remainder = self._estimate_remainder()
        value_change = np.abs(value @ perturbation).mean() + 1e-300
        return min(
            2
            * math.sqrt(self.remainder * max(perturbed_remainder - self.remainder, 0))
            / value_change,
            1,
        )


def _has_unresolved_rate(moments: Array, coarsest_index: int) -> bool:
    """Apply `has_unresolved_rate` to u, from the Gram matrix of the levels' concatenated sums."""
    levels = np.eye((len(moments) - 1) // COLUMN_COUNT)
    weights, means = np.kron(levels[0] - levels[coarsest_index], PLAIN_WEIGHTS), moments[0, 1:]
    variance = max(weights @ compute_covariance(moments) @ weights, 0) / moments[0, 0]
    outer = Measurement(weights @ means / moments[0, 0], math.sqrt(variance))
    return error_model.has_unresolved_rate(means[UNRESOLVED] / moments[0, 0], outer)


def _compute_significant_fraction(value: Array, standard_error: Array) -> float:
    """Return the fraction of the norm of `value` that is statistically significant."""
    return max(_norm(value) - SIGNIFICANCE_FACTOR * _norm(standard_error), 0) / (
        _norm(value) + 1e-300
    )


def _norm(array: Array) -> float:
    return float(np.linalg.norm(array))
