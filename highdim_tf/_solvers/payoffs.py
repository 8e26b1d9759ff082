"""Adaptive refinement of the model-free estimator, which averages discounted payoffs."""

import math
from dataclasses import replace

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.stats import SolveStats
from highdim_tf._equation.displacements import compute_relative_root_variance
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.grid import make_grid
from highdim_tf._estimation.model_free import ModelFreeEstimator
from highdim_tf._estimation.payoff_pilot import run_payoff_pilot
from highdim_tf._estimation.richardson import Richardson
from highdim_tf._pilot.nested import check_nested_solutions
from highdim_tf._pilot.rare_events import RareEvents
from highdim_tf._pilot.time_scan import TimeScan
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.quasi_random import supports_sobol
from highdim_tf._solvers.controller import Approximation
from highdim_tf._solvers.controller_settings import SETTINGS
from highdim_tf._solvers.discretisation import make_time_grid
from highdim_tf._solvers.estimators import add_rounding_remedy, create_deferred_stages
from highdim_tf._solvers.forecast import Forecast, select_best_estimate
from highdim_tf._solvers.network_solver import NetworkSolver
from highdim_tf._solvers.solver import Outcome, describe_shortfall, search_rare_events

# If steps between dates are exact, the searches use the dates alone once there are more than this.
FEW_DATES = 8
# A square-root process whose relative variance over the span exceeds the first number is mostly
# near zero. Errors of several orders can then cancel across three levels, on fewer steps than the
# second.
LONG_ROOT_VARIANCE, MIN_ROOT_STEPS = 40, 128


def choose_initial_halvings(equation: Equation, model_halvings: int) -> int:
    """Return the halvings of the first model-free grid, given those of a fitted model."""
    # Each substep becomes a step, unless the rate profile has already shortened the steps as much.
    coarsest = make_grid(equation, equation.horizon / 2)
    rate_factor = len(equation.rate_profile.refine_grid(coarsest)) // (4 * len(coarsest))
    halvings = model_halvings + int(math.log2(max(equation.substeps / max(rate_factor, 1), 1)))
    if compute_relative_root_variance(equation) > LONG_ROOT_VARIANCE:
        while _count_finest_steps(equation, halvings) < MIN_ROOT_STEPS and supports_sobol(
            equation, _count_finest_steps(equation, halvings + 1)
        ):
            halvings += 1
    return halvings


def _make_levels(equation: Equation, halvings: int) -> Richardson:
    return Richardson.for_payoffs(equation, make_time_grid(equation, None, halvings))


def _count_finest_steps(equation: Equation, halvings: int) -> int:
    return len(_make_levels(equation, halvings).levels[0].nodes) - 1


class PayoffApproximation(Approximation):
    """Holds the model-free estimates on the latest two grids."""

    def __init__(
        self,
        job: Job,
        solver: NetworkSolver,
        scan: TimeScan,
        halvings: int = 0,
        rare_events: RareEvents | None = None,
    ) -> None:
        """Run the first estimate. Raise `DivergenceError` if model-free paths do not apply.

        `halvings` are those of a fitted model, if there is one.
        """
        self.job, self.solver, self.scan = job, solver, scan
        self.equation = equation = job.engine.equation
        self.halvings = choose_initial_halvings(equation, halvings)
        if not self._supports_sobol(0):
            raise DivergenceError("Sobol points have too few dimensions for these steps.")
        coarsest = _make_levels(equation, self.halvings).levels[-1]
        has_many_dates = equation.has_exact_payoffs and len(coarsest.nodes) > FEW_DATES
        search_nodes = coarsest.nodes if has_many_dates else make_time_grid(equation, None, 0)
        check_nested_solutions(job.engine, search_nodes, job.create_rng("nested"))
        self.pilot = run_payoff_pilot(
            job, coarsest, rare_events or search_rare_events(job, search_nodes)
        )
        self.grids: list[Forecast] = []
        self._add_grid(0)

    @property
    def best(self) -> Forecast:
        latest = self.grids[-1]
        return select_best_estimate(self.grids, latest, latest.target_error, self.job.work_left)

    @property
    def meets_target(self) -> bool:
        last = self.grids[-1]
        return bool(last.estimator.error_parts.total <= last.target_error)

    def refine(self) -> bool:
        estimate = self.grids[-1].summarize()
        errors, target_error = estimate.significant_errors, estimate.target_error
        needs_steps = errors.time_step > errors.fit and estimate.needs_bias_reduction(target_error)
        if not needs_steps or estimate.is_bias_uncertain:
            return False
        max_work = SETTINGS.refinement_work_fraction * self.job.work_left
        for count in range(estimate.choose_halving_count(target_error), 0, -1):
            if estimate.setup_work * 2**count < max_work and self._supports_sobol(count):
                reason = f"the bias {errors.bias:.2g} is large for the target {target_error:.2g}"
                self.job.record_decision("refinement", f"model-free steps / {2**count}", reason)
                self._add_grid(count)
                return True
        return False

    def sample(self) -> bool:
        return self.grids[-1].sample(self.grids[-1].target_error)

    def build_outcome(self) -> Outcome:
        """Return the best estimate, without a model."""
        estimator = self.best.estimator
        message = describe_shortfall(
            self.job,
            estimator.error_parts,
            estimator.magnitude,
            estimator.pilot_stats,
            add_rounding_remedy(estimator, {}),
        )
        completion = create_deferred_stages(estimator, self.solver)
        stats = SolveStats(
            "none", "model_free", len(estimator.main_level.nodes) - 1, estimator.path_count
        )
        return Outcome(
            estimator.value,
            estimator.error_parts,
            message,
            None,
            None,
            completion,
            estimator.evidence,
            stats,
        )

    def _supports_sobol(self, times: int) -> bool:
        """Whether Sobol points have enough dimensions after `times` more halvings."""
        return supports_sobol(
            self.equation, _count_finest_steps(self.equation, self.halvings + times)
        )

    def _add_grid(self, times: int) -> None:
        """Start an estimate after `times` more halvings, plus any that the coefficients need."""
        job, start_work, unresolved_fraction = self.job, self.job.engine.work, 0.0
        self.halvings += times
        if (levels := _make_levels(self.equation, self.halvings)).has_three_levels:
            extra_halvings, unresolved_fraction = self.scan.count_halvings(
                levels.levels[0].nodes, self._supports_sobol
            )
            self.halvings += extra_halvings
        levels = replace(_make_levels(self.equation, self.halvings), unresolved=unresolved_fraction)
        estimator = ModelFreeEstimator(job, self.pilot, levels, f"payoffs{self.halvings}")
        estimator.sample(0)
        self.grids = [*self.grids[-1:], Forecast(estimator, job.engine.work - start_work)]
