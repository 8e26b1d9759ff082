"""The error model: bias bounds, as pure functions of Monte Carlo estimates.

V(h) is the estimate with step h, and V*(h) the Richardson extrapolation of V(h) and V(2h).
"""

from typing import Any, NamedTuple

import numpy as np

from highdim_tf._core.accuracy import MAX_STEP_RATIO, Evidence
from highdim_tf._core.types import Array
from highdim_tf._estimation.richardson import MIN_CHANGE_FACTOR, Richardson

# The part of an estimate beyond this many standard errors is statistically significant.
SIGNIFICANCE_FACTOR = 2.5
# A difference between levels shows the order of convergence from this many standard errors on.
RESOLVED_ERRORS = 3
# Three levels can match the expected order by chance, so on n steps the bound is at least
# `CANCELLATION_STEPS` / n of the correction, up to a half.
CANCELLATION_STEPS = 4
# A correction of up to this many standard errors may go undetected.
HIDDEN_BIAS_FACTOR = 1.5
# Discontinuities of the rate lower the order once they affect this fraction of V(h) - V(4h).
# The bias of V(h) is then at most `MAX_BIAS_MULTIPLE` times that difference.
MAX_UNRESOLVED_FRACTION, MAX_BIAS_MULTIPLE = 0.05, 4
# Where no single order is measured for all entries, this fraction of the correction may remain.
CORRECTION_WEIGHT = 0.2
# The relative size of the next order is at most this multiple of the correction's.
NEXT_ORDER_FACTOR = 2.0
# The factor on the remainder of a Newton step that is too long to converge.
MAX_NEWTON_MARGIN = 10.0
# An error has saturated if its free growth exceeds its effect of first order by this factor.
MIN_SATURATION_FACTOR = 10.0


class Measurement(NamedTuple):
    """A Monte Carlo estimate and its standard error: two numbers, or two arrays of one shape."""

    value: Any
    standard_error: Any


class LevelDifferences(NamedTuple):
    """The first three fields are the rows of `Richardson.build_contrasts`."""

    correction: Measurement
    change: Measurement
    outer_correction: Measurement
    # V(h) - V(2h), V(2h) - V(4h) and V(h) - V(4h).
    fine: Measurement
    coarse: Measurement
    outer: Measurement


def compute_difference_weights(richardson: Richardson) -> Array:
    """Return `[field of LevelDifferences, level]`; all zero if no step sizes are compared."""
    levels = np.eye(3, len(richardson.levels)) * richardson.has_three_levels
    return np.asarray(np.r_[richardson.build_contrasts(), levels[[0, 1, 0]] - levels[[1, 2, 2]]])


def has_unresolved_rate(affected_value: float, outer: Measurement) -> bool:
    """Whether `affected_value`, the part of u that met a discontinuity of the rate, sets the order.

    A large rate beyond a threshold acts as a barrier that is monitored only at the nodes. Until
    the steps resolve it, the order is 1/2, and lower still on few steps.
    """
    return bool(abs(affected_value) > MAX_UNRESOLVED_FRACTION * np.abs(outer).max())


