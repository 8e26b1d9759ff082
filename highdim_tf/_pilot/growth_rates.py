"""Measure the linearised growth of u at g, and how fast shifted kernels propagate it."""

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import make_pilot_grid
from highdim_tf._pilot.pilot_paths import simulate_pilot_paths
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.model_eval import evaluate_g
from highdim_tf._simulation.replicas import Shards

POINT_COUNT = 256
# A kernel drives a front if the adjoint takes this many jumps, and log u grows by this much.
MIN_JUMP_COUNT, MIN_LOG_GROWTH = 3, 1
# The peak rate is this quantile over path ends that move out by up to this many times their offset.
PEAK_QUANTILE, MAX_STRETCH = 0.95, 3
# The paths may never meet that rate, so it adds at most the steps for this many jumps.
MAX_PEAK_JUMP_COUNT = 40


def measure_exchange_rate(job: Job) -> None:
    """Set the equation's `exchange_rate` to the rate of the shifted kernels that drive a front."""
    engine, equation = job.engine, job.engine.equation
    if not _may_propagate(equation):
        return

    def measure() -> Arrays:
        rng = job.create_rng("exchange rate")
        x = engine.sample_starts(POINT_COUNT, rng)
        return {
            "rates": engine.replicas.average_workers(
                estimate_rates_at_g(engine, x, rng)[:2].mean(1)
            )
        }

    log_growth, jump_count = equation.horizon * job.run_checkpointed("exchange", measure)["rates"]
    if log_growth > MIN_LOG_GROWTH and jump_count > MIN_JUMP_COUNT:
        _set_jump_count(job, jump_count)


def measure_peak_exchange_rate(job: Job) -> None:
    """Raise `exchange_rate` to the shifted kernels' absolute rate where that is high.

    u may bring values to x0 that g has only far away, so the points extend beyond the paths.
    """
    engine, equation = job.engine, job.engine.equation
    if not _may_propagate(equation):
        return

    def measure() -> Arrays:
        rng, nodes = job.create_rng("peak exchange rate"), make_pilot_grid(equation, 4)
        x = simulate_pilot_paths(engine, nodes, 4 * POINT_COUNT, rng).end
        offsets = x.values() - x.values().mean(0)
        offsets[:, equation.dim :] = 0
        points = x.values() + rng.uniform(-1, MAX_STRETCH, (x.size, 1)) * offsets
        x = x.shard_like(np.asarray(equation.confine(points.astype(engine.dtype))), engine.dtype)
        rate = np.quantile(estimate_rates_at_g(engine, x, rng)[2], PEAK_QUANTILE)
        return {"rate": engine.replicas.average_workers(rate)}

    rate = float(job.run_checkpointed("peak exchange", measure)["rate"])
    jump_count = min(rate * equation.horizon, MAX_PEAK_JUMP_COUNT)
    if jump_count > max(equation.exchange_rate * equation.horizon, 1):
        _set_jump_count(job, jump_count)


def _may_propagate(equation: Equation) -> bool:
    is_shifted = any(term.shifted and "u_y" in term.h.names for term in equation.source.terms)
    return is_shifted and not (equation.coupling or equation.is_logarithm or equation.is_stationary)


def _set_jump_count(job: Job, jump_count: float) -> None:
    job.engine.equation.exchange_rate = float(jump_count / job.engine.equation.horizon)
    reason = f"a kernel carries u over about {jump_count:.2g} jumps"
    job.record_decision("time_grid", "steps that resolve the kernel's rate", reason)


def estimate_rates_at_g(engine: Engine, x: Shards, rng: np.random.Generator) -> Array:
    """Return `[3, row]` at u = g: dF/du, and the shifted terms' dF/du(y), signed and absolute.

    The first is for a uniform shift of u, and takes the mean of the non-local terms over `x`.
    """
    has_terms = engine.equation.source.terms and not engine.equation.coupling
    seed = x.draw_seeds(rng) if has_terms else None
    outputs = engine.run(_evaluate_rates, x=x, t=engine.equation.to_time(0, 1), seed=seed)
    rate, nonlocal_rate, *kernel_rates = finite_or_zero(outputs["rates"].values()).T
    return np.stack([rate + nonlocal_rate.mean(), *kernel_rates])


def _evaluate_rates(
    equation: Equation, x: Tensor, t: Tensor, seed: Tensor | None = None
) -> Tensors:
    """Return the columns: df/du, the integrands' part of dF/du, and the two kernel rates."""
    source, (u, gradient) = equation.source, evaluate_g(equation, x=x).values()
    inputs = {"t": t, "x": x, "u": u, "grad_u": gradient}
    terms = [] if seed is None else source.terms
    integrands = []
    for term in terms:
        sample = term.draw(x, tf.ensure_shape(seed, [2]))
        u_y, gradient_y = evaluate_g(equation, x=sample["y"]).values()
        arguments = inputs | {"y": sample["y"], "u_y": u_y, "grad_u_y": gradient_y}
        names = [name for name in ("value", "d_u", "d_u_y") if name in term.h.traced.outputs]
        values = term.evaluate_integrand(arguments, sample["weight"], *names)
        integrands.append(dict(zip(names, (tf.cast(v, x.dtype) for v in values), strict=True)))
    integrals = [each["value"] for each in integrands] or [u] * len(source.keys)
    derivatives = source.differentiate(inputs, integrals, ("u",))
    nonlocal_rate = kernel_rate = absolute_rate = zeros = tf.zeros_like(u)
    for term, integrand in zip(terms, integrands, strict=True):
        outer = derivatives[source.keys[term.index]] if source.keys else 1
        nonlocal_rate += outer * (integrand.get("d_u", zeros) + integrand.get("d_u_y", zeros))
        rate = outer * integrand.get("d_u_y", zeros) * float(term.shifted)
        kernel_rate, absolute_rate = kernel_rate + rate, absolute_rate + tf.abs(rate)
    rates = [derivatives.get("u", zeros), nonlocal_rate, kernel_rate, absolute_rate]
    return {"rates": tf.stack(rates, 1)}
