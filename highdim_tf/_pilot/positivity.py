"""Detect a positive u that spans orders of magnitude, such as a density or the tail of a front."""

from functools import partial

import numpy as np

from highdim_tf._core.types import Array, Arrays
from highdim_tf._equation.binding import BoundFunction
from highdim_tf._equation.dependence import depends_on
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import make_pilot_grid
from highdim_tf._equation.logarithm import LOG_OF_ZERO, build_log_g, supports_log_transform
from highdim_tf._equation.sign import is_provably_nonnegative
from highdim_tf._equation.source import TRIAL_INTEGRAL
from highdim_tf._pilot.growth_rates import estimate_rates_at_g
from highdim_tf._pilot.pilot_paths import simulate_pilot_paths
from highdim_tf._pilot.time_scales import measure_rate_profile
from highdim_tf._runtime.job import Job

# The element count of one step of the pilot paths, the limits on their count, and their steps.
STATE_ELEMENTS, PATH_COUNTS, STEP_COUNT = 2**14, (16, 256), 8
# Points beyond this multiple of the lower quartile of the distances may have diverged.
MAX_DISTANCE_RATIO = 20
# The log transform is tried only if u is predicted to vary by this factor over the paths.
# The second factor applies if errors in the whole domain count: with a non-local term or a region.
MIN_RANGE, MIN_GLOBAL_RANGE = 30, 8
# Least squares suffices until this quantile of dF/du where g is zero, times the span, exceeds this.
GROWTH_QUANTILE, MIN_LOG_AMPLIFICATION = 0.9, 3


def find_positive_g_maximum(job: Job) -> float:
    """Return the maximum of g on pilot paths, or 0 if the log transform should not be tried."""
    if not supports_log_transform(job.engine.equation):
        return 0.0
    measure_rate_profile(job)
    return float(job.run_checkpointed("positivity", _search, job)["largest"])


def detect_growth_from_zero(job: Job) -> None:
    """Set the equation's `growth_rate_at_zero`, if a log link supports its other features."""
    equation = job.engine.equation
    terms = equation.has_gradient_term, equation.source.terms, equation.coupling, equation.feedback
    conditions = equation.has_dirichlet_or_events, equation.obstacle, equation.robin
    if equation.is_affine or equation.is_stationary or any(terms + conditions):
        return
    if not depends_on(equation.g.traced, "value", ["x"]):
        # No front grows out of constant data.
        return

    def search() -> Arrays:
        engine, (x, g, nodes) = job.engine, _sample_g(job)
        rate = 0.0
        if g.min() == 0 and _preserves_sign(equation, x, g, nodes):
            points = engine.to_device(x, engine.replicas.local_count)
            rates = estimate_rates_at_g(engine, points, job.create_rng("growth"))[0]
            rate = np.quantile(rates[g == 0], GROWTH_QUANTILE)
        return engine.replicas.broadcast({"rate": np.array(rate)})

    measure_rate_profile(job)
    rate = float(job.run_checkpointed("growth from zero", search)["rate"])
    if rate * equation.horizon > MIN_LOG_AMPLIFICATION:
        equation.growth_rate_at_zero = rate
        equation.rate_profile = equation.rate_profile.with_min_rate(rate)
        job.record_decision("model", "Poisson regression", "f amplifies errors where g is zero")


def has_zeros(job: Job) -> bool:
    """Whether g is positive on some pilot paths and zero on the others, like a step function."""
    g = _sample_g(job)[1]
    return bool(g.min() == 0 < g.max())


def may_undershoot_zero(job: Job) -> bool:
    """Whether u is non-negative and may be near zero in places, where a fit undershoots.

    Without a proof, this is probed for populations, whose source must then not name t.
    """
    equation, problem = job.engine.equation, job.engine.equation.problem
    if equation.is_region and is_provably_nonnegative(equation):
        return True
    is_population = equation.source.terms or (equation.is_region and not equation.is_affine)
    others = problem.obstacle, problem.control, problem.dirichlet, problem.events, equation.coupling
    if not is_population or any(others) or "t" in equation.source.names:
        return False

    def search() -> Arrays:
        x, g, nodes = _sample_g(job)
        is_wide = 0 <= g.min() < g.max() / MIN_RANGE
        result = is_wide and _preserves_sign(equation, x, g, nodes)
        return job.engine.replicas.broadcast({"result": np.array(result)})

    return bool(job.run_checkpointed("non-negativity", search)["result"])


