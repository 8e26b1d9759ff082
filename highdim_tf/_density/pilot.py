"""Small populations that choose the time grid and fit the guide."""

import numpy as np

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.types import Array, Arrays
from highdim_tf._density import guide as guides
from highdim_tf._density.equation import get_density_equation
from highdim_tf._density.particles import MAX_MATCHED_DIM
from highdim_tf._density.simulation import (
    CollapseError,
    PopulationBatch,
    Resolution,
    create_failure,
    share_failure,
)
from highdim_tf._equation.clock import TIME_TOLERANCE
from highdim_tf._runtime.job import Job

MIN_PARTICLE_COUNT, PARTICLES_PER_COORDINATE, PARTNER_COUNT = 1024, 16, 16
# The steps of the first pilot, and of one whose coefficients name t and might have a pulse.
FIRST_STEP_COUNT, SCAN_STEP_COUNT = 16, 256
MIN_STEP_COUNT, MAX_STEP_COUNT, MAX_PILOT_COUNT = 4, 4096, 8
# The local error indicator falls with this power of the step. A coarse step aims at INDICATOR at
# the tolerance INDICATOR_RTOL, and at less in proportion to rtol ** (INDICATOR_ORDER / 2).
INDICATOR_ORDER, INDICATOR, INDICATOR_RTOL = 1.5, 0.14, 1e-2
# A mass at its equilibrium shows no local error, but Heun's rule is unstable from a step times its
# relaxation rate of 2. The pilot accepts twice this product.
MAX_STEP_TIMES_RATE = 1.0
# An error of one standard deviation in x counts like this one in log p.
MOTION_WEIGHT = 4
MIN_SCALE_FRACTION, GUIDE_PARTICLE_COUNT = 0.1, 4096


def get_min_particle_count(dim: int) -> int:
    matched_count = PARTICLES_PER_COORDINATE * min(dim, MAX_MATCHED_DIM)
    return max(MIN_PARTICLE_COUNT, 1 << (matched_count - 1).bit_length())


def create_grid(job: Job, required: Array) -> Arrays:
    """Return coarse `nodes` that include `required`, and whether they are `resolved`.

    The steps equalise the local error indicator of a pilot population.
    """
    equation = get_density_equation(job)
    if equation.has_exact_grid:
        return {"nodes": required, "resolved": np.array(True)}
    target = INDICATOR * min((job.rtol or 1) / INDICATOR_RTOL, 1) ** (INDICATOR_ORDER / 2)
    first_count = SCAN_STEP_COUNT if equation.is_time_dependent else FIRST_STEP_COUNT
    nodes = distribute_nodes(required[[0, -1]], np.array([first_count]), required)
    particle_count, has_coarsened = get_min_particle_count(equation.dim), False
    max_count = MAX_STEP_COUNT + len(required)
    for attempt in range(MAX_PILOT_COUNT):
        errors, failure = _measure_errors(job, nodes, particle_count, attempt)
        indicators = compute_indicators(errors[:, :-1])
        counts = (indicators / target) ** (1 / INDICATOR_ORDER)
        counts = np.maximum(counts, errors[:, -1] / MAX_STEP_TIMES_RATE)
        is_last = attempt == MAX_PILOT_COUNT - 1 or len(nodes) > max_count
        if failure and is_last:
            raise failure
        if failure:
            particle_count *= 1 + isinstance(failure, CollapseError)
            # Steps that the pilot did not complete have no indicator. Those before them may have
            # been unstable while their errors looked small beside the spread that followed.
            counts = np.r_[counts.clip(2, 4), np.full(len(nodes) - 1 - len(counts), 4)]
        elif is_last or (counts.max() < 2 and (has_coarsened or counts.mean() > 0.5)):
            break
        else:
            # Coarsen only once: a longer step can be unstable where a short one shows no error.
            counts = counts.clip(1 if has_coarsened else MIN_STEP_COUNT / len(counts), 8)
            counts, has_coarsened = counts * min(max_count / counts.sum(), 1), True
        nodes = distribute_nodes(nodes, counts, required)
    return {"nodes": nodes, "resolved": np.array(indicators.max() < 4 * INDICATOR)}


