"""Fit Deep BSDE by Gauss-Newton on the mismatch between g and Y, u integrated along paths."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.errors import DivergenceError
from highdim_tf._core.types import Array, Arrays, Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._fitting.coverage import compute_extremes, reduce_trained_ranges
from highdim_tf._fitting.paths import TrainingPaths
from highdim_tf._fitting.ridge import compute_gram, run_and_sum, solve_ridge
from highdim_tf._fitting.splitting import sum_columns
from highdim_tf._model.approximant import Approximant
from highdim_tf._model.bodies import LinearHeads
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._runtime.job import Job
from highdim_tf._simulation import model_eval, scheme
from highdim_tf._simulation.replicas import Shards
from highdim_tf._simulation.scheme import to_float64

# The heads are piecewise linear in time between this many knots.
KNOT_COUNT = 6
# The difference step as a fraction of a step's displacement. It affects only the search direction.
DIFFERENCE_STEP = 0.05
# A step that raises the loss is divided by this.
BACKTRACKING = 3
# A smaller relative change in the loss ends the search, since the estimator corrects the rest.
LOSS_TOLERANCE = 0.03


@dataclass
class ForwardPass:
    """One forward pass: the terminal mismatch `residual` = g - Y, and the Jacobian of Y."""

    residual: Shards
    jacobian: Shards
    loss: float
    # At each step, the mean of Y plus the mismatch, less the model's u.
    offsets: Array


def compute_knot_weights(nodes: Array) -> Array:
    """Return hat functions in time, `[node, knot]`. Knots cluster at g, where u changes fastest."""
    position = (KNOT_COUNT - 1) * np.sqrt((1 - nodes / nodes[-1]).clip(0))
    return np.asarray((1 - np.abs(position[:, None] - np.arange(KNOT_COUNT))).clip(0))


class Shooting:
    """The heads are piecewise linear in time between a few knots, which are the unknowns."""

    def __init__(self, job: Job, model: ValueFunction, paths: TrainingPaths) -> None:
        assert isinstance(model.body, LinearHeads)
        self.job, self.engine, self.model, self.paths = job, job.engine, model, paths
        self.knots = compute_knot_weights(model.nodes)[:, ::-1].copy()
        # The last head stays g.
        self.knots[-1] = 0
        self.start = model.body.heads.astype(np.float64)
        self.count = paths.main.size * self.engine.replicas.worker_count

    def train(self, maxiters: int) -> Arrays:
        """Return the fitted `heads`, the `losses` by iteration, and the features' `ranges`."""
        engine = self.engine
        unknowns = np.zeros((KNOT_COUNT, self.start.shape[1]))
        best = self._run_forward(unknowns)
        losses, change = [best.loss], None
        if not np.isfinite(best.loss):
            raise DivergenceError(
                "The forward process reached NaN or infinity. If the solution blows up, shorten "
                "tspan; otherwise use a smaller dt, or DeepSplitting."
            )
        for _ in range(maxiters):
            self.job.check_deadline()
            change = self._compute_newton_step(best) if change is None else change / BACKTRACKING
            trial = self._run_forward(unknowns + change)
            if trial.loss <= best.loss:
                unknowns, best, change = unknowns + change, trial, None
            losses.append(best.loss)
            if abs(trial.loss - losses[-2]) < LOSS_TOLERANCE * losses[-2]:
                break
        heads = self._build_heads(unknowns)
        # After the first step the loss depends only on the gradient, so the constant comes from Y.
        heads[:-1, 0, 0] += best.offsets
        ranges = []
        for departure in self.paths.step_starts:
            outputs = engine.run(
                compute_feature_extremes,
                self.model.approximant,
                x=departure.x,
                weights=self.model.tensors,
            )
            ranges.append(reduce_trained_ranges(engine.replicas, outputs["extremes"]))
        return {"heads": heads, "losses": np.array(losses), "ranges": np.stack(ranges)}

    def _build_heads(self, unknowns: Array) -> Array:
        return np.asarray(self.start + (self.knots @ unknowns)[..., None] * [1, 0, 0])

    def _compute_newton_step(self, forward_pass: ForwardPass) -> Array:
        engine = self.engine
        sums = run_and_sum(
            engine,
            compute_gram,
            features=forward_pass.jacobian,
            weight=self.paths.main,
            target=forward_pass.residual,
        )
        change, _ = solve_ridge(engine, sums[:-1, :-1], sums[:-1, -1], sums[-1, -1], self.count)
        return change.reshape(KNOT_COUNT, -1)

    def _run_forward(self, unknowns: Array) -> ForwardPass:
        """Integrate Y along the stored paths, with the heads that `unknowns` give."""
        engine, model, paths = self.engine, self.model, self.paths
        model.body.assign(heads=self._build_heads(unknowns))
        # These zeros broadcast. The first step adds the model's u to them.
        carried: dict[str, Any] = {"value": np.zeros(1), "jacobian": np.zeros((1, 1), engine.dtype)}
        gaps = []
        for n, departure in enumerate(paths.step_starts):
            x, noise, (s, end) = departure.x, paths.sample_noise(n), model.nodes[n : n + 2]
            outputs = engine.run(
                step_forward,
                model.approximant,
                x=x,
                carried=carried,
                is_first=np.float64(n == 0),
                noise=engine.sum_increments(noise, 0, paths.substeps),
                control=departure.control,
                weights=model.tensors,
                at=engine.prepare_source(model, s, 1, x),
                knots=self.knots[n].astype(engine.dtype),
                h=np.float64(end - s),
            )
            # An evaluation with its gradient, and the basis at two displaced points.
            engine.count_model(model, x.size, 4.5)
            carried = {name: outputs[name] for name in carried}
            gaps.append(sum(np.asarray(shard) for shard in outputs["gap"]))
        g = engine.evaluate_g(paths.simulate_step(n, noise, departure.control))["u"]
        outputs = engine.run(compute_terminal_loss, g=g, value=carried["value"])
        mean_mismatch, loss = engine.replicas.sum_shards(outputs["totals"]) / self.count
        offsets = engine.replicas.sum_workers(gaps) / self.count + mean_mismatch
        return ForwardPass(outputs["miss"], carried["jacobian"], float(loss), offsets)


