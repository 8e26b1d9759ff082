"""A record whose optional fields are computed lazily, on first access."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from highdim_tf._solution.record import Record

# Converts a record from the solver's coordinates to the user's.
type View = Callable[[Record], Record]
# For each stage, the stages to run in order: its dependencies, then itself.
STAGES = {
    "model": ("model",),
    "gradient": ("model", "clusters", "gradient"),
    "surface_error": ("model", "clusters", "gradient", "surface_error"),
    "bounds": ("model", "bounds"),
}


def keep_record(record: Record) -> Record:
    return record


class StageContext(NamedTuple):
    """Where a stage runs, and its time limit."""

    device: str
    max_seconds: float | None
    # The `time.monotonic` of the request. The stages of one request share one time limit.
    start_time: float


class Completion(Protocol):
    """The deferred stages. Each fills in fields of `record`, deterministically for its seed."""

    def model(self, record: Record, context: StageContext) -> Record: ...
    def clusters(self, record: Record, context: StageContext) -> Record: ...
    def gradient(self, record: Record, context: StageContext) -> Record: ...
    def surface_error(self, record: Record, context: StageContext) -> Record: ...
    def bounds(self, record: Record, context: StageContext) -> Record: ...


class DeferredWork(NamedTuple):
    """A `Completion`, with the device and the `max_seconds` of its solve."""

    completion: Completion
    device: str
    max_seconds: float | None


class LazyRecord:
    """Runs each stage of `deferred` at most once, and is thread-safe."""

    def __init__(self, record: Record, deferred: DeferredWork | None, view: View) -> None:
        self._view, self._viewed_record = view, view(record)
        self._record, self._deferred = record, deferred
        self._remaining_stages = {
            stage for stages in STAGES.values() for stage in stages if deferred
        }
        self._lock = threading.Lock()

    def complete(self, *stages: str) -> Record:
        """Run any unfinished `stages`, by default all, and return the view of the record."""
        with self._lock:
            start_time = time.monotonic()
            for stage in (each for name in stages or STAGES for each in STAGES[name]):
                if self._deferred and stage in self._remaining_stages:
                    completion, device, max_seconds = self._deferred
                    context = StageContext(device, max_seconds, start_time)
                    self._record = getattr(completion, stage)(self._record, context)
                    self._viewed_record = self._view(self._record)
                    self._remaining_stages.remove(stage)
            if not self._remaining_stages:
                self._deferred = None
            return self._viewed_record
