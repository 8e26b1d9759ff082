"""Keep the labels of pandas inputs, to reject inputs whose coordinates are ordered differently."""

import reprlib
from itertools import combinations
from typing import Any

import numpy as np

from highdim_tf._core.types import Array

Labels = tuple[Any, ...]


class LabelledArray(np.ndarray):
    """A read-only array with one tuple of labels per axis. Arithmetic drops the labels."""

    axes: tuple[Labels, ...] = ()
    # The `tf.Variable` that the array was copied from, if any.
    variable: Any = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __deepcopy__(self, memo: Any) -> Any:
        return with_labels(np.array(self), self.axes, self.variable)

    def __reduce__(self) -> tuple[Any, ...]:
        return with_labels, (np.asarray(self), self.axes, self.variable)


def get_axis_labels(value: Any) -> tuple[Labels, ...]:
    """Return the labels per axis of a Series, DataFrame or `LabelledArray`, and otherwise `()`."""
    return tuple(tuple(axis) for axis in getattr(value, "axes", ()))


def with_labels(array: Array, axes: tuple[Labels, ...], variable: Any = None) -> Array:
    """Make `array` read-only, and a `LabelledArray` if it has `axes` or a `variable`."""
    array.flags.writeable = False
    if not axes and variable is None:
        return array
    labelled = array.view(LabelledArray)
    labelled.axes, labelled.variable = axes, variable
    return labelled


def check_same_order(inputs: dict[str, Any]) -> None:
    """Raise `ValueError` if two `inputs` have first axes of equal length but other labels."""
    row_labels = {
        name: axes[0] for name, value in inputs.items() if (axes := get_axis_labels(value))
    }
    for (name, labels), (other, other_labels) in combinations(row_labels.items(), 2):
        if _labels_conflict(labels, other_labels):
            raise ValueError(
                f"{name} is labelled {reprlib.repr(list(labels))} but {other} is labelled "
                f"{reprlib.repr(list(other_labels))}, and entries are matched by position. Put "
                "both in one order with .reindex, or pass .to_numpy() if the positions are right."
            )


def _labels_conflict(left: Labels, right: Labels) -> bool:
    if left == right or len(left) != len(right) or len(left) == 1:
        return False
    # The default integer index of pandas does not conflict with named rows.
    has_default_index = tuple(range(len(left))) in (left, right)
    return not has_default_index or set(left) == set(right)