def list_level_combinations(
    richardson: Richardson, differences: LevelDifferences, is_unresolved: bool, outlier_error: float
) -> list[tuple[Array, float, float]]:
    """Return candidate weights on the levels, each with a bias bound and its standard error.

    `is_unresolved` is the result of `has_unresolved_rate`. The levels then differ on few paths, so
    `outlier_error`, the effect of one such path, is added to their standard error.
    """
    levels, contrasts = np.eye(len(richardson.levels)), richardson.build_contrasts()
    main = levels[richardson.main]
    (near, change, far, *_, outer), errors = np.abs(differences).T
    if is_unresolved:
        error = errors[-1] + outlier_error
        factor = _compute_barrier_factor(richardson, differences)
        if not richardson.extrapolates:
            return [(main, (1 + factor) * (outer + 2 * error), (1 + factor) * error)]
        midpoint = levels[0] + factor / 2 * (levels[0] - levels[2])
        return [(midpoint, factor / 2 * (outer + error), factor / 2 * error)]
    tail, tail_error = _bound_further_changes(richardson, differences)
    if not richardson.extrapolates:
        return [(main, 1.1 * near + 2 * errors[0] + tail, errors[0] + tail_error / 2)]
    options = [(main + contrasts[0], *bound_extrapolation_bias(richardson, differences))]
    if change < RESOLVED_ERRORS * errors[1]:
        # Noise hides the order. Near order 1, three times the correction would remain.
        factor, mixed = np.clip(tail / max(far, 1e-300), 1.5, 3), richardson.mixed_order_bias
        bound = max(factor * far, mixed * near) + errors[2]
        error = min(max(factor * errors[2], mixed * errors[0]), bound / SIGNIFICANCE_FACTOR)
        # Mixed orders can make the outer levels agree, while noise hides the middle one.
        options.append((main + contrasts[2], bound + HIDDEN_BIAS_FACTOR * mixed * errors[0], error))
    return options


def bound_extrapolation_bias(
    richardson: Richardson,
    differences: LevelDifferences,
    min_fraction: float = 0.0,
    allows_coincidence: bool = True,
) -> Measurement:
    """Bound the bias of V*(h), which is at least `min_fraction` of the correction.

    With `allows_coincidence`, the levels may match the expected order by chance; see
    `CANCELLATION_STEPS`.
    """
    correction, correction_error = np.abs(differences.correction)
    tail, tail_error = _bound_further_changes(richardson, differences)
    step_count = len(richardson.levels[richardson.main].nodes) - 1
    remaining = max(richardson.residual_bias, min_fraction)
    coincidental = richardson.mixed_order_bias or CANCELLATION_STEPS / max(
        step_count, 2 * CANCELLATION_STEPS
    )
    coincidental *= allows_coincidence
    bound = np.maximum(tail + remaining * correction, coincidental * correction)
    fraction = max(coincidental, remaining)
    error = fraction * correction_error + (bound - fraction * correction) / SIGNIFICANCE_FACTOR
    return Measurement(bound, np.minimum(tail_error, error))


def bound_entrywise_bias(
    richardson: Richardson, differences: LevelDifferences, is_unresolved: bool
) -> Measurement:
    """Bound the bias of V*(h) in each entry of an array, by the strictest rule that applies.

    The exception is American stopping, whose steps cannot be refined. There `residual_bias` covers
    the next order, and the term for coincidences would be a floor that no further work reduces.
    """
    bound, error = bound_extrapolation_bias(
        richardson, differences, CORRECTION_WEIGHT, richardson.may_refine
    )
    if not is_unresolved:
        return Measurement(bound, error)
    # The bias lies in the interval of `list_level_combinations`, but V*(h) is not its midpoint.
    factor, (outer, outer_error) = _compute_barrier_factor(richardson, differences), differences[-1]
    offset = abs(factor / 2 * outer - differences.correction.value)
    barrier = offset + factor / 2 * (abs(outer) + outer_error)
    return Measurement(np.maximum(bound, barrier), np.maximum(error, factor * outer_error))


def bound_next_order(correction: Measurement, magnitude: float) -> float:
    """Bound the next term of an expansion whose first is `correction`, relative to `magnitude`.

    A large correction means that the step is not small, even if the levels show the expected order.
    """
    significant = max(abs(correction.value) - SIGNIFICANCE_FACTOR * correction.standard_error, 0)
    return float(significant * min(NEXT_ORDER_FACTOR * significant / (magnitude + 1e-300), 1))


