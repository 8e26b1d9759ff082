"""Bound the remainder of the estimator's Newton step: second-order terms in the model's error.

Small groups of paths, started in proportion to the adjoint, measure the errors of u and of its
gradient. Perturbing F's arguments by those errors measures its linearisation error.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import finite_or_zero, zero_non_finite
from highdim_tf._core.types import Array, Arrays, Tensor
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import get_later_breakpoints
from highdim_tf._estimation.error_model import bound_spurious_growth, compute_newton_margin
from highdim_tf._estimation.flux_remainder import measure_flux_remainder
from highdim_tf._estimation.nonlinearity import (
    Growth,
    Nonlinearity,
    choose_amplification,
    compute_norm_ratio,
)
from highdim_tf._estimation.path_groups import (
    TRACK_GROUPS,
    BoundFractions,
    PathGroups,
    compute_pooling_gain,
)
from highdim_tf._estimation.policy_gap import estimate_search_gap
from highdim_tf._estimation.reductions import compute_group_moments
from highdim_tf._estimation.residual import Level, PathSnapshot, simulate_residual
from highdim_tf._fitting.labels import can_label, gradients_are_unbiased, simulate_labels
from highdim_tf._fitting.network_design import make_graded_grid
from highdim_tf._model.bodies import LimitedHeads
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._problem.samplers import get_distributions
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards

# A safety factor for the small number of nodes and points at which the remainder is measured.
SAFETY_FACTOR = 2.0
# The difference step for the gradient's error, in standard deviations of the paths.
DIFFERENCE_STEP = 0.1
# The number of measured nodes. Exercise dates need more, since the error varies most there.
NODE_COUNT, DATE_COUNT = 4, 8
# The limits on the number of path groups per node.
MIN_GROUPS, MAX_GROUPS = 16, 64
# The regret bound adds this many standard errors. Margins beyond `MAX_SCORE` of them never change
# sign.
REGRET_ERRORS, MAX_SCORE = 1.0, 10
# A labelled path costs as much as this many residual paths, and is far more informative.
COSTATE_COST = 2
# The number of points at which pathwise gradients are checked for bias.
PROBED_POINTS = 512
# A model whose error at the start exceeds this fraction of u has its remainder measured there.
LARGE_CORRECTION = 0.1
# The remainder needs only the magnitude of the model's error, which more jumps of the adjoint would
# hide in their noise; see `JumpSchedule`.
MAX_INFLATION = 5.0
Measure = Callable[..., tuple[PathGroups, Array, BoundFractions]]


class _NodeErrors(NamedTuple):
    """Measurements at one node. `reducible` is the fraction that more paths would remove."""

    remainder: Any = 0.0
    signed: Any = 0.0
    regret: Any = 0.0
    event_remainder: Any = 0.0
    reducible: Any = 0.0
    error_at_x0: Any = 0.0
    # The regret minus the contribution of sampling noise, and its standard error.
    net_regret: Any = 0.0
    regret_error: Any = 0.0
    # The same for the remainder.
    net_remainder: Any = 0.0
    remainder_error: Any = 0.0
    # The model's absolute error times the adjoint: the term of first order beside `remainder`.
    linear_effect: Any = 0.0
    # The fields of `Growth`.
    u: Any = 0.0
    rate: Any = 0.0
    spurious_error: Any = 0.0


def select_measured_nodes(engine: Engine, level: Level) -> tuple[int, ...]:
    """Return the indices of a few evenly spaced nodes, on exercise dates if there are any."""
    inner = range(1, len(level.nodes) - 1)
    dates = [n for n in inner if engine.equation.may_stop(level.nodes[n])]
    candidates, count = (dates, DATE_COUNT) if dates else (range(len(level.nodes) - 1), NODE_COUNT)
    chosen = {candidates[int((k + 0.5) / count * len(candidates))] for k in range(count)}
    if dates and engine.equation.has_gradient_term and not engine.equation.is_american:
        # Stopping leaves a kink, so the gradient's error is largest just before a date.
        chosen |= {n - 1 for n in chosen}
    if event_nodes := _find_nonlinear_events(engine, level):
        chosen |= {
            event_nodes[int((k + 0.5) / NODE_COUNT * len(event_nodes))] for k in range(NODE_COUNT)
        }
    return tuple(sorted(chosen))


def supports_costates(equation: Equation) -> bool:
    """Whether labelled paths can measure the error in the equation's gradient term."""
    return equation.has_gradient_term and not equation.source.nonlocal_count and can_label(equation)


