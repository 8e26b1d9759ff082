"""Search for rare events that affect u, and build an importance-sampling proposal for them.

The search needs no model. It evaluates a *proxy* of a path's contribution: the Feynman-Kac sum of
the equation linearised around g, on smooth paths that a few modes of the Brownian motion determine.
"""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.clock import TIME_TOLERANCE
from highdim_tf._equation.determinism import is_deterministic
from highdim_tf._equation.equation import Equation
from highdim_tf._pilot import cross_entropy
from highdim_tf._pilot.jump_counts import choose_extra_rate
from highdim_tf._pilot.pilot_paths import simulate_pilot_paths
from highdim_tf._runtime.job import Job
from highdim_tf._simulation import events, flux, model_eval, stepping
from highdim_tf._simulation.noise import PathProposal, build_mode_basis
from highdim_tf._simulation.paths import Accumulator, PathState, simulate_paths
from highdim_tf._simulation.replicas import Shards
from highdim_tf._simulation.scheme import to_float64

# Elements in one sample of modes, and the limits on its path count.
SAMPLE_ELEMENTS, MIN_PATHS, MAX_PATHS = 2**16, 512, 4096
MAX_STEPS = 32
# The modes per Brownian motion if the whole path matters, and not only its end point.
TIMED_MODES = 3
# At these noise scales, about 2% of the paths reach an event 4 or 7 standard deviations away.
NOISE_SCALES = (2.0, 3.5)
# Line scans in mode space have this spacing, out to `SCAN_RADIUS`. Ordinary paths stay within
# `BULK_RADIUS`.
SCAN_SPACING, SCAN_RADIUS, BULK_RADIUS = 0.4, 7.0, 2.5
# The number of axes that are scanned first, and the maximum in a proposal.
TRIED_AXES, MAX_AXES = 6, 1024
# An event is negligible below this fraction of the tolerance.
NEGLIGIBLE_FRACTION = 0.02
# If the effective sample size is below this fraction of the paths, rare paths dominate u.
MIN_EFFICIENCY = 0.1
# The fraction of paths that is shifted, if rare paths dominate u and if they only add to it.
DOMINANT_FRACTION, DEFENSIVE_FRACTION = 0.75, 0.15
# A fitted proposal is kept if it cuts the proxy's second moment by this factor.
MIN_GAIN = 3.0
MAX_ADAPTATIONS, MAX_CONTRACTIONS = 15, 5
# A proposal that is narrower than this in every mode has found one small support. Others may
# exist, and count with this weight.
NARROW_SCALE, OTHER_SUPPORT_WEIGHT = 0.25, 0.25
# From this many standard deviations on, the tail beyond a threshold is as narrow.
NARROW_DISTANCE = 4.0
# Real paths must meet this fraction of the g that a narrow proposal's smooth paths meet.
MIN_HIT_FRACTION = 0.02
# Jumps are rare below this many per path, and are then raised by `EXTRA_JUMP_COUNT` per path.
RARE_JUMP_COUNT, EXTRA_JUMP_COUNT = 0.1, 0.7
# If no sample varies, the search goes on at these scales, each with up to this many samples of the
# usual size: first for distant thresholds, and then for small supports.
FURTHER_SAMPLES = ((8.0, 1), (20.0, 1), (2.0, 64), (1.0, 256))
# It stops at this many hits, or after this fraction of the budget.
MIN_HITS, FURTHER_WORK_FRACTION = 8, 0.1
JUMP_TRIAL_PATHS = 2048
# Proxies that differ by less than this many rounding errors are equal.
ROUNDING_ERRORS = 64


@dataclass(frozen=True)
class RareEvents:
    """A proposal for the significant rare events, and bounds on what it does not cover."""

    proposal: PathProposal | None
    # How far one path's payoff could differ from its neighbours', and the mass of negligible
    # events.
    hidden_range: float
    neglected: float
    # Whether the search saw only one value, although the graphs do not prove it to be the only one.
    is_flat: bool = False

    def bound_unsampled(self, paths: float) -> float:
        """Return a 95% bound on the contribution that `paths` paths may have missed."""
        return 3 * self.hidden_range / paths + self.neglected


