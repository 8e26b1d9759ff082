"""Size the boundary layer of a Dirichlet boundary from the pilot paths."""

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._model.conditions import AbsorbingEdge, evaluate_with_gradient
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._simulation.replicas import Shards

# The layer's maximum width, as a fraction of the domain's depth, so it vanishes in the middle.
MAX_LAYER_WIDTH = 1 / 3
# Its width as a fraction of that maximum, on a face with no normal diffusion.
MIN_LAYER_WIDTH = 0.3
# The fraction of the points, nearest to a face, over which its volatility is averaged.
NEAR_QUANTILE = 0.25


def design_boundary_layer(
    pilot: PilotRun, x: Shards
) -> tuple[AbsorbingEdge, list[tuple[Array, Array]]]:
    """Return the layer, and (points, gradients) of the functions that the boundary adds to u."""
    equation, boundary = pilot.equation, pilot.equation.dirichlet
    assert boundary
    geometry = pilot.engine.run(_measure_boundary, x=x, t=equation.to_time(equation.horizon / 2))
    distances, volatilities = (
        finite_or_zero(geometry[name].values()) for name in ("distances", "volatilities")
    )
    is_near = distances <= np.quantile(distances, NEAR_QUANTILE, 0)
    max_width = MAX_LAYER_WIDTH * np.abs(distances).max(0).clip(np.finfo(equation.dtype).eps)
    volatility = np.sqrt(np.mean(volatilities**2, 0, where=is_near))
    volatility = np.where(
        volatility > 0, volatility, MIN_LAYER_WIDTH * max_width / equation.horizon**0.5
    )
    direction = np.sign(equation.to_time(equation.horizon) - equation.to_time(0))
    layer = AbsorbingEdge(
        dtype=equation.dtype,
        geometry=boundary.geometry,
        value=boundary.value.traced,
        volatility=volatility.astype(equation.dtype),
        widest=max_width.astype(equation.dtype),
        clock=np.array([equation.to_time(0), direction, equation.horizon], np.float64),
    )
    samples = [(x.numpy(), geometry["normal"].numpy())]
    if not boundary.is_constant:
        samples.append((geometry["point"].numpy(), geometry["slope"].numpy()))
    return layer, samples


def _measure_boundary(equation: Equation, x: Tensor, t: Tensor) -> Tensors:
    """Return the boundary's geometry as seen from `x`, and the gradient of its value."""
    boundary = equation.dirichlet
    assert boundary
    distances, volatilities = boundary.compute_distances(t, x), boundary.compute_volatilities(t, x)
    face = tf.argmin(distances / (volatilities + np.finfo(equation.dtype).eps), 1, tf.int32)
    point = boundary.project(t, x, face)
    return {
        "distances": distances,
        "volatilities": volatilities,
        "normal": tf.pad(
            boundary.normal(t, x, face), [[0, 0], [0, equation.state_dim - equation.dim]]
        ),
        "point": point,
        "slope": evaluate_with_gradient(boundary.value.traced, True, t=t, x=point).gradient,
    }
