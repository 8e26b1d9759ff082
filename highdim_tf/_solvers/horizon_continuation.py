"""Reach the long horizon of a stationary control problem through shorter ones.

The fit for each horizon is trained on paths that follow the policy of the one before, with steps
that resolve the closed-loop drift.
"""

import math
from dataclasses import replace

import numpy as np

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Arrays
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.pilot_paths import simulate_pilot_paths
from highdim_tf._pilot.policy_pilot import StationaryPolicy
from highdim_tf._runtime.job import Job
from highdim_tf._simulation import stepping
from highdim_tf._solvers.controller_settings import SETTINGS
from highdim_tf._solvers.discretisation import Discretisation, count_halvings, make_time_grid
from highdim_tf._solvers.network_solver import NetworkSolver

# The fractions of the horizon that come before the whole of it.
HORIZON_FRACTIONS = (1 / 64, 1 / 16, 1 / 4)
# The largest product of a step and the Lipschitz constant of the closed-loop drift.
MAX_STEP_RATE = 0.5
PROBE_PATHS, DIFFERENCE_STEP = 128, 0.05


class HorizonContinuation:
    def __init__(self, job: Job, solver: NetworkSolver) -> None:
        self.job, self.solver, self.equation = job, solver, job.engine.equation
        self.policy = StationaryPolicy("", job.engine, None)
        # Half of the shortest step on which a fit has diverged.
        self.stable_step = math.inf

    def approach(self, horizon: float, onset: float) -> None:
        """Fit the horizons that come before `horizon`."""
        for index, fraction in enumerate(HORIZON_FRACTIONS):
            self.equation.set_horizon(fraction * horizon, onset)
            self.fit(f"continuation{index}")

    def fit(self, label: str) -> ValueFunction:
        """Fit the equation's current horizon, and take the new model's policy."""
        job, discretisation = self.job, replace(self.get_discretisation(), size=-1)
        while True:
            nodes = make_time_grid(self.equation, job.dt, discretisation.halvings)
            name = f"{label}_{discretisation.halvings}"
            try:
                model = self.solver.fit(job, nodes, discretisation, None, name)
                break
            except DivergenceError:
                if (
                    job.dt
                    or job.is_out_of_time
                    or discretisation.halvings >= SETTINGS.max_halvings - 1
                ):
                    raise
                discretisation = discretisation.halve_steps(1)
                self.stable_step = np.diff(nodes).max() / 2
        self.policy = StationaryPolicy(name, job.engine, model)
        rate = float(job.run_checkpointed(f"{name}-rate", self._measure_rate, model, name)["rate"])
        max_step = min(MAX_STEP_RATE / rate if rate else math.inf, self.stable_step)
        self.policy = replace(self.policy, max_step=max_step)
        return model

    def get_discretisation(self) -> Discretisation:
        """Return the coarsest stable discretisation for the equation's current horizon."""
        halvings = count_halvings(self.equation, self.policy.max_step)
        return Discretisation(halvings, policy=self.policy)

    def _measure_rate(self, model: ValueFunction, label: str) -> Arrays:
        """Estimate the Lipschitz constant of the closed-loop drift along the policy's paths."""
        engine, rng = self.job.engine, self.job.create_rng(label, "rate")
        scale = model.pilot_stats.scale
        x = simulate_pilot_paths(engine, model.nodes, PROBE_PATHS, rng, self.policy.get_control).end
        points, h = x.values(), float(np.diff(model.nodes).min()) / 4
        offsets = DIFFERENCE_STEP * scale * rng.standard_normal(points.shape)
        offsets[:, self.equation.dim :] = 0
        substeps = self.equation.substeps
        increments = engine.sample_noise(x, np.linspace(0, h, substeps + 1), rng)
        step_inputs, displacements = engine.prepare_step(increments, (0, substeps), substeps, 0), []
        for start in (points + offsets, points - offsets):
            rows = x.shard_like(start, engine.dtype)
            control = self.policy.get_control(0, rows)
            end = engine.run(stepping.advance, x=rows, step_inputs=step_inputs, control=control)[
                "x"
            ]
            displacements.append(end.values() - start)
        change = np.linalg.norm(finite_or_zero(displacements[0] - displacements[1]) / scale, axis=1)
        rates = change / (2 * h * np.linalg.norm(offsets / scale, axis=1))
        return {"rate": engine.replicas.average_workers(np.median(rates))}
