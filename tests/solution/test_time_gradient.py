"""A `tf.GradientTape` that watches t."""

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from tests.support import growing_bump_truth, solve

X0 = np.full(3, 0.3)


def differentiate(solution, t, x):
    with tf.GradientTape() as tape:
        tape.watch(t)
        u = solution(t, x)
    return tape.gradient(u, t)


def compute_exact_derivative(t):
    return (growing_bump_truth(t + 1e-5, X0) - growing_bump_truth(t - 1e-5, X0)) / 2e-5


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "graph"])
def test_gradient_on_and_between_nodes_matches_reference(bump, wrap):
    function = wrap(lambda t: differentiate(bump, t, X0))
    for t in (*bump.ts, 0.3):
        derivative = function(tf.constant(t, tf.float32))
        assert derivative.numpy() == pytest.approx(compute_exact_derivative(t), abs=0.02)


def test_rows_that_share_a_time_each_get_their_own_gradient(bump):
    times = np.repeat(np.float32([0.5, 1]), 100)
    derivatives = differentiate(bump, tf.constant(times), X0)
    np.testing.assert_allclose(derivatives, compute_exact_derivative(np.float64(times)), atol=0.02)


@pytest.mark.slow
def test_gradient_on_dates_is_one_sided():
    events = [hd.Event([0, 0.5], value=lambda u: 2 * u)]
    problem = hd.PIDEProblem(1, lambda u: -u, 0, 1, [0], (0, 1), terminal=True, events=events)
    solution = solve(problem, rtol=1e-2)
    # u is proportional to exp(t) between dates. At t0 only the side after the event exists.
    for t, expected in ((0.0, 2 * np.exp(-1)), (0.5, 2 * np.exp(-0.5))):
        derivative = differentiate(solution, tf.constant(t), [0])
        assert derivative.numpy() == pytest.approx(expected, rel=0.02)
