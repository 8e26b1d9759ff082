"""The general body: one network of time and x, for solutions without low-dimensional structure.

Its weights are linear combinations of a few time modes, all of which vanish at g. Its derivative is
written by hand, because it is trained on gradients.
"""

import math
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Tensor
from highdim_tf._model.bodies import Body, PullBack
from highdim_tf._model.features import Inputs
from highdim_tf._model.part import Part, Trained, Weight
from highdim_tf._model.time_basis import Instant

# Ridge functions are polynomials in tanh(this times a standardised coordinate), which resolves the
# middle three standard deviations and saturates beyond them.
TANH_SCALE = 0.4
# The weights that multiply `compute_basis`, in its order, and the column of g in it.
LAST_LAYER, G_COEFFICIENT = ("affine", "linear", "ridges", "quadratic", "heads"), 1


class NaturalCoordinates(Part):
    """Standardised intermediate results of the equation's own functions.

    `graph` gives their `value`, the vector-Jacobian product `pulled` of a `cotangent`, and the
    Jacobian-vector product `pushed` of a `tangent`.
    """

    graph: Traced
    centre: Weight
    inverse_scale: Weight
    # The cost of one pass, for the cost model.
    multiply_adds: int = 0

    def call(self, x: Tensor) -> Tensor:
        return (self.graph("value", x=x)[0] - self.centre) * self.inverse_scale

    def pull_back(self, x: Tensor, by_output: Tensor) -> Tensor:
        return self.graph("pulled", x=x, cotangent=by_output * self.inverse_scale)[0]

    def push_forward(self, x: Tensor, tangent: Tensor) -> Tensor:
        return self.graph("pushed", x=x, tangent=tangent)[0] * self.inverse_scale


class NetworkDerivatives(NamedTuple):
    """The pre-activation, and its derivatives in the network's arguments."""

    pre_activation: Tensor
    by_coordinates: Tensor
    by_features: Tensor
    by_g: Tensor


