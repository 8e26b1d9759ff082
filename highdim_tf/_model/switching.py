"""Optimal switching: an obstacle that depends on the other components of a system."""

from typing import Any

import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.components import (
    NO_OBSTACLE,
    get_component_index,
    get_slot_roles,
    with_component,
)
from highdim_tf._model.obstacle import Obstacle


class Switching(Obstacle):
    """An obstacle whose `reward` takes the value of component k in slot k."""

    components: int

    def evaluate_model(self, model: Any, x: Tensor, when: Tensor, gradient: bool) -> Tensors:
        """Return the outputs of `ValueFunction.call`, given a `model` without an obstacle.

        `transfer[row, k]` is the reward's derivative in component k's continuation value.
        """
        s, lookup, t = tf.unstack(when, 3)
        results: Tensors = model.call(x, when, gradient)
        date_weight = lookup <= s
        if not self.is_american:
            row, now = model.time_basis.call(s, lookup)
            date, t = model.time_basis.get_next_date(row, now)
            date_weight = tf.reduce_sum(now.weights * date.weights)
            when = tf.stack([date.s, lookup, t])
        continuation, reward = self._compare_switches(model, x, when, gradient)
        margin = self.call(continuation[:, 0], reward[:, 0])
        stopped = tf.cast(date_weight, x.dtype) * tf.cast(margin < 0, x.dtype)
        gain = tf.math.multiply_no_nan(reward - continuation, tf.expand_dims(stopped, 1))
        results["u"] += gain[:, 0]
        if gradient:
            results["gradient"] += gain[:, 1 + self.components :]
        results |= {"margin": margin, "reward": reward[:, 0], "continuation": continuation[:, 0]}
        return results | {"transfer": reward[:, 1 : 1 + self.components]}

    def _compare_switches(
        self, model: Any, x: Tensor, when: Tensor, gradient: bool
    ) -> list[Tensor]:
        """Return each row's continuation value and reward, under the best chain of switches.

        A row of each holds the value, its derivatives in all continuation values, and its gradient.
        """
        count, row_count = self.components, tf.shape(x)[0]
        index = tf.repeat(tf.range(count), row_count)
        states = tf.ensure_shape(with_component(tf.tile(x, [count, 1]), index), [None, x.shape[1]])
        outputs = model.call(states, when, gradient)
        component_mask = tf.one_hot(index, count, dtype=x.dtype)
        continuation = tf.concat(
            [outputs["u"][:, None], component_mask, *[outputs.get("gradient")] * gradient], 1
        )
        column_count = 1 + count + gradient * x.shape[1]
        inputs = {"t": tf.cast(when[2], x.dtype), "x": states}
        roles = {
            k: role for k in range(count) if (role := get_slot_roles(k)[0]) in self.reward.inputs
        }
        # In the first iteration a switch gains nothing, so only the plain rewards count.
        best = tf.zeros_like(continuation) + NO_OBSTACLE * tf.one_hot(
            0, column_count, dtype=x.dtype
        )
        for _ in range(count):
            by_component = tf.reshape(best, [count, -1, column_count])
            others = {role: tf.tile(by_component[k], [count, 1]) for k, role in roles.items()}
            reward = self._evaluate_reward(inputs, others, gradient)
            is_better = self.call(continuation[:, :1], reward[:, :1]) < 0
            best = tf.where(is_better, reward, continuation)
        row_indices = get_component_index(x, count) * row_count + tf.range(row_count)
        return [
            tf.ensure_shape(tf.gather(each, row_indices), [None, column_count])
            for each in (continuation, reward)
        ]

    def _evaluate_reward(self, given: Tensors, others: Tensors, gradient: bool) -> Tensor:
        """Return the reward and its derivatives, laid out as in `_compare_switches`."""
        names, values = list(self.reward.outputs), {k: v[:, 0] for k, v in others.items()}
        outputs = dict(zip(names, self.reward(*names, **given, **values), strict=True))
        derivatives = tf.add_n(
            [outputs[f"d_{role}"][:, None] * v[:, 1:] for role, v in others.items()]
        )
        if gradient and "d_x" in outputs:
            derivatives += tf.pad(outputs["d_x"], [[0, 0], [self.components, 0]])
        return tf.concat([outputs["value"][:, None], derivatives], 1)
