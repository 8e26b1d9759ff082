"""The interface through which the controller fits a model of u."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from highdim_tf._core.stats import ModelKind
from highdim_tf._core.types import Array
from highdim_tf._equation.equation import Equation
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.guided_pilot import GuidedPilot
from highdim_tf._pilot.pilot_paths import Drift
from highdim_tf._pilot.pilot_run import MAX_COVERED_DIM, PilotRun
from highdim_tf._pilot.policy_pilot import PolicyPilot
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.discretisation import (
    DEFAULT_DRAWS,
    MAX_PATH_BYTES,
    TARGET_PATH_BYTES,
    Discretisation,
    estimate_path_bytes,
    make_time_grid,
)
from highdim_tf._solvers.solver import Solver

MIN_PATHS = 256
# The draws of y for log u in few dimensions, where a lattice converges fast, or for a non-local
# drift, whose noise would move paths out of the training region.
LOG_DRAWS = 13


@dataclass(frozen=True, eq=False, repr=False)
class NetworkSolver(Solver):
    """A solver that fits a model. `AdaptiveSolver` adds the shared estimator and refinement."""

    @abstractmethod
    def fit(
        self,
        job: Job,
        nodes: Array,
        discretisation: Discretisation,
        previous: ValueFunction | None,
        label: str,
    ) -> ValueFunction:
        """Return a model of u on the time grid `nodes`.

        `previous` is an earlier fit whose gradient the training paths may follow. `label` names
        the fit's random streams and checkpoints.
        """

    def get_fixed_remedies(self) -> dict[str, str]:
        """Return the remedy for each error component that the user's settings pin."""
        return {}

    def check(self, equation: Equation, dt: float | None) -> None:
        step_count = len(make_time_grid(equation, dt, 0)) - 1
        if (
            byte_count := self.min_paths * estimate_path_bytes(equation, step_count)
        ) > MAX_PATH_BYTES:
            raise ValueError(
                f"{step_count:,} time steps of {self.min_paths:,} paths in {equation.dim:,} "
                f"dimensions would need {byte_count / 1e9:,.1f} GB; the limit is "
                f"{MAX_PATH_BYTES / 1e9:g} GB. Raise dt, or lower batch_size or the dimension."
            )

    @abstractmethod
    def get_model_kind(self, model: ValueFunction) -> ModelKind:
        """Return the `SolveStats.model` of a `model` that `fit` returned."""

    @property
    def may_train(self) -> bool:
        """Whether `fit` can train the space-time network."""
        return False

    @property
    def may_refit(self) -> bool:
        """Whether evaluations may use a deferred refit of the default model."""
        return False

    @property
    def scheme_order(self) -> int:
        return 2

    def get_initial_draws(self, equation: Equation) -> int:
        """Return the draws of y per point in the first round."""
        is_small = bool(equation.source.terms) and equation.state_dim <= MAX_COVERED_DIM
        needs_more = equation.is_logarithm and (is_small or equation.source.has_nonlocal_drift)
        return LOG_DRAWS if needs_more else DEFAULT_DRAWS

    @property
    def min_paths(self) -> int:
        return MIN_PATHS

    def count_paths(self, equation: Equation, steps: int, size: int) -> int:
        """Return the number of training paths for a fit of `size` on `steps` time steps."""
        # At a point the estimator corrects a noisy fit; over a region nothing does.
        growth = 2.5 if equation.is_region else 1.6
        requested = int(np.clip(2**19 // equation.state_dim, 512, 2048) * growth**size)
        return max(
            min(requested, int(TARGET_PATH_BYTES / estimate_path_bytes(equation, steps))),
            self.min_paths,
        )

    def _run_pilot(
        self,
        job: Job,
        nodes: Array,
        discretisation: Discretisation,
        previous: ValueFunction | None,
        label: str,
    ) -> PilotRun:
        """Run pilot paths that follow the trajectories or policy of `discretisation`, if any."""
        path_count = self.count_paths(job.engine.equation, len(nodes), discretisation.size)
        if trajectories := discretisation.trajectories:
            return GuidedPilot(
                job.engine, nodes, path_count, job.create_rng(label), previous, trajectories
            )
        if policy := discretisation.policy:
            return PolicyPilot(
                job.engine, nodes, path_count, job.create_rng(label), previous, policy
            )
        explore_drift = self.bind_explore_drift(job)
        return PilotRun(
            job.engine, nodes, path_count, job.create_rng(label), previous, explore_drift
        )

    def bind_explore_drift(self, job: Job) -> Drift | None:
        """Return the user's `explore_drift` as a function of path time and states, if given."""
        return None
