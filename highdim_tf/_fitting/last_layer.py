"""Solve for the network's last layer by least squares, on the labels of several rounds.

In low dimension the basis functions are nearly collinear, so descent needs far more steps than
the budget allows, and the normal equations are small.
"""

import math

import numpy as np
import tensorflow as tf

from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._fitting.descent import VALUE_WEIGHT
from highdim_tf._fitting.labels import Labels, split_label_columns
from highdim_tf._model.approximant import Approximant
from highdim_tf._model.features import Inputs
from highdim_tf._model.network import G_COEFFICIENT, LAST_LAYER
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation.engine import SHARD_ELEMENTS, Engine

# More unknowns than this take longer to solve for than a round of descent takes.
MAX_UNKNOWNS = 2500
# The finite-difference step for the basis, in standard deviations: far above float32 rounding.
DIFFERENCE_STEP = 0.01
# Labels depend on the network that produced them, so each round discounts older ones by this.
FORGETTING_FACTOR = 0.7
# The damping is the first factor times the loss, since labels along a path have correlated noise.
# If the loss exceeds its minimum by the second factor, the last step is reverted and the damping is
# multiplied by the first again.
DAMPING, MAX_LOSS_GROWTH = 10, 1.5
# The coefficient of g is nonlinear in its weights, so a round takes this many Gauss-Newton steps,
# each of which changes it by at most this much.
NEWTON_STEPS, MAX_STEP = 2, 0.7


def can_solve_last_layer(weights: Arrays) -> bool:
    return sum(weights[name].size for name in LAST_LAYER) <= MAX_UNKNOWNS


class LastLayer:
    """The Levenberg-Marquardt method, with each weight's step scaled by its `units`."""

    def __init__(
        self, engine: Engine, model: ValueFunction, start: Arrays, units: Arrays, by_slopes: bool
    ) -> None:
        self.engine, self.model, self.uses_gradients = engine, model, by_slopes
        self.shapes = {name: start[name].shape for name in LAST_LAYER}
        self.centre = self.weights = self._join_weights(start)
        self.min_loss, self.damping = np.inf, DAMPING
        self.units, self.modes = self._join_weights(units), model.body.modes[:-1].astype(np.float64)
        # `[step, basis function or label, the same]`
        self.gram = np.zeros(())

    def fit(self, labels: Labels) -> tuple[Arrays, float]:
        """Return the new weights, and the loss of the old ones on `labels`."""
        gram = self._compute_gram(labels)
        count = len(gram) * self.engine.replicas.sum_workers(labels.values.shape[1])
        augmented = np.c_[self._compute_coefficients(), -np.ones(len(gram))]
        loss = float(np.einsum("ti,tij,tj", augmented, gram, augmented) / count)
        if loss < MAX_LOSS_GROWTH * self.min_loss:
            self.gram, self.min_loss = (
                FORGETTING_FACTOR * self.gram + gram,
                min(loss, self.min_loss),
            )
            self.centre = self.weights
        else:
            self.weights, self.damping = self.centre, DAMPING * self.damping
        for _ in range(NEWTON_STEPS):
            self.weights = self.weights + self._compute_step(self.damping * self.min_loss)
        offsets = np.cumsum([math.prod(shape[1:]) for shape in self.shapes.values()])
        blocks = zip(self.shapes.items(), np.split(self.weights, offsets[:-1], 1), strict=True)
        return {name: block.reshape(shape) for (name, shape), block in blocks}, loss

    def _join_weights(self, arrays: Arrays) -> Array:
        """Return the last layer's `arrays` as one matrix `[mode, basis function]`."""
        parts = (np.broadcast_to(arrays[name], shape) for name, shape in self.shapes.items())
        return np.concatenate([part.reshape(len(part), -1) for part in parts], 1, dtype=np.float64)

    def _compute_coefficients(self) -> Array:
        coefficients = self.modes @ self.weights
        coefficients[:, G_COEFFICIENT] = np.exp(
            coefficients[:, G_COEFFICIENT].clip(max=0)
        ) + coefficients[:, G_COEFFICIENT].clip(0)
        return np.asarray(coefficients)

    def _compute_step(self, noise: float) -> Array:
        """Return one damped Gauss-Newton step, for the damping `noise`."""
        modes, units, coefficients = self.modes, self.units.ravel(), self._compute_coefficients()
        derivatives = np.ones_like(coefficients)
        derivatives[:, G_COEFFICIENT] = coefficients[:, G_COEFFICIENT].clip(max=1)
        gram, right_side = self.gram[:, :-1, :-1], self.gram[:, :-1, -1]
        right_side = modes.T @ (
            derivatives * (right_side - np.einsum("tij,tj->ti", gram, coefficients))
        )
        gram = gram * derivatives[:, None] * derivatives[..., None]
        normal = np.tensordot(modes[:, None] * modes[..., None], gram, (0, 0)).transpose(0, 2, 1, 3)
        normal = normal.reshape(len(units), -1) * np.outer(units, units)
        # The second term is the rounding error of an exact fit.
        penalty = noise + 1e-11 * np.trace(normal)
        normal[np.diag_indices(len(units))] += penalty
        right_side = (
            right_side.ravel() * units - penalty * (self.weights - self.centre).ravel() / units
        )
        self.engine.cost.add(products=4 * len(units) ** 3, elements=4 * normal.size)
        step = (units * np.linalg.solve(normal, right_side)).reshape(self.weights.shape)
        return np.asarray(step / max(np.abs(modes @ step[:, G_COEFFICIENT]).max() / MAX_STEP, 1))

    def _compute_gram(self, labels: Labels) -> Array:
        engine, model, (step_count, path_count) = self.engine, self.model, labels.values.shape
        points_per_step = path_count * (1 + 2 * engine.equation.state_dim * self.uses_gradients)
        basis_size = self.weights.shape[1]
        engine.count_model(model, step_count * points_per_step, 2)
        engine.cost.add(
            elements=3 * step_count * points_per_step * basis_size,
            products=2 * step_count * points_per_step * basis_size**2,
        )
        call_count = min(
            math.ceil(step_count * points_per_step * basis_size / SHARD_ELEMENTS), step_count
        )
        grams = (
            engine.run(
                build_normal_equations,
                model.approximant,
                table=labels.table,
                weights=model.tensors,
                steps=step_indices,
                by_slopes=self.uses_gradients,
            )["gram"]
            for step_indices in np.array_split(np.arange(step_count, dtype=np.int32), call_count)
        )
        return np.concatenate([engine.replicas.sum_shards(each) for each in grams])


