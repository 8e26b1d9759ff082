"""The objective that a control minimises at each point, and the selection of its minimiser."""

from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation import binding
from highdim_tf._equation.arguments import get_arguments
from highdim_tf._equation.binding import Binder, BoundFunction, SelfBinding
from highdim_tf._equation.dependence import depends_on, has_constant_curvature
from highdim_tf._equation.derivatives import with_derivatives
from highdim_tf._equation.minimisers import (
    Bounds,
    Objective,
    QuadraticMinimiser,
    SearchMinimiser,
    is_diagonal,
)
from highdim_tf._equation.source import TRIAL_INTEGRAL, get_integral_keys
from highdim_tf._problem.problem import PIDEProblem

UNBOUNDED_MESSAGE = (
    "The Hamiltonian is unbounded: the right-hand side has no {} over the control. Give Control "
    "finite ends, charge for a large control in f, or check the setting of maximize."
)
# The input for the Hessian of u, or its diagonal if sigma is diagonal. It is not an identifier, so
# no user argument can collide with it.
HESSIAN = "Hess u"
# The difference step for the gradient of a quadratic, as a multiple of that gradient's magnitude.
CURVATURE_STEP = 1024
# A relative change of a gradient below this multiple of machine epsilon counts as zero.
GRADIENT_ROUNDING_ERRORS = 32


