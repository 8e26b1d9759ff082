"""Draw an equation with two features and random scales, and state it for the library.

Each equation depends on one projection y = x . direction of up to 30 coordinates, so a
one-dimensional solver gives its answer. Coefficients take the array module as `xp`, and serve both
solvers.
"""

from dataclasses import dataclass
from itertools import combinations
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

import highdim_tf as hd

FEATURES = (
    *("reversion", "advection", "local_volatility", "reaction", "potential", "gradient_term"),
    *("jumps", "integral", "dirichlet", "neumann", "obstacle", "event"),
)
# One coordinate cannot have both kinds of boundary.
PAIRS = [pair for pair in combinations(FEATURES, 2) if pair != ("dirichlet", "neumann")]
TENSORFLOW = SimpleNamespace(
    exp=tf.exp, tanh=tf.tanh, cos=tf.cos, maximum=tf.maximum, minimum=tf.minimum
)


@dataclass(frozen=True)
class RandomEquation:
    """A terminal-value problem on `(0, span)`, whose answer is u(0, y = 0).

    Attributes:
        stiffness: The fastest rate times `span`.
        domain_size: The width of a bounded domain, in units of `length`.
        distance: From x0 to the centre of the data, in standard deviations of the paths.
        variant: One uniform number for each choice within a feature.
    """

    features: tuple[str, ...]
    dim: int
    span: float
    length: float
    stiffness: float
    domain_size: float
    distance: float
    data_width: float
    shape: str
    baseline: float
    variant: tuple[float, ...]

    @classmethod
    def draw(cls, index: int, attempt: int = 0) -> RandomEquation:
        """Return equation `index`. Consecutive indices cycle through all `PAIRS`."""
        rng = np.random.default_rng([index, attempt])
        return cls(
            features=PAIRS[index * 7 % len(PAIRS)],
            dim=int(rng.choice([1, 2, 5, 10, 30])),
            span=10 ** rng.uniform(-1.5, 1.5),
            length=10 ** rng.uniform(-1.5, 1.5),
            stiffness=10 ** rng.uniform(-1.3, 1.7),
            domain_size=10 ** rng.uniform(-0.7, 2.3),
            distance=rng.choice([-1, 1]) * 10 ** rng.uniform(-2.4, 0.6),
            data_width=10 ** rng.uniform(-0.7, 0.5),
            shape=str(rng.choice(["bump", "sigmoid", "ramp"])),
            baseline=float(rng.choice([0, 0.3])),
            variant=tuple(rng.random(4).tolist()),
        )

    @property
    def rate(self) -> float:
        return self.stiffness / self.span

    @property
    def volatility(self) -> float:
        return self.length / self.span**0.5

    @property
    def domain(self) -> tuple[float, float]:
        if not {"dirichlet", "neumann"} & set(self.features):
            return -np.inf, np.inf
        width, position = self.domain_size * self.length, 0.1 + 0.8 * self.variant[0]
        return -position * width, (1 - position) * width

    @property
    def spread(self) -> float:
        """About one standard deviation of y at the end."""
        reversion = (1 + 2 * self.stiffness) ** -0.5 if "reversion" in self.features else 1
        return min(self.length * reversion, (self.domain[1] - self.domain[0]) / 4)

    @property
    def speed(self) -> float:
        return ("advection" in self.features) * self.stiffness**0.5 * self.length / self.span

    @property
    def jump_law(self) -> tuple[float, float, float]:
        """The rate, and the mean and standard deviation of a jump."""
        size = self.spread / (1 + self.stiffness) ** 0.5
        return self.rate, size * (self.variant[1] - 0.5) / (1 + self.stiffness) ** 0.5, size

    @property
    def competition(self) -> float:
        return min(self.stiffness, 5) / self.span

    @property
    def exercise_times(self) -> np.ndarray | None:
        return None if self.variant[2] < 0.5 else self.span * np.array([0.25, 0.5, 0.75])

    def compute_drift(self, y: Any, xp: Any) -> Any:
        pull = y if self.variant[1] < 0.6 else 2 * self.spread * xp.tanh(y / (2 * self.spread))
        return self.speed - ("reversion" in self.features) * self.rate * pull

    def compute_sigma(self, y: Any, xp: Any) -> Any:
        wavenumber = (1 + self.stiffness) ** 0.5 / self.length
        amplitude = 0.4 * ("local_volatility" in self.features)
        return self.volatility * (1 + amplitude * xp.cos(wavenumber * y + 6 * self.variant[3]))

    def compute_g(self, y: Any, xp: Any) -> Any:
        is_free = not {"reversion", "dirichlet", "neumann"} & set(self.features)
        centre = self.distance * self.spread + is_free * self.speed * self.span
        z = float(np.sign(self.distance)) * (y - float(centre)) / (self.data_width * self.spread)
        if self.shape == "bump":
            return self.baseline + xp.exp(-z * z)
        if self.shape == "sigmoid":
            return self.baseline + 1 / (1 + xp.exp(xp.minimum(-4 * z, 80.0)))
        return self.baseline + xp.minimum(xp.maximum(z, 0.0), 1.0)

    def compute_reaction(self, u: Any) -> Any:
        """A logistic, a bistable or an absorbing term."""
        v = u - self.baseline
        if self.variant[2] < 0.35:
            return min(self.stiffness, 10) / self.span * u * (1 - u)
        if self.variant[2] < 0.7:
            return self.rate * v * (1 - v) * (v - 0.3)
        return -self.rate * u**3

    def compute_potential(self, y: Any, u: Any, xp: Any) -> Any:
        """Killing on one side, and a source."""
        side = (1 + xp.tanh(y / self.spread - self.distance)) / 2
        return 0.2 * xp.cos(y / self.spread) ** 2 / self.span - self.rate * side * u

    def compute_gradient_term(self, slope: Any) -> Any:
        strength = min(self.stiffness, 10) * (1 if self.variant[3] < 0.5 else -1)
        return strength * self.volatility**2 * slope**2 / 2

    def apply_event(self, u: Any) -> Any:
        return 0.1 + u * (0.9 - 0.2 * u * (self.variant[3] < 0.5))

    def build_problem(self) -> hd.PIDEProblem:
        features, dim, (low, high) = set(self.features), self.dim, self.domain
        direction = np.eye(dim)[0] if np.isfinite(low) else np.cos(np.arange(dim) * 1.3)
        direction = (direction / np.linalg.norm(direction)).astype(np.float32)

        def project(x: Any) -> Any:
            return tf.reduce_sum(x * direction, -1)

        def compute_g(x: Any) -> Any:
            return self.compute_g(project(x), TENSORFLOW)

        arguments: dict[str, Any] = {"mu": self.speed * direction, "sigma": self.volatility}
        if "reversion" in features:
            arguments["mu"] = lambda x: (
                self.compute_drift(project(x), TENSORFLOW)[..., None] * direction
            )
        if "local_volatility" in features:
            arguments["sigma"] = lambda x: self.compute_sigma(project(x), TENSORFLOW)[..., None]
        ends = np.r_[low, [-np.inf] * (dim - 1)], np.r_[high, [np.inf] * (dim - 1)]
        if "neumann" in features:
            arguments["neumann"] = ends
        if "dirichlet" in features:
            value = compute_g if "obstacle" in features or self.variant[1] < 0.5 else 0.5
            arguments["dirichlet"] = hd.Dirichlet(hd.Box(*ends), value)
        if "jumps" in features:
            rate, mean, scale = self.jump_law
            sizes = tfp.distributions.Normal(np.float32(mean) * direction, np.float32(scale))
            arguments["jumps"] = hd.Jumps(rate, sizes)
        if "integral" in features:
            sampler = hd.NormalSampling(self.spread, shifted=True)
            arguments["integral"] = hd.Expectation(
                lambda u, u_y: self.competition * u * (1 - u_y), sampler
            )
        if "obstacle" in features:
            arguments |= {"obstacle": compute_g, "exercise_times": self.exercise_times}
        if "event" in features:
            arguments["events"] = [
                hd.Event([self.span * 3 / 8], value=lambda u: self.apply_event(u))
            ]
        f = self._build_source(project)
        return hd.PIDEProblem(
            compute_g, f, x0=np.zeros(dim), tspan=(0, self.span), terminal=True, **arguments
        )

    def _build_source(self, project: Any) -> Any:
        """Return f, naming only the arguments that its terms use."""
        features = set(self.features)

        def compute_local(x: Any, u: Any) -> Any:
            potential = self.compute_potential(project(x), u, TENSORFLOW)
            return potential + self.compute_reaction(u) if "reaction" in features else potential

        def compute_gradient_term(grad_u: Any) -> Any:
            return self.compute_gradient_term(project(grad_u))

        if "gradient_term" in features and "potential" in features:
            return lambda x, u, grad_u: compute_local(x, u) + compute_gradient_term(grad_u)
        if "gradient_term" in features and "reaction" in features:
            return lambda u, grad_u: self.compute_reaction(u) + compute_gradient_term(grad_u)
        if "gradient_term" in features:
            return compute_gradient_term
        if "potential" in features:
            return compute_local
        return (lambda u: self.compute_reaction(u)) if "reaction" in features else None
