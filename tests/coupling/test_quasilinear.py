"""Coefficients that depend on the solution, against closed forms."""

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from tests.support import assert_right, norm2, solve


def test_drift_that_names_u_gives_the_burgers_wave():
    # u_t = u u_x + u_xx / 2 has the solution sigmoid(x + t / 2).
    problem = hd.PIDEProblem(
        lambda x: tf.sigmoid(x[..., 0]), mu=lambda u: u[..., None], sigma=1, x0=[0.2], tspan=(0, 1)
    )
    assert_right(solve(problem, rtol=5e-3), 1 / (1 + np.exp(-0.7)), within=5e-3)


@pytest.mark.slow
def test_drift_that_names_grad_u_adds_to_f():
    problem = hd.PIDEProblem(
        lambda x: norm2(x) / 2, 0.25, lambda grad_u: -grad_u / 2, 1, [1, 0], (0, 1), terminal=True
    )
    assert_right(solve(problem, rtol=5e-3), 0.25 + np.log(2) + 0.25, within=5e-3)


@pytest.mark.slow
def test_drift_that_names_an_integral():
    # u = x + c(t), whose mean under a standard normal solves c' = c.
    problem = hd.PIDEProblem(
        lambda x: x[..., 0] + 1,
        mu=lambda mean: mean[..., None],
        sigma=0.5,
        x0=[0.5],
        tspan=(0, 1),
        integral={"mean": hd.Expectation(lambda u_y: u_y, hd.NormalSampling(1.0))},
    )
    assert_right(solve(problem, rtol=1e-2), 0.5 + np.e, within=1e-2)


def create_porous_problem(**changes):
    """Return u_t = u u_xx / 2, whose solution is a(t) (1 + x^2) with a = 1 / (2 - t)."""
    arguments = {"sigma": lambda u: tf.sqrt(tf.abs(u))[..., None], "x0": [0.5], "tspan": (0, 0.8)}
    return hd.PIDEProblem(lambda x: (1 + norm2(x)) / 2, **arguments | changes)


@pytest.mark.slow
def test_sigma_that_names_u(tmp_path):
    problem = create_porous_problem()
    solution = solve(problem, rtol=2e-2)
    assert_right(solution, 1.25 / 1.2, within=2e-2)
    solution.save(tmp_path / "solution.hdtf")
    payoff = hd.simulate(problem, hd.load(tmp_path / "solution.hdtf"), seed=0).payoff
    assert payoff.mean() == pytest.approx(1.25 / 1.2, abs=4 * payoff.std() / 100 + solution.error)


def test_sigma_that_names_u_rejects_an_obstacle():
    with pytest.raises(ValueError, match="a sigma that names u cannot be combined with obstacle"):
        solve(create_porous_problem(obstacle=0.0))
