"""Apply a system's optimal switching at the answer's time, after all components are estimated."""

from dataclasses import replace

import numpy as np

from highdim_tf._core.accuracy import ErrorParts
from highdim_tf._core.stats import Decision
from highdim_tf._equation.components import get_slot_roles
from highdim_tf._equation.system import SystemEquation
from highdim_tf._solution.record import Record


def apply_initial_switch(
    equation: SystemEquation, records: list[Record], rtol: float, atol: float
) -> list[Record]:
    """Return `records` after optimal switching, given each component's continuation value."""
    if not (equation.obstacle and equation.is_switching and equation.may_stop(0)):
        return records
    count, reward = len(records), equation.obstacle.traced
    x = np.stack([equation.select_component(index).centre for index in range(count)])
    continuation = np.array([[record.value, *vars(record.parts).values()] for record in records])
    roles = {k: role for k in range(count) if (role := get_slot_roles(k)[0]) in reward.inputs}
    best = continuation
    for _ in range(count - 1):
        inputs = {role: np.full(count, best[k, 0], equation.dtype) for k, role in roles.items()}
        requested = ("value", *(f"d_{role}" for role in inputs))
        value, *derivatives = map(
            np.asarray, reward(*requested, t=equation.to_time(0), x=x, **inputs)
        )
        parts = np.abs(derivatives).T @ best[list(roles), 1:]
        # Unless the advantage exceeds both error bounds, the larger bound covers both choices.
        advantage, errors = value - continuation[:, 0], (parts.sum(1), continuation[:, 1:].sum(1))
        uses_switch_error = np.where(
            np.abs(advantage) > sum(errors), advantage > 0, errors[0] > errors[1]
        )
        best = np.c_[
            np.fmax(value, continuation[:, 0]),
            np.where(uses_switch_error[:, None], parts, continuation[:, 1:]),
        ]
    return [_update_record(*each, rtol, atol) for each in zip(records, best.tolist(), strict=True)]


def _update_record(record: Record, found: list[float], rtol: float, atol: float) -> Record:
    """Return `record` with the value and error components in `found`, and a matching message."""
    value, parts, message = found[0], ErrorParts(*found[1:]), record.message
    tolerance = atol + rtol * abs(value)
    assert record.model
    # The message is about the continuation value. One about an unsampled integrand still holds.
    may_reassess = record.region_error is None and np.isfinite(record.model.pilot_stats.missed_mass)
    if may_reassess and parts.total <= tolerance:
        message = ""
    elif may_reassess and (parts != record.parts or not message):
        message = (
            f"The error {parts.total:.2g} misses the tolerance {tolerance:.2g}, since it is that "
            "of the component to which this one switches at once: give an absolute tolerance atol."
        )
    if record.stats and value != record.value:
        reason = f"switching gives {value:.6g}, and continuing {record.value:.6g}"
        decisions = (*record.stats.decisions, Decision("switching", "switch at once", reason))
        record = replace(record, stats=replace(record.stats, decisions=decisions))
    return replace(record, value=value, parts=parts, message=message)
