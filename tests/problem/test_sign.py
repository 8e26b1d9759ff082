"""The proof from the graphs that u is non-negative."""

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.sign import is_provably_nonnegative
from tests.support import growing_bump, norm2

BOX = hd.Box(-1, np.inf)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"g": lambda x: 2 * tf.maximum(x[..., 0] - 1, 0), "f": lambda x, u: x[..., 1] * u}, True),
        ({"g": lambda x: tf.cast(x[..., 0] > 1, x.dtype), "dirichlet": hd.Dirichlet(BOX)}, True),
        ({"g": lambda x: tf.where(x[..., 0] > 9, -1.0, 1.0)}, False),
        ({"g": lambda x: tf.maximum(x[..., 0], -1e-3)}, False),
        ({"g": lambda x: norm2(x) - 1e-3}, False),
        ({"f": lambda u: u - 1e-3}, False),
        ({"dirichlet": hd.Dirichlet(BOX, -1e-3)}, False),
    ],
)
def test_proof_rejects_whatever_may_be_negative(changes, expected):
    assert is_provably_nonnegative(Equation(growing_bump(**changes), "float32")) == expected
