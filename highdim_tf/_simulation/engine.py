"""Run kernels on sharded batches of paths, build their inputs, and count their work."""

import copy
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.lattices import build_lattice
from highdim_tf._model.approximant import Approximant
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation import events, kernels, model_eval, stepping
from highdim_tf._simulation.cost import (
    DRAW_COST,
    ELEMENT_COST,
    PRODUCT_COST,
    Cost,
    estimate_point_cost,
)
from highdim_tf._simulation.kernel_cache import get_kernels
from highdim_tf._simulation.noise import (
    BOOSTED_FRACTION,
    Noise,
    PathProposal,
    sample_increments,
    tilt_increments,
)
from highdim_tf._simulation.quasi_random import Replicates, compute_sobol_increments
from highdim_tf._simulation.replicas import Shards, split_into_shards

# Elements in the largest array of one kernel call.
SHARD_ELEMENTS = 2**21
# In one step, a control may move a path this many standard deviations per coordinate.
MAX_CONTROL_STEP = 4
# Operations in a model evaluation, in one draw of a non-local term, and in a round of jumps.
EVALUATION_OPERATIONS, TERM_OPERATIONS, JUMP_OPERATIONS = 120, 200, 150
# Passes over a row's Hessian in one iteration of the search for the optimal control.
SEARCH_PASSES = 10
# The cost of a Sobol number relative to a pseudo-random one. Under XLA its storage dominates.
SOBOL_COST_FACTOR = 0.5
# Operations in the exit test of a step, and its passes over the faces and the coordinates.
EXIT_OPERATIONS, EXIT_PASSES = 500, 10
# Operations in the flux of a step at a Robin boundary, and its passes over the bounded axes.
FLUX_OPERATIONS, FLUX_PASSES = 250, 40


