"""Compare the displacements of an equation's paths with the magnitude of x0."""

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array
from highdim_tf._equation.dynamics import GeneralStepper
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.vanishing_noise import ROOT, VanishingNoise

# The float spacing at x0 may be at most this fraction of a coordinate's displacement over the span.
# The worst-case rounding error of 1,000 steps is then a few percent of the displacement.
MAX_SPACING_FRACTION = 1e-4
# The displacement is evaluated at these fractions of the span.
TIME_FRACTIONS = (0.13, 0.37, 0.83)


def resolves_displacements(equation: Equation) -> bool:
    """Return False if rounding the state at x0 would absorb a moving coordinate's steps."""
    dim, centre = equation.dim, equation.centre
    if not centre[:dim].any():
        return True
    displacement = _estimate_displacement(equation, centre)
    if not displacement.all():
        # A coordinate may start to move once the others have.
        moved = centre + np.pad(displacement, (0, equation.state_dim - dim)).astype(centre.dtype)
        displacement = np.where(displacement, displacement, _estimate_displacement(equation, moved))
    spacing = np.spacing(np.abs(centre[:dim]))
    return not ((displacement > 0) & (spacing > MAX_SPACING_FRACTION * displacement)).any()


def compute_relative_root_variance(equation: Equation) -> float:
    """Return the largest sigma**2 * horizon / x0**2 among the square-root coordinates, or 0."""
    stepper = equation.diffusion
    if not isinstance(stepper, VanishingNoise):
        return 0.0
    t, x0 = tf.constant(equation.to_time(0)), tf.constant(equation.centre[None])
    ratios = np.asarray(stepper.compute_volatilities(t, x0))[0] / equation.centre[: equation.dim]
    return float(np.max(ratios**2, initial=0, where=stepper.kinds == ROOT) * equation.horizon)


def _estimate_displacement(equation: Equation, state: Array) -> Array:
    """Estimate each coordinate's displacement over the span, with coefficients at `state`."""
    stepper, horizon, x = equation.diffusion, equation.horizon, tf.constant(state[None])
    displacement = np.zeros(equation.dim)
    depends_on_t = any("t" in coefficient.names for coefficient in stepper.coefficients)
    for fraction in TIME_FRACTIONS if depends_on_t else TIME_FRACTIONS[:1]:
        t = tf.constant(equation.to_time(fraction * horizon))
        estimate = np.asarray(stepper.compute_volatilities(t, x))[0] * horizon**0.5
        if isinstance(stepper, GeneralStepper):
            estimate = estimate + np.abs(stepper.mu(t, x))[0] * horizon
        displacement = np.fmax(displacement, estimate)
    if (jumps := equation.problem.jumps) and not jumps.apply:
        displacement += np.median(np.abs(equation.binder.trial["z"]), 0)
    return displacement
