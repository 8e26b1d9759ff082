"""tfp distributions whose support has fewer dimensions than their draws."""

import numpy as np
import pytest
import tensorflow_probability as tfp

import highdim_tf as hd
from highdim_tf._problem.samplers import get_support_bijector
from tests.support import assert_right, solve

tfd = tfp.distributions


def test_expectation_over_a_simplex_matches_reference():
    integral = hd.Expectation(lambda y, u: y[..., 0] * u, tfd.Dirichlet([1.0, 1.0, 2.0]))
    problem = hd.PIDEProblem(1, sigma=0.1, x0=[0] * 3, tspan=(0, 1), integral=integral)
    assert_right(solve(problem, rtol=1e-2), np.exp(0.25), 1e-2)


@pytest.mark.parametrize(
    "sampler",
    [
        tfd.FlatDirichlet([3]),
        tfd.RelaxedOneHotCategorical(1.0, logits=[0.0, 1.0, 2.0]),
        tfd.VonMisesFisher([1.0, 0.0, 0.0], 2.0),
        tfd.PowerSpherical([1.0, 0.0, 0.0], 2.0),
        tfd.SphericalUniform(3),
        tfd.Blockwise([tfd.Normal(0.0, 1.0), tfd.Dirichlet([1.0, 2.0])]),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_simplices_and_spheres_have_no_support_map(sampler):
    assert get_support_bijector(sampler, 3) is None
