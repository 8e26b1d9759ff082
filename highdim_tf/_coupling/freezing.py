"""Turn simulated populations into graphs of t and x that ordinary solvers can evaluate."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.traced import Traced
from highdim_tf._core.types import Array, Tensor, Tensors
from highdim_tf._coupling import kernels
from highdim_tf._coupling.equation import CoupledEquation, is_continuous
from highdim_tf._coupling.simulation import Approximation, Paths
from highdim_tf._density.interactions import BoundInteraction
from highdim_tf._equation.binding import Shape
from highdim_tf._simulation.blocks import block
from highdim_tf._simulation.cost import estimate_point_cost
from highdim_tf._simulation.engine import Engine

# The rows per node and group of paths on which a kernel expansion is fitted, and its ridge.
FIT_ROW_COUNT, RIDGE = 2048, 1e-6
# Landmarks that are optimised, or that each evaluate the model, are this many times fewer.
LANDMARK_DIVISOR = 4
# The Gauss-Newton iterations for landmarks, their ridge, and the most coordinates that they move.
LANDMARK_ITERATIONS, LANDMARK_RIDGE, MAX_LANDMARK_COORDINATES = 8, 1e-2, 256
# The polynomials in t for a landmark. More would follow noise, and force short time steps.
LANDMARK_POLYNOMIAL_COUNT = 3

# Graph code of t and x.
FieldFunction = Callable[[Tensor, Tensor], Tensor]


class TimePolynomials:
    """Lagrange polynomials in t, of a degree at which least squares on `nodes` is stable."""

    def __init__(
        self, equation: CoupledEquation, nodes: Array, max_count: int | None = None
    ) -> None:
        count = min(int(2 * np.sqrt(len(nodes) - 1)) + 1, max_count or len(nodes), len(nodes))
        knots = (1 - np.cos(np.linspace(0, np.pi, count))) / 2
        identity = np.eye(count)
        self.slopes = (1 - identity) / (knots[:, None] - knots + identity)
        self.offsets = identity - self.slopes * knots
        self.start, self.horizon = equation.to_time(0), equation.horizon
        # `[node, polynomial]`
        self.values = np.prod(self.slopes * nodes[:, None, None] / self.horizon + self.offsets, 2)

    def fit(self, table: Array) -> Array:
        """Return the coefficients for `table`, whose first axis is the node."""
        return np.tensordot(np.linalg.pinv(self.values), table, 1)

    def regress(self, samples: Iterable[tuple[Array, Array]], ridge: float) -> Array:
        """Return least-squares coefficients, `[polynomial, 1 + feature, column]`, with a constant.

        `samples` has the features, `[row, feature, column]`, and the targets for each node.
        """
        gram: Array = np.zeros(())
        moments: Array = np.zeros(())
        for (inputs, targets), values in zip(samples, self.values, strict=True):
            features = np.pad(inputs, [(0, 0), (1, 0), (0, 0)], constant_values=1).astype(float).T
            # `[column, polynomial, feature, polynomial, feature]`
            gram = gram + np.einsum("p,q,cij->cpiqj", values, values, features @ features.mT)
            moments = moments + values[:, None] * np.matvec(features, targets.T)[:, None]
        gram = gram.reshape(len(moments), moments[0].size, -1)
        diagonal = np.einsum("cii->ci", gram)
        diagonal += ridge * (diagonal + ridge * diagonal.mean())
        solution = np.linalg.solve(gram, moments.reshape(len(moments), -1, 1))
        return np.moveaxis(solution.reshape(moments.shape), 0, 2)

    def evaluate(self, coefficients: Array, t: Tensor) -> Tensor:
        dtype = t.dtype.name
        fraction = tf.minimum(tf.abs(t - self.start) / self.horizon, 1)
        weights = tf.reduce_prod(
            self.slopes.astype(dtype) * fraction + self.offsets.astype(dtype), 1
        )
        rows = weights[None] @ coefficients.astype(dtype).reshape(len(coefficients), -1)
        return tf.reshape(rows, coefficients.shape[1:])


def freeze_approximation(
    equation: CoupledEquation, approximation: Approximation, limits: Array | None = None
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Return graph code from t and x to u and its gradient, with the mean correction.

    Beyond the box `limits`, `[2, d]`, the correction has its value at the nearest point inside.
    """
    polynomials, model = TimePolynomials(equation, approximation.nodes), approximation.model
    coefficients = polynomials.fit(approximation.coefficients.mean(1, keepdims=True))
    weights = model.tensors if model else {}

    def evaluate(t: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        s = tf.cast(tf.abs(t - polynomials.start), tf.float64)
        s = tf.minimum(s, model.nodes[-1]) if model else s
        when = tf.stack([s, s, tf.cast(t, tf.float64)])
        inputs = (model.approximant, weights, when) if model else None
        u, gradient = kernels.evaluate_uncorrected(equation, x, inputs)
        nearest = x if limits is None else tf.clip_by_value(x, *limits)
        change = approximation.basis.evaluate(polynomials.evaluate(coefficients, t), nearest[None])
        u = kernels.impose_exterior(equation, t, x, u + change[0][0])
        return tf.ensure_shape(u, [None]), gradient + change[1][0]

    return evaluate


def freeze_field(
    engine: Engine,
    approximation: Approximation,
    groups: list[Paths],
    landmark_count: int,
    rng: np.random.Generator,
) -> Traced:
    """Return the field that `groups`, the population and the paths from x0, have recorded."""
    equation = engine.equation
    assert isinstance(equation, CoupledEquation)
    fitter = FieldFitter(engine, approximation.nodes, groups, rng)
    functions: dict[str, FieldFunction] = {}
    if not equation.interactions:
        # A sigma that grew quadratically would make paths explode.
        x = np.array(groups[0].records["state"])[..., : equation.dim].reshape(-1, equation.dim)
        evaluate_u = freeze_approximation(equation, approximation, np.array([x.min(0), x.max(0)]))
    for name in equation.field_names:
        term = equation.interactions.get(name) or equation.integrals.get(name)
        columns = np.atleast_1d(np.arange(equation.state_dim)[equation.columns[name]])
        if not term:
            functions[name] = lambda t, x: evaluate_u(t, x)[0]
        elif not term.is_pairwise:
            functions[name] = fitter.fit_table(columns, term.kernel.shape)
        elif isinstance(term, BoundInteraction):
            sections = fitter.create_kernel_sections(name, columns, landmark_count)
            functions[name] = fitter.fit_expansion(sections, columns, term.kernel.shape)
        else:
            count = landmark_count // LANDMARK_DIVISOR if term.shifted else landmark_count
            sections = term.create_sections(evaluate_u, count, rng)
            functions[name] = fitter.fit_expansion(sections, columns, term.kernel.shape, True)

    def evaluate(inputs: Tensors) -> Tensors:
        return {name: function(inputs["t"], inputs["x"]) for name, function in functions.items()}

    return Traced.from_function(evaluate, equation.kernel_binder.make_specs(["t", "x"]))


class FieldFitter:
    """Fits columns of the states that `groups` recorded at `nodes`: unbiased, but noisy."""

    def __init__(
        self, engine: Engine, nodes: Array, groups: list[Paths], rng: np.random.Generator
    ) -> None:
        assert isinstance(engine.equation, CoupledEquation)
        self.equation, self.cost, self.groups, self.rng = engine.equation, engine.cost, groups, rng
        self.polynomials, self.times = (
            TimePolynomials(self.equation, nodes),
            self.equation.to_time(nodes),
        )
        self.landmark_polynomials = TimePolynomials(self.equation, nodes, LANDMARK_POLYNOMIAL_COUNT)

    @cached_property
    def samples(self) -> list[Array]:
        """States of all groups, by node."""
        return [
            np.vstack([_draw_states(paths, node, self.rng) for paths in self.groups])
            for node in range(len(self.times))
        ]

    def fit_table(self, columns: Array, shape: Shape) -> FieldFunction:
        """Return a polynomial in t, for `columns` that are the same at every x."""
        table = [state[:, 0, columns].mean(0) for state in self.groups[0].records["state"]]
        coefficients = self.polynomials.fit(np.reshape(table, (-1, 1, *shape)))
        return lambda t, x: self.polynomials.evaluate(coefficients, t)

    def fit_expansion(
        self, sections: FieldFunction, columns: Array, shape: Shape, is_clipped: bool = False
    ) -> FieldFunction:
        """Return a constant plus a combination of `sections`, `[row, section, column]`.

        Its weights are polynomials in t. If it `is_clipped`, it stays in the recorded range.
        """
        dim, specs = self.equation.dim, self.equation.kernel_binder.make_specs(["t", "x"])
        traced = Traced.from_function(lambda inputs: {"value": sections(*inputs.values())}, specs)
        samples = (
            (traced("value", t=t, x=states[:, :dim])[0], states[:, columns])
            for t, states in zip(self.times, self.samples, strict=True)
        )
        coefficients = self.polynomials.regress(samples, RIDGE)
        recorded = np.vstack([states[:, columns] for states in self.samples])
        self.cost.add(len(recorded) * estimate_point_cost(traced, dim))

        def evaluate(t: Tensor, x: Tensor) -> Tensor:
            weights, values = self.polynomials.evaluate(coefficients, t), sections(t, x)
            if len(columns) > 1:
                total = weights[0] + tf.reduce_sum(values * weights[1:], 1)
            else:
                total = (
                    weights[0] + tf.reshape(values, [-1, len(coefficients[0]) - 1]) @ weights[1:]
                )
            total = (
                tf.clip_by_value(total, recorded.min(0), recorded.max(0)) if is_clipped else total
            )
            return tf.reshape(total, [-1, *shape])

        return evaluate

    def create_kernel_sections(self, name: str, columns: Array, count: int) -> FieldFunction:
        """Return the kernel of the interaction `name` at x and at `count` landmarks.

        If it has a derivative in them, return its mean over fewer landmarks that are optimised.
        """
        interaction, dim = self.equation.interactions[name], self.equation.dim
        kernel, polynomials = interaction.kernel, self.landmark_polynomials
        is_movable = len(columns) == 1 and "y" in kernel.names and is_continuous(kernel.traced)
        is_movable &= count // LANDMARK_DIVISOR * dim <= MAX_LANDMARK_COORDINATES
        if is_movable:
            count //= LANDMARK_DIVISOR
            x = np.array([states[:FIT_ROW_COUNT, :dim] for states in self.samples])
            mean, deviation = x.mean(1, keepdims=True), x.std(1, keepdims=True)
            offsets = ((x - mean) / np.where(deviation > 0, deviation, 1))[len(x) // 2, :count]
            landmarks = polynomials.fit(mean + deviation * (offsets - offsets.mean(0)))
            landmarks = self._optimise_landmarks(name, columns, landmarks)
        else:
            points = np.vstack([states[:count, :dim] for states in self.samples])
            landmarks = np.tile(
                self.rng.choice(points, count, False), (polynomials.values.shape[1], 1, 1)
            )

        def evaluate(t: Tensor, x: Tensor) -> Tensor:
            y = tf.reshape(polynomials.evaluate(landmarks, t), [1, 1, count, 1, dim])
            values = interaction.evaluate_pairs(t, tf.reshape(x, [1, -1, 1, 1, dim]), y)
            values = tf.reshape(values, [-1, count, len(columns)])
            return tf.reduce_mean(values, 1, keepdims=True) if is_movable else values

        return evaluate

    def _optimise_landmarks(self, name: str, columns: Array, landmarks: Array) -> Array:
        """Move `landmarks`, `[polynomial, landmark, d]`, until their mean kernel fits the field."""
        equation, dim, interaction = (
            self.equation,
            self.equation.dim,
            self.equation.interactions[name],
        )
        weights = self.groups[0].records["weight"]
        masses = [1 if interaction.is_normalized else each.mean() for each in weights]
        rows = [states[::LANDMARK_DIVISOR] for states in self.samples]
        best, step, min_loss = landmarks, np.zeros(()), np.inf
        for _ in range(LANDMARK_ITERATIONS):
            samples = []
            for t, states, mass, values in zip(
                self.times, rows, masses, self.landmark_polynomials.values, strict=True
            ):
                y = np.tensordot(values, best + step, 1).astype(equation.dtype)
                outputs = _differentiate_kernels(equation, t=t, points=states[:, :dim], landmarks=y)
                mean, gradient = (mass * np.asarray(outputs[key]) for key in (name, f"d {name}"))
                samples.append((gradient[..., None], states[:, columns] - mean[:, None]))
            if (loss := sum(residuals.var() for _, residuals in samples)) < min_loss:
                best, min_loss = best + step, loss
                step = self.landmark_polynomials.regress(samples, LANDMARK_RIDGE)[:, 1:].reshape(
                    best.shape
                )
            else:
                step = step / 3
        row_count, feature_count = LANDMARK_ITERATIONS * sum(map(len, rows)), best[0].size
        pair_work = 3 * len(best[0]) * estimate_point_cost(interaction.kernel.traced, dim)
        self.cost.add(row_count * pair_work, products=2 * row_count * feature_count**2)
        return best


@block
def _differentiate_kernels(
    equation: CoupledEquation, t: Tensor, points: Tensor, landmarks: Tensor
) -> Tensors:
    """Return each scalar kernel's mean over `landmarks`, and its derivatives in them, by point."""
    row_count, count, outputs = tf.shape(points)[0], tf.shape(landmarks)[0], {}
    x, y = tf.repeat(points, count, 0), tf.tile(landmarks, [row_count, 1])
    for name, each in equation.interactions.items():
        if each.is_pairwise and each.column_count == 1 and is_continuous(each.kernel.traced):
            values = tf.reshape(each.kernel.traced("value", t=t, x=x, y=y)[0], [row_count, count])
            outputs[name] = tf.reduce_mean(values, 1)
            (gradient,) = tf.gradients(outputs[name], y, unconnected_gradients="zero")
            outputs[f"d {name}"] = tf.reshape(zero_non_finite(gradient), [row_count, -1])
    return outputs


def _draw_states(paths: Paths, node: int, rng: np.random.Generator) -> Array:
    """Return `FIT_ROW_COUNT` states at `node`, drawn in proportion to their survival."""
    weights = paths.records["weight"][node].ravel() + np.finfo(float).tiny
    return rng.choice(
        np.concatenate(paths.records["state"][node]), FIT_ROW_COUNT, p=weights / weights.sum()
    )
