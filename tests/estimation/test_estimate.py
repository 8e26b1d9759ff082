"""Gradients at x0, `estimate` and `simulate`, against closed forms."""

import math
import pickle

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.stats import norm

import highdim_tf as hd
from benchmarks.suite import options
from highdim_tf._model.anchor import Anchor
from highdim_tf._solution.surface import Surface
from tests.support import (
    black_scholes,
    european,
    geometric_mean,
    growing_bump,
    growing_bump_truth,
    norm2,
    regulator,
    relative_rms,
    solve,
)


def assert_within_bound(actual, expected):
    """Assert the bound, with a margin for the entries that a 95% bound misses."""
    assert np.shape(actual.value) == np.shape(actual.error) == np.shape(expected)
    assert actual.converged
    assert np.all(np.abs(actual.value - expected) <= 1.6 * actual.error), (actual, expected)


def assert_gradient(solution, t, expected, within):
    deviation = np.abs(solution.gradient(t) - expected)
    assert np.all(deviation <= 1.6 * solution.gradient_error), (deviation, solution.gradient_error)
    assert np.linalg.norm(solution.gradient_error) <= within * np.linalg.norm(expected)


@pytest.fixture(scope="module")
def call():
    strike, volatility = tf.Variable(100.0), tf.Variable(0.2)
    problem = european(lambda x: tf.nn.relu(x[..., 0] - strike), volatility=volatility)
    return problem, solve(problem, rtol=3e-3), strike, volatility


def test_gradient_of_a_digital_option_matches_reference():
    solution = solve(european(lambda x: tf.cast(x[..., 0] > 100, x.dtype)), rtol=3e-3)
    assert_gradient(solution, 0, [math.exp(-0.05) * norm.pdf(0.15) / 20], 0.1)


@pytest.mark.slow
def test_gradient_of_an_average_in_a_coordinate_without_noise_matches_reference():
    problem, expected = options.average(2)
    # With this seed, few of the pilot's short steps cross the kink.
    solution = solve(problem, rtol=1e-2, seed=9)
    assert_gradient(solution, 0, [norm.cdf(-0.2 * 3**0.5)] * 2, 0.15)
    x = hd.simulate(problem.replace(tspan=(0, 0.3)), paths=300, seed=0).x[:, -1]
    assert relative_rms(solution.gradient(0.3, x), expected(x, 0.7)[1]) < 0.05


@pytest.mark.slow
def test_gradient_of_a_maximum_matches_reference():
    """The starts differ, so some coordinates lead and few of the others ever win."""
    problem, expected = options.best_of(20)
    solution = solve(problem, rtol=3e-3)
    assert_gradient(solution, 0, expected(problem.x0[None])[1][0], 0.15)
    x = problem.x0 + 0.5**0.5 * np.random.default_rng(0).standard_normal((100, 20))
    assert relative_rms(solution.gradient(0.5, x), expected(x, 0.5)[1]) < 0.1


@pytest.mark.slow
def test_all_evaluation_methods_return_the_same_gradient(tmp_path):
    problem = european(lambda x: tf.nn.relu(100 - x[..., 0]))
    solution, other = (solve(problem, rtol=1e-2) for _ in range(2))
    x = tf.constant([[100.0]])
    with tf.distribute.OneDeviceStrategy("CPU:1").scope(), tf.GradientTape() as tape:
        tape.watch(x)
        u = other(0, x)
    gradient = solution.gradient(0)
    assert_gradient(solution, 0, [black_scholes(100, 1)[1] - 1], 0.15)
    np.testing.assert_allclose(tape.gradient(u, x)[0], gradient, rtol=1e-4)
    np.testing.assert_allclose(u, solution.value, rtol=1e-5)
    solution.export(tmp_path / "export")
    served = tf.saved_model.load(tmp_path / "export").signatures["step_0"](x=x)
    np.testing.assert_allclose(served["grad_u"][0], gradient, rtol=1e-5)
    copy = pickle.loads(pickle.dumps(other))
    np.testing.assert_array_equal(copy.gradient(0), gradient)
    np.testing.assert_array_equal(copy.gradient_error, solution.gradient_error)