class SpaceTimeNetwork(Body):
    """g, plus a ridge function of each coordinate, a quadratic form and two dense layers.

    The coordinates are standardised x, then the natural ones. The first axis of every weight from
    `affine` to `heads` is the time mode.
    """

    per_step = ("modes", "shifts")
    natural: NaturalCoordinates | None = None
    # `[node, mode]` and `[node]`
    modes: Weight
    shifts: Weight
    # The change of basis from the orthogonal polynomials of `ridges` to monomials.
    powers: Weight
    degree: int = 8
    # `[mode, 1, 2]`: a constant, and the change in the coefficient of g.
    affine: Trained
    # Whether the coefficient of g decays to 0 exponentially. A negative one would turn a steep cost
    # into a reward, and the controlled paths would diverge.
    keeps_sign: bool = False
    # `[mode, 1, coordinate]` and `[mode, degree, coordinate]`
    linear: Trained
    ridges: Trained
    # Symmetric, and a form in x alone.
    quadratic: Trained
    # `[mode, layer, unit]`
    biases: Trained
    heads: Trained
    # The first layer's inputs are the coordinates and the features.
    first: Trained
    from_features: Trained
    second: Trained
    # "silu" or "tanh"
    activation: str = "tanh"

    @property
    def width(self) -> int:
        return int(max(self.first.shape))

    def count_passes(self) -> float:
        return self.degree * int(self.first.shape[0]) / 3 + int(self.first.shape[1])

    def count_multiply_adds(self, coordinates: int) -> int:
        dense = sum(math.prod(w.shape) for w in (self.first, self.from_features, self.second))
        return coordinates**2 + dense + (self.natural.multiply_adds if self.natural else 0)

    def call(self, inputs: Inputs, instants: list[Instant]) -> list[Tensor]:
        return self.linearise(inputs, instants)[0]

    def linearise(self, inputs: Inputs, instants: list[Instant]) -> tuple[list[Tensor], PullBack]:
        stencil, x, state_dim = instants[0].stencil, inputs.x, inputs.x.shape[1]
        arguments = (self.compute_coordinates(inputs), inputs.features, inputs.g[:, None])
        derivatives, outputs = [], []
        for instant in instants:
            time_weights = tf.cast(instant.weights, x.dtype)[None]
            mixture = time_weights @ tf.gather(self.modes, stencil)
            slopes = self.differentiate(mixture, state_dim, *(each[None] for each in arguments))
            derivatives.append(NetworkDerivatives(*(tf.squeeze(each, 0) for each in slopes)))
            pre_activation = derivatives[-1].pre_activation + tf.reduce_sum(
                time_weights * tf.gather(self.shifts, stencil)
            )
            outputs.append(tf.pad(pre_activation, [[0, 0], [0, 2]]))

        def pull_back(factors: list[Tensor | None]) -> Inputs:
            def total(slopes: tuple[Tensor, ...]) -> Tensor:
                terms = [s if f is None else f * s for f, s in zip(factors, slopes, strict=True)]
                return sum(terms[1:], terms[0])

            by_coordinates, by_features, by_g = map(total, list(zip(*derivatives, strict=True))[1:])
            by_scaled, by_natural = tf.split(by_coordinates, [state_dim, -1], 1)
            by_x = self.natural.pull_back(x, by_natural) if self.natural else None
            return Inputs(by_features, by_scaled, by_g[:, 0], by_x)

        return outputs, pull_back

    def compute_coordinates(self, inputs: Inputs) -> Tensor:
        if not self.natural:
            return inputs.scaled
        return tf.concat([inputs.scaled, self.natural.call(inputs.x)], 1)

    def differentiate(
        self, mixture: Tensor, state_dim: int, coordinates: Tensor, features: Tensor, g: Tensor
    ) -> NetworkDerivatives:
        """Return the pre-activation and its derivatives for the mode values `mixture`.

        `mixture` is `[time, mode]`, and all other tensors are `[time, point, ...]`.
        """

        mix_modes = partial(_mix_modes, mixture)

        # Horner's rule for the polynomials and their derivatives at once.
        squashed = tf.tanh(TANH_SCALE * coordinates)
        ridge, *lower = tf.split(self.powers @ mix_modes(self.ridges), self.degree, 1)[::-1]
        ridge_derivative = ridge
        for coefficient in lower:
            ridge = ridge * squashed + coefficient
            ridge_derivative = ridge_derivative * squashed + ridge
        linear = mix_modes(self.linear)
        by_coordinates = linear + ridge_derivative * (TANH_SCALE - TANH_SCALE * tf.square(squashed))

        scaled = coordinates[..., :state_dim]
        form = scaled @ mix_modes(self.quadratic)
        natural_count = tf.shape(coordinates)[2] - state_dim
        by_coordinates += (
            tf.pad(form, [[0, 0], [0, 0], [0, natural_count]]) if self.natural else form
        )

        (first, first_derivative), (second, second_derivative) = self._compute_hidden(
            mixture, coordinates, features
        )
        heads = tf.split(mix_modes(self.heads), 2, 1)
        by_first = heads[0] + _apply_dense(heads[1] * second_derivative, self.second, True)
        by_first *= first_derivative

        constant, g_coefficient = tf.split(mix_modes(self.affine), 2, 2)
        g_coefficient = 1 + (tf.nn.elu(g_coefficient) if self.keeps_sign else g_coefficient)
        terms = (
            ridge * squashed + linear * coordinates,
            form * scaled / 2,
            first * heads[0] + second * heads[1],
        )
        pre_activation = tf.add_n([tf.reduce_sum(term, 2, keepdims=True) for term in terms])
        return NetworkDerivatives(
            pre_activation + constant + g_coefficient * g,
            by_coordinates + _apply_dense(by_first, self.first, True),
            _apply_dense(by_first, self.from_features, True),
            g_coefficient,
        )

    def compute_basis(
        self, mixture: Tensor, state_dim: int, coordinates: Tensor, features: Tensor, g: Tensor
    ) -> Tensor:
        """Return the functions that the `LAST_LAYER` weights multiply; see `differentiate`."""
        squashed, scaled = tf.tanh(TANH_SCALE * coordinates), coordinates[..., :state_dim]
        powers = tf.stack(list(accumulate([squashed] * self.degree, tf.multiply)), 2)
        ridges = tf.einsum("tpkc,kj->tpjc", powers, self.powers)
        pairs = scaled[..., None] * scaled[:, :, None] / 2
        flat = (tf.reshape(each, [*tf.unstack(tf.shape(g)[:2], 2), -1]) for each in (ridges, pairs))
        hidden = (layer for layer, _ in self._compute_hidden(mixture, coordinates, features))
        return tf.concat([tf.ones_like(g), g, coordinates, *flat, *hidden], 2)

    def shift_initial_value(self, old: float, new: float) -> None:
        self.set_step(0, {"shifts": self.get_step(0)["shifts"] + new - old})

    def _compute_hidden(
        self, mixture: Tensor, coordinates: Tensor, features: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        """Return the outputs of `_activate` for both dense layers."""
        biases = tf.split(_mix_modes(mixture, self.biases), 2, 1)
        inputs = _apply_dense(coordinates, self.first) + _apply_dense(features, self.from_features)
        first = self._activate(inputs + biases[0])
        return [first, self._activate(_apply_dense(first[0], self.second) + biases[1])]

    def _activate(self, pre_activation: Tensor) -> tuple[Tensor, Tensor]:
        """Return a dense layer's activations and their derivatives."""
        if self.activation == "tanh":
            output = tf.tanh(pre_activation)
            return output, 1 - tf.square(output)
        return apply_silu(pre_activation)


def apply_silu(pre_activation: Tensor) -> tuple[Tensor, Tensor]:
    """Return the SiLU activation and its derivative."""
    gate = tf.sigmoid(pre_activation)
    output = pre_activation * gate
    return output, gate + output * (1 - gate)


def _mix_modes(mixture: Tensor, weight: Tensor) -> Tensor:
    return tf.einsum("tm,mij->tij", mixture, weight)


def _apply_dense(layer: Tensor, kernel: Tensor, backward: bool = False) -> Tensor:
    return tf.einsum("tpj,ij->tpi" if backward else "tpi,ij->tpj", layer, kernel)
