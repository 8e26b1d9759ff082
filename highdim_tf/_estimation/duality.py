"""Primal-dual bounds on an optimal stopping value (Andersen and Broadie).

The value of the exercise rule is the lower bound. The martingale of that value gives the upper
bound, and inner paths estimate it at each date of each outer path.
"""

import math
from dataclasses import replace

import numpy as np

from highdim_tf._core.accuracy import CONFIDENCE_FACTOR
from highdim_tf._core.types import Array
from highdim_tf._estimation.closed_loop import ClosedLoop
from highdim_tf._estimation.multilevel import Multilevel
from highdim_tf._estimation.quantities import Value
from highdim_tf._estimation.readout import PathSampler, PathScheme
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job

# Outer paths per batch times dates times steps, and the limits on the outer path count.
OUTER_STEPS, MIN_OUTER_PATHS, MAX_OUTER_PATHS = 2**17, 128, 512
# Inner path counts. Each later round takes only the points whose exercise decision is within
# `UNDECIDED_ERRORS` standard errors of a tie.
INNER_PATH_COUNTS = (16, 128, 1024)
UNDECIDED_ERRORS = 2.5
MAX_ROWS = 2**16


def estimate_stopping_bounds(
    job: Job,
    model: ValueFunction,
    approximation_error: float,
    rtol: float,
    atol: float,
    budget: float,
) -> list[float]:
    """Return a lower and an upper bound on u at x0, using about `budget` work.

    `approximation_error` bounds the error of linearising F around `model`, if F is nonlinear.
    """
    engine, equation, rng = job.engine, job.engine.equation, job.create_rng("bounds")
    trial_nodes = model.nodes[[0, len(model.nodes) // 2, -1]]
    trial = ClosedLoop(engine, None, trial_nodes, rng, 1).run(np.tile(equation.centre, (64, 1)))
    bias = 0.0 if np.isfinite(trial["payoff"]).all() else approximation_error
    # Both bounds contain the error of the rule's value, so each gets half of the tolerance.
    rtol, atol = rtol / 2, atol / 2
    estimator = Multilevel(
        PathSampler(job, model, 0.0, equation.centre[None]), Value, rtol, rng, bias
    )
    rule_value = estimator.run(lambda value: atol + rtol * abs(value[0]), engine.work + budget / 2)
    value, error = float(rule_value.value[0]), float(rule_value.error[0])
    path_scheme = PathScheme(estimator.richardson.levels[0], estimator.combination)
    max_work = engine.work + budget / 2
    gaps, gap_error = np.zeros(0), math.inf
    while not gaps.size or (gap_error > max(error, gaps.mean() / 2) and engine.work < max_work):
        gaps = np.r_[gaps, _sample_duality_gaps(job, model, path_scheme, rng)]
        # The gap is 0 on most paths, so the bound includes one more path like the largest.
        gap_error = CONFIDENCE_FACTOR * gaps.std() / math.sqrt(gaps.size) + gaps.max() / gaps.size
    return [value - error, value + error + float(gaps.mean() + gap_error)]


def _sample_duality_gaps(
    job: Job, model: ValueFunction, scheme: PathScheme, rng: np.random.Generator
) -> Array:
    """Return each outer path's duality gap: the largest excess of a reward over the martingale."""
    engine, equation, nodes = job.engine, job.engine.equation, model.nodes
    dates = [n for n, s in enumerate(nodes[:-1]) if equation.may_stop(s)]
    count = int(
        np.clip(OUTER_STEPS / (len(dates) * len(nodes) + 1), MIN_OUTER_PATHS, MAX_OUTER_PATHS)
    )
    outer = ClosedLoop(engine, model, nodes, rng).run(np.tile(equation.centre, (count, 1)), False)
    # Continuation value minus reward, summed over the dates at which the rule stopped.
    forgone, gaps = np.zeros(count), np.full(count, -np.inf)
    for n in dates:
        # A margin near the largest float marks a reward that is never optimal.
        rows = np.flatnonzero(outer["margin"][:, n] < np.finfo(equation.dtype).max / 2)
        remaining_scheme = replace(scheme, level=replace(scheme.level, nodes=nodes[n:]))
        excess = (
            _estimate_exercise_excess(job, model, remaining_scheme, outer["x"][rows, n], rng)
            * outer["discount"][rows, n]
        )
        stops = outer["margin"][rows, n] < 0
        gaps[rows] = np.maximum(gaps[rows], forgone[rows] + np.where(stops, 0, excess))
        forgone[rows] -= np.where(stops, excess, 0)
    return np.asarray(np.maximum(gaps, forgone))


def _estimate_exercise_excess(
    job: Job, model: ValueFunction, scheme: PathScheme, x: Array, rng: np.random.Generator
) -> Array:
    """Estimate the reward at `x` minus the continuation value under the exercise rule."""
    excess, rows = np.zeros(len(x)), np.arange(len(x))
    for repeats in INNER_PATH_COUNTS:
        standard_error = np.zeros(len(x))
        for chunk in np.array_split(rows, len(rows) * repeats // MAX_ROWS + 1) if len(rows) else ():
            readout = PathSampler(job, model, scheme.level.nodes[0], x[chunk].astype(np.float64))
            continuation = readout(readout.create_batch(1, repeats, scheme.level, rng), scheme)[0]
            excess[chunk] = readout.evaluate_reward(x[chunk]) - continuation.mean(0)
            # A small sample may underestimate its variance.
            variance = continuation.var(0)
            standard_error[chunk] = np.sqrt(np.maximum(variance, np.median(variance)) / repeats)
        rows = np.flatnonzero(np.abs(excess) < UNDECIDED_ERRORS * standard_error)
    return excess
