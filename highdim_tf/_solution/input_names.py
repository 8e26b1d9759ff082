"""Give an export's inputs the user's own names.

A signature's keys may be any text, but `tf.saved_model.save` also names graph nodes after them, and
those are ASCII and ignore case. Inputs such as `T` beside `t`, or a Greek letter, are therefore
saved under aliases, which are then replaced wherever they serve as keys.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf
from google.protobuf.message import Message
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from highdim_tf._core import files

GRAPH_FILE = "saved_model.pb"


def make_placeholder_names(names: Sequence[str]) -> dict[str, str]:
    """Map each of `names` to a legal node name."""
    are_distinct = len({name.lower() for name in names}) == len(names)
    if are_distinct and all(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) for name in names):
        return {name: name for name in names}
    # A loaded signature feeds its inputs in the order of their names, which must not change.
    # TensorFlow sorts a name that starts with an underscore under "arg_".
    ordered = sorted(names, key=lambda name: name if name[0].isalpha() else f"arg_{name}")
    return {name: f"highdim_tf_input_{ordered.index(name):04}" for name in names}


def restore_names(directory: str, nodes: dict[str, str]) -> None:
    """Replace the aliases `nodes` by the original names in the SavedModel in `directory`."""
    if names := {node: name for name, node in nodes.items() if node != name}:
        path = files.gfile.join(directory, GRAPH_FILE)
        model = SavedModel.FromString(files.read_bytes(path))
        (graph,) = model.meta_graphs
        for message in (*graph.signature_def.values(), graph.object_graph_def):
            _replace_names(message, names)
        files.write_atomically(path, model.SerializeToString(deterministic=True))
        # This optional hash no longer matches the file.
        with suppress(tf.errors.NotFoundError):
            files.gfile.remove(files.gfile.join(directory, "fingerprint.pb"))


def _replace_names(message: Message, names: dict[str, str]) -> None:
    """Replace each string and map key that is in `names`, recursively and in place."""
    for field, value in message.ListFields():
        if isinstance(value, str):
            setattr(message, field.name, names.get(value, value))
        elif isinstance(value, Message):
            _replace_names(value, names)
        elif field.type == field.TYPE_STRING:
            value[:] = [names.get(text, text) for text in value]
        elif field.message_type:
            is_map = field.message_type.GetOptions().map_entry
            for entry in _rename_keys(value, names) if is_map else value:
                _replace_names(entry, names)


def _rename_keys(entries: Any, names: dict[str, str]) -> list[Message]:
    """Rename the keys of the protobuf map `entries` in place, and return its values."""
    for key in names.keys() & set(entries):
        entries[names[key]].CopyFrom(entries[key])
        del entries[key]
    return list(entries.values())