def _find_nonlinear_events(engine: Engine, level: Level) -> list[int]:
    """Return the indices of the nodes before g with an event that may be nonlinear in u."""
    times = np.concatenate([[], *(e.times for e in engine.equation.events if e.depends_on_u)])
    return [n for n, s in enumerate(level.nodes[:-1]) if engine.equation.is_time_in(s, times)]


class Remainder:
    def __init__(
        self,
        engine: Engine,
        model: ValueFunction,
        level: Level,
        combination: Array,
        rng: np.random.Generator,
        check_deadline: Callable[[], None],
    ) -> None:
        """`combination` holds the column weights that turn residual sums into the model's error."""
        self.engine, self.equation, self.model = engine, engine.equation, model
        self.level, self.combination, self.rng = level, combination, rng
        self.check_deadline = check_deadline

    def run(self, snapshots: dict[int, PathSnapshot], count: int, labelled: bool = False) -> Arrays:
        """Return the `bound`, its `noise` part, and `track`, the model's error at x0 over time.

        A policy or an exercise rule has a one-sided error, and `signed_bound` is the midpoint of
        its interval. With `labelled`, any model gets labelled paths, which are slow to trace.
        """
        equation, nodes = self.equation, self.level.nodes
        # Means over the measured nodes are multiplied by this, and only dates have a regret.
        date_count: float = sum(equation.may_stop(s) for s in nodes[1:-1]) * len(snapshots)
        date_count /= max(sum(equation.may_stop(nodes[n]) for n in snapshots), 1)
        measure = (
            self._measure_by_costates
            if self._has_costates(snapshots, labelled)
            else self._measure_by_values
        )
        rows = [self._measure_node(n, visit, count, measure) for n, visit in snapshots.items()]
        measured = _NodeErrors(*self.engine.replicas.average_workers(rows).T)
        remainder, signed, regret, event_term, reducible, errors_at_x0 = measured[:6]
        # Both regrets are upper bounds. The second is tighter unless the margins are tiny.
        regret_error = REGRET_ERRORS * np.linalg.norm(measured.regret_error) / len(rows)
        if (net_regret := max(np.mean(measured.net_regret), 0) + regret_error) < np.mean(regret):
            regret, source = np.full(len(rows), net_regret), equation.horizon * remainder
            reducible = (source * reducible + date_count * regret_error) / (
                source + date_count * net_regret + 1e-300
            )
        # With non-local terms the remainder ignores all cancellation, so it needs no safety factor.
        safety = 1.0 if equation.source.terms and not equation.is_logarithm else SAFETY_FACTOR
        if not equation.has_gradient_term:
            safety *= compute_newton_margin(
                equation.horizon * np.mean(remainder), np.mean(measured.linear_effect)
            )
        bounds = safety * (equation.horizon * remainder + date_count * regret)
        if event_nodes := _find_nonlinear_events(self.engine, self.level):
            bounds += (
                SAFETY_FACTOR
                * event_term
                * len(event_nodes)
                * len(snapshots)
                / len(snapshots.keys() & event_nodes)
            )
        # Otherwise the adjoint, and so the error, may change sign.
        has_sign = not (
            equation.source.nonlocal_count or any(event.depends_on_u for event in equation.events)
        )
        # With `control=`, the value is the cost of the returned policy.
        has_sign &= not equation.hamiltonian
        significant = (equation.horizon * signed + date_count * regret) * (1 - reducible)
        noise = np.mean(bounds * reducible)
        pooling_gain = compute_pooling_gain(measured.net_remainder, measured.remainder_error)
        pooling_gain = min(noise, safety * equation.horizon * pooling_gain)
        spurious_growth = bound_spurious_growth(
            nodes[list(snapshots)],
            measured.u,
            measured.rate,
            measured.spurious_error,
            measured.linear_effect,
        )
        significant_bound = np.mean(bounds) - noise
        noise = min(noise - pooling_gain, self._get_max_noise())
        return {
            "bound": significant_bound + noise + spurious_growth,
            "signed_bound": has_sign * SAFETY_FACTOR / 2 * np.mean(significant),
            "noise": noise,
            "track": np.stack([nodes[list(snapshots)], errors_at_x0]),
        }

    def measure_start(
        self, get_starts: Callable[[], Shards], u: Array | float, correction: Array | float
    ) -> float:
        """Return the remainder of the first step, where the model is `u` minus `correction`.

        The nodes of `run` lie later, and would miss a model that is wrong only at the start.
        """
        engine, equation, (s, step_end) = self.engine, self.equation, self.level.nodes[:2]
        max_correction = float(np.abs(correction).max())
        is_small = not max_correction > LARGE_CORRECTION * np.abs(u).max()
        if is_small or equation.source.is_zero or equation.is_affine:
            return 0.0
        start = engine.evaluate_model(self.model, s, 1, engine.apply_event_moves(get_starts(), s))
        nonlinearity = Nonlinearity(engine, self.model, s, start, self.rng)
        ones, no_error = np.ones(start["x"].size), np.zeros_like(start["gradient"].values())
        remainder, _ = nonlinearity.measure(correction * ones, no_error, ones / ones.size)
        return min(
            float(engine.replicas.average_workers((step_end - s) * remainder)), 2 * max_correction
        )

    def _get_max_noise(self) -> float:
        """Return the range of u in a stabilised fit, or half of its magnitude if that is more.

        Where u is unstable, F amplifies the noise of the measured errors far beyond that range.
        """
        if not isinstance(body := self.model.body, LimitedHeads):
            return math.inf
        limits = np.asarray(body.limits)[:-1]
        return float(max(np.ptp(limits), np.abs(limits).max() / 2))

    def _has_costates(self, snapshots: dict[int, PathSnapshot], labelled: bool) -> bool:
        equation, progress = self.equation, self.model.progress
        if not supports_costates(equation):
            return False
        if progress:
            return progress.trusts_gradients
        if not labelled:
            return False
        points = finite_or_zero(np.asarray(snapshots[max(snapshots)].x[0][:PROBED_POINTS]))
        return not self.engine.replicas.sum_workers(
            not gradients_are_unbiased(self.engine, points, self.rng)
        )

    def _measure_node(
        self, n: int, snapshot: PathSnapshot, count: int, measure: Measure
    ) -> _NodeErrors:
        """Measure the remainder and the stopping regret at node `n`, on about `count` paths."""
        self.check_deadline()
        engine = self.engine
        centres = np.tile(self.equation.centre, (TRACK_GROUPS, 1))
        if self.equation.is_linear:
            (errors,) = self._estimate_errors(n, centres[None], np.ones((1, 1)), count // 4)
            return _NodeErrors(error_at_x0=errors.error_at_x0)
        x, weight, margin = self._sample_points(
            snapshot, int(np.clip(math.sqrt(count), MIN_GROUPS, MAX_GROUPS))
        )
        arrival, x = x, engine.apply_event_moves(x, self.level.nodes[n])
        state = engine.evaluate_model(self.model, self.level.nodes[n], 1, x)
        gradient = state["gradient"].values()
        values, gradient_error, gradient_fractions = measure(n, x, centres, gradient, weight, count)
        error, value_fractions = values.denoise(weight)
        # The error with the higher signal-to-noise ratio represents both.
        fractions = max(value_fractions, gradient_fractions, key=lambda item: item.estimate)
        if self.equation.has_gradient_term and not self._depends_on_u:
            fractions = value_fractions = gradient_fractions
        remainder = signed = event_term = gap = 0.0
        event_factor, growth = np.ones_like(error), Growth()
        if engine.get_event_inputs(self.level.nodes[n]):
            event_factor, event_errors = self._linearise_events(
                n, arrival, state["u"].values(), error
            )
            event_term = float(weight @ event_errors)
        if not self.equation.source.is_zero:
            event_weight = weight * abs(event_factor)
            nonlinearity = Nonlinearity(engine, self.model, self.level.nodes[n], state, self.rng)
            remainder, signed = nonlinearity.measure(error, gradient_error, event_weight)
            if "u" in self.equation.source.names and not self.equation.is_logarithm:
                growth = nonlinearity.measure_growth(values.means[: x.size], event_weight)
            gap = estimate_search_gap(engine, self.level.nodes[n], state, event_weight)
        flux_errors = measure_flux_remainder(
            engine, self.level.nodes[n : n + 2], state, error, self.rng
        )
        remainder += (weight * abs(event_factor)) @ flux_errors
        reducible = min(value_fractions.reducible, gradient_fractions.reducible)
        measured = _NodeErrors(
            remainder + gap, signed, 0.0, event_term, reducible, values.error_at_x0
        )._replace(
            net_remainder=remainder * fractions.estimate,
            remainder_error=remainder * fractions.error,
            linear_effect=weight @ np.abs(error),
            **growth._asdict(),
        )
        if snapshot.margin is None:
            return measured
        raw_error = event_factor * values.means[: x.size]
        std_error = abs(event_factor) * values.variances[: x.size] ** 0.5
        net = weight * (
            _compute_regret(margin, raw_error)
            - _compute_noise_regret(margin + raw_error, std_error)
        )
        return measured._replace(
            regret=weight @ _compute_regret(margin, event_factor * error),
            net_regret=net.sum(),
            regret_error=net.std() * math.sqrt(x.size),
        )

    @property
    def _depends_on_u(self) -> bool:
        equation = self.equation
        return bool(
            "u" in equation.source.names
            or equation.source.nonlocal_count
            or equation.obstacle
            or equation.events
            or equation.robin
        )

    def _linearise_events(self, n: int, x: Shards, u: Array, error: Array) -> tuple[Array, Array]:
        """Return the events' derivative in u, and their linearisation error over `error`."""
        engine, s = self.engine, self.level.nodes[n]
        factor = choose_amplification(compute_norm_ratio(error, u))
        middle, up, down = (
            engine.apply_event_values(x, s, x.shard_like(u + sign * factor * error, engine.dtype))
            for sign in (0, 1, -1)
        )
        curvature = up["u"].values() + down["u"].values() - 2 * middle["u"].values()
        return np.nan_to_num(middle["slope"].values()), np.nan_to_num(abs(curvature)) / (
            2 * factor**2
        )

    def _measure_by_values(
        self, n: int, x: Shards, centres: Array, gradient: Array, weight: Array, count: int
    ) -> tuple[PathGroups, Array, BoundFractions]:
        """Return the errors of u at `x` and `centres`, and of the gradient with fractions."""
        dim, scale = self.equation.dim, self.model.pilot_stats.scale
        offsets, contrasts = np.zeros((1, *gradient.shape)), np.ones((1, 1))
        if self.equation.source.names & {"grad_u", "grad_u_y"}:
            parallel, orthogonal, transverse = np.zeros((3, *gradient.shape))
            parallel[:, :dim] = (gradient * scale)[:, :dim]
            parallel /= np.linalg.norm(parallel, axis=1, keepdims=True) + 1e-300
            orthogonal[:, :dim], transverse[:, :dim] = self.rng.choice(
                [-1.0, 1.0], (2, x.size, dim)
            )
            for direction in (orthogonal, transverse):
                direction -= (direction * parallel).sum(1, keepdims=True) * parallel
            offsets = (
                DIFFERENCE_STEP * scale * np.stack([parallel, -parallel, orthogonal, -orthogonal])
            )
            contrasts = np.c_[
                np.full(4, 1 / 4), np.kron(np.eye(2), [[1], [-1]]) / (2 * DIFFERENCE_STEP)
            ]
        starts = np.concatenate([x.values() + offsets, np.tile(centres, (len(offsets), 1, 1))], 1)
        values, *derivatives = self._estimate_errors(n, starts, contrasts, count)
        if not derivatives:
            return values, np.zeros_like(gradient), BoundFractions()
        magnitudes, fractions = zip(*(item.denoise(weight) for item in derivatives), strict=True)
        unit_orthogonal = transverse / math.sqrt(max(dim - 1, 1))
        gradient_error = (
            magnitudes[0][:, None] * parallel + magnitudes[1][:, None] * unit_orthogonal
        ) / scale
        squares = [weight @ magnitude**2 + 1e-300 for magnitude in magnitudes]
        return values, gradient_error, BoundFractions(*np.average(fractions, 0, squares))

    def _measure_by_costates(
        self, n: int, x: Shards, centres: Array, gradient: Array, weight: Array, count: int
    ) -> tuple[PathGroups, Array, BoundFractions]:
        """Like `_measure_by_values`, from labelled paths, which sample the whole gradient."""
        engine, model, nodes = self.engine, self.model, self.level.nodes
        starts, width = np.concatenate([x.values(), centres]), self.equation.state_dim
        shard_count, rows = engine.plan_shards(count // COSTATE_COST, len(nodes) * width)
        repeats = max(rows // len(starts), 2)
        points = engine.to_device(
            np.tile(np.repeat(starts, repeats, 0), (shard_count, 1)), shard_count
        )
        grid = make_graded_grid(self.equation, len(nodes) - 1)
        grid = np.r_[nodes[n], grid[grid > nodes[n] + 1e-6 * self.equation.horizon]]
        labels = simulate_labels(engine, model, grid, points, np.inf, np.inf, self.rng)
        samples = labels.first_defects.values().reshape(
            shard_count, len(starts), repeats, 1 + width
        )
        means = samples.mean((0, 2))
        variances = samples.var((0, 2), ddof=1) / (shard_count * repeats)
        scale, gradients = model.pilot_stats.scale, means[: x.size, 1:]
        norms = np.linalg.norm(gradients * scale, axis=1)
        magnitudes, fractions = PathGroups(norms, variances[:, 1:] @ scale**2).denoise(weight)
        gradient_error = gradients * (magnitudes / (norms + 1e-300))[:, None]
        return PathGroups(means[:, 0], variances[:, 0]), gradient_error, fractions

    def _sample_points(self, snapshot: PathSnapshot, groups: int) -> tuple[Shards, Array, Array]:
        """Sample `groups` points per device; return them, their weights, and their margins."""
        replicas, g_size = self.engine.replicas, self.model.pilot_stats.g_magnitude

        def choose(x: Tensor, adjoint: Tensor, margin: Tensor, levels: Array) -> list[Tensor]:
            adjoint = zero_non_finite(tf.abs(adjoint))
            probabilities = tf.sqrt(adjoint) + 1e-300
            if snapshot.margin is not None:
                # An error can reverse only the stopping decisions with a small margin.
                distance = tf.abs(tf.cast(margin, tf.float64))
                distance = tf.where(tf.math.is_nan(distance), np.float64(0), distance)
                near = tf.minimum(tf.sort(distance)[len(distance) // 5], g_size)
                probabilities /= distance + 0.02 * near + 1e-100
            cumulative = tf.cumsum(probabilities)
            rows = tf.searchsorted(cumulative[:-1], levels * cumulative[-1])
            x, adjoint, margin, probabilities = (
                tf.gather(a, rows) for a in (x, adjoint, margin, probabilities)
            )
            return [x, adjoint / probabilities * cumulative[-1] / len(cumulative), margin]

        batches = snapshot.x, snapshot.adjoint, snapshot.margin or snapshot.adjoint
        levels = self.rng.random((replicas.local_count, groups))
        outputs = replicas.map_shards(
            choose, *(batch[: replicas.local_count] for batch in batches), levels
        )
        x, weight, margin = map(Shards, zip(*outputs, strict=True))
        return x, weight.values() / x.size, margin.values()

    def _estimate_errors(
        self, n: int, starts: Array, contrasts: Array, count: int
    ) -> list[PathGroups]:
        """Estimate u minus the model at `starts[variant, group]`, for each column of `contrasts`.

        The variants use common random numbers.
        """
        engine, (variants, groups, width) = self.engine, starts.shape
        shard_count, rows = engine.plan_shards(count, self.model.feature_count)
        repeats = max(rows // (variants * groups), 2)
        points = np.asarray(self.equation.confine(starts.reshape(-1, width).astype(engine.dtype)))
        # Draws of y and the adjoint's jumps are indexed by row, so only separate runs share them.
        run_count = variants if self.equation.source.terms else 1
        batches = [
            engine.replicas.map_shards(
                lambda rows: tf.repeat(rows, repeats, 0), [part] * shard_count
            )
            for part in np.split(points, run_count)
        ]
        level = replace(self.level, nodes=self.level.nodes[n:], max_inflation=MAX_INFLATION)
        if self.equation.obstacle and self.equation.has_exact_payoffs:
            # Only the dates matter, and many coarse paths are more precise than a few fine ones.
            level = replace(level, nodes=get_later_breakpoints(self.equation, level.nodes))
        noise = engine.sample_noise(
            batches[0], level.fine_nodes, self.rng, copies=variants // run_count
        )
        rngs = [copy.deepcopy(self.rng) for _ in batches[1:]] + [self.rng]
        runs = []
        for x, rng in zip(batches, rngs, strict=True):
            start = engine.evaluate_model(self.model, level.nodes[0], 1, x, rng)
            seed = int(rng.integers(2**63))
            residual = simulate_residual(
                engine, self.model, level, start, noise, seed, check_deadline=self.check_deadline
            )
            runs.append(residual.sums)
        sums = engine.replicas.map_shards(lambda *parts: tf.concat(parts, 0), *runs)
        mixing = contrasts[:, None] * self.combination[:, None]
        means, variances, group_size = compute_group_moments(engine, sums, groups, mixing)
        return list(map(PathGroups, means, variances / group_size, strict=True))


def _compute_regret(margin: Array, error: Array) -> Array:
    """Return the loss from deciding by `margin` when the true margin is `margin + error`."""
    return np.where((margin < 0) != (margin + error < 0), np.abs(margin + error), 0)


def _compute_noise_regret(margin: Array, standard_error: Array) -> Array:
    """Estimate the regret's bias as the regret that more noise of `standard_error` adds."""
    normal = get_distributions().Normal(np.float64(0), np.float64(1))
    distance = np.nan_to_num(np.abs(margin) / standard_error, nan=np.inf).clip(max=MAX_SCORE)
    return finite_or_zero(
        standard_error * np.asarray(normal.prob(distance) - distance * normal.cdf(-distance))
    )
