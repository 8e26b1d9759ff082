"""Nonlinear Black-Scholes equations in terminal form, on independent assets that start at 100."""

import tensorflow as tf

from highdim_tf._problem.problem import PIDEProblem
from highdim_tf._problem.processes import GeometricBrownianMotion

_RECOVERY, _INTEREST = 2 / 3, 0.02
_DRIFT, _LENDING, _BORROWING = 0.06, 0.04, 0.06


def default_risk(dim: int = 100, horizon: float = 1.0) -> PIDEProblem:
    """A claim on the cheapest asset, whose issuer may default (Han, Jentzen and E, 2018).

    f = -(1 - 2/3) Q(u) u - 0.02 u, where the default intensity Q falls linearly from 0.2 at
    u = 50 to 0.02 at u = 70 and is constant outside. Drift 0.02, volatility 0.2.
    """
    return PIDEProblem(
        g=_cheapest,
        f=_loss_by_default,
        process=GeometricBrownianMotion(0.02, 0.2),
        x0=[100.0] * dim,
        tspan=(0.0, horizon),
        terminal=True,
    )


def different_rates(dim: int = 100, horizon: float = 0.5) -> PIDEProblem:
    """A hedger who lends at 4% and borrows at 6% (E, Han and Jentzen, 2017).

    The claim is one call at 120 less two calls at 150 on the highest asset price. Drift 0.06,
    volatility 0.2.
    """
    return PIDEProblem(
        g=_call_spread,
        f=_funding_cost,
        process=GeometricBrownianMotion(_DRIFT, 0.2),
        x0=[100.0] * dim,
        tspan=(0.0, horizon),
        terminal=True,
    )


def _cheapest(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_min(x, -1)


def _loss_by_default(u: tf.Tensor) -> tf.Tensor:
    intensity = 0.02 + 0.18 * tf.clip_by_value((70 - u) / 20, 0.0, 1.0)
    return -((1 - _RECOVERY) * intensity + _INTEREST) * u


def _call_spread(x: tf.Tensor) -> tf.Tensor:
    max_price = tf.reduce_max(x, -1)
    return tf.nn.relu(max_price - 120) - 2 * tf.nn.relu(max_price - 150)


def _funding_cost(x: tf.Tensor, u: tf.Tensor, grad_u: tf.Tensor) -> tf.Tensor:
    stock_position = tf.reduce_sum(x * grad_u, -1)
    borrowed = tf.nn.relu(stock_position - u)
    return -_LENDING * u - (_DRIFT - _LENDING) * stock_position + (_BORROWING - _LENDING) * borrowed
