"""Fit the default model's head for one time step by least squares.

Three kernels reduce the rows to the normal equations of the predictor and of the corrector, and to
the loss. The host solves the small systems between them.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._fitting import splitting
from highdim_tf._fitting.coverage import reduce_trained_ranges
from highdim_tf._fitting.ridge import compute_gram, solve_ridge, sum_gram_shards, weight_rows
from highdim_tf._fitting.sweep import Step
from highdim_tf._model import conditioned
from highdim_tf._model.approximant import Approximant
from highdim_tf._model.bodies import LinearHeads, TanhUnits
from highdim_tf._model.features import PAYOFF
from highdim_tf._model.links import Link
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation import kernels, model_eval, scheme, stepping
from highdim_tf._simulation.blocks import block, composite
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards
from highdim_tf._simulation.scheme import to_float64

# A smooth fit replaces one with g's kink unless its cross-validation score is this much worse.
KINK_GAIN = 1.3
# Units with a kernel norm below this all get the same penalty.
MIN_KERNEL_NORM = 0.5
# The curvature gets one principal component per this many rows, within these limits.
ROWS_PER_COMPONENT, COMPONENT_COUNT_RANGE = 128, (12, 48)
# The maximum weight of a feature in those components, relative to a unit.
MAX_FEATURE_WEIGHT = 0.3
# Regularises components and noise regressors of zero variance.
JITTER = 1e-6


class Regression:
    """Ridge regression of each step's head, shrunk toward the next step's."""

    def __init__(
        self,
        engine: Engine,
        model: ValueFunction,
        kink_gain: float = KINK_GAIN,
        min_payoff_time: float = 0.0,
        unit_scale: float = 1.0,
    ) -> None:
        """Steps that start before `min_payoff_time` do not use g as a feature.

        A `unit_scale` below 1 penalises the tanh units more than the polynomial features.
        """
        self.min_payoff_time, self.unit_scale = min_payoff_time, unit_scale
        self.engine, self.model, self.kink_gain = engine, model, kink_gain
        # The owner of the heads to fit: the body, or in a system one component's view of it.
        self.heads: Any = model.body
        # The range of the latest step's predictor, if the heads are `LimitedHeads`.
        self.limits: Array | None = None

    def fit(self, step: Step) -> Arrays:
        return self.correct(step, *self.predict(step))

    def predict(self, step: Step) -> tuple[Array, Array, dict[str, Shards], float]:
        """Set the step's head to the predictor's fit, and return what `correct` needs."""
        engine, body, dtype = self.engine, self.heads, self.engine.dtype
        start = body.get_step(step.n + 1)["heads"][:, 0].astype(np.float64)
        predicted, count = step.run_predictor(
            compute_predictor_sums, head=start[:, None].astype(dtype)
        )
        sums = sum_gram_shards(engine, predicted["sums"], step.x.size)
        normal = sums[:-1, :-1]
        change = self._solve_update(step, start, normal, sums[:-1, -1], sums[-1, -1], count)
        body.set_step(step.n, {"heads": np.outer(start + change, [1, 0, 0])})
        if "limits" in predicted:
            self.limits = reduce_trained_ranges(engine.replicas, predicted["limits"]).ravel()
            body.set_step(step.n, {"limits": self.limits})
        return start, normal, predicted, count

    def correct(
        self, step: Step, start: Array, normal: Array, predicted: dict[str, Shards], count: float
    ) -> Arrays:
        """Fit the head to the corrector's target, with the curvature; return the report."""
        engine, body, dtype = self.engine, self.heads, self.engine.dtype
        # The squared increments are extra regressors, whose coefficients are the curvature.
        plain = (
            sum_gram_shards(engine, predicted["plain_sums"], step.x.size)
            if self.model.edge
            else normal
        )
        components = self._find_smooth_components(plain[: len(normal), : len(normal)], count)
        corrected = step.run_corrector(
            compute_corrector_sums,
            predicted,
            basis=predicted["basis"],
            plain=predicted.get("plain"),
            level=predicted["level"],
            limits=self.limits,
            components=components.astype(dtype),
            noise=engine.sum_increments(step.noise, 0, step.paths.substeps),
            t=engine.equation.to_time(step.start, 1),
        )
        cross_sums, noise_sums = np.split(
            sum_gram_shards(engine, corrected["sums"], step.x.size), [len(normal)]
        )
        noise_gram = noise_sums[:-1, :-1] + JITTER * count * np.eye(len(noise_sums) - 1)
        explained = np.linalg.solve(noise_gram, np.c_[cross_sums[:, :-1].T, noise_sums[:-1, -1]])
        reduced = np.c_[normal, cross_sums[:, -1]] - cross_sums[:, :-1] @ explained
        total = noise_sums[-1, -1] - noise_sums[:-1, -1] @ explained[:, -1]
        change = self._solve_update(step, start, reduced[:, :-1], reduced[:, -1], total, count)
        curvature = components @ (explained @ np.r_[-change, 1]).reshape(2, -1).T
        body.set_step(step.n, {"heads": np.c_[start + change, curvature / step.h]})

        loss_totals = engine.run(
            compute_head_loss,
            self.model.approximant,
            link=_select_link_weights(self.model.tensors),
            head=np.c_[start + change, curvature].astype(dtype),
            main=step.paths.main,
            basis=predicted["basis"],
            weight=predicted["weight"],
            target=corrected["target"],
            squares=corrected["squares"],
            offset=predicted.get("offset"),
            plain=predicted.get("plain"),
        )
        return step.build_report(predicted, loss_totals)

    def _solve_update(
        self, step: Step, start: Array, normal: Array, right: Array, total: float, count: float
    ) -> Array:
        """Return the change from the head `start`. Kinked regressors must clearly help."""
        scales = np.ones(len(right))
        scales[self.model.features.count :] = self.unit_scale
        change, score = solve_ridge(self.engine, normal, right, total, count, scales)
        excludes_payoff = step.start < self.min_payoff_time
        if not (self.model.diagnostics.kinked or excludes_payoff):
            return change
        # The smooth fit is shrunk toward zero, more strongly for steep units: the next step's head
        # still holds the sharp features that this step's diffusion should remove.
        body = self.model.body
        assert isinstance(body, LinearHeads) and isinstance(body.units[0], TanhUnits)
        hidden = body.units[0].kernel
        unit_smoothness = np.linalg.norm(hidden, axis=0).clip(MIN_KERNEL_NORM) ** -2
        prior_scales = np.ones(len(right))
        prior_scales[PAYOFF] = 0
        prior_scales[len(hidden) :][: len(unit_smoothness)] = unit_smoothness * (
            np.abs(hidden[PAYOFF]) < 1e-4
        )
        full_right_side = right + normal @ start
        head, smooth_score = solve_ridge(
            self.engine,
            normal,
            full_right_side,
            float(total + start @ (right + full_right_side)),
            count,
            prior_scales * scales,
        )
        return head - start if excludes_payoff or smooth_score < self.kink_gain * score else change

    def _find_smooth_components(self, normal: Array, count: float) -> Array:
        """Return the curvature's regressors: the constant and the leading principal components."""
        importance = np.minimum(self.model.diagnostics.importance, MAX_FEATURE_WEIGHT)
        column_weights = np.r_[0, importance[1:], np.ones(len(normal) - len(importance))]
        moments = np.nan_to_num(normal / count)
        means = moments[0] / (moments[0, 0] or 1)
        covariance = moments - np.outer(means, moments[0])
        values, vectors = np.linalg.eigh(covariance * np.outer(column_weights, column_weights))
        leading = slice(1 - int(np.clip(count // ROWS_PER_COMPONENT, *COMPONENT_COUNT_RANGE)), None)
        components = (
            column_weights[:, None]
            * vectors[:, leading]
            / np.sqrt(values[leading].clip(0) + JITTER)
        )
        components[0] = -means @ components
        return np.c_[np.eye(len(normal), 1), components]


@composite
def compute_predictor_sums(
    equation: Equation, approximant: Approximant, head: Tensor, main: Tensor, **step: Any
) -> Tensors:
    """Return the Gram matrix of the basis and the predictor's change from `head`."""
    outputs = splitting.compute_predictor(equation, approximant, **step)
    design = kernels.build_design(equation, approximant, x=step["x"], weights=step["weights"])
    design = model_eval.select_keys(design, "basis", "features")
    link = _select_link_weights(step["weights"])
    if equation.dirichlet:
        boundary_inputs = model_eval.select_keys(step, "x", "weights", "rule")
        design |= _apply_boundary(
            equation, approximant, basis=design["basis"], end=step["at"]["when"], **boundary_inputs
        )
    sums = _reduce_predictor(
        equation, approximant, guess=outputs["guess"], head=head, main=main, link=link, **design
    )
    return outputs | sums | model_eval.select_keys(design, "basis", "offset", "plain")


@block
def _apply_boundary(
    equation: Equation,
    approximant: Approximant,
    x: Tensor,
    weights: Tensors,
    basis: Tensor,
    end: Tensor,
    rule: Tensor,
) -> Tensors:
    """Return the boundary-constrained basis, and the `plain` one for the curvature."""
    layers = approximant.bind(weights)
    return conditioned.build_design(layers, x, end[0] - rule[0], basis) | {"plain": basis}


@block
def _reduce_predictor(
    equation: Equation,
    approximant: Approximant,
    guess: Tensor,
    head: Tensor,
    main: Tensor,
    basis: Tensor,
    features: Tensor,
    link: Tensors | None = None,
    offset: Tensor | None = None,
    plain: Tensor | None = None,
) -> Tensors:
    pre_activation = to_float64(tf.squeeze(basis @ head, 1))
    pre_activation = pre_activation if offset is None else pre_activation + to_float64(offset)
    outputs = splitting.compute_row_weights(
        _bind_link(approximant, link), guess, pre_activation, features, main
    )
    sums = compute_gram(equation, basis, outputs["weight"], outputs.pop("change"))
    if plain is not None:
        sums["plain_sums"] = compute_gram(equation, plain, outputs["weight"], pre_activation)[
            "sums"
        ]
    return outputs | sums | {"level": pre_activation}


@composite
def compute_corrector_sums(
    equation: Equation,
    approximant: Approximant,
    x: Tensor,
    weights: Tensors,
    at: Tensors,
    at_g: bool,
    with_source: bool,
    **step: Any,
) -> Tensors:
    """Return the Gram matrix's extra columns: the noise regressors and the corrector's change."""
    step_start = model_eval.evaluate_all(equation, approximant, x, weights, at, at_g, with_source)
    step_start = model_eval.select_keys(
        step_start, *splitting.END_OUTPUTS, "x", "gradient", "boundary_jump"
    )
    return _reduce_corrector(
        equation, approximant, current=step_start, link=_select_link_weights(weights), **step
    )


@block
def _reduce_corrector(
    equation: Equation,
    approximant: Approximant,
    current: Tensors,
    basis: Tensor,
    level: Tensor,
    components: Tensor,
    noise: Tensor,
    t: Tensor,
    link: Tensors | None = None,
    plain: Tensor | None = None,
    **step: Any,
) -> Tensors:
    outputs = splitting.compute_corrector(equation, current, t, **step)
    weight = step["predicted"]["weight"]
    _, squares = scheme.compute_variates(equation, current, t, step["rule"][0], noise)
    for index, sign in enumerate((1, -1) if equation.dirichlet else ()):
        exits = {name: step["predicted"][name][index] for name in stepping.EXIT_OUTPUTS}
        squares -= (
            scheme.compute_post_exit_variates(
                equation, current, exits, t, step["rule"][0], sign * noise
            )
            / 2
        )
    squares = zero_non_finite(squares)
    curvature_basis = to_float64((basis if plain is None else plain) @ components)
    target = _bind_link(approximant, link).linearise_target(
        outputs["target"], to_float64(current["u"])
    )
    change = tf.expand_dims(zero_non_finite(target - level), 1)
    columns = [*(curvature_basis * each for each in tf.split(squares, 2, 1)), change]
    extra = weight_rows(tf.concat(columns, 1), weight)
    blocks = [
        tf.matmul(left, extra, transpose_a=True) for left in (weight_rows(basis, weight), extra)
    ]
    return outputs | {"squares": squares, "sums": tf.concat(blocks, 0)}


def _select_link_weights(weights: Tensors) -> Tensors:
    return {name: weight for name, weight in weights.items() if name.startswith("link.")}


def _bind_link(approximant: Approximant, weights: Tensors | None) -> Link:
    link: Link = approximant.layers.link.bind_weights(weights or {}, "link.")
    return link


def compute_head_loss(
    equation: Equation,
    approximant: Approximant,
    head: Tensor,
    basis: Tensor,
    weight: Tensor,
    main: Tensor,
    target: Tensor,
    squares: Tensor,
    link: Tensors | None = None,
    offset: Tensor | None = None,
    plain: Tensor | None = None,
) -> Tensors:
    """Return the loss of `head` against `target`, less the noise that its curvature explains."""
    layer = _bind_link(approximant, link)
    pre_activation, curvature = tf.split(basis @ head, [1, 2], 1)
    pre_activation = tf.squeeze(pre_activation, 1)
    if equation.dirichlet:
        pre_activation, curvature = pre_activation + offset, plain @ head[:, 1:]
    fitted = layer.call(pre_activation)
    control_variate = tf.reduce_sum(to_float64(curvature) * squares, 1)
    if (link_derivative := layer.differentiate(pre_activation, fitted)) is not None:
        control_variate *= to_float64(link_derivative)
    target, fitted = target - control_variate, to_float64(fitted)
    return splitting.compute_loss(target - fitted, weight, main)
