"""Find separate clusters among the points that paths visit, so that `covers` excludes the gaps.

A continuous path from one point visits a connected set. Jumps, the moves of events, draws of y and
a multimodal `x0_sample` can each leave gaps, which the ranges of the features would span.
"""

from itertools import pairwise

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import subdivide_grid
from highdim_tf._fitting.coverage import PADDING
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._problem.samplers import BuiltinSampler
from highdim_tf._simulation import stepping
from highdim_tf._simulation.engine import Engine

# The sample has about this many elements, within these bounds on its number of paths.
SAMPLE_ELEMENTS, MIN_PATHS, MAX_PATHS = 2**19, 256, 4096
MIN_STEPS = 32
# A gap is GAP_RATIO times as wide as the NEIGHBOUR_COUNT nearest points on one side of it, which
# has a probability of 4^-16 where the density is smooth, and at least MIN_GAP standard deviations.
NEIGHBOUR_COUNT, GAP_RATIO, MIN_GAP = 16, 3.0, 0.05
# Gaps are sought along this many principal axes, and along each coordinate up to this dimension.
PRINCIPAL_AXES, MAX_COORDINATES = 8, 128
MAX_CLUSTERS = 64
# The quantile of the displacements in one step that measures continuous motion and not jumps.
DISPLACEMENT_QUANTILE = 0.1


def may_have_clusters(equation: Equation) -> bool:
    is_multimodal = not isinstance(equation.problem.x0_sample, BuiltinSampler | None)
    has_moves = any(event.move for event in equation.events)
    reads_y = equation.source.names & {"u_y", "grad_u_y"}
    return bool(equation.jump_process or has_moves or reads_y or is_multimodal)


def find_clusters(
    engine: Engine, model: ValueFunction, rng: np.random.Generator, is_bounded: bool
) -> tuple[Array, Array] | None:
    """Return axes `[dim, axis]` and boxes `[cluster, low or high, axis]`, or None for one cluster.

    Unless `is_bounded`, the outermost boxes are unbounded on their outer sides.
    """
    points, displacements = _sample_paths(engine, model, rng)
    if len(points) <= 2 * NEIGHBOUR_COUNT:
        return None
    axes = _choose_axes(points)
    projections = points @ axes
    # A deterministic coordinate takes only its values on the nodes, but passes all between them.
    step_lengths = np.nan_to_num(np.abs(displacements @ axes))
    resolution = np.quantile(step_lengths, DISPLACEMENT_QUANTILE, axis=1).max(0)
    min_gaps = np.maximum(2 * resolution, MIN_GAP * projections.std(0))
    min_gaps += 1e-5 * np.abs(projections).max(0) + 1e-30

    clusters: list[Array] = []
    pending, split_axes = [projections], set[int]()
    while pending:
        cluster = pending.pop(0)
        ratios, midpoints = _measure_gaps(cluster, min_gaps)
        if not ratios.any() or len(clusters) + len(pending) + 2 > MAX_CLUSTERS:
            clusters.append(cluster)
            continue
        split_axes.update(np.flatnonzero(ratios).tolist())
        is_below = cluster[:, ratios.argmax()] < midpoints[ratios.argmax()]
        pending += [cluster[is_below], cluster[~is_below]]
    if not split_axes:
        return None

    low, high = (np.stack([reduce(c, 0) for c in clusters]) for reduce in (np.min, np.max))
    # A small cluster understates its extent, so it is padded in proportion to the largest one.
    extent = np.maximum(high - low, np.ptp(max(clusters, key=len), axis=0))
    padding = np.maximum(PADDING * extent, resolution + min_gaps / 8)
    boxes = np.stack([low - padding, high + padding], 1)
    # A few outliers of one cluster say nothing about where it ends.
    if not is_bounded or sum(len(cluster) > NEIGHBOUR_COUNT for cluster in clusters) < 2:
        boxes[:, 0][low == low.min(0)], boxes[:, 1][high == high.max(0)] = -np.inf, np.inf
    indices = sorted(split_axes)
    return axes[:, indices], boxes[:, :, indices]


