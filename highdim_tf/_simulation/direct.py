"""Evaluate g and its derivatives after one exact step, which is cheap as it needs no model."""

import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._core.watched_variable import compute_gradients
from highdim_tf._equation.equation import Equation
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.noise import Noise
from highdim_tf._simulation.replicas import Shards
from highdim_tf._simulation.stepping import move_paths

# State-sized arrays that the step stores, and that its reverse pass adds.
PASSES, REVERSE_PASSES = 1, 1


def compute_direct_payoff(
    engine: Engine, x: Shards, noise: Noise, discount: float, reverse: bool = False
) -> dict[str, Shards]:
    """Return each path's weighted payoff `u`, and with `reverse` its `by_x` and `by_variable`."""
    engine.count_functions(x.size, "g")
    passes = PASSES + reverse * REVERSE_PASSES
    engine.cost.add(elements=passes * x.size * engine.equation.state_dim)
    return engine.run(
        _compute_payoff,
        x=x,
        step_inputs=engine.prepare_step(noise, (0, len(noise.increments)), 1),
        discount=tf.constant(discount, engine.dtype),
        weight=noise.weight,
        reverse=reverse,
    )


def _compute_payoff(
    equation: Equation,
    x: Tensor,
    step_inputs: Tensors,
    discount: Tensor,
    reverse: bool,
    weight: Tensor | None = None,
) -> Tensors:
    end = move_paths(equation, x, step_inputs["noise"], step_inputs["times"][0])
    u = discount * equation.g.traced("value", x=tf.ensure_shape(end, x.shape))[0]
    outputs = {"u": u if weight is None else u * tf.cast(weight, u.dtype)}
    if reverse:
        outputs |= compute_gradients(outputs["u"], {"by_x": x}, equation.watched_variable)
    return outputs
