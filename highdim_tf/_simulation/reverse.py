"""Reverse-mode differentiation through the kernels that an engine runs."""

from collections.abc import Callable
from functools import cache
from typing import Any

import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._core.watched_variable import compute_gradients
from highdim_tf._equation.equation import Equation
from highdim_tf._model.approximant import Approximant
from highdim_tf._simulation.blocks import flatten_arguments
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards

# The arguments of kernels that carry the paths' state. The others hold noise, times and weights.
STATE_ARGUMENTS = frozenset({"x", "u", "gradient", "control", "current", "path"})
# The work of a kernel's reverse pass, which repeats the forward one, in forward passes.
REVERSE_PASSES = 2.0


class TapedEngine(Engine):
    """An engine for gradient tapes that stores each kernel's inputs and recomputes the rest.

    `handle` represents the equation's watched variable: a tape that watches it gets that gradient.
    """

    def __init__(self, engine: Engine, handle: Tensor) -> None:
        self.__dict__.update(vars(engine))
        self._plain, self._handle = engine, handle

    def run(
        self,
        function: Callable[..., Tensors],
        approximant: Approximant | None = None,
        /,
        **arguments: Any,
    ) -> dict[str, Shards]:
        results = self._plain.run(function, approximant, **arguments)
        state = _select_state(arguments)
        differentiable = {
            name: tuple(rows) for name, rows in results.items() if rows[0].dtype.is_floating
        }

        @tf.custom_gradient
        def record(*_: Any) -> Any:
            def backward(*flat: Tensor) -> list[Any]:
                unflattened = tf.nest.pack_sequence_as(
                    differentiable, list(map(tf.convert_to_tensor, flat))
                )
                cotangents = {name: Shards(shards) for name, shards in unflattened.items()}
                gradients = self._plain.run(
                    _build_reverse_kernel(function), approximant, cotangents=cotangents, **arguments
                )
                by_state = [shard for name in state for shard in gradients[name]]
                return [
                    tf.add_n(list(gradients["by_variable"]))
                    if "by_variable" in gradients
                    else None,
                    *by_state,
                ]

            return tf.nest.flatten(differentiable), backward

        shards = [tf.convert_to_tensor(shard) for rows in state.values() for shard in rows]
        recorded = tf.nest.pack_sequence_as(differentiable, record(self._handle, *shards))
        return results | {name: Shards(rows) for name, rows in recorded.items()}


def _select_state(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the floating-point entries of `STATE_ARGUMENTS`, keyed by their paths."""
    flat = flatten_arguments(
        {name: arguments[name] for name in STATE_ARGUMENTS & arguments.keys()}
    )[0]
    return {
        "/".join(path): value
        for path, value in flat.items()
        if tf.as_dtype((value[0] if isinstance(value, Shards) else value).dtype).is_floating
    }


@cache
def _build_reverse_kernel(function: Callable[..., Tensors]) -> Callable[..., Tensors]:
    """Return the kernel of the vector-Jacobian product of `function` with `cotangents`."""

    def kernel(equation: Equation, *approximant: Any, cotangents: Tensors, **given: Any) -> Tensors:
        outputs, sources = function(equation, *approximant, **given), _select_state(given)
        selected = [outputs[name] for name in cotangents]
        return compute_gradients(
            selected, sources, equation.watched_variable, [*cotangents.values()]
        )

    return kernel
