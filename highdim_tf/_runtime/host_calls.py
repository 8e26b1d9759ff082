"""Call Python code that itself runs TensorFlow functions, eagerly or from a graph."""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor

# Calls run one at a time, so they may share state.
_lock = threading.RLock()


def call_on_host(
    function: Callable[..., Array], inputs: Sequence[Tensor], variables: Sequence[tf.Variable]
) -> Tensor:
    """Return `function` of the values of `inputs`, in float64 and without a gradient.

    In a graph, the call keeps its order relative to assignments to `variables`, which it may read.

    `tf.numpy_function` alone would hold a thread of the inter-op pool while `function` waits for
    that pool, which deadlocks if it is small. So the graph starts a Python thread, and waits on a
    queue, which holds no thread.
    """

    def run(*arrays: Array) -> Array:
        with _lock:
            return np.asarray(function(*arrays), np.float64)

    def submit(*arrays: Array) -> Future[Array]:
        # A new thread is also outside the caller's gradient tape and strategy scope.
        executor = ThreadPoolExecutor(1)
        future = executor.submit(run, *map(np.array, arrays))
        executor.shutdown(wait=False)
        return future

    if tf.executing_eagerly():
        return tf.constant(submit(*inputs).result())
    with tf.init_scope():
        finished = tf.queue.FIFOQueue(-1, tf.bool, [])
    futures: dict[int, Future[Array]] = {}
    call_ids = itertools.count()

    def start(*arrays: Array) -> Array:
        call_id = next(call_ids)
        futures[call_id] = submit(*arrays)
        futures[call_id].add_done_callback(lambda _: finished.enqueue(True))
        return np.array(call_id, np.int64)

    def get_result(call_id: Array, _: Array) -> Array:
        return futures.pop(int(call_id)).result()

    with tf.control_dependencies([each.read_value() for each in variables]):
        call_id = tf.numpy_function(start, list(map(tf.stop_gradient, inputs)), tf.int64)
    with tf.control_dependencies([call_id]):
        result = tf.numpy_function(get_result, [call_id, finished.dequeue()], tf.float64)
    with tf.control_dependencies([result]):
        reads = [each.read_value() for each in variables]
    with tf.control_dependencies(reads):
        return tf.stop_gradient(result)
