"""Distributions for non-local draws and for regions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core import checks
from highdim_tf._core.settings import Settings
from highdim_tf._core.types import Array, Tensor


def get_distributions() -> Any:
    """Return `tfp.distributions`. The import takes a second, so it is deferred until first use."""
    import tensorflow_probability as tfp

    return tfp.distributions


@dataclass(frozen=True, eq=False, repr=False)
class UniformSampling(Settings):
    """Uniform on the box from `low` to `high` (numbers or `[d]`), moved to x when `shifted`."""

    low: Any
    high: Any
    shifted: bool = False

    def __post_init__(self) -> None:
        low, high = checks.check_interval("UniformSampling", (self.low, self.high))
        self._set("low", low)
        self._set("high", high)
        self._set("shifted", checks.check_bool("shifted", self.shifted))

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.low, self.high

    def distribution(self, dtype: str) -> Any:
        return get_distributions().Uniform(self.low.astype(dtype), self.high.astype(dtype))

    def quantile(self, probabilities: Tensor) -> Tensor:
        # Far from the origin, rounding can leave the box, where the density is zero.
        distribution = self.distribution(probabilities.dtype.name)
        return tf.clip_by_value(
            distribution.quantile(probabilities), distribution.low, distribution.high
        )


@dataclass(frozen=True, eq=False, repr=False)
class NormalSampling(Settings):
    """Independent normals of standard deviation `scale`, centred on 0, or on x when `shifted`."""

    scale: Any
    shifted: bool = False

    def __post_init__(self) -> None:
        self._set("scale", checks.to_real_array("NormalSampling scale", self.scale))
        self._set("shifted", checks.check_bool("shifted", self.shifted))
        if (self.scale <= 0).any():
            raise ValueError("NormalSampling scale must be positive.")

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (self.scale,)

    def distribution(self, dtype: str) -> Any:
        return get_distributions().Normal(np.zeros((), dtype), self.scale.astype(dtype))

    def quantile(self, probabilities: Tensor) -> Tensor:
        return self.distribution(probabilities.dtype.name).quantile(probabilities)


BuiltinSampler = UniformSampling | NormalSampling


def get_draw_shape(name: str, sampler: Any) -> tuple[int, ...]:
    """Return the shape of one draw: `()` if it applies to each coordinate, else `(length,)`."""
    if isinstance(sampler, BuiltinSampler):
        shape = np.broadcast_shapes(*(array.shape for array in sampler.arrays))
    elif isinstance(sampler, get_distributions().Distribution):
        shape = (*sampler.batch_shape, *sampler.event_shape)
    else:
        raise TypeError(
            f"{name} must be UniformSampling, NormalSampling or a tfp distribution, "
            f"got {sampler!r}."
        )
    if len(shape) > 1:
        raise ValueError(f"{name} draws arrays of shape {shape}; it must draw numbers or vectors.")
    return shape


def check_sampler(name: str, sampler: Any, dim: int) -> None:
    if (shape := get_draw_shape(name, sampler)) not in ((), (dim,)):
        raise ValueError(
            f"{name} draws {shape[0]} coordinates but the problem has {dim}; match them."
        )


def get_sampler_arguments(name: str, sampler: Any) -> dict[str, Any]:
    """Return the arguments of `sampler` and its nested distributions, keyed by error label."""
    if isinstance(sampler, BuiltinSampler):
        arguments = vars(sampler)
    elif isinstance(sampler, get_distributions().Distribution):
        arguments = sampler.parameters
    else:
        return {name: sampler}
    parts = (get_sampler_arguments(f"{name} {key}", value) for key, value in arguments.items())
    return {label: value for part in parts for label, value in part.items()}


def as_distribution(sampler: Any, dtype: str) -> Any:
    return sampler.distribution(dtype) if isinstance(sampler, BuiltinSampler) else sampler


def draw_points(sampler: Any, count: Any, dim: int, dtype: str, seed: Tensor) -> Tensor:
    """Sample `[count, dim]` points in the sampler's dtype; a scalar one gives i.i.d. entries."""
    shape = [count] if get_draw_shape("sampler", sampler) else [count, dim]
    return as_distribution(sampler, dtype).sample(shape, seed=seed)


def compute_log_density(sampler: Any, points: Tensor) -> Tensor:
    """Return the float64 log density at `points`, `[..., dim]`, with shape `[...]`."""
    distribution = as_distribution(sampler, points.dtype.name)
    terms = distribution.log_prob(tf.cast(points, distribution.dtype))
    terms = tf.cast(terms, tf.float64)
    return terms if distribution.event_shape.rank else tf.reduce_sum(terms, -1)


def get_support_bijector(sampler: Any, dim: int) -> Any:
    """Return the bijector from R^dim onto the support of a tfp distribution, or None.

    Lattices, spheres and simplices have no such bijector, and no Lebesgue density either.
    """
    try:
        bijector = sampler.experimental_default_event_space_bijector()
    except NotImplementedError, TypeError:
        # tfp 0.25's Pad calls np.reshape(newshape=), a TypeError in current NumPy. Pad adds a
        # coordinate, so a bijector that contains it would be rejected below in any case.
        return None
    return bijector if bijector and bijector.inverse_event_shape([dim]) == [dim] else None


def is_normal(law: Any) -> bool:
    """Return whether `law` is a scalar or multivariate normal tfp distribution."""
    tfd = get_distributions()
    inner = law.distribution if isinstance(law, tfd.Independent) else law
    return isinstance(inner, tfd.Normal | tfd.MultivariateNormalLinearOperator)
