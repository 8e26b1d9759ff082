"""Find the training region: along pilot paths, and where the non-local terms evaluate u."""

from dataclasses import replace

import numpy as np

from highdim_tf._core.errors import DivergenceError, DomainError
from highdim_tf._core.types import Array
from highdim_tf._equation.components import COMPONENT
from highdim_tf._model.design import choose_log_floor
from highdim_tf._model.pilot_statistics import PilotStatistics
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.nested import check_nested_solutions
from highdim_tf._pilot.pilot_paths import Drift, PilotPaths, simulate_pilot_paths
from highdim_tf._pilot.proposals import ProposalAdaptation
from highdim_tf._problem.samplers import UniformSampling
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards

# Exploration paths that start toward the corners of a region, as a fraction of the others.
CORNER_FRACTION = 0.06
# A path diverges if its displacement exceeds the 90% quantile by this factor.
DIVERGENCE_RATIO = 1e3
# Up to this state dimension, this fraction of the starts for a non-local log u cover a whole box.
MAX_COVERED_DIM, BOX_FRACTION = 2, 0.2


class PilotRun:
    """Simulates pilot paths, and derives the `pilot_stats` and the `pool` of exploration starts."""

    def __init__(
        self,
        engine: Engine,
        nodes: Array,
        count: int,
        rng: np.random.Generator,
        previous: ValueFunction | None,
        explore_drift: Drift | None,
    ) -> None:
        self.engine, self.equation, self.nodes, self.rng = engine, engine.equation, nodes, rng
        self.count, self.previous = count, previous
        self.main_paths = self._simulate_paths(None)
        path_sets = [self.main_paths]
        if previous and self.equation.has_gradient_term:
            self.main_paths = self._simulate_paths(
                lambda s, x: engine.evaluate_model(previous, s, 1, x, rng)["control"]
            )
            path_sets += [self.main_paths] * 2
        if explore_drift:
            path_sets += [self._simulate_paths(explore_drift)] * len(path_sets)
        if engine.path_proposal and not self.equation.has_gradient_term:
            rare_paths = simulate_pilot_paths(
                engine, nodes, len(self.main_paths.payoff), rng, proposal=engine.path_proposal
            )
            path_sets += [rare_paths] * bool(np.isfinite(rare_paths.points).all())
        if self.equation.dirichlet and self.equation.problem.x0_sample is not None:
            # In many dimensions a region's mass is near the boundary, and misses its centre.
            path_sets += [
                simulate_pilot_paths(engine, nodes, len(self.main_paths.payoff), rng, from_x0=True)
            ]
        point_sets = [paths.visited_points for paths in path_sets]
        self.pilot_stats = PilotStatistics(
            self._estimate_scale(np.concatenate(point_sets)),
            float(np.sqrt(np.mean(self.main_paths.payoff**2))),
        )
        is_unbounded = not self.equation.box
        self.log_floor = (
            choose_log_floor(self.main_paths.visited_points, self.equation.dim)
            if is_unbounded
            else None
        )
        nonlocal_points = self._adapt_proposals() if self.equation.source.terms else []
        self.pool = self._build_pool(path_sets, nonlocal_points)

    @property
    def propagates(self) -> bool:
        """Whether a shifted kernel drives a front; see `measure_exchange_rate`."""
        return bool(self.equation.exchange_rate and not self.equation.coupling)

    @property
    def amplifies_tails(self) -> bool:
        """Whether an integral would multiply a small error in the tails by a large volume."""
        unbounded = (term.is_unbounded and not term.shifted for term in self.equation.source.terms)
        enclosed = self.equation.box and self.equation.box.closed.all()
        return not enclosed and (
            any(unbounded) or self.propagates or bool(self.pilot_stats.proposals)
        )

    def broadcast_statistics(self) -> PilotStatistics:
        """Return the first worker's `pilot_stats`, so that all workers make the same decisions."""
        return PilotStatistics.from_arrays(
            self.engine.replicas.broadcast(self.pilot_stats.to_arrays())
        )

    def sample_points(self, points: Array, count: int) -> Array:
        """Sample `count` rows of `points`, with replacement only if there are too few."""
        return np.asarray(points[self.rng.choice(len(points), count, replace=count > len(points))])

    def sample_batch(self, points: Array, count: int) -> Shards:
        """Sample about `count` rows of `points`, split into shards."""
        shard_count, row_count = self.engine.plan_shards(count * self.engine.replicas.worker_count)
        return self.engine.to_device(
            self.sample_points(points, shard_count * row_count), shard_count
        )

    def _simulate_paths(self, drift: Drift | None) -> PilotPaths:
        """Simulate pilot paths with the added `drift`; raise if they or g are not finite."""
        features = self.previous.feature_count if self.previous else 0
        count, total = max(self.count // 4, 128), self.engine.replicas.sum_workers
        if drift or not self.previous:
            check_nested_solutions(self.engine, self.nodes, self.rng, drift)
        paths = simulate_pilot_paths(self.engine, self.nodes, count, self.rng, drift, features)
        if drift is None and self.equation.has_gradient_term and total(_has_diverged(paths)):
            # The gradient term may be all that stabilises an explosive drift.
            return self._simulate_paths(
                lambda s, x: self.engine.differentiate_source(s, x)["control"]
            )
        overflows_g = _has_diverged(paths) and not np.isfinite(paths.payoff).all()
        if total(overflows_g or not np.isfinite(paths.points[-1]).all()):
            raise DivergenceError(
                "The paths reached NaN or infinity. Check that mu and sigma are finite wherever "
                "x can go (clip a square root's argument at 0) and do not grow too fast."
            )
        if drift is None and total(not np.isfinite(paths.payoff).all()):
            raise DomainError(
                "g is NaN or infinite at points that the paths reach. Define it there, or keep "
                "the paths away with neumann or a process."
            )
        return paths

    def _estimate_scale(self, points: Array) -> Array:
        """Return each coordinate's RMS distance from the centre, or a fallback if it is 0."""
        centre = self.equation.centre
        scale = np.sqrt(np.mean(np.square(points - centre, dtype=np.float64), 0))
        moving = scale > 1e-6 * np.abs(centre)
        typical = scale[moving].mean() if moving.any() else 0.3
        return np.where(moving, scale, np.where(centre == 0, typical, 0.2 * np.abs(centre)))

    def _adapt_proposals(self) -> list[Array]:
        """Adapt the proposals, and return the points at which the non-local terms evaluate u."""
        equation, engine = self.equation, self.engine
        x = self.sample_batch(
            self.main_paths.visited_points, max(min(4096, 2**20 // equation.state_dim), 256)
        )
        # Without a log link, a model has spurious tails, to which a proposal would adapt.
        model = self.previous
        is_log = model and (model.log_link or model.exponentiates or equation.is_logarithm)
        guide = model if is_log else None
        nonlocal_points, middle = [], equation.horizon / 2
        for index, term in enumerate(equation.source.terms):
            adaptation = ProposalAdaptation(engine, index, guide, middle, x, self.rng)
            if propagates := self.propagates and term.shifted:
                jump_count = equation.horizon * equation.exchange_rate
                reached = adaptation.sample_reachable_points(jump_count)
                adaptation = ProposalAdaptation(engine, index, guide, middle, reached, self.rng)
            # Along a front, the mass of u(y) lies in a different direction at each x and time.
            keeps_sampler = propagates and "y" not in term.h.names
            proposal, draws = adaptation.adapt(keeps_sampler)
            if proposal:
                self.pilot_stats.proposals[term.proposal_name] = proposal.to_array().astype(
                    engine.dtype
                )
            self.pilot_stats = replace(
                self.pilot_stats,
                missed_mass=self.pilot_stats.missed_mass + adaptation.estimate_missed_mass(draws),
            )
            if not {"u_y", "grad_u_y"} & set(term.h.names):
                continue
            # Half of the points are resampled by the integrand's mass, and half are the raw draws.
            weights = np.sqrt(draws.mass)
            rows = self.rng.choice(
                len(weights), len(weights), p=weights / weights.sum() if weights.any() else None
            )
            nonlocal_points += [
                draws.y,
                draws.y[rows],
                *adaptation.draw_second_points(draws, rows, proposal),
            ]
        return nonlocal_points

    def _build_pool(self, path_sets: list[PilotPaths], nonlocal_points: list[Array]) -> Array:
        """Return starts for exploration paths: points at all times, down to x0, and draws of y."""
        rng, count, dim = self.rng, max(self.count // len(path_sets), 64), self.equation.dim
        blocks = []
        for path_set in path_sets:
            path_indices = rng.integers(path_set.points.shape[1], size=count)
            start = path_set.points[0, path_indices]
            end = path_set.points[rng.integers(1, len(path_set.points), count), path_indices]
            fraction = np.where(rng.random(count) < 0.5, 1.1, rng.random(count) ** 1.5)[:, None]
            points = start + fraction.astype(np.float32) * (end - start)
            # The jitter leaves the subspace to which a degenerate sigma confines the paths.
            jitter = (
                0.25
                * fraction
                * np.minimum(self.pilot_stats.scale[:dim], self._estimate_deviation(path_set)[:dim])
            )
            noise = rng.standard_normal((count, dim), np.float32)
            # Independent noise rarely shifts all coordinates together, as users' perturbations do.
            noise += rng.standard_normal((count, 1), np.float32) * min(6 / dim**0.5, 1) * (dim > 4)
            points[:, :dim] += jitter.astype(np.float32) * noise
            points[:, dim:] = start[:, dim:]
            if (floor := self.log_floor) is not None:
                # The model's log features are clipped there, so fitting those points would distort
                # it.
                points = np.where((floor > 0) & (points < floor), end, points)
            blocks.append(self._replace_outside(points, end))
        if self.equation.is_region:
            blocks.append(self._sample_box_corners(path_sets[0], int(CORNER_FRACTION * self.count)))
        if nonlocal_points:
            points = self.sample_points(np.concatenate(nonlocal_points), self.count)
            blocks.append(self._replace_outside(points, np.resize(end, points.shape)))
            box, is_small = self.equation.box, self.equation.state_dim <= MAX_COVERED_DIM
            if self.equation.is_logarithm and is_small and box and box.closed.all():
                # A population anywhere in the box may come to dominate u.
                points = self.sample_points(end, int(BOX_FRACTION * self.count))
                points[:, :dim] = rng.uniform(box.low, box.high, (len(points), dim))
                blocks.append(points)
        return np.asarray(self.equation.confine(np.concatenate(blocks).astype(self.equation.dtype)))

    def _sample_box_corners(self, pilot_paths: PilotPaths, count: int) -> Array:
        """Return starts at and near the corners of a box, which uniform draws never reach."""
        equation, starts = self.equation, self.sample_points(pilot_paths.points[0], count)
        low, high = starts.copy(), starts.copy()
        if isinstance(box := equation.problem.x0_sample, UniformSampling):
            shift = equation.problem.x0 if box.shifted else 0
            low[:, : equation.dim], high[:, : equation.dim] = box.low + shift, box.high + shift
        for index, (name, limits) in enumerate(equation.parameters.items(), equation.dim):
            if name != COMPONENT:
                low[:, index], high[:, index] = limits
        # Any fraction of the coordinates may be at the upper limit, including all and none.
        is_high = self.rng.random(starts.shape) < self.rng.uniform(-0.1, 1.1, (count, 1))
        fraction = np.minimum(self.rng.uniform(0, 2, (count, 1)), 1)
        return self._replace_outside(
            starts + fraction * (np.where(is_high, high, low) - starts), starts
        )

    def _replace_outside(self, points: Array, others: Array) -> Array:
        """Return `points`, with `others` for those that are never in the Dirichlet domain."""
        if not (boundary := self.equation.dirichlet):
            return points
        times = self.equation.to_time(
            self.main_paths.times if boundary.is_moving else self.main_paths.times[:1]
        )
        state = points.astype(self.equation.dtype)
        is_inside = np.any([boundary.contains(t, state) for t in times], 0)
        return np.where(is_inside[:, None], points, others)

    def _estimate_deviation(self, pilot_paths: PilotPaths) -> Array:
        deviation = pilot_paths.visited_points.std(0)
        return np.where(
            deviation > 1e-3 * self.pilot_stats.scale, deviation, self.pilot_stats.scale
        )


def _has_diverged(pilot_paths: PilotPaths) -> bool:
    """Whether any path of `pilot_paths` diverges."""
    distances = np.abs(pilot_paths.points[-1] - pilot_paths.points[0]).max(1)
    return not distances.max() <= DIVERGENCE_RATIO * np.quantile(distances, 0.9)
