"""The admissible set of a stochastic control problem."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from highdim_tf._core import checks
from highdim_tf._core.settings import Settings


@dataclass(frozen=True, eq=False, repr=False)
class Control(Settings):
    """A control between `low` and `high`, which `mu`, `sigma` and `f` name as `control`.

    It has shape `[..., k]`, and the right-hand side becomes its minimum over it, or its maximum.

    Args:
        low: `[k]`, or a number for every entry. It may be infinite.
        high: Likewise. If both bounds are numbers, k is 1.
        maximize: Whether f and g are rewards rather than costs.
    """

    low: Any
    high: Any
    maximize: bool = False

    def __post_init__(self) -> None:
        low, high = checks.check_interval("Control", (self.low, self.high), allow_infinite=True)
        self._set("low", low)
        self._set("high", high)
        self._set("maximize", checks.check_bool("Control maximize", self.maximize))

    @property
    def size(self) -> int:
        """The number k of entries."""
        return int(max(np.size(self.low), np.size(self.high)))
