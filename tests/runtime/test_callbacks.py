"""Each of Keras's own callbacks works, or is refused by name before the solve."""

import inspect
import json

import keras
import numpy as np
import pytest
from keras import callbacks as kc

import highdim_tf as hd
from highdim_tf._runtime.callbacks import UNSUPPORTED_CALLBACKS
from highdim_tf._simulation.engine import Engine
from tests.support import BUMP, assert_right, growing_bump, solve, solve_loosely

STEPS = {"dt": 0.25, "rtol": 1e-2}
WORKING = {"CSVLogger", "Callback", "CallbackList", "EarlyStopping", "History", "LambdaCallback"}
WORKING |= {"ModelCheckpoint", "ProgbarLogger", "RemoteMonitor", "TensorBoard", "TerminateOnNaN"}


def test_every_keras_callback_class_is_classified():
    classes = {name for name, _ in inspect.getmembers(kc, inspect.isclass)}
    assert WORKING <= classes <= WORKING | set(UNSUPPORTED_CALLBACKS)


def test_monitoring_callbacks_work_together(tmp_path, monkeypatch, capsys):
    posted, outputs, history, point = [], [], kc.History(), np.float32([[0.3] * 3])
    monkeypatch.setattr("requests.post", lambda _, data, **__: posted.append(data["data"]))
    reader = kc.LambdaCallback(on_epoch_end=lambda *_: outputs.append(reader.model(point)))
    callbacks = [
        kc.Callback(),
        kc.CallbackList([history, kc.TerminateOnNaN()]),
        kc.CSVLogger(tmp_path / "log.csv"),
        kc.EarlyStopping("loss", patience=9),
        kc.ModelCheckpoint(tmp_path / "step{epoch}.keras"),
        kc.ModelCheckpoint(tmp_path / "t{t}.weights.h5", save_weights_only=True, save_freq=2),
        kc.ModelCheckpoint(tmp_path / "best.keras", "error", save_best_only=True),
        kc.ProgbarLogger(),
        kc.RemoteMonitor(),
        kc.TensorBoard(tmp_path, histogram_freq=1, update_freq=1),
        reader,
    ]
    solution = solve(growing_bump(), callbacks=callbacks, **STEPS)
    assert solution.value == solve(growing_bump(), **STEPS).value
    assert (
        history.history["t"] == [json.loads(item)["t"] for item in posted] == [0.25, 0.5, 0.75, 1]
    )
    assert capsys.readouterr().out.count("loss: ") >= 4
    for name, index in [("step2", 1), ("step4", 3), ("best", 3)]:
        saved = keras.models.load_model(tmp_path / f"{name}.keras")
        np.testing.assert_allclose(saved(point), outputs[index], 1e-6)
    np.testing.assert_allclose(outputs[3], BUMP, 3e-2)
    saved.load_weights(tmp_path / "t0.5.weights.h5")
    np.testing.assert_allclose(saved(point), outputs[1], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [hd.DeepSplitting(), hd.MultilevelPicard()], ids=repr)
def test_early_stopping_on_error_follows_the_estimates(solver):
    late_stopping = kc.EarlyStopping("error", patience=20)
    assert_right(solve(growing_bump(), solver, rtol=3e-3, callbacks=late_stopping), BUMP, 3e-3)
    assert 0 < late_stopping.best < 0.1
    early_stopping = kc.EarlyStopping("error", min_delta=1, patience=1)
    solution = solve_loosely(growing_bump(), solver, rtol=1e-6, callbacks=early_stopping)
    assert early_stopping.stopped_epoch >= 1
    assert abs(solution.value - BUMP) < 1.6 * solution.error


@pytest.mark.parametrize(
    ("make", "solver", "message"),
    [
        (lambda: kc.ReduceLROnPlateau("loss"), None, "learning_rates"),
        (lambda: kc.LearningRateScheduler(abs), None, "learning_rates"),
        (lambda: kc.BackupAndRestore("backup"), None, "checkpoint_dir"),
        (kc.SwapEMAWeights, None, "moving average"),
        (kc.EarlyStopping, None, "'val_loss', but the logs are loss, t, value, error"),
        (lambda: kc.EarlyStopping("value"), None, "mode="),
        (lambda: kc.EarlyStopping("loss", restore_best_weights=True), None, "restore_best_weights"),
        (lambda: kc.EarlyStopping("loss"), hd.MultilevelPicard(), "the logs are value, error"),
        (lambda: kc.ModelCheckpoint("m.keras"), hd.MultilevelPicard(), "no networks"),
        (lambda: kc.ModelCheckpoint("m.keras", save_best_only=True), None, "'val_loss'"),
        (lambda: kc.ModelCheckpoint("{accuracy:.2f}.keras"), None, "'accuracy'"),
        (lambda: kc.ModelCheckpoint("m.h5"), None, r"end in \.keras"),
        (lambda: kc.TensorBoard(write_steps_per_second=True), None, "write_steps_per_second"),
        (lambda: kc.TensorBoard(embeddings_freq=1), None, "embeddings_freq"),
    ],
)
def test_unsupported_callbacks_are_rejected_before_any_work(
    monkeypatch, tmp_path, make, solver, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Engine, "__init__", lambda *_: pytest.fail("Work began."))
    callback = make()
    with pytest.raises(ValueError, match=f"^callbacks: {type(callback).__name__} .*{message}"):
        solve(growing_bump(), solver, callbacks=[callback])


def test_another_keras_backend_is_rejected(monkeypatch, tmp_path, bump):
    bump.save(tmp_path / "bump.hdtf")
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    with pytest.raises(RuntimeError, match=r"'jax'.*KERAS_BACKEND=tensorflow"):
        solve(growing_bump())
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
        hd.load(tmp_path / "bump.hdtf")
