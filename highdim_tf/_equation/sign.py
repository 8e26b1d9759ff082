"""Prove from the graphs of an equation's functions that u cannot be negative."""

from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.inlining import sort_operations
from highdim_tf._core.traced import Traced
from highdim_tf._equation.dependence import find_polynomial_terms
from highdim_tf._equation.equation import Equation

NONNEGATIVE_OPS = frozenset(
    {"Relu", "Relu6", "Exp", "Square", "SquaredDifference", "Abs", "Softplus", "Sigmoid", "Sqrt"}
    | {"ZerosLike", "OnesLike"}
)
# Operations whose result is non-negative if these inputs are.
PRESERVING_INPUTS = (
    dict.fromkeys(("Add", "AddV2", "AddN", "Mul", "RealDiv", "Minimum"), slice(None))
    | dict.fromkeys(("Identity", "Reshape", "Squeeze", "ExpandDims", "BroadcastTo"), slice(1))
    | dict.fromkeys(("EnsureShape", "StridedSlice", "Cast", "Pow"), slice(1))
    | dict.fromkeys(("Sum", "Mean", "Prod", "Max", "Min"), slice(1))
    | dict.fromkeys(("SelectV2", "Fill"), slice(1, None))
)


def is_provably_nonnegative(equation: Equation) -> bool:
    """Whether u is an expectation of non-negative data, discounted by an f that is linear in u."""
    source, boundary = equation.source, equation.dirichlet
    others = source.terms, equation.robin, equation.coupling, *(e.value for e in equation.events)
    if any(others) or equation.has_gradient_term:
        return False
    terms = find_polynomial_terms(source.f.traced, "value", ["u"]) if source.f else ()
    data = [equation.g, *([boundary.value] if boundary else [])]
    return all(degree == 1 for degree, _ in terms) and all(
        has_nonnegative_value(each.traced) for each in data
    )


def has_nonnegative_value(function: Traced) -> bool:
    """Whether the operations of `function` show that its value is non-negative for any input."""
    graph = function.origin.graph
    proofs: dict[Any, bool] = {}
    for operation in sort_operations(graph):
        inputs = [proofs[each.op] or each.dtype == tf.bool for each in operation.inputs]
        if operation.type == "Const" and operation.outputs[0].dtype.is_numeric:
            proofs[operation] = bool(np.all(tf.get_static_value(operation.outputs[0]) >= 0))
        elif operation.type in PRESERVING_INPUTS:
            proofs[operation] = all(inputs[PRESERVING_INPUTS[operation.type]])
        else:
            is_floored = operation.type == "Maximum" and any(inputs)
            proofs[operation] = is_floored or operation.type in NONNEGATIVE_OPS
    return proofs[graph.outputs[list(function.outputs).index("value")].op]
