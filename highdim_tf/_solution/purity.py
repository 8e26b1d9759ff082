"""The allowlist of operations in a saved graph: those without side effects.

TensorFlow's registry says which operations are stateless, but some of those read files (ReadFile,
ImmutableConst, datasets) or call Python. Each needs a string or a handle to do so. An operation is
therefore allowed if it is stateless and purely numeric, or if it is listed here.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import tensorflow as tf

from highdim_tf._core.traced import GraphDef, iterate_nodes

_ALLOWED_OPS = re.compile(
    # Control flow. The functions that these call are checked in their turn.
    r"If|Case|While|(Stateful)?PartitionedCall|Enter"
    # Checks, and arithmetic that is marked stateful only so that it is not optimised away.
    r"|Assert|CheckNumerics(V2)?|PreventGradient|Empty|DeepCopy|GuaranteeConst|DeviceIndex"
    r"|CudnnRNN\w*|StatelessRandomGetAlg"
    # Random numbers, as in the training branch of a dropout layer.
    r"|Random(Uniform(Int)?|StandardNormal|Gamma|Poisson(V2)?|Shuffle)|TruncatedNormal|Multinomial"
    # Containers that live inside one call.
    r"|(Empty)?Tensor(List|Map)\w*|TensorArray\w*V3|Optional(None|\w+Value)"
    r"|\w*SparseMatrix\w*|(Ragged|Composite)Tensor\w*Variant\w*"
    # Text that stays in memory.
    r"|String\w+|AsString|Substr|(Reduce|UnsortedSegment)Join|(Static)?Regex(FullMatch|Replace)"
    r"|Unicode\w+|(En|De)codeBase64|Decode(Padded)?Raw|(Serialize|Parse)Tensor|Fingerprint"
    r"|SparseCross\w*|RaggedCross"
)
# Text attributes that choose among ways to compute, though the registry lists no choices.
_ALLOWED_STRING_ATTRIBUTES = frozenset(
    {"equation", "mode", "method", "padding", "data_format", "src_format", "dst_format"}
    | {"bad_indices_policy", "interpolation", "fill_mode", "kernel_type", "noise", "set_operation"}
)
_NAMES_AND_HANDLES = {dtype.as_datatype_enum for dtype in (tf.string, tf.resource, tf.variant)}


def find_impure_operations(graph: GraphDef) -> set[str]:
    """Return the operations in `graph` or its nested functions that are not on the allowlist."""
    functions = graph.library.function
    # A library function must not shadow a registered operation.
    library_names = {
        name for each in functions if not _get_op_definition(name := each.signature.name)
    }
    nodes = list(iterate_nodes(graph))
    called = {name for node in nodes for attr in node.attr.values() for name in _list_callees(attr)}
    return (called | {node.op for node in nodes if not is_pure(node.op)}) - library_names


def is_pure(operation: str) -> bool:
    definition = _get_op_definition(operation)
    if definition is None or operation.startswith("_") or "Dataset" in operation:
        return False
    if _ALLOWED_OPS.fullmatch(operation):
        return True
    ports = [*definition.input_arg, *definition.output_arg]
    has_free_text = any(
        "string" in attr.type
        and not attr.HasField("allowed_values")
        and attr.name not in _ALLOWED_STRING_ATTRIBUTES
        for attr in definition.attr
    )
    return not (
        definition.is_stateful
        or has_free_text
        or any(port.is_ref or port.type in _NAMES_AND_HANDLES for port in ports)
        # An operation without outputs exists only for its side effect.
        or not (definition.output_arg or operation == "NoOp")
    )


@cache
def _get_op_definition(operation: str) -> Any:
    try:
        return tf.Graph().op_def_for_type(operation)
    except RuntimeError, tf.errors.NotFoundError:
        return None


def _list_callees(attr: Any) -> Iterator[str]:
    for function in [attr.func] if attr.HasField("func") else attr.list.func:
        yield function.name
        for inner in function.attr.values():
            yield from _list_callees(inner)
