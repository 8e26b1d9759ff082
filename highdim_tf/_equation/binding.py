"""Validate and trace user functions, so that solvers see one calling convention.

Every traced function takes the full state: x followed by one coordinate per parameter.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core import checks
from highdim_tf._core.inlining import iterate_consumers
from highdim_tf._core.time_limit import (
    binding_max_seconds,
    compute_allowed_seconds,
    create_time_limit_error,
)
from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array, Tensor, Tensors, UserFunction
from highdim_tf._core.watched_variable import WatchedVariable
from highdim_tf._equation.advice import explain_error, mixes_precisions
from highdim_tf._equation.arguments import match_arguments
from highdim_tf._equation.batch_mixing import mixes_points
from highdim_tf._equation.clock import Clock
from highdim_tf._equation.derivatives import with_derivatives

Shape = tuple[int, ...]
# Maps the shape of one point's result, and d, to the shape that solvers expect, or to None if it is
# invalid. The docstring of a rule describes the valid shapes in error messages.
ShapeRule = Callable[[Shape, int], Shape | None]
STATE_ROLES = ("x", "y", "grad_u", "grad_u_y")
# The rounding error allowed between two batch sizes, relative to the largest value.
BATCH_ROUNDING = 1e-4
# From this many entries per point, analysing a function takes seconds and a trial batch measures
# its speed. The first round evaluates sigma at about the second number of points.
LARGE_RESULT, FIRST_ROUND_POINTS = 2**19, 2**16


class ComplexResultError(ValueError):
    """A user function returned complex numbers, whose imaginary part a cast would drop."""


def match_scalar(shape: Shape, dim: int) -> Shape | None:
    """one number per point, shape [...]"""
    return () if shape in ((), (1,)) else None


def match_vector(shape: Shape, dim: int) -> Shape | None:
    """a number or a vector of length d, per point or for all"""
    return (1,) if shape in ((), (1,)) else (dim,) if shape in ((dim,), (1, dim)) else None


def match_diffusion(shape: Shape, dim: int) -> Shape | None:
    """a number, a vector of length d or a [d, m] matrix, per point or for all"""
    return shape if len(shape) == 2 and shape[0] == dim else match_vector(shape, dim)


@dataclass(frozen=True)
class ArgumentFormat:
    """The calling convention of a user function: the dtypes and shapes of its arguments."""

    dtype: str
    time_dtype: str
    # Whether t promotes its float32 operands to its own dtype.
    promotes: bool = False
    # Whether parameters have shape [..., 1].
    column: bool = False


@dataclass(frozen=True)
class BoundFunction:
    """A traced user function, whose output `value` has a leading axis for the batch.

    `names` are the roles that it takes, and `shape` is that of one point's value. The leading axis
    may have length 1 unless `per_point`. `sample` holds its values at the trial points.
    """

    traced: Traced
    names: tuple[str, ...]
    shape: Shape
    per_point: bool
    sample: Array
    form: ArgumentFormat


class SelfBinding(ABC):
    """A substitute for a user function in a problem, which implements its own binding."""

    @abstractmethod
    def bind(
        self, binder: Binder, label: str, allowed: Sequence[str], rule: ShapeRule, **options: Any
    ) -> BoundFunction: ...

    def __call__(self) -> None:
        """Satisfy a problem's check for callables. Only the result of `bind` is ever called."""
        raise TypeError("A prepared function must be bound.")