def test_greeks_of_a_call_match_reference(call):
    problem, solution, strike, volatility = call
    expected_values = {
        "u": black_scholes(100, 1)[0],
        "gradient": [norm.cdf(0.35)],
        "hessian": [[norm.pdf(0.35) / 20]],
        "time_derivative": -10 * norm.pdf(0.35) - 5 * math.exp(-0.05) * norm.cdf(0.15),
    }
    for quantity, expected in expected_values.items():
        assert_within_bound(hd.estimate(problem, solution, quantity, rtol=2e-2, seed=0), expected)
    assert_within_bound(hd.estimate(problem, solution, volatility, seed=0), 100 * norm.pdf(0.35))
    expected = -math.exp(-0.05) * norm.cdf(0.15)
    assert_within_bound(hd.estimate(problem, solution, strike, seed=0), expected)


@pytest.mark.parametrize("t", [0.3, 0.97])
def test_other_points_and_times_match_reference(call, t):
    spots = np.array([45.0, 95, 100, 130])
    price, delta = black_scholes(spots, 1 - t)
    where = {"t": t, "x": spots[:, None], "seed": 0}
    assert_within_bound(hd.estimate(*call[:2], rtol=2e-3, **where), price)
    actual = hd.estimate(*call[:2], "gradient", **where)
    np.testing.assert_allclose(actual.value[:, 0], delta, atol=1.6 * actual.error.max())


def test_estimate_uses_current_variable_values_and_accepts_a_loaded_solution(call, tmp_path):
    problem, solution, strike, volatility = call
    solution.save(tmp_path / "call.hdtf")
    try:
        strike.assign(110), volatility.assign(0.3)
        actual = hd.estimate(problem, hd.load(tmp_path / "call.hdtf"), seed=0)
    finally:
        strike.assign(100), volatility.assign(0.2)
    assert_within_bound(actual, black_scholes(100, 1, 110, 0.3)[0])


@pytest.mark.slow
def test_greeks_of_a_basket_match_reference():
    assets = options.Basket.drawn(10)
    volatility, expected = tf.Variable(assets.volatilities), assets.greeks()
    problem = assets.problem(volatility)
    solution = solve(problem, rtol=1e-2)
    assert_within_bound(
        hd.estimate(problem, solution, "gradient", rtol=5e-3, seed=0), expected["deltas"]
    )
    assert_within_bound(
        hd.estimate(problem, solution, volatility, rtol=2e-2, seed=0), expected["vegas"]
    )
    assert_within_bound(
        hd.estimate(problem, solution, "hessian", rtol=8e-2, seed=0), expected["gammas"]
    )


def test_finite_differences_add_discontinuities_that_reverse_mode_misses():
    """Far from the origin, the shortest differences span few floats."""

    def g(x):
        mean = tf.reduce_mean(x - 1000, -1)
        return mean + tf.cast(mean > 0, x.dtype)

    problem = hd.PIDEProblem(g, sigma=1, x0=[1000] * 9, tspan=(0, 1))
    actual = hd.estimate(problem, solve(problem, rtol=3e-2), "gradient", rtol=3e-2, seed=0)
    assert_within_bound(actual, [(1 + 3 * norm.pdf(0)) / 9] * 9)


def geometric_basket(spots, volatilities, correlation):
    variance = volatilities @ correlation @ volatilities / len(spots) ** 2
    forward = np.exp(np.mean(np.log(spots) - volatilities**2 / 2) + variance / 2)
    return black_scholes(forward, 1, volatility=np.sqrt(variance))[0]


def differences(function, at, step):
    moves = step * np.eye(at.size).reshape(-1, *at.shape)
    gradients = [(function(at + move) - function(at - move)) / (2 * step) for move in moves]
    return np.reshape(gradients, at.shape + np.shape(gradients[0]))


@pytest.mark.slow
def test_correlation_sensitivities_match_reference():
    spots, sigmas, rho = np.full(6, 100.0), np.linspace(0.15, 0.4, 6), 0.4 + 0.6 * np.eye(6)
    correlation = tf.Variable(rho)
    problem = european(lambda x: tf.nn.relu(geometric_mean(x) - 100), x0=spots).replace(
        process=hd.GeometricBrownianMotion(0.05, sigmas, correlation)
    )
    solution = solve(problem, rtol=1e-2)
    expected = differences(lambda c: geometric_basket(spots, sigmas, c), rho, 1e-4) * (
        1 - np.eye(6)
    )
    for seed in range(8):
        assert_within_bound(
            hd.estimate(problem, solution, correlation, rtol=5e-2, seed=seed), expected
        )


