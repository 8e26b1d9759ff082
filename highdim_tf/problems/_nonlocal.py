"""The equations of Boussange, Becker, Jentzen, Kuckuck and Pellissier, and a harder variant.

All read du/dt = 0.005 Laplace u + (a reaction) and are solved at the origin. Unless stated
otherwise, u(0, x) = exp(-|x|^2 / 4).
"""

import math
from functools import partial

import tensorflow as tf

from highdim_tf._problem.integrals import Expectation, Integral
from highdim_tf._problem.problem import PIDEProblem
from highdim_tf._problem.samplers import NormalSampling, UniformSampling
from highdim_tf.problems._terms import double_well, sine, squared_norm

_CUBE = (-0.5, 0.5)
_KERNEL_WIDTH = 0.1


def fisher_kpp(dim: int = 10, horizon: float = 1.0) -> PIDEProblem:
    """Reaction u (1 - u) in the Neumann box [-1/2, 1/2]^d."""
    return _diffusing_bump(dim, horizon).replace(f=_logistic, neumann=_CUBE)


def nonlocal_competition(dim: int = 10, horizon: float = 1.0) -> PIDEProblem:
    """Reaction u(x) (1 - integral over R^d of u(y) exp(-|x - y|^2 / 0.01) dy).

    The kernel's mass is 3e-8 at d = 10; `strong_competition` tests the integral far better.
    """
    return _competition(dim, horizon, _kernel_mass(dim))


def strong_competition(dim: int = 10, horizon: float = 1.0) -> PIDEProblem:
    """`nonlocal_competition` with its kernel scaled to unit mass. This variant is our own."""
    return _competition(dim, horizon, 1.0)


def nonlocal_sine_gordon(dim: int = 10, horizon: float = 1.0) -> PIDEProblem:
    """Reaction sin u(x) - integral over R^d of u(y) exp(-|x - y|^2 / 0.01) dy."""
    mass = _kernel_mass(dim)
    return _diffusing_bump(dim, horizon).replace(
        f=sine, integral=Expectation(partial(_removal, mass), _kernel_sampler())
    )


def nonlocal_allen_cahn(dim: int = 10, horizon: float = 1.0) -> PIDEProblem:
    """Reaction u - u^3, less its integral over the Neumann box [-1/2, 1/2]^d."""
    return _diffusing_bump(dim, horizon).replace(
        f=double_well,
        integral=Integral(_less_double_well, UniformSampling(*_CUBE)),
        neumann=_CUBE,
    )


def replicator_mutator(dim: int = 10, horizon: float = 1.0) -> PIDEProblem:
    """Reaction u(x) (m(x) - integral over R^d of u(y) m(y) dy), with fitness m = -|x|^2 / 2.

    u starts as the density of N(0, 0.05 I), whose peak overflows float32 past d = 150.
    """
    log_peak = -dim / 2 * math.log(0.1 * math.pi)
    return _diffusing_bump(dim, horizon).replace(
        g=partial(_narrow_bump, log_peak),
        f=_own_fitness,
        # Slightly wider than u, so that the importance weights have a finite variance at any t.
        integral=Integral(_less_mean_fitness, NormalSampling(0.25)),
    )


def _diffusing_bump(dim: int, horizon: float) -> PIDEProblem:
    return PIDEProblem(g=_bump, sigma=0.1, x0=[0.0] * dim, tspan=(0.0, horizon))


def _competition(dim: int, horizon: float, mass: float) -> PIDEProblem:
    return _diffusing_bump(dim, horizon).replace(
        f=_growth, integral=Expectation(partial(_crowding, mass), _kernel_sampler())
    )


def _kernel_sampler() -> NormalSampling:
    """Return the kernel as a density, which avoids a ratio of terms that overflow at large d."""
    return NormalSampling(_KERNEL_WIDTH / math.sqrt(2), shifted=True)


def _kernel_mass(dim: int) -> float:
    return (math.pi * _KERNEL_WIDTH**2) ** (dim / 2)


def _bump(x: tf.Tensor) -> tf.Tensor:
    return tf.exp(-squared_norm(x) / 4)


def _narrow_bump(log_peak: float, x: tf.Tensor) -> tf.Tensor:
    return tf.exp(log_peak - squared_norm(x) / 0.1)


def _growth(u: tf.Tensor) -> tf.Tensor:
    return u


def _logistic(u: tf.Tensor) -> tf.Tensor:
    return u * (1 - u)


def _crowding(mass: float, u: tf.Tensor, u_y: tf.Tensor) -> tf.Tensor:
    return -mass * u * u_y


def _removal(mass: float, u_y: tf.Tensor) -> tf.Tensor:
    return -mass * u_y


def _less_double_well(u_y: tf.Tensor) -> tf.Tensor:
    return -double_well(u_y)


def _own_fitness(x: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
    return -u * squared_norm(x) / 2


def _less_mean_fitness(y: tf.Tensor, u: tf.Tensor, u_y: tf.Tensor) -> tf.Tensor:
    return u * u_y * squared_norm(y) / 2
