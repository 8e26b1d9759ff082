"""Decide whether a network's error is measured by its pointwise residual."""

import numpy as np

from highdim_tf._equation.dependence import is_provably_smooth
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.logarithm import LogEquation
from highdim_tf._model.network import SpaceTimeNetwork
from highdim_tf._model.value_function import ValueFunction

# Each Brownian motion costs an evaluation of the network, so with more the defects are cheaper.
MAX_NOISE_DIM = 24


def _is_suitable(equation: Equation) -> bool:
    """Whether `equation` is over a region, with a smooth g and paths that are a plain diffusion."""
    other_terms = equation.obstacle, equation.jump_process, equation.robin, equation.periodic
    diffusion = equation.diffusion
    # The noise from draws of y would outweigh the gain.
    is_plain = not (any(other_terms) or equation.source.terms or diffusion.has_roots)
    if not (equation.is_region and is_plain and diffusion.noise_dim <= MAX_NOISE_DIM):
        return False
    if equation.box and (diffusion.noise_dim != equation.dim or _is_singular_at_faces(equation)):
        return False
    g = (equation.original if isinstance(equation, LogEquation) else equation).g
    return is_provably_smooth(g.traced, "value", "x")


def uses_pointwise_residual(equation: Equation, model: ValueFunction) -> bool:
    """Whether `equation` suits it, and `model` is a smooth network that ends at g."""
    if not isinstance(body := model.body, SpaceTimeNetwork) or model.diagnostics.kinked:
        return False
    # A warm start may still have the g of another problem.
    ends_at_g = model.g.fingerprint == equation.g.traced.fingerprint
    is_smooth = not body.natural or is_provably_smooth(body.natural.graph, "value", "x")
    return ends_at_g and is_smooth and _is_suitable(equation)


def _is_singular_at_faces(equation: Equation) -> bool:
    """Whether g or its gradient is not finite at the lowest or highest corner of the box."""
    assert equation.box
    x = np.tile(equation.centre, (2, 1))
    for row, end in zip(x, (equation.box.low, equation.box.high), strict=True):
        row[: equation.dim] = np.where(np.isfinite(end), end, row[: equation.dim])
    outputs = equation.g.traced(*equation.g.traced.outputs, x=x)
    return not all(np.isfinite(output).all() for output in outputs)
