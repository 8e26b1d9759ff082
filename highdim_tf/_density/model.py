"""The fitted density at one time."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from highdim_tf._core import archive
from highdim_tf._core.types import Array, Arrays, Tensor
from highdim_tf._density.correction import evaluate_correction
from highdim_tf._density.product import Product
from highdim_tf._equation.periodic import wrap_points

# Mapped fractions stay this far from 0 and 1.
EPSILON = 1e-7


class Support(NamedTuple):
    """A box outside which p is 0, and the `scale` of a map from its near faces to infinity.

    `faces` is `[2, d]` like `ends`, with infinities for the faces that no particle approaches.
    """

    ends: Array
    faces: Array
    scale: Array
    # The period of each coordinate, or 0.
    periods: Array

    def transform(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mapped points, and the log determinant of the map."""
        is_finite = np.isfinite(self.faces)
        if not is_finite.any():
            return x, tf.zeros_like(x[:, 0])
        is_mapped, is_closed = is_finite.any(0), is_finite.all(0)
        face = np.where(is_finite[0], self.faces[0], np.where(is_mapped, self.faces[1], 0))
        scale = np.where(is_closed, np.ptp(np.where(is_closed, self.faces, 0), axis=0), self.scale)
        distance = tf.abs(x - face) / scale
        # The distance is uniform between two faces; beyond one it is taken as Lomax with shape 2.
        tail = tf.where(is_closed, 1 - distance, (1 + distance) ** -2)
        log_slope = tf.where(is_closed, np.float64(0), np.log(2) - 3 * tf.math.log1p(distance))
        z = -tf.math.ndtri(tf.clip_by_value(tail, EPSILON, 1 - EPSILON))
        terms = log_slope - np.log(scale) + (z * z + np.log(2 * np.pi)) / 2
        return tf.where(is_mapped, z, x), tf.reduce_sum(is_mapped * terms, 1)


class Member(NamedTuple):
    """A product, times the exponential of a network if there are `layers`."""

    product: Product
    layers: list[Array]

    def evaluate(self, z: Tensor) -> Tensor:
        y = self.product.transform(z)
        return self.product.evaluate(y) + (
            evaluate_correction(self.layers, y) if self.layers else 0
        )


@dataclass(frozen=True)
class DensityModel:
    """log p at one time.

    Attributes:
        error: A 95% bound on the RMS error of log p under p / mass.
        sampling_error: The part of `error` that more particles would reduce.
        threshold: The lowest log p that `covers` accepts.
    """

    support: Support
    members: list[Member]
    log_mass: float
    error: float = np.inf
    sampling_error: float = np.inf
    threshold: float = -np.inf

    def evaluate(self, x: Tensor) -> Tensor:
        """Return log p at `x`, `[row, d]` in float64."""
        if (periods := self.support.periods).any():
            x = wrap_points(x, np.where(periods, self.support.ends[0], 0), periods)
        z, log_determinant = self.support.transform(x)
        values = tf.add_n([member.evaluate(z) for member in self.members]) / len(self.members)
        is_outside = tf.reduce_any((x < self.support.ends[0]) | (x > self.support.ends[1]), 1)
        return tf.where(is_outside, np.float64(-np.inf), values + log_determinant + self.log_mass)

    def to_arrays(self) -> Arrays:
        numbers = np.array([self.log_mass, self.error, self.sampling_error, self.threshold])
        arrays = {f"support.{k}": a for k, a in self.support._asdict().items()}
        for index, (product, layers) in enumerate(self.members):
            arrays |= {f"product{index}.{k}": a for k, a in product._asdict().items()}
            arrays |= {f"layers{index}.{k}": a for k, a in enumerate(layers)}
        return arrays | {"numbers": numbers}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        members = [
            Member(
                Product(**archive.select_by_prefix(arrays, f"product{index}.")),
                list(archive.select_by_prefix(arrays, f"layers{index}.").values()),
            )
            for index in range(2)
        ]
        support = Support(**archive.select_by_prefix(arrays, "support."))
        return cls(support, members, *arrays["numbers"].tolist())