def find_rare_events(job: Job, nodes: Array) -> RareEvents:
    """Run the search on a grid derived from `nodes`. All workers return the first one's result."""
    if job.engine.equation.is_logarithm:
        # Its gradient term already steers the paths to the states that determine u.
        return RareEvents(None, 0.0, 0.0)
    result = job.engine.replicas.broadcast(_Search(job, nodes).run())
    job.engine.cost.set_total(float(job.engine.replicas.average_workers(job.engine.work)))
    proposal = PathProposal(
        result["profiles"],
        result["probabilities"],
        result["means"],
        result["scales"],
        float(result["boost"]),
    )
    is_needed = proposal.is_tilted or proposal.extra_rate
    hidden_range, neglected = map(float, result["bounds"])
    is_flat = bool(result["is_flat"])
    return RareEvents(proposal if is_needed else None, hidden_range, neglected, is_flat)


@dataclass
class _Component:
    """A normal component of the proposal, in mode space."""

    mean: Array
    scale: Array | float
    # Its estimated contribution to u.
    mass: float


class _Search:
    # The multiple of g's gradient at which the proxy evaluates f.
    gradient_factor = 1.0

    def __init__(self, job: Job, nodes: Array) -> None:
        self.job, self.engine, self.rng = job, job.engine, job.create_rng("rare events")
        equation = self.equation = job.engine.equation
        self.solve_nodes = nodes
        others = (b for b in equation.binder.bound.values() if b is not equation.g)
        is_path_dependent = (
            any("x" in bound.names for bound in others) or equation.diffusion.is_mean_reverting
        )
        is_path_dependent = (
            is_path_dependent or equation.has_dirichlet_or_events or bool(equation.robin)
        )
        step_count = (
            min(len(nodes) - 1, MAX_STEPS)
            if is_path_dependent or not equation.diffusion.is_exact
            else 1
        )
        self.nodes = np.interp(
            np.linspace(0, len(nodes) - 1, step_count + 1), range(len(nodes)), nodes
        )
        if not equation.diffusion.is_exact:
            self.nodes = equation.rate_profile.refine_grid(self.nodes)
        self.profiles = np.eye(min(TIMED_MODES, step_count) if is_path_dependent else 1)
        self.shape = len(self.profiles), equation.diffusion.noise_dim
        self.dim = int(np.prod(self.shape))
        max_count = max(MAX_PATHS * step_count // (len(self.nodes) - 1), MIN_PATHS)
        self.count = int(np.clip(SAMPLE_ELEMENTS // self.dim, MIN_PATHS, max_count))

    def run(self) -> Arrays:
        """Return the fields of a `PathProposal`, and the `bounds` and `is_flat` flag."""
        if len(self.profiles) > 1:
            self.profiles = self._find_principal_profiles()
        scales = np.array([1, *NOISE_SCALES], np.float32)
        samples = self._draw_normals(len(scales) * self.count).reshape(len(scales), self.count, -1)
        samples *= scales[:, None, None]
        proxies, jump_counts = (
            a.reshape(len(scales), -1) for a in self._evaluate_proxy(np.concatenate(samples))
        )
        self.median_proxy = float(np.nan_to_num(np.nanmedian(proxies[0])))
        self.negligible_mass = NEGLIGIBLE_FRACTION * self.job.get_tolerance(
            abs(finite_or_zero(proxies[0]).mean())
        )
        components, hidden_range = self._search_lines(samples, proxies)
        if self.equation.has_gradient_term and hidden_range > MIN_PATHS * self.negligible_mass:
            # That term steers the paths. At a steep g it is far larger than any change of u.
            self.gradient_factor = 0.0
            hidden_range = min(hidden_range, self._search_lines(samples, proxies)[1])
            self.gradient_factor = 1.0
        neglected = sum(component.mass for component in components)
        distances = finite_or_zero(np.abs(proxies - self.median_proxy))
        expected_jump_count = float(finite_or_zero(jump_counts[0]).mean())
        extra_rate, jumps_matter = 0.0, False
        if self.equation.jump_process:
            # The trials make collective calls, so all workers must take the same ones.
            expected_jump_count = float(self.engine.replicas.average_workers(expected_jump_count))
            path_count = min(self.count, JUMP_TRIAL_PATHS)
            extra_rate, jumps_matter = choose_extra_rate(
                self.engine, self.nodes, expected_jump_count, path_count, self.rng
            )
        is_flat = not (jumps_matter or self._exceeds_rounding(distances).any())
        if is_flat:
            is_random, g_range = self._inspect_path_ends()
            # If g varies, exits or a discount hide it. One path could still show all of its range.
            hidden_range = max(hidden_range, g_range)
            is_flat = not (g_range or is_deterministic(self.equation, is_random))
        if is_flat:
            samples[-1], distances[-1] = self._search_further()
            is_flat = not self._exceeds_rounding(distances).any()
        is_dominant = (
            cross_entropy.compute_effective_size(distances[0]) < MIN_EFFICIENCY * self.count
        )
        fitted = (
            self._fit_components(samples, distances)
            if is_dominant and not self.equation.has_gradient_term
            else []
        )
        if neglected > self.negligible_mass:
            components, neglected = components + fitted, 0.0
        else:
            components = fitted
        is_narrow = bool(fitted) and np.max(fitted[0].scale) < NARROW_SCALE
        is_narrow = is_narrow and np.linalg.norm(fitted[0].mean) < NARROW_DISTANCE
        is_narrow = is_narrow and not distances[0].any()
        if is_dominant and components and not is_narrow:
            hidden_range = 0.0
        elif is_dominant and not distances[0].any():
            # No proposal accounts for all that the wider samples found.
            height = next((row.max() for row in distances if row.any()), 0)
            hidden_range = max(hidden_range, height) * (OTHER_SUPPORT_WEIGHT if is_narrow else 1)
        if fitted and np.min(fitted[0].scale) < NARROW_SCALE:
            hidden_range = max(hidden_range, self._measure_missed_peak(fitted[0]))
        for front in self.equation.fronts or ():
            # Training paths follow the proposal, and must cover the front's path to x0.
            mean = np.outer(self.profiles[:, 0], front.mode).ravel()
            effect = abs(front.value_with - front.value_without)
            components, is_dominant = [*components, _Component(mean, 1, effect)], True
        is_boosted = expected_jump_count < RARE_JUMP_COUNT and jump_counts.any()
        if self.equation.jump_process:
            jump_probability = (
                expected_jump_count / (expected_jump_count + is_boosted * EXTRA_JUMP_COUNT / 2)
                if is_boosted
                else 1
            )
            hidden_range = max(hidden_range, jump_probability * self._measure_largest_jump())
        return self._build_mixture(
            components, DOMINANT_FRACTION if is_dominant else DEFENSIVE_FRACTION
        ) | {
            "profiles": self.profiles,
            "boost": np.array(extra_rate or is_boosted * EXTRA_JUMP_COUNT / self.equation.horizon),
            "is_flat": np.array(is_flat and not hidden_range),
            "bounds": np.array([hidden_range, neglected]),
        }

    def _exceeds_rounding(self, distances: Array | float) -> Array:
        eps = np.finfo(self.equation.dtype).eps
        return np.asarray(distances > ROUNDING_ERRORS * eps * abs(self.median_proxy))

    def _inspect_path_ends(self) -> tuple[Array, float]:
        """Return which coordinates differ between wide paths or may by jumps, and g's range."""
        paths = self._simulate_paths(NOISE_SCALES[-1] * self._draw_normals(MIN_PATHS))
        ends, g = paths["x"].values(), finite_or_zero(paths["g"].values())
        g_range = float(np.ptp(np.r_[g, self.median_proxy] if self.equation.dirichlet else g))
        may_jump = (np.arange(self.equation.state_dim) < self.equation.dim) & bool(
            self.equation.jump_process
        )
        return (ends != ends[0]).any(0) | may_jump, float(g_range * self._exceeds_rounding(g_range))

    def _search_further(self) -> tuple[Array, Array]:
        """Return the `count` modes that changed the proxy most, at the first scale where any did.

        The distances of their proxies from the level follow.
        """
        max_work = self.engine.work + FURTHER_WORK_FRACTION * self.job.budget
        for scale, sample_count in FURTHER_SAMPLES:
            modes, distances = np.zeros((0, self.dim), np.float32), np.zeros(0)
            for _ in range(sample_count):
                new_modes = scale * self._draw_normals(self.count)
                new_distances = finite_or_zero(
                    np.abs(self._evaluate_proxy(new_modes)[0] - self.median_proxy)
                )
                modes, distances = np.r_[modes, new_modes], np.r_[distances, new_distances]
                indices = np.argsort(-distances, kind="stable")[: self.count]
                modes, distances = modes[indices], distances[indices]
                hit_count = self._exceeds_rounding(distances).sum()
                if hit_count >= MIN_HITS or self.engine.work > max_work:
                    break
            if hit_count:
                break
        return modes, distances

    def _find_principal_profiles(self) -> Array:
        """Return time profiles ordered by their effect on a path's end, which a drift changes."""
        mode_count, noise_dim = self.shape
        impulses = np.kron(np.eye(mode_count + 1, mode_count), self._draw_normals(1)[:, :noise_dim])
        ends = self._simulate_paths(impulses)["x"].values()[: mode_count + 1]
        displacements = finite_or_zero(ends[:-1] - ends[-1])
        return (
            np.asarray(np.linalg.eigh(displacements @ displacements.T)[1].T[::-1])
            if displacements.any()
            else self.profiles
        )

    def _build_mixture(self, components: list[_Component], fraction: float) -> Arrays:
        """Return the mixture of `components`, with total weight `fraction`, and the true law.

        Weights follow the square root of the mass, so that small components get enough paths.
        """
        roots = np.sqrt([component.mass for component in components])
        means = [np.zeros(self.dim), *(component.mean for component in components)]
        scales = [np.ones(self.dim), *(c.scale * np.ones(self.dim) for c in components)]
        return {
            "probabilities": np.r_[1 - fraction * bool(components), fraction * roots / roots.sum()],
            "means": np.reshape(means, (-1, *self.shape)),
            "scales": np.reshape(scales, (-1, *self.shape)),
        }

    def _search_lines(self, samples: Array, proxies: Array) -> tuple[list[_Component], float]:
        """Scan toward the wider samples' outliers and along axes. See `_scan`."""
        noise_dim, directions = self.shape[1], []
        scores = np.zeros(noise_dim)
        for sample, proxy in zip(samples[1:], proxies[1:], strict=True):
            distance = finite_or_zero(proxy - np.nanmedian(proxy))
            for side in (distance, -distance):
                outliers = np.argsort(-side)[: min(self.count // 25, np.sum(side > 0))]
                if len(outliers):
                    chosen = sample[outliers].astype(np.float64)
                    directions.append(cross_entropy.fit_normal(chosen, side[outliers] ** 0.5)[0])
                    scores += (chosen[:, :noise_dim] ** 4).mean(0) / sample.var() ** 2
        if not directions:
            return [], 0.0
        ranked = np.argsort(-scores)[:MAX_AXES]
        diagonal = np.arange(self.dim) < noise_dim
        components, hidden_range = self._scan(np.array([*directions, diagonal]))
        axis_components, axis_range = self._scan(self._make_axes(ranked[:TRIED_AXES]))
        # If several axes matter, as when any one asset may fail, the others probably do too.
        if (
            len(axis_components) > 1
            and noise_dim * max(component.mass for component in axis_components)
            > self.negligible_mass
        ):
            axis_components += self._scan(self._make_axes(ranked[TRIED_AXES:]))[0]
        return components + axis_components, max(hidden_range, axis_range)

    def _make_axes(self, noise_dim: Array) -> Array:
        """Return the unit vectors of the first mode of the Brownian motions `noise_dim`."""
        return np.asarray(np.arange(self.dim) == noise_dim[:, None], np.float32)

    def _scan(self, directions: Array) -> tuple[list[_Component], float]:
        """Return components for tail thresholds along `directions`, and the largest inner spike.

        Third differences of the proxy are small where it is smooth, and large at a threshold.
        """
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        directions = (directions / lengths.clip(1e-30)).astype(np.float32)
        directions = directions[~np.triu(np.abs(directions @ directions.T) > 0.99, 1).any(0)]
        if not len(directions):
            return [], 0.0
        point_count = int(2 * SCAN_RADIUS / SCAN_SPACING)
        line_count = max(self.count // (point_count * len(directions)), 2)
        positions = (
            SCAN_SPACING * (np.arange(point_count) + self.rng.random((line_count, 1))) - SCAN_RADIUS
        )
        bases = self._draw_normals(line_count)
        offsets = bases - (directions @ bases.T)[..., None] * directions[:, None]
        modes = (
            offsets[:, :, None]
            + positions[..., None].astype(np.float32) * directions[:, None, None]
        )
        proxy = self._evaluate_proxy(modes.reshape(-1, self.dim))[0].reshape(modes.shape[:3])
        rounding = ROUNDING_ERRORS * np.finfo(self.equation.dtype).eps * np.abs(proxy[..., 2:-1])
        differences = finite_or_zero(np.abs(np.diff(proxy, 3)) - rounding).clip(0)
        # A difference is attributed to its outermost point.
        midpoints = (positions[:, 1:-2] + positions[:, 2:-1]) / 2
        outer_positions = midpoints + 1.5 * SCAN_SPACING * np.sign(midpoints)
        in_bulk = (differences * (np.abs(outer_positions) <= BULK_RADIUS + SCAN_SPACING)).max(2)
        excess = (differences - 2 * np.quantile(in_bulk, 0.9, 1)[:, None, None]).clip(0)
        mass = (
            excess
            * np.exp(-(outer_positions**2) / 2)
            * SCAN_SPACING
            / np.sqrt(2 * np.pi)
            / line_count
        )
        components = []
        for direction, direction_mass in zip(directions, mass, strict=True):
            for side in (
                outer_positions > BULK_RADIUS + SCAN_SPACING,
                outer_positions < -BULK_RADIUS - SCAN_SPACING,
            ):
                if (total := float(direction_mass[side].sum())) > 1e-3 * self.negligible_mass:
                    components.append(
                        _Component(
                            direction_mass[side] @ outer_positions[side] / total * direction,
                            1,
                            total,
                        )
                    )
        # A spike has a third difference of three times its height.
        return components, float(in_bulk.max() / 3)

    def _fit_components(self, samples: Array, distances: Array) -> list[_Component]:
        """Fit components by the cross-entropy method; none if they gain too little."""
        hit_counts = np.count_nonzero(distances, 1)
        if not hit_counts.any():
            return []
        first = np.argmax(hit_counts >= min(hit_counts.max(), self.count // 50))
        modes, mass, efficiency = samples[first].astype(np.float64), distances[first], 0.0
        for step in range(MAX_ADAPTATIONS):
            has_converged = step and cross_entropy.has_enough_samples(mass, self.dim)
            mean, scale = cross_entropy.fit_normal(
                modes, cross_entropy.temper_weights(mass, self.dim)
            )
            # The first sample's inflated scale is not evidence of a wide target.
            scale = np.minimum(scale, 1) if step == 0 and first else scale
            scale = np.where(np.abs(np.log(scale)) < 0.15, 1, cross_entropy.SCALE_INFLATION * scale)
            best = modes[mass.argmax()]
            for _ in range(MAX_CONTRACTIONS):
                standard = self._draw_normals(self.count).astype(np.float64)
                modes = mean + scale * standard
                log_weight = (standard**2 - modes**2).sum(1) / 2 + np.log(scale).sum()
                distance = finite_or_zero(
                    np.abs(self._evaluate_proxy(modes)[0] - self.median_proxy)
                )
                if (mass := distance * np.exp(log_weight)).any():
                    break
                # The support is narrower than the proposal.
                mean, scale = best, scale / 3
            else:
                return []
            previous_efficiency, efficiency = efficiency, cross_entropy.compute_effective_size(mass)
            if has_converged and efficiency < 1.15 * previous_efficiency:
                break
        total, mass = float(mass.mean()), mass / mass.max()
        if total <= self.negligible_mass or mass**2 @ np.exp(-log_weight) < MIN_GAIN * (
            mass @ mass
        ):
            return []
        # The second component has at least the true scale, which keeps the weights bounded.
        return [_Component(mean, scale, 4 * total), _Component(mean, np.maximum(scale, 1), total)]

    def _measure_missed_peak(self, component: _Component) -> float:
        """Return the proxy's range under `component` if real paths miss that part of g, else 0.

        They have finer steps and more modes, which an unstable drift amplifies.
        """
        modes = component.mean + component.scale * self._draw_normals(MIN_PATHS)
        mixture = self._build_mixture([component], DOMINANT_FRACTION)
        proposal = PathProposal(self.profiles, extra_rate=0.0, **mixture)
        real = simulate_pilot_paths(
            self.engine, self.solve_nodes, MIN_PATHS, self.rng, proposal=proposal, from_x0=True
        ).payoff
        smooth, plain = (
            self._simulate_paths(each)["g"].values()
            for each in (modes, self._draw_normals(MIN_PATHS))
        )
        level = np.nanmedian(plain)
        real_mean, smooth_mean = (np.abs(finite_or_zero(g - level)).mean() for g in (real, smooth))
        if real_mean >= MIN_HIT_FRACTION * smooth_mean:
            return 0.0
        return float(
            finite_or_zero(np.abs(self._evaluate_proxy(modes)[0] - self.median_proxy)).max()
        )

    def _measure_largest_jump(self) -> float:
        """Return the largest change of g in a large sample of single jumps from x0."""
        engine, centre = self.engine, self.equation.centre
        count = max(16 * SAMPLE_ELEMENTS // max(len(centre), 16), MIN_PATHS)
        x = engine.tile_x0(rows=count)
        landing = engine.run(apply_jump, x=x, seed=x.draw_seeds(self.rng))["x"]
        before, after = (engine.evaluate_g(points)["u"].values() for points in (x, landing))
        return float(finite_or_zero(np.abs(after - before)).max())

    def _draw_normals(self, count: int) -> Array:
        self.engine.cost.add(draws=count * self.dim, elements=4 * count * self.dim)
        return self.rng.standard_normal((count, self.dim), np.float32)

    def _evaluate_proxy(self, modes: Array) -> tuple[Array, Array]:
        """Return the proxy, and the expected number of jumps, for each row of `modes`."""
        outputs = self._simulate_paths(modes)
        reward, jump_counts, log_adjoint = outputs["sums"].values()[: len(modes)].T
        return np.exp(log_adjoint) * outputs["g"].values()[: len(modes)] + reward, jump_counts

    def _simulate_paths(self, modes: Array) -> dict[str, Shards]:
        """Return the last outputs of `advance_proxy` on the smooth path of each of `modes`."""
        engine = self.engine
        shard_count, shard_size = engine.plan_shards(len(modes) * engine.replicas.worker_count)
        sharded = engine.to_device(
            np.resize(modes, (shard_count * shard_size, *self.shape)), shard_count
        )
        basis = build_mode_basis(self.nodes, self.profiles)
        accumulator = _ProxyAccumulator(sharded, basis, self.gradient_factor)
        # All paths start at one point, so that they differ by their modes alone.
        x = engine.tile_x0(shard_count, shard_size)
        return simulate_paths(engine, self.nodes, x, self.rng, accumulator)


@dataclass
class _ProxyAccumulator(Accumulator[dict[str, Shards]]):
    """Builds the increments from `modes` and `basis`, `[mode, step]`, and so draws no noise."""

    modes: Shards
    basis: Array
    gradient_factor: float

    def init(self, state: PathState) -> None:
        self.carry = {"sums": state.x.shard_like(np.zeros((state.x.size, 3)), np.float64)}

    def advance(self, state: PathState) -> None:
        engine = state.engine
        self.carry = engine.run(
            advance_proxy,
            x=state.x,
            sums=self.carry["sums"],
            modes=self.modes,
            loading=(self.basis[:, state.index] * np.sqrt(state.step_size)).astype(engine.dtype),
            times=engine.get_step_times(state.start_time, state.end_time),
            gradient_factor=np.asarray(self.gradient_factor, engine.dtype),
        )
        state.x = self.carry["x"]
        engine.count_functions(state.x.size, "step", "g", "f", "obstacle", "jump")

    def apply_events(self, state: PathState, node_index: int) -> None:
        """Apply all events since the previous node, since this grid may omit their dates."""
        engine, dates = state.engine, state.engine.equation.event_times
        start, end = np.r_[-np.inf, state.nodes][node_index : node_index + 2]
        slack = TIME_TOLERANCE * engine.equation.horizon
        for s in dates[(dates > start + slack) & (dates <= end + slack)]:
            sums = self.carry["sums"]
            self.carry = engine.run(
                apply_proxy_events, x=state.x, sums=sums, **engine.get_event_inputs(s)
            )
            state.x = self.carry["x"]

    def finalize(self, state: PathState) -> dict[str, Shards]:
        return self.carry


def advance_proxy(
    equation: Equation,
    x: Tensor,
    sums: Tensor,
    modes: Tensor,
    loading: Tensor,
    times: Tensor,
    gradient_factor: Tensor,
) -> Tensors:
    """Advance `x` and `sums`, whose columns are reward, expected jump count and log adjoint."""
    moved = stepping.take_single_step(
        equation, x, tf.reduce_sum(modes * loading[:, None], 1), times
    )
    start, x, t, h = x, moved["x"], times[1], tf.cast(times[2], tf.float64)
    g, gradient = model_eval.evaluate_g(equation, x=x).values()
    gradient *= gradient_factor
    reward = rate = growth = tf.zeros_like(g)
    if f := equation.source.f:
        integrals = dict.fromkeys(equation.source.keys, g)
        requested = [name for name in ("value", "d_u") if name in f.traced.outputs]
        reward, *by_u = f.traced(*requested, t=t, x=x, u=g, grad_u=gradient, **integrals)
        if by_u:
            # Growth that depends on u soon saturates, so only a constant rate is accumulated.
            (shifted_rate,) = f.traced(
                "d_u", t=t, x=x, u=2 * tf.abs(g) + 1, grad_u=gradient, **integrals
            )
            growth = tf.where(shifted_rate == by_u[0], shifted_rate, tf.minimum(by_u[0], 0))
            reward -= growth * g
    if equation.obstacle:
        reward += (
            tf.nn.relu(equation.obstacle.traced("value", t=t, x=x)[0] - g) / times[2] / MAX_STEPS
        )
    if jump_process := equation.jump_process:
        rate += tf.reshape(jump_process.rate(t, x), [-1])
        # The same jump for every path, so that it adds no noise.
        landing = apply_jump(equation, x, tf.constant([0, 0]), has_common_size=True)["x"]
        reward += rate * (model_eval.evaluate_g(equation, x=landing)["u"] - g)
    reward, rate, growth = tf.unstack(h * tf.cast(tf.stack([reward, rate, growth]), tf.float64), 3)
    # A stiff decay leaves only the last part of the step's reward.
    reward *= tf.exp(tf.gather(sums, 2, axis=1)) / (1 + tf.nn.relu(-growth))
    if equation.dirichlet:
        reward += tf.math.multiply_no_nan(moved["exit_payoff"], tf.exp(sums[:, 2]))
        growth += tf.math.log1p(-moved["exit_probability"])
    if equation.robin:
        terms = flux.integrate_flux(equation, x=start, moved=moved, times=times, u=g)
        reward += (terms["change"] - (terms["growth"] - 1) * to_float64(g)) * tf.exp(sums[:, 2])
        growth += tf.math.log(terms["growth"])
    return {"x": x, "g": g, "sums": sums + tf.stack([reward, rate, growth], 1)}


def apply_proxy_events(
    equation: Equation, x: Tensor, sums: Tensor, t: Tensor, acts: Tensor
) -> Tensors:
    """Apply a date's events to `x` and `sums`, linearised in u around g."""
    x_after = events.apply_moves(equation, x, t, acts)["x"]
    g = model_eval.evaluate_g(equation, x=x_after)["u"]
    u, derivative = events.apply_values(equation, x, t, acts, g).values()
    reward = (to_float64(u) - abs(derivative) * to_float64(g)) * tf.exp(sums[:, 2])
    change = tf.stack([reward, tf.zeros_like(reward), tf.math.log(abs(derivative))], 1)
    return {"x": x_after, "g": g, "sums": sums + change}


def apply_jump(
    equation: Equation, x: Tensor, seed: Tensor, has_common_size: bool = False
) -> Tensors:
    """Return each of `x` after one jump. If `has_common_size`, all rows share one jump size."""
    assert equation.jump_process
    row_count = tf.shape(x)[0]
    (z,) = equation.jump_process.sizes(
        "z", count=tf.constant(1) if has_common_size else row_count, seed=seed
    )
    z = tf.repeat(z, row_count, 0) if has_common_size else z
    landing = equation.jump_process.apply.traced("value", x=x, z=z)[0] + tf.zeros_like(
        x[:, : equation.dim]
    )
    return {
        "x": equation.confine(
            tf.ensure_shape(tf.concat([landing, x[:, equation.dim :]], 1), x.shape)
        )
    }
