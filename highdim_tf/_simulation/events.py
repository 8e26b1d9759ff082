"""Graph functions that apply the events of a date. `Engine.get_event_inputs` builds their
arguments."""

import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._model.conditions import Events


def apply_moves(equation: Equation, x: Tensor, t: Tensor, acts: Tensor) -> Tensors:
    """Return the states `x` after the events that the mask `acts` selects."""
    return {"x": Events.from_equation(equation).apply_moves(x, t, acts)[-1]}


def apply_values(equation: Equation, x: Tensor, t: Tensor, acts: Tensor, u: Tensor) -> Tensors:
    """Return `u` before the events, given `u` after them, and its derivative `slope`."""
    events = Events.from_equation(equation)
    u, derivative, _ = events.apply_values(events.apply_moves(x, t, acts), t, acts, u)
    if equation.dirichlet:
        is_inside = equation.dirichlet.contains(t, x)
        u = tf.where(is_inside, u, equation.dirichlet.evaluate_value(t, x))
        derivative = tf.where(is_inside, derivative, tf.zeros_like(derivative))
    return {"u": u, "slope": tf.cast(derivative, tf.float64)}
