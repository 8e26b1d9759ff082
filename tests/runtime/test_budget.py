"""The budget bounds the work, whatever the equation costs. Nothing here reads a clock."""

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._runtime import job
from highdim_tf._simulation.cost import Cost
from tests.support import BUMP, growing_bump, norm2, option, solve, solve_loosely


@pytest.fixture
def work(monkeypatch):
    """Record the maximum work that a solve has counted."""
    add, maximum = Cost.add, [0.0]

    def call_and_record(self, *arguments, **named):
        add(self, *arguments, **named)
        maximum[0] = max(maximum[0], self.total)

    monkeypatch.setattr(Cost, "add", call_and_record)
    return maximum


def put(x):
    return tf.nn.relu(100 - x[..., 0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        growing_bump(f=lambda u: tf.sin(u)),
        growing_bump(f=lambda x, u: tf.sin(9 * x[..., 0]) * u),
        option(put, obstacle=put, exercise_times=np.arange(1, 101) / 100),
    ],
    ids=["smooth", "affine", "100 dates"],
)
def test_unreachable_tolerance_stops_at_the_work_budget(problem, work, monkeypatch):
    monkeypatch.setattr(job, "DEFAULT_WORK", 2.0)
    with pytest.warns(hd.ConvergenceWarning, match="loosen rtol to"):
        solve(problem, rtol=3e-6)
    assert 1 < work[0] < 2.5


def test_expensive_function_counts_as_work(work):
    def expensive_function(x):
        return tf.reduce_mean(tf.exp(-norm2(x)[..., None] / 2) * tf.ones(2000), -1)

    totals = []
    for problem in (growing_bump(), growing_bump(g=expensive_function)):
        work[0] = 0
        assert solve(problem, rtol=3e-2).value == pytest.approx(BUMP, rel=3e-2)
        totals.append(work[0])
    assert totals[1] > 3 * totals[0]


def test_checkpoint_keeps_the_size_of_its_first_round(tmp_path):
    problem = growing_bump(breakpoints=np.arange(1, 12) / 12)
    short = solve_loosely(problem, rtol=0.1, max_seconds=0.2, checkpoint_dir=tmp_path)
    resumed = solve(problem, rtol=0.1, checkpoint_dir=tmp_path)
    assert len(short.ts) == len(resumed.ts) < len(solve(problem, rtol=0.1).ts)


def test_bound_above_the_value_is_reported_as_failure():
    problem = growing_bump(g=lambda x: tf.sin(1000 * norm2(x)), f=None)
    with pytest.warns(hd.ConvergenceWarning, match="failed.*exceeds the answer.*sampling"):
        solution = solve(problem, max_seconds=1e-3)
    assert "max_seconds" not in solution.message
