"""Detect a bang-bang control: a drift dF/d(grad u) that is discontinuous in the gradient.

The drift then switches within a time step, and the bias is of first order in the step.
"""

import numpy as np

from highdim_tf._core.traced import NONSMOOTH_OPS, Traced
from highdim_tf._core.types import Arrays

# Gradients are sampled along lines, densely near zero and sparsely up to about 1e4.
PROBE_LENGTHS = 1e-4 * np.sinh(np.linspace(-19, 19, 512))
# The lines pass at this distance from zero, where even a norm has a discontinuous derivative.
PROBE_OFFSET = 3e-3
# A discontinuity exceeds this multiple of adjacent increments, and this fraction of the drift.
JUMP_RATIO, MIN_JUMP = 8, 0.02
# The element count of all lines together.
PROBE_ELEMENTS = 2**20


def has_discontinuous_control(f: Traced, trial: Arrays, dtype: str) -> bool:
    """Return whether df/d(grad u) jumps along random lines of gradients at the `trial` points."""
    if "d_grad_u" not in f.outputs or not f.operations & NONSMOOTH_OPS:
        return False
    row_count, state_dim = trial["x"].shape
    line_count = int(np.clip(PROBE_ELEMENTS // (len(PROBE_LENGTHS) * state_dim), 1, row_count))
    inputs = {
        role: np.repeat(array[:line_count], len(PROBE_LENGTHS), 0) if array.ndim else array
        for role in f.inputs
        for array in [trial[role]]
    }
    direction, offset = np.random.default_rng(0).standard_normal((2, line_count, 1, state_dim))
    inputs["grad_u"] = (PROBE_LENGTHS[:, None] * direction + PROBE_OFFSET * offset).reshape(
        -1, state_dim
    )
    (drift,) = f("d_grad_u", **{role: array.astype(dtype) for role, array in inputs.items()})
    drift = np.asarray(drift, np.float64).reshape(line_count, len(PROBE_LENGTHS), state_dim)
    increments, magnitudes = np.abs(np.diff(drift, axis=1)), np.abs(drift)
    neighbour_threshold = JUMP_RATIO * np.maximum(increments[:, :-2], increments[:, 2:])
    magnitude_threshold = MIN_JUMP * np.maximum(magnitudes[:, 1:-2], magnitudes[:, 2:-1]).max(
        2, keepdims=True
    )
    return bool((increments[:, 1:-1] > np.maximum(neighbour_threshold, magnitude_threshold)).any())
