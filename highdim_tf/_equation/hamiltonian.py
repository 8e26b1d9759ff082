"""Convert a control problem into a semilinear equation with a gradient term.

Paths follow a reference drift: mu at the admissible control nearest to 0. The source is the optimum
over the control of f + (mu - reference drift) . grad u. By the envelope theorem, its derivatives
are the partial derivatives at the optimal control.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.graph_assertions import assert_in_graph
from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation import binding
from highdim_tf._equation.binding import Binder, BoundFunction
from highdim_tf._equation.derivatives import with_derivatives
from highdim_tf._equation.minimisers import (
    START_COUNT,
    QuadraticMinimiser,
    SearchMinimiser,
)
from highdim_tf._equation.objective import ControlObjective, Prebound
from highdim_tf._problem.problem import PIDEProblem

# The search that measures the optimality gap uses this multiple of the usual start count.
AUDIT_FACTOR = 8
# The slowest row of a batch takes about this many iterations, plus one per control entry.
TYPICAL_ITERATIONS = 12


class Hamiltonian(ControlObjective):
    """The optimised Hamiltonian: `problem` has no control, and `policy` is the optimiser.

    `policy` has the output `control`, and the inputs of f except for the integrals.
    """

    def __init__(self, binder: Binder, problem: PIDEProblem) -> None:
        super().__init__(binder, problem)
        self.is_searched = isinstance(self.minimiser, SearchMinimiser)
        self.policy = Traced.from_function(
            self._evaluate_policy, self.make_specs(with_integrals=False)
        )
        drift = {"mu": self._build_base_drift()} if self.mu else {}
        self.problem = problem.replace(control=None, f=Prebound(self._build_source()), **drift)

    @property
    def row_size(self) -> int:
        return self.minimiser.row_size if isinstance(self.minimiser, SearchMinimiser) else 0

    @property
    def passes(self) -> int:
        """The approximate number of evaluations of `objective` in the loops of the source."""
        return (
            2 * (START_COUNT + TYPICAL_ITERATIONS + len(self.bounds.low)) if self.is_searched else 0
        )

    def _evaluate_relative(self, inputs: Tensors) -> Tensor:
        """Return f + (mu - reference drift) . grad u."""
        return self._sum_terms(
            inputs, self._evaluate_base_drift(inputs)["value"] if self.mu else None
        )

    def _evaluate_base_drift(self, inputs: Tensors) -> Tensors:
        """Evaluate the reference drift."""
        assert self.mu
        reference_control = self._make_zero_control(inputs) + self.bounds.nearest_to_zero
        return {"value": self.mu.traced("value", **inputs | {"control": reference_control})[0]}

    def _build_base_drift(self) -> Any:
        """Return the reference drift as a problem's `mu`: an array if it is constant."""
        assert self.mu
        binder, names = self.binder, tuple(n for n in self.mu.names if n != "control")
        traced = Traced.from_function(
            self._evaluate_base_drift, binder.make_specs(["x", *{"t"} & set(names)])
        )
        (sample,) = traced("value", **self._get_trial_inputs(traced))
        if not np.isfinite(sample[0]).all():
            raise ValueError(
                "mu is NaN or infinite where the control is nearest to 0; move the ends of "
                "Control inside its domain."
            )
        del binder.bound["mu"]
        if not names and not traced.watched_variable:
            return np.asarray(sample[0])
        return Prebound(replace(self.mu, traced=traced, names=names, sample=np.asarray(sample)))

    def _evaluate_policy(self, inputs: Tensors) -> Tensors:
        return {
            "control": self.minimiser(self._bind_inputs(inputs), self._make_zero_control(inputs))
        }

    def _build_source(self) -> BoundFunction:
        unknowns = ("x", "u", "grad_u", *self.keys)
        names = tuple(name for name in self.names if name != "control")
        has_parameters = bool(set(names) & set(self.binder.parameters))
        derivative_roles = [
            name for name in unknowns if name in names or (name == "x" and has_parameters)
        ]

        def compute_source(inputs: Tensors) -> Tensors:
            optimum = self._assert_bounded(self.policy("control", **inputs)[0], inputs)
            optimal_inputs = inputs | {"control": tf.stop_gradient(optimum)}
            return with_derivatives(self._evaluate_relative, derivative_roles)(optimal_inputs)

        traced = Traced.from_function(compute_source, self.make_specs())
        sample = np.concatenate([np.ravel(bound.sample) for bound in self.functions])
        return BoundFunction(
            traced, names, (), True, sample, binding.find_coarsest_format(self.functions)
        )

    def _assert_bounded(self, best: Tensor, inputs: Tensors) -> Tensor:
        """Return the control `best`, with a run-time assertion that it is finite."""
        minimiser = self.minimiser
        is_convex = isinstance(minimiser, QuadraticMinimiser) and np.diag(minimiser.hessian) > 0
        if (self.bounds.closed | is_convex).all():
            return best
        # A diverged gradient of u is reported as divergence instead.
        is_finite = tf.math.is_finite(
            self._bind_inputs(inputs)(tf.zeros_like(best) + self._interior_control)[0]
        )
        is_unbounded = tf.reduce_any(tf.math.is_inf(best), 1) & is_finite
        with tf.control_dependencies(
            [assert_in_graph(~tf.reduce_any(is_unbounded), self.unbounded_message)]
        ):
            return tf.identity(best)

    @property
    def _interior_control(self) -> Array:
        """A control in the interior of the bounds."""
        return np.asarray(self.binder.trial["control"][0])

    def compute_search_gap(self, inputs: Tensors) -> Tensor:
        """Return the improvement per row from a much longer search, also without separability."""
        assert isinstance(self.minimiser, SearchMinimiser)
        objective, (optimum,) = self._bind_inputs(inputs), self.policy("control", **inputs)
        general = SearchMinimiser(self.bounds, is_separable=len(self.bounds.low) == 1)
        candidates = [general.descend(objective, optimum)]
        for search in {each.is_separable: each for each in (self.minimiser, general)}.values():
            candidates.append(search(objective, tf.zeros_like(optimum), AUDIT_FACTOR * START_COUNT))
        value, *others = (objective(control)[0] for control in (optimum, *candidates))
        gaps = value - tf.stack(others)
        return tf.reduce_max(tf.where(gaps > 0, gaps, 0), 0)
