"""Games in many dimensions, whose equilibrium is fitted to costates."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.integrate import solve_bvp

import highdim_tf as hd
from highdim_tf._coupling.equation import CoupledEquation
from highdim_tf._coupling.solver import CoupledSolver
from highdim_tf._problem.samplers import get_distributions
from highdim_tf._solvers.completion import run_locally
from tests.support import norm2, solve


def create_game(dim=30, kernel=lambda y: y, **changes):
    initial = get_distributions().MultivariateNormalDiag(tf.ones(dim), tf.fill([dim], 0.3))
    arguments = {
        "g": lambda x, centre: norm2(x - centre / 4) / 2,
        "f": lambda x, control, centre: norm2(control) / 2 + 4 * norm2(x - centre / 2),
        "mu": lambda x, control: control + x / 2,
        "control": hd.Control([-np.inf] * dim, [np.inf] * dim),
        "mean_field": hd.MeanField(initial, {"centre": hd.Interaction(kernel)}),
    }
    return hd.PIDEProblem(
        **arguments | changes, sigma=0.5, x0=[1] * dim, tspan=(0, 2), terminal=True
    )


@pytest.mark.slow
def test_equilibrium_has_the_mean_of_the_pontryagin_equations():
    expected = solve_bvp(
        lambda t, y: np.array([y[0] / 2 - y[1], -4 * y[0] - y[1] / 2]),
        lambda first, last: [first[0] - 1, last[1] - 0.75 * last[0]],
        np.linspace(0, 2, 50),
        np.ones((2, 50)),
        tol=1e-7,
    )
    equation = CoupledEquation(create_game(), "float32")
    assert equation.uses_costates
    approximation, groups = run_locally(
        equation,
        lambda job: CoupledSolver(job, hd.DeepSplitting())._find_first_equilibrium(),
        0,
        "/cpu:0",
        rtol=1e-3,
        atol=0,
        dt=None,
        max_seconds=None,
    )
    means = np.array(groups[0].records["state"])[..., :30].mean((1, 2, 3))
    np.testing.assert_allclose(means, expected.sol(approximation.nodes)[0], atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"g": lambda x: tf.cast(x[..., 0] > 1, x.dtype)},
        {"f": lambda x, control: norm2(control) + tf.sign(x[..., 0])},
        {"kernel": lambda x, y: x - y},
    ],
)
def test_costates_are_not_used_where_they_miss_a_term(changes):
    assert not CoupledEquation(create_game(**changes), "float32").uses_costates


@pytest.mark.slow
def test_too_many_particles_raise_value_error():
    with pytest.raises(ValueError, match="would exceed the memory limit"):
        solve(create_game(300, lambda x, y: x - y), rtol=1e-3)
