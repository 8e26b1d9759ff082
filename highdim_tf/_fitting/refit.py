"""Refit the default model for evaluations near g's time, where u has a kink or changes fast.

The value at x0 hardly depends on how well the model resolves either, so a solve does not. The refit
uses short steps toward g, and more widely dispersed paths.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._fitting.coverage import MIN_PADDING
from highdim_tf._fitting.initial_model import initialise_model
from highdim_tf._fitting.paths import TrainingPaths
from highdim_tf._fitting.regression import Regression
from highdim_tf._fitting.sweep import Sweep
from highdim_tf._model.bodies import LimitedHeads, LinearHeads
from highdim_tf._model.features import RADIUS
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.paths import Accumulator, PathState, evaluate_control, simulate_paths

# The time left to g shrinks by this factor from node to node, down to this fraction of the span.
GRADING, LAST_STEP = 0.55, 0.003
# The grid misses an initial layer if u's third difference next to g exceeds this fraction of u.
LAYER_THRESHOLD = 0.05
# Elements in the training points of a step, and the limits on the path count.
STATE_ELEMENTS, MIN_PATHS, MAX_PATHS = 2**19, 2**12, 2**13
UNIT_COUNT = 72
# In few dimensions a kink may rotate as it diffuses, as an average's does. More units resolve it.
LOW_DIMENSIONS, LOW_DIM_UNIT_COUNT = range(2, 5), 192
# A kink feature harms the gradient more than the loss shows, so it must gain this factor.
KINK_GAIN = 5.0
# A step of the sweep advances and evaluates each path about this many times.
EVALUATIONS_PER_STEP = 5
# Exploration paths start from paths with their noise scaled by 1 + this / sqrt(noise_dim).
NOISE_INFLATION = 0.9
# The covered range excludes this fraction of ordinary paths on each side, and is then padded.
TAIL_FRACTION, PADDING = 1e-3, 0.01
SAMPLE_PATHS = 4096


def needs_refit(model: ValueFunction) -> bool:
    """Return whether `model` has linear heads, and a kink or an initial layer to resolve."""
    u = model.diagnostics.track[0]
    has_layer = np.abs(np.diff(u[-4:], 3)).sum() > LAYER_THRESHOLD * np.abs(u).max()
    return isinstance(model.body, LinearHeads) and bool(model.diagnostics.kinked or has_layer)


def grade_nodes(nodes: Array, horizon: float) -> Array:
    """Refine `nodes` geometrically where a step is long relative to the time left."""
    times_left = [0.0]
    for later, earlier in pairwise(horizon - nodes[::-1]):
        nearest = later or min(LAST_STEP * horizon, earlier) * GRADING
        count = math.ceil(math.log(nearest / earlier) / math.log(GRADING) - 1e-6)
        times_left += [*np.geomspace(nearest, earlier, count + 1)[1:-1], earlier]
    added = horizon - np.array(times_left)
    return np.union1d(nodes, added[np.abs(added[:, None] - nodes).min(1) > 1e-9 * horizon])


def refit_model(job: Job, old: ValueFunction, budget: float) -> ValueFunction | None:
    """Return the refitted model, or None if `budget` allows no more paths than a solve uses."""
    engine, equation, rng = job.engine, job.engine.equation, job.create_rng("refit")
    nodes = grade_nodes(old.nodes, equation.horizon)
    affordable_count = budget / (EVALUATIONS_PER_STEP * len(nodes) * engine.estimate_step_cost())
    path_count = int(
        min(np.clip(STATE_ELEMENTS // equation.state_dim, MIN_PATHS, MAX_PATHS), affordable_count)
    )
    if path_count < MIN_PATHS // 2:
        return None
    pilot = PilotRun(engine, nodes, min(path_count, SAMPLE_PATHS), rng, old, None)
    near = pilot.pool
    far = _sample_end_points(
        job, old, 1 + NOISE_INFLATION / math.sqrt(equation.diffusion.noise_dim), rng
    )
    pilot.pool = np.concatenate([near, pilot.sample_points(far, 2 * len(near))])
    units = LOW_DIM_UNIT_COUNT if equation.state_dim in LOW_DIMENSIONS else UNIT_COUNT
    model = initialise_model(pilot, max(units, old.body.width - old.features.count))
    model = model.add_limits() if isinstance(old.body, LimitedHeads) else model
    paths = TrainingPaths(engine, model, path_count, rng, old, pilot.pool)
    Sweep(job, model, paths, Regression(engine, model, KINK_GAIN), 2, "refit").run()

    ordinary = np.concatenate([near, _sample_end_points(job, old, 1, rng)])
    features = engine.build_design(model, pilot.sample_batch(ordinary, len(ordinary)))[
        "features"
    ].values()
    ranges = np.nanquantile(features, [TAIL_FRACTION, 1 - TAIL_FRACTION], axis=0)
    # A feature may have an interior extremum that paths seldom reach.
    nearer = pilot.sample_batch(_shrink_toward(equation.centre, ordinary, rng), len(near))
    inner = engine.build_design(model, nearer)["features"].values()
    ranges = np.stack([np.minimum(ranges[0], inner.min(0)), np.maximum(ranges[1], inner.max(0))])
    is_checked = (model.diagnostics.importance > 0) | (np.arange(ranges.shape[1]) == RADIUS)
    padding = np.where(is_checked, PADDING * (ranges[1] - ranges[0]) + MIN_PADDING, np.inf)
    model.diagnostics.covered = np.tile(ranges + np.stack([-padding, padding]), (len(nodes), 1, 1))
    return model.replace(policy=old.policy)


def _shrink_toward(centre: Array, points: Array, rng: np.random.Generator) -> Array:
    """Return a random point between `centre` and the midpoint to each of `points`."""
    return np.asarray(centre + (points - centre) * rng.uniform(0, 0.5, (len(points), 1)))


def _sample_end_points(
    job: Job, guide: ValueFunction, noise_scale: float, rng: np.random.Generator
) -> Array:
    """Return the finite end points of paths whose increments are scaled by `noise_scale`."""
    engine = job.engine
    x = engine.sample_starts(
        min(SAMPLE_PATHS, STATE_ELEMENTS // engine.equation.state_dim + 256), rng
    )
    return simulate_paths(engine, guide.nodes, x, rng, _EndPoints(guide, noise_scale, rng))


@dataclass
class _EndPoints(Accumulator[Array]):
    model: ValueFunction
    noise_scale: float
    rng: np.random.Generator

    def advance(self, state: PathState) -> None:
        control = evaluate_control(state.engine, self.model, state.start_time, state.x, self.rng)
        state.advance(control, scale=self.noise_scale)

    def finalize(self, state: PathState) -> Array:
        points, g = state.x.numpy(), state.engine.evaluate_g(state.x)["u"].values()
        return points[np.isfinite(g) & np.isfinite(points).all(1)]
