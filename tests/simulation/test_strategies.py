"""One solve on several devices and on several workers."""

import json
import socket
from contextlib import ExitStack

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.noise import sample_increments
from tests.support import BUMP, assert_right, growing_bump, solve, start_python

WORKER = """
import json, os, signal, sys
import keras, tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
import highdim_tf as hd
from highdim_tf._fitting.sweep import Sweep
from highdim_tf._core.traced import compute_digest
from tests.support import growing_bump, solve

step, fitted = Sweep._fit_step, []
def watched(self, n):
    if sys.argv[2] == "dies" and n == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    fitted.append([n, len(self.paths.is_main), compute_digest(self.paths.step_starts[n].x.numpy())])
    return step(self, n)
Sweep._fit_step = watched

def report(problem, solver=None, **options):
    fitted.clear()
    solution = solve(problem, solver, strategy=strategy, rtol=1e-2, **options)
    weights = compute_digest(*solution.networks[-1].get_weights()) if solution.networks else None
    print(json.dumps([solution.value, solution.error, weights, fitted]), flush=True)

report(growing_bump(), checkpoint_dir=sys.argv[1])
report(growing_bump())
log, chief = os.path.join(sys.argv[1], "log.csv"), {}
if strategy.cluster_resolver.task_id == 0:
    chief = {"checkpoint_dir": sys.argv[1] + "/chief", "callbacks": keras.callbacks.CSVLogger(log)}
report(growing_bump(), **chief)
report(growing_bump(), **chief, seed=None)
try:
    report(growing_bump(), max_seconds=60 if chief else None)
except ValueError as error:
    assert "max_seconds must be the same on every worker" in str(error)
report(growing_bump(), hd.DeepSplitting(maxiters=50), dt=0.5)
report(growing_bump(), hd.MultilevelPicard(), max_seconds=60)
report(hd.problems.nonlocal_allen_cahn())
"""


@pytest.fixture(scope="module")
def mirrored():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def test_one_device_strategy_changes_nothing(bump):
    solution = solve(growing_bump(), strategy=tf.distribute.OneDeviceStrategy("CPU:1"))
    assert solution.value == pytest.approx(bump.value, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver",
    [hd.DeepSplitting(), hd.DeepSplitting(maxiters=100), hd.DeepBSDE(), hd.MultilevelPicard()],
    ids=repr,
)
def test_every_solver_on_two_devices_matches_reference(mirrored, solver):
    with mirrored.scope():
        assert_right(solve(growing_bump(), solver, rtol=1e-2), BUMP, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["replicator_mutator", "hjb_10"])
def test_each_device_takes_half_of_the_paths_with_its_own_noise(mirrored, monkeypatch, name):
    run, noises = Engine.run, []

    def recorded(self, function, *arguments, **named):
        results = run(self, function, *arguments, **named)
        if function is sample_increments:
            noises.append(results["noise"])
        return results

    monkeypatch.setattr(Engine, "run", recorded)
    solution = solve(hd.problems.get(name), strategy=mirrored, rtol=3e-3)
    assert_right(solution, hd.problems.reference(name).value, 3e-3)
    for first, second, *_ in noises:
        assert first.shape == second.shape
        assert not np.array_equal(first, second)


def start_workers(directory, outcomes):
    with ExitStack() as stack:
        ports = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in outcomes
        ]
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    configs = ({"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2))
    return [
        start_python(WORKER, directory, outcome, env={"TF_CONFIG": json.dumps(config)})
        for config, outcome in zip(configs, outcomes, strict=True)
    ]


def wait_for_workers(workers, timeout):
    try:
        return [worker.communicate(timeout=timeout)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.slow
def test_two_workers_agree_and_resume_after_one_is_killed(tmp_path):
    survivor, killed_worker = start_workers(tmp_path, ["lives", "dies"])
    try:
        wait_for_workers([killed_worker], 120)
    finally:
        survivor.kill()
        survivor.communicate()
    outputs = wait_for_workers(start_workers(tmp_path, ["lives", "lives"]), 300)
    first, second = ([json.loads(line) for line in output.splitlines()] for output in outputs)
    expected_values = [BUMP] * 6 + [hd.problems.reference("nonlocal_allen_cahn").value]
    for first_result, second_result, expected in zip(first, second, expected_values, strict=True):
        assert first_result[:3] == second_result[:3]
        assert abs(first_result[0] - expected) < 1.6 * first_result[1]
    resumed, uninterrupted, recorded, replayed = first[:4]
    assert resumed[:3] == uninterrupted[:3] == recorded[:3] == replayed[:3]
    # The chief's directory alone serves both workers.
    assert replayed[3] == second[3][3] == []
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 1 + len(uninterrupted[3])
    assert [n for n, *_ in resumed[3]] == [3, 2, 1, 0]
    for first_result, second_result in zip(uninterrupted[3], second[1][3], strict=True):
        assert first_result[1] == second_result[1] == 1024
        assert first_result[2] != second_result[2]
