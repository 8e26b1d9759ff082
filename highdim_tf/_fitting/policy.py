"""Fit a policy network to the optimal controls at a sample of points.

A small network of t and x is far cheaper to evaluate than a search on the Hessian, and averages the
Hessian's noise. Its loss at each point is a local model of the regret in the Hamiltonian.
"""

from dataclasses import dataclass, replace

import keras
import numpy as np
import tensorflow as tf

from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._fitting.trainer import Objective, Trainer, create_cosine_decay
from highdim_tf._model.features import PAYOFF
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job

# Paths evaluate the policy at every substep, so it is narrow.
UNIT_COUNT = 24
# Its inputs are x and this many of the value function's most important features.
FEATURE_COUNT = 3
# Inputs are clipped at this many standard deviations, beyond which there is no data.
INPUT_LIMIT = 5.0
ITERATIONS, PEAK_RATE, BATCH_SIZE, ROW_COUNT = 4000, 2e-2, 256, 2**15
# Each point's weight in the loss is capped at this quantile of all weights.
LOSS_CLIP_QUANTILE = 0.98
# Controls that vary by less than this fraction of their magnitude count as constant.
MIN_RELATIVE_SCALE = 1e-3


@dataclass
class PolicyTargets:
    """Training rows. An error e in a `control` entry costs `slope` |e| + `curvature` e^2 / 2."""

    s: Array
    x: Array
    control: Array
    slope: Array
    curvature: Array


class PolicyFit:
    """Fits the successive policies of one solve, with one compiled training loop."""

    def __init__(self, job: Job) -> None:
        self.job, self.dtype = job, job.engine.dtype
        assert job.engine.equation.feedback
        self.bounds = job.engine.equation.feedback.bounds
        self.trainer: Trainer | None = None

    def fit(
        self, equation: Equation, model: ValueFunction, targets: PolicyTargets, label: str
    ) -> Traced:
        """Return the frozen policy, from t and x to `control`, that fits `targets`."""
        weights = self.job.run_checkpointed(label, self._train, equation, model, targets, label)

        def policy(given: Tensors) -> Tensors:
            s = tf.zeros([], self.dtype)
            if "t" in given:
                s = tf.abs(given["t"] - equation.to_time(0))
            inputs = _build_inputs(equation, model, s, given["x"], weights)
            control = weights["centre"] + weights["spread"] * _evaluate_network(weights, inputs)
            return {"control": self.bounds.clip(control)}

        roles = ["x"] if equation.is_stationary else ["t", "x"]
        return Traced.from_function(policy, equation.binder.make_specs(roles))

    def _train(
        self, equation: Equation, model: ValueFunction, targets: PolicyTargets, label: str
    ) -> Arrays:
        job, replicas, rng = self.job, self.job.engine.replicas, self.job.create_rng(label)
        targets = _clip_targets(targets)
        units = replicas.broadcast(self._compute_normalisation(model, targets))
        centre, std = units["centre"], units["spread"]
        slope, curvature = targets.slope * std, targets.curvature * std**2
        # The loss weights have heavy tails, so rows are sampled in proportion to their square
        # roots.
        loss_weights = (slope + curvature / 2).sum(1) + np.finfo(float).tiny
        probabilities = np.sqrt(loss_weights) / np.sqrt(loss_weights).sum()
        rows = rng.choice(
            len(loss_weights),
            ROW_COUNT // replicas.local_count * replicas.local_count,
            p=probabilities,
        )
        scale = 1 / (probabilities[rows, None] * loss_weights.sum())
        s, x = targets.s[rows].astype(self.dtype), targets.x[rows]
        columns = {
            "inputs": np.asarray(_build_inputs(equation, model, s, x, units)),
            "target": (targets.control[rows] - centre) / std,
            "slope": slope[rows] * scale,
            "curvature": curvature[rows] * scale,
            "floor": np.where(targets.control[rows] <= self.bounds.low, 0, -np.inf),
            "ceiling": np.where(targets.control[rows] >= self.bounds.high, 0, np.inf),
            "weight": np.ones(len(rows)),
        }
        data = {
            name: job.engine.to_device(column, replicas.local_count)
            for name, column in columns.items()
        }
        importance = np.r_[
            1, 1, np.full(equation.state_dim, equation.state_dim**-0.5), units["importance"]
        ]
        initial_weights = replicas.broadcast(
            _initialise_weights(importance, len(centre), rng, self.dtype)
        )
        if self.trainer is None:
            rates, adam = [create_cosine_decay(PEAK_RATE, ITERATIONS)], keras.optimizers.Adam()
            self.trainer = Trainer(
                replicas, adam, rates, Objective(_compute_residual), initial_weights, data
            )
        self.trainer.restart(initial_weights)
        self.trainer.train(job, data, range(ITERATIONS), BATCH_SIZE, rng)
        return units | self.trainer.weights

    def _compute_normalisation(self, model: ValueFunction, targets: PolicyTargets) -> Arrays:
        """Return the controls' mean `centre`, their `spread`, and the feature selector `pick`."""
        control = targets.control
        magnitude = np.sqrt(np.mean(control**2, 0))
        weight = targets.slope + targets.curvature * magnitude + np.finfo(float).tiny
        centre = np.average(control, 0, weight)
        std = np.sqrt(np.average((control - centre) ** 2, 0, weight))
        std = np.maximum(
            std, MIN_RELATIVE_SCALE * np.where(magnitude > 0, magnitude, self.bounds.scale)
        )
        importance = np.array(model.diagnostics.importance)
        importance[[0, PAYOFF]] = 0
        chosen = np.argsort(-importance, kind="stable")[:FEATURE_COUNT]
        selection = np.eye(len(importance))[:, chosen] * (importance[chosen] > 0)
        units = {
            "centre": centre,
            "spread": std,
            "pick": selection,
            "importance": importance[chosen],
        }
        return {name: array.astype(self.dtype) for name, array in units.items()}


