"""The optimizer follows a user's network and training settings."""

import keras
import numpy as np
import pytest

import highdim_tf as hd
from tests.support import assert_right, solve, solve_loosely

# u(t, x) = 3 + x . SLOPES at every t, so a linear network's loss is a known quadratic.
GRADIENT, DT = np.array([1.0, -1.0]), 0.5
PLANE = hd.PIDEProblem(lambda x: 3 + x[..., 0] - x[..., 1], None, 0, 1, [0, 0], (0, DT))


def fit_affine_function(maxiters=600, **options):
    """Return the fitted affine function at DT / 2, since the estimator rescales the step at DT."""
    network = keras.Sequential([keras.layers.Dense(1, **options)])
    solver = hd.DeepSplitting(network, learning_rates=[3e-2, 3e-3], maxiters=maxiters)
    return solve_loosely(PLANE, solver, dt=DT / 2, rtol=1)


def test_linear_network_recovers_an_affine_solution():
    solution = fit_affine_function()
    np.testing.assert_allclose(solution.gradient(DT / 2), GRADIENT, atol=0.02)
    assert solution(DT / 2) == pytest.approx(3, abs=0.02)


def test_constraints_hold_at_every_step_and_value_matches_reference():
    solution = fit_affine_function(kernel_constraint="non_neg")
    gradients = np.array([solution.gradient(t) for t in solution.ts[1:]])
    assert gradients.min() >= 0
    np.testing.assert_allclose(gradients[0], [1, 0], atol=0.15)
    assert_right(solution, 3, 0.1)


@pytest.mark.parametrize("kind", ["kernel", "bias", "activity"])
@pytest.mark.slow
def test_regularizers_add_to_the_loss(kind):
    """A penalty as large as the loss's own curvature halves what it acts on."""
    penalty = keras.regularizers.L2(1)
    if kind == "activity":
        # Whether this sums or averages over the batch depends on Keras's version.
        layer = keras.layers.Identity(activity_regularizer=penalty)
        layer(np.ones((256, 1), "float32"))
        penalty = keras.regularizers.L2(1 / float(layer.losses[0]))
    solution = fit_affine_function(**{f"{kind}_regularizer": penalty})
    gradients, level = np.abs(solution.gradient(DT / 2)), solution(DT / 2)
    assert level == pytest.approx(3 if kind == "kernel" else 1.5, abs=0.15)
    np.testing.assert_allclose(gradients, 1 if kind == "bias" else 0.5, atol=0.2)


def test_learning_rates_share_the_iterations_evenly():
    start = keras.initializers.Zeros()
    network = keras.Sequential([keras.layers.Dense(1, kernel_initializer=start)])
    solver = hd.DeepSplitting(network, optimizer="sgd", learning_rates=[1e-9, 0.5], maxiters=60)
    losses = solve(PLANE, solver, dt=DT, rtol=1).losses[-1]
    assert losses[:31].min() > 8
    assert losses[31:].max() < 1


def test_single_iteration_goes_to_the_corrector():
    solution = solve_loosely(PLANE, hd.DeepSplitting(maxiters=1), dt=DT / 2, rtol=1)
    assert [len(losses) for losses in solution.losses] == [1, 1, 1]
    assert_right(solution, 3, 0.1)
