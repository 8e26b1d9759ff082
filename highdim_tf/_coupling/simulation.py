"""Simulate independent populations, and paths from x0 that they act on, with fixed noise."""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._coupling import kernels
from highdim_tf._coupling.correction import MAX_DIAGONAL_HESSIAN_DIM, QuadraticBasis
from highdim_tf._coupling.equation import CoupledEquation
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.frozen import append_field
from highdim_tf._equation.lattices import build_lattice
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation import model_eval
from highdim_tf._simulation.cost import estimate_point_cost
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.quasi_random import (
    Replicates,
    compute_sobol_increments,
    index_replicates,
    supports_sobol,
)

POPULATION_COUNT = 8
# The limit on the state entries that a simulation records.
MAX_ELEMENTS = 2**27
# A coarse level has twice the step, and this many times fewer partners and draws of y. With
# costates, it splits each population into this many, which exposes the bias of a small one.
PARTNER_DIVISOR = 4
# A cohort's weight in the regression falls by this factor with each later cohort.
COHORT_DECAY = 4.0
# Kernel calls, graph operations, and passes over each coordinate, per evaluation and step.
CALL_COUNT, OPERATION_COUNT, COORDINATE_PASSES = 3, 250, 8

_estimate_point_cost = lru_cache(maxsize=8)(estimate_point_cost)