@pytest.mark.slow
def test_hessian_of_a_control_problem_matches_reference():
    problem, p, _ = regulator(3, "drift")
    solution = solve(problem, rtol=2e-3)
    assert_gradient(solution, 0, 2 * p @ problem.x0, 0.15)
    assert_within_bound(hd.estimate(problem, solution, "hessian", rtol=5e-2, seed=0), 2 * p)
    paths = hd.simulate(problem, solution, seed=0)
    assert abs(paths.payoff.mean() - solution.value) < 0.03 * paths.payoff.std() + solution.error


@pytest.mark.slow
def test_sensitivity_of_a_nonlinear_equation_in_the_forward_form_matches_reference():
    """Without noise, u is logistic growth from g."""
    rates = tf.Variable([0.2, 0.3, 0.5])
    problem = growing_bump(f=lambda u: tf.reduce_sum(rates) * u * (1 - u), sigma=0)
    solution, g = solve(problem), math.exp(-0.135)
    u = g * math.e / (1 - g + g * math.e)
    assert_within_bound(hd.estimate(problem, solution, rates, seed=0), [u * (1 - u)] * 3)
    assert_within_bound(hd.estimate(problem, solution, "time_derivative", seed=0), u * (1 - u))


@pytest.mark.slow
def test_non_local_terms_and_jumps_match_reference():
    """For g = |x|^2, u gains the variance of the steps to y and of the jumps."""
    weight, rate = tf.Variable(0.8), tf.Variable(1.5)
    problem = hd.PIDEProblem(
        norm2,
        sigma=0.3,
        x0=[1, -0.5],
        tspan=(0, 1),
        integral=hd.Expectation(
            lambda u, u_y: weight * (u_y - u), hd.NormalSampling(0.4, shifted=True)
        ),
        jumps=hd.Jumps(rate, tfp.distributions.Normal([0.0, 0.0], 0.5)),
    )
    solution = solve(problem, rtol=1e-2)
    assert_gradient(solution, 1, [2, -1], 0.2)
    assert_within_bound(hd.estimate(problem, solution, weight, rtol=0.2, seed=0), 2 * 0.4**2)
    assert_within_bound(hd.estimate(problem, solution, rate, rtol=0.25, seed=0), 2 * 0.5**2)


