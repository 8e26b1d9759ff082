"""What every solver must do, and each one's own settings."""

import gc
import inspect
import math

import keras
import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._simulation import kernel_cache as _compiled
from highdim_tf._solvers.solver import Solver
from highdim_tf._solvers.system_splitting import SystemSplitting
from tests.support import (
    BUMP,
    assert_right,
    growing_bump,
    growing_bump_truth,
    norm2,
    ones,
    solve,
    solve_loosely,
)

SOLVERS = [hd.DeepSplitting(), hd.DeepBSDE(), hd.MultilevelPicard()]
every_solver = pytest.mark.parametrize("solver", SOLVERS, ids=repr)


def test_every_solver_subclass_is_tested():
    def concrete(base):
        actual = {item for child in base.__subclasses__() for item in concrete(child)}
        return actual | (set() if inspect.isabstract(base) else {base})

    # DeepSplitting hands a system to SystemSplitting, which the tests of systems cover.
    assert concrete(Solver) == {type(solver) for solver in SOLVERS} | {SystemSplitting}


@every_solver
@pytest.mark.parametrize("name", ["semilinear_heat", "default_risk", "reaction_diffusion"])
@pytest.mark.slow
def test_catalogue_problem_matches_reference(solver, name):
    solution = solve(hd.problems.get(name), solver, rtol=1e-2)
    assert_right(solution, hd.problems.reference(name).value, 1e-2)


@every_solver
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.slow
def test_coefficients_that_vary_in_time_and_space_match_reference(solver, dtype):
    problem = hd.PIDEProblem(
        g=norm2,
        f=lambda t, u: t * u / 2,
        mu=lambda t, x: -t * x / 2,
        sigma=lambda x: 0.4 * x,
        x0=[1, 2],
        tspan=(0, 1),
    )
    assert_right(solve(problem, solver, rtol=2e-2, dtype=dtype), 5 * math.exp(-0.09), 2e-2)


@every_solver
def test_linear_equation_matches_reference_and_is_seeded(solver):
    first, again, other = (
        solve(growing_bump(f=None), solver, rtol=1e-2, seed=s) for s in (1, 1, 2)
    )
    assert_right(first, BUMP / math.exp(0.5), 1e-2)
    assert (first.value, first.error) == (again.value, again.error)
    assert first.value != other.value


@every_solver
@pytest.mark.slow
def test_blow_up_never_returns_a_number(solver):
    with pytest.raises(hd.DivergenceError):
        solve(hd.PIDEProblem(ones, lambda u: u**2, 0, 0.1, [0], (0, 2)), solver, max_seconds=5)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [8, 32, 128, 512])
def test_blow_up_is_detected_at_every_step_size(steps):
    with pytest.raises(hd.DivergenceError, match=r"near t = (1|0\.9)"):
        solve(hd.PIDEProblem(ones, lambda u: u**2, 0, 0.1, [0], (0, 2)), dt=2 / steps)


@pytest.mark.parametrize(
    ("solver", "changes", "message"),
    [
        (SOLVERS[1], {"neumann": (0, 1)}, "DeepBSDE.*neumann"),
        (SOLVERS[1], {"integral": hd.Integral(lambda u: u, hd.NormalSampling(1))}, "integral"),
        (SOLVERS[1], {"obstacle": lambda x: norm2(x)}, "obstacle"),
        (SOLVERS[2], {"f": lambda grad_u: norm2(grad_u)}, "MultilevelPicard.*gradient"),
        (SOLVERS[2], {"x0_sample": hd.NormalSampling(1)}, "x0_sample"),
    ],
)
def test_unsupported_problem_is_rejected_by_name(solver, changes, message):
    with pytest.raises(ValueError, match=message):
        solve(growing_bump(**changes), solver)


def test_deep_bsde_uses_the_gradient_term():
    assert_right(solve(hd.problems.hjb_10(), hd.DeepBSDE(), rtol=3e-3), 4.49293, 3e-3)


def test_picard_with_an_integral_in_a_box_matches_reference():
    solution = solve(hd.problems.nonlocal_allen_cahn(5, 0.5), hd.MultilevelPicard(), rtol=1e-2)
    assert_right(solution, hd.problems.reference("nonlocal_allen_cahn", 5, 0.5).value, 1e-2)
    with pytest.raises(ValueError, match="at x0 alone"):
        solution(0.5)


def test_picard_with_too_few_levels_reports_it():
    problem = hd.PIDEProblem(ones, lambda u: u, 0, 0.1, [0], (0, 1))
    with pytest.warns(hd.ConvergenceWarning, match="raise levels"):
        solution = solve(problem, hd.MultilevelPicard(levels=3))
    assert solution.value == pytest.approx(1 + 1 + 1 / 2 + 1 / 6, rel=1e-2)
    assert solution.error > math.e - solution.value


