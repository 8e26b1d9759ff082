"""In-memory zip and npz archives. Reading allocates memory in proportion to the archive size."""

import io
import zipfile
import zlib

import numpy as np

from highdim_tf._core.types import Array, Arrays

# An archive of any size may decompress to this many bytes,
MIN_SIZE_LIMIT = 2**28
# or to this multiple of its size. Weights compress by a factor below 2, a zip bomb by 1,000.
MAX_EXPANSION = 20
# The exceptions that reading a truncated or corrupt archive raises.
CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)

_NPY_HEADERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


def pack_zip(members: dict[str, bytes]) -> bytes:
    """Return a zip of `members`, compressed unless that exceeds the size limit of `unpack_zip`."""
    packed = _write_zip(members, zipfile.ZIP_DEFLATED)
    is_within_limit = sum(map(len, members.values())) <= _get_size_limit(packed)
    return packed if is_within_limit else _write_zip(members, zipfile.ZIP_STORED)


def unpack_zip(packed: bytes) -> dict[str, bytes]:
    """Return the members of a zip; raise `ValueError` if they exceed the decompression limit."""
    return _read_zip(packed, _get_size_limit(packed))


def select_by_prefix(arrays: Arrays, prefix: str) -> Arrays:
    """Return the `arrays` whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def pack_arrays(arrays: Arrays) -> bytes:
    """Serialise `arrays` as an uncompressed npz without pickled objects."""
    members = {}
    for name, array in arrays.items():
        buffer = io.BytesIO()
        np.save(buffer, array, allow_pickle=False)
        members[f"{name}.npy"] = buffer.getvalue()
    return _write_zip(members, zipfile.ZIP_STORED)


def unpack_arrays(packed: bytes) -> Arrays:
    members = _read_zip(packed, len(packed))
    return {name.removesuffix(".npy"): _parse_npy(content) for name, content in members.items()}


def _get_size_limit(packed: bytes) -> int:
    """Return the maximum decompressed size of `packed`, in bytes."""
    return max(MIN_SIZE_LIMIT, MAX_EXPANSION * len(packed))


def _write_zip(members: dict[str, bytes], compression: int) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def _read_zip(packed: bytes, limit: int) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        if (size := sum(entry.file_size for entry in archive.infolist())) > limit:
            raise ValueError(f"it would unzip to {size:,} bytes, above the limit of {limit:,}")
        members = {}
        for entry in archive.infolist():
            # zipfile limits the output size only for these methods, and only if given a size.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{entry.filename} has an unknown compression")
            with archive.open(entry) as member:
                members[entry.filename] = member.read(entry.file_size)
        return members


def _parse_npy(npy: bytes) -> Array:
    """Parse npy bytes. Unlike `np.load`, do not allocate the shape that the header declares."""
    file = io.BytesIO(npy)
    if (version := np.lib.format.read_magic(file)) not in _NPY_HEADERS:
        raise ValueError(f"an array has the unknown npy version {version}")
    shape, is_fortran, dtype = _NPY_HEADERS[version](file)
    entries = np.frombuffer(npy, dtype, offset=file.tell()).copy()
    return entries.reshape(shape, order="F" if is_fortran else "C")
