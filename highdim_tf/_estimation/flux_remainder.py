"""Measure the linearisation error of a Robin flux when u is perturbed by the model's error."""

import numpy as np

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array
from highdim_tf._estimation.nonlinearity import choose_amplification, compute_norm_ratio
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.paths import PathState
from highdim_tf._simulation.replicas import Shards

# Steps sampled from each point, since few of them reach a face.
STEP_COUNT = 16


def measure_flux_remainder(
    engine: Engine,
    span: Array,
    evaluation: dict[str, Shards],
    error: Array,
    rng: np.random.Generator,
) -> Array:
    """Return the error per unit time at each point of `evaluation`, in a step over `span`.

    The model's `error` at a point stands for that on the faces that the step reaches.
    """
    robin, x, u = engine.equation.robin, evaluation["x"], evaluation["u"].values()
    if not robin or robin.is_affine:
        return np.zeros_like(error)
    factor = choose_amplification(compute_norm_ratio(error, u))
    points = engine.to_device(np.repeat(x.numpy(), STEP_COUNT, 0), len(x))
    state = PathState(engine, span, points, rng, 1)
    state.advance()
    middle, up, down = (
        state.integrate_flux(np.repeat(u + sign * factor * error, STEP_COUNT))[0]
        for sign in (0, 1, -1)
    )
    curvature = finite_or_zero(np.abs(up + down - 2 * middle)).reshape(-1, STEP_COUNT).mean(1)
    return np.asarray(curvature / (2 * factor**2 * state.step_size))
