"""Adaptive importance sampling of y in a non-local term, toward the mass of its integrand."""

from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot import cross_entropy
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards

# Multiples of the sampler's standard deviation that search for distant mass and narrow peaks.
WIDE_SCALES, NARROW_SCALES = (3.0, 10.0, 40.0), 3.0 ** -np.arange(1, 9)
# An integrand that exceeds all but a few plain draws by this factor has a peak that they miss.
PEAK_RATIO = 5.0
# Above this ratio of effective to actual sample size, a proposal gains little.
MIN_EFFICIENCY = 0.3
# A proposal is kept if it cuts the integrand's second moment by this factor.
MIN_GAIN = 1.5
# Draws confined to a box are smooth in their lattice shift and a proposal's are not, which reduces
# the variance by about this factor over the squared dimension.
LATTICE_GAIN = 20
# The defensive mixture gives the sampler at least this weight, which preserves its support.
DEFENSIVE_WEIGHT = 0.1
MAX_ADAPTATIONS = 20
# With a smaller effective sample size, an integral may be underestimated several times over.
MIN_EFFECTIVE_DRAWS = 10
# A search result with this effective sample size gets half weight.
TRUSTED_DRAWS = 200
# The spread of a kernel's jumps is this power of their count, a little wider than a random walk's.
SPREAD_POWER = 0.6


@dataclass
class Proposal:
    """A mixture of a normal law around `mean + slope * x` and the sampler."""

    mean: Array
    scale: Array
    slope: float = 0.0
    defensive_weight: float = DEFENSIVE_WEIGHT

    def to_array(self) -> Array:
        """Return the parameters as the array that `IntegralTerm.draw` takes."""
        return np.stack(
            np.broadcast_arrays(self.mean, self.scale, self.slope, self.defensive_weight)
        )


@dataclass
class Draws:
    """One draw of y per point, with its importance weights."""

    offsets: Array
    y: Array
    # The absolute integrand, and its product with the importance weight.
    magnitude: Array
    mass: Array
    # The ratio of the mixture's density to the sampler's, and the normal component's posterior.
    ratio: Array
    responsibility: Array

    @property
    def efficiency(self) -> float:
        return cross_entropy.compute_effective_size(self.mass) / len(self.mass)

    @property
    def hidden_mass(self) -> float:
        """The mass that the sampler rarely draws, discounted if few draws carry it."""
        mass = self.mass * np.minimum(self.ratio, 1e3)
        count = cross_entropy.compute_effective_size(mass)
        return float(mass.mean() * count / (count + TRUSTED_DRAWS))


