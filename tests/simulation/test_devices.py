"""Paths stay on their devices, and the kernels could run on a GPU."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow.python.framework import kernels, ops

import highdim_tf as hd
from highdim_tf._core.traced import iterate_nodes
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation.residual_estimator import ResidualEstimator
from highdim_tf._fitting.sweep import Sweep
from highdim_tf._simulation.engine import Engine
from highdim_tf._solvers.network_solver import NetworkSolver
from tests.support import growing_bump, norm2, run_python, solve, solve_loosely

NON_LOCAL = hd.Expectation(lambda u, u_y: -u * u_y, hd.NormalSampling(0.3, shifted=True))
GRADIENT_TERM_PROBLEM = growing_bump(f=lambda u, grad_u: u / 2 - norm2(grad_u), integral=NON_LOCAL)
HOST_CONVERSIONS = {
    "asarray": np.asarray,
    "array": np.array,
    "concatenate": lambda tensor: np.concatenate([tensor]),
    "sum": np.sum,
    "numpy": lambda tensor: tensor.numpy(),
}


@pytest.fixture(scope="module")
def mirrored():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def test_each_replica_keeps_its_paths_and_its_weights(mirrored, monkeypatch):
    run, placements = Engine.run, set()

    def call_and_record(self, *arguments, **named):
        results = run(self, *arguments, **named)
        for rows in results.values():
            placements.update(
                (index % 2, part.backing_device[-5:]) for index, part in enumerate(rows)
            )
        for weight in named.get("weights", {}).values() if named.get("weights") else ():
            copies = enumerate(self.replicas.mirror_tensor(weight))
            placements.update((index, copy.backing_device[-5:]) for index, copy in copies)
        return results

    monkeypatch.setattr(Engine, "run", call_and_record)
    solve(GRADIENT_TERM_PROBLEM, strategy=mirrored, rtol=3e-2)
    assert placements == {(0, "CPU:0"), (1, "CPU:1")}


def print_host_reads():
    """Print, as JSON, the element count of each tensor that conversions and solver steps read.

    `np.asarray(tensor)` uses the buffer protocol and bypasses `_numpy`, so `__buffer__` is
    redirected to it. The original C slot cannot be restored, so this needs its own process.
    """
    to_numpy, element_counts, report = ops.EagerTensor._numpy, [], {}

    def record_read(tensor):
        element_counts.append(tensor.shape.num_elements())
        return to_numpy(tensor)

    def record_first_call(function, key):
        def call(*arguments):
            start = len(element_counts)
            result = function(*arguments)
            report.setdefault(key, element_counts[start:])
            return result

        return call

    ops.EagerTensor._numpy = record_read
    ops.EagerTensor.__buffer__ = lambda tensor, _: memoryview(record_read(tensor))
    for name, convert in HOST_CONVERSIONS.items():
        record_first_call(convert, name)(tf.ones((5, 3)))
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    # The first solve also traces.
    for run, path_count in (("tracing", 8192), ("small", 8192), ("large", 32768)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(NetworkSolver, "count_paths", lambda *_, count=path_count: count)
            patch.setattr(Sweep, "_fit_step", record_first_call(Sweep._fit_step, f"fit {run}"))
            recorded = record_first_call(ResidualEstimator._simulate_residuals, f"estimate {run}")
            patch.setattr(ResidualEstimator, "_simulate_residuals", recorded)
            solve_loosely(growing_bump(), strategy=strategy, dt=0.5, rtol=1e-6, atol=0.1)
    print(json.dumps(report))


@pytest.fixture(scope="module")
def host_reads():
    return json.loads(run_python(f"import tests.conftest, {__name__} as m; m.print_host_reads()"))


@pytest.mark.parametrize("name", HOST_CONVERSIONS)
def test_each_host_conversion_is_counted_once(host_reads, name):
    assert host_reads[name] == [15]


@pytest.mark.parametrize("stage", ["fit", "estimate"])
def test_host_reads_do_not_grow_with_the_path_count(host_reads, stage):
    small, large = host_reads[f"{stage} small"], host_reads[f"{stage} large"]
    assert len(small) == len(large) > 0
    assert max(small) == max(large)


def test_work_is_divided_by_the_device_count(mirrored):
    engines = [
        Engine(Equation(growing_bump(), "float32"), s)
        for s in (tf.distribute.get_strategy(), mirrored)
    ]
    for engine in engines:
        engine.cost.add(elements=1e9)
    assert engines[0].work == 2 * engines[1].work > 0


@pytest.mark.slow
def test_every_operation_in_the_kernels_has_a_gpu_kernel(monkeypatch):
    run, equations = Engine.run, set()
    monkeypatch.setattr(
        Engine, "run", lambda e, *a, **k: equations.add(e.kernels.equation) or run(e, *a, **k)
    )
    jumps = hd.Jumps(0.05, tfp.distributions.Normal(0.0, 0.2))
    solve(GRADIENT_TERM_PROBLEM.replace(neumann=(-1, 1), mu=lambda x: -x), rtol=5e-2)
    solve(
        growing_bump(
            jumps=jumps, obstacle=lambda x: norm2(x) / 4, g=lambda x: tf.exp(6 * x[..., 0])
        ),
        rtol=0.1,
    )
    operations = {
        node.op
        for equation in equations
        for concrete in (kernel.concrete for kernel, _ in equation.traces.values())
        for node in iterate_nodes(concrete.graph.as_graph_def())
    }
    assert len(operations) > 60
    devices = {
        op: {k.device_type for k in kernels.get_registered_kernels_for_op(op).kernel}
        for op in operations
    }
    assert sorted(op for op, types in devices.items() if not types & {"GPU", "DEFAULT"}) == []


def test_long_solves_take_each_step_in_one_compiled_function(monkeypatch):
    results = []
    for calls in (np.inf, 0):
        monkeypatch.setattr("highdim_tf._simulation.blocks.CALLS_BEFORE_FUSION", calls)
        solution = solve(GRADIENT_TERM_PROBLEM, rtol=3e-2)
        results.append((solution.value, solution.error))
    assert results[0] == results[1]
