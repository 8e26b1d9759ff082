"""The base class of the estimators, which accumulate batches of paths at up to three step sizes."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from highdim_tf._core.accuracy import ErrorParts, Evidence, estimate_rounding_error
from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.types import Arrays
from highdim_tf._estimation.error_model import SIGNIFICANCE_FACTOR, bound_draw_bias
from highdim_tf._estimation.richardson import Richardson
from highdim_tf._model.pilot_statistics import PilotStatistics
from highdim_tf._pilot.rare_events import RareEvents
from highdim_tf._pilot.time_scan import estimate_unresolved_error
from highdim_tf._runtime.job import Job, OutOfTimeError

# The keys of a batch that measured the second-order remainder.
REMAINDER_KEYS = ("bound", "signed_bound", "noise", "track", "paths", "labelled")


class Estimator(ABC):
    """Accumulates batches of paths. `magnitude` is the magnitude that `rtol` multiplies."""

    error_parts: ErrorParts
    magnitude: float
    value: float
    # The standard errors of `value` and of `error_parts.time_step`.
    standard_error = time_step_noise = 0.0
    # The fraction of `error_parts.sampling` due to single paths, which decays like 1 /
    # `path_count`.
    outlier_fraction = 0.0
    # The work that further paths need per unit of variance reduction, relative to those so far.
    work_factor = 1.0
    # Whether all paths start at one point and estimate one number.
    from_x0 = False
    # The component of `fit` that the sampled paths cannot detect.
    branch_error = 0.0

    def __init__(
        self,
        job: Job,
        pilot_stats: PilotStatistics,
        richardson: Richardson,
        rare_events: RareEvents,
        label: str,
    ) -> None:
        self.job, self.engine, self.pilot_stats = job, job.engine, pilot_stats
        self.richardson, self.rare_events, self.label = richardson, rare_events, label
        self.main_level = richardson.levels[richardson.main]
        self.batch_count, self.path_count, self.work = 0, 0, 0.0
        self.remainder: Arrays = {}
        # The amounts of `time_step` and `fit` that more paths would remove.
        self.bias_uncertainty = np.zeros(2)

    @property
    def rounding(self) -> float:
        return estimate_rounding_error(
            self.engine.equation.dtype, self.magnitude, self.pilot_stats.g_magnitude
        )

    @property
    def evidence(self) -> Evidence:
        profile, nodes = self.engine.equation.rate_profile, self.richardson.levels[0].nodes
        return Evidence(profile.compute_max_step_ratio(nodes))

    @property
    def significant_errors(self) -> ErrorParts:
        """`error_parts`, with the noise of the bias estimates moved to the sampling error."""
        parts = self.error_parts
        time_step, fit = np.array([parts.time_step, parts.fit]) - self.bias_uncertainty
        return ErrorParts(parts.sampling + self.bias_uncertainty.sum(), time_step, fit, parts.draws)

    @property
    def _remainder_noise(self) -> float:
        return 0.0

    def _combine_uncertainties(self) -> None:
        """Reduce `error_parts`: the noise of the biases and of the value add in quadrature."""
        parts = self.error_parts
        biases = np.array([parts.time_step, parts.fit])
        bias_noise = np.minimum(
            np.r_[SIGNIFICANCE_FACTOR * self.time_step_noise, self._remainder_noise], biases
        )
        excess = math.hypot(parts.sampling, bias_noise.sum()) - parts.sampling
        self.bias_uncertainty = bias_noise * (
            excess / bias_noise.sum() if bias_noise.any() and self.from_x0 else 1
        )
        time_step, fit = biases - bias_noise + self.bias_uncertainty
        self.error_parts = replace(parts, time_step=time_step, fit=fit)

    def sample(self, factor: float, target_error: float = 0.0) -> None:
        """Add about `factor` times the work so far, or until the error is `target_error`."""
        target_work = self.work * (1 + factor)
        while not self.batch_count or (self.work < target_work and not self.job.is_out_of_time):
            initial_work = self.engine.work
            work_ratio = (target_work - self.work) / self.work if self.batch_count else 0
            try:
                batch = self.job.run_checkpointed(
                    f"{self.label}-batch{self.batch_count}", self._run_batch, work_ratio
                )
            except OutOfTimeError:
                if self.batch_count:
                    return
                raise
            self.work += self.engine.work - initial_work - float(batch.get("remainder_work", 0))
            if "bound" in batch:
                self.remainder = {name: batch[name] for name in REMAINDER_KEYS}
            self.batch_count += 1
            self._add_batch(batch)
            self._combine_uncertainties()
            if not np.isfinite(self.error_parts.total):
                raise DivergenceError(
                    "The estimator reached NaN or infinity. If the solution blows up, shorten "
                    "tspan; otherwise check that f is finite for all u, or use a smaller dt."
                )
            self.job.monitor.report_estimate(
                self.value, self.error_parts.total, self.job.get_tolerance(self.magnitude)
            )
            if self.error_parts.total <= target_error:
                break

    def set_branch_error(self, branch_error: float) -> None:
        """Set the component of `fit` that the sampled paths cannot detect."""
        self.error_parts = replace(
            self.error_parts, fit=self.error_parts.fit + branch_error - self.branch_error
        )
        self.branch_error = branch_error

    @abstractmethod
    def _run_batch(self, work_fraction: float) -> Arrays:
        """Return the statistics of a batch of about `work_fraction` times the work so far."""

    @abstractmethod
    def _add_batch(self, batch: Arrays) -> None: ...

    def _check_deadline(self) -> None:
        """Raise `OutOfTimeError` after the deadline, unless no answer exists yet."""
        if (self.batch_count or self.job.has_answer) and self.job.is_out_of_time:
            raise OutOfTimeError

    def _estimate_unresolved_error(self, magnitude: float) -> float:
        """Bound the effect of features in time that the grid skips, and of a truncated span."""
        return (
            estimate_unresolved_error(self.richardson.unresolved, magnitude, self.pilot_stats)
            + self.pilot_stats.truncation
        )

    def _compute_error_floor(self, magnitude: float, draw_bias: float) -> tuple[float, float]:
        """Return the `fit` and `draws` components that more paths cannot reduce."""
        equation, pilot_stats = self.engine.equation, self.pilot_stats
        missed_mass = pilot_stats.estimate_draw_error(equation.horizon)
        fit = float(self.remainder.get("bound", 0)) + estimate_rounding_error(
            equation.dtype, magnitude, pilot_stats.g_magnitude
        )
        fit += self.branch_error
        return fit, missed_mass + bound_draw_bias(draw_bias, self.engine.draws)
