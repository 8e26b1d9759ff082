"""A float64 t for functions that combine it with float32 tensors, which TensorFlow refuses.

Importing this registers handlers with every elementwise operation, so it waits until needed.
"""

from collections.abc import Callable
from typing import Any, Union

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Tensor

ARITHMETIC = {"add": tf.add, "sub": tf.subtract, "mul": tf.multiply, "truediv": tf.divide}
ARITHMETIC |= {"pow": tf.pow, "mod": tf.math.floormod, "floordiv": tf.math.floordiv}
COMPARISONS = {"lt": tf.less, "le": tf.less_equal, "gt": tf.greater, "ge": tf.greater_equal}
COMPARISONS |= {"eq": tf.equal, "ne": tf.not_equal}


class PromotingTensor(tf.experimental.ExtensionType):
    """A float64 tensor that casts its partner in an elementwise operation up to float64.

    Other operations see a plain float64 tensor, so no digit is ever lost in silence.
    """

    value: tf.Tensor
    # NumPy's operators then leave the operation to this class.
    __array_ufunc__ = None

    @property
    def dtype(self) -> tf.DType:
        return self.value.dtype

    @property
    def shape(self) -> tf.TensorShape:
        return self.value.shape

    def __getitem__(self, index: Any) -> Any:
        return PromotingTensor(self.value[index])

    def __neg__(self) -> Any:
        return tf.negative(self)

    def __abs__(self) -> Any:
        return tf.abs(self)


def unwrap_tensors(result: Any) -> Any:
    """The same nested lists, of plain tensors."""
    return tf.nest.map_structure(lambda e: e.value if isinstance(e, PromotingTensor) else e, result)


def _apply(operation: Callable[..., Tensor], *operands: Any) -> Any:
    tensors = (
        tf.convert_to_tensor(unwrap_tensors(each), dtype_hint=tf.float64) for each in operands
    )
    result = operation(*(tf.cast(tensor, tf.float64) for tensor in tensors))
    return PromotingTensor(result) if result.dtype == tf.float64 else result


def _make_operator(operation: Callable[..., Tensor], order: int) -> Callable[[Any, Any], Any]:
    return lambda *operands: _apply(operation, *operands[::order])


for _name, _operation in (ARITHMETIC | COMPARISONS).items():
    setattr(PromotingTensor, f"__{_name}__", _make_operator(_operation, 1))
for _name, _operation in ARITHMETIC.items():
    setattr(PromotingTensor, f"__r{_name}__", _make_operator(_operation, -1))

# TensorFlow's dispatch does not read `|`.
_Partner = Union[tf.Tensor, tf.Variable, np.ndarray, np.generic, float, int]  # noqa: UP007
tf.experimental.dispatch_for_unary_elementwise_apis(PromotingTensor)(_apply)
for _types in [
    (PromotingTensor, PromotingTensor),
    (PromotingTensor, _Partner),
    (_Partner, PromotingTensor),
]:
    tf.experimental.dispatch_for_binary_elementwise_apis(*_types)(_apply)
tf.register_tensor_conversion_function(
    PromotingTensor, lambda own, dtype=None, **_: tf.convert_to_tensor(own.value, dtype)
)
