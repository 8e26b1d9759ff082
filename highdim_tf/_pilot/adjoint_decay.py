"""Estimate how fast the influence of g decays in a stationary problem, from the adjoint's mass.

Paths lose weight to exits, to stopping and to the rate dF/du. They are resampled at each step, so a
mass of 1e-9 has the same relative accuracy as one of 1e-1.
"""

from dataclasses import dataclass

import numpy as np

from highdim_tf._core.types import Array, Arrays
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.growth_rates import estimate_rates_at_g
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.paths import Accumulator, PathState, simulate_paths

PATH_COUNT = 512
# The search for a horizon covers these times, in at most this many steps.
MIN_STEP, MAX_HORIZON, MAX_STEPS = 1e-8, 1e9, 300
# Its step doubles if it keeps more than the first fraction of the mass, and halves below the
# second.
SURVIVAL_RANGE = (0.8, 0.4)
# The onset of exits is the last time at which the mass exceeds this.
ONSET_MASS = 0.7
# A safety factor for the sampling error of the mass, and for the model's error in the steady state.
SAFETY_FACTOR = 2.0
# A drift of u counts if it exceeds the fit's noise by the first factor. It is taken to shrink by at
# least the second factor per quarter of the span, which has at most so many sampling intervals.
DRIFT_SIGNIFICANCE, MAX_DRIFT_RATIO, MAX_DRIFT_INTERVALS = 2.0, 0.95, 8


class Population:
    """Resampled paths and their total `mass`.

    They start in the region, or at x0, where `value` is reported and paths may survive far longer.
    """

    def __init__(
        self, engine: Engine, rng: np.random.Generator, from_x0: bool, path_count: int = PATH_COUNT
    ) -> None:
        self.engine, self.rng, self.mass = engine, rng, 1.0
        self.x = engine.sample_starts(path_count * engine.replicas.worker_count, rng)
        if from_x0:
            self.x = engine.tile_x0(len(self.x), len(self.x[0]))
        # The states of each path's ancestor, at a time that the caller chooses by setting them.
        self.ancestors = self.x.values()

    def advance(self, start: float, end: float) -> tuple[Array, Array]:
        """Return the states after a trial step from `start` to `end`, and their survival."""
        substep_count = self.engine.equation.substeps
        state = PathState(self.engine, np.array([start, end]), self.x, self.rng, substep_count)
        state.advance()
        return state.x.numpy(), _get_survival(state) * state.integrate_flux()[1].clip(max=1)

    def resample(self, points: Array, weights: Array) -> None:
        """Draw the paths from `points` by `weights`, and scale `mass` by their sum per path."""
        weights = np.where(np.isfinite(points.sum(1)), np.nan_to_num(weights, posinf=1e30), 0)
        self.mass *= float(self.engine.replicas.average_workers(weights.sum())) / self.x.size
        if weights.any():
            indices = self.rng.choice(len(points), self.x.size, p=weights / weights.sum())
            self.x = self.x.shard_like(points[indices], self.engine.dtype)
            self.ancestors = self.ancestors[indices % self.x.size]


def estimate_initial_horizon(engine: Engine, rng: np.random.Generator, mass: float) -> Arrays:
    """Return the `horizon` by which exits and df/du at g leave `mass`, and the exits' `onset`.

    The horizon is infinite if the mass never gets that small.
    """
    results = [_find_horizon(paths, mass) for paths in _create_populations(engine, rng)]
    return {"horizon": np.max(results, 0)[0], "onset": np.array(results[0][1])}


def _create_populations(engine: Engine, rng: np.random.Generator) -> list[Population]:
    """Return a population at x0, and for a region also one that is spread over it."""
    return [
        Population(engine, rng, from_x0)
        for from_x0 in (True, False)[: 1 + engine.equation.is_region]
    ]


