"""Rewrite a system's functions that take `**components` as functions with named arguments."""

from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

import tensorflow as tf

from highdim_tf._core.names import resolve_name
from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Tensor, UserFunction
from highdim_tf._equation.arguments import get_arguments, match_arguments
from highdim_tf._problem.integrals import label_integrals
from highdim_tf._problem.problem import PIDEProblem


def expand_component_keywords(
    problem: PIDEProblem, own_name: str, names: Sequence[str]
) -> PIDEProblem:
    """Return the `problem` of component `own_name`, with `**` expanded in f, h and the obstacle."""

    def expand(function: Any) -> Any:
        if not (keywords := _list_keywords(function, names)):
            return function
        # Each argument costs a model evaluation per step, so unused components are left out.
        used = _find_used_keywords(function, keywords, problem.dim)
        default = own_name if own_name in keywords else keywords[0]
        return _name_keywords(function, keywords, used or [default])

    integral, obstacle = problem.integral, problem.obstacle
    terms = [term.replace(h=expand(term.h)) for term in label_integrals(integral).values()]
    if isinstance(integral, Mapping):
        integral = dict(zip(integral, terms, strict=True))
    elif terms:
        integral = terms if isinstance(integral, tuple) else terms[0]
    if others := _list_keywords(obstacle, [name for name in names if name != own_name]):
        obstacle = _name_keywords(obstacle, others, others)
    return problem.replace(f=expand(problem.f), integral=integral, obstacle=obstacle)


def _list_keywords(function: Any, names: Sequence[str]) -> list[str]:
    """Return those of `names` that the `**` argument of `function` receives, if it has one."""
    arguments = get_arguments(function) if function is not None else {}
    kinds = [each.kind for each in arguments.values()]
    # `**_` discards its arguments, and `(*args, **kwargs)` is a wrapper with an unknown signature.
    if (
        Parameter.VAR_KEYWORD not in kinds
        or [*arguments][-1].startswith("_")
        or kinds[0] is Parameter.VAR_POSITIONAL
    ):
        return []
    declared = {resolve_name(argument, names) for argument in [*arguments][:-1]}
    return [name for name in names if name not in declared]


def _name_keywords(function: UserFunction, keywords: list[str], used: list[str]) -> UserFunction:
    """Return `function` with the arguments `used` in place of its `**` argument.

    `function` still receives all `keywords`, in order. Those not `used` get a placeholder value.
    """

    def call_function(*ordered: Tensor, **named: Tensor) -> Any:
        components = {name: named.get(name, named[used[0]]) for name in keywords}
        declared = {name: value for name, value in named.items() if name not in components}
        return function(*ordered, **declared, **components)

    added = [Parameter(name, Parameter.KEYWORD_ONLY) for name in used]
    vars(call_function)["__signature__"] = Signature(
        [*get_arguments(function).values()][:-1] + added
    )
    return call_function


def _find_used_keywords(function: UserFunction, keywords: list[str], dim: int) -> list[str]:
    """Return the `keywords` that the graph of `function` reads, or all if it cannot be traced."""
    expanded = _name_keywords(function, keywords, keywords)
    names, call = match_arguments(
        "f", expanded, tuple(get_arguments(expanded)), (), positional=False
    )
    shapes: dict[str, list[int | None]] = {
        name: [None, dim] if name in ("x", "y") or name.startswith("grad_") else [None]
        for name in names
    }
    for dtype in (tf.float32, tf.float64):
        specs = {name: tf.TensorSpec([] if name == "t" else shapes[name], dtype) for name in names}
        try:
            traced = Traced.from_function(
                lambda inputs: {"value": tf.convert_to_tensor(call(inputs))}, specs, inline=True
            )
        except Exception:
            # `Binder.bind` tries more calling conventions, and reports the error if all fail.
            continue
        placeholders = dict(zip(names, traced.origin.inputs, strict=False))
        return [name for name in keywords if placeholders[name].consumers()]
    return keywords
