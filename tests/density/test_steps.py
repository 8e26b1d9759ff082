"""Single steps of a batch of particles, against their exact laws."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.stats import poisson

import highdim_tf as hd
from highdim_tf._density import particles
from highdim_tf._density.equation import DensityEquation
from highdim_tf._simulation.blocks import block

PARTICLE_COUNT = 2**15


def apply_unit_jumps(rate, **boundaries):
    """Return the positions and the mass after a time 1 from x = 0."""
    jumps = hd.Jumps(rate, tfp.distributions.Deterministic(1.0))
    problem = hd.DensityProblem([[0]], sigma=0, jumps=jumps, tspan=(0, 1), **boundaries)
    population = {
        "positions": tf.zeros([1, PARTICLE_COUNT, 1]),
        "log_weights": tf.fill([1, PARTICLE_COUNT], np.float32(-np.log(PARTICLE_COUNT))),
        "log_mass": np.zeros(1),
    }
    arguments = {"population": population, "times": [0.5, 1.0], "seed": [0, 0]}
    results = block(particles.jump)(DensityEquation(problem, "float32"), **arguments)
    return results["positions"].numpy().ravel(), np.exp(results["log_mass"][0])


def test_jump_counts_follow_a_rate_that_depends_on_x():
    """A Yule process has geometric counts. The tolerance is over four standard errors."""
    x, _ = apply_unit_jumps(lambda x: 0.7 * (1 + x[..., 0]))
    expected = np.exp(-0.7) * (-np.expm1(-0.7)) ** np.arange(4)
    np.testing.assert_allclose(np.bincount(x.astype(int))[:4] / len(x), expected, atol=0.012)


@pytest.mark.parametrize("max_count", [0, 1])
def test_jumps_out_of_the_domain_remove_particles(max_count):
    x, mass = apply_unit_jumps(1, dirichlet=hd.Dirichlet(hd.Box(-1, max_count + 0.5)))
    assert mass == pytest.approx(poisson.cdf(max_count, 1), abs=0.012)
    assert x.max() == max_count


def test_neumann_box_rejects_the_first_jump():
    assert not apply_unit_jumps(1, neumann=(-1, 0.5))[0].any()


def test_negative_jump_rate_raises():
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="negative"):
        apply_unit_jumps(lambda x: -1 - x[..., 0])


@pytest.mark.slow
def test_bias_of_a_first_order_scheme_is_bounded():
    """Geometric Brownian motion, whose Euler steps lose variance."""
    problem = hd.DensityProblem([[1]], drift=lambda x: x, sigma=lambda x: 0.3 * x, tspan=(0, 1))
    value, error, is_converged = hd.solve(problem, rtol=1e-2, seed=0).covariance()
    assert is_converged
    assert abs(value - np.exp(2) * np.expm1(0.09)) < error


def test_steps_stay_stable_where_the_mass_is_at_equilibrium():
    """The local error is zero there, although the mass relaxes at a rate of 3."""
    problem = hd.DensityProblem(
        tfp.distributions.Normal(0.0, 1.0),
        mass=3,
        sigma=0,
        growth=lambda total: 3 - total,
        interactions={"total": hd.Interaction(1)},
        tspan=(0, 20),
    )
    solution = hd.solve(problem, rtol=0.1, seed=0)
    coarse_step = 2 * 20 / solution.stats.steps
    assert solution.converged and 3 * coarse_step < 2
    assert solution.mass().value == pytest.approx(3, rel=1e-3)
