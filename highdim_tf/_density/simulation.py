"""Run batches of populations over a time grid, and count the work."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.types import Array
from highdim_tf._density import guide as guides
from highdim_tf._density import particles
from highdim_tf._density.equation import DensityEquation, get_density_equation
from highdim_tf._density.initial import draw_population
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.cost import DRAW_COST, ELEMENT_COST, PRODUCT_COST, estimate_point_cost
from highdim_tf._simulation.replicas import Shards

# A batch is resampled when the mean effective fraction of its particles falls below this.
MIN_EFFECTIVE_FRACTION = 0.7
# Per step: graph operations, passes over each coordinate, and passes over one number per particle.
# A boundary, jumps and a guide each add about as many passes again.
STEP_OPERATIONS, COORDINATE_PASSES, WEIGHT_PASSES = 200, 4, 60
# The fraction of the time of the interactions and coefficients that remains under XLA.
XLA_TIME_FRACTION = 0.4

type Population = dict[str, Shards]


class CollapseError(DivergenceError):
    """Every particle of a population has weight 0."""


@dataclass(frozen=True)
class Resolution:
    """The settings that a population's bias depends on, and an optional guide for that grid."""

    nodes: Array
    particle_count: int
    partner_count: int
    guide: guides.Guide | None = None


@dataclass
class Arrival:
    """A batch at `nodes[index]`, after the observations there.

    `effective_count` is the smallest effective sample size so far. The remaining fields describe
    the step that led here, and are set if `with_rates` was.
    """

    index: int
    population: Population
    effective_count: float
    start: Shards | None = None
    increments: Shards | None = None
    log_growth: Array | None = None
    errors: Array | None = None


class PopulationBatch:
    """`population_count` independent populations on each local device."""

    def __init__(
        self,
        job: Job,
        resolution: Resolution,
        population_count: int,
        rng: np.random.Generator,
        *,
        with_rates: bool = False,
        xla: bool = False,
    ) -> None:
        self.job, self.engine, self.equation = job, job.engine, get_density_equation(job)
        self.resolution, self.rng, self.with_rates, self.xla = resolution, rng, with_rates, xla
        self.shape = population_count, resolution.particle_count
        self.population: Population = {}

    def simulate(self) -> Iterator[Arrival]:
        """Yield the batch at each node. A caller may add `origins` to `population`."""
        engine, equation, nodes = self.engine, self.equation, self.resolution.nodes
        drawn = engine.replicas.map_shards(
            lambda seed: draw_population(equation, self.shape, seed, self.resolution.guide),
            self._draw_seeds(),
        )
        self.population = {name: Shards(each[name] for each in drawn) for name in drawn[0]}
        self._update(particles.confine, t=equation.to_time(0))
        arrival = Arrival(0, self.population, self.shape[1])
        observation_nodes = equation.locate_observations(nodes)
        for index, s in enumerate(nodes):
            for observation in np.flatnonzero(observation_nodes == index).astype(equation.dtype):
                results = self._update(
                    particles.observe, t=equation.to_time(s), observation=observation
                )
                if self.with_rates:
                    previous = 0 if arrival.log_growth is None else arrival.log_growth
                    arrival.log_growth = previous + results["log_growth"].values()
            weights, fractions = self._compute_weights(index)
            arrival.effective_count = min(arrival.effective_count, fractions.mean() * self.shape[1])
            yield arrival
            if index + 1 < len(nodes):
                if fractions.mean() < MIN_EFFECTIVE_FRACTION:
                    arguments = {"weights": weights, "seed": self._draw_seeds()}
                    weights = self._update(particles.resample, **arguments)["weights"]
                arrival = Arrival(index + 1, self.population, arrival.effective_count)
                self._take_step(arrival, weights)

    def _take_step(self, arrival: Arrival, weights: Shards) -> None:
        engine, equation, resolution = self.engine, self.equation, self.resolution
        start, end = resolution.nodes[arrival.index - 1 : arrival.index + 1]
        arrival.start = self.population["positions"]
        self._jump(start, (start + end) / 2)
        if not equation.diffusion.coefficients[1].is_zero:
            arguments = {"positions": self.population["positions"], "weights": weights}
            drawn = self._run(particles.draw_increments, seed=self._draw_seeds(), **arguments)
            if resolution.guide:
                drawn = self._update(
                    guides.steer, guide=resolution.guide.steps[arrival.index - 1], **drawn
                )
            arrival.increments = drawn["increments"]
        stride = resolution.particle_count // resolution.partner_count
        results = self._update(
            particles.advance,
            times=engine.get_step_times(start, end),
            partner_shift=self.rng.integers(1, stride, 2, np.int32),
            partner_slots=np.zeros(resolution.partner_count, np.int32),
            seed=self._draw_seeds(),
            increments=arrival.increments,
            with_rates=self.with_rates,
            xla=self.xla,
        )
        self._jump((start + end) / 2, end)
        if self.with_rates:
            arrival.log_growth = results["log_growth"].values()
            arrival.errors = np.mean(results["errors"], 0, np.float64)
        row_count = self.shape[0] * self.shape[1] * engine.replicas.local_count
        engine.cost.add(
            row_count * estimate_step_work(equation, resolution, self.xla),
            operations=STEP_OPERATIONS * engine.replicas.local_count,
        )

    def _jump(self, start: float, end: float) -> None:
        if self.equation.jump_process:
            times = np.array(
                [self.equation.to_time((start + end) / 2), end - start], self.engine.dtype
            )
            results = self._update(particles.jump, times=times, seed=self._draw_seeds())
            rounds = np.add(results["rounds"], 1)
            self.engine.cost.add(
                operations=STEP_OPERATIONS * rounds.sum(),
                draws=rounds @ results["row_count"] * (3 + self.equation.dim),
            )

    def _compute_weights(self, index: int) -> tuple[Shards, Array]:
        """Return the resampling weights at node `index`, and their effective fractions."""
        guide, population, lookahead = self.resolution.guide, self.population, {}
        if guide and index < len(guide.steps):
            lookahead = self._run(
                guides.evaluate_lookahead,
                positions=population["positions"],
                guide=guide.steps[index],
            )
        results = self._run(
            particles.compute_weights, log_weights=population["log_weights"], **lookahead
        )
        fractions = results["effective_fraction"].values()
        if not np.isfinite(fractions).all():
            raise create_failure(self.equation, self.resolution.nodes[index], population)
        return results["weights"], fractions

    def _update(self, kernel: Any, **arguments: Any) -> dict[str, Shards]:
        results = self._run(kernel, population=self.population, **arguments)
        self.population.update({k: results[k] for k in self.population.keys() & results.keys()})
        return results

    def _run(self, kernel: Any, **arguments: Any) -> dict[str, Shards]:
        self.engine.cost.add(calls=self.engine.replicas.local_count)
        return self.engine.kernels.run(kernel, **arguments)

    def _draw_seeds(self) -> Shards:
        return Shards(
            self.rng.integers(2**31, size=(self.engine.replicas.local_count, 2), dtype=np.int32)
        )


