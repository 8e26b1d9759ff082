"""Graph functions that evaluate the other components of a system, and the adjoint's jumps."""

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.components import AT_Y, GRADIENT, VALUE, get_slot_roles
from highdim_tf._equation.equation import Equation
from highdim_tf._model.approximant import Approximant

# The adjoint represents another component's gradient by a central difference over this fraction of
# the paths' standard deviation. A shorter step has less bias, but weights of higher variance.
DIFFERENCE_STEP = 0.3


def evaluate_at_x(
    equation: Equation, approximant: Approximant, weights: Tensors, x: Tensor, at: Tensors
) -> Tensors:
    """Return the other components' values and gradients at `x`, keyed by their argument roles."""
    coupling, tilt, outputs = equation.coupling, tf.cast(at["tilt"], x.dtype), {}
    gradient_slots = coupling.get_slots(GRADIENT)
    for slot in sorted({*coupling.get_slots(VALUE), *gradient_slots}):
        partner_state = coupling.to_partner_state(x, slot)
        evaluation = approximant.evaluate(
            weights, partner_state, at["when"], gradient=slot in gradient_slots
        )
        outputs[get_slot_roles(slot)[VALUE]] = evaluation["u"] * tilt[0]
        if slot in gradient_slots:
            outputs[get_slot_roles(slot)[GRADIENT]] = evaluation["gradient"] * tilt[1]
    return outputs


def evaluate_at_y(
    equation: Equation,
    approximant: Approximant,
    weights: Tensors,
    y: Tensor,
    at: Tensors,
    h: tuple[str, ...],
) -> tuple[Tensors, Tensors]:
    """Return the other components' values at `y`, and masks of where the model supplied them.

    `h` names the integrand's arguments. Outside the training region g replaces the model, as it
    does for the component's own u.
    """
    values, inside = {}, {}
    for slot in equation.coupling.get_slots(AT_Y) if equation.coupling else ():
        if (role := get_slot_roles(slot)[AT_Y]) in h:
            evaluation = approximant.evaluate(
                weights, equation.coupling.to_partner_state(y, slot), at["when"]
            )
            inside[role] = evaluation["inside"]
            value = tf.where(evaluation["inside"], evaluation["u"], evaluation["g"])
            values[role] = value * tf.cast(at["tilt"][0], y.dtype)
    return values, inside


def find_adjoint_targets(
    equation: Equation,
    inputs: Tensors,
    derivatives: Tensors,
    terms: list[Tensors],
    outers: list[Tensor],
    at: Tensors,
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return (state, u there, dF/du there) for each evaluation of another component in F."""
    coupling, x, targets = equation.coupling, inputs["x"], []
    for slot in coupling.get_slots(VALUE):
        role = get_slot_roles(slot)[VALUE]
        targets.append((coupling.to_partner_state(x, slot), inputs[role], derivatives[role]))
    for slot in coupling.get_slots(GRADIENT):
        value, role, _ = get_slot_roles(slot)
        length = tf.norm(derivatives[role] / at["scale"], axis=1) / DIFFERENCE_STEP
        step = tf.math.divide_no_nan(derivatives[role], tf.expand_dims(length, 1))
        change = tf.reduce_sum(step * inputs[role], 1)
        for sign in np.array([1, -1], equation.dtype):
            partner_state = coupling.to_partner_state(equation.confine(x + sign * step), slot)
            targets.append((partner_state, inputs[value] + sign * change, sign * length / 2))
    for term, outer in zip(terms, outers, strict=True):
        for slot in coupling.get_slots(AT_Y):
            if (role := get_slot_roles(slot)[AT_Y]) in term:
                partner_state = coupling.to_partner_state(term["y"], slot)
                targets.append((partner_state, term[role], outer * term[f"d_{role}"]))
    return targets
