"""Weights that are fitted to the paths must not take a rare event out of the mean."""

import numpy as np
import pytest

from highdim_tf._estimation.extrapolation import Extrapolation
from highdim_tf._estimation.moments import JOINT, Moments
from highdim_tf._estimation.residual import COLUMN_COUNT, DEFECT, FIRST_ORDER, SECOND_ORDER, Level
from highdim_tf._estimation.richardson import Richardson

PATHS, HEIGHT = 10_000, 100


def create_batch(levels, events, seed):
    """Return a batch: one variate explains half of the noise, and only events affect another."""
    rng, sums = np.random.default_rng(seed), np.zeros((PATHS, COLUMN_COUNT))
    sums[:, FIRST_ORDER], own = 0.1 * rng.standard_normal((2, PATHS))
    sums[:, DEFECT] = sums[:, FIRST_ORDER] + own
    sums[:events, [DEFECT, SECOND_ORDER]] += HEIGHT, 0.1
    rows = np.c_[np.ones(PATHS), np.tile(sums, levels)]
    return rows.T @ rows


def accumulate_moments(levels):
    return Moments(Richardson((Level(np.arange(3.0), 1, 2),) * levels, 0, False))


@pytest.mark.parametrize("events", [0, 3])
def test_control_variate_cancels_noise_but_not_rare_events(events):
    moments = accumulate_moments(1)
    moments.add(JOINT, create_batch(1, events, 0))
    mean, error = moments.estimate(np.ones(1))
    assert mean == pytest.approx(events * HEIGHT / PATHS, abs=3e-3)
    assert error == pytest.approx(np.hypot(1e-3, events**0.5 * HEIGHT / PATHS), rel=0.03)


@pytest.mark.parametrize("events", [(6, 0), (0, 6)])
def test_batch_gains_little_weight_by_missing_an_event(events):
    moments = accumulate_moments(2)
    moments.add(JOINT, create_batch(2, events[0], 0))
    moments.add(1, create_batch(1, events[1], 1))
    assert moments.estimate(np.array([1, 0]))[0] == pytest.approx(0.03, abs=0.013)


def test_sobol_variance_reduction_is_not_counted_as_a_missed_event():
    moments, plain = accumulate_moments(2), create_batch(1, 0, 1)
    moments.add(JOINT, create_batch(2, 0, 0))
    even = plain / 100
    even[0] = even[:, 0] = plain[0] / 100
    even[0, 0] = PATHS
    moments.add(1, plain, even)
    assert moments.estimate(np.array([1, 0]))[1] == pytest.approx(1e-4, rel=0.1)


class FixedBatchEstimator(Extrapolation):
    def __init__(self, richardson):
        self.richardson, self.main_level = richardson, richardson.levels[0]

    def _run_batch(self, fraction):
        raise NotImplementedError


def test_coincidental_agreement_of_outer_levels_does_not_hide_bias():
    """As on a mild Heston call, the middle level differs from them by about its noise."""
    levels = tuple(Level(np.linspace(0, 1, 32 // k + 1), 1, 2) for k in (1, 2, 4))
    richardson, held = Richardson(levels, 0, True, (1, 3, 9), mixed_order_bias=1), []
    for seed in range(40):
        sums, estimator = np.zeros((PATHS, 3, COLUMN_COUNT)), FixedBatchEstimator(richardson)
        noise = np.random.default_rng(seed).standard_normal((PATHS, 3))
        sums[..., DEFECT] = [0.006, 0.016, 0.006] + noise * [0.01, 1, 0.01]
        rows = np.c_[np.ones(PATHS), sums.reshape(PATHS, -1)]
        estimator.moments.add(JOINT, rows.T @ rows)
        for weights, bound, _ in estimator._list_combinations():
            mean, error = estimator.moments.estimate(weights)
            held.append(abs(mean) < bound + 2.2 * error)
    assert np.mean(held) > 0.95
