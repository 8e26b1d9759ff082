"""Design an untrained model from the region that a pilot found, and from g's behaviour there."""

from dataclasses import replace

import numpy as np

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array
from highdim_tf._fitting.boundary_design import design_boundary_layer
from highdim_tf._model.bodies import LinearHeads
from highdim_tf._model.design import (
    POINTS_PER_COEFFICIENT,
    design_features,
    find_clipping_limits,
    initialise_units,
    standardise_features,
)
from highdim_tf._model.features import PAYOFF, RADIUS, ClippedCoordinates
from highdim_tf._model.links import LogLink, NegativeLogLink
from highdim_tf._model.pilot_statistics import PilotStatistics
from highdim_tf._model.time_basis import TimeBasis
from highdim_tf._model.value_function import ValueFunction, build_heads_for_g
from highdim_tf._pilot.guided_pilot import GuidedPilot
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._simulation import kernels
from highdim_tf._simulation.replicas import Replicas, Shards

# The gradient samples per function, and per step along the paths: enough to identify a few indices.
GRADIENT_SAMPLES, CARRIED_SAMPLES = 256, 64
# The training paths needed per coordinate to fit a polynomial in each.
PATHS_PER_COORDINATE = 128
# log u may exceed the largest log g by this much, which keeps an extrapolation finite.
LOG_CEILING_MARGIN = 12
# The truncation radius lies this fraction of the sample's range beyond it.
RADIUS_MARGIN = 0.3
# Where a kernel propagates u, the truncation radius is this quantile of the sample's radii, unless
# F would change g beyond it by this fraction of g's maximum.
PROPAGATION_QUANTILE, MAX_OUTER_CHANGE = 0.99, 0.2
# Features that leave this fraction of the pilot's gradients unexplained cannot represent u.
MAX_UNEXPLAINED = 0.03
# For a Poisson regression, the features' importances are raised to this power.
POISSON_IMPORTANCE_POWER = 4
# For a log link, the relative residual of a linear fit to log g must be below this times that of g.
LOG_LINEARITY_RATIO = 0.1
# The number of segments searched for a kink. At a tenth of the step, the scaled second difference
# is at least 5 times as large on a kink, and about equal where g is smooth. Below the last fraction
# of g's magnitude, it may be rounding error.
SEARCHED_STEPS, KINK_RATIO, MIN_CURVATURE = 16, 4.0, 0.05


