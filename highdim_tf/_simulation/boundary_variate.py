"""A control variate for the model's boundary layer at a Dirichlet boundary.

Near g's time the layer is as thin as one step's displacement, so its gradient and curvature explain
little of a step's change. The variate uses instead that, for a Brownian motion absorbed at 0, the
expectation of erf is another erf.
"""

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._model.approximant import Approximant
from highdim_tf._simulation.blocks import block


def has_boundary_layer(equation: Equation) -> bool:
    """Return whether the variate applies. In a stationary problem few paths reach g's time."""
    return bool(equation.dirichlet) and not equation.is_stationary


def compute_layer_variate(
    equation: Equation,
    approximant: Approximant,
    x: Tensor,
    step_inputs: Tensors,
    evaluation_inputs: Tensors,
) -> Tensor:
    """Return the variate per unit of the model's `boundary_jump` at the boundary.

    `evaluation_inputs` holds the arguments of `model_eval.evaluate_all` for the end of the step.
    """
    weights = {
        name: w for name, w in evaluation_inputs["weights"].items() if name.startswith("edge.")
    }
    inputs = {
        "noise": step_inputs["noise"],
        "times": step_inputs["times"],
        "end": evaluation_inputs["at"]["when"],
    }
    return _compute_layer_variate(equation, approximant, x=x, weights=weights, **inputs)["layer"]


@block
def _compute_layer_variate(
    equation: Equation,
    approximant: Approximant,
    x: Tensor,
    weights: Tensors,
    noise: Tensor,
    times: Tensor,
    end: Tensor,
) -> Tensors:
    """Sum each face's change of erf less its linear part, which has mean zero for any process."""
    boundary, layer = equation.dirichlet, approximant.layers.edge.bind_weights(weights, "edge.")
    assert boundary
    t, h, sign = times[0, 0], tf.reduce_sum(times[:, 2]), times[0, 3]
    noise = sign * (tf.reduce_sum(noise, 0) if equation.needs_substeps else noise)
    time_left, eps = tf.cast(layer.clock[2] - end[0], x.dtype), np.finfo(equation.dtype).eps
    start_width = layer.compute_layer_width(time_left + h)
    end_width = layer.compute_layer_width(time_left)
    start_distance = tf.nn.relu(boundary.compute_distances(t, x))
    end_distance = tf.nn.relu(start_distance + boundary.apply_sigma(t, x, noise))
    variance = h * tf.square(boundary.compute_volatilities(t, x)) + tf.square(eps * end_width)
    survival = -tf.math.expm1(-2 * start_distance * end_distance / variance)
    derivative = 2 / np.sqrt(np.pi) / start_width * tf.exp(-tf.square(start_distance / start_width))
    mean = tf.math.erf(start_distance * tf.math.rsqrt(tf.square(end_width) + 2 * variance))
    changes = (
        survival * (tf.math.erf(end_distance / end_width) - derivative * end_distance)
        - mean
        + derivative * start_distance
    )
    # Once a layer has stopped growing, the fitted function may cancel much of it.
    changes *= tf.cast(end_width < layer.widest, x.dtype)
    factors = tf.maximum(tf.math.erf(start_distance / start_width), eps)
    total = tf.reduce_prod(factors, 1) * tf.reduce_sum(changes / factors, 1)
    return {"layer": zero_non_finite(total)}
