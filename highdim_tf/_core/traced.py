"""Functions frozen into TensorFlow graphs.

Freezing replaces captured variables and tensors by constants. The graph's hash then determines when
compiled code may be reused, and the graph can be saved without pickling any code. Kernels feed the
constants at run time. Those of differentiated variables are marked: every call feeds them from a
snapshot, and the hash ignores their values.
"""

import hashlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from highdim_tf._core.calls import freeze_captures
from highdim_tf._core.constants import (
    ConstantGroup,
    Fingerprint,
    LoopHoister,
    constant_source,
    find_runtime_constants,
    get_code,
    get_groups,
    get_source_node,
)
from highdim_tf._core.inlining import inline_calls
from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._core.watched_variable import WatchedVariable

PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
# Operations that can make a function non-differentiable or discontinuous.
NONSMOOTH_OPS = frozenset(
    {"Relu", "Maximum", "Minimum", "Max", "Min", "TopKV2", "Abs", "Sign", "ClipByValue"}
    | {"Greater", "GreaterEqual", "Less", "LessEqual"}
)
# The attribute of a constant that holds the index of its watched variable.
VARIABLE_MARK = "_variable_index"
# Attributes that refer to objects of the tracing process, or differ between identical traces.
_VOLATILE_ATTRIBUTES = (
    "_gradient_op_type",
    "_class",
    "forward_function_name",
    "backward_function_name",
)


