"""Detect a traced function whose value at one point depends on other points of the batch.

Trial values cannot reveal a missing `axis` argument where the function is constant, but its graph
can. If the graph is inconclusive, the function is evaluated over many scales.
"""

from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.inlining import CALL_OPS
from highdim_tf._core.traced import PYTHON_OPS, Traced
from highdim_tf._core.types import Arrays, Tensor

# These read only the shape of their input.
SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
LOOP_OPS = frozenset({"While", "StatelessWhile"})
# The computation of these is in a nested function or in Python, which is not analysed.
OPAQUE_OPS = LOOP_OPS | PYTHON_OPS | CALL_OPS | {"If", "StatelessIf", "Case", "StatelessCase"}
# These preserve the shape but act along an axis: that of their last input, or the last axis.
AXIS_OPS = frozenset({"Cumsum", "Cumprod", "CumulativeLogsumexp", "ReverseV2", "Roll"})
LAST_AXIS_OPS = frozenset({"Softmax", "LogSoftmax", "TopKV2"})
# Offsets from the trial points, relative to their magnitude, for the numerical test.
SCALES = np.outer(4.0 ** np.arange(-2, 9), [1, -1]).ravel()
# At large offsets, a relative change below this can be underflow in a rescaled sum.
FAR_TOLERANCE = 1e-2


def mixes_points(traced: Traced, trial: Arrays, per_point: bool) -> bool:
    """Return whether the value of `traced` at one point depends on the rest of the batch.

    `per_point` says whether the result of the user's function has a batch axis.
    """
    graph = traced.origin.graph
    inputs = [tensor for tensor in graph.inputs[: len(traced.inputs)] if tensor.shape.rank]
    operations = _find_descendants(inputs, graph.get_operations(), SHAPE_OPS)
    path_counts = _count_graph_paths(graph.outputs[0], operations, SHAPE_OPS)
    used = [operation for operation in operations if path_counts[operation]]
    if not any(map(_may_mix_rows, used)):
        return False
    analysable = _find_descendants(inputs, operations, SHAPE_OPS | OPAQUE_OPS)
    path_counts = _count_graph_paths(graph.outputs[0], analysable, SHAPE_OPS | OPAQUE_OPS)
    # A reduction over the batch can cancel, as the shift in a log-sum-exp does, but only if it
    # reaches a per-point result by at least two paths in the graph.
    for operation in filter(_drops_batch, analysable):
        if path_counts[operation] == 1 or (path_counts[operation] and not per_point):
            return True
    # At large offsets, a loop may not terminate and Python code may emit warnings.
    op_types = {operation.type for operation in used}
    op_types |= {
        node.op for function in traced.graph.library.function for node in function.node_def
    }
    if op_types & LOOP_OPS or (per_point and op_types & PYTHON_OPS):
        return False
    return _mixes_at_large_scales(traced, trial)


def _find_descendants(
    inputs: list[Tensor], operations: list[Any], ends: frozenset[str]
) -> list[Any]:
    """Return the topologically sorted `operations` that `inputs` reach, stopping at `ends`."""
    reached = dict.fromkeys(tensor.op for tensor in inputs)
    for operation in operations:
        is_reached = any(tensor.op in reached for tensor in operation.inputs)
        if is_reached and operation.type not in ends and not _is_times_zero(operation):
            reached[operation] = None
    return list(reached)


def _count_graph_paths(result: Tensor, operations: list[Any], ends: frozenset[str]) -> Counter[Any]:
    """Count the paths from each of `operations` to `result` that cross no op type in `ends`."""
    path_counts = Counter([result.op])
    for operation in reversed(operations):
        if path_counts[operation] and operation.type not in ends:
            for tensor in operation.inputs:
                path_counts[tensor.op] += path_counts[operation]
    return path_counts


def _is_times_zero(operation: Any) -> bool:
    return operation.type == "Mul" and any(
        tensor.op.type == "Const" and not np.any(tf.get_static_value(tensor))
        for tensor in operation.inputs
    )


def _drops_batch(operation: Any) -> bool:
    """Return whether all outputs have static shapes; only the batch axis is dynamic."""
    return all(
        tensor.shape.is_fully_defined() and tensor.dtype != tf.variant
        for tensor in operation.outputs
    )


def _may_mix_rows(operation: Any) -> bool:
    """Return whether `operation` might move data between rows."""
    shape = operation.outputs[0].shape
    if operation.type in OPAQUE_OPS or not shape.rank or shape[0] is not None:
        return True
    if operation.type in AXIS_OPS:
        axes = tf.get_static_value(operation.inputs[-1])
        return axes is None or not np.all(axes % shape.rank)
    if operation.type == "StridedSlice":
        return not _takes_all_rows(operation)
    return operation.type in LAST_AXIS_OPS and shape.rank == 1


def _takes_all_rows(operation: Any) -> bool:
    """Return whether a slice begins with `:`, or with a `...` that covers the first axis."""
    sliced, _, _, strides = operation.inputs
    if operation.get_attr("ellipsis_mask") & 1:
        indexed = strides.shape[0] - 1 - operation.get_attr("new_axis_mask").bit_count()
        return bool(indexed < (sliced.shape.rank or 0))
    steps = tf.get_static_value(strides)
    is_open = operation.get_attr("begin_mask") & operation.get_attr("end_mask") & 1
    return bool(is_open and steps is not None and steps[0] == 1)


def _mixes_at_large_scales(traced: Traced, trial: Arrays) -> bool:
    """Test numerically: displace all points, restore half, and compare the other half's values."""
    rng, row_count = np.random.default_rng(0), len(trial["x"])
    dtype = traced.origin.inputs[0].dtype

    def evaluate(displaced: Arrays, is_displaced: Any) -> Any:
        inputs = trial | {
            role: np.where(is_displaced, displaced[role].T, trial[role].T).T for role in displaced
        }
        arguments = {role: tf.constant(inputs[role], dtype) for role in traced.inputs}
        result = traced("value", **arguments)[0].numpy()
        return np.broadcast_to(result.reshape(len(result), -1), (row_count, result[0].size))

    for scale in SCALES:
        displaced = {
            role: original
            + scale * np.where(original == 0, 1, abs(original)) * rng.uniform(0, 2, original.shape)
            for role in traced.inputs
            if (original := trial[role]).ndim
        }
        # A function may legitimately reject points far outside its intended domain.
        with suppress(tf.errors.OpError), np.errstate(all="ignore"):
            baseline = evaluate(displaced, True)
            for half in (
                np.arange(row_count) < row_count // 2,
                np.arange(row_count) >= row_count // 2,
            ):
                change = np.abs(evaluate(displaced, half) - baseline)[half]
                tolerance = FAR_TOLERANCE * np.abs(baseline[half]).max(1, keepdims=True)
                if (np.isfinite(change) & (change > tolerance)).any():
                    return True
    return False
