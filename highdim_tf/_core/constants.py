"""The floating-point constants of a problem, which kernels take as inputs.

A problem with other values of them therefore reuses the kernels. A `Fingerprint` hashes code both
with and without those values. Whatever else is hashed into it counts in both hashes.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor, Tensors

_FLOAT_TYPES = tf.float32.as_datatype_enum, tf.float64.as_datatype_enum


@dataclass(frozen=True, eq=False)
class ConstantGroup:
    """The run-time constants of one graph or coefficient. `key` hashes its code and `values`."""

    key: str
    values: dict[str, Array]

    @cached_property
    def tensors(self) -> Tensors:
        """`values` as unsigned integers, so that reverse passes compute no gradients in them."""
        with tf.init_scope():
            return {k: tf.constant(v.view(f"u{v.itemsize}")) for k, v in self.values.items()}


class Fingerprint(str):
    """A hash, whose `code` is the hash without the values of `groups`."""

    code: str
    groups: tuple[ConstantGroup, ...]

    @classmethod
    def create(cls, digest: str, code: str, groups: Iterable[ConstantGroup]) -> Self:
        fingerprint = cls(digest)
        fingerprint.code, fingerprint.groups = code, tuple(groups)
        return fingerprint


def get_code(part: Any) -> Any:
    """Return the `code` of a `Fingerprint`, and any other value unchanged."""
    return part.code if isinstance(part, Fingerprint) else part


def get_groups(parts: Iterable[Any]) -> list[ConstantGroup]:
    """Return the `groups` of those `parts` that are `Fingerprint`s."""
    return [group for part in parts if isinstance(part, Fingerprint) for group in part.groups]


class ConstantSource(Protocol):
    """Supplies run-time constants to the function that is being traced."""

    def supplies(self, group: ConstantGroup) -> bool:
        """Return whether to `read` the constants of `group`. If not, the caller embeds them."""

    def read(self, group: ConstantGroup, name: str) -> Tensor: ...


constant_source: ContextVar[ConstantSource | None] = ContextVar("constant_source", default=None)


class LoopHoister:
    """Moves constants out of the loops and branches of `graph`, where they could not be fed."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph

    def supplies(self, group: ConstantGroup) -> bool:
        graph = current = tf.compat.v1.get_default_graph()
        while getattr(graph, "is_control_flow_graph", False):
            graph = graph.outer_graph
        return graph is self.graph and graph is not current

    def read(self, group: ConstantGroup, name: str) -> Tensor:
        with self.graph.as_default(), tf.control_dependencies(None):
            constant = tf.constant(group.values[name])
        return tf.identity(constant)


class ConstantTable:
    """The run-time constants of `fingerprints`. Tables with equal `layout`s fit the same kernels.

    Equal graphs share their entries, so which of them are equal is part of the layout.
    """

    def __init__(self, fingerprints: tuple[str, ...]) -> None:
        groups = get_groups(fingerprints)
        keys = [group.key for group in groups]
        self.fingerprints, self.groups = fingerprints, dict(zip(keys, groups, strict=True))
        self.layout = repr([*map(get_code, fingerprints), *map(keys.index, keys)])
        self.entries = [(group, name) for group in self.groups.values() for name in group.values]
        self.indices = {(group.key, name): i for i, (group, name) in enumerate(self.entries)}
        self.tensors = [group.tensors[name] for group, name in self.entries]


def find_runtime_constants(graph: Any) -> dict[str, Array]:
    """Return the values of the constants of the `GraphDef` `graph` that may be fed, by node name.

    Those that analyses or compilers specialise on are excluded: zeros, exponents that are multiples
    of 1/2, and whatever may determine a shape. So are those of gradients and of nested functions.
    """
    nodes = {node.name: node for node in graph.node}

    def find_ancestors(references: list[str]) -> set[str]:
        names = set()
        while references:
            if (name := get_source_node(references.pop())) not in names:
                names.add(name)
                references.extend(nodes[name].input)
        return names

    exponents = find_ancestors([node.input[1] for node in graph.node if node.op == "Pow"])
    excluded = find_ancestors([node.name for node in graph.node if _may_set_shape(node)])
    excluded |= {each[1:] for node in graph.node for each in node.input if each.startswith("^")}
    constants = {}
    for name, node in nodes.items():
        is_float = node.op == "Const" and node.attr["dtype"].type in _FLOAT_TYPES
        if is_float and not (node.input or name in excluded or "gradients" in name):
            value = tf.make_ndarray(node.attr["value"].tensor)
            if value.any() and (name not in exponents or _has_fraction(value)):
                constants[name] = value
    return constants


def _may_set_shape(node: Any) -> bool:
    return node.op == "Range" or (
        node.op == "Cast" and tf.as_dtype(node.attr["DstT"].type).is_integer
    )


def _has_fraction(value: Array) -> bool:
    """Return whether an entry of `value` is no multiple of 1/2, even after a cast to float32."""
    with np.errstate(all="ignore"):
        return bool(np.any(value.astype(np.float32) % 0.5 > 0))


def get_source_node(reference: str) -> str:
    """Return the node name of an input reference such as `^name` or `name:1`."""
    return reference.lstrip("^").split(":")[0]
