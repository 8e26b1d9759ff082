"""The mass, moments and marginal histograms of one unguided run over time, for plots."""

from typing import NamedTuple

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._density.pilot import PARTNER_COUNT, distribute_nodes, get_min_particle_count
from highdim_tf._density.simulation import PopulationBatch, Resolution
from highdim_tf._runtime.job import Job

FRAME_COUNT, BIN_COUNT, HISTORY_ELEMENTS, MAX_PARTICLE_COUNT = 80, 96, 2**19, 2**16
# A histogram spans at most this many standard deviations on each side of the mean.
HISTOGRAM_RADIUS = 5


class History(NamedTuple):
    """One row per frame. `ranges` is `[frame, 2, d]` and `histograms` `[frame, d, bin]`."""

    times: Array
    log_mass: Array
    mean: Array
    deviation: Array
    ranges: Array
    histograms: Array


def record_history(job: Job, nodes: Array) -> History:
    """Simulate one population on a refinement of `nodes` with at least `FRAME_COUNT` steps."""
    equation = job.engine.equation
    nodes = distribute_nodes(nodes, FRAME_COUNT * np.diff(nodes) / nodes[-1], nodes)
    particle_count = min(2 ** int(np.log2(HISTORY_ELEMENTS / equation.dim)), MAX_PARTICLE_COUNT)
    particle_count = max(particle_count, get_min_particle_count(equation.dim))
    resolution = Resolution(nodes, particle_count, PARTNER_COUNT)
    indices = np.searchsorted(nodes, np.linspace(0, nodes[-1], 2 * FRAME_COUNT))
    frames = []
    for arrival in PopulationBatch(job, resolution, 1, job.create_rng("history")).simulate():
        if arrival.index not in indices:
            continue
        x, log_weights, log_mass = (
            arrival.population[name].values()[0]
            for name in ("positions", "log_weights", "log_mass")
        )
        weights = np.exp(log_weights)
        mean = np.average(x, 0, weights)
        deviation = np.sqrt(np.average((x - mean) ** 2, 0, weights))
        ranges = np.clip(
            [x.min(0), x.max(0)], *(mean + np.outer([-1, 1], HISTOGRAM_RADIUS * deviation))
        )
        histograms = [
            np.histogram(column, BIN_COUNT, tuple(ends), weights=weights)[0].astype(np.float32)
            for column, ends in zip(x.T, ranges.T, strict=True)
        ]
        time = equation.to_user_time(nodes[arrival.index])
        frames.append((time, log_mass, mean, deviation, ranges, histograms))
    return History(*map(np.array, zip(*frames, strict=True)))
