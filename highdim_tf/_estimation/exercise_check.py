"""Check on sampled paths that a coarse level gains from its shifted exercise boundary.

The shift assumes a stopping region that is wide beside a step's displacement. At a narrow peak of
the obstacle it stops paths that would reach the peak later, and extrapolation would mistake that
loss for a bias of the time step.
"""

from dataclasses import replace

import numpy as np

from highdim_tf._core.types import Arrays
from highdim_tf._estimation.error_model import SIGNIFICANCE_FACTOR
from highdim_tf._estimation.moments import compute_best_weights, compute_covariance
from highdim_tf._estimation.reductions import compute_second_moments, concatenate_columns
from highdim_tf._estimation.residual import Level, simulate_residual
from highdim_tf._estimation.richardson import Richardson
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job

PATH_COUNT = 1024


def check_boundary_shifts(
    job: Job, model: ValueFunction, richardson: Richardson, label: str
) -> Richardson:
    """Return `richardson`, without boundary shifts if they lower its coarsest level's value."""
    if not richardson.has_boundary_shifts:
        return richardson
    level, rng = richardson.levels[2], job.create_rng(label, "shifts")
    gain = job.run_checkpointed(f"{label}-shifts", lambda: _measure_gain(job, model, level, rng))
    if not gain["mean"] < -SIGNIFICANCE_FACTOR * gain["standard_error"]:
        return richardson
    reason = f"shifting the exercise boundary loses {-gain['mean']:.2g}"
    job.record_decision("estimator", "use the model's exercise rule on all levels", reason)
    model.diagnostics.has_narrow_stopping_region = True
    return richardson.for_narrow_stopping_region(job.engine.equation)


def _measure_gain(job: Job, model: ValueFunction, level: Level, rng: np.random.Generator) -> Arrays:
    """Return the `mean` and `standard_error` of `level` less its value without the shift."""
    engine = job.engine
    x = engine.sample_starts(PATH_COUNT, rng, model.feature_count)
    start = engine.evaluate_model(model, 0, 1, engine.apply_event_moves(x, 0), rng)
    noise, seed = engine.sample_noise(x, level.fine_nodes, rng), int(rng.integers(2**63))
    sums = [
        simulate_residual(engine, model, each, start, noise, seed, arrival=x).sums
        for each in (level, replace(level, boundary_shift=0))
    ]
    moments = compute_second_moments(engine, concatenate_columns(engine, sums))
    covariance, path_count = compute_covariance(moments), moments[0, 0]
    weights = compute_best_weights(covariance, np.array([1.0, -1.0]))
    return {
        "mean": moments[0, 1:] @ weights / path_count,
        "standard_error": np.sqrt(np.maximum(weights @ covariance @ weights, 0) / path_count),
    }
