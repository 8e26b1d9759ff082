"""The batch mean of a model's Hessian in the noise, for a second-order control variate.

It is estimated at probes with independent noise, so the variate has mean zero whatever its error.
"""

import math
from functools import lru_cache

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation import stepping
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.model_eval import select_keys
from highdim_tf._simulation.noise import Noise
from highdim_tf._simulation.replicas import Shards

# The minimum number of antithetic pairs of probes. There is at least one per Brownian motion.
MIN_PAIRS = 128
# An estimate is reused for enough steps to make this many path steps per probe.
PATHS_PER_PROBE = 8


def should_probe_curvature(equation: Equation, model: ValueFunction) -> bool:
    """Return whether the model fits no curvature, and is costly enough to justify probes."""
    is_cheap = equation.diffusion.noise_dim**2 <= 2 * model.cost_per_point.multiply_adds
    return is_cheap and not model.body.fits_curvature


def estimate_curvature(
    engine: Engine,
    model: ValueFunction,
    current: dict[str, Shards],
    adjoint: Shards,
    noise: Noise,
    span: tuple[int, int],
) -> Shards:
    """Return each shard's `[noise_dim, noise_dim]` Hessian for the step over `span`.

    All simulations on one `noise` share it, or it would not cancel in their differences.
    """
    cache, probe_count = noise.curvatures, 2 * max(engine.equation.diffusion.noise_dim, MIN_PAIRS)
    reuse_length = (span[1] - span[0]) * math.ceil(PATHS_PER_PROBE * probe_count / len(adjoint[0]))
    # An estimate from a later time would depend on this step's noise.
    fine_index = max((k for k in cache if 0 <= span[0] - k < reuse_length), default=span[0])
    if fine_index not in cache:
        cache[fine_index] = _probe_curvature(
            engine, model, current, adjoint, noise.fine_nodes[[*span]]
        )
    return cache[fine_index]


def compute_variate(curvature: Tensor, noise: Tensor, h: Tensor) -> Tensor:
    """Return the quadratic form of `noise` less its mean over a step of size `h`, halved."""
    form = tf.cast(tf.reduce_sum(noise @ curvature * noise, 1), tf.float64)
    return (form - h * tf.linalg.trace(tf.cast(curvature, tf.float64))) / 2


def _probe_curvature(
    engine: Engine, model: ValueFunction, current: dict[str, Shards], adjoint: Shards, span: Array
) -> Shards:
    """Estimate the Hessian by central differences of the gradient between the times `span`."""
    equation, root_step = engine.equation, float(np.sqrt(span[1] - span[0]))
    directions = _make_directions(equation.diffusion.noise_dim, engine.dtype)
    times = engine.get_step_times(*span)
    state = select_keys(current, "x", "control")
    x = engine.run(
        _place_probes, state=state, adjoint=adjoint, noise=root_step * directions, times=times
    )["x"]
    engine.count_functions(x.size, "step", "step")
    engine.cost.add(products=x.size * equation.diffusion.noise_dim**2)
    gradient = engine.evaluate_model(model, span[1], -1, x)["gradient"]
    inverse = directions / (root_step * len(directions))
    outputs = engine.run(
        _compute_curvature, probes={"x": x, "gradient": gradient}, inverse=inverse, t=times[1]
    )
    return outputs["curvature"]


@lru_cache(maxsize=2)
def _make_directions(noise_dim: int, dtype: str) -> Array:
    """Return rows whose covariance is exactly the identity, so that a constant Hessian is exact."""
    normals = np.random.default_rng(0).standard_normal((max(noise_dim, MIN_PAIRS), noise_dim))
    return (np.linalg.qr(normals)[0] * math.sqrt(len(normals))).astype(dtype)


def _place_probes(
    equation: Equation, state: Tensors, adjoint: Tensor, noise: Tensor, times: Tensor
) -> Tensors:
    """Return antithetic steps from paths sampled in proportion to their squared `adjoint`."""
    cumulative, pair_count = tf.cumsum(zero_non_finite(tf.square(adjoint))), tf.shape(noise)[0]
    quantiles = (tf.cast(tf.range(pair_count), tf.float64) + 0.5) / tf.cast(pair_count, tf.float64)
    indices = tf.tile(tf.searchsorted(cumulative[:-1], quantiles * cumulative[-1]), [2])
    x, *control = (tf.gather(state[name], indices) for name in ("x", "control") if name in state)
    antithetic = tf.concat([noise, -noise], 0)
    return {"x": stepping.move_paths(equation, x, antithetic, times, *control)}


def _compute_curvature(equation: Equation, probes: Tensors, inverse: Tensor, t: Tensor) -> Tensors:
    gradients = probes["gradient"][:, : equation.dim]
    up, down = tf.split(equation.diffusion.apply_sigma_transpose(t, probes["x"], gradients), 2)
    return {"curvature": tf.matmul(inverse, zero_non_finite(up - down) / 2, transpose_a=True)}
