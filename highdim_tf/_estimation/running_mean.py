"""Accumulate the mean and standard error of independent samples or groups of samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from highdim_tf._core.types import Array


@dataclass
class RunningMean:
    """Running moments of `groups` independent means, each weighted by its sample count."""

    groups: int = 0
    work: float = 0.0
    # The sample count, and the sums of the deviations from `shift` and of their squares.
    sums: tuple[Any, Any, Any] = (0, 0.0, 0.0)
    # A value near the mean, which prevents cancellation in the variance.
    shift: Any = 0.0

    def add(self, means: list[Array], repeats: int, work: float) -> None:
        """Add `means[output][group, ...]`, each over `repeats` samples."""
        if not self.groups:
            self.shift = np.stack([output.mean(0, dtype=np.float64) for output in means])
        deviations = map(np.subtract, means, self.shift, strict=True)
        sums = np.stack([(each.sum(0), np.square(each).sum(0)) for each in deviations], 1)
        self._accumulate(len(means[0]), repeats * len(means[0]), *(repeats * sums))
        self.work += work

    def add_sums(self, sums: Array) -> None:
        """Add single samples, given as their count, sum and sum of squares."""
        self._accumulate(int(sums[0]), *sums.tolist())

    def _accumulate(self, group_count: int, *sums: Any) -> None:
        count, total, squares = (old + new for old, new in zip(self.sums, sums, strict=True))
        self.groups, self.sums = self.groups + group_count, (count, total, squares)

    @property
    def paths(self) -> int:
        return int(self.sums[0])

    @property
    def mean(self) -> Any:
        return self.shift + self.sums[1] / self.sums[0]

    @property
    def square(self) -> Any:
        """The mean square of the deviations from `shift`."""
        return self.sums[2] / self.sums[0]

    @property
    def standard_error(self) -> Any:
        """The standard error of `mean`."""
        offset = self.sums[1] / self.sums[0]
        return np.sqrt(np.maximum(self.square - offset * offset, 0) / (self.groups - 1))

    @property
    def student_error(self) -> Any:
        """`standard_error`, times the ratio of Student's 97.5% quantile to the normal one."""
        return self.standard_error * (
            special.stdtrit(self.groups - 1, 0.975) / special.ndtri(0.975)
        )
