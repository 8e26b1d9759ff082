"""Search for the branches of an equation with a gradient term, before any model is fitted.

A branch is a solution without noise from one start: a local optimum of a control, or one of the
characteristics that cross at a shock.
"""

import numpy as np

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Arrays
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import MAX_STEPS, make_grid, subdivide_grid
from highdim_tf._pilot.characteristics import find_characteristics
from highdim_tf._pilot.costate_descent import compute_costs
from highdim_tf._pilot.initial_costates import CostateSampler
from highdim_tf._pilot.line_solver import expand_components
from highdim_tf._pilot.local_optima import OptimumSearch, concatenate_rows
from highdim_tf._pilot.pilot_paths import Drift, simulate_pilot_paths
from highdim_tf._pilot.rollout import Rollout, StraightRollout
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards

# The steps double from the first count up to the second, until the drift is resolved.
MIN_STEPS, MAX_SEARCH_STEPS = 12, 384
# Results are checked on this many times as many steps.
REFINEMENT = 4
# The drift is resolved if twice the steps move the end points by less than this fraction.
STEP_TOLERANCE = 0.2
PILOT_PATHS, REGION_STARTS, COMPONENT_SCALE = 64, 12, 1e-3
UNBOUNDED_MESSAGE = (
    "The solution blows up within tspan={tspan}: the gradient term of f acts as a control whose "
    "objective is unbounded, because g or f grows faster in x than the cost of that control. "
    "Shorten tspan, or bound g or the control."
)


def has_branches(equation: Equation) -> bool:
    """Whether the search applies: f reads its own gradient."""
    f = equation.source.f
    return bool(f and "d_grad_u" in f.traced.outputs)


def search_branches(
    engine: Engine, rng: np.random.Generator, explore_drift: Drift | None, max_work: float
) -> Arrays:
    """Return a table with a row per branch, or nothing if each start has only one.

    `start_index` tells the start of each row. The `starts`, `nodes`, `scale`, `sign` and
    `is_unbounded` belong to the whole table.
    """
    equation, max_work = engine.equation, engine.work + max_work
    nodes = make_grid(equation, equation.horizon / MIN_STEPS)
    # All workers take the same samples, and the search makes no collective call.
    shared = engine.replicas.broadcast(_sample_paths(engine, nodes, rng, explore_drift))
    rng, scale = np.random.default_rng(shared["seed"]), shared["scale"]
    starts = equation.centre[None]
    if equation.is_region:
        starts = np.concatenate([starts, equation.sample_starts(REGION_STARTS - 1, rng)])
    points = shared["points"]
    if equation.coupling:
        # A local optimum of a component that this one reads changes this one too.
        components = equation.coupling.find_dependencies(int(equation.centre[-1]))
        starts = np.concatenate([starts, expand_components(equation, starts[:1])[components[1:]]])
        # With this scale, a path is always nearest to a trajectory of its own component.
        points[:, -1], scale[-1] = rng.choice(components, len(points)), COMPONENT_SCALE
    with np.errstate(all="ignore"):
        sampler = CostateSampler(Rollout(engine, nodes), points, scale, rng)
        table = _search(sampler, starts, shared["drifts"], max_work)
    return engine.replicas.broadcast(table)


def raise_if_unbounded(equation: Equation, table: Arrays) -> None:
    if "is_unbounded" in table:
        raise DivergenceError(UNBOUNDED_MESSAGE.format(tspan=equation.problem.tspan))


