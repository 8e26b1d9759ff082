"""Model-free paths that serve several points, which differ only in parameters that g alone reads.

A book of strikes then costs one simulation, and one evaluation of g per strike.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation.model_free import supports_model_free
from highdim_tf._simulation.engine import SHARD_ELEMENTS, Engine
from highdim_tf._simulation.replicas import Shards, split_into_shards

# Sharing must divide the number of simulated points by at least this.
MIN_POINTS_PER_PATH = 2


@dataclass(frozen=True)
class SharedPaths:
    # The indices of the points that are simulated, and for each point, its index among those.
    simulated: Array
    source_indices: Array

    @classmethod
    def from_points(cls, equation: Equation, points: Array) -> Self | None:
        """Group `points` by the coordinates that affect their paths; None if too few agree."""
        if not supports_model_free(equation) or equation.coupling or equation.policy:
            return None
        bound = equation.binder.bound
        names = {name for label in bound.keys() - {"g"} for name in bound[label].names}
        affects_paths = [True] * equation.dim + [name in names for name in equation.parameters]
        _, simulated, source_indices = np.unique(
            points[:, affects_paths], return_index=True, return_inverse=True, axis=0
        )
        if all(affects_paths) or len(points) < MIN_POINTS_PER_PATH * len(simulated):
            return None
        return cls(simulated.astype(np.int32), source_indices.reshape(-1).astype(np.int32))

    def average_payoffs(
        self, engine: Engine, points: Array, paths: dict[str, Shards], u: Array, t: Array
    ) -> Array:
        """Return the mean payoff `[group, point]`.

        `paths` are the outputs of `simulate_payoffs`, which end at the time `t`. `u` holds their
        samples, `[group, repeat, simulated point]`.
        """
        equation, (group_count, repeats, _) = engine.equation, u.shape
        row_count = group_count * repeats * len(points)
        requested = max(row_count * equation.state_dim / SHARD_ELEMENTS, 1)
        shard_count = math.gcd(group_count, 2 ** math.ceil(math.log2(requested)))
        engine.count_functions(row_count, "g")
        engine.cost.add(elements=row_count * equation.state_dim)
        changes = engine.run(
            _average_payoff_changes,
            x=split_into_shards(paths["x"].numpy(), shard_count, engine.dtype),
            discount=split_into_shards(
                paths["discount"].numpy().reshape(u.shape), shard_count, engine.dtype
            ),
            parameters=points[:, equation.dim :].astype(engine.dtype),
            indices={"simulated": self.simulated, "sources": self.source_indices},
            t=t,
        )["change"]
        return np.asarray(u.mean(1)[:, self.source_indices] + changes.values())


def _average_payoff_changes(
    equation: Equation, x: Tensor, discount: Tensor, parameters: Tensor, indices: Tensors, t: Tensor
) -> Tensors:
    """Return the mean discounted g of each point less that of its simulated one."""
    shape, sources = tf.shape(discount), indices["sources"]
    if equation.dirichlet:
        discount *= tf.reshape(tf.cast(equation.dirichlet.contains(t, x), x.dtype), shape)

    def expand(rows: Tensor) -> Tensor:
        """Map `[path, ...]` to `[point, group * repeat, ...]`, which copies contiguous blocks."""
        by_point = tf.reshape(rows, [-1, shape[2], rows.shape[-1]])
        return tf.gather(tf.transpose(by_point, [1, 0, 2]), sources)

    ends = expand(x[:, : equation.dim])
    values = tf.tile(parameters[:, None], [1, tf.shape(ends)[1], 1])
    states = tf.reshape(tf.concat([ends, values], 2), [-1, equation.state_dim])
    g = tf.reshape(equation.g.traced("value", x=states)[0], [-1, shape[0] * shape[1]])
    change = g - tf.gather(g, tf.gather(indices["simulated"], sources))
    change = tf.math.multiply_no_nan(change, expand(tf.reshape(discount, [-1, 1]))[..., 0])
    return {"change": tf.transpose(tf.reduce_mean(tf.reshape(change, [-1, shape[0], shape[1]]), 2))}
