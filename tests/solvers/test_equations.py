"""Each term of the equation against an independent reference."""

import math

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.optimize import brentq

import highdim_tf as hd
from benchmarks.suite import classical
from tests.support import assert_right, geometric_mean, norm2, ones, relative_rms, solve

NON_LOCAL = ("fisher_kpp", "nonlocal_competition", "nonlocal_sine_gordon", "nonlocal_allen_cahn")
PUBLISHED = [(name, dim) for name in (*NON_LOCAL, "replicator_mutator") for dim in (1, 10)]
PUBLISHED += [(name, 100) for name in ("allen_cahn", "hjb", "hjb_10", "hjb_20")]


@pytest.mark.parametrize(("name", "dim"), [*PUBLISHED, ("strong_competition", 10), ("hjb", 1000)])
def test_published_equation_matches_reference(name, dim):
    assert_right(solve(hd.problems.get(name, dim)), hd.problems.reference(name, dim).value)


@pytest.mark.slow
def test_gradient_term_receives_the_unscaled_gradient():
    problem = hd.PIDEProblem(norm2, lambda grad_u: -norm2(grad_u), 0, 2**0.5, [0] * 5, (0, 0.5))
    assert_right(solve(problem), 2.5 * math.log(3))


def test_exchange_option_has_margrabes_price():
    problem = hd.PIDEProblem(
        g=lambda x: tf.nn.relu(x[..., 0] - x[..., 1]),
        f=lambda u: -0.05 * u,
        x0=[100, 95],
        tspan=(0, 1),
        terminal=True,
        process=hd.GeometricBrownianMotion(0.05, [0.2, 0.3], [[1, 0.7], [0.7, 1]]),
    )
    assert_right(solve(problem), classical.margrabe([100, 95], [0.2, 0.3], 0.7, 1))


def test_ornstein_uhlenbeck_is_exact_in_one_step():
    rate, mean, volatility = np.array([0, 3.0]), 1.0, 0.5
    process = hd.OrnsteinUhlenbeck(rate, mean, volatility)
    solution = solve(hd.PIDEProblem(norm2, x0=[2, 2], tspan=(0, 1), process=process), dt=1)
    variance = volatility**2 * (1 + -math.expm1(-6) / 6)
    assert_right(solution, ((mean + np.exp(-rate)) ** 2).sum() + variance)
    assert solution.error_parts.time_step == 0


@pytest.mark.slow
def test_one_common_noise_matches_reference():
    problem = hd.PIDEProblem(
        lambda x: x[..., 0] * x[..., 1], sigma=[[1], [2]], x0=[1, 1], tspan=(0, 1)
    )
    for seed in range(4):
        solution = solve(problem, seed=seed)
        assert_right(solution, 3)
        np.testing.assert_allclose(solution.gradient(1), [1, 1], rtol=2e-3)


@pytest.mark.parametrize("terminal", [False, True])
def test_user_functions_receive_time_in_tspan(terminal):
    """For g = x and mu = t - x the mean is linear, and the order of the times matters."""
    problem = hd.PIDEProblem(
        lambda x: x[..., 0], None, lambda t, x: t - x, 0.1, [1], (1, 2), terminal=terminal
    )
    assert_right(solve(problem), 1 + 1 / math.e if terminal else 2 - 2 / math.e)


