"""The exercise rules of an American problem's levels, and one simulation for all levels.

On a level with fewer exercise dates than the model's rule, it is optimal to stop earlier. Each
level then has its own optimal rule, so the model's error enters their differences in second order
only.
"""

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import get_breakpoints
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.model_eval import select_keys
from highdim_tf._simulation.replicas import Shards

# Each level's step, in units of the finest.
STRIDES = np.array([1, 2, 4])
# In a shared simulation, a level averages over all shifts of its dates, which halves its noise.
_STRIDES, _SHIFTS = np.array([(k, shift) for k in STRIDES for shift in range(k)]).T
_AVERAGING_MATRIX = (_STRIDES[:, None] == STRIDES) / STRIDES
# Siegmund's mean and variance of a Gaussian random walk's overshoot, in units of one step.
OVERSHOOT, OVERSHOOT_VARIANCE = 0.5826, 0.25
# Passes over the state in computing a path's distance from the exercise boundary.
PASSES = 4


def compute_boundary_shift(steps: Array) -> Array:
    """Return the optimal shift of the exercise boundary if the next date is `steps` steps away.

    `steps` counts the rule's own steps. The unit is the margin's standard deviation over that time.
    """
    return OVERSHOOT / 2 * (1 - 1 / steps)


def compute_exercise_losses(rules: Array) -> Array:
    """Return each level's loss against continuous exercise, if its rule is for stride `rules`.

    The loss is the mean squared distance from the true boundary at which paths stop. They overshoot
    the rule's boundary, which lies short of the true one by its own grid's overshoot.
    """
    offsets = OVERSHOOT * (np.sqrt(STRIDES) - np.sqrt(rules))
    return np.asarray(OVERSHOOT_VARIANCE * STRIDES + offsets**2)


def apply_early_exercise(
    engine: Engine,
    path: dict[str, Shards],
    current: dict[str, Shards],
    s: float,
    boundary_shift: float,
) -> dict[str, Shards]:
    """Return `sums` and `adjoint` after stopping at margins below `boundary_shift` * volatility."""
    inputs = _prepare_exercise(engine, current, s, np.array([boundary_shift]))
    return engine.run(_apply_early_exercise, path=select_keys(path, "sums", "adjoint"), **inputs)


def initialise_levels(engine: Engine, sums: Shards) -> dict[str, Shards]:
    """Return the initial `level_sums`, and the paths' mask `is_active`, `[row, shift]`."""
    map_shards = engine.replicas.map_shards
    return {
        "level_sums": map_shards(lambda part: tf.tile(part, [1, len(STRIDES)]), sums),
        "is_active": map_shards(lambda part: tf.ones([len(part), len(_SHIFTS)], tf.bool), sums),
    }


def update_levels(
    engine: Engine, path: dict[str, Shards], current: dict[str, Shards], nodes: Array, node: int
) -> dict[str, Shards]:
    """Move a step's `sums` into `level_sums`, and stop paths on the shifts with a date at `node`.

    Also return as `arriving` the finest level's adjoint before stopping.
    """
    breakpoint_indices = np.searchsorted(
        (nodes[1:] + nodes[:-1]) / 2, get_breakpoints(engine.equation)
    )
    # Every shift may stop at a breakpoint, such as the date of a dividend.
    steps_since_date = (node + _SHIFTS) % _STRIDES
    is_due = (steps_since_date == 0) | (node in breakpoint_indices)
    steps_to_date = np.minimum(
        _STRIDES - steps_since_date,
        min(breakpoint_indices[breakpoint_indices > node] - node, default=1),
    )
    boundary_shifts = compute_boundary_shift(steps_to_date) * np.sqrt(
        steps_to_date * (nodes[node] - nodes[node - 1])
    )
    inputs = _prepare_exercise(
        engine, current, nodes[node], np.where(is_due, boundary_shifts, np.nan)
    )
    return engine.run(
        _update_levels,
        path=select_keys(path, "sums", "adjoint", "level_sums", "is_active"),
        **inputs,
    )


def _prepare_exercise(
    engine: Engine, current: dict[str, Shards], s: float, shifts: Array
) -> dict[str, Array | dict[str, Shards]]:
    """Return the arguments of `_decide_exercise`, and count its work."""
    equation = engine.equation
    engine.cost.add(elements=current["x"].size * (PASSES * equation.state_dim + 2 * len(shifts)))
    state = select_keys(current, "x", "margin", "gradient", "reward_gradient")
    return {"current": state, "t": equation.to_time(s), "shifts": shifts.astype(engine.dtype)}


def _decide_exercise(
    equation: Equation, current: Tensors, t: Tensor, shifts: Tensor
) -> tuple[Tensor, Tensor]:
    """Return whether to stop, and the value forgone, `[row, shift]`. A NaN shift never stops."""
    margin_gradient = (current["gradient"] - current["reward_gradient"])[:, : equation.dim]
    volatility = zero_non_finite(
        tf.norm(equation.diffusion.apply_sigma_transpose(t, current["x"], margin_gradient), axis=1)
    )
    margin = current["margin"][:, None]
    stops = margin < volatility[:, None] * shifts
    forgone = tf.where(stops, tf.nn.relu(margin), tf.zeros([], margin.dtype))
    return stops, tf.cast(forgone, tf.float64)


def _subtract_forgone(sums: Tensor, forgone: Tensor) -> Tensor:
    """Subtract `forgone` from the defects, which are the first column of `sums`."""
    return sums - forgone[..., None] * tf.one_hot(0, tf.shape(sums)[-1], dtype=tf.float64)


def _apply_early_exercise(equation: Equation, path: Tensors, **given: Tensors) -> Tensors:
    stops, forgone = (column[:, 0] for column in _decide_exercise(equation, **given))
    return {
        "sums": _subtract_forgone(path["sums"], tf.math.multiply_no_nan(path["adjoint"], forgone)),
        "adjoint": tf.where(stops, np.float64(0), path["adjoint"]),
    }


def _update_levels(equation: Equation, path: Tensors, **given: Tensors) -> Tensors:
    (stops, forgone), adjoint = _decide_exercise(equation, **given), path["adjoint"]
    active, multiply = tf.cast(path["is_active"], tf.float64), tf.math.multiply_no_nan
    increments = multiply(path["sums"][:, None], (active @ _AVERAGING_MATRIX)[..., None])
    increments = _subtract_forgone(
        increments, multiply(adjoint[:, None], active * forgone @ _AVERAGING_MATRIX)
    )
    continues = path["is_active"] & ~stops
    return {
        "sums": tf.zeros_like(path["sums"]),
        "level_sums": path["level_sums"] + tf.reshape(increments, tf.shape(path["level_sums"])),
        "is_active": continues,
        "adjoint": tf.where(tf.reduce_any(continues, 1), adjoint, np.float64(0)),
        "arriving": multiply(adjoint, active[:, 0]),
    }
