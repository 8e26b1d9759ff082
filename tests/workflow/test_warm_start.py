"""`solve(initial=...)` saves work, and its answer does not depend on the initial solution."""

import numpy as np
import pytest

import highdim_tf as hd
from tests.support import growing_bump, norm2, regulator
from tests.workflow.support import create_competition_problem, solve_competition_exactly


def list_choices(solution):
    return [decision.choice for decision in solution.stats.decisions]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"problem": growing_bump(4)}, "initial is of a problem with another dimension"),
        ({"problem": growing_bump(tspan=(0, 2))}, "initial is of a problem with another tspan"),
        ({"problem": growing_bump(obstacle=0.1)}, "initial is of a problem with another obstacle"),
        ({"problem": growing_bump(tspan=(0, np.inf))}, "initial cannot be used with an infinite"),
        ({"solver": hd.MultilevelPicard()}, "initial needs DeepSplitting"),
        ({"solver": hd.DeepSplitting(maxiters=10)}, "initial needs DeepSplitting"),
        ({"initial": "model.hdtf"}, "initial must be a PIDESolution"),
    ],
)
def test_unsuitable_initial_is_rejected(bump, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hd.solve(**{"problem": growing_bump(), "initial": bump} | changes)


def test_density_problem_rejects_initial(bump):
    problem = hd.DensityProblem(hd.UniformSampling([0], [1]), sigma=1, tspan=(0, 1))
    with pytest.raises(ValueError, match="initial cannot be used with a DensityProblem"):
        hd.solve(problem, initial=bump)


@pytest.mark.slow
def test_least_squares_in_nonlocal_equation():
    initial = hd.solve(create_competition_problem(0.8, 0.5, 0.9), rtol=1e-2, seed=0)
    solution = hd.solve(create_competition_problem(1.2, 0.4, 0.9), seed=0, initial=initial)
    assert solution.converged
    assert abs(solution.value - solve_competition_exactly(1.2, 0.4, 0.9)) < 2 * solution.error


@pytest.mark.slow
def test_network_is_reused_from_a_file_and_a_poor_one_is_not_trusted(tmp_path):
    problem, form, constant = regulator(12, "drift")
    expected = problem.x0 @ form @ problem.x0 + constant
    cold = hd.solve(problem.replace(g=lambda x: 1.03 * norm2(x) / 2), rtol=5e-3, seed=0)
    assert cold.stats.model == "network"
    cold.save(tmp_path / "initial.hdtf")
    warm = hd.solve(problem, rtol=5e-3, seed=1, initial=hd.load(tmp_path / "initial.hdtf"))
    assert "training deferred to the first evaluation" in list_choices(warm)
    assert warm.converged and abs(warm.value - expected) < 2 * warm.error
    assert warm.stats.work < 0.6 * cold.stats.work
    assert warm(0) == pytest.approx(warm.value, rel=1e-4)

    poor = hd.solve(problem.replace(f=lambda grad_u: -3 * norm2(grad_u)), rtol=0.1, seed=0)
    solution = hd.solve(problem, rtol=5e-3, seed=1, initial=poor)
    assert solution.converged and abs(solution.value - expected) < 2 * solution.error
