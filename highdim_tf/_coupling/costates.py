"""Fit a correction to the pathwise derivatives of the costs, in many dimensions.

A path's cost is one number, so a regression on costs needs several paths per coordinate. Its
derivative, the costate, has one entry per coordinate, and a few paths suffice.
"""

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._coupling.correction import MIN_DEVIATION
from highdim_tf._coupling.equation import CoupledEquation
from highdim_tf._coupling.simulation import Paths, Simulation
from highdim_tf._equation.dynamics import with_parameters
from highdim_tf._simulation import stepping
from highdim_tf._simulation.blocks import block


@block
def pull_back(
    equation: CoupledEquation,
    x: Tensor,
    noise: Tensor,
    times: Tensor,
    control: Tensor,
    costate: Tensor,
) -> Tensors:
    """Return `costate` times the Jacobian of a step, at a fixed `control` and field."""
    dim, noise = equation.dim, tf.ensure_shape(noise, [None, equation.diffusion.noise_dim])
    moved = stepping.move_paths(
        equation, with_parameters(start := x[:, :dim], x), noise, times, control
    )
    return {"costate": tf.convert_to_tensor(tf.gradients(moved[:, :dim], start, costate)[0])}


def fit_costates(simulation: Simulation, paths: Paths, residuals: Array) -> Array:
    """Return the update of the correction: a gradient and a multiple of the identity per node.

    `residuals`, `[node, population, particle]`, are those of the costs, and give the constant.
    """
    equation, approximation, records = simulation.equation, simulation.approximation, paths.records
    basis, nodes, dim = approximation.basis, approximation.nodes, equation.dim
    is_translation = not (
        equation.box or any("x" in c.names for c in equation.diffusion.coefficients)
    )
    fits, costate = np.zeros(approximation.coefficients.shape), records["g_gradient"][0]
    # The mean gradient and the Hessian of the update, and their excess over the plain fit.
    gradient = hessian = gradient_excess = hessian_excess = np.zeros(())
    for node in reversed(range(len(nodes))):
        z = (records["state"][node][..., :dim] - basis.centre) / basis.scale
        mean = z.mean(1)
        z -= mean[:, None]
        variance = np.mean(z**2, (1, 2))[:, None]
        inverse_variance = (
            1 / np.maximum(variance, MIN_DEVIATION**2) * (variance > MIN_DEVIATION**2)
        )
        if node + 1 < len(nodes):
            h, inputs = float(nodes[node + 1] - nodes[node]), paths.step_inputs[node]
            costate = records["carry"][node][..., None] * (
                costate + h / 2 * records["end_force"][node]
            )
            if not is_translation:
                pulled = pull_back(equation, **inputs, costate=costate.reshape(-1, dim))["costate"]
                costate = np.reshape(pulled, z.shape)
                simulation.engine.count_functions(2 * residuals[0].size, "step")
            costate = costate + h / 2 * records["force"][node]
            # The control contracts the paths, which damps later errors. Including that makes the
            # update a Newton step, and does not move the fixed point.
            drift = np.reshape(inputs["control"][:, :dim], z.shape) / basis.scale
            decay = np.exp(
                h * np.minimum(np.mean(drift * z, (1, 2))[:, None] * inverse_variance, 0)
            )
            gradient_excess = gradient_excess + (decay - 1) * gradient
            hessian_excess = hessian_excess + (decay**2 - 1) * hessian
        errors = (costate - records["slope"][node]) * basis.scale
        gradient = errors.mean(1) + gradient_excess
        hessian = np.mean(errors * z, (1, 2))[:, None] * inverse_variance + hessian_excess
        linear = gradient - hessian * mean
        offset = (linear * mean + hessian * (mean**2 + variance) / 2).sum(1)
        fits[node] = np.c_[residuals[node].mean(1) - offset, linear, hessian + 0 * linear]
    simulation.engine.cost.add(elements=8 * residuals.size * dim)
    return fits