def test_parameters_and_the_time_of_g_match_reference(bump):
    x = np.array([[0.1, 0.2, 0.3]])
    actual = hd.estimate(growing_bump(), bump, t=0, x=x)
    np.testing.assert_allclose(actual.value, growing_bump_truth(0, x), rtol=1e-6)
    problem = hd.PIDEProblem(
        norm2, sigma=lambda c: c, x0=[1], tspan=(0, 1), parameters={"c": (0.5, 1)}
    )
    solution = solve(problem, rtol=3e-2)
    actual = hd.estimate(problem, solution, parameters={"c": [0.5, 0.9]}, seed=0)
    assert_within_bound(actual, [1.25, 1.81])
    paths = hd.simulate(problem, parameters={"c": 0.9}, seed=0)
    assert np.all(paths.x[:, -1] == 1) and paths.x[:, 0].std() == pytest.approx(0.9, rel=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantity": "delta"}, "quantity must be one of"),
        ({"quantity": tf.constant(1.0)}, "quantity must be one of"),
        ({"quantity": tf.Variable(1.0)}, "does not read"),
        ({"quantity": "hessian", "t": 0}, "At the time of g"),
        ({"t": 2}, "t must lie within"),
        ({"x": [1, 2]}, "x must have shape"),
        ({"parameters": {"k": 1}}, "parameters has 'k'"),
        ({"component": "prey"}, "component must be None"),
        ({"rtol": 0}, "both 0"),
        ({"solution": 1.0}, "solution must come from"),
        ({"problem": growing_bump(4)}, "another dimension"),
        ({"problem": growing_bump(tspan=(0, 2))}, "another tspan"),
    ],
)
def test_invalid_arguments_are_rejected(bump, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hd.estimate(**{"problem": growing_bump(), "solution": bump} | arguments)


def test_variable_that_is_also_the_start_is_rejected(bump):
    start = tf.Variable([0.3] * 3)
    with pytest.raises(ValueError, match="given in x0"):
        hd.estimate(growing_bump(x0=start, mu=start), bump, start)


def test_missed_tolerance_warns(call):
    with pytest.warns(hd.ConvergenceWarning, match="misses the tolerance"):
        assert not hd.estimate(*call[:2], rtol=1e-6, seed=0, max_seconds=0.1).converged


def test_simulated_call_matches_reference(call):
    problem, solution = call[:2]
    paths, alone = (hd.simulate(problem, s, paths=20_001, seed=0) for s in (solution, None))
    assert paths.x.shape == (20_001, len(solution.ts), 1) and paths.controls is None
    np.testing.assert_allclose(paths.ts, solution.ts)
    np.testing.assert_allclose(paths.u.mean(0), solution.value * np.exp(0.05 * paths.ts), 0.03)
    for item in (paths, alone):
        assert np.all(item.stopped_at == 1)
        payoff = math.exp(-0.05) * np.maximum(item.x[:, -1, 0] - 100, 0)
        np.testing.assert_allclose(item.payoff, payoff, atol=1e-3)
    assert alone.u is None
    assert hd.simulate(problem.replace(f=lambda u: -u * u), paths=10).payoff is None


@pytest.mark.slow
def test_policy_and_sensitivity_of_a_control_problem_match_reference():
    """With a cost of c a^2 and g = x^2, u is p x^2 and a constant, where p = c / (c + 1 - t)."""
    cost = tf.Variable(1.0)
    problem = hd.PIDEProblem(
        norm2,
        f=lambda control: cost * norm2(control),
        mu=lambda control: control,
        sigma=0.5,
        x0=[1],
        tspan=(0, 1),
        terminal=True,
        control=hd.Control([-np.inf], [np.inf]),
    )
    solution = solve(problem, rtol=1e-2)
    expected = 1 / 4 + (math.log(2) - 1 / 2) / 4
    assert_within_bound(hd.estimate(problem, solution, cost, rtol=5e-2, seed=0), expected)
    paths = hd.simulate(problem, solution, paths=2000, seed=0)
    assert relative_rms(paths.controls, -paths.x / (2 - paths.ts[:, None])) < 0.03


@pytest.mark.slow
def test_estimate_with_dirichlet_boundary_matches_reference():
    """The probability of staying positive is erf(x / sqrt(2 t))."""
    sigma = tf.Variable(1.0)
    boundary = hd.Dirichlet(hd.Box(0, np.inf))
    problem = hd.PIDEProblem(
        1, sigma=sigma, x0=[0.5], tspan=(0, 1), terminal=True, dirichlet=boundary
    )
    solution = solve(problem, rtol=1e-2)
    assert_gradient(solution, 0, [2 * norm.pdf(0.5)], 0.15)
    assert abs(solution(0, [1e-6])) < 1e-4
    actual = hd.estimate(problem, solution, x=[[-1], [1]], seed=0)
    assert_within_bound(actual, [0, 2 * norm.cdf(1) - 1])
    assert_within_bound(hd.estimate(problem, solution, sigma, rtol=5e-2, seed=0), -norm.pdf(0.5))
    paths = hd.simulate(problem, solution, seed=0)
    assert paths.payoff.mean() == pytest.approx(2 * norm.cdf(0.5) - 1, abs=0.015)
    assert np.mean(paths.stopped_at < 0.25) == pytest.approx(2 * norm.cdf(-1), abs=0.015)
    assert np.abs(paths.x[paths.stopped_at < 1, -1]).max() < 1e-4


@pytest.mark.slow
def test_gradient_correction_vanishes_at_a_dirichlet_boundary():
    boundary = hd.Dirichlet(hd.Box(0, np.inf))
    problem = hd.PIDEProblem(1, sigma=1, x0=[0.5], tspan=(0, 1), terminal=True, dirichlet=boundary)
    solution = solve(problem, rtol=1e-2)
    plain = solution._model
    anchor = Anchor(dtype="float32", centre=[0.5], slope=[1.0], inverse_radius=[1.0], duration=1.0)
    x = tf.constant([[-0.1], [1e-6], [0.3], [0.5], [0.9]])
    with tf.GradientTape() as tape:
        tape.watch(x)
        actual, before = (
            Surface(model, solution._domain).get_function("u", "gradient")(np.float64(0), x)
            for model in (plain.replace(anchor=anchor), plain)
        )
    added = (actual["u"] - before["u"]).numpy()
    assert np.abs(added[[0, 1, 3]]).max() < 1e-5 and added[2] < -0.01 < 0.01 < added[4]
    np.testing.assert_allclose(tape.gradient(actual["u"], x), actual["gradient"], atol=1e-4)


@pytest.mark.slow
def test_estimate_with_interior_and_initial_events_matches_reference():
    """Each date doubles x and pays it, so u is (4 + 1 + 2) x."""
    event = hd.Event([0, 0.5], move=lambda x: 2 * x, value=lambda x, u: u + x[..., 0])
    problem = hd.PIDEProblem(
        lambda x: x[..., 0], sigma=0.3, x0=[1], tspan=(0, 1), terminal=True, events=[event]
    )
    solution = solve(problem, rtol=1e-2)
    assert_gradient(solution, 0, [7], 0.1)
    assert_within_bound(hd.estimate(problem, solution, x=[1.2], seed=0), 8.4)
    assert hd.simulate(problem, solution, seed=0).payoff.mean() == pytest.approx(7, rel=0.01)
    with pytest.raises(ValueError, match="does not exist on the date"):
        hd.estimate(problem, solution, "time_derivative")


@pytest.mark.slow
def test_estimate_of_steady_state_matches_reference():
    """The mean time to leave (-1, 1) is 1 - x^2."""
    boundary = hd.Dirichlet(hd.Box(-1, 1))
    problem = hd.PIDEProblem(None, 1, sigma=1, x0=[0.4], tspan=(0, np.inf), dirichlet=boundary)
    solution = solve(problem, rtol=2e-2)
    assert_gradient(solution, 0, [-0.8], 0.25)
    assert_within_bound(hd.estimate(problem, solution, x=[0.1], rtol=3e-2, seed=0), 0.99)
    assert hd.simulate(problem, solution, seed=0).stopped_at.mean() == pytest.approx(0.84, rel=0.04)
    assert solution.surface_error.u < 0.2


@pytest.mark.slow
def test_estimate_of_system_matches_reference():
    """The first is x^2 + t, and the second is `rate` times t x^2 + t^2."""
    rate = tf.Variable(2.0)
    parts = {"first": {"g": norm2}, "second": {"g": 0, "f": lambda first: rate * first}}
    system = hd.PIDESystem(parts, sigma=1, x0=[1], tspan=(0, 1))
    solution = solve(system, rtol=1e-2)
    assert_gradient(solution["second"], 1, [4], 0.15)
    assert_within_bound(
        hd.estimate(system, solution, rate, component="second", rtol=5e-2, seed=0), 2
    )
    paths = hd.simulate(system, solution, component="second", seed=0)
    assert paths.payoff.mean() == pytest.approx(4, rel=0.03)


@pytest.mark.slow
def test_immediate_switch_has_the_gradient_of_the_target_component():
    parts = {
        "idle": {"g": lambda x: x[..., 0] - 1, "obstacle": lambda busy: busy - 0.1},
        "busy": {"g": norm2},
    }
    shared = {"tspan": (0, 1), "terminal": True, "exercise_times": [0]}
    system = hd.PIDESystem(parts, sigma=1, x0=[1], **shared)
    solution = solve(system, rtol=1e-2)
    # Staying idle is worth 0, which no relative tolerance could meet.
    assert solution.converged
    assert_gradient(solution["idle"], 0, [2], 0.15)
    assert_within_bound(hd.estimate(system, solution, x=[2], component="idle", seed=0), 4.9)
