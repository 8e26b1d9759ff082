"""A control in sigma, against closed forms, Riccati equations and finite differences."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from benchmarks.suite import control
from highdim_tf._core.accuracy import ErrorParts
from highdim_tf._estimation.improvement import PolicyImprover
from highdim_tf._solvers import policy_iteration
from highdim_tf._solvers.policy_iteration import PolicyIteration
from highdim_tf._solvers.solver import Outcome
from tests.support import assert_right, relative_rms, solve


@pytest.mark.slow
def test_uncertain_volatility_matches_reference():
    """The best constant volatility gives 2.93."""
    assert_right(solve(control.uncertain_volatility("butterfly", 1), rtol=0.1), 2.2977, 0.1)


@pytest.mark.slow
def test_error_bound_covers_a_suboptimal_policy(monkeypatch):
    """The first policy is a constant, which gives up 3.6% here."""
    monkeypatch.setattr(policy_iteration, "MAX_ROUNDS", 1)
    with pytest.warns(hd.ConvergenceWarning, match="policy may miss the best one"):
        solution = hd.solve(control.stochastic_volatility(2, -0.7), rtol=5e-3, seed=0)
    loss = control.stochastic_volatility_value(2, -0.7) - solution.value
    assert solution.error / 2 < loss < solution.error


def test_policy_converges_if_its_value_misses_only_its_tolerance_fraction():
    job = SimpleNamespace(get_tolerance=lambda size: 0.01 * size)
    outcome = Outcome(1.0, ErrorParts(sampling=0.008), "The error misses the tolerance.")
    best = SimpleNamespace(gap=0.001)
    actual = PolicyIteration._add_gap(SimpleNamespace(job=job), outcome, best)
    assert not actual.message and actual.error_parts.total == pytest.approx(0.009)


@pytest.mark.slow
def test_merton_policy_is_saved_and_simulated(tmp_path):
    problem, value, shares = control.merton(10)
    solution = solve(problem, rtol=1e-2)
    assert_right(solution, value, 1e-2)
    solution.save(tmp_path / "saved")
    loaded = hd.load(tmp_path / "saved")
    assert loaded(0) == pytest.approx(value, rel=1e-2)
    assert relative_rms(loaded.policy(0.5, [[0.9], [1.2]]), np.array([shares] * 2)) < 0.02

    paths = hd.simulate(problem, loaded, seed=0)
    assert paths.payoff.mean() == pytest.approx(value, rel=0.015)
    assert relative_rms(paths.controls[:, 3].mean(0), shares) < 0.02
    with pytest.raises(ValueError, match="problem with another control"):
        hd.simulate(control.merton(3)[0], loaded)


@pytest.mark.slow
def test_exercise_does_not_hide_a_better_policy(monkeypatch):
    """At the lowest volatility this put is exercised at once. At the highest it is worth 4.487."""
    monkeypatch.setattr(policy_iteration, "MAX_ROUNDS", 1)
    monkeypatch.setattr(PolicyImprover, "choose_initial_control", lambda self: np.float32([0.1]))

    def payoff(x):
        return tf.nn.relu(40 - x[..., 0])

    put = control.uncertain_volatility("butterfly", 1).replace(
        g=payoff,
        obstacle=payoff,
        f=lambda u: -0.06 * u,
        mu=lambda x: 0.06 * x,
        x0=[36],
        tspan=(0, 1),
        control=hd.Control(0.1, 0.2, maximize=True),
    )
    with pytest.warns(hd.ConvergenceWarning):
        solution = hd.solve(put, rtol=3e-2, seed=0)
    assert abs(solution.value - 4.487) < solution.error


@pytest.mark.slow
def test_unbounded_volatility_control_raises(monkeypatch):
    monkeypatch.setattr(policy_iteration, "MAX_ROUNDS", 1)
    with pytest.raises(ValueError, match="Hamiltonian is unbounded"):
        hd.solve(control.merton(2)[0].replace(g=lambda x: x[..., 0] ** 2), seed=0)