@dataclass
class Binder:
    """Binds the user functions of one equation, and records them by label in `bound`."""

    dim: int
    parameters: tuple[str, ...]
    dtype: str
    clock: Clock
    # Trial arguments by role. The number of rows differs from d, so shapes are unambiguous.
    trial: dict[str, Array]
    watched_variable: WatchedVariable | None = None
    bound: dict[str, BoundFunction] = field(default_factory=dict)
    # Maps the arguments x and y into the cell of a periodic problem.
    wrap: Callable[[Tensor], Tensor] | None = field(default=None, kw_only=True)
    # Integrals whose integrand has shape [..., 1]. Like parameters, they arrive in either shape.
    column_roles: set[str] = field(default_factory=set, kw_only=True)

    def is_watched(self, value: Any) -> bool:
        """Return whether the coefficient `value` is a differentiated variable."""
        watched = self.watched_variable
        return bool(watched and watched.find_index(checks.find_variable(value)) is not None)

    def bind(
        self,
        label: str,
        function: UserFunction,
        allowed: Sequence[str],
        rule: ShapeRule = match_scalar,
        *,
        derivatives: Sequence[str] = (),
        positional: bool = False,
    ) -> BoundFunction:
        """Validate and trace `function`, which may take the roles `allowed` and the parameters.

        The outputs are `value`, whose shape `rule` checks, and `d_<name>` for each of `derivatives`
        that it depends on. With `positional`, arguments of other names take the remaining roles in
        order. `label` names the function in error messages.
        """
        if isinstance(function, SelfBinding):
            options = {"derivatives": derivatives, "positional": positional}
            self.bound[label] = function.bind(self, label, allowed, rule, **options)
            return self.bound[label]
        names, call = match_arguments(label, function, allowed, self.parameters, positional)
        # Accept both `volatility * x` and `volatility[..., None] * x`.
        column_options = (
            (False, True) if {*names} & {*self.parameters, *self.column_roles} else (False,)
        )
        needs_float64_time = "t" in names and bool(self.clock.origin)
        if needs_float64_time and not self.clock.is_usable("float64"):
            raise ValueError(
                f"tspan is too short, so far from 0, for even float64 to resolve the t of {label}. "
                "Count time from the start of tspan."
            )
        dtype_errors = []
        for precision in self._list_formats(needs_float64_time):
            errors = []
            for form in (replace(precision, column=column) for column in column_options):
                try:
                    bound = self._check_and_trace(label, call, names, rule, derivatives, form)
                except (ValueError, TypeError) as error:
                    errors.append(error)
                else:
                    self.bound[label] = bound
                    return bound
            causes = [error.__cause__ for error in errors if error.__cause__]
            if not any(precision.promotes or mixes_precisions(cause) for cause in causes):
                raise errors[0]
            dtype_errors += errors
        if needs_float64_time:
            raise ValueError(
                f"{label} must take t in float64, since float32 cannot resolve tspan so far from "
                "0. Cast the tensors that it captures or makes to t.dtype, or count time from the "
                f"start of tspan.\nThe cause: {dtype_errors[0].__cause__}"
            ) from dtype_errors[0]
        raise dtype_errors[0]

    def make_specs(self, roles: Sequence[str]) -> dict[str, tf.TensorSpec]:
        """Return the input specs of `roles`, with a dynamic batch axis."""
        return {
            role: tf.TensorSpec([None, *array.shape[1:]] if array.ndim else [], self.dtype)
            for role in roles
            for array in [self.trial[role]]
        }

    def _list_formats(self, is_late: bool) -> list[ArgumentFormat]:
        """Return the calling conventions to try in order while the function fails on dtypes.

        `is_late` says that it takes t, and that the solve's dtype cannot resolve tspan.
        """
        # NumPy's arrays are float64, and matrix products do not convert them.
        native = ArgumentFormat(self.dtype, self.dtype)
        double = ArgumentFormat("float64", "float64")
        if not is_late:
            return list(dict.fromkeys([native, double]))
        # Captured tensors may be float32, and `tf.where(t < c, 1.0, 0.5)` always is.
        mixed = [ArgumentFormat(self.dtype, "float64", promotes) for promotes in (False, True)]
        rounded = [native] * self.clock.is_usable(self.dtype)
        return list(dict.fromkeys([double, *mixed, *rounded]))

    def _check_and_trace(
        self,
        label: str,
        call: Callable[[Tensors], Any],
        names: tuple[str, ...],
        rule: ShapeRule,
        derivatives: Sequence[str],
        form: ArgumentFormat,
    ) -> BoundFunction:
        def evaluate(inputs: Tensors) -> Tensor:
            arguments = {name: self._build_argument(name, inputs, form) for name in names}
            if form.promotes:
                from highdim_tf._equation.promotion import PromotingTensor, unwrap_tensors

                result = unwrap_tensors(call(arguments | {"t": PromotingTensor(arguments["t"])}))
            else:
                result = call(arguments)
            if any(map(_is_complex, tf.nest.flatten(result))):
                raise ComplexResultError(
                    f"{label} returned complex numbers, but u and its equation are real. Take "
                    "tf.math.real of the result if you mean only that part."
                )
            if "t" in arguments and self.clock.origin and _is_narrowed(arguments["t"]):
                raise TypeError("t is cast from float64 to float32.")
            if rule is not match_scalar and {"x", "control"} & {*names} - {*self.parameters}:
                result = _stack_entries(result, inputs["x"], self.dtype)
            return tf.cast(tf.convert_to_tensor(result, dtype_hint=self.dtype), self.dtype)

        roles = dict.fromkeys(["x", *(name for name in names if name not in self.parameters)])
        per_point, shape, sample = self._run_trial(label, evaluate, list(roles), rule)

        def evaluate_normalised(inputs: Tensors) -> Tensor:
            value = tf.reshape(evaluate(inputs), [-1, *shape])
            if rule is match_scalar and not per_point:
                return value + tf.zeros_like(inputs["x"][:, 0])
            return value

        implicit_roles = {"x"} if set(names) & set(self.parameters) else set()
        derivative_roles = [name for name in derivatives if name in {*names, *implicit_roles}]
        traced = self._trace(
            label,
            with_derivatives(evaluate_normalised, derivative_roles),
            self.make_specs(list(roles)),
        )
        if mixes_points(traced, self.trial, per_point):
            raise _create_mixing_error(label, sample)
        return BoundFunction(traced, names, shape, per_point, sample, form)

    def _build_argument(self, name: str, inputs: Tensors, form: ArgumentFormat) -> Tensor:
        """Return the tensor that the user function receives for the argument `name`."""
        if name == "t":
            t, origin = inputs["t"], self.clock.origin
            return tf.cast(tf.cast(t, tf.float64) + origin if origin else t, form.time_dtype)
        if name in self.parameters:
            index = self.dim + self.parameters.index(name)
            value = inputs["x"][:, index : index + 1] if form.column else inputs["x"][:, index]
        elif name in STATE_ROLES and self.parameters:
            value = inputs[name][:, : self.dim]
        else:
            value = inputs[name]
            value = value[:, None] if form.column and name in self.column_roles else value
        if self.wrap and name in ("x", "y"):
            value = self.wrap(value)
        return tf.cast(value, form.dtype)

    def _run_trial(
        self, label: str, evaluate: Callable[[Tensors], Tensor], roles: list[str], rule: ShapeRule
    ) -> tuple[bool, Shape, Array]:
        """Evaluate on the trial batch, whole and split in two, and require equal results.

        Return whether the result has a batch axis, the shape per point, and the values.
        """
        row_count = len(self.trial["x"])
        split = 3 if self.dim not in (3, row_count - 3) else 2
        results = []
        for row_slice in (slice(None), slice(split), slice(split, None)):
            start_time = time.monotonic()
            arrays = {role: self.trial[role] for role in roles}
            arguments = {
                r: tf.constant(a[row_slice] if a.ndim else a, self.dtype) for r, a in arrays.items()
            }
            try:
                results.append(evaluate(arguments).numpy())
            except ComplexResultError:
                raise
            except Exception as error:
                raise ValueError(
                    f"{label} failed on a trial batch of {len(arguments['x'])} points in "
                    f"{self.dim} dimensions. {explain_error(error)}"
                ) from error
        full, first, second = results
        per_point = full.shape[:1] == (row_count,) and first.shape[:1] == (split,)
        if per_point and full[0].size >= LARGE_RESULT:
            _check_speed(label, full.shape[1:], (time.monotonic() - start_time) / len(second))
        point_shape = full.shape[per_point:]
        shape = rule(point_shape, self.dim) if point_shape == first.shape[per_point:] else None
        if shape is None:
            raise ValueError(
                f"{label} returned shape {list(full.shape)} for {row_count} points in "
                f"{self.dim} dimensions; it must return {rule.__doc__}. Reduce over axis=-1, and "
                "do not mix shapes [...] and [..., 1]."
            )
        if np.isnan(full).any(axis=tuple(range(per_point, full.ndim))).all():
            raise ValueError(f"{label} returned NaN at and around x0; check its domain.")
        magnitude = np.abs(full[np.isfinite(full)]).max(initial=0)
        for split_result in [np.concatenate([first, second])] if per_point else [first, second]:
            if not np.allclose(
                split_result, full, BATCH_ROUNDING, BATCH_ROUNDING * magnitude + 1e-30, True
            ):
                raise _create_mixing_error(label, full)
        return per_point, shape, full

    def _trace(
        self, label: str, function: Callable[[Tensors], Tensors], specs: dict[str, Any]
    ) -> Traced:
        try:
            try:
                return Traced.from_function(
                    function, specs, watched_variable=self.watched_variable, inline=True
                )
            except tf.errors.OperatorNotAllowedInGraphError:
                # AutoGraph is slow, so it is used only for a Python `if` on a tensor.
                return Traced.from_function(
                    function,
                    specs,
                    autograph=True,
                    watched_variable=self.watched_variable,
                    inline=True,
                )
        except Exception as error:
            raise TypeError(f"{label} cannot be traced. {explain_error(error)}") from error


