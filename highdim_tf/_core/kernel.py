"""A traced function that takes a problem's constants and differentiated variables at each call."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from highdim_tf._core.calls import call_flat, call_in_graph
from highdim_tf._core.constants import ConstantGroup, ConstantTable, constant_source
from highdim_tf._core.types import Tensor
from highdim_tf._core.watched_variable import WatchedVariable


class Kernel:
    """The trace of `function`, which maps flat tensors to a list of tensors.

    It serves every table with the layout of `table`, unless it called a graph that `table` lacks.
    That graph may be derived from any value in the table, so the kernel is then *specialised*.
    """

    def __init__(
        self,
        function: Callable[..., list[Tensor]],
        specs: list[tf.TensorSpec],
        table: ConstantTable,
        watched: WatchedVariable | None,
    ) -> None:
        # The graph has only weak references to the variables of `watched`.
        self._table, self._watched, self.is_specialised = table, watched, False
        self._placeholders: dict[int, Tensor] = {}

        def trace(*inputs: Tensor) -> list[Tensor]:
            self._graph: Any = tf.compat.v1.get_default_graph()
            with constant_source.set(self):
                return function(*inputs)

        # Kernels have no side effects, and tf.function's search for them slows tracing. The trace
        # serves every device, so it must not inherit the caller's device.
        with tf.init_scope(), tf.device(None):
            self.concrete = tf.compat.v1.wrap_function(trace, specs)
        indices = {id(table.tensors[index]): index for index in self._placeholders}
        # Each captured tensor, with its index in the table or None.
        self._captures = [(each, indices.get(id(each))) for each in self.concrete.captured_inputs]

    def accepts(self, table: ConstantTable) -> bool:
        """Return whether this kernel is valid for `table`, which has the same layout."""
        return not self.is_specialised or table.fingerprints == self._table.fingerprints

    def __call__(
        self, inputs: list[Tensor], table: ConstantTable, watched: WatchedVariable | None
    ) -> list[Tensor]:
        captures = [each if i is None else table.tensors[i] for each, i in self._captures]
        captures = watched.substitute_handles(captures) if watched else captures
        if tf.executing_eagerly():
            return call_flat(self.concrete, inputs, captures)
        if isinstance(caller := constant_source.get(), Kernel):
            caller.is_specialised |= self.is_specialised
            for position, (_, index) in enumerate(self._captures):
                if index is not None and caller.supplies(table.entries[index][0]):
                    captures[position] = caller._get_placeholder(*table.entries[index])
        return call_in_graph(self.concrete, inputs, captures)

    def supplies(self, group: ConstantGroup) -> bool:
        is_known = group.key in self._table.groups
        self.is_specialised |= not is_known
        return is_known

    def read(self, group: ConstantGroup, name: str) -> Tensor:
        return tf.bitcast(self._get_placeholder(group, name), group.values[name].dtype)

    def _get_placeholder(self, group: ConstantGroup, name: str) -> Tensor:
        """Capture an entry of the table as an input. By default, small tensors are embedded."""
        index = self._table.indices[group.key, name]
        if index not in self._placeholders:
            tensor = self._table.tensors[index]
            with self._graph.as_default(), tf.control_dependencies(None):
                self._placeholders[index] = tf.compat.v1.placeholder(tensor.dtype, tensor.shape)
            self._graph.add_capture(tensor, self._placeholders[index])
        return self._placeholders[index]
