"""Functions that differ between the components of a system.

The last coordinate of the state is the component index. A function takes other components through
numbered slots, and `Coupling.partners` maps each slot to a component.
"""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array, Tensor, Tensors, UserFunction
from highdim_tf._equation.arguments import match_arguments
from highdim_tf._equation.binding import (
    Binder,
    BoundFunction,
    SelfBinding,
    ShapeRule,
    find_coarsest_format,
)
from highdim_tf._equation.source import TRIAL_INTEGRAL
from highdim_tf._problem.problem import COMPONENT as COMPONENT

# The obstacle of a component that has none. Its square must not overflow.
NO_OBSTACLE = -1e18
# The quantities of another component that a function may take, in the order of `get_slot_roles`.
VALUE, GRADIENT, AT_Y = range(3)


def get_slot_roles(slot: int) -> tuple[str, str, str]:
    """Return the input names for the value, gradient and value at y of the component in `slot`."""
    return f"_other{slot}", f"_grad_other{slot}", f"_other{slot}_y"


def get_component_index(state: Tensor, count: int) -> Tensor:
    """Return each row's component index, clipped to `[0, count)`."""
    return tf.clip_by_value(tf.cast(tf.round(state[:, -1]), tf.int32), 0, count - 1)


def with_component(state: Tensor, index: Tensor) -> Tensor:
    """Return `state` with its component coordinate set to `index`."""
    return tf.concat([state[:, :-1], tf.expand_dims(tf.cast(index, state.dtype), 1)], 1)


@dataclass(frozen=True)
class Coupling:
    """The other components that each component's functions take."""

    # Component indices, `[component, slot]`. An unused slot refers to the component itself.
    partners: Array
    # The roles that some function takes.
    roles: frozenset[str]

    def to_partner_state(self, x: Tensor, slot: int) -> Tensor:
        """Return the states `x` with each row's component replaced by its partner in `slot`."""
        own = get_component_index(x, len(self.partners))
        return with_component(x, tf.gather(self.partners[:, slot], own))

    def find_dependencies(self, index: int) -> list[int]:
        """Return the component `index`, followed by those that it takes, directly or not."""
        indices = [index]
        for each in indices:
            indices += sorted({*self.partners[each].tolist()} - {*indices})
        return indices

    def get_slots(self, kind: int) -> list[int]:
        """Return the slots whose `kind` (`VALUE`, `GRADIENT` or `AT_Y`) some function takes."""
        return [k for k in range(self.partners.shape[1]) if get_slot_roles(k)[kind] in self.roles]


@dataclass(frozen=True, eq=False)
class CoupledFunction(Traced):
    """A traced function with defaults for the other components, for use before a model exists.

    With a `coupling`, the default is their `g`. An obstacle has no coupling, and gets
    `NO_OBSTACLE`, so that switching is never optimal.
    """

    roles: Sequence[str] = ()
    coupling: Coupling | None = None
    g: Any = None

    def __call__(self, *requested: str, **inputs: Tensor) -> list[Tensor]:
        missing = [role for role in self.roles if role in self.inputs and role not in inputs]
        return super().__call__(
            *requested, **inputs, **{r: self._get_default_input(r, inputs) for r in missing}
        )

    def _get_default_input(self, role: str, inputs: Tensors) -> Tensor:
        if not self.coupling:
            return tf.zeros_like(inputs["x"][:, 0]) + NO_OBSTACLE
        slot = next(k for k in itertools.count() if role in get_slot_roles(k))
        kind = get_slot_roles(slot).index(role)
        x = self.coupling.to_partner_state(
            tf.convert_to_tensor(inputs["y" if kind == AT_Y else "x"]), slot
        )
        if kind == GRADIENT:
            return self.g("d_x", x=x)[0]
        (g,) = self.g("value", x=x)
        # A component whose g is 0 would mask the terms that it multiplies.
        return tf.where(g == 0, tf.constant(TRIAL_INTEGRAL, g.dtype), g)


class PerComponent(SelfBinding):
    """One function or constant per component name. `roles` are their additional arguments."""

    def __init__(
        self,
        functions: Mapping[str, Any],
        coupling: Coupling | None = None,
        roles: Sequence[str] = (),
    ) -> None:
        self.functions, self.coupling, self.roles = functions, coupling, roles

    def bind(
        self, binder: Binder, label: str, allowed: Sequence[str], rule: ShapeRule, **options: Any
    ) -> BoundFunction:
        for role in self.roles:
            binder.trial[role] = binder.trial["grad_u" if role.startswith("_grad") else "u"]
        options["derivatives"] = (*options["derivatives"], *self.roles)
        component_binder, bound_by_id = replace(binder, bound={}), {}
        for name, function in self.functions.items():
            if id(function) not in bound_by_id:
                user_function = (
                    function if callable(function) else lambda constant=function: constant
                )
                arguments = (*allowed, *self.roles), rule
                bound_by_id[id(function)] = component_binder.bind(
                    f"{label} of {name!r}", user_function, *arguments, **options
                )
        bound = _merge_functions(
            binder, [bound_by_id[id(each)] for each in self.functions.values()], options
        )
        if not self.roles:
            return bound
        fields: Any = {
            "roles": self.roles,
            "coupling": self.coupling,
            "g": binder.bound["g"].traced,
        }
        traced = bound.traced
        coupled = CoupledFunction(
            traced.graph,
            traced.inputs,
            traced.outputs,
            traced.origin,
            watched_variable=traced.watched_variable,
            **fields,
        )
        # The training region depends on whether any component is evaluated at y.
        at_y = ("u_y",) * any(name.endswith("_y") for name in {*bound.names} & {*self.roles})
        return replace(bound, traced=coupled, names=(*bound.names, *at_y))