def _clip_targets(targets: PolicyTargets) -> PolicyTargets:
    """Cap the rows' loss weights. Where a model extrapolates, one row could outweigh all others."""
    magnitude = np.median(np.abs(targets.control), 0)
    loss_weights = targets.slope + targets.curvature * np.where(magnitude > 0, magnitude, 1)
    loss_weights = loss_weights.sum(1, keepdims=True) + np.finfo(float).tiny
    factor = np.minimum(np.quantile(loss_weights, LOSS_CLIP_QUANTILE) / loss_weights, 1)
    return replace(targets, slope=factor * targets.slope, curvature=factor * targets.curvature)


def _build_inputs(
    equation: Equation, model: ValueFunction, s: Tensor, x: Tensor, units: Arrays
) -> Tensor:
    """Return the network's inputs at the path time `s`, a scalar or one per row of `x`.

    g is excluded, since it may be kinked or undefined.
    """
    zeros = tf.zeros_like(x[:, 0])
    features, scaled, _ = model.features.linearise(tf.convert_to_tensor(x), zeros)
    time_left = tf.nn.relu(1 - s / equation.horizon) * (not equation.is_stationary) + zeros
    # The influence of g spreads with the square root of the remaining time.
    times = 3 * tf.stack([time_left, tf.sqrt(time_left)], 1) - 1.5
    return tf.clip_by_value(
        tf.concat([times, scaled, features @ units["pick"]], 1), -INPUT_LIMIT, INPUT_LIMIT
    )


def _evaluate_network(weights: Tensors, inputs: Tensor) -> Tensor:
    first = tf.tanh(tf.nn.bias_add(inputs @ weights["first"], weights["first_bias"]))
    second = tf.tanh(tf.nn.bias_add(first @ weights["second"], weights["second_bias"]))
    return tf.nn.bias_add(second @ weights["head"] + inputs @ weights["linear"], weights["bias"])


def _initialise_weights(
    importance: Array, size: int, rng: np.random.Generator, dtype: str
) -> Arrays:
    """Return weights that give the mean control, with inputs scaled by their `importance`."""
    input_scales = importance[:, None] / np.linalg.norm(importance)
    weights = {
        "first": input_scales * rng.standard_normal((len(importance), UNIT_COUNT)),
        "first_bias": rng.normal(0, 0.7, UNIT_COUNT),
        "second": rng.normal(0, UNIT_COUNT**-0.5, (UNIT_COUNT, UNIT_COUNT)),
        "second_bias": np.zeros(UNIT_COUNT),
        "head": np.zeros((UNIT_COUNT, size)),
        "linear": np.zeros((len(importance), size)),
        "bias": np.zeros(size),
    }
    return {name: array.astype(dtype) for name, array in weights.items()}


def _compute_residual(weights: Tensors, batch: Tensors) -> tuple[Tensor, None]:
    """Return the square root of each row's regret. Overshooting a target on a bound is free."""
    error = _evaluate_network(weights, batch["inputs"]) - batch["target"]
    error = tf.minimum(tf.maximum(error, batch["floor"]), batch["ceiling"])
    regret = batch["slope"] * tf.abs(error) + batch["curvature"] / 2 * tf.square(error)
    return tf.sqrt(tf.reduce_sum(regret, 1) + np.finfo(np.float32).eps ** 2), None
