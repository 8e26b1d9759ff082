"""The representation of time, which keeps precision for a short tspan far from t = 0."""

import numpy as np

# Times within this fraction of the span are equal, so a dtype need only resolve this fraction.
TIME_TOLERANCE = 1e-6
# A function that requires float32 may round t by up to this fraction of the span. The time scan
# measures the effect, and would mistake coarser rounding for discontinuities.
MAX_RELATIVE_SPACING = 2e-4


class Clock:
    """A time offset. Kernels and traced functions take t - `origin`; user code receives t."""

    def __init__(self, tspan: tuple[float, float], dtype: str) -> None:
        self.horizon, self.max_abs_time = tspan[1] - tspan[0], max(map(abs, tspan))
        needs_offset = self.get_spacing(dtype) > TIME_TOLERANCE * self.horizon
        self.origin = tspan[0] if needs_offset else 0.0
        self.start = tspan[0] - self.origin

    def get_spacing(self, dtype: str) -> float:
        """Return the largest spacing of `dtype` floats within tspan."""
        return float(np.spacing(np.array(self.max_abs_time, dtype)))

    def is_usable(self, dtype: str) -> bool:
        """Return whether rounding t to `dtype` is within `MAX_RELATIVE_SPACING` of the span."""
        return self.get_spacing(dtype) <= MAX_RELATIVE_SPACING * self.horizon
