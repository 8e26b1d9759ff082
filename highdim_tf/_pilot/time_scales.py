"""Measure the equation's time scales along sampled paths.

Three step sizes that are all longer than a time scale can agree on a wrong value, so comparing them
proves nothing. Paths are therefore stepped as an adaptive ODE solver would step them, and the rates
that limit their steps form a `RateProfile`.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.dynamics import GeneralStepper, MeanRevertingStepper
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.rate_profile import MAX_STEP_TIMES_RATE, MIN_STEP_FRACTION, RateProfile
from highdim_tf._pilot.adjoint_decay import Population
from highdim_tf._runtime.job import Job
from highdim_tf._simulation import model_eval
from highdim_tf._simulation.replicas import Shards

# Elements in the states of the paths, and the limits on the path count.
STATE_ELEMENTS, PATH_COUNTS = 2**14, (16, 256)
# Trial steps start at this fraction of the horizon, and grow to those of a first grid.
FIRST_TRIAL_FRACTION, FIRST_STEP_COUNT = 2.0**-10, 8
# The next step aims at this fraction of the limit, and grows by at most this factor.
SAFETY_FACTOR, MAX_GROWTH = 0.8, 4
# After this many trials, each one stands for this fraction of the elapsed time.
EXACT_TRIAL_COUNT, STRIDE_FRACTION = 64, 1 / 16
POWER_ITERATIONS = 4
# One path counts for at most this step * rate, so that a singularity that few meet sets no step.
MAX_PATH_RATIO = 2.0
# The drift is singular if one path's step * rate exceeds this, and this multiple of the mean.
SINGULAR_RATIO, SINGULAR_MULTIPLE = 4.0, 30
# The weight of the jump rate, since levels differ visibly at a few jumps per step.
JUMP_WEIGHT = 0.25
# A dF/du that varies in x counts in full once this fraction of the paths exits in a step.
FREQUENT_EXITS = 0.2
# This quantile over the paths stands for it.
KILLING_QUANTILE = 0.95
# At least this fraction survives a second step beside one plane face, where exits are exact.
PLANE_SURVIVAL = 0.5**0.5
# Steps grow like mass**-0.5 once the surviving mass is below this multiple of rtol, within these
# limits. Below the last, no rate counts.
MASS_PER_RTOL, FULL_MASSES, MIN_MASS = 25, (0.01, 0.25), 1e-6
# The slope of sigma is a difference over this fraction of a step's displacement.
DERIVATIVE_FRACTION = 1 / 16
# A smaller Peclet number, or relative change in the variance, has no effect on the answer.
NEGLIGIBLE_EFFECT = 1e-3


def measure_rate_profile(job: Job) -> None:
    """Set `rate_profile` of the job's equation, unless it is set for this horizon already."""
    equation = job.engine.equation
    if np.isinf(equation.rate_profile.ends[-1]) and _has_time_scales(equation):
        outputs = job.run_checkpointed(f"rates{equation.horizon:.6g}", _measure_rates, job)
        equation.rate_profile = RateProfile(
            outputs["ends"], outputs["rates"], bool(outputs["is_singular"])
        )


def _has_time_scales(equation: Equation) -> bool:
    if equation.has_exact_payoffs or equation.feedback:
        return False
    stepper = equation.diffusion
    varies = any("x" in coefficient.names for coefficient in stepper.coefficients)
    return bool(
        varies or equation.dirichlet or equation.has_inexact_reflection or stepper.is_mean_reverting
    )


