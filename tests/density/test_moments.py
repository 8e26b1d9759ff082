"""Mass, moments and growth rates against closed forms and grids."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.stats import norm

import highdim_tf as hd
from benchmarks.densities import models
from benchmarks.densities.__main__ import measure_density_error, measure_errors

tfd = tfp.distributions


def assert_within_bound(estimate, expected):
    """Two bounds are over four standard errors: a false alarm has a chance below 1e-3."""
    assert estimate.converged
    assert np.linalg.norm(estimate.value - expected) <= 2 * np.linalg.norm(estimate.error)


def test_logistic_mass_and_mean_field_attraction_match_closed_forms():
    problem = hd.DensityProblem(
        tfd.MultivariateNormalDiag([0.5, -1.0], [1.0, 1.0]),
        mass=0.1,
        drift=lambda x, center: center - x + 0.2,
        sigma=0.5,
        growth=lambda total: 2 - total,
        interactions={
            "center": hd.Interaction(lambda y: y, normalize=True),
            "total": hd.Interaction(1),
        },
        tspan=(1, 2.5),
    )
    solution = hd.solve(problem, rtol=1e-2, seed=0)
    assert solution.stats.estimator == "particles"
    for t in (None, 1.37):
        s = (t or 2.5) - 1
        assert_within_bound(solution.mass(t), 2 / (1 + 19 * np.exp(-2 * s)))
        assert_within_bound(solution.mean(t), np.array([0.5, -1]) + 0.2 * s)
        assert_within_bound(solution.covariance(t), (0.125 + 0.875 * np.exp(-2 * s)) * np.eye(2))


@pytest.mark.parametrize(
    "kernel",
    [lambda x, y: y - x, lambda x, y: tf.concat([x, y], -1)[..., 2:] - x],
    ids=["broadcasts", "needs_equal_shapes"],
)
def test_pairwise_vector_kernel_gives_the_contraction_rate(kernel):
    problem = hd.DensityProblem(
        tfd.Normal([0.0, 1.0], 1.0),
        mass=2,
        drift=lambda force: force,
        sigma=0.4,
        interactions={"force": hd.Interaction(kernel)},
        tspan=(0, 0.5),
    )
    covariance = hd.solve(problem, rtol=2e-2, seed=0).covariance()
    assert_within_bound(covariance, (0.04 + 0.96 * np.exp(-2)) * np.eye(2))


def test_guided_filter_matches_kalman_in_ten_dimensions():
    values = np.random.default_rng(0).normal(1, 1, (6, 10))
    observations = hd.Observations(
        np.arange(6) / 5, values, lambda x, observation: -tf.reduce_sum((x - observation) ** 2, -1)
    )
    problem = hd.DensityProblem(
        tfd.Normal([0.0] * 10, 1.0), sigma=0.5, observations=observations, tspan=(0, 1)
    )
    solution = hd.solve(problem, rtol=1e-2, seed=0)
    assert "guided particles" in [decision.choice for decision in solution.stats.decisions]
    mean, variance, log_mass = np.zeros(10), 0.95, 0
    for index, value in enumerate(values):
        variance += 0.05
        log_mass += np.sum(norm.logpdf(value, mean, np.sqrt(variance + 0.5)) + np.log(np.pi) / 2)
        gain = variance / (variance + 0.5)
        mean, variance = mean + gain * (value - mean), 0.5 * gain
        if index in (0, 5):
            assert_within_bound(solution.log_mass(index / 5), log_mass)
            assert_within_bound(solution.mean(index / 5), mean)
            assert_within_bound(solution.covariance(index / 5), variance * np.eye(10))


def test_dirichlet_removes_individuals_that_diffuse_out():
    dirichlet = hd.Dirichlet(hd.Box(0, np.inf))
    problem = hd.DensityProblem([[0.5]], sigma=1, dirichlet=dirichlet, tspan=(0, 1))
    solution = hd.solve(problem, rtol=2e-2, seed=0)
    survival = 2 * norm.cdf(0.5) - 1
    assert_within_bound(solution.mass(), survival)
    assert_within_bound(solution.mean(), 0.5 / survival)


@pytest.mark.slow
def test_thin_boundary_layer_reaches_its_exponential_steady_state():
    problem = hd.DensityProblem(
        [[0.1]], drift=-2, sigma=0.4, neumann=(0, np.inf), tspan=(0, np.inf)
    )
    solution = hd.solve(problem, rtol=3e-2, seed=0)
    assert solution.growth_rate == (0, 0, True)
    assert_within_bound(solution.mass(), 1)
    assert_within_bound(solution.mean(), 0.04)


def test_principal_eigenvalue_of_quadratic_selection():
    problem = hd.DensityProblem(
        tfd.Normal(0.5, 0.5), sigma=1, growth=lambda x: 2 - 2 * x[..., 0] ** 2, tspan=(0, np.inf)
    )
    solution = hd.solve(problem, rtol=2e-2, seed=0)
    assert_within_bound(solution.growth_rate, 1)
    assert_within_bound(solution.covariance(), 0.5)
    with pytest.raises(ValueError, match="no finite, positive limit"):
        solution.mass()


def test_jumps_add_their_cumulants():
    jumps = hd.Jumps(lambda t: 4 * t, tfd.Normal(0.5, 0.2))
    solution = hd.solve(
        hd.DensityProblem([[0]], sigma=0, jumps=jumps, tspan=(0, 1)), rtol=2e-2, seed=0
    )
    assert_within_bound(solution.mean(), 1)
    assert_within_bound(solution.covariance(), 0.58)
    assert solution.density_error is None


def test_narrow_pulse_of_growth_is_resolved():
    problem = hd.DensityProblem(
        [[0]], sigma=1, growth=lambda t: 50 * tf.exp(-(((t - 0.417) / 0.01) ** 2)), tspan=(0, 1)
    )
    assert_within_bound(hd.solve(problem, rtol=3e-2, seed=0).mass(), np.exp(0.5 * np.pi**0.5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"growth": lambda total: total, "interactions": {"total": hd.Interaction(1)}}, "blows up"),
        ({"dirichlet": hd.Dirichlet(hd.Box(5, 6))}, "extinct"),
    ],
)
def test_failure_is_reported_by_its_cause(arguments, message):
    problem = hd.DensityProblem([[0]], sigma=1, tspan=(0, 2), **arguments)
    with pytest.raises(hd.DivergenceError, match=message):
        hd.solve(problem, rtol=1e-2, seed=0)


def test_population_that_spreads_for_ever_has_no_bound():
    with pytest.warns(hd.ConvergenceWarning, match="No steady state"):
        solution = hd.solve(hd.DensityProblem([[0]], sigma=1, tspan=(0, np.inf)), rtol=0.1, seed=0)
    assert np.isinf(solution.covariance().error).all()


@pytest.mark.slow
def test_unstable_pilot_steps_are_not_reported_as_a_blow_up():
    problem, reference = models.define_langevin()
    assert max(measure_errors(hd.solve(problem, rtol=1e-2, seed=4), reference)) < 2


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in vars(models) if name.startswith("define_")])
def test_reference_model_is_within_its_bounds(name):
    problem, reference = getattr(models, name)()
    solution = hd.solve(problem, rtol=1e-2, seed=0)
    assert solution.converged
    assert max(measure_errors(solution, reference)) < 2
    assert measure_density_error(solution, reference) < min(solution.density_error, 0.05)
