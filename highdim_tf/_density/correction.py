"""A network for the log ratio of a density to its product fit, by noise-contrastive training."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import keras
import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor

WIDTH, BATCH_SIZE, STEP_COUNT, LEARNING_RATE = 48, 512, 3000, 1e-2
# Inputs are standardised, and held within this bound so that the tails stay those of the product.
INPUT_LIMIT = 6.0


def evaluate_correction(layers: Sequence[Tensor], y: Tensor) -> Tensor:
    """Return the log ratio at `y`. Each layer is a kernel whose last row is the bias."""
    hidden = tf.clip_by_value(y, -INPUT_LIMIT, INPUT_LIMIT)
    for layer in layers[:-1]:
        hidden = tf.matmul(hidden, layer[:-1]) + layer[-1]
        hidden *= tf.sigmoid(hidden)
    return (tf.matmul(hidden, layers[-1][:-1]) + layers[-1][-1])[:, 0]


def fit_correction(
    y: Array, weights: Array, draw: Callable[[int], Array], rng: np.random.Generator
) -> list[list[Array]]:
    """Return the layers halfway through training and at its end.

    The network classifies the weighted rows `y` against `draw(count)` from the product.
    """
    sizes = y.shape[1], WIDTH, WIDTH, WIDTH, 1
    layers = [
        tf.Variable(rng.normal(0, rows**-0.5 * (columns > 1), (rows + 1, columns)), dtype="float32")
        for rows, columns in pairwise(sizes)
    ]
    optimizer = keras.optimizers.Adam(
        keras.optimizers.schedules.CosineDecay(LEARNING_RATE, STEP_COUNT)
    )
    optimizer.build(layers)

    @tf.function(autograph=False, jit_compile=True)
    def train(batches: Tensor) -> None:
        def take_step(index: Tensor) -> tuple[Tensor]:
            with tf.GradientTape() as tape:
                logits = evaluate_correction(layers, batches[index])
                loss = tf.reduce_mean(tf.nn.softplus(_get_signs() * logits))
            optimizer.apply(tape.gradient(loss, layers), layers)
            return (index + 1,)

        tf.while_loop(lambda index: index < batches.shape[0], take_step, (0,))

    results, shape = [], (STEP_COUNT // 10, BATCH_SIZE, y.shape[1])
    for _ in range(2):
        for _ in range(5):
            data = y[rng.choice(len(y), shape[:2], p=weights)]
            train(np.hstack([data, draw(shape[0] * shape[1]).reshape(shape)]).astype(np.float32))
        results.append([layer.numpy().astype(np.float64) for layer in layers])
    return results


@cache
def _get_signs() -> Array:
    return np.repeat(np.array([-1, 1], np.float32), BATCH_SIZE)
