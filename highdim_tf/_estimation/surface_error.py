"""Bound the error of a solution's u and derivatives at covered points, from groups of paths."""

import math

import numpy as np
import tensorflow as tf

from highdim_tf._core.accuracy import CONFIDENCE_FACTOR, estimate_rounding_error
from highdim_tf._core.types import Array
from highdim_tf._equation.components import COMPONENT
from highdim_tf._equation.grid import subdivide_grid
from highdim_tf._estimation.closed_loop import ClosedLoop
from highdim_tf._estimation.moments import compute_best_weights
from highdim_tf._estimation.readout import Batch, PathSampler
from highdim_tf._estimation.residual import COLUMN_COUNT, DEFECT, Level
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job
from highdim_tf._solution.surface import Surface

# The point count at each time, and the limits on the path count per point.
POINT_COUNT, MIN_REPEATS, MAX_REPEATS = 256, 4, 24
# A solve to a looser tolerance than this gets fewer paths.
TIGHT_RTOL = 3e-3
# The work that the paths at one time may take.
WORK_PER_TIME = 0.4
# The derivatives in all parameters together may take about this multiple of that.
PARAMETER_WORK_FACTOR = 3
# The difference step, in standard deviations of the paths. Shorter ones are noisier at kinks.
DIFFERENCE_STEP = 0.15
# A safety factor for unmeasured times, and for the bias that remains at half the model's step.
SAFETY_FACTOR = 1.5


def estimate_surface_error(
    job: Job, model: ValueFunction, surface: Surface, rtol: float
) -> list[float]:
    """Bound the relative RMS errors of u, its gradient, and then its derivative in each parameter.

    `model` is the control variate.
    """
    equation, nodes, rng = job.engine.equation, model.nodes, job.create_rng("surface error")
    # The error is largest between the nodes: just after x0, and next to g.
    steps = len(nodes) - 1
    inner = np.searchsorted(nodes, equation.horizon * np.array([0.3, 0.7, 0.95])) - 1
    midpoints = {(nodes[n] + nodes[n + 1]) / 2 for n in (*inner, steps - 1)}
    # The correction at x0 has decayed by the first step's end, where the fit's error is largest.
    early = nodes[1] / 4, 0.99 * nodes[1]
    times = sorted({*early, *midpoints} | ({0.0} if equation.is_region else set()))
    grid = np.union1d(nodes, times)
    paths = ClosedLoop(job.engine, model, grid, rng, 1)
    x = paths.run(equation.sample_starts(POINT_COUNT, rng), stops=False)["x"]
    points_by_time = {s: x[:, np.searchsorted(grid, s)] for s in times}
    if equation.is_stationary:
        points_by_time = {0.0: x[np.arange(POINT_COUNT), rng.integers(len(grid), size=POINT_COUNT)]}
    max_repeats = int(np.clip(MAX_REPEATS * math.sqrt(TIGHT_RTOL / rtol), MIN_REPEATS, MAX_REPEATS))
    errors = [
        _measure_at_time(job, model, surface, s, points, max_repeats, rng)
        for s, points in points_by_time.items()
    ]
    return [float(worst) for worst in np.max(errors, 0)]


