"""A Keras layer whose output is the solution of a problem, and whose weights are its variables."""

import gc
import secrets
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from highdim_tf._core import checks
from highdim_tf._core.errors import ConvergenceWarning
from highdim_tf._core.traced import compute_digest
from highdim_tf._core.types import Array, Tensor
from highdim_tf._core.watched_variable import WatchedVariable
from highdim_tf._estimate import (
    AuxiliarySolution,
    check_is_differentiable,
    find_coefficient_variables,
)
from highdim_tf._estimation import quantities
from highdim_tf._problem.problem import PIDEProblem
from highdim_tf._runtime.host_calls import call_on_host
from highdim_tf._solvers.queries import REMEDIES, Query
from highdim_tf._solvers.reuse import build_matching_equation, build_states

# The relative tolerance of gradients, as a multiple of that of u.
GRADIENT_RTOL_FACTOR = 3
LAYER_REMEDIES = REMEDIES | dict.fromkeys(("sampling", "time_step", "fit"), "loosen rtol")


class PIDELayer(keras.Layer):
    """Maps points x, `[n, d]`, and parameters by name, to u, `[n]`, at the time of the answer.

    The output is a Monte Carlo estimate. It is differentiable once, in x and in the variables of
    the problem, which are the layer's weights. A missed tolerance gives a `ConvergenceWarning`.

    Args:
        problem: The equation. Its functions or coefficients may read Keras layers and variables.
        rtol: The relative tolerance of u, in the norm over the batch. That of gradients is three
            times as large.
        seed: The same seed gives the same results for the same sequence of calls.
        **options: Arguments of `keras.Layer`, such as `name`.
    """

    def __init__(
        self, problem: PIDEProblem, *, rtol: float = 1e-2, seed: int | None = None, **options: Any
    ) -> None:
        checks.check_keras_backend()
        if not isinstance(problem, PIDEProblem):
            raise TypeError(f"problem must be a PIDEProblem, got {checks.format_value(problem)}.")
        super().__init__(**{"autocast": False} | options)
        self.problem, self.rtol = problem, checks.check_positive("rtol", rtol)
        self.seed = (
            secrets.randbits(31) if seed is None else checks.check_integer("seed", seed, minimum=0)
        )
        self.supports_jit = False
        with tf.init_scope():
            # A Keras layer tracks the variables in its attributes.
            self.problem_weights = _find_weights(problem)
        self._auxiliary = AuxiliarySolution(problem, self.rtol, self.seed)
        self._call_count = 0
        self.built = True

    def __call__(self, x: Any, **parameters: Any) -> Any:
        """Accept nested lists too, which Keras would take for a structure of several inputs."""
        return super().__call__(np.asarray(x) if isinstance(x, list | tuple) else x, **parameters)

    def compute_output_shape(self, x_shape: Any) -> tuple[Any, ...]:
        return (x_shape[0],)

    def call(self, x: Tensor, **parameters: Tensor) -> Tensor:
        x = tf.cast(x, self.compute_dtype)
        if not x.shape.is_compatible_with([None, self.problem.dim]):
            raise ValueError(f"x must have shape [n, {self.problem.dim}], got {x.shape}.")
        message = "PIDELayer is not differentiable in parameters; use a tf.Variable instead."
        columns = [
            tf.raw_ops.PreventGradient(input=tf.cast(value, tf.float64), message=message)
            for value in parameters.values()
        ]
        weights = [weight for weight in self.problem_weights if weight.trainable]

        def run(method: Callable[..., Array], *inputs: Tensor) -> Tensor:
            def compute(points: Array, *arrays: Array) -> Array:
                named = dict(zip(parameters, map(np.squeeze, arrays), strict=False))
                return method(weights, points, named, *arrays[len(named) :])

            variables = [weight.value for weight in self.problem_weights]
            return call_on_host(compute, [x, *columns, *inputs], variables)

        def differentiate_in_x(upstream: Tensor) -> list[Tensor]:
            return [upstream[:, None] * run(self._estimate_gradient, upstream)]

        def differentiate_in_weights(upstream: Tensor) -> list[Tensor]:
            sizes = [int(np.prod(weight.shape)) for weight in weights]
            return list(tf.split(run(self._estimate_sensitivity, upstream), sizes))

        u = tf.reshape(run(self._estimate_value), [-1])
        u.set_shape(x.shape[:1])
        # With separate nodes, a tape runs only the estimates for the inputs that it watches.
        u = _attach_gradient(u, [x], differentiate_in_x)
        u = _attach_gradient(u, [weight.value for weight in weights], differentiate_in_weights)
        u = _attach_gradient(u, columns, lambda _: list(map(tf.zeros_like, columns)))
        return tf.cast(u, self.compute_dtype)

    def _estimate_value(self, weights: list[Any], x: Array, parameters: dict[str, Array]) -> Array:
        self._call_count += 1
        return self._estimate(quantities.Value, weights, x, parameters)

    def _estimate_gradient(
        self, weights: list[Any], x: Array, parameters: dict[str, Array], upstream: Array
    ) -> Array:
        return self._estimate(quantities.Gradient, weights, x, parameters)

    def _estimate_sensitivity(
        self, weights: list[Any], x: Array, parameters: dict[str, Array], upstream: Array
    ) -> Array:
        """Return the gradient of `sum(upstream * u)` in `weights`, flattened."""
        if not (upstream.any() and np.isfinite(upstream).all()):
            return np.full(sum(map(np.size, weights)), np.nan if upstream.any() else 0.0)
        return self._estimate(quantities.Sensitivity, weights, x, parameters, upstream).ravel()

    def _estimate(
        self,
        kind: type[quantities.Quantity],
        weights: list[Any],
        x: Array,
        parameters: dict[str, Array],
        upstream: Array | None = None,
    ) -> Array:
        if not len(x):
            return np.zeros_like(x)
        equation = self._auxiliary.build_equation(weights)
        query = Query(kind, 0.0, build_states(equation, x, parameters)[0], upstream)
        if len(query.points) != len(x):
            raise ValueError("Each of parameters must be a number or one per point of x.")
        rtol = self.rtol * (GRADIENT_RTOL_FACTOR if kind.order else 1)
        seed = int(compute_digest(self.seed, self._call_count, kind.__name__)[:8], 16)
        answer = self._auxiliary.answer(equation, weights, query, seed, rtol=rtol)
        if answer.limit:
            subject = "gradient" if kind.order else "output"
            message = f"{self.name}, {subject}: {answer.describe_shortfall(LAYER_REMEDIES)}"
            warnings.warn(message, ConvergenceWarning, stacklevel=1)
        return answer.value


