"""Fit log u to non-negative targets that may be exactly zero, by Poisson regression.

Ahead of a front that grows from compact data, an error of least squares would start a front of its
own. The quasi-likelihood sum(v - target * log v) is convex in the head, accepts zeros, and matches
the targets' mass under every basis function, so the model's tail stays as small as theirs.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.types import Arrays, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._fitting import splitting
from highdim_tf._fitting.regression import MIN_KERNEL_NORM
from highdim_tf._fitting.ridge import compute_gram, run_and_sum
from highdim_tf._fitting.sweep import Step
from highdim_tf._model.approximant import Approximant
from highdim_tf._model.bodies import LinearHeads, TanhUnits
from highdim_tf._model.features import PAYOFF
from highdim_tf._model.links import Link
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation import kernels, model_eval
from highdim_tf._simulation.blocks import block, composite
from highdim_tf._simulation.replicas import Shards
from highdim_tf._simulation.scheme import to_float64

# The ridge penalty, and the gains below which Newton's method stops for the predictor and for the
# corrector, all relative to the targets' sum.
PENALTY, PREDICTOR_TOLERANCE, CORRECTOR_TOLERANCE = 1e-7, 1e-4, 1e-6
MAX_ITERATIONS = 60
# Targets below the first fraction of their mean are replaced by the second. The model's own errors
# in the tail are then dropped in each step, before they grow.
CUTOFF_FRACTION, FLOOR_FRACTION = 3e-5, 3e-8
_correct = block(splitting.compute_corrector)


class PoissonRegression:
    """Fits each step's head by Newton's method, starting from the next step's."""

    def __init__(self, model: ValueFunction) -> None:
        body = model.body
        assert isinstance(body, LinearHeads) and isinstance(body.units[0], TanhUnits)
        kernel = body.units[0].kernel
        # The regressors are the constant and the bounded units. A polynomial would extrapolate to a
        # spurious population beyond the training points, and log g is not finite.
        self.columns = np.r_[0, len(kernel) + np.flatnonzero(np.abs(kernel[PAYOFF]) < 1e-4)]
        steepness = np.linalg.norm(kernel, axis=0).clip(MIN_KERNEL_NORM)
        self.penalties = PENALTY * np.r_[np.zeros(len(kernel)), steepness**2][self.columns]

    def fit(self, step: Step) -> Arrays:
        predicted, _ = step.run_predictor(_compute_predictor)
        rows = model_eval.select_keys(predicted, "basis", "weight") | {"main": step.paths.main}
        self._fit_head(step, step.n + 1, rows | {"target": predicted["guess"]}, PREDICTOR_TOLERANCE)
        t = step.engine.equation.to_time(step.start, 1)
        target = step.run_corrector(_compute_corrector, predicted, t=t)["target"]
        loss = self._fit_head(step, step.n, rows | {"target": target}, CORRECTOR_TOLERANCE)
        return step.build_report(predicted, loss)

    def _fit_head(
        self, step: Step, initial_node: int, rows: dict[str, Shards], tolerance: float
    ) -> dict[str, Shards]:
        """Set the step's head, starting from that of `initial_node`, and return its loss."""
        engine, body, columns = step.engine, step.model.body, self.columns
        initial = body.get_step(initial_node)["heads"][:, 0]
        head, change = np.zeros((2, len(initial)))
        head[columns] = initial[columns]
        if initial_node == len(step.model.nodes) - 1:
            # That head reproduces log g. Start from the targets' mean instead.
            outputs = engine.run(_compute_objective, head=0 * head, **rows)
            sums = (engine.replicas.sum_shards(outputs[name]) for name in ("objective", "totals"))
            head[0] = np.log(np.divide(*(each[1] for each in sums)))
        min_objective, is_last, accepted = np.inf, False, None
        for _ in range(MAX_ITERATIONS):
            trial = head + change
            outputs = engine.run(_compute_objective, head=trial, **rows)
            engine.cost.add(elements=rows["basis"].size * len(head))
            objective, mass = engine.replicas.sum_shards(outputs["objective"])
            penalties = mass * self.penalties
            objective += penalties @ trial[columns] ** 2 / 2
            if is_better := objective < min_objective:
                head, min_objective, accepted = trial, objective, outputs
            if is_last:
                break
            if not is_better:
                change /= 4
                continue
            newton_rows = {"weight": outputs["curvature"], "target": outputs["change"]}
            gram = run_and_sum(engine, compute_gram, features=rows["basis"], **newton_rows)
            descent = gram[columns, -1] - penalties * head[columns]
            hessian = gram[np.ix_(columns, columns)] + np.diag(penalties)
            change[columns] = np.linalg.lstsq(hessian, descent)[0]
            is_last = descent @ change[columns] < tolerance * mass
        body.set_step(step.n, {"heads": np.outer(head, [1, 0, 0])})
        return accepted or outputs


@composite
def _compute_predictor(
    equation: Equation, approximant: Approximant, main: Tensor, **step: Any
) -> Tensors:
    outputs = splitting.compute_predictor(equation, approximant, **step)
    design = kernels.build_design(equation, approximant, x=step["x"], weights=step["weights"])
    rows = _weight_rows(equation, guess=outputs["guess"], features=design["features"], main=main)
    return outputs | rows | {"basis": design["basis"]}


@block
def _weight_rows(equation: Equation, guess: Tensor, features: Tensor, main: Tensor) -> Tensors:
    """Return `splitting.compute_row_weights` with the weight 1 on every finite row."""
    return splitting.compute_row_weights(Link(dtype=equation.dtype), guess, guess, features, main)


@composite
def _compute_corrector(
    equation: Equation,
    approximant: Approximant,
    x: Tensor,
    weights: Tensors,
    at: Tensors,
    at_g: bool,
    with_source: bool,
    **step: Any,
) -> Tensors:
    current = model_eval.evaluate_all(equation, approximant, x, weights, at, at_g, with_source)
    current = model_eval.select_keys(current, *splitting.END_OUTPUTS)
    return _correct(equation, current=current, **step)


def _compute_objective(
    equation: Equation, basis: Tensor, head: Tensor, target: Tensor, weight: Tensor, main: Tensor
) -> Tensors:
    """Return the `objective` and the targets' sum, and each row's `curvature` and Newton `change`.

    The curvature of a row is v. Its mean with the target is as good at the optimum, and elsewhere
    limits the change of log v to 2.
    """
    target = tf.nn.relu(zero_non_finite(target))
    mean = tf.reduce_mean(target) + np.finfo(np.float32).tiny
    target = tf.where(target > CUTOFF_FRACTION * mean, target, FLOOR_FRACTION * mean)
    log_v = zero_non_finite(tf.linalg.matvec(to_float64(basis), head))
    v = tf.exp(log_v)
    return splitting.compute_loss(target - v, weight, main) | {
        "objective": splitting.sum_columns(weight * (v - target * log_v), weight * target),
        "curvature": weight * (v + target) / 2,
        "change": 2 * (target - v) / (v + target),
    }