def step_forward(
    equation: Equation,
    approximant: Approximant,
    x: Tensor,
    carried: Tensors,
    is_first: Tensor,
    noise: Tensor,
    weights: Tensors,
    at: Tensors,
    knots: Tensor,
    h: Tensor,
    control: Tensor | None = None,
) -> Tensors:
    """Advance Y's `value` and its `jacobian` in the unknowns by one step.

    Also return as `gap` the sum of Y less the model's u at the step's start.
    """
    evaluation = model_eval.evaluate_all(equation, approximant, x, weights, at, with_source=False)
    y = carried["value"] + is_first * to_float64(evaluation["u"])
    gradient = evaluation["gradient"] if equation.has_gradient_term else None
    u = tf.cast(y, x.dtype)
    evaluation |= model_eval.evaluate_source(
        equation, approximant, x=x, u=u, gradient=gradient, at=at
    )
    t, step_size = tf.cast(at["when"][2], x.dtype), tf.cast(h, x.dtype)
    martingale_increment, _ = scheme.compute_variates(equation, evaluation, t, h, noise)

    displacement = equation.step(t, t, 0 * step_size, x, DIFFERENCE_STEP * noise) - x
    for sign, drift in ((-1, evaluation.get("control")), (1, control)):
        displacement += 0 if drift is None else sign * DIFFERENCE_STEP * step_size * drift
    layers = approximant.bind(weights)
    up, down = (layers.build_design(x + sign * displacement)["basis"] for sign in (1, -1))
    decay = 1 - step_size * evaluation["rate"][:, None] if "rate" in evaluation else 1
    basis_change = (up - down) / (2 * DIFFERENCE_STEP) + tf.cast(is_first, x.dtype) * decay * (
        up + down
    ) / 2
    step_jacobian = tf.reshape(knots[:, None] * basis_change[:, None], [tf.shape(x)[0], -1])
    return {
        "value": y - h * scheme.compute_running_cost(evaluation, control) + martingale_increment,
        "jacobian": decay * carried["jacobian"] + step_jacobian,
        "gap": tf.reduce_sum(y - to_float64(evaluation["u"])),
    }


def compute_terminal_loss(equation: Equation, g: Tensor, value: Tensor) -> Tensors:
    mismatch = to_float64(g) - value
    return {"miss": mismatch, "totals": sum_columns(mismatch, tf.square(mismatch))}


def compute_feature_extremes(
    equation: Equation, approximant: Approximant, x: Tensor, weights: Tensors
) -> Tensors:
    """Return the extremes of the features, with all paths counted as main paths."""
    design = approximant.bind(weights).build_design(x)
    return {"extremes": compute_extremes(design["features"], [tf.ones_like(design["g"])] * 2)}
