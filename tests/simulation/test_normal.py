"""The law of the increments."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from highdim_tf._equation.normal import create_centred_normal


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_draws_are_independent_normals(dtype):
    law = create_centred_normal(tf.constant(3, dtype))
    draws = law.sample([333_333, 3], seed=[1, 2]).numpy().astype(float).ravel() / 3
    assert stats.kstest(draws, "norm").pvalue > 0.01
    assert np.mean(abs(draws) > 3.5) == pytest.approx(2 * stats.norm.sf(3.5), rel=0.15)
    # The two halves share their radii.
    first, second = draws[:499_999], draws[500_000:]
    assert abs(np.corrcoef([first, second, first**2, second**2]) - np.eye(4)).max() < 0.005
