"""The forward equation of a population's density, as the user states it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core import checks
from highdim_tf._core.names import check_distinct_names
from highdim_tf._core.settings import Settings
from highdim_tf._core.types import Array, Tensor, UserFunction
from highdim_tf._problem.boundaries import Dirichlet, Robin
from highdim_tf._problem.problem import DATE_TOLERANCE, RESERVED_NAMES, PIDEProblem, check_name
from highdim_tf._problem.processes import Jumps
from highdim_tf._problem.samplers import (
    BuiltinSampler,
    as_distribution,
    get_distributions,
    get_draw_shape,
)

# Each replicate population holds a covariance matrix, which takes 8 MB at this dimension.
MAX_DENSITY_DIM = 1000
# Draws that check `initial` and locate it.
TRIAL_DRAW_COUNT = 256


@dataclass(frozen=True, eq=False, repr=False)
class Interaction(Settings):
    """The integral of `kernel * p(t, y) dy`, divided by the mass if `normalize`.

    `kernel` is a number, or a function naming any of `t, x, y` that returns `[...]` or `[..., k]`.
    """

    kernel: Any
    normalize: bool = False

    def __post_init__(self) -> None:
        if not callable(self.kernel):
            number = checks.to_real_array("Interaction kernel", self.kernel, max_rank=0)
            self._set("kernel", float(number))
        self._set("normalize", checks.check_bool("Interaction normalize", self.normalize))


@dataclass(frozen=True, eq=False, repr=False)
class Observations(Settings):
    """At `times[i]`, the density is multiplied by `exp(log_likelihood)`.

    `log_likelihood` names any of `t, x, observation`, and gets `values[i]` as `observation`.
    """

    times: Any
    values: Any
    log_likelihood: UserFunction

    def __post_init__(self) -> None:
        times = np.atleast_1d(checks.to_real_array("Observations times", self.times))
        values = np.atleast_1d(checks.to_real_array("Observations values", self.values, max_rank=2))
        if len(values) != len(times):
            raise ValueError(
                f"Observations has {len(times)} times but values of shape {values.shape}; give "
                "one row of values per time."
            )
        checks.check_callable("Observations log_likelihood", self.log_likelihood)
        self._set("times", times)
        self._set("values", values)


@dataclass(frozen=True, eq=False, repr=False)
class DensityProblem(Settings):
    """dp/dt = -div(drift p) + 1/2 sum_ij d_i d_j ((sigma sigma^T)_ij p) + growth p.

    Args:
        initial: A tfp distribution, or points `[n, d]`. p(t0) is `mass` times its law.
        mass: The integral of p(t0).
        drift: A number, `[d]`, or a function naming any of `t, x` and the interactions.
        sigma: A number, `[d]` (diagonal), `[d, m]`, or a function like `drift` that returns one.
        growth: The rate of births minus deaths: a number, or a function like `drift`.
        interactions: `{"name": Interaction(kernel)}`.
        observations: `Observations` that multiply p by a likelihood.
        tspan: `(t0, t1)`, or `(0, np.inf)` for the steady state or the limiting shape.
        jumps: `Jumps` of the individuals.
        neumann: `(low, high)`: a box that reflects individuals and rejects jumps out of it.
        dirichlet: A `Dirichlet` boundary that removes individuals.
        periodic: `(low, high)`: individuals wrap around, and moments use `[low, high)`.
    """

    initial: Any
    mass: float = 1.0
    _: KW_ONLY
    drift: Any = None
    sigma: Any = None
    growth: Any = None
    interactions: Any = None
    observations: Observations | None = None
    tspan: Any = None
    jumps: Jumps | None = None
    neumann: Any = None
    dirichlet: Dirichlet | None = None
    periodic: Any = None

    def __post_init__(self) -> None:
        self._check_initial()
        self._set("mass", checks.check_positive("mass", self.mass))
        if self.sigma is None:
            raise ValueError("sigma is missing; give sigma, or 0 for no diffusion.")
        for name, max_rank in (("drift", 1), ("sigma", 2), ("growth", 0)):
            if (value := getattr(self, name)) is not None and not callable(value):
                self._set(name, checks.to_real_array(name, value, max_rank=max_rank))
                checks.check_dimension(name, getattr(self, name), self.dim)
        self._set("interactions", check_interactions(self.interactions))
        if isinstance(self.neumann, Robin):
            raise ValueError(
                "A DensityProblem cannot have neumann=Robin(...). Give neumann=(low, high) to "
                "reflect individuals, or dirichlet to remove them."
            )
        motion = self.create_motion_problem()
        self._set("tspan", motion.tspan)
        self._set("neumann", motion.neumann)
        self._set("periodic", motion.periodic)
        if self.dirichlet and (callable(self.dirichlet.value) or self.dirichlet.value):
            raise ValueError(
                "dirichlet removes individuals, so its value must be 0; write Dirichlet(domain)."
            )
        self._check_observations()

    @property
    def dim(self) -> int:
        """The number of coordinates of x."""
        if isinstance(self.initial, np.ndarray):
            return int(self.initial.shape[1])
        return (*get_draw_shape("initial", self.initial), 1)[0]

    def draw_initial(self, count: int, seed: Tensor) -> Tensor:
        """Return `[count, d]` draws from `initial`. Points are drawn in equal numbers."""
        if isinstance(self.initial, np.ndarray):
            offset = tf.random.stateless_uniform([], seed, dtype=tf.float64)
            quantiles = (tf.range(count, dtype=tf.float64) + offset) / count
            return tf.gather(self.initial, tf.cast(quantiles * len(self.initial), tf.int64))
        draws = as_distribution(self.initial, "float64").sample(count, seed=seed)
        return tf.reshape(draws, [count, self.dim])

    def create_motion_problem(self) -> PIDEProblem:
        """Return a `PIDEProblem` whose paths are the individuals, with x0 at a typical one."""
        draws = np.asarray(self.draw_initial(TRIAL_DRAW_COUNT, tf.constant([0, 0])), np.float64)
        if not np.isfinite(draws).all():
            raise ValueError("initial drew NaN or infinity; check its parameters.")
        if self.neumann is not None:
            draws = self._select_inside_box(draws)
        return PIDEProblem(
            0.0,
            mu=self.drift,
            sigma=self.sigma,
            x0=draws[np.abs(draws - np.median(draws, 0)).sum(1).argmin()],
            tspan=self.tspan,
            terminal=True,
            jumps=self.jumps,
            neumann=self.neumann,
            dirichlet=self.dirichlet,
            periodic=self.periodic,
        )

    def _select_inside_box(self, draws: Array) -> Array:
        low, high = checks.check_interval("neumann", self.neumann, allow_infinite=True)
        for end in (low, high):
            checks.check_dimension("neumann", end, self.dim)
        if (((draws < low) | (draws > high)).mean(0) > 0.5).any():
            raise ValueError(
                "initial lies mostly outside the neumann box; move it or widen the box."
            )
        return np.asarray(draws.clip(low, high))

    def _check_initial(self) -> None:
        if not isinstance(self.initial, BuiltinSampler | get_distributions().Distribution):
            if callable(self.initial):
                raise TypeError(
                    "initial must be a tfp distribution or points [n, d], not a function. For an "
                    "initial condition g(x), use PIDEProblem."
                )
            points = checks.to_real_array("initial", self.initial, max_rank=2)
            if points.ndim != 2:
                raise ValueError(
                    f"initial has shape {points.shape}, but points need shape [n, d]. Write [x0] "
                    "for one point, or points[:, None] for points on a line."
                )
            self._set("initial", points)
        if self.dim > MAX_DENSITY_DIM:
            raise ValueError(
                f"initial has {self.dim:,} dimensions; the limit is {MAX_DENSITY_DIM:,}."
            )

    def _check_observations(self) -> None:
        if self.observations is None:
            return
        if not isinstance(self.observations, Observations):
            raise TypeError(
                "observations must be Observations(times, values, log_likelihood), got "
                f"{checks.format_value(self.observations)}."
            )
        (t0, t1), times = self.tspan, self.observations.times
        if t1 == np.inf:
            raise ValueError("observations need a finite tspan: a steady state has no dates.")
        margin = DATE_TOLERANCE * (t1 - t0)
        if times.min() < t0 - margin or times.max() > t1 + margin:
            raise ValueError(f"Observations times must lie within tspan ({t0:.12g}, {t1:.12g}).")


def check_interactions(interactions: Any) -> Mapping[str, Interaction] | None:
    """Return a read-only copy of `interactions`, or None if it is empty."""
    if interactions is None:
        return None
    if not isinstance(interactions, Mapping) or not all(
        isinstance(each, Interaction) for each in interactions.values()
    ):
        raise TypeError(
            'interactions must be a dict such as {"crowding": Interaction(kernel)}, got '
            f"{checks.format_value(interactions)}."
        )
    for name in interactions:
        check_name("interactions", name, (*RESERVED_NAMES, "control", "observation"))
    check_distinct_names("interactions", interactions)
    return MappingProxyType(dict(interactions)) or None