def build_normal_equations(
    equation: Equation,
    approximant: Approximant,
    table: Tensor,
    weights: Tensors,
    steps: Tensor,
    by_slopes: bool,
) -> Tensors:
    """Return the Gram matrix of basis and labels at each of `steps`, for the loss of `Descent`."""
    model, state_dim = approximant.bind(weights), equation.state_dim
    label_columns = split_label_columns(equation, tf.gather(table, steps))
    step_count, path_count = tf.size(steps), tf.shape(table)[1]
    x = tf.reshape(label_columns["x"], [-1, state_dim])
    stretch = model.features.get_local_scale(x)
    perturbations = np.r_[
        np.zeros((1, state_dim)), *[np.eye(state_dim), -np.eye(state_dim)] * by_slopes
    ]
    x = tf.reshape(
        x[:, None] + stretch[:, None] * (DIFFERENCE_STEP * perturbations), [-1, state_dim]
    )
    inputs = Inputs(**model.build_design(x), x=x)
    arguments = model.body.compute_coordinates(inputs), inputs.features, inputs.g[:, None]
    basis = model.body.compute_basis(
        tf.gather(model.body.modes, steps),
        state_dim,
        *(tf.reshape(each, [step_count, -1, tf.shape(each)[1]]) for each in arguments),
    )
    basis = tf.reshape(basis, [step_count, path_count, len(perturbations), -1])
    rows = [
        tf.concat([basis[:, :, :1], label_columns["u"][..., None]], 3)
        * (VALUE_WEIGHT / state_dim) ** 0.5
    ]
    if by_slopes:
        up, down = tf.split(basis[:, :, 1:], 2, 2)
        labels = label_columns["gradient"] * tf.reshape(
            stretch, [step_count, path_count, state_dim]
        )
        rows.append(tf.concat([(up - down) / (2 * DIFFERENCE_STEP), labels[..., None]], 3))
    design = tf.concat(rows, 2) * tf.sqrt(label_columns["weight"])[..., None]
    is_valid = tf.math.is_finite(tf.reduce_sum(design, [2, 3], keepdims=True))
    design = tf.cast(tf.where(is_valid, design, tf.zeros([], x.dtype)), tf.float64)
    design = tf.reshape(design, [step_count, -1, tf.shape(design)[3]])
    return {"gram": tf.matmul(design, design, transpose_a=True)}
