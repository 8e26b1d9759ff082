"""A model's architecture without its weights: the key under which kernels are traced."""

from collections import defaultdict
from typing import Any

from highdim_tf._core.traced import compute_digest
from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._model.part import Part


class Approximant:
    """Evaluates a model's layers on weights that a kernel receives as arguments."""

    def __init__(self, model: Part) -> None:
        self.layers: Any = model.bind_weights(defaultdict(type(None)))
        description, self.graphs = model.describe()
        self.fingerprint = compute_digest(
            description, *(g.fingerprint for g in self.graphs.values())
        )

    def bind(self, weights: Tensors) -> Any:
        """Return the `ValueFunction` bound to `weights`, for use in graph code."""
        return self.layers.bind_weights(weights)

    def evaluate(
        self, weights: Tensors, x: Tensor, when: Tensor, gradient: bool = False
    ) -> Tensors:
        """Return the outputs of `ValueFunction.call` for `weights`."""
        results: Tensors = self.bind(weights).call(x, when, gradient)
        return results
