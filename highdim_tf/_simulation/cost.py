"""Count a solve's work. Decisions use this count and not the clock, so a seed fixes the result.

The unit is one second on two idle CPU cores.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from highdim_tf._core.calls import get_function_graph
from highdim_tf._core.traced import PYTHON_OPS, Traced

# The overhead of calling a compiled function, and of each operation in it.
CALL_COST, OPERATION_COST = 1.2e-4, 2e-6
# The cost of a stored array element, a random number, and a multiply-add in a matrix product.
ELEMENT_COST, DRAW_COST, PRODUCT_COST = 2e-9, 5e-9, 1.2e-11
# The cost per element in a user's function, where many operations run in place.
USER_ELEMENT_COST = 5e-10
# Multiples of `USER_ELEMENT_COST` for expensive operations, by a regular expression for their type.
SLOW_OPERATIONS = {
    r"^(Sin|Cos|Tan|Exp|Log|Pow|Erf|A(sin|cos|tan)|Soft|Sigmoid)": 3,
    r"TopK|Bound$|Random|Ndtri|Cholesky|Solve": 25,
    r"[gG]amma|Bessel|Beta|Zeta|Poisson|Eig|Svd": 150,
}
# Loops and Python callbacks have an unknown length, so they count as this many passes over at least
# this many elements per point.
HIDDEN_PASSES, HIDDEN_WIDTH = 50, 16
# The cost of float64 arrays relative to float32.
FLOAT64_FACTOR = 1.6
# The relative cost under XLA of long chains of arithmetic on narrow arrays.
XLA_FACTOR = 0.2
_FREE_OPS = frozenset(
    {"Const", "Identity", "Placeholder", "Reshape", "ExpandDims", "Squeeze", "Shape"}
)
_LOOP_OPS = frozenset({"While", "StatelessWhile"})


class Cost:
    """The work counter of one worker. Work is divided by its number of `devices`."""

    def __init__(self, devices: int, dtype: str) -> None:
        self.precision = FLOAT64_FACTOR if dtype == "float64" else 1
        self.devices, self.total = devices, 0.0

    def add(
        self,
        seconds: float = 0,
        *,
        calls: float = 0,
        operations: float = 0,
        elements: float = 0,
        draws: float = 0,
        products: float = 0,
    ) -> None:
        seconds += ELEMENT_COST * elements + DRAW_COST * draws + PRODUCT_COST * products
        self.total += (
            self.precision * seconds + CALL_COST * calls + OPERATION_COST * operations
        ) / self.devices

    def count_as_fused(self, since: float) -> None:
        """Discount the work since the total was `since`, because it ran under XLA."""
        self.total -= (1 - XLA_FACTOR) * (self.total - since)

    def set_total(self, total: float) -> None:
        """Continue from a `total` that a checkpoint recorded, or that the workers agreed on."""
        self.total = total


def estimate_point_cost(function: Traced, state_dim: int) -> float:
    """Estimate the cost of a user's function and its derivatives from the shapes in its graph."""

    def count_entries(tensor: Any) -> float:
        """Return the elements per point. Dynamic axes after the batch axis count as `state_dim`."""
        shape = tensor.shape.as_list() if tensor.shape.rank is not None else [None, None]
        if None not in shape:
            return 0
        if len(shape) > 3 and shape.count(None) > 2:
            # Pairs of points: shape inference has lost the broadcast axes of length 1.
            return math.prod(length or 1 for length in shape)
        return math.prod(state_dim if length is None else length for length in shape) / state_dim

    seconds = 0.0
    for operation in _iterate_operations(function.origin.graph):
        if operation.type in _FREE_OPS or not operation.outputs:
            continue
        element_count = max(map(count_entries, (*operation.inputs, *operation.outputs)))
        if operation.type in _LOOP_OPS | PYTHON_OPS:
            element_count = HIDDEN_PASSES * max(state_dim, HIDDEN_WIDTH)
        elif "MatMul" in operation.type:
            inner_dim = operation.inputs[0].shape[-1] if operation.inputs[0].shape.rank else None
            seconds += (
                2 * PRODUCT_COST * count_entries(operation.outputs[0]) * (inner_dim or state_dim)
            )
        factors = (
            factor
            for pattern, factor in SLOW_OPERATIONS.items()
            if re.search(pattern, operation.type)
        )
        seconds += USER_ELEMENT_COST * element_count * max(factors, default=1)
    return seconds


def _iterate_operations(graph: Any) -> Iterator[Any]:
    """Yield the operations of `graph` and of the functions that it calls."""
    for operation in graph.get_operations():
        yield operation
        if operation.type.endswith("PartitionedCall"):
            yield from _iterate_operations(get_function_graph(graph, operation.get_attr("f").name))