def test_breakpoints_are_on_the_grid():
    problem = hd.PIDEProblem(
        g=norm2,
        f=lambda t, u: tf.where(t < 0.37, 1.0, -0.5) * u,
        sigma=lambda t: tf.where(t <= 0.37, 0.2, 1.0),
        x0=[1],
        tspan=(0, 1),
        breakpoints=0.37,
    )
    solution = solve(problem)
    assert np.isclose(solution.ts, 0.37).any()
    assert_right(solution, math.exp(0.37 - 0.315) * (1 + 0.04 * 0.37 + 0.63))


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampler",
    [
        hd.NormalSampling(0.6),
        hd.NormalSampling(3),
        hd.NormalSampling(1, shifted=True),
        tfp.distributions.StudentT(5, 0.0, 0.6),
    ],
    ids=["matched", "wide", "shifted", "tfp"],
)
def test_integral_is_the_same_under_any_sampler_with_its_support(sampler):
    kernel = hd.Integral(lambda y, u_y: u_y * tf.exp(-2 * norm2(y)) / 2, sampler)
    problem = hd.PIDEProblem(ones, sigma=0.3, x0=[0, 0], tspan=(0, 1), integral=kernel)
    assert_right(solve(problem, rtol=3e-3), math.exp(math.pi / 4), 3e-3)


def test_listed_integrals_add_and_expectation_is_a_mean():
    box = hd.UniformSampling(0, [2, 1.5])
    terms = [hd.Integral(lambda u_y: 0.2 * u_y, box), hd.Expectation(lambda u, u_y: -u * u_y, box)]
    problem = hd.PIDEProblem(ones, sigma=0.3, x0=[1, 1], tspan=(0, 1), integral=terms)
    assert_right(solve(problem), 0.6 / (1 - 0.4 * math.exp(-0.6)))


def test_integral_over_a_small_box_far_from_the_origin_matches_reference():
    term = hd.Integral(lambda u_y: 100 * u_y, hd.UniformSampling(99.97, 100.07))
    problem = hd.PIDEProblem(ones, sigma=0.01, x0=[100, 100], tspan=(0, 1), integral=term)
    assert_right(solve(problem), math.e)


