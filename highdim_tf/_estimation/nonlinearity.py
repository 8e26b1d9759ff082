"""Measure the linearisation error of F when its arguments are perturbed by the model's errors."""

from typing import NamedTuple

import numpy as np

from highdim_tf._core.numerics import finite_or_zero
from highdim_tf._core.types import Array, Arrays
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards

# Errors are amplified toward this relative magnitude, by at most this factor, since otherwise too
# few points would cross a kink of f.
TARGET_PERTURBATION, MAX_AMPLIFICATION = 0.1, 8
# The growth of u is spurious if the model's error causes this fraction of F.
MIN_SPURIOUS_FRACTION = 0.5


class Growth(NamedTuple):
    """Means at one time: of the model, of a positive dF/du, and of an error that drives growth."""

    u: float = 0.0
    rate: float = 0.0
    spurious_error: float = 0.0


def compute_norm_ratio(numerator: Array, denominator: Array) -> float:
    """Return the ratio of two Euclidean norms."""
    return float(np.linalg.norm(numerator) / (np.linalg.norm(denominator) + 1e-300))


def choose_amplification(relative_error: float) -> float:
    """Return the amplification factor for `relative_error`."""
    return float(np.clip(TARGET_PERTURBATION / (relative_error + 1e-9), 1, MAX_AMPLIFICATION))


class Nonlinearity:
    """Perturbs F at path time `s`, around the model evaluation `evaluation`."""

    def __init__(
        self,
        engine: Engine,
        model: ValueFunction,
        s: float,
        evaluation: dict[str, Shards],
        rng: np.random.Generator,
    ) -> None:
        self.engine, self.model, self.s = engine, model, s
        self.x, self.u = evaluation["x"], evaluation["u"].values()
        self.gradient = evaluation["gradient"].values()
        self.seeds = self.x.draw_seeds(rng)

    def measure(self, error: Array, gradient_error: Array, weight: Array) -> tuple[float, float]:
        """Return the `weight`ed absolute and signed means of F's linearisation error.

        `error` and `gradient_error` are the model's errors in u and in its gradient.
        """
        equation = self.engine.equation
        source, is_log = equation.source, equation.is_logarithm and bool(equation.source.terms)
        # The relative errors at y are assumed to equal those at x.
        relative = min(compute_norm_ratio(weight * error, weight * (1 if is_log else self.u)), 1.0)
        factor = choose_amplification(
            max(relative, compute_norm_ratio(gradient_error, self.gradient))
        )
        error, gradient_error, relative = factor * error, factor * gradient_error, factor * relative
        # For log u they get opposite signs, since equal ones would cancel in u(y) / u(x).
        signs = np.array([0, 1, -1])
        tilts = np.exp(-signs * relative) if is_log else 1 + signs * relative
        middle, up, down = (
            self._evaluate_perturbed(sign * error, sign * gradient_error, (tilt, 1))
            for sign, tilt in zip(signs, tilts, strict=True)
        )
        changes = np.stack([up["source"], down["source"]]) - middle["source"]
        if source.nonlocal_count:
            magnitudes = np.abs(changes.mean(0))
        else:
            linear = middle.get("rate", 0) * error + (
                middle.get("control", 0) * gradient_error
            ).sum(1)
            magnitudes = np.abs(changes - np.outer([1, -1], linear)).mean(0)
        # A perturbation can leave f's domain; such points take the maximum over the others.
        total = (
            weight
            @ np.where(np.isfinite(magnitudes), magnitudes, finite_or_zero(magnitudes).max())
            / factor**2
        )
        if "grad_u_y" in source.names:
            # The adjoint omits this term, so it contributes in first order.
            perturbed = self._evaluate_perturbed(
                0, 0, (1, 1 + min(compute_norm_ratio(gradient_error, self.gradient), 1.0))
            )
            total += abs(weight @ (perturbed["source"] - middle["source"])) / factor
        return float(total), float(weight @ finite_or_zero(changes.mean(0))) / factor**2

    def measure_growth(self, error: Array, weight: Array) -> Growth:
        """Return how far the model's `error` drives the growth of u, in `weight`ed means."""
        outputs, weight = self._evaluate_perturbed(0, 0, (1, 1)), weight / (weight.sum() or 1)
        source, rate = finite_or_zero(outputs["source"]), finite_or_zero(outputs["rate"]).clip(0)
        excess = weight @ finite_or_zero(-error * np.sign(source) * rate)
        is_spurious = excess > MIN_SPURIOUS_FRACTION * weight @ np.abs(source)
        mean_u, mean_rate = float(weight @ finite_or_zero(self.u)), float(weight @ rate)
        return Growth(mean_u, mean_rate, float(excess) / mean_rate if is_spurious else 0.0)

    def _evaluate_perturbed(
        self, error: Array | float, gradient_error: Array | float, tilt: tuple[float, float]
    ) -> Arrays:
        """Evaluate F and its derivatives; `tilt` scales u and its gradient at y."""
        engine, x = self.engine, self.x
        u, gradient = (
            x.shard_like(a, engine.dtype) for a in (self.u + error, self.gradient + gradient_error)
        )
        context = engine.prepare_source(self.model, self.s, 1, x, self.seeds, tilt)
        outputs = engine.evaluate_source(self.model, context, x, u, gradient)
        return {
            name: outputs[name].values() for name in {"source", "rate", "control"} & outputs.keys()
        }
