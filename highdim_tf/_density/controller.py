"""Decide from a snapshot's errors whether to stop, sample, refine or lengthen the span."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from highdim_tf._density.snapshot import Snapshot

MIN_POPULATION_COUNT, MAX_POPULATION_COUNT = 16, 512
# Bias or truncation beyond these fractions of the tolerance is reduced, and not outsampled.
MAX_BIAS_FRACTION, MAX_TRUNCATION_FRACTION = 0.7, 0.3
# Sampling aims at this fraction of the tolerance. Beyond MAX_GROWTH, larger populations replace the
# present ones, since they have less bias; they grow by at most MAX_ENLARGEMENT at once.
TARGET_FRACTION, MIN_GROWTH, MAX_GROWTH, MAX_ENLARGEMENT = 0.9, 1.2, 4.0, 32
# The largest standard deviation of the populations' log masses at which their mean is near normal.
MAX_LOG_MASS_DEVIATION = 0.3
# At a steady state, particles have at most this correlation with themselves half a span earlier.
MAX_CORRELATION = 0.2


class ErrorRatios(NamedTuple):
    """The largest norms of the error and of its parts, over their tolerances."""

    total: float
    bias: float
    truncation: float
    quantity: str


class Action(NamedTuple):
    """`growth` is the factor by which the total number of particles should rise."""

    kind: Literal["stop", "sample", "enlarge", "refine", "lengthen"]
    growth: float
    reason: str


class Sizes(NamedTuple):
    population_count: int
    particle_count: int


def compute_error_ratios(
    snapshot: Snapshot, quantities: Iterable[str], rtol: float, atol: float
) -> ErrorRatios:
    ratios = {}
    for name in quantities:
        measurement = getattr(snapshot, name)
        parts = measurement.error, measurement.significant_bias, measurement.truncation
        norms = np.array([np.linalg.norm(each) for each in parts])
        tolerance = snapshot.compute_tolerance(name, rtol, atol)
        with np.errstate(divide="ignore"):
            ratios[name] = np.divide(norms, tolerance, out=np.zeros(3), where=norms != 0)
    total, bias, truncation = np.max(list(ratios.values()), 0)
    return ErrorRatios(total, bias, truncation, max(ratios, key=lambda name: ratios[name][0]))


def has_mixed(snapshot: Snapshot, limit: float = MAX_CORRELATION) -> bool:
    """Return whether the particles of an infinite span have forgotten their earlier positions."""
    return bool(np.abs(snapshot.fine.correlation.mean(0)).max(initial=0) < limit)


def choose_action(snapshot: Snapshot, ratios: ErrorRatios) -> Action:
    if snapshot.has_collapsed:
        return Action("enlarge", MAX_ENLARGEMENT, "the weights collapsed onto a few particles")
    if not has_mixed(snapshot):
        return Action("lengthen", 1, "particles are correlated with their earlier positions")
    if ratios.total <= 1:
        return Action("stop", 1, "the errors are within the tolerance")
    if ratios.truncation > MAX_TRUNCATION_FRACTION:
        return Action("lengthen", 1, "the moments still change")
    if ratios.total**2 > MAX_ENLARGEMENT and not has_mixed(snapshot, MAX_CORRELATION / 4):
        return Action("lengthen", 1, "many more particles would show a transient that is left")
    deviation = snapshot.fine.log_mass.std()
    sampling = max(ratios.total - ratios.bias - ratios.truncation, 0)
    reason = f"the error of {ratios.quantity} is {ratios.total:.2g} times the tolerance"
    # Varying weights give a bias of order 1 / particle count, which larger populations remove.
    if deviation and (growth := (sampling / TARGET_FRACTION) ** 2) > MAX_GROWTH:
        return Action("enlarge", growth, reason)
    bias = min(ratios.bias + ratios.truncation, MAX_BIAS_FRACTION)
    growth = max((sampling / (TARGET_FRACTION - bias)) ** 2, MIN_GROWTH)
    # A refined attempt starts anew with twice the steps, and at least twice the particles.
    refined_growth = (sampling / TARGET_FRACTION) ** 2
    if ratios.bias > MAX_BIAS_FRACTION or growth - 1 > 2 * max(refined_growth, 2):
        reason = f"the bias is {ratios.bias:.2g} times the tolerance"
        return Action("refine", refined_growth, reason)
    is_skewed = ratios.quantity == "log_mass" and deviation > MAX_LOG_MASS_DEVIATION
    return Action("enlarge" if is_skewed or growth > MAX_GROWTH else "sample", growth, reason)


def plan_sizes(
    action: Action, current: Sizes, affordable_count: float, max_particle_count: int
) -> Sizes | None:
    """Return the populations to simulate next, or None if too few particles are affordable.

    For "sample", and for "enlarge" at an unchanged particle count, they join the `current` ones.
    """
    population_count, particle_count = current
    requested = min(population_count * particle_count * action.growth, np.finfo(float).max)
    limit = min(affordable_count / MIN_POPULATION_COUNT, max_particle_count)
    # Rounding down leaves room for a second round, which a better forecast then sizes.
    size = min(requested / MIN_POPULATION_COUNT, MAX_ENLARGEMENT * particle_count)
    if action.kind != "lengthen":
        size = max(size, 2 * particle_count)
    size = 2 ** int(np.log2(max(min(size, limit), 1)))
    if action.kind in ("refine", "lengthen"):
        return Sizes(MIN_POPULATION_COUNT, size) if size >= particle_count else None
    if action.kind == "enlarge" and size * MIN_POPULATION_COUNT > population_count * particle_count:
        return Sizes(MIN_POPULATION_COUNT, size)
    missing = min(requested / particle_count, MAX_POPULATION_COUNT) - population_count
    added = min(missing, affordable_count / particle_count)
    is_useful = missing > 0 and added >= min(missing, (MIN_GROWTH - 1) * population_count)
    return Sizes(int(np.ceil(added)), particle_count) if is_useful else None
