"""Conditional Monte Carlo: integrate out a passive coordinate's own noise, given the path.

A coordinate is *passive* if only g depends on it, apart from a factor of it in its own
coefficients. A price under stochastic volatility is an example. The part of its noise that no other
coordinate shares, its *own* noise, then sums to a single normal variable.
"""

import numpy as np
import tensorflow as tf

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.numerics import dot_rows
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.dynamics import GeneralStepper
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.vanishing_noise import PLAIN, PROPORTIONAL
from highdim_tf._simulation import scheme
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards

# With more coordinates or Brownian motions, one carries too little of the variance.
MAX_DIMENSIONS = 16
# The minimum ratio of the coordinate's own volatility to its total volatility.
MIN_INDEPENDENT_FRACTION = 0.2
# The relative tolerance within which coefficients are equal up to rounding.
TOLERANCE = 1e-4
# Rows of each shard on which the coordinate is checked to be passive, at every node.
CHECKED_ROWS = 1024
# The point count and the spacing of the trapezoidal rule for the normal variable.
QUADRATURE_POINTS, QUADRATURE_SPACING = 24, 0.6


def find_passive_coordinate(engine: Engine, gradient: Array) -> Arrays:
    """Describe the coordinate that adds most variance to g, whose gradient is `gradient`.

    Return its unit vector `axis`, whether it steps `in_logs`, and the directions of its `own` and
    its `shared` noise. Return an empty dict unless it has noise of its own.
    """
    equation, stepper = engine.equation, engine.equation.diffusion
    is_plain = not (
        equation.has_dirichlet_or_events
        or equation.box
        or equation.periodic
        or equation.jump_process
        or equation.feedback
    )
    sizes = equation.dim, stepper.noise_dim
    if stepper.is_exact or not (is_plain and min(sizes) > 1 and max(sizes) <= MAX_DIMENSIONS):
        return {}
    unit_noises = np.eye(stepper.noise_dim, dtype=equation.dtype)
    x0 = tf.constant(np.tile(equation.centre, (len(unit_noises), 1)))
    sigma = np.array(
        stepper.apply_sigma(tf.constant(equation.to_time(0)), x0, tf.constant(unit_noises)), float
    ).T
    index = np.argmax(np.abs(gradient) * np.linalg.norm(sigma, axis=1))
    loading, other_loadings = sigma[index], np.delete(sigma, index, 0)
    own_loading = loading - np.linalg.pinv(other_loadings, TOLERANCE) @ other_loadings @ loading
    kind = getattr(stepper, "kinds", [PLAIN] * equation.dim)[index]
    has_own_noise = np.linalg.norm(own_loading) > MIN_INDEPENDENT_FRACTION * np.linalg.norm(loading)
    if not (
        isinstance(stepper, GeneralStepper) and has_own_noise and kind in (PLAIN, PROPORTIONAL)
    ):
        return {}
    passive = {
        "axis": np.eye(equation.dim)[index],
        "in_logs": np.array(kind == PROPORTIONAL),
        "own": own_loading / np.linalg.norm(own_loading),
        "shared": np.linalg.svd(other_loadings)[2][0],
    }
    return {name: each.astype(equation.dtype) for name, each in passive.items()}


class NotPassiveError(DivergenceError):
    """A coefficient depends on the coordinate that was taken to be passive."""


def check_passive(engine: Engine, path: dict[str, Shards], nodes: Array, passive: Arrays) -> None:
    """Raise `NotPassiveError` unless the own noise so far leaves the coefficients unchanged.

    `nodes` are those that `path` has passed. The check covers the first rows of each shard.
    """
    outputs = engine.run(
        _count_violations,
        path={name: path[name] for name in ("x", "variance", "left_out")},
        t=engine.equation.to_time(nodes[-1], -1),
        root=np.sqrt(np.ptp(nodes)).astype(engine.dtype),
        passive=passive,
    )
    engine.count_functions(len(path["x"]) * CHECKED_ROWS, "step", "step", "f", "f")
    if engine.replicas.sum_shards(outputs["count"]):
        raise NotPassiveError


