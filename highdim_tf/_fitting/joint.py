"""Fit all components of a system in one backward sweep."""

import copy
from dataclasses import replace

import numpy as np

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Arrays
from highdim_tf._equation.system import SystemEquation
from highdim_tf._fitting.paths import TrainingPaths
from highdim_tf._fitting.regression import Regression
from highdim_tf._fitting.sweep import Step, Sweep
from highdim_tf._model.bodies import LinearHeads
from highdim_tf._model.components import ComponentHeads, ComponentHeadView
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._runtime.job import Job

# A component's magnitude is measured at both ends of the span and in the middle.
SIZE_NODES = 3


def fit_jointly(
    job: Job, pilot: PilotRun, untrained: ValueFunction, order: int, label: str
) -> ValueFunction:
    """Return the fitted model of all components. `extract_component` selects one's diagnostics."""
    equation, body = job.engine.equation, untrained.body
    assert isinstance(equation, SystemEquation) and isinstance(body, LinearHeads)
    model = untrained.replace(
        body=ComponentHeads.from_body(body, untrained.features, equation.component_count)
    )
    component_indices = pilot.main_paths.points[-1, :, -1].astype(int)
    squares = pilot.main_paths.payoff**2
    sums = (
        np.bincount(component_indices, each, equation.component_count) for each in (squares, None)
    )
    g_sizes = np.sqrt(np.divide(*map(job.engine.replicas.sum_workers, sums)))
    model.pilot_stats = replace(model.pilot_stats, g_magnitudes=tuple(g_sizes))
    fitter = JointRegression()
    for index in range(equation.component_count):
        engine = copy.copy(job.engine)
        engine.equation = equation.select_component(index, pinned=True)
        # A component is evaluated wherever the paths of any other one go.
        pool = _set_component(pilot.pool, index)
        paths = TrainingPaths(engine, model, pilot.count, pilot.rng, pilot.previous, pool)
        fitter.sweeps.append(Sweep(job, model, paths, fitter, order, f"{label}-{index}"))
    fitter.sweeps[0].run()
    model.diagnostics.sizes = np.array([_measure_magnitude(sweep) for sweep in fitter.sweeps])
    return model


def extract_component(joint: ValueFunction, index: int) -> ValueFunction:
    """Return a copy of `joint` with the anchor and diagnostics of component `index`."""
    model, diagnostics = joint.copy(), joint.diagnostics
    model.body.assign(own=np.int32(index))
    model.pilot_stats = replace(
        joint.pilot_stats, g_magnitude=joint.pilot_stats.g_magnitudes[index]
    )
    residual_variance = diagnostics.scatter / diagnostics.ranges.shape[1]
    model.__dict__["diagnostics"] = replace(
        diagnostics, ranges=diagnostics.ranges[:, index], scatter=residual_variance
    )
    return model


class JointRegression:
    """Runs all predictors first, since each corrector uses the other components at its step."""

    def __init__(self) -> None:
        self.sweeps: list[Sweep] = []

    def fit(self, step: Step) -> Arrays:
        steps = [step, *(Step(sweep, step.n) for sweep in self.sweeps[1:])]
        body, pending = step.model.body, []
        assert isinstance(body, ComponentHeads)
        for index, component_step in enumerate(steps):
            regression = Regression(component_step.engine, component_step.model)
            regression.heads = ComponentHeadView(body, index)
            pending.append((regression, component_step, regression.predict(component_step)))
        reports = [
            regression.correct(component_step, *prediction)
            for regression, component_step, prediction in pending
        ]
        return {
            "losses": np.mean([report["losses"] for report in reports], 0),
            "scatter": np.sum([report["scatter"] for report in reports]),
            "ranges": np.stack([report["ranges"] for report in reports]),
        }


def _measure_magnitude(sweep: Sweep) -> float:
    """Return the root mean square of a component on its training points."""
    engine, model, departures = sweep.job.engine, sweep.model, sweep.paths.step_starts
    squares = [
        np.square(engine.evaluate_model(model, model.nodes[n], 1, departures[n].x)["u"].values())
        for n in map(int, np.linspace(0, len(departures) - 1, SIZE_NODES))
    ]
    return float(np.sqrt(engine.replicas.average_workers(finite_or_zero(np.array(squares)).mean())))


def _set_component(states: Array, index: int) -> Array:
    return np.c_[states[:, :-1], np.full(len(states), index, states.dtype)]
