"""The equation for log u, where u is positive.

The Hopf-Cole transform adds the gradient term |sigma^T grad log u|^2 / 2. Paths follow its drift to
the region that dominates u, however far in a tail that is, and errors become relative.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.binding import ArgumentFormat, BoundFunction, find_coarsest_format
from highdim_tf._equation.derivatives import with_derivatives
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.events import DatedEvent
from highdim_tf._equation.hamiltonian import Prebound
from highdim_tf._equation.source import Source
from highdim_tf._problem.integrals import NonLocal, label_integrals

# g and f / u are evaluated at least this far, in log u, from underflow and overflow.
FLOAT_MARGIN = 20
LOG_OF_ZERO = -1e30


def supports_log_transform(equation: Equation) -> bool:
    """Return whether the transformed equation is supported, and log g can be expected to be smooth.

    A local equation needs an exponential in g, or in an event that multiplies u.
    """
    problem = equation.problem
    if any((problem.jumps, problem.obstacle, problem.control, equation.coupling, equation.robin)):
        return False
    if equation.dirichlet or equation.source.terms:
        return not equation.dirichlet
    functions = filter(None, [equation.g, *(event.value for event in equation.events)])
    has_exponential = any(each.traced.operations & {"Exp", "Sigmoid"} for each in functions)
    return has_exponential and not equation.is_stationary


def get_log_limit(dtype: str) -> float:
    """Return the largest abs(log u) at which the user's functions are evaluated."""
    return float(-np.log(np.finfo(dtype).tiny) - FLOAT_MARGIN)


def build_log_g(equation: Equation) -> BoundFunction:
    """Return log g, which is about `LOG_OF_ZERO` where g is zero but not where g underflows."""
    g, binder = equation.g, equation.binder
    traced = Traced.from_function(
        with_derivatives(partial(_compute_log, g.traced), ["x"]), binder.make_specs(["x"])
    )
    (sample,) = traced("value", x=binder.trial["x"].astype(equation.dtype))
    return replace(g, traced=traced, sample=sample.numpy())


def _compute_log(function: Traced, inputs: Tensors) -> Tensor:
    """Return the log of the output `value` of `function`, also where that underflows."""
    direct_log = _compute_safe_log(function("value", **inputs)[0])
    min_log = -get_log_limit(direct_log.dtype.name)
    tail = tf.cast(_compute_node_log(function, function.outputs["value"], inputs), direct_log.dtype)
    return tf.where(direct_log > min_log, direct_log, tf.minimum(tail, min_log))


def _compute_safe_log(value: Tensor) -> Tensor:
    tiny = np.finfo(value.dtype.as_numpy_dtype).tiny
    return tf.where(value >= tiny, tf.math.log(tf.maximum(value, tiny)), LOG_OF_ZERO)


def _compute_node_log(function: Traced, name: str, inputs: Tensors) -> Tensor:
    """Return the log of the tensor `name`, expanded over products and sums to avoid underflow."""
    node = next(each for each in function.graph.node if each.name == name.split(":")[0])
    roles = {f"{placeholder}:0": role for role, placeholder in function.inputs.items()}

    def evaluate_tensor(name: str) -> Tensor:
        role = roles.get(name)
        return inputs[role] if role else function.with_outputs([name])(name, **inputs)[0]

    def evaluate_input(index: int) -> Tensor:
        return evaluate_tensor(get_input_name(index))

    def get_input_name(index: int) -> str:
        return str(node.input[index]) + ":0" * (":" not in node.input[index])

    def compute_input_log(index: int) -> Tensor:
        return _compute_node_log(function, get_input_name(index), inputs)

    match node.op:
        case "Exp":
            return evaluate_input(0)
        case "Sigmoid":
            return tf.math.log_sigmoid(evaluate_input(0))
        case "Identity":
            return compute_input_log(0)
        case "Reshape":
            return tf.reshape(compute_input_log(0), evaluate_input(1))
        case "Cast" if tf.as_dtype(node.attr["SrcT"].type).is_floating:
            return tf.cast(compute_input_log(0), node.attr["DstT"].type)
        case "Mul":
            return compute_input_log(0) + compute_input_log(1)
        case "RealDiv":
            return compute_input_log(0) - compute_input_log(1)
        case "Pow":
            return compute_input_log(0) * evaluate_input(1)
        case "Square":
            return 2 * compute_input_log(0)
        case "AddV2":
            first, second = compute_input_log(0), compute_input_log(1)
            return tf.maximum(first, second) + tf.math.softplus(-tf.abs(first - second))
        case "Prod":
            return tf.reduce_sum(compute_input_log(0), evaluate_input(1), node.attr["keep_dims"].b)
        case "Sum":
            return tf.reduce_logsumexp(
                compute_input_log(0), evaluate_input(1), node.attr["keep_dims"].b
            )
    return _compute_safe_log(tf.abs(evaluate_tensor(name)))


def _exponentiate_arguments(inputs: Tensors) -> Tensors:
    """Return the arguments of a user function, given those of its counterpart for log u."""
    limit, arguments = get_log_limit(inputs["x"].dtype.name), dict(inputs)
    # u is a divisor. u_y may underflow, since an integral would multiply a floor by a volume.
    arguments["u"] = tf.exp(tf.clip_by_value(inputs["u"], -limit, limit))
    if "u_y" in inputs:
        arguments["u_y"] = tf.exp(tf.minimum(inputs["u_y"], limit))
    for name in ("u", "u_y"):
        if (gradient := inputs.get(f"grad_{name}")) is not None:
            arguments[f"grad_{name}"] = arguments[name][:, None] * gradient
    return arguments


