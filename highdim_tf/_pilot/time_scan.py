"""Detect time dependence of the user's functions that a grid does not resolve.

Comparing step sizes cannot reveal a pulse between the nodes, or a periodic term that the nodes
alias: all step sizes then agree on a wrong value. A deterministic coordinate acts as t does.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from highdim_tf._core.accuracy import compute_unresolved_fraction
from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.binding import BoundFunction
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import make_pilot_grid, subdivide_grid
from highdim_tf._model.pilot_statistics import PilotStatistics
from highdim_tf._pilot.deterministic import DeterministicPaths, fit_deterministic_paths
from highdim_tf._pilot.fronts import search_fronts
from highdim_tf._pilot.obstacle_kinks import detect_obstacle_kink
from highdim_tf._pilot.pilot_paths import simulate_pilot_paths
from highdim_tf._pilot.time_scales import measure_rate_profile
from highdim_tf._runtime.job import Job
from highdim_tf._simulation import model_eval

# The sampled points and times. Each jump is then located on grids `ZOOM_FACTOR` times finer.
POINT_COUNT, TIME_COUNT, ZOOM_FACTOR = 16, 512, 16
# Each jump adds steps, so only the largest become breakpoints.
MAX_JUMPS = 64
# The fraction of rtol that a grid may leave unresolved.
UNRESOLVED_FRACTION = 0.25
# A smaller fraction of a function's integral is rounding error.
NEGLIGIBLE_CHANGE = 1e-5
# Rounding shifts the time at which a coordinate reaches a jump, so two nodes bracket it at this
# fraction of the span.
BRACKET_WIDTH = 5e-5


class TimeScan:
    def __init__(self, job: Job, with_f: bool = True) -> None:
        """`with_f=False` ignores f, for a solver that evaluates it at random times."""
        self.engine, self.equation, self.with_f = job.engine, job.engine.equation, with_f
        engine, equation, rng = self.engine, self.equation, job.create_rng("scan")
        self.threshold = max(UNRESOLVED_FRACTION * job.rtol, NEGLIGIBLE_CHANGE)
        self.unresolved_by_grid: dict[bytes, float] = {}
        measure_rate_profile(job)
        search_fronts(job)
        detect_obstacle_kink(job)
        self.depends_on_t = bool(_select_functions(equation, {"t"}))
        self.deterministic_paths: DeterministicPaths | None = None
        has_drift = equation.diffusion.has_drift or equation.has_gradient_term
        may_be_deterministic = has_drift and _select_functions(equation, {"x"})
        if not (self.depends_on_t or may_be_deterministic):
            return
        nodes = make_pilot_grid(equation, 8)
        paths = simulate_pilot_paths(engine, nodes, POINT_COUNT, rng)
        points = rng.choice(paths.visited_points, POINT_COUNT * engine.replicas.local_count)
        self.x = engine.to_device(points, engine.replicas.local_count)
        if may_be_deterministic:
            if equation.has_gradient_term:
                paths = simulate_pilot_paths(
                    engine,
                    nodes,
                    POINT_COUNT,
                    rng,
                    lambda s, x: engine.differentiate_source(s, x)["control"],
                )
            self.deterministic_paths = fit_deterministic_paths(engine, paths, points)

    def find_breakpoints(self) -> Array:
        """Return the path times that put every jump of the functions on a node."""
        in_t = self._find_discontinuities(None) if self.depends_on_t else np.zeros(0)
        if not self.deterministic_paths:
            return in_t
        in_x = np.array(
            [
                s
                for s in self._find_discontinuities(self.deterministic_paths)
                if not self.equation.is_time_in(s, in_t)
            ]
        )
        margin = BRACKET_WIDTH * self.equation.horizon
        return np.concatenate([in_t, in_x - margin, in_x + margin])

    def count_halvings(self, nodes: Array, may_halve: Callable[[int], bool]) -> tuple[int, float]:
        """Return the step halvings that resolve the functions, and the unresolved fraction."""
        halvings = 0
        while True:
            grid = subdivide_grid(nodes, 2**halvings)
            if (key := grid.tobytes()) not in self.unresolved_by_grid:
                in_t = self._measure_unresolved(grid, None) if self.depends_on_t else 0.0
                in_x = (
                    self._measure_unresolved(grid, self.deterministic_paths)
                    if self.deterministic_paths
                    else 0.0
                )
                step_ratio = self.equation.rate_profile.compute_max_step_ratio(grid)
                self.unresolved_by_grid[key] = max(
                    in_t, in_x, compute_unresolved_fraction(step_ratio)
                )
            if self.unresolved_by_grid[key] < self.threshold or not may_halve(halvings + 1):
                return halvings, self.unresolved_by_grid[key]
            halvings += 1

    def _find_discontinuities(self, paths: DeterministicPaths | None) -> Array:
        """Return the path times at which a function jumps, to the precision of t."""
        equation = self.equation
        interval = equation.horizon / TIME_COUNT
        s = np.arange(TIME_COUNT + 1) * interval
        values, _ = self._evaluate(equation.to_time(s), paths)
        magnitude = self.engine.replicas.sum_workers(finite_or_zero(np.abs(values)).mean((0, 2)))

        def measure_changes(values: Array) -> Array:
            # A jump at only a few points is a discontinuity in x as much as in time.
            ranked = np.sort(finite_or_zero(np.abs(np.diff(values))), 0)
            shared = ranked[len(ranked) // 2 if paths else -2]
            return self.engine.replicas.sum_workers(
                np.tensordot(1 / magnitude.clip(1e-300), shared, 1)
            )

        coarse = measure_changes(values)
        padded = np.pad(coarse, 1, "reflect")
        is_jump = coarse > 2 * np.minimum(padded[:-2], padded[2:]) + 10 * NEGLIGIBLE_CHANGE
        starts, heights = s[:-1][is_jump], coarse[is_jump]
        finest = BRACKET_WIDTH * equation.horizon if paths else equation.time_spacing / 2
        while starts.size and interval > finest:
            interval /= ZOOM_FACTOR
            times = equation.to_time(starts[:, None] + np.arange(ZOOM_FACTOR + 1) * interval)
            finer = measure_changes(self._evaluate(times, paths)[0])
            persists = finer.max(1) > heights / 3
            starts, heights = (starts + finer.argmax(1) * interval)[persists], heights[persists]
        return starts[np.argsort(-heights)[:MAX_JUMPS]] + interval / 2

    def _measure_unresolved(self, nodes: Array, paths: DeterministicPaths | None) -> float:
        """Return the largest relative quadrature error of a function's time integral on `nodes`.

        Extrapolating from steps and pairs of steps equals Simpson's rule, so that rule's error
        counts. Each pair must lie between breakpoints.
        """
        time, h, total = self.equation.to_time, np.diff(nodes), self.engine.replicas.sum_workers
        abscissas, weights = np.polynomial.legendre.leggauss(np.clip(TIME_COUNT // len(h), 5, 64))
        times = np.c_[
            [time(s, 1) for s in nodes[:-1]],
            time(nodes[:-1, None] + h[:, None] * (abscissas + 1) / 2),
            [time(s, -1) for s in nodes[1:]],
        ]
        values, min_magnitude = self._evaluate(times, paths)
        # Squares count too: sigma acts through its square, and terms multiply one another.
        values = np.concatenate([values, values**2], 1)
        min_magnitude = np.concatenate([min_magnitude, min_magnitude**2 / self.equation.horizon], 1)
        starts, inner, ends = values[..., 0], values[..., 1:-1], values[..., -1]
        exact = h * (inner @ weights) / 2
        simpson = h[::2] * (starts[..., ::2] + 4 * ends[..., ::2] + ends[..., 1::2]) / 3
        errors = np.cumsum(exact[..., ::2] + exact[..., 1::2] - simpson, -1)
        is_finite = np.isfinite(errors).all(-1)
        errors = np.where(is_finite[..., None], errors, 0)
        magnitude = total(
            np.maximum(np.abs(inner) @ weights @ h / 2, min_magnitude).sum(0, where=is_finite)
        )
        if paths:
            # Variation between paths is sampling noise, which the estimator measures.
            count = total(len(errors))
            sums = total(errors.sum(0))
            squares = total((errors**2).sum(0))
            worst = np.abs(sums) - 3 * np.sqrt((squares - sums**2 / count).clip(0))
        else:
            worst = total(np.abs(errors).sum(0))
        fraction = float(np.max(worst.max(-1) / magnitude.clip(1e-300)))
        return 1.5 * fraction if fraction > NEGLIGIBLE_CHANGE else 0.0

    def _evaluate(self, times: Array, paths: DeterministicPaths | None) -> tuple[Array, Array]:
        """Return values `[point, function, *times]`, and a minimum magnitude for each integral.

        Without a `paths`, the points are fixed.
        """
        equation, route_arguments = self.equation, {}
        if paths:
            route_arguments = paths.get_kernel_inputs(
                np.abs(times.ravel() - equation.to_time(0)), equation.dtype
            )
        outputs = self.engine.run(
            evaluate_functions, x=self.x, times=times.ravel(), **route_arguments
        )
        values, g = outputs["values"].values(), finite_or_zero(np.abs(outputs["g"].values()))
        # f adds to u, so its error is measured relative to at least g.
        is_f = [
            b is equation.source.f
            for b in _select_functions(equation, {"t", "x"} if paths else {"t"})
        ]
        min_magnitude = np.where(is_f, g[:, None] + (0 if self.with_f else np.inf), 0)
        return values.reshape(*values.shape[:2], *times.shape), min_magnitude


def estimate_unresolved_error(
    unresolved: float, magnitude: float, pilot_stats: PilotStatistics
) -> float:
    """Estimate the effect of the fraction `unresolved` on a value of `magnitude`."""
    return unresolved * max(magnitude, pilot_stats.g_magnitude)


def _select_functions(equation: Equation, names: set[str]) -> list[BoundFunction]:
    """Return the functions that are evaluated at every step and take an argument in `names`."""
    others = (
        equation.g,
        equation.jump_process and equation.jump_process.apply,
        not equation.is_american and equation.obstacle,
        *(function for event in equation.events for function in (event.move, event.value)),
    )
    return [
        bound
        for bound in equation.binder.bound.values()
        if names & set(bound.names) and not any(bound is other for other in others)
    ]


def evaluate_functions(
    equation: Equation,
    x: Tensor,
    times: Tensor,
    route: Tensor | None = None,
    basis: Tensor | None = None,
) -> Tensors:
    """Return `g`, and `values[point, function, time]`, a scalar projection of each function."""
    payoff = model_eval.evaluate_g(equation, x=x)
    # A zero argument could hide the coefficient that multiplies it.
    u, gradient = (
        tf.where(value == 0, tf.constant(0.37, x.dtype), 0.83 * value) for value in payoff.values()
    )
    arguments = {"x": x, "y": x, "u": u, "u_y": 0.6 * u, "grad_u": gradient, "grad_u_y": gradient}
    arguments |= dict.fromkeys(equation.source.keys, u)

    def evaluate_at(index: Tensor) -> Tensor:
        now, columns = {"t": tf.gather(times, index)}, []
        if route is not None:
            terms = route * tf.gather(basis, index)[:, None]
            now["x"] = equation.confine(tf.ensure_shape(tf.reduce_sum(terms, 1), x.shape))
        for bound in _select_functions(equation, set(now)):
            (value,) = bound.traced("value", **arguments | now)
            mixture = np.cos(np.arange(np.prod(bound.shape), dtype=equation.dtype))
            entries = tf.reshape(value, [-1, len(mixture)])
            columns.append(tf.reduce_sum(entries * mixture, 1) + tf.zeros_like(u))
        return tf.stack(columns, 1)

    values = tf.map_fn(evaluate_at, tf.range(tf.size(times)), fn_output_signature=x.dtype)
    return {"values": tf.transpose(values, [1, 2, 0]), "g": payoff["u"]}
