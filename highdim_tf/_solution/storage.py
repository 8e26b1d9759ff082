"""The saved form of a solution: a zip of JSON, NumPy arrays and frozen TensorFlow graphs."""

import copyreg
import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from highdim_tf._core import archive, files
from highdim_tf._core.accuracy import ErrorParts
from highdim_tf._core.stats import SolveStats, select_fields
from highdim_tf._core.traced import GraphDef, Traced
from highdim_tf._model.part import UnknownPartError
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._solution import migration
from highdim_tf._solution.purity import find_impure_operations
from highdim_tf._solution.record import Record
from highdim_tf._solution.surface import Domain

FORMAT_VERSION = 3
MANIFEST, MODEL = "highdim_tf.json", "model.npz"
FIELD, POPULATION = "field.pb", "population.hdtf"
# Functions of the manifest and the members, for files whose manifest has their key.
type Decoders = dict[str, Callable[[dict[str, Any], dict[str, bytes]], Any]]


def check_portable(model: ValueFunction, action: str) -> None:
    """Raise `ValueError`, naming `action`, if a graph of `model` has an impure operation."""
    _check_pure(model.approximant.graphs, action)


def _check_pure(graphs: dict[str, Traced], action: str) -> None:
    for name, traced in graphs.items():
        if impure := find_impure_operations(traced.graph):
            raise ValueError(
                f"Cannot {action} this solution: its {name} uses the operation {min(impure)}, "
                "which is not part of this TensorFlow's pure arithmetic. Write it without Python "
                "callbacks, printing or files, and solve again."
            )


def pack_model(model: ValueFunction) -> bytes:
    """Return an npz archive of the model's state, its graphs, and their ports as JSON."""
    check_portable(model, "save or pickle")
    graphs = model.approximant.graphs
    blobs = {f"graphs/{name}": each.graph.SerializeToString() for name, each in graphs.items()}
    ports = {name: [each.inputs, each.outputs] for name, each in graphs.items()}
    blobs["ports"] = json.dumps(ports).encode()
    arrays = {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}
    return archive.pack_arrays(model.to_state() | arrays)


def unpack_model(packed: bytes, version: int = FORMAT_VERSION) -> ValueFunction:
    arrays = archive.unpack_arrays(packed)
    if version <= migration.LAST_VERSION:
        model = migration.FlatModel(arrays).migrate()
    else:
        graphs = {
            name: Traced(GraphDef.FromString(arrays[f"graphs/{name}"].tobytes()), *ports)
            for name, ports in json.loads(arrays["ports"].tobytes()).items()
        }
        model = ValueFunction.from_state(arrays, graphs)
    check_portable(model, "load")
    return model


def save(record: Record, path: str | os.PathLike[str]) -> None:
    write_archive(pack_record(record), path)


def write_archive(packed: bytes, path: str | os.PathLike[str]) -> None:
    target = files.resolve_path("path", path)
    if files.gfile.isdir(target):
        raise ValueError(f"path {target} is a folder; give a file name such as solution.hdtf.")
    files.write_atomically(target, packed)


def pack_record(record: Record) -> bytes:
    manifest = {"format": FORMAT_VERSION} | vars(record)
    manifest |= {name: dataclasses.asdict(getattr(record, name)) for name in ("domain", "parts")}
    manifest["model"] = record.model is not None
    manifest["stats"] = record.stats and dataclasses.asdict(record.stats)
    members = {MODEL: pack_model(record.model)} if record.model else {}
    del manifest["frozen_field"], manifest["population"]
    if field := record.frozen_field:
        _check_pure({"interaction": field}, "save or pickle")
        manifest["frozen_field"] = [field.inputs, field.outputs]
        members[FIELD] = field.graph.SerializeToString()
    if record.population:
        members[POPULATION] = record.population
    members[MANIFEST] = json.dumps(manifest).encode()
    return archive.pack_zip(members)


def load(path: str | os.PathLike[str], decoders: Decoders | None = None) -> Any:
    source = files.resolve_path("path", path)
    if files.gfile.isdir(source):
        raise ValueError(
            f"{source} is a directory, not a saved solution. Open an export with "
            "tf.saved_model.load."
        )
    return unpack(files.read_bytes(source), source, decoders)


def unpack(packed: bytes, source: str, decoders: Decoders | None = None) -> Any:
    """Return the record in `packed`, or a dict of them for a system. Errors name `source`."""
    try:
        members = archive.unpack_zip(packed)
        manifest = json.loads(members[MANIFEST])
        version = manifest.pop("format")
        for key, decode in (decoders or {}).items():
            if version <= FORMAT_VERSION and key in manifest:
                return decode(manifest, members)
        if version <= FORMAT_VERSION and "components" in manifest:
            names = enumerate(manifest["components"])
            return {name: unpack(members[f"{i}.hdtf"], source) for i, name in names}
        record = None if version > FORMAT_VERSION else _decode_record(version, manifest, members)
    except UnknownPartError as error:
        raise ValueError(
            f"{source} holds the layer {error}, which this release lacks. Upgrade highdim_tf."
        ) from None
    except (
        *archive.CORRUPTION_ERRORS,
        DecodeError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        raise ValueError(
            f"{source} is not a saved highdim_tf solution, or it is truncated or damaged "
            f"({error}). Give a complete file that solution.save wrote."
        ) from error
    if record is None:
        raise ValueError(
            f"{source} has format version {version}, newer than the version {FORMAT_VERSION} "
            "that this release reads. Upgrade highdim_tf."
        )
    return record


def _decode_record(version: int, manifest: dict[str, Any], members: dict[str, bytes]) -> Record:
    member = migration.MEMBER if version <= migration.LAST_VERSION else MODEL
    has_model = manifest[member.removesuffix(".npz")]
    manifest["model"] = unpack_model(members[member], version) if has_model else None
    if ports := manifest.get("frozen_field"):
        manifest["frozen_field"] = Traced(GraphDef.FromString(members[FIELD]), *ports)
        _check_pure({"interaction": manifest["frozen_field"]}, "load")
    manifest["population"] = members.get(POPULATION)
    domain = manifest["domain"]
    domain["tspan"] = tuple(domain["tspan"])
    domain["parameters"] = {name: tuple(limits) for name, limits in domain["parameters"].items()}
    manifest.update(domain=Domain(**domain), parts=ErrorParts(**manifest["parts"]))
    if manifest.get("stats") is not None:
        manifest["stats"] = SolveStats.from_dict(manifest["stats"])
    # Fields that a later release adds are ignored, and missing ones take their defaults.
    return Record(**select_fields(Record, manifest))


# A pickle holds the file format, which every later release can read.
copyreg.pickle(Record, lambda record: (unpack, (pack_record(record), "The pickle")))
