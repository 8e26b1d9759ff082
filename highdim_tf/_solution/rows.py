"""Apply a function of one time and many points to a batch with one time per row."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from highdim_tf._core.traced import iterate_nodes
from highdim_tf._core.types import Tensor, Tensors

Evaluator = Callable[[Tensor, Tensor], Tensors]
# One call costs about as much as this many rows of a vectorised block.
ROWS_PER_CALL = 64
# tf.vectorized_map fails on these in a frozen graph, with pages of log output.
CONTROL_FLOW = ("If", "Case", "While")
# An export splits a batch into blocks of this many rows, or into this many larger blocks.
BLOCK_ROWS, MAX_BLOCKS = 256, 64


def evaluate_at_row_times(
    evaluate: Evaluator, t: Tensor, state: Tensor, block_size: int, group_rows: bool = True
) -> Tensors:
    """Return `evaluate(time, points)` for `t` of shape `[batch]`, as graph code.

    With `group_rows`, rows with equal times share a call. If most times are distinct, `evaluate` is
    vectorised over the time, in blocks of at most `block_size` rows.
    """
    points = tf.TensorSpec([None, state.shape[1]], state.dtype)
    traced = _trace(evaluate, tf.TensorSpec([], t.dtype), points)
    outputs = traced.structured_outputs
    vectorised = _vectorise(traced, evaluate, t.dtype, points)
    if not group_rows:
        if vectorised is None:
            vectorised, block_size = lambda t, state: traced(t[0], state), 1
        boundaries = tf.concat([tf.range(0, tf.size(t), block_size), [tf.size(t)]], 0)
        return _evaluate_in_chunks(vectorised, t, state, boundaries, outputs)
    if vectorised is None:
        return _evaluate_by_time(traced, t, state, outputs)
    # One of the two loops gets no rows. Under a tf.cond, a session may fail to inline them.
    has_few_times = tf.size(tf.unique(t).y) <= 1 + tf.size(t) // ROWS_PER_CALL
    split = tf.where(has_few_times, tf.size(t), 0)
    grouped = _evaluate_by_time(traced, t[:split], state[:split], outputs)
    boundaries = tf.concat([tf.range(split, tf.size(t), block_size), [tf.size(t)]], 0)
    blocks = _evaluate_in_chunks(vectorised, t, state, boundaries, outputs)
    return {name: tf.concat([grouped[name], blocks[name]], 0) for name in outputs}


def evaluate_in_equal_blocks(evaluate: Evaluator, t: Tensor, state: Tensor) -> Tensors:
    """Like `evaluate_at_row_times`, as a graph that XLA and TensorFlow Lite accept.

    No shape depends on the values of `t`: the rows are sorted by time and split into blocks of
    equal size. A block with a single time takes one call, and any other is vectorised. If
    `evaluate` cannot be vectorised, each distinct time takes one call, and the shapes do depend on
    `t`.
    """
    points = tf.TensorSpec([None, state.shape[1]], state.dtype)
    traced = _trace(evaluate, tf.TensorSpec([], t.dtype), points)
    outputs = traced.structured_outputs
    if (vectorised := _vectorise(traced, evaluate, t.dtype, points)) is None:
        return _evaluate_by_time(traced, t, state, outputs)
    row_count = tf.size(t)
    block_count = tf.minimum((row_count + BLOCK_ROWS - 1) // BLOCK_ROWS, MAX_BLOCKS)
    block_size = (row_count + block_count - 1) // tf.maximum(block_count, 1)
    block_size = tf.maximum(block_size, 1)
    # NaN has no rank in a sort.
    order = tf.math.top_k(tf.where(t == t, t, tf.zeros_like(t)), row_count).indices
    padded = tf.gather(order, tf.minimum(tf.range(block_count * block_size), row_count - 1))
    blocks = tf.reshape(padded, [block_count, block_size])

    def evaluate_block(index: Tensor, buffers: Tensors) -> tuple[Tensor, Tensors]:
        rows = tf.gather(blocks, index)
        times, x = tf.gather(t, rows), tf.gather(state, rows)
        results = tf.cond(
            tf.reduce_all(times == times[0]),
            lambda: traced(times[0], x),
            lambda: vectorised(times, x),
        )
        # Each buffer is a queue of blocks. TensorFlow Lite has no in-place update.
        return index + 1, {
            name: tf.concat([buffer[1:], results[name][None]], 0)
            for name, buffer in buffers.items()
        }

    empty = {
        name: tf.zeros([block_count, block_size, *spec.shape[1:]], spec.dtype)
        for name, spec in outputs.items()
    }
    _, buffers = tf.while_loop(
        lambda index, _: index < block_count, evaluate_block, (0, empty), parallel_iterations=1
    )
    inverse = tf.math.top_k(-order, row_count).indices
    return {
        name: tf.gather(tf.reshape(buffers[name], [tf.size(blocks), *spec.shape[1:]]), inverse)
        for name, spec in outputs.items()
    }


def _evaluate_by_time(evaluate: Evaluator, t: Tensor, state: Tensor, outputs: Tensors) -> Tensors:
    """Call `evaluate` once per distinct time in `t`, and restore the order of the rows."""
    _, group, counts = tf.unique_with_counts(t)
    order, boundaries = tf.argsort(group), tf.pad(tf.cumsum(counts), [[1, 0]])
    ordered = tf.gather(t, order), tf.gather(state, order)
    results = _evaluate_in_chunks(
        lambda t, state: evaluate(t[0], state), *ordered, boundaries, outputs
    )
    inverse = tf.math.invert_permutation(order)
    return {name: tf.gather(value, inverse) for name, value in results.items()}


def _trace(function: Evaluator, *specs: Any) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def _vectorise(traced: Any, evaluate: Evaluator, time: tf.DType, points: tf.TensorSpec) -> Any:
    """Return `evaluate` with one time per row, or None if `traced` cannot be vectorised."""
    if any(node.op.endswith(CONTROL_FLOW) for node in iterate_nodes(traced.graph.as_graph_def())):
        return None

    def evaluate_row(row: tuple[Tensor, Tensor]) -> Tensors:
        return {name: value[0] for name, value in evaluate(row[0], row[1][None]).items()}

    try:
        return _trace(
            lambda *rows: tf.vectorized_map(evaluate_row, rows, warn=False),
            tf.TensorSpec([None], time),
            points,
        )
    except ValueError, TypeError, NotImplementedError:
        return None


def _evaluate_in_chunks(
    evaluate: Evaluator, t: Tensor, state: Tensor, cuts: Tensor, outputs: Tensors
) -> Tensors:
    """Call `evaluate` on the rows between consecutive `cuts`, and concatenate the results."""
    count = tf.size(cuts) - 1

    def step(index: Tensor, pieces: Tensors) -> tuple[Tensor, Tensors]:
        rows = slice(cuts[index], cuts[index + 1])
        results = evaluate(t[rows], state[rows])
        return index + 1, {name: pieces[name].write(index, results[name]) for name in pieces}

    empty = {
        name: tf.TensorArray(
            spec.dtype, count, infer_shape=False, element_shape=[None, *spec.shape[1:]]
        )
        for name, spec in outputs.items()
    }
    # Sequential iterations bound the memory.
    _, pieces = tf.while_loop(
        lambda index, _: index < count, step, (0, empty), parallel_iterations=1
    )
    return {name: array.concat() for name, array in pieces.items()}
