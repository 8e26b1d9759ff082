"""Run compiled functions on batches that are sharded over the replicas of a strategy.

Each shard stays on its replica's device. Only sums and small matrices reach the host.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core import archive
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors


class Shards(tuple[Any, ...]):
    """This worker's rows of a batch, as equal shards assigned round-robin to its replicas."""

    def numpy(self) -> Array:
        return np.concatenate([np.asarray(shard) for shard in self])

    def values(self) -> Array:
        """Return all rows as one float64 host array."""
        return self.numpy().astype(np.float64)

    @property
    def size(self) -> int:
        return sum(shard.shape[0] for shard in self)

    def shard_like(self, array: Array, dtype: Any) -> Shards:
        """Split `array` into as many shards as this batch has."""
        return split_into_shards(array, len(self), dtype)

    def draw_seeds(self, rng: np.random.Generator) -> Shards:
        """Draw an independent stateless seed for each shard."""
        return Shards(rng.integers(2**31, size=(len(self), 2), dtype=np.int32))


def split_into_shards(array: Array, parts: int, dtype: Any) -> Shards:
    return Shards(np.asarray(array, dtype).reshape(parts, -1, *array.shape[1:]))


class Replicas:
    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        ids = strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(context.replica_id_in_sync_group)
        )
        local_ids = [int(index) for index in strategy.experimental_local_results(ids)]
        self.local_count = len(local_ids)
        self.worker_count = strategy.num_replicas_in_sync // self.local_count
        self.worker_index = local_ids[0] // self.local_count
        # The default strategy leaves the choice of device to TensorFlow.
        is_default = strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy()
        self.devices = ("",) if is_default else strategy.extended.worker_devices
        self._threads = ThreadPoolExecutor(self.local_count)
        self._copies: dict[int, list[Tensor]] = {}

    def map_shards(self, function: Callable[..., Any], *batches: Iterable[Any]) -> Shards:
        """Map `function` over the shards of `batches`, on their devices in parallel."""
        shards = list(zip(*batches, strict=True))

        def run_on_device(replica: int) -> list[Any]:
            with tf.device(self.devices[replica]):
                return [function(*shard) for shard in shards[replica :: self.local_count]]

        results = list(
            (self._threads.map if self.local_count > 1 else map)(
                run_on_device, range(self.local_count)
            )
        )
        return Shards(result for group in zip(*results, strict=True) for result in group)

    def run(self, function: Callable[..., Tensors], arguments: dict[str, Any]) -> dict[str, Shards]:
        """Call `function` per shard. Only `Shards` arguments are split, also inside dicts."""
        nested = (
            value.values() if isinstance(value, dict) else [value] for value in arguments.values()
        )
        shard_count = next(
            len(value) for values in nested for value in values if isinstance(value, Shards)
        )

        def select_shard(value: Any, shard_index: int) -> Any:
            if isinstance(value, dict):
                return {name: select_shard(entry, shard_index) for name, entry in value.items()}
            if isinstance(value, Shards):
                return value[shard_index]
            is_copied = self.local_count > 1 and isinstance(value, tf.Tensor)
            return self.mirror_tensor(value)[shard_index % self.local_count] if is_copied else value

        shard_outputs = self.map_shards(
            lambda given: function(**given),
            [select_shard(arguments, n) for n in range(shard_count)],
        )
        return {
            name: Shards(results[name] for results in shard_outputs) for name in shard_outputs[0]
        }

    def mirror_tensor(self, tensor: Tensor) -> Sequence[Tensor]:
        """Return a copy of `tensor` on each device, cached for the tensor's lifetime."""

        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = list(
                self.map_shards(tf.identity, [tensor] * self.local_count)
            )
            weakref.finalize(tensor, self._copies.pop, id(tensor))
        return self._copies[id(tensor)]

    def sum_shards(self, parts: Shards) -> Array:
        """Return the sum, over all workers, of one small array per shard."""
        return self.sum_workers(sum(np.asarray(shard, np.float64) for shard in parts))

    def distribute(self, values: Any) -> Any:
        """Return a distributed value with one of `values` on each local replica."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: values[context.replica_id_in_sync_group % self.local_count]
        )

    def sum_workers(self, array: Any) -> Array:
        """Return the sum of a host array over all workers."""
        array = np.asarray(array, np.float64)
        if self.worker_count == 1:
            return array
        summands = [
            tf.constant(array if i == 0 else np.zeros_like(array)) for i in range(self.local_count)
        ]
        return np.asarray(self.strategy.reduce("sum", self.distribute(summands), axis=None))

    def average_workers(self, array: Any) -> Array:
        """Return the mean of a host array over all workers."""
        return self.sum_workers(array) / self.worker_count

    def broadcast(self, arrays: Arrays, sender: int = 0) -> Arrays:
        """Broadcast the `arrays` of worker `sender`, including their names and shapes."""
        if self.worker_count == 1:
            return arrays
        sent = np.frombuffer(archive.pack_arrays(arrays), np.uint8)
        length = int(self.sum_workers(sent.size * (self.worker_index == sender)))
        received = self.sum_workers(sent if self.worker_index == sender else np.zeros(length))
        return archive.unpack_arrays(received.astype(np.uint8).tobytes())
