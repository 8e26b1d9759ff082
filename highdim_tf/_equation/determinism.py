"""Prove from the graphs of an equation's functions that all paths must give the same value."""

from functools import cache

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array
from highdim_tf._equation.batch_mixing import SHAPE_OPS
from highdim_tf._equation.equation import Equation

# These only select or rearrange the entries of their first input.
REARRANGING_OPS = frozenset(
    {"Identity", "Cast", "Reshape", "EnsureShape", "ExpandDims", "Squeeze", "Transpose"}
    | {"StridedSlice", "Slice", "Unpack", "SplitV", "GatherV2"}
)


def is_deterministic(equation: Equation, is_random: Array) -> bool:
    """Return whether no payoff or path weight depends on a coordinate marked in `is_random`.

    `is_random` has one entry per state coordinate.
    """
    dirichlet_boundary, source = equation.dirichlet, equation.source
    if (
        dirichlet_boundary
        and not dirichlet_boundary.contains(equation.to_time(0), equation.centre[None])[0]
    ):
        return True
    bounds = [
        equation.target_g,
        source.f,
        equation.obstacle,
        dirichlet_boundary and dirichlet_boundary.value,
    ]
    bounds += [term.h for term in source.terms] + [event.value for event in equation.events]
    functions = [(bound.traced, "value") for bound in bounds if bound]
    functions += [(dirichlet_boundary.geometry, "distances")] if dirichlet_boundary else []
    if source.terms:
        is_random = np.arange(equation.state_dim) < equation.dim
    return not any(
        _reads_coordinates(traced, output, name, is_random)
        for traced, output in functions
        for name in traced.inputs.keys() & {"x", "y"}
    )


def _reads_coordinates(traced: Traced, output: str, name: str, mask: Array) -> bool:
    """Return whether `output` may depend on the coordinates `mask` of the input `name`."""
    nodes = {node.name: node for node in traced.graph.node}

    def get_node(port: str) -> tf.compat.v1.NodeDef:
        return nodes[port.lstrip("^").split(":")[0]]

    @cache
    def is_rearrangement(port: str) -> bool:
        node = get_node(port)
        is_input = node.name == traced.inputs[name]
        return is_input or (node.op in REARRANGING_OPS and is_rearrangement(node.input[0]))

    def is_zero(port: str) -> bool:
        node = get_node(port)
        return node.op == "Const" and not tf.make_ndarray(node.attr["value"].tensor).any()

    selections, visited, pending = set(), set(), [traced.outputs[output]]
    while pending:
        port = pending.pop()
        if port in visited or port.startswith("^"):
            continue
        visited.add(port)
        node = get_node(port)
        if is_rearrangement(port):
            selections.add(port if ":" in port else f"{port}:0")
        elif not (node.op in SHAPE_OPS or (node.op == "Mul" and any(map(is_zero, node.input)))):
            pending += node.input
    if not (selections and mask.any()):
        return False
    if f"{traced.inputs[name]}:0" in selections:
        return True
    dtype = tf.as_dtype(nodes[traced.inputs[name]].attr["dtype"].type)
    ports, marked = sorted(selections), tf.constant(mask[None].astype(float), dtype)
    return any(np.any(each) for each in traced.with_outputs(ports)(*ports, **{name: marked}))
