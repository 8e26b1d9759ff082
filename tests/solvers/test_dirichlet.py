"""Dirichlet boundaries, against closed forms and manufactured solutions."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import tensorflow as tf
from scipy.stats import norm

import highdim_tf as hd
from tests.support import assert_right, norm2, relative_rms, solve, solve_loosely


def call(spot, years):
    high = (np.log(spot / 100) + (0.05 + 0.25**2 / 2) * years) / (0.25 * years**0.5)
    return spot * norm.cdf(high) - 100 * np.exp(-0.05 * years) * norm.cdf(high - 0.25 * years**0.5)


def down_and_out(spot, barrier, years=0.5):
    """By the method of images."""
    image = (spot / barrier) ** (1 - 0.1 / 0.25**2) * call(barrier**2 / spot, years)
    return np.where(spot > barrier, call(spot, years) - image, 0)


def barrier_call(domain, **changes):
    arguments = {"x0": [100], "tspan": (0, 0.5), "terminal": True}
    arguments |= {"process": hd.GeometricBrownianMotion(0.05, 0.25)}
    return hd.PIDEProblem(
        lambda x: tf.nn.relu(x[..., 0] - 100),
        lambda u: -0.05 * u,
        dirichlet=hd.Dirichlet(domain),
        **arguments | changes,
    )


def sine_mode(**changes):
    arguments = {"g": lambda x: tf.sin(np.pi * x[..., 0]), "sigma": 1, "x0": [0.3]}
    arguments |= {"tspan": (0, 0.2), "dirichlet": hd.Dirichlet(hd.Box(0, 1))}
    return hd.PIDEProblem(**arguments | changes)


SINE = np.sin(0.3 * np.pi) * np.exp(-(np.pi**2) / 10)


@pytest.fixture(scope="module")
def barrier():
    return solve(barrier_call(hd.Box(95, np.inf)), rtol=3e-3)


def test_barrier_call_matches_reference(barrier):
    assert_right(barrier, down_and_out(100, 95), 3e-3)
    assert barrier(0) == pytest.approx(barrier.value, rel=1e-4)


@pytest.mark.parametrize("t", [0, 0.2, 0.4])
def test_values_match_reference_up_to_and_beyond_the_boundary(barrier, t):
    spots = np.array([95.01, 95.1, 96, 100, 110])
    expected = down_and_out(spots, 95, 0.5 - t)
    np.testing.assert_allclose(barrier(t, spots), expected, rtol=0.025)
    gradients = (down_and_out(spots + 1e-4, 95, 0.5 - t) - expected) / 1e-4
    np.testing.assert_allclose(barrier.gradient(t, spots)[:, 0], gradients, rtol=0.05)
    beyond = [95, 94.99, 10, 0, -5]
    assert not barrier(t, beyond).any() and not barrier.gradient(t, beyond).any()


@pytest.mark.slow
def test_boundary_is_saved_pickled_exported_and_plotted(barrier, tmp_path):
    spots = np.array([[90], [95], [95.5], [104]], np.float32)
    expected = barrier(0.25, spots)
    barrier.save(tmp_path / "barrier.hdtf")
    for copy in (hd.load(tmp_path / "barrier.hdtf"), pickle.loads(pickle.dumps(barrier))):
        np.testing.assert_array_equal(copy(0.25, spots), expected)
    np.testing.assert_allclose(barrier(np.linspace(0.25, 0.250001, 4), spots), expected, 1e-3)
    step = barrier.networks[np.abs(barrier.ts - 0.25).argmin()]
    np.testing.assert_allclose(step(spots)[:, 0], expected, 1e-5)
    barrier.export(tmp_path / "export")
    loaded = tf.saved_model.load(str(tmp_path / "export"))
    served = loaded.signatures["serving_default"](t=tf.constant(0.25), x=tf.constant(spots))
    np.testing.assert_allclose(served["u"], expected, 1e-5)
    assert barrier.plot_slice().lines
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize("x0", [-0.5, 1])
def test_start_on_the_boundary_or_outside_returns_the_value(x0):
    boundary = hd.Dirichlet(hd.Box(0, 1), lambda t, x: 2 + t + x[..., 0])
    solution = solve(sine_mode(x0=[x0], f=lambda u: u**2, dirichlet=boundary))
    assert solution.value == pytest.approx(2.2 + x0, rel=1e-6) and solution.converged


@pytest.mark.slow
def test_moving_boundary_with_level_set_function_matches_reference():
    boundary = hd.Domain(lambda t, x: tf.exp(x[..., 0] + 1 - 0.8 * t) - 1)
    problem = hd.PIDEProblem(
        1, sigma=1, x0=[0], tspan=(0, 1), terminal=True, dirichlet=hd.Dirichlet(boundary)
    )
    assert_right(solve(problem, rtol=1e-2), norm.cdf(0.2) - np.exp(1.6) * norm.cdf(-1.8), 1e-2)


def test_partial_time_barrier_matches_reference():
    boundary = hd.Domain(lambda t, x: x[..., 0] + tf.where(t < 0.4, 0.5, 50.0))
    problem = hd.PIDEProblem(
        1, sigma=1, x0=[0], tspan=(0, 1), terminal=True, dirichlet=hd.Dirichlet(boundary)
    )
    assert_right(solve(problem, rtol=1e-2), 2 * norm.cdf(0.5 / 0.4**0.5) - 1, 1e-2)


def test_far_barrier_is_a_rare_event():
    boundary = hd.Dirichlet(hd.Box(-np.inf, 4.5), 1)
    solution = solve(
        hd.PIDEProblem(0, sigma=1, x0=[0], tspan=(0, 1), dirichlet=boundary), rtol=0.05
    )
    assert_right(solution, 2 * norm.cdf(-4.5), 0.05)


def test_mixed_dirichlet_and_neumann_boundaries_match_reference():
    problem = sine_mode(
        g=lambda x: tf.sin(np.pi * x[..., 0]) * (2 + tf.cos(np.pi * x[..., 1])),
        x0=[0.3, 0.1],
        neumann=([-np.inf, 0], [np.inf, 1]),
        dirichlet=hd.Dirichlet(hd.Box([0, -np.inf], [1, np.inf])),
    )
    expected = SINE * (2 + np.cos(0.1 * np.pi) * np.exp(-(np.pi**2) / 10))
    assert_right(solve(problem, rtol=5e-3), expected, 5e-3)


def wave(t, x):
    return tf.exp(0.5 * tf.reduce_sum(x, -1) + t)


def on_ball(x0=(0.2, -0.1, 0.4), **terms):
    """u is `wave` if the terms agree. The boundary's value differs from it inside."""
    boundary = hd.Dirichlet(hd.Ball(0, 1), lambda t, x: wave(t, x) + 4 * tf.nn.relu(1 - norm2(x)))
    return hd.PIDEProblem(lambda x: wave(0, x), x0=x0, tspan=(0, 0.5), dirichlet=boundary, **terms)


