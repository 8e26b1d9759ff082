"""Rewrite a drift that depends on the solution as the term mu . grad u of f, which is exact."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation import binding
from highdim_tf._equation.arguments import find_named_roles
from highdim_tf._equation.binding import Binder, BoundFunction, SelfBinding
from highdim_tf._equation.derivatives import with_derivatives
from highdim_tf._equation.source import get_integral_keys
from highdim_tf._problem.problem import PIDEProblem


class SourceWithDrift(SelfBinding):
    """f + mu . grad u, where mu may name whatever f may."""

    def __init__(self, f: Any, mu: Any) -> None:
        self.f, self.mu = f, mu

    def bind(
        self, binder: Binder, label: str, allowed: Sequence[str], *_: Any, **options: Any
    ) -> BoundFunction:
        mu = binder.bind("mu", self.mu, allowed, binding.match_vector)
        terms = [mu] if self.f is None else [mu, binder.bind(label, self.f, allowed)]

        def evaluate(inputs: Tensors) -> Tensor:
            drift, *source = (term.traced("value", **inputs)[0] for term in terms)
            return sum(source, tf.reduce_sum(drift * inputs["grad_u"][:, : binder.dim], 1))

        names = tuple(dict.fromkeys(["grad_u", *(name for term in terms for name in term.names)]))
        roles = {"x" if name in binder.parameters else name for name in names}
        traced = Traced.from_function(
            with_derivatives(evaluate, [name for name in options["derivatives"] if name in roles]),
            binder.make_specs(sorted(roles | {"x"})),
        )
        form = binding.find_coarsest_format(terms)
        return replace(terms[-1], traced=traced, names=names, shape=(), per_point=True, form=form)


def has_nonlinear_drift(problem: PIDEProblem) -> bool:
    """Return whether `mu` names u, grad_u or a key of a dict of integrals."""
    return bool(find_named_roles(problem.mu, ("u", "grad_u", *get_integral_keys(problem))))


def move_drift_to_source(problem: PIDEProblem) -> PIDEProblem:
    """Return an equivalent problem whose `mu` does not depend on the solution."""
    if not has_nonlinear_drift(problem):
        return problem
    return problem.replace(mu=None, f=SourceWithDrift(problem.f, problem.mu))
