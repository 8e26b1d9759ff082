"""The public description of coupled equations, and its validation."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from highdim_tf._core import checks
from highdim_tf._core.names import normalize_name
from highdim_tf._problem.problem import RESERVED_NAMES, PIDEProblem, check_name


class PIDESystem:
    """Equations for several unknowns over the same x and t.

    f and h may name any component (`prey`) and its gradient (`grad_prey`), and h also its value at
    y (`prey_y`). `u` is the component's own. An obstacle may name the other components.
    A `**components` argument receives the value at x of every component that the function may
    name and does not.

    Args:
        components: For each name, a dict of `PIDEProblem` arguments.
        **shared: `PIDEProblem` arguments for all components. A dict overrides them.

    Attributes:
        problems: Each component's own `PIDEProblem`, by name.
    """

    problems: Mapping[str, PIDEProblem]

    def __init__(self, components: Mapping[str, Mapping[str, Any]], **shared: Any) -> None:
        if not (isinstance(components, Mapping) and components):
            raise TypeError(
                'components must be a dict such as {"prey": dict(g=..., f=...), "predator": '
                f"dict(...)}}, got {checks.format_value(components)}."
            )
        _check_arguments("PIDESystem", shared)
        problems = {
            name: _build_problem(name, overrides, shared) for name, overrides in components.items()
        }
        _check_names(problems)
        dims = {name: problem.dim for name, problem in problems.items()}
        if len(set(dims.values())) > 1:
            raise ValueError(f"The components must have the same dimension, got {dims}.")
        overrides = {name: frozenset(arguments) for name, arguments in components.items()}
        vars(self).update(problems=MappingProxyType(problems), _own=overrides)

    @property
    def dim(self) -> int:
        """The number of coordinates of x."""
        return next(iter(self.problems.values())).dim

    def replace(self, **changes: Any) -> PIDESystem:
        """Return a copy with `changes` applied to the shared arguments."""
        _check_arguments("PIDESystem", changes)
        overrides: dict[str, frozenset[str]] = vars(self)["_own"]
        components = {
            name: _get_arguments(problem)
            | {k: v for k, v in changes.items() if k not in overrides[name]}
            for name, problem in self.problems.items()
        }
        return _restored(components, overrides)

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        components = {name: _get_arguments(problem) for name, problem in self.problems.items()}
        return partial(_restored, components, vars(self)["_own"]), ()

    def __repr__(self) -> str:
        return f"PIDESystem({dict(self.problems)})"


def get_argument_names(component: str) -> tuple[str, str, str]:
    """Return the argument names for the value, gradient and value at y of `component`."""
    return component, f"grad_{component}", f"{component}_y"


def _restored(components: dict[str, Any], own: dict[str, frozenset[str]]) -> PIDESystem:
    """Rebuild a system, where `own` lists the arguments that each component overrides."""
    system = PIDESystem(components)
    vars(system)["_own"] = own
    return system


def _get_arguments(problem: PIDEProblem) -> dict[str, Any]:
    return {k: dict(v) if isinstance(v, Mapping) else v for k, v in vars(problem).items()}


def _check_arguments(owner: str, arguments: Mapping[str, Any]) -> None:
    known = [field.name for field in dataclasses.fields(PIDEProblem)]
    if unknown := [name for name in arguments if name not in known]:
        raise TypeError(
            f"{owner} has the unknown argument {unknown[0]!r}. It may have {', '.join(known)}."
        )


def _build_problem(name: Any, own: Any, shared: dict[str, Any]) -> PIDEProblem:
    check_name("components", name, RESERVED_NAMES)
    if not isinstance(own, Mapping):
        raise TypeError(
            f"The component {name!r} must be a dict of PIDEProblem arguments, "
            f"got {checks.format_value(own)}."
        )
    _check_arguments(f"The component {name!r}", own)
    arguments = {"g": None, **shared, **own}
    if arguments.get("mean_field") is not None:
        raise ValueError("A PIDESystem cannot have a mean_field; use a PIDEProblem.")
    if arguments.get("obstacle") is None and "exercise_times" not in own:
        # Shared exercise_times apply only to the components with an obstacle.
        arguments["exercise_times"] = None
    try:
        return PIDEProblem(**arguments)
    except (ValueError, TypeError) as error:
        raise type(error)(f"In the component {name!r}: {error}") from None


def _check_names(problems: dict[str, PIDEProblem]) -> None:
    """Raise `ValueError` if a component's argument names collide with any other name."""
    reserved_names = set(RESERVED_NAMES)
    for problem in problems.values():
        reserved_names |= {*(problem.parameters or ())}
        reserved_names |= {*problem.integral} if isinstance(problem.integral, Mapping) else set()
    name_counts = Counter({normalize_name(name) for name in reserved_names})
    name_counts.update(
        normalize_name(each) for name in problems for each in get_argument_names(name)
    )
    for name in problems:
        for argument in (
            each for each in get_argument_names(name) if name_counts[normalize_name(each)] > 1
        ):
            raise ValueError(
                f"components: {name!r} needs the argument name {argument!r}, which another "
                "component, a parameter or an integral has too; rename one of them."
            )
