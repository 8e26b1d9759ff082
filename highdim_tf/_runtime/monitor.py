"""Report a solve's progress through a progress bar, printed lines and Keras callbacks."""

import sys
import time
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Self

from highdim_tf._core.types import Array
from highdim_tf._equation.equation import Equation
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.callbacks import CallbackGroup, LatestNetwork, group_callbacks

# Seconds before a progress bar appears, so that short solves print nothing.
PROGRESS_BAR_DELAY = 1.5


class Monitor:
    def __init__(
        self,
        equation: Equation,
        verbose: bool | None,
        rate: int,
        callbacks: Sequence[Any],
        fits_steps: bool,
    ) -> None:
        self.equation, self.verbose, self.rate = equation, verbose, rate
        self.start_time = time.monotonic()
        self.logs = {"value": float("nan"), "error": float("nan")}
        self.history: list[list[float]] = []
        self.bar: Any = None
        self.model = LatestNetwork(equation.dtype) if callbacks else None
        self.steps, self.estimates = (
            CallbackGroup(group, self.model) for group in group_callbacks(callbacks, fits_steps)
        )
        in_notebook = "ipykernel" in type(sys.stderr).__module__
        self.shows_bar = (
            verbose is None and sys.stderr is not None and (in_notebook or sys.stderr.isatty())
        )

    def __enter__(self) -> Self:
        for epochs in (self.steps, self.estimates):
            epochs.callbacks.on_train_begin()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self.bar is not None:
            self.bar.close()
        for epochs in (self.steps, self.estimates):
            epochs.callbacks.on_train_end(self.logs)

    @property
    def is_stop_requested(self) -> bool:
        return bool(self.model and self.model.stop_training)

    def report_step(self, model: ValueFunction, node: int, losses: Array) -> None:
        """Report the fit of the time step `node`, with its `losses` per iteration."""
        t, step_count = self.equation.to_user_time(model.nodes[node]), len(model.nodes) - 1
        if self.verbose:
            printed_indices = sorted(
                {*range(self.rate - 1, len(losses), self.rate), len(losses) - 1}
            )
            time_text = f"{t:.12g}" if self.equation.clock.origin else f"{t:.4g}"
            prefix = f"step {step_count - node}/{step_count}, t = {time_text}"
            for index in printed_indices:
                iteration = f", iteration {index + 1}" if len(losses) > 1 else ""
                print(f"{prefix}{iteration}: loss {losses[index]:.3e}")
        if self.model:
            self.model.set_step(model, node)
        self.steps.report_epoch({"loss": float(losses[-1]), "t": t} | self.logs)
        self._update_bar(f"fitting step {step_count - node}/{step_count}", 1 - node / step_count)

    def report_estimate(self, value: float, error: float, tolerance: float) -> None:
        """Report a new estimate and append it to `history`, unless it repeats the last one."""
        if self.logs == (logs := {"value": float(value), "error": float(error)}):
            return
        self.logs = logs
        self.history.append([time.monotonic() - self.start_time, value, error])
        self.estimates.report_epoch(logs)
        if self.verbose:
            print(f"value {value:.7g}, error {error:.2g}, tolerance {tolerance:.2g}")
        self._update_bar(
            f"sampling to tolerance {tolerance:.2g}", min(tolerance / error, 1) ** 2 if error else 1
        )

    def _update_bar(self, task: str, done: float) -> None:
        """Update the progress bar with the text `task` and the completed fraction `done`."""
        if not self.shows_bar or time.monotonic() - self.start_time < PROGRESS_BAR_DELAY:
            return
        if self.bar is None:
            from tqdm import tqdm

            self.bar = tqdm(total=1, bar_format="{desc} |{bar:20}| {elapsed}", leave=False)
        value, error = self.logs.values()
        self.bar.n = done
        self.bar.set_description_str(
            f"{value:.6g} +/- {error:.2g}, {task}" if value == value else task
        )
