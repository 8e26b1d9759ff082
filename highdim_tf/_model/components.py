"""The body of a system's model: shared hidden units, and an output layer per component."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Tensor
from highdim_tf._model.bodies import LinearHeads, PullBack, TanhUnits
from highdim_tf._model.features import Features, Inputs
from highdim_tf._model.part import Weight
from highdim_tf._model.time_basis import Instant


class ComponentHeads(LinearHeads):
    """Selects a component by the last coordinate. `heads` is `[node, basis, 3 * component]`."""

    # Each component's value of the last coordinate, standardised.
    marks: Weight
    # The index of the component whose value is being estimated.
    own: Weight

    @classmethod
    def from_body(cls, body: LinearHeads, features: Features, count: int) -> Self:
        """Return a body with the units of `body` and `count` copies of its heads."""
        marks = (np.arange(count) - features.centre[-1]) * features.inverse_scale[-1]
        heads = np.tile(body.heads, count)
        return cls(dtype=body.dtype, units=body.units, heads=heads, marks=marks, own=np.int32(0))

    def call(self, inputs: Inputs, instants: list[Instant]) -> list[Tensor]:
        return self.linearise(inputs, instants)[0]

    def linearise(self, inputs: Inputs, instants: list[Instant]) -> tuple[list[Tensor], PullBack]:
        (units,) = self.units
        assert isinstance(units, TanhUnits)
        hidden, heads = units.call(inputs), self._interpolate_heads(instants)
        basis, count = tf.concat([inputs.features, hidden], 1), tf.size(self.marks)
        index = tf.argmin(tf.abs(inputs.scaled[:, -1:] - self.marks), 1)
        component_mask = tf.one_hot(index, count, dtype=basis.dtype)

        def select_component(columns: Tensor) -> Tensor:
            by_component = tf.reshape(columns, [-1, count, 3])
            return tf.reduce_sum(by_component * tf.expand_dims(component_mask, 2), 1)

        def pull_back(factors: list[Tensor | None]) -> Inputs:
            rows = (tf.matmul(component_mask, head[:, ::3], transpose_b=True) for head in heads)
            terms = [r if f is None else f * r for f, r in zip(factors, rows, strict=True)]
            direct, by_hidden = tf.split(sum(terms[1:], terms[0]), [-1, tf.size(units.bias)], -1)
            via_hidden = tf.matmul(
                by_hidden * (1 - tf.square(hidden)), units.kernel, transpose_b=True
            )
            return Inputs(direct + via_hidden, None, None)

        return [select_component(basis @ head) for head in heads], pull_back

    def shift_initial_value(self, old: float, new: float) -> None:
        step = self.get_step(0)
        step["heads"][0, 3 * int(self.own)] += new - old
        self.set_step(0, step)


@dataclass
class ComponentHeadView:
    """A view of one component's heads with the `get_step` and `set_step` of a `Body`."""

    body: ComponentHeads
    index: int

    def get_step(self, node: int) -> dict[str, Any]:
        return {"heads": self.body.get_step(node)["heads"][:, self._columns]}

    def set_step(self, node: int, values: dict[str, Any]) -> None:
        step = self.body.get_step(node)
        step["heads"][:, self._columns] = values["heads"]
        self.body.set_step(node, step)

    @property
    def _columns(self) -> slice:
        return slice(3 * self.index, 3 * self.index + 3)
