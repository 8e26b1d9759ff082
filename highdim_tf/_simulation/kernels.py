"""Small graph functions that the pilot run and the fit share."""

import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._model.approximant import Approximant
from highdim_tf._simulation.blocks import block
from highdim_tf._simulation.model_eval import evaluate_g
from highdim_tf._simulation.stepping import move_paths


def pull_back(
    equation: Equation, x: Tensor, noise: Tensor, times: Tensor, gradient: Tensor
) -> Tensors:
    """Propagate `gradient` from a step's end to its start, if the step has a derivative."""
    try:
        (start_gradient,) = tf.gradients(move_paths(equation, x, noise, times), x, gradient)
    except LookupError:
        start_gradient = gradient
    return {"gradient": tf.convert_to_tensor(start_gradient)}


def restart_paths(equation: Equation, x: Tensor, pool: Tensor, index: Tensor) -> Tensors:
    """Restart each row whose `index` is not negative at that point of `pool`."""
    return {"x": tf.where(index[:, None] >= 0, tf.gather(pool, tf.maximum(index, 0)), x)}


@block
def build_design(
    equation: Equation, approximant: Approximant, x: Tensor, weights: Tensors
) -> Tensors:
    """Return the inputs of a fit: those of the linear heads, or of a per-step network."""
    outputs: Tensors = approximant.bind(weights).build_design(x)
    return outputs


def differentiate_source(equation: Equation, x: Tensor, t: Tensor) -> Tensors:
    """Return df/dx as `gradient`, and the drift df/d(grad u) as `control`, at u = g."""
    u, gradient = evaluate_g(equation, x=x).values()
    inputs = {"t": t, "x": x, "u": u, "grad_u": gradient}
    derivatives = equation.source.differentiate(
        inputs, [u] * len(equation.source.keys), ("x", "grad_u")
    )
    zeros = tf.zeros_like(x)
    return {"gradient": derivatives.get("x", zeros), "control": derivatives.get("grad_u", zeros)}
