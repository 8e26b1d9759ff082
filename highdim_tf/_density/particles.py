"""Graph code that moves, weights and resamples a batch of independent populations.

`positions` is `[population, particle, d]`. The exponentials of each row of `log_weights` sum to 1,
and `log_mass` is `[population]` in float64.
"""

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._density.equation import DensityEquation
from highdim_tf._equation.dynamics import GeneralStepper
from highdim_tf._simulation import stepping

# Keeps the Gram matrix of standardised positions invertible if they lie in a subspace.
GRAM_RIDGE = 1e-3
# Above this dimension, matching second moments would need too many particles per population.
MAX_MATCHED_DIM = 256
# The difference step for the response of the growth rate to the mass.
LOG_MASS_INCREMENT = 0.01


def draw_increments(
    equation: DensityEquation, positions: Tensor, weights: Tensor, seed: Tensor
) -> Tensors:
    """Return standard normal `increments` with no empirical mean or correlation with `positions`.

    That removes the leading sampling error of the mean and the covariance, for a bias of order
    d / particle count. `weights` are those of the empirical means.
    """
    shape = [tf.shape(positions)[0], tf.shape(positions)[1], equation.diffusion.noise_dim]
    increments = equation.diffusion.get_noise_law(tf.ones([], positions.dtype)).sample(
        shape, seed=seed
    )
    row_weights, column_weights = weights[:, None], weights[..., None]
    increments -= row_weights @ increments
    if equation.dim > MAX_MATCHED_DIM:
        return _standardize(increments, row_weights)
    centred = positions - row_weights @ positions
    weighted = centred * column_weights
    gram = tf.matmul(weighted, centred, transpose_a=True)
    scale = tf.math.divide_no_nan(tf.ones([], gram.dtype), tf.sqrt(tf.linalg.diag_part(gram)))
    scale = scale[..., None]
    gram = scale * gram * tf.linalg.matrix_transpose(scale)
    gram = tf.where(tf.math.is_finite(gram), gram, tf.zeros_like(gram))
    gram += GRAM_RIDGE * tf.eye(equation.dim, dtype=gram.dtype)
    cross = scale * tf.matmul(weighted, increments, transpose_a=True)
    increments -= centred @ (scale * tf.linalg.solve(gram, cross))
    return _standardize(increments, row_weights)


def _standardize(increments: Tensor, row_weights: Tensor) -> Tensors:
    return {"increments": increments * tf.math.rsqrt(row_weights @ tf.square(increments))}


