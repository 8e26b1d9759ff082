"""What the benchmarks share: fresh processes, timing, and Markdown tables."""

import json
import multiprocessing
import os
import resource
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

RESULTS = Path(__file__).parents[1] / "build" / "benchmarks"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
warnings.filterwarnings("ignore", message=".*misses the tolerance")


def in_fresh_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function in a new process, so that it traces anew and has its own peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def timed[Result](
    function: Callable[..., Result], *arguments: Any, **named: Any
) -> tuple[Result, float]:
    began = time.perf_counter()
    result = function(*arguments, **named)
    return result, time.perf_counter() - began


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def rms(values: Iterable[float]) -> float:
    return float(np.sqrt(np.mean(np.square(list(values)))))


def relative(errors: Any, truth: Any) -> float:
    return float(np.linalg.norm(errors) / np.linalg.norm(truth))


def start_table(*columns: str) -> None:
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def record(name: str, rows: Sequence[Any]) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(rows))
