"""Rewrite a named integral with k entries as k scalar integrals, which is exact."""

from dataclasses import replace
from inspect import Parameter, Signature
from typing import Any

import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.arguments import find_named_roles, get_arguments, match_arguments
from highdim_tf._equation.binding import Binder, BoundFunction, SelfBinding
from highdim_tf._equation.derivatives import with_derivatives
from highdim_tf._equation.source import INTEGRAND_ROLES, get_integral_keys, match_entries
from highdim_tf._problem.problem import PIDEProblem

# Each entry adds its own draws and model evaluation to every kernel that is traced.
MAX_ENTRY_COUNT = 32


class IntegrandEntry(SelfBinding):
    """The entry `index` of the vector that `integrand` returns."""

    def __init__(self, integrand: BoundFunction, index: int) -> None:
        self.integrand, self.index = integrand, index

    def bind(self, binder: Binder, label: str, *_: Any, **options: Any) -> BoundFunction:
        h = self.integrand

        def evaluate(inputs: Tensors) -> Tensor:
            return h.traced("value", **inputs)[0][:, self.index] + tf.zeros_like(inputs["x"][:, 0])

        traced = Traced.from_function(
            with_derivatives(
                evaluate, [name for name in options["derivatives"] if name in h.names]
            ),
            binder.make_specs(list(h.traced.inputs)),
        )
        return replace(h, traced=traced, shape=(), per_point=True, sample=h.sample[..., self.index])


def split_vector_integrals(binder: Binder, problem: PIDEProblem) -> PIDEProblem:
    """Return an equivalent problem whose integrands are scalar."""
    terms, entry_keys = {}, {}
    for key in get_integral_keys(problem):
        terms[key] = term = problem.integral[key]
        if isinstance(term.h, SelfBinding):
            continue
        label = f"h of integral[{key!r}]"
        h = replace(binder, bound={}).bind(label, term.h, INTEGRAND_ROLES, match_entries)
        if h.shape == (1,):
            binder.column_roles.add(key)
        elif h.shape:
            if (count := h.shape[0]) > MAX_ENTRY_COUNT:
                raise ValueError(
                    f"{label} returns {count} entries, and the limit is {MAX_ENTRY_COUNT}. Move "
                    "any sum over them into h, which may name x and grad_u."
                )
            entry_keys[key] = [key, *(f"_{key}_{index}" for index in range(1, count))]
            for index, name in enumerate(entry_keys[key]):
                terms[name] = term.replace(h=IntegrandEntry(h, index))
    if not entry_keys:
        return problem
    f, mu = (_stack_arguments(each, entry_keys) for each in (problem.f, problem.mu))
    return problem.replace(integral=terms, f=f, mu=mu)


def _stack_arguments(function: Any, entry_keys: dict[str, list[str]]) -> Any:
    """Return `function` with one argument per entry in place of each key of `entry_keys`."""
    if not (keys := find_named_roles(function, list(entry_keys))):
        return function
    roles, call = match_arguments("f", function, (*keys, *get_arguments(function)), (), False)
    names = [name for role in roles for name in entry_keys.get(role, [role])]

    def call_stacked(**arguments: Tensor) -> Any:
        stacks = {key: tf.stack([arguments[name] for name in entry_keys[key]], -1) for key in keys}
        return call(arguments | stacks)

    parameters = [Parameter(name, Parameter.KEYWORD_ONLY) for name in names]
    vars(call_stacked)["__signature__"] = Signature(parameters)
    return call_stacked
