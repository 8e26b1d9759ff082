"""Three step sizes that all exceed a time scale must not be trusted."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import integrate, special, stats

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.rate_profile import RateProfile
from highdim_tf._pilot.time_scales import measure_rate_profile
from highdim_tf._runtime import job
from highdim_tf._solvers.completion import run_locally
from tests.support import assert_right, norm2, solve

# The probability that an Ornstein-Uhlenbeck process reaches 3 stationary standard deviations within
# 100 reversion times, by finite differences.
BARRIER_PROBABILITY = 0.68388


def build_barrier_problem(**dynamics):
    barrier = hd.Dirichlet(hd.Box(-np.inf, 3), 1)
    dynamics = dynamics or {"process": hd.OrnsteinUhlenbeck(10, 0, 20**0.5)}
    return hd.PIDEProblem(0, x0=[0], tspan=(0, 10), dirichlet=barrier, **dynamics)


def build_exit_time_problem():
    process, interval = hd.OrnsteinUhlenbeck(1, 0, 2**0.5), hd.Dirichlet(hd.Box(-3, 3))
    problem = hd.PIDEProblem(
        None, 1, process=process, x0=[0], tspan=(0, np.inf), dirichlet=interval
    )
    expected, _ = integrate.quad(
        lambda y: np.exp(y**2 / 2) * (np.pi / 2) ** 0.5 * special.erf(y / 2**0.5), 0, 3
    )
    return problem, expected


def measure_profile(**arguments):
    problem = hd.PIDEProblem(norm2, **{"sigma": 1, "x0": [0, 0], "tspan": (0, 1)} | arguments)
    equation = Equation(problem, "float32")
    run_locally(equation, measure_rate_profile, 0)
    return equation.rate_profile


@pytest.mark.parametrize("seed", range(20))
def test_refined_grid_keeps_its_nodes_and_resolves_every_rate(seed):
    rng = np.random.default_rng(seed)
    ends = np.r_[np.sort(rng.random(9)), 1]
    profile = RateProfile(ends, 10 ** rng.uniform(-1, 2.5, 10))
    coarsest = np.r_[0, np.sort(rng.random(2)), 1]
    refined = profile.refine_grid(coarsest)
    assert np.isin(coarsest, refined).all() and (np.diff(refined) > 0).all()
    assert profile.compute_step_ratios(refined).max() <= 4


@pytest.mark.parametrize(
    ("arguments", "expected_rate"),
    [
        ({"mu": lambda x: -40 * x}, 40),
        # The eigenvalues are 30i and -30i, in coordinates of very different units.
        ({"mu": lambda x: [3e4 * x[..., 1], -0.03 * x[..., 0]], "sigma": [1e3, 1]}, 30),
        # An integrator has no time scale.
        ({"mu": lambda x: [0, 1e3 * x[..., 0]], "sigma": [1, 0]}, 0),
        ({"mu": 1, "neumann": (-0.1, 0.1)}, np.pi**2 / 2 / 0.2**2 + 1 / 0.2),
        # Exits through one plane are exact, however close it is.
        ({"f": 1, "dirichlet": hd.Dirichlet(hd.Box([-0.01, -np.inf], np.inf))}, 0),
    ],
)
def test_measured_rate_is_the_fastest_time_scale(arguments, expected_rate):
    assert measure_profile(**arguments).rates.max() == pytest.approx(expected_rate, 0.1, 1)


@pytest.mark.slow
def test_barrier_of_fast_reverting_process_matches_reference():
    assert_right(solve(build_barrier_problem(), rtol=1e-2), BARRIER_PROBABILITY, 1e-2)


@pytest.mark.slow
def test_barrier_of_fast_reverting_drift_matches_reference():
    problem = build_barrier_problem(mu=lambda x: -10 * x, sigma=20**0.5)
    assert_right(solve(problem, rtol=1e-2), BARRIER_PROBABILITY, 1e-2)


def test_dt_beyond_the_time_scale_gives_no_bound():
    with pytest.warns(hd.ConvergenceWarning, match="Lower dt to 0.14"):
        solution = solve(build_barrier_problem(), dt=2.5, rtol=1e-2)
    assert solution.error == np.inf and not solution.converged


def test_reflected_drift_reaches_its_stationary_mean():
    problem = hd.PIDEProblem(
        lambda x: x[..., 0], mu=1, sigma=1, x0=[0.5], tspan=(0, 50), neumann=(0, 1)
    )
    assert_right(solve(problem, rtol=1e-2), 1 / (1 - np.exp(-2)) - 0.5, 1e-2)


@pytest.mark.slow
def test_drift_with_a_pole_matches_reference():
    problem = hd.PIDEProblem(
        lambda x: tf.exp(-norm2(x)), mu=lambda x: 1 / x, sigma=1, x0=[0.2], tspan=(0, 1)
    )
    assert_right(solve(problem, rtol=1e-2), 3**-1.5 * np.exp(-0.04 / 3), 1e-2)


@pytest.mark.slow
def test_oscillating_sigma_acts_by_its_harmonic_mean():
    problem = hd.PIDEProblem(
        norm2, sigma=lambda x: tf.sqrt(1 + 0.6 * tf.sin(20 * x)), x0=[0], tspan=(0, 1)
    )
    # x**2 - t * 0.8 + a periodic corrector, which is odd here, is a martingale.
    assert_right(solve(problem, rtol=3e-2), (1 - 0.6**2) ** 0.5, 3e-2)


@pytest.mark.slow
def test_exit_point_when_the_span_far_exceeds_the_exit_time_matches_reference():
    interval = hd.Dirichlet(hd.Box(0, 1), lambda x: x[..., 0])
    problem = hd.PIDEProblem(0, mu=1, sigma=1, x0=[0.3], tspan=(0, 300), dirichlet=interval)
    assert_right(solve(problem, rtol=1e-2), np.expm1(-0.6) / np.expm1(-2), 1e-2)


@pytest.mark.slow
def test_frequent_jumps_beside_a_boundary_match_reference():
    def apply_jump(x, z):
        angle = 2 * np.pi * z[..., 0]
        return x + 0.02 / (1 - z[..., 1:]) * tf.stack([tf.cos(angle), tf.sin(angle)], -1)

    jumps = hd.Jumps(50, hd.UniformSampling([0, 0], [1, 1]), apply_jump)
    disk = hd.Dirichlet(hd.Ball(0, 1))
    problem = hd.PIDEProblem(
        0, 1, sigma=0.1, x0=[0, 0], tspan=(0, np.inf), dirichlet=disk, jumps=jumps
    )
    # An independent simulation gives 0.6357 +- 0.0017.
    assert_right(solve(problem, rtol=1e-2), 0.6357, 1e-2)


@pytest.mark.slow
def test_mean_exit_time_of_reverting_process_matches_reference():
    problem, expected = build_exit_time_problem()
    assert_right(solve(problem, rtol=3e-2), expected, 3e-2)


@pytest.mark.slow
def test_mean_exit_time_is_bounded_under_a_small_budget(monkeypatch):
    monkeypatch.setattr(job, "DEFAULT_WORK", 2)
    problem, expected = build_exit_time_problem()
    with pytest.warns(hd.ConvergenceWarning):
        solution = solve(problem, rtol=3e-2)
    assert abs(solution.value - expected) <= solution.error


@pytest.mark.slow
def test_stable_hawkes_process_matches_reference():
    jumps = hd.Jumps(lambda x: tf.nn.relu(x[..., 0]), tfp.distributions.Deterministic([2.5, 1.0]))
    problem = hd.PIDEProblem(
        lambda x: x[..., 1],
        mu=lambda x: [5 * (1 - x[..., 0]), 0],
        sigma=0,
        x0=[1, 0],
        tspan=(0, 5),
        jumps=jumps,
    )
    assert_right(solve(problem, rtol=1e-2), 10 - (1 - np.exp(-12.5)) / 2.5, 1e-2)


def test_steps_far_from_zero_take_float64():
    problem = hd.PIDEProblem(
        lambda x: tf.nn.relu(x[..., 0] - 1e5),
        mu=lambda t: 0.02 + 0 * t,
        sigma=0.02,
        x0=[1e5],
        tspan=(0, 1),
    )
    assert_right(solve(problem, rtol=1e-2), 0.02 * (stats.norm.cdf(1) + stats.norm.pdf(1)), 1e-2)