class ControlObjective:
    """f, plus each of mu . grad u and tr(sigma sigma^T Hess u) / 2 that depends on the control."""

    def __init__(self, binder: Binder, problem: PIDEProblem) -> None:
        assert problem.control
        control, self.binder, self.keys = problem.control, binder, get_integral_keys(problem)
        ends = (np.broadcast_to(end, control.size) for end in (control.low, control.high))
        self.bounds = Bounds(*(end.astype(binder.dtype) for end in ends))
        self.sign = -1 if control.maximize else 1
        self.unbounded_message = UNBOUNDED_MESSAGE.format(
            "maximum" if control.maximize else "minimum"
        )
        self._bind(problem)

    def make_specs(self, with_integrals: bool = True) -> dict[str, tf.TensorSpec]:
        """Return the input specs of `objective`, except for the control."""
        excluded = {"control", *self.binder.parameters, *(() if with_integrals else self.keys)}
        return self.binder.make_specs([name for name in ("x", *self.names) if name not in excluded])

    @cached_property
    def objective(self) -> Traced:
        """The graph of `value`, negated for maximisation, and of its gradient `d_control`."""
        objective = Traced.from_function(
            with_derivatives(lambda inputs: self.sign * self._sum_terms(inputs), ["control"]),
            self.make_specs() | self.binder.make_specs(["control"]),
        )
        if depends_on(objective, "d_control", self.keys):
            raise ValueError(
                "In f, the best control depends on an integral, which is not supported: the "
                "policy could not be evaluated without sampling it. Keep them in separate terms."
            )
        return objective

    def _bind(self, problem: PIDEProblem) -> None:
        binder, rng = self.binder, np.random.default_rng(0)
        self.mu = self.sigma = self.f = None
        row_count, roles = len(binder.trial["x"]), ("t", "x", "control")
        uniform_samples = rng.uniform(0.05, 0.95, (row_count, len(self.bounds.low)))
        binder.trial["control"] = self.bounds.interpolate(uniform_samples)
        binder.trial.update({key: np.full(row_count, TRIAL_INTEGRAL) for key in self.keys})
        if takes_control(problem.mu):
            self.mu = binder.bind("mu", problem.mu, roles, binding.match_vector)
        if takes_control(problem.sigma):
            self.sigma = binder.bind("sigma", problem.sigma, roles, binding.match_diffusion)
            binder.trial[HESSIAN] = rng.normal(
                size=(row_count, *[binder.dim] * len(self.sigma.shape))
            )
        if problem.f is not None:
            self.f = binder.bind("f", problem.f, ("t", "x", "u", "grad_u", "control", *self.keys))
        self.functions = [bound for bound in (self.mu, self.sigma, self.f) if bound]
        names = [name for bound in self.functions for name in bound.names]
        names += ["grad_u"] * bool(self.mu) + [HESSIAN] * bool(self.sigma)
        self.names = tuple(dict.fromkeys(names))
        if "control" not in names:
            raise ValueError(
                "control is given, but none of mu, sigma and f names it as an argument without a "
                "default; use it or remove it."
            )

    def _sum_terms(self, inputs: Tensors, base_drift: Tensor | None = None) -> Tensor:
        """Return the objective, with `base_drift`, the drift of the paths, subtracted from mu."""
        total = self.f.traced("value", **inputs)[0] if self.f else 0
        if self.mu:
            (drift,) = self.mu.traced("value", **inputs)
            if base_drift is not None:
                drift -= base_drift
            total += tf.reduce_sum(drift * inputs["grad_u"][:, : self.binder.dim], 1)
        if self.sigma:
            (sigma,), hessian = self.sigma.traced("value", **inputs), inputs[HESSIAN]
            is_full = len(self.sigma.shape) == 2
            hessian_times_sigma = hessian @ sigma if is_full else hessian * sigma
            total += tf.reduce_sum(hessian_times_sigma * sigma, [1, 2] if is_full else 1) / 2
        return total

    def _make_zero_control(self, inputs: Tensors) -> Tensor:
        shape = tf.stack([tf.shape(inputs["x"])[0], len(self.bounds.low)])
        return tf.zeros(shape, self.binder.dtype)

    @cached_property
    def minimiser(self) -> QuadraticMinimiser | SearchMinimiser:
        """The closed form if it applies to the objective, and otherwise a numerical search."""
        bounds, size = self.bounds, len(self.bounds.low)
        trial = self._get_trial_inputs(self.objective)
        if not has_constant_curvature(self.objective, "value", "control"):
            # This separability test affects only the speed of the search; `gap` does not assume it.
            ends = np.roll(trial["control"], 1, 0)
            changes = self._measure_gradient_changes(trial, ends)
            return SearchMinimiser(bounds, size == 1 or all(map(is_diagonal, changes)))
        trial["control"] = np.zeros_like(trial["control"])
        step = CURVATURE_STEP * (1 + np.nanmax(np.abs(self.objective("d_control", **trial)[0])))
        changes = self._measure_gradient_changes(trial, trial["control"] + step)
        hessian = np.nanmedian(changes, 0) / step
        hessian = ((hessian + hessian.T) / 2).astype(bounds.low.dtype)
        is_unconstrained = np.isinf(bounds.low) & np.isinf(bounds.high)
        min_eigenvalue = np.linalg.eigvalsh(
            hessian[np.ix_(is_unconstrained, is_unconstrained)]
        ).min(initial=0)
        rounding = GRADIENT_ROUNDING_ERRORS * np.finfo(hessian.dtype).eps * np.abs(hessian).max()
        if min_eigenvalue < -rounding or (np.diag(hessian)[~bounds.closed] < 0).any():
            raise ValueError(self.unbounded_message)
        if QuadraticMinimiser.is_applicable(bounds, hessian):
            return QuadraticMinimiser(bounds, hessian)
        return SearchMinimiser(bounds, False, hessian)

    def _measure_gradient_changes(self, trial: Arrays, ends: Array) -> Array:
        """Return `[row, j, i]`: the change of derivative i when control entry j moves to `ends`."""
        row_count, size = ends.shape
        moved = np.eye(size + 1, size, dtype=bool)
        inputs = {role: np.repeat(a, size + 1, 0) if a.ndim else a for role, a in trial.items()}
        controls = np.where(moved, ends[:, None], trial["control"][:, None])
        inputs["control"] = controls.reshape(-1, size).astype(self.binder.dtype)
        gradients = np.reshape(
            self.objective("d_control", **inputs)[0], (row_count, size + 1, size)
        )
        changes = gradients[:, :-1] - gradients[:, -1:]
        rounding = (
            GRADIENT_ROUNDING_ERRORS * np.finfo(gradients.dtype).eps * np.abs(gradients[:, -1:])
        )
        return np.where(np.abs(changes) > rounding, changes, 0)

    def _get_trial_inputs(self, traced: Traced) -> Arrays:
        return {role: self.binder.trial[role].astype(self.binder.dtype) for role in traced.inputs}

    def _bind_inputs(self, inputs: Tensors) -> Objective:
        """Return the objective as a function of the control alone, at fixed `inputs`."""
        # The optimum does not depend on the integrals, so their value is arbitrary.
        ones = tf.ones_like(inputs["x"][:, 0])
        fixed_inputs = inputs | dict.fromkeys(self.keys, TRIAL_INTEGRAL * ones)
        return lambda control: self.objective(
            "value", "d_control", **fixed_inputs | {"control": control}
        )


class Prebound(SelfBinding):
    """A function that is already bound."""

    def __init__(self, bound: BoundFunction) -> None:
        self.bound = bound

    def bind(self, binder: Binder, label: str, *_: Any, **__: Any) -> BoundFunction:
        return self.bound


def takes_control(function: Any) -> bool:
    """Return whether `function` takes `control` as an argument without a default."""
    if not callable(function):
        return False
    argument = get_arguments(function).get("control")
    return argument is not None and argument.default is argument.empty
