"""Type aliases shared by the whole package."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

type Tensor = tf.Tensor
type Array = NDArray[Any]
type Arrays = dict[str, Array]
type Tensors = dict[str, Tensor]
type UserFunction = Callable[..., Any]