def _find_horizon(paths: Population, mass: float) -> tuple[float, float]:
    """Return (horizon, onset) for `paths`, by adaptive steps that may be rejected."""
    engine, mean = paths.engine, paths.engine.replicas.average_workers
    s, h, max_step, onset = 0.0, MIN_STEP, MAX_HORIZON, 0.0
    for _ in range(MAX_STEPS):
        points, weights = paths.advance(s, s + h)
        rate = estimate_rates_at_g(engine, paths.x, paths.rng)[0]
        weights = weights * np.exp(h * np.nan_to_num(rate).clip(max=0))
        if mean(not np.isfinite(points).all()):
            h = max_step = h / 4
        elif mean(weights.mean()) < SURVIVAL_RANGE[1] and h > max(s / 32, MIN_STEP):
            h /= 2
        else:
            paths.resample(points, weights)
            s, h = s + h, min(h * (2 if mean(weights.mean()) > SURVIVAL_RANGE[0] else 1), max_step)
            onset = s if paths.mass > ONSET_MASS else onset
        if paths.mass < mass or s > MAX_HORIZON:
            break
    return s if paths.mass < mass else np.inf, onset


def estimate_truncation(engine: Engine, model: ValueFunction, rng: np.random.Generator) -> Arrays:
    """Bound, as `truncation`, what an infinite horizon would add to u at the initial states.

    Also return the RMS `size` of u there, the mass's rate of `decay` over the span's second half,
    and the model's `g_magnitude`.
    """
    results = np.array([_measure_tail(paths, model) for paths in _create_populations(engine, rng)])
    bound, _, decay = results[results[:, 0].argmax()]
    outputs = {"truncation": SAFETY_FACTOR * bound, "size": results[-1, 1], "decay": decay}
    return outputs | {"g_magnitude": np.array(model.pilot_stats.g_magnitude)}


def _measure_tail(paths: Population, model: ValueFunction) -> tuple[float, float, float]:
    """Return the truncation bound, the RMS of u at the starts, and the decay rate of the mass."""
    accumulator = _TruncationAccumulator(paths, model)
    return simulate_paths(paths.engine, model.nodes, paths.x, paths.rng, accumulator)


