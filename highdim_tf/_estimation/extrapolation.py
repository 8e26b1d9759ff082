"""Estimate u at x0 and its error bound from the moments of paths at several step sizes."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from highdim_tf._core.accuracy import (
    CONFIDENCE_FACTOR,
    ErrorParts,
    Evidence,
    estimate_rounding_error,
)
from highdim_tf._core.types import Array, Arrays
from highdim_tf._estimation import error_model
from highdim_tf._estimation.estimator import Estimator
from highdim_tf._estimation.moments import JOINT, Moments
from highdim_tf._estimation.residual import COLUMN_COUNT, DEFECT, DRAW_BIAS, UNRESOLVED, Level

# A remainder above this fraction of the value is too inaccurate to correct by its sign.
MAX_RELATIVE_REMAINDER = 0.1
# The next batch is joint if the standard error of the time-step bias exceeds these fractions of the
# value's and of that bias, or if an outlier between levels exceeds the third fraction.
BIAS_NOISE_PER_ERROR, BIAS_NOISE_PER_BIAS, LEVEL_GAP_PER_ERROR = 0.35, 0.1, 0.5
# Paths whose sums differ by at most this many rounding errors have no variance.
CONSTANT_ROUNDING_ERRORS = 64


def build_outlier_weights(own: Array, main: int, depth: int) -> Array:
    """Return `[column, 1 + level]`, the weights of the combinations searched for outliers.

    The first is `own` on the level `main`. The others are each level's difference from it.
    """
    identity = np.eye(depth)
    differences = np.kron(identity - identity[main], np.eye(COLUMN_COUNT)[DEFECT])
    return np.column_stack([np.kron(identity[main], own), *differences])


class Extrapolation(Estimator):
    """Estimates u minus `fitted`. Each batch simulates the levels that `next_kind` selects."""

    from_x0 = True
    fitted: float
    # The payoff of stopping immediately.
    reward = -np.inf
    next_kind = JOINT
    # The largest deviation of a path from the mean: on its level, and between levels.
    max_deviation = 0.0
    max_level_gaps: Array = np.zeros(1)

    @cached_property
    def moments(self) -> Moments:
        return Moments(self.richardson)

    @property
    def evidence(self) -> Evidence:
        is_constant = self.max_deviation <= CONSTANT_ROUNDING_ERRORS * self.rounding
        return replace(super().evidence, lacks_variance=self.rare_events.is_flat and is_constant)

    def _get_levels(self, kind: int) -> tuple[Level, ...]:
        return self.richardson.levels if kind == JOINT else (self.richardson.levels[kind],)

    def _record_moments(self, kind: int, batch: Arrays) -> None:
        self.moments.add(kind, batch["moments"])

    def _add_batch(self, batch: Arrays) -> None:
        """Accumulate the batch `batch`, and update `value` and `error_parts`."""
        richardson, equation, moments = self.richardson, self.engine.equation, self.moments
        self._record_moments(int(batch["kind"]), batch)
        max_deviation, level_deviations = float(batch["distances"][0]), batch["distances"][1:]
        self.path_count = int(sum(moments.counts.values()))
        self.max_deviation = max(self.max_deviation, max_deviation)
        self.max_level_gaps = np.maximum(self.max_level_gaps, level_deviations)

        weights, time_step, self.time_step_noise = min(
            self._list_combinations(),
            key=lambda option: CONFIDENCE_FACTOR * moments.estimate(option[0])[1] + option[1],
        )
        correction, std_error = moments.estimate(weights)
        self.standard_error = std_error
        is_accurate = self.remainder.get("bound", 0) < MAX_RELATIVE_REMAINDER * abs(
            self.fitted + correction
        )
        signed_remainder = float(self.remainder.get("signed_bound", 0) * is_accurate)
        self.value = self.fitted + correction + signed_remainder
        # An event too rare to have been sampled could still move the mean by one outlier. Only
        # joint paths reveal an event that occurs on the main level and not on another.
        single_kinds = [kind for kind in moments.counts if kind != JOINT]
        outlier = self.max_level_gaps[single_kinds].max(initial=0) / moments.counts[JOINT]
        sampling = CONFIDENCE_FACTOR * std_error + max(
            self.max_deviation / self.path_count, outlier
        ) * (1 if std_error else 3)
        sampling += self.rare_events.bound_unsampled(moments.compute_effective_size(weights))
        self.outlier_fraction = 1 - (CONFIDENCE_FACTOR * std_error + self.rare_events.neglected) / (
            sampling or 1
        )
        if np.isfinite(std_error):
            is_noisy = self.time_step_noise > max(
                BIAS_NOISE_PER_ERROR * std_error, BIAS_NOISE_PER_BIAS * time_step
            )
            self._plan_next_batch(
                weights, std_error, is_noisy or outlier > LEVEL_GAP_PER_ERROR * std_error
            )
        self.continuation = self.value
        time_step = max(time_step, self._bound_next_order(weights))
        time_step += self._estimate_unresolved_error(abs(self.value))
        fit, draws = self._compute_error_floor(
            abs(self.value), moments.get_mean(richardson.main, DRAW_BIAS)
        )
        fit += self._measure_start_remainder(correction)
        if not equation.coupling:
            # Along a front, the adjoint's jumps have a relative error of about step * rate.
            step = np.diff(self.richardson.levels[0].nodes).max()
            fit += step * equation.exchange_rate * abs(correction)
        self.error_parts = ErrorParts(sampling, time_step, fit - abs(signed_remainder), draws)
        if (reward := self.reward) > self.value:
            if reward > self.value + self.error_parts.total:
                self.error_parts = ErrorParts(
                    fit=estimate_rounding_error(equation.dtype, abs(reward), 0)
                )
            self.value = reward
        self.magnitude = 1.0 if equation.is_logarithm else abs(self.value)

    def _measure_start_remainder(self, correction: float) -> float:
        """Return the first step's second-order remainder, if `fitted` errs by `correction`."""
        return 0.0

    def _bound_next_order(self, weights: Array) -> float:
        """Return `error_model.bound_next_order` for the combination of levels `weights`."""
        richardson = self.richardson
        if not richardson.extrapolates:
            return 0.0
        correction = self.moments.estimate(weights - np.eye(len(weights))[richardson.main])
        magnitude = max(abs(self.value), self.pilot_stats.g_magnitude)
        return error_model.bound_next_order(error_model.Measurement(*correction), magnitude)

    def _list_combinations(self) -> list[tuple[Array, float, float]]:
        """Return candidate level weights, each with a bias bound and its standard error."""
        richardson, moments = self.richardson, self.moments
        if not richardson.has_three_levels:
            return [(np.eye(moments.level_count)[richardson.main], 0.0, 0.0)]
        weights = error_model.compute_difference_weights(richardson)
        differences = error_model.LevelDifferences(*map(moments.estimate, weights))
        is_unresolved = error_model.has_unresolved_rate(
            moments.get_mean(0, UNRESOLVED), differences.outer
        )
        outlier_error = self.max_level_gaps.max() / moments.counts[JOINT]
        return error_model.list_level_combinations(
            richardson, differences, is_unresolved, outlier_error
        )

    def _plan_next_batch(self, levels: Array, standard_error: float, needs_joint: bool) -> None:
        """Set `next_kind`, and `work_factor` to its gain over the current mixture."""
        moments, cost = self.moments, self.moments.cost
        singles = (
            range(moments.level_count)
            if moments.level_count > 1 and not self.richardson.shares_steps
            else ()
        )
        variances = {
            kind: moments.predict_variance(levels, {kind: cost}) for kind in (JOINT, *singles)
        }
        best = min(variances, key=variances.__getitem__)
        self.next_kind = JOINT if needs_joint else best
        # Eight times the work in the same mixture would leave an eighth of the variance.
        added_costs = {JOINT: 7 * cost} if best == JOINT else {JOINT: cost, best: 6 * cost}
        forecast_variance = moments.predict_variance(levels, added_costs)
        self.work_factor = float(
            np.clip(8 * forecast_variance / max(standard_error**2, 1e-300), 0.3, 1)
        )
