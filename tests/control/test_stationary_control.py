"""Discounted control problems on an infinite horizon."""

import numpy as np
import pytest

import highdim_tf as hd
from tests.support import assert_right, norm2, solve

pytestmark = pytest.mark.slow


def test_firm_investment_has_a_steady_state():
    """V = 1.5 x + 0.125 / 0.06."""
    problem = hd.PIDEProblem(
        0,
        lambda x, u, control: 0.24 * x[..., 0] - control[..., 0] - norm2(control) / 2 - 0.06 * u,
        lambda x, control: control - 0.1 * x,
        0,
        [1],
        (0, np.inf),
        control=hd.Control(-np.inf, np.inf, maximize=True),
    )
    assert_right(solve(problem, rtol=1e-2), 1.5 + 0.125 / 0.06, 1e-2)


def test_discounted_regulator_with_unstable_drift():
    """V = k x^2 + k sigma^2 / 0.1, where k solves the Riccati equation k^2 = 0.3 k + 1."""
    problem = hd.PIDEProblem(
        0,
        lambda x, u, control: norm2(x) + norm2(control) - 0.1 * u,
        lambda x, control: 0.2 * x + control,
        0.3,
        [1],
        (0, np.inf),
        control=hd.Control(-np.inf, np.inf),
    )
    assert_right(solve(problem, rtol=3e-2), 1.9 * (0.15 + 1.0225**0.5), 3e-2)
