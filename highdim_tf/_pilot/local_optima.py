"""Find the distinct local optima of a control problem without noise, and detect an unbounded one.

Where the control outweighs the noise, policy iteration stays in the basin in which it starts.
"""

import numpy as np

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Arrays
from highdim_tf._pilot.costate_descent import compute_costs, minimise_costs
from highdim_tf._pilot.initial_costates import CostateSampler
from highdim_tf._pilot.rollout import Rollout

# The target element count of a costate batch, the limits on its rows, and its largest size.
BATCH_ELEMENTS, MIN_ROWS, MAX_ROWS, MAX_BATCH_ELEMENTS = 2**16, 48, 256, 2**22
# The largest number of optima per start, and the number of coordinate exchange rounds.
MAX_OPTIMA, EXCHANGE_ROUNDS = 12, 3
# Trajectories within this many standard deviations in every coordinate are the same optimum.
MIN_DISTANCE = 1.0
# The points, from an optimum toward a cheaper one, at which a barrier between them is sought.
BARRIER_FRACTIONS = np.array([0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7])
# Antithetic pairs of paths that estimate the cost of an open-loop control with noise.
NOISE_PAIRS = 16
# A cost is unbounded if it falls ever faster along these multiples of a costate, and by this
# multiple of the usual costs.
RAY_MULTIPLES, UNBOUNDED_GAIN = 2.0 ** np.arange(-40, 25), 1e6
MAX_HESSIAN_DIM = 256


def select_rows(table: Arrays, rows: Array | slice) -> Arrays:
    return {name: array[rows] for name, array in table.items()}


def concatenate_rows(*tables: Arrays) -> Arrays:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


