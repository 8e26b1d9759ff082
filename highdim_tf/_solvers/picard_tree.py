"""Samples of the terms of the multilevel Picard series."""

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._model.pilot_statistics import PilotStatistics
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.engine import SHARD_ELEMENTS
from highdim_tf._simulation.noise import PathProposal
from highdim_tf._simulation.replicas import Shards
from highdim_tf._simulation.scheme import to_float64

# The index of the term E g. The increments have the indices 0, 1, 2, ...
PAYOFF_TERM = -1
# The arrays of one number per path that a sample computes, besides its states.
SAMPLE_PASSES = 20


class PicardTree:
    """The Picard recursion, batched by level. Each row has its own time and stays on its device."""

    def __init__(
        self,
        job: Job,
        branching: int,
        substeps: int,
        merged: int,
        pilot_stats: PilotStatistics,
        label: object,
    ) -> None:
        """Each step spans `merged` of the `substeps`, on the same Brownian increments."""
        self.engine, self.equation, self.rng = (
            job.engine,
            job.engine.equation,
            job.create_rng(label),
        )
        self.branching, self.substeps, self.merged = branching, substeps, merged
        self.proposals, self.map_shards = pilot_stats.proposals, job.engine.replicas.map_shards
        equation = self.equation
        self.chunk_size = max(
            SHARD_ELEMENTS // max(equation.state_dim, equation.diffusion.row_size, 8), 1
        )
        # The kernels' t at s = 0, and its rate of change.
        self.clock = np.array([equation.to_time(0), 1 if equation.problem.terminal else -1], float)

    def sample_iterate(self, level: int, s: Shards, x: Shards) -> Shards:
        """Return a sample of the Picard iterate `level` at path times `s` and states `x`."""
        if level == 0:
            return self.map_shards(to_float64, self.engine.evaluate_g(x)["u"])
        counts = {
            term: self.branching ** (level - max(term, 0)) for term in range(PAYOFF_TERM, level)
        }
        terms = (self.sample_term(term, s, x, count) for term, count in counts.items())
        return self.map_shards(
            lambda *parts: tf.add_n([tf.reduce_mean(p, 1) for p in parts]), *terms
        )

    def sample_term(
        self, term: int, s: Shards, x: Shards, count: int, proposal: PathProposal | None = None
    ) -> Shards:
        """Return `count` samples of `term` per point, `[point_count, count]`.

        They are computed in chunks that bound the memory. `proposal` applies importance sampling to
        the first path segment.
        """
        total = len(x[0]) * count
        chunk = max(self.chunk_size // (self.substeps if proposal else 1), 1)
        chunks = []
        for first in range(0, total, chunk):
            segments = self.engine.run(
                sample_segments,
                s=s,
                x=x,
                rows=np.array([first, min(first + chunk, total), count]),
                reach=np.array([self.equation.horizon, term == PAYOFF_TERM], float),
                seed=x.draw_seeds(self.rng),
            )
            self.engine.cost.add(calls=2 * len(x), elements=SAMPLE_PASSES * segments["x"].size)
            chunks.append(self._evaluate_term(term, segments, proposal))
        return self.map_shards(lambda *parts: tf.reshape(tf.concat(parts, 0), [-1, count]), *chunks)

    def _evaluate_term(
        self, term: int, segments: dict[str, Shards], proposal: PathProposal | None
    ) -> Shards:
        """Return one sample of `term` for each path segment in `segments`."""
        engine = self.engine
        x, weight = self._simulate_segments(segments, proposal)
        if term == PAYOFF_TERM:
            samples = self.sample_iterate(0, segments["end"], x)
        else:
            queries = {"points": x, "times": segments["end"]}
            if integral_count := len(self.equation.source.terms):
                seed = x.draw_seeds(self.rng)
                queries = engine.run(
                    draw_nonlocal_points,
                    x=x,
                    s=segments["end"],
                    seed=seed,
                    proposals=self.proposals,
                )
                engine.cost.add(draws=x.size * self.equation.state_dim * integral_count)
            iterates = {
                name: self.sample_iterate(level, queries["times"], queries["points"])
                for name, level in (("upper", term), ("lower", term - 1))
                if level >= 0
            }
            engine.count_functions(len(iterates) * x.size, "f", "h")
            samples = engine.run(
                compute_increment,
                points=queries["points"],
                weights=queries.get("weights"),
                s=segments["end"],
                left=segments["left"],
                clock=self.clock,
                **iterates,
            )["increment"]
        return self.map_shards(tf.multiply, samples, weight) if weight else samples

    def _simulate_segments(
        self, segments: dict[str, Shards], proposal: PathProposal | None
    ) -> tuple[Shards, Shards | None]:
        """Simulate `segments`, and return their end states and any importance weights."""
        engine, x, step_count = self.engine, segments["x"], self.substeps // self.merged
        # In units of one merged step.
        fine_times = np.arange(self.substeps + 1) / self.merged
        proposal_increments = proposal and engine.sample_noise(
            x, fine_times, self.rng, proposal=proposal
        )
        for n in range(step_count):
            increments = proposal_increments or engine.sample_noise(
                x, fine_times[: self.merged + 1], self.rng
            )
            first = n * self.merged if proposal_increments else 0
            x = engine.run(
                step_segments,
                x=x,
                noise=engine.sum_increments(increments, first, first + self.merged),
                start=segments["start"],
                end=segments["end"],
                fractions=np.array([n, n + 1]) / step_count,
                clock=self.clock,
            )["x"]
            engine.count_functions(x.size, "step")
        return x, proposal_increments.weight if proposal_increments else None


def sample_segments(
    equation: Equation, s: Tensor, x: Tensor, rows: Tensor, reach: Tensor, seed: Tensor
) -> Tensors:
    """Start path segments at times `s` and states `x`, which end at a uniform time or the horizon.

    `rows` is (first segment, last segment + 1, segments per point), and `reach` is (horizon,
    whether the segments end at the horizon).
    """
    first, last, count = tf.unstack(rows, 3)
    origins, (horizon, ends_at_horizon) = tf.range(first, last) // count, tf.unstack(reach, 2)
    start = tf.gather(s, origins)
    fraction = tf.random.stateless_uniform(tf.shape(start), seed, dtype=tf.float64, alg="philox")
    remaining_time = horizon - start
    end = start + remaining_time * tf.maximum(fraction, ends_at_horizon)
    return {"x": tf.gather(x, origins), "start": start, "end": end, "left": remaining_time}


def step_segments(
    equation: Equation,
    x: Tensor,
    noise: Tensor,
    start: Tensor,
    end: Tensor,
    fractions: Tensor,
    clock: Tensor,
) -> Tensors:
    """Step each row between two `fractions` of its segment. `noise` has unit variance."""
    step_start, step_end = (start + each * (end - start) for each in tf.unstack(fractions, 2))
    h = tf.cast(tf.maximum(step_end - step_start, 0), x.dtype)[:, None]
    t, t_end = (_to_time(equation, clock, s) for s in (step_start, step_end))
    return {"x": equation.confine(equation.step(t, t_end, h, x, tf.sqrt(h) * noise))}


def draw_nonlocal_points(
    equation: Equation, x: Tensor, s: Tensor, seed: Tensor, proposals: Tensors | None = None
) -> Tensors:
    """Return the `points` and `times` at which F needs u: x, then each term's y with `weights`."""
    drawn = [term.draw(x, seed, proposals) for term in equation.source.terms]
    return {
        "points": tf.concat([x, *(each["y"] for each in drawn)], 0),
        "times": tf.tile(s, [1 + len(drawn)]),
        "weights": tf.stack([each["weight"] for each in drawn]),
    }


def compute_increment(
    equation: Equation,
    points: Tensor,
    s: Tensor,
    left: Tensor,
    clock: Tensor,
    upper: Tensor,
    lower: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensors:
    """Return the remaining time `left` times F(`upper`) - F(`lower`), where `lower` may be None."""
    terms, t = equation.source.terms, _to_time(equation, clock, s)
    x, *ys = tf.split(tf.ensure_shape(points, [None, equation.state_dim]), 1 + len(terms))

    def evaluate_source(iterate: Tensor) -> Tensor:
        u, *u_ys = tf.split(tf.cast(iterate, equation.dtype), 1 + len(terms))
        inputs = {"t": t, "x": x, "u": u}
        integrals = [
            term.evaluate_integrand(
                inputs | {"y": y, "u_y": u_y}, tf.gather(weights, term.index), "value"
            )[0]
            for term, y, u_y in zip(terms, ys, u_ys, strict=True)
        ]
        return equation.source.evaluate(inputs, integrals)

    return {
        "increment": left
        * (evaluate_source(upper) - (0 if lower is None else evaluate_source(lower)))
    }


def _to_time(equation: Equation, clock: Tensor, s: Tensor) -> Tensor:
    origin, direction = tf.unstack(clock, 2)
    return tf.cast(origin + direction * s, equation.dtype)