def _count_violations(
    equation: Equation, path: Tensors, t: Tensor, root: Tensor, passive: Tensors
) -> Tensors:
    """Count the coefficients that differ between each state and that state with its own noise."""
    stepper, axis = equation.diffusion, passive["axis"]
    assert isinstance(stepper, GeneralStepper)
    x, variance, left_out = (path[name][:CHECKED_ROWS] for name in ("x", "variance", "left_out"))
    displacement = _compute_move(x, tf.sqrt(variance) * left_out / root, passive)

    def evaluate_coefficients(x: Tensor) -> list[Tensor]:
        zeros, unit = tf.zeros_like(x[:, :1]), _get_coordinate_scale(x, passive)
        noises = (*np.eye(stepper.noise_dim, dtype=equation.dtype), passive["own"])
        dynamics = [stepper.mu(t, x), *(stepper.apply_sigma(t, x, zeros + each) for each in noises)]
        inputs = ({"t": t, "x": x, "u": zeros[:, 0] + u} for u in (0, 1))
        sources = [
            tf.cast(equation.source.evaluate(unshifted, []), x.dtype)[:, None]
            for unshifted in inputs
        ]
        return [
            *sources,
            *(each / tf.where(axis > 0, unit, tf.ones_like(unit)) for each in dynamics),
        ]

    def count_mismatches(gap: Tensor, size: Tensor) -> Tensor:
        typical = tf.abs(size) + tf.reduce_mean(tf.abs(size), 0)
        return tf.reduce_sum(tf.cast(~(tf.abs(gap) <= TOLERANCE * typical), tf.float64))

    unshifted, shifted = (
        evaluate_coefficients(x),
        evaluate_coefficients(x + displacement[:, None] * axis),
    )
    changes = [
        count_mismatches(a - b, a) for a, b in zip(unshifted[:-1], shifted[:-1], strict=True)
    ]
    cross_noise_count = count_mismatches(
        unshifted[-1] * (1 - axis), stepper.compute_volatilities(t, x)
    )
    return {"count": tf.add_n([*changes, cross_noise_count])}


def _get_coordinate_scale(x: Tensor, passive: Tensors) -> Tensor:
    """Return the passive coordinate if it steps in logarithms, and otherwise 1, as `[row, 1]`."""
    coordinate = dot_rows(x, passive["axis"], x.shape[1])[:, None]
    return tf.where((passive["in_logs"] > 0) & (coordinate != 0), coordinate, tf.ones([], x.dtype))


def _compute_move(x: Tensor, noise: Tensor, passive: Tensors) -> Tensor:
    """Return the change of the coordinate under its own `noise`, whose last axis is the row."""
    in_logs = passive["in_logs"]
    return (
        in_logs * _get_coordinate_scale(x, passive)[:, 0] * tf.math.expm1(in_logs * noise)
        + (1 - in_logs) * noise
    )


def split_passive_noise(
    equation: Equation, noise: Tensor, passive: Tensors
) -> tuple[Tensor, Tensor]:
    """Return `noise` less its component along the own direction, and that component, `[row]`."""
    noise_dim = equation.diffusion.noise_dim
    own_increment = dot_rows(noise, passive["own"], noise_dim)
    pairs = zip(tf.unstack(noise, noise_dim, 1), tf.unstack(passive["own"], noise_dim), strict=True)
    return tf.stack(
        [column - loading * own_increment for column, loading in pairs], 1
    ), own_increment


def compute_passive_variance(equation: Equation, t: Tensor, x: Tensor, passive: Tensors) -> Tensor:
    """Return the variance per unit time of the own noise, relative if `in_logs`."""
    shocks = equation.diffusion.apply_sigma(t, x, tf.zeros_like(x[:, :1]) + passive["own"])
    return tf.square(
        dot_rows(shocks, passive["axis"], equation.dim) / _get_coordinate_scale(x, passive)[:, 0]
    )


def integrate_g(
    equation: Equation, x: Tensor, variance: Tensor, normal: Tensor, passive: Tensors
) -> Tensor:
    """Return the expectation of g over the own noise, which has the given `variance`.

    The trapezoidal rule is shifted by the CDF of the standard `normal`, which makes it unbiased.
    """
    deviation, in_logs = tf.sqrt(variance), passive["in_logs"]
    shift = equation.diffusion.get_noise_law(tf.ones([], x.dtype)).cdf(normal)
    offsets = np.arange(QUADRATURE_POINTS, dtype=equation.dtype)[:, None] - QUADRATURE_POINTS // 2
    # A payoff that grows like the coordinate has its mass at z = deviation.
    z = QUADRATURE_SPACING * (offsets + shift) + in_logs * deviation / 2
    displacement = _compute_move(x, deviation * z, passive)
    points = tf.reshape(x + displacement[..., None] * passive["axis"], [-1, equation.state_dim])
    g = tf.reshape(equation.g.traced("value", x=points)[0], [QUADRATURE_POINTS, -1])
    weights = QUADRATURE_SPACING / np.sqrt(2 * np.pi) * tf.exp(-tf.square(z) / 2)
    return tf.reduce_sum(scheme.to_float64(weights * g), 0)
