"""Estimate the gradient at x0 with an error bound, and correct the model to match it."""

import math

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array
from highdim_tf._estimation.multilevel import Multilevel
from highdim_tf._estimation.quantities import Gradient
from highdim_tf._estimation.readout import PathSampler
from highdim_tf._model import conditioned
from highdim_tf._model.anchor import Anchor
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job
from highdim_tf._simulation.noise import PathProposal

# The radius of the correction, in standard deviations of the paths.
ANCHOR_RADIUS = 0.25
# The estimate targets this fraction of the error, since shrinkage keeps part of the model's.
TARGET_FRACTION = 0.85
# A gradient at x0 above this fraction of its RMS along the paths sets its own target error, until
# this much work is spent.
MIN_RELATIVE_GRADIENT, SPARE_WORK = 0.1, 1.5


def anchor_gradient(
    job: Job,
    model: ValueFunction,
    proposal: PathProposal | None,
    bias: float,
    rtol: float,
    budget: float,
) -> tuple[ValueFunction, Array]:
    """Return the corrected model and the error bound of its gradient at x0.

    The target error is sqrt(`rtol`) times the gradient's RMS along the paths.
    """
    engine, equation = job.engine, job.engine.equation
    dim, gradient_rtol = equation.dim, math.sqrt(rtol)
    readout = PathSampler(job, model, 0.0, equation.centre[None], proposal)
    estimator = Multilevel(readout, Gradient, gradient_rtol / 4, job.create_rng("gradient"), bias)
    rms_gradient = _measure_gradient_rms(estimator)

    def get_target_error(value: Array) -> float:
        magnitude = float(np.linalg.norm(value))
        uses_own_norm = (
            magnitude > MIN_RELATIVE_GRADIENT * rms_gradient and engine.work < SPARE_WORK
        )
        return (
            TARGET_FRACTION
            * gradient_rtol
            * (magnitude if uses_own_norm else max(rms_gradient, magnitude))
        )

    result = estimator.run(get_target_error, budget)

    fitted = engine.evaluate_model(model, 0.0, -1, readout.to_device(readout.points))[
        "gradient"
    ].values()
    scale, change = estimator.quantity.path_scale[0], result.value[0] - fitted[0, :dim]
    # James-Stein shrinkage: a difference that is mostly noise leaves the model as it is.
    noise, signal = (np.sum(np.square(item * scale)) for item in (result.standard_error[0], change))
    shrinkage = max(1 - noise / signal, 0) if signal else 0.0
    response = _compute_free_fraction(model, readout.points)
    if not (shrinkage and response):
        return model, result.error[0] + np.abs(change)
    # Near a Dirichlet boundary the correction is divided by a small response, so it must be local.
    radius = response * ANCHOR_RADIUS * math.sqrt(dim) * np.r_[scale, model.diagnostics.scale[dim:]]
    anchor = Anchor(
        dtype=equation.dtype,
        centre=equation.centre,
        slope=np.pad(shrinkage * change / response, (0, equation.state_dim - dim)),
        inverse_radius=1 / radius,
        duration=float(model.nodes[1]),
    )
    return model.replace(anchor=anchor), result.error[0] + (1 - shrinkage) * np.abs(change)


def _measure_gradient_rms(estimator: Multilevel) -> float:
    """Return the RMS of the model's gradient, weighted to undo importance sampling."""
    engine, model, squares = estimator.engine, estimator.readout.model, []
    for n in estimator.measured_nodes:
        visit = estimator.snapshots[n]
        grads = engine.evaluate_model(model, estimator.pilot_nodes[n], 1, visit.x)[
            "gradient"
        ].values()
        squared_norms = finite_or_zero(np.square(grads[:, : engine.equation.dim]).sum(1))
        weights = finite_or_zero(np.abs(visit.adjoint.values()))
        squares.append(weights @ squared_norms / (weights.sum() or 1))
    return math.sqrt(np.mean(squares))


def _compute_free_fraction(model: ValueFunction, x: Array) -> float:
    """Return the fraction of a correction at `x` that appears in the model's output."""
    if model.body.is_constrained:
        return 0.0
    if not model.edge:
        return 1.0
    layers = model.approximant.bind(model.tensors)
    return float(
        conditioned.compute_free_fraction(
            layers, tf.constant(x), tf.zeros([], tf.float64), False
        ).u[0]
    )
