"""Policy evaluation for a control that enters sigma: the equation for the value of one policy.

Pointwise optimisation would need the Hessian of u at every step of every path, so the policy is
improved between solves instead.
"""

from dataclasses import replace
from functools import cached_property

import tensorflow as tf

from highdim_tf._core.traced import Traced, compute_digest
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.binding import Binder, BoundFunction
from highdim_tf._equation.derivatives import with_derivatives
from highdim_tf._equation.minimisers import SearchMinimiser
from highdim_tf._equation.objective import ControlObjective, Prebound
from highdim_tf._problem.problem import PIDEProblem

# The initial control is this fraction of its scale inside its bounds, where f may be singular.
BOUND_MARGIN = 0.05


class Feedback(ControlObjective):
    """A fixed `policy`, a function of t and x, and the `problem` with it as the control."""

    def __init__(self, binder: Binder, problem: PIDEProblem, policy: Traced | None) -> None:
        super().__init__(binder, problem)
        inset = BOUND_MARGIN * self.bounds.scale
        self.default_control = self.bounds.nearest_to_zero.clip(
            self.bounds.low + inset, self.bounds.high - inset
        )
        self.policy = (
            policy
            if policy and self._is_compatible(policy)
            else self.make_constant_policy(self.default_control)
        )
        unknowns = {"mu": (), "sigma": (), "f": ("x", "u", "grad_u", *self.keys)}
        closed_loop = {
            name: Prebound(self._substitute_policy(bound, unknowns[name]))
            for name, bound in zip(unknowns, (self.mu, self.sigma, self.f), strict=True)
            if bound and "control" in bound.names
        }
        self.problem = problem.replace(control=None, **closed_loop)

    @property
    def fingerprint(self) -> str:
        return compute_digest(self.objective.fingerprint, self.bounds.low, self.bounds.high)

    def make_constant_policy(self, control: Array) -> Traced:
        """Return the policy that always selects `control`."""
        return Traced.from_function(
            lambda inputs: {"control": self._make_zero_control(inputs) + control},
            self.binder.make_specs(["x"]),
        )

    def stop_policy_gradient(self, policy: Traced) -> Traced:
        """Return `policy` with a stopped gradient, which at the optimum would only add variance."""

        def control(inputs: Tensors) -> Tensors:
            return {"control": tf.stop_gradient(policy("control", **inputs)[0])}

        return Traced.from_function(control, self.binder.make_specs(list(policy.inputs)))

    @cached_property
    def optimal_control(self) -> Traced:
        """The graph of the optimal `control`, which is infinite if the objective is unbounded.

        Its input `control` is the incumbent, which a numerical search also uses as a start.
        """
        minimiser = self.minimiser

        def search(inputs: Tensors) -> Tensors:
            objective = self._bind_inputs(inputs)
            global_optimum = minimiser(objective, self._make_zero_control(inputs))
            if not isinstance(minimiser, SearchMinimiser):
                return {"control": global_optimum}
            local_optimum = minimiser.descend(objective, inputs["control"])
            is_unbounded = tf.reduce_any(tf.math.is_inf(global_optimum), 1)
            is_lower = is_unbounded | (objective(global_optimum)[0] < objective(local_optimum)[0])
            return {"control": tf.where(tf.expand_dims(is_lower, 1), global_optimum, local_optimum)}

        return Traced.from_function(
            search, self.make_specs(with_integrals=False) | self.binder.make_specs(["control"])
        )

    def _is_compatible(self, policy: Traced) -> bool:
        """Return whether `policy` has the inputs and the control size of this problem."""
        x = self.binder.trial["x"].astype(self.binder.dtype)
        if policy.inputs.keys() - {"t", "x"}:
            return False
        try:
            (control,) = policy("control", t=self.binder.trial["t"], x=x)
        except ValueError, tf.errors.InvalidArgumentError:
            return False
        return bool(control.shape[1] == len(self.default_control))

    def _substitute_policy(self, bound: BoundFunction, unknowns: tuple[str, ...]) -> BoundFunction:
        """Return `bound` with the policy as its control, and with derivatives in `unknowns`."""

        def value(inputs: Tensors) -> Tensor:
            (control,) = self.policy("control", **inputs)
            return bound.traced("value", **inputs, control=control)[0]

        roles = [r for r in (*bound.traced.inputs, *self.policy.inputs) if r != "control"]
        derivative_roles = [name for name in unknowns if name in roles]
        traced = Traced.from_function(
            with_derivatives(value, derivative_roles), self.binder.make_specs(roles)
        )
        # The policy's t is omitted: it has no discontinuities or periods for the time scan to find.
        names = tuple(dict.fromkeys(["x", *(name for name in bound.names if name != "control")]))
        return replace(bound, traced=traced, names=names, per_point=True)
