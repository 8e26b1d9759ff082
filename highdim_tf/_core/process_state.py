"""Process-wide settings that a solve changes while it runs."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
from threadpoolctl import ThreadpoolController

from highdim_tf._core.graph_assertions import translate_assertions


class SharedSetting:
    """A reference-counted context: the first thread in applies it, the last out restores it."""

    def __init__(self, setting: Callable[[], AbstractContextManager[Any]]) -> None:
        self._setting, self._users = setting, 0
        self._lock, self._restore = threading.Lock(), ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._restore.enter_context(self._setting())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore.close()


@contextmanager
def _disable_tensor_float_32() -> Iterator[None]:
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


@contextmanager
def seed_keras(seed: int) -> Iterator[None]:
    """Seed Python's global generator, from which Keras seeds initializers, under a lock."""
    with _generator_lock:
        state = random.getstate()
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)


@contextmanager
def numerical_context() -> Iterator[None]:
    """Apply the settings under which every job runs, and report failed graph assertions."""
    with translate_assertions(), np.errstate(all="ignore"), full_precision, one_blas_thread:
        yield


@cache
def reuse_freed_memory() -> None:
    """Raise glibc's trim threshold by allocating and freeing a block of almost 32 MB.

    glibc retains twice the largest block that it has freed, up to 32 MB, and returns the rest to
    the system. Faulting those pages in again at every step would take 10% of a solve.
    """
    np.empty(2**25 - 2**16, np.uint8)


_generator_lock = threading.RLock()
_thread_pools = cache(ThreadpoolController)

# By default a GPU rounds the factors of a matrix product to 11 bits, which changes sigma.
full_precision = SharedSetting(_disable_tensor_float_32)
# NumPy's idle BLAS threads busy-wait, and would compete with TensorFlow for the cores.
one_blas_thread = SharedSetting(lambda: _thread_pools().limit(limits=1, user_api="blas"))
