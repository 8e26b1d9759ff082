"""Features are selected from the gradients on pilot paths."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import logsumexp

from highdim_tf._model.design import design_features

POINTS = np.random.default_rng(0).normal(size=(256, 5)) + np.linspace(0, 0.2, 5)


def build_features(winners):
    return design_features(POINTS, [(POINTS, np.eye(5)[winners])], 5)


@pytest.mark.parametrize(
    ("scores", "signs"), [(POINTS, [1]), (-POINTS, [-1]), (np.abs(POINTS), [1, -1])]
)
def test_soft_extremes_select_the_dominant_side_and_most_units(scores, signs):
    features, importance, _ = build_features(scores.argmax(1))
    extremes = features.blocks[1]
    assert list(extremes.signs) == signs
    assert importance[-len(extremes.multiples) :].sum() > 0.7 * importance.sum()


def test_soft_maxima_compare_unstandardised_coordinates():
    features = build_features(POINTS.argmax(1))[0]
    actual = features.call(tf.constant(POINTS), tf.zeros(len(POINTS), tf.float64)).numpy()
    gradient = np.mean(features.blocks[1].rate * features.inverse_scale)
    for column, multiple in zip(actual.T[-3:], (1, 2, 4), strict=True):
        assert np.ptp(column - logsumexp(multiple * gradient * POINTS, 1)) < 1e-9
