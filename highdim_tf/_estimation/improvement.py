"""Policy improvement: estimate what a better control gains over the equation's fixed policy.

A policy's value differs from the optimum by the integral, along the optimal paths, of the
suboptimality of its Hamiltonian. Near the optimum the policy's own paths approximate those.
"""

from dataclasses import dataclass

import numpy as np

from highdim_tf._core.types import Array, Arrays
from highdim_tf._equation.feedback import Feedback
from highdim_tf._equation.minimisers import START_COUNT
from highdim_tf._equation.source import TRIAL_INTEGRAL
from highdim_tf._estimation.closed_loop import ClosedLoop
from highdim_tf._estimation.hessians import Hessians
from highdim_tf._fitting.policy import PolicyTargets
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._simulation.cost import estimate_point_cost
from highdim_tf._simulation.engine import Engine

# Limits on the path count, which is chosen for about `STATE_ELEMENTS` model evaluations per node.
MIN_PATHS, MAX_PATHS, STATE_ELEMENTS = 128, 1024, 2**12
# Half as many exploration paths start around them, each with this weight in the policy's fit.
EXPLORER_WEIGHT = 0.2
# The trust region, as a multiple of the median update or control. Where the Hessian is nearly
# singular, its noise would move the optimum far.
TRUST_RADIUS = 3.0
# The difference step for the objective's gradient, relative to the control's magnitude.
DIFFERENCE_STEP = 0.02
# Objective evaluations per point in the search, and operations per evaluation.
SEARCH_EVALUATIONS, SEARCH_OPERATIONS = 50, 100


@dataclass
class Improvement:
    targets: PolicyTargets
    # The current policy's controls at the points of `targets`.
    controls: Array
    # For each path from the start: the integrated suboptimality, and the model's initial u.
    gaps: Array
    values: Array
    # The fraction of those paths' points at which the Hamiltonian is unbounded.
    unbounded_fraction: float


