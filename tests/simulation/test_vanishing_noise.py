"""Coordinates whose noise vanishes at zero."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import ndtri

import highdim_tf as hd
from benchmarks.suite import desk, options
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.vanishing_noise import (
    PLAIN,
    PROPORTIONAL,
    ROOT,
    sample_quadratic_exponential,
)
from tests.support import assert_right, solve


def root(x):
    return tf.sqrt(tf.nn.relu(x))


def create_equation(sigma, x0, mu=None):
    return Equation(hd.PIDEProblem(1, None, mu, sigma, x0, (0, 1)), "float64")


@pytest.mark.parametrize("ratio", [1e-6, 0.1, 1.49, 1.51, 30])
def test_square_root_step_matches_moments_and_is_non_negative(ratio):
    z = ndtri((np.arange(2**18) + 0.5) / 2**18)
    moves = sample_quadratic_exponential(
        *map(tf.constant, (0.2 + 0 * z, 0.04 * ratio + 0 * z, z))
    ).numpy()
    assert moves.min() >= -0.2 - 1e-12
    assert abs(moves.mean()) < 2e-4 * moves.std()
    assert moves.var() == pytest.approx(0.04 * ratio, rel=1e-3)


@pytest.mark.parametrize(
    ("sigma", "x0", "kinds"),
    [
        (options.Heston().problem().sigma, [100, 0.04], [PROPORTIONAL, ROOT]),
        (lambda x: root(x[..., 1:]), [1, 0], [PLAIN, ROOT]),
        (lambda x: tf.sqrt(tf.maximum(x, 1e-10)), [0.04], [ROOT]),
        (lambda x: root(x) * tf.roll(root(x), 1, -1), [1] * 70, [ROOT] * 70),
        (lambda x: root(x) ** 0.6, [1], [ROOT]),
        (lambda x: abs(x) ** 0.3, [1], None),
        (lambda x: root(x + 0.1), [1], None),
        (lambda x: tf.sqrt(x * x + 1e-8), [1], None),
        (lambda x: tf.debugging.check_numerics(1 / x, "at zero"), [1], None),
    ],
)
def test_vanishing_noise_types_are_inferred_from_sigma(sigma, x0, kinds):
    assert np.array_equal(getattr(create_equation(sigma, x0).diffusion, "kinds", None), kinds)


@pytest.mark.parametrize("dim", [3, 5])
@pytest.mark.parametrize("overlap", [0, 0.6])
def test_step_keeps_the_drift_and_the_covariance(dim, overlap):
    """Two square-root coordinates, which may be correlated, drive the other coordinates."""
    mixing = np.eye(dim)
    mixing[1:, :2] += 0.5
    mixing[1, 0] = overlap

    def sigma(x):
        sizes = [
            root(x[..., :2]),
            root(x[..., :1]) * x[..., 2:3],
            root(x[..., 1:2]) + 0 * x[..., 3:],
        ]
        return tf.concat(sizes, -1)[..., None] * mixing

    equation, h = create_equation(sigma, [1] * dim, lambda x: 1 - 2 * x), 1e-2
    noise = np.sqrt(h) * np.random.default_rng(0).standard_normal((200_000, dim))
    t, x = tf.constant(0, tf.float64), tf.ones((2 * len(noise), dim), tf.float64)
    moves = equation.step(t, t, t + h, x, tf.constant(np.r_[noise, -noise])).numpy() - 1
    np.testing.assert_allclose(moves.mean(0) / h, -1, atol=0.025)
    np.testing.assert_allclose(np.cov(moves.T) / h, (1 - 2 * h) * mixing @ mixing.T, atol=0.03)


def test_bond_on_a_rate_that_often_reaches_zero_matches_reference():
    assert_right(solve(desk.cir_bond(), rtol=2e-3), desk.cir_bond_value(), 2e-3)


def test_heston_with_the_feller_condition_violated_matches_reference():
    model = options.Heston()
    assert_right(solve(model.problem(), rtol=6e-3), model.price(), 6e-3)


def test_square_root_coordinate_with_dirichlet_boundary_keeps_the_normal_step():
    heston = options.Heston().problem()
    for low, kind in ((0, PLAIN), (-np.inf, ROOT)):
        problem = heston.replace(dirichlet=hd.Dirichlet(hd.Box([90, low], np.inf)))
        assert Equation(problem, "float32").diffusion.kinds[1] == kind
