"""Compare a model's paths with the branches that the search found, and bound what it misses."""

from dataclasses import dataclass

import numpy as np

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.types import Array, Arrays
from highdim_tf._equation.logarithm import LogEquation
from highdim_tf._estimation.closed_loop import ClosedLoop
from highdim_tf._pilot.branch_search import has_branches, raise_if_unbounded, search_branches
from highdim_tf._pilot.pilot_paths import Drift
from highdim_tf._pilot.rollout import Rollout
from highdim_tf._pilot.trajectories import ControlTrajectories
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.controller import Candidate, select_candidate
from highdim_tf._solvers.planner import Attempt

# The fraction of the budget after which the search stops iterating.
SEARCH_FRACTION = 0.05
# The soft minimum is exact for a quadratic control cost. Bounds on the control widen it.
SAFETY_FACTOR = 1.5
# A branch gets its own fit if its weight in u may exceed this, up to so many fits.
MIN_WEIGHT, MAX_FITS = 0.01, 2
# The model covers a branch that half of its expected paths take, or this fraction of all paths.
# The second fraction applies once a fit has been initialised on that branch.
COVERED_FRACTION, REFITTED_FRACTION = 0.25, 0.03
# The numbers in each step of the model's paths, and the limits of their count per start.
PATH_ELEMENTS, MIN_PATHS, MAX_PATHS = 2**16, 128, 1024
# With the work left for so many attempts, the errors that they can reduce get this weight.
REFINEMENT_COST, REDUCIBLE_WEIGHT = 3, 0.1
# The time left to g shrinks by this factor from breakpoint to breakpoint, while its product with
# the rate of the control exceeds the second number.
GRADING, MIN_STIFFNESS, MAX_BREAKPOINTS = 0.3, 0.8, 5
# The standard errors by which a cost with noise must differ, and the gap, in temperatures, below
# which two optima are tied. A fit that starts on one of two tied optima gains nothing.
NOISE_ERRORS, TIED_GAP = 3, 0.2
# Below this product of the span and the rate of the control, uniform steps suffice.
MIN_GRADED_STIFFNESS = 8
UNFITTED_BRANCH = "another local optimum may be cheaper and has no fit; raise max_seconds"
TIED_BRANCHES = (
    "several local optima cost nearly the same, and the policy does not switch between them as "
    "the noise requires; loosen rtol"
)
SHOCK = (
    "characteristics with different values cross near x0, and the model does not resolve that "
    "shock; loosen rtol, or raise sigma"
)


@dataclass
class Coverage:
    """How one attempt's model covers the branches. The arrays have one entry per start."""

    # The row of the branch that most paths take, and the model's value.
    rows: Array
    values: Array
    # The bound on what the other branches change; see `Branches._combine_errors`.
    error: float
    remedy: str
    # The rows on which to initialise another fit, if that is worth trying.
    next_rows: Array | None


def find_branches(job: Job, explore_drift: Drift | None) -> Branches | None:
    """Return None if there is only one branch. Raise `DivergenceError` for an unbounded one."""
    equation = job.engine.equation
    if not has_branches(equation):
        return None
    if isinstance(equation, LogEquation) and has_branches(equation.original):
        # The search cannot tell the shocks of u from the equation for log u.
        original = find_branches(job.with_equation(equation.original), explore_drift)
        if original and not original.sign:
            raise DivergenceError(f"The equation for log u cannot be used: {SHOCK}.")
    rng, max_work = job.create_rng("branches"), SEARCH_FRACTION * job.budget

    def search() -> Arrays:
        return search_branches(job.engine, rng, explore_drift, max_work)

    table = job.run_checkpointed("branches", search)
    raise_if_unbounded(equation, table)
    choice = f"{len(table['start_index'])} branches" if table else "a single branch"
    job.record_decision("branches", choice, "result of the search over control trajectories")
    return Branches(job, table) if table else None


