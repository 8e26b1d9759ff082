"""Steady states, against closed forms."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.integrate import solve_bvp

import highdim_tf as hd
from tests.support import assert_right, norm2, relative_rms, solve

INFINITE_SPAN = (0, np.inf)
INTERVAL = hd.Dirichlet(hd.Box(0, 1))


def build_exit_time_problem(radius=1.0, **changes):
    arguments = {"sigma": 1, "x0": [0.3 * radius, 0, 0], "tspan": INFINITE_SPAN}
    arguments["dirichlet"] = hd.Dirichlet(hd.Ball(0, radius))
    return hd.PIDEProblem(None, 1, **arguments | changes)


@pytest.mark.slow
@pytest.mark.parametrize("radius", [0.01, 100])
def test_mean_exit_time_on_any_scale_matches_reference(radius):
    assert_right(solve(build_exit_time_problem(radius), rtol=1e-2), 0.91 * radius**2 / 3, 1e-2)


@pytest.mark.slow
def test_steady_state_is_independent_of_t(tmp_path):
    solution = solve(build_exit_time_problem(terminal=True), rtol=5e-3)
    x = np.outer([0, 0.5, 0.9, 0.99, 1, 2], [0.6, 0.8, 0]).astype(np.float32)
    u = solution(0, x)
    np.testing.assert_allclose(u, (1 - norm2(x)).numpy().clip(0) / 3, rtol=0.03, atol=1e-6)
    solution.save(tmp_path / "steady.hdtf")
    copy = hd.load(tmp_path / "steady.hdtf")
    for t in (-3, 1e6, np.inf, np.arange(6)):
        np.testing.assert_allclose(copy(t, x), u, atol=1e-6)
    assert solution.ts.tolist() == [0] and solution.us == pytest.approx([solution.value], 1e-3)
    assert len(solution.networks) == len(solution.losses) == 1
    solution.export(tmp_path / "export")
    loaded = tf.saved_model.load(str(tmp_path / "export"))
    served = loaded.signatures["serving_default"](t=tf.constant(7.0), x=tf.constant(x))
    np.testing.assert_allclose(served["u"], u, atol=1e-6)


@pytest.mark.slow
def test_steady_state_over_a_region_matches_reference():
    """Most of this cube lies near its boundary, and paths from the centre last much longer."""
    dim = 8
    boundary = hd.Dirichlet(hd.Box(0, 1), lambda x: norm2(x) + tf.reduce_min(x * (1 - x), -1))
    region = hd.UniformSampling([0] * dim, [1] * dim)
    problem = hd.PIDEProblem(
        None, -dim, sigma=1, x0_sample=region, tspan=INFINITE_SPAN, dirichlet=boundary
    )
    solution = solve(problem, rtol=1e-2)
    assert_right(solution, dim / 4, 2e-2)
    assert solution(0) == pytest.approx(dim / 4, rel=0.03)
    x = np.random.default_rng(0).random((500, dim))
    assert relative_rms(solution(0, x), (x**2).sum(1)) <= 1.2 * solution.region_error


@pytest.mark.slow
def test_discounted_control_matches_reference():
    problem = hd.PIDEProblem(
        None,
        lambda x, u, grad_u: norm2(x) - norm2(grad_u) / 4 - u,
        sigma=1,
        x0=[1],
        tspan=INFINITE_SPAN,
    )
    assert_right(solve(problem, rtol=1e-2), 5**0.5 - 1, 1e-2)


def test_damping_that_vanishes_at_g_matches_reference():
    problem = hd.PIDEProblem(None, lambda u: (8 - u**3) / 100, sigma=1, x0=[0], tspan=INFINITE_SPAN)
    assert_right(solve(problem), 2)


@pytest.mark.slow
def test_population_persists_between_absorbing_boundaries():
    problem = hd.PIDEProblem(
        1, lambda u: 12 * u * (1 - u), sigma=1, x0=[0.5], tspan=INFINITE_SPAN, dirichlet=INTERVAL
    )
    x = np.linspace(0, 1, 101)
    expected = solve_bvp(
        lambda x, y: [y[1], -24 * y[0] * (1 - y[0])],
        lambda left, right: [left[0], right[0]],
        x,
        [np.sin(np.pi * x), np.pi * np.cos(np.pi * x)],
        tol=1e-6,
    ).sol(0.5)[0]
    assert_right(solve(problem, rtol=1e-2), expected, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"dirichlet": hd.Dirichlet(hd.Ball(0, 0.1, inside=False))},
        {"f": lambda u: 1 + 8 * u},
        {"f": lambda u: 20 * tf.exp(u)},
        {"f": lambda u: 1 + u / 10, "dirichlet": None},
    ],
    ids=["transient", "supercritical", "explosive", "growing"],
)
def test_missing_steady_state_raises(changes):
    with pytest.raises(hd.DivergenceError, match="no steady state"):
        solve(build_exit_time_problem().replace(**changes))


@pytest.mark.slow
def test_minimum_exit_time_control_matches_reference():
    """With a speed of at most 1, u'' / 2 - |u'| + 1 = 0."""
    problem = build_exit_time_problem(
        x0=[0.3], mu=lambda control: control, control=hd.Control([-1], [1])
    )
    solution = solve(problem, rtol=2e-2)
    assert_right(solution, 0.7 - (np.exp(-0.6) - np.exp(-2)) / 2, 2e-2)
    assert solution.policy(0, [[-0.5], [0.5]]).ravel().tolist() == [-1, 1]


@pytest.mark.slow
def test_stationary_obstacle_problem_matches_reference():
    problem = build_exit_time_problem(x0=[0.2], dirichlet=INTERVAL, obstacle=-0.1).replace(f=-1)
    assert_right(solve(problem, rtol=5e-2), (0.1**0.5 - 0.2) ** 2 - 0.1, 5e-2)


@pytest.mark.slow
def test_non_local_term_uses_the_dirichlet_value_outside():
    """u = x inside and outside, since the draws are symmetric."""
    boundary = hd.Dirichlet(hd.Box(0, 1), lambda x: x[..., 0] + tf.nn.relu(x * (1 - x))[..., 0])
    dispersal = hd.Expectation(lambda u, u_y: 3 * (u_y - u), hd.NormalSampling(0.4, shifted=True))
    problem = build_exit_time_problem(x0=[0.3], dirichlet=boundary, integral=dispersal).replace(
        f=None
    )
    assert_right(solve(problem, rtol=2e-2), 0.3, 2e-2)