@dataclass(frozen=True)
class Noise:
    """The random inputs of a simulation on `nodes`. Reusing them makes it deterministic.

    `starts` is `[population, particle, d]`. `increments`, `[step, population, particle / 2, m]`,
    drive the first half of each population, and their negatives the second.

    With integrals, each particle is a path from x0 until its cohort's entry of `birth_times`, when
    it moves to a draw of y. So at every time, some paths measure the error of u at fresh draws.
    """

    nodes: Array
    starts: Array
    increments: Array
    partner_count: int
    seed: int
    birth_times: Array
    split_count: int = 1

    @classmethod
    def draw(
        cls,
        equation: CoupledEquation,
        nodes: Array,
        particle_count: int,
        partner_count: int,
        rng: np.random.Generator,
    ) -> Noise:
        half, noise_dim, normals = particle_count // 2, equation.diffusion.noise_dim, None
        shape = len(nodes) - 1, POPULATION_COUNT, half, noise_dim
        if equation.dim <= MAX_DIAGONAL_HESSIAN_DIM and supports_sobol(equation, len(nodes)):
            first, increments = np.split(_draw_sobol(equation, nodes, half, rng), [1])
            normals = first[0] if noise_dim == equation.dim else None
        else:
            increments = rng.standard_normal(shape, np.dtype(equation.dtype))
            increments *= np.sqrt(np.diff(nodes))[:, None, None, None]
        starts = equation.draw_starts(POPULATION_COUNT, particle_count, rng, normals)
        seed, split_count = (
            int(rng.integers(2**31)),
            PARTNER_DIVISOR if equation.uses_costates else 1,
        )
        return cls(nodes, starts, increments, partner_count, seed, nodes[::2], split_count)

    @property
    def element_count(self) -> int:
        return self.starts.size * len(self.nodes)

    @property
    def cohorts(self) -> Array:
        """Each particle's index in `birth_times`. The last cohort remains paths from x0."""
        half = self.increments.shape[2]
        return np.tile(np.arange(half) * len(self.birth_times) // half, 2)

    def coarsen(self) -> Noise:
        """Return the same Brownian paths on every second node."""
        increments = self.increments[::2] + self.increments[1::2]
        (count, _, dim), split = self.starts.shape, self.split_count
        starts = self.starts.reshape(count, 2, split, -1, dim).swapaxes(1, 2)
        return replace(
            self,
            nodes=self.nodes[::2],
            starts=starts.reshape(count * split, -1, dim),
            increments=increments.reshape(len(increments), count * split, -1, increments.shape[3]),
            partner_count=max(self.partner_count // PARTNER_DIVISOR, PARTNER_DIVISOR),
        )

    def create_seed(self, index: int, stream: int) -> Array:
        """Return a seed for the node `index` that the coarse level shares."""
        fraction = int(2**30 * self.nodes[index] / self.nodes[-1])
        return np.random.default_rng([self.seed, fraction, stream]).integers(
            2**30, size=2, dtype=np.int32
        )


@dataclass(frozen=True)
class Approximation:
    """u as `model`, or else g, plus a correction with `coefficients`, `[node, population, :]`.

    `equation` holds the traced kernels of `model`.
    """

    basis: QuadraticBasis
    nodes: Array
    coefficients: Array
    model: ValueFunction | None = None
    equation: Equation | None = None

    def resample(self, noise: Noise) -> Approximation:
        """Return the approximation on the nodes and populations of `noise`, by interpolation."""
        weights = [np.interp(noise.nodes, self.nodes, unit) for unit in np.eye(len(self.nodes))]
        table = np.tensordot(np.transpose(weights), self.coefficients, 1)
        table = table.reshape(len(table), POPULATION_COUNT, -1, table.shape[2]).mean(2)
        coefficients = np.repeat(table, len(noise.starts) // POPULATION_COUNT, 1)
        return replace(self, nodes=noise.nodes, coefficients=coefficients)

    def pool(self) -> Approximation:
        """Return the approximation that gives every population the mean correction."""
        mean = self.coefficients.mean(1, keepdims=True)
        return replace(self, coefficients=np.broadcast_to(mean, self.coefficients.shape))


@dataclass
class Paths:
    """A group of paths. `records` holds an array `[population, particle, ...]` per node or step.

    Attributes:
        follows_drift: Whether dF/d(grad u) moves them.
        is_corrected: Whether that drift and their cost use the correction.
        frozen: A field that replaces that of the population.
    """

    positions: Tensor
    follows_drift: bool
    is_corrected: bool
    frozen: Traced | None = None
    survival: Any = None
    records: dict[str, list[Array]] = field(default_factory=dict)
    # For costates: the arguments of each step.
    step_inputs: list[Tensors] = field(default_factory=list)

    def record(self, **values: Tensor) -> None:
        for name, rows in values.items():
            array = np.asarray(rows).reshape(*self.positions.shape[:2], *rows.shape[1:])
            self.records.setdefault(name, []).append(array)

    def compute_costs(self) -> Array:
        """Return each path's remaining cost at each node, less its martingale part."""
        costs = [self.records["g"][0].astype(np.float64)]
        for gain, carry in zip(
            self.records["gain"][::-1], self.records["carry"][::-1], strict=True
        ):
            costs.append(gain + carry * costs[-1])
        return np.array(costs[::-1])


class Simulation:
    """One pass of Heun's method over the grid of `noise`. Its work is added to `engine`."""

    def __init__(self, engine: Engine, noise: Noise, approximation: Approximation) -> None:
        assert isinstance(engine.equation, CoupledEquation)
        self.engine, self.equation = engine, engine.equation
        self.noise, self.approximation = noise, approximation
        self.rng = np.random.default_rng(noise.seed)

    def run(self, with_player: bool = False, frozen: Traced | None = None) -> list[Paths]:
        """Return the population, then if requested the paths from x0 in its field, and in `frozen`.

        The last two share their noise, and are half as many.
        """
        equation, noise = self.equation, self.noise
        groups = [Paths(tf.constant(noise.starts), equation.is_population_controlled, True)]
        x0 = tf.zeros_like(noise.starts[:, ::2]) + equation.centre[: equation.dim]
        # The correction is not fitted where these paths go, so a model alone steers them.
        is_corrected = self.approximation.model is None
        groups += [Paths(x0, True, is_corrected) for _ in range(with_player)]
        groups += [Paths(x0, True, is_corrected, frozen)] if frozen else []
        for paths in groups:
            paths.survival = np.ones(paths.positions.shape[:2], equation.dtype)
        if equation.dirichlet:
            state = kernels.widen(equation, tf.constant(np.concatenate(noise.starts)))
            is_inside = equation.dirichlet.contains(equation.to_time(0), state)
            groups[0].survival *= np.reshape(is_inside, groups[0].survival.shape)
        current: list[Tensors] = []
        for index, s in enumerate(noise.nodes):
            has_births = equation.integrals and s in noise.birth_times[:-1]
            is_breakpoint = s < noise.nodes[-1] and equation.is_time_in(s, equation.breakpoints)
            if has_births:
                self._move_cohort(groups[0], index)
            if has_births or not index or is_breakpoint:
                current = self._evaluate(groups, index, 1)
            for paths, outputs in zip(groups, current, strict=True):
                weight = paths.survival * (self._weigh_cohorts(s) if paths is groups[0] else 1)
                paths.record(state=outputs["state"], u=outputs["u"], weight=weight.ravel())
                if equation.uses_costates:
                    paths.record(slope=outputs["slope"])
            if index + 1 < len(noise.nodes):
                current = self._take_step(groups, index, current)
        for paths, outputs in zip(groups, current, strict=True):
            paths.record(**kernels.evaluate_payoff(equation, x=outputs["state"]))
        return groups

    def _move_cohort(self, population: Paths, index: int) -> None:
        """Move the cohort that is born at the node `index` to draws of y."""
        noise, survival, s = self.noise, population.survival, self.noise.nodes[index]
        half = survival.shape[1] // 2
        # Both paths of an antithetic pair start at the same draw.
        y, is_inside = kernels.draw_births(
            self.equation,
            t=self.equation.to_time(s),
            positions=population.positions[:, :half],
            seed=noise.create_seed(index, 0),
        ).values()
        y, is_born = tf.reshape(y, [len(survival), half, -1]), noise.birth_times[noise.cohorts] == s
        population.positions = tf.where(
            is_born[:, None], tf.tile(y, [1, 2, 1]), population.positions
        )
        population.survival = np.where(
            is_born, np.tile(np.reshape(is_inside, (-1, half)), 2), survival
        )

    def _weigh_cohorts(self, s: float) -> Array | float:
        """Return the particles' weights in the regression at the path time `s`."""
        if not self.equation.integrals:
            return 1.0
        cohorts, times = self.noise.cohorts, self.noise.birth_times[:-1]
        ages = np.count_nonzero(times <= s) - 1 - cohorts
        weights = np.where(ages >= 0, COHORT_DECAY ** -np.abs(ages), 0)
        weights[cohorts == len(times)] = self.equation.reads_u_at_x
        return weights

    def _take_step(self, groups: list[Paths], index: int, starts: list[Tensors]) -> list[Tensors]:
        """Move `groups` from the node `index`, and return their evaluations at the next."""
        equation, (s, s_end) = self.equation, self.noise.nodes[index : index + 2]
        times, h = self.engine.get_step_times(s, s_end), float(s_end - s)
        half, survivals = self.noise.increments[index], [paths.survival for paths in groups]
        # Paths from x0 take the increments of a quarter of the population, from other positions.
        halves = [half] + [half[:, ::2]] * (len(groups) - 1)
        noises = [
            tf.constant(np.hstack([each, -each]).reshape(-1, each.shape[2])) for each in halves
        ]
        seeds = self.rng.integers(2**31, size=(2, 2), dtype=np.int32)[[0, 1, 1]]
        ends = starts
        for is_corrector in (False, True):
            steps = []
            for k, (paths, start, end) in enumerate(zip(groups, starts, ends, strict=True)):
                control = (start["drift"] + end["drift"]) * (paths.follows_drift / 2)
                inputs = {"x": start["state"], "times": times}
                step = kernels.advance(
                    equation,
                    **inputs,
                    noise=noises[k],
                    control=control,
                    slope=start["slope"],
                    predictor=end["state"] if is_corrector else None,
                )
                if equation.jump_process and is_corrector:
                    step = kernels.jump(equation, **inputs, step=step, seed=seeds[k])
                paths.positions = tf.reshape(step["positions"], paths.positions.shape)
                paths.survival = survivals[k] * np.reshape(step["survival"], survivals[k].shape)
                steps.append(step)
                if equation.uses_costates and is_corrector:
                    paths.step_inputs.append(inputs | {"noise": noises[k], "control": control})
            ends = self._evaluate(groups, index + 1, -1)
        for paths, start, step, end in zip(groups, starts, steps, ends, strict=True):
            if equation.uses_costates:
                paths.record(force=start["force"], end_force=end["force"])
            else:
                paths.record(shock=step["shock"])
            start, step, end = map(_read_scalars, (start, step, end))
            carry = step["survival"] * np.exp(h / 2 * (start["rate"] + end["rate"]))
            gain = (
                h / 2 * (start["flow"] + carry * end["flow"])
                + step["exit_payoff"]
                - step["martingale"]
            )
            paths.record(gain=gain, carry=carry, variance=step["variance"], power=start["power"])
        return ends

    def _evaluate(self, groups: list[Paths], index: int, side: int) -> list[Tensors]:
        """Return the outputs of `kernels.evaluate` for each group at the node `index`."""
        equation, approximation = self.equation, self.approximation
        s, dtype, model = self.noise.nodes[index], equation.dtype, approximation.model
        t, results = equation.to_time(s, side), []
        when = np.array([s, s + side * 1e-9 * equation.horizon, t], np.float64)
        correction = {
            "basis": {"centre": approximation.basis.centre, "scale": approximation.basis.scale},
            "coefficients": approximation.coefficients[index].astype(dtype),
        }
        fields = self._compute_fields(
            [each for each in groups if not each.frozen], index, when, correction
        )
        for paths in groups:
            x = tf.reshape(paths.positions, [-1, equation.dim])
            inputs: dict[str, Any] = {"is_frozen": bool(paths.frozen)}
            if paths.frozen:
                inputs["field"] = append_field(paths.frozen, equation.field_names, t, x)[
                    :, equation.dim :
                ]
                self.engine.cost.add(len(x) * _estimate_point_cost(paths.frozen, equation.dim))
            elif fields:
                inputs["field"] = fields.pop(0)
            if model and approximation.equation and paths.follows_drift:
                outputs = model_eval.evaluate_model(
                    approximation.equation,
                    model.approximant,
                    x=x,
                    weights=model.tensors,
                    when=when,
                )
                inputs["model"] = {"u": outputs["u"], "slope": outputs["gradient"]}
                self.engine.count_model(model, len(x), 2.5)
            results.append(
                kernels.evaluate(
                    equation,
                    t=t,
                    positions=paths.positions,
                    **correction,
                    correction_weight=np.array(paths.is_corrected, dtype),
                    **inputs,
                )
            )
            self._count_work(len(x))
        return results

    def _compute_fields(
        self, groups: list[Paths], index: int, when: Array, correction: dict[str, Any]
    ) -> list[Tensor]:
        """Return the interactions or integrals for each of `groups`, with one row per path."""
        equation, noise, model = self.equation, self.noise, self.approximation.model
        if not (terms := equation.interactions | equation.integrals):
            return []
        counts, partner_count = [paths.survival.shape[1] for paths in groups], noise.partner_count
        positions = tf.concat([paths.positions for paths in groups], 1)
        if equation.interactions:
            partners = np.resize(self.rng.permutation(counts[0]), sum(counts))
            (columns,) = kernels.interact(
                equation,
                t=when[2].astype(equation.dtype),
                positions=positions,
                survival=groups[0].survival,
                partners=partners.reshape(-1, math.gcd(partner_count, *counts)),
            ).values()
        else:
            partner_count //= 2
            (columns,) = kernels.integrate(
                equation,
                *[model.approximant] if model else [],
                positions=positions,
                **correction,
                when=when,
                lattice=build_lattice(1, partner_count, equation.dim, equation.dtype)[1:],
                seed=noise.create_seed(index, 1),
                weights=model and model.tensors,
            ).values()
        for each in terms.values():
            count = len(noise.starts) * sum(counts) * (partner_count if each.is_pairwise else 1)
            self.engine.cost.add(count * _estimate_point_cost(each.kernel.traced, equation.dim))
            if model and equation.integrals:
                self.engine.count_model(model, count, 1)
        columns = tf.reshape(columns, [len(noise.starts), sum(counts), -1])
        return [tf.reshape(each, [-1, each.shape[2]]) for each in tf.split(columns, counts, 1)]

    def _count_work(self, row_count: int) -> None:
        equation = self.equation
        self.engine.count_functions(row_count, "g", "f", "step", "edge", "jump")
        self.engine.cost.add(
            calls=CALL_COUNT,
            operations=OPERATION_COUNT,
            elements=row_count * COORDINATE_PASSES * equation.state_dim,
        )


def _draw_sobol(
    equation: CoupledEquation, nodes: Array, count: int, rng: np.random.Generator
) -> Array:
    """Return quasi-random normals, then increments: `[1 + step, population, count, m]`."""
    rows = index_replicates(POPULATION_COUNT, count)
    # Paths from x0 take every second row, so those rows get the first half of the sequence.
    rows[:, 1] = rows[:, 1] // 2 + rows[:, 1] % 2 * (count // 2)
    replicates, options = (
        Replicates(int(rng.integers(2**31)), rows),
        (equation.diffusion.noise_dim, equation.dtype),
    )
    net = replicates.get_kernel_inputs(np.arange(len(nodes) + 1.0), *options)
    net["bridge"] = np.pad(replicates.get_kernel_inputs(nodes, *options)["bridge"], (1, 0))
    net["bridge"][0, 0] = 1
    increments = compute_sobol_increments(equation, rows=rows, net=net)["increments"]
    return np.reshape(increments, (len(nodes), POPULATION_COUNT, count, -1))


def _read_scalars(outputs: Tensors) -> Arrays:
    """Return the outputs that have one number per path as arrays."""
    return {name: np.asarray(rows) for name, rows in outputs.items() if rows.shape.rank == 1}
