"""`periodic` domains against Fourier series."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import highdim_tf as hd
from tests.support import assert_right, relative_rms, solve, solve_loosely

MODES = np.arange(1, 200)
MU, SIGMA = 0.7, 0.2
FIRST_AXIS_ONLY = ([0, -np.inf], [1, np.inf])


def compute_parabola(t, x):
    """Return u for g = the sum of x * (1 - x) on [0, 1), which is not periodic as a formula."""
    amplitudes = np.exp(-2 * (np.pi * MODES * SIGMA) ** 2 * t) / (np.pi * MODES) ** 2
    waves = np.cos(2 * np.pi * np.multiply.outer(np.add(x, MU * t), MODES))
    return np.sum(1 / 6 - waves @ amplitudes, -1)


def build_parabola(**changes):
    arguments = {"mu": MU, "sigma": SIGMA, "x0": [0, 0.9], "tspan": (0, 0.5), "periodic": (0, 1)}
    arguments["g"] = lambda x: tf.reduce_sum(x * (1 - x), -1)
    return hd.PIDEProblem(**arguments | changes)


@pytest.fixture(scope="module")
def parabola():
    return solve(build_parabola(), rtol=1e-2)


def test_functions_get_x_within_one_period(parabola):
    assert_right(parabola, compute_parabola(0.5, [0, 0.9]), 1e-2)


@pytest.mark.slow
def test_solution_is_periodic_when_loaded_exported_or_used_as_a_network(parabola, tmp_path):
    x = np.float32([0.98, 0.9]) + np.float32([[0, 0], [-1, 0], [2, -3]])
    parabola.save(tmp_path / "parabola.npz")
    parabola.export(tmp_path / "export")
    served = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    for actual in (
        parabola(0.5, x),
        hd.load(tmp_path / "parabola.npz")(0.5, x),
        served(t=tf.constant(0.5), x=tf.constant(x))["u"],
        parabola.networks[-1](x)[:, 0],
    ):
        np.testing.assert_allclose(actual, compute_parabola(0.5, x), rtol=2e-2)
    assert parabola.covers(0.5, x).all()


def test_simulated_paths_stay_within_the_ends():
    x = hd.simulate(build_parabola(), paths=200, seed=0).x
    assert x.min() >= 0 and 0.99 < x.max() <= 1


@pytest.mark.slow
def test_solution_does_not_match_another_period(parabola):
    with pytest.raises(ValueError, match="another periodic"):
        hd.simulate(build_parabola(periodic=(0, 2)), parabola)


def test_density_moments_use_the_ends():
    initial = tfp.distributions.Normal([0.9], 0.1)
    problem = hd.DensityProblem(initial, drift=0.3, sigma=0.1, tspan=(0, 1), periodic=(0, 1))
    # The mean of a wrapped normal with centre 1.2 and variance 0.02.
    terms = np.sin(2 * np.pi * MODES * 1.2) * np.exp(-0.04 * (np.pi * MODES) ** 2) / MODES
    mean = solve(problem, rtol=3e-2).mean()
    assert mean.converged and abs(mean.value - (0.5 - terms.sum() / np.pi)) <= 1.6 * mean.error


@pytest.mark.slow
def test_principal_eigenvalue_matches_a_fourier_basis():
    problem = hd.DensityProblem(
        tfp.distributions.Uniform([0.0] * 2, 2 * np.pi),
        sigma=2**0.5,
        growth=lambda x: tf.reduce_sum(tf.sin(x), -1),
        tspan=(0, np.inf),
        periodic=(0, 2 * np.pi),
    )
    operator = (np.eye(21, k=1) + np.eye(21, k=-1)) / 2 - np.diag(np.arange(-10, 11) ** 2)
    rate = solve(problem, rtol=2e-2).growth_rate
    assert rate.converged
    assert abs(rate.value - 2 * np.linalg.eigvalsh(operator)[-1]) <= 1.6 * rate.error


@pytest.mark.slow
def test_clusters_that_never_mix_have_no_steady_state(monkeypatch):
    # One well straddles the ends and one lies midway, so both have the same mean of x.
    monkeypatch.setattr("highdim_tf._runtime.job.DEFAULT_WORK", 3)
    problem = hd.DensityProblem(
        [[0.0], [np.pi], [np.pi]],
        drift=lambda x: -tf.sin(2 * x),
        sigma=0.3,
        tspan=(0, np.inf),
        periodic=(0, 2 * np.pi),
    )
    assert "No steady state" in solve_loosely(problem, rtol=5e-2).message


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["neumann", "robin", "dirichlet"])
def test_channel_has_another_boundary_across_it(kind):
    # u = exp(-decay * t) * (2 + cos(2 pi x0) * exp(-2 pi**2 sigma**2 t)) * cos(k * x1).
    k, low, high = (
        {"neumann": np.pi, "robin": 1.0, "dirichlet": np.pi / 2}[kind],
        [-np.inf, -1],
        [np.inf, 1],
    )
    boundaries = {
        "neumann": {"neumann": (low, high)},
        "robin": {"neumann": hd.Robin(low, high, lambda u: -float(np.tan(1)) * u)},
        "dirichlet": {"dirichlet": hd.Dirichlet(hd.Box(low, high))},
    }
    problem = hd.PIDEProblem(
        lambda x: (2 + tf.cos(2 * np.pi * x[..., 0])) * tf.cos(k * x[..., 1]),
        sigma=[SIGMA, 0.5],
        x0=[0, 0.8],
        tspan=(0, 1),
        periodic=FIRST_AXIS_ONLY,
        **boundaries[kind],
    )
    expected = (2 + np.exp(-2 * (np.pi * SIGMA) ** 2)) * np.exp(-(k**2) / 8) * np.cos(0.8 * k)
    assert_right(solve(problem, rtol=1e-2), expected, 1e-2)


@pytest.mark.slow
def test_trained_network_fits_a_region_around_a_corner_of_the_cell(monkeypatch):
    monkeypatch.setattr("highdim_tf._solvers.deep_splitting._is_coupled", lambda *_: True)
    wave_vectors = np.float32([[1, 1, 0], [1, 0, 1], [0, -1, 2]])
    problem = hd.PIDEProblem(
        lambda x: tf.reduce_sum(tf.cos(x @ wave_vectors), -1),
        sigma=0.7,
        x0_sample=hd.UniformSampling([-1] * 3, [1] * 3),
        tspan=(0, 1),
        periodic=(0, 2 * np.pi),
    )
    solution, x = solve(problem, rtol=1e-2), np.random.default_rng(0).uniform(-1, 1, (500, 3))
    expected = np.cos(x @ wave_vectors) @ np.exp(-(0.7**2) / 2 * (wave_vectors**2).sum(0))
    assert solution.stats.model == "network"
    assert relative_rms(solution(1, x), expected) <= 1.6 * solution.region_error


@pytest.mark.slow
@pytest.mark.parametrize("solver", [hd.MultilevelPicard(), hd.DeepBSDE()], ids=repr)
def test_other_solvers_wrap(solver):
    solution = solve(build_parabola(f=lambda u: -u), solver, rtol=1e-2)
    assert_right(solution, np.exp(-0.5) * compute_parabola(0.5, [0, 0.9]), 1e-2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"periodic": (0, np.inf)}, "periodic.*one infinite end"),
        ({"periodic": (1, 0)}, "periodic needs low < high"),
        ({"periodic": (0, [1, 1, 1])}, "periodic has shape"),
        (
            {"mu": None, "sigma": None, "process": hd.OrnsteinUhlenbeck(1, 0, 1)},
            "periodic.*process",
        ),
        ({"neumann": (-1, 1)}, "periodic and neumann"),
        ({"dirichlet": hd.Dirichlet(hd.Ball(0, 0.1, inside=False))}, "dirichlet.*periodic"),
    ],
)
def test_invalid_input_raises_value_error(changes, message):
    with pytest.raises(ValueError, match=message):
        build_parabola(**changes)
