"""The backward pass keeps its rows on the devices."""

from itertools import pairwise

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._fitting import splitting
from highdim_tf._fitting.shooting import Shooting
from highdim_tf._fitting.sweep import Sweep
from highdim_tf._fitting.trainer import Trainer
from highdim_tf._model.features import PAYOFF, RADIUS
from highdim_tf._model.links import Link
from highdim_tf._simulation.engine import Engine
from tests.support import BUMP, assert_right, growing_bump, solve


def test_weights_equal_those_of_a_loop_over_quantiles():
    rng = np.random.default_rng(0)
    features, main = rng.normal(size=(600, 4)), np.arange(600) % 2 == 0
    features[:, PAYOFF] = features[:, PAYOFF].clip(0)
    guess = np.exp(features[:, RADIUS] * np.where(main, 0.1, 2))
    features[1, 3], guess[3] = np.inf, np.nan
    usable = ~np.isin(np.arange(600), [1, 3])
    squares, local = np.where(usable, guess - 1, 0) ** 2, np.zeros(600)
    for keys in features[:, [RADIUS, PAYOFF]].T:
        bin_edges = np.r_[-np.inf, np.sort(keys)[50::50], np.inf]
        for low, high in pairwise(bin_edges):
            if (rows := (keys > low) & (keys <= high)).any():
                local[rows] = np.maximum(local[rows], squares[rows].mean())
    usual = 4 * max(squares[main].mean(), np.sort(local)[299])
    expected = np.where(main, 1, np.minimum(usual / local, 1)) * usable
    arguments = map(tf.constant, (guess, np.ones(600), features, main * 1.0))
    actual = splitting.compute_row_weights(Link(dtype="float64"), *arguments)
    assert expected[usable].min() < 0.1
    np.testing.assert_allclose(actual["weight"], expected)
    np.testing.assert_allclose(actual["extremes"][0, 4:], features[main].max(0))
    np.testing.assert_allclose(actual["extremes"][1, :4], -features[usable].min(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver", [hd.DeepSplitting(), hd.DeepSplitting(maxiters=30), hd.DeepBSDE()], ids=repr
)
def test_rows_stay_on_their_devices_while_fitting(monkeypatch, solver):
    paths, sizes, devices, depth = 1234, [], set(), 0

    def record_calls(owner, name, record):
        original = getattr(owner, name)

        def call_and_record(*arguments, **named):
            result = original(*arguments, **named)
            if depth:
                record(arguments, result)
            return result

        monkeypatch.setattr(owner, name, call_and_record)

    def track_depth(owner, name):
        original = getattr(owner, name)

        def call_with_depth(*arguments):
            nonlocal depth
            depth += 1
            result = original(*arguments)
            depth -= 1
            return result

        monkeypatch.setattr(owner, name, call_with_depth)

    def record_host_read(arguments, result):
        if tf.is_tensor(arguments[0]):
            sizes.extend(result.shape)

    def record_devices(batches):
        devices.update((i, p.device[-5:]) for rows in batches.values() for i, p in enumerate(rows))

    for owner, name in ((Sweep, "run"), (Shooting, "train")):
        track_depth(owner, name)
    record_calls(np, "asarray", record_host_read)
    record_calls(type(tf.constant(0)).__base__, "numpy", record_host_read)
    record_calls(Engine, "run", lambda _, results: record_devices(results))
    record_calls(Trainer, "train", lambda arguments, _: record_devices(arguments[0].data))
    monkeypatch.setattr(type(solver), "count_paths", lambda *_: paths)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    assert_right(solve(growing_bump(), solver, dt=0.25, rtol=0.1, strategy=strategy), BUMP, 0.1)
    assert 0 < max(sizes) < paths / 2
    assert devices == {(0, "CPU:0"), (1, "CPU:1")}
