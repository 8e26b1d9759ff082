"""The equation's residual at a point, dv/ds + Lv + F, for a network v that is smooth in s and x.

A step's defect has the same mean, but noise from the curvature of u however accurate v is. The
pointwise residual vanishes with the error of v, and costs one evaluation per Brownian motion.
"""

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.dynamics import with_parameters
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.normal import create_centred_normal
from highdim_tf._fitting.network_design import build_time_modes
from highdim_tf._model.approximant import Approximant
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation import model_eval
from highdim_tf._simulation.blocks import block
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.paths import PathState
from highdim_tf._simulation.replicas import Shards

# The difference step in x, in standard deviations of a time step's increment.
SPACE_STEP = 0.03
# The largest change of a time mode in a difference of v, and the relative step for its own slope.
MODE_STEP, TIME_STEP = 0.01, 1e-6
# The number of probes that are evaluated together, which keeps them in the processor's cache.
PROBE_ROWS = 2048
# The kernel for the local time at a face reaches this many of its widths, and at most to the middle
# of the box.
KERNEL_REACH = 4


def count_probes(equation: Equation) -> int:
    """Return the evaluations of the model that one pointwise residual adds."""
    return equation.diffusion.noise_dim * (1 + bool(equation.box)) + 2


class ResidualQuadrature:
    """Integrates the adjoint times the pointwise residual along paths, by the trapezoidal rule."""

    def __init__(self, engine: Engine, model: ValueFunction, adjoint: Shards) -> None:
        self.engine, self.model = engine, model
        self.total = engine.replicas.map_shards(tf.zeros_like, adjoint)

    def evaluate_residual(
        self, state: PathState, evaluation: dict[str, Shards], side: int, rng: np.random.Generator
    ) -> None:
        """Set `residual` at the step's start if `side` is 1, or its end if it is -1.

        `evaluation` is the model's there. The derivative of the network's `shifts` is left out.
        """
        engine, equation, model, x = self.engine, self.engine.equation, self.model, evaluation["x"]
        assert model.progress
        s = state.start_time if side > 0 else state.end_time
        times = np.array([s, s + side * TIME_STEP * equation.horizon])
        modes = build_time_modes(
            equation, times, model.progress.polynomials, False, model.progress.stiffness
        )
        slopes = np.diff(modes, axis=0) / np.diff(times)
        duration = MODE_STEP / np.abs(slopes).max()
        noise_dim = equation.diffusion.noise_dim
        group_count = -(-noise_dim // max(PROBE_ROWS // len(x[0]), 1))
        # `[group, direction, noise_dim]`; rows of zeros fill the last group.
        directions = np.eye(group_count * -(-noise_dim // group_count), noise_dim)
        engine.count_model(model, x.size * count_probes(equation), 2.5)
        engine.count_functions(x.size * noise_dim, "step")
        self.residual = engine.run(
            _compute_residual,
            model.approximant,
            current=model_eval.select_keys(evaluation, "x", "gradient", "source"),
            weights=model.tensors,
            when=engine.get_time_inputs(s, side)["when"],
            mode_change=(duration * slopes).astype(engine.dtype),
            directions=directions.reshape(group_count, -1, noise_dim).astype(engine.dtype),
            steps=np.array([2 * duration, state.step_size**0.5], engine.dtype),
            seed=x.draw_seeds(rng),
        )["residual"]

    def add_half_step(self, state: PathState, adjoint: Shards) -> None:
        """Add the term of the latest `residual` in the step of `state` to `total`."""
        model, h = self.model, state.step_size
        shifts = np.interp([state.start_time, state.end_time], model.nodes, model.body.shifts)

        def add_term(total: Tensor, residual: Tensor, adjoint: Tensor) -> Tensor:
            return total + tf.math.multiply_no_nan(h * residual + np.diff(shifts), adjoint) / 2

        self.total = self.engine.replicas.map_shards(add_term, self.total, self.residual, adjoint)


@block
def _compute_residual(
    equation: Equation,
    approximant: Approximant,
    current: Tensors,
    weights: Tensors,
    when: Tensor,
    mode_change: Tensor,
    directions: Tensor,
    steps: Tensor,
    seed: Tensor,
) -> Tensors:
    """Return the `residual`, from differences of v in time and of its gradient in x."""
    diffusion, dim, x = equation.diffusion, equation.dim, current["x"]
    t, (duration, root_step) = tf.cast(when[2], x.dtype), tf.unstack(steps, 2)
    row_count, group_size = tf.shape(x)[0], tf.shape(directions)[1]

    def evaluate_model(x: Tensor, modes: Tensor) -> Tensors:
        arguments = {"x": x, "weights": weights | {"body.modes": modes}, "when": when}
        return model_eval.evaluate_model(equation, approximant, **arguments)

    modes, gradient = weights["body.modes"], current["gradient"][:, :dim]
    later, earlier = (evaluate_model(x, modes + sign * mode_change)["u"] for sign in (1, -1))
    # A random sign cancels the first-order bias of a one-sided difference.
    uniforms = tf.random.stateless_uniform([row_count, 1], seed, dtype=x.dtype, alg="philox")
    distance = SPACE_STEP * root_step
    distances = tf.where(uniforms < 0.5, -distance, distance)
    origins, gradients = (
        tf.ensure_shape(tf.tile(each, [group_size, 1]), each.shape) for each in (x, gradient)
    )

    def evaluate_gradient(displacement: Tensor) -> Tensor:
        probes = with_parameters(origins[:, :dim] + displacement, origins)
        return evaluate_model(probes, modes)["gradient"][:, :dim]

    def spread_rows(group: Tensor, rows: Tensor) -> Tensor:
        return tf.reshape(group[:, None] * rows, [-1, diffusion.noise_dim])

    def add_directions(total: Tensor, group: Tensor) -> Tensor:
        displacement = diffusion.apply_sigma(t, origins, spread_rows(group, distances))
        if box := equation.box:
            is_inside = box.contains(origins[:, :dim] + displacement)[:, None]
            displacement = tf.where(is_inside, displacement, -displacement)
        terms = (evaluate_gradient(displacement) - gradients) * displacement / (2 * distance**2)
        if box:
            to_faces, rates = (spread_rows(group, each) for each in face_terms)
            terms += tf.math.multiply_no_nan(evaluate_gradient(to_faces), rates)
        return total + tf.reduce_sum(tf.reshape(terms, [group_size, row_count, dim]), [0, 2])

    face_terms = _compute_local_time_rates(equation, t, x, root_step) if equation.box else ()
    dispersion = tf.foldl(add_directions, directions, tf.zeros_like(later), parallel_iterations=1)
    advection = tf.reduce_sum(diffusion.compute_drift(t, x) * gradient, 1)
    linear_terms = (later - earlier) / duration + advection + dispersion
    return {"residual": tf.cast(linear_terms, tf.float64) + current.get("source", 0)}


def _compute_local_time_rates(
    equation: Equation, t: Tensor, x: Tensor, root_step: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each coordinate's displacement to its nearest face, and its mean rate of reflection.

    By Ito's formula, a reflection adds that rate times the derivative of v at the face. The rate is
    the expected local time of one step over its duration, and both are 0 far from the face.
    """
    assert equation.box
    box, position = equation.box, x[:, : equation.dim]
    volatility = equation.diffusion.compute_volatilities(t, x)
    width = tf.minimum(volatility * root_step, (box.high - box.low) / (2 * KERNEL_REACH))
    is_low = position - box.low < box.high - position
    displacement = tf.where(is_low, box.low, box.high) - position
    z = tf.abs(displacement) / width
    normal, zeros = create_centred_normal(tf.ones([], x.dtype)), tf.zeros_like(z)
    rate = 2 * volatility**2 / width * (normal.prob(z) - z * normal.cdf(-z))
    is_near = z < KERNEL_REACH
    inward_rate = tf.where(is_low, rate, -rate)
    return tf.where(is_near, displacement, zeros), tf.where(is_near, inward_rate, zeros)
