"""Train one Keras network per time step with an optimizer, as the deep splitting papers do."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._fitting import splitting
from highdim_tf._fitting.freezing import build_objective, freeze_network
from highdim_tf._fitting.ridge import compute_gram
from highdim_tf._fitting.sweep import Step
from highdim_tf._fitting.trainer import Trainer
from highdim_tf._model.approximant import Approximant
from highdim_tf._model.bodies import NetworkPerStep, name_parameters
from highdim_tf._model.features import Inputs
from highdim_tf._model.time_basis import Instant, TimeBasis
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job
from highdim_tf._simulation import model_eval
from highdim_tf._simulation.replicas import Shards
from highdim_tf._simulation.scheme import to_float64

# The predictor gets 1 / this of a step's iterations, and the corrector the rest.
PREDICTOR_DIVISOR = 3
# Limits on the change of the output's scale per step; a larger change would undo the warm start.
RESCALING_RANGE = (0.5, 2)


def build_per_step_model(job: Job, model: ValueFunction, network: Any) -> ValueFunction:
    """Return `model` with one copy of `network` per step instead of its linear heads."""
    equation, node_count = job.engine.equation, len(model.nodes)
    dtype = equation.dtype
    traced, initial_weights = freeze_network(
        network, equation.state_dim, model.features.count, dtype, job.seed
    )
    body = NetworkPerStep(
        dtype=dtype,
        network=traced,
        parameters=[
            np.stack([a] * node_count)
            for a in job.engine.replicas.broadcast(initial_weights).values()
        ],
        affine=np.tile(np.array([0, 0, 1], dtype), (node_count, 1)),
    )
    return model.replace(body=body, time_basis=TimeBasis.from_nodes(equation, model.nodes, 2))


@dataclass
class Schedule:
    """The optimizer settings of `StepTraining`."""

    optimizer: keras.optimizers.Optimizer
    # For the first step and for later ones. Without rates the optimizer keeps its own.
    iterations: tuple[int, ...]
    rates: list[LearningRateSchedule]
    batch_size: int
    abstol: float
    may_shift: bool


class StepTraining:
    """Trains each step's network, warm-started from the next step's."""

    def __init__(self, job: Job, model: ValueFunction, schedule: Schedule, label: str) -> None:
        assert isinstance(model.body, NetworkPerStep)
        self.job, self.model, self.body = job, model, model.body
        self.schedule, self.label = schedule, label
        self.trainer: Trainer | None = None

    def fit(self, step: Step) -> Arrays:
        engine, schedule, n = self.job.engine, self.schedule, step.n
        rng = self.job.create_rng(self.label, "training", n)
        is_later = n < len(self.model.nodes) - 2
        initial_weights = self.body.get_step(n + 1)
        predicted, _ = step.run_predictor(compute_predictor_moments, node=np.int32(n + 1))
        sums = engine.replicas.sum_shards(predicted["sums"])
        affine = self._rescale_output(initial_weights.pop("affine"), sums / sums[0, 0], is_later)
        units = np.r_[affine[:2], sums[0, 0] / (step.x.size * engine.replicas.worker_count)]
        inputs = {"scaled": predicted["scaled"], "indices": predicted["features"]}

        def train(target: Shards, iterations: range) -> Array:
            data = engine.run(
                build_training_rows,
                inputs=inputs,
                target=target,
                weight=predicted["weight"],
                units=units,
            )
            if self.trainer is None:
                objective = build_objective(self.body.network)
                weights = name_parameters(initial_weights.values())
                self.trainer = Trainer(
                    engine.replicas, schedule.optimizer, schedule.rates, objective, weights, data
                )
            if iterations.start == 0:
                self.trainer.restart(name_parameters(initial_weights.values()))
            target_loss, batch_size = schedule.abstol / affine[0] ** 2, schedule.batch_size
            losses = self.trainer.train(
                self.job, data, iterations, batch_size, rng, target_loss, is_later
            )
            if not np.isfinite(losses).all():
                raise DivergenceError("Training reached NaN or infinity. Lower the learning rate.")
            trained = dict(zip(initial_weights, self.trainer.weights.values(), strict=True))
            self.body.set_step(n, trained | {"affine": affine})
            return np.asarray(losses * affine[0] ** 2)

        iteration_count = schedule.iterations[is_later]
        predictor_losses = train(predicted["guess"], range(iteration_count // PREDICTOR_DIVISOR))
        target = step.run_corrector(compute_corrector_target, predicted)["target"]
        corrector_losses = train(
            target, range(iteration_count // PREDICTOR_DIVISOR, iteration_count)
        )
        loss_totals = engine.run(
            compute_network_loss,
            self.model.approximant,
            weights=self.model.tensors,
            node=np.int32(n),
            inputs={name: predicted[name] for name in ("features", "scaled", "g")},
            target=target,
            weight=predicted["weight"],
            main=step.paths.main,
        )
        engine.count_model(self.model, step.x.size, 1)
        return step.build_report(predicted, loss_totals) | {
            "losses": np.r_[predictor_losses, corrector_losses]
        }

    def _rescale_output(self, affine: Array, moments: Array, is_later: bool) -> Array:
        """Return the output's (scale, shift, 0) that gives the warm start the target's moments.

        `moments` are the second moments of 1, the next step's u, and the target.
        """
        (_, old_mean, mean), (_, old_square, square) = moments[0], np.diag(moments)
        scale, shift, _ = affine
        if not self.schedule.may_shift:
            rms, old_rms = np.sqrt([square, old_square])
            growth = np.clip(rms / (old_rms or 1), *RESCALING_RANGE)
            return np.array([scale * growth if is_later else rms or 1, 0, 0])
        std, old_std = np.sqrt(
            np.clip([square - mean**2, old_square - old_mean**2], 1e-12 * square + 1e-60, None)
        )
        growth = np.clip(std / old_std, *RESCALING_RANGE)
        if is_later:
            return np.array([scale * growth, mean + (shift - old_mean) * growth, 0])
        return np.array([std, mean, 0])


def compute_predictor_moments(
    equation: Equation, approximant: Approximant, node: Tensor, main: Tensor, **step: Any
) -> Tensors:
    """Return the network's inputs, and the Gram matrix of 1, u at `node`, and the predictor."""
    layers = approximant.bind(step["weights"])
    outputs = splitting.compute_predictor(equation, approximant, **step)
    inputs = layers.build_design(step["x"])
    pre_activation = _evaluate_network(layers, inputs, node)
    outputs |= splitting.compute_row_weights(
        layers.link, outputs["guess"], pre_activation, inputs["features"], main
    )
    columns = tf.stack([tf.ones_like(pre_activation), pre_activation], 1)
    return outputs | inputs | compute_gram(equation, columns, outputs["weight"], outputs["guess"])


