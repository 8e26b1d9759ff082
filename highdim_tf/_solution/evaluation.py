"""Validate and broadcast a user's times, points and parameters, and evaluate a `Surface` there."""

import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core import checks
from highdim_tf._core.errors import CoverageWarning
from highdim_tf._core.names import resolve_keys
from highdim_tf._core.process_state import full_precision
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._solution.marks import mark_evaluation
from highdim_tf._solution.surface import Domain, Surface

# Larger batches are evaluated in chunks that fit in the CPU cache.
CHUNK_ELEMENTS = 2**20
# About this fraction of any large sample of paths lies outside the training paths' range.
MAX_UNCOVERED_FRACTION = 0.01


@tf.autograph.experimental.do_not_convert
def evaluate_surface(
    surface: Surface, name: str, t: Any, x: Any, parameters: dict[str, Any]
) -> Any:
    """Return the output `name` of `surface`: a tensor if any input is one, else an array."""
    domain = surface.domain
    parameters = resolve_keys(parameters, domain.parameters)
    if parameters.keys() != domain.parameters.keys():
        raise TypeError(
            f"This solution takes the parameters {list(domain.parameters)} by name, "
            f"got {list(parameters)}."
        )
    x = domain.centre[: domain.dim] if x is None else x
    eager = tf.executing_eagerly()
    is_tensor = not eager or any(map(tf.is_tensor, (t, x, *parameters.values())))
    is_time_tensor = tf.is_tensor(t)
    if eager:
        times = _check_times(domain, t, within_span=name != "covered")
        t = t if is_time_tensor else times
    numpy = tf.experimental.numpy if is_tensor else np
    state = _build_state(domain, numpy, x, parameters)
    if is_tensor:
        t = tf.cast(tf.convert_to_tensor(t, dtype_hint=tf.float64), tf.float64)
    if per_row := t.shape != ():
        t, state = _broadcast_times(numpy, t, state)
    # Coverage depends on u, so both share one trace.
    function = surface.get_function("u" if name == "covered" else name, "covered", per_row=per_row)

    def call(t: Tensor, rows: Tensor) -> Tensors:
        with full_precision:
            return dict(function(t, rows))

    if is_tensor:
        rows, shape = tf.reshape(state, [-1, state.shape[-1]]), tf.shape(state)
        flat = call(tf.stop_gradient(t) if per_row else t, rows)
        result = flat[name]
        if per_row and is_time_tensor and result.dtype.is_floating:
            result += _attach_time_gradient(surface, name, t, rows, result)
        if not eager and name != "covered":
            result = mark_evaluation(result, flat["covered"], rows, t, domain.dim)
        result = tf.reshape(result, tf.concat([shape[:-1], tf.shape(result)[1:]], 0))
        if result.dtype.is_floating and tf.is_tensor(x) and x.dtype.is_floating:
            result = tf.cast(result, x.dtype)
    else:
        rows = state.reshape(-1, state.shape[-1])
        chunk_rows = max(CHUNK_ELEMENTS // max(state.shape[-1], 64), 1)
        chunks = [slice(i, i + chunk_rows) for i in range(0, max(len(rows), 1), chunk_rows)]
        chunk_outputs = [
            call(tf.constant(t[i] if per_row else t), tf.constant(rows[i])) for i in chunks
        ]
        flat = {
            key: np.concatenate([outputs[key] for outputs in chunk_outputs])
            for key in chunk_outputs[0]
        }
        result = flat[name].reshape(state.shape[:-1] + flat[name].shape[1:])[()]
    covered = flat["covered"] if eager and name != "covered" else ()
    if (
        uncovered_count := np.count_nonzero(np.logical_not(covered))
    ) > MAX_UNCOVERED_FRACTION * np.size(covered):
        warnings.warn(
            f"{uncovered_count} of {np.size(covered)} points lie "
            "outside the region where the networks were trained, so their values may be "
            "inaccurate. See solution.covers; widen the region with x0_sample or explore_drift.",
            CoverageWarning,
            stacklevel=4,
        )
    return result


def _attach_time_gradient(
    surface: Surface, name: str, t: Tensor, state: Tensor, result: Tensor
) -> Tensor:
    """Return zeros like `result` that carry the gradient of the output `name` in each row's `t`.

    Rows with equal times share one call, which would credit their whole gradient to one of them.
    The backward pass evaluates each row at its own time, and runs only if `t` is differentiated.
    """

    @tf.custom_gradient
    def create_zeros(times: Tensor) -> tuple[Tensor, Any]:
        def compute_gradient(upstream: Tensor) -> Tensor:
            function = surface.get_function(name, per_row=True, group_rows=False)
            with full_precision, tf.GradientTape() as tape:
                tape.watch(t)
                output = function(t, state)[name]
            return tape.gradient(output, t, upstream, unconnected_gradients="zero")

        return zeros + 0, compute_gradient

    zeros = tf.zeros(tf.shape(result), result.dtype)
    return create_zeros(t)


def _check_times(domain: Domain, t: Any, within_span: bool) -> Array:
    values = np.asarray(t, object)
    if values.size:
        checks.to_real_array("t", t, max_rank=values.ndim, allow_infinite=domain.is_stationary)
    times = values.astype(np.float64)
    if within_span and (outside := times[~domain.contains_time(times)]).size:
        raise ValueError(
            "t must lie within tspan ({:.12g}, {:.12g}), ".format(*domain.tspan)
            + f"got {outside[0]:.12g}."
        )
    return times


def _broadcast_times(numpy: Any, t: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Broadcast the times and the points together, and flatten the times."""
    try:
        t = t + numpy.zeros_like(state[..., 0], t.dtype)
    except ValueError, tf.errors.InvalidArgumentError:
        raise ValueError(
            f"t must be a number or one per point of x, {list(state.shape[:-1])}, "
            f"got shape {list(t.shape)}."
        ) from None
    return numpy.reshape(t, [-1]), state + numpy.zeros_like(t, state.dtype)[..., None]


def _build_state(domain: Domain, numpy: Any, x: Any, parameters: dict[str, Any]) -> Tensor:
    """Return `x` with one more column per parameter. `numpy` is NumPy or its TensorFlow version."""
    x = _to_numbers(domain, numpy, "x", x)
    if domain.dim == 1 and len(x.shape) <= 1 and tuple(x.shape) != (1,):
        x = x[..., None]
    if tuple(x.shape[-1:]) != (domain.dim,):
        raise ValueError(f"x must have shape [..., {domain.dim}], got {list(x.shape)}.")
    if not parameters:
        return x
    columns = [
        _to_numbers(domain, numpy, name, parameters[name])[..., None] for name in domain.parameters
    ]
    try:
        zeros = numpy.zeros_like(sum(columns, x[..., :1]))
    except ValueError, tf.errors.InvalidArgumentError:
        raise ValueError(
            f"Each parameter must be a number or one per point of x, {list(x.shape[:-1])}."
        ) from None
    return numpy.concatenate([block + zeros for block in (x, *columns)], -1)


def _to_numbers(domain: Domain, numpy: Any, name: str, value: Any) -> Tensor:
    try:
        return numpy.asarray(value, domain.dtype)
    except TypeError, ValueError:
        raise TypeError(f"{name} must hold real numbers in rows of equal length.") from None
