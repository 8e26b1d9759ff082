"""Evaluate the fitted densities of several times as one function of t and x, and export it."""

import os
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._density.model import DensityModel
from highdim_tf._equation.clock import TIME_TOLERANCE, Clock
from highdim_tf._solution.export import write_saved_model


def evaluate_models(
    models: dict[float, DensityModel], t: Tensor, x: Tensor, with_gradient: bool = False
) -> Tensors:
    """Return `log_density` and `covered` at float64 rows `x` and times `t`, `[row]`.

    Between the times of `models`, p is interpolated linearly and no point is covered.
    `with_gradient` adds p as `u`, and its gradient `grad_u`.
    """

    def evaluate(model: DensityModel) -> list[Tensor]:
        values = model.evaluate(x)
        return [values, *(tf.gradients(values, x) if with_gradient else ())]

    def create_zeros() -> list[Tensor]:
        return [tf.zeros_like(t), tf.zeros_like(x)][: 1 + with_gradient]

    times = sorted(models)
    gaps = np.diff([times[0] - 1, *times, times[-1] + 1])
    t = tf.clip_by_value(t, times[0], times[-1])
    terms, gradients, covered = [], [], tf.zeros_like(t, tf.bool)
    for time, before, after in zip(times, gaps[:-1], gaps[1:], strict=True):
        weight = 1 - tf.maximum((time - t) / before, (t - time) / after)
        # A rounded t must not mix in a neighbour, whose density may be far larger.
        weight = tf.where(weight > len(times) * TIME_TOLERANCE, weight, np.float64(0))
        own = partial(evaluate, models[time])
        values, *scores = (
            own() if len(times) == 1 else tf.cond(tf.reduce_any(weight > 0), own, create_zeros)
        )
        terms.append(values + tf.math.log(weight))
        gradients += [tf.math.multiply_no_nan(each, tf.exp(terms[-1])[:, None]) for each in scores]
        is_own = tf.abs(t - time) <= TIME_TOLERANCE * (times[-1] - times[0])
        covered |= is_own & (values >= models[time].threshold)
    results = {"log_density": tf.reduce_logsumexp(terms, 0), "covered": covered}
    if with_gradient:
        results |= {"u": tf.exp(results["log_density"]), "grad_u": tf.add_n(gradients)}
    return results


def export_models(
    models: dict[float, DensityModel], ts: list[float], dtype: str, path: str | os.PathLike[str]
) -> None:
    """Write the signatures of a `PIDESolution`'s export, with the extra output `log_density`."""
    dim = len(next(iter(models.values())).support.scale)
    time_dtype = "float64" if len(ts) > 1 and Clock((ts[0], ts[-1]), dtype).origin else dtype

    def trace(selected: dict[float, DensityModel], *specs: Any) -> Any:
        def evaluate(*inputs: Tensor) -> Tensors:
            *times, x = (tf.cast(each, tf.float64) for each in inputs)
            t = sum((tf.reshape(each, [-1]) for each in times), tf.zeros_like(x[:, 0]))
            return evaluate_models(selected, t, x, with_gradient=True)

        return tf.function(evaluate, autograph=False).get_concrete_function(*specs)

    def build_module(names: dict[str, str]) -> tuple[tf.Module, dict[str, Any]]:
        module, points = tf.Module(), tf.TensorSpec([None, dim], dtype, names["x"])
        module.ts = tf.Variable(np.array(ts), trainable=False)
        signatures = {f"step_{ts.index(t)}": trace({t: each}, points) for t, each in models.items()}
        time = tf.TensorSpec(None, time_dtype, names["t"])
        return module, signatures | {"serving_default": trace(models, time, points)}

    request = {"t": np.array(ts[-1:], time_dtype), "x": np.zeros((1, dim), dtype)}
    write_saved_model(path, ["t", "x"], build_module, [request])