def advance(
    equation: DensityEquation,
    population: Tensors,
    times: Tensor,
    partner_shift: Tensor,
    partner_slots: Tensor,
    seed: Tensor,
    increments: Tensor | None = None,
    with_rates: bool = False,
) -> Tensors:
    """Take one step of Heun's rule in the positions, the weights and the interactions.

    `times` is as for `stepping.step_with_exit`. The length of `partner_slots` is the number of
    partners, and `partner_shift` selects them at the step's two ends. With `with_rates`, also
    return each particle's `log_growth`, and `errors`: the results of `_measure_motion_errors`, the
    mean square local error of a log weight, and the step times the rate at which the mass relaxes.
    """
    positions, log_weights = population["positions"], population["log_weights"]
    t, t_end, h, _ = tf.unstack(times, 4)
    shape, dim = tf.shape(log_weights), equation.dim
    positions = tf.ensure_shape(positions, [None, None, dim])

    def create_state(t: Tensor, x: Tensor, weighted: Tensors, shift: Tensor) -> Tensor:
        """Append the interactions of the particles at `x`, with the weights of `weighted`."""
        weights = tf.exp(weighted["log_weights"])
        mass = tf.cast(tf.exp(weighted["log_mass"]), x.dtype)
        group_count = shape[1] // tf.size(partner_slots)
        partners = tf.range(group_count)[:, None] + tf.range(0, shape[1], group_count)
        partners = (partners + shift) % shape[1]
        x = tf.reshape(x, [shape[0], shape[1], dim])
        values = [
            each.evaluate(t, x, weights, mass, partners) for each in equation.interactions.values()
        ]
        return tf.reshape(tf.concat([x, *values], 2), [-1, equation.state_dim])

    def evaluate_growth(t: Tensor, state: Tensor) -> Tensor:
        return tf.broadcast_to(tf.reshape(equation.growth(t, state), [-1]), tf.shape(state)[:1])

    stepper, start = equation.diffusion, create_state(t, positions, population, partner_shift[0])
    assert isinstance(stepper, GeneralStepper)
    noise_shape = [tf.shape(start)[0], equation.diffusion.noise_dim]
    noise = tf.zeros(noise_shape, start.dtype)
    if increments is not None:
        noise = tf.sqrt(h) * tf.reshape(increments, noise_shape)
    # The stepper's own corrector is redundant if the drift is evaluated again below.
    uses_euler = not equation.dirichlet and (
        equation.reflects_drift or (equation.has_mean_field and not equation.box)
    )
    drift, exit_ = stepper.mu(t, start), None
    if uses_euler:
        free = tf.reshape(positions, [-1, dim]) + h * drift
        free += stepper.apply_sigma((t + t_end) / 2, start, noise)
        x = _confine_positions(equation, free)
    else:
        moved, exit_ = stepping.step_with_exit(equation, start, noise, times)
        x = moved[:, :dim]
    log_survival = 0.0 if exit_ is None else tf.math.log1p(-exit_.probability)
    start_growth = evaluate_growth(t, start)
    grown = normalize(population, tf.reshape(h * start_growth + log_survival, shape))
    end = create_state(t_end, x, grown, partner_shift[1])
    end_growth, end_drift = evaluate_growth(t_end, end), stepper.mu(t_end, end)
    if equation.reflects_drift:
        free = (
            start[:, :dim]
            + h / 2 * (drift + end_drift)
            + stepper.apply_sigma((t + t_end) / 2, start, noise)
        )
        x = _reflect_bridge(equation, start, free, times, seed)
    elif equation.has_mean_field:
        # The step to x held the interactions fixed; add half of the drift's remaining change.
        change = end_drift - (drift if uses_euler else stepper.mu(t_end, moved))
        x = _confine_positions(equation, x + h / 2 * change)
    log_growth = tf.reshape(h / 2 * (start_growth + end_growth) + log_survival, shape)
    results = normalize(population, log_growth)
    results["positions"] = tf.reshape(x, tf.shape(positions))
    if with_rates:
        weights = tf.reshape(tf.exp(results["log_weights"]), [-1]) / tf.cast(shape[0], x.dtype)
        errors = _measure_motion_errors(equation, start, end, noise, weights, times)
        squares = _average_squares((h / 2 * (end_growth - start_growth))[:, None], weights)
        if exit_ is not None:
            start_weights = tf.reshape(tf.exp(log_weights), [1, -1]) / tf.cast(shape[0], x.dtype)
            squares += tf.square(start_weights @ exit_.probability[:, None] / 2)[0]
        heavier = grown | {"log_mass": grown["log_mass"] + LOG_MASS_INCREMENT}
        response = evaluate_growth(
            t_end, create_state(t_end, end[:, :dim], heavier, partner_shift[1])
        )
        response = tf.math.multiply_no_nan(end_growth - response, weights)
        stiffness = h / LOG_MASS_INCREMENT * tf.reduce_sum(response, keepdims=True)
        results |= {"errors": tf.concat([*errors, squares, stiffness], 0), "log_growth": log_growth}
    return results


def _reflect_bridge(
    equation: DensityEquation, start: Tensor, free: Tensor, times: Tensor, seed: Tensor
) -> Tensor:
    """Return the end of a reflected step, from the extremes of a Brownian bridge to `free`.

    This is exact for constant coefficients at one face. Mirroring a step that drifts is not: it
    leaves an error of order 1 in the density next to the face.
    """
    assert equation.box
    box, x = equation.box, start[:, : equation.dim]
    variance = times[2] * tf.square(equation.diffusion.compute_volatilities(times[0], start))
    exponential = -tf.math.log1p(-tf.random.stateless_uniform(tf.shape(x), seed, dtype=x.dtype))
    middle, radius = (x + free) / 2, tf.sqrt(tf.square(free - x) + 2 * variance * exponential) / 2
    pushes = tf.nn.relu(box.low - middle + radius) - tf.nn.relu(middle + radius - box.high)
    return equation.wrap(box.reflect(free + pushes))


