"""Evaluating a solution: values, gradients, Keras integration and plots."""

import csv
import io
import sys

import keras
import matplotlib.pyplot as plt
import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from benchmarks.suite import classical
from highdim_tf._runtime import monitor as _monitor
from tests.support import (
    assert_right,
    geometric_mean,
    growing_bump,
    growing_bump_truth,
    norm2,
    relative_rms,
    solve,
)

POINTS = 0.3 + 0.25 * np.random.default_rng(0).normal(size=(200, 3))


@pytest.mark.parametrize("t", [0, 0.05, 0.37, 0.5, 0.93, 1])
def test_value_and_gradient_at_any_time_match_reference(bump, t):
    expected = growing_bump_truth(t, POINTS)
    assert relative_rms(bump(t, POINTS), expected) < 3e-3
    assert relative_rms(bump.gradient(t, POINTS), -POINTS * expected[:, None] / (1 + t / 4)) < 0.02


@pytest.mark.parametrize("distinct", [1, 3, 20_000])
def test_per_row_times_are_supported(bump, distinct):
    x, rng = np.tile(POINTS, (100, 1)), np.random.default_rng(0)
    t = rng.choice(rng.random(distinct), len(x))
    u = bump(t, x)
    assert relative_rms(u, growing_bump_truth(t, x)) < 3e-3
    np.testing.assert_allclose(u[-5:], [*map(bump, t[-5:], x[-5:], strict=True)], rtol=1e-5)


def test_times_broadcast_against_points(bump):
    np.testing.assert_allclose(bump(bump.ts), [*map(bump, bump.ts)], rtol=1e-5)
    assert bump(tf.constant([[0.2], [0.7]]), tf.constant(POINTS)).shape == (2, 200)
    assert bump([], np.zeros((0, 3))).shape == (0,)


def test_per_step_outputs_are_aligned(bump):
    assert len(bump.ts) == len(bump.networks) == len(bump.losses) == len(bump.us)
    assert bump(1) == pytest.approx(bump.value, rel=1e-5)
    assert (np.abs(bump.us - growing_bump_truth(bump.ts, [0.3] * 3)) <= bump.us_error + 1e-6).all()
    for index in (0, 3, -1):
        actual = bump.networks[index](POINTS)
        np.testing.assert_allclose(actual[:, 0], bump(bump.ts[index], POINTS), rtol=1e-5)


@pytest.mark.slow
def test_x0_is_covered_at_every_time_in_high_dimension():
    solution = solve(hd.problems.hjb())
    for t in (0.3, 0.5):
        assert solution(t) == pytest.approx(hd.problems.reference("hjb", 100, t).value, rel=3e-3)


@pytest.mark.slow
def test_deltas_of_a_basket_call_match_reference():
    problem = hd.PIDEProblem(
        g=lambda x: tf.nn.relu(geometric_mean(x) - 100),
        f=lambda u: -0.05 * u,
        x0=[100] * 50,
        tspan=(0, 1),
        terminal=True,
        process=hd.GeometricBrownianMotion(0.05, 0.3, 0.3),
    )
    volatility, dividend = classical.geometric_basket(50, 0.3, 0.3)
    down, up = (
        classical.black_scholes(s, 100, 1, volatility, 0.05, dividend) for s in (99.5, 100.5)
    )
    assert relative_rms(solve(problem).gradient(0), np.full(50, (up - down) / 50)) < 0.02


def test_gradient_of_a_control_problem_matches_reference():
    x0 = np.linspace(0.2, 1, 20)
    problem = hd.PIDEProblem(norm2, lambda grad_u: -norm2(grad_u), 0, 2**0.5, x0, (0, 0.5))
    assert relative_rms(solve(problem).gradient(0.5), 2 * x0 / 3) < 0.02


def test_outputs_have_the_expected_shapes_and_types(bump):
    assert np.shape(bump(1, [0, 0, 0])) == ()
    assert bump(1, POINTS.reshape(4, 50, 3)).shape == (4, 50)
    assert bump.gradient(1, np.zeros((0, 3))).shape == (0, 3)
    x = tf.constant(POINTS)
    with tf.GradientTape() as tape:
        tape.watch(x)
        u = bump(tf.constant(0.5), x)
    assert u.dtype == tf.float64
    np.testing.assert_allclose(tape.gradient(u, x), bump.gradient(0.5, POINTS), atol=1e-5)