def compute_corrector_target(
    equation: Equation,
    approximant: Approximant,
    main: Tensor,
    predicted: Tensors,
    rule: Tensor,
    control: Tensor | None = None,
    **read: Any,
) -> Tensors:
    step_start = model_eval.evaluate_all(equation, approximant, **read)
    t = tf.cast(read["at"]["when"][2], equation.dtype)
    return splitting.compute_corrector(equation, step_start, t, main, predicted, rule, control)


def build_training_rows(
    equation: Equation, inputs: Tensors, target: Tensor, weight: Tensor, units: Tensor
) -> Tensors:
    """Return the trainer's data, for `units` = (the output's scale, its shift, the mean weight)."""
    scale, shift, mean_weight = tf.unstack(units, 3)
    rows = {"x": inputs["scaled"], "indices": inputs["indices"]}
    rows |= {"target": (target - shift) / scale, "weight": weight / mean_weight}
    return {name: zero_non_finite(tf.cast(each, equation.dtype)) for name, each in rows.items()}


def compute_network_loss(
    equation: Equation,
    approximant: Approximant,
    weights: Tensors,
    node: Tensor,
    inputs: Tensors,
    target: Tensor,
    weight: Tensor,
    main: Tensor,
) -> Tensors:
    return splitting.compute_loss(
        target - _evaluate_network(approximant.bind(weights), inputs, node), weight, main
    )


def _evaluate_network(layers: ValueFunction, inputs: Tensors, node: Tensor) -> Tensor:
    """Return the body's pre-activation at the time step `node`, in float64."""
    s, time_weights = tf.gather(layers.time_basis.nodes, node), tf.constant([1.0, 0.0])
    (output,) = layers.body.call(
        Inputs(**inputs), [Instant(s, tf.stack([node, node]), time_weights)]
    )
    return to_float64(output[:, 0])
