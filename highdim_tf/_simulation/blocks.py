"""Trace each graph function once, since tracing is slow, and share the trace between kernels.

A graph function takes `(equation, *approximant, **arguments)` and returns a dict of tensors. An
argument may be a dict of tensors. `None` arguments are omitted, and each value of a bool argument
has its own trace. `xla=True` compiles the function for each input shape, in about a second.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import tensorflow as tf

from highdim_tf._core.constants import ConstantTable
from highdim_tf._core.kernel import Kernel
from highdim_tf._core.numerics import MAX_UNSTACKED_COLUMNS
from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._core.watched_variable import WatchedVariable
from highdim_tf._equation.equation import XLA_FAILURES, Equation

Path = tuple[str, ...]
GraphCode = Callable[..., Tensors]
# Arguments with these names have the shape `[row, state_dim]`.
STATE_NAMES = frozenset({"x", "y", "gradient", "control", "displacement"})
# Fusing recompiles all blocks of a step, which takes as long as it saves in this many calls.
CALLS_BEFORE_FUSION = 400


def block(function: GraphCode) -> GraphCode:
    """Decorate `function` to be traced once per equation and set of argument names."""

    @wraps(function)
    def call(equation: Equation, *approximant: Any, **arguments: Any) -> Tensors:
        return _call_traced(function, equation, approximant, *flatten_arguments(arguments))

    return call


def composite(function: GraphCode) -> GraphCode:
    """Decorate a step of blocks to run one by one, and fused after `CALLS_BEFORE_FUSION`.

    Between blocks it may only copy and add tensors, so that both modes give identical bits.
    """

    @wraps(function)
    def call(equation: Equation, *approximant: Any, **arguments: Any) -> Tensors:
        flat, options = flatten_arguments(arguments)
        key = _make_trace_key(function, _get_table(equation, approximant), flat, options)
        equation.call_counts[key] += 1
        if equation.call_counts[key] > CALLS_BEFORE_FUSION:
            return _call_traced(function, equation, approximant, flat, options)
        tensors = dict(zip(flat, map(tf.convert_to_tensor, flat.values()), strict=True))
        return function(equation, *approximant, **_unflatten(tensors), **options)

    return call


def ensure_compiled(function: GraphCode) -> GraphCode:
    """Return `function` as a block, unless it is a block or a composite already."""
    return function if hasattr(function, "__wrapped__") else block(function)


def flatten_arguments(arguments: dict[str, Any]) -> tuple[dict[Path, Any], dict[str, bool]]:
    """Split `arguments` into arrays, keyed by their sorted paths, and bool options."""
    flat: dict[Path, Any] = {}
    options = {}
    for name, value in arguments.items():
        if isinstance(value, dict):
            flat.update(((name, key), entry) for key, entry in value.items() if entry is not None)
        elif isinstance(value, bool):
            options[name] = value
        elif value is not None:
            flat[name,] = value
    return dict(sorted(flat.items())), options


def _unflatten(flat: dict[Path, Any]) -> dict[str, Any]:
    """Rebuild the nested arguments from the arrays of `flatten_arguments`."""
    arguments: dict[str, Any] = {}
    for (name, *key), value in flat.items():
        if key:
            arguments.setdefault(name, {})[key[0]] = value
        else:
            arguments[name] = value
    return arguments


def _get_table(equation: Equation, approximant: tuple[Any, ...]) -> ConstantTable:
    return equation.get_constant_table(*(each.fingerprint for each in approximant))


def _make_trace_key(function: GraphCode, table: ConstantTable, flat: Any, options: Any) -> Any:
    """Return the key of a trace in `Equation.traces`."""
    return (function, table.layout, *flat, *options.items())


def _call_traced(
    function: GraphCode,
    equation: Equation,
    approximant: tuple[Any, ...],
    flat: dict[Path, Any],
    options: dict[str, bool],
) -> Tensors:
    """Call the cached trace of `function`, and create it on first use."""
    table, watched = _get_table(equation, approximant), equation.watched_variable
    key = _make_trace_key(function, table, flat, options)
    tensors = [*map(tf.convert_to_tensor, flat.values())]
    kernel, names = equation.traces.get(key, (None, []))
    if not (kernel and kernel.accepts(table)):
        names = []

        def flat_function(*inputs: Tensor) -> list[Tensor]:
            arguments = _unflatten(dict(zip(flat, inputs, strict=True)))
            flags = {name: flag for name, flag in options.items() if name != "xla"}
            results = function(equation, *approximant, **arguments, **flags)
            names[:] = results
            return list(results.values())

        specs = [
            _make_spec(path[-1], t, equation.state_dim)
            for path, t in zip(flat, tensors, strict=True)
        ]
        kernel = Kernel(flat_function, specs, table, watched)
        if options.get("xla"):
            fused = _compile_with_xla(kernel, specs, tensors, table, watched)
            equation.call_counts[XLA_FAILURES] += fused is None
            kernel = fused or kernel
        equation.traces[key] = kernel, names
    return dict(zip(names, kernel(tensors, table, watched), strict=True))


def _compile_with_xla(
    kernel: Kernel,
    specs: list[tf.TensorSpec],
    tensors: list[Tensor],
    table: ConstantTable,
    watched: WatchedVariable | None,
) -> Kernel | None:
    """Compile `kernel` with XLA. Return None if a trial call meets an unsupported operation."""

    @tf.function(jit_compile=True, autograph=False)
    def fused(*inputs: Tensor) -> list[Any]:
        # XLA does not vectorise what it fuses into a narrow array.
        outputs = kernel(list(inputs), table, watched)
        return [tf.unstack(a, axis=1) if _is_narrow(a) else a for a in outputs]

    def joined(*inputs: Tensor) -> list[Tensor]:
        return [tf.stack(a, 1) if isinstance(a, list) else a for a in fused(*inputs)]

    wrapped = Kernel(joined, specs, table, watched)
    try:
        wrapped(tensors, table, watched)
    except tf.errors.OpError:
        return None
    return wrapped


def _is_narrow(array: Tensor) -> bool:
    return array.shape.rank == 2 and 1 < (array.shape[1] or 0) <= MAX_UNSTACKED_COLUMNS


def _make_spec(name: str, example: Tensor, state_dim: int) -> tf.TensorSpec:
    """Return the input signature of the argument `name`, with a dynamic batch dimension."""
    shape = [None, state_dim] if name in STATE_NAMES else [None] * len(example.shape)
    return tf.TensorSpec([2] if name == "seed" else shape, example.dtype)
