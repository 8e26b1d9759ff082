"""Link functions, which map the body's output (the pre-activation) to u."""

from typing import ClassVar, Self

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Tensor
from highdim_tf._equation.equation import Equation
from highdim_tf._model.part import Part, Weight

# Limits on one row's linearised change of log u, which matter far in a tail.
RELATIVE_CHANGE_RANGE = (-3.0, 10.0)


class Link(Part):
    """The identity link, and the base class of the others."""

    # The sign of u under a logarithmic link.
    sign: ClassVar[int] = 1

    @property
    def is_log(self) -> bool:
        return False

    def call(self, pre_activation: Tensor) -> Tensor:
        return pre_activation

    def differentiate(self, pre_activation: Tensor, u: Tensor) -> Tensor | None:
        """Return the derivative of u in the pre-activation `pre_activation`; None stands for 1."""
        return None

    def invert(self, u: Tensor) -> Tensor:
        """Return the pre-activation of `u`, clipped to be finite."""
        return u

    def invert_exactly(self, u: Tensor) -> Tensor:
        """Return the pre-activation of `u`, which is not finite outside the link's range."""
        return u

    def linearise_target(self, target: Tensor, fitted: Tensor) -> Tensor:
        """Return the pre-activation of `target`, linearised at `fitted` so its noise has mean 0."""
        return target

    def pull_back(self, u: Tensor, cotangent: Tensor) -> Tensor:
        """Return the vector-Jacobian product of `invert` at `u`."""
        return cotangent


class LogLink(Link):
    """The body gives log u, which keeps the tails of a density small.

    `active` is a weight, so a solve can switch the link without retracing.
    """

    active: Weight
    ceiling: Weight

    @classmethod
    def create_inactive(cls, dtype: str) -> Self:
        return cls(dtype=dtype, active=False, ceiling=0.0)

    @property
    def is_log(self) -> bool:
        return bool(np.asarray(self.active))

    def call(self, pre_activation: Tensor) -> Tensor:
        return tf.where(
            self.active, tf.exp(tf.minimum(pre_activation, self.ceiling)), pre_activation
        )

    def differentiate(self, pre_activation: Tensor, u: Tensor) -> Tensor:
        growth = u * tf.cast(pre_activation <= self.ceiling, u.dtype)
        return tf.where(self.active, growth, tf.constant(1, u.dtype))

    def invert(self, u: Tensor) -> Tensor:
        return tf.where(self.active, tf.math.log(tf.maximum(u, np.finfo(u.dtype.name).tiny)), u)

    def invert_exactly(self, u: Tensor) -> Tensor:
        return tf.where(self.active, tf.math.log(u), u)

    def linearise_target(self, target: Tensor, fitted: Tensor) -> Tensor:
        lowest, highest = RELATIVE_CHANGE_RANGE
        change = tf.minimum(tf.maximum(target / fitted - 1, lowest), highest)
        return tf.where(self.active, tf.math.log(fitted) + change, target)

    def pull_back(self, u: Tensor, cotangent: Tensor) -> Tensor:
        return cotangent / compute_log_divisor(self.active, u, np.finfo(u.dtype.name).tiny)


class NegativeLogLink(LogLink):
    """The body gives log(-u), as for a utility. It is always active."""

    sign = -1

    def call(self, pre_activation: Tensor) -> Tensor:
        return -super().call(pre_activation)

    def invert(self, u: Tensor) -> Tensor:
        return super().invert(-u)

    def invert_exactly(self, u: Tensor) -> Tensor:
        return super().invert_exactly(-u)

    def linearise_target(self, target: Tensor, fitted: Tensor) -> Tensor:
        return super().linearise_target(-target, -fitted)

    def pull_back(self, u: Tensor, cotangent: Tensor) -> Tensor:
        return -super().pull_back(-u, cotangent)


def create_default_link(equation: Equation) -> Link:
    """Return an identity link. With non-local terms it is a `LogLink` that may be activated."""
    return (
        LogLink.create_inactive(equation.dtype)
        if equation.source.terms and not equation.is_logarithm
        else Link(dtype=equation.dtype)
    )


def compute_log_divisor(applies: Tensor, value: Tensor, floor: Tensor) -> Tensor:
    """Return 1 over the derivative of log(max(value, floor)) where `applies`, and elsewhere 1."""
    infinity, one = (tf.constant(number, value.dtype) for number in (np.inf, 1))
    return tf.where(applies, tf.where(value >= floor, value, infinity), one)
