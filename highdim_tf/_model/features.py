"""The features: the few functions of x that are the inputs of the model's body.

Each block maps x to a contribution to every feature. Its vector-Jacobian product, `pull_back`, is
written by hand: autodiff of the broadcasts would triple the graph and its tracing time.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor
from highdim_tf._model.links import compute_log_divisor
from highdim_tf._model.part import Part, Weight

# Columns of the features. Column 0 is the constant 1.
RADIUS, PAYOFF = 1, 2
# The maximum exponent, so that sums of exponentials fit in float32.
MAX_EXPONENT = 80
PullBack = Callable[[Tensor], Tensor]


class Inputs(NamedTuple):
    """The inputs of a body: features `[batch, feature]`, standardised x, g, and x."""

    features: Tensor
    scaled: Tensor
    g: Tensor
    x: Tensor = None


class LogCoordinates(Part):
    """log x, clipped at `floor`. A coordinate with a negative floor stays as it is."""

    floor: Weight

    def call(self, x: Tensor) -> Tensor:
        return tf.where(self.floor > 0, tf.math.log(tf.maximum(x, tf.abs(self.floor))), x)

    def pull_back(self, x: Tensor, by_logarithm: Tensor) -> Tensor:
        return by_logarithm / compute_log_divisor(self.floor > 0, x, self.floor)


class ClippedCoordinates(Part):
    """x, clipped to `[low, high]`, so that polynomials stay bounded on heavy tails."""

    low: Weight
    high: Weight

    def call(self, x: Tensor) -> Tensor:
        return tf.minimum(tf.maximum(x, self.low), self.high)

    def pull_back(self, x: Tensor, by_clipped: Tensor) -> Tensor:
        return by_clipped * tf.cast((x > self.low) & (x < self.high), x.dtype)


class Payoff(Part):
    """The contribution of g to the features."""

    kernel: Weight

    def call(self, g: Tensor) -> Tensor:
        return tf.expand_dims(g, 1) * self.kernel

    def pull_back(self, by_features: Tensor) -> Tensor:
        return tf.reduce_sum(by_features * self.kernel, 1)


class Block(Part):
    """Functions of standardised x, which `kernel` mixes into the features."""

    kernel: Weight

    @property
    def multiply_adds(self) -> int:
        return int(np.prod(self.kernel.shape))

    def call(self, scaled: Tensor) -> Tensor:
        return self.linearise(scaled)[0]

    def linearise(self, scaled: Tensor) -> tuple[Tensor, PullBack]:
        """Return the output, and its vector-Jacobian product in `scaled`."""
        raise NotImplementedError

    def rescale(self, factors: Array) -> None:
        self.assign(kernel=self.kernel * factors)


class PolynomialSums(Block):
    """Sums of one polynomial per coordinate. `kernel` lists a matrix for each power."""

    @property
    def multiply_adds(self) -> int:
        return len(self.kernel) * int(np.prod(self.kernel[0].shape))

    def linearise(self, scaled: Tensor) -> tuple[Tensor, PullBack]:
        power, terms = scaled, [scaled @ self.kernel[0]]
        for coefficients in self.kernel[1:]:
            power *= scaled
            terms.append(power @ coefficients)

        def pull_back(by_features: Tensor) -> Tensor:
            total = None
            for degree, coefficients in reversed(list(enumerate(self.kernel, 1))):
                derivative_kernel = coefficients if degree == 1 else degree * coefficients
                term = tf.matmul(by_features, derivative_kernel, transpose_b=True)
                total = term if total is None else term + scaled * total
            return total

        return tf.add_n(terms), pull_back

    def rescale(self, factors: Array) -> None:
        self.assign(kernel=[coefficients * factors for coefficients in self.kernel])


class SoftExtremes(Block):
    """Log-sum-exps of the coordinates, at several multiples of `rate`."""

    rate: Weight
    # Each coordinate's offset in the exponent, at `rate`.
    lead: Weight = 0.0
    # The multiples are 1, 2, 4, ... to this count, times each sign: 1 for maxima, -1 for minima.
    octaves: int = 2
    signs: Sequence[int] = (1, -1)

    @property
    def multiples(self) -> Array:
        return np.outer(self.signs, 2 ** np.arange(self.octaves)).ravel()

    def linearise(self, scaled: Tensor) -> tuple[Tensor, PullBack]:
        limit, exponentials = MAX_EXPONENT / 2 ** (self.octaves - 1), []
        exponent = tf.clip_by_value(scaled * self.rate + self.lead, -limit, limit)
        for sign in self.signs:
            exponentials.append(tf.exp(exponent if sign > 0 else -exponent))
            for _ in range(1, self.octaves):
                exponentials.append(tf.square(exponentials[-1]))
        sums = tf.stack([tf.reduce_sum(each, 1) for each in exponentials], 1)

        def pull_back(by_features: Tensor) -> Tensor:
            cotangents = tf.matmul(
                by_features, self.kernel * self.multiples[:, None], transpose_b=True
            )
            cotangents = tf.split(cotangents / sums, len(exponentials), 1)
            return self.rate * tf.add_n(
                list(map(tf.multiply, cotangents, exponentials, strict=True))
            )

        return tf.math.log(sums) @ self.kernel, pull_back


class Features(Part):
    """Standardises x, and sums the blocks, the contribution of g and a bias."""

    centre: Weight
    inverse_scale: Weight
    bias: Weight
    payoff: Payoff
    blocks: list[Block]
    logarithm: LogCoordinates | None = None
    clipping: ClippedCoordinates | None = None

    @property
    def count(self) -> int:
        return int(self.bias.shape[0])

    def call(self, x: Tensor, g: Tensor) -> Tensor:
        return self.linearise(x, g)[0]

    def linearise(
        self, x: Tensor, g: Tensor
    ) -> tuple[Tensor, Tensor, Callable[[Tensor, Tensor | None], Tensor]]:
        """Return the features, standardised x, and their joint vector-Jacobian product in `x`.

        The product holds `g` fixed.
        """
        scaled = self.standardise(x)
        terms, pull_backs = zip(*(block.linearise(scaled) for block in self.blocks), strict=True)

        def pull_back(by_features: Tensor, by_scaled: Tensor | None) -> Tensor:
            gradients = [each(by_features) for each in pull_backs]
            gradients += [] if by_scaled is None else [by_scaled]
            by_x = sum(gradients[1:], gradients[0]) * self.inverse_scale
            by_x = self.clipping.pull_back(x, by_x) if self.clipping else by_x
            return self.logarithm.pull_back(x, by_x) if self.logarithm else by_x

        return tf.nn.bias_add(sum(terms, self.payoff.call(g)), self.bias), scaled, pull_back

    def standardise(self, x: Tensor) -> Tensor:
        x = self.clipping.call(x) if self.clipping else x
        coordinates = self.logarithm.call(x) if self.logarithm else x
        return (coordinates - self.centre) * self.inverse_scale

    def get_local_scale(self, x: Tensor) -> Tensor:
        """Return the derivative of `x` in its standardised coordinates."""
        stretch = tf.ones_like(x) / self.inverse_scale
        return tf.where(self.logarithm.floor > 0, x, 1) * stretch if self.logarithm else stretch

    def rescale(self, factors: Array, bias: Array) -> None:
        for block in self.blocks:
            block.rescale(factors)
        self.payoff.assign(kernel=self.payoff.kernel * factors)
        self.assign(bias=bias)
