"""Validate and normalise user input, with errors that name the argument."""

import math
import reprlib
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from highdim_tf._core.labels import LabelledArray, check_same_order, get_axis_labels, with_labels
from highdim_tf._core.types import Array


def to_real_array(
    name: str, value: Any, *, max_rank: int = 1, allow_infinite: bool = False
) -> Array:
    """Return `value` as a read-only float64 copy of rank at most `max_rank`.

    NaN is rejected, and so is infinity unless `allow_infinite` is set. The copy of a variable keeps
    a reference to it; see `find_variable`.
    """
    try:
        raw = np.asarray(value)
        if raw.dtype.kind in "USc" or value is None:
            raise TypeError
        array = raw.astype(np.float64)
    except TypeError, ValueError:
        raise TypeError(f"{name} must hold real numbers, got {reprlib.repr(value)}.") from None
    if array.ndim > max_rank or array.size == 0:
        descriptions = ("a number", "a number or a flat list", "a number, a flat list or a matrix")
        raise ValueError(f"{name} must be {descriptions[max_rank]}, got shape {array.shape}.")
    if np.isnan(array).any() or (not allow_infinite and np.isinf(array).any()):
        raise ValueError(f"{name} holds NaN or infinity; give finite numbers.")
    return with_labels(array, get_axis_labels(value), find_variable(value))


def find_variable(value: Any) -> Any:
    """Return the `tf.Variable` that `value` is, wraps or was copied from, or None."""
    if isinstance(value, keras.Variable):
        return value.value
    return (
        value
        if isinstance(value, tf.Variable)
        else value.variable
        if isinstance(value, LabelledArray)
        else None
    )


def check_tolerances(rtol: Any, atol: Any) -> tuple[float, float]:
    """Return `rtol` and `atol` as non-negative floats, of which at least one is positive."""
    values = (
        check_positive("rtol", rtol, allow_zero=True),
        check_positive("atol", atol, allow_zero=True),
    )
    if not any(values):
        raise ValueError("rtol and atol are both 0; make one of them positive.")
    return values


def check_positive(name: str, value: Any, *, allow_zero: bool = False) -> float:
    number = float(to_real_array(name, value, max_rank=0))
    if number < 0 or (number == 0 and not allow_zero):
        raise ValueError(f"{name} must be {'zero or ' * allow_zero}positive, got {number:g}.")
    return number


def check_integer(name: str, value: Any, *, minimum: int = 1) -> int:
    """Return `value` as an integer of at least `minimum`. Integral floats are accepted."""
    if not isinstance(value, int | np.integer):
        value = float(to_real_array(name, value, max_rank=0))
    if isinstance(value, bool) or value != math.floor(value) or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value}.")
    return int(value)


def check_bool(name: str, value: Any) -> bool:
    """Return `value` as a bool. Only booleans, 0 and 1 are accepted."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def check_pair(name: str, value: Any, form: str) -> tuple[Any, Any]:
    """Unpack `value` into two items. `form` shows the expected form in the error message."""
    try:
        first, second = value
    except TypeError, ValueError:
        raise ValueError(f"{name} must be a pair {form}, got {reprlib.repr(value)}.") from None
    return first, second


def check_interval(
    name: str, value: Any, *, max_rank: int = 1, allow_infinite: bool = False
) -> tuple[Array, Array]:
    """Return `value` as arrays `(low, high)` that broadcast and satisfy low < high."""
    endpoints = check_pair(name, value, "(low, high)")
    low, high = (
        to_real_array(name, end, max_rank=max_rank, allow_infinite=allow_infinite)
        for end in endpoints
    )
    if low.size != high.size and 1 not in (low.size, high.size):
        raise ValueError(
            f"{name}: low has {low.size} entries and high has {high.size}; match them."
        )
    check_same_order({f"{name} low": low, f"{name} high": high})
    if (low >= high).any():
        raise ValueError(
            f"{name} needs low < high, got {format_value(low)} and {format_value(high)}."
        )
    return low, high


def check_dimension(name: str, array: Array, dim: int) -> None:
    """Raise `ValueError` unless the first axis of `array`, if any, broadcasts to `dim`."""
    if array.ndim and array.shape[0] != dim and array.shape != (1,):
        raise ValueError(
            f"{name} has shape {array.shape} but the problem has {dim} dimensions; "
            f"give one number or {dim} entries."
        )


def check_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {reprlib.repr(value)}.")


def check_keras_backend() -> None:
    """Raise `RuntimeError` unless Keras uses the TensorFlow backend."""
    if (backend := keras.config.backend()) != "tensorflow":
        raise RuntimeError(
            f"highdim_tf needs Keras's TensorFlow backend, but Keras is using {backend!r}. Set "
            "the environment variable KERAS_BACKEND=tensorflow before importing Keras."
        )


def require_eager_execution(function_name: str) -> None:
    if not tf.executing_eagerly():
        raise RuntimeError(
            f"{function_name} cannot run inside tf.function or a graph, since it adapts to "
            "intermediate results. Call it outside, or wrap it in tf.py_function. A solution "
            "can be evaluated inside tf.function."
        )


def format_value(value: Any) -> str:
    """Format `value` compactly for reprs and error messages."""
    if isinstance(value, np.ndarray):
        if value.ndim == 0:
            return f"{float(value):g}"
        if value.ndim == 1 and value.size <= 4:
            return "[" + ", ".join(f"{entry:g}" for entry in value) + "]"
        return f"<array {list(value.shape)}>"
    if isinstance(value, tuple):
        return "(" + ", ".join(map(format_value, value)) + ")"
    if isinstance(value, partial):
        return f"partial({format_value(value.func)})"
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    return repr(value)
