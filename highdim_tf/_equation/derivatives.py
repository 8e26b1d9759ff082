"""Add a user function's derivatives to its graph."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.traced import PYTHON_OPS, Traced, iterate_nodes
from highdim_tf._core.types import Arrays, Tensor, Tensors


def with_derivatives(
    function: Callable[[Tensors], Tensor], requested: list[str]
) -> Callable[[Tensors], Tensors]:
    """Return a function with the outputs `value` and `d_<name>` for each input in `requested`."""

    def evaluate(inputs: Tensors) -> Tensors:
        value = function(inputs)
        return {"value": value} | _compute_derivatives(function, inputs, value, requested)

    return evaluate


def require_derivative(label: str, traced: Traced, output: str, trial: Arrays) -> None:
    """Raise `ValueError` if TensorFlow cannot differentiate `output` of `traced` in x."""

    def compute_gradient(inputs: Tensors) -> Tensors:
        outputs = traced(output, **inputs)
        return {"x": tf.gradients(outputs, inputs["x"], unconnected_gradients="zero")[0]}

    dtype = traced.origin.inputs[0].dtype
    specs = {"t": tf.TensorSpec([], dtype), "x": tf.TensorSpec([None, trial["x"].shape[1]], dtype)}
    try:
        if traced.operations & PYTHON_OPS:
            raise LookupError("it calls Python")
        Traced.from_function(compute_gradient, specs)
    except (LookupError, ValueError, TypeError) as error:
        raise ValueError(
            f"{label} must be differentiable by TensorFlow, but {error}. Write it with plain "
            "TensorFlow arithmetic."
        ) from error


@tf.autograph.experimental.do_not_convert
def _compute_derivatives(
    function: Callable[[Tensors], Tensor], inputs: Tensors, value: Tensor, requested: list[str]
) -> Tensors:
    if not requested:
        return {}
    try:
        if any(node.op in PYTHON_OPS for node in iterate_nodes(value.graph.as_graph_def())):
            raise LookupError("Python callbacks hide their derivatives")
        gradients = tf.gradients(
            value, [inputs[name] for name in requested], unconnected_gradients="zero"
        )
    except LookupError:
        gradients = [_compute_finite_difference(function, inputs, name) for name in requested]
    # At a non-differentiable point, as of a norm at 0, the gradient can be NaN.
    return {
        f"d_{name}": zero_non_finite(gradient)
        for name, gradient in zip(requested, map(tf.convert_to_tensor, gradients), strict=True)
    }


def _compute_finite_difference(
    function: Callable[[Tensors], Tensor], inputs: Tensors, name: str
) -> Tensor:
    """Return the central-difference gradient in input `name`, where autodiff is unavailable."""
    point = inputs[name]
    columns = tf.reshape(point, [-1, point.shape[1] if point.shape.rank == 2 else 1])
    magnitude = tf.reduce_mean(tf.abs(columns), 0)
    steps = np.finfo(point.dtype.name).eps ** (1 / 3) * tf.where(magnitude > 0, magnitude, 1)

    def compute_partial(index: Tensor) -> Tensor:
        step = steps * tf.one_hot(index, columns.shape[1], dtype=point.dtype)
        ends = [tf.reshape(columns + sign * step, tf.shape(point)) for sign in (1, -1)]
        up, down = (function(inputs | {name: end}) for end in ends)
        return (up - down) / (2 * steps[index])

    gradients = tf.map_fn(
        compute_partial, tf.range(columns.shape[1]), fn_output_signature=point.dtype
    )
    return tf.reshape(tf.transpose(gradients), tf.shape(point))
