"""Estimate the Hessian of u by finite differences of the gradients of independent fits.

A fit oscillates on short scales. Longer difference steps smooth that and add a bias, and the
variance between the fits selects the best step.
"""

from collections.abc import Iterator

import numpy as np

from highdim_tf._core.types import Array, Arrays
from highdim_tf._equation.objective import HESSIAN
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards

# Candidate difference steps, in standard deviations of the paths. Each doubles the previous one.
DIFFERENCE_STEPS = (0.1, 0.2, 0.4, 0.8)
# The smallest step if g has a kink. There the oscillation matters, and the bias keeps the sign.
KINKED_STEP = 0.4
# Steps shrink with the square root of the remaining time, down to about this fraction of the span.
MIN_TIME_FRACTION = 0.15
# The step is selected on this many points at each of this many nodes.
TRIAL_POINTS, TRIAL_NODES = 64, 4
# Each point's contribution to the selection is clipped at this quantile.
CLIP_QUANTILE = 0.9
# A squared change is a significant bias beyond this multiple of its variance. The bias is quadratic
# in the step, so doubling adds 16 - 1 to its square, and the squared change is (4 - 1)^2.
SIGNIFICANCE_FACTOR, BIAS_GROWTH = 2, 15 / 9
# The fraction of the points that count as extreme, at either end of each coordinate.
TAIL_FRACTION = 0.005
# The difference step for g, relative to x.
G_DIFFERENCE_STEP = 0.01


