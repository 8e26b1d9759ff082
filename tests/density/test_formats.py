"""A saved `DensitySolution` opens in every later release.

Never regenerate the fixture: it stands for what users have saved. It keeps 8 particles of each
population, from a mass of 2 in N([0, 1], 0.5**2) with drift [1, 0], sigma 0.5 and growth 0.5.
"""

from pathlib import Path

import numpy as np
import pytest

import highdim_tf as hd


def test_format_3_density_gives_its_saved_results():
    solution = hd.load(Path(__file__).parents[1] / "fixtures" / "density" / "format3.hdtf")
    assert isinstance(solution, hd.DensitySolution)
    assert solution.converged
    assert solution.mass().value == pytest.approx(2 * np.exp(0.5))
    np.testing.assert_allclose(solution.mean().value, [1, 1], atol=1e-6)
    np.testing.assert_allclose(solution.covariance(0.5).value, 0.375 * np.eye(2), atol=1e-3)
    assert solution.covariance(0.5).error[0, 1] == pytest.approx(6.895e-4, rel=1e-3)
    log_density = solution.log_density(1, [[1, 1], [0.2, 1.5]])
    np.testing.assert_allclose(log_density, [0.048171, -0.842276], atol=1e-5)
    assert solution.density_error == pytest.approx(0.054849, abs=1e-6)
    assert solution.sample(5, seed=0).shape == (5, 2)