@pytest.mark.slow
def test_julia_manual_example_matches_reference():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(60, "tanh"), keras.layers.Dense(1), keras.layers.Lambda(tf.square)]
    network = keras.Sequential([keras.Input((10,)), *layers])
    before = network.get_weights()
    solver = hd.DeepSplitting(
        network, mc_draws=10, learning_rates=[5e-3, 1e-3], maxiters=(600, 150)
    )
    solution = solve(hd.problems.nonlocal_allen_cahn(10, 0.5), solver, dt=0.1, rtol=1e-2)
    assert_right(solution, hd.problems.reference("nonlocal_allen_cahn", 10, 0.5).value, 1e-2)
    assert [len(losses) for losses in solution.losses] == [1, 600, 150, 150, 150, 150]
    far_out = np.random.default_rng(0).normal(size=(100, 10)) * 5
    assert np.min(solution.networks[-1](far_out)) >= 0
    for old, new in zip(before, network.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


def test_unbuilt_network_is_seeded_and_left_unbuilt():
    network = keras.Sequential([keras.layers.Dense(16, "silu"), keras.layers.Dense(1)])
    solver = hd.DeepSplitting(network, maxiters=60, batch_size=64)
    first, second = (solve(growing_bump(), solver, dt=0.5, rtol=0.05) for _ in range(2))
    assert first.value == second.value
    assert not network.built


def test_user_optimizer_keeps_its_learning_rate_and_bound_covers_the_fit_error():
    optimizer = keras.optimizers.SGD(1e-12)
    solver = hd.DeepSplitting(optimizer=optimizer, maxiters=30)
    problem = hd.PIDEProblem(norm2, lambda grad_u: -norm2(grad_u) / 4, 0, 1, [0] * 2, (0, 0.5))
    with pytest.warns(hd.ConvergenceWarning, match="fit.*maxiters"):
        solution = solve(problem, solver, dt=0.125, max_seconds=5)
    assert np.ptp(solution.networks[-1](np.eye(2) * [1, 2])) < 1e-6
    assert abs(solution.value - 2 * math.log(1.5)) < solution.error
    assert int(optimizer.iterations) == 0


def test_abstol_stops_training_and_verbose_reports(capsys):
    solver = hd.DeepSplitting(optimizer="Adam", learning_rates=1e-2, maxiters=3000, abstol=2e-2)
    solution = solve(growing_bump(), solver, dt=0.5, rtol=0.05, verbose=True, verbose_rate=2)
    for losses in solution.losses[1:]:
        assert losses[-1] < 2e-2
        assert len(losses) < 1000
    assert "step 1/2, t = 0.5, iteration 2: loss" in capsys.readouterr().out


def test_explore_drift_moves_the_training_but_not_the_answer():
    far = [3.5, 0.3, 0.3]
    problem = growing_bump(g=lambda x: tf.exp(-norm2(x) / 2) + x[..., 0], sigma=[0.1, 0.5, 0.5])
    plain = solve(problem)
    explored = solve(problem, hd.DeepSplitting(explore_drift=lambda x: [4, 0, 0] + 0 * x))
    assert abs(plain.value - explored.value) < plain.error + explored.error
    assert not plain.covers(0.2, far)
    assert explored(0.2, far) == pytest.approx(3.5 * math.exp(0.1), rel=5e-3)


def test_only_a_changed_captured_number_triggers_retracing(monkeypatch):
    rate, shift = 0.5, tf.Variable(0.0)
    problem = growing_bump(f=lambda u: rate * u, g=lambda x: tf.exp(-norm2(x) / 2) + shift)
    first = solve(problem)
    with monkeypatch.context() as patch:
        patch.setattr("highdim_tf._simulation.blocks.CALLS_BEFORE_FUSION", math.inf)
        patch.setattr(tf.compat.v1, "wrap_function", lambda *_: pytest.fail("Traced again."))
        moved = solve(problem.replace(x0=[0.5, 0, 0]), seed=1)
    assert_right(moved, growing_bump_truth(1, [0.5, 0, 0]))
    rate = -0.5
    assert_right(solve(problem), BUMP / math.e)
    before = first(0.5)
    shift.assign(1)
    assert_right(solve(problem), BUMP / math.e + math.exp(-0.5))
    assert first(0.5) == before


@pytest.mark.slow
def test_sweep_over_equations_keeps_a_bounded_number_of_graphs():
    def graphs():
        gc.collect()
        return sum(isinstance(item, tf.Graph) for item in gc.get_objects())

    counts = []
    # Each shape is another equation for the cache; another value would not be.
    for size in range(1, _compiled.CACHED_EQUATIONS + 5):
        rates = np.full(size, 0.5, "float32")
        solve_loosely(growing_bump(f=lambda u, rates=rates: tf.reduce_mean(rates) * u), rtol=1)
        counts.append(graphs())
    assert counts[-1] <= counts[-4]
