"""A Keras network as a frozen function of its weights, with its regularizers and constraints."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from highdim_tf._core.process_state import seed_keras
from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Arrays, Tensor, Tensors
from highdim_tf._fitting.trainer import Objective
from highdim_tf._model.bodies import name_parameters

# The default network's width. An iteration then costs little more than its overhead on a CPU.
UNIT_COUNT = 48


class FeatureNetwork(keras.Model):
    """The default for optimizer training: two hidden layers and a linear path on the features."""

    def __init__(self, units: int, dtype: str) -> None:
        super().__init__(dtype=dtype)
        self.hidden = [keras.layers.Dense(units, "tanh", dtype=dtype) for _ in range(2)]
        self.head = keras.layers.Dense(1, kernel_initializer="zeros", dtype=dtype)

    def call(self, inputs: Tensor) -> Tensor:
        return self.head(tf.concat([inputs, self.hidden[1](self.hidden[0](inputs))], 1))


def freeze_network(
    network: Any, state_dim: int, feature_count: int, dtype: str, seed: int
) -> tuple[Traced, Arrays]:
    """Return `network` as a pure function of its weights, and its initial weights.

    Its outputs are the `value`, any regularizers' `penalty`, and each weight that has a constraint,
    under that weight's name. `feature_count` is the number of features, which only the default
    network uses.
    """
    try:
        with seed_keras(seed):
            model = FeatureNetwork(UNIT_COUNT, dtype) if network is None else network
            if network is not None and not network.built:
                model = _clone_network(network)
            input_dim = state_dim + feature_count * (network is None)
            shape = np.shape(model(np.zeros((3, input_dim), dtype)))
    except Exception as error:
        raise ValueError(
            f"network must accept inputs of shape [batch, {state_dim}]: {error}"
        ) from error
    if shape not in ((3,), (3, 1)):
        raise ValueError(
            f"network must map [batch, {state_dim}] to [batch, 1], but 3 points gave {list(shape)}."
        )
    initial_weights = name_parameters(variable.numpy() for variable in model.trainable_variables)
    if not initial_weights:
        raise ValueError("network has no trainable weights.")
    fixed = [variable.numpy() for variable in model.non_trainable_variables]

    def apply(inputs: Tensors) -> Tensors:
        x = inputs["x"]
        if network is None:
            x = tf.concat([x / np.sqrt(state_dim), inputs["indices"]], 1)
        weights = [inputs[name] for name in initial_weights]
        constants = [tf.constant(value) for value in fixed]
        output, _, penalties = model.stateless_call(weights, constants, x, return_losses=True)
        results = {"value": tf.cast(tf.reshape(output, [-1]), dtype)}
        if penalties:
            results["penalty"] = tf.add_n([tf.cast(tf.reduce_sum(p), dtype) for p in penalties])
        for name, variable in zip(initial_weights, model.trainable_variables, strict=True):
            if variable.constraint is not None:
                results[name] = variable.constraint(inputs[name])
        return results

    specs = {
        name: tf.TensorSpec(value.shape, value.dtype) for name, value in initial_weights.items()
    }
    specs["x"] = tf.TensorSpec([None, state_dim], dtype)
    if network is None:
        specs["indices"] = tf.TensorSpec([None, feature_count], dtype)
    return Traced.from_function(apply, specs), initial_weights


def _clone_network(network: keras.Model) -> keras.Model:
    try:
        return keras.models.clone_model(network)
    except TypeError, ValueError, NotImplementedError:
        # Keras cannot clone every layer. The original is then built, and not otherwise modified.
        return network


def build_objective(network: Traced) -> Objective:
    """Return the objective that fits a frozen `network` to the data column `target`."""
    penalised = [name for name in network.outputs if name == "penalty"]
    constrained = [name for name in network.outputs if name in network.inputs]

    def compute_residual(weights: Tensors, batch: Tensors) -> tuple[Tensor, Tensor | None]:
        value, *penalty = network("value", *penalised, **weights, **batch)
        return value - batch["target"], penalty[0] if penalty else None

    def constrain(weights: Tensors) -> Tensors:
        values = network(*constrained, **weights) if constrained else []
        return dict(zip(constrained, values, strict=True))

    return Objective(compute_residual, constrain)
