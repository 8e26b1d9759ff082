"""Seeded properties of the building blocks, against simple reference implementations."""

import numpy as np
import pytest
import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._equation.box import Box
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import build_interpolation_table, make_grid
from highdim_tf._estimation.moments import JOINT, Moments
from highdim_tf._estimation.residual import COLUMN_COUNT
from highdim_tf._estimation.richardson import Richardson
from highdim_tf._model.indices import find_indices
from tests.support import growing_bump

seeds = pytest.mark.parametrize("seed", range(5))


def reflect_repeatedly(x, low, high):
    while not low <= x <= high:
        x = 2 * low - x if x < low else 2 * high - x
    return x


@seeds
def test_folding_equals_repeated_reflection(seed):
    rng = np.random.default_rng(seed)
    low = rng.normal(size=8)
    high = low + rng.uniform(0.1, 2, 8)
    low[:2], high[1:3] = -np.inf, np.inf
    x = rng.normal(scale=10, size=(20, 8))
    folded = Box((low, high), "float64").reflect(tf.constant(x))
    np.testing.assert_allclose(folded, np.vectorize(reflect_repeatedly)(x, low, high), atol=1e-11)


@seeds
def test_grid_holds_the_breakpoints_and_interpolates_cubics_between_them(seed):
    rng = np.random.default_rng(seed)
    corner, dt = rng.uniform(0.3, 0.7), rng.uniform(0.03, 0.1)
    equation = Equation(growing_bump(breakpoints=[corner], terminal=True), "float64")
    nodes = make_grid(equation, dt)
    assert corner in nodes
    assert np.diff(nodes).max() <= dt

    def kinked(s):
        return s**3 + np.abs(s - corner)

    table = build_interpolation_table(equation, nodes, 4)
    for s in rng.random(30):
        row = np.searchsorted(nodes, s)
        weights = (table["slopes"][row] * s + table["offsets"][row]).prod(1)
        assert weights @ kinked(nodes[table["stencil"][row]]) == pytest.approx(kinked(s))


@seeds
def test_additive_index_is_recovered_from_fewer_gradients_than_dimensions(seed):
    rng = np.random.default_rng(seed)
    x, (linear, square) = rng.normal(size=(100, 300)), rng.normal(size=(2, 300))
    index = x @ linear + x**2 @ square
    gradients = np.cos(index / 30)[:, None] * (linear + 2 * square * x)
    ((actual, _),), left = find_indices(x, gradients, 3)
    assert left < 1e-5
    assert abs(np.corrcoef(actual.ravel(), np.r_[linear, square, 0 * square])[0, 1]) > 0.9999


def test_fingerprint_follows_content_through_nested_functions_and_variables():
    def fingerprint(size):
        captured = tf.Variable(np.full(200, size, "float32"))
        inner = tf.function(lambda x: tf.cond(x > 0, lambda: x * captured[0], lambda: -x))
        spec = {"x": tf.TensorSpec([])}
        return Traced.from_function(lambda inputs: {"value": inner(inputs["x"])}, spec).fingerprint

    assert fingerprint(1) == fingerprint(1) != fingerprint(2)


def test_coarse_level_paths_reduce_variance_without_bias():
    rng = np.random.default_rng(0)
    richardson = Richardson.from_nodes(
        Equation(growing_bump(), "float32"), np.linspace(0, 1, 9), 2, False
    )

    def moments(count, biases):
        """Each level shares the payoff's noise; its own control variate takes off a little."""
        sums = np.zeros((count, len(biases), COLUMN_COUNT))
        sums[..., 1] = 0.3 * rng.normal(size=(count, len(biases)))
        sums[..., 0] = biases + rng.normal(size=(count, 1)) + sums[..., 1]
        columns = np.c_[np.ones(count), sums.reshape(count, -1)]
        return columns.T @ columns

    estimates = []
    for _ in range(200):
        actual = Moments(richardson)
        actual.add(JOINT, moments(200, [1, 4, 16]))
        actual.add(2, moments(5000, [16]))
        estimates.append(actual.estimate(np.array([1.0, 0, 0])))
    means, errors = np.transpose(estimates)
    assert errors.mean() == pytest.approx(5200**-0.5, rel=0.05)
    assert np.sqrt(np.mean((means - 1) ** 2)) == pytest.approx(errors.mean(), rel=0.15)
