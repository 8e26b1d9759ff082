"""Time-stepping schemes for the equation's diffusion process, as graph code."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core import checks
from highdim_tf._core.constants import ConstantGroup, Fingerprint, constant_source
from highdim_tf._core.traced import compute_digest
from highdim_tf._core.types import Tensor
from highdim_tf._equation import binding
from highdim_tf._equation.binding import Binder
from highdim_tf._equation.box import Box
from highdim_tf._equation.normal import create_centred_normal
from highdim_tf._problem.problem import PIDEProblem
from highdim_tf._problem.processes import GeometricBrownianMotion, check_correlation

# Up to this many matrix entries, elementwise arithmetic is faster than a batched matrix product.
MAX_SMALL_MATRIX_SIZE = 36
# The weak order of a reflection between two half steps of the drift.
SPLIT_NEUMANN_ORDER = 1.5


class Coefficient:
    """A constant or a user function, as a tensor whose leading axis is the batch or 1."""

    def __init__(
        self,
        binder: Binder,
        label: str,
        value: Any,
        allowed: tuple[str, ...],
        rule: binding.ShapeRule,
    ) -> None:
        if (variable := checks.find_variable(value)) is not None:
            value = (lambda: variable) if binder.is_watched(value) else np.asarray(variable)
        self.bound = binder.bind(label, value, allowed, rule) if callable(value) else None
        self.names = self.bound.names if self.bound else ()
        self.constant = np.atleast_1d(np.asarray(0 if callable(value) else value, binder.dtype))
        self.shape = self.bound.shape if self.bound else self.constant.shape
        self.is_zero = not self.bound and not self.constant.any()
        self._group = ConstantGroup(compute_digest(label, self.constant), {"": self.constant[None]})
        code = compute_digest(self.shape, self.is_zero)
        self.fingerprint = (
            self.bound.traced.fingerprint
            if self.bound
            else Fingerprint.create(self._group.key, code, [self._group])
        )

    def __call__(self, t: Tensor, state: Tensor) -> Tensor:
        if self.bound:
            return self.bound.traced("value", t=t, x=state)[0]
        source = constant_source.get()
        if source and source.supplies(self._group):
            return source.read(self._group, "")
        return tf.constant(self.constant[None])

    def is_shared(self, t: Tensor) -> bool:
        """Return whether all rows have the same value at the time or times `t`."""
        return not self.bound or not (self.bound.per_point or ("t" in self.names and t.shape.rank))


class Stepper(ABC):
    """A scheme for one step of the diffusion. It advances x; `state` also has the parameters."""

    dim: int
    noise_dim: int
    coefficients: list[Coefficient]
    # The order of the bias of an expectation in the step size; infinite for an exact scheme.
    weak_order: float = math.inf
    # An upper bound on the weak order of a step that is reflected at a Neumann boundary.
    neumann_order: float = 1
    has_drift = True
    # Whether the process is mean-reverting, although no coefficient depends on x.
    is_mean_reverting = False
    # Whether a coordinate is a square-root diffusion, whose variance vanishes at zero.
    has_roots = False
    # Whether the increments of different coordinates may be correlated.
    is_correlated = False
    # Whether `split_step` adds an independent Gaussian increment to each coordinate.
    has_independent_noise = False
    # The element counts of the noise-mixing matrix, and of a step's working memory per path.
    mixing_size = 0
    row_size = 0
    # Elements per path that a step writes beyond those of a Gaussian step, for the cost model.
    passes = 0

    @property
    def fingerprint(self) -> str:
        return compute_digest(
            type(self).__name__, *(each.fingerprint for each in self.coefficients)
        )

    @property
    def is_exact(self) -> bool:
        return self.weak_order == math.inf

    def get_noise_law(self, scale: Tensor) -> Any:
        """Return the distribution of each of the `noise_dim` increments over a time `scale**2`."""
        return create_centred_normal(scale)

    @abstractmethod
    def step(self, t: Tensor, t_end: Tensor, h: Tensor, state: Tensor, noise: Tensor) -> Tensor:
        """Return x after a step of length `h` from `t` to `t_end`, with the increments `noise`."""

    @abstractmethod
    def compute_drift(self, t: Tensor, state: Tensor) -> Tensor:
        """Return mu, in a shape that broadcasts to that of x."""

    @abstractmethod
    def apply_sigma_transpose(self, t: Tensor, state: Tensor, gradient: Tensor) -> Tensor:
        """Return sigma^T `gradient`: the sensitivity of a value to each Brownian motion."""

    @abstractmethod
    def compute_volatilities(self, t: Tensor, state: Tensor, log_scale: bool = False) -> Tensor:
        """Return each coordinate's volatility. Only `GeometricStepper` supports `log_scale`."""

    @abstractmethod
    def apply_sigma(
        self, t: Tensor, state: Tensor, noise: Tensor, log_scale: bool = False
    ) -> Tensor:
        """Return sigma `noise`: the first-order change of each coordinate due to the increments."""

    def split_step(
        self, t: Tensor, t_end: Tensor, h: Tensor, state: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return x before the noise and after it, and the drift that follows a reflection."""
        x = tf.ensure_shape(self.step(t, t_end, h, state, noise), [None, self.dim])
        return state[:, : self.dim], x, 0.0

    def compute_innovations(
        self, t: Tensor, t_end: Tensor, h: Tensor, state: Tensor, noise: Tensor
    ) -> Tensor:
        """Return zero-mean increments of x that approximate the random part of `step`."""
        return self.apply_sigma(t, state, noise)


class GeneralStepper(Stepper):
    """Heun's method for the drift, with sigma evaluated at the midpoint in time."""

    def __init__(self, binder: Binder, problem: PIDEProblem, box: Box | None) -> None:
        self.dim, self.box = binder.dim, box
        drift = 0.0 if problem.mu is None else problem.mu
        self.mu = Coefficient(binder, "mu", drift, ("t", "x"), binding.match_vector)
        sigma = problem.sigma
        is_constant_matrix = (
            np.shape(sigma) == (self.dim,) * 2 and checks.find_variable(sigma) is None
        )
        if is_constant_matrix and np.array_equal(sigma, np.diag(np.diag(sigma))):
            sigma = np.diag(sigma)
        self.sigma = Coefficient(binder, "sigma", sigma, ("t", "x"), binding.match_diffusion)
        self.coefficients = [self.mu, self.sigma]
        self.is_correlated = self.is_full_matrix = len(self.sigma.shape) == 2
        self.noise_dim = self.sigma.shape[1] if self.is_full_matrix else self.dim
        self.mixing_size = self.is_full_matrix * self.dim * self.noise_dim
        per_point = self.sigma.bound and self.sigma.bound.per_point
        self.row_size = self.mixing_size if self.is_full_matrix and per_point else self.noise_dim
        if {"t", "x"} & {*self.mu.names, *self.sigma.names}:
            self.weak_order = 1 if "x" in self.sigma.names else 2
        if not self.is_full_matrix:
            self.neumann_order = math.inf if self.mu.is_zero else SPLIT_NEUMANN_ORDER
        self.has_drift, self.has_independent_noise = not self.mu.is_zero, not self.is_full_matrix

    def step(self, t: Tensor, t_end: Tensor, h: Tensor, state: Tensor, noise: Tensor) -> Tensor:
        if not (self.has_drift and (self.box or {"t", "x"} & set(self.mu.names))):
            x = state[:, : self.dim] + self._multiply_sigma((t + t_end) / 2, state, noise)
            return x + h * self.mu(t, state) if self.has_drift else x
        # Half of the drift acts after the reflection, which would otherwise reverse it.
        _, arrival, displacement = self.split_step(t, t_end, h, state, noise)
        return self._reflect(arrival) + displacement

    def split_step(
        self, t: Tensor, t_end: Tensor, h: Tensor, state: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        start = state[:, : self.dim]
        x = start + self._multiply_sigma((t + t_end) / 2, state, noise)
        if not self.has_drift:
            return start, x, 0.0
        drift = self.mu(t, state)
        first_half = h / 2 * drift
        if {"t", "x"} & set(self.mu.names):
            predictor = self._reflect(tf.ensure_shape(x + h * drift, [None, self.dim]))
            drift = self.mu(t_end, with_parameters(predictor, state))
        return start + first_half, x + first_half, h / 2 * drift

    def compute_drift(self, t: Tensor, state: Tensor) -> Tensor:
        return self.mu(t, state)

    def _reflect(self, x: Tensor) -> Tensor:
        return self.box.reflect(x) if self.box else x

    def apply_sigma_transpose(self, t: Tensor, state: Tensor, gradient: Tensor) -> Tensor:
        return self._multiply_sigma(t, state, gradient, transpose=True)

    def compute_volatilities(self, t: Tensor, state: Tensor, log_scale: bool = False) -> Tensor:
        sigma = self.sigma(t, state)
        return tf.norm(sigma, axis=2) if self.is_full_matrix else tf.abs(sigma)

    def apply_sigma(
        self, t: Tensor, state: Tensor, noise: Tensor, log_scale: bool = False
    ) -> Tensor:
        return self._multiply_sigma(t, state, noise)

    def _multiply_sigma(
        self, t: Tensor, state: Tensor, vectors: Tensor, transpose: bool = False
    ) -> Tensor:
        sigma = self.sigma(t, state)
        if self.is_full_matrix and self.sigma.is_shared(t):
            return tf.matmul(vectors, sigma[0], transpose_b=not transpose)
        return self.multiply_rows(
            tf.ensure_shape(sigma, [None, *self.sigma.shape]), vectors, transpose
        )

    def multiply_rows(self, sigma: Tensor, vectors: Tensor, transpose: bool = False) -> Tensor:
        """Multiply each row's `sigma`, or its transpose, by that row of `vectors`."""
        if not self.is_full_matrix:
            return sigma * vectors
        if math.prod(sigma.shape[1:]) > MAX_SMALL_MATRIX_SIZE:
            return tf.linalg.matvec(sigma, vectors, transpose_a=transpose)
        axis = 1 if transpose else 2
        return tf.reduce_sum(sigma * tf.expand_dims(vectors, 3 - axis), axis)


class ExactStepper(Stepper):
    """The base class of processes with an exact transition law."""

    def __init__(self, binder: Binder, process: Any) -> None:
        self.dim = self.noise_dim = binder.dim
        self.coefficients = [
            Coefficient(binder, f"process {name}", value, (), binding.match_vector)
            for name, value in process.coefficients.items()
        ]


class GeometricStepper(ExactStepper):
    """The exact step of geometric Brownian motion."""

    def __init__(self, binder: Binder, process: GeometricBrownianMotion) -> None:
        super().__init__(binder, process)
        self.drift, self.volatility = self.coefficients
        correlation = 0.0 if process.correlation is None else process.correlation
        rule, variable = binding.match_scalar, checks.find_variable(correlation)
        if np.ndim(correlation) == 2 and binder.is_watched(correlation):
            correlation, rule = lambda: _compute_matrix_root(variable), binding.match_diffusion
        elif np.ndim(correlation) == 2:
            values, vectors = np.linalg.eigh(correlation if variable is None else variable)
            correlation = vectors * np.sqrt(values.clip(0)) @ vectors.T
        self.correlation_root = Coefficient(binder, "correlation", correlation, (), rule)
        if self.correlation_root.bound and rule is binding.match_scalar:
            check_correlation(self.correlation_root.bound.sample.reshape(-1), self.dim)
        self.coefficients.append(self.correlation_root)
        self.mixing_size, self.is_correlated = (
            self.correlation_root.constant.size,
            not self.correlation_root.is_zero,
        )

    def step(self, t: Tensor, t_end: Tensor, h: Tensor, state: Tensor, noise: Tensor) -> Tensor:
        volatility = self.volatility(t, state)
        growth = (self.drift(t, state) - tf.square(volatility) / 2) * h
        return state[:, : self.dim] * tf.exp(growth + volatility * self._correlate(t, state, noise))

    def compute_drift(self, t: Tensor, state: Tensor) -> Tensor:
        return self.drift(t, state) * state[:, : self.dim]

    def apply_sigma_transpose(self, t: Tensor, state: Tensor, gradient: Tensor) -> Tensor:
        return self._correlate(
            t, state, gradient * state[:, : self.dim] * self.volatility(t, state)
        )

    def compute_volatilities(self, t: Tensor, state: Tensor, log_scale: bool = False) -> Tensor:
        return tf.abs(self.volatility(t, state) * (1 if log_scale else state[:, : self.dim]))

    def apply_sigma(
        self, t: Tensor, state: Tensor, noise: Tensor, log_scale: bool = False
    ) -> Tensor:
        shocks = self.volatility(t, state) * self._correlate(t, state, noise)
        return shocks if log_scale else shocks * state[:, : self.dim]

    def _correlate(self, t: Tensor, state: Tensor, vectors: Tensor) -> Tensor:
        """Multiply `vectors` by the symmetric square root of the correlation matrix."""
        if self.correlation_root.is_zero:
            return vectors
        if len(self.correlation_root.shape) == 2:
            return vectors @ self.correlation_root(t, state)[0]
        rho = tf.reshape(self.correlation_root(t, state), [-1, 1])
        idiosyncratic, common = tf.sqrt(1 - rho), tf.sqrt(tf.maximum(1 + (self.dim - 1) * rho, 0))
        return idiosyncratic * vectors + (common - idiosyncratic) * tf.reduce_mean(
            vectors, 1, keepdims=True
        )


class MeanRevertingStepper(ExactStepper):
    """The exact step of an Ornstein-Uhlenbeck process."""

    is_mean_reverting = True

    def step(self, t: Tensor, t_end: Tensor, h: Tensor, state: Tensor, noise: Tensor) -> Tensor:
        rate, mean, volatility = (coefficient(t, state) for coefficient in self.coefficients)
        decay = tf.where(tf.abs(rate * h) < 1e-12, tf.constant(1e-12, state.dtype), rate * h)
        deviation_factor = tf.sqrt(-tf.math.expm1(-2 * decay) / (2 * decay))
        x = state[:, : self.dim]
        return x + tf.math.expm1(-decay) * (x - mean) + volatility * deviation_factor * noise

    def compute_drift(self, t: Tensor, state: Tensor) -> Tensor:
        rate, mean, _ = self.coefficients
        return rate(t, state) * (mean(t, state) - state[:, : self.dim])

    def apply_sigma_transpose(self, t: Tensor, state: Tensor, gradient: Tensor) -> Tensor:
        return gradient * self.coefficients[2](t, state)

    def compute_volatilities(self, t: Tensor, state: Tensor, log_scale: bool = False) -> Tensor:
        return tf.abs(self.coefficients[2](t, state))

    def apply_sigma(
        self, t: Tensor, state: Tensor, noise: Tensor, log_scale: bool = False
    ) -> Tensor:
        return self.coefficients[2](t, state) * noise


def _compute_matrix_root(correlation: Tensor) -> Tensor:
    """Return the square root of `correlation`, symmetrised and with a unit diagonal."""
    symmetric = (correlation + tf.transpose(correlation)) / 2
    return tf.linalg.sqrtm(tf.linalg.set_diag(symmetric, tf.ones_like(symmetric[0])))


def with_parameters(x: Tensor, state: Tensor) -> Tensor:
    """Return `x` followed by the parameter coordinates of `state`."""
    dim = x.shape[-1]
    return x if dim == state.shape[-1] else tf.concat([x, state[:, dim:]], -1)


def create_stepper(binder: Binder, problem: PIDEProblem, box: Box | None) -> Stepper:
    if problem.process is None:
        return GeneralStepper(binder, problem, box)
    if isinstance(problem.process, GeometricBrownianMotion):
        return GeometricStepper(binder, problem.process)
    return MeanRevertingStepper(binder, problem.process)
