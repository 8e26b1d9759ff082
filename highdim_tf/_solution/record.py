"""The immutable data of a solution, which is exactly what is saved."""

from dataclasses import dataclass
from typing import NamedTuple

from highdim_tf._core.accuracy import ErrorParts
from highdim_tf._core.stats import SolveStats
from highdim_tf._core.traced import Traced
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._solution.surface import Domain


class _SurfaceErrorPair(NamedTuple):
    u: float
    gradient: float


class SurfaceError(_SurfaceErrorPair):
    """95% bounds on the relative RMS errors at covered points, maximised over t.

    It unpacks as `u, gradient`. `parameters` has the bound for the derivative in each, by name.
    """

    parameters: dict[str, float]

    def __repr__(self) -> str:
        text = super().__repr__()
        return f"{text[:-1]}, parameters={self.parameters})" if self.parameters else text


@dataclass(frozen=True)
class Record:
    domain: Domain
    parts: ErrorParts
    model: ValueFunction | None
    value: float
    region_error: float | None
    message: str
    solver: str
    seed: int
    seconds: float
    # (seconds, value, error) after each estimate.
    history: list[list[float]]
    gradient_error: list[float] | None = None
    surface_error: list[float] | None = None
    bounds: list[float] | None = None
    stats: SolveStats | None = None
    # The frozen field of a problem with `mean_field` or a sigma that names u.
    frozen_field: Traced | None = None
    # The saved form of the population of `mean_field`.
    population: bytes | None = None
    # The entries of `SurfaceError.parameters` that were measured.
    parameter_errors: dict[str, float] | None = None

    def __deepcopy__(self, memo: object) -> Record:
        """Return `self`: a record is immutable, so copies share it and its Python callbacks."""
        return self
