"""Transfer the estimate at x0 to the model, and tabulate u at x0 with its error over time."""

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._estimation.extrapolation import Extrapolation
from highdim_tf._estimation.point import PointEstimator, evaluate_continuation
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation.engine import Engine

# A shift with a smaller response, due to a boundary or an event, would distort u elsewhere.
MIN_RESPONSE = 0.02


def match_start_value(engine: Engine, model: ValueFunction, value: float) -> None:
    """Shift the first step of `model` so that its continuation value at x0 is `value`."""
    fitted = evaluate_continuation(engine, model)
    start = model.body.get_step(0) if engine.equation.has_dirichlet_or_events else None
    gap = value - fitted
    model.shift_initial_value(fitted, value)
    if start and gap:
        response = (evaluate_continuation(engine, model) - fitted) / gap
        model.body.set_step(0, start)
        if abs(response) > MIN_RESPONSE:
            model.shift_initial_value(fitted, fitted + gap / response)


def inherit_estimates(engine: Engine, model: ValueFunction, old: ValueFunction) -> None:
    """Give the refitted `model` the value of `old` at x0, and errors that cover those of `old`."""
    x = engine.tile_x0()
    match_start_value(engine, model, evaluate_continuation(engine, old))
    u = np.array([engine.evaluate_model(model, s, -1, x)["u"].values()[0] for s in model.nodes])
    old_u, errors = old.diagnostics.track
    errors = errors + np.abs(np.interp(old.nodes, model.nodes, u) - old_u)
    # Toward g the error does not fall in proportion to the time left.
    interpolated = np.interp(model.nodes[:-1], old.nodes[:-1], errors[:-1])
    model.diagnostics.track = np.stack([u, np.r_[interpolated, 0]])


def compute_track(point: PointEstimator, answer: Extrapolation) -> Array:
    """Return `[2, node]`: u at x0, and its error, interpolated from a few measured nodes."""
    engine, model, nodes = point.engine, point.model, point.model.nodes
    x = engine.tile_x0()
    u = np.array([engine.evaluate_model(model, s, -1, x)["u"].values()[0] for s in nodes])
    # The remainder's paths use the model's grid, so the grid's error comes from the estimator.
    grid_error = abs(answer.continuation - point.fitted) * (1 - nodes / nodes[-1])
    errors = np.interp(nodes, *point.remainder["track"]) + grid_error + answer.error_parts.total
    errors[0], errors[-1] = answer.error_parts.total + abs(u[0] - answer.value), 0
    return np.stack([u, errors])
