"""Determine from a graph the polynomial degree of an output in its inputs.

Trial values are not conclusive: a Huber cost is quadratic at any likely trial point.
"""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import tensorflow as tf

from highdim_tf._core.inlining import sort_operations
from highdim_tf._core.traced import Traced
from highdim_tf._equation.batch_mixing import SHAPE_OPS

# The monomial types in a tensor: (degree in the selected inputs, whether other inputs occur).
Terms = frozenset[tuple[int, bool]]
# Represents every higher degree, and any non-polynomial dependence.
HIGHER_DEGREE = 3
CONSTANT: Terms = frozenset({(0, False)})
ADDITIVE_OPS = frozenset({"Add", "AddV2", "AddN", "Sub", "BiasAdd", "ConcatV2", "Pack", "PadV2"})
# Multilinear operations. A constant index or shape input does not change the degree.
MULTILINEAR_OPS = frozenset(
    {"Mul", "MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"}
)
MULTILINEAR_OPS |= {"Identity", "Neg", "Sum", "Mean", "Cumsum", "Reshape", "ExpandDims", "Squeeze"}
MULTILINEAR_OPS |= {
    "Transpose",
    "StridedSlice",
    "Slice",
    "Split",
    "SplitV",
    "Unpack",
    "GatherV2",
    "Pad",
}
MULTILINEAR_OPS |= {"Tile", "BroadcastTo", "Roll", "ReverseV2", "EnsureShape"}
SMOOTH_OPS = ADDITIVE_OPS | MULTILINEAR_OPS | {"Square", "SquaredDifference", "Pow", "Prod"}
SMOOTH_OPS |= {"RealDiv", "Reciprocal", "Sqrt", "Rsqrt", "Exp", "Expm1", "Log", "Log1p", "Erf"}
SMOOTH_OPS |= {"Sin", "Cos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Erfc", "Sigmoid"}
SMOOTH_OPS |= {"Softplus", "Softmax", "LogSoftmax", "Cumprod", "Cast", "SelectV2"}


def find_polynomial_terms(traced: Traced, output: str, chosen: Iterable[str]) -> Terms:
    """Return the monomial types of `output`, with degrees counted in the inputs `chosen`."""
    graph, chosen = traced.origin.graph, set(chosen)
    terms: dict[Any, Terms] = {
        tensor.op: frozenset({(1, False) if name in chosen else (0, True)})
        for name, tensor in zip(traced.inputs, graph.inputs, strict=False)
    }
    for operation in sort_operations(graph):
        if operation not in terms:
            inputs = [terms[tensor.op] for tensor in operation.inputs]
            terms[operation] = _propagate_terms(operation, inputs)
    return terms[graph.outputs[list(traced.outputs).index(output)].op]


def has_constant_curvature(traced: Traced, output: str, name: str) -> bool:
    """Return whether `output` is at most quadratic in input `name`, with a constant Hessian."""
    return all(term <= (2, False) for term in find_polynomial_terms(traced, output, [name]))


def depends_on(traced: Traced, output: str, names: Iterable[str]) -> bool:
    return any(degree for degree, _ in find_polynomial_terms(traced, output, names))


def is_provably_smooth(traced: Traced, output: str, name: str) -> bool:
    """Return whether `output` is built from the input `name` by `SMOOTH_OPS` alone."""
    graph = traced.origin.graph
    is_smooth = {graph.inputs[list(traced.inputs).index(name)].op: True}
    for operation in sort_operations(graph):
        sources = [is_smooth[tensor.op] for tensor in operation.inputs if tensor.op in is_smooth]
        if sources and not _is_locally_constant(operation):
            is_real = all(tensor.dtype.is_floating for tensor in operation.outputs)
            is_smooth[operation] = all(sources) and is_real and operation.type in SMOOTH_OPS
    return is_smooth.get(graph.outputs[list(traced.outputs).index(output)].op, True)


def _is_locally_constant(operation: Any) -> bool:
    """Whether `operation` ignores finite values, or is the offset in `tf.reduce_logsumexp`."""
    is_offset = operation.type == "StopGradient" and "ReduceLogSumExp" in operation.name
    return is_offset or operation.type in SHAPE_OPS or operation.type == "IsFinite"


def _propagate_terms(operation: Any, inputs: list[Terms]) -> Terms:
    """Return the terms of the result of `operation`, given those of its `inputs`."""
    op_type, union = operation.type, CONSTANT.union(*inputs)
    if op_type in SHAPE_OPS or union == CONSTANT:
        return CONSTANT
    if not any(degree for degree, _ in union) or op_type in ADDITIVE_OPS:
        return union
    if op_type in MULTILINEAR_OPS or (op_type == "Cast" and operation.outputs[0].dtype.is_floating):
        return reduce(_multiply_terms, inputs)
    if op_type == "RealDiv" and not any(degree for degree, _ in inputs[1]):
        return _multiply_terms(*inputs)
    power = tf.get_static_value(operation.inputs[1]) if op_type == "Pow" else None
    if op_type in ("Square", "SquaredDifference") or (power is not None and (power == 2).all()):
        return _multiply_terms(union, union)
    return frozenset({(HIGHER_DEGREE, True)})


def _multiply_terms(left: Terms, right: Terms) -> Terms:
    return frozenset((min(m + n, HIGHER_DEGREE), a or b) for m, a in left for n, b in right)