def _sample_g(job: Job) -> tuple[Array, Array, Array]:
    """Return points of pilot paths, g at those points, and the paths' nodes."""
    engine, equation = job.engine, job.engine.equation
    nodes = make_pilot_grid(equation, STEP_COUNT)
    count = int(np.clip(STATE_ELEMENTS // equation.state_dim, *PATH_COUNTS))
    paths = simulate_pilot_paths(engine, nodes, count, job.create_rng("positivity"))
    distances = np.nan_to_num(np.abs(paths.visited_points - equation.centre).max(1), nan=np.inf)
    is_near = distances <= MAX_DISTANCE_RATIO * np.quantile(distances, 0.25, method="lower")
    x = np.where(is_near[:, None], paths.visited_points, equation.centre)
    for term in equation.source.terms:
        # Every eighth point moves to a draw of y, where the integrand evaluates u.
        seed = job.create_rng("positivity", term.index).integers(2**31, size=2, dtype=np.int32)
        rows = slice(term.index % STEP_COUNT, None, STEP_COUNT)
        y = term.sample(len(x[rows]), seed) + term.shifted * x[rows, : equation.dim]
        x[rows, : equation.dim] = y.clip(box.low, box.high) if (box := equation.box) else y
    return x, engine.evaluate_g(engine.to_device(x, len(paths.end)))["u"].values(), nodes


def _search(job: Job) -> Arrays:
    engine, equation, (x, g, nodes) = job.engine, job.engine.equation, _sample_g(job)
    min_range = MIN_GLOBAL_RANGE if equation.source.terms or equation.is_region else MIN_RANGE
    is_suitable = (
        g.min() >= 0
        and _predict_log_range(job, x, g) >= np.log(min_range)
        and (g.all() or np.min(build_log_g(equation).traced("value", x=x)) > LOG_OF_ZERO / 2)
        and _preserves_sign(equation, x, g, nodes)
    )
    largest = max(g.max(), np.finfo(engine.dtype).tiny) if is_suitable else 0.0
    return engine.replicas.broadcast({"largest": np.array(largest)})


def _predict_log_range(job: Job, x: Array, g: Array) -> float:
    """Return the range of log u over the points `x`, where g has the values `g`.

    It is that of g after the events, and for a non-local equation or a region after growth at the
    rate f / u. Diffusion is ignored.
    """
    equation = job.engine.equation
    if not g.all():
        return np.inf
    log_u, u = np.log(g), g.astype(x.dtype)
    for event in equation.events:
        if event.value:
            t = equation.to_time(event.times[0])
            factors = event.value.traced("value", t=t, x=x, u=u)[0].numpy() / g
            log_u += len(event.times) * np.log(factors)
    if (equation.source.terms or equation.is_region) and (f := equation.source.f):
        inputs = dict.fromkeys(equation.source.keys, np.full_like(u, TRIAL_INTEGRAL))
        inputs |= {"t": equation.to_time(equation.horizon / 2), "grad_u": np.zeros_like(x)}
        # At a constant u, only the dependence on x varies the rate.
        (source,) = f.traced("value", x=x, u=np.full_like(u, u.mean()), **inputs)
        log_u += equation.horizon * source.numpy() / u.mean()
    return float(np.ptp(log_u))


def _preserves_sign(equation: Equation, x: Array, g: Array, nodes: Array) -> bool:
    """Whether no event or source term can make a positive u negative at the points `x`."""
    zeros, source = np.zeros(len(x), x.dtype), equation.source
    for event in equation.events:
        if event.value:
            evaluate = partial(event.value.traced, "value", t=equation.to_time(event.times[0]), x=x)
            if (
                np.any(evaluate(u=zeros))
                or not np.median(evaluate(u=np.full_like(zeros, g.max()))) > 0
            ):
                return False
    added = [] if source.keys else [term.h for term in source.terms]
    gradient = np.random.default_rng(0).standard_normal(x.shape).astype(x.dtype)

    def evaluate_at_zero(function: BoundFunction, u_y: Array) -> Array:
        """Return `function` at u = 0 without its drift term, which is odd in the gradient."""
        inputs = dict.fromkeys(["u_y", *source.keys], u_y)
        inputs |= {"x": x, "y": x[::-1].copy(), "u": zeros, "grad_u_y": 0 * gradient}
        up, down = np.nan_to_num(
            [
                [function.traced("value", t=t, grad_u=p, **inputs) for t in times]
                for p in (gradient, -gradient)
            ]
        )
        return np.asarray(up + down)

    times = [equation.to_time(s) for s in nodes[1::3]]
    return not any(
        evaluate_at_zero(function, zeros).any()
        or (source.terms and evaluate_at_zero(function, zeros + TRIAL_INTEGRAL).min() < 0)
        for function in filter(None, [source.f, *added])
    )
