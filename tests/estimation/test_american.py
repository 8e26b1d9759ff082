"""American stopping, which exercise on the grid's dates only approximates."""

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from benchmarks.suite import classical
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation.moments import JOINT
from highdim_tf._estimation.richardson import Richardson
from tests.support import assert_right, option, solve, solve_loosely


def put(x):
    return tf.nn.relu(100 - x[..., 0])


def build_american_put(volatility=0.4, interest=0.1, years=2):
    process = hd.GeometricBrownianMotion(interest, volatility)
    problem = option(put, interest=interest, obstacle=put, process=process, tspan=(0, years))
    return problem, classical.binomial_tree(
        lambda s: np.maximum(100 - s, 0), 100, years, volatility, interest
    )


def compute_quadrature_values(dates):
    """Return the values under optimal exercise on every date, every second and every fourth."""
    z = np.linspace(-4, 4, 4001)
    reward, values = np.maximum(-100 * np.expm1(z), 0), []
    for stride in (1, 2, 4):
        h, u = stride * 2 / dates, reward
        kernel = np.exp(-((z[1400:2601] + 0.02 * h) ** 2) / (2 * 0.4**2 * h))
        kernel *= np.exp(-0.1 * h) / kernel.sum()
        for _ in range(dates // stride):
            u = np.maximum(reward, np.convolve(np.pad(u, 600, "edge"), kernel, "valid"))
        values.append(u[2000])
    return values


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
def test_each_level_uses_its_own_optimal_exercise_rule(estimators, monkeypatch, shared):
    """By the finest level's rule, the gaps would be 23% and 45% larger."""
    if not shared:
        monkeypatch.setattr(Richardson, "with_shared_steps", lambda self, equation: self)
    solve(build_american_put()[0], rtol=3e-3)
    last = estimators[-1]
    assert last.richardson.shares_steps == shared
    assert not shared or list(last.moments.counts) == [JOINT]
    values, identity = compute_quadrature_values(len(last.main_level.nodes) - 1), np.eye(3)
    for level in (1, 2):
        gap, noise = last.moments.estimate(identity[0] - identity[level])
        assert gap == pytest.approx(values[0] - values[level], rel=0.1, abs=2.5 * noise)
        assert noise < gap / (20 if shared else 5)


def test_levels_extrapolate_to_continuous_exercise():
    (problem, expected), values = build_american_put(), compute_quadrature_values(64)
    levels = Richardson.from_nodes(Equation(problem, "float32"), np.linspace(0, 2, 65), 2, False)
    assert levels.build_contrasts()[0] @ values == pytest.approx(expected - values[0], rel=0.04)


def test_bound_with_fixed_dt_covers_continuous_exercise():
    problem, expected = build_american_put(0.2, 0.05, 1)
    solution = solve_loosely(problem, dt=0.25, rtol=3e-3)
    assert 0.01 * expected < expected - solution.value < solution.error < 0.06 * expected


@pytest.mark.slow
def test_estimate_bound_includes_the_error_of_a_coarse_exercise_rule():
    problem, expected = build_american_put()
    solution = solve(problem, rtol=2e-2)
    with pytest.warns(hd.ConvergenceWarning, match="solve again"):
        actual = hd.estimate(problem, solution, rtol=2e-3, seed=0)
    assert abs(actual.value - expected) < actual.error < 0.01 * expected


@pytest.mark.slow
def test_control_variate_is_effective_for_a_price_of_wide_range():
    problem, expected = build_american_put(0.8, 0.05, 3)
    solution = solve(problem, rtol=5e-3)
    assert_right(solution, expected, 5e-3)
    x = np.array([[50.0], [100], [400]])
    bumped = [
        [
            classical.binomial_tree(lambda s: np.maximum(100 - s, 0), k * spot, 2, 0.8, 0.05)
            for k in (0.98, 1.02)
        ]
        for (spot,) in x
    ]
    np.testing.assert_allclose(solution.gradient(1, x), np.diff(bumped) / (0.04 * x), rtol=0.1)
