"""Other values of a problem's variables reuse the traced kernels, and leave solutions unchanged."""

import pickle

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._core.watched_variable import WatchedVariable
from highdim_tf._equation.equation import Equation
from highdim_tf._simulation import blocks, model_eval
from highdim_tf._simulation.engine import Engine
from tests.support import growing_bump, norm2


@pytest.fixture
def traced_arguments(monkeypatch):
    """The names of the arguments of all kernels that were traced."""
    names, make_spec = [], blocks._make_spec
    monkeypatch.setattr(blocks, "_make_spec", lambda *a: names.append(a[0]) or make_spec(*a))
    # Fusing a step that has run often is a trace too, whatever the variables are.
    monkeypatch.setattr(blocks, "CALLS_BEFORE_FUSION", np.inf)
    return names


def create_problem():
    variables = [tf.Variable(value) for value in (1.0, 0.5, 0.5)]
    height, rate, sigma = variables
    problem = growing_bump(
        2, g=lambda x: height * tf.exp(-norm2(x) / 2), f=lambda u: rate * u, sigma=sigma
    )
    return problem, variables


def solve_exactly(height, rate, sigma):
    return height * np.exp(rate - 0.09 / (1 + sigma**2)) / (1 + sigma**2)


def assign_all(variables, values):
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


@pytest.mark.parametrize("xla", [False, True])
def test_shared_kernel_reads_the_variables_of_the_calling_equation(xla):
    def evaluate_nested(equation, x):
        return model_eval.evaluate_g(equation, x=x)

    engines = []
    for height in (1.0, 2.0):
        problem, variables = create_problem()
        variables[0].assign(height)
        equation = Equation(problem, "float32", WatchedVariable(variables[0]))
        engines.append(Engine(equation, tf.distribute.get_strategy()))
        variables[0].assign(0)
    assert engines[0].kernels.equation.traces is engines[1].kernels.equation.traces
    values = [
        each.run(evaluate_nested, x=each.tile_x0(), xla=xla)["u"].values() for each in engines
    ]
    np.testing.assert_allclose(np.ravel(values), np.exp(-0.09) * np.array([1, 2]), 1e-6)


def test_solve_traces_nothing_after_variables_change(traced_arguments):
    problem, variables = create_problem()
    first = hd.solve(problem, rtol=1e-2, seed=0)
    assert traced_arguments
    traced_arguments.clear()
    assign_all(variables, (1.5, 0.4, 0.6))
    second = hd.solve(problem, rtol=1e-2, seed=0)
    assert traced_arguments == []
    assert first.value == pytest.approx(solve_exactly(1, 0.5, 0.5), rel=1e-2)
    assert second.value == pytest.approx(solve_exactly(1.5, 0.4, 0.6), rel=1e-2)


@pytest.mark.slow
def test_deferred_stages_and_copies_keep_the_values_of_the_solve(tmp_path):
    problem, variables = create_problem()
    first = hd.solve(problem, seed=0)
    assign_all(variables, (3.0, 0.1, 0.9))
    hd.solve(problem, rtol=1e-2, seed=0)
    expected = -0.3 / 1.25 * solve_exactly(1, 0.5, 0.5)
    first.export(tmp_path / "export")
    for solution in (first, pickle.loads(pickle.dumps(first))):
        np.testing.assert_allclose(solution.gradient(1), expected, 0.03)
        assert solution(0) == pytest.approx(np.exp(-0.09))


@pytest.mark.slow
def test_estimate_traces_nothing_after_variables_change(traced_arguments):
    problem, variables = create_problem()
    solution = hd.solve(problem, rtol=1e-2, seed=0)
    hd.estimate(problem, solution, variables, seed=0)
    traced_arguments.clear()
    assign_all(variables, (1.1, 0.45, 0.55))
    actual, u = hd.estimate(problem, solution, variables, seed=0), solve_exactly(1.1, 0.45, 0.55)
    # Another sampling method may be selected, but every kernel that reads a variable takes x.
    assert "x" not in traced_arguments
    np.testing.assert_allclose(actual.value[:2], [u / 1.1, u], 0.02)
