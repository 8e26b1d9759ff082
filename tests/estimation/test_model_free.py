"""Affine equations, solved by discounted payoffs on Sobol points."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.special import ndtr

import highdim_tf as hd
from benchmarks.suite import edges, options
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation.model_free import ModelFreeEstimator
from highdim_tf._estimation.payoff_pilot import run_payoff_pilot
from highdim_tf._estimation.residual import Level
from highdim_tf._fitting.sweep import Sweep
from highdim_tf._pilot.rare_events import RareEvents
from highdim_tf._simulation.conditioning import (
    NotPassiveError,
    check_passive,
    find_passive_coordinate,
)
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.feynman_kac import simulate_payoffs
from highdim_tf._simulation.martingale_variate import VARIATE_NAMES
from highdim_tf._simulation.noise import PathProposal
from highdim_tf._simulation.quasi_random import Replicates, index_replicates
from highdim_tf._solvers.completion import run_locally
from tests.support import assert_right, black_scholes, european, geometric_mean, growing_bump, solve

FINE_STEP_COUNT = np.array([0, 0.1, 0.5, 0.6, 1])


def create_engine(problem):
    return Engine(Equation(problem, "float32"), tf.distribute.get_strategy())


def compute_mean_payoff(problem, steps, xla=False):
    engine, rows = create_engine(problem), index_replicates(4, 2**13)
    x = engine.to_device(np.tile(problem.x0, (len(rows), 1)), 1)
    nodes = np.linspace(0, 1, steps + 1)
    noise = engine.sample_noise(x, nodes, np.random.default_rng(0), replicates=Replicates(0, rows))
    return simulate_payoffs(engine, nodes, x, noise, None, xla)["u"].values().mean()


@pytest.fixture
def estimators(monkeypatch):
    """Collect the estimators that sample more than their trial batch."""
    used, record = set(), ModelFreeEstimator._record_moments

    def recorded(self, *arguments):
        used.update([self] * (self.batch_count > 1))
        record(self, *arguments)

    monkeypatch.setattr(ModelFreeEstimator, "_record_moments", recorded)
    return used


def test_sobol_increments_are_brownian_and_batches_continue_one_another():
    engine = create_engine(growing_bump())

    def increments(first, points):
        replicates = Replicates(3, index_replicates(1, points), first, np.array([1.0, -2, 2]))
        x = engine.to_device(np.zeros((points, 3)), 1)
        noise = engine.sample_noise(
            x, FINE_STEP_COUNT, np.random.default_rng(0), replicates=replicates
        )
        return np.concatenate([item.values() for item in noise.increments], 1)

    whole = increments(0, 2**13)
    np.testing.assert_allclose(
        np.cov(whole.T), np.diag(np.repeat(np.diff(FINE_STEP_COUNT), 3)), atol=2e-3
    )
    np.testing.assert_allclose(increments(2**12, 2**12), whole[2**12 :], atol=1e-6)
    # The end point along the direction takes one value from each of as many equal strata.
    levels = np.sort(ndtr(whole @ np.tile([1, -2, 2], 4) / 3))
    np.testing.assert_allclose(levels, (np.arange(2**13) + 0.5) / 2**13, atol=1e-4)
    # Its position within the strata varies too, or their errors would not cancel.
    assert np.std(levels * 2**13 % 1) > 0.25


@pytest.mark.parametrize(
    ("changes", "is_affine", "is_exact"),
    [
        ({}, True, True),
        ({"f": lambda t, u: t * u}, True, False),
        ({"f": lambda u: u * u}, False, False),
        ({"f": lambda u: tf.nn.relu(u)}, False, False),
        ({"events": [hd.Event(0.5, value=lambda u: tf.minimum(u, 9))]}, False, False),
        ({"dirichlet": hd.Dirichlet(hd.Box(0, np.inf))}, True, True),
        ({"dirichlet": hd.Dirichlet(hd.Box(0, np.inf), 1)}, True, False),
        ({"dirichlet": hd.Dirichlet(hd.Box(0, np.inf)), "f": 1}, True, False),
        ({"dirichlet": hd.Dirichlet(hd.Box(0, 1))}, True, False),
        ({"dirichlet": hd.Dirichlet(hd.Box(0, np.inf)), "sigma": np.tri(3)}, True, False),
    ],
)
def test_model_free_and_exact_step_equations_are_classified(changes, is_affine, is_exact):
    equation = Equation(growing_bump(**changes), "float32")
    assert (equation.is_affine, equation.has_exact_payoffs) == (is_affine, is_exact)


def test_payoffs_include_sources_rates_events_and_jumps():
    """The mean of x is 1 + t until it doubles at t = 1/2."""
    problem = hd.PIDEProblem(
        lambda x: x[..., 0],
        lambda t, x, u: 3 * tf.exp(t * t) * x[..., 0] - 2 * t * u,
        sigma=0.3,
        x0=[1],
        tspan=(0, 1),
        terminal=True,
        jumps=hd.Jumps(10, tfp.distributions.Normal(0.1, 0.01)),
        events=[hd.Event(0.5, lambda x: 2 * x, lambda x, u: u / 2 + x[..., 0])],
    )
    expected = 3 * 0.625 + 1.5 * np.exp(-0.25) + (3 * 1.625 + 3.5 * np.exp(-1)) / 2
    assert compute_mean_payoff(problem, 16) == pytest.approx(expected, rel=4e-3)


def test_rebate_is_discounted_from_the_exit():
    """Brownian motion from 0.5 pays 1 on meeting 0, at a discount rate of 2."""
    boundary = hd.Dirichlet(hd.Box(0, np.inf), 1)
    problem = hd.PIDEProblem(
        0, lambda u: -2 * u, sigma=1, x0=[0.5], tspan=(0, 1), dirichlet=boundary
    )
    assert compute_mean_payoff(problem, 16) == pytest.approx(
        ndtr(1.5) / np.e + np.e * ndtr(-2.5), rel=3e-3
    )


def test_xla_gives_the_same_payoffs_or_falls_back():
    def python_callback(x):
        return tf.reshape(tf.numpy_function(np.cos, [x], x.dtype), tf.shape(x))

    problems = [growing_bump(2, mu=drift) for drift in (lambda x: tf.cos(x), python_callback)]
    actual = [compute_mean_payoff(problem, 4, xla=True) for problem in problems]
    np.testing.assert_allclose(actual, compute_mean_payoff(problems[0], 4), rtol=1e-5)


def test_bound_holds_on_a_digital_in_twenty_dimensions(estimators):
    problem = european(lambda x: tf.cast(geometric_mean(x) > 104, x.dtype), [100] * 20)
    expected = np.exp(-0.05) * ndtr((0.03 - np.log(1.04)) / 0.2 * np.sqrt(20))
    solutions = [solve(problem, seed=seed) for seed in range(4)]
    assert len(estimators) == 4 and all(item.converged for item in solutions)
    for item in solutions:
        assert_right(item, expected)


@pytest.mark.slow
def test_fit_is_deferred_until_evaluation_unless_there_are_callbacks(monkeypatch):
    sweeps, run = [], Sweep.run
    monkeypatch.setattr(Sweep, "run", lambda self: sweeps.append(run(self)))
    problem = european(lambda x: tf.nn.relu(x[..., 0] - 100))
    solution = solve(problem)
    solution.summary()
    assert_right(solution, black_scholes(100, 1)[0])
    assert not sweeps
    recorded = solve(problem, callbacks=[keras.callbacks.History()])
    assert sweeps and (recorded.value, recorded.error) == (solution.value, solution.error)
    copy = pickle.loads(pickle.dumps(solution))
    assert copy(0) == solution(0) == pytest.approx(solution.value, rel=1e-5)
    assert copy(0.5, [110]) == pytest.approx(black_scholes(110, 0.5)[0], rel=3e-3)
    assert len(copy.networks) == len(copy.losses) == len(copy.ts) > 2


def stochastic_volatility(local=lambda s: s, rho=lambda v: -0.5, f=None, drift=lambda s, v: 0 * s):
    def sigma(x):
        s, v = tf.unstack(x, axis=-1)
        root = tf.sqrt(tf.nn.relu(v))
        return [[root * local(s), 0], [rho(v) * root / 2, (1 - rho(v) ** 2) ** 0.5 * root / 2]]

    def mu(x):
        return [drift(x[..., 0], x[..., 1]), 1.5 * (0.04 - x[..., 1])]

    return options.Heston().problem().replace(f=f, mu=mu, sigma=sigma)


def passes_check_passive(engine, x):
    path = {"x": x, "variance": x.shard_like(np.full(x.size, 0.04), "float32")}
    path["left_out"] = x.shard_like(np.random.default_rng(0).standard_normal(x.size), "float32")
    try:
        check_passive(
            engine, path, FINE_STEP_COUNT, find_passive_coordinate(engine, np.array([1, 0]))
        )
    except NotPassiveError:
        return False
    return True


@pytest.mark.parametrize(
    ("changes", "is_passive"),
    [
        ({"f": lambda x, u: -x[..., 1] * u}, True),
        ({"local": lambda s: s * tf.maximum(s / 140, 1)}, False),
        ({"drift": lambda s, v: 100 - s}, False),
        ({"rho": lambda v: -tf.tanh(9 * v)}, False),
        ({"f": lambda x, u: -tf.cast(x[..., 0] < 70, u.dtype) * u}, False),
    ],
)
def test_passive_coordinates_are_classified(changes, is_passive):
    engine = create_engine(stochastic_volatility(**changes))
    ends = engine.to_device(np.random.default_rng(0).uniform([60, 0], [150, 0.2], (64, 2)), 1)
    assert passes_check_passive(engine, ends) == is_passive


def test_price_near_zero_is_still_passive():
    engine = create_engine(stochastic_volatility())
    ends = engine.to_device(np.c_[np.geomspace(1e-12, 400, 64), np.linspace(0, 2, 64)], 1)
    assert passes_check_passive(engine, ends)


def test_adaptive_control_variate_has_mean_zero_and_reduces_variance():
    equation = Equation(options.Heston(rate=0, speed=0.5, xi=1, rho=0.1).problem(), "float32")
    nodes = np.linspace(0, 1, 17)

    def simulate_paths(job):
        engine, level = job.engine, Level(nodes, 1, 2, is_model_free=True)
        pilot = run_payoff_pilot(job, level, RareEvents(None, 0, 0))
        x = engine.tile_x0(rows=2**15)
        noise = engine.sample_noise(x, nodes, np.random.default_rng(0))
        path = simulate_payoffs(
            engine, nodes, x, noise, pilot.control_variate, False, pilot.passive
        )
        return (
            pilot.control_variate,
            path["u"].values(),
            np.stack([path[k].values() for k in VARIATE_NAMES], 1),
        )

    control_variate, u, gains = run_locally(equation, simulate_paths, 0)
    assert np.all(np.abs(gains.mean(0)) < 4 * gains.std(0) / len(u) ** 0.5)
    steady = u - gains[:, :2] @ np.linalg.lstsq(gains[:, :2], u - u.mean())[0]
    assert np.var(u - gains @ control_variate.mixing.sum(1)) < steady.var() / 3


def test_weights_track_the_importance_sampling_fraction():
    z = np.linspace(-3, 5, 9)
    ratios = np.exp(np.outer(z, [0, 1, 3]) - np.square([0, 1, 3]) / 2)
    shape = (3, 1, 1)
    actual = PathProposal(np.eye(1), np.array([0.25, 0.5, 0.25]), np.zeros(shape), np.ones(shape))
    np.testing.assert_allclose(
        guarded := actual.with_tilted_fraction(0.15).probabilities, [0.85, 0.1, 0.05]
    )
    weights = actual.compute_weights(0.15, 1 / (ratios @ actual.probabilities))
    np.testing.assert_allclose(weights, 1 / (ratios @ guarded))


@pytest.mark.slow
@pytest.mark.parametrize("in_logs", [False, True])
def test_passive_price_is_integrated_exactly(in_logs, estimators):
    problem = stochastic_volatility()
    if in_logs:
        problem = stochastic_volatility(lambda s: 1, drift=lambda s, v: -v / 2).replace(
            g=lambda x: 100 * tf.nn.relu(tf.exp(x[..., 0]) - 1), x0=[0, 0.04]
        )
    solution = solve(problem)
    assert_right(solution, options.Heston(rate=0, xi=0.5, rho=-0.5).price())
    assert estimators and all(item.pilot.passive for item in estimators)


def test_replicas_share_the_points_and_a_resumed_solve_repeats_them(estimators, tmp_path):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    first, second = (
        solve(edges.no_touch(), strategy=strategy, checkpoint_dir=tmp_path) for _ in range(2)
    )
    assert estimators and (first.value, first.error) == (second.value, second.error)
    assert_right(first, edges.no_touch_value())


@pytest.mark.slow
def test_bound_holds_where_time_step_and_exit_errors_cancel(estimators):
    """Without interest or correlation, the reflection principle holds in Heston's model."""
    model = options.Heston(rate=0, rho=0)
    problem = model.problem().replace(dirichlet=hd.Dirichlet(hd.Box([90, -np.inf], np.inf)))
    solution = solve(problem, rtol=8e-3, seed=1)
    expected = model.price() - model.price(np.array([81, model.mean])) / 0.9
    assert estimators and abs(solution.value - expected) <= solution.error
