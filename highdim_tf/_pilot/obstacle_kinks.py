"""Find a concave kink or a jump of an American obstacle along sampled paths.

It is optimal to stop at such a point, and u does not meet the obstacle smoothly there. Stopping
only at the nodes then loses in proportion to the square root of the step.
"""

import numpy as np

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.traced import NONSMOOTH_OPS
from highdim_tf._core.types import Array, Arrays
from highdim_tf._equation.grid import make_pilot_grid
from highdim_tf._pilot.pilot_paths import simulate_pilot_paths
from highdim_tf._runtime.job import Job

# The element count of the paths' states, and the limits on the path count.
STATE_ELEMENTS, PATH_COUNTS = 2**11, (8, 128)
# Each step of a path is divided into this many intervals, and so are the two most concave of those.
INTERVAL_COUNT = 32
# A second difference falls 256-fold on the finer intervals if it is smooth, and at most 32-fold at
# a kink.
MAX_KINK_DECAY = 64
ROUNDING_ERRORS = 16


def detect_obstacle_kink(job: Job) -> None:
    """Set `has_obstacle_kink` of the job's equation."""
    equation, obstacle = job.engine.equation, job.engine.equation.obstacle
    may_have_kink = obstacle and (obstacle.traced.operations & NONSMOOTH_OPS or equation.robin)
    if may_have_kink and equation.is_american and not equation.is_switching:
        equation.has_obstacle_kink = bool(
            job.run_checkpointed("obstacle kinks", _count_kinks, job)["count"]
        )


def _count_kinks(job: Job) -> Arrays:
    engine, equation = job.engine, job.engine.equation
    path_count = int(np.clip(STATE_ELEMENTS // equation.state_dim, *PATH_COUNTS))
    paths = simulate_pilot_paths(
        engine, make_pilot_grid(equation, 4), path_count, job.create_rng("kinks")
    )
    count = 0
    for s, start, end in zip(paths.times[1:], paths.points, paths.points[1:], strict=False):
        coarse, start, end = _find_most_concave(job, s, start, end)
        fine, _, _ = _find_most_concave(job, s, start, end)
        count += int(np.sum((coarse > 0) & (fine > coarse / MAX_KINK_DECAY)))
        if equation.robin and equation.obstacle:
            t = equation.to_time(s, -1)
            count += int(equation.robin.count_kinks(equation.obstacle.traced, t, end))
    return {"count": np.asarray(engine.replicas.sum_workers(count))}


def _find_most_concave(job: Job, s: float, start: Array, end: Array) -> tuple[Array, Array, Array]:
    """Return each segment's largest negative second difference, and the ends of its stencil."""
    equation = job.engine.equation
    assert equation.obstacle
    points = np.linspace(start, end, INTERVAL_COUNT + 1, dtype=equation.dtype)
    rows = points.reshape(-1, equation.state_dim)
    outputs = equation.obstacle.traced.outputs
    value, *gradient = equation.obstacle.traced(*outputs, t=equation.to_time(s, -1), x=rows)
    job.engine.count_functions(len(rows), "obstacle")
    # Both the value and the point are rounded.
    magnitude = np.abs(value) + (np.abs(gradient[0] * rows).sum(1) if gradient else 0)
    rounding = ROUNDING_ERRORS * np.finfo(equation.dtype).eps * magnitude.reshape(len(points), -1)
    values = np.asarray(value, np.float64).reshape(len(points), -1)
    concavity = finite_or_zero(-np.diff(values, 2, axis=0))
    concavity *= concavity > rounding.max(0)
    index, columns = concavity.argmax(0), np.arange(len(start))
    return concavity[index, columns], points[index, columns], points[index + 2, columns]
