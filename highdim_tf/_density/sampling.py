"""Simulate more populations of one resolution, and reduce them to `Replicates`."""

import math
from dataclasses import dataclass

import numpy as np

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.types import Array, Arrays
from highdim_tf._density import particles
from highdim_tf._density.controller import MIN_POPULATION_COUNT
from highdim_tf._density.simulation import (
    Arrival,
    PopulationBatch,
    Resolution,
    create_failure,
    share_failure,
)
from highdim_tf._runtime.job import Job

# State entries in one batch; larger arrays leave the cache.
BATCH_ELEMENTS = 2**18


@dataclass(frozen=True)
class Request:
    """Populations to add to `existing_count` others, recorded at the nodes `indices`.

    For an infinite span these are the nodes at a half, three quarters and the end of the span.
    """

    resolution: Resolution
    indices: Array
    population_count: int
    max_batch_size: int
    existing_count: int
    kept_elements: int
    xla: bool


def get_batch_size(job: Job, request: Request) -> int:
    """Return the populations that one device simulates together: a power of two."""
    replicas, state_dim = job.engine.replicas, job.engine.equation.state_dim
    count = min(
        BATCH_ELEMENTS / (state_dim * request.resolution.particle_count),
        request.max_batch_size / (replicas.local_count * replicas.worker_count),
    )
    return 1 << int(np.log2(max(count, 1)))


def sample_populations(job: Job, request: Request, label: str) -> Arrays:
    """Return the fields of `Replicates` under the keys `<position in indices>.<field>`."""
    replicas, resolution = job.engine.replicas, request.resolution
    batch_size = get_batch_size(job, request)
    local_count = batch_size * replicas.local_count
    dim, particle_count = job.engine.equation.dim, resolution.particle_count
    stride = math.ceil(MIN_POPULATION_COUNT * particle_count * dim / request.kept_elements)
    kept_count = request.kept_elements // (particle_count // stride * dim) - request.existing_count
    rng, batches = job.create_rng(label, request.existing_count), []
    for index in range(math.ceil(request.population_count / (local_count * replicas.worker_count))):
        job.check_deadline()
        batch = PopulationBatch(job, resolution, batch_size, rng, xla=request.xla)
        is_kept = index * local_count * replicas.worker_count < kept_count
        batches.append(_simulate_batch(batch, request, stride, is_kept))
    results = {}
    for name in batches[0]:
        local = np.concatenate([each[name] for each in batches])
        shards = [
            replicas.broadcast({name: local}, worker)[name]
            for worker in range(replicas.worker_count)
        ]
        results[name] = np.concatenate(shards)
    return results


def _simulate_batch(batch: PopulationBatch, request: Request, stride: int, is_kept: bool) -> Arrays:
    """Keep every `stride`-th particle if `is_kept`. All workers raise or none does."""
    records, failure = [], None
    try:
        for arrival in batch.simulate():
            if arrival.index in request.indices:
                records.append(_record_arrival(batch, arrival, stride, is_kept))
            if batch.equation.has_infinite_span and arrival.index == request.indices[0]:
                arrival.population["origins"] = arrival.population["positions"]
    except DivergenceError as error:
        failure = error
    if failure := share_failure(batch.job, failure):
        raise failure
    if batch.equation.has_infinite_span:
        first, middle, last = records
        log_masses = np.stack([each["log_mass"] for each in records], 1)
        last["rates"] = np.diff(log_masses) / np.diff(request.resolution.nodes[request.indices])
        changes = [last[name] - first[name] for name in ("log_mass", "mean", "covariance")]
        last["changes"] = np.hstack([each.reshape(len(each), -1) for each in changes])
        # Two nearly independent times of a steady state almost halve the variance.
        offsets = (last["mean"] - middle["mean"]) / 2
        last["mean"] = last["mean"] - offsets
        last["covariance"] = (middle["covariance"] + last["covariance"]) / 2
        last["covariance"] += offsets[:, :, None] * offsets[:, None]
        records = [last]
    return {f"{k}.{name}": a for k, record in enumerate(records) for name, a in record.items()}


def _record_arrival(batch: PopulationBatch, arrival: Arrival, stride: int, is_kept: bool) -> Arrays:
    population, engine = arrival.population, batch.engine
    moments = engine.kernels.run(particles.compute_moments, population=population)
    record = {name: rows.values() for name, rows in moments.items()}
    if not np.isfinite(record["covariance"]).all():
        raise create_failure(batch.equation, batch.resolution.nodes[arrival.index], population)
    count, dim = record["mean"].shape
    elements = count * batch.resolution.particle_count * dim
    engine.cost.add(calls=1, elements=4 * elements, products=2 * elements * dim)
    empty = np.zeros((count, 0))
    record = {"rates": empty, "changes": empty, "correlation": empty} | record
    record["log_mass"] = population["log_mass"].values()
    if batch.equation.is_mass_conserved:
        record["log_mass"][:] = np.log(batch.equation.density_problem.mass)
    record["effective_count"] = np.full(count, arrival.effective_count)
    # A random offset keeps the subsample unbiased where the particles are in order.
    indices = np.arange(batch.resolution.particle_count // stride) * stride
    indices += batch.rng.integers(stride)
    for name in ("positions", "log_weights"):
        record[name] = population[name].numpy()[: count * is_kept, indices]
    return record
