"""Sample one unbiased estimate of u per path, from any time and any points."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Tensor
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import get_breakpoints, subdivide_grid
from highdim_tf._estimation.residual import (
    FIRST_ORDER,
    SECOND_ORDER,
    Level,
    Residual,
    simulate_payoff_residual,
    simulate_residual,
)
from highdim_tf._estimation.richardson import Richardson
from highdim_tf._estimation.shared_paths import SharedPaths
from highdim_tf._estimation.sobol_paths import find_leading_direction
from highdim_tf._estimation.switches import apply_switch
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.direct import compute_direct_payoff
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.feynman_kac import simulate_payoffs
from highdim_tf._simulation.martingale_variate import (
    VARIATE_NAMES,
    MartingaleVariate,
    create_martingale_variate,
)
from highdim_tf._simulation.model_eval import select_keys
from highdim_tf._simulation.noise import Noise, PathProposal
from highdim_tf._simulation.quasi_random import (
    Replicates,
    index_replicates,
    supports_sobol,
)
from highdim_tf._simulation.replicas import Shards
from highdim_tf._simulation.reverse import REVERSE_PASSES, TapedEngine

# The number of independent groups in a batch, whose variance gives the standard error.
GROUP_COUNT = 32
# Times within this fraction of the span are equal.
NODE_TOLERANCE = 1e-6
# The cost of perturbing each start point, in passes over the array.
MOVE_PASSES = 2


def build_levels(
    equation: Equation, s: float, nodes: Array, halvings: int, is_model_free: bool = False
) -> Richardson:
    """Return levels from path time `s` to g.

    Between breakpoints, the finest level has the longest step of `nodes`, halved `halvings` times.
    Negative `halvings` remove substeps from model-free levels.
    """
    breakpoints, tolerance = get_breakpoints(equation), NODE_TOLERANCE * equation.horizon
    breakpoints, steps = np.r_[s, breakpoints[breakpoints > s + tolerance]], np.diff(nodes)
    longest = [
        steps[(nodes[1:] > a) & (nodes[:-1] < b - tolerance / 2)].max()
        for a, b in pairwise(breakpoints)
    ]
    counts = np.ceil(np.diff(breakpoints) / longest / 4 * (1 - NODE_TOLERANCE)).astype(int)
    pieces = zip(breakpoints[:-1], breakpoints[1:], counts, strict=True)
    coarsest = np.concatenate([[s], *(np.linspace(a, b, n + 1)[1:] for a, b, n in pieces)])
    coarsest = subdivide_grid(equation.rate_profile.refine_grid(coarsest), 2 ** max(halvings, 0))
    if is_model_free:
        substeps = equation.substeps >> max(-halvings, 0)
        return Richardson.for_payoffs(equation, subdivide_grid(coarsest, 4 * substeps))
    finest = subdivide_grid(coarsest, 4)
    model_step = max(longest) / np.diff(finest).max()
    levels = Richardson.from_nodes(equation, finest, 2, False, model_step=model_step)
    return levels.with_single_step(equation)


@dataclass
class Batch:
    """Start points `[group, repeat, point, state_dim]`, and their paths' common noise."""

    x: Array
    fine_nodes: Array
    seed: int
    # If nonzero, each group uses Sobol points, and this many consecutive repeats share one.
    cycle: int = 0
    xla: bool = False
    # Whether the points have the same increments, and whether they use `PathSampler.shared_paths`.
    shares_noise: bool = False
    shares_paths: bool = False
    noises: dict[float, Noise] = field(default_factory=dict)


@dataclass
class PathScheme:
    """A level, and the column weights that turn its residual sums into the model's error."""

    level: Level
    combination: Array


@dataclass
class DirectScheme(PathScheme):
    """A single step to g, times `discount`. It is only a control variate for the other levels."""

    discount: float


