"""Limits on u keep a least-squares sweep stable, and leave its boundary data exact."""

from dataclasses import replace

import numpy as np
import pytest

import highdim_tf as hd
from benchmarks.generator.reference import draw_solved_equation
from highdim_tf._model.bodies import NO_LIMIT, LimitedHeads
from highdim_tf._model.time_basis import Instant
from tests.support import ROOT, assert_right, solve

pytestmark = pytest.mark.filterwarnings("ignore::highdim_tf.CoverageWarning")


@pytest.mark.parametrize("seed", range(3))
def test_interpolated_limits_contain_every_interpolant(seed):
    rng = np.random.default_rng(seed)
    limits, weights = np.sort(rng.normal(size=(4, 2))), rng.normal(size=4)
    body = LimitedHeads(dtype="float64", units=[], heads=np.zeros((4, 1, 3)), limits=limits)
    corners = limits[range(4), np.indices([2] * 4).reshape(4, -1).T] @ weights
    actual = body.get_limits(Instant(0, np.arange(4), weights))
    np.testing.assert_allclose(actual, [corners.min(), corners.max()])


def test_rounding_error_in_a_weight_does_not_remove_the_limits():
    limits = np.array([[0, 1], [-NO_LIMIT, NO_LIMIT]])
    body = LimitedHeads(dtype="float32", units=[], heads=np.zeros((2, 1, 3)), limits=limits)
    actual = body.get_limits(Instant(0, np.arange(2), np.array([1, 1e-7])))
    np.testing.assert_array_equal(actual, [0, 1])


def test_boundary_value_and_g_hold_beyond_the_limits():
    """The fixture has g = 1 / (1 + exp(4 x)), and u = 0.5 at x = -2."""
    solution = hd.load(ROOT / "tests" / "fixtures" / "format3_limits" / "boundary.hdtf")
    body, x = solution._model.body, np.float32([[-2 + 1e-5], [0.3]])
    body.assign(limits=np.where(np.abs(body.limits) < NO_LIMIT / 2, [0.01, 0.02], body.limits))
    assert solution(solution.ts[1], x)[0] == pytest.approx(0.5, abs=1e-3)
    assert solution(0, x)[1] == pytest.approx(1 / (1 + np.exp(1.2)), rel=1e-5)


def test_logistic_growth_does_not_amplify_an_undershoot():
    """A fit is negative beside the kink of g, and the reaction multiplies that by e^10."""
    equation, expected = draw_solved_equation(1203)
    solution = solve(replace(equation, dim=1).build_problem(), rtol=1e-2)
    assert isinstance(solution._record.model.body, LimitedHeads)
    assert solution._record.model.body.limits[:-1].min() >= 0
    assert_right(solution, expected, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "index",
    [
        pytest.param(1400, id="steep data under a gradient term"),
        pytest.param(1446, id="gradient term in a narrow domain"),
        pytest.param(1488, id="competition at a front"),
        pytest.param(1717, id="competition behind distant data"),
        pytest.param(1734, id="gradient term at a reflecting boundary"),
        pytest.param(1793, id="kernel that g would mislead"),
    ],
)
def test_unstable_equation_converges_with_limits(index):
    equation, expected = draw_solved_equation(index)
    solution = solve(equation.build_problem(), rtol=1e-2, seed=index)
    assert any("stabilised" in decision.choice for decision in solution.stats.decisions)
    assert_right(solution, expected, 1e-2)
