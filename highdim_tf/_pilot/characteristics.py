"""Find the characteristics that reach a point, where the advection velocity depends on u.

A characteristic that starts with the value v ends at y(v), where g gives it the value G(v). Each
root of v - G(v) is a solution without noise. Several roots mean that a shock has passed or is near.
"""

import numpy as np

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Arrays
from highdim_tf._pilot.rollout import Rollout

# The first scan covers these distances of v from g, and the second lies between the outer roots.
VALUE_OFFSETS, SCAN_POINTS = np.geomspace(1e-6, 1e6, 96), 256
# Passes that let the value vary along a characteristic, if a source or an event changes it.
VALUE_ITERATIONS = 3
# The log-odds between two roots are scaled by this, as a margin for varying coefficients.
ODDS_MARGIN = 0.7


def find_characteristics(rollout: Rollout, start: Array, scale: Array) -> Arrays:
    """Return the stable roots from `start`, likeliest first, or only the first if it is unique.

    The rows have the `values` at `start`, the `states` and `controls`, and the `weights` of the
    roots in u. `scale` is the standard deviation of the noise over the span.
    """
    g = finite_or_zero(rollout.evaluate_source(start[None], np.zeros(1))["g"])[0]
    levels = g + np.r_[-VALUE_OFFSETS[::-1], 0, VALUE_OFFSETS]
    outputs = _integrate_levels(rollout, start, levels)
    if len(roots := _find_stable_roots(outputs["mismatch"])) > 1:
        levels = np.linspace(levels[roots[0]], levels[roots[-1] + 1], SCAN_POINTS)
        outputs = _integrate_levels(rollout, start, levels)
        roots = _find_stable_roots(outputs["mismatch"])
    roots = roots if len(roots) else np.array([len(levels) // 2])
    weights = np.ones(len(roots))
    if len(roots) > 1:
        weights = _compute_weights(outputs, levels, roots, scale)
    roots, weights = roots[np.argsort(-weights)], np.sort(weights)[::-1]
    return {
        "values": outputs["values"][roots, 0].astype(np.float64),
        "weights": weights,
        "states": outputs["states"][roots],
        "controls": outputs["controls"][roots],
        "costates": np.zeros_like(outputs["controls"][roots]),
    }


def _integrate_levels(rollout: Rollout, start: Array, levels: Array) -> Arrays:
    """Integrate a characteristic for each initial value in `levels`, with `mismatch` v - G(v)."""
    costates = np.zeros((len(levels), rollout.step_count, len(start)), rollout.engine.dtype)
    changes = np.zeros(costates.shape[:2])
    for _ in range(VALUE_ITERATIONS):
        outputs = rollout.integrate(start, costates, u=levels[:, None] + changes)
        values = outputs["values"]
        changes = finite_or_zero(values[:, 1:] - values[:, :1])
        if not changes.any():
            break
    is_conserved = np.abs(changes).max(1) <= 1e-4 * np.abs(values[:, 0])
    return outputs | {"mismatch": levels - values[:, 0], "is_conserved": is_conserved}


def _find_stable_roots(mismatch: Array) -> Array:
    return np.flatnonzero((mismatch[:-1] <= 0) & (mismatch[1:] > 0))


def _compute_weights(outputs: Arrays, levels: Array, roots: Array, scale: Array) -> Array:
    """Weight `roots` by the viscous Lax-Oleinik formula, which is exact for Burgers' equation.

    It needs a convex flux and no source. Otherwise all roots get the same weight.
    """
    span = slice(roots[0], roots[-1] + 1)
    displacements = np.diff(outputs["states"][span, -1] / scale, axis=0).astype(np.float64)
    lengths = np.linalg.norm(displacements, axis=1)
    is_straight = np.linalg.norm(displacements.sum(0)) > 0.99 * lengths.sum()
    mismatch = outputs["mismatch"][span]
    areas = np.r_[0, np.cumsum((mismatch[1:] + mismatch[:-1]) / 2 * lengths)][roots - roots[0]]
    if not (is_straight and outputs["is_conserved"][span].all() and np.isfinite(areas).all()):
        return np.full(len(roots), 1 / len(roots))
    speed = lengths.sum() / (levels[roots[-1]] - levels[roots[0]])
    weights = np.exp(-ODDS_MARGIN * speed * (areas - areas.min()))
    return np.asarray(weights / weights.sum())