def find_coarsest_format(bounds: Sequence[BoundFunction]) -> ArgumentFormat:
    """Return the convention with the least precise t, which limits the time resolution."""
    time_dependent = [bound for bound in bounds if "t" in bound.names] or bounds
    return min((bound.form for bound in time_dependent), key=lambda form: form.time_dtype)


def _check_speed(label: str, shape: Shape, seconds_per_point: float) -> None:
    """Reject a `max_seconds` that evaluating this function alone would exceed."""
    max_seconds, seconds = binding_max_seconds.get(), FIRST_ROUND_POINTS * seconds_per_point
    # On a GPU, a trial batch measures only the overhead of eager execution.
    is_measured = not tf.config.get_visible_devices("GPU")
    if max_seconds and is_measured and seconds > compute_allowed_seconds(max_seconds):
        raise create_time_limit_error(seconds, f"since {label} has shape {list(shape)} per point")


def _create_mixing_error(label: str, sample: Array) -> ValueError:
    return ValueError(
        f"{label} gives a point a value that depends on the other points of the batch, or is "
        f"random (it returned shape {list(sample.shape)}). Write x[..., i] for a coordinate, not "
        "x[i], and give axis=-1 to every sum, mean, maximum, norm and cumsum."
    )


def _is_complex(entry: Any) -> bool:
    return bool(
        tf.as_dtype(entry.dtype).is_complex if tf.is_tensor(entry) else np.iscomplexobj(entry)
    )


def _is_narrowed(t: Tensor) -> bool:
    """Return whether the function being traced has cast its float64 `t` to float32."""
    if not tf.is_symbolic_tensor(t) or t.dtype != tf.float64:
        return False
    consumers = iterate_consumers(t)
    return any(op.type == "Cast" and op.outputs[0].dtype == tf.float32 for op in consumers)


def _stack_entries(result: Any, x: Tensor, dtype: str) -> Any:
    """Stack nested lists with per-point entries into `[batch, ...]`; return others unchanged."""

    def is_per_point(entry: Any) -> bool:
        return bool(tf.is_tensor(entry) and entry.shape.rank == 1 and entry.shape[0] == x.shape[0])

    def stack(entry: Any) -> Tensor:
        if isinstance(entry, list | tuple):
            return tf.stack([stack(each) for each in entry], 1)
        return tf.cast(tf.convert_to_tensor(entry, dtype_hint=dtype), dtype) + zeros

    if not isinstance(result, list | tuple) or not any(map(is_per_point, tf.nest.flatten(result))):
        return result
    zeros = tf.zeros_like(x[:, 0])
    return stack(result)
