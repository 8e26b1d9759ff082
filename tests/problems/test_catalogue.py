import importlib
import inspect
import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from scipy.stats import norm

from benchmarks import random_features
from benchmarks.suite import classical
from highdim_tf import problems


@pytest.fixture
def compute(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "references")
    return importlib.import_module("compute")


def call(function, **available):
    return function(**{name: available[name] for name in inspect.signature(function).parameters})


@pytest.mark.parametrize("name", problems.names())
def test_every_problem_is_exported_and_has_a_default_reference(name):
    assert name in problems.__all__
    assert problems.get(name).tspan == getattr(problems, name)().tspan
    reference = problems.reference(name)
    assert reference.uncertainty < 1e-3 * reference.value
    assert reference.method


@pytest.mark.parametrize(
    ("name", "dim", "horizon", "value"),
    [
        ("hjb", None, None, 4.590161724605),
        ("hjb", 10000, None, 9.21019037073),
        ("hjb_10", None, None, 4.4929294913),
        ("hjb_20", None, None, 4.3671390283),
        ("replicator_mutator", 5, 0.5, 15.153515465456),
        ("allen_cahn", 100, 0.1 + 0.2, 0.05278135741),
        ("nonlocal_competition", 1, None, 2.080225545),
    ],
)
def test_reference_lookup_returns_stored_values(name, dim, horizon, value):
    assert problems.reference(name, dim, horizon).value == pytest.approx(value, rel=1e-10)


@pytest.mark.parametrize(
    ("name", "figure"),
    [("allen_cahn", "0.052802"), ("default_risk", "57.300"), ("different_rates", "21.299")],
)
def test_method_mentions_the_published_figure(name, figure):
    assert figure in problems.reference(name).method


def test_missing_reference_lists_the_available_ones():
    with pytest.raises(ValueError, match=r"dim=7.*\(1000, 0.3\)"):
        problems.reference("allen_cahn", dim=7)


@pytest.mark.parametrize("look_up", [problems.get, problems.reference])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("heat",), "'heat'.*semilinear_heat"),
        (("hjb", 0), "dim"),
        (("hjb", 2.5), "dim"),
        (("hjb", 2, -1.0), "horizon"),
        (("hjb", 2, math.nan), "horizon"),
    ],
)
def test_invalid_requests_are_rejected_by_name(look_up, arguments, message):
    with pytest.raises(ValueError, match=message):
        look_up(*arguments)


@pytest.mark.parametrize("name", problems.names())
@pytest.mark.parametrize("dim", [1, 100])
def test_functions_agree_in_both_dtypes(name, dim):
    problem = problems.get(name, dim)
    steps = np.random.default_rng(0).normal(0, 0.1, (3, 2, 5, dim))
    results = []
    for dtype in (tf.float32, tf.float64):
        x, y, grad_u = (tf.constant(v, dtype) for v in (steps[0] + problem.x0, *steps[1:]))
        u = problem.g(x)
        available = {"x": x, "y": y, "u": u, "u_y": tf.ones_like(u), "grad_u": grad_u}
        terms = [problem.f] + ([problem.integral.h] if problem.integral else [])
        values = [u, *(call(term, t=tf.constant(0.1, dtype), **available) for term in terms)]
        assert all(value.dtype == dtype and value.shape == (2, 5) for value in values)
        results.append(np.stack(values))
    assert np.isfinite(results).all()
    np.testing.assert_allclose(*results, rtol=1e-3, atol=1e-5)


def residual(problem, solution, sigma, t, x, integral=0.0, step=1e-4):
    """Return the residual of the problem's equation at `solution`."""
    shifts = step * np.eye(x.size)
    u, ahead, behind = solution(t, x), solution(t, x + shifts), solution(t, x - shifts)
    available = {"t": t, "x": x, "u": u, "grad_u": (ahead - behind) / (2 * step)}
    f = call(problem.f, **{key: tf.constant(v, tf.float64) for key, v in available.items()})
    du_dt = (solution(t + step, x) - solution(t - step, x)) / (2 * step)
    right_side = sigma**2 / 2 * np.sum(ahead - 2 * u + behind) / step**2 + float(f) + integral
    return right_side + (du_dt if problem.terminal else -du_dt)


@pytest.mark.parametrize(
    ("name", "solution"),
    [
        ("burgers_type", lambda t, x: 1 / (1 + np.exp(-t - x.mean(-1)))),
        ("reaction_diffusion", lambda t, x: 1.6 + np.sin(x.sum(-1) / 2) * np.exp((t - 0.7) / 2)),
    ],
)
def test_terminal_closed_forms_solve_their_equations(name, solution):
    problem, x = problems.get(name, 4, 0.7), np.array([0.3, -0.2, 0.9, 0.5])
    assert abs(residual(problem, solution, problem.sigma, 0.3, x)) < 1e-5
    assert float(problem.g(tf.constant(x))) == pytest.approx(solution(0.7, x))
    assert problems.reference(name, 4, 0.7).value == pytest.approx(solution(0.0, 0 * x))


