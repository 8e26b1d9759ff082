"""Present a solve to Keras callbacks as a training run, and reject incompatible callbacks."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from string import Formatter
from typing import Any

import keras

from highdim_tf._core.types import Tensor
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._solution.networks import StepNetwork

STEP_LOGS, ESTIMATE_LOGS = ("loss", "t"), ("value", "error")
_NO_OPTIMIZER_REASON = "a solve has no single optimizer. Use DeepSplitting(learning_rates=...)"
_NO_BACKUP_REASON = "one model does not hold the state of a solve. Use checkpoint_dir"
# By class name, since older versions of Keras lack some.
UNSUPPORTED_CALLBACKS = {
    "LearningRateScheduler": _NO_OPTIMIZER_REASON,
    "ReduceLROnPlateau": _NO_OPTIMIZER_REASON,
    "BackupAndRestore": _NO_BACKUP_REASON,
    "OrbaxCheckpoint": _NO_BACKUP_REASON,
    "SwapEMAWeights": "a solve keeps no moving average of its weights",
}
UNSUPPORTED_OPTIONS = {
    "restore_best_weights": "each epoch is another time step, and the solution needs them all",
    "embeddings_freq": "the networks have no embeddings",
    "write_steps_per_second": "a solve has no single optimizer",
}


class LatestNetwork(keras.Model):
    """The `model` of the callbacks: a lazily created copy of the last fitted time step."""

    def __init__(self, dtype: str) -> None:
        super().__init__(dtype=dtype)
        self.stop_training, self.built, self.optimizer = False, True, None
        self._latest: Callable[[], StepNetwork] | None = None

    def set_step(self, model: ValueFunction, node: int) -> None:
        """Expose the time step `node` of `model` to the callbacks."""

        @cache
        def latest() -> StepNetwork:
            # A strategy's scope is thread-local, and variables created in it involve every worker.
            with ThreadPoolExecutor(1) as outside:
                return outside.submit(lambda: StepNetwork(model.extract_step(node))).result()

        self._latest = latest

    def _get_network(self) -> StepNetwork:
        if self._latest is None:
            raise ValueError("The model of a callback has no network until a step is fitted.")
        return self._latest()

    @property
    def layers(self) -> list[keras.Layer]:
        return [self._get_network()] if self._latest else []

    @property
    def weights(self) -> list[keras.Variable]:
        return [weight for layer in self.layers for weight in layer.weights]

    def call(self, inputs: Tensor) -> Tensor:
        return self._get_network()(inputs)

    def save(self, *arguments: Any, **options: Any) -> None:
        self._get_network().save(*arguments, **options)

    def save_weights(self, *arguments: Any, **options: Any) -> None:
        self._get_network().save_weights(*arguments, **options)

    def set_weights(self, weights: Any) -> None:
        raise ValueError("The model of a callback is a copy; a callback cannot change the solve.")


class CallbackGroup:
    """A group of callbacks, to which each event is reported as an epoch of one batch."""

    def __init__(self, callbacks: list[Any], model: LatestNetwork | None) -> None:
        # The number of epochs is not known in advance.
        self.callbacks = keras.callbacks.CallbackList(
            callbacks, model=model, verbose=1, epochs=0, steps=1
        )
        self.count = 0

    def report_epoch(self, logs: dict[str, float]) -> None:
        if self.callbacks.callbacks:
            self.callbacks.on_epoch_begin(self.count)
            self.callbacks.on_train_batch_begin(0)
            self.callbacks.on_train_batch_end(0, dict(logs))
            self.callbacks.on_epoch_end(self.count, dict(logs))
            self.count += 1


def group_callbacks(callbacks: Sequence[Any], fits_steps: bool) -> tuple[list[Any], list[Any]]:
    """Split `callbacks` into those called per fitted step and those called per estimate.

    `value` and `error` are constant while steps are fitted, which would look like a plateau. Raises
    `ValueError` for an incompatible callback.
    """
    on_steps: list[Any] = []
    on_estimates: list[Any] = []
    for callback in _flatten_callbacks(callbacks):
        on_step = fits_steps and _get_monitored_log(callback) not in ESTIMATE_LOGS
        if reason := _find_incompatibility(
            callback, fits_steps, STEP_LOGS * on_step + ESTIMATE_LOGS
        ):
            name = type(callback).__name__
            raise ValueError(f"callbacks: {name} cannot follow this solve: {reason}.")
        if _get_monitored_log(callback) == "error" and callback.mode == "auto":
            callback.mode = "min"
        (on_steps if on_step else on_estimates).append(callback)
    return on_steps, on_estimates


def _flatten_callbacks(callbacks: Sequence[Any]) -> list[Any]:
    groups = (
        _flatten_callbacks(each.callbacks)
        if isinstance(each, keras.callbacks.CallbackList)
        else [each]
        for each in callbacks
    )
    return [callback for group in groups for callback in group]


def _get_monitored_log(callback: Any) -> str | None:
    """Return the name of the log entry that a built-in Keras callback monitors, if any."""
    saves = isinstance(callback, keras.callbacks.ModelCheckpoint)
    if isinstance(callback, keras.callbacks.EarlyStopping) or (saves and callback.save_best_only):
        return str(callback.monitor)
    return None


def _find_incompatibility(callback: Any, fits_steps: bool, logs: tuple[str, ...]) -> str:
    """Return why `callback` cannot work with the entries `logs`; empty if it can."""
    for base_class in type(callback).__mro__:
        if base_class.__name__ in UNSUPPORTED_CALLBACKS and base_class.__module__.startswith(
            "keras."
        ):
            return UNSUPPORTED_CALLBACKS[base_class.__name__]
    for option, reason in UNSUPPORTED_OPTIONS.items():
        if getattr(callback, option, False):
            return f"omit {option}, since {reason}"
    monitored = _get_monitored_log(callback)
    required_logs = [monitored] if monitored else []
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        if not fits_steps:
            return "the solver has no networks to save. Use checkpoint_dir"
        if not callback.filepath.endswith((".keras", ".weights.h5")):
            return "its filepath must end in .keras or .weights.h5"
        fields = (field for _, field, _, _ in Formatter().parse(callback.filepath))
        counters = ("epoch", *["batch"] * (callback.save_freq != "epoch"))
        required_logs += [field for field in fields if field and field not in counters]
    if missing := [name for name in required_logs if name not in logs]:
        return f"it asks for {missing[0]!r}, but the logs are {', '.join(logs)}"
    if monitored in ("value", "t") and callback.mode == "auto":
        return f'give mode="min" or mode="max" to say which {monitored} is better'
    return ""
