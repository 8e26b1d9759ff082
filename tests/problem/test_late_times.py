"""A short span far from t = 0 gives the answer of the same span at 0."""

import math

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from tests.support import assert_right, norm2, solve

EPOCH = 1.7e9 + 13
SPANS = [(EPOCH, 60), (2025, 1 / 52), (-EPOCH, 60)]


def build_late_problem(start, span, **changes):
    settings = {"g": norm2, "sigma": span**-0.5, "x0": [0], "tspan": (start, start + span)}
    return hd.PIDEProblem(**settings | changes)


@pytest.mark.parametrize(("start", "span"), SPANS)
def test_rate_that_grows_in_time_matches_reference(start, span):
    solution = solve(build_late_problem(start, span, f=lambda t, u: (t - start) / span**2 * u))
    assert_right(solution, math.exp(0.5))
    assert len(solution.ts) < 20


def test_picard_evaluates_functions_at_the_true_time():
    problem = build_late_problem(
        EPOCH, 60, f=lambda t: (t - EPOCH) / 3600, sigma=lambda t: (t - EPOCH) / 360
    )
    assert_right(solve(problem, hd.MultilevelPicard(), rtol=3e-2), 0.5 + 5 / 9, 3e-2)


@pytest.mark.parametrize("breakpoints", [None, [EPOCH + 17]])
def test_switch_written_with_float32_constants_matches_reference(breakpoints):
    def f(t, u):
        return tf.where(t < EPOCH + 17, 0.02, -0.01) * u

    assert_right(
        solve(build_late_problem(EPOCH, 60, f=f, breakpoints=breakpoints)), math.exp(0.34 - 0.43)
    )


HALF, WEEK = tf.constant([0.5]), 1 / 52


@pytest.mark.parametrize(
    ("start", "span", "rate", "integral"),
    [
        (EPOCH, 60, lambda t, x: (t - EPOCH) / 3600 + 0 * norm2(x * HALF), 0.5),
        (EPOCH, 60, lambda t, x: HALF[0] * tf.maximum(t - EPOCH - 30, 0) / 450, 0.5),
        (1.7e9, 60, lambda t, x: (np.float32(1) * t - tf.constant(1.7e9)) / 3600, 0.5),
        (
            2025,
            WEEK,
            lambda t, x: tf.where(t < 2025 + WEEK / 2, 52.0, 0.0) * tf.sin(52 * np.pi * t),
            1 / np.pi,
        ),
    ],
)
@pytest.mark.slow
def test_functions_that_mix_t_with_float32_tensors_match_reference(start, span, rate, integral):
    assert_right(
        solve(build_late_problem(start, span, f=lambda t, x, u: u * rate(t, x))), math.exp(integral)
    )


def test_function_that_casts_t_to_float32_works_only_where_that_resolves_the_span():
    def problem(start):
        return build_late_problem(start, 1, f=lambda t, u: (tf.cast(t, tf.float32) - start) * u)

    assert_right(solve(problem(100.0)), math.exp(0.5))
    with pytest.raises(ValueError, match="f must take t in float64"):
        solve(problem(EPOCH))


def test_span_that_float64_cannot_resolve_is_rejected():
    with pytest.raises(ValueError, match=r"^tspan is too short"):
        solve(build_late_problem(EPOCH, 1e-5, f=lambda t: t - EPOCH))


@pytest.mark.slow
def test_evaluation_dates_and_export_keep_time_precision(tmp_path):
    def obstacle(t, x):
        return 2 - (t - EPOCH) / 30

    # Stopping at 15 s pays 1.5, and waiting pays g = 1 after growth from then on.
    dates = {"obstacle": obstacle, "exercise_times": [EPOCH + 15], "terminal": True}
    problem = build_late_problem(EPOCH, 60, g=1, f=lambda t, u: (t - EPOCH) / 9000 * u, **dates)
    solve(problem).save(tmp_path / "late.hdtf")
    solution = hd.load(tmp_path / "late.hdtf")
    assert_right(solution, 1.5 * math.exp(15**2 / 18000))
    assert EPOCH + 15 in solution.ts
    elapsed = np.array([0, 7.5, 15, 16, 41.25, 60])
    ends, level = np.where(elapsed <= 15, [[15], [1.5]], [[60], [1]])
    expected, times, x = (
        level * np.exp((ends**2 - elapsed**2) / 18000),
        EPOCH + elapsed,
        [[0.0]] * 6,
    )
    np.testing.assert_allclose([solution(t, [0]) for t in times], expected, 2e-3)
    assert solution.exercise(times, x).tolist() == (elapsed == 15).tolist()
    assert not solution.covers(EPOCH + 61, [0])
    with pytest.raises(ValueError, match=r"within tspan \(1700000013, 1700000073\)"):
        solution(EPOCH - 1, [0])
    solution.export(tmp_path / "export")
    served = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    np.testing.assert_allclose(served(t=tf.constant(times), x=tf.constant(x))["u"], expected, 2e-3)


def test_same_function_at_another_start_time_is_retraced():
    for start in (EPOCH, EPOCH + 60):
        problem = build_late_problem(start, 60, g=0, f=lambda t: (t - EPOCH) / 3600)
        assert_right(solve(problem), 0.5 + (start - EPOCH) / 60)