class Hessians:
    """Computes the inputs of a `Feedback`'s objective from `models`, which share a grid."""

    def __init__(self, engine: Engine, models: list[ValueFunction]) -> None:
        self.engine, self.equation, self.models = engine, engine.equation, models

    def evaluate_at_g(self, x: Array) -> Arrays:
        """Return the objective's inputs at `x` and the time of g."""
        return self._build_inputs(
            self.equation.horizon, x, G_DIFFERENCE_STEP * np.where(x == 0, 1, np.abs(x))
        )

    def evaluate_along(self, paths: Array, is_active: Array) -> Iterator[Arrays]:
        """Yield the inputs just after each node but the last. Both arguments are `[node, path]`."""
        equation, model, node_states = self.equation, self.models[0], []
        for s, x in zip(model.nodes[:-1], paths, strict=False):
            x = self.engine.apply_event_moves(self._shard_points(x), s).numpy()[: len(x)]
            s = 0.0 if equation.is_stationary else s
            time_factor = np.sqrt(1 - s / equation.horizon + MIN_TIME_FRACTION)
            node_states.append((s, x, time_factor * model.features.get_local_scale(x).numpy()))
        gains = np.zeros(len(DIFFERENCE_STEPS) - 1)
        for n in np.linspace(0, len(node_states), 2 * TRIAL_NODES + 1)[1::2].astype(int):
            (s, x, unit), rows = node_states[n], np.flatnonzero(is_active[n])
            if rows.size:
                rows = rows[:: -(-len(rows) // TRIAL_POINTS)]
                gains += self._compare_steps(s, x[rows], unit[rows])
        difference_step = DIFFERENCE_STEPS[int(np.argmin(np.r_[gains, 0] > 0))]
        difference_step = max(difference_step, KINKED_STEP * model.diagnostics.kinked)
        return (self._build_inputs(s, x, difference_step * unit) for s, x, unit in node_states)

    def _build_inputs(self, s: float, x: Array, steps: Array) -> Arrays:
        u, gradient = map(_compute_trimmed_mean, self._evaluate_models(s, x))
        hessian = _compute_trimmed_mean(self._difference_gradients(s, x, steps))
        return {
            "t": self.equation.to_time(s, 1),
            "x": x,
            "u": u,
            "grad_u": gradient,
            HESSIAN: hessian,
        }

    def _compare_steps(self, s: float, x: Array, unit: Array) -> Array:
        """Return the variance reduction minus the added squared bias of each step doubling."""
        model_count, scale = len(self.models), unit[:, : self.equation.dim]
        steps = np.concatenate([step * unit for step in DIFFERENCE_STEPS])
        hessians = self._difference_gradients(s, np.tile(x, (len(DIFFERENCE_STEPS), 1)), steps)
        hessians = hessians.reshape(model_count, len(DIFFERENCE_STEPS), *scale.shape, -1).astype(
            np.float64
        )
        hessians *= scale[..., None] * (
            scale[:, None] if hessians.shape[-1] > 1 else scale[..., None]
        )

        def compute_clipped_mean(squares: Array) -> Array:
            by_point = np.nan_to_num(squares.sum((2, 3)))
            limit = np.quantile(by_point, CLIP_QUANTILE, 1, keepdims=True)
            return np.asarray(np.minimum(by_point, limit).mean(1))

        def compute_variance(values: Array) -> Array:
            return compute_clipped_mean(values.var(0, ddof=1)) / model_count

        changes = np.diff(hessians, axis=1)
        bias = compute_clipped_mean(changes.mean(0) ** 2) - SIGNIFICANCE_FACTOR * compute_variance(
            changes
        )
        return np.asarray(-np.diff(compute_variance(hessians)) - BIAS_GROWTH * bias)

    def _difference_gradients(self, s: float, x: Array, steps: Array) -> Array:
        """Return `[model, point, d, d]`, or only the diagonal if sigma is diagonal.

        The differences are one-sided at a boundary.
        """
        equation, gradient = self.equation, self._evaluate_models(s, x)[1]
        assert equation.feedback and equation.feedback.sigma
        is_full, columns = len(equation.feedback.sigma.shape) == 2, []
        # The fits extrapolate badly, so the stencils of extreme points shift inward.
        lowest, highest = np.nanquantile(x, [TAIL_FRACTION, 1 - TAIL_FRACTION], 0)
        shifts = (lowest + steps - x).clip(0, steps) - (x + steps - highest).clip(0, steps)
        for index in range(equation.dim):
            stencil = np.stack([x, x])
            stencil[:, :, index] += shifts[:, index] + np.outer([1, -1], steps[:, index])
            points = stencil.reshape(-1, equation.state_dim)
            gradients = self._evaluate_models(s, points)[1]
            is_usable = np.isfinite(gradients).all((0, 2))
            is_usable &= np.all(equation.confine(points) == points, 1)
            if equation.dirichlet:
                is_usable &= np.asarray(equation.dirichlet.contains(equation.to_time(s, 1), points))
            is_usable = is_usable.reshape(2, -1, 1)
            gradients = np.where(
                is_usable, gradients.reshape(-1, *stencil.shape), gradient[:, None]
            )
            high, low = np.where(is_usable, stencil, x)[..., index]
            change = (gradients[:, 0] - gradients[:, 1])[..., : equation.dim]
            column = change / np.where(high > low, high - low, np.inf)[:, None]
            columns.append(column if is_full else column[..., index])
        return np.stack(columns, 2)

    def _evaluate_models(self, s: float, x: Array) -> list[Array]:
        """Return u and its gradient, `[model, point, ...]`, or those of g if there is no model."""
        engine, rows = self.engine, self._shard_points(x)
        outputs = [engine.evaluate_model(source, s, 1, rows) for source in self.models]
        return [
            np.stack(
                [source[name].numpy()[: len(x)] for source in outputs or [engine.evaluate_g(rows)]]
            )
            for name in ("u", "gradient")
        ]

    def _shard_points(self, points: Array) -> Shards:
        """Split `points` into equal shards, padded with repeated rows."""
        shard_count, row_count = self.engine.plan_shards(
            len(points) * self.engine.replicas.worker_count
        )
        return self.engine.to_device(
            np.resize(points, (shard_count * row_count, points.shape[1])), shard_count
        )


def _compute_trimmed_mean(values: Array) -> Array:
    """Return the trimmed mean over the models, since any one may diverge far from its data."""
    return np.asarray((np.sort(values, 0)[1:-1] if len(values) > 2 else values).mean(0))
