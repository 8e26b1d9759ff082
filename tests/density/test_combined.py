"""Models that combine jumps, boundaries, vector interactions, points and observations."""

import pytest

import highdim_tf as hd
from benchmarks.densities.__main__ import MODELS, measure_density_error, measure_errors


@pytest.mark.slow
@pytest.mark.parametrize("name", ["marine_reserve", "seasonal_herd", "count_filter"])
def test_moments_and_density_are_within_their_bounds(name):
    problem, reference = MODELS[name]()
    solution = hd.solve(problem, rtol=4e-2, seed=1)
    assert solution.converged
    assert max(measure_errors(solution, reference)) < 2
    assert measure_density_error(solution, reference) < solution._get_model(solution.ts[-1]).error