def _search(sampler: CostateSampler, starts: Array, drifts: Array, max_work: float) -> Arrays:
    """Return the table of `search_branches`, from local optima or else from characteristics."""
    equation, (x, costates) = sampler.equation, sampler.probes
    control, shifted = (
        sampler.rollout.evaluate_source(x, costates, shift)["control"] for shift in (0, 0.37)
    )
    reads_u = not np.allclose(control, shifted, 1e-3, 0, equal_nan=True)
    if not (sampler.sign or (reads_u and not equation.coupling)):
        return {}
    if sampler.sign:
        coarse = sampler.rollout
        rollout = sampler.rollout = _resolve_drift(coarse, sampler.probes[0])
        drifts = np.repeat(drifts, rollout.step_count // coarse.step_count, 1)
        if _is_homogeneous(equation):
            # By the Hopf-Lax formula an optimal costate is then constant, so one step is exact.
            sampler.rollout = StraightRollout(rollout.engine, rollout.nodes[[0, -1]])
            drifts = drifts.mean(1, keepdims=True)
        search = OptimumSearch(sampler, max_work)
        labels = starts[:, -1] if equation.coupling else np.zeros(len(starts))
        groups = np.split(starts, np.flatnonzero(np.diff(labels)) + 1)
        tables = [table for group in groups for table in search.find_optima(group, drifts)]
        # Only then does the cost of a rollout bound u.
        is_exact = not (
            reads_u
            or equation.source.nonlocal_count
            or equation.is_stationary
            or equation.is_logarithm
        )
        refined = type(search.rollout)(
            rollout.engine, subdivide_grid(search.rollout.nodes, REFINEMENT)
        )
        for start, table in zip(starts, tables, strict=True):
            if is_exact and search.is_unbounded(start, table["costates"][0], refined):
                return {"is_unbounded": np.array(True)}
        if _skips_running_cost(search, refined, starts, tables):
            rollout = sampler.rollout = refined
            search = OptimumSearch(sampler, max_work)
            tables = list(map(search.refine_optima, starts, tables, strict=True))
        if all(len(table["costs"]) == 1 for table in tables):
            return {}
        tables = list(map(search.add_noise_statistics, starts, tables, strict=True))
        if search.rollout is not rollout:
            straight = StraightRollout(rollout.engine, rollout.nodes)
            for start, table in zip(starts, tables, strict=True):
                table["costates"] = np.repeat(table["costates"], rollout.step_count, 1)
                outputs = straight.integrate(start, table["costates"])
                table |= {name: outputs[name] for name in ("states", "controls")}
    else:
        rollout = sampler.rollout
        tables = [find_characteristics(rollout, start, sampler.scale) for start in starts]
        if all(len(table["values"]) == 1 for table in tables):
            return {}
    counts = [len(table["states"]) for table in tables]
    return concatenate_rows(*tables) | {
        "start_index": np.repeat(np.arange(len(starts)), counts),
        "starts": starts,
        "nodes": rollout.nodes,
        "scale": sampler.scale,
        "sign": np.array(sampler.sign),
    }


def _skips_running_cost(
    search: OptimumSearch, refined: Rollout, starts: Array, tables: list[Arrays]
) -> bool:
    """Whether rival optima cost far more on `refined`, as when a step jumps over a ridge of f.

    Steps must be exact, so that no trajectory leaves its well on the other grid.
    """
    equation = search.equation
    if not (equation.source.varies_in_x and equation.diffusion.is_exact):
        return False
    for start, table in zip(starts, tables, strict=True):
        if len(costs := table["costs"]) > 1:
            costates = np.repeat(table["costates"], REFINEMENT, 1)
            changes = compute_costs(refined.integrate(start, costates), search.sign) - costs
            if (np.abs(changes - changes[0]) > costs - costs[0]).any():
                return True
    return False


def _is_homogeneous(equation: Equation) -> bool:
    """Whether nothing but g depends on t, x or u."""
    coefficients = equation.diffusion.coefficients
    is_constant = not (
        equation.problem.process or any(coefficient.bound for coefficient in coefficients)
    )
    has_conditions = equation.has_dirichlet_or_events or equation.box or equation.obstacle
    return (
        is_constant
        and not (has_conditions or equation.parameters)
        and equation.source.names == {"grad_u"}
    )


def _sample_paths(
    engine: Engine, nodes: Array, rng: np.random.Generator, explore_drift: Drift | None
) -> Arrays:
    """Return `points` of uncontrolled paths, their `scale`, and `explore_drift` by step."""
    equation, drifts = engine.equation, []
    points = simulate_pilot_paths(engine, nodes, PILOT_PATHS, rng, from_x0=True).points
    points = np.where(np.isfinite(points), points, equation.centre)
    low, high = np.quantile(points, [0.16, 0.84], 1)
    scale, centre = ((high - low) / 2).max(0), np.abs(equation.centre)
    is_noisy = scale > 1e-6 * centre
    fallback = scale[is_noisy].mean() if is_noisy.any() else 0.03 * max(centre.max(), 1)

    def record_drift(s: float, x: Shards) -> Shards | None:
        assert explore_drift
        drift = explore_drift(s, x)
        drifts.append(finite_or_zero(drift.values()).mean(0) if drift else 0 * centre)
        return drift

    if explore_drift:
        simulate_pilot_paths(engine, nodes, PILOT_PATHS, rng, record_drift, from_x0=True)
    return {
        "points": points.reshape(-1, equation.state_dim),
        "scale": np.where(is_noisy, scale, fallback),
        "drifts": np.reshape(drifts, (-1, len(nodes) - 1, equation.state_dim)),
        "seed": rng.integers(2**63, size=1),
    }


def _resolve_drift(rollout: Rollout, points: Array) -> Rollout:
    """Double the steps until uncontrolled trajectories from some of `points` converge."""
    points = points[:8]

    def integrate_to_end(rollout: Rollout) -> Array:
        costates = np.zeros((len(points), rollout.step_count, points.shape[1]))
        return rollout.integrate(points, costates)["states"][:, -1]

    if rollout.equation.diffusion.is_exact:
        return rollout
    end = integrate_to_end(rollout)
    while 2 * rollout.step_count <= min(MAX_SEARCH_STEPS, MAX_STEPS):
        refined = Rollout(rollout.engine, subdivide_grid(rollout.nodes, 2))
        refined_end = integrate_to_end(refined)
        distance = np.abs(refined_end - points).sum(1) + np.abs(points - points.mean(0)).sum(1)
        if np.mean(np.abs(refined_end - end).sum(1) <= STEP_TOLERANCE * distance) > 0.7:
            break
        rollout, end = refined, refined_end
    return rollout
