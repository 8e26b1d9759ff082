"""`estimate` without a solution, over arrays of parameters, and for lists of variables."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf import _estimate
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation.multilevel import Multilevel
from highdim_tf._estimation.quantities import Sensitivity
from highdim_tf._estimation.shared_paths import SharedPaths
from tests.support import growing_bump
from tests.workflow.support import (
    RATE,
    assert_estimate_is_accurate,
    create_call_problem,
    create_competition_problem,
    differentiate_competition,
    price_call,
    solve_competition_exactly,
)

STRIKES = np.linspace(70, 130, 200)


@pytest.fixture
def answers(monkeypatch):
    recorded, run_query = [], _estimate._run_query

    def record_answer(*arguments, **options):
        recorded.append(run_query(*arguments, **options))
        return recorded[-1]

    monkeypatch.setattr(_estimate, "_run_query", record_answer)
    return recorded


def test_strikes_without_solution_match_black_scholes():
    problem = create_call_problem(tf.Variable(0.2))
    actual = hd.estimate(problem, parameters={"strike": STRIKES}, rtol=1e-3, seed=0)
    assert_estimate_is_accurate(actual, price_call(100, STRIKES, 0.2)[0], 1e-3)
    # Only common paths make the sampled prices convex in the strike.
    assert np.diff(actual.value, 2).min() > -1e-4


@pytest.mark.slow
def test_strikes_cost_at_most_three_times_one(answers):
    problem = create_call_problem(0.2, process=None, mu=lambda x: RATE * x, sigma=lambda x: 0.2 * x)
    for strikes in (np.array([100.0]), STRIKES):
        actual = hd.estimate(problem, parameters={"strike": strikes}, rtol=1e-3, seed=0)
        assert_estimate_is_accurate(actual, price_call(100, strikes, 0.2)[0], 1e-3)
    assert answers[1].work < 3 * answers[0].work


@pytest.mark.slow
def test_rows_pair_spots_with_parameters_of_the_process():
    parameters = {"strike": (70, 130), "volatility": (0.1, 0.4)}
    problem = create_call_problem(lambda volatility: volatility, parameters=parameters)
    spots, volatilities = np.tile([90, 110, 110], 4), np.tile([0.15, 0.15, 0.3], 4)
    strikes = np.linspace(80, 120, 12)
    named = {"strike": strikes, "volatility": volatilities}
    actual = hd.estimate(problem, x=spots[:, None], parameters=named, rtol=2e-3, seed=0)
    assert_estimate_is_accurate(actual, price_call(spots, strikes, volatilities)[0], 2e-3)


def test_paths_are_shared_only_across_parameters_of_g():
    parameters = {"strike": (70, 130), "rate": (0, 0.1)}
    problem = create_call_problem(0.2, f=lambda u, rate: -rate * u, parameters=parameters)
    equation = Equation(problem, "float32")
    points = np.array([[100, 90, 0], [100, 90, 0.1], [100, 110, 0], [100, 110, 0.1]])
    assert SharedPaths.from_points(equation, points).source_indices.tolist() == [0, 1, 0, 1]
    assert SharedPaths.from_points(equation, points[:2]) is None


@pytest.mark.slow
def test_nonlinear_rows_share_their_increments():
    problem = hd.PIDEProblem(
        g=lambda x, a: a * tf.cos(x[..., 0]),
        f=lambda grad_u: tf.reduce_sum(grad_u**2, -1) / 2,
        sigma=1,
        x0=[0.5],
        tspan=(0, 1),
        parameters={"a": (0.5, 1)},
    )
    amplitudes = np.array([0.5, 0.75, 0.7501, 1])
    z, weights = np.polynomial.hermite_e.hermegauss(60)
    expected = np.log(np.exp(np.outer(amplitudes, np.cos(0.5 + z))) @ weights / weights.sum())
    actual = hd.estimate(problem, parameters={"a": amplitudes}, seed=0)
    assert_estimate_is_accurate(actual, expected, 1e-2)
    assert np.diff(actual.value)[1] == pytest.approx(np.diff(expected)[1], rel=0.1)


@pytest.mark.slow
def test_list_of_variables_in_nonlocal_equation():
    values = np.array([0.8, 0.5, 0.9])
    variables = [tf.Variable(value, dtype="float32") for value in values]
    problem = create_competition_problem(*variables)
    actual = hd.estimate(problem, None, variables, rtol=3e-2, seed=0)
    assert isinstance(actual.value, list) and isinstance(actual.error, list)
    assert_estimate_is_accurate(actual, differentiate_competition(values), 3e-2)
    np.testing.assert_allclose(actual.value, differentiate_competition(values), 0.03)
    x = np.array([0.3, 1.5, 2.5])
    actual = hd.estimate(problem, x=x, seed=0)
    assert_estimate_is_accurate(actual, solve_competition_exactly(*values, x), 1e-2)


def test_nonlocal_sensitivities_extrapolate_in_first_order():
    readout = SimpleNamespace(s=0.0, model=SimpleNamespace(nodes=np.linspace(0, 1, 9)))
    estimator = object.__new__(Multilevel)
    estimator.equation = Equation(create_competition_problem(0.8, 0.5, 0.9), "float32")
    estimator.readout, estimator.kind = readout, Sensitivity
    assert estimator._build_levels(0, False).biases == (1, 2, 4)


@pytest.mark.slow
def test_system_without_solution():
    system = hd.PIDESystem(
        {"a": {"g": 1.0, "f": lambda b: b}, "b": {"g": lambda x: x[..., 0], "f": 0.5}},
        sigma=0.3,
        x0=[1.0],
        tspan=(0, 1),
    )
    actual = hd.estimate(system, x=[[0.5], [1.5]], component="a", seed=0)
    assert_estimate_is_accurate(actual, [1.75, 2.75], 1e-2)


def test_invalid_lists_of_variables_are_rejected():
    sigma = tf.Variable(0.5)
    for quantity, message in (
        ([], "quantity must be one of"),
        ([sigma, "u"], "quantity must be one of"),
        ([sigma, sigma], "lists a variable twice"),
        ([sigma, tf.Variable(1.0)], "does not read"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            hd.estimate(growing_bump(sigma=sigma), None, quantity)
