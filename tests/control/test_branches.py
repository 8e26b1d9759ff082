"""Local optima, shocks and blow-ups of equations with a gradient term, against Cole-Hopf."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from highdim_tf._pilot.branch_search import search_branches
from highdim_tf._simulation.engine import Engine
from highdim_tf._solvers.branches import _compute_soft_minimum
from highdim_tf._solvers.refinement import Refinement
from tests.support import assert_right, norm2, solve

# The noiseless costs of the two optima of `compute_two_wells`: 10 * 2^2 / 41 and 2 + 0.5^2 / 5.
TWO_COSTS = (40 / 41, 2.05)


def compute_two_wells(x):
    return tf.minimum(2 + (x - 0.5) ** 2, 10 * (x + 2) ** 2)


def compute_tilted_well(x):
    return (x**2 - 1) ** 2 / (1 + x**2) + 0.4 * tf.tanh(x)


def integrate_cole_hopf(g, x0, sigma, temperature):
    x, spacing = np.linspace(-6, 6, 60_001, retstep=True)
    exponents = stats.norm.logpdf(x, x0, sigma) - np.asarray(g(x)) / temperature
    return -temperature * (special.logsumexp(exponents) + np.log(spacing))


def build_two_optima(dim, **changes):
    problem = hd.PIDEProblem(
        lambda x: compute_two_wells(x[..., 0]) + norm2(x[..., 1:]) / 10,
        lambda control: norm2(control) / 4,
        lambda control: control,
        0.2,
        [0] * dim,
        (0, 1),
        terminal=True,
        control=hd.Control([-np.inf] * dim, [np.inf] * dim),
    )
    expected = integrate_cole_hopf(compute_two_wells, 0, 0.2, 0.02) + (dim - 1) * 0.01 * np.log(1.4)
    return problem.replace(**changes), expected


def build_quadratic_control(g, x0, sigma, sign=-1, horizon=1):
    return hd.PIDEProblem(g, lambda grad_u: sign * norm2(grad_u) / 2, 0, sigma, x0, (0, horizon))


def run_search(problem, seed=0, explore_drift=None):
    engine = Engine(Equation(problem, "float32"), tf.distribute.get_strategy())
    if explore_drift is not None:
        solver = hd.DeepSplitting(explore_drift=explore_drift)
        explore_drift = solver.bind_explore_drift(type("Job", (), {"engine": engine}))
    return search_branches(engine, np.random.default_rng(seed), explore_drift, 2.5)


def test_search_finds_both_optima_in_100_dimensions():
    costs = run_search(build_two_optima(100)[0])["costs"]
    np.testing.assert_allclose(costs, TWO_COSTS, rtol=1e-2)


def test_search_finds_the_best_combination_of_separable_wells():
    problem = build_quadratic_control(
        lambda x: tf.reduce_sum(compute_tilted_well(x), -1), [0.25] * 24, 0.12
    )
    x = np.linspace(-2, 2, 4001)
    expected = 24 * np.min(compute_tilted_well(x) + (x - 0.25) ** 2 / 2)
    assert run_search(problem)["costs"][0] == pytest.approx(expected, rel=1e-3)


def test_explore_drift_seeds_the_search():
    """The well has radius 0.3 at distance 2 in 20 dimensions, and g is constant outside it."""
    centre = np.random.default_rng(1).standard_normal(20).astype("float32")
    centre *= 2 / np.linalg.norm(centre)
    problem = build_quadratic_control(
        lambda x: tf.minimum(50 * norm2(x - centre), 4.5), [0] * 20, 0.02
    )
    costs = run_search(problem, explore_drift=centre)["costs"]
    np.testing.assert_allclose(costs, [2 * 100 / 101, 4.5], rtol=1e-2)


@pytest.mark.parametrize("drift", [0, lambda x: -x])
def test_convex_problem_has_no_other_branch(drift):
    problem = build_quadratic_control(
        lambda x: tf.reduce_sum(3 * tf.sqrt(1 + x * x) + 0.1 * x**4, -1), [1, 2, -1, 0], 0.3
    ).replace(mu=drift)
    assert not any(run_search(problem, seed) for seed in range(3))


@pytest.mark.parametrize("dim", [13, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_control_reaches_the_global_optimum(dim):
    problem, expected = build_two_optima(dim)
    assert_right(solve(problem, rtol=1e-2), expected, 1e-2)


@pytest.mark.parametrize(
    ("changes", "offset"),
    [
        ({"events": [hd.Event([0.5], value=lambda u: u + 0.1)]}, 0.1),
        pytest.param({"neumann": (-4, 4)}, 0, marks=pytest.mark.slow),
        pytest.param({"dirichlet": hd.Dirichlet(hd.Box(-4, 4), 20)}, 0, marks=pytest.mark.slow),
        pytest.param({"x0_sample": hd.UniformSampling(-0.2, 0.2)}, 0, marks=pytest.mark.slow),
    ],
    ids=["event", "neumann", "dirichlet", "region"],
)
@pytest.mark.slow
def test_global_optimum_is_reached_with_each_feature(changes, offset):
    problem, expected = build_two_optima(2, **changes)
    solution = solve(problem, rtol=3e-2)
    assert solution.converged
    assert abs(solution.value - expected - offset) <= solution.error < 0.05


@pytest.mark.slow
def test_error_bound_holds_for_tied_optima():
    """Each of the 16 coordinates starts on a ridge, which the noise leaves to either side."""

    def compute_cost(x):
        return (x**2 - 1) ** 2 / (1 + x**2)

    problem = build_quadratic_control(lambda x: tf.reduce_sum(compute_cost(x), -1), [0] * 16, 0.2)
    solution = hd.solve(problem, rtol=0.2, seed=0)
    assert (
        abs(solution.value - 16 * integrate_cole_hopf(compute_cost, 0, 0.2, 0.04)) <= solution.error
    )


def test_error_bound_holds_behind_a_travelling_shock():
    """u = 2 - tanh(10 (x - 2 t)). The shock has just passed x0, where g is 1."""
    problem = hd.PIDEProblem(
        lambda x: 2 - tf.tanh(10 * x[..., 0]),
        lambda u, grad_u: -u * grad_u[..., 0],
        sigma=0.1**0.5,
        x0=[3.8],
        tspan=(0, 2),
    )
    with pytest.warns(hd.ConvergenceWarning, match="shock"):
        solution = solve(problem, rtol=1e-3)
    assert abs(solution.value - 2 - np.tanh(2)) < min(solution.error, 0.05)


@pytest.mark.parametrize(
    ("g", "x0", "sigma", "seed_count"),
    [
        (lambda x: 1 + x[..., 0] ** 4 / 4, [0], 0.1, 2),
        (norm2, [0.3], 0.5, 8),
        (norm2, [0] * 30, 0.1, 1),
    ],
    ids=["quartic", "pole", "pole_in_30_dimensions"],
)
def test_blow_up_raises_on_every_seed(g, x0, sigma, seed_count):
    """By Cole-Hopf, u = sigma^2 log E exp(g / sigma^2), which is infinite."""
    for seed in range(seed_count):
        with pytest.raises(hd.DivergenceError, match="blows up within tspan"):
            solve(build_quadratic_control(g, x0, sigma, sign=1), seed=seed)


def test_solution_before_its_pole_is_bounded():
    assert not run_search(build_quadratic_control(norm2, [0.3], 0.5, sign=1, horizon=0.49))


def test_timeout_message_names_max_seconds(monkeypatch):
    def diverge(self, *arguments):
        raise hd.DivergenceError("The step is too long.")

    monkeypatch.setattr(Refinement, "_run_attempt", diverge)
    monkeypatch.setattr("highdim_tf._runtime.job.Job.is_out_of_time", True)
    with pytest.raises(hd.DivergenceError, match=r"max_seconds=1 ran out.*max_seconds to 120"):
        solve(build_quadratic_control(norm2, [0.3], 0.5), max_seconds=1)


def test_branch_of_infinite_cost_has_no_effect():
    losses, weights = _compute_soft_minimum(np.array([np.inf, 0.0]), np.ones(2))
    np.testing.assert_array_equal([losses[0], *weights], [0, 0, 0.5])
