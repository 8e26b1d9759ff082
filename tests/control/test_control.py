"""Control problems from start to end, against Riccati equations and finite differences."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import highdim_tf as hd
from benchmarks.suite import control
from benchmarks.suite.control import FLEETS, GRID, fleet, one_agent, total
from tests.support import assert_right, growing_bump, relative_rms, solve


@pytest.mark.slow
def test_regulator_value_and_policy_match_riccati():
    problem, _, _, gain = control.regulator(4)
    solution = solve(problem, rtol=3e-3)
    assert_right(solution, control.regulator_value(4), 3e-3)
    x = problem.x0 + np.random.default_rng(0).normal(0, 0.2, (200, 4))
    assert relative_rms(solution.policy(0, x), x @ gain.T) < 0.15
    costs = hd.simulate(problem, solution, paths=20_000, seed=0).payoff
    assert abs(costs.mean() - solution.value) < solution.error + 3 * costs.std() / 20_000**0.5


@pytest.mark.slow
def test_bang_bang_with_jumps_matches_reference():
    jumps = hd.Jumps(0.7, tfp.distributions.Deterministic(0.5))
    cost, limit, hamiltonian = FLEETS["bang_bang"]
    solution = solve(fleet(1, cost, limit).replace(jumps=jumps), rtol=1e-2)
    assert_right(solution, np.interp(0.8, GRID, one_agent(hamiltonian, jumps=0.7)), 1e-2)
    np.testing.assert_allclose(solution.policy(0.5, [[-0.9], [0.8]]), [[0.3], [-0.3]])


@pytest.mark.slow
def test_reward_over_a_region_and_a_parameter_matches_reference():
    """With the price c, u = -(c x^2 / (c + T) + sigma^2 c log(1 + T / c))."""
    problem = hd.PIDEProblem(
        g=lambda x: -total(x**2),
        f=lambda control, price: -price * total(control**2),
        mu=lambda control: control,
        sigma=0.5,
        x0_sample=hd.UniformSampling([-1], [1]),
        tspan=(0, 0.5),
        parameters={"price": (1, 2)},
        control=hd.Control(-np.inf, np.inf, maximize=True),
    )
    solution = solve(problem, rtol=1e-2)
    x, price = np.random.default_rng(0).uniform([-1, 1], [1, 2], (500, 2)).T
    expected = -price * (x**2 / (price + 0.5) + 0.25 * np.log1p(0.5 / price))
    assert (
        relative_rms(solution(0.5, x, price=price), expected) < 1.6 * solution.region_error < 0.016
    )
    assert relative_rms(solution.policy(0.5, x, price=price)[:, 0], -x / (price + 0.5)) < 0.05


@pytest.mark.slow
def test_searched_policy_is_saved_and_served(tmp_path):
    cost, limit, hamiltonian = FLEETS["quartic"]
    solution, expected = solve(fleet(2, cost, limit), rtol=1e-2), one_agent(hamiltonian)
    assert_right(solution, 2 * np.interp(0.8, GRID, expected), 1e-2)
    best = -np.cbrt(np.interp(0.8, GRID, np.gradient(expected, GRID)) / 4)
    np.testing.assert_allclose(solution.policy(0), [best] * 2, rtol=0.05)

    x, times = np.float32([[0.8, 0.6], [0.5, 0.9], [0.7, 0.7]]), np.float32([0.3, 0.3, 0.6])
    policy = solution.policy(times, x)
    np.testing.assert_allclose(policy, -np.cbrt(solution.gradient(times, x) / 4), rtol=2e-3)
    np.testing.assert_allclose(tf.function(solution.policy)(0.3, x[None, :2]), [policy[:2]], 1e-3)
    solution.save(tmp_path / "saved")
    for copy in (hd.load(tmp_path / "saved"), pickle.loads(pickle.dumps(solution))):
        np.testing.assert_allclose(copy.policy(0.3, x[:2]), policy[:2], rtol=1e-3)
    solution.export(tmp_path / "model")
    served = tf.saved_model.load(tmp_path / "model").signatures["serving_default"]
    np.testing.assert_allclose(served(t=tf.constant(times), x=x)["policy"], policy, rtol=1e-3)


def test_only_a_control_problem_has_a_policy():
    with pytest.raises(ValueError, match="policy needs a problem with control="):
        solve(growing_bump(), rtol=0.1).policy(1)