def test_replicator_mutator_closed_form_solves_its_equation():
    def density(t, x):
        peak = problems.reference("replicator_mutator", 2, t).value
        return peak * np.exp(-math.pi * peak * np.sum(x**2, -1))

    problem, t, x = problems.replicator_mutator(2), 0.6, np.array([0.1, -0.3])
    axis, spacing = np.linspace(-2, 2, 101, retstep=True)
    y = np.stack(np.meshgrid(axis, axis), -1)
    h = call(problem.integral.h, y=y, u=density(t, x), u_y=density(t, y))
    assert abs(residual(problem, density, problem.sigma, t, x, np.sum(h) * spacing**2)) < 1e-6
    assert float(problem.g(tf.constant(x))) == pytest.approx(density(1e-12, x))


def test_cole_hopf_agrees_with_finite_differences():
    value = classical.solve_line(
        lambda x: np.log((1 + x**2) / 2),
        lambda t, x, u, u_x, u_xx: u_xx - 10 * u_x**2,
        (0, 8),
        0,
        0.4,
    )
    assert problems.reference("hjb_10", 1, 0.4).value == pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize(
    "name", ["fisher_kpp", "nonlocal_allen_cahn", "nonlocal_sine_gordon", "semilinear_heat"]
)
def test_classical_code_reproduces_the_first_stored_value(compute, name):
    dim, horizon, value, uncertainty = next(compute.TABLES[name][1]())
    assert problems.reference(name, dim, horizon).value == pytest.approx(value, abs=uncertainty)


def test_stored_methods_are_those_of_the_classical_code(compute):
    stored = json.loads(compute.TARGET.read_text())
    methods = {name: method for name, (method, _) in compute.TABLES.items()}
    assert {name: table["method"] for name, table in stored.items()} == methods


def test_newton_step_agrees_with_finite_differences(compute):
    value, error = compute.extremes.reaction(
        compute.double_well,
        lambda z: 1 + np.tanh(z) / 3,
        lambda z: np.cosh(z) ** -2 / 3,
        1,
        1,
        0.5,
        4000,
    )
    expected = classical.solve_line(
        lambda x: 1 + np.tanh(x) / 3,
        lambda t, x, u, u_x, u_xx: u_xx / 2 + u - u**3,
        (-6, 6),
        0,
        0.5,
    )
    assert abs(value - expected) < error < 5e-4


def test_borrowing_policy_agrees_with_finite_differences(compute):
    gap = math.log(150 / 120)
    expected = classical.solve_line(
        lambda z: np.maximum(120 * np.exp(z) - 120, 0) - 2 * np.maximum(120 * np.exp(z) - 150, 0),
        lambda t, z, u, u_z, u_zz: 0.02 * (u_zz - u_z) + 0.05 * (u_z - u) + 0.01 * abs(u_z - u),
        (-5 * gap, 5 * gap),
        math.log(100 / 120),
        0.5,
        rtol=1e-4,
    )
    value, error = compute.extremes.different_rates(1, 0.5, 20000)
    assert value == pytest.approx(expected, abs=error + 1e-3)


def test_box_solver_reproduces_a_stored_value_and_a_truncated_kernel():
    def bump(x):
        return np.exp(-(x[..., 0] ** 2) / 4)

    box = {"low": -0.5, "high": 0.5, "horizon": 1.0}
    value = classical.solve_box(bump, x0=[0, 0], sigma=0.1, f=lambda u: u * (1 - u), **box)
    assert value == pytest.approx(problems.reference("fisher_kpp", 1).value, rel=1e-5)
    kernel = {"h": lambda u, u_y: 1 + 0 * u_y, "kernel_scale": 0.4}
    value = classical.solve_box(bump, x0=[0, 0.5], sigma=0.0, **kernel, **box)
    inside = (2 * norm.cdf(0.5 / 0.4) - 1) * (norm.cdf(1 / 0.4) - 0.5)
    assert value == pytest.approx(1 + inside, rel=1e-5)


def test_option_formulas_and_binomial_tree_match_reference():
    def put(spot):
        return np.maximum(40 - spot, 0)

    market = (36, 1.0, 0.2, 0.06)
    prices = [
        classical.binomial_tree(put, *market, exercise_times=times) for times in ([], [0.5], None)
    ]
    assert prices[0] == pytest.approx(classical.black_scholes(36, 40, *market[1:], put=True), 1e-4)
    assert all(fewer < more for fewer, more in itertools.pairwise(prices))
    call_price = classical.black_scholes(36, 40, 1.0, 0.2)
    assert classical.margrabe((36, 40), (0.2, 0.2), 0.5, 1.0) == pytest.approx(call_price)
    assert classical.merton_call(36, 40, 1.0, 0.2, 0, 0, -0.1, 0.3) == pytest.approx(call_price)
    # Compensated jumps leave the discounted asset a martingale.
    assert classical.merton_call(36, 1e-9, 1.0, 0.2, 0.06, 2, -0.1, 0.3) == pytest.approx(36)


@pytest.mark.parametrize("name", random_features.EQUATIONS)
def test_random_feature_baseline_solves_the_catalogue_equations(name):
    value = random_features.solve(name, 100, steps=20, paths=2000, width=16, seed=0)
    assert value == pytest.approx(problems.reference(name).value, rel=0.01)