@dataclass
class _TruncationAccumulator(Accumulator[tuple[float, float, float]]):
    paths: Population
    model: ValueFunction

    def init(self, state: PathState) -> None:
        self.u_rms = float(
            np.sqrt(state.engine.replicas.average_workers(np.mean(self._evaluate_u(0) ** 2)))
        )
        self.masses, self.bound, self.ancestor_time = [1.0], 0.0, 0.0
        self.starts, self.nonlocal_growth = self.paths.x, 0.0

    def advance(self, state: PathState) -> None:
        engine, paths, h = state.engine, self.paths, state.step_size
        evaluation = engine.evaluate_model(self.model, state.start_time, 1, state.x, paths.rng)
        state.advance(evaluation.get("control"))
        terms = range(len(engine.equation.source.terms))
        nonlocal_rates = [np.nan_to_num(evaluation[f"nonlocal_rate{j}"].values()) for j in terms]
        rate = evaluation["rate"].values() if "rate" in evaluation else 0
        nonlocal_rate = sum(rates.mean() for rates in nonlocal_rates)
        self.nonlocal_growth += h * nonlocal_rate
        growth = np.exp(h * (rate + nonlocal_rate))
        if "margin" in evaluation:
            growth = growth * (evaluation["margin"].values() >= 0)
        # Where F increases with u(y), part of the mass moves to y.
        odds = [h * rates.clip(0) for rates in nonlocal_rates]
        if engine.equation.robin:
            u = engine.evaluate_model(self.model, state.end_time, -1, state.x)["u"].values()
            growth = growth * state.integrate_flux(u)[1]
        weights = np.array([_get_survival(state), *odds]) * growth / (1 + sum(odds))
        points = np.concatenate([state.x.numpy(), *(evaluation[f"y{j}"].numpy() for j in terms)])
        paths.resample(points, weights.ravel())
        state.x = paths.x

    def update(self, state: PathState) -> None:
        nodes, mass = state.nodes, self.paths.mass
        self.masses.append(mass)
        if state.end_time <= 0.75 * nodes[-1]:
            self.paths.ancestors, self.ancestor_time = state.x.values(), state.end_time
        # F may be far from linear between g and the steady state, but less so a little earlier.
        if state.index + 1 in (len(nodes) - 1, np.searchsorted(nodes, 0.75 * nodes[-1])):
            gaps = np.abs(self._evaluate_u(0) - self._evaluate_u(state.end_time))
            gap = float(state.engine.replicas.average_workers(gaps.mean()))
            # A gap of 0 proves nothing while the mass grows: u may come from unsampled states.
            self.bound = max(self.bound, gap * mass / (1 - mass) if mass < 1 else np.inf)

    def finalize(self, state: PathState) -> tuple[float, float, float]:
        log_masses, half_span = np.log(np.clip(self.masses, 1e-300, 1e300)), state.nodes[-1] / 2
        decay_rate = (np.interp(half_span, state.nodes, log_masses) - log_masses[-1]) / half_span
        if state.engine.replicas.average_workers(self.nonlocal_growth) < 0:
            # Competition damps the total mass, but not the shape of u, which may relax more slowly.
            bound, rate = max(self._extrapolate_drift(state.nodes), self._bound_shape(state.nodes))
            if bound > self.bound:
                return bound, self.u_rms, min(rate, decay_rate)
        return self.bound, self.u_rms, decay_rate

    def _extrapolate_drift(self, nodes: Array) -> tuple[float, float]:
        """Return the remaining change of u if it decays geometrically, and its rate of decay."""
        engine, count = self.paths.engine, np.clip(len(nodes) // 4, 2, MAX_DRIFT_INTERVALS)
        times = np.linspace(0, nodes[-1] / 2, 2 * count + 1)
        u = np.array(
            [engine.evaluate_model(self.model, s, -1, self.starts)["u"].values() for s in times]
        )
        changes = np.r_[np.diff(u[::count], axis=0), np.diff(u, 2, 0)]
        late, early, *second_differences = np.sqrt(
            engine.replicas.average_workers(np.mean(changes**2, 1))
        )
        if not late > DRIFT_SIGNIFICANCE * np.median(second_differences) * np.sqrt(count):
            return 0.0, np.inf
        ratio = min(late / early, MAX_DRIFT_RATIO)
        return late * ratio / (1 - ratio), -np.log(ratio) / times[count]

    def _bound_shape(self, nodes: Array) -> tuple[float, float]:
        """Return the remaining change of the shape of u, and the rate at which paths mix.

        The shape relaxes no more slowly than the paths forget their earlier states.
        """
        average = self.paths.engine.replicas.average_workers
        early, late = (x - x.mean(0) for x in (self.paths.ancestors, self.paths.x.values()))
        scales = np.sqrt(np.sum(early**2, 0) * np.sum(late**2, 0))
        correlations = np.sum(early * late, 0) / np.where(scales > 0, scales, np.inf)
        correlation = average(correlations[: self.paths.engine.equation.dim]).max()
        rate = -np.log(np.clip(correlation, 1e-3, MAX_DRIFT_RATIO)) / (
            nodes[-1] - self.ancestor_time
        )
        u, g = (each / np.sqrt(np.mean(each**2)) for each in map(self._evaluate_u, nodes[[0, -1]]))
        change = self.u_rms * np.sqrt(average(np.nan_to_num(np.mean((u - g) ** 2))))
        return float(change / np.expm1(rate * nodes[-1])), float(rate)

    def _evaluate_u(self, s: float) -> Array:
        return self.paths.engine.evaluate_model(self.model, s, -1, self.paths.x)["u"].values()


def _get_survival(state: PathState) -> Array:
    outputs = state.step_outputs
    return outputs["survival"].values() if "survival" in outputs else np.ones(state.x.size)
