"""The non-local terms of an equation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from highdim_tf._core import checks
from highdim_tf._core.settings import Settings
from highdim_tf._core.types import UserFunction
from highdim_tf._problem.samplers import get_draw_shape


@dataclass(frozen=True, eq=False, repr=False)
class NonLocal(Settings):
    h: UserFunction
    sampler: Any

    def __post_init__(self) -> None:
        checks.check_callable(f"{type(self).__name__} h", self.h)
        get_draw_shape(f"{type(self).__name__} sampler", self.sampler)


@dataclass(frozen=True, eq=False, repr=False)
class Integral(NonLocal):
    """The integral of `h` in dy over the sampler's support; the library divides by the density.

    `h` names any of `t, x, y, u, u_y, grad_u, grad_u_y`. In a dict of integrals it may return
    `[..., k]`.
    """


@dataclass(frozen=True, eq=False, repr=False)
class Expectation(NonLocal):
    """The mean of `h` when y is drawn from the sampler. `h` is as in `Integral`."""


def label_integrals(integral: Any) -> dict[str, NonLocal]:
    """Return the terms of a problem's `integral`, keyed by their labels in error messages."""
    if integral is None:
        return {}
    if isinstance(integral, Mapping):
        return {f"integral[{key!r}]": term for key, term in integral.items()}
    if isinstance(integral, list | tuple):
        return {f"integral[{index}]": term for index, term in enumerate(integral)}
    return {"integral": integral}
