"""Input validation inside compiled graphs, reported as `DomainError`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from highdim_tf._core.errors import DomainError
from highdim_tf._core.types import Tensor


def assert_in_graph(condition: Tensor, message: str) -> tf.Operation:
    """Return an assertion of `condition`; `translate_assertions` reports `message`."""
    return tf.raw_ops.Assert(condition=condition, data=[f"<refusal>{message}</refusal>"])


@contextmanager
def translate_assertions() -> Iterator[None]:
    """Translate a failure of `assert_in_graph` into a `DomainError` with its message."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if result := re.search("<refusal>(.*?)</refusal>", error.message):
            raise DomainError(result[1]) from None
        raise
