"""The residual estimator corrects the model's error on every kind of path."""

import math

import numpy as np
import pytest
import tensorflow as tf
from scipy.integrate import quad
from scipy.stats import norm

import highdim_tf as hd
from benchmarks.suite import coupled, further
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation import remainder
from highdim_tf._estimation.moments import JOINT, compute_covariance
from highdim_tf._estimation.path_groups import compute_pooling_gain
from highdim_tf._estimation.residual import (
    COLUMN_COUNT,
    DEFECT,
    SECOND_ORDER,
    Level,
    simulate_residual,
)
from highdim_tf._model.design import design_features
from highdim_tf._model.time_basis import TimeBasis
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation.engine import Engine
from tests.support import assert_right, norm2, solve

DIM = 40
MAXIMUM = quad(lambda z: z * DIM * norm.pdf(z) * norm.cdf(z) ** (DIM - 1), -8, 8)[0]


def build_maximum_problem(f=None):
    return hd.PIDEProblem(lambda x: tf.reduce_max(x, -1), f, 0, 1, [0] * DIM, (0, 1), terminal=True)


def test_varying_control_keeps_the_order_for_an_inaccurate_model():
    def f(x, grad_u):
        return -tf.reduce_sum(x * grad_u, -1)

    equation = Equation(hd.PIDEProblem(norm2, f, 0, 0, [1], (0, 1)), "float64")
    engine, rng = Engine(equation, tf.distribute.get_strategy()), np.random.default_rng(0)
    features = design_features(rng.random((64, 1)), [], 1)[0]

    def error(steps):
        nodes, x = np.linspace(0, 1, steps + 1), engine.to_device(np.ones((1, 1)), 1)
        model = ValueFunction.from_g(equation, TimeBasis.from_nodes(equation, nodes), features)
        model.diagnostics.scale = np.ones(1)
        start = engine.evaluate_model(model, 0, 1, x, rng)
        noise = engine.sample_noise(x, nodes, rng)
        actual = simulate_residual(engine, model, Level(nodes, 1, order=2), start, noise, 0)
        return start["u"].values()[0] + actual.sums.values()[0, DEFECT] - math.exp(-2)

    assert math.log2(error(32) / error(64)) == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize(("rate", "kernel_rate"), [(-0.5, 2), (0, 1), (-6, 5)])
def test_adjoint_jumps_keep_the_order_for_an_inaccurate_model(rate, kernel_rate):
    """The equation is linear, so one Newton step from g must solve it."""
    integral = hd.Expectation(lambda u_y: kernel_rate * u_y, hd.NormalSampling(1, shifted=True))
    problem = hd.PIDEProblem(1, lambda u: rate * u, 0, 0, [0], (0, 1), integral=integral)
    equation, nodes = Equation(problem, "float64"), np.linspace(0, 1, 25)
    engine, rng = Engine(equation, tf.distribute.get_strategy()), np.random.default_rng(0)
    features = design_features(rng.random((64, 1)), [], 1)[0]
    model = ValueFunction.from_g(equation, TimeBasis.from_nodes(equation, nodes), features)
    model.diagnostics.scale, x = np.ones(1), engine.tile_x0(rows=2**14)
    start, noise = engine.evaluate_model(model, 0, 1, x, rng), engine.sample_noise(x, nodes, rng)
    sums = simulate_residual(engine, model, Level(nodes, 1, order=2), start, noise, 0).sums
    assert sums.values()[:, DEFECT].mean() == pytest.approx(math.expm1(rate + kernel_rate), 0.01)


def test_payoff_with_poor_control_variate_uses_the_single_step_level(estimators):
    assert_right(solve(build_maximum_problem(lambda u: 0.3 * abs(u))), math.exp(0.3) * MAXIMUM)
    last = estimators[-1]
    steps = {
        kind: len(last.richardson.levels[max(kind, 0)].nodes) - 1 for kind in last.moments.counts
    }
    (single,) = (kind for kind in steps if steps[kind] == 1)
    assert last.moments.counts[single] > 0.8 * last.path_count
    # On Sobol points a path's variance counts for far less than on the joint batch's random ones.
    joint, own = (compute_covariance(last.moments.sums[kind]) for kind in (JOINT, single))
    assert (
        own[DEFECT, DEFECT]
        < 0.6 * joint[COLUMN_COUNT * single + DEFECT, COLUMN_COUNT * single + DEFECT]
    )


