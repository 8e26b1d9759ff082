"""The optimizer, and the probe increments of the training labels."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from scipy.stats import kstest

from highdim_tf._equation.equation import Equation
from highdim_tf._fitting.descent import NetworkLayout
from highdim_tf._fitting.network_design import TRAINED_WEIGHTS, initialise_weights
from highdim_tf._fitting.probes import ProbeSequence
from highdim_tf._fitting.soap import (
    WeightLayout,
    compute_direction,
    initialise_optimizer,
    update_bases,
)
from highdim_tf._simulation.engine import Engine
from tests.support import growing_bump


def fit_polynomials(rotates):
    """Return the relative loss of a mini-batch regression on monomials, which are collinear."""
    rng, layout = np.random.default_rng(0), WeightLayout((("kernel", (12, 3)),))
    x = np.linspace(0, 1, 400)[:, None]
    design, target, flat = x ** np.arange(12), np.sin(x * [3, 5, 7]), np.zeros(36)
    moments, bases = initialise_optimizer(layout, "float64")
    take_step = tf.function(partial(compute_direction, layout), autograph=False)
    for index in range(600):
        errors, rows = design @ flat.reshape(12, 3) - target, rng.permutation(400)[:32]
        direction, moments = take_step((design[rows].T @ errors[rows]).ravel(), moments, bases)
        flat = flat - 0.3 * (1 - index / 600) * direction.numpy()
        moments = {name: each.numpy() for name, each in moments.items()}
        if rotates and index % 20 == 19:
            moments, bases = update_bases(layout, moments, bases)
    return np.sum(errors**2) / np.sum(target**2)


def test_eigenbases_speed_up_a_collinear_regression():
    assert fit_polynomials(rotates=True) < fit_polynomials(rotates=False) / 4


def test_new_bases_keep_the_momentum():
    rng, layout = np.random.default_rng(0), WeightLayout((("kernel", (2, 3, 4)),))
    moments, bases = initialise_optimizer(layout, "float64")
    gradient = rng.standard_normal(24)
    moments = compute_direction(layout, gradient, moments, bases)[1]
    rotated, bases = update_bases(layout, {k: np.asarray(v) for k, v in moments.items()}, bases)
    restored = np.einsum("abc,ia,jb,kc->ijk", rotated["momentum0"], *bases.values())
    np.testing.assert_allclose(restored, moments["momentum0"], atol=1e-12)
    assert rotated["squares0"].sum() == pytest.approx(np.sum(moments["squares0"]))


@pytest.mark.parametrize("dim", [1, 10, 50])
def test_first_step_is_the_sign_of_the_gradient_in_every_weight(dim):
    weights = initialise_weights(np.array([dim, 3]), np.ones(5), 4, 32, 8, np.random.default_rng(0))
    layout = NetworkLayout(tuple((name, weights[name].shape) for name in TRAINED_WEIGHTS))
    gradient = np.random.default_rng(1).choice([-2.0, 3.0], sum(layout.sizes))
    direction = compute_direction(layout, gradient, *initialise_optimizer(layout, "float64"))[0]
    np.testing.assert_allclose(direction, np.sign(gradient), rtol=1e-5)


@pytest.mark.parametrize("dim", [1, 6])
def test_probes_are_normal_and_their_quadratic_forms_cancel(dim):
    engine = Engine(Equation(growing_bump(dim), "float32"), tf.distribute.get_strategy())
    rng, x, probes = np.random.default_rng(0), engine.tile_x0(rows=40), []
    for _ in range(25):
        sequence = ProbeSequence(engine, x, 12, rng)
        rows = np.stack([sequence.append_probes(x, step, 0.25).values() for step in range(12)])
        np.testing.assert_array_equal(rows[:, 40:80], -rows[:, 80:])
        probes.append(2 * rows[:, 40:80])
    probes = np.concatenate(probes, 1)
    assert kstest(probes[3, :, 0], "norm").statistic < 0.06
    form = np.cos(np.add.outer(np.arange(dim), np.arange(dim)))
    sums = np.einsum("spi,ij,spj->p", probes, form, probes) - 12 * np.trace(form)
    independent_variance = 12 * 2 * np.sum(form**2)
    assert np.mean(sums**2) < independent_variance / 2.5