def _sample_paths(
    engine: Engine, model: ValueFunction, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return each path's x at one random time, and displacements `[step, path, dim]` of a few."""
    equation, substeps = engine.equation, engine.equation.substeps
    nodes = subdivide_grid(model.nodes, -(-MIN_STEPS // (len(model.nodes) - 1)))
    path_count = int(np.clip(SAMPLE_ELEMENTS // equation.state_dim, MIN_PATHS, MAX_PATHS))
    x = engine.sample_starts(path_count, rng, model.feature_count)
    x = x.shard_like(_move_to_draws(equation, x.numpy(), rng), equation.dtype)
    # Index 0 is the start, before any event. Odd indices are departures and even ones arrivals.
    weights = np.r_[equation.horizon / MIN_STEPS, np.repeat(np.diff(nodes), 2) / 2]
    sample_index = rng.choice(len(weights), x.size, p=weights / weights.sum())
    points, displacements = x.values(), []
    displacement_count = max(SAMPLE_ELEMENTS // (len(nodes) * equation.state_dim), 8)
    for step, (start, end) in enumerate(pairwise(nodes)):
        x = engine.apply_event_moves(x, start)
        departure, control = x.values(), None
        if equation.has_gradient_term:
            control = engine.evaluate_model(model, start, 1, x, rng).get("control")
        ticks = subdivide_grid(np.array([start, end]), substeps)
        noise = engine.sample_noise(x, ticks, rng)
        if engine.path_proposal and engine.path_proposal.extra_rate:
            # Training paths take rare jumps at a raised rate.
            noise.extra_rate = engine.path_proposal.extra_rate
            noise.boosted = x.shard_like(np.arange(x.size) % 2 == 0, bool)
        step_inputs = engine.prepare_step(noise, (0, substeps), substeps)
        x = engine.run(stepping.advance, x=x, step_inputs=step_inputs, control=control)["x"]
        arrival = x.values()
        for index, states in enumerate((departure, arrival), 2 * step + 1):
            points[sample_index == index] = states[sample_index == index]
        displacements.append((arrival - departure)[:displacement_count, : equation.dim])
    return points[np.isfinite(points).all(1), : equation.dim], np.stack(displacements)


def _move_to_draws(equation: Equation, starts: Array, rng: np.random.Generator) -> Array:
    """Move a fraction of `starts` to draws of y, and on from there, as training paths are."""
    terms = [term for term in equation.source.terms if {"u_y", "grad_u_y"} & set(term.h.names)]
    for term in 3 * terms:
        offsets = term.sample(len(starts), rng.integers(2**31, size=2, dtype=np.int32))
        is_moved = rng.random(len(starts)) < 0.3 / len(terms)
        draws = offsets + term.shifted * starts[:, : equation.dim]
        starts[is_moved, : equation.dim] = draws[is_moved]
    return np.asarray(equation.confine(starts))


def _choose_axes(points: Array) -> Array:
    """Return `[dim, axis]`: coordinate axes, and principal axes of the standardised points."""
    dim, scale = points.shape[1], points.std(0)
    if dim == 1:
        return np.ones((1, 1))
    scale = np.where(scale > 1e-6 * np.abs(points).max(0), scale, np.inf)
    standardised = (points - points.mean(0)) / scale
    principal = np.linalg.svd(standardised, full_matrices=False).Vh[:PRINCIPAL_AXES] / scale
    # The coordinates that are furthest from normal are the most likely to have gaps.
    indices = np.argsort(-np.abs((standardised**4).mean(0) - 3))[:MAX_COORDINATES]
    return np.c_[np.arange(dim)[:, None] == indices, principal.T]


def _measure_gaps(projections: Array, min_gaps: Array) -> tuple[Array, Array]:
    """Return, per axis, the widest gap in units of `min_gaps` (0 if none) and its midpoint."""
    count, axis_count = NEIGHBOUR_COUNT, projections.shape[1]
    if len(projections) <= count + 1:
        return np.zeros(axis_count), np.zeros(axis_count)
    values = np.sort(projections, axis=0)
    gaps, spans = np.diff(values, axis=0), values[count:] - values[:-count]
    missing = np.full((count, axis_count), np.inf)
    denser_span = np.minimum(np.r_[missing, spans[:-1]], np.r_[spans[1:], missing])
    ratios = np.where(gaps > np.maximum(GAP_RATIO * denser_span, min_gaps), gaps / min_gaps, 0)
    widest = ratios.argmax(0), np.arange(axis_count)
    return ratios[widest], values[widest] + gaps[widest] / 2
