"""The fastest time scale of an equation at each path time, and the grids that resolve it."""

from dataclasses import dataclass, field, replace

import numpy as np

from highdim_tf._core.types import Array

# The finest level resolves a rate if step * rate is at most this. The coarsest level, with four
# times the step, then stays below the stability limit of Heun's rule, which is 2.
MAX_STEP_TIMES_RATE = 0.35
# The shortest step that a rate may require, as a fraction of the horizon.
MIN_STEP_FRACTION = 2.0**-16
# Finest steps in one interval of the coarsest level.
STEPS_PER_INTERVAL = 4
# Rates add at most about this many intervals to the coarsest level.
MAX_INTERVAL_COUNT = 512


@dataclass(frozen=True)
class RateProfile:
    """Piecewise constant inverse time scales: `rates[k]` holds up to the path time `ends[k]`.

    `is_singular` says that a few paths met a far larger rate, as near a pole of the drift.
    `relaxation` multiplies the steps of `refine_grid` where the budget cannot afford the rates.
    """

    ends: Array = field(default_factory=lambda: np.full(1, np.inf))
    rates: Array = field(default_factory=lambda: np.zeros(1))
    is_singular: bool = False
    relaxation: float = 1.0

    def with_min_rate(self, rate: float) -> RateProfile:
        return replace(self, rates=np.maximum(self.rates, rate))

    def compute_step_ratios(self, nodes: Array) -> Array:
        """Return each step of `nodes` divided by the longest step that resolves the rates in it."""
        first = np.searchsorted(self.ends[:-1], nodes[:-1], "right")
        last = np.searchsorted(self.ends[:-1], nodes[1:], "left")
        rates = [self.rates[a : b + 1].max() for a, b in zip(first, last, strict=True)]
        return np.asarray(np.diff(nodes) * rates / MAX_STEP_TIMES_RATE)

    def compute_max_step_ratio(self, nodes: Array) -> float:
        """Return the `Evidence.step_ratio` of the grid `nodes`."""
        return float(self.compute_step_ratios(nodes).max())

    def refine_grid(self, coarsest: Array) -> Array:
        """Split intervals of `coarsest` until the finest level on them resolves the rates."""
        min_interval = STEPS_PER_INTERVAL * MIN_STEP_FRACTION * coarsest[-1]
        needed_count = self.rates @ np.diff(self.ends.clip(max=coarsest[-1]), prepend=0)
        needed_count /= STEPS_PER_INTERVAL * MAX_STEP_TIMES_RATE
        relaxation = self.relaxation * max(needed_count / MAX_INTERVAL_COUNT, 1)
        while True:
            lengths = np.diff(coarsest)
            ratios = self.compute_step_ratios(coarsest) / STEPS_PER_INTERVAL / relaxation
            # A split in three avoids nearly doubling the steps that a constant rate needs.
            counts = np.where(ratios > 1, np.where((ratios > 2) & (ratios <= 3), 3, 2), 1)
            counts[lengths < counts * min_interval] = 1
            if counts.max() == 1:
                return coarsest
            steps = np.repeat(lengths / counts, counts)
            indices = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
            coarsest = np.r_[np.repeat(coarsest[:-1], counts) + indices * steps, coarsest[-1]]
