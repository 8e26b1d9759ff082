"""The only module that imports private TensorFlow APIs. Check it on each TensorFlow upgrade."""

from typing import Any

import tensorflow as tf
from tensorflow.python.eager.context import context
from tensorflow.python.eager.execute import execute

from highdim_tf._core.types import Tensor

# Grappler takes longer to optimise a kernel than a short solve runs it, and gives no speed-up.
_UNOPTIMISED = tf.compat.v1.ConfigProto(
    allow_soft_placement=True,
    graph_options={"rewrite_options": {"disable_meta_optimizer": True}},
).SerializeToString()


def call_flat(concrete: Any, inputs: list[Tensor], captures: list[Tensor]) -> list[Tensor]:
    """Execute a concrete function eagerly on flat `inputs`, and return its flat outputs.

    `captures` replace the tensors that it captured.

    This is the call that `tf.function` ends in, without the argument matching, which takes longer
    than a small kernel. The public alternative, a raw StatefulPartitionedCall, never releases its
    compiled copy of the function from TensorFlow's kernel cache.
    """
    options = ("executor_type", "", "config_proto", _UNOPTIMISED)
    inputs = [*inputs, *captures]
    return list(execute(concrete.name, len(concrete.outputs), inputs, options, context()))


def call_in_graph(concrete: Any, inputs: list[Tensor], captures: list[Tensor]) -> list[Tensor]:
    """Call a concrete function in the default graph, with `captures` for those that it captured."""
    return list(concrete._call_flat(inputs, captures))


def freeze_captures(concrete: Any) -> Any:
    """Return a concrete function with its captured variables and tensors as constants."""
    if not concrete.captured_inputs:
        return concrete
    # There is no public equivalent; the TFLite and TensorRT converters depend on this one.
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    return convert_variables_to_constants_v2(concrete, lower_control_flow=False)


def get_function_graph(graph: tf.Graph, name: str) -> Any:
    """Return the graph of the function `name` in the library of `graph`; None if it has none."""
    return getattr(graph._get_function(name), "graph", None)


def copy_function(name: str, source: tf.Graph, target: tf.Graph) -> None:
    """Add the function `name` of `source`, and those that it calls, to the library of `target`."""
    target._add_function_recursive(source._get_function(name))