def compute_gradient_source(t, x, u, grad_u):
    return 0.625 * u + (wave(t, x) ** 2 * 1.75 - u**2 - norm2(grad_u)) / 4


MIXING = np.array([[1, 0], [0.5, 0.5], [0, 1]])
MANUFACTURED = {
    "nonlinear": {"f": compute_gradient_source, "sigma": 1},
    "degenerate": {"f": lambda u: 0.4375 * u - 0.3 * u, "sigma": MIXING, "mu": 0.2},
    "varying sigma": {
        "f": lambda x, u: u * (1 - norm2(1 + x / 2) / 8),
        "sigma": lambda x: 1 + x / 2,
    },
    "reverting": {
        "f": lambda x, u: u * (0.625 + tf.reduce_sum(x, -1)),
        "process": hd.OrnsteinUhlenbeck(2, 0, 1),
    },
    "jumps": {
        "f": lambda u: u * (0.625 - 3 * np.expm1(3 * 0.4**2 / 8)),
        "sigma": 1,
        "jumps": hd.Jumps(3, hd.NormalSampling([0.4] * 3)),
    },
    "non-local": {
        "f": lambda u: u * (0.625 - np.exp(3 * 0.4**2 / 8)),
        "sigma": 1,
        "integral": hd.Expectation(lambda u_y: u_y, hd.NormalSampling(0.4, shifted=True)),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", MANUFACTURED)
def test_terms_of_every_kind_on_a_ball_match_reference(kind):
    assert_right(solve(on_ball(**MANUFACTURED[kind]), rtol=5e-3), np.exp(0.75), 5e-3)


@pytest.mark.slow
def test_outside_of_a_box_matches_reference():
    boundary = hd.Dirichlet(
        hd.Box(-1, 0, inside=False),
        lambda t, x: wave(t, x) + tf.nn.relu(tf.reduce_max(tf.abs(x + 0.5), -1) - 0.5),
    )
    problem = on_ball((0.2, 0.1), f=lambda u: 0.75 * u, sigma=1).replace(dirichlet=boundary)
    assert_right(solve(problem, rtol=5e-3), np.exp(0.65), 5e-3)


@pytest.mark.slow
def test_barrier_as_a_parameter_matches_reference():
    domain = hd.Domain(lambda x, level: tf.math.log(x[..., 0] / level))
    solution = solve(barrier_call(domain, parameters={"level": (85, 99)}), rtol=0.04)
    levels = np.linspace(85, 99, 15)
    error = relative_rms(solution(0, level=levels), down_and_out(100, levels))
    assert error <= 1.2 * solution.region_error <= 0.048


@pytest.mark.slow
def test_stopping_just_before_the_boundary_matches_reference():
    """Early exercise pays only at the barrier, so this is a call that is capped there."""
    problem = barrier_call(hd.Box(0, 120), obstacle=lambda x: tf.nn.relu(x[..., 0] - 100))
    problem = problem.replace(f=None, process=hd.GeometricBrownianMotion(0, 0.25))
    scale, top = 0.25 * 0.5**0.5, np.log(1.2)
    y = np.linspace(-10 * scale, top, 200_001)
    alive = norm.pdf(y, -(scale**2) / 2, scale) * -np.expm1(-2 * top * (top - y) / scale**2)
    expected = 20 + np.trapezoid(((100 * np.exp(y) - 100).clip(0) - 20) * alive, y)
    solution = solve(problem, rtol=1e-2)
    assert_right(solution, expected, 1e-2)
    assert solution(0.2, 121) == 0 and not solution.exercise(0.2, 121)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "options"),
    [
        (hd.DeepSplitting(order=1), {"dtype": "float64"}),
        (None, {"dt": 0.05, "strategy": ["CPU:0", "CPU:1"]}),
        (hd.DeepSplitting(maxiters=30), {"dt": 0.1}),
    ],
    ids=["first order", "two devices", "network per step"],
)
def test_solver_settings_work_with_a_dirichlet_boundary(solver, options):
    if "strategy" in options:
        options = options | {"strategy": tf.distribute.MirroredStrategy(options["strategy"])}
    solution = solve_loosely(sine_mode(), solver, rtol=0.02, **options)
    assert_right(solution, SINE, 0.03)
    assert solution(0.1, 1.0) == 0


def test_checkpoint_of_another_boundary_is_rejected(tmp_path):
    first = solve(sine_mode(), rtol=0.01, checkpoint_dir=tmp_path)
    assert solve(sine_mode(), rtol=0.01, checkpoint_dir=tmp_path).value == first.value
    for boundary in (hd.Dirichlet(hd.Box(0, 2)), hd.Dirichlet(hd.Box(0, 1), 1)):
        with pytest.raises(ValueError, match="problem"):
            solve(sine_mode(dirichlet=boundary), rtol=0.01, checkpoint_dir=tmp_path)