class Branches:
    def __init__(self, job: Job, table: Arrays) -> None:
        self.job, self.table, self.sign = job, table, float(table["sign"])
        indices = table["start_index"]
        self.rows_by_start = [np.flatnonzero(indices == i) for i in range(len(table["starts"]))]
        # For each branch: whether a fit on it has started, has ended, and has given an answer.
        self.is_tried, self.is_completed, self.is_fitted = np.zeros((3, len(indices)), bool)
        # The least cost that fits on each branch allow; NaN until a model has taken it.
        self.fitted_costs = np.full(len(indices), np.nan)
        self.fit_count = 0

    def start_fit(self, rows: Array) -> ControlTrajectories:
        """Return the trajectories of `rows`, and count them as tried."""
        self.is_tried[rows], self.fit_count = True, self.fit_count + 1
        return self._build_trajectories(rows)

    def compute_breakpoints(self) -> Array:
        """Return times that shorten the steps toward g, where a narrow optimum is stiff."""
        trajectories = self._build_trajectories(np.array([rows[0] for rows in self.rows_by_start]))
        horizon = self.job.engine.equation.horizon
        stiffness = horizon * trajectories.stiffness
        fractions = GRADING ** np.arange(1, MAX_BREAKPOINTS + 1)
        is_needed = (fractions * stiffness > MIN_STIFFNESS) & (stiffness > MIN_GRADED_STIFFNESS)
        return np.asarray(horizon * (1 - fractions[is_needed]))

    def _build_trajectories(self, rows: Array) -> ControlTrajectories:
        rollout = Rollout(self.job.engine, self.table["nodes"])
        return ControlTrajectories.from_table(rollout, self.table, rows)

    def measure_coverage(self, attempt: Attempt) -> Coverage:
        estimator, table = attempt.estimator, self.table
        paths = self.job.run_checkpointed(
            f"{estimator.label}-branches", self._classify_paths, attempt
        )
        rows, values = paths["rows"], paths["values"]
        equation = self.job.engine.equation
        if not equation.is_region:
            values = np.r_[estimator.value, values[1:]]
        if self.sign:
            error = estimator.error_parts.total - estimator.branch_error
            min_costs = -np.inf if equation.coupling else table["costs"][rows]
            self.fitted_costs[rows] = np.maximum(self.sign * values - error, min_costs)
        errors, next_rows = np.zeros(len(rows)), rows.copy()
        for index, branch_rows in enumerate(self.rows_by_start):
            fractions = paths["fractions"][branch_rows]
            bound = self._bound_optima if self.sign else self._bound_characteristics
            losses, weights = bound(rows[index], branch_rows, values[index], fractions)
            errors[index] = losses.max() if self.sign else losses.sum()
            if self.sign:
                errors[index] = max(errors[index], self._bound_neighbours(branch_rows, paths))
            # The table is sorted, so the first eligible branch is the most promising one.
            if self.sign:
                is_eligible = (weights > MIN_WEIGHT) & (np.abs(weights - 0.5) > TIED_GAP / 4)
                is_eligible &= np.isnan(self.fitted_costs[branch_rows])
            else:
                is_eligible = weights > table["weights"][rows[index]]
            eligible = branch_rows[is_eligible & (losses > 0) & ~self.is_tried[branch_rows]]
            next_rows[index] = eligible[0] if len(eligible) else rows[index]
        has_candidate = bool((next_rows != rows).any())
        is_interrupted = bool((self.is_tried & ~self.is_completed).any())
        remedy = (
            UNFITTED_BRANCH
            if is_interrupted or (has_candidate and not self.fit_count)
            else TIED_BRANCHES
        )
        return Coverage(
            rows,
            values,
            self._combine_errors(errors, values),
            remedy if self.sign else SHOCK,
            next_rows if has_candidate and self.fit_count < MAX_FITS else None,
        )

    def _combine_errors(self, errors: Array, values: Array) -> float:
        """Return the RMS of `errors` over the own starts, plus those of the other components.

        Each of those counts as an absolute or as a relative error, whichever is larger.
        """
        labels = self.table["starts"][:, -1] * bool(self.job.engine.equation.coupling)
        is_own = labels == labels[0]
        magnitudes = np.maximum(np.abs(values), errors + 1e-300)[~is_own]
        factors = np.maximum(np.abs(values[is_own]).mean() / magnitudes, 1)
        return float(np.sqrt(np.mean(errors[is_own] ** 2)) + errors[~is_own] @ factors)

    def select_attempt(self, *pairs: tuple[Attempt, Coverage]) -> Attempt:
        """Return the better of two attempts. A value is a policy's cost, so the lower one wins."""
        (first, first_coverage), (second, second_coverage) = pairs
        errors = [
            each.estimator.error_parts.total - each.estimator.branch_error
            for each in (first, second)
        ]
        difference = self.sign * np.mean(first_coverage.values - second_coverage.values)
        if abs(difference) > sum(errors):
            metric = "mean cost"
            scores = [self.sign * float(np.mean(coverage.values)) for _, coverage in pairs]
        else:
            # Further refinement can remove the other errors, but not that of the branches.
            weight = 1 if self.job.work_left < REFINEMENT_COST * first.cost else REDUCIBLE_WEIGHT
            metric, coverages = "weighted error", (first_coverage, second_coverage)
            scores = [weight * e + each.error for e, each in zip(errors, coverages, strict=True)]
        return select_candidate(
            self.job,
            "branches",
            metric,
            Candidate(first, "the new branch", scores[0]),
            Candidate(second, "the current branch", scores[1]),
        )

    def _classify_paths(self, attempt: Attempt) -> Arrays:
        """Simulate the model's paths, and return the `rows` and `values` of a `Coverage`.

        For each branch, `fractions` has the paths that are nearer to it than to the model's own
        branch, and `neighbour_fractions` those that are nearer to it than to the first one.
        """
        table, estimator = self.table, attempt.estimator
        engine, starts, nodes = estimator.engine, table["starts"], table["nodes"]
        path_count = int(np.clip(PATH_ELEMENTS // starts.size, MIN_PATHS, MAX_PATHS))
        rng = self.job.create_rng(estimator.label, "branches")
        simulation = ClosedLoop(engine, estimator.model, nodes, rng, len(nodes) - 1)
        with np.errstate(all="ignore"):
            paths = simulation.run(np.repeat(starts, path_count, 0))
        points = self._embed_states(paths["x"]).reshape(len(starts), path_count, len(nodes), -1)
        model_rows, fractions = [], []
        for start_points, rows in zip(points, self.rows_by_start, strict=True):
            centres = self._embed_states(table["states"][rows])
            start_points, centres = start_points - centres[0], centres - centres[0]
            # `[path, row, node]`: squared distances, up to a term that all rows share.
            products = np.einsum("pnw,rnw->prn", start_points, centres, optimize=True)
            distances = np.square(centres).sum(2) - 2 * products
            model_index = int(np.bincount(distances.sum(2).argmin(1)).argmax())
            model_rows.append(rows[model_index])
            fractions.append([_compute_fractions(distances, centres, k) for k in (model_index, 0)])
        return engine.replicas.broadcast(
            dict(zip(("fractions", "neighbour_fractions"), np.hstack(fractions), strict=True))
            | {
                "rows": np.array(model_rows),
                "values": paths["u"][::path_count, 0].astype(np.float64),
            }
        )

    def _embed_states(self, states: Array) -> Array:
        """Return `states` in units of the noise, with each periodic coordinate on a circle."""
        scale, periodic = self.table["scale"], self.job.engine.equation.periodic
        states = np.nan_to_num(states / scale)
        if not periodic:
            return states
        radii = (periodic.period / scale)[is_periodic := periodic.period > 0] / (2 * np.pi)
        phases = states[..., is_periodic] / radii
        parts = states[..., ~is_periodic], radii * np.cos(phases), radii * np.sin(phases)
        return np.concatenate(parts, -1)

    def _bound_optima(
        self, own: int, rows: Array, value: float, fractions: Array
    ) -> tuple[Array, Array]:
        """Return what each optimum in `rows` could gain over the row `own`, and its weight in u."""
        table = self.table
        with np.errstate(invalid="ignore"):
            differences = table["noisy_costs"][rows] - table["noisy_costs"][own]
            margins = NOISE_ERRORS * differences.std(1) / np.sqrt(differences.shape[1])
        noisy_gaps, gaps = differences.mean(1) + margins, table["costs"][rows] - table["costs"][own]
        # Noise favours a wide optimum. If a fit that started on an optimum left it, noise may
        # have removed it, so only its cost with noise counts.
        noisy_gaps = np.where(np.isfinite(noisy_gaps), noisy_gaps, gaps)
        gaps = np.minimum(gaps, noisy_gaps)
        equation = self.job.engine.equation
        if equation.coupling:
            # Rollouts only approximate the other components, by as much as they miss `value`.
            gaps = gaps - abs(table["noisy_costs"][own].mean() - self.sign * value) * (rows != own)
        if not (equation.jump_process or equation.source.nonlocal_count):
            # Rollouts then include every term, so their costs compare with the model's value.
            open_loop_gaps = table["noisy_costs"][rows].mean(1) - self.sign * value
            noisy_gaps = np.maximum(noisy_gaps, open_loop_gaps)
        gaps = np.where(self.is_fitted[rows] & (noisy_gaps > 0), noisy_gaps, gaps)
        fitted_gaps = self.fitted_costs[rows] - self.sign * value
        gaps = np.where(np.isnan(fitted_gaps), gaps, fitted_gaps)
        temperatures = np.where(
            rows == rows[0], table["temperatures"][own], table["temperatures"][rows]
        )
        losses, weights = _compute_soft_minimum(gaps, temperatures)
        return losses * self._compute_deficit(rows, fractions, weights), weights

    def _bound_neighbours(self, rows: Array, paths: Arrays) -> float:
        """Return the summed losses of near ties in separate coordinates, which are additive."""
        table, neighbours = self.table, rows[self.table["is_neighbour"][rows]]
        gaps = table["costs"][neighbours] - table["costs"][rows[0]]
        losses, weights = _compute_soft_minimum(gaps, table["temperatures"][neighbours])
        fractions = paths["neighbour_fractions"][neighbours]
        fractions = np.where(neighbours == rows[0], 0.5, np.minimum(fractions, 1 - fractions))
        return float(losses @ np.clip(1 - fractions / (weights + 1e-300), 0, 1))

    def _bound_characteristics(
        self, own: int, rows: Array, value: float, fractions: Array
    ) -> tuple[Array, Array]:
        """Return the losses and weights of characteristics, which enter u by their weights."""
        weights = self.table["weights"][rows]
        losses = np.minimum(2 * SAFETY_FACTOR * weights, SAFETY_FACTOR) * np.abs(
            self.table["values"][rows] - value
        )
        return losses * self._compute_deficit(rows, fractions, weights), weights

    def _compute_deficit(self, rows: Array, fractions: Array, weights: Array) -> Array:
        """Return 1 for a branch that no path takes, down to 0 for one that the model covers."""
        covered_fraction = np.where(
            self.is_fitted[rows] & bool(self.sign), REFITTED_FRACTION, COVERED_FRACTION
        )
        return np.asarray(
            np.clip(1 - fractions / (np.minimum(weights / 2, covered_fraction) + 1e-300), 0, 1)
        )


def _compute_fractions(distances: Array, centres: Array, reference: int) -> Array:
    """Return the fraction of the paths that are nearer to each branch than to `reference`.

    Where noise moves paths between branches, few follow one throughout. They still cover it if
    enough are nearer at every node at which the two branches are apart.
    """
    excess = distances - distances[:, [reference]]
    separations = np.linalg.norm(centres - centres[reference], axis=2)
    is_apart = separations >= separations.max(1, keepdims=True) / 2
    by_node = np.where(is_apart, np.mean(excess <= 0, 0), 1).min(1)
    return np.asarray(np.maximum(np.mean(excess.sum(2) <= 0, 0), by_node))


def _compute_soft_minimum(gaps: Array, temperatures: Array) -> tuple[Array, Array]:
    """Return what a branch that costs `gaps` more takes off u, and its weight in u."""
    gaps = np.nan_to_num(gaps)
    temperatures = np.maximum(temperatures, 1e-9 * np.abs(gaps) + 1e-300)
    losses = SAFETY_FACTOR * temperatures * np.logaddexp(0, -gaps / temperatures)
    return losses, np.exp(-np.logaddexp(0, gaps / temperatures))
