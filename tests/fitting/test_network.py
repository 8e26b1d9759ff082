"""The trained network: its coordinates, its labels, and whole solves against references."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import highdim_tf as hd
from benchmarks.suite import coupled, surfaces
from highdim_tf._equation.equation import Equation
from highdim_tf._fitting import network_training
from highdim_tf._fitting.coordinates import find_natural_coordinates
from highdim_tf._fitting.labels import gradients_are_unbiased
from highdim_tf._fitting.network_design import build_time_modes, make_graded_grid
from highdim_tf._runtime import job
from highdim_tf._simulation.engine import Engine
from highdim_tf._solvers import deep_splitting
from highdim_tf._solvers.refinement import Refinement
from tests.support import assert_right, growing_bump, norm2, relative_rms, slow, solve

DIM = 14


@pytest.fixture
def always_trained(monkeypatch):
    monkeypatch.setattr(deep_splitting, "_is_coupled", lambda *_: True)


@pytest.fixture(scope="module")
def wells(tmp_path_factory):
    problem, expected = coupled.rotated_wells(DIM)
    directory = tmp_path_factory.mktemp("checkpoints")
    return problem, expected, solve(problem, rtol=5e-3, checkpoint_dir=directory), directory


def sample_points(problem, count=256, spread=0.3):
    offsets = np.random.default_rng(0).normal(0, spread, (count, problem.dim))
    return np.float32(problem.x0 + offsets)


def test_hidden_axes_are_found_once_each():
    axes = np.linalg.qr(np.cos(np.arange(36.0) ** 2).reshape(6, 6))[0].astype(np.float32)
    problem = hd.PIDEProblem(
        g=lambda x: tf.reduce_sum(tf.cos(x @ axes) ** 2 + tf.exp(tf.roll(x, 1, -1)) * 0, -1),
        f=lambda t, x, u: u * tf.reduce_sum(tf.sin(2 * x @ axes + 1) * tf.sin(x * t), -1),
        sigma=1,
        x0=[0.3] * 6,
        tspan=(0, 1),
    )
    x, rng = sample_points(problem), np.random.default_rng(0)
    natural, counts = find_natural_coordinates(Equation(problem, "float32"), x, rng)
    # The axes, and g itself.
    assert counts == [6, 1]
    z = x @ axes
    np.testing.assert_allclose(natural.call(x)[:, :6], (z - z.mean(0)) / z.std(0), atol=1e-4)
    tangent, cotangent = (np.float32(rng.normal(size=(256, n))) for n in (6, 7))
    pushed = natural.push_forward(x, tangent)
    difference = (natural.call(x + 0.01 * tangent) - natural.call(x - 0.01 * tangent)) / 0.02
    assert relative_rms(pushed, difference) < 0.01
    pulled = natural.pull_back(x, cotangent)
    np.testing.assert_allclose(np.sum(pulled * tangent), np.sum(pushed * cotangent), rtol=1e-3)


def test_python_callbacks_yield_no_natural_coordinates():
    def g(x):
        total = tf.numpy_function(lambda x: np.sin(x).sum(-1), [x], x.dtype)
        return tf.exp(tf.reshape(total, tf.shape(x)[:-1]))

    problem = growing_bump(g=g)
    actual = find_natural_coordinates(
        Equation(problem, "float32"), sample_points(problem), np.random.default_rng(0)
    )
    assert actual == (None, [])


def test_coordinates_inside_logsumexp_have_true_and_moderate_derivatives():
    """Its graph stops the gradient of a maximum, and its softmax weights are steep."""
    problem = surfaces.drifting_mixture(20)[0]
    rng = np.random.default_rng(0)
    x, tangent = 4 * rng.standard_normal((2, 512, 20))
    natural = find_natural_coordinates(Equation(problem, "float64"), x, rng)[0]
    pushed = natural.push_forward(x, tangent).numpy()
    difference = (natural.call(x + 1e-6 * tangent) - natural.call(x - 1e-6 * tangent)) / 2e-6
    assert relative_rms(pushed, difference) < 1e-5
    assert np.sqrt(np.mean(pushed**2, 0)).max() < 2.5


SIZES = tfp.distributions.Normal(0.0, 0.2)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"g": lambda x: tf.nn.relu(x[..., 0] - 0.3), "jumps": hd.Jumps(1.0, SIZES)}, True),
        ({"g": lambda x: norm2(x) + tf.cast(x[..., 0] > 0.3, x.dtype)}, False),
        ({"f": lambda x, u: u * tf.cast(x[..., 1] > 0.3, x.dtype)}, False),
        ({"jumps": hd.Jumps(1.0, SIZES, lambda x, z: x * tf.exp(z))}, False),
        ({"jumps": hd.Jumps(lambda x: norm2(x), SIZES)}, False),
    ],
)
def test_gradient_labels_are_dropped_where_they_miss_a_jump(changes, expected):
    problem = growing_bump(**changes)
    engine = Engine(Equation(problem, "float32"), tf.distribute.get_strategy())
    points = sample_points(problem, 1024)
    assert gradients_are_unbiased(engine, points, np.random.default_rng(1)) == expected


def test_time_basis_vanishes_at_g_and_is_nested():
    problem = growing_bump(obstacle=0.1, exercise_times=[0.25, 0.5], breakpoints=[0.7])
    equation = Equation(problem, "float32")
    grid = make_graded_grid(equation, 16)
    assert np.diff(grid).min() > 0
    assert all(equation.is_time_in(s, grid) for s in (0, 0.3, 0.5, 0.75, 1))
    few, many = (build_time_modes(equation, grid, count, False, 3) for count in (4, 6))
    np.testing.assert_allclose(many[:, : few.shape[1]], few, atol=1e-6)
    assert not many[-1].any()


@pytest.mark.slow
def test_coupled_equation_value_and_gradient_match_reference(wells):
    problem, expected, solution, _ = wells
    assert_right(solution, expected(problem.x0[None])[0][0], 5e-3)
    x = sample_points(problem)
    u, gradient = expected(x, 0.5)
    assert relative_rms(solution(0.5, x), u) < 0.015
    assert relative_rms(solution.gradient(0.5, x), gradient) < 0.15
    assert np.mean(solution.covers(0.5, x)) > 0.8
    assert not solution.covers(0.5, problem.x0 + 5)
    assert len(solution.losses) == len(solution.ts)


@pytest.mark.slow
def test_analytic_gradient_matches_the_derivative_of_the_value(wells):
    problem, _, solution, _ = wells
    x = tf.constant(sample_points(problem, 16))
    with tf.GradientTape() as tape:
        tape.watch(x)
        u = solution.networks[4](x)
    np.testing.assert_allclose(u[:, 0], solution(solution.ts[4], x), rtol=1e-5)
    assert relative_rms(tape.gradient(u, x), solution.gradient(solution.ts[4], x)) < 1e-4


@pytest.mark.slow
def test_network_saves_exports_and_resumes(wells, tmp_path, monkeypatch):
    problem, _, solution, directory = wells
    x, t = sample_points(problem, 8), np.linspace(0, 1, 8)
    solution.save(tmp_path / "wells.hdtf")
    loaded = hd.load(tmp_path / "wells.hdtf")
    np.testing.assert_array_equal(loaded.gradient(0.3, x), solution.gradient(0.3, x))
    one_by_one = [solution(*item) for item in zip(t, x, strict=True)]
    np.testing.assert_allclose(loaded(t, x), one_by_one, rtol=1e-5)
    solution.export(tmp_path / "export")
    served = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    actual = served(t=tf.constant(t, tf.float32), x=tf.constant(x))
    np.testing.assert_allclose(actual["u"], one_by_one, rtol=1e-5)
    monkeypatch.setattr(network_training, "simulate_labels", None)
    assert solve(problem, rtol=5e-3, checkpoint_dir=directory).value == solution.value


@pytest.mark.slow
def test_seed_fixes_the_answer(wells):
    problem, _, solution, _ = wells
    assert solve(problem, rtol=5e-3).value == solution.value


@pytest.mark.slow
def test_two_devices_share_the_training(wells):
    problem, expected, *_ = wells
    mirrored = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    solution, x = solve(problem, rtol=5e-3, strategy=mirrored), sample_points(problem)
    assert_right(solution, expected(problem.x0[None])[0][0], 5e-3)
    assert relative_rms(solution.gradient(0.5, x), expected(x, 0.5)[1]) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    ["regulator", "wavy_stopping", *slow("crowded_waves", "oscillators")],
)
def test_coupled_family_matches_reference(family, always_trained):
    problem, expected = coupled.FAMILIES[family](DIM)
    solution, x = solve(problem, rtol=1e-2), sample_points(problem, spread=0.2)
    assert_right(solution, expected(problem.x0[None])[0][0], 1e-2)
    assert relative_rms(solution.gradient(0.5, x), expected(x, 0.5)[1]) < 0.06


@pytest.mark.slow
def test_neumann_jumps_breakpoints_and_parameters_match_reference(always_trained):
    """One cosine mode in x0 between Neumann boundaries, and one in x1 that jumps damp."""
    problem = hd.PIDEProblem(
        g=lambda x: 2 + tf.cos(np.pi * x[..., 0]) * tf.cos(x[..., 1]),
        f=lambda t, u, rate: rate * u * tf.cast(t > 0.4, u.dtype),
        sigma=0.3,
        x0=[0.2, 0.1],
        tspan=(0, 1),
        neumann=([0, -np.inf], [1, np.inf]),
        jumps=hd.Jumps(1.0, SIZES, lambda x, z: x + z * [0, 1]),
        breakpoints=[0.4],
        parameters={"rate": (0, 0.5)},
    )
    solution = solve(problem, rtol=1e-2, dtype="float64")
    wave = np.cos(0.2 * np.pi) * np.cos(0.1) * np.exp(-0.045 * (np.pi**2 + 1) + np.expm1(-0.02))
    assert solution.converged
    for rate in (0.1, 0.45):
        actual = solution(1.0, problem.x0, rate=rate)
        assert actual == pytest.approx((2 + wave) * np.exp(0.6 * rate), rel=0.01)


@pytest.mark.slow
def test_long_training_meets_a_tight_tolerance_over_a_region():
    problem, expected = coupled.ring(10)
    solution = solve(
        problem.replace(x0_sample=hd.UniformSampling(-1, 1, shifted=True)), rtol=1.5e-3
    )
    x = problem.x0 + np.random.default_rng(0).uniform(-1, 1, (1000, 10))
    assert relative_rms(solution(1, x), expected(x)[0]) < min(solution.region_error, 1e-3)


@pytest.mark.slow
def test_steep_double_well_does_not_diverge():
    """Cole-Hopf turns the value into one integral."""
    problem = hd.PIDEProblem(
        g=lambda x: 2 * (x[..., 0] ** 2 - 1) ** 2,
        f=lambda grad_u: -norm2(grad_u) / 2,
        sigma=0.6,
        x0=[0.3],
        tspan=(0, 1),
        terminal=True,
    )
    z = np.linspace(-8, 8, 4001)
    mean = np.average(
        np.exp(-2 * ((0.3 + 0.6 * z) ** 2 - 1) ** 2 / 0.36), weights=np.exp(-z * z / 2)
    )
    solution, x = solve(problem, rtol=0.05), np.linspace(-1.2, 1.2, 25)[:, None]
    assert_right(solution, -0.36 * np.log(mean), 0.05)
    ends = x + 0.6 * 0.5**0.5 * z
    weights = np.exp(-2 * (ends**2 - 1) ** 2 / 0.36 - z * z / 2)
    gradient = np.average(8 * ends * (ends**2 - 1), 1, weights)
    assert relative_rms(solution.gradient(0.5, x)[:, 0], gradient) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("is_fitted", [True, False])
def test_control_crosses_a_ridge_to_the_cheaper_well(is_fitted, monkeypatch):
    """Descent from x0 leads to the costlier well, and the noise is too weak to reach the other."""

    def cost(x):
        return (x**2 - 1) ** 2 / (1 + x**2) + 0.4 * tf.tanh(x)

    problem = hd.PIDEProblem(
        lambda x: cost(x[..., 0]), lambda grad_u: -norm2(grad_u) / 2, 0, 0.12, [0.25], (0, 1)
    )
    ends = np.linspace(-3, 3, 6001)
    exponents = -(cost(ends).numpy() + (ends - 0.25) ** 2 / 2) / 0.12**2
    expected = -(0.12**2) * np.log(np.exp(exponents).sum() * 0.001 / (0.12 * (2 * np.pi) ** 0.5))
    if is_fitted:
        assert_right(solve(problem, rtol=0.05), expected, 0.05)
        return
    attempt = Refinement._run_attempt

    def raise_timeout(self, discretisation, richardson):
        if discretisation.trajectories:
            raise job.OutOfTimeError
        attempt(self, discretisation, richardson)

    monkeypatch.setattr(Refinement, "_run_attempt", raise_timeout)
    with pytest.warns(hd.ConvergenceWarning, match="another local optimum"):
        solution = solve(problem, rtol=0.05)
    assert 0.1 < solution.value - expected < solution.error


def test_damping_hides_no_blow_up(monkeypatch):
    """u = x^2 / (1 - 2t) + ... has a pole at t = 1/2."""
    problem = hd.PIDEProblem(norm2, lambda grad_u: norm2(grad_u) / 2, 0, 0.5, [0.3], (0, 1))
    monkeypatch.setattr(job, "DEFAULT_WORK", 5)
    with pytest.raises(hd.DivergenceError, match="tspan"):
        solve(problem, rtol=0.1)
