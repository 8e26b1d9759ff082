"""File access for local paths and URLs, with atomic replacement of files and directories."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import tensorflow as tf

gfile = tf.io.gfile
TEMPORARY_SUFFIX = ".draft"
# One slash suffices, since pathlib drops the second. A one-letter scheme is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9.+-]+):[/\\]+(.*)", re.DOTALL)


def resolve_path(argument: str, path: str | os.PathLike[str]) -> str:
    """Normalise `path` to a URL that TensorFlow can open, or to a resolved absolute path."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{argument} must be a path or a URL, got {path!r}.")
    text = os.fspath(path)
    if url := _URL.fullmatch(text):
        scheme, location = url.groups()
        if scheme not in gfile.get_registered_schemes():
            raise ValueError(
                f"{argument} is {text}, but TensorFlow has no file system for {scheme}://. Import "
                "a plugin that adds it, such as tensorflow_io, or give a local path."
            )
        if scheme != "file":
            return f"{scheme}://{location.replace(os.sep, '/').rstrip('/')}"
        text = f"/{location}"
    return os.path.realpath(os.path.expanduser(text))


def is_url(path: str) -> bool:
    return bool(_URL.fullmatch(path))


def make_temporary_path(path: str) -> str:
    """Return a unique temporary path in the same directory as `path`."""
    return str(gfile.join(os.path.dirname(path), f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"))


@contextmanager
def translate_file_errors() -> Iterator[None]:
    """Translate TensorFlow's file errors into `OSError` and its subclasses."""
    try:
        yield
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(error.message) from error
    except (tf.errors.PermissionDeniedError, tf.errors.UnauthenticatedError) as error:
        raise PermissionError(error.message) from error
    except tf.errors.OpError as error:
        raise OSError(error.message) from error


@translate_file_errors()
def read_bytes(path: str) -> bytes:
    with gfile.GFile(path, "rb") as file:
        return bytes(file.read())


@translate_file_errors()
def write_atomically(path: str, content: bytes) -> None:
    """Write `content` to a temporary file, then rename that to `path`."""
    gfile.makedirs(os.path.dirname(path))
    temporary_path = make_temporary_path(path)
    try:
        if is_url(path):
            with gfile.GFile(temporary_path, "wb") as remote:
                remote.write(content)
        else:
            # gfile supports neither permissions nor fsync.
            with open(temporary_path, "wb") as file:
                _inherit_permissions(path, temporary_path)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        gfile.rename(temporary_path, path, overwrite=True)
    finally:
        with suppress(tf.errors.OpError):
            gfile.remove(temporary_path)


def list_recursively(directory: str) -> list[str]:
    """List `directory` recursively as relative paths, each directory before its entries."""
    paths = []
    for name in sorted({name.rstrip("/") for name in gfile.listdir(directory)}):
        entry = gfile.join(directory, name)
        # In ram://, the listing of "a" has the entry "b" if "ab" exists.
        if is_url(directory) and not gfile.exists(entry):
            continue
        is_directory = gfile.isdir(entry) and not os.path.islink(entry)
        paths += [
            name,
            *(f"{name}/{child}" for child in (list_recursively(entry) if is_directory else ())),
        ]
    return paths


@contextmanager
def replace_directory(path: str, last_file: str) -> Iterator[str]:
    """Yield a temporary directory that replaces `path` when the block succeeds.

    A directory at a URL cannot be renamed atomically. There the file `last_file` is removed first
    and written last, so a reader that opens it first never sees a mixture of old and new files.
    """
    temporary_path = make_temporary_path(path)
    with translate_file_errors():
        try:
            gfile.makedirs(temporary_path)
            _inherit_permissions(path, temporary_path)
            yield temporary_path
            if is_url(path):
                _move_files(temporary_path, path, last_file)
            else:
                _swap_directory(temporary_path, path)
        finally:
            with suppress(tf.errors.OpError):
                gfile.rmtree(temporary_path)


def _move_files(temporary: str, path: str, last_file: str) -> None:
    gfile.makedirs(path)
    for name in sorted(list_recursively(path), key=lambda name: name != last_file):
        if not gfile.isdir(old_path := gfile.join(path, name)):
            gfile.remove(old_path)
    for name in sorted(list_recursively(temporary), key=lambda name: name == last_file):
        if gfile.isdir(new_path := gfile.join(temporary, name)):
            gfile.makedirs(gfile.join(path, name))
        else:
            gfile.rename(new_path, gfile.join(path, name))


def _swap_directory(temporary: str, path: str) -> None:
    """Rename the directory `temporary` to `path`, and restore the old one on failure."""
    backup_path = make_temporary_path(path)
    try:
        with suppress(FileNotFoundError):
            os.rename(path, backup_path)
        os.rename(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.rename(backup_path, path)
        raise
    shutil.rmtree(backup_path, ignore_errors=True)


def _inherit_permissions(path: str, temporary: str) -> None:
    """Copy the mode and ACLs of `path` to `temporary`, and its group and owner if permitted."""
    if is_url(path) or not os.path.exists(path):
        return
    if os.name == "posix":
        status = os.stat(path)
        with suppress(OSError):
            os.chown(temporary, -1, status.st_gid)
            os.chown(temporary, status.st_uid, -1)
    shutil.copystat(path, temporary)
