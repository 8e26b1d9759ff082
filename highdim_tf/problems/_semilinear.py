"""Local equations on R^d, solved at the origin.

They come from E, Han and Jentzen (2017), from Han, Jentzen and E (2018), and from Beck, Becker,
Cheridito, Jentzen and Neufeld (2021). Those whose terms do not depend on t are in initial-value
form, which has the same answer as the terminal form.
"""

import math
from collections.abc import Callable
from functools import partial

import tensorflow as tf

from highdim_tf._problem.problem import PIDEProblem
from highdim_tf.problems._terms import double_well, sine, squared_norm


def hjb(dim: int = 100, horizon: float = 1.0) -> PIDEProblem:
    """du/dt = Laplace u - |grad u|^2, from u = ln((1 + |x|^2) / 2).

    The gradient term moves the answer by only 0.2% at d = 100; see `hjb_10` and `hjb_20`.
    """
    return _quadratic_control(dim, horizon, 1.0)


def hjb_10(dim: int = 100, horizon: float = 1.0) -> PIDEProblem:
    """`hjb` with -10 |grad u|^2."""
    return _quadratic_control(dim, horizon, 10.0)


def hjb_20(dim: int = 100, horizon: float = 1.0) -> PIDEProblem:
    """`hjb` with -20 |grad u|^2."""
    return _quadratic_control(dim, horizon, 20.0)


def allen_cahn(dim: int = 100, horizon: float = 0.3) -> PIDEProblem:
    """du/dt = Laplace u + u - u^3, from u = 1 / (2 + 0.4 |x|^2)."""
    return _heat(dim, horizon, _rational_bump, double_well)


def allen_cahn_arctan(dim: int = 100, horizon: float = 0.3) -> PIDEProblem:
    """du/dt = Laplace u + u - u^3, from u = arctan(max x_i)."""
    return _heat(dim, horizon, _arctan_of_largest, double_well)


def semilinear_heat(dim: int = 100, horizon: float = 0.3) -> PIDEProblem:
    """du/dt = Laplace u + (1 - u^2) / (1 + u^2), from u = 1 / (2 + 0.4 |x|^2)."""
    return _heat(dim, horizon, _rational_bump, _rational_reaction)


def sine_gordon(dim: int = 100, horizon: float = 0.3) -> PIDEProblem:
    """du/dt = Laplace u + sin u, from u = 1 / (2 + 0.4 |x|^2)."""
    return _heat(dim, horizon, _rational_bump, sine)


def burgers_type(dim: int = 50, horizon: float = 0.2) -> PIDEProblem:
    """du/dt + d^2/2 Laplace u + (d u - 1 - d/2) sum_i du/dx_i = 0, in terminal form.

    The solution is sigmoid(t + mean x_i).
    """
    return PIDEProblem(
        g=partial(_front, horizon),
        f=partial(_advection, dim),
        sigma=float(dim),
        x0=[0.0] * dim,
        tspan=(0.0, horizon),
        terminal=True,
    )


def reaction_diffusion(dim: int = 100, horizon: float = 1.0) -> PIDEProblem:
    """du/dt + 1/2 Laplace u + min(1, (u - w)^2) = 0, in terminal form.

    The solution is w = 1.6 + sin(sum x_i / sqrt(d)) exp((t - T) / 2) itself.
    """
    return PIDEProblem(
        g=partial(_final_wave, dim),
        f=partial(_distance_from_wave, dim, horizon),
        sigma=1.0,
        x0=[0.0] * dim,
        tspan=(0.0, horizon),
        terminal=True,
    )


def _heat(
    dim: int, horizon: float, g: Callable[..., tf.Tensor], f: Callable[..., tf.Tensor]
) -> PIDEProblem:
    return PIDEProblem(g=g, f=f, sigma=math.sqrt(2), x0=[0.0] * dim, tspan=(0.0, horizon))


def _quadratic_control(dim: int, horizon: float, strength: float) -> PIDEProblem:
    return _heat(dim, horizon, _log_bowl, partial(_control_cost, strength))


def _rational_bump(x: tf.Tensor) -> tf.Tensor:
    return 1 / (2 + 0.4 * squared_norm(x))


def _rational_reaction(u: tf.Tensor) -> tf.Tensor:
    return (1 - tf.square(u)) / (1 + tf.square(u))


def _arctan_of_largest(x: tf.Tensor) -> tf.Tensor:
    return tf.atan(tf.reduce_max(x, -1))


def _log_bowl(x: tf.Tensor) -> tf.Tensor:
    return tf.math.log((1 + squared_norm(x)) / 2)


def _control_cost(strength: float, grad_u: tf.Tensor) -> tf.Tensor:
    return -strength * squared_norm(grad_u)


def _front(horizon: float, x: tf.Tensor) -> tf.Tensor:
    return tf.sigmoid(horizon + tf.reduce_mean(x, -1))


def _advection(dim: int, u: tf.Tensor, grad_u: tf.Tensor) -> tf.Tensor:
    return (dim * u - 1 - dim / 2) * tf.reduce_sum(grad_u, -1)


def _wave(dim: int, x: tf.Tensor) -> tf.Tensor:
    return tf.sin(tf.reduce_sum(x, -1) / math.sqrt(dim))


def _final_wave(dim: int, x: tf.Tensor) -> tf.Tensor:
    return 1.6 + _wave(dim, x)


def _distance_from_wave(
    dim: int, horizon: float, t: tf.Tensor, x: tf.Tensor, u: tf.Tensor
) -> tf.Tensor:
    return tf.minimum(tf.square(u - 1.6 - _wave(dim, x) * tf.exp((t - horizon) / 2)), 1.0)