class Engine:
    def __init__(self, equation: Equation, strategy: tf.distribute.Strategy) -> None:
        self.equation, self.dtype = equation, equation.dtype
        self.kernels = get_kernels(equation, strategy)
        self.replicas = self.kernels.replicas
        self.cost = Cost(self.replicas.local_count, equation.dtype)
        # The number of draws of y, per point and non-local term.
        self.draws = 1
        self.path_proposal: PathProposal | None = None

    def with_sampling(self, draws: int, path_proposal: PathProposal | None) -> Engine:
        """Return a copy with other sampling settings, which shares the devices and `cost`."""
        engine = copy.copy(self)
        engine.draws, engine.path_proposal = draws, path_proposal
        return engine

    @property
    def work(self) -> float:
        return self.cost.total

    def run(
        self,
        function: Callable[..., Tensors],
        approximant: Approximant | None = None,
        /,
        **arguments: Any,
    ) -> dict[str, Shards]:
        """Run the graph function `function` on each shard, and count the calls and outputs."""
        results = self.kernels.run(function, approximant, **arguments)
        if jump_rounds := results.pop("jump_rounds", None):
            round_count = float(self.replicas.sum_shards(jump_rounds)) / self.replicas.worker_count
            point_count = round_count * results["x"][0].shape[0]
            self.cost.add(
                point_count * self._function_costs["jump"],
                operations=round_count * JUMP_OPERATIONS,
                draws=point_count * (3 + self.equation.state_dim),
            )
        shard_count = len(next(iter(results.values())))
        sizes = (math.prod(rows[0].shape) for rows in results.values())
        self.cost.add(calls=shard_count, elements=shard_count * sum(sizes))
        return results

    def count_functions(self, points: int, *names: str) -> None:
        """Count `points` evaluations of the user's functions `names`; see `_function_costs`."""
        self.cost.add(points * sum(self._function_costs[name] for name in names))

    def estimate_step_cost(self) -> float:
        """Estimate the work to advance one path and evaluate a small model and F there."""
        equation, seconds = self.equation, self._function_costs
        point_count = 1 + (self.draws + 1) * len(equation.source.terms)
        evaluation_work = (
            ELEMENT_COST * (200 + 6 * equation.state_dim)
            + DRAW_COST * equation.state_dim
            + seconds["g"]
        )
        step_work = equation.substeps * (
            seconds["step"] + 4 * PRODUCT_COST * equation.diffusion.mixing_size
        )
        step_work += equation.substeps * ELEMENT_COST * equation.diffusion.passes
        step_work += self._estimate_flux_cost()
        return (
            point_count * evaluation_work
            + (self.draws + 1) * seconds["h"]
            + seconds["f"]
            + step_work
        )

    def _estimate_flux_cost(self) -> float:
        """Estimate the work of a Robin boundary in one step of one path."""
        if not (robin := self.equation.robin):
            return 0.0
        point_count = robin.point_count * (2 if robin.is_affine else 4)
        elements = FLUX_PASSES * len(robin.axes) + point_count * robin.row_size / len(robin.axes)
        return point_count * self._function_costs["flux"] + ELEMENT_COST * elements

    def get_max_shard_rows(self, feature_count: int = 0) -> int:
        """Return the maximum rows per shard, for a model with `feature_count` features."""
        width = max(self.equation.state_dim, self.equation.diffusion.row_size, feature_count)
        if self.equation.hamiltonian:
            width = max(width, self.equation.hamiltonian.row_size)
        if self.equation.robin:
            width = max(width, self.equation.robin.row_size)
        if self.equation.source.terms:
            width *= self.draws + 1
        return max(SHARD_ELEMENTS // width, 8)

    def plan_shards(self, count: int, feature_count: int = 0) -> tuple[int, int]:
        """Return (shard count, rows per shard) for this worker's part of about `count` paths."""
        rows_per_device = math.ceil(count / self.replicas.worker_count / self.replicas.local_count)
        shards_per_device = math.ceil(rows_per_device / self.get_max_shard_rows(feature_count))
        return shards_per_device * self.replicas.local_count, math.ceil(
            rows_per_device / shards_per_device
        )

    def sample_starts(self, count: int, rng: np.random.Generator, feature_count: int = 0) -> Shards:
        """Draw this worker's part of about `count` initial states."""
        shard_count, shard_size = self.plan_shards(count, feature_count)
        return self.to_device(
            self.equation.sample_pilot_starts(shard_count * shard_size, rng), shard_count
        )

    def to_device(self, points: Array, shard_count: int) -> Shards:
        """Split the host array `points` into `shard_count` shards on their devices."""
        return self.replicas.map_shards(
            tf.identity, split_into_shards(points, shard_count, self.dtype)
        )

    def tile_x0(self, shard_count: int = 0, rows: int = 1) -> Shards:
        """Return `shard_count` shards of `rows` copies of x0; by default one row on each device."""
        shard_count = shard_count or self.replicas.local_count
        return self.tile_rows(
            self.to_device(np.tile(self.equation.centre, (shard_count, 1)), shard_count), rows
        )

    def tile_rows(self, batch: Shards, times: int) -> Shards:
        """Tile each shard of `batch` `times` times along its rows."""
        return self.replicas.map_shards(lambda part: tf.tile(part, [times, 1][: part.ndim]), batch)

    def sample_noise(
        self,
        x: Shards,
        fine_nodes: Array,
        rng: np.random.Generator,
        copies: int = 1,
        proposal: PathProposal | None = None,
        replicates: Replicates | None = None,
        xla: bool = False,
    ) -> Noise:
        """Draw the increments and jump seeds for the batch `x` on the fine grid `fine_nodes`.

        Each shard consists of `copies` blocks with equal increments. `proposal` applies importance
        sampling, and `replicates` selects Sobol points.
        """
        map_shards, noise_dim = self.replicas.map_shards, self.equation.diffusion.noise_dim
        element_count = (len(fine_nodes) - 1) * x.size * noise_dim
        if replicates:
            rows = x.shard_like(replicates.rows, np.int32)
            sobol_inputs = replicates.get_kernel_inputs(fine_nodes, noise_dim, self.dtype)
            stacked = self.run(compute_sobol_increments, rows=rows, net=sobol_inputs, xla=xla)[
                "increments"
            ]
            noise = Noise(fine_nodes, self._unstack_steps(stacked))
            self.cost.add(
                draws=element_count * SOBOL_COST_FACTOR * (not xla),
                products=element_count * len(fine_nodes),
            )
        else:
            size = np.array([x[0].shape[0] // copies, copies], np.int32)
            increments = (
                self.run(sample_increments, seed=x.draw_seeds(rng), size=size, scale=scale)["noise"]
                for scale in np.sqrt(np.diff(fine_nodes)).astype(self.dtype)
            )
            noise = Noise(fine_nodes, list(increments))
            self.cost.add(draws=element_count)
        if self.equation.jump_process:
            shape = (len(x), 2 * len(noise.increments), 2)
            noise.jump_seeds = Shards(rng.integers(2**31, size=shape, dtype=np.int32))
        if proposal and proposal.is_tilted:
            stacked = map_shards(lambda *parts: tf.stack(parts), *noise.increments)
            arguments = proposal.get_kernel_inputs(fine_nodes, self.dtype)
            outputs = self.run(
                tilt_increments, increments=stacked, seed=x.draw_seeds(rng), proposal=arguments
            )
            noise.increments = self._unstack_steps(outputs["increments"])
            noise.weight = outputs["weight"]
            density_count = x.size * len(proposal.probabilities)
            self.cost.add(
                operations=200 * len(x),
                elements=6 * element_count + 8 * density_count + 60 * x.size,
                products=8 * x.size * proposal.means.size,
            )
        if proposal and proposal.extra_rate:
            noise.extra_rate = proposal.extra_rate
            noise.boosted = x.shard_like(rng.random(x.size) < BOOSTED_FRACTION, bool)
        return noise

    def _unstack_steps(self, stacked: Shards) -> list[Shards]:
        """Unstack `[fine step, row, noise_dim]` into one `Shards` per fine step."""
        return list(map(Shards, zip(*self.replicas.map_shards(tf.unstack, stacked), strict=True)))

    def sum_increments(self, noise: Noise, first: int, last: int) -> Shards:
        """Return the sum of the increments between the fine grid indices `first` and `last`."""
        if last == first + 1:
            return noise.increments[first]
        self.cost.add(elements=(last - first) * noise.increments[0].size)
        return self.replicas.map_shards(
            lambda *parts: tf.add_n(parts), *noise.increments[first:last]
        )

    def prepare_step(
        self, noise: Noise, span: tuple[int, int], substeps: int, sign: float = 1
    ) -> dict[str, Any]:
        """Return the inputs of `stepping.advance` for a step, and count the step's work.

        `span` holds its ends as fine grid indices, and `sign` multiplies the increments.
        """
        equation, fine_grid = self.equation, noise.fine_nodes
        stride = (span[1] - span[0]) // substeps
        start_indices = range(*span, stride)
        increments = [self.sum_increments(noise, first, first + stride) for first in start_indices]
        inputs: dict[str, Any] = {
            "noise": self.replicas.map_shards(lambda *parts: tf.stack(parts), *increments)
            if equation.needs_substeps
            else increments[0],
            "times": np.array(
                [
                    self.get_step_times(fine_grid[k], fine_grid[k + stride], sign)
                    for k in start_indices
                ]
            ),
        }
        parts, row_count = len(increments[0]), increments[0].size
        self.cost.add(
            substeps * row_count * self._function_costs["step"],
            operations=substeps * parts * 40,
            elements=row_count
            * ((substeps - 1) * equation.state_dim + substeps * equation.diffusion.passes),
            products=4 * substeps * row_count * equation.diffusion.mixing_size,
        )
        if boundary := equation.dirichlet:
            self.cost.add(
                substeps
                * row_count
                * (2 * self._function_costs["step"] + self._function_costs["edge"]),
                operations=substeps * parts * EXIT_OPERATIONS,
                elements=substeps
                * row_count
                * EXIT_PASSES
                * (boundary.face_count + equation.state_dim + 4),
            )
        if equation.robin:
            self.cost.add(
                row_count * self._estimate_flux_cost(), operations=parts * FLUX_OPERATIONS
            )
        if noise.jump_seeds:
            step_grid = fine_grid[span[0] : span[1] + 1]
            times = np.c_[
                equation.to_time((step_grid[1:] + step_grid[:-1]) / 2), np.diff(step_grid) / 2
            ]
            inputs["jump_times"] = np.repeat(times, 2, 0).astype(self.dtype)
            inputs["jump_seeds"] = Shards(s[2 * span[0] : 2 * span[1]] for s in noise.jump_seeds)
            if noise.boosted:
                inputs |= {"boosted": noise.boosted}
                inputs["extra_rate"] = np.asarray(noise.extra_rate, self.dtype)

        return inputs

    def advance(
        self,
        x: Shards,
        noise: Noise,
        span: tuple[int, int],
        substeps: int,
        control: Shards | None = None,
        sign: float = 1,
    ) -> Shards:
        """Return `x` after the step `span` and its events. `control` adds to the drift."""
        inputs = self.prepare_step(noise, span, substeps, sign)
        x = self.run(stepping.advance, x=x, step_inputs=inputs, control=control)["x"]
        return self.apply_event_moves(x, noise.fine_nodes[span[1]])

    def get_event_inputs(self, s: float) -> dict[str, Array]:
        """Return the arguments of the kernels in `events`; none if `s` has no event."""
        is_active = self.equation.get_event_mask(s)
        return {"t": self.equation.to_time(s), "acts": is_active} if is_active.any() else {}

    def apply_event_moves(self, x: Shards, s: float) -> Shards:
        """Return the states to which the events at `s`, if there are any, move `x`."""
        return (
            self.run(events.apply_moves, x=x, **date)["x"]
            if (date := self.get_event_inputs(s))
            else x
        )

    def apply_event_values(self, x: Shards, s: float, u: Shards) -> dict[str, Shards]:
        """Return the outputs of `events.apply_values`, given `u` after the events at `s`."""
        return self.run(events.apply_values, x=x, u=u, **self.get_event_inputs(s))

    def get_step_times(self, start: float, end: float, sign: float = 1) -> Array:
        """Return the argument `times` of `stepping.step_with_exit` for a step in path time."""
        time = self.equation.to_time
        return np.array([time(start, 1), time(end, -1), end - start, sign], self.dtype)

    def evaluate_g(self, x: Shards) -> dict[str, Shards]:
        """Return g as `u`, and its `gradient`."""
        self.count_functions(x.size, "g")
        return self.run(model_eval.evaluate_g, x=x)

    def differentiate_source(self, s: float, x: Shards) -> dict[str, Shards]:
        self.count_functions(x.size, "g", "f")
        return self.run(kernels.differentiate_source, x=x, t=self.equation.to_time(s, 1))

    def build_design(self, model: ValueFunction, x: Shards) -> dict[str, Shards]:
        self.count_model(model, x.size, 1)
        return self.run(kernels.build_design, model.approximant, x=x, weights=model.tensors)

    def prepare_evaluation(
        self, model: ValueFunction, s: float, side: int, x: Shards, rng: np.random.Generator | None
    ) -> dict[str, Any]:
        """Return the arguments of `model_eval.evaluate_all` except `x`, and count its work.

        `side` is -1 for the end of a step at `s`, and +1 for the start. F is omitted without
        `rng`.
        """
        at_g = bool(s == model.nodes[-1] and not (model.obstacle or model.edge or model.events))
        if at_g:
            self.count_functions(x.size, "g")
        else:
            self.count_model(model, x.size, 2.5)
            self.cost.add(operations=len(x) * EVALUATION_OPERATIONS, elements=50 * x.size)
        rng = None if self.equation.source.is_zero else rng
        at = (
            self.prepare_source(model, s, side, x, x.draw_seeds(rng))
            if rng
            else self.get_time_inputs(s, side)
        )
        return {"weights": model.tensors, "at": at, "at_g": at_g, "with_source": bool(rng)}

    def evaluate_model(
        self,
        model: ValueFunction,
        s: float,
        side: int,
        x: Shards,
        rng: np.random.Generator | None = None,
    ) -> dict[str, Shards]:
        """Evaluate `model` and F at `x`, and return the outputs of `model_eval.evaluate_all`."""
        arguments = self.prepare_evaluation(model, s, side, x, rng)
        # The two blocks run separately, which avoids tracing another kernel that joins them.
        outputs = {"x": x}
        if arguments["at_g"]:
            outputs |= self.run(model_eval.evaluate_g, x=x)
        else:
            weights, when = arguments["weights"], arguments["at"]["when"]
            outputs |= self.run(
                model_eval.evaluate_model, model.approximant, x=x, weights=weights, when=when
            )
        if arguments["with_source"]:
            outputs |= self.evaluate_source(
                model, arguments["at"], x, outputs["u"], outputs["gradient"]
            )
        return outputs

    def evaluate_source(
        self, model: ValueFunction, at: dict[str, Any], x: Shards, u: Shards, gradient: Shards
    ) -> dict[str, Shards]:
        """Return the outputs of `model_eval.evaluate_source` for the given `u` and `gradient`."""
        return self.run(
            model_eval.evaluate_source,
            model.approximant,
            x=x,
            u=u,
            gradient=gradient if self.equation.has_gradient_term else None,
            weights=model.tensors if self.equation.source.nonlocal_count else None,
            at=at,
        )

    def prepare_source(
        self,
        model: ValueFunction,
        s: float,
        side: int,
        x: Shards,
        seed: Shards | None = None,
        tilt: tuple[float, float] = (1, 1),
    ) -> dict[str, Any]:
        """Return the argument `at` of `model_eval.evaluate_source`, and count its work.

        `tilt` holds factors for u_y and grad_u_y.
        """
        equation, context = self.equation, self.get_time_inputs(s, side)
        self.count_functions(x.size, "f")
        if equation.has_gradient_term:
            max_displacement = (
                MAX_CONTROL_STEP * np.sqrt(equation.state_dim) * model.pilot_stats.scale
            )
            context["inverse_limit"] = (np.diff(model.nodes).max() / max_displacement).astype(
                self.dtype
            )
        if equation.coupling and (
            coupling_count := equation.source.nonlocal_count - len(equation.source.terms)
        ):
            context["tilt"], context["scale"] = (
                np.array(tilt, np.float64),
                model.pilot_stats.scale.astype(self.dtype),
            )
            self.count_model(
                model, x.size * coupling_count * (1 + self.draws * bool(equation.source.terms)), 1
            )
            self.cost.add(operations=len(x) * coupling_count * EVALUATION_OPERATIONS)
        if terms := equation.source.terms:
            proposals = model.pilot_stats.proposals
            assert seed
            context |= proposals | {"seed": seed, "draws": np.int32(self.draws)}
            context |= self.prepare_main_draws(Shards(~shard_seed for shard_seed in seed), 0)
            context["tilt"] = np.array(tilt, np.float64)
            point_count = x.size * (self.draws + self._auxiliary_draws)
            self.count_model(model, point_count * len(terms), 1)
            self.cost.add(
                point_count * self._function_costs["h"],
                operations=len(x) * len(terms) * TERM_OPERATIONS,
                draws=point_count * len(terms) * equation.dim * (1 + bool(proposals)),
            )
        return context

    def prepare_main_draws(self, seed: Shards, fine_index: int) -> dict[str, Any]:
        """Return the entries of `at` that determine the draws of y for the value of F.

        Those draws do not affect the path, so it may use one `seed` at every fine grid index
        `fine_index`.
        """
        lattice = build_lattice(
            self._auxiliary_draws, self.draws, self.equation.dim, self.dtype, fine_index
        )
        return {"main_seed": seed, "lattice": lattice}

    @property
    def _auxiliary_draws(self) -> int:
        """The number of independent draws of y for the derivatives of F and its bias."""
        source = self.equation.source
        averages_drift = self.equation.is_logarithm and source.has_nonlocal_drift
        return self.draws if source.keys or averages_drift else 1

    def get_time_inputs(self, s: float, side: int) -> dict[str, Any]:
        """Return the times of an evaluation: s, s shifted toward `side` for look-ups, and t."""
        lookup = s + side * 1e-9 * self.equation.horizon
        return {"when": np.array([s, lookup, self.equation.to_time(s, side)], np.float64)}

    def count_model(self, model: ValueFunction, points: int, passes: float) -> None:
        """Count `passes` forward passes of `model` at `points` points."""
        elementwise, products = model.cost_per_point
        points *= 1 + self.equation.is_switching * 2 * self.equation.component_count
        user_seconds = self._function_costs["g"] + self._function_costs["obstacle"] * (
            not model.is_obstacle_g
        )
        self.cost.add(
            points * user_seconds * min(passes / 2.5, 1),
            elements=passes * points * elementwise,
            products=passes * points * products,
        )

    @cached_property
    def _function_costs(self) -> dict[str, float]:
        """The cost per point of the user's functions, by group."""
        equation, jump_process = self.equation, self.equation.jump_process
        groups: dict[str, list[Any]] = {
            "g": [equation.g],
            "f": [equation.source.f],
            "h": [term.h for term in equation.source.terms],
            "obstacle": [equation.obstacle],
            "flux": [equation.robin and equation.robin.flux],
            # Heun's rule evaluates the drift twice, and the control variate evaluates sigma again.
            "step": [coefficient.bound for coefficient in equation.diffusion.coefficients] * 2,
            "edge": [b for label, b in equation.binder.bound.items() if "dirichlet" in label] * 4,
            "jump": [jump_process.rate.bound, jump_process.apply] if jump_process else [],
        }
        graphs = {name: [each.traced for each in group if each] for name, group in groups.items()}
        graphs["h"] += [
            term.frozen_sampler for term in equation.source.terms if term.frozen_sampler
        ]
        graphs["jump"] += [jump_process.sizes] if jump_process else []
        seconds = {
            name: sum(estimate_point_cost(graph, equation.state_dim) for graph in group)
            for name, group in graphs.items()
        }
        if hamiltonian := equation.hamiltonian:
            one_pass = estimate_point_cost(hamiltonian.objective, equation.state_dim)
            seconds["f"] += hamiltonian.passes * (
                one_pass + SEARCH_PASSES * ELEMENT_COST * hamiltonian.row_size
            )
        return seconds