def test_integrand_receives_both_gradients():
    """u = a(t) x with a' = a / 2 + a / 4."""
    term = hd.Expectation(
        lambda x, grad_u, grad_u_y: x[..., 0] * (grad_u[..., 0] / 2 + grad_u_y[..., 0] / 4),
        hd.NormalSampling(0.3, shifted=True),
    )
    problem = hd.PIDEProblem(lambda x: x[..., 0], sigma=0.3, x0=[1], tspan=(0, 1), integral=term)
    assert_right(solve(problem, rtol=5e-3), math.exp(0.75), 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("draws", [None, 2])
def test_f_takes_integrals_by_name(draws):
    crowding = hd.Expectation(lambda y, u_y: u_y * norm2(y), hd.NormalSampling(0.5**0.5))
    problem = hd.PIDEProblem(
        ones, lambda u, c: u / (1 + c), 0, 0.3, [0, 0], (0, 1), integral={"c": crowding}
    )
    rtol = 0.15 if draws else 1e-3
    solution = solve(problem, hd.DeepSplitting(mc_draws=draws), rtol=rtol)
    assert_right(solution, brentq(lambda u: math.log(u) + u - 2, 1, 2), rtol)
    assert solution.error_parts.draws > (1e-2 if draws else 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mu", "sigma", "kernel_scale"),
    [
        ([-0.8, 0.6], [[0.5, 0], [0, 0.4]], None),
        ([0, 0], [[0.5, 0], [0.32, 0.24]], None),
        ([0, 0], [[0.5, 0], [0, 0.4]], 0.3),
    ],
    ids=["drift", "correlation", "kernel at a wall"],
)
def test_neumann_box_matches_finite_differences(mu, sigma, kernel_scale):
    low, high, x0 = [0, -0.5], [1.5, 0.5], [0.2, 0.35]
    h = kernel_scale and (lambda u, u_y: -u * u_y)
    problem = hd.PIDEProblem(
        g=lambda x: 1 + 0.6 * tf.sin(2 * x[..., 0] - 3 * x[..., 1]),
        f=lambda u: u * (1 - u / 2),
        mu=mu,
        sigma=sigma,
        x0=x0,
        tspan=(0, 0.5),
        neumann=(low, high),
        integral=h and hd.Expectation(h, hd.NormalSampling(kernel_scale, shifted=True)),
    )
    expected = classical.solve_box(
        lambda x: 1 + 0.6 * np.sin(2 * x[..., 0] - 3 * x[..., 1]),
        *(low, high, x0, 0.5),
        **{"sigma": sigma, "mu": mu, "f": problem.f, "rtol": 1e-4},
        **({"h": h, "kernel_scale": kernel_scale} if h else {}),
    )
    assert_right(solve(problem, rtol=3e-3), expected, 3e-3)


def test_step_wider_than_the_box_and_a_half_line_matches_reference():
    problem = hd.PIDEProblem(
        lambda x: x[..., 0] + x[..., 1],
        sigma=[5, 1],
        x0=[1, 0],
        tspan=(0, 1),
        neumann=([1, 0], [1.2, math.inf]),
    )
    assert_right(solve(problem, dt=1, rtol=3e-3), 1.1 + math.sqrt(2 / math.pi), 3e-3)


@pytest.mark.slow
def test_replicator_mutator_over_a_region_matches_reference():
    region = hd.UniformSampling(-0.25, 0.25)
    solution = solve(hd.problems.replicator_mutator(10, 0.5).replace(x0_sample=region), rtol=1e-2)
    x = np.random.default_rng(0).uniform(-0.25, 0.25, (2000, 10))
    variance = 0.1 * (0.05 + 0.1 * math.tanh(0.05)) / (0.1 + 0.05 * math.tanh(0.05))
    expected = (2 * np.pi * variance) ** -5 * np.exp(-(x**2).sum(1) / (2 * variance))
    assert relative_rms(solution(0.5, x), expected) < solution.region_error < 1e-2


@pytest.mark.slow
def test_neumann_problem_over_an_off_centre_box_matches_reference():
    low, side = np.array([0.5, -1, 2, 0]), np.array([1.5, 2, 1, 3])
    waves = np.pi / side
    problem = hd.PIDEProblem(
        g=lambda x: 2 + tf.reduce_sum(tf.cos(waves * (x - low)), -1) / 3,
        sigma=0.6,
        tspan=(0, 1),
        neumann=(low, low + side),
        x0_sample=hd.UniformSampling(low, low + side),
        integral=hd.Integral(lambda u_y: u_y / 30, hd.UniformSampling(low, low + side)),
    )
    solution = solve(problem, rtol=1e-2)
    x = low + side * np.random.default_rng(0).random((2000, 4))
    expected = 2 * math.exp(0.3) + np.cos(waves * (x - low)) @ np.exp(-0.18 * waves**2) / 3
    assert relative_rms(solution(1, x), expected) < solution.region_error < 1e-2


def test_region_from_a_tfp_distribution_matches_reference():
    region = tfp.distributions.MultivariateNormalDiag([1.0, 2.0], [0.3, 0.1])
    solution = solve(hd.PIDEProblem(norm2, sigma=0.5, tspan=(0, 1), x0_sample=region), rtol=3e-3)
    assert_right(solution, 5.5, 3e-3)
    assert solution(1, [1.2, 2]) == pytest.approx(5.94, rel=3e-3)


@pytest.mark.slow
def test_one_solve_covers_a_family_of_baskets():
    problem = hd.PIDEProblem(
        g=lambda x, strike: tf.nn.relu(geometric_mean(x) - strike),
        f=lambda u: -0.05 * u,
        x0=[100] * 10,
        tspan=(0, 1),
        terminal=True,
        process=hd.GeometricBrownianMotion(0.05, lambda volatility: volatility),
        parameters={"volatility": (0.1, 0.5), "strike": (80, 120)},
    )

    @np.vectorize
    def price(volatility, strike):
        own, dividend = classical.geometric_basket(10, volatility)
        return classical.black_scholes(100, strike, 1, own, 0.05, dividend)

    solution, rng = solve(problem, rtol=1e-2), np.random.default_rng(0)
    volatility, strike = rng.uniform(0.1, 0.5, 300), rng.uniform(80, 120, 300)
    values = {"volatility": volatility, "strike": strike}
    assert relative_rms(solution(0, **values), price(volatility, strike)) < 1e-2
    gradient = price(volatility, strike + 0.5) - price(volatility, strike - 0.5)
    assert relative_rms(solution.gradient(0, wrt="strike", **values), gradient) < 0.05


@pytest.mark.slow
def test_parameters_in_a_nonlinear_equation_match_reference():
    problem = hd.PIDEProblem(
        g=lambda x: 0.2 * ones(x),
        f=lambda u, rate: rate * u * (1 - u),
        sigma=lambda x, noise: noise * x,
        x0=[1, 1],
        tspan=(0, 1),
        parameters={"rate": (0.5, 2), "noise": (0.1, 0.2)},
    )
    solution, rate = solve(problem), np.linspace(0.5, 2, 9)
    expected = 1 / (1 + 4 * np.exp(-rate))
    assert relative_rms(solution(1, rate=rate, noise=0.15), expected) < 2e-3
    assert not solution.covers(1, rate=2.1, noise=0.15)
    with pytest.raises(TypeError, match="takes the parameters"):
        solution(1, rate=1)


def test_merton_jump_diffusion_matches_reference():
    compensation = math.expm1(-0.1 + 0.15**2 / 2)
    problem = hd.PIDEProblem(
        g=lambda x: tf.nn.relu(x[..., 0] - 100),
        f=lambda u: -0.05 * u,
        x0=[100],
        tspan=(0, 1),
        terminal=True,
        process=hd.GeometricBrownianMotion(0.05 - compensation, 0.2),
        jumps=hd.Jumps(1, tfp.distributions.Normal(-0.1, 0.15), lambda x, z: x * tf.exp(z)),
    )
    expected = classical.merton_call(100, 100, 1, 0.2, 0.05, 1, -0.1, 0.15)
    assert_right(solve(problem, rtol=5e-3), expected, 5e-3)


def test_jump_rate_may_depend_on_the_state():
    """A pure birth process has the mean x0 e^(rate t)."""
    births = hd.Jumps(lambda x: x[..., 0] / 2, tfp.distributions.Deterministic(1.0))
    problem = hd.PIDEProblem(lambda x: x[..., 0], sigma=0, x0=[3], tspan=(0, 1), jumps=births)
    assert_right(solve(problem, rtol=5e-3), 3 * math.exp(0.5), 5e-3)


def basket_put(dim, spot=100, **changes):
    def payoff(x):
        return tf.nn.relu(100 - geometric_mean(x))

    process = hd.GeometricBrownianMotion(0.05, 0.3, 0.3)
    problem = hd.PIDEProblem(
        payoff, lambda u: -0.05 * u, x0=[spot] * dim, tspan=(0, 1), process=process, obstacle=payoff
    )
    return problem.replace(terminal=True, **changes)


@pytest.mark.slow
@pytest.mark.parametrize("dates", [None, [0.3, 0.55, 1]], ids=["American", "Bermudan"])
def test_basket_put_matches_binomial_tree(dates):
    volatility, dividend = classical.geometric_basket(20, 0.3, 0.3)
    expected = classical.binomial_tree(
        lambda s: np.maximum(100 - s, 0), 100, 1, volatility, 0.05, dividend, exercise_times=dates
    )
    solution = solve(basket_put(20, exercise_times=dates), rtol=5e-3)
    assert_right(solution, expected, 5e-3)
    points = np.outer([78, 100, 120], np.ones(20))
    assert solution.exercise(0.55, points).tolist() == [True, False, False]
    assert solution(0.55, points[0]) == pytest.approx(22, rel=1e-5)
    assert solution.exercise(0.5, points[0]) == (dates is None)


def test_immediate_exercise_gives_the_payoff():
    assert_right(solve(basket_put(2, spot=55), rtol=1e-2), 45, 1e-2)
