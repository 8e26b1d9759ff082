"""Time grids in the path time s."""

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._equation.equation import Equation

MAX_STEPS = 10_000
TABLE_NAMES = ("nodes", "times", "stencil", "slopes", "offsets", "stops")


def get_breakpoints(equation: Equation) -> Array:
    """Return 0, the horizon, and the breakpoints and dates between which u is smooth in time."""
    tolerance = 1e-6 * equation.horizon
    times = np.sort(np.r_[equation.breakpoints, equation.exercise_times, equation.event_times])
    times = times[(times > tolerance) & (times < equation.horizon - tolerance)]
    return np.concatenate([[0], times[np.diff(times, prepend=0) > tolerance], [equation.horizon]])


def get_later_breakpoints(equation: Equation, nodes: Array) -> Array:
    """Return the first of `nodes`, followed by the later times of `get_breakpoints`."""
    breakpoints = get_breakpoints(equation)
    return np.concatenate([nodes[:1], breakpoints[breakpoints > (nodes[0] + nodes[1]) / 2]])


def make_grid(equation: Equation, max_step: float) -> Array:
    """Return the coarsest grid that contains `get_breakpoints` and has no step above `max_step`."""
    breakpoints = get_breakpoints(equation)
    counts = np.maximum(np.ceil(np.diff(breakpoints) / max_step * (1 - 1e-6)), 1)
    if counts.sum() > MAX_STEPS:
        raise ValueError(
            f"dt, breakpoints, events and exercise_times ask for {counts.sum():,.0f} time steps; "
            f"the limit is {MAX_STEPS:,}. Raise dt, or leave it to the library."
        )
    intervals = zip(breakpoints[:-1], breakpoints[1:], counts.astype(int), strict=True)
    return np.concatenate(
        [*(np.linspace(a, b, n, endpoint=False) for a, b, n in intervals), breakpoints[-1:]]
    )


def make_pilot_grid(equation: Equation, step_count: int) -> Array:
    """Return a grid of at least `step_count` steps, with more where they would be unstable."""
    return equation.rate_profile.refine_grid(make_grid(equation, equation.horizon / step_count))


def subdivide_grid(nodes: Array, factor: int) -> Array:
    """Split each interval of `nodes` into `factor` equal steps."""
    return np.interp(
        np.arange(factor * (len(nodes) - 1) + 1) / factor, np.arange(len(nodes)), nodes
    )


def build_interpolation_table(
    equation: Equation, nodes: Array, stencil_size: int, kinked: bool = False
) -> dict[str, Array]:
    """Tabulate Lagrange interpolation in time, on stencils of `stencil_size` nodes.

    No stencil crosses a time of `get_breakpoints`. Row r applies to s in (nodes[r - 1], nodes[r]].
    There the weight of node `stencil[r, j]` is the product over k of
    `slopes[r, j, k] * s + offsets[r, j, k]`, and `stops[r, j]` marks a last node at which the
    obstacle applies. `kinked` says that g is not differentiable.
    """
    breakpoint_indices = np.abs(nodes[:, None] - get_breakpoints(equation)).argmin(0)
    if kinked:
        # Only the last step may interpolate the non-smooth g.
        breakpoint_indices = np.union1d(breakpoint_indices, [len(nodes) - 2])
    stencil = np.zeros((len(nodes), stencil_size), np.int32)
    slopes, offsets = np.zeros((2, len(nodes), stencil_size, stencil_size))
    stops = np.zeros((len(nodes), stencil_size), equation.dtype)
    for row in range(len(nodes)):
        segment = int(np.searchsorted(breakpoint_indices, row))
        first, last = breakpoint_indices[max(segment - 1, 0)], breakpoint_indices[segment]
        count = min(stencil_size, last - first + 1)
        start = np.clip(row - stencil_size // 2, first, last - count + 1)
        stencil[row] = np.minimum(start + np.arange(stencil_size), start + count - 1)
        s = nodes[start : start + count]
        inverse_gaps = (1 - np.eye(count)) / (s[:, None] - s + np.eye(count))
        slopes[row, :count, :count] = inverse_gaps
        offsets[row, :count] = 1
        offsets[row, :count, :count] = np.eye(count) - inverse_gaps * s
        stops[row, count - 1] = stencil[row, -1] == last and equation.may_stop(nodes[last])
    times = equation.to_time(nodes).astype(np.float64)
    return dict(zip(TABLE_NAMES, (nodes, times, stencil, slopes, offsets, stops), strict=True))
