"""Importance sampling of events that ordinary paths and draws rarely meet."""

import math

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.stats import norm

import highdim_tf as hd
from benchmarks.suite.classical import black_scholes
from highdim_tf._equation.equation import Equation
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.noise import PathProposal
from tests.support import assert_right, growing_bump, norm2, option, solve

tfd = tfp.distributions


def build_heat_problem(g, dim=1, f=None, **changes):
    return hd.PIDEProblem(g, f, **{"sigma": 1, "x0": [0] * dim, "tspan": (0, 1)} | changes)


def build_indicator(condition):
    return tf.cast(condition, tf.float32)


def kernel(x, y, variance):
    return tf.exp(-norm2(x - y) / (2 * variance)) / (2 * math.pi * variance) ** (x.shape[-1] / 2)


FAR_CALL = option(lambda x: tf.nn.relu(x[..., 0] - 200))
PATHS = {
    "far strike": (FAR_CALL, black_scholes(100, 200, 1, 0.2, 0.05), 1e-2),
    "six deviations": (
        build_heat_problem(lambda x: tf.nn.relu(x[..., 0] - 6)),
        norm.pdf(6) - 6 * norm.sf(6),
        2e-2,
    ),
    "digital on a sum": (
        build_heat_problem(lambda x: build_indicator(tf.reduce_sum(x, -1) > 20), 25),
        norm.sf(4),
        3e-2,
    ),
    "any of many": (
        build_heat_problem(lambda x: build_indicator(tf.reduce_max(x, -1) > 4.2), 20),
        20 * norm.sf(4.2),
        4e-2,
    ),
    "on top of a trend": (
        build_heat_problem(
            lambda x: 1 + norm2(x) / 100 + 300 * build_indicator(x[..., 7] < -3.8), 100
        ),
        2 + 300 * norm.sf(3.8),
        3e-3,
    ),
    "narrow g": (
        build_heat_problem(lambda x: tf.exp(-norm2(x - 0.5) / 0.02), 5),
        101**-2.5 * math.exp(-1.25 / 2.02),
        1e-2,
    ),
    "spike in the bulk": (
        build_heat_problem(
            lambda x: 1 + x[..., 0] + 20 * build_indicator(abs(x[..., 0] - 0.5) < 1e-3)
        ),
        1 + 0.04 * norm.pdf(0.5),
        5e-3,
    ),
    "far source": (
        build_heat_problem(1, 3, lambda x: 500 * build_indicator(x[..., 1] > 3.5)),
        1 + 500 * ((1 + 3.5**2) * norm.sf(3.5) - 3.5 * norm.pdf(3.5)),
        2e-3,
    ),
    "mean reversion": (
        build_heat_problem(
            lambda x: build_indicator(x[..., 0] > 1.3),
            sigma=None,
            process=hd.OrnsteinUhlenbeck(4, 0, 1),
        ),
        norm.sf(1.3 / math.sqrt(-math.expm1(-8) / 8)),
        3e-2,
    ),
    "density": (
        build_heat_problem(
            lambda x: kernel(x, 1, 0.25), 10, lambda u: 10 * u, mu=lambda x: x, x0=[1 / math.e] * 10
        ),
        (2 * math.pi * (0.5 - math.exp(-2) / 4)) ** -5,
        3e-2,
    ),
    "heavy tail": (build_heat_problem(lambda x: tf.exp(3 * x[..., 0])), math.exp(4.5), 3e-3),
    "rare default": (
        option(lambda x: x[..., 0], jumps=hd.Jumps(1e-3, tfd.Normal(0.0, 1.0), lambda x, z: 0 * x)),
        100 * math.exp(-1e-3),
        3e-4,
    ),
    "only a jump pays": (
        build_heat_problem(
            lambda x: build_indicator(x[..., 0] > 5),
            sigma=0.1,
            jumps=hd.Jumps(1e-5, tfd.Normal(10.0, 1.0)),
        ),
        1e-5,
        2e-2,
    ),
    "rare size of jump": (
        build_heat_problem(
            lambda x: 1 + x[..., 0],
            sigma=0.1,
            jumps=hd.Jumps(1, tfd.Bernoulli(probs=5e-4), lambda x, z: x + 100 * z),
        ),
        1.05,
        3e-2,
    ),
}


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.slow
def test_rare_event_payoff_matches_reference(name):
    problem, expected, rtol = PATHS[name]
    assert_right(solve(problem, rtol=rtol), expected, rtol)


