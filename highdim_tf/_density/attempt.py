"""Populations at a fine and a coarse resolution, whose difference measures the bias.

The coarse resolution has a longer step, a quarter of the particles and fewer partners, so that
each bias is four times as large. Biases that cancel there then cancel in the fine one too.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from highdim_tf._core import archive
from highdim_tf._core.types import Array
from highdim_tf._density import pilot
from highdim_tf._density.controller import MIN_POPULATION_COUNT, Sizes
from highdim_tf._density.equation import DensityEquation, get_density_equation
from highdim_tf._density.sampling import Request, sample_populations
from highdim_tf._density.simulation import Resolution, estimate_step_work
from highdim_tf._density.snapshot import Replicates, Snapshot
from highdim_tf._equation.grid import subdivide_grid
from highdim_tf._runtime.job import Job

COARSE_DIVISOR = 4
# Entries of the positions that a snapshot keeps: to fit a density, and for anything else.
KEPT_ELEMENTS, SAVED_ELEMENTS = 2**23, 2**20
# The work of compiling a step with XLA, for each shape of a batch.
COMPILATION_WORK = 0.7


@dataclass(frozen=True)
class Attempt:
    """The populations so far, recorded at each of `times`. `label` seeds them."""

    fine: Resolution
    coarse: Resolution
    times: Array
    label: str
    is_resolved: bool = True
    snapshots: list[Snapshot] = field(default_factory=list)

    @property
    def sizes(self) -> Sizes:
        return Sizes(len(self.snapshots[-1].fine.log_mass), self.fine.particle_count)


def create_attempt(
    job: Job, resolution: Resolution, times: Array, is_guided: bool, label: str
) -> Attempt:
    """Return an attempt without populations; `resolution` has the coarse nodes and fine counts."""
    equation = get_density_equation(job)
    partner_count = min(resolution.partner_count, resolution.particle_count // 8)
    nodes = subdivide_grid(resolution.nodes, equation.substep_count)
    fine = Resolution(nodes, resolution.particle_count, partner_count)
    coarse = Resolution(
        resolution.nodes,
        resolution.particle_count // COARSE_DIVISOR,
        partner_count // equation.partner_divisor,
    )
    if not is_guided:
        return Attempt(fine, coarse, times, label)
    fine, coarse = (
        replace(each, guide=pilot.fit_guide(job, each.nodes)) for each in (fine, coarse)
    )
    # A guide aims at the last time, and leaves heavy-tailed weights before it.
    return Attempt(fine, coarse, times[-1:], label)


def add_populations(job: Job, attempt: Attempt, count: int) -> Attempt:
    """Return the attempt with `count` more fine populations, and twice as many coarse ones."""
    equation, levels = get_density_equation(job), []
    for name, multiple, kept_elements in (
        ("fine", 1, KEPT_ELEMENTS),
        ("coarse", 2, SAVED_ELEMENTS),
    ):
        resolution = getattr(attempt, name)
        previous = [getattr(each, name) for each in attempt.snapshots]
        existing_count = len(previous[-1].log_mass) if previous else 0
        break_even_count = _count_break_even_populations(equation, resolution)
        xla = bool(existing_count + multiple * count > break_even_count)
        job.engine.cost.add(COMPILATION_WORK * (xla and existing_count <= break_even_count))
        request = Request(
            resolution,
            np.abs(resolution.nodes - attempt.times[:, None]).argmin(1),
            multiple * count,
            multiple * MIN_POPULATION_COUNT,
            existing_count,
            kept_elements // multiple,
            xla,
        )
        label = f"{name}-{attempt.label}"
        arrays = job.run_checkpointed(f"{name}-{count}", sample_populations, job, request, label)
        added = (
            Replicates(**archive.select_by_prefix(arrays, f"{index}."))
            for index in range(1 if equation.has_infinite_span else len(attempt.times))
        )
        levels.append(
            [Replicates.concatenate([*previous[k : k + 1], each]) for k, each in enumerate(added)]
        )
    order = min(equation.weak_order, 2)
    # Twice the asymptotic factor at second order, since the order is not observed.
    bias_factor = (1 + order / 2) / (max(equation.substep_count, 2) ** order - 1)
    # The rule of three: no particle met an event whose probability may be this large.
    unsampled_mass = 3 / (len(levels[0][-1].log_mass) * attempt.fine.particle_count)
    unsampled_mass *= bool(equation.dirichlet or equation.growth.bound or equation.log_likelihood)
    rounding = 8 * float(np.finfo(equation.dtype).eps)
    mass_floor = unsampled_mass + rounding * len(attempt.fine.nodes) ** 0.5
    snapshots = [
        Snapshot(fine, coarse, bias_factor, rounding, mass_floor)
        for fine, coarse in zip(*levels, strict=True)
    ]
    return replace(attempt, snapshots=snapshots)


def _count_break_even_populations(equation: DensityEquation, resolution: Resolution) -> float:
    """Return the number of populations beyond which XLA repays its compilation."""
    plain, fused = (estimate_step_work(equation, resolution, xla) for xla in (False, True))
    saving = (plain - fused) * len(resolution.nodes) * resolution.particle_count
    return COMPILATION_WORK / saving


def estimate_work(job: Job, resolution: Resolution, count: float, xla: bool = False) -> float:
    """Return the work of `count` fine particles and their coarse ones; see `create_attempt`."""
    equation, replicas = get_density_equation(job), job.engine.replicas
    step_count = len(resolution.nodes) * (equation.substep_count + 2 / COARSE_DIVISOR)
    step_work = estimate_step_work(equation, resolution, xla)
    device_count = replicas.local_count * replicas.worker_count
    return count * step_count * step_work * job.engine.cost.precision / device_count
