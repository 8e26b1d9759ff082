"""Interrupt work that reaches the wall-clock limit of `max_seconds`."""

import time
from collections.abc import Callable

from highdim_tf._simulation.cost import Cost

# A solve is not interrupted before this much work: until then its time goes to tracing.
MIN_INTERRUPTED_WORK = 0.4


class DeadlineExceededError(Exception):
    """Interrupts work that has no result yet when its time limit is reached."""


class DeadlineCost(Cost):
    """A work counter that enforces the limit, and that every kernel call polls."""

    def __init__(
        self,
        cost: Cost,
        deadline: float,
        min_work: float = 0.0,
        has_result: Callable[[], bool] = lambda: False,
    ) -> None:
        """Raise `DeadlineExceededError` after `deadline` and `min_work`, unless `has_result()`."""
        vars(self).update(vars(cost))
        self.deadline, self.min_work = deadline, min_work
        self.has_result = has_result
        # Unlike `total`, this omits work that a checkpoint restored.
        self.executed_work = 0.0

    def add(self, seconds: float = 0, **counts: float) -> None:
        previous_total = self.total
        super().add(seconds, **counts)
        self.executed_work += self.total - previous_total
        is_expired = self.executed_work > self.min_work and time.monotonic() > self.deadline
        if is_expired and not self.has_result():
            raise DeadlineExceededError
