"""Match the arguments of a user function to their roles, such as t, x and u."""

from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, signature
from typing import Any

import keras

from highdim_tf._core.names import resolve_name
from highdim_tf._core.types import Tensors, UserFunction
from highdim_tf._problem.problem import COMPONENT


def get_arguments(function: UserFunction) -> Mapping[str, Parameter]:
    """Return the parameters of `function`, or of the `call` method of a Keras layer.

    Annotations are not evaluated, since they may use names that only a type checker imports.
    """
    if isinstance(function, keras.Layer):
        function = function.call
    return signature(function, annotation_format=Format.FORWARDREF).parameters


def find_named_roles(function: Any, roles: Sequence[str]) -> list[str]:
    """Return those of `roles` that `function`, which may be a constant, takes without a default."""
    if not callable(function):
        return []
    required = [each for each in get_arguments(function).values() if each.default is each.empty]
    names = {
        resolve_name(each.name, roles) for each in required if each.kind is not each.VAR_KEYWORD
    }
    return [role for role in roles if role in names]


def match_arguments(
    label: str,
    function: UserFunction,
    allowed: Sequence[str],
    parameters: Sequence[str],
    positional: bool,
) -> tuple[tuple[str, ...], Callable[[Tensors], Any]]:
    """Return the roles that `function` takes, and a callable on tensors keyed by role.

    It may take the roles `allowed` and the problem's `parameters`. With `positional`, arguments of
    other names take the remaining roles in order. `label` names it in error messages.
    """
    arguments = [
        argument
        for argument in get_arguments(function).values()
        if argument.default is argument.empty and argument.kind is not argument.VAR_KEYWORD
    ]
    is_variadic = any(argument.kind is argument.VAR_POSITIONAL for argument in arguments)
    arguments = [each for each in arguments if each.kind is not each.VAR_POSITIONAL]
    known_roles = (*allowed, *parameters)
    roles = {argument.name: resolve_name(argument.name, known_roles) for argument in arguments}
    non_parameters = [name for name, role in roles.items() if role not in parameters]
    if positional and is_variadic and not arguments:
        return tuple(allowed), lambda inputs: function(*(inputs[name] for name in allowed))
    if positional and len(non_parameters) == len(allowed) and not {*non_parameters} & {"t", "u"}:
        remaining_roles = [role for role in allowed if role not in non_parameters]
        roles.update(
            zip(
                [name for name in non_parameters if name not in allowed],
                remaining_roles,
                strict=True,
            )
        )
    unknown = [name for name, role in roles.items() if role not in known_roles]
    if unknown or (is_variadic and not arguments):
        public_names = [name for name in known_roles if name != COMPONENT]
        raise ValueError(
            f"{label} has the unknown argument {(unknown or ['*args'])[0]!r}. It may name "
            f"{', '.join(public_names) or 'only parameters of the problem'}; give any other "
            "argument a default value."
            + " The z of a BSDE is sigma^T grad_u."
            * ("z" in unknown and "grad_u" in allowed)
        )

    # A Keras layer converts and checks only those inputs that are passed by position.
    is_layer = isinstance(function, keras.Layer)
    last_kind = Parameter.POSITIONAL_OR_KEYWORD if is_layer else Parameter.POSITIONAL_ONLY

    def call(inputs: Tensors) -> Any:
        ordered = [inputs[roles[a.name]] for a in arguments if a.kind <= last_kind]
        named = {a.name: inputs[roles[a.name]] for a in arguments[len(ordered) :]}
        return function(*ordered, **named)

    return tuple(roles.values()), call
