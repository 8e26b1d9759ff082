"""Dirichlet and Robin boundary conditions, and their domains."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from highdim_tf._core import checks
from highdim_tf._core.settings import Settings
from highdim_tf._core.types import Array, UserFunction


@dataclass(frozen=True, eq=False, repr=False)
class Shape(Settings):
    @property
    def by_coordinate(self) -> dict[str, Array]:
        """The arrays with one entry per coordinate, keyed by their names in error messages."""
        return {}

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The ends of a box that contains the shape's boundary; infinite where unknown."""
        return np.array(-np.inf), np.array(np.inf)


@dataclass(frozen=True, eq=False, repr=False)
class Box(Shape):
    """The points with `low < x < high`, or with `inside=False` their complement.

    The bounds are numbers or `[d]`, and may be infinite.
    """

    low: Any
    high: Any
    inside: bool = True

    def __post_init__(self) -> None:
        low, high = checks.check_interval("Box", (self.low, self.high), allow_infinite=True)
        if (abs(low) == float("inf")).all() and (abs(high) == float("inf")).all():
            raise ValueError("Box has no edge; give it a finite low or high.")
        self._set("low", low)
        self._set("high", high)
        self._set("inside", checks.check_bool("Box inside", self.inside))

    @property
    def by_coordinate(self) -> dict[str, Array]:
        return {"Box low": self.low, "Box high": self.high}

    @property
    def bounds(self) -> tuple[Array, Array]:
        return self.low, self.high


@dataclass(frozen=True, eq=False, repr=False)
class Ball(Shape):
    """The points within `radius` of `center`, a number or `[d]`; with `inside=False`, beyond it."""

    center: Any
    radius: float
    inside: bool = True

    def __post_init__(self) -> None:
        self._set("center", checks.to_real_array("Ball center", self.center))
        self._set("radius", checks.check_positive("Ball radius", self.radius))
        self._set("inside", checks.check_bool("Ball inside", self.inside))

    @property
    def by_coordinate(self) -> dict[str, Array]:
        return {"Ball center": self.center}

    @property
    def bounds(self) -> tuple[Array, Array]:
        return self.center - self.radius, self.center + self.radius


@dataclass(frozen=True, eq=False, repr=False)
class Domain(Shape):
    """The points where `distance`, a function naming any of `t, x`, is positive.

    It must be smooth near the boundary, with a nonzero gradient, but need not be a true distance.
    """

    distance: UserFunction

    def __post_init__(self) -> None:
        checks.check_callable("Domain distance", self.distance)


@dataclass(frozen=True, eq=False, repr=False)
class Dirichlet(Settings):
    """u equals `value` on the boundary of `domain` and outside it.

    `domain` is a `Box`, `Ball` or `Domain`, or a list of them, which is their intersection.
    `value` is a number or a function naming any of `t, x`.
    """

    domain: Any
    value: Any = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.domain, list):
            self._set("domain", tuple(self.domain))
        if not (self.shapes and all(isinstance(shape, Shape) for shape in self.shapes)):
            raise TypeError(
                "Dirichlet domain must be Box(low, high), Ball(center, radius), Domain(distance) "
                f"or a list of them, got {checks.format_value(self.domain)}."
            )
        if not callable(self.value):
            self._set(
                "value", float(checks.to_real_array("Dirichlet value", self.value, max_rank=0))
            )

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return self.domain if isinstance(self.domain, tuple) else (self.domain,)


@dataclass(frozen=True, eq=False, repr=False)
class Robin(Settings):
    """On the faces of the box from `low` to `high`, the outward normal derivative of u is `flux`.

    The ends are numbers or `[d]`, and may be infinite. `flux` is a number or a function naming any
    of `t, x, u`, with x on a face.
    """

    low: Any
    high: Any
    flux: Any

    def __post_init__(self) -> None:
        low, high = checks.check_interval("Robin", (self.low, self.high), allow_infinite=True)
        if np.isinf(low).all() and np.isinf(high).all():
            raise ValueError("Robin has no face; give it a finite low or high.")
        self._set("low", low)
        self._set("high", high)
        if not callable(self.flux):
            self._set("flux", float(checks.to_real_array("Robin flux", self.flux, max_rank=0)))