def _attach_gradient(
    u: Tensor, inputs: Sequence[Any], differentiate: Callable[[Tensor], list[Tensor]]
) -> Tensor:
    """Return `u`, with the vector-Jacobian product `differentiate` for `inputs`."""

    @tf.custom_gradient
    def identity(value: Tensor, *tensors: Tensor) -> Any:
        def backward(upstream: Tensor) -> list[Tensor | None]:
            pairs = zip(differentiate(tf.convert_to_tensor(upstream)), tensors, strict=True)
            return [None, *(tf.cast(tf.reshape(a, tf.shape(b)), b.dtype) for a, b in pairs)]

        return tf.zeros_like(value), backward

    return u + identity(tf.stop_gradient(u), *map(tf.convert_to_tensor, inputs)) if inputs else u


def _find_weights(problem: PIDEProblem) -> list[keras.Variable]:
    """Return the variables that `problem` reads, as Keras variables with the same storage."""
    snapshot = WatchedVariable()
    build_matching_equation(problem, None, None, snapshot, needs_solution=False)
    variables = snapshot.read_variables | {
        id(each): each for each in find_coefficient_variables(problem)
    }
    check_is_differentiable(problem, [each for each in variables.values() if each.trainable])
    # Tracing sees only the tf.Variable. Its Keras owner has the constraint and the regularizer.
    owners = {
        id(vars(each).get("_value")): each
        for each in gc.get_objects()
        if issubclass(type(each), keras.Variable)
    }
    return [
        owners[key]
        if key in owners
        else keras.Variable(variable, variable.shape, variable.dtype.name, variable.trainable)
        for key, variable in variables.items()
    ]
