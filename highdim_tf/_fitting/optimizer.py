"""The optimizer's state between rounds of labels, and the host's part of a round."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Arrays
from highdim_tf._fitting import network_design as design
from highdim_tf._fitting.descent import GROUPS_PER_STEP, PATHS_PER_GROUP, Descent, NetworkLayout
from highdim_tf._fitting.labels import Labels
from highdim_tf._fitting.last_layer import LastLayer, can_solve_last_layer
from highdim_tf._fitting.soap import average_replicas, initialise_optimizer, update_bases
from highdim_tf._fitting.training_plan import TrainingPlan, solves_last_layer
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards

WARM_UP_STEPS = 8
# The quadratic form and the dense layers would fit more noise than signal in many problems. They
# stay frozen until the loss gradients in the form from two rounds have this cosine, which noise
# does not reach.
MIN_COSINE = 0.3
# A step's operations, its passes over the weights, and its cost in evaluations of its batch.
STEP_OPERATIONS, STEP_PASSES, STEP_EVALUATIONS = 600, 8, 5


class Optimizer:
    """Trains the network `model` from `weights`, except for the names in `frozen`.

    `row_weights`, `[step, path]`, scale the labels in the loss. Each device takes a round's
    steps on its own labels, and the results are averaged.
    """

    def __init__(
        self,
        engine: Engine,
        model: ValueFunction,
        weights: Arrays,
        frozen: tuple[str, ...],
        plan: TrainingPlan,
        row_weights: Array,
        rng: np.random.Generator,
    ) -> None:
        self.engine, self.model, self.frozen, self.plan, self.rng = engine, model, frozen, plan, rng
        self.layout = NetworkLayout(
            tuple((name, weights[name].shape) for name in design.TRAINED_WEIGHTS)
        )
        self.assign(self.layout.flatten(weights, engine.dtype))
        self.state, self.bases = initialise_optimizer(self.layout, engine.dtype)
        self.state["flat"] = self.flat
        self.row_weights = row_weights
        self.duals = np.linalg.pinv(model.body.modes[:-1], 1e-3).T
        is_low_dim = solves_last_layer(engine.equation.state_dim)
        self.solves_last_layer = is_low_dim and can_solve_last_layer(weights)
        self.losses: list[float] = []
        # The gradients of the loss in the quadratic form, in the last two rounds.
        self.gradients: list[Array] = []

    @property
    def weights(self) -> Arrays:
        return self.layout.unflatten(self.flat)

    def assign(self, flat: Array) -> None:
        """Set the model's weights. The steps continue from their own last iterate."""
        self.flat = flat.astype(self.engine.dtype)
        self.model.body.assign(**self.weights)

    def run_round(self, labels: Labels, rate: float, amplitude: float) -> None:
        self.finish_round(self.prepare_round(labels, rate, amplitude, xla=False)())
        if self.solves_last_layer:
            self.solve_last_layer(self.create_last_layer(amplitude), labels)

    def create_last_layer(self, amplitude: float) -> LastLayer:
        assert self.model.progress
        # Descent does not update the constant, so it has no step scale.
        scales = self._compute_scales(amplitude) | {"affine": np.array([10 * amplitude, 1])}
        uses_gradients = self.model.progress.trusts_gradients
        return LastLayer(self.engine, self.model, self.weights, scales, uses_gradients)

    def solve_last_layer(self, solver: LastLayer, labels: Labels) -> float:
        """Assign the last layer that `solver` fits with `labels`, and return the loss before."""
        solved, loss = solver.fit(labels)
        self.assign(self.layout.flatten(self.weights | solved, self.engine.dtype))
        self.state["flat"] = self.flat
        return loss

    def prepare_round(
        self,
        labels: Labels,
        rate: float,
        amplitude: float,
        hidden_factor: float = 1,
        xla: bool = True,
    ) -> Callable[[], dict[str, Shards]]:
        """Count a round's work, and return a function for its steps, which any thread may call.

        `rate` is relative to a weight's expected magnitude if u varies by `amplitude`. The hidden
        layers take `hidden_factor` times that rate.
        """
        engine, model, layout, plan = self.engine, self.model, self.layout, self.plan
        assert model.progress
        modes, xla = model.body.modes[:-1], xla and plan.uses_xla
        # Noise in the coefficient of g moves all of u, so least squares sets it where possible.
        frozen = (*self.frozen, *["affine"] * self.solves_last_layer)
        factors: dict[str, Any] = dict.fromkeys(design.TRAINED_WEIGHTS, 1)
        factors |= dict.fromkeys(design.HIDDEN_WEIGHTS, hidden_factor)
        ramp = np.arange(1, plan.iterations + 1) / (1 if self.losses else WARM_UP_STEPS)
        picks, duals = self._sample_groups(), self.duals
        # A batch sees only a few times. Its Newton step is as long as none overshoots.
        times = picks // (plan.paths // PATHS_PER_GROUP)
        gain = 1 / np.linalg.eigvalsh(modes[times] @ duals[times].mT).max()
        inputs = {
            "units": layout.flatten(
                self._compute_scales(amplitude) | dict.fromkeys(frozen, np.zeros(())), float
            ),
            "factors": layout.flatten(factors, float),
            "rates": rate * ramp.clip(max=1),
            "duals": gain * duals,
            "row_weights": self.row_weights,
            "amplitude": np.array(amplitude),
        }
        inputs = {name: each.astype(engine.dtype) for name, each in inputs.items()}
        self._count_round(xla)
        take_steps = partial(
            engine.kernels.run,
            Descent(layout),
            model.approximant,
            table=labels.table,
            weights=model.tensors,
            state=self.state,
            bases=self.bases,
            plan=inputs | {"picks": picks},
            trusts_gradients=model.progress.trusts_gradients,
            xla=xla,
        )

        def run_on_device() -> dict[str, Shards]:
            # A device scope is local to its thread.
            with tf.device(labels.table[0].device):
                return take_steps()

        return run_on_device

    def finish_round(self, outputs: dict[str, Shards]) -> None:
        """Average the `outputs` of a round's steps over the devices, and assign the weights."""
        means = average_replicas(self.engine.replicas, outputs)
        self.losses.append(float(means.pop("loss")))
        self.assign(means.pop("weights"))
        form_gradient = self.layout.unflatten(means.pop("gradient"))["quadratic"]
        self.gradients = [*self.gradients[-1:], form_gradient.astype(np.float64)]
        self.state, self.bases = update_bases(self.layout, means, self.bases)

    def try_unfreezing(self) -> bool:
        """Return whether the last two gradients agree, and if so unfreeze all weights."""
        if not self.frozen or len(self.gradients) < 2:
            return False
        left, right = self.gradients
        if np.vdot(left, right) > MIN_COSINE * np.linalg.norm(left) * np.linalg.norm(right):
            self.frozen = ()
        return not self.frozen

    def _compute_scales(self, amplitude: float) -> Arrays:
        model = self.model
        assert model.progress
        return design.compute_step_scales(
            model.progress.blocks, model.diagnostics.importance, self.plan.units, amplitude
        )

    def _count_round(self, xla: bool) -> None:
        cost, layout, start_work = self.engine.cost, self.layout, self.engine.work
        steps = self.plan.iterations * self.engine.replicas.local_count
        elementwise, products = self.model.cost_per_point
        points = STEP_EVALUATIONS * GROUPS_PER_STEP * PATHS_PER_GROUP
        cost.add(
            operations=steps * STEP_OPERATIONS,
            elements=steps * (points * elementwise + STEP_PASSES * sum(layout.sizes)),
            products=steps * (points * products + layout.multiply_adds),
        )
        if xla:
            cost.count_as_fused(start_work)

    def _sample_groups(self) -> Array:
        """Return path groups `[iteration, GROUPS_PER_STEP]`, spread evenly over time and paths."""
        step_count, per_time = len(self.model.nodes) - 1, self.plan.paths // PATHS_PER_GROUP
        count = self.plan.iterations * GROUPS_PER_STEP
        # Consecutive multiples of the golden ratio are spread evenly.
        order = np.argsort(np.argsort(np.arange(step_count) * 0.618034 % 1))
        positions = np.arange(count) + self.rng.integers(step_count)
        time_indices = order[positions % step_count]
        # Each time starts at its own group, so that one batch has different paths.
        path_groups = (positions // step_count + positions % step_count) % per_time
        return np.asarray(time_indices * per_time + path_groups, np.int32).reshape(
            -1, GROUPS_PER_STEP
        )