class PathSampler:
    """Samples the model's value at the start plus its pathwise residual, on one device."""

    def __init__(
        self,
        job: Job,
        model: ValueFunction,
        s: float,
        points: Array,
        proposal: PathProposal | None = None,
        point_weights: Array | None = None,
        parameter_axes: tuple[int, ...] = (),
    ) -> None:
        """With `point_weights`, derivatives in the variables are those of the weighted sum of u.

        `parameter_axes` are the coordinates of the state that a `ParameterDerivative` varies.
        """
        self.point_weights, self.parameter_axes = point_weights, parameter_axes
        self.job, self.engine, self.equation = job, job.engine, job.engine.equation
        self.model, self.s, self.points, self.proposal = model, s, points, proposal
        breakpoints = get_breakpoints(self.equation)
        self.next_breakpoint = float(
            breakpoints[breakpoints > s + NODE_TOLERANCE * self.equation.horizon][0]
        )
        # Whether stopping immediately is optimal at each point.
        self.stopped = np.zeros(len(points), bool)
        self.shared_paths = SharedPaths.from_points(self.equation, points)
        # Common random numbers make u smooth in the parameters, but would add noise to a sum.
        has_varying_parameters = bool(np.ptp(points[:, self.equation.dim :], 0).any())
        self.shares_noise = has_varying_parameters and point_weights is None

    def create_batch(
        self, groups: int, repeats: int, level: Level, rng: np.random.Generator
    ) -> Batch:
        points = self.points.astype(self.engine.dtype)
        x = np.broadcast_to(points, (groups, repeats, *points.shape))
        return Batch(x, level.fine_nodes, int(rng.integers(2**63)))

    def __call__(
        self, batch: Batch, scheme: PathScheme, move: Array | float = 0, delay: float = 0
    ) -> Array:
        """Sample u, `[group, repeat, point]`, with x shifted by `move` and s by `delay`.

        If the batch `shares_paths`, the only repeat is the mean of all.
        """
        if batch.shares_paths:
            return self._average_shared_paths(batch, scheme, delay)[:, None]
        x = self.to_device(batch.x, move)
        if isinstance(scheme, DirectScheme):
            direct = compute_direct_payoff(
                self.engine, x, self._get_noise(batch, x, delay), scheme.discount
            )
            return direct["u"].values().reshape(batch.x.shape[:-1])
        start, residual = self.compute_residual(batch, scheme.level, x, delay)
        samples = start["u"].values() + residual.sums.numpy() @ scheme.combination
        samples = samples.reshape(batch.x.shape[:-1])
        if self.stopped.any():
            reward = self.evaluate_reward(x.numpy(), delay).reshape(samples.shape)
            samples = np.where(self.stopped, reward, samples)
        return np.asarray(samples)

    def _average_shared_paths(self, batch: Batch, scheme: PathScheme, delay: float) -> Array:
        """Return the mean of u, `[group, point]`, on a model-free level."""
        assert self.shared_paths
        batch = replace(batch, x=batch.x[:, :, self.shared_paths.simulated])
        x, variate = self.to_device(batch.x), self._control_variate
        nodes, noise = (
            self._delay_times(scheme.level.nodes, delay),
            self._get_noise(batch, x, delay),
        )
        paths = simulate_payoffs(self.engine, nodes, x, noise, variate, batch.xla)
        u = paths["u"].values()
        if variate:
            weights = variate.mixing @ scheme.combination[[FIRST_ORDER, SECOND_ORDER]]
            u += weights @ [paths[name].values() for name in VARIATE_NAMES]
        u, t = u.reshape(batch.x.shape[:-1]), self.equation.to_time(nodes[-1])
        return self.shared_paths.average_payoffs(self.engine, self.points, paths, u, t)

    def differentiate(
        self, batch: Batch, scheme: PathScheme, move: Array | float = 0
    ) -> tuple[Array, Array]:
        """Return each path's derivative in its start, and their sum's in the watched variable.

        Pathwise derivatives omit discontinuities, and non-finite ones are replaced by 0.
        """
        x, weights = self.to_device(batch.x, move), None
        if self.point_weights is not None:
            by_point = np.where(self.stopped, 0, self.point_weights)
            weights = x.shard_like(np.resize(by_point, x.size), np.float64)
        if isinstance(scheme, DirectScheme):
            noise = self._get_noise(batch, x)
            noise = replace(noise, weight=weights) if weights else noise
            outputs = compute_direct_payoff(self.engine, x, noise, scheme.discount, True)
            by_x = outputs["by_x"]
            by_variable = sum(map(np.asarray, outputs.get("by_variable", [0])))
        else:
            by_x, by_variable = self._differentiate_on_tape(batch, scheme, x, weights)
        gradients = by_x.numpy().reshape(batch.x.shape)
        return finite_or_zero(gradients), finite_or_zero(np.array(by_variable, float))

    def _differentiate_on_tape(
        self, batch: Batch, scheme: PathScheme, x: Shards, weights: Shards | None
    ) -> tuple[Shards, Tensor]:
        watched, cost = self.equation.watched_variable, self.engine.cost
        initial_cost = cost.total
        handle = tf.constant(watched.value if watched and watched.value.size else 0.0)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([handle, *x])
            start, residual = self.compute_residual(
                batch, scheme.level, x, taped_engine=TapedEngine(self.engine, handle)
            )
            shards = zip(start["u"], residual.sums, weights or [1.0] * len(x), strict=True)
            total = tf.add_n(
                [
                    tf.reduce_sum(
                        (tf.cast(u, tf.float64) + tf.reduce_sum(sums * scheme.combination, 1))
                        * weight
                    )
                    for u, sums, weight in shards
                ]
            )
        cost.add(REVERSE_PASSES * (cost.total - initial_cost))
        by_variable, *by_x = tape.gradient(total, [handle, *x], unconnected_gradients="zero")
        return Shards(by_x), by_variable

    def compute_residual(
        self,
        batch: Batch,
        level: Level,
        x: Shards,
        delay: float = 0,
        snapshot_nodes: tuple[int, ...] = (),
        taped_engine: Engine | None = None,
    ) -> tuple[dict[str, Shards], Residual]:
        """Return the initial model `u` and the residual. `delay` shortens the first steps."""
        engine = taped_engine or self.engine
        level = replace(level, nodes=self._delay_times(level.nodes, delay))
        rng = np.random.default_rng([batch.seed, 2])
        s, noise = level.nodes[0], self._get_noise(batch, x, delay)
        if level.is_model_free:
            u, xla = x.shard_like(np.zeros(x.size), engine.dtype), batch.xla and not taped_engine
            return {"u": u}, Residual(
                simulate_payoff_residual(engine, level, x, 0, noise, self._control_variate, xla)
            )
        switched = None
        if self.equation.is_switching and self.equation.may_stop(s):
            switch_values = engine.evaluate_model(self.model, s, -1, x)
            ones = x.shard_like(np.ones(x.size), np.float64)
            arguments = select_keys(switch_values, "x", "margin", "transfer")
            switched = engine.run(apply_switch, arriving=ones, seed=x.draw_seeds(rng), **arguments)
            x = switched["x"]
        start = engine.evaluate_model(self.model, s, 1, engine.apply_event_moves(x, s), rng)
        path_sums = simulate_residual(
            engine, self.model, level, start, noise, batch.seed, snapshot_nodes, arrival=x
        )
        if switched:
            path_sums.sums = engine.replicas.map_shards(
                lambda sums, adjoint: sums * adjoint[:, None], path_sums.sums, switched["adjoint"]
            )
            return switch_values, path_sums
        return engine.apply_event_values(x, s, start["u"]) if engine.get_event_inputs(
            s
        ) else start, path_sums

    def _get_noise(self, batch: Batch, x: Shards, delay: float = 0) -> Noise:
        if delay not in batch.noises:
            ticks = self._delay_times(batch.fine_nodes, delay)
            rng = np.random.default_rng([batch.seed, 1])
            groups, repeats, count = batch.x.shape[:-1]
            replicates = None
            if batch.cycle and supports_sobol(self.equation, len(ticks) - 1):
                rows = index_replicates(groups, repeats // batch.cycle, batch.cycle * count)
                if self.point_weights is not None:
                    # Each point has its own digital shift, so their errors cancel in the sum.
                    rows[:, 0] = rows[:, 0] * count + np.arange(len(rows)) % count
                replicates = Replicates(batch.seed, rows, direction=self._direction)
            if batch.shares_noise and not replicates:
                batch.noises[delay] = self._sample_common_noise(x, ticks, rng, count)
            else:
                batch.noises[delay] = self.engine.sample_noise(
                    x, ticks, rng, proposal=self.proposal, replicates=replicates, xla=batch.xla
                )
            batch.noises[delay].curvatures = next(iter(batch.noises.values())).curvatures
        return batch.noises[delay]

    def _sample_common_noise(
        self, x: Shards, fine_nodes: Array, rng: np.random.Generator, count: int
    ) -> Noise:
        """Draw noise for `x` in which each `count` consecutive rows have the same increments."""
        distinct = Shards(shard[::count] for shard in x)
        noise, indices = (
            self.engine.sample_noise(distinct, fine_nodes, rng),
            np.arange(x.size) // count,
        )
        noise.increments = [
            Shards(tf.split(tf.gather(tf.concat(list(step), 0), indices), len(x)))
            for step in noise.increments
        ]
        return noise

    @cached_property
    def _direction(self) -> Array | None:
        return find_leading_direction(self.engine, self.model, self.s, self.points[0])

    @cached_property
    def _control_variate(self) -> MartingaleVariate | None:
        x0, dim = self.engine.tile_x0(), self.equation.dim
        late, early = (
            finite_or_zero(
                self.engine.evaluate_model(self.model, s, 1, x0)["gradient"].values()[0, :dim]
            )
            for s in self.model.nodes[[-2, 0]]
        )
        return create_martingale_variate(self.equation, late, early)

    def _delay_times(self, times: Array, delay: float) -> Array:
        return np.asarray(times + np.interp(times, [self.s, self.next_breakpoint], [delay, 0]))

    def to_device(self, x: Array, move: Array | float = 0) -> Shards:
        """Return `x + move`, confined to the domain and split into equal shards."""
        rows = np.add(x, move, dtype=self.engine.dtype, order="C").reshape(-1, x.shape[-1])
        self.engine.cost.add(elements=rows.size * (1 + MOVE_PASSES * bool(np.ndim(move))))
        requested = self.engine.plan_shards(len(rows), self.model.feature_count)[0]
        shard_count = next(
            count for count in range(requested, len(rows) + 1) if len(rows) % count == 0
        )
        return self.engine.to_device(self.equation.confine(rows), shard_count)

    def evaluate_reward(self, x: Array, delay: float = 0) -> Array:
        """Return the payoff of stopping at `x`, or -inf. Switching is part of the residual."""
        equation = self.equation
        if equation.is_switching or not (equation.obstacle and equation.may_stop(self.s)):
            return np.full(len(x), -np.inf)
        x = np.asarray(x, equation.dtype)
        t = equation.to_time(self.s + delay)
        reward = np.asarray(equation.obstacle.traced("value", t=t, x=x)[0], np.float64)
        return (
            np.where(equation.dirichlet.contains(t, x), reward, -np.inf)
            if equation.dirichlet
            else reward
        )