def _measure_motion_errors(
    equation: DensityEquation,
    start: Tensor,
    end: Tensor,
    noise: Tensor,
    weights: Tensor,
    times: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return each coordinate's mean square difference from Euler's step, and its squared scale."""
    stepper, (t, t_end, h, _), x = equation.diffusion, tf.unstack(times, 4), end[:, : equation.dim]
    assert isinstance(stepper, GeneralStepper)
    drift, shocks = h * stepper.mu(t, start), stepper.apply_sigma(t, start, noise)
    changes = [h * stepper.mu(t_end, end) - drift, stepper.apply_sigma(t_end, end, noise) - shocks]
    if box := equation.box:
        free = start[:, : equation.dim] + drift + shocks
        changes.append(drift * tf.cast((free < box.low) | (free > box.high), x.dtype))
    squares = tf.add_n([_average_squares(each / 2 + tf.zeros_like(x), weights) for each in changes])
    offsets = x - weights[None] @ x
    return squares, _average_squares(offsets, weights) + _average_squares(drift, weights)


def _average_squares(values: Tensor, weights: Tensor) -> Tensor:
    return tf.reduce_sum(tf.math.multiply_no_nan(tf.square(values), weights[:, None]), 0)


def jump(equation: DensityEquation, population: Tensors, times: Tensor, seed: Tensor) -> Tensors:
    """Apply the jumps of an interval; `times` holds its middle and its length.

    Only the particles that jump enter the loop of `JumpProcess`. Return their `row_count`, and
    the loop's `rounds`.
    """
    process, edge, (t, h) = equation.jump_process, equation.dirichlet, tf.unstack(times, 2)
    assert process
    positions = population["positions"]
    x = tf.reshape(positions, [-1, equation.dim])
    clock_seed, size_seed, seed = tf.unstack(tf.random.split(seed, 3))
    rate = tf.reshape(process.rate(t, _pad_state(equation, x)), [-1])
    uniform = tf.random.stateless_uniform(tf.shape(x)[:1], clock_seed, dtype=x.dtype)
    # The expected number of jumps in what is left of the interval after the first.
    excess = rate * h + tf.math.log(1 - uniform)
    # `process` reports invalid rates. The first row keeps user functions from an empty batch.
    rows = tf.where((excess > 0) | ~(rate >= 0) | tf.equal(tf.range(tf.size(excess)), 0))
    excess, rate = (tf.gather_nd(a, rows) for a in (excess, rate + tf.zeros_like(excess)))
    start = _pad_state(equation, tf.gather_nd(x, rows))
    (z,) = process.sizes("z", count=tf.shape(start)[0], seed=size_seed)
    (landed,) = process.apply.traced("value", x=start, z=z)
    does_jump = (excess > 0) & equation.box.contains(landed) if equation.box else excess > 0
    state = _pad_state(equation, tf.where(does_jump[:, None], landed, start[:, : equation.dim]))
    remaining_time = tf.where(rate >= 0, tf.math.divide_no_nan(tf.nn.relu(excess), rate), h)
    if edge:
        remaining_time *= tf.cast(edge.contains(t, state), x.dtype)
    is_active = edge.contains if edge else None
    state, _, rounds = process(t, remaining_time, state, seed, is_active=is_active)
    if edge:
        # A removed particle keeps a position at which the coefficients are defined.
        is_inside = edge.contains(t, state)
        state = tf.where(is_inside[:, None], state, start)
        is_kept = tf.tensor_scatter_nd_update(tf.ones_like(uniform, bool), rows, is_inside)
        population = _remove_particles(population, is_kept)
    x = tf.tensor_scatter_nd_update(x, rows, state[:, : equation.dim])
    counts = {"rounds": rounds, "row_count": tf.shape(start)[0]}
    return population | counts | {"positions": tf.reshape(x, tf.shape(positions))}


def confine(equation: DensityEquation, population: Tensors, t: Tensor) -> Tensors:
    """Map initial draws into the domain, remove those beyond `dirichlet`, and normalise."""
    positions = population["positions"]
    state = equation.confine(_pad_state(equation, positions))
    is_inside = (
        equation.dirichlet.contains(t, state)
        if equation.dirichlet
        else tf.ones_like(state[:, 0], bool)
    )
    confined = tf.reshape(state[:, : equation.dim], tf.shape(positions))
    return _remove_particles(population, is_inside) | {"positions": confined}


def observe(
    equation: DensityEquation, population: Tensors, t: Tensor, observation: Tensor
) -> Tensors:
    """Multiply the weights by the likelihood, whose logarithm is returned as `log_growth`."""
    x = tf.reshape(population["positions"], [-1, equation.dim])
    assert equation.log_likelihood
    (log_growth,) = equation.log_likelihood.traced("value", t=t, x=x, observation=observation)
    log_growth = tf.reshape(log_growth, tf.shape(population["log_weights"]))
    return population | normalize(population, log_growth) | {"log_growth": log_growth}


def compute_weights(
    equation: DensityEquation, log_weights: Tensor, log_lookahead: Tensor | None = None
) -> Tensors:
    """Return the resampling `weights`, and each population's `effective_fraction` of particles."""
    weights = tf.nn.softmax(log_weights if log_lookahead is None else log_weights + log_lookahead)
    particle_count = tf.cast(tf.shape(weights)[1], weights.dtype)
    fraction = 1 / (particle_count * tf.reduce_sum(tf.square(weights), 1))
    return {"weights": weights, "effective_fraction": fraction}


def resample(
    equation: DensityEquation, population: Tensors, weights: Tensor, seed: Tensor
) -> Tensors:
    """Resample systematically by `weights`, which keeps each population's law unbiased."""
    shape, log_weights = tf.shape(weights), population["log_weights"]
    count = tf.cast(shape[1], tf.float64)
    cumulative = tf.cumsum(tf.cast(weights, tf.float64), 1)
    offsets = tf.random.stateless_uniform([shape[0], 1], seed, dtype=tf.float64)
    targets = (tf.range(count) + offsets) / count * cumulative[:, -1:]
    indices = tf.minimum(tf.searchsorted(cumulative, targets, "right"), shape[1] - 1)
    log_ratios = log_weights - tf.math.log(weights * tf.cast(count, weights.dtype))
    selected = {
        "positions": tf.gather(population["positions"], indices, batch_dims=1),
        "log_weights": tf.gather(log_ratios, indices, batch_dims=1),
        "log_mass": population["log_mass"],
    }
    if "origins" in population:
        selected["origins"] = tf.gather(population["origins"], indices, batch_dims=1)
    results = selected | normalize(selected, tf.zeros_like(log_weights))
    return results | {"weights": tf.ones_like(weights) / tf.cast(count, weights.dtype)}


def compute_moments(equation: DensityEquation, population: Tensors) -> Tensors:
    """Return the `mean` and `covariance` of each population, in float64.

    If it has `origins`, also return each coordinate's `correlation` with them.
    """
    x = tf.cast(population["positions"], tf.float64)
    weights = tf.nn.softmax(tf.cast(population["log_weights"], tf.float64))
    mean = weights[:, None] @ x
    centred = x - mean
    covariance = tf.matmul(centred * weights[..., None], centred, transpose_a=True)
    results = {"mean": mean[:, 0], "covariance": covariance}
    if "origins" in population:
        origins = tf.cast(population["origins"], tf.float64)
        origins -= weights[:, None] @ origins
        variances = (weights[:, None] @ tf.square(origins))[:, 0] * tf.linalg.diag_part(covariance)
        products = (weights[:, None] @ (origins * centred))[:, 0]
        results["correlation"] = tf.math.divide_no_nan(products, tf.sqrt(variances))
        if equation.periodic:
            earlier = tf.cast(population["origins"], tf.float64)
            circular = equation.periodic.correlate_phases(earlier, x, weights)
            results["correlation"] = tf.concat([results["correlation"], circular], 1)
    return results


def normalize(population: Tensors, log_growth: Tensor) -> Tensors:
    """Return the `log_weights` and `log_mass` after the weights grow by `exp(log_growth)`."""
    # The coefficients may be undefined at a particle that was removed.
    log_weights = population["log_weights"]
    log_weights = tf.where(log_weights > -np.inf, log_weights + log_growth, log_weights)
    log_total = tf.reduce_logsumexp(log_weights, 1)
    return {
        "log_weights": log_weights - log_total[:, None],
        "log_mass": population["log_mass"] + tf.cast(log_total, tf.float64),
    }


def _remove_particles(population: Tensors, is_kept: Tensor) -> Tensors:
    log_weights = population["log_weights"]
    log_growth = tf.math.log(tf.cast(tf.reshape(is_kept, tf.shape(log_weights)), log_weights.dtype))
    return population | normalize(population, log_growth)


def _confine_positions(equation: DensityEquation, x: Tensor) -> Tensor:
    if not (equation.box or equation.periodic):
        return x
    return equation.confine(_pad_state(equation, x))[:, : equation.dim]


def _pad_state(equation: DensityEquation, positions: Tensor) -> Tensor:
    """Return one state per particle, for functions that name no interaction."""
    x = tf.reshape(positions, [-1, equation.dim])
    column_count = equation.state_dim - equation.dim
    return tf.pad(x, [[0, 0], [0, column_count]]) if column_count else x
