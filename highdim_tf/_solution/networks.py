"""A model's time steps as Keras models."""

import base64
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, overload

import keras
import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._solution import migration
from highdim_tf._solution.storage import pack_model, unpack_model
from highdim_tf._solution.surface import Surface


@keras.saving.register_keras_serializable("highdim_tf")
class StepNetwork(keras.Model):
    """u at one time step, in the user's units: `[batch, d]` to `[batch, 1]`.

    Parameters, if the problem has any, follow x as extra columns. The layers are this model's
    own copy, so training it leaves the solution as it was.
    """

    def __init__(
        self,
        model: ValueFunction,
        mark: Callable[[Tensors, Tensor], Tensor] | None = None,
        **options: Any,
    ) -> None:
        """Build `model`, which has one step. `mark` is `Surface.mark_at_node` for that step."""
        super().__init__(**{"dtype": model.dtype} | options)
        specs = {name: tf.TensorSpec(a.shape, a.dtype) for name, a in model.arrays.items()}
        points = tf.TensorSpec(
            [None, len(model.features.centre) - (model.component is not None)], model.dtype
        )
        approximant = model.approximant

        def evaluate(weights: Tensors, x: Tensor) -> Tensor:
            results = approximant.bind(weights).evaluate_first_node(x)
            return (mark(results, x) if mark else results["u"])[:, None]

        self._evaluate = tf.function(evaluate, autograph=False).get_concrete_function(specs, points)
        model.build()
        if not self.trainable:
            model.trainable = False
        self.value_function, self.built = model, True

    def call(self, inputs: Tensor) -> Tensor:
        return self._evaluate(self.value_function.tensors, inputs)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (input_shape[0], 1)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **options: Any,
    ) -> None:
        """As `keras.Model.export`, but `input_signature` defaults to `[batch, d]`."""
        input_signature = input_signature or [self._evaluate.structured_input_signature[0][1]]
        super().export(filepath, format, verbose, input_signature, **options)

    def get_config(self) -> dict[str, Any]:
        packed = base64.b64encode(pack_model(self.value_function)).decode()
        return {"model": packed, "name": self.name, "trainable": self.trainable}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Model:
        options = dict(config)
        if "field" in options:
            # This raises on any file that `load` would reject.
            unpack_model(base64.b64decode(options["field"]), migration.LAST_VERSION)
            return migration.StepNetwork(**options)
        return cls(unpack_model(base64.b64decode(options.pop("model"))), **options)


class StepNetworks(Sequence[StepNetwork]):
    """The sequence of step networks, each built on first access."""

    def __init__(self, surface: Surface, order: slice) -> None:
        self._surface = surface
        self._nodes = range(len(surface.model.nodes))[order]
        self._built: dict[int, StepNetwork] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    @overload
    def __getitem__(self, index: int) -> StepNetwork: ...
    @overload
    def __getitem__(self, index: slice) -> list[StepNetwork]: ...
    def __getitem__(self, index: int | slice) -> StepNetwork | list[StepNetwork]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        node = self._nodes[index]
        if node not in self._built:
            step = self._surface.model.extract_step(node)
            mark = partial(self._surface.mark_at_node, node)
            self._built[node] = StepNetwork(step, mark)
        return self._built[node]

    def __repr__(self) -> str:
        return f"<{len(self)} step networks>"
