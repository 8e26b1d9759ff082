"""The density, samples, plots, files and devices of a `DensitySolution`."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.stats import norm

import highdim_tf as hd

tfd = tfp.distributions
AXES = np.array([[0.8, -0.6], [0.6, 0.8]])


def create_problem():
    """Two normal modes at +-AXES[:, 0] that spread, and grow at a constant rate."""
    modes = tfd.MultivariateNormalDiag(np.float32([AXES[:, 0], -AXES[:, 0]]), [0.3, 0.3])
    initial = tfd.MixtureSameFamily(tfd.Categorical(probs=[0.7, 0.3]), modes)
    return hd.DensityProblem(initial, 2, sigma=0.4, growth=0.5, tspan=(0, 1))


def compute_log_density(t, x):
    (first, second), scale = (x @ AXES).T, np.sqrt(0.09 + 0.16 * t)
    mixture = 0.7 * norm.pdf(first, 1, scale) + 0.3 * norm.pdf(first, -1, scale)
    return np.log(2 * mixture) + t / 2 + norm.logpdf(second, 0, scale)


@pytest.fixture(scope="module")
def solution():
    return hd.solve(create_problem(), rtol=2e-2, seed=0)


@pytest.mark.parametrize("t", [1, 0.5, 0.31])
def test_log_density_is_within_density_error(solution, t):
    x = solution.sample(5000, t, seed=0)
    errors = solution.log_density(t, x) - compute_log_density(t, x)
    assert np.sqrt(np.mean(errors**2)) < solution.density_error < 0.1
    assert solution.covers(t, x).mean() > 0.99
    assert solution(t, x).dtype == np.float64


def test_periodic_density_repeats_outside_its_cell():
    problem = hd.DensityProblem(tfd.Normal(0.9, 0.2), sigma=0.1, periodic=(0, 1), tspan=(0, 1))
    x = np.array([-0.9, 0.1, 0.4, 2.8])
    expected = norm.pdf(x[:, None] + np.arange(-4, 5), 0.9, 0.05**0.5).sum(1)
    np.testing.assert_allclose(hd.solve(problem, rtol=2e-2, seed=0)(1, x), expected, rtol=0.12)


def test_far_points_are_uncovered_and_not_negative(solution):
    assert not solution.covers(1, [9, 9])
    with pytest.warns(hd.CoverageWarning):
        assert 0 <= solution(1, [9, 9]) < 1e-20


@pytest.mark.slow
def test_density_is_differentiable_inside_tf_function(solution):
    @tf.function
    def compute_score(t, x):
        return tf.gradients(solution.log_density(t, x), x)[0]

    score = compute_score(tf.constant(1.0), tf.constant([AXES @ [1, 0.5]]))
    np.testing.assert_allclose(score.numpy()[0] @ AXES[:, 1], -2, atol=0.15)


def test_expectation_meets_the_tolerance_and_rejects_an_unsampled_event(solution):
    value, error, converged = solution.expectation(lambda x: tf.reduce_sum(x * x, -1))
    assert converged
    assert abs(value - 1.5) < 2 * error < 0.07
    assert not solution.expectation(lambda x: x[:, 0] > 50).converged
    with pytest.raises(ValueError, match="one number or array per point"):
        solution.expectation(tf.reduce_sum)


def test_saved_and_pickled_solutions_are_whole(solution, tmp_path):
    solution.save(tmp_path / "density.hdtf")
    x = solution.sample(20, seed=1)
    for copy in hd.load(tmp_path / "density.hdtf"), pickle.loads(pickle.dumps(solution)):
        assert (repr(copy), copy.stats) == (repr(solution), solution.stats)
        assert copy.density_error == solution.density_error
        np.testing.assert_array_equal(copy.sample(20, seed=1), x)
        np.testing.assert_array_equal(copy(1, x), solution(1, x))
        np.testing.assert_array_equal(copy.covariance(0.5).value, solution.covariance(0.5).value)
    between = copy.mass(0.7)
    assert abs(between.value - 2 * np.exp(0.35)) < between.error < 0.2


@pytest.mark.slow
def test_export_matches_the_solution(solution, tmp_path):
    solution.export(tmp_path / "1")
    signatures = tf.saved_model.load(tmp_path / "1").signatures
    x, times = solution.sample(4, 0.5, seed=0), np.float32([0.5, 1, 1, 0.75])
    outputs = signatures["serving_default"](t=times, x=x)
    np.testing.assert_allclose(outputs["log_density"], solution.log_density(times, x), 1e-6)
    np.testing.assert_allclose(signatures["step_8"](x=x)["u"], solution(1, x), 1e-6)


def test_plots_use_the_names_as_text(solution):
    names = ["size $1", "speed $2"]
    assert solution.plot(names=names)[0].get_ylabel() == "mass"
    assert solution.plot_history("speed $2", names=names).get_ylabel() == r"speed \$2"
    (line,) = solution.plot_marginal(0).lines
    assert np.trapezoid(*line.get_data()[::-1]) == pytest.approx(1, abs=0.02)
    solution.plot_marginal((0, 1), 0.5, names=names).figure.canvas.draw()
    with pytest.raises(ValueError, match="axes must be"):
        solution.plot_marginal(2)
    plt.close("all")


def test_checkpoint_gives_the_same_answer_without_simulating(solution, tmp_path, monkeypatch):
    hd.solve(create_problem(), rtol=2e-2, seed=0, checkpoint_dir=tmp_path)
    monkeypatch.delattr("highdim_tf._density.simulation.PopulationBatch.simulate")
    resumed = hd.solve(create_problem(), rtol=2e-2, seed=0, checkpoint_dir=tmp_path)
    np.testing.assert_array_equal(resumed.mean().value, solution.mean().value)
    with pytest.raises(ValueError, match="another problem"):
        hd.solve(create_problem().replace(mass=3), rtol=2e-2, seed=0, checkpoint_dir=tmp_path)


def test_mirrored_strategy_gives_the_mean():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    value, error, _ = hd.solve(create_problem(), rtol=2e-2, seed=0, strategy=strategy).mean()
    assert np.linalg.norm(value - 0.4 * AXES[:, 0]) < 2 * np.linalg.norm(error) < 0.05
