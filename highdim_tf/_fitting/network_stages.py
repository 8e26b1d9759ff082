"""Create the space-time network, continue its training, and move it to a new time grid."""

from dataclasses import replace
from typing import Any

import numpy as np

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array
from highdim_tf._fitting import network_design as design
from highdim_tf._fitting.coordinates import find_natural_coordinates
from highdim_tf._fitting.initial_model import RADIUS_MARGIN
from highdim_tf._fitting.labels import (
    gradients_are_unbiased,
)
from highdim_tf._fitting.network_training import NetworkTraining, set_network_grid
from highdim_tf._fitting.training_plan import solves_last_layer
from highdim_tf._model.features import RADIUS
from highdim_tf._model.network import SpaceTimeNetwork
from highdim_tf._model.pilot_statistics import TrainingProgress
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._pilot.trajectories import ControlTrajectories
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.replicas import Shards


def initialise_network(
    pilot: PilotRun, base: ValueFunction, trajectories: ControlTrajectories | None
) -> ValueFunction:
    """Return a network without modes or units, on `base`'s features and the natural coordinates."""
    equation, replicas, dtype = pilot.equation, pilot.engine.replicas, pilot.equation.dtype
    count = int(np.clip(2**19 // equation.state_dim, 256, 1024))
    points = np.concatenate(
        [
            pilot.sample_points(each, count // 2)
            for each in (pilot.main_paths.visited_points, pilot.pool)
        ]
    )
    shared = replicas.broadcast({"points": points, "seed": pilot.rng.integers(2**63, size=1)})
    rng = np.random.default_rng(shared["seed"])
    natural, counts = find_natural_coordinates(equation, shared["points"], rng)
    blocks = np.array([equation.state_dim, *counts])
    weights = design.initialise_weights(blocks, base.diagnostics.importance, 0, 0, 0, rng)
    body = SpaceTimeNetwork(
        dtype=dtype,
        natural=natural,
        keeps_sign=True,
        activation="tanh" if solves_last_layer(equation.state_dim) else "silu",
        modes=np.zeros((len(base.nodes), 0)),
        shifts=np.zeros(len(base.nodes)),
        powers=np.zeros((0, 0)),
        degree=0,
        **weights,
    )
    model = base.replace(body=body)
    unbiased = gradients_are_unbiased(pilot.engine, shared["points"], rng)
    previous_progress = pilot.previous and pilot.previous.progress
    restarts = previous_progress.restarts + 1 if previous_progress else 0
    model.progress = TrainingProgress(
        blocks, unbiased, restarts, _estimate_stiffness(pilot, shared["points"]), trajectories
    )
    return model


def _estimate_stiffness(pilot: PilotRun, points: Array) -> float:
    """Return how far the control at g would move `points` over the span, in standard deviations."""
    engine, equation = pilot.engine, pilot.equation
    if not equation.has_gradient_term:
        return 0.0
    x = Shards([points] * engine.replicas.local_count)
    control = finite_or_zero(
        np.asarray(engine.differentiate_source(equation.horizon, x)["control"][0])
    )
    speed = np.sqrt(np.mean(control.var(0) / pilot.broadcast_statistics().scale ** 2))
    return float(speed * equation.horizon)


def train_network(
    job: Job, pilot: PilotRun, start: ValueFunction, size: int, label: str
) -> ValueFunction:
    """Return a copy of `start` trained at the level `size`, on the pilot's nodes."""
    model = start.copy()
    assert start.progress
    model.pilot_stats = replace(
        pilot.broadcast_statistics(), unexplained=start.pilot_stats.unexplained
    )
    if pilot.previous:
        # Diverging controlled paths must not inflate the scale that errors are compared with.
        model.pilot_stats = replace(
            model.pilot_stats, g_magnitude=pilot.previous.pilot_stats.g_magnitude
        )
    training = NetworkTraining(job, pilot, model, size, label)
    result = job.run_checkpointed(f"{label}-network", training.run)
    weights = {name: result.pop(name) for name in (*design.TRAINED_WEIGHTS, "shifts")}
    model = training.model.replace(body=training.model.body.replace(**weights))
    training_state: dict[str, Any] = {k: v if v.ndim else v.item() for k, v in result.items()}
    model.progress = progress = replace(start.progress, size=size, **training_state)
    model = resample_network(job, model, pilot.nodes)
    for node in reversed(range(len(pilot.nodes) - 1)):
        job.monitor.report_step(model, node, progress.losses)
    return model


def resample_network(job: Job, trained: ValueFunction, nodes: Array) -> ValueFunction:
    """Return the network `trained`, which is continuous in time, on the grid `nodes`."""
    progress = trained.progress
    assert progress
    model = set_network_grid(job, trained, nodes, progress.polynomials)
    model.body.assign(shifts=np.interp(nodes, trained.nodes, trained.body.shifts))
    # Each step takes the ranges of the training steps on both sides of it.
    after = np.searchsorted(progress.grid, nodes[:-1]).clip(0, len(progress.ranges) - 1)
    sides = progress.ranges[[(after - 1).clip(0), after]]
    ranges = np.stack([sides[:, :, :, 0].min(0), sides[:, :, :, 1].max(0)], 2)
    if job.engine.equation.is_logarithm:
        low, high = ranges[:, 1, 0, RADIUS].min(), ranges[:, 1, 1, RADIUS].max()
        model.assign(truncation_radius=high + RADIUS_MARGIN * (high - low))
    losses = [progress.losses] * (len(nodes) - 1)
    model.diagnostics = replace(model.diagnostics, explored=True, ranges=ranges, losses=losses)
    return model
