"""Inline nested `tf.function` calls, so that graph analyses see every operation.

Without this, wrapping a function in `tf.function` would hide that it is affine, quadratic or an
exponential, and the solver would select a slower method.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from highdim_tf._core.calls import copy_function, get_function_graph
from highdim_tf._core.types import Tensor

CALL_OPS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})


def inline_calls(concrete: Any, specs: Iterable[tf.TensorSpec]) -> Any:
    """Return an equivalent concrete function without calls, or `concrete` itself if it has none.

    `specs` describe its flat inputs. The bodies of loops and conditionals are left as they are.
    """
    graph = concrete.graph
    if not any(map(_get_callee, graph.get_operations())):
        return concrete

    def copy_outputs(*inputs: Tensor) -> list[Tensor]:
        target = tf.compat.v1.get_default_graph()
        for variable in graph.variables:
            target.watch_variable(variable)
        captures = [
            target.capture(external, placeholder.op.name)
            for external, placeholder in zip(
                concrete.captured_inputs, graph.inputs[len(inputs) :], strict=True
            )
        ]
        return _copy_graph(graph, [*inputs, *captures], concrete.outputs)[0]

    inlined = tf.function(copy_outputs, autograph=False).get_concrete_function(*specs)
    # Python callbacks are released with the function that they were traced in.
    inlined.source_function = concrete
    return inlined


def iterate_consumers(tensor: Tensor) -> Iterator[tf.Operation]:
    """Yield the operations that take `tensor` as an input, including those in called functions."""
    for operation in tensor.consumers():
        yield operation
        if callee := _get_callee(operation):
            for argument, placeholder in zip(operation.inputs, callee.inputs, strict=True):
                if argument is tensor:
                    yield from iterate_consumers(placeholder)


def sort_operations(graph: tf.Graph) -> list[tf.Operation]:
    """Return the operations of `graph` in a topological order, deterministically.

    Creation order is not one: differentiating a loop adds new inputs to the existing While.
    """
    ordered: dict[tf.Operation, None] = {}
    pending = graph.get_operations()[::-1]
    while pending:
        dependencies = _list_dependencies(pending[-1])
        if missing := [each for each in dependencies if each not in ordered]:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def _list_dependencies(operation: tf.Operation) -> list[tf.Operation]:
    return [*operation.control_inputs, *(tensor.op for tensor in operation.inputs)]


def _get_callee(operation: tf.Operation) -> Any:
    """Return the graph that `operation` calls, or None if it is not a call that can be inlined."""
    if operation.type not in CALL_OPS:
        return None
    callee = get_function_graph(operation.graph, operation.get_attr("f").name)
    return None if callee is None or _requires_xla(callee) else callee


def _requires_xla(graph: tf.Graph) -> bool:
    """Return whether `graph` has an operation that may only run under `jit_compile=True`."""
    return any(
        operation.type.startswith("Xla")
        or (operation.type in CALL_OPS and not _get_callee(operation))
        for operation in graph.get_operations()
    )


def _copy_graph(
    graph: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> tuple[list[Tensor], list[tf.Operation]]:
    """Copy into the default graph the part of `graph` that `outputs` and its side effects need.

    Return the copies of `outputs`, and the copied stateful operations.
    """
    tensors = {old.name: new for old, new in zip(graph.inputs, inputs, strict=True)}
    stateful = {operation for operation in graph.get_operations() if operation.op_def.is_stateful}
    required, used_names = set(), {tensor.name for tensor in outputs}
    pending = [*stateful, *(tensor.op for tensor in outputs)]
    while pending:
        if (operation := pending.pop()) not in required:
            required.add(operation)
            used_names.update(tensor.name for tensor in operation.inputs)
            pending += _list_dependencies(operation)
    required -= {placeholder.op for placeholder in graph.inputs}

    # For each operation, the copies that a control dependency on it must wait for.
    copies: dict[tf.Operation, list[tf.Operation]] = {}
    side_effects = []
    for operation in filter(required.__contains__, sort_operations(graph)):
        arguments = [tensors[tensor.name] for tensor in operation.inputs]
        controls = [copy for each in operation.control_inputs for copy in copies.get(each, ())]
        used = [tensor for tensor in operation.outputs if tensor.name in used_names]
        with tf.control_dependencies(controls), tf.device(operation.device):
            if callee := _get_callee(operation):
                requested = [callee.outputs[tensor.value_index] for tensor in used]
                with tf.name_scope("inlined"):
                    results, copies[operation] = _copy_graph(callee, arguments, requested)
            else:
                copies[operation] = [copy := _copy_operation(operation, arguments)]
                results = [copy.outputs[tensor.value_index] for tensor in used]
        side_effects += copies[operation] if operation in stateful else []
        for old, new in zip(used, results, strict=True):
            new.set_shape(old.shape)
            tensors[old.name] = new
    return [tensors[tensor.name] for tensor in outputs], side_effects


def _copy_operation(operation: tf.Operation, inputs: list[Tensor]) -> tf.Operation:
    target, attributes = tf.compat.v1.get_default_graph(), dict(operation.node_def.attr)
    # Colocation constraints refer to node names of the source graph.
    attributes.pop("_class", None)
    for attribute in attributes.values():
        for function in [attribute.func] if attribute.HasField("func") else attribute.list.func:
            copy_function(function.name, operation.graph, target)
    dtypes = [tensor.dtype for tensor in operation.outputs]
    return target.create_op(operation.type, inputs, dtypes, name=operation.name, attrs=attributes)
