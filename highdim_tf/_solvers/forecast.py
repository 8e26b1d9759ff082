"""Forecast what further sampling does to an estimate, and whether its bias needs a refinement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from highdim_tf._core.accuracy import ErrorParts
from highdim_tf._estimation.estimator import Estimator
from highdim_tf._solvers.controller_settings import SETTINGS, ControllerSettings


@dataclass(frozen=True, kw_only=True)
class EstimateSummary:
    """A snapshot of the numbers of an `Estimator` on which the controller decides."""

    errors: ErrorParts
    # `errors`, with the standard errors of the bias estimates counted as sampling error.
    significant_errors: ErrorParts
    # The scale of the answer, to which rtol refers.
    magnitude: float
    target_error: float
    # The work of any fit and the first batch, and the work of all batches.
    setup_work: float
    sampling_work: float
    # The work that further paths need for a given variance reduction, relative to those so far.
    marginal_work_ratio: float = 1.0
    # The fraction of the sampling error that is due to single paths, and falls like 1 / paths.
    outlier_fraction: float = 0.0
    rounding_error: float = 0.0
    has_first_order_scheme: bool = False
    settings: ControllerSettings = SETTINGS

    @property
    def work_normalized_variance(self) -> float:
        return self.errors.sampling**2 * self.marginal_work_ratio * self.sampling_work

    @property
    def is_bias_uncertain(self) -> bool:
        """Whether the bias is too small beside the sampling error to act on yet."""
        errors, settings = self.significant_errors, self.settings
        is_early = self.sampling_work < settings.certainty_multiple * self.setup_work
        return bool(errors.bias < settings.uncertain_bias_fraction * errors.sampling and is_early)

    def estimate_sampling_work(self, target_error: float) -> float:
        """Return the additional work for bias + sampling error <= `target_error`.

        If the bias alone exceeds `target_error`, aim for a sampling error that is small beside it.
        """
        bias, settings = self.significant_errors.bias, self.settings
        if bias < target_error:
            allowed = max(target_error - bias, settings.noise_floor_within_target * bias)
        else:
            allowed = settings.noise_floor_beyond_target * bias
        # The standard errors of the bias estimates fall faster than the sampling error does.
        sampling = min(self.significant_errors.sampling, 1.4 * self.errors.sampling + allowed)
        excess = min(sampling / max(allowed, 1e-200), 1e9)
        # k times the paths leave a sampling error of (slow / sqrt(k) + fast / k) * allowed.
        slow, fast = excess * (1 - self.outlier_fraction), excess * max(self.outlier_fraction, 0)
        growth = (slow / 2 + math.sqrt(slow**2 / 4 + fast)) ** 2
        return self.marginal_work_ratio * self.sampling_work * max(growth - 1, 0)

    def estimate_restart_work(self, target_error: float) -> float:
        """Return the sampling work of a new attempt with the same variance and a smaller bias."""
        allowed = max(self.settings.restart_target_fraction * target_error, 1e-150)
        return self.work_normalized_variance * self.settings.restart_margin / allowed**2

    def forecast_error(self, work: float) -> float:
        """Return the error bound after `work` more of sampling."""
        errors, spent = self.significant_errors, self.marginal_work_ratio * self.sampling_work
        return errors.bias + errors.sampling * math.sqrt(spent / (spent + max(work, 0)))

    def needs_bias_reduction(self, target_error: float) -> bool:
        """Whether the bias rules out `target_error`, or makes sampling cost more than a refit."""
        bias, settings = self.significant_errors.bias, self.settings
        refit_work = settings.refit_multiple * self.setup_work
        refit_work += self.estimate_restart_work(target_error)
        return bias > settings.max_bias_fraction * target_error or (
            bias > settings.costly_bias_fraction * target_error
            and self.estimate_sampling_work(target_error) > refit_work
        )

    def choose_halving_count(self, target_error: float) -> int:
        reduction = 2 if self.has_first_order_scheme else 4
        threshold = self.settings.double_halving_multiple * reduction * target_error
        return 2 if self.significant_errors.time_step > threshold else 1

    def choose_sampling_growth(self, target_error: float, remaining_work: float) -> float:
        """Return the work of the next sampling round over `sampling_work`; 0 if none is useful."""
        needed, settings = self.estimate_sampling_work(target_error), self.settings
        if self.errors.total <= target_error or needed == 0 or remaining_work <= 0:
            return 0.0
        if self.is_bias_uncertain and self.needs_bias_reduction(target_error):
            # A refinement may discard these paths.
            needed = min(needed, settings.certainty_multiple * self.setup_work - self.sampling_work)
        growth = min(max(needed / self.sampling_work, settings.min_growth), settings.max_growth)
        return min(growth, remaining_work / self.sampling_work)


@dataclass
class Forecast:
    """A running estimator, and the `cost` in work of any fit and of its first batch."""

    estimator: Estimator
    cost: float

    @property
    def target_error(self) -> float:
        """The target error; see `Job.get_target_error`."""
        estimator = self.estimator
        # The allowance for outliers does not make a well-sampled answer indistinct from zero.
        allowance = (
            estimator.outlier_fraction
            * estimator.error_parts.sampling
            * bool(estimator.standard_error)
        )
        error = estimator.error_parts.total - allowance
        return estimator.job.get_target_error(
            estimator.magnitude, error, estimator.pilot_stats.g_magnitude
        )

    def summarize(self) -> EstimateSummary:
        estimator = self.estimator
        return EstimateSummary(
            errors=estimator.error_parts,
            significant_errors=estimator.significant_errors,
            magnitude=estimator.magnitude,
            target_error=self.target_error,
            setup_work=self.cost,
            sampling_work=estimator.work,
            marginal_work_ratio=estimator.work_factor,
            outlier_fraction=estimator.outlier_fraction,
            rounding_error=estimator.rounding,
            has_first_order_scheme=estimator.engine.equation.is_first_order,
        )

    def sample(self, target_error: float) -> bool:
        """Take more paths if `target_error` and the budget call for them; return whether it did."""
        job = self.estimator.job
        growth = self.summarize().choose_sampling_growth(target_error, job.work_left)
        if not growth or job.is_out_of_time:
            return False
        batch_count = self.estimator.batch_count
        self.estimator.sample(growth, target_error=target_error)
        return self.estimator.batch_count > batch_count


def select_best_estimate[T: Forecast](
    estimates: Sequence[T], latest: T, target_error: float, remaining_work: float
) -> T:
    """Return `latest` if it meets `target_error`, else the estimate with the best forecast."""
    if latest.estimator.error_parts.total <= target_error:
        return latest
    return min(estimates, key=lambda each: each.summarize().forecast_error(remaining_work))
