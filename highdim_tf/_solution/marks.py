"""Tag each evaluation of a solution in a graph, so that a problem that calls it can be checked."""

from typing import Any

import tensorflow as tf

from highdim_tf._core.types import Tensor

MARK_NAME = "solution_read"


def mark_evaluation(value: Tensor, covered: Tensor, state: Tensor, t: Tensor, dim: int) -> Tensor:
    """Return `value` through an identity node that also receives the evaluation point.

    A node that `value` does not depend on would be pruned when the graph is frozen.
    """
    location = [tf.stop_gradient(state), tf.stop_gradient(t), tf.constant(dim)]
    return tf.identity_n([value, covered, *location], name=MARK_NAME)[0]


def is_mark(node: Any) -> bool:
    return bool(node.op == "IdentityN" and MARK_NAME in node.name)
