"""Diffusion processes with exact transition laws, and jumps."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from highdim_tf._core import checks
from highdim_tf._core.labels import check_same_order, get_axis_labels, with_labels
from highdim_tf._core.settings import Settings
from highdim_tf._core.types import Array, UserFunction
from highdim_tf._problem.samplers import get_draw_shape

# The tolerance on the limits of a correlation, which may be given to about seven digits.
CORRELATION_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class Process(Settings):
    @property
    def coefficients(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "correlation"}

    @property
    def by_coordinate(self) -> dict[str, Any]:
        """The inputs whose first axis is the coordinate, keyed by their names in error messages."""
        return {f"process {name}": value for name, value in self.coefficients.items()}

    def __post_init__(self) -> None:
        for name, value in self.coefficients.items():
            if not callable(value):
                self._set(name, checks.to_real_array(f"process {name}", value))
        volatility = self.coefficients["volatility"]
        if not callable(volatility) and (volatility < 0).any():
            raise ValueError("process volatility must not be negative.")


@dataclass(frozen=True, eq=False, repr=False)
class GeometricBrownianMotion(Process):
    """dX_i = X_i (drift_i dt + volatility_i dW_i), stepped exactly.

    `drift` and `volatility` are numbers, `[d]`, or functions of the problem's parameters.
    `correlation` is a `[d, d]` matrix, one number for every pair, or a function of the
    parameters that returns such a number.
    """

    drift: Any
    volatility: Any
    correlation: Any = None

    @property
    def by_coordinate(self) -> dict[str, Any]:
        columns = with_labels(np.zeros(0), get_axis_labels(self.correlation)[1:])
        correlation_axes = {
            "correlation's index": self.correlation,
            "correlation's header": columns,
        }
        return correlation_axes | super().by_coordinate

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.correlation is None or callable(self.correlation):
            return
        matrix = checks.to_real_array("correlation", self.correlation, max_rank=2)
        self._set("correlation", matrix)
        if matrix.ndim == 0:
            return
        check_same_order(self.by_coordinate)
        if matrix.ndim == 1 or matrix.shape != matrix.T.shape or not np.allclose(matrix, matrix.T):
            raise ValueError("correlation must be one number or a symmetric [d, d] matrix.")
        if not np.allclose(np.diag(matrix), 1):
            raise ValueError("correlation must have ones on its diagonal; it is not a covariance.")
        if np.linalg.eigvalsh(matrix)[0] < -CORRELATION_TOLERANCE:
            raise ValueError("correlation must be positive semi-definite; check its entries.")


@dataclass(frozen=True, eq=False, repr=False)
class OrnsteinUhlenbeck(Process):
    """dX_i = rate_i (mean_i - X_i) dt + volatility_i dW_i, stepped exactly.

    Each coefficient is a number, `[d]`, or a function of the problem's parameters.
    """

    rate: Any
    mean: Any
    volatility: Any


@dataclass(frozen=True, eq=False, repr=False)
class Jumps(Settings):
    """Adds `rate * E[u(apply(x, z)) - u(x)]` with z drawn from `sizes`, uncompensated.

    `rate` is a number or a function naming any of `t, x`. `sizes` is any tfp distribution.
    A scalar one gives z of shape `[..., 1]`: one size, shared by all coordinates.
    `apply(x, z)` defaults to `x + z`.
    """

    rate: Any
    sizes: Any
    apply: UserFunction | None = None

    def __post_init__(self) -> None:
        if not callable(self.rate):
            rate = checks.check_positive("Jumps rate", self.rate, allow_zero=True)
            is_variable = checks.find_variable(self.rate) is not None
            self._set(
                "rate", checks.to_real_array("Jumps rate", self.rate) if is_variable else rate
            )
        get_draw_shape("Jumps sizes", self.sizes)
        if self.apply is not None:
            checks.check_callable("Jumps apply", self.apply)


def check_correlation(correlation: Array, dim: int) -> None:
    """Raise `ValueError` unless `correlation` is a valid matrix size or value for `dim` assets."""
    if correlation.ndim == 2:
        checks.check_dimension("correlation", correlation, dim)
        return
    min_correlation = -1 / max(dim - 1, 1)
    if (correlation < min_correlation - CORRELATION_TOLERANCE).any() or (correlation > 1).any():
        raise ValueError(f"correlation must lie in [{min_correlation:.3g}, 1] for {dim} assets.")
