"""Solves do not depend on the process's settings or on one another, and leave no trace."""

import gc
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from threadpoolctl import threadpool_info, threadpool_limits

import highdim_tf as hd
from highdim_tf._core.process_state import full_precision
from highdim_tf._simulation import kernel_cache
from tests.support import assert_right, growing_bump, norm2, solve, solve_loosely

tf32_is_on = tf.config.experimental.tensor_float_32_execution_enabled


def get_blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_tensor_float_32_does_not_change_the_equation(monkeypatch):
    def round_to_tf32(factor):
        """Round as a GPU would, according to the TF32 setting at the time of the product."""
        if factor.dtype != tf.float32:
            return factor
        short = tf.bitcast((tf.bitcast(factor, tf.int32) + 0x1000) // 0x2000 * 0x2000, tf.float32)
        is_on = tf.reshape(tf.numpy_function(lambda: np.bool_(tf32_is_on()), [], tf.bool), [])
        return factor + tf.stop_gradient(tf.where(is_on, short - factor, 0))

    matmul, products = tf.matmul, []

    def emulated(left, right, **options):
        products.append(options)
        return matmul(round_to_tf32(left), round_to_tf32(right), **options)

    monkeypatch.setattr(tf, "matmul", emulated)
    assert abs(float(tf.matmul(tf.ones([1, 1]), tf.constant([[0.252]]))[0, 0]) - 0.252) > 4e-5
    problem = hd.PIDEProblem(norm2, sigma=0.252 * np.eye(9), x0=[0] * 9, tspan=(0, 1))
    assert_right(solve(problem, rtol=1e-4), 9 * 0.252**2, 1e-4)
    assert len(products) > 1
    assert tf32_is_on()


def test_last_context_exit_restores_the_setting():
    def nested(*_):
        solve(growing_bump(), rtol=0.1)
        recorded.append((tf32_is_on(), get_blas_threads()))
        raise KeyboardInterrupt

    recorded = []
    with threadpool_limits(2, "blas"):
        with pytest.raises(KeyboardInterrupt):
            solve(growing_bump(), callbacks=keras.callbacks.LambdaCallback(on_epoch_end=nested))
        assert recorded == [(False, {1})]
        assert (tf32_is_on(), get_blas_threads()) == (True, {2})
    tf.config.experimental.enable_tensor_float_32_execution(False)
    with full_precision:
        pass
    assert not tf32_is_on()
    tf.config.experimental.enable_tensor_float_32_execution(True)


@pytest.mark.slow
def test_seeded_solves_in_threads_equal_serial_ones():
    def run(seed):
        solver = hd.DeepSplitting(maxiters=30 if seed % 2 else None)
        solution = solve_loosely(growing_bump(5), solver, seed=seed, dt=0.5, rtol=3e-2)
        return solution.value, solution.error

    with threadpool_limits(2, "blas"):
        with ThreadPoolExecutor(4) as pool:
            threaded = list(pool.map(run, range(4)))
        assert (tf32_is_on(), get_blas_threads()) == (True, {2})
    assert threaded == [run(seed) for seed in range(4)]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.slow
def test_memory_of_old_equations_is_freed(monkeypatch):
    def measure_resident_memory(shift):
        table = np.arange(2**23, dtype=np.float32) + shift

        def f(u):
            return tf.gather(table, tf.cast(u > 9, tf.int32)) * 1e-3

        solve(growing_bump(f=f), hd.MultilevelPicard(), rtol=0.1)
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / table.nbytes

    monkeypatch.setattr(kernel_cache, "CACHED_EQUATIONS", 1)
    # The peak comes with the second equation, which is built while the first is still kept.
    tables = [measure_resident_memory(shift) for shift in range(4)]
    assert tables[-1] - tables[1] < 2