def estimate_step_work(equation: DensityEquation, resolution: Resolution, xla: bool) -> float:
    """Return the work of one step of one particle."""
    dim, noise_dim = equation.dim, equation.diffusion.noise_dim
    state_work = ELEMENT_COST * (COORDINATE_PASSES * equation.state_dim + WEIGHT_PASSES)
    function_work = state_work * (0.5 + bool(equation.box) / 2 + 2 * bool(equation.dirichlet))
    for coefficient in (*equation.diffusion.coefficients, equation.growth):
        if coefficient.bound:
            function_work += 2 * estimate_point_cost(coefficient.bound.traced, equation.state_dim)
    for each in equation.interactions.values():
        pair_work = estimate_point_cost(each.kernel.traced, dim) + ELEMENT_COST * each.column_count
        if each.is_pairwise:
            pair_work += ELEMENT_COST * dim * (not each.broadcasting_kernel)
            pair_work *= resolution.partner_count
        function_work += 2 * pair_work
    products = dim * (dim + 2 * noise_dim) + equation.diffusion.mixing_size
    sampling_work = DRAW_COST * noise_dim + PRODUCT_COST * products
    sampling_work += state_work * (0.7 + bool(equation.jump_process) + bool(resolution.guide))
    return sampling_work + function_work * (XLA_TIME_FRACTION if xla else 1)


def create_failure(equation: DensityEquation, s: float, population: Population) -> DivergenceError:
    """Return the error for a population whose weights or positions are not finite at `s`."""
    t, log_mass = equation.to_user_time(s), population["log_mass"].values()
    if (log_mass == -np.inf).any() and np.isfinite(population["positions"].numpy()).all():
        return CollapseError(
            f"The weights collapsed at t = {t:.6g}: every particle of a population was removed or "
            "has likelihood 0, so the population is extinct as far as sampling can tell. Check "
            "initial against dirichlet, growth and log_likelihood, or end tspan earlier."
        )
    return DivergenceError(
        f"The population blows up at t = {t:.6g}: its mass or positions are infinite or NaN at "
        "every step size tried. Check that drift, sigma, growth and the kernels are finite where "
        "the individuals go, or end tspan earlier."
    )


def share_failure(job: Job, failure: DivergenceError | None) -> DivergenceError | None:
    """Return an error of one type on every worker if any has a `failure`."""
    counts = job.engine.replicas.sum_workers([bool(failure), isinstance(failure, CollapseError)])
    error_type = CollapseError if counts[1] else DivergenceError
    return (
        error_type(str(failure or "The population failed on another worker."))
        if counts[0]
        else None
    )