def initialise_model(
    pilot: PilotRun, units: int, regression_paths: int = 0, allow_log_link: bool = False
) -> ValueFunction:
    """Return a model with `units` hidden units that equals g at every step.

    It may get as many polynomial regressors as `regression_paths` training paths can determine.
    """
    engine, equation = pilot.engine, pilot.equation
    sample_size = int(np.clip(2**20 // equation.state_dim, 256, 2048))
    halves = [
        pilot.sample_points(points, sample_size // 2)
        for points in (pilot.main_paths.visited_points, pilot.pool)
    ]
    x = pilot.sample_batch(np.concatenate(halves), sample_size)
    payoff_outputs = engine.evaluate_g(x)
    payoff = payoff_outputs["u"].values()
    usable = np.isfinite(payoff)
    g, kinks = payoff[usable], _score_kinks(pilot, x, payoff)[usable]
    if isinstance(pilot, GuidedPilot):
        # A kink that the trajectories cross on their way is not a kink of u.
        kinks = kinks * _score_kinks(pilot, pilot.main_paths.end, pilot.main_paths.payoff).any()
    boundary, boundary_gradients = (
        design_boundary_layer(pilot, x) if equation.dirichlet else (None, [])
    )
    allow_log_link = allow_log_link and not (
        equation.has_dirichlet_or_events or equation.is_logarithm
    )
    log_link = allow_log_link and pilot.amplifies_tails and _falls_to_zero(g)
    # Ahead of a front, relative errors are large, and would give the residual a heavy tail.
    log_link &= not pilot.propagates
    # A policy needs the Hessian to the same relative accuracy wherever paths go.
    log_link |= bool(
        allow_log_link and equation.feedback and _is_exponential(x.values()[usable], g)
    )
    is_poisson = bool(allow_log_link and equation.growth_rate_at_zero)
    log_link |= is_poisson
    link = NegativeLogLink if g.max() < 0 else LogLink
    if log_link:
        g = np.log(np.abs(g).clip(np.finfo(equation.dtype).tiny))

    additive = PATHS_PER_COORDINATE * equation.state_dim <= regression_paths
    points = x.numpy()[usable]
    gradients = _sample_gradients(
        pilot,
        x,
        payoff_outputs,
        regression_paths > 0 and equation.has_gradient_term,
        boundary_gradients,
    )
    limits = (
        equation.jump_process
        and pilot.log_floor is None
        and find_clipping_limits(pilot.main_paths.visited_points)
    )
    if limits:
        points = points.clip(*limits).astype(points.dtype)
        gradients = [(locations.clip(*limits), derivatives) for locations, derivatives in gradients]
    features, importance, unexplained = design_features(
        points,
        gradients,
        equation.dim,
        additive,
        g if kinks.any() or is_poisson else None,
        pilot.log_floor,
    )
    if isinstance(pilot, GuidedPilot) or is_poisson:
        importance[PAYOFF] = 0
    if limits:
        clipping = ClippedCoordinates(dtype=equation.dtype, low=limits[0], high=limits[1])
        features = features.replace(clipping=clipping)
    if equation.coupling:
        # Each component has its own head, so no unit needs the component index.
        importance[features.blocks[0].kernel[0][-1] == 1] = 0
    basis = TimeBasis.from_nodes(equation, pilot.nodes, kinked=bool(kinks.any()))
    model = ValueFunction.from_g(equation, basis, features)
    model = model.replace(edge=boundary) if boundary else model
    if log_link:
        active = link(dtype=equation.dtype, active=True, ceiling=g.max() + LOG_CEILING_MARGIN)
        model = model.replace(link=active)
    sample = engine.build_design(model, x)["features"].values()[usable]
    sample, varies = standardise_features(features, sample)
    importance = importance * varies
    if is_poisson and unexplained <= MAX_UNEXPLAINED:
        # Units on irrelevant features would have spurious peaks between the training points.
        importance = importance**POISSON_IMPORTANCE_POWER

    body = model.body
    assert isinstance(body, LinearHeads)
    body.units[0].assign(**initialise_units(sample, importance, units, pilot.rng, kinks))
    body.assign(heads=build_heads_for_g(features, body.units, pilot.nodes))
    model.pilot_stats = replace(pilot.pilot_stats, unexplained=unexplained)
    if pilot.amplifies_tails:
        radius = sample[:, RADIUS]
        limit = radius.max() + RADIUS_MARGIN * np.ptp(radius)
        # A spurious tail beyond the training points would swamp an integral, or start a front.
        if equation.is_logarithm:
            limit = radius.max()
        elif pilot.propagates:
            inner_limit = np.quantile(radius, PROPAGATION_QUANTILE)
            changes = _estimate_relative_changes(pilot, model, x)[usable]
            is_stationary = changes[radius >= inner_limit].mean() < MAX_OUTER_CHANGE
            limit = inner_limit if is_stationary else limit
        model.assign(truncation_radius=limit)
    model.diagnostics.scale = pilot.pilot_stats.scale
    model.diagnostics.kinked, model.diagnostics.importance = bool(kinks.any()), importance
    if model.obstacle:
        model.obstacle.assign(floor=_find_value_floor(pilot, model, x, payoff))
    return broadcast_model(engine.replicas, model)


def has_missing_features(model: ValueFunction) -> bool:
    """Return whether the features fail to explain u's gradients. Never true for d <= 2."""
    return len(model.features.centre) > 2 and bool(model.pilot_stats.unexplained > MAX_UNEXPLAINED)


def broadcast_model(replicas: Replicas, model: ValueFunction) -> ValueFunction:
    """Return the first worker's model on every worker. Its layers may differ from `model`'s."""
    if replicas.worker_count == 1:
        return model
    first = ValueFunction.from_state(replicas.broadcast(model.to_state()), model.approximant.graphs)
    first.pilot_stats = PilotStatistics.from_arrays(
        replicas.broadcast(model.pilot_stats.to_arrays())
    )
    return first


def _estimate_relative_changes(pilot: PilotRun, model: ValueFunction, x: Shards) -> Array:
    """Return F at u = g times the span, relative to g's maximum, up to 1. `model` equals g."""
    horizon = pilot.equation.horizon
    outputs = pilot.engine.evaluate_model(model, horizon / 2, 1, x, pilot.rng)
    source, g = (np.abs(finite_or_zero(outputs[name].values())) for name in ("source", "u"))
    return np.minimum(horizon * source / (g.max() + 1e-300), 1)


def _falls_to_zero(g: Array) -> bool:
    return bool(g.min() >= 0 and 0 < np.quantile(g, 0.02) < g.max() / 5)


def _is_exponential(x: Array, g: Array) -> bool:
    """Return whether `g` has one sign, and log |g| is far closer to linear in `x` than g."""
    if g.min() * g.max() <= 0 or len(g) < POINTS_PER_COEFFICIENT * x.shape[1]:
        return False
    columns, design = np.c_[g, np.log(np.abs(g))], np.c_[x - x.mean(0), np.ones(len(g))]
    plain, logged = (columns - design @ np.linalg.lstsq(design, columns)[0]).var(0) / columns.var(0)
    return bool(logged < LOG_LINEARITY_RATIO * plain)


def _score_kinks(pilot: PilotRun, x: Shards, g: Array) -> Array:
    """Return a score of each point's proximity to a kink or jump of g; all zero if g is smooth.

    Second differences of a smooth function shrink with the square of the step.
    """
    points = x.numpy()
    step = pilot.sample_points(points, len(points)) - pilot.sample_points(points, len(points))

    def compute_curvature(step_fraction: float) -> Array:
        ends = (
            x.shard_like(points + sign * step_fraction * step, points.dtype) for sign in (1, -1)
        )
        up, down = (pilot.engine.evaluate_g(end)["u"].values() for end in ends)
        second = np.nan_to_num(np.abs(up + down - 2 * g), posinf=0)
        return np.where(second > 1e-5 * np.abs(g), second / step_fraction**2, 0)

    fine, coarse = compute_curvature(0.01), compute_curvature(0.1)
    clipped_fine = np.minimum(fine, 30 * np.quantile(coarse, 0.99))
    if clipped_fine @ clipped_fine > 3 * (coarse @ coarse):
        return coarse
    # Few short steps cross a kink, so the sample may miss it. Search where the curvature is
    # largest.
    rows = np.argsort(-coarse)[: SEARCHED_STEPS * len(x)]
    lines = points[rows] + np.linspace(-0.1, 0.1, 21)[:, None, None] * step[rows]
    along = pilot.engine.evaluate_g(x.shard_like(lines.reshape(-1, points.shape[1]), points.dtype))[
        "u"
    ]
    max_curvature = np.abs(np.diff(along.values().reshape(len(lines), -1), 2, 0)).max(0) / 0.01**2
    is_kink = max_curvature > KINK_RATIO * np.maximum(
        coarse[rows], MIN_CURVATURE * np.nanmax(np.abs(g))
    )
    return coarse * (is_kink.mean() > 0.5)


def _find_value_floor(pilot: PilotRun, model: ValueFunction, x: Shards, g: Array) -> float:
    """Return the minimum of `g`, if g is flat there and the source cannot push u below it."""
    engine, minimum = pilot.engine, np.nanmin(g)
    if (
        np.mean(g == minimum) < 0.01
        or pilot.equation.source.nonlocal_count
        or pilot.equation.has_dirichlet_or_events
        or pilot.equation.robin
    ):
        return -np.inf
    u = x.shard_like(np.full(x.size, minimum), engine.dtype)
    zero_gradient = x.shard_like(np.zeros(x.numpy().shape), engine.dtype)
    for s in pilot.nodes[:: max(len(pilot.nodes) // 4, 1)]:
        source = engine.evaluate_source(
            model, engine.prepare_source(model, s, 1, x), x, u, zero_gradient
        )["source"]
        if (source.values() < 0).any():
            return -np.inf
    return float(minimum)


def _sample_gradients(
    pilot: PilotRun,
    x: Shards,
    payoff: dict[str, Shards],
    has_gradient_term: bool,
    further: list[tuple[Array, Array]],
) -> list[tuple[Array, Array]]:
    """Return (points, gradients) of g, of f, and of g propagated back along the paths.

    With `has_gradient_term`, also of f through its `grad_u`, which can couple coordinates that g
    keeps separate. `further` holds extra samples.
    """
    engine, equation, pilot_paths = pilot.engine, pilot.equation, pilot.main_paths

    def sample(at: Array, gradients: Array, count: int = GRADIENT_SAMPLES) -> tuple[Array, Array]:
        rows = pilot.rng.permutation(np.flatnonzero(gradients.any(1)))[:count]
        return at[rows].astype(np.float64), gradients[rows].astype(np.float64)

    if isinstance(pilot, GuidedPilot):
        # Only the branch of g on which the trajectories end shapes u along them.
        samples = [sample(pilot_paths.end.numpy(), pilot_paths.payoff_gradient.numpy())]
        if pilot.trajectories.hessians:
            # A narrow cloud says little about other points, but g's quadratic expansion does.
            for s in (equation.horizon, 0.0):
                samples.append(sample(x.numpy(), pilot.trajectories.get_costate(s, x).numpy()))
    else:
        samples = [sample(x.numpy(), payoff["gradient"].numpy())]
    samples += [sample(*each) for each in further]
    if equation.source.varies_in_x:
        slopes = engine.differentiate_source(0.4 * equation.horizon, x)["gradient"]
        samples.append(sample(x.numpy(), slopes.numpy()))
    if has_gradient_term and not isinstance(pilot, GuidedPilot):
        control = finite_or_zero(
            engine.differentiate_source(0.6 * equation.horizon, x)["control"].numpy()
        )
        length = np.linalg.norm(control / pilot.pilot_stats.scale, axis=1, keepdims=True)
        step = 0.05 * control / length.clip(1e-30)
        ends = (x.shard_like(x.numpy() + sign * step, equation.dtype) for sign in (1, -1))
        up, down = (engine.evaluate_g(end)["gradient"].values() for end in ends)
        samples.append(sample(x.numpy(), (up - down) * length))
    if pilot_paths.steps:
        slopes, propagated = pilot_paths.payoff_gradient, []
        for at, noise in reversed(pilot_paths.steps):
            times = engine.get_step_times(*noise.fine_nodes[[0, -1]])
            total = engine.sum_increments(noise, 0, len(noise.increments))
            adjoint = engine.run(kernels.pull_back, x=at, noise=total, times=times, gradient=slopes)
            slopes = adjoint["gradient"]
            propagated.append(sample(at.numpy(), slopes.numpy(), CARRIED_SAMPLES))
        points, gradients = map(np.concatenate, zip(*propagated, strict=True))
        samples.append(sample(points, gradients))
    return samples