@pytest.mark.parametrize(
    ("t", "x", "message"),
    [
        (1.5, [0, 0, 0], "t must lie"),
        (1, [0, 0], "x must have shape"),
        ([0, 1, 2], [0] * 3, "t must lie"),
        ([0, 1], POINTS, "t must be a number or one per point"),
    ],
)
def test_invalid_arguments_are_rejected(bump, t, x, message):
    with pytest.raises(ValueError, match=message):
        bump(t, x)


def test_evaluation_outside_the_training_region_warns(bump):
    points = [[0.3] * 3, [9, 0, 0], [np.nan] * 3]
    assert bump.covers(0.5, points).tolist() == [True, False, False]
    with pytest.warns(hd.CoverageWarning, match="2 of 3 points") as caught:
        bump(0.5, points)
    assert caught[0].filename == __file__


def test_solution_inside_another_problem_matches_reference(bump):
    """v = t u solves the equation with u as its source."""
    problem = growing_bump(g=lambda x: 0, f=lambda t, x, u: 0.5 * u + bump(t, x))
    assert_right(solve(problem, rtol=1e-2, atol=0), growing_bump_truth(1, [0.3] * 3), 1e-2)


def test_step_network_is_a_keras_layer(bump, tmp_path):
    inputs = keras.Input((3,))
    model = keras.Model(inputs, keras.layers.Dense(1)(bump.networks[2](inputs)))
    model.compile("adam", "mse")
    before = bump(bump.ts[2], POINTS)
    losses = model.fit(POINTS, POINTS[:, 0], epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    np.testing.assert_array_equal(bump(bump.ts[2], POINTS), before)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(POINTS), model(POINTS), atol=1e-6)


def test_callbacks_receive_the_solve_progress(tmp_path):
    callbacks = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path),
    ]
    solution = solve(growing_bump(), dt=0.25, rtol=1e-2, callbacks=callbacks)
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [float(row["t"]) for row in rows] == [0.25, 0.5, 0.75, 1]
    assert float(rows[-1]["loss"]) == pytest.approx(solution.losses[-1][-1])
    assert b"epoch_loss" in next((tmp_path / "train").iterdir()).read_bytes()


@pytest.mark.parametrize("attached", [False, True])
def test_progress_shows_only_on_a_terminal(monkeypatch, capsys, attached):
    rng = io.StringIO()
    rng.isatty = lambda: attached
    monkeypatch.setattr(sys, "stderr", rng)
    monkeypatch.setattr(_monitor, "PROGRESS_BAR_DELAY", 0)
    solution = solve(growing_bump())
    assert (f"{solution.value:.6g} +/- " in rng.getvalue()) == attached
    assert not capsys.readouterr().out


def test_descriptions_escape_user_text(capsys):
    solution = solve(growing_bump(), hd.DeepSplitting(explore_drift=lambda: 0), rtol=0.1)
    solution.summary()
    assert "explore_drift=<lambda>" in capsys.readouterr().out
    assert "explore_drift=&lt;lambda&gt;" in solution._repr_html_()
    assert f"value={solution.value:.7g}" in repr(solution)


def test_plots_draw_the_solution(bump):
    figure, axes = plt.subplots(5)
    assert bump.plot(ax=axes[0]) is axes[0]
    np.testing.assert_allclose(axes[0].lines[0].get_ydata(), bump.us)
    x, u = bump.plot_slice(1, t=0.5, span=(0, 0.6), ax=axes[1]).lines[0].get_data()
    np.testing.assert_allclose(u, growing_bump_truth(0.5, np.c_[0 * x + 0.3, x, 0 * x + 0.3]), 5e-3)
    assert bump.plot_slice((0, 2), ax=axes[2]).get_ylabel() == "x[2]"
    assert len(bump.plot_losses(ax=axes[3]).lines[0].get_xdata()) == len(bump.ts) - 1
    assert bump.plot_convergence(1, ax=axes[4]).lines[1].get_ydata()[-1] == abs(bump.value - 1)
    with pytest.raises(ValueError, match="axes must be"):
        bump.plot_slice(3)
    plt.close(figure)