@dataclass(frozen=True, eq=False)
class Traced:
    """A frozen graph. `inputs` maps names to its nodes, and `outputs` names to its tensors."""

    graph: GraphDef
    inputs: dict[str, str]
    outputs: dict[str, str]
    # The concrete function before freezing. It has static shapes, and keeps Python callbacks alive.
    origin: Any = None
    # The snapshot that feeds the nodes with `VARIABLE_MARK`.
    watched_variable: WatchedVariable | None = field(default=None, kw_only=True)
    _eager_functions: dict[tuple[str, ...], Any] = field(default_factory=dict)

    @classmethod
    def from_function(
        cls,
        function: Callable[[Tensors], Tensors],
        specs: dict[str, Any],
        autograph: bool = False,
        watched_variable: WatchedVariable | None = None,
        inline: bool = False,
    ) -> Traced:
        """Trace and freeze `function`, whose named inputs have the `tf.TensorSpec`s in `specs`.

        Captured variables are recorded in `watched_variable`, if it is given. `inline` expands
        nested `tf.function` calls.
        """
        names: list[str] = []

        def flat(*tensors: Tensor) -> list[Tensor]:
            with constant_source.set(LoopHoister(tf.compat.v1.get_default_graph())):
                results = function(dict(zip(specs, tensors, strict=True)))
            names[:] = results
            return list(results.values())

        origin = tf.function(flat, autograph=autograph).get_concrete_function(*specs.values())
        if inline:
            origin = inline_calls(origin, specs.values())
        frozen = freeze_captures(origin)
        inputs = {name: tensor.op.name for name, tensor in zip(specs, frozen.inputs, strict=True)}
        outputs = {name: tensor.name for name, tensor in zip(names, frozen.outputs, strict=True)}
        graph = frozen.graph.as_graph_def()
        watched_variable = _mark_variables(graph, origin, watched_variable)
        canonicalise_graph(graph)
        return cls(graph, inputs, outputs, origin, watched_variable=watched_variable)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """A hash of the graph, with one group: its run-time constants."""
        graph, constants = GraphDef(), find_runtime_constants(self.graph)
        graph.CopyFrom(self.graph)

        def hash_without(names: Container[str]) -> str:
            for node in (node for node in graph.node if node.name in names):
                shape = [axis.size for axis in node.attr.pop("value").tensor.tensor_shape.dim]
                node.attr["shape"].list.i.extend(shape)
            content = graph.SerializeToString(deterministic=True)
            return compute_digest(content, self.inputs, self.outputs)

        constants = {k: v for k, v in constants.items() if k not in self._variable_indices}
        digest = hash_without(self._variable_indices)
        group = ConstantGroup(digest, constants)
        return Fingerprint.create(digest, hash_without(constants), [group])

    @cached_property
    def _variable_indices(self) -> dict[str, int]:
        """For each node that `watched_variable` feeds, the index of its variable."""
        nodes = self.graph.node if self.watched_variable else ()
        return {
            node.name: node.attr[VARIABLE_MARK].i for node in nodes if VARIABLE_MARK in node.attr
        }

    @cached_property
    def operations(self) -> set[str]:
        """The types of all operations, including those of nested functions."""
        return {node.op for node in iterate_nodes(self.graph)}

    def __call__(self, *requested: str, **inputs: Tensor) -> list[Tensor]:
        """Evaluate the `requested` outputs, eagerly or in a graph. `t` may vary by row."""
        arguments = {name: inputs[name] for name in self.inputs if name in inputs}
        if tf.executing_eagerly():
            arguments = {name: tf.convert_to_tensor(value) for name, value in arguments.items()}
            if requested not in self._eager_functions:
                specs = {
                    k: tf.TensorSpec([None] * v.shape.rank, v.dtype) for k, v in arguments.items()
                }
                function = tf.function(lambda tensors: self(*requested, **tensors), autograph=False)
                with constant_source.set(None):
                    self._eager_functions[requested] = function.get_concrete_function(specs)
            return list(self._eager_functions[requested](arguments))
        if "t" in arguments and arguments["t"].shape.rank:
            return self._evaluate_rowwise(requested, arguments)
        self._register_library()
        readers = self._find_readers()
        names = [self.outputs[name] for name in requested]
        graph, used_inputs = _prune_graph(self.graph, names, [*self.inputs.values(), *readers])
        # tf.identity captures tensors of an enclosing graph in the current one.
        feeds = {
            node: tf.identity(arguments[name])
            for name, node in self.inputs.items()
            if node in used_inputs
        }
        feeds |= {node: read() for node, read in readers.items() if node in used_inputs}
        return list(tf.graph_util.import_graph_def(graph, feeds, names, name="traced"))

    def with_outputs(self, names: Sequence[str]) -> Traced:
        """Return the same graph with the intermediate tensors `names` as its outputs."""
        return Traced(
            self.graph,
            self.inputs,
            {name: name for name in names},
            watched_variable=self.watched_variable,
        )

    @tf.autograph.experimental.do_not_convert
    def _find_readers(self) -> dict[str, Callable[[], Tensor]]:
        """Return a function for each constant node that must be fed in the current graph."""
        readers: dict[str, Callable[[], Tensor]] = {}
        if watched := self.watched_variable:
            readers = {k: watched.copies[i].read_value for k, i in self._variable_indices.items()}
        source = constant_source.get()
        if source and source.supplies(self.fingerprint.groups[0]):
            (group,) = self.fingerprint.groups
            readers |= {name: partial(source.read, group, name) for name in group.values}
        return readers

    def _register_library(self) -> None:
        """Register nested functions with the eager runtime; importing into a graph does not."""
        if self.graph.library.function:
            with tf.init_scope():
                tf.graph_util.import_graph_def(
                    GraphDef(versions=self.graph.versions, library=self.graph.library)
                )

    @tf.autograph.experimental.do_not_convert
    def _evaluate_rowwise(self, requested: Sequence[str], inputs: Tensors) -> list[Tensor]:
        """Evaluate with one `t` per row, by vectorising the graph, which takes a scalar `t`."""

        def evaluate_row(row: Tensors) -> list[Tensor]:
            batch = {name: value if name == "t" else value[None] for name, value in row.items()}
            return [output[0] for output in self(*requested, **batch)]

        return list(tf.vectorized_map(evaluate_row, inputs, warn=False))


def compute_digest(*parts: Any) -> str:
    """Return a hash of bytes, arrays and plain values that is the same in every process.

    If one of `parts` is a `Fingerprint`, so is the result.
    """
    hasher = hashlib.sha256()
    for part in parts:
        if hasattr(part, "tobytes"):
            part = repr(part.shape).encode() + part.tobytes()
        hasher.update(
            hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest()
        )
    if groups := get_groups(parts):
        return Fingerprint.create(hasher.hexdigest(), compute_digest(*map(get_code, parts)), groups)
    return hasher.hexdigest()