@pytest.mark.slow
def test_mean_hessian_variate_has_mean_zero_and_cancels_a_quadratic_form(estimators):
    case = coupled.case("regulator", coupled.regulator, 20)
    assert_right(solve(case.problem(), rtol=3e-3), case.truth(), 3e-3)
    last = estimators[-1]
    moments = last.moments.sums[JOINT]
    covariance = compute_covariance(moments)[:COLUMN_COUNT, :COLUMN_COUNT]
    first, both = (
        1 / np.linalg.inv(covariance[:n, :n])[DEFECT, DEFECT]
        for n in (SECOND_ORDER, SECOND_ORDER + 1)
    )
    assert last.model.is_network and both < first / 10
    noise = np.sqrt(covariance[SECOND_ORDER, SECOND_ORDER] / moments[0, 0])
    assert abs(last.moments.get_mean(0, SECOND_ORDER)) < 3.5 * noise


def test_path_group_noise_adds_no_regret():
    rng = np.random.default_rng(0)
    margin, noise = rng.uniform(-5, 5, 10**6), rng.normal(0, 0.5, 10**6)
    recorded = 0.3 + noise
    plain = remainder._compute_regret(margin, recorded).mean()
    net = plain - remainder._compute_noise_regret(margin + recorded, np.array(0.5)).mean()
    assert net == pytest.approx(0.3**2 / 20, rel=0.1) and plain > 3 * net


def test_pooled_bound_is_tighter_and_holds():
    """Four nodes, whose true mean squares are as large as their noise."""
    estimates, errors = 1 + np.random.default_rng(0).normal(size=(2000, 4)), np.ones(4)
    apart = (estimates.clip(0) + errors).mean(1)
    pooled = apart - [compute_pooling_gain(row, errors) for row in estimates]
    assert pooled.mean() < 0.75 * apart.mean()
    assert np.mean(remainder.SAFETY_FACTOR * pooled >= 1) > 0.97


@pytest.mark.slow
def test_labelled_paths_replace_a_noisy_remainder_of_a_gradient_term(estimators):
    case = further.ambiguous_straddle()
    assert_right(solve(case.problem()), case.truth())
    last = estimators[-1]
    assert (
        last.is_labelled
        and not last.model.is_network
        and last.error_parts.fit < 2e-4 * last.magnitude
    )


def test_large_rate_does_not_overflow_in_a_single_step():
    def f(t, u):
        return 1000 * (1 - t) ** 40 * u * (1 - u)

    # u = 0 is unstable, and the rate there is 1000 at x0.
    solution = solve(hd.PIDEProblem(0, f, 0, 1, [0], (0, 1), terminal=True), dt=0.02, atol=1e-6)
    assert solution.value == pytest.approx(0, abs=1e-6)


def test_single_step_level_does_not_hide_an_interior_rare_event():
    def f(t, x):
        return 40 * tf.sin(math.pi * t) ** 4 * tf.cast(x[..., 0] < -2.4, x.dtype)

    rare = quad(lambda t: 40 * math.sin(math.pi * t) ** 4 * norm.cdf(-2.4 / math.sqrt(t)), 0, 1)[0]
    for seed in range(3):
        assert_right(solve(build_maximum_problem(f), rtol=4e-3, seed=seed), MAXIMUM + rare, 4e-3)


@pytest.mark.slow
def test_payoff_that_vanishes_on_a_boundary_keeps_u_in_range():
    case = further.island_epidemic()
    solution = solve(case.problem(), rtol=6e-2)
    boundary = np.c_[np.linspace(0, 2, 50), np.ones(50)]
    fraction = np.concatenate(
        [solution(t, boundary[solution.covers(t, boundary)]) for t in solution.ts[1:]]
    )
    assert -0.05 < fraction.min() < fraction.max() < 0.8