def _measure_at_time(
    job: Job,
    model: ValueFunction,
    surface: Surface,
    s: float,
    x: Array,
    max_repeats: int,
    rng: np.random.Generator,
) -> Array:
    """Return the bounds at path time `s`, from up to `max_repeats` paths for each point of `x`."""
    engine, equation, dim = job.engine, job.engine.equation, job.engine.equation.dim
    t = tf.constant(equation.to_user_time(s), tf.float64)
    evaluation = surface.get_function("gradient", "covered")(t, tf.constant(x))
    parameter_count = len(equation.parameters.keys() - {COMPONENT})
    if not np.any(covered := evaluation["covered"].numpy()):
        return np.zeros(2 + parameter_count)
    x, slopes = x[covered], evaluation["gradient"].numpy()[covered].astype(np.float64)
    u = surface.get_function("u", "covered")(t, tf.constant(x))["u"].numpy().astype(np.float64)

    nodes = np.r_[s, model.nodes[model.nodes > s]]
    is_exact = equation.is_linear and equation.has_exact_paths
    level = Level(nodes if is_exact else subdivide_grid(nodes, 2), equation.substeps, 2)
    per_path = 3 * 2 * len(model.nodes) * engine.estimate_step_cost()
    repeats = int(np.clip(WORK_PER_TIME / per_path / len(x), MIN_REPEATS, max_repeats))
    readout = PathSampler(job, model, s, x.astype(np.float64))
    batch = readout.create_batch(1, repeats, level, rng)
    samples = _apply_variates(_sample_columns(readout, batch, level))
    reward = readout.evaluate_reward(x)
    stopped = (reward > samples.mean(0)) & (reward >= u - 1e-6 * np.abs(u))
    samples = np.where(stopped, reward, samples)

    errors = samples - u
    # From log u to u, up to a common factor.
    factor = np.exp(u - u.max()) if equation.is_logarithm else np.ones_like(u)
    magnitude = factor if equation.is_logarithm else u
    rounding = estimate_rounding_error(equation.dtype, float(np.sqrt(np.mean(u**2))), 0)
    rounding *= float(np.sqrt(np.mean(factor**2)))
    bounds = [_bound_relative_error(factor * errors, np.mean(magnitude**2), rounding)]

    def bound_derivative(
        batch: Batch, moves: Array, length: Array | float, predicted: Array, squares: Array
    ) -> float:
        """Compare `predicted` with the difference of u between the two `moves`, over `length`."""
        up, down = (_sample_columns(readout, batch, level, move) for move in moves)
        derivative = _apply_variates((up - down) / np.reshape(length, (-1, 1)))
        if stopped.any():
            up, down = (readout.evaluate_reward(readout.to_device(x, m).numpy()) for m in moves)
            derivative = np.where(stopped, (up - down) / length, derivative)
        deviations = derivative - predicted
        if equation.is_logarithm:
            deviations += errors[: len(deviations)] * predicted
        return _bound_relative_error(factor * deviations, np.mean(factor**2 * squares), 0)

    # Along a Rademacher direction, the mean square of an error equals its squared norm.
    gradients = slopes[:, :dim]
    direction = rng.choice([-1.0, 1.0], gradients.shape)
    time_factor = math.sqrt(1 - s / equation.horizon)
    scale = model.diagnostics.scale[:dim] * time_factor
    step = DIFFERENCE_STEP / math.sqrt(np.mean(scale**-2.0))
    offset = np.pad(step * direction, [(0, 0), (0, equation.state_dim - dim)])
    predicted, squares = (gradients * direction).sum(1), np.sum(gradients**2, 1)
    bounds += [bound_derivative(batch, np.array([offset, -offset]), 2 * step, predicted, squares)]
    if parameter_count:
        # With many parameters, each gets fewer paths.
        work = WORK_PER_TIME * PARAMETER_WORK_FACTOR / parameter_count
        repeats = int(np.clip(work / per_path / len(x), MIN_REPEATS, len(samples)))
        if repeats < len(samples):
            batch = readout.create_batch(1, repeats, level, rng)
        for axis, limits in zip(
            range(dim, dim + parameter_count), equation.parameters.values(), strict=False
        ):
            moves = _compute_parameter_moves(x, axis, limits, DIFFERENCE_STEP * time_factor)
            length, predicted = (moves[0] - moves[1])[:, axis], slopes[:, axis]
            bounds += [bound_derivative(batch, moves, length, predicted, predicted**2)]
    return np.array(bounds)


def _compute_parameter_moves(
    x: Array, axis: int, limits: tuple[float, float], fraction: float
) -> Array:
    """Return moves of the states `x` up and down along `axis`, which stay within `limits`.

    They are `fraction` of the parameter's standard deviation, and shrink toward the limits, so that
    nearly all differences are central.
    """
    (low, high), values = limits, x[:, axis].astype(np.float64)
    longest = fraction * (high - low) / math.sqrt(12)
    step = np.clip(np.minimum(values - low, high - values), longest / 8, longest)
    moves = np.zeros((2, *x.shape))
    moves[:, :, axis] = np.clip([values + step, values - step], low, high).astype(x.dtype) - values
    return moves


def _sample_columns(
    readout: PathSampler, batch: Batch, level: Level, move: Array | float = 0
) -> Array:
    """Return the residual sums, `[path, point, column]`, with the model's u added to the defect."""
    start, residual = readout.compute_residual(batch, level, readout.to_device(batch.x, move))
    columns = residual.sums.values()
    columns[:, DEFECT] += start["u"].values()
    return columns.reshape(*batch.x.shape[1:3], COLUMN_COUNT)


def _apply_variates(columns: Array) -> Array:
    """Combine `columns` with the control variates that minimise the within-point variance."""
    deviations = (columns - columns.mean(0)).reshape(-1, COLUMN_COUNT)
    return np.asarray(columns @ compute_best_weights(deviations.T @ deviations, np.ones(1)))


def _bound_relative_error(errors: Array, mean_square: float, rounding: float) -> float:
    """Bound the RMS of `errors`, `[path, point]`, relative to the mean square `mean_square`.

    A squared mean minus its variance is an unbiased estimate of the squared error.
    """
    squares = errors.mean(0) ** 2 - errors.var(0, ddof=1) / len(errors)
    if not np.isfinite(squares).all():
        return math.inf
    rms_error = math.sqrt(max(squares.mean(), 0))
    bound = math.sqrt(
        (SAFETY_FACTOR * rms_error) ** 2
        + CONFIDENCE_FACTOR * squares.std() / math.sqrt(len(squares))
    )
    # The solution's magnitude may be mostly its own error.
    return (bound + rounding) / max(
        math.sqrt(mean_square) - rms_error, math.sqrt(mean_square) / 2, 1e-300
    )
