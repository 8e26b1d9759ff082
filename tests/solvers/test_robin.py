"""`Robin` boundaries against eigenfunction series and manufactured solutions."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.optimize import brentq

import highdim_tf as hd
from tests.support import assert_right, relative_rms, solve

CORRELATED_SIGMA = np.array([[1, 0], [0.7, 0.7]])


def compute_cooling(t, x, transfer):
    """Return u for du/dt = u'' on (-1, 1), with u(0) = 1 and du/dn = -`transfer` * u."""
    roots = np.array(
        [
            brentq(lambda k: k * np.sin(k) - transfer * np.cos(k), n * np.pi, (n + 0.5) * np.pi)
            for n in range(200)
        ]
    )
    amplitudes = 4 * np.sin(roots) / (2 * roots + np.sin(2 * roots)) * np.exp(-(roots**2) * t)
    return np.prod(np.cos(np.multiply.outer(x, roots)) @ amplitudes, -1)


def build_cooling(transfer=3.0, dim=3, **changes):
    arguments = {"sigma": 2**0.5, "x0": [0.6] * dim, "tspan": (0, 0.1)}
    arguments["neumann"] = hd.Robin(-1, 1, lambda u: -transfer * u)
    return hd.PIDEProblem(1, **arguments | changes)


def build_waves(sigma=1.0, mu=0.0, cubic=0.0):
    """Return a problem on (-1, 1)**2 whose solution is 2 plus a damped wave, and its value."""
    wave_vector, x0 = np.array([1.5, -1.0]), np.array([0.8, 0.6])
    exposure = np.dot(wave_vector, sigma)
    decay, frequency = float(exposure @ exposure / 2), float(mu * wave_vector.sum())
    k = np.float32(wave_vector)

    def compute_u(t, x):
        return 2 + tf.exp(-decay * t) * tf.sin(tf.reduce_sum(k * x, -1) + frequency * t)

    def compute_flux(t, x, u):
        normal = tf.sign(x) * tf.cast(abs(x) >= 1, x.dtype)
        slope = tf.exp(-decay * t) * tf.cos(tf.reduce_sum(k * x, -1) + frequency * t)
        flux = tf.reduce_sum(normal * k, -1) * slope - (u - compute_u(t, x))
        return flux - cubic * (u**3 - compute_u(t, x) ** 3) if cubic else flux

    problem = hd.PIDEProblem(
        lambda x: compute_u(0.0, x),
        mu=mu,
        sigma=sigma,
        x0=x0,
        tspan=(0, 0.5),
        neumann=hd.Robin(-1, 1, compute_flux),
    )
    return problem, 2 + np.exp(-decay / 2) * np.sin(wave_vector @ x0 + frequency / 2)


@pytest.fixture(scope="module")
def cooling():
    return solve(build_cooling(), rtol=1e-2)


def test_cooling_matches_the_eigenfunction_series(cooling):
    assert_right(cooling, compute_cooling(0.1, [0.6] * 3, 3), 1e-2)


def test_simulated_payoffs_include_the_flux():
    payoff = hd.simulate(build_cooling(), paths=4000, seed=0).payoff
    standard_error = payoff.std() / len(payoff) ** 0.5
    assert abs(payoff.mean() - compute_cooling(0.1, [0.6] * 3, 3)) < 4 * standard_error


def test_saved_solution_keeps_its_values_and_box(cooling, tmp_path):
    cooling.save(tmp_path / "cooling.npz")
    loaded, x = hd.load(tmp_path / "cooling.npz"), [[0.7, 0.6, 0.5]]
    assert loaded(0.1, x) == cooling(0.1, x)
    assert not loaded.covers(0, [1.1, 0, 0])


@pytest.mark.slow
@pytest.mark.parametrize("transfer", [0.3, 1e4])
def test_any_transfer_coefficient_needs_few_steps(transfer):
    solution = solve(build_cooling(transfer), rtol=5e-3)
    assert_right(solution, compute_cooling(0.1, [0.6] * 3, transfer), 5e-3)
    assert solution.stats.steps <= 32


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"mu": 1.5}, {"cubic": 0.1}, {"sigma": CORRELATED_SIGMA, "mu": 0.5}],
    ids=["drift", "nonlinear", "correlated"],
)
def test_flux_that_names_t_x_and_u_matches_a_manufactured_solution(options):
    problem, expected = build_waves(**options)
    assert_right(solve(problem, rtol=3e-3), expected, 3e-3)


@pytest.mark.slow
def test_flux_alone_gives_a_steady_state():
    # u = 1 + (1 - x**2) / 2 + 1 / 2 solves u'' + 1 = 0 with du/dn = 2 * (1 - u).
    boundary = hd.Robin(-1, 1, lambda u: 2 * (1 - u))
    problem = hd.PIDEProblem(None, 1, sigma=2**0.5, x0=[0.5], tspan=(0, np.inf), neumann=boundary)
    assert_right(solve(problem, rtol=1e-2), 1.875, 1e-2)


@pytest.mark.slow
def test_components_may_have_different_fluxes():
    components = {"cooled": {}, "insulated": {"neumann": (-1, 1)}}
    system = hd.PIDESystem(components, **vars(build_cooling(dim=1)) | {"f": lambda u: -u})
    solution = solve(system, rtol=1e-2)
    assert_right(solution["cooled"], np.exp(-0.1) * compute_cooling(0.1, [0.6], 3), 1e-2)
    assert solution["insulated"].value == pytest.approx(np.exp(-0.1), 1e-3)


@pytest.mark.slow
def test_gradient_estimate_includes_the_flux(cooling):
    x, step = np.array([0.9, 0.6, 0.2]), 1e-4 * np.eye(3)
    expected = (compute_cooling(0.1, x + step, 3) - compute_cooling(0.1, x - step, 3)) / 2e-4
    estimate = hd.estimate(build_cooling(), cooling, "gradient", x=x, rtol=2e-2, seed=0)
    assert np.linalg.norm(estimate.value - expected) <= 1.6 * np.linalg.norm(estimate.error)
    assert estimate.converged


@pytest.mark.slow
def test_trained_network_fits_a_region(monkeypatch):
    monkeypatch.setattr("highdim_tf._solvers.deep_splitting._is_coupled", lambda *_: True)
    problem = build_cooling(dim=2, x0=None, x0_sample=hd.UniformSampling([-1] * 2, [1] * 2))
    solution = solve(problem, rtol=2e-2)
    x = np.random.default_rng(0).uniform(-1, 1, (500, 2))
    assert solution.stats.model == "network"
    assert relative_rms(solution(0.1, x), compute_cooling(0.1, x, 3)) <= 1.6 * solution.region_error


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: hd.Robin(-np.inf, np.inf, 1), "Robin has no face"),
        (lambda: build_cooling(neumann=hd.Robin([-1, -1], 1, 1)), "neumann has shape"),
        (lambda: build_cooling(x0=[2, 0, 0]), "x0 lies outside the neumann box"),
        (lambda: solve(build_cooling(neumann=hd.Robin(-1, 1, lambda grad_u: 0))), "Robin flux"),
        (lambda: solve(build_cooling(), hd.MultilevelPicard()), "Robin flux"),
        (lambda: solve(build_cooling(), hd.DeepBSDE()), "neumann"),
        (lambda: solve(build_cooling(neumann=hd.Robin(-1, 1, 1), tspan=(0, np.inf))), "steady"),
        (
            lambda: hd.DensityProblem([[0.0]], sigma=1, tspan=(0, 1), neumann=hd.Robin(-1, 1, 1)),
            "DensityProblem.*Robin",
        ),
    ],
)
def test_invalid_input_raises_value_error(build, message):
    with pytest.raises(ValueError, match=message):
        build()
