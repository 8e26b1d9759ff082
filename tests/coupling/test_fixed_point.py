"""The fixed-point driver and the quadratic correction, without a solve."""

import numpy as np
import pytest
import tensorflow as tf

from highdim_tf._coupling.correction import QuadraticBasis
from highdim_tf._coupling.fixed_point import FixedPoint


def iterate_map(function, start):
    iteration = FixedPoint(np.array(start, float))
    iteration.iterate(
        lambda x: function(x) - x, lambda: iteration.norm < 1e-9 or len(iteration.norms) > 60
    )
    return iteration


@pytest.mark.parametrize("slope", [0.5, 0.95, -1, -20])
def test_linear_map_converges_even_if_plain_iteration_cycles(slope):
    iteration = iterate_map(lambda x: slope * x + 1, [0.0])
    assert iteration.point == pytest.approx(1 / (1 - slope))
    assert len(iteration.norms) <= 10
    assert iteration.amplification == pytest.approx(max(1 / (1 - slope), 1), rel=1e-3)


def test_nan_residual_halves_the_step():
    iteration = iterate_map(lambda x: np.where(x > 1, np.nan, 3 - 5 * x), [0.0])
    assert iteration.point == pytest.approx(0.5)
    assert iteration.damping < 1


@pytest.mark.parametrize(
    "function", [lambda x: np.where(x > 0, -1.0, 1.0), lambda x: x + 1, lambda x: x * np.nan]
)
def test_map_without_fixed_point_stalls(function):
    iteration = iterate_map(function, [0.3])
    assert iteration.has_stalled
    assert iteration.norm > 0.9


@pytest.mark.parametrize("dim", [3, 8, 30])
def test_correction_recovers_a_quadratic_far_from_its_centre(dim):
    rng = np.random.default_rng(0)
    basis = QuadraticBasis(np.zeros(dim), np.full(dim, 2.0))
    x, linear = rng.normal(20, 1, (2, 400, dim)), rng.normal(size=dim)
    hessian = np.eye(dim) + 0.3 * basis.is_full
    expected = 1 + x @ linear + np.vecdot(x @ hessian, x) / 2
    coefficients = basis.fit(x, expected, rng.uniform(0.5, 1, (2, 400)))
    value, gradient = basis.evaluate(tf.constant(coefficients), tf.constant(x))
    assert np.abs(value - expected).max() < 1e-3 * expected.std()
    np.testing.assert_allclose(gradient, linear + x @ hessian, rtol=1e-3)
    np.testing.assert_allclose(basis.compute_gradient(coefficients, x), gradient)