def compute_newton_margin(remainder: float, linear_effect: float) -> float:
    """Return the factor on a Newton step's `remainder`, given its term of first order.

    The model's error is itself measured by such a step. As in Kantorovich's theorem, that is
    reliable only while the remainder is a small part of the step.
    """
    return float(1 / max(1 - 2 * remainder / (linear_effect + 1e-300), 1 / MAX_NEWTON_MARGIN))


def bound_spurious_growth(
    times: Array, u: Array, rates: Array, errors: Array, linear_effects: Array
) -> float:
    """Return the change of the model that its own errors may have caused, by growing to saturation.

    The adjoint of a saturated model decays, so a Newton step understates those errors. `u`, `rates`
    and `errors` are the fields of `Growth` at `times`, and `linear_effects` what that step counts.
    """
    changes = np.abs(np.triu(u[:, None] - u)).max(0)
    with np.errstate(all="ignore"):
        reachable = np.nan_to_num(errors * np.exp(rates * times))
    is_saturated = reachable > np.maximum(changes / 2, MIN_SATURATION_FACTOR * linear_effects)
    return float(np.max(changes * is_saturated))


def bound_region_bias(error: float, correction: float, change: float) -> tuple[float, float]:
    """Return the part of a model's `error` that the grid causes, and the bias in measuring `error`.

    The arguments are RMS values over a region, and `error` is measured against V*(h).
    """
    return error * min(correction / error, 1) ** 2 if error else 0.0, MIN_CHANGE_FACTOR * change


def bound_draw_bias(subtracted_bias: float, draw_count: int) -> float:
    """Bound what remains of the bias of `draw_count` draws of y, after its estimate is removed."""
    return abs(subtracted_bias) * min(2 / draw_count + 0.1, 1)


def find_violated_assumption(evidence: Evidence) -> str:
    """Return "time_step" or "variance" if that voids the error bound, and otherwise ""."""
    if evidence.step_ratio > MAX_STEP_RATIO or evidence.is_truncated:
        return "time_step"
    return "variance" if evidence.lacks_variance else ""


def _bound_further_changes(richardson: Richardson, differences: LevelDifferences) -> Measurement:
    """Bound the sum of the changes of V* under all further halvings, at the observed order."""
    (fine, fine_error), (coarse, coarse_error) = differences.fine, differences.coarse
    is_resolved = abs(fine) > RESOLVED_ERRORS * fine_error

    def compute_factor(z_score: float) -> Any:
        denominator = np.where(is_resolved, abs(fine) - z_score * fine_error, 1)
        ratio = (coarse * np.sign(fine) + z_score * coarse_error) / denominator
        max_factor = np.where(ratio > 0, richardson.max_bias_factor, 1)
        factor = richardson.margin / np.maximum(ratio - 1, 1e-9)
        return np.maximum(is_resolved * np.minimum(factor, max_factor), richardson.min_bias_factor)

    factor, (change, change_error) = compute_factor(0), differences.change
    # The factor at the highest order that is consistent with the noise.
    min_factor = np.minimum(factor, compute_factor(SIGNIFICANCE_FACTOR))
    bound = factor * (abs(change) + change_error / 2)
    return Measurement(
        bound, min_factor * change_error + bound * (1 - min_factor / factor) / SIGNIFICANCE_FACTOR
    )


def _compute_barrier_factor(richardson: Richardson, differences: LevelDifferences) -> Any:
    """Return the largest bias of V(h) at an unresolved rate, as a multiple of V(h) - V(4h)."""
    (fine, fine_error), outer = np.abs(differences.fine), np.abs(differences.outer.value)
    min_factor = 1.1 + 5 / (len(richardson.levels[0].nodes) - 1)
    with np.errstate(all="ignore"):
        # The sum of all further differences, if they decay as the last two did.
        tail = fine**2 / np.maximum(outer - 2 * fine, 1e-300)
        factor = np.clip(tail / outer, min_factor, MAX_BIAS_MULTIPLE)
    return np.where(fine > RESOLVED_ERRORS * fine_error, factor, min_factor)[()]