def _measure_rates(job: Job) -> Arrays:
    """Return the fields of a `RateProfile`."""
    engine, equation = job.engine, job.engine.equation
    path_count = int(np.clip(STATE_ELEMENTS // equation.state_dim, *PATH_COUNTS))
    paths = Population(engine, job.create_rng("time scales"), False, path_count)
    if boundary := equation.dirichlet:
        points = paths.x.numpy()
        paths.resample(points, np.asarray(boundary.contains(equation.to_time(0), points), float))
    paths.mass, starts = float(paths.mass > 0), paths.x
    horizon, is_singular = equation.horizon, False
    ends: list[float] = []
    rates: list[float] = []
    min_step, max_step = MIN_STEP_FRACTION * horizon, horizon / FIRST_STEP_COUNT
    s, step = 0.0, FIRST_TRIAL_FRACTION * horizon
    while s < horizon and paths.mass > MIN_MASS:
        x, mass = paths.x, paths.mass
        trial = _try_steps(paths, min(s, horizon - 2 * step), step, job)
        if trial.ratio > MAX_STEP_TIMES_RATE and step > min_step:
            paths.x, paths.mass, step = x, mass, step / 2
            continue
        if np.isinf(trial.ratio):
            # The paths explode. The pilot run reports that, and no grid would help.
            ends, rates = [], []
            break
        stride = max(2 * step, STRIDE_FRACTION * s * (len(ends) >= EXACT_TRIAL_COUNT))
        paths.mass *= trial.survival ** (stride / step - 2)
        s, is_singular = s + stride, is_singular or trial.is_singular
        growth = SAFETY_FACTOR * MAX_STEP_TIMES_RATE / (trial.ratio + 1e-300)
        ends.append(s)
        # Not every ratio is proportional to the step, so only a step near the limit gives a rate.
        rates.append(trial.ratio / step * (growth < MAX_GROWTH))
        step = float(np.clip(step * min(growth, MAX_GROWTH), min_step, max_step))
        if equation.has_gradient_term and not equation.dirichlet:
            # Without the control, which needs a model, the paths may go where the true ones do not.
            paths.x = starts
    return {
        "ends": np.r_[ends, max(s, horizon)],
        "rates": np.r_[rates, 0.0],
        "is_singular": np.array(is_singular),
    }


class _Trial(NamedTuple):
    """The largest step * rate of two steps, and the fraction that survived the second."""

    ratio: float
    survival: float = 0.0
    is_singular: bool = False


def _try_steps(paths: Population, s: float, step: float, job: Job) -> _Trial:
    """Advance `paths` by two steps from `s`, unless the first is too long already."""
    engine, equation = paths.engine, paths.engine.equation
    mean = paths.engine.replicas.average_workers
    full_mass = float(np.clip(MASS_PER_RTOL * job.rtol or np.inf, *FULL_MASSES))
    mass_weight, exit_weight = (min(paths.mass / m, 1) ** 0.5 for m in (full_mass, FULL_MASSES[1]))
    ratio, is_singular = 0.0, False
    for start in (s, s + step):
        points, survivals = paths.advance(start, start + step)
        if mean(np.mean(~np.isfinite(points.sum(1)))) > 0.5:
            return _Trial(np.inf)
        x_end = paths.x.shard_like(points, engine.dtype)
        survival = float(mean(np.nan_to_num(survivals).mean()))
        drift_ratio, max_drift_ratio, killing_ratio, other_ratio = _measure_ratios(
            paths, x_end, start, step
        )
        other_ratio = max(other_ratio, killing_ratio * min((1 - survival) / FREQUENT_EXITS, 1))
        is_singular |= max_drift_ratio > max(SINGULAR_RATIO, SINGULAR_MULTIPLE * drift_ratio)
        if isinstance(equation.diffusion, MeanRevertingStepper):
            decay = drift_ratio * start / step
            drift_ratio *= mass_weight * _get_reversion_weight(equation, decay, bool(job.dt))
        ratio = max(ratio, drift_ratio, mass_weight * other_ratio)
        paths.resample(points, survivals)
        if ratio > MAX_STEP_TIMES_RATE:
            return _Trial(ratio, survival)
    exit_ratio = np.log(PLANE_SURVIVAL / max(survival, 1e-300))
    return _Trial(max(ratio, exit_weight * exit_ratio), survival, is_singular)


def _get_reversion_weight(equation: Equation, decay: float, is_fixed: bool) -> float:
    """Return how much an exact process's rate counts, `decay` e-folds after the start.

    Away from boundaries, only the functions along the first transient need short steps.
    """
    if equation.dirichlet or equation.box or equation.is_american or equation.has_gradient_term:
        return 1.0
    return 0.0 if is_fixed or equation.is_linear else float(np.exp(-decay / 4))


def _measure_ratios(paths: Population, x_end: Shards, start: float, step: float) -> Array:
    """Return step * rate: the drift's mean and maximum, dF/du's, and the largest other."""
    engine = paths.engine
    outputs = engine.run(
        compute_step_ratios,
        x=paths.x,
        y=x_end,
        times=engine.get_step_times(start, start + step),
    )
    engine.count_functions(paths.x.size, *["step"] * (POWER_ITERATIONS // 2 + 1))
    ratios = {name: np.nan_to_num(rows.values()) for name, rows in outputs.items()}
    means = {name: each.clip(0, MAX_PATH_RATIO).mean() for name, each in ratios.items()}
    others = [means.get("reflection", 0), JUMP_WEIGHT * ratios.get("jumps", np.zeros(1)).mean()]
    if "sigma_change" in ratios:
        # The difference over a step falls short of the slope where sigma oscillates within it.
        change, slope = (np.median(ratios[name]) for name in ("sigma_change", "sigma_slope"))
        others.append(min(slope / change - 1, MAX_PATH_RATIO) if change > NEGLIGIBLE_EFFECT else 0)
    killing = np.quantile(ratios.get("killing", 0), KILLING_QUANTILE)
    return np.asarray(
        engine.replicas.average_workers(
            [means["drift"], ratios["drift"].max(), killing, max(others)]
        )
    )


def compute_step_ratios(equation: Equation, x: Tensor, y: Tensor, times: Tensor) -> Tensors:
    """Return the step times each kind of rate, for each path's step from `x` to `y`."""
    stepper, (t, _, step, _) = equation.diffusion, tf.unstack(times, 4)
    zeros = tf.zeros_like(x[:, 0])
    displacement, ratios = zero_non_finite(y - x), {"drift": zeros}
    if isinstance(stepper, MeanRevertingStepper):
        ratios["drift"] += step * tf.reduce_max(tf.abs(stepper.coefficients[0](t, x)), 1)
    if isinstance(stepper, GeneralStepper) and "x" in stepper.mu.names:
        ratios["drift"] = step * _estimate_drift_rate(equation, stepper, t, x, displacement)
    if isinstance(stepper, GeneralStepper) and "x" in stepper.sigma.names and not stepper.has_roots:
        volatilities = stepper.compute_volatilities(t, x)
        for name, fraction in (("sigma_change", 1), ("sigma_slope", DERIVATIVE_FRACTION)):
            change = (
                stepper.compute_volatilities(t, x + fraction * displacement) - volatilities
            ) / fraction
            relative = tf.math.divide_no_nan(change, tf.reduce_mean(volatilities, 0))
            ratios[name] = zeros + tf.reduce_max(tf.square(relative), 1)
    if equation.has_inexact_reflection:
        ratios["reflection"] = zeros + step * _compute_mixing_rate(equation, t, x)
    if equation.robin:
        point = {"t": t, "x": x, "u": model_eval.evaluate_g(equation, x=x)["u"]}
        ratios["reflection"] += equation.robin.compute_stiffness(stepper, step, point)
    if equation.dirichlet and (f := equation.source.f) and {"x", "u"} <= set(f.names):
        # Up to an exit, a step holds f at its start.
        u, gradient = model_eval.evaluate_g(equation, x=x).values()
        inputs = {"t": t, "x": x, "u": u, "grad_u": gradient}
        derivatives = equation.source.differentiate(inputs, [u] * len(equation.source.keys), ("u",))
        ratios["killing"] = zeros + step * tf.abs(derivatives.get("u", zeros))
    is_moving = not all(coefficient.is_zero for coefficient in stepper.coefficients)
    if equation.dirichlet and equation.jump_process and is_moving:
        ratios["jumps"] = zeros + step * tf.reshape(equation.jump_process.rate(t, x), [-1])
    return ratios


def _estimate_drift_rate(
    equation: Equation, stepper: GeneralStepper, t: Tensor, x: Tensor, displacement: Tensor
) -> Tensor:
    """Return the spectral radius of d mu/dx, by power iteration on differences of mu.

    The differences are as long as `displacement`, so that a jump of mu has a rate too.
    """
    dim, drift, divide = equation.dim, stepper.mu(t, x), tf.math.divide_no_nan
    scale = tf.sqrt(tf.reduce_mean(tf.square(displacement[:, :dim]), 0))
    direction = divide(displacement[:, :dim], scale)
    length = tf.norm(direction, axis=1, keepdims=True)
    growths = []
    for _ in range(POWER_ITERATIONS):
        offset = tf.pad(direction * scale, [[0, 0], [0, equation.state_dim - dim]])
        change = stepper.mu(t, equation.confine(tf.ensure_shape(x + offset, x.shape))) - drift
        change = zero_non_finite(divide(change + tf.zeros_like(direction), scale))
        growths.append(divide(tf.norm(change, axis=1, keepdims=True), length))
        direction = divide(change, growths[-1])
    return tf.sqrt(growths[-1] * growths[-2])[:, 0]


def _compute_mixing_rate(equation: Equation, t: Tensor, x: Tensor) -> Tensor:
    """Return the rate at which paths cross the Neumann box, where folding a step is not exact."""
    assert equation.box
    stepper = equation.diffusion
    inverse_width = np.broadcast_to(1 / (equation.box.high - equation.box.low), equation.dim)
    diffusive = tf.square(stepper.compute_volatilities(t, x) * inverse_width)
    rate = np.pi**2 / 2 * diffusive
    if isinstance(stepper, GeneralStepper):
        advective = tf.abs(stepper.mu(t, x)) * inverse_width
        rate += advective
        needs_steps = stepper.is_correlated or equation.has_gradient_term or equation.robin
        if not (needs_steps or "x" in stepper.sigma.names):
            rate *= tf.cast(advective > NEGLIGIBLE_EFFECT * diffusive, x.dtype)
    return tf.reduce_max(rate, 1)
