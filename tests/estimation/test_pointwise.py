"""The pointwise residual of a network over a region, against closed forms."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._core.traced import Traced
from highdim_tf._equation.dependence import is_provably_smooth
from highdim_tf._runtime import job
from highdim_tf._solvers import refinement
from tests.support import norm2, relative_rms, slow, solve_loosely

DIM = 6
CUBE = hd.UniformSampling([0] * DIM, [1] * DIM)
WEIGHTS = np.linspace(0.2, 0.7, DIM)


def sum_weighted(x):
    return tf.reduce_sum(WEIGHTS.astype(np.float32) * x, -1)


def build_mean_reversion():
    """u is the mean of a sum of cosines, discounted at the rate 2 t."""
    problem = hd.PIDEProblem(
        lambda x: sum_weighted(tf.cos(2 * x)),
        lambda t, u: -2 * t * u,
        process=hd.OrnsteinUhlenbeck(1.0, 0.3, 0.6),
        x0_sample=CUBE,
        tspan=(0, 1),
    )
    damping = np.exp(-1 - 0.36 * (1 - np.exp(-2)))
    return problem, lambda x: damping * np.cos(2 * (0.3 + (x - 0.3) / np.e)) @ WEIGHTS


def build_correlated_prices():
    """The second moment of a weighted sum, discounted at the rate t."""
    problem = hd.PIDEProblem(
        lambda x: sum_weighted(x) ** 2,
        lambda t, u: -t * u,
        process=hd.GeometricBrownianMotion(0.1, 0.4, correlation=0.5),
        x0_sample=hd.UniformSampling([1] * DIM, [2] * DIM),
        tspan=(0, 1),
    )
    moments = np.exp(0.2 - 0.5 + 0.08 * (1 + np.eye(DIM))) * np.outer(WEIGHTS, WEIGHTS)
    return problem, lambda x: np.sum(x @ moments * x, 1)


def build_reflection():
    """A cosine series. g is not flat at the faces, so the network is not either."""
    problem = hd.PIDEProblem(
        lambda x: sum_weighted(x**2) - 1,
        lambda t, u: t * u,
        sigma=0.3,
        neumann=(0, 1),
        x0_sample=CUBE,
        tspan=(0, 1),
    )
    k = np.pi * np.arange(1, 30)
    coefficients = 4 * np.cos(k) / k**2 * np.exp(-0.045 * k**2)
    return (
        problem,
        lambda x: np.e**0.5 * ((1 / 3 + np.cos(x[..., None] * k) @ coefficients) @ WEIGHTS - 1),
    )


def build_control():
    """Cole-Hopf, with Gauss-Hermite quadrature in each coordinate."""
    problem = hd.PIDEProblem(
        lambda x: sum_weighted(tf.sin(2 * x)),
        lambda grad_u: -norm2(grad_u) / 2,
        mu=0.2,
        sigma=0.7,
        x0_sample=CUBE,
        tspan=(0, 1),
    )
    z, masses = np.polynomial.hermite_e.hermegauss(60)

    def compute_exact(x):
        costs = WEIGHTS[:, None] * np.sin(2 * (x[..., None] + 0.2 + 0.7 * z))
        return -0.49 * np.log(np.exp(-costs / 0.49) @ masses / masses.sum()).sum(1)

    return problem, compute_exact


@pytest.fixture
def estimators(monkeypatch):
    """Make every solve train the smallest network first, and list its estimators."""
    created, create_estimator = [], refinement.create_estimator

    def run_first_round(self):
        first = replace(self.first, halvings=1, size=0, trained=True)
        self._attempt_with_retries(first, "the first round")

    def record_estimator(*arguments):
        created.append(create_estimator(*arguments))
        return created[-1]

    monkeypatch.setattr(refinement.Refinement, "run_first_round", run_first_round)
    monkeypatch.setattr(refinement, "create_estimator", record_estimator)
    monkeypatch.setattr(job, "DEFAULT_WORK", 8)
    return created


@pytest.mark.parametrize(
    "build_case",
    [build_reflection, *slow(build_mean_reversion, build_correlated_prices, build_control)],
)
def test_region_error_is_safe_and_tight(estimators, build_case):
    problem, compute_exact = build_case()
    solution = solve_loosely(problem, rtol=5e-2)
    region = problem.x0_sample
    x = np.random.default_rng(0).uniform(region.low, region.high, (4000, DIM))
    error = relative_rms(solution(1, x), compute_exact(x))
    assert estimators[-1].main_level.probe_count
    assert error <= solution.region_error <= 2 * error
    assert abs(solution.value - compute_exact(x.mean(0).round(1)[None])[0]) <= 1.6 * solution.error


@pytest.mark.slow
def test_small_step_in_g_is_measured_by_defects(estimators):
    """Differences of the gradient would not see it."""
    problem = build_mean_reversion()[0]
    g = problem.g
    problem = problem.replace(g=lambda x: g(x) + 0.01 * tf.cast(x[..., 0] > 0.5, x.dtype))
    solve_loosely(problem, rtol=5e-2)
    assert estimators[-1].model.is_network
    assert not estimators[-1].main_level.probe_count


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: tf.exp(-norm2(x)) / (1 + tf.sin(x[:, 0]) ** 2), True),
        (lambda x: tf.reduce_logsumexp(x, 1), True),
        (lambda x: tf.ones_like(x[:, 0]) * tf.floor(2.5), True),
        (lambda x: tf.reduce_max(x, 1), False),
        (lambda x: tf.where(x[:, 0] > 0, x[:, 1], 0), False),
        (lambda x: tf.cast(tf.cast(x[:, 0], tf.int32), x.dtype), False),
        (lambda x: x[:, 0] * tf.stop_gradient(x[:, 1]), False),
        (lambda x: tf.exp(tf.floor(x[:, 0])), False),
    ],
)
def test_smoothness_is_proved_from_the_graph(function, expected):
    specs = {"x": tf.TensorSpec([None, 2])}
    traced = Traced.from_function(lambda inputs: {"value": function(inputs["x"])}, specs)
    assert is_provably_smooth(traced, "value", "x") == expected