def _evaluate_per_unit(function: Traced, inputs: Tensors) -> Tensor:
    """Return `function` divided by u. `inputs` refer to log u."""
    limit = get_log_limit(inputs["x"].dtype.name)
    # The derivative of a quotient would square u, which underflows.
    inverse = tf.exp(-tf.clip_by_value(inputs["u"], -limit, limit))
    return function("value", **_exponentiate_arguments(inputs))[0] * inverse


def _evaluate_event(function: Traced, inputs: Tensors) -> Tensor:
    """Return log u before an event, or NaN if u is negative. `inputs` refer to log u."""
    limit, arguments = get_log_limit(inputs["x"].dtype.name), _exponentiate_arguments(inputs)
    # Beyond the limit, the event is taken to be proportional to u.
    excess = inputs["u"] - tf.clip_by_value(inputs["u"], -limit, limit)
    is_negative = function("value", **arguments)[0] < 0
    log_u = _compute_log(function, arguments) + excess
    return tf.where(is_negative, tf.constant(np.nan, log_u.dtype), log_u)


class LogEquation(Equation):
    """The Hopf-Cole transform of the equation `original`."""

    is_logarithm = True

    def __init__(self, original: Equation) -> None:
        vars(self).update(vars(original))
        self.has_exact_payoffs = False
        self.original, self.traces, self.call_counts = original, {}, Counter()
        self.binder = binder = replace(original.binder, bound=dict(original.binder.bound))
        self.g = binder.bound["g"] = build_log_g(original)
        log_u = np.resize(self.g.sample, len(binder.trial["x"]))
        binder.trial = binder.trial | {"u": log_u, "u_y": log_u[::-1]}
        problem = original.problem.replace(
            f=Prebound(self._transform_f()), integral=self._transform_integrals()
        )
        self.source = Source(binder, problem, self.box)
        self.events = list(map(self._transform_event, original.events))

    def _transform_f(self) -> BoundFunction:
        f = self.original.source.f

        def evaluate(inputs: Tensors) -> Tensor:
            exposure = self.diffusion.apply_sigma_transpose(
                inputs["t"], inputs["x"], inputs["grad_u"][:, : self.dim]
            )
            total = tf.reduce_sum(exposure**2, 1) / 2
            return total + _evaluate_per_unit(f.traced, inputs) if f else total

        functions = [bound for bound in self.binder.bound.values() if bound is not self.g]
        names = (*(name for bound in functions for name in bound.names), "grad_u")
        unknowns = ["u", "grad_u", *self.original.source.keys]
        form = find_coarsest_format([*functions, self.g])
        return self._trace(evaluate, ["x", "t", *unknowns], ["x", *unknowns], names, form)

    def _transform_integrals(self) -> Any:
        """Return the problem's `integral` with the integrands for log u."""
        integral, source = self.original.source.integral, self.original.source
        terms = [
            replace(term, h=Prebound(self._transform_integrand(bound_term.h)))
            for term, bound_term in zip(
                label_integrals(integral).values(), source.terms, strict=True
            )
        ]
        if source.keys:
            return dict(zip(source.keys, terms, strict=True))
        return terms[0] if isinstance(integral, NonLocal) else terms or None

    def _transform_integrand(self, h: BoundFunction) -> BoundFunction:
        """Return the integrand over u; one that f names is not divided, since f is."""

        def evaluate(inputs: Tensors) -> Tensor:
            if self.original.source.keys:
                return h.traced("value", **_exponentiate_arguments(inputs))[0]
            return _evaluate_per_unit(h.traced, inputs)

        added = ["u", *["u_y"] * ("grad_u_y" in h.names)]
        roles = list(dict.fromkeys([*h.traced.inputs, *added]))
        unknowns: list[str] = [role for role in ("u", "u_y", "grad_u") if role in roles]
        return self._trace(evaluate, roles, unknowns, (*h.names, *added), h.form)

    def _transform_event(self, event: DatedEvent) -> DatedEvent:
        if not (value := event.value):
            return event
        evaluate = partial(_evaluate_event, value.traced)
        names = (*value.names, "u")
        log_value = self._trace(evaluate, ["x", "t", "u"], ["x", "u"], names, value.form)
        bound = self.binder.bound
        bound.update({label: log_value for label, each in bound.items() if each is value})
        return replace(event, value=log_value)

    def _trace(
        self,
        function: Callable[[Tensors], Tensor],
        roles: list[str],
        derivatives: list[str],
        names: tuple[str, ...],
        form: ArgumentFormat,
    ) -> BoundFunction:
        """Trace the scalar `function` of `roles`, which depends on `names`."""
        specs = self.binder.make_specs(roles)
        traced = Traced.from_function(with_derivatives(function, derivatives), specs)
        trial = {role: self.binder.trial[role].astype(self.dtype) for role in roles}
        sample = traced("value", **trial)[0].numpy()
        return BoundFunction(traced, tuple(dict.fromkeys(names)), (), True, sample, form)