def merge_times(times: Array, end: float) -> Array:
    """Return 0, the distinct `times` before `end`, and `end`."""
    inner = np.sort(times[(times > TIME_TOLERANCE * end) & (times < (1 - TIME_TOLERANCE) * end)])
    return np.unique(np.r_[0, inner[np.diff(inner, prepend=0) > TIME_TOLERANCE * end], end])


def distribute_nodes(nodes: Array, counts: Array, required: Array) -> Array:
    """Return a grid through `required` with about `counts[n]` steps in step n of `nodes`."""
    cumulative = np.r_[0, np.cumsum(counts)]
    marks, result = np.interp(required, nodes, cumulative), [required[:1]]
    for low, high, end in zip(marks[:-1], marks[1:], required[1:], strict=True):
        inner = np.linspace(low, high, max(int(np.ceil(high - low - TIME_TOLERANCE)), 1) + 1)[1:-1]
        result += [np.interp(inner, cumulative, nodes), end[None]]
    return np.concatenate(result)


def fit_guide(job: Job, nodes: Array) -> guides.Guide:
    """Fit the guide for a grid to one unguided population."""
    equation = job.engine.equation
    particle_count = max(GUIDE_PARTICLE_COUNT, get_min_particle_count(equation.dim))
    resolution = Resolution(nodes, particle_count, PARTNER_COUNT)
    batch = PopulationBatch(
        job, resolution, 1, job.create_rng("guide", len(nodes)), with_rates=True
    )
    centres, potentials, steps = [], [], []
    for arrival in batch.simulate():
        x = arrival.population["positions"].values()[0]
        centres.append(x.mean(0))
        log_growth = np.zeros(len(x)) if arrival.log_growth is None else arrival.log_growth[0]
        potentials.append(guides.fit_quadratic(x - centres[-1], log_growth))
        if arrival.start:
            increments = arrival.increments.values()[0] if arrival.increments else x[:, :0]
            start = arrival.start.values()[0] - centres[-2]
            steps.append(guides.fit_step(start, increments, x - centres[-1]))
        feature_count = min(equation.dim, guides.MAX_CROSS_TERM_DIM) ** 2 / 2 + 2 * equation.dim
        job.engine.cost.add(elements=4 * len(x) * feature_count, products=len(x) * feature_count**2)
    return guides.create_guide(centres, potentials, steps, equation.dtype)


def _measure_errors(
    job: Job, nodes: Array, particle_count: int, attempt: int
) -> tuple[Array, DivergenceError | None]:
    """Return the `Arrival.errors` of the completed steps, and any worker's failure."""
    partner_count = get_density_equation(job).partner_count
    resolution, replicas = Resolution(nodes, particle_count, partner_count), job.engine.replicas
    rng = job.create_rng("grid", attempt, nodes[-1])
    batch = PopulationBatch(job, resolution, 1, rng, with_rates=True)
    errors, failure = np.full((len(nodes), 2 * batch.equation.dim + 2), np.nan), None
    try:
        for arrival in batch.simulate():
            errors[arrival.index] = 0 if arrival.errors is None else arrival.errors
            if not np.isfinite(errors[arrival.index]).all():
                raise create_failure(batch.equation, nodes[arrival.index], arrival.population)
    except DivergenceError as error:
        failure = error
    failure, errors = share_failure(job, failure), replicas.average_workers(errors[1:])
    return errors[np.isfinite(errors).all(1)], failure


def compute_indicators(errors: Array) -> Array:
    """Return each step's relative local error, from the rows of `errors` in `particles.advance`."""
    squares, scales = np.split(errors[:, :-1], 2, 1)
    # Near a point start, an error counts against the spread that the population reaches later.
    scales = np.maximum(scales, MIN_SCALE_FRACTION * np.maximum.accumulate(scales[::-1])[::-1])
    ratios = np.divide(squares, scales, out=np.zeros_like(squares), where=scales > 0)
    return np.asarray(np.sqrt(MOTION_WEIGHT**2 * ratios.max(1) + errors[:, -1]))
