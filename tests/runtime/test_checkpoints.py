"""An interrupted solve resumes to the answer of an uninterrupted one."""

import signal
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._fitting.sweep import Sweep
from highdim_tf._runtime.checkpoints import Checkpoints
from highdim_tf._runtime.job import Job
from highdim_tf._runtime.journal import Journal
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Replicas
from tests.support import growing_bump, solve, solve_loosely, start_python

# Each forked child resumes the solve, and is killed a random time after a new journal entry.
KILLED_TEN_TIMES = """
import os, random, signal, sys, threading
import highdim_tf as hd, tensorflow_probability
from highdim_tf._runtime.journal import Journal
from tests.support import growing_bump, solve

write = Journal.write
for kill in [True] * 10 + [False]:
    delay = random.uniform(0, 0.02)
    if os.fork() == 0:
        def write_then_die(*arguments):
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            write(*arguments)
        if kill:
            Journal.write = write_then_die
        print(repr(solve(growing_bump(), dt=1 / 100, checkpoint_dir=sys.argv[1]).value), flush=True)
        os._exit(0)
    assert os.wait()[1] == (signal.SIGKILL if kill else 0)
"""
# The process sends itself SIGKILL once the third of its five time steps is reported.
KILLED_DURING_FIT = """
import os, signal, sys
import keras
from tests.support import growing_bump, solve

def kill_process(epoch, _logs):
    if epoch == 2:
        os.kill(os.getpid(), signal.SIGKILL)

callback = keras.callbacks.LambdaCallback(on_epoch_end=kill_process)
solve(growing_bump(), dt=0.2, rtol=1e-2, checkpoint_dir=sys.argv[1], callbacks=[callback])
"""


def test_killed_process_resumes_to_the_uninterrupted_answer(tmp_path, monkeypatch):
    options = {"dt": 0.2, "rtol": 1e-2}
    with start_python(KILLED_DURING_FIT, tmp_path) as process:
        expected = solve(growing_bump(), **options)
    assert process.returncode == -signal.SIGKILL
    step, fitted = Sweep._fit_step, []
    monkeypatch.setattr(Sweep, "_fit_step", lambda self, n: fitted.append(n) or step(self, n))
    resumed = solve(growing_bump(), checkpoint_dir=tmp_path, **options)
    assert fitted == [1, 0]
    assert (resumed.value, resumed.error) == (expected.value, expected.error)


@pytest.mark.slow
def test_solve_resumes_after_ten_random_kills(tmp_path):
    with start_python(KILLED_TEN_TIMES, tmp_path) as process:
        assert float(process.stdout.read()) == solve(growing_bump(), dt=1 / 100).value


@pytest.mark.parametrize(
    ("solver", "rtol"),
    [
        (hd.DeepSplitting(), 2e-4),
        (hd.DeepSplitting(maxiters=40), 3e-2),
        (hd.DeepBSDE(), 3e-3),
        (hd.MultilevelPicard(), 1e-2),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_interrupted_solve_resumes_to_the_same_answer(tmp_path, monkeypatch, solver, rtol):
    run, calls, limit = Engine.run, 0, np.inf

    def count_and_run(*arguments, **named):
        nonlocal calls
        if (calls := calls + 1) > limit:
            raise KeyboardInterrupt
        return run(*arguments, **named)

    monkeypatch.setattr(Engine, "run", count_and_run)
    uninterrupted, total = solve(growing_bump(), solver, rtol=rtol), calls
    for index, fraction in enumerate(np.random.default_rng(0).uniform(0.2, 0.95, 3)):
        options = {"rtol": rtol, "checkpoint_dir": tmp_path / str(index)}
        calls, limit = 0, fraction * total
        with pytest.raises(KeyboardInterrupt):
            solve(growing_bump(), solver, **options)
        limit = np.inf
        resumed = solve(growing_bump(), solver, **options | {"seed": None})
        assert (resumed.value, resumed.error) == (uninterrupted.value, uninterrupted.error)


@pytest.mark.parametrize("budgets", [(0.3, 1.5), (1.5, 0.3)])
@pytest.mark.slow
def test_picard_resumed_with_another_budget_matches_a_new_solve(tmp_path, monkeypatch, budgets):
    monkeypatch.setattr(Job, "is_out_of_time", False)
    monkeypatch.setattr(Job, "work_left", property(lambda job: job.max_seconds - job.engine.work))
    problem, solver = growing_bump(g=1, f=lambda u: 2 * u), hd.MultilevelPicard()
    for budget in budgets:
        resumed = solve_loosely(problem, solver, max_seconds=budget, checkpoint_dir=tmp_path)
    fresh = solve_loosely(problem, solver, max_seconds=budget)
    assert (resumed.value, resumed.error) == (fresh.value, fresh.error)
    assert abs(resumed.value - np.exp(2)) < 1.6 * resumed.error


def test_journal_entry_is_reused_only_after_the_same_history(tmp_path):
    def run(*steps):
        checkpoints = Checkpoints(Journal(tmp_path, 0), Replicas(tf.distribute.get_strategy()))
        return [
            float(checkpoints.load_or_compute(label, partial(dict, value=value), [count])["value"])
            for label, (count, value) in zip("ab", steps, strict=True)
        ]

    assert run((8, 1), (8, 2)) == run((8, 3), (8, 4)) == [1, 2]
    assert run((8, 5), (9, 6)) == [1, 6]
    assert run((9, 7), (8, 8)) == [7, 8]
    for journal_entry in tmp_path.rglob("a-*.npz"):
        journal_entry.unlink()
    assert run((8, 9), (8, 10)) == [9, 10]


def test_ctrl_c_loses_no_finished_step(tmp_path, monkeypatch):
    def interrupt(epoch, _logs):
        if epoch == 2:
            raise KeyboardInterrupt

    options = {"dt": 0.2, "rtol": 1e-2, "checkpoint_dir": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        solve(
            growing_bump(),
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=interrupt)],
            **options,
        )
    step, fitted = Sweep._fit_step, []
    monkeypatch.setattr(Sweep, "_fit_step", lambda self, n: fitted.append(n) or step(self, n))
    solve(growing_bump(), **options)
    assert fitted == [1, 0]


def test_corrupt_journal_entry_is_recomputed(tmp_path):
    first = solve(growing_bump(), checkpoint_dir=tmp_path)
    for journal_entry in sorted(tmp_path.rglob("*.npz"))[::2]:
        journal_entry.write_bytes(journal_entry.read_bytes()[:100])
    assert solve(growing_bump(), checkpoint_dir=tmp_path).value == first.value


def test_checkpoint_of_another_solve_is_rejected(tmp_path):
    rate = 0.5
    problem, options = growing_bump(f=lambda u: rate * u), {"rtol": 0.1, "checkpoint_dir": tmp_path}
    (tmp_path / "notes.npz").write_text("mine")
    solve(problem, **options)
    for name, changes in [
        ("problem", {"problem": problem.replace(x0=[0, 0, 0])}),
        ("solver", {"solver": hd.DeepSplitting(order=1)}),
        ("seed", {"seed": 1}),
        ("dt", {"dt": 0.5}),
    ]:
        with pytest.raises(ValueError, match=f"belongs to a solve with another {name}"):
            solve(**{"problem": problem} | options | changes)
    rate = 0.6
    with pytest.raises(ValueError, match="another problem"):
        solve(problem, **options)
    assert (tmp_path / "notes.npz").read_text() == "mine"