class ProposalAdaptation:
    """Adapts the proposal of term `index` at `x`. u is `guide` at path time `s`, or else g."""

    def __init__(
        self,
        engine: Engine,
        index: int,
        guide: ValueFunction | None,
        s: float,
        x: Shards,
        rng: np.random.Generator,
    ) -> None:
        self.engine, self.index, self.guide, self.s, self.rng = engine, index, guide, s, rng
        self.term, self.x = engine.equation.source.terms[index], x
        self.points, self.evaluation = x.values()[:, : engine.equation.dim], self._evaluate_u(x)
        # A u of zero would hide the kernel that multiplies it.
        self.u_offset = 0.0 if self.evaluation["u"].numpy().any() else 0.37
        self.plain_offsets = self.sample_offsets()

    def sample_offsets(self) -> Array:
        """Draw one offset per point from the term's own sampler."""
        seed = self.rng.integers(2**31, size=2, dtype=np.int32)
        return self.term.sample(self.x.size, seed)

    def adapt(self, keeps_sampler: bool = False) -> tuple[Proposal | None, Draws]:
        """Return a proposal if it reduces the variance, and draws from it or the sampler."""
        plain, fraction = self._draw_from_sampler()
        may_adapt = self.term.has_density and not keeps_sampler
        if not may_adapt or not (initial := self._find_initial_draws(plain)):
            return None, plain
        draws, dim = initial, self.points.shape[1]
        for _ in range(MAX_ADAPTATIONS):
            is_sufficient = cross_entropy.has_enough_samples(draws.mass * draws.responsibility, dim)
            proposal, previous = self._fit(draws), draws
            draws = self._draw(proposal)
            if not (draws.mass * draws.responsibility).any():
                return None, plain
            if is_sufficient and draws.efficiency < 1.15 * previous.efficiency:
                break
        squares = (draws.mass / draws.mass.max()) ** 2
        # The proposal's draws also give a better estimate of the sampler's second moment.
        min_gain = MIN_GAIN * (1 + self.term.is_confined * LATTICE_GAIN / dim**2)
        is_better = squares @ (fraction * draws.ratio) > min_gain * squares.sum()
        return (proposal, draws) if is_better else (None, plain)

    def sample_reachable_points(self, jump_count: float) -> Shards:
        """Return `x` after up to `jump_count` jumps of a shifted kernel.

        Half of the points lie on the way to the data from which a front would arrive.
        """
        engine, rng, (count, dim) = self.engine, self.rng, self.points.shape
        mean = self.plain_offsets.mean(0)
        deviations = self.plain_offsets - mean

        def move_points(offsets: Array) -> Shards:
            points = self.x.values()
            points[:, :dim] += offsets
            confined = engine.equation.confine(points.astype(engine.dtype))
            return self.x.shard_like(np.asarray(confined), engine.dtype)

        # A front covers a distance in proportion to the jumps. Weight its sources as a walk would.
        distant = jump_count * (mean + deviations)
        squares = np.square(deviations / deviations.std(0).clip(1e-300)).sum(1)
        g = finite_or_zero(engine.evaluate_g(move_points(distant))["u"].values())
        log_g = g if engine.equation.is_logarithm else np.log(np.abs(g))
        scores = log_g - (jump_count - 1) * squares / 2
        fractions = rng.random((count, 1))
        drifts = np.tile(jump_count * mean, (count, 1))
        if g.any():
            weights = cross_entropy.temper_weights(np.exp(scores - scores.max()), dim)
            drifts[::2] = distant[rng.choice(count, len(drifts[::2]), p=weights / weights.sum())]
        return move_points(
            fractions * drifts + (fractions * jump_count) ** SPREAD_POWER * deviations
        )

    def draw_second_points(
        self, draws: Draws, rows: Array, proposal: Proposal | None
    ) -> list[Array]:
        """Return the points that a second draw reaches from y in `rows`, if the draws follow x."""
        if not (self.term.shifted or (proposal and proposal.slope > 0.5)):
            return []
        return [draws.y[rows] + draws.y - self.x.numpy()]

    def estimate_missed_mass(self, draws: Draws) -> float:
        """Bound the mass that `draws` miss: 0 if the term is resolved, infinite if all are zero."""
        if not draws.mass.any():
            return np.inf if "y" in self.term.h.names else 0.0
        is_sparse = (
            self.term.is_integral
            and cross_entropy.compute_effective_size(draws.mass) < MIN_EFFECTIVE_DRAWS
        )
        return 3 * float(draws.mass.mean()) if is_sparse else 0.0

    def _draw_from_sampler(self) -> tuple[Draws, Array | float]:
        """Return draws without a proposal, and the sampler's probability of their box."""
        if not self.term.is_confined:
            return self._weigh_offsets(self.plain_offsets, None), 1.0
        arguments = self.points, self.rng.random(self.points.shape)
        outputs = self.term.sample_within_box(
            *(tf.constant(item, self.engine.dtype) for item in arguments)
        )
        draws = self._weigh_offsets(np.asarray(outputs[0], np.float64), None)
        fraction = np.exp(outputs[1])
        return replace(draws, mass=fraction * draws.mass), fraction

    def _find_initial_draws(self, plain: Draws) -> Draws | None:
        """Return the draws to adapt from, or `None` if the sampler is efficient and complete."""
        centre, deviation = np.median(self.plain_offsets, 0), self.plain_offsets.std(0)
        candidates = []
        if self.term.is_unbounded and not self.guide:
            wide = (self._draw(Proposal(centre, k * deviation)) for k in WIDE_SCALES)
            candidates += [draws for draws in wide if draws.mass.mean() > 3 * plain.mass.mean()]
        if "y" in self.term.h.names:
            typical_height = np.sort(plain.magnitude)[-MIN_EFFECTIVE_DRAWS]
            # Kernels peak at y = x, and samplers are usually centred on their integrand.
            for mean, slope in ((0 * centre, float(not self.term.shifted)), (centre, 0.0)):
                scales = deviation * np.resize(NARROW_SCALES, len(self.points))[:, None]
                offsets = mean + slope * self.points + scales * self._draw_normals()
                if self._weigh_offsets(offsets, None).magnitude.max() > PEAK_RATIO * typical_height:
                    narrow = (
                        Proposal(mean, k * deviation, slope, defensive_weight=0)
                        for k in NARROW_SCALES
                    )
                    candidates += map(self._draw, narrow)
        if candidates := [draws for draws in candidates if draws.mass.any()]:
            return max(candidates, key=lambda draws: draws.hidden_mass)
        # A density may narrow after g, and noise in its integral enters log u at every point. So
        # any proposal that could reach MIN_GAIN is tried.
        is_density = self.engine.equation.is_logarithm and self.term.is_integral
        limit = 1 / MIN_GAIN if is_density and self.term.is_unbounded else MIN_EFFICIENCY
        return plain if 0 < plain.efficiency < limit else None

    def _fit(self, draws: Draws) -> Proposal:
        """Fit a proposal to `draws` by one step of the cross-entropy method."""
        mass = draws.mass * draws.responsibility
        weights = cross_entropy.temper_weights(mass, self.points.shape[1])
        x = self.points - np.average(self.points, 0, weights)
        slope = weights @ (x * draws.offsets).sum(1) / (weights @ (x * x).sum(1) + 1e-300)
        # Clip the slope between a fixed y and one that follows x.
        slope = float(np.clip(slope + self.term.shifted, 0, 1)) - self.term.shifted
        mean, scale = cross_entropy.fit_normal(draws.offsets - slope * self.points, weights)
        sampler_weight = np.clip(1 - mass.sum() / draws.mass.sum(), DEFENSIVE_WEIGHT, 0.5)
        return Proposal(mean, cross_entropy.SCALE_INFLATION * scale, slope, float(sampler_weight))

    def _draw_normals(self) -> Array:
        return self.rng.standard_normal(self.points.shape)

    def _draw(self, proposal: Proposal) -> Draws:
        offsets = (
            proposal.mean + proposal.slope * self.points + proposal.scale * self._draw_normals()
        )
        uses_sampler = self.rng.random((len(offsets), 1)) < proposal.defensive_weight
        return self._weigh_offsets(np.where(uses_sampler, self.plain_offsets, offsets), proposal)

    def _weigh_offsets(self, offsets: Array, proposal: Proposal | None) -> Draws:
        """Evaluate the integrand and the importance weights at `offsets`."""
        engine, term, dim = self.engine, self.term, self.points.shape[1]
        y = self.x.values()
        y[:, :dim] = offsets + term.shifted * self.points
        is_needed = term.has_density and (term.is_integral or proposal)
        log_base = (
            term.compute_log_density(tf.constant(offsets, engine.dtype)).numpy()
            if is_needed
            else np.zeros(len(y))
        )
        log_mixture, responsibility = log_base, np.ones(len(y))
        if proposal:
            standard = (offsets - proposal.mean - proposal.slope * self.points) / proposal.scale
            log_normal = -(standard**2 / 2 + np.log(np.sqrt(2 * np.pi) * proposal.scale)).sum(1)
            log_normal += np.log1p(-proposal.defensive_weight)
            log_mixture = np.logaddexp(log_base + np.log(proposal.defensive_weight), log_normal)
            responsibility = np.exp(log_normal - log_mixture)
        is_valid = log_base > -np.inf
        if box := engine.equation.box:
            is_valid &= ((y[:, :dim] >= box.low) & (y[:, :dim] <= box.high)).all(1)
        y = np.where(is_valid[:, None], y, self.x.numpy())
        height = np.where(is_valid, self._measure_magnitude(self.x.shard_like(y, engine.dtype)), 0)
        weight = np.exp((0 if term.is_integral else log_base) - log_mixture)
        mass, ratio = (
            np.nan_to_num(a, posinf=1e100)
            for a in (height * weight, np.exp(log_mixture - log_base))
        )
        return Draws(offsets, y, height, mass * is_valid, ratio.clip(0, 1e100), responsibility)

    def _measure_magnitude(self, y: Shards) -> Array:
        """Return the absolute integrand, or its derivative in u_y if it is zero at every `y`."""
        engine, at_y = self.engine, self._evaluate_u(y)
        if self.guide and "inside" in at_y:
            at_y["u"] = engine.replicas.map_shards(
                tf.where, at_y["inside"], at_y["u"], engine.evaluate_g(y)["u"]
            )
        outputs = engine.run(
            evaluate_integrands,
            at_x={"x": self.x, "u": self.evaluation["u"], "gradient": self.evaluation["gradient"]},
            at_y={"x": y, "u": at_y["u"], "gradient": at_y["gradient"]},
            t=engine.equation.to_time(self.s),
            u_offset=np.asarray(self.u_offset, engine.dtype),
        )
        value, *derivative = np.nan_to_num(np.abs(outputs[str(self.index)].values().T), posinf=0)
        return np.asarray(value if value.any() or not derivative else derivative[0])

    def _evaluate_u(self, x: Shards) -> dict[str, Shards]:
        engine = self.engine
        return (
            engine.evaluate_model(self.guide, self.s, -1, x) if self.guide else engine.evaluate_g(x)
        )


def evaluate_integrands(
    equation: Equation, at_x: Tensors, at_y: Tensors, t: Tensor, u_offset: Tensor
) -> Tensors:
    """Return h and, if it has one, its derivative in u_y: `[point, 1 or 2]` for each term."""
    arguments = {"t": t, "x": at_x["x"], "u": at_x["u"] + u_offset, "grad_u": at_x["gradient"]}
    arguments |= {"y": at_y["x"], "u_y": at_y["u"] + u_offset, "grad_u_y": at_y["gradient"]}
    return {
        str(term.index): tf.stack(
            h(*(k for k in ("value", "d_u_y") if k in h.outputs), **arguments), 1
        )
        for term in equation.source.terms
        for h in [term.h.traced]
    }
