"""Equations whose coefficients name a field: what a fixed point has to find.

It consists of the interactions of a `MeanField`, or, if sigma depends on the solution, of u in
sigma and the named integrals.

A frozen field is a graph from t and x to one output per name, `[row or 1]` or `[row or 1, k]`.
Substituting it gives an ordinary equation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors, UserFunction
from highdim_tf._core.watched_variable import WatchedVariable
from highdim_tf._equation.arguments import find_named_roles
from highdim_tf._equation.binding import STATE_ROLES, ArgumentFormat, Binder, BoundFunction
from highdim_tf._equation.derivatives import with_derivatives
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.source import get_integral_keys
from highdim_tf._problem.problem import PIDEProblem

# The field of a quasilinear equation. Only sigma reads it; every other function gets the unknown.
SIGMA_FIELD = "_u"


def get_field_names(problem: Any) -> tuple[str, ...]:
    """Return the names of the field of `problem`, which are empty if it needs no fixed point."""
    if not isinstance(problem, PIDEProblem):
        return ()
    if problem.mean_field:
        return tuple(problem.mean_field.interactions)
    keys = get_integral_keys(problem)
    roles = find_named_roles(problem.sigma, ("u", *keys))
    return (*[SIGMA_FIELD] * ("u" in roles), *keys) if roles else ()


@dataclass
class FieldBinder(Binder):
    """Binds functions of a state that consists of x and the values of the field."""

    # The index or slice of each name in the state.
    columns: dict[str, int | slice] = field(default_factory=dict)

    @classmethod
    def from_samples(cls, binder: Binder, samples: Arrays) -> Self:
        """Widen the state of `binder` by `samples`, the field's values at its trial points."""
        columns: dict[str, int | slice] = {}
        state = binder.trial["x"]
        for name, values in samples.items():
            first = state.shape[1]
            state = np.c_[state, np.broadcast_to(values, (len(state), *values.shape[1:]))]
            columns[name] = slice(first, state.shape[1]) if values.ndim == 2 else first
        extra = state[:, binder.dim :]
        trial = binder.trial | {role: np.c_[binder.trial[role], extra] for role in STATE_ROLES}
        return cls(binder.dim, tuple(columns), binder.dtype, binder.clock, trial, columns=columns)

    def bind(self, label: str, *arguments: Any, **options: Any) -> BoundFunction:
        if label == "sigma" and SIGMA_FIELD in self.columns:
            columns = {"u" if name == SIGMA_FIELD else name: c for name, c in self.columns.items()}
            binder = replace(self, parameters=tuple(columns), columns=columns)
            return binder.bind(label, *arguments, **options)
        return super().bind(label, *arguments, **options)

    def _build_argument(self, name: str, inputs: Tensors, form: ArgumentFormat) -> Tensor:
        if name not in self.columns:
            return super()._build_argument(name, inputs, form)
        value = tf.cast(inputs["x"][:, self.columns[name]], form.dtype)
        return value[:, None] if form.column and value.shape.rank == 1 else value


def append_field(frozen: Traced, names: Sequence[str], t: Tensor, x: Tensor) -> Tensor:
    """Return `x` followed by the columns of the outputs `names` of `frozen`."""
    zeros = tf.zeros_like(x[:, :1])
    outputs = frozen(*names, t=t, x=x)
    columns = [zeros + (each[:, None] if each.shape.rank == 1 else each) for each in outputs]
    return tf.concat([x, *columns], 1)


@dataclass(kw_only=True)
class FreezingBinder(Binder):
    """Substitutes the field `frozen` into functions. g gets its value at `end_time`."""

    frozen: Traced
    end_time: Array

    def bind(
        self, label: str, function: UserFunction, allowed: Sequence[str], *rule: Any, **options: Any
    ) -> BoundFunction:
        names = find_named_roles(function, sorted(self.frozen.outputs))
        names += [SIGMA_FIELD] * (label == "sigma" and SIGMA_FIELD in self.frozen.outputs)
        if not names:
            return super().bind(label, function, allowed, *rule, **options)
        derivatives, has_time = options.pop("derivatives", ()), "t" in allowed
        t = self.trial["t"].astype(self.dtype) if has_time else self.end_time
        values = self.frozen(*names, t=t, x=self.trial["x"].astype(self.dtype))
        binder = FieldBinder.from_samples(
            self, dict(zip(names, map(np.asarray, values), strict=True))
        )
        wide = binder.bind(label, function, allowed, *rule, **options)

        def evaluate(inputs: Tensors) -> Tensor:
            t = inputs["t"] if has_time else tf.constant(self.end_time)
            state = append_field(self.frozen, names, t, inputs["x"])
            arguments = inputs | {"x": state}
            if "grad_u" in inputs:
                arguments["grad_u"] = tf.pad(
                    inputs["grad_u"], [[0, 0], [0, state.shape[1] - self.dim]]
                )
            return wide.traced("value", **arguments)[0]

        roles = [name for name in wide.names if name not in {*names, *["u"] * (label == "sigma")}]
        roles += ["t"] * has_time + ["x"] * any(len(each) > 1 for each in values)
        traced = Traced.from_function(
            with_derivatives(evaluate, [name for name in derivatives if name in roles]),
            self.make_specs(["x", *roles]),
        )
        self.bound[label] = replace(wide, traced=traced, names=tuple(dict.fromkeys(roles)))
        return self.bound[label]


class FrozenEquation(Equation):
    """The equation of `problem` with the field `frozen`.

    If `population_starts` are given, half of the training paths start from those points.
    """

    def __init__(
        self,
        problem: PIDEProblem,
        dtype: str,
        frozen: Traced,
        population_starts: Array | None = None,
    ) -> None:
        self.frozen, self.population_starts = frozen, population_starts
        super().__init__(problem.replace(integral=None), dtype)

    def sample_pilot_starts(self, count: int, rng: np.random.Generator) -> Array:
        starts = self.sample_starts(count, rng)
        if self.population_starts is not None:
            starts[1::2] = rng.choice(self.population_starts, count // 2)
        return starts

    def _create_binder(self, watched_variable: WatchedVariable | None) -> Binder:
        plain = super()._create_binder(watched_variable)
        return FreezingBinder(
            **vars(plain), frozen=self.frozen, end_time=self.to_time(self.horizon)
        )
