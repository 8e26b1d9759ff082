"""The fitted part of the model, which maps features and time to the pre-activation of u.

The pre-activation is the input of the link function: u itself, or log u.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._model.features import Inputs
from highdim_tf._model.part import Part, Trained, Weight
from highdim_tf._model.time_basis import Instant

# The cost model counts a trained network as two dense layers of this width.
NOMINAL_WIDTH = 128
# The magnitude of an absent limit, and the interpolation weight below which a node's limits are
# ignored, since it may be rounding error.
NO_LIMIT, MIN_LIMIT_WEIGHT = 1e30, 1e-5
# A vector-Jacobian product: from one cotangent `[batch, 1]` per time to the gradient in the inputs.
# None stands for a cotangent of 1, and for a gradient of 0 in `scaled`, `g` or `x`.
PullBack = Callable[[list[Tensor | None]], Inputs]


class Body(Part):
    """The base class of fitted functions. A new kind of model is one subclass."""

    # The fields whose weights have the time step as their first axis.
    per_step: ClassVar[tuple[str, ...]] = ()
    # Whether its outputs may obey constraints, such as a sign, that an added term would break.
    is_constrained: ClassVar[bool] = False
    # Whether its outputs include a curvature. Otherwise the estimator measures a mean curvature.
    fits_curvature: ClassVar[bool] = False

    @property
    def width(self) -> int:
        """The number of elements per point in the widest layer."""
        raise NotImplementedError

    def count_passes(self) -> float:
        """Return the elements per point that one evaluation writes, for the cost model."""
        return self.width / 2

    def count_multiply_adds(self, coordinates: int) -> int:
        return (coordinates + NOMINAL_WIDTH) * NOMINAL_WIDTH

    def call(self, inputs: Inputs, instants: list[Instant]) -> list[Tensor]:
        """Return `[batch, 3]` per instant: the pre-activation and two curvature coefficients.

        The `instants` share one stencil. The curvature is used only by control variates, and may be
        0.
        """
        raise NotImplementedError

    def linearise(self, inputs: Inputs, instants: list[Instant]) -> tuple[list[Tensor], PullBack]:
        """Return the outputs of `call` and their vector-Jacobian product, by autodiff."""
        outputs = self.call(inputs, instants)

        def pull_back(factors: list[Tensor | None]) -> Inputs:
            first_column = tf.constant([[1, 0, 0]], inputs.g.dtype)
            ones = tf.ones_like(outputs[0][:, :1])
            cotangents = [(ones if factor is None else factor) @ first_column for factor in factors]
            gradients = Inputs(
                *tf.gradients(outputs, [*inputs], cotangents, stop_gradients=[*inputs])
            )
            if gradients.features is None:
                return gradients._replace(features=tf.zeros_like(inputs.features))
            return gradients

        return outputs, pull_back

    def build_design(self, inputs: Inputs) -> Tensors:
        """Return the tensors that a fit needs in addition to `inputs`."""
        return {}

    def get_limits(self, instant: Instant) -> list[Tensor] | None:
        """Return the ends of the interval to which u is clipped at `instant`, if there is one."""
        return None

    def shift_initial_value(self, old: float, new: float) -> None:
        """Adjust step 0 so that the pre-activation `old` becomes `new`."""
        raise NotImplementedError

    def get_step(self, node: int) -> dict[str, Any]:
        """Return copies of the `per_step` weights at time step `node`, by path."""
        weights = self.named_weights()
        return {name: np.array(w[node]) for name, w in weights if name.startswith(self.per_step)}

    def set_step(self, node: int, values: dict[str, Any]) -> None:
        """Replace the weights at time step `node` with `values`, keyed as in `get_step`."""
        changed = {}
        for name, weight in self.named_weights():
            changed[name] = np.array(weight) if name in values else weight
            if name in values:
                changed[name][node] = values[name]
        updated = self.bind_weights(changed)
        self.assign(**{name: getattr(updated, name) for name in self.per_step})


class Units(Part):
    """Hidden units that all time steps share."""

    @property
    def width(self) -> int:
        raise NotImplementedError

    def count_multiply_adds(self, coordinates: int) -> int:
        raise NotImplementedError


class TanhUnits(Units):
    kernel: Trained
    bias: Trained

    @property
    def width(self) -> int:
        return int(self.bias.shape[0])

    def count_multiply_adds(self, coordinates: int) -> int:
        return math.prod(self.kernel.shape)

    def call(self, inputs: Inputs) -> Tensor:
        return tf.tanh(tf.nn.bias_add(inputs.features @ self.kernel, self.bias))


class LinearHeads(Body):
    """One linear output layer per step on shared units, so any time costs one evaluation."""

    per_step: ClassVar[tuple[str, ...]] = ("heads",)
    fits_curvature = True
    units: list[Units]
    # `[node, basis function, 3]`
    heads: Trained

    @property
    def width(self) -> int:
        return int(self.heads.shape[1])

    def count_multiply_adds(self, coordinates: int) -> int:
        return sum(units.count_multiply_adds(coordinates) for units in self.units)

    def call(self, inputs: Inputs, instants: list[Instant]) -> list[Tensor]:
        basis = self.build_design(inputs)["basis"]
        return [basis @ head for head in self._interpolate_heads(instants)]

    def linearise(self, inputs: Inputs, instants: list[Instant]) -> tuple[list[Tensor], PullBack]:
        """Differentiate the default units by hand, which is faster to trace than autodiff."""
        (units, *other_units) = self.units
        if other_units or not isinstance(units, TanhUnits):
            return super().linearise(inputs, instants)
        # The hidden activations are by far the widest arrays: never concatenate, split or scale
        # them.
        hidden = units.call(inputs)
        heads = [
            tf.split(head, [-1, tf.size(units.bias)]) for head in self._interpolate_heads(instants)
        ]

        def pull_back(factors: list[Tensor | None]) -> Inputs:
            tanh_derivative, terms = 1 - tf.square(hidden), []
            for factor, head in zip(factors, heads, strict=True):
                feature_head, hidden_head = (tf.gather(each, 0, axis=1) for each in head)
                via_hidden = tf.matmul(
                    tanh_derivative, units.kernel * hidden_head, transpose_b=True
                )
                term = tf.nn.bias_add(via_hidden, feature_head)
                terms.append(term if factor is None else factor * term)
            return Inputs(tf.add_n(terms), None, None, None)

        outputs = [
            inputs.features @ feature_head + hidden @ hidden_head
            for feature_head, hidden_head in heads
        ]
        return outputs, pull_back

    def build_design(self, inputs: Inputs) -> Tensors:
        """Return the regression `basis`: the features, then the hidden units."""
        return {"basis": tf.concat([inputs.features, *(u.call(inputs) for u in self.units)], 1)}

    def shift_initial_value(self, old: float, new: float) -> None:
        step = self.get_step(0)
        step["heads"][0, 0] += new - old
        self.set_step(0, step)

    def _interpolate_heads(self, instants: list[Instant]) -> list[Tensor]:
        heads = tf.gather(self.heads, instants[0].stencil)
        return [
            tf.einsum("k,kfo->fo", tf.cast(each.weights, heads.dtype), heads) for each in instants
        ]


class LimitedHeads(LinearHeads):
    """Linear heads, and at each step the range of the targets to which they were fitted.

    A fit overshoots where u is steep or training points are few, and a nonlinear F can amplify
    that from step to step. Clipping u to that range restores the maximum principle.
    """

    per_step = ("heads", "limits")
    # `[node, low or high]`. The last node has none, since u must equal g there.
    limits: Weight

    @classmethod
    def from_body(cls, body: LinearHeads) -> Self:
        limits = np.tile([-NO_LIMIT, NO_LIMIT], (len(body.heads), 1))
        return cls(dtype=body.dtype, units=body.units, heads=body.heads, limits=limits)

    def get_limits(self, instant: Instant) -> list[Tensor]:
        weights = tf.cast(instant.weights, self.limits.dtype)
        weights *= tf.cast(tf.abs(weights) > MIN_LIMIT_WEIGHT, weights.dtype)
        terms = tf.expand_dims(weights, 1) * tf.gather(self.limits, instant.stencil)
        return [tf.reduce_sum(reduce(terms, 1)) for reduce in (tf.reduce_min, tf.reduce_max)]

    def shift_initial_value(self, old: float, new: float) -> None:
        super().shift_initial_value(old, new)
        self.set_step(0, {"limits": self.get_step(0)["limits"] + (new - old)})


class NetworkPerStep(Body):
    """A frozen Keras network, with its own weights at each step."""

    per_step = ("parameters", "affine")
    is_constrained = True
    network: Traced
    # In the order of the network's inputs `layer0`, `layer1`, ...
    parameters: Trained
    # `[node, 3]`: the coefficients of the network's output, of 1 and of g in the pre-activation.
    affine: Weight

    @property
    def width(self) -> int:
        return sum(2 * int(weight.shape[-1]) for weight in (*self.parameters, self.affine))

    def call(self, inputs: Inputs, instants: list[Instant]) -> list[Tensor]:
        pre_activations = []
        for node in tf.unstack(instants[0].stencil, 2):
            step_weights = name_parameters([tf.gather(weight, node) for weight in self.parameters])
            (output,) = self.network(
                "value", x=inputs.scaled, indices=inputs.features, **step_weights
            )
            scale, shift, g_coefficient = tf.unstack(tf.gather(self.affine, node), 3)
            pre_activations.append(
                tf.math.multiply_no_nan(output, scale) + shift + g_coefficient * inputs.g
            )
        columns = tf.stack(pre_activations, 1)
        time_weights = (tf.cast(instant.weights[:, None], columns.dtype) for instant in instants)
        return [columns @ tf.pad(each, [[0, 0], [0, 2]]) for each in time_weights]

    def shift_initial_value(self, old: float, new: float) -> None:
        # Rescaling keeps any sign that the user's network enforces. A large factor would distort u.
        if old * new > 0 and 0.5 < new / old < 2:
            self.set_step(0, {"affine": self.get_step(0)["affine"] * (new / old)})

    def _cast(self, weight: Any) -> Any:
        """Keep the dtype of the user's network."""
        return weight


def name_parameters(parameters: Iterable[Any]) -> dict[str, Any]:
    """Key `parameters` by the input names of a frozen network."""
    return {f"layer{index}": weight for index, weight in enumerate(parameters)}
