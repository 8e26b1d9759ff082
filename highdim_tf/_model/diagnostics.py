"""The statistics of a fit that are saved with the model's weights."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from highdim_tf._core.types import Array, Arrays


def _create_empty() -> Array:
    return np.zeros(0)


@dataclass
class Diagnostics:
    """Every field needs a default: files that were saved before it existed lack it."""

    # The standard deviation of each coordinate along the paths.
    scale: Array = field(default_factory=_create_empty)
    # The importance of each feature, from 0 to 1.
    importance: Array = field(default_factory=_create_empty)
    # Whether g has a kink or a jump.
    kinked: bool = False
    # Whether the training set included exploration paths.
    explored: bool = False
    # `[step, main paths or all paths, low or high, feature]` over the training points.
    ranges: Array = field(default_factory=_create_empty)
    # The residual variance of the fit, summed along a main path.
    scatter: float = np.inf
    # Each step's loss after each iteration.
    losses: list[Array] = field(default_factory=list)
    # `[u or its error, node]` at x0.
    track: Array = field(default_factory=_create_empty)
    # `[row of the time basis, low or high, feature]`: the ranges that `covers` accepts.
    covered: Array = field(default_factory=_create_empty)
    # Where paths form separate clusters, `[dim, axis]` and `[cluster, low or high, axis]`: covered
    # points project into one of these boxes.
    cluster_axes: Array = field(default_factory=_create_empty)
    cluster_boxes: Array = field(default_factory=_create_empty)
    # For a system, the root mean square of each component.
    sizes: Array = field(default_factory=_create_empty)
    # Whether the stopping region is narrow beside a step's displacement; see `exercise_check`.
    has_narrow_stopping_region: bool = False

    def to_arrays(self) -> Arrays:
        joined = {"losses": np.concatenate([_create_empty(), *self.losses])}
        joined["iterations"] = np.array([len(each) for each in self.losses], int)
        return {name: np.asarray(value) for name, value in (vars(self) | joined).items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Invert `arrays`, ignoring entries that a later release added."""
        known = arrays.keys() & {each.name for each in fields(cls)}
        values: dict[str, Any] = {
            name: arrays[name] if arrays[name].ndim else arrays[name].item() for name in known
        }
        values["losses"] = np.split(arrays["losses"], np.cumsum(arrays["iterations"]))[:-1]
        return cls(**values)
