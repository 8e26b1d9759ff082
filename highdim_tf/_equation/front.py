"""The result of the search for travelling fronts that an unstable reaction drives toward x0."""

from dataclasses import dataclass

from highdim_tf._core.types import Array

# The one-dimensional solves ignore the other directions, so their difference is scaled by this.
SAFETY_FACTOR = 1.5


@dataclass(frozen=True)
class Front:
    """A front that starts beyond the sampled paths.

    Attributes:
        mode: `[noise_dim]`: the Brownian end point at its start, in standard deviations.
        value_with: u at x0, from a solve on the line from x0 to there.
        value_without: The same, without the data that lie beyond the sampled paths.
    """

    mode: Array
    value_with: float
    value_without: float

    def estimate_missed_effect(self, value: float) -> float:
        """Estimate the error of `value` if it is closer to `value_without` than to `value_with`."""
        return SAFETY_FACTOR * max(
            abs(value - self.value_with) - abs(value - self.value_without), 0
        )
