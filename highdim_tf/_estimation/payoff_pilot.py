"""A pilot batch of model-free paths, which tunes the variance reduction of later batches."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.archive import select_by_prefix
from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation.moments import compute_inverse_roots, solve_ridge_coefficients
from highdim_tf._estimation.residual import Level, compute_path_weights
from highdim_tf._estimation.sobol_paths import FIRST_POINTS, get_max_points, sample_sobol_paths
from highdim_tf._pilot.rare_events import DEFENSIVE_FRACTION, RareEvents
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.conditioning import NotPassiveError, find_passive_coordinate
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.feynman_kac import simulate_payoffs
from highdim_tf._simulation.martingale_variate import (
    LINEAR_VARIATES,
    VARIATE_NAMES,
    MartingaleVariate,
    create_martingale_variate,
)
from highdim_tf._simulation.quasi_random import has_leading_direction

PASSIVE_PREFIX, VARIATE_PREFIX = "passive_", "hedge_"
# Prevents huge, opposite coefficients on nearly collinear martingale increments.
RIDGE_PENALTY = 1e-4


@dataclass(frozen=True)
class PayoffPilot:
    mean: float
    g_magnitude: float
    # The engine's work at the end of the pilot.
    start_work: float
    # The combination of the Brownian motions that gets the leading Sobol coordinates.
    direction: Array | None
    passive: Arrays
    control_variate: MartingaleVariate | None
    rare_events: RareEvents


def run_payoff_pilot(job: Job, level: Level, rare_events: RareEvents) -> PayoffPilot:
    outputs = job.run_checkpointed("payoff pilot", _measure_payoffs, job, level, rare_events)
    passive = select_by_prefix(outputs, PASSIVE_PREFIX)
    variate_fields = select_by_prefix(outputs, VARIATE_PREFIX)
    if rare_events.proposal and outputs.get("guard_suffices"):
        rare_events = replace(
            rare_events, proposal=rare_events.proposal.with_tilted_fraction(DEFENSIVE_FRACTION)
        )
    has_direction = has_leading_direction(job.engine.equation)
    return PayoffPilot(
        mean=float(outputs["mean"]),
        g_magnitude=float(outputs["g_size"]),
        start_work=float(outputs["began"]),
        direction=outputs["direction"] if has_direction else passive.get("shared"),
        passive=passive,
        control_variate=MartingaleVariate(**variate_fields) if variate_fields else None,
        rare_events=rare_events,
    )


def _measure_payoffs(job: Job, level: Level, rare_events: RareEvents) -> Arrays:
    engine, rng = job.engine, job.create_rng("payoff pilot")
    points = min(FIRST_POINTS, get_max_points(engine.equation, level)) * engine.replicas.local_count
    x, noise = sample_sobol_paths(
        engine, level, rare_events, int(rng.integers(2**63)), rng, 0, points
    )
    path = simulate_payoffs(engine, level.nodes, x, noise, None, False)
    end_state: dict[str, Any] = engine.evaluate_g(path["x"]) | {
        "x": path["x"],
        "exit_payoff": path["u"],
    }
    end_state["weight"] = compute_path_weights(engine, path, noise)
    total = engine.sum_increments(noise, 0, len(noise.increments))
    t = engine.equation.to_time(level.nodes[-1])
    shard_means = engine.run(_compute_means, ends=end_state, total=total, t=t)
    means = {
        name: engine.replicas.average_workers(np.mean(rows, 0))
        for name, rows in shard_means.items()
    }
    if not np.isfinite([means["mean"], means["square"]]).all():
        raise DivergenceError("The payoffs reached NaN or infinity. Check that g and f are finite.")
    means = {name: finite_or_zero(item) for name, item in means.items()}
    has_gradient = means["exposure"].any()
    main_gradient = means["slope" if has_gradient else "trend"]
    # Neither the conditioning nor the control variate supports states with parameters.
    is_plain = not engine.equation.parameters
    if passive := find_passive_coordinate(engine, main_gradient) if is_plain else {}:
        try:
            simulate_payoffs(engine, level.nodes, x, noise, None, False, passive)
        except NotPassiveError:
            passive = {}
    outputs = {PASSIVE_PREFIX + name: item for name, item in passive.items()}

    def simulate_columns(control_variate: MartingaleVariate) -> Array:
        path = simulate_payoffs(engine, level.nodes, x, noise, control_variate, False, passive)
        return finite_or_zero(np.stack([path[name].values() for name in (*VARIATE_NAMES, "u")], 1))

    slope = means["slope"] * has_gradient
    if is_plain and (variate := create_martingale_variate(engine.equation, slope, means["trend"])):
        weights = noise.weight.values() if noise.weight else np.ones(x.size)
        # With a steepness, even of zero, this simulation shares its trace with all later ones.
        variate = variate._replace(steepness=np.zeros(len(LINEAR_VARIATES)))
        mean_squares = engine.replicas.average_workers(
            weights @ simulate_columns(variate)[:, : len(LINEAR_VARIATES)] ** 2 / x.size
        )
        variate = variate._replace(steepness=compute_inverse_roots(mean_squares))
        coefficients, residuals = _regress_last_column(engine, simulate_columns(variate), weights)
        variate = variate._replace(mixing=coefficients[:, None] * np.tile(np.eye(2), (2, 1)))
        outputs |= {VARIATE_PREFIX + name: item for name, item in variate._asdict().items()}
        if rare_events.proposal and noise.weight:
            # The search weighted the tails by the payoff, and a control variate may remove most of
            # them.
            options = np.stack(
                [rare_events.proposal.compute_weights(DEFENSIVE_FRACTION, weights), weights]
            )
            guarded, unguarded = engine.replicas.sum_workers(options @ (weights * residuals**2))
            outputs["guard_suffices"] = np.array(guarded < unguarded)
    return outputs | {
        "mean": means["mean"],
        "g_size": np.sqrt(means["square"]),
        "direction": means["exposure" if has_gradient else "by_noise"],
        "began": engine.replicas.average_workers(engine.work),
    }


def _regress_last_column(engine: Engine, columns: Array, weights: Array) -> tuple[Array, Array]:
    """Regress the last of `columns` on the others; return the coefficients and residuals."""
    replicas = engine.replicas
    columns = columns - replicas.sum_workers(weights @ columns) / replicas.sum_workers(
        weights.sum()
    )
    gram = replicas.sum_workers(weights * columns.T @ columns)
    coefficients = solve_ridge_coefficients(gram[:-1, :-1], gram[:-1, -1], RIDGE_PENALTY)
    return coefficients, columns @ np.r_[-coefficients, 1]


def _compute_means(equation: Equation, ends: Tensors, total: Tensor, t: Tensor) -> Tensors:
    """Return the means of the payoff, its square, g's gradient, and the regression directions."""
    x, gradient = ends["x"], ends["gradient"]
    weight, payoff = (
        tf.cast(item, x.dtype) for item in (ends.get("weight", 1), ends["exit_payoff"])
    )
    centred_payoff, centred_x = (payoff - tf.reduce_mean(payoff))[:, None], x - tf.reduce_mean(x, 0)
    outputs = {
        "mean": payoff * weight,
        "square": tf.square(ends["u"]) * weight,
        "slope": gradient,
        "exposure": equation.diffusion.apply_sigma_transpose(t, x, gradient[:, : equation.dim]),
        "by_noise": centred_payoff * total,
        "trend": centred_payoff * centred_x / tf.reduce_mean(tf.square(centred_x), 0),
    }
    return {name: tf.reduce_mean(item, 0) for name, item in outputs.items()}
