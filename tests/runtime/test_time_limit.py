"""The limit that `max_seconds` sets. Clocks are simulated, or the margins are over tenfold."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf import _solve
from highdim_tf._runtime import deadline
from highdim_tf._simulation.engine import Engine
from highdim_tf._solvers import time_forecast
from tests.support import growing_bump, solve


@pytest.fixture
def kernel_devices(monkeypatch):
    """The device of each kernel call's output."""
    devices, run = [], Engine.run

    def record_device(self, *arguments, **keywords):
        outputs = run(self, *arguments, **keywords)
        devices.append(next(iter(outputs.values()))[0].device)
        return outputs

    monkeypatch.setattr(Engine, "run", record_device)
    return devices


def expire_deadlines(monkeypatch):
    monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: np.inf))
    monkeypatch.setattr(_solve, "MIN_INTERRUPTED_WORK", 0)


def test_too_many_dates_are_rejected_before_any_work(kernel_devices):
    events = [hd.Event(np.arange(1, 9001) / 9000, value=lambda u: u + 1e-4)]
    with pytest.raises(ValueError, match=r"needs about \d+ s.*9,000 time steps.*max_seconds=\d+"):
        solve(growing_bump(events=events), max_seconds=1)
    assert len(kernel_devices) < 100


def test_large_matrix_sigma_is_rejected_before_any_work(kernel_devices):
    problem = growing_bump(1024, sigma=lambda x: tf.linalg.diag(tf.cos(x)))
    with pytest.raises(ValueError, match=r"needs about \d+ s.*sigma has shape \[1024, 1024\]"):
        solve(problem, max_seconds=0.1)
    assert not kernel_devices


def test_forecast_follows_the_measured_speed(monkeypatch):
    clock = itertools.count(step=0.1)
    monkeypatch.setattr(time_forecast, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with pytest.raises(ValueError, match="max_seconds is too short: a first answer needs about"):
        solve(growing_bump(breakpoints=np.arange(1, 40) / 40), max_seconds=20)


@pytest.mark.slow
def test_deferred_fit_that_cannot_meet_the_limit_is_rejected(monkeypatch):
    events = [hd.Event(np.arange(1, 41) / 40, value=lambda u: u + 1e-4)]
    solution = solve(growing_bump(events=events), rtol=1e-2, max_seconds=30)
    clock = itertools.count(step=0.1)
    monkeypatch.setattr(time_forecast, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with pytest.raises(ValueError, match=r"Solve again: max_seconds is too short.*needs about"):
        solution(0.5)


def test_solve_without_an_estimate_stops_at_the_deadline(monkeypatch):
    expire_deadlines(monkeypatch)
    with pytest.raises(ValueError, match=r"max_seconds is too short.*interrupted"):
        solve(growing_bump(), max_seconds=100)


def test_deferred_work_stops_at_the_deadline_and_leaves_the_solution_usable(monkeypatch):
    solution = solve(growing_bump(), rtol=1e-2, max_seconds=100)
    expire_deadlines(monkeypatch)
    assert np.isinf(solution.gradient_error).all()
    assert solution(1) == pytest.approx(solution.value)


def test_deferred_work_runs_on_the_device_of_the_solve(kernel_devices):
    with tf.device("CPU:1"):
        solution = solve(growing_bump(), rtol=1e-2)
    kernel_devices.clear()
    assert np.isfinite(solution.gradient_error).all()
    assert {device[-5:] for device in kernel_devices} == {"CPU:1"}
