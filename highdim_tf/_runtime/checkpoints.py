"""Memoize the computations of a solve in its journal, consistently on all workers."""

from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np

from highdim_tf._core.traced import compute_digest
from highdim_tf._core.types import Arrays
from highdim_tf._runtime.journal import Journal
from highdim_tf._simulation.replicas import Replicas

# Hexadecimal digits of an entry's checksum. float64 sums this many over workers without rounding.
CHECKSUM_DIGITS = 10


class Checkpoints:
    """Every worker makes the same collective calls, whether or not it has a journal.

    The first worker with a journal, `primary_worker`, also stores the entries of those without one.
    """

    def __init__(self, journal: Journal | None, replicas: Replicas) -> None:
        self.journal, self.replicas = journal, replicas
        is_this_worker = np.arange(replicas.worker_count) == replicas.worker_index
        has_journal = replicas.sum_workers(is_this_worker * (journal is not None)) > 0
        self.is_enabled, self.primary_worker = bool(has_journal.any()), int(has_journal.argmax())
        self.workers_without_journal = np.flatnonzero(~has_journal).tolist()
        # A hash of all entries so far. A resumed solve may decide differently, as under another
        # max_seconds, and must not reuse entries from beyond that decision.
        self.history = ""

    def load_or_compute(self, label: str, compute: Callable[[], Arrays], arguments: Any) -> Arrays:
        """Return the journal entry if every worker has it; otherwise `compute` and store it.

        The entry's key hashes `label`, the numbers and strings in `arguments`, and `history`.
        """
        if not self.is_enabled:
            return compute()
        scalars = [str(each) for each in arguments if isinstance(each, Number | str)]
        key = compute_digest(self.history, label, *scalars)
        name = f"{label}-{key[:16]}"
        entry = self._read(name)
        if self.replicas.sum_workers(not entry):
            entry = compute()
            checksum = compute_digest(*(np.asarray(entry[field]) for field in sorted(entry)))
            entry["seal"] = self.replicas.sum_workers(int(checksum[:CHECKSUM_DIGITS], 16))
            self._write(name, entry)
        self.history = compute_digest(key, float(entry.pop("seal")))
        return entry

    def _read(self, name: str) -> Arrays:
        """Return the entry; empty if it is missing or its shards are from different runs."""
        entry = self._read_local(name)
        for worker in self.workers_without_journal:
            shard = self.replicas.broadcast(
                self._read_local(f"{name}-worker{worker}"), self.primary_worker
            )
            entry = shard if worker == self.replicas.worker_index else entry
        checksum = entry.get("seal", np.nan)
        return (
            entry
            if self.replicas.sum_workers(checksum) == checksum * self.replicas.worker_count
            else {}
        )

    def _read_local(self, name: str) -> Arrays:
        return (self.journal and self.journal.read(name)) or {}

    def _write(self, name: str, entry: Arrays) -> None:
        for worker in self.workers_without_journal:
            shard = self.replicas.broadcast(entry, worker)
            if self.journal and self.replicas.worker_index == self.primary_worker:
                self.journal.write(f"{name}-worker{worker}", shard)
        if self.journal:
            self.journal.write(name, entry)
