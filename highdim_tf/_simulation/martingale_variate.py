"""Control variates for model-free paths: martingales that integrate the state's innovations.

There are two integrands. One is g's mean gradient, constant in time. The coordinates that g does
not depend on act through their time integrals, so the other is the payoff's regression on those,
times the time for which an innovation persists. Each integrand is also multiplied by a sigmoid of
its own martingale, as an option's delta follows the price.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import dot_rows
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.dynamics import GeneralStepper
from highdim_tf._equation.equation import Equation
from highdim_tf._simulation.scheme import to_float64

LINEAR_VARIATES, SIGMOID_VARIATES = ("final_gain", "lasting_gain"), ("final_bend", "lasting_bend")
VARIATE_NAMES = LINEAR_VARIATES + SIGMOID_VARIATES
# The relative difference step for a coordinate's rate of mean reversion.
DIFFERENCE_STEP = 0.01


class MartingaleVariate(NamedTuple):
    """The integrands: g's mean gradient `gradient`, and the payoff's regression `trend`."""

    gradient: Array
    trend: Array
    # The coordinates' rates of mean reversion.
    rates: Array
    # The reciprocal of each `LINEAR_VARIATES` martingale's typical size. If None,
    # `SIGMOID_VARIATES` stay zero.
    steepness: Array | None = None
    # The matrix that combines the `VARIATE_NAMES` into two control variates.
    mixing: Array = np.eye(4, 2)

    def get_kernel_inputs(self, time_left: float, dtype: str) -> dict[str, Array | None]:
        """Return the argument `control_variate` of `update_variates`."""
        persistent_trend = self.trend * -np.expm1(-self.rates * time_left) / self.rates
        return {
            "holdings": np.array([self.gradient, persistent_trend], dtype),
            "steepness": self.steepness,
        }


def create_martingale_variate(
    equation: Equation, gradient: Array, trend: Array
) -> MartingaleVariate | None:
    """Build the integrands. Return None for exact steps, where Sobol points do better without."""
    stepper, x0 = equation.diffusion, equation.centre
    if stepper.is_exact or not isinstance(stepper, GeneralStepper):
        return None
    difference_steps = DIFFERENCE_STEP * np.where(x0 == 0, 1, x0)[: equation.dim]
    offset = np.pad(difference_steps * (gradient == 0), (0, equation.state_dim - equation.dim))
    x = tf.constant(np.array([x0, x0 + offset]), equation.dtype)
    drift, shifted_drift = np.broadcast_to(
        stepper.mu(tf.constant(equation.to_time(0)), x), (2, equation.dim)
    )
    rates = np.fmax((drift - shifted_drift) / difference_steps, 1e-6 / equation.horizon)
    return MartingaleVariate(gradient, trend * (gradient == 0), rates)


def update_variates(
    equation: Equation, path: Tensors, moves: Tensor, control_variate: Tensors, lag: Tensor = 1
) -> Tensors:
    """Return the `VARIATE_NAMES` after the innovations `moves`. `lag` scales the first."""
    terminal, persistent = (
        dot_rows(moves, integrand, equation.dim)
        for integrand in tf.unstack(control_variate["holdings"], 2)
    )
    martingales = {}
    for k, increment in enumerate((lag * terminal, persistent)):
        increment = tf.math.multiply_no_nan(to_float64(increment), path["discount"])
        previous = path[LINEAR_VARIATES[k]]
        martingales[LINEAR_VARIATES[k]] = previous + increment
        if "steepness" in control_variate:
            factor = tf.nn.softsign(tf.gather(control_variate["steepness"], k) * previous)
            martingales[SIGMOID_VARIATES[k]] = path[SIGMOID_VARIATES[k]] + factor * increment
    return martingales
