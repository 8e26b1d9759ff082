"""The Keras optimizer loop: a compiled run of mini-batch steps on any number of replicas."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import CosineDecay, LearningRateSchedule

from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.replicas import Replicas, Shards

# Iterations between deadline checks.
ITERATIONS_PER_CALL = 250
# The fraction of the iterations that are warm-up, and the final learning rate relative to the peak.
WARM_UP_FRACTION, FINAL_RATE = 0.05, 0.01


@dataclass(frozen=True)
class Objective:
    # From the weights and a batch: each row's residual, and any penalty to add to the loss.
    residual: Callable[[Tensors, Tensors], tuple[Tensor, Tensor | None]]
    # Projects the weights that have constraints onto them.
    constrain: Callable[[Tensors], Tensors] = lambda weights: {}


class Trainer:
    """Minimises the mean squared residual, weighted by the column `weight`, plus the penalty.

    Each replica keeps its rows in variables on its own device, gets the weights as plain tensors
    and returns gradients. The update happens once, outside the replicas, which keeps the whole loop
    in one graph under every strategy.
    """

    def __init__(
        self,
        replicas: Replicas,
        optimizer: keras.optimizers.Optimizer,
        schedules: Sequence[LearningRateSchedule],
        objective: Objective,
        weights: Arrays,
        data: dict[str, Shards],
    ) -> None:
        """Without `schedules` the optimizer keeps its own rate. `data` gives only the columns."""
        self.replicas, self.schedules, self.objective = replicas, schedules, objective
        # A strategy's scope belongs to its thread, and these variables must stay outside it.
        with ThreadPoolExecutor(1) as outside:
            outside.submit(self._build, optimizer, weights, data).result()

    def _build(self, optimizer: Any, weights: Arrays, data: dict[str, Shards]) -> None:
        config = optimizer.get_config() | ({"learning_rate": 0.0} if self.schedules else {})
        self.optimizer = type(optimizer).from_config(config)
        self.variables = {
            name: keras.Variable(value, dtype=value.dtype.name, name=name)
            for name, value in weights.items()
        }
        self.optimizer.build(list(self.variables.values()))
        self.fresh_state = [variable.numpy() for variable in self.optimizer.variables]

        def store(part: Tensor) -> tf.Variable:
            return tf.Variable(part[:0], trainable=False, shape=[None, *part.shape[1:]])

        local = self.replicas.local_count
        self.data = {
            name: self.replicas.map_shards(store, rows[:local]) for name, rows in data.items()
        }
        integer_spec = tf.TensorSpec([], tf.int32)
        self.loop = tf.function(self._loop, autograph=False).get_concrete_function(
            tf.TensorSpec([local, 2], tf.int32), *[integer_spec] * 5, tf.TensorSpec([], tf.float64)
        )

    def restart(self, weights: Arrays) -> None:
        for name, variable in self.variables.items():
            variable.assign(weights[name])
        for variable, value in zip(self.optimizer.variables, self.fresh_state, strict=True):
            variable.assign(value)

    @property
    def weights(self) -> Arrays:
        return {name: variable.numpy() for name, variable in self.variables.items()}

    def train(
        self,
        job: Job,
        data: dict[str, Shards],
        iterations: range,
        batch_size: int,
        rng: np.random.Generator,
        target_loss: float = 0,
        schedule: int = 0,
    ) -> Array:
        """Run `iterations` of `schedule`, or down to `target_loss`, and return the losses."""
        local = self.replicas.local_count
        for name, shards in data.items():
            replica_shards = [shards[replica::local] for replica in range(local)]
            self.replicas.map_shards(
                lambda to, each: to.assign(tf.concat(each, 0)), self.data[name], replica_shards
            )
        stored_rows = data["weight"].size // local
        batch_rows = -(-batch_size // self.replicas.strategy.num_replicas_in_sync)
        parameter_count = sum(np.prod(variable.shape) for variable in self.variables.values())
        history: list[Array] = []
        for first in iterations[::ITERATIONS_PER_CALL]:
            job.check_deadline()
            is_late = job.is_out_of_time
            if is_late and history:
                break
            seeds = rng.integers(2**31, size=(local, 2), dtype=np.int32)
            count = min(
                ITERATIONS_PER_CALL // 10 if is_late else ITERATIONS_PER_CALL,
                iterations.stop - first,
            )
            numbers = map(np.int32, (schedule, first, count, batch_rows, stored_rows))
            arguments = map(tf.convert_to_tensor, (seeds, *numbers, np.float64(target_loss)))
            history.append(self.loop(*arguments).numpy())
            completed_count = len(history[-1])
            job.engine.cost.add(
                calls=completed_count * local,
                products=4 * completed_count * parameter_count * batch_rows * local,
            )
            if not history[-1][-1] >= target_loss:
                break
        return np.concatenate([np.zeros(0), *history])

    def _loop(
        self,
        seeds: Tensor,
        schedule: Tensor,
        first: Tensor,
        count: Tensor,
        rows: Tensor,
        stored: Tensor,
        target_loss: Tensor,
    ) -> Tensor:
        strategy = self.replicas.strategy

        def sample_batch(replica: int, iteration: Tensor) -> Tensors:
            with tf.device(self.replicas.devices[replica]):
                seed = seeds[replica] + tf.stack([0, iteration])
                indices = tf.random.stateless_uniform([rows], seed, 0, stored, tf.int32)
                return {
                    name: tf.gather(column[replica], indices) for name, column in self.data.items()
                }

        def compute_gradients(batch: Tensors, weights: Tensors) -> list[Tensor]:
            weights = {name: tf.identity(value) for name, value in weights.items()}
            residual, penalty = self.objective.residual(weights, batch)
            replica_weight = 1 / strategy.num_replicas_in_sync
            loss = replica_weight * tf.reduce_mean(batch["weight"] * tf.square(residual))
            penalised_loss = loss if penalty is None else loss + replica_weight * penalty
            gradients = tf.gradients(
                penalised_loss, list(weights.values()), unconnected_gradients="zero"
            )
            return [tf.cast(loss, tf.float64), *map(tf.convert_to_tensor, gradients)]

        def train_step(iteration: Tensor, _: Tensor, losses: Any) -> tuple[Tensor, Tensor, Any]:
            batches = [
                sample_batch(replica, iteration) for replica in range(self.replicas.local_count)
            ]
            batch = {
                k: self.replicas.distribute([replica_batch[k] for replica_batch in batches])
                for k in self.data
            }
            per_replica = strategy.run(compute_gradients, args=(batch, self._get_weights()))
            loss, *gradients = (strategy.reduce("sum", part, axis=None) for part in per_replica)
            if self.schedules:
                rates = [partial(each, first + iteration) for each in self.schedules]
                self.optimizer.learning_rate = tf.switch_case(schedule, rates)
            self.optimizer.apply(gradients, list(self.variables.values()))
            for name, value in self.objective.constrain(self._get_weights()).items():
                self.variables[name].assign(value)
            return iteration + 1, tf.ensure_shape(loss, []), losses.write(iteration, loss)

        start = (
            0,
            tf.constant(np.inf, tf.float64),
            tf.TensorArray(tf.float64, count, element_shape=[]),
        )
        completed_count, _, losses = tf.while_loop(
            lambda i, loss, _: (i < count) & (loss >= target_loss),
            train_step,
            start,
            parallel_iterations=1,
        )
        return losses.stack()[:completed_count]

    def _get_weights(self) -> Tensors:
        return {name: tf.convert_to_tensor(each.value) for name, each in self.variables.items()}


def create_cosine_decay(peak: float, iterations: int) -> LearningRateSchedule:
    warm = int(WARM_UP_FRACTION * iterations)
    return CosineDecay(
        peak / (warm + 1), iterations - warm, FINAL_RATE, warmup_target=peak, warmup_steps=warm
    )
