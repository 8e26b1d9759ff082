"""A quick sample of the random equations, and checks of their reference solver."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.generator.equations import PAIRS, RandomEquation
from benchmarks.generator.reference import draw_solved_equation, solve_on_grid
from highdim_tf._fitting.sweep import Sweep
from highdim_tf._runtime import job
from tests.support import assert_right, solve, solve_loosely


def test_consecutive_equations_cover_every_pair():
    assert {RandomEquation.draw(index).features for index in range(len(PAIRS))} == set(PAIRS)


@pytest.mark.parametrize("features", [(), ("advection",)])
def test_reference_solves_the_heat_equation(features):
    equation = replace(RandomEquation.draw(0), features=features, shape="bump", baseline=0)
    width = equation.data_width**2 + 2
    expected = equation.data_width / width**0.5 * np.exp(-(equation.distance**2) / width)
    assert solve_on_grid(equation, 2) == pytest.approx(expected, 3e-4)


@pytest.mark.parametrize("index", [0, 2, 3, 4, 6])
def test_random_equation_is_inside_its_bound(index):
    equation, expected = draw_solved_equation(index)
    assert_right(solve(equation.build_problem(), rtol=1e-2), expected, 1e-2)


def test_model_error_at_x0_is_covered_by_the_bound(monkeypatch):
    """One Newton step of a logistic term only halves a large error."""
    run_sweep = Sweep.run

    def corrupt_first_step(sweep):
        monkeypatch.setattr(Sweep, "run", run_sweep)
        run_sweep(sweep)
        sweep.model.shift_initial_value(0, 400)

    monkeypatch.setattr(Sweep, "run", corrupt_first_step)
    equation, expected = draw_solved_equation(3)
    assert_right(solve(equation.build_problem(), rtol=1e-2), expected, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("index", [1203, 1278], ids=["ill-conditioned fit", "killing with exits"])
def test_ill_conditioned_equation_is_within_its_bound(index):
    equation, expected = draw_solved_equation(index)
    assert_right(solve(equation.build_problem(), rtol=1e-2, seed=index), expected, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "index",
    [
        pytest.param(1632, id="kinks before exercise dates"),
        pytest.param(1808, id="costates that the control ignores"),
        pytest.param(1908, id="costly control under a logistic term"),
    ],
)
def test_gradient_term_is_within_its_bound(index):
    equation, expected = draw_solved_equation(index)
    solution = solve(equation.build_problem(), rtol=1e-2, seed=index)
    assert abs(solution.value - expected) < solution.error < 1.05e-2 * expected


@pytest.mark.slow
def test_newton_step_from_a_misplaced_front_is_not_trusted():
    equation, expected = draw_solved_equation(1961)
    assert_right(solve(equation.build_problem(), rtol=1e-2, seed=1961), expected, 1e-2)


@pytest.mark.slow
def test_large_extrapolation_is_not_trusted(monkeypatch):
    """The obstacle rises within one step's displacement, and three levels fit order 1/2."""
    monkeypatch.setattr(job, "DEFAULT_WORK", 4)
    equation, expected = draw_solved_equation(1747)
    solution = solve_loosely(equation.build_problem(), rtol=1e-2, seed=1747)
    assert abs(solution.value - expected) < solution.error < 0.3 * expected


@pytest.mark.slow
@pytest.mark.parametrize("index", [1996, 2137], ids=["ramp", "peak"])
def test_stopping_region_narrower_than_a_step_is_not_extrapolated(monkeypatch, index):
    """Paths almost surely reach the obstacle's maximum, which the extrapolation overshoots."""
    monkeypatch.setattr(job, "DEFAULT_WORK", 10)
    equation, expected = draw_solved_equation(index)
    solution = solve_loosely(equation.build_problem(), rtol=1e-2, seed=index)
    assert abs(solution.value - expected) < solution.error < 0.3 * expected


@pytest.mark.slow
def test_kernel_reads_the_grown_population_beyond_the_training_points():
    """g is 0.3 there, and u nearly 1."""
    equation, expected = draw_solved_equation(2325)
    assert_right(solve(equation.build_problem(), rtol=1e-2, seed=2325), expected, 1e-2)
