"""Rewrite operations that TensorFlow Lite lacks in terms of its built-in ones.

Most come from differentiating the user's functions, so they appear even where g itself converts.
An operation that cannot be rewritten exactly is kept, and fails only a conversion.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Tensor, Tensors

# Static shapes are inferred for this batch size. Any size that does not broadcast would do.
PROBE_ROWS = 7
# Abramowitz and Stegun 7.1.26, highest power first. Its absolute error is below 1.5e-7.
ERF_SCALE = 0.3275911
ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "ReluGrad": lambda dy, x: tf.where(x > 0, dy, tf.zeros_like(dy)),
    "Relu6Grad": lambda dy, x: tf.where((x > 0) & (x < 6), dy, tf.zeros_like(dy)),
    "EluGrad": lambda dy, y: dy * (tf.minimum(y, 0) + 1),
    "SoftplusGrad": lambda dy, x: dy * tf.sigmoid(x),
    "ReciprocalGrad": lambda y, dy: -dy * y * y,
}


def lower_function(
    function: Callable[[Tensors], Tensors], specs: dict[str, tf.TensorSpec]
) -> Traced:
    """Return the rewritten graph of `function`. Its input `state` is `[batch, d]`."""
    # `Traced.from_function` inlines nested calls only if it has a variable to freeze.
    variable = tf.Variable(0.0)
    traced = Traced.from_function(
        lambda inputs: function(inputs) | {"": tf.identity(variable)}, specs
    )
    with tf.Graph().as_default() as probe_graph:
        state = tf.zeros([PROBE_ROWS, specs["state"].shape[1]], specs["state"].dtype)
        tf.graph_util.import_graph_def(traced.graph, {traced.inputs["state"]: state}, name="probe")
    replacements: dict[str, str] = {}
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(traced.graph, name="")
        for operation in graph.get_operations():
            probe = probe_graph.get_operation_by_name(f"probe/{operation.name}")
            with tf.name_scope("lowered"):
                outputs = _lower_operation(operation, probe)
            replacements |= {f"{operation.name}:{i}": new.name for i, new in enumerate(outputs)}
    graph_def = graph.as_graph_def()
    for node in graph_def.node:
        node.input[:] = [
            replacements.get(name if ":" in name else f"{name}:0", name) for name in node.input
        ]
    return Traced(graph_def, traced.inputs, {k: v for k, v in traced.outputs.items() if k})


def _lower_operation(operation: tf.Operation, probe: tf.Operation) -> list[Tensor]:
    """Return replacements for the outputs of `operation`, or none. `probe` has static shapes."""
    match operation.type:
        case name if name in ELEMENTWISE:
            return [ELEMENTWISE[name](*operation.inputs)]
        case "Erf" if operation.inputs[0].dtype == tf.float32:
            (x,) = operation.inputs
            tail = tf.math.polyval(list(ERF_COEFFICIENTS), 1 / (1 + ERF_SCALE * tf.abs(x)))
            return [tf.sign(x) * (1 - tail * tf.exp(-tf.square(x)))]
        case "Einsum":
            return _lower_einsum(operation)
        case "BroadcastGradientArgs":
            shapes = [tf.get_static_value(shape) for shape in probe.inputs]
            if all(shape is not None for shape in shapes):
                rank = max(map(len, shapes))
                padded = (np.r_[np.ones(rank - len(shape)), shape] for shape in shapes)
                dtype = operation.outputs[0].dtype
                return [tf.constant(np.flatnonzero(shape == 1), dtype) for shape in padded]
        case "ShapeN":
            return [tf.shape(x, operation.outputs[0].dtype) for x in operation.inputs]
        case "ConcatOffset":
            axis, *shapes = operation.inputs
            rank = tf.size(shapes[0])
            mask = tf.cast(tf.equal(tf.range(rank), axis % rank), shapes[0].dtype)
            return [mask * sum(shapes[:index]) for index in range(len(shapes))]
        case "EnsureShape" if (shape := operation.outputs[0].shape).rank is not None:
            if shape.as_list().count(None) <= 1 and 0 not in shape:
                return [tf.reshape(operation.inputs[0], [size or -1 for size in shape])]
        case "StridedSlice" if operation.get_attr("new_axis_mask"):
            return _lower_new_axes(operation)
        case "StridedSliceGrad":
            return _lower_slice_gradient(operation)
    return []


def _lower_einsum(operation: tf.Operation) -> list[Tensor]:
    """Rewrite a product of two tensors that contracts at most one index, and has no batch index."""
    operands, result = operation.get_attr("equation").decode().split("->")
    left, _, right = operands.partition(",")
    shared = "".join(set(left) & set(right))
    kept = "".join(index for index in left + right if index != shared)
    if not right or len(shared) > 1 or "." in operands or sorted(kept) != sorted(result):
        return []
    first, second = operation.inputs
    if not shared:
        shape = tf.concat([tf.shape(first), [1] * len(right)], 0)
        product = tf.reshape(first, shape) * second
    elif left == shared == right[0]:
        # The converter fails on a vector that is reshaped for a matrix product.
        product = tf.reduce_sum(tf.reshape(first, [-1] + [1] * (len(right) - 1)) * second, 0)
    else:
        product = tf.tensordot(first, second, [[left.index(shared)], [right.index(shared)]])
    return [product if kept == result else tf.transpose(product, list(map(kept.index, result)))]


def _lower_new_axes(operation: tf.Operation) -> list[Tensor]:
    """Rewrite a slice with `None` entries as `tf.expand_dims` and a slice without them."""
    x, begin, end, strides = operation.inputs
    if (entry_count := begin.shape[0]) is None:
        return []
    new_axes, ellipsis = (operation.get_attr(f"{name}_mask") for name in ("new_axis", "ellipsis"))
    # Entries after an ellipsis count from the last axis.
    split = ellipsis.bit_length() or entry_count
    for axis in (*range(split), *range(-1, split - entry_count - 1, -1)):
        if new_axes >> axis % entry_count & 1:
            x = tf.expand_dims(x, axis)
    masks = {name: operation.get_attr(name) | new_axes for name in ("begin_mask", "end_mask")}
    masks |= {"ellipsis_mask": ellipsis, "shrink_axis_mask": operation.get_attr("shrink_axis_mask")}
    return [tf.strided_slice(x, begin, end, strides, **masks)]


def _lower_slice_gradient(operation: tf.Operation) -> list[Tensor]:
    """Rewrite the gradient of a slice with constant bounds as one gather per sliced axis."""
    shape, gradient = operation.outputs[0].shape, operation.inputs[4]
    bounds = [tf.get_static_value(bound) for bound in operation.inputs[1:4]]
    if shape.rank is None or any(bound is None for bound in bounds):
        return []
    slices: list[slice] = []
    new_axis_count = operation.get_attr("new_axis_mask").bit_count()
    for position, (begin, end, stride) in enumerate(zip(*bounds, strict=True)):
        is_ellipsis, is_new, is_index, from_start, to_end = (
            operation.get_attr(f"{name}_mask") >> position & 1
            for name in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        )
        if is_ellipsis:
            slices += [slice(None, None, 1)] * (shape.rank + new_axis_count + 1 - len(bounds[0]))
        elif is_index:
            slices.append(slice(begin, begin + 1 or None))
        elif not is_new:
            slices.append(slice(None if from_start else begin, None if to_end else end, stride))
    sliced_axes = {axis: each for axis, each in enumerate(slices) if each != slice(None, None, 1)}
    if any(shape[axis] is None for axis in sliced_axes) or shape.as_list().count(None) > 1:
        return []
    kept = {axis: np.arange(shape[axis])[each] for axis, each in sliced_axes.items()}
    sizes = [len(kept[axis]) if axis in kept else size for axis, size in enumerate(shape)]
    if 0 in sizes:
        return [tf.zeros(operation.inputs[0], gradient.dtype)]
    gradient = tf.reshape(gradient, [size or -1 for size in sizes])
    for axis, indices in kept.items():
        # Entries outside the slice read one appended zero.
        source = np.full(shape[axis], len(indices), np.int32)
        source[indices] = np.arange(len(indices))
        padding = [[0, int(other == axis)] for other in range(shape.rank)]
        gradient = tf.gather(tf.pad(gradient, padding), source, axis=axis)
    return [gradient]
