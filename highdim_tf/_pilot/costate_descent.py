"""Minimise the noiseless cost over open-loop costates, for a batch of initial guesses at once."""

import numpy as np

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Arrays
from highdim_tf._pilot.rollout import Rollout

MAX_ITERATIONS, MIN_ITERATIONS, HISTORY_LENGTH = 60, 8, 4
# The first step changes a costate by this fraction, so that it stays in its basin.
FIRST_STEP = 0.1
# A row has converged once its residual is below this fraction of its costate, or once this many
# consecutive iterations each gain less than this fraction of its cost.
RESIDUAL_TOLERANCE, MAX_STALLS, COST_TOLERANCE = 0.01, 4, 2e-4
# The factors on the step limit after an accepted and after a rejected step.
STEP_GROWTH, STEP_REDUCTION = 3.0, 0.2


def compute_costs(outputs: Arrays, sign: float) -> Array:
    """Return sign * u at the start of each rollout, with +inf for a non-finite one."""
    costs = sign * outputs["values"][:, 0].astype(np.float64)
    is_finite = np.isfinite(costs) & np.isfinite(outputs["states"][:, -1]).all(1)
    return np.where(is_finite, costs, np.inf)


def minimise_costs(
    rollout: Rollout, sign: float, starts: Array, costates: Array, max_work: float
) -> Arrays:
    """Return the `costates`, `costs`, `states` and `controls` of a local minimum for each row.

    This is L-BFGS, preconditioned with the Hamiltonian's curvature: its first direction is the
    residual of Pontryagin's condition. Iterations beyond `MIN_ITERATIONS` stop at `max_work`.
    """

    def evaluate(rows: Array, costates: Array) -> Arrays:
        outputs = rollout.integrate(starts[rows], costates)
        return {
            "costates": costates,
            "costs": compute_costs(outputs, sign),
            "states": outputs["states"],
            "controls": outputs["controls"],
            "residuals": finite_or_zero(outputs["residuals"]),
            "gradients": finite_or_zero(sign * outputs["gradients"]),
        }

    dtype, rows = rollout.engine.dtype, np.arange(len(costates))
    current = evaluate(rows, np.array(costates, dtype))
    results = {name: current[name].copy() for name in ("costates", "costs", "states", "controls")}
    limit = FIRST_STEP * np.where(
        costates.any((1, 2)), _norm(costates), _norm(current["residuals"])
    )
    stalls, gain = np.zeros(len(rows), int), np.ones(len(rows))
    history: list[Arrays] = []
    for iteration in range(MAX_ITERATIONS):
        is_active = np.isfinite(current["costs"]) & (stalls < MAX_STALLS)
        is_active &= _norm(current["residuals"]) > RESIDUAL_TOLERANCE * _norm(current["costates"])
        if not is_active.any() or (iteration >= MIN_ITERATIONS and rollout.engine.work > max_work):
            break
        if not is_active.all():
            rows, limit = rows[is_active], limit[is_active]
            stalls, gain = stalls[is_active], gain[is_active]
            current, *history = (
                {name: array[is_active] for name, array in item.items()}
                for item in (current, *history)
            )
        direction = _compute_direction(current, history, gain)
        length = np.minimum(_norm(direction), limit)
        step = _scale_rows(direction, length / (_norm(direction) + 1e-300))
        trial = evaluate(rows, current["costates"] + step)

        pair = {"step": step, "gradient": trial["gradients"] - current["gradients"]}
        pair["residual"] = current["residuals"] - trial["residuals"]
        curvature, norm = _dot(step, pair["gradient"]), _dot(pair["residual"], pair["gradient"])
        is_convex = (curvature > 0) & (norm > 0) & np.isfinite(trial["costs"] + curvature + norm)
        pair["weight"] = np.where(is_convex, 1 / curvature, 0)
        gain = np.where(is_convex, curvature / norm, np.minimum(STEP_GROWTH * gain, 1))
        history = [*history[1 - HISTORY_LENGTH :], pair]

        decrease = current["costs"] - trial["costs"]
        is_accepted, tolerance = decrease > 0, COST_TOLERANCE * np.abs(current["costs"])
        # A step at its limit may gain little only because the limit is still small.
        is_limited = is_accepted & (length == limit)
        stalls = np.where(np.abs(decrease) > tolerance, 0, stalls + ~is_limited)
        limit = np.where(
            is_accepted, np.maximum(limit, STEP_GROWTH * length), STEP_REDUCTION * length
        )
        for name, array in current.items():
            array[is_accepted] = trial[name][is_accepted]
        for name, array in results.items():
            array[rows] = current[name]
        rollout.engine.cost.add(elements=(8 + 2 * len(history)) * step.size)
    return results


def _compute_direction(current: Arrays, history: list[Arrays], gain: Array) -> Array:
    """Return the L-BFGS two-loop direction, or the residual where that does not descend."""
    gradient, direction, factors = current["gradients"].copy(), current["residuals"].copy(), []
    for pair in reversed(history):
        factors.append(pair["weight"] * _dot(pair["step"], gradient))
        gradient -= _scale_rows(pair["gradient"], factors[-1])
        direction += _scale_rows(pair["residual"], factors[-1])
    direction = _scale_rows(direction, gain)
    for pair, factor in zip(history, reversed(factors), strict=True):
        direction -= _scale_rows(
            pair["step"], factor + pair["weight"] * _dot(pair["gradient"], direction)
        )
    is_ascent = ~(_dot(direction, current["gradients"]) < 0)
    direction[is_ascent] = _scale_rows(current["residuals"][is_ascent], gain[is_ascent])
    return direction


def _dot(left: Array, right: Array) -> Array:
    return np.asarray(np.einsum("rsw,rsw->r", left, right), np.float64)


def _norm(array: Array) -> Array:
    return np.asarray(np.sqrt(_dot(array, array)))


def _scale_rows(array: Array, factors: Array) -> Array:
    return np.asarray(array * factors.astype(array.dtype)[:, None, None])
