"""Look up the benchmark equations by name."""

import inspect
import math
from collections.abc import Callable
from numbers import Integral

from highdim_tf._problem.problem import PIDEProblem
from highdim_tf.problems import _finance, _nonlocal, _semilinear

_EQUATIONS: dict[str, Callable[[int, float], PIDEProblem]] = {
    name: function
    for module in (_nonlocal, _semilinear, _finance)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}


def names() -> list[str]:
    """Return the names that `get` and `reference` accept, in alphabetical order."""
    return sorted(_EQUATIONS)


def get(name: str, dim: int | None = None, horizon: float | None = None) -> PIDEProblem:
    """Return the equation `name`. `dim` and `horizon` default to the published values."""
    dim, horizon = resolve_size(name, dim, horizon)
    return _EQUATIONS[name](dim, horizon)


def resolve_size(name: str, dim: int | None, horizon: float | None) -> tuple[int, float]:
    """Validate `name`, `dim` and `horizon`, and replace None by the equation's default."""
    if name not in _EQUATIONS:
        raise ValueError(f"There is no problem named {name!r}. Choose from: {', '.join(names())}.")
    defaults = inspect.signature(_EQUATIONS[name]).parameters
    chosen_dim = defaults["dim"].default if dim is None else dim
    chosen_horizon = defaults["horizon"].default if horizon is None else horizon
    if not isinstance(chosen_dim, Integral) or int(chosen_dim) < 1:
        raise ValueError(f"dim must be a positive integer, got {dim!r}.")
    if not 0 < chosen_horizon < math.inf:
        raise ValueError(f"horizon must be positive and finite, got {horizon!r}.")
    return int(chosen_dim), float(chosen_horizon)
