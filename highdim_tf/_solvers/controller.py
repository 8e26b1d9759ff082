"""The adaptive loop that drives every solver, and the choice between alternative results."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import NamedTuple

from highdim_tf._core.stats import Topic
from highdim_tf._runtime.job import Job, OutOfTimeError
from highdim_tf._solvers.solver import Outcome


class Approximation(ABC):
    """An answer with an error bound, which refinement and sampling can improve."""

    @property
    @abstractmethod
    def meets_target(self) -> bool: ...

    @abstractmethod
    def refine(self) -> bool:
        """Refine if the bias requires it or it saves work. Return whether anything changed."""

    @abstractmethod
    def sample(self) -> bool:
        """Take more paths if they would help. Return whether anything changed."""

    @abstractmethod
    def build_outcome(self) -> Outcome: ...


def run_adaptively(job: Job, approximation: Approximation) -> Outcome:
    """Improve `approximation` within the job's budget, and return its outcome."""
    improve_approximation(job, approximation)
    return approximation.build_outcome()


def improve_approximation(
    job: Job, approximation: Approximation, max_work: float = math.inf
) -> None:
    """Refine and sample until the target is met, nothing helps, or the budget is spent.

    It also stops once the job's total work exceeds `max_work`.
    """
    # A refinement that exceeds the budget is aborted, which leaves the previous answer.
    with suppress(OutOfTimeError):
        while not (approximation.meets_target or job.work_left <= 0 or job.is_out_of_time):
            if job.engine.work > max_work or not (approximation.refine() or approximation.sample()):
                break


class Candidate[T](NamedTuple):
    """One of several results that were tried. A lower `score` is better."""

    result: T
    name: str
    score: float


def select_candidate[T](job: Job, topic: Topic, metric: str, *candidates: Candidate[T]) -> T:
    """Return the result with the lowest score, or the first of a tie, and record the decision.

    `metric` names the quantity that the scores measure.
    """
    best = min(candidates, key=lambda each: each.score)
    scores = ", ".join(f"{each.score:.2g} for {each.name}" for each in candidates)
    job.record_decision(topic, best.name, f"{metric}: {scores}")
    return best.result
