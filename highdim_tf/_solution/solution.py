"""The result of a solve."""

import html
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from highdim_tf._core.names import resolve_name
from highdim_tf._core.stats import SolveStats
from highdim_tf._core.types import Array
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._solution import export, plots, storage
from highdim_tf._solution.evaluation import evaluate_surface
from highdim_tf._solution.networks import StepNetwork, StepNetworks
from highdim_tf._solution.pending import DeferredWork, LazyRecord, View, keep_record
from highdim_tf._solution.record import Record, SurfaceError
from highdim_tf._solution.surface import Surface


class PIDESolution:
    """u(t, x) with its error bound. Call it to evaluate u.

    Attributes:
        value: The answer at x0. Without x0 it is at the mean of `x0_sample`, and with
            parameters at the middle of their ranges.
        error: The half-width of a 95% interval for `value`.
        error_parts: The sources of `error`.
        region_error: For a region or parameter solve, a 95% bound on the relative RMS error.
        converged: Whether the tolerance was met.
        message: If it was not, what limits the answer and the remedy.
        seconds: How long the solve took.
    """

    def __init__(
        self, record: Record, deferred: DeferredWork | None = None, view: View = keep_record
    ) -> None:
        self._pending, record = LazyRecord(record, deferred, view), view(record)
        self._record, self._domain = record, record.domain
        self._has_model = bool(record.model or deferred)
        self.value, self.error_parts, self.error = record.value, record.parts, record.parts.total
        self.region_error, self.seconds = record.region_error, record.seconds
        self.message, self.converged = record.message, not record.message

    @property
    def stats(self) -> SolveStats | None:
        """The methods that gave `value`, and why. None for a file that was saved without them."""
        return self._record.stats

    @property
    def gradient_error(self) -> Array | None:
        """`[d]`: half-widths of 95% intervals for `gradient` at x0 and the time of `value`."""
        errors = self._pending.complete("gradient").gradient_error
        return None if errors is None else np.array(errors)

    @property
    def surface_error(self) -> SurfaceError | None:
        """95% bounds on the relative RMS errors of `.u` and `.gradient` where paths go.

        `.parameters[name]` is that of the derivative of u in a parameter.
        """
        record = self._pending.complete("surface_error")
        if record.surface_error is None:
            return None
        errors, measured = SurfaceError(*record.surface_error), record.parameter_errors or {}
        errors.parameters = {name: measured.get(name, np.inf) for name in record.domain.parameters}
        return errors

    @property
    def bounds(self) -> tuple[float, float] | None:
        """For optimal stopping, a 95% interval from the exercise rule and from its dual.

        None without an obstacle, and with non-local terms, `dirichlet`, events or an infinite span.
        """
        interval = self._pending.complete("bounds").bounds
        return None if interval is None else (interval[0], interval[1])

    @property
    def ts(self) -> Array:
        """The time steps, ascending. A steady state has the one time 0."""
        if self._domain.is_stationary:
            return np.zeros(1)
        nodes = self._model.nodes if self._has_model else np.array([0, self._domain.horizon])
        ts = self._domain.to_user_time(nodes)[self._order]
        return np.r_[self._domain.tspan[0], ts[1:-1], self._domain.tspan[1]]

    @property
    def us(self) -> Array:
        """u at x0 at each of `ts`."""
        return np.array(self._model.diagnostics.track[0, self._order])

    @property
    def us_error(self) -> Array:
        """The error of `us`, measured at a few times and interpolated between them."""
        return np.array(self._model.diagnostics.track[1, self._order])

    @property
    def losses(self) -> list[Array]:
        """For each of `ts`, the mean squared loss after each iteration. It is 0 at g."""
        if not self._has_model:
            return []
        return [np.array(each) for each in (*self._model.diagnostics.losses, [0.0])][self._order]

    @cached_property
    def networks(self) -> Sequence[StepNetwork]:
        """For each of `ts`, a Keras model that returns u in the user's units."""
        return StepNetworks(self._surface, self._order) if self._has_model else []

    def __call__(self, t: Any, x: Any = None, **parameters: Any) -> Any:
        """Evaluate u at points `[..., d]`, by default x0. Tensor inputs give tensor outputs.

        `t` and each parameter are one number, or one per point.
        """
        return evaluate_surface(self._surface, "u", t, x, parameters)

    def gradient(self, t: Any, x: Any = None, *, wrt: str = "x", **parameters: Any) -> Any:
        """Return the gradient of u in x, `[..., d]`, or its derivative in a parameter, `[...]`.

        `wrt` is "x" or the parameter's name.
        """
        names, dim = list(self._domain.parameters), self._domain.dim
        wrt = resolve_name(wrt, names)
        if wrt != "x" and wrt not in names:
            raise ValueError(f"wrt must be one of {['x', *names]}, got {wrt!r}.")
        gradient = evaluate_surface(self._surface, "gradient", t, x, parameters)
        return gradient[..., :dim] if wrt == "x" else gradient[..., dim + names.index(wrt)][()]

    def covers(self, t: Any, x: Any = None, **parameters: Any) -> Any:
        """Return whether each point lies in the region to which `surface_error` applies."""
        return evaluate_surface(self._surface, "covered", t, x, parameters)

    def exercise(self, t: Any, x: Any = None, **parameters: Any) -> Any:
        """Return whether to stop at each point: always False between exercise times."""
        if not self._model.obstacle:
            raise ValueError("exercise needs a problem with an obstacle.")
        return evaluate_surface(self._surface, "stop", t, x, parameters)

    def policy(self, t: Any, x: Any = None, **parameters: Any) -> Any:
        """Return the optimal control at each point, `[..., k]`."""
        if not self._model.policy:
            raise ValueError("policy needs a problem with control=Control(low, high).")
        return evaluate_surface(self._surface, "policy", t, x, parameters)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `load` opens without the problem's functions."""
        storage.save(self._complete_record(), path)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a SavedModel that runs without this package."""
        export.export_surface(self._surface, self.ts, path)

    def plot(self, *, ax: Any = None) -> Any:
        """Plot u at x0 over time, with its error."""
        return plots.plot_over_time(self, ax)

    def plot_slice(
        self,
        axes: Any = 0,
        *,
        t: float | None = None,
        through: Any = None,
        span: Any = None,
        ax: Any = None,
        **parameters: float,
    ) -> Any:
        """Plot u along one coordinate, or over a pair of them.

        Args:
            axes: A coordinate's index or a parameter's name, or a pair of them.
            t: The time; by default that of `value`.
            through: The point that fixes the other coordinates; by default x0.
            span: `(low, high)`, or one such pair per axis; by default where paths went.
            ax: The matplotlib axes to draw on.
            **parameters: Values of the other parameters; by default mid-range.
        """
        return plots.plot_slice(self, self._surface, axes, t, through, span, parameters, ax)

    def plot_losses(self, *, ax: Any = None) -> Any:
        """Plot the training loss of each time step."""
        return plots.plot_losses(self, ax)

    def plot_convergence(self, reference: float | None = None, *, ax: Any = None) -> Any:
        """Plot the error bound over solve time, and the true error if `reference` is given."""
        return plots.plot_convergence(self._record.history, reference, ax)

    def summary(self) -> None:
        """Print the answer, its error, and the method and size of the solve."""
        print("\n".join(f"{name:<13}{text}" for name, text in self._build_summary().items()))

    def __getstate__(self) -> dict[str, Any]:
        """Finish the deferred work, and omit compiled code and `networks`, which copies rebuild."""
        state = {
            k: v for k, v in vars(self).items() if k not in ("_surface", "networks", "_pending")
        }
        return state | {"_record": self._complete_record()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        record = state["_record"]
        vars(self).update(
            state, _pending=LazyRecord(record, None, keep_record), _has_model=bool(record.model)
        )

    def __repr__(self) -> str:
        region = "" if self.region_error is None else f", region_error={self.region_error:.2g}"
        return (
            f"PIDESolution(value={self.value:.7g}, error={self.error:.2g}{region}, "
            f"converged={self.converged})"
        )

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align:left">{1}</{0}>'.format
        rows = (
            f"<tr>{cell('th', name)}{cell('td', html.escape(text))}</tr>"
            for name, text in self._build_summary().items()
        )
        return f"<table><caption>PIDESolution</caption>{''.join(rows)}</table>"

    def _complete_record(self) -> Record:
        """Return the record to save, after all deferred work."""
        return self._pending.complete()

    def _build_summary(self) -> dict[str, str]:
        """Return the rows of `summary`, by label."""
        domain, model = self._domain, self._record.model
        rows = {
            "value": f"{self.value:.7g}",
            "error": f"{self.error:.2g} (95%): "
            + ", ".join(f"{k} {v:.2g}" for k, v in vars(self.error_parts).items()),
            "region error": ""
            if self.region_error is None
            else f"{self.region_error:.2g} relative RMS",
            "converged": "yes" if self.converged else f"no. {self.message}",
            "solver": self._record.solver,
            "method": self.stats.describe_method() if self.stats else "",
            "dimension": str(domain.dim),
            "parameters": ", ".join(
                f"{k} in [{a:g}, {b:g}]" for k, (a, b) in domain.parameters.items()
            ),
            "time span": "steady state, reached over " * domain.is_stationary
            + "{:.12g} to {:.12g}".format(*domain.tspan)
            + (f" in {len(self._model.nodes) - 1} steps" if model else ""),
            "seed": str(self._record.seed),
            "seconds": f"{self.seconds:.2f}",
        }
        return {name: text for name, text in rows.items() if text}

    @property
    def _order(self) -> slice:
        """The slice that orders the model's nodes by ascending t."""
        if self._domain.is_stationary:
            return slice(1)
        return slice(None, None, 1 if self._domain.terminal else -1)

    @property
    def _model(self) -> ValueFunction:
        if (model := self._pending.complete("model").model) is None:
            raise ValueError("MultilevelPicard gives u at x0 alone; use DeepSplitting for u(t, x).")
        return model

    @cached_property
    def _surface(self) -> Surface:
        return Surface(self._pending.complete("gradient").model or self._model, self._domain)
