"""Draws of y are stratified, and none falls outside the Neumann box."""

import math

import numpy as np
import pytest
import tensorflow as tf
from scipy.stats import norm

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.lattices import build_lattice
from tests.support import assert_right, solve


@pytest.mark.parametrize("draws", [1, 2, 3, 10, 13])
def test_lattice_stratifies_every_coordinate(draws):
    points = build_lattice(1, draws, 30, "float64")[1:, 1:]
    np.testing.assert_allclose(np.sort(points, 0) * draws, np.arange(draws)[:, None] + 0 * points)


@pytest.mark.parametrize("draws", [1, 3, 13])
def test_fixed_shift_fills_the_gaps_of_the_lattice_over_steps(draws):
    rng, fine_indices = np.random.default_rng(0), range(16)
    points = np.array(
        [build_lattice(1, draws, 2, "float64", fine_index)[1:, 1:3] for fine_index in fine_indices]
    )

    def variance(shifts):
        folded = 2 * np.abs((points + shifts) % 1 - 0.5)
        return np.exp(folded.sum(-1) * 2).mean((1, 2)).var()

    kept, fresh = (variance(rng.random((2000, count, 1, 2))) for count in (1, len(fine_indices)))
    assert kept < fresh / 3


@pytest.mark.parametrize("kind", [hd.Integral, hd.Expectation])
@pytest.mark.parametrize("shifted", [False, True])
def test_truncated_draws_give_the_integral_over_the_box(kind, shifted):
    low, high, x = np.array([0, -np.inf]), np.array([0.5, 0.3]), np.array([0.1, 0.2])
    term = kind(lambda y: y[..., 0], hd.NormalSampling(0.4, shifted))
    problem = hd.PIDEProblem(1, None, 0, 1, x, (0, 1), integral=term, neumann=(low, high))
    (term,) = Equation(problem, "float64").source.terms
    drawn = term.draw(tf.constant(np.tile(x, (10**5, 1))), tf.constant([0, 1]))
    y, weight, law = drawn["y"].numpy(), drawn["weight"].numpy(), norm(shifted * x, 0.4)
    assert ((low <= y) & (y <= high)).all() and weight.all()
    if kind is hd.Integral:
        assert np.mean(weight * (y[:, 1] > -0.2)) == pytest.approx(0.5 * 0.5, rel=0.01)
    else:
        mass = np.prod(law.cdf(np.minimum(high, [0.2, 1])) - law.cdf(low))
        assert np.mean(weight * (y[:, 0] < 0.2)) == pytest.approx(mass, rel=0.015)


def test_box_in_the_far_tail_of_a_sampler_avoids_rounding_error():
    term = hd.Integral(lambda y: y[..., 0], hd.NormalSampling(1))
    problem = hd.PIDEProblem(1, None, 0, 0.1, [5.5], (0, 1), integral=term, neumann=(5, 6))
    assert_right(solve(problem, rtol=1e-2), 6.5, 1e-2)


def test_kernel_with_tiny_mass_inside_neumann_box_matches_reference():
    dim, kernel_scale = 20, 0.3
    term = hd.Expectation(
        lambda y: 2**dim * tf.reduce_mean(y, -1), hd.NormalSampling(kernel_scale, True)
    )
    problem = hd.PIDEProblem(
        1, None, 0, 1e-6, [0] * dim, (0, 1), integral=term, neumann=(0, math.inf)
    )
    assert_right(solve(problem), 1 + kernel_scale * math.sqrt(2 / math.pi))