def _mark_variables(
    graph: GraphDef, origin: Any, watched: WatchedVariable | None
) -> WatchedVariable | None:
    """Set `VARIABLE_MARK` on the constants of `graph` that were differentiated variables.

    Return their snapshot, or None if there are none. It is `watched`, or that of a called graph.
    """
    variables = {
        id(each.handle): each
        for each in (origin.variables if watched else ())
        if each.dtype.is_floating and not isinstance(each, tf.distribute.DistributedValues)
    }
    indices = {}
    for external, placeholder in origin.graph.captures:
        if hasattr(external, "variable_index"):
            watched, indices[placeholder.op.name] = (
                external.watched_variable,
                external.variable_index,
            )
        elif watched and (variable := variables.get(id(external))) is not None:
            watched.read_variables[id(variable)] = variable
            if (index := watched.find_index(variable)) is not None:
                indices[placeholder.op.name] = index
    for node in graph.node:
        # A frozen graph that `origin` calls has the marks of another snapshot.
        node.attr.pop(VARIABLE_MARK, None)
        if watched and node.name in indices:
            node.attr[VARIABLE_MARK].i = indices[node.name]
    return watched if indices else None


def iterate_nodes(graph: GraphDef) -> Iterator[Any]:
    """Yield the nodes of `graph` and of the functions in its library."""
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def canonicalise_graph(graph: GraphDef) -> None:
    """Rewrite `graph` in place so that identical traces serialise identically.

    TensorFlow names nested functions and captures by global counters. They are renamed by content
    hash and by order of use.
    """
    library = {function.signature.name: function for function in graph.library.function}
    renamed: dict[str, Any] = {}

    def normalise_node(node: Any) -> None:
        for key in _VOLATILE_ATTRIBUTES:
            node.attr.pop(key, None)
        for attr in node.attr.values():
            for callee in [attr.func] if attr.HasField("func") else attr.list.func:
                callee.name = rename(callee.name)

    def rename(name: str) -> str:
        if name in library and name not in renamed:
            function = type(library[name])()
            function.CopyFrom(library[name])
            _number_captures(function.node_def)
            # A loop's condition has unused inputs, whose names contain a global counter.
            for index, argument in enumerate(function.signature.input_arg):
                if "___redundant_placeholder" in argument.name:
                    argument.name = f"unused_input_{index}"
            for node in (function, *function.node_def):
                normalise_node(node)
            function.signature.name = ""
            content = function.SerializeToString(deterministic=True)
            function.signature.name = "traced_" + compute_digest(content)[:24]
            renamed[name] = function
        return str(renamed[name].signature.name) if name in renamed else name

    _number_captures(graph.node)
    for node in graph.node:
        normalise_node(node)
    # The node order after freezing is not deterministic.
    graph.node.sort(key=_get_node_name)
    graph.ClearField("library")
    graph.ClearField("debug_info")
    unique = {function.signature.name: function for function in renamed.values()}
    graph.library.function.extend(unique[name] for name in sorted(unique))


def _number_captures(nodes: Sequence[Any]) -> None:
    """Rename captured tensors by order of use. TensorFlow names them `<scope>/<tensor id>`."""
    numbered = {node.name for node in nodes if node.name.rpartition("/")[2].isdigit()}
    uses = (
        get_source_node(name) for node in sorted(nodes, key=_get_node_name) for name in node.input
    )
    captures = dict.fromkeys([*filter(numbered.__contains__, uses), *sorted(numbered)])
    names = {name: f"{name.rstrip('0123456789')}captured_{i}" for i, name in enumerate(captures)}

    def rename_reference(reference: str) -> str:
        name = get_source_node(reference)
        return reference.replace(name, names[name], 1) if name in names else reference

    for node in nodes if names else ():
        node.name = rename_reference(node.name)
        node.input[:] = [rename_reference(reference) for reference in node.input]


def _get_node_name(node: Any) -> str:
    return str(node.name)


def _prune_graph(
    graph: GraphDef, outputs: list[str], inputs: Iterable[str]
) -> tuple[GraphDef, set[str]]:
    """Return the subgraph that `outputs` need, without `inputs`, and the `inputs` it reads."""
    nodes = {node.name: node for node in graph.node}
    required, pending = set(), list(outputs)
    while pending:
        name = get_source_node(pending.pop())
        if name not in required:
            required.add(name)
            pending.extend(nodes[name].input)
    used_inputs = required.intersection(inputs)
    kept = required - used_inputs
    subgraph = GraphDef(versions=graph.versions, library=graph.library)
    subgraph.node.extend(node for node in graph.node if node.name in kept)
    return subgraph, used_inputs
