"""Models from papers, against references that do not use the library."""

import numpy as np
import pytest

from benchmarks.papers import MODELS
from tests.support import solve


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"neural_field"}))
def test_model_is_within_its_bound(name):
    problem, get_quantity, expected = MODELS[name]()
    quantity = get_quantity(solve(problem, rtol=3e-2))
    assert abs(np.squeeze(quantity.value) - expected) < 1.6 * np.squeeze(quantity.error)
    assert np.squeeze(quantity.error) < 0.1 * expected