class OptimumSearch:
    """A multistart search. Its tables have the outputs of `minimise_costs`, one row per optimum."""

    def __init__(self, sampler: CostateSampler, max_work: float) -> None:
        self.sampler, self.rollout, self.max_work = sampler, sampler.rollout, max_work
        self.sign, self.scale, self.equation = sampler.sign, sampler.scale, sampler.equation
        self.shape = self.rollout.step_count, self.equation.state_dim
        size = self.shape[0] * self.shape[1]
        self.max_rows = int(np.clip(MAX_BATCH_ELEMENTS // size, 8, MAX_ROWS))
        self.row_count = min(max(BATCH_ELEMENTS // size, MIN_ROWS), self.max_rows)

    def find_optima(self, starts: Array, drifts: Array) -> list[Arrays]:
        """Return the distinct optima from each of `starts`, cheapest first.

        `drifts`, `[count, step, state_dim]`, are controls to include among the initial guesses.
        """
        sampler, zero = self.sampler, np.zeros((len(starts), *self.shape))
        uncontrolled = self.rollout.integrate(starts, zero)
        self.cost_scale = np.abs(finite_or_zero(uncontrolled["values"])).max()
        origin = finite_or_zero(uncontrolled["states"][0, -1])
        drifts = np.concatenate([drifts, sampler.scan_rays(origin)])
        targeted = sampler.match_drifts(starts[0], drifts) if len(drifts) else drifts
        costates = np.concatenate([zero, targeted, sampler.sample(self.row_count, uncontrolled)])
        indices = np.arange(len(costates)) % len(starts)
        indices[len(zero) : len(zero) + len(targeted)] = 0
        table = self._minimise(starts[indices], costates)
        optima = [
            self._select_distinct(start, select_rows(table, indices == index))
            for index, start in enumerate(starts)
        ]
        if len(optima[0]["costs"]) > 1:
            optima[0] = self._exchange_coordinates(starts[0], optima[0], table)
        if len(starts) > 1 and max(len(item["costs"]) for item in optima) > 1:
            optima = self._share_between_starts(starts, optima)
        return optima

    def refine_optima(self, start: Array, coarse: Arrays) -> Arrays:
        """Return the distinct optima that descend from those in `coarse`, which has fewer steps."""
        costates = np.repeat(coarse["costates"], self.shape[0] // coarse["costates"].shape[1], 1)
        table = self._minimise(start, costates) | {"is_neighbour": coarse["is_neighbour"]}
        return self._select_distinct(start, table, len(costates))

    def is_unbounded(self, start: Array, costate: Array, refined: Rollout) -> bool:
        """Whether the cost falls without bound along the multiples of `costate`.

        `refined` has shorter steps, which must confirm it: unstable steps also give huge costs.
        """
        multiples = RAY_MULTIPLES[:: 1 + (self.max_rows < len(RAY_MULTIPLES) // 2)]
        costs = compute_costs(
            self.rollout.integrate(start, multiples[:, None, None] * costate), self.sign
        )
        last = int(np.cumprod(np.isfinite(costs)).sum()) - 1
        if last < 3:
            return False
        gains = costs[0] - costs[last - 2 : last + 1]
        threshold = UNBOUNDED_GAIN * max(self.cost_scale, 1e-6)
        if not (gains[-1] > threshold and (gains[1:] > 1.5 * gains[:-1]).all() and gains[0] > 0):
            return False
        factor = refined.step_count // self.rollout.step_count
        repeated = np.repeat(multiples[last - 1] * costate[None], factor, 1)
        (cost,) = compute_costs(refined.integrate(start, repeated), self.sign)
        return bool(costs[0] - cost > gains[1] / 10) and self._is_definite(start)

    def add_noise_statistics(self, start: Array, optima: Arrays) -> Arrays:
        """Add `noisy_costs`, `[optimum, sample]`, and the `temperatures` of the soft minimum."""
        rollout, count = self.rollout, len(optima["costs"])
        lengths = np.diff(rollout.nodes)
        shape = NOISE_PAIRS, self.shape[0], self.equation.diffusion.noise_dim
        noise = self.sampler.rng.standard_normal(shape) * np.sqrt(lengths)[:, None]
        noise = np.concatenate([noise, -noise])
        costs = [
            compute_costs(
                rollout.integrate(start, np.repeat(p[None], len(noise), 0), noise), self.sign
            )
            for p in optima["costates"]
        ]
        # A descent that stalled keeps random entries of its costate that the control ignores, and
        # they inflate the temperature. The adjoint has none, but is 0 at a discontinuity of g.
        costates = optima["costates"]
        adjoints = finite_or_zero(rollout.integrate(start, costates)["adjoints"])
        first, second = (
            self._compute_temperatures(optima["states"], p) for p in (costates, adjoints)
        )
        projected = self._compute_temperatures(optima["states"], costates, is_projected=True)
        return optima | {
            "noisy_costs": np.reshape(costs, (count, 2, NOISE_PAIRS)).mean(1),
            "temperatures": np.where(
                second > 0, np.minimum(first, second), np.minimum(first, projected)
            ),
        }

    def _compute_temperatures(
        self, states: Array, costates: Array, is_projected: bool = False
    ) -> Array:
        """Compare each optimum with the cheapest one, and that with the second.

        With `is_projected`, costates count only in the direction in which their controls differ.
        """
        rollout, count = self.rollout, len(costates)
        others = np.r_[min(count - 1, 1), np.zeros(count - 1, int)]
        x = states[:, :-1].reshape(-1, self.shape[1])
        own, other = (costates[rows].reshape(x.shape) for rows in (slice(None), others))
        controls = [rollout.evaluate_source(x, p)["control"] for p in (own, other)]
        direction, difference = (controls[0] - controls[1]) / self.scale, own - other
        power = np.abs((direction * self.scale * difference).sum(1))
        if is_projected:
            lengths = finite_or_zero(power / np.square(direction).sum(1))
            difference = lengths[:, None] * direction / self.scale
        variance = rollout.evaluate_source(x, difference)["variance"]
        variance, power = (
            finite_or_zero(a).reshape(count, -1) @ np.diff(rollout.nodes) for a in (variance, power)
        )
        return finite_or_zero(variance / power)

    def _minimise(self, starts: Array, costates: Array) -> Arrays:
        starts = np.broadcast_to(starts, (len(costates), self.shape[1]))
        table = minimise_costs(self.rollout, self.sign, starts, costates, self.max_work)
        return table | {"is_neighbour": np.zeros(len(costates), bool)}

    def _select_distinct(self, start: Array, table: Arrays, limit: int = MAX_OPTIMA) -> Arrays:
        """Keep the cheapest row, and the rows that a barrier separates from it.

        A convex cost has no barrier, whether or not the descent has converged. Row 0, the descent
        from the zero costate, is kept even if `limit` others are cheaper.
        """
        costs, states = table["costs"], table["states"] / self.scale
        kept: list[int] = []
        for row in np.argsort(costs, kind="stable"):
            is_eligible = np.isfinite(costs[row]) and (len(kept) < limit or row == 0)
            distances = (np.abs(states[row] - states[other]).max() for other in kept)
            if not kept or (is_eligible and min(distances) > MIN_DISTANCE):
                kept.append(row)
        table = select_rows(table, np.array(kept))
        if len(kept) == 1:
            return table
        best, others = table["costates"][0], table["costates"][1:]
        blends = (others + fraction * (best - others) for fraction in BARRIER_FRACTIONS)
        between = [compute_costs(self.rollout.integrate(start, p), self.sign) for p in blends]
        barriers = np.max(between, 0) - table["costs"][1:]
        return select_rows(table, np.r_[True, barriers > 1e-4 * np.abs(table["costs"][1:])])

    def _exchange_coordinates(self, start: Array, optima: Arrays, donors: Arrays) -> Arrays:
        """Try the cheapest optimum with one coordinate's costate from another row of `donors`.

        A sum of n double wells has 2^n optima, which random guesses do not cover.
        """
        donors = select_rows(donors, np.isfinite(donors["costs"]))
        for _ in range(EXCHANGE_ROUNDS):
            best = select_rows(optima, slice(1))
            distances = np.abs((donors["states"] - best["states"]) / self.scale).max(1)
            columns = np.flatnonzero(distances[:, : self.equation.dim].max(0) > MIN_DISTANCE)
            columns = columns[: self.max_rows]
            if len(columns) < 2:
                break
            rows = np.arange(len(columns))
            costates = np.repeat(best["costates"], len(columns), 0)
            # The cheapest donor that is nearly as far away as any has converged best.
            is_far = distances > 0.7 * distances.max(0)
            chosen = np.where(is_far, donors["costs"][:, None], np.inf).argmin(0)[columns]
            costates[rows, :, columns] = donors["costates"][chosen, :, columns]
            table = self._minimise(start, costates)
            improves = table["costs"] < best["costs"] - 1e-3 * np.abs(best["costs"])
            if not improves.any():
                table["is_neighbour"][:] = True
                table["costs"] = np.maximum(table["costs"], best["costs"])
                neighbours = self._select_distinct(
                    start, concatenate_rows(best, table), len(rows) + 1
                )
                neighbours["is_neighbour"][0] = False
                is_new = [
                    np.abs((neighbours["states"] - states) / self.scale).max((1, 2)).min()
                    > MIN_DISTANCE
                    for states in optima["states"]
                ]
                merged = concatenate_rows(neighbours, select_rows(optima, np.array(is_new)))
                return select_rows(merged, np.argsort(merged["costs"], kind="stable"))
            combined = best["costates"].copy()
            combined[0, :, columns[improves]] = table["costates"][rows, :, columns][improves]
            table = concatenate_rows(
                select_rows(optima, slice(None, None, -1)), table, self._minimise(start, combined)
            )
            donors = concatenate_rows(donors, best)
            optima = self._select_distinct(start, table)
        return optima

    def _share_between_starts(self, starts: Array, optima: list[Arrays]) -> list[Arrays]:
        """Descend from each start's own optima and from the two cheapest of every other start."""
        shared = np.concatenate([item["costates"][:2] for item in optima])
        shared = shared[: max(self.max_rows // len(starts), 2)]
        tiled = np.tile(shared, (len(starts), 1, 1))
        table = self._minimise(np.repeat(starts, len(shared), 0), tiled)
        blocks = np.arange(len(tiled)).reshape(len(starts), -1)
        return [
            self._select_distinct(
                start,
                concatenate_rows(select_rows(own, slice(None, None, -1)), select_rows(table, rows)),
            )
            for start, own, rows in zip(starts, optima, blocks, strict=True)
        ]

    def _is_definite(self, start: Array) -> bool:
        """Whether no direction of the gradient has the opposite curvature, as in a game."""
        dim, width = self.equation.dim, self.equation.state_dim
        basis = np.eye(dim, width)[:MAX_HESSIAN_DIM] if dim <= MAX_HESSIAN_DIM else None
        if basis is None:
            basis = (
                self.sampler.rng.standard_normal((MAX_HESSIAN_DIM, width)) * self.sampler.is_state
            )
        basis = self.sampler.min_magnitude * basis / self.scale
        x = np.tile(start, (len(basis), 1))
        up, down = (self.rollout.evaluate_source(x, side * basis)["control"] for side in (1, -1))
        hessian = -self.sign * finite_or_zero(up - down) @ basis.T
        eigenvalues = np.linalg.eigvalsh(hessian + hessian.T)
        return bool(eigenvalues[0] >= -1e-3 * eigenvalues[-1])
