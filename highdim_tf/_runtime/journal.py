"""The checkpoint directory: a journal with one entry per finished computation of a solve.

A solve is a deterministic function of its inputs and seed. To resume, it runs again and reads each
finished computation from the journal, so it reaches the answer of an uninterrupted run.
"""

import json
import os
from typing import Any

from highdim_tf._core import archive, files
from highdim_tf._core.files import gfile
from highdim_tf._core.types import Arrays

MANIFEST = "highdim_tf-checkpoint.json"
# Increment this whenever the entries, or the way that they are computed, change.
FORMAT = 14


class Journal:
    @files.translate_file_errors()
    def __init__(self, checkpoint_dir: str | os.PathLike[str], worker: int) -> None:
        self.directory = files.resolve_path("checkpoint_dir", checkpoint_dir)
        if gfile.exists(self.directory) and not gfile.isdir(self.directory):
            raise ValueError(f"checkpoint_dir {self.directory} is a file; give a directory.")
        self.worker_directory = gfile.join(self.directory, f"highdim_tf-worker{worker}")
        self.manifest: dict[str, Any] = {}
        if gfile.exists(path := gfile.join(self.worker_directory, MANIFEST)):
            try:
                self.manifest = dict(json.loads(files.read_bytes(path)))
            except (ValueError, TypeError) as error:
                raise ValueError(
                    f"checkpoint_dir holds a damaged {path}; use a new directory."
                ) from error

    def initialise(self, identity: dict[str, Any]) -> None:
        """Start a journal for the solve `identity`. Raise `ValueError` if another solve owns it."""
        identity = {"checkpoint format": FORMAT} | identity
        if not self.manifest:
            # Entries without a manifest could be from any solve.
            self._remove(".npz")
            files.write_atomically(
                gfile.join(self.worker_directory, MANIFEST), json.dumps(identity, indent=1).encode()
            )
        elif differing := [key for key in identity if self.manifest.get(key) != identity[key]]:
            raise ValueError(
                f"checkpoint_dir {self.directory} belongs to a solve with another "
                f"{' and '.join(differing)}. Use a new directory, or repeat that solve exactly."
            )
        self._remove(files.TEMPORARY_SUFFIX)

    def read(self, label: str) -> Arrays | None:
        """Return the entry `label`; None if it is missing or corrupt, so that it is recomputed."""
        try:
            return archive.unpack_arrays(
                files.read_bytes(gfile.join(self.worker_directory, f"{label}.npz"))
            )
        except archive.CORRUPTION_ERRORS:
            return None

    def write(self, label: str, arrays: Arrays) -> None:
        files.write_atomically(
            gfile.join(self.worker_directory, f"{label}.npz"), archive.pack_arrays(arrays)
        )

    @files.translate_file_errors()
    def _remove(self, suffix: str) -> None:
        gfile.makedirs(self.worker_directory)
        for name in gfile.listdir(self.worker_directory):
            if name.endswith(suffix):
                gfile.remove(gfile.join(self.worker_directory, name))