class PolicyImprover:
    """`feedback` may belong to any policy; reusing one reuses its compiled search."""

    def __init__(self, feedback: Feedback, engine: Engine) -> None:
        self.feedback, self.engine, self.equation = feedback, engine, engine.equation
        self.bounds, self.dtype = feedback.bounds, engine.dtype

    def choose_initial_control(self) -> Array:
        """Return a constant initial policy: the optimal control at x0 for u = g.

        If that is a corner of the box or a tie, g may be flat there. The control with the largest
        diffusion replaces it, since a small one could keep the paths from reaching any gain.
        """
        feedback, bounds, equation = self.feedback, self.bounds, self.equation
        assert feedback.sigma
        inputs = Hessians(self.engine, []).evaluate_at_g(equation.centre[None])
        best = np.asarray(
            feedback.optimal_control("control", **inputs, control=feedback.default_control[None])[
                0
            ][0]
        )
        if not (
            bounds.closed & (best == [bounds.low, bounds.high, feedback.default_control]).any(0)
        ).all():
            return np.where(np.isfinite(best), best, feedback.default_control)
        controls = np.r_[[best, bounds.low, bounds.high], bounds.sample_hypercube(START_COUNT)]
        x = np.tile(equation.centre, (len(controls), 1))
        (sigma,) = feedback.sigma.traced("value", t=equation.to_time(0), x=x, control=controls)
        return np.asarray(controls[np.nanargmax(np.square(sigma).reshape(len(x), -1).sum(1))])

    def improve_along_paths(
        self, models: list[ValueFunction], rng: np.random.Generator
    ) -> Improvement:
        """Compute improved controls along the policy's paths.

        `models` are independent fits on one grid, whose mean has a less noisy Hessian.
        """
        engine, equation, model, nodes = self.engine, self.equation, models[0], models[0].nodes
        count = int(np.clip(STATE_ELEMENTS // equation.dim, MIN_PATHS, MAX_PATHS))
        pilot = PilotRun(engine, nodes, count, rng, model, None)
        starts = np.r_[
            equation.sample_starts(count, rng), pilot.sample_points(pilot.pool, count // 2)
        ]
        # A better control may make continuing optimal, so the paths ignore exercise.
        stops = not equation.obstacle
        paths = ClosedLoop(engine, model, nodes, rng, min_steps=1).run(starts, stops)
        is_active = (nodes < paths["stop"][:, None]) | (not stops)
        # `[node, path]`
        masses = (np.abs(paths["discount"]) * is_active).T[:-1] * np.diff(nodes)[:, None]
        inputs = Hessians(engine, models).evaluate_along(paths["x"].swapaxes(0, 1), masses > 0)
        node_outputs = list(map(self._improve_at, inputs, masses > 0, strict=True))
        stacked = {
            name: np.stack([item[name] for item in node_outputs]) for name in node_outputs[0]
        }
        is_valid = np.isfinite(stacked["gain"] + masses + stacked["x"].sum(2)) & (masses > 0)
        masses = np.where(is_valid, masses, 0)
        gains = np.where(is_valid, stacked["gain"], 0)
        weights = masses * np.where(np.arange(len(starts)) < count, 1, EXPLORER_WEIGHT)
        targets = PolicyTargets(
            np.broadcast_to(nodes[:-1, None], masses.shape)[is_valid],
            stacked["x"][is_valid],
            stacked["target"][is_valid],
            *((weights[..., None] * stacked[name])[is_valid] for name in ("slope", "curvature")),
        )
        main_masses = masses[:, :count]
        return Improvement(
            targets,
            stacked["control"][is_valid],
            (main_masses * gains[:, :count]).sum(0),
            paths["u"][:count, 0],
            float((main_masses * stacked["endless"][:, :count]).sum() / (main_masses.sum() or 1)),
        )

    def _improve_at(self, inputs: Arrays, is_active: Array) -> Arrays:
        """Return the improved control, its gain and a local quadratic model at `inputs`."""
        equation, policy, x = self.equation, self.equation.policy, inputs["x"]
        assert policy
        control = np.asarray(policy("control", t=inputs["t"], x=x)[0])
        best = np.asarray(self.feedback.optimal_control("control", **inputs, control=control)[0])
        evaluation_count = SEARCH_EVALUATIONS + len(self.bounds.low)
        self.engine.cost.add(
            evaluation_count
            * len(x)
            * estimate_point_cost(self.feedback.objective, equation.state_dim),
            operations=evaluation_count * SEARCH_OPERATIONS,
        )
        target = self._clip_to_trust_region(control, best, is_active)
        old_cost, new_cost = (
            self._evaluate_objective(inputs, item)[0] for item in (control, target)
        )
        target = np.where((new_cost <= old_cost)[:, None], target, control)
        return {
            "x": x,
            "control": control,
            "target": target,
            "gain": np.where(new_cost <= old_cost, old_cost - new_cost, 0 * old_cost),
            "endless": np.isinf(best).any(1),
        } | self._fit_local_model(inputs, target)

    def _evaluate_objective(self, inputs: Arrays, control: Array) -> list[Array]:
        """Return the objective and its gradient in `control`."""
        integrals = np.full(len(control), TRIAL_INTEGRAL, self.dtype)
        arguments = inputs | dict.fromkeys(self.feedback.keys, integrals)
        outputs = self.feedback.objective(
            "value", "d_control", **arguments, control=control.astype(self.dtype)
        )
        return [np.asarray(item, np.float64) for item in outputs]

    def _clip_to_trust_region(self, control: Array, best: Array, is_active: Array) -> Array:
        """Return `best`, shortened so that the unbounded entries stay in the trust region."""
        is_free = ~self.bounds.closed
        largest = np.sqrt(np.finfo(self.dtype).max)
        update = np.nan_to_num(best - control, posinf=largest, neginf=-largest).astype(np.float64)
        lengths, magnitudes = (
            np.linalg.norm(item[:, is_free], axis=1) for item in (update, control)
        )
        valid_norms = [item[is_active & np.isfinite(best).all(1)] for item in (lengths, magnitudes)]
        radius = TRUST_RADIUS * (np.median(valid_norms, 1).max() if valid_norms[0].size else 1)
        shortened = control + update * (radius / np.maximum(lengths, 1e-300))[:, None]
        return np.where((lengths <= radius)[:, None], best, shortened)

    def _fit_local_model(self, inputs: Arrays, target: Array) -> Arrays:
        """Return the objective's absolute `slope` and `curvature` in each entry of `target`."""
        bounds, gradient = self.bounds, self._evaluate_objective(inputs, target)[1]
        magnitude = np.nanmedian(np.abs(target), 0)
        step = DIFFERENCE_STEP * np.where(bounds.closed | ~(magnitude > 0), bounds.scale, magnitude)
        step = np.where(target + step <= bounds.high, step, -step)
        curvature = [
            (self._evaluate_objective(inputs, target + step * unit)[1] - gradient) @ unit
            for unit in np.eye(len(magnitude))
        ]
        outputs = {"slope": np.abs(gradient), "curvature": (np.transpose(curvature) / step).clip(0)}
        return {name: np.nan_to_num(array, posinf=0) for name, array in outputs.items()}
