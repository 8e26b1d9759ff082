"""The context of one solve: tolerance, random numbers, budget, checkpoints and progress."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.stats import Decision, Topic
from highdim_tf._core.traced import compute_digest
from highdim_tf._core.types import Arrays
from highdim_tf._equation.equation import Equation
from highdim_tf._runtime.checkpoints import Checkpoints
from highdim_tf._runtime.monitor import Monitor
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.noise import PathProposal
from highdim_tf._solution.solution import PIDESolution

# The work budget without max_seconds, in seconds on two reference cores.
DEFAULT_WORK = 50.0
# Above this state dimension the budget grows with the dimension's square root.
REFERENCE_DIM = 2000
# Work is planned from forecasts. It is abandoned once it exceeds the budget by this factor.
MAX_OVERRUN = 1.15


class OutOfTimeError(Exception):
    """Aborts a refinement that exceeds the budget, so that the previous answer is returned."""


@dataclass
class Job:
    engine: Engine
    monitor: Monitor
    checkpoints: Checkpoints
    seed: int
    dt: float | None
    rtol: float
    atol: float
    start_time: float
    max_seconds: float | None
    has_answer: bool = False
    # The solution from which a warm start continues.
    initial: PIDESolution | None = None
    # The measured seconds per unit of work, where max_seconds is short enough for it to matter.
    slowdown: float = 1.0
    # Copies of the job share both lists. The first has the messages of computations that diverged.
    divergences: list[str] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)

    def record_decision(self, topic: Topic, choice: str, reason: str) -> None:
        """Append to `solution.stats.decisions`, unless the same decision is already the last one.

        Call it outside the `compute` of `run_checkpointed`, which a resumed solve skips.
        """
        if (decision := Decision(topic, choice, reason)) not in self.decisions[-1:]:
            self.decisions.append(decision)

    def with_sampling(self, draws: int, path_proposal: PathProposal | None) -> Job:
        """Return a copy whose engine takes `draws` draws of y, and paths from `path_proposal`."""
        job = copy.copy(self)
        job.engine = self.engine.with_sampling(draws, path_proposal)
        return job

    def with_equation(self, equation: Equation) -> Job:
        """Return a copy for `equation` that shares the devices and the work budget."""
        job = copy.copy(self)
        job.engine = Engine(equation, self.engine.replicas.strategy)
        job.engine.cost = self.engine.cost
        return job

    def create_rng(self, *labels: object) -> np.random.Generator:
        """Return a random generator that depends only on the seed, the worker and `labels`."""
        return np.random.default_rng(
            int(compute_digest(self.seed, self.engine.replicas.worker_index, *labels), 16)
        )

    def get_tolerance(self, magnitude: float) -> float:
        return self.atol + self.rtol * magnitude

    def get_target_error(self, magnitude: float, error: float, g_magnitude: float) -> float:
        """Return the target error for an answer of magnitude `magnitude` and error bound `error`.

        This is the tolerance. If the answer may be zero and atol is 0, rtol refers to at least a
        tenth of `g_magnitude`, so that the target is attainable.
        """
        return self.get_tolerance(
            max(magnitude, 0.1 * g_magnitude)
            if magnitude < 2 * error and not self.atol
            else magnitude
        )

    @property
    def budget(self) -> float:
        """The total work that the solve may do."""
        if self.max_seconds:
            return self.max_seconds / self.slowdown
        state_dim = self.engine.equation.state_dim
        return DEFAULT_WORK * max(state_dim / REFERENCE_DIM, 1) ** 0.5

    @property
    def work_left(self) -> float:
        """The work left to plan. With max_seconds, only `is_out_of_time` ends the solve."""
        remaining_work = self.budget - self.engine.work
        return max(remaining_work, 0.1 * self.budget) if self.max_seconds else remaining_work

    @property
    def spent_fraction(self) -> float:
        """The fraction of the budget, or of max_seconds, that is spent. A collective call."""
        fraction = self.engine.work / self.budget
        if self.max_seconds:
            fraction = (time.monotonic() - self.start_time) / self.max_seconds
        return float(self.engine.replicas.average_workers(fraction))

    @property
    def is_out_of_time(self) -> bool:
        """Whether any worker is over budget or was stopped by a callback. A collective call."""
        if self.max_seconds:
            is_over_budget = time.monotonic() - self.start_time > self.max_seconds
        else:
            is_over_budget = self.engine.work > MAX_OVERRUN * self.budget
        return bool(
            self.engine.replicas.sum_workers(is_over_budget or self.monitor.is_stop_requested)
        )

    def check_deadline(self) -> None:
        """Raise `OutOfTimeError` if the budget is exceeded and an earlier answer exists."""
        if self.has_answer and self.is_out_of_time:
            raise OutOfTimeError

    def run_checkpointed(
        self, label: str, compute: Callable[..., Arrays], *arguments: Any
    ) -> Arrays:
        """Return `compute(*arguments)`, or its checkpoint from a run with the same history."""
        engine = self.engine

        def compute_entry() -> Arrays:
            # Decisions depend on the work done, so the workers must agree on it.
            return compute(*arguments) | {"work": engine.replicas.average_workers(engine.work)}

        try:
            result = self.checkpoints.load_or_compute(label, compute_entry, arguments)
        except DivergenceError as error:
            self.divergences.append(str(error))
            raise
        engine.cost.set_total(float(result.pop("work")))
        return result