def adapt_to_roles(
    label: str,
    function: UserFunction,
    roles: Mapping[str, str],
    parameters: Sequence[str],
    dim: int,
    added: Sequence[str] = (),
) -> UserFunction:
    """Return `function` with its arguments renamed by `roles`, plus the sum of inputs `added`."""
    names, call = match_arguments(label, function, tuple(roles), parameters, positional=False)
    argument_roles = {name: roles.get(name, name) for name in names}

    def call_by_role(**inputs: Tensor) -> Any:
        result = call(
            {name: _drop_parameters(role, inputs, dim) for name, role in argument_roles.items()}
        )
        if added:
            result = tf.cast(tf.reshape(result, [-1]), inputs[added[0]].dtype)
        return sum((inputs[role] for role in added), result) if added else result

    kind = inspect.Parameter.KEYWORD_ONLY
    arguments = [
        inspect.Parameter(role, kind) for role in dict.fromkeys([*argument_roles.values(), *added])
    ]
    vars(call_by_role)["__signature__"] = inspect.Signature(arguments)
    return call_by_role


def _drop_parameters(role: str, given: Tensors, dim: int) -> Tensor:
    """Return the input `role`, without the parameter coordinates if it is a gradient."""
    return given[role][:, :dim] if role.startswith("_grad") else given[role]


def _merge_functions(
    binder: Binder, bounds: list[BoundFunction], options: dict[str, Any]
) -> BoundFunction:
    """Merge `bounds` into one function that selects by component. Missing derivatives are 0."""
    distinct = list({bound.traced.fingerprint: bound for bound in bounds}.values())
    names = (*dict.fromkeys(name for bound in bounds for name in bound.names), COMPONENT)
    # The defaults of `CoupledFunction` need the gradient of g, even if it is 0.
    outputs = [*dict.fromkeys(name for bound in bounds for name in bound.traced.outputs)]
    outputs += ["d_x"] * (
        options["positional"] and "d_x" not in outputs and "x" in options["derivatives"]
    )
    is_matrix = any(len(bound.shape) == 2 for bound in bounds)
    shapes = [b.shape if len(b.shape) == 2 or not is_matrix else (binder.dim,) * 2 for b in bounds]
    shape = max(shapes)

    def select(inputs: Tensors) -> Tensors:
        index = get_component_index(inputs["x"], len(bounds))
        results: Tensors = {}
        for bound in distinct:
            output_names = bound.traced.outputs
            component_outputs = dict(
                zip(output_names, bound.traced(*output_names, **inputs), strict=True)
            )
            if is_matrix:
                component_outputs["value"] = _as_matrix(component_outputs["value"], shape)
            members = [each.traced.fingerprint == bound.traced.fingerprint for each in bounds]
            is_selected = tf.gather(members, index)
            for name in outputs:
                value = (
                    component_outputs[name]
                    if name in component_outputs
                    else tf.zeros_like(inputs[name[2:]])
                )
                if name in results:
                    mask = tf.reshape(is_selected, [-1, *[1] * (value.shape.rank - 1)])
                    value = tf.where(mask, value, results[name])
                results[name] = value
        return results

    roles = dict.fromkeys(role for bound in bounds for role in bound.traced.inputs)
    traced = Traced.from_function(select, binder.make_specs(list(roles)))
    per_point = len(distinct) > 1 or distinct[0].per_point
    trial = {role: binder.trial[role].astype(binder.dtype) for role in roles}
    sample = np.asarray(traced("value", **trial)[0])
    return BoundFunction(traced, names, shape, per_point, sample, find_coarsest_format(bounds))


def _as_matrix(sigma: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Convert a diagonal `sigma` to a matrix, and pad its columns with zeros to `shape`."""
    if sigma.shape.rank == 2:
        sigma = tf.expand_dims(sigma, 2) * tf.eye(shape[0], dtype=sigma.dtype)
    return tf.pad(sigma, [[0, 0], [0, 0], [0, shape[1] - sigma.shape[2]]])