@pytest.mark.parametrize("solver", [hd.DeepBSDE(), hd.MultilevelPicard()], ids=repr)
def test_other_solvers_price_a_far_strike(solver):
    solution = solve(FAR_CALL.replace(f=None), solver, rtol=3e-2)
    assert_right(solution, math.exp(0.05) * PATHS["far strike"][1], 3e-2)


def test_narrow_kernel_under_a_wide_sampler_matches_reference():
    term = hd.Integral(lambda x, y, u_y: u_y * kernel(x, y, 0.01), hd.UniformSampling(-2, 2))
    problem = build_heat_problem(lambda x: 2 + tf.cos(x[..., 0]), 10, sigma=0.1, integral=term)
    assert_right(solve(problem, rtol=5e-3), 2 * math.e + math.exp(math.exp(-0.005) - 0.005), 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("h", "sampler", "growth"),
    [
        (lambda x, y, u_y: u_y * kernel(x, y, 1e-3), tfd.Normal(0.0, 3.0), 1),
        (lambda u_y: u_y, tfd.Uniform(np.float64(100.1), np.float64(100.9)), 0.8**4),
    ],
    ids=["tfp sampler", "float64 bounds"],
)
def test_integrals_that_need_importance_sampling_match_reference(h, sampler, growth):
    problem = build_heat_problem(1, 4, sigma=0.3, integral=hd.Integral(h, sampler))
    assert_right(solve(problem, rtol=1e-2), math.exp(growth), 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_narrow_kernel_beside_a_broad_one_matches_reference(seed):
    """With seed 1, a wider search has a single draw on the narrow kernel."""

    def h(x, y, u, u_y):
        return u / 512 + u_y * kernel(x, y, 1e-3) / 10

    problem = build_heat_problem(
        1, 4, sigma=0.3, integral=hd.Integral(h, hd.UniformSampling(-2, 2))
    )
    assert_right(solve(problem, rtol=1e-2, seed=seed), math.exp(0.6), 1e-2)


def test_tfp_sampler_over_all_of_space_matches_reference():
    term = hd.Integral(lambda u, u_y: -u * u_y, tfd.Normal(0.0, 1.0))
    problem = build_heat_problem(lambda x: kernel(x, 0, 0.25), 2, sigma=0.2, integral=term)
    # The mass m obeys m' = -m^2, so it halves, while the variance grows by 0.04.
    assert_right(solve(problem, rtol=1e-2), 0.5 / (2 * math.pi * 0.29), 1e-2)


@pytest.mark.parametrize("seed", range(3))
def test_importance_weights_are_unbiased_for_any_proposal(seed):
    rng = np.random.default_rng(seed)
    engine = Engine(Equation(growing_bump(2), "float64"), tf.distribute.get_strategy())
    means, scales = rng.normal(0, 1, (3, 3, 2)), rng.uniform(0.5, 1.5, (3, 3, 2))
    means[0], scales[0] = 0, 1
    fine_indices = np.r_[0, np.sort(rng.random(4)), 1]
    x = engine.to_device(np.zeros((100_000, 2)), 1)
    noise = engine.sample_noise(
        x,
        fine_indices,
        rng,
        proposal=PathProposal(rng.normal(size=(3, 3)), np.full(3, 1 / 3), means, scales),
    )
    standard = np.hstack(
        [
            rows.numpy() / h**0.5
            for rows, h in zip(noise.increments, np.diff(fine_indices), strict=True)
        ]
    )
    columns = np.c_[np.ones(x.size), standard]
    assert np.abs(columns.mean(0)[1:]).max() > 0.1
    moments = columns.T * noise.weight.numpy() @ columns / x.size
    np.testing.assert_allclose(moments, np.eye(11), atol=0.025)
