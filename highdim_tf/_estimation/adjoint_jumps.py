"""The adjoint of the non-local terms: a jump process to the points y at which they evaluate u."""

from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.numerics import zero_non_finite
from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.components import get_component_index
from highdim_tf._equation.equation import Equation
from highdim_tf._fitting.ridge import compute_gram, project_features, run_and_sum, solve_ridge
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._simulation.blocks import block
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Shards
from highdim_tf._simulation.scheme import compute_phi, to_float64

# The growth of the adjoint's dispersion at which it is pooled, and the default at which it
# otherwise stops jumping.
POOLING_INFLATION, MAX_INFLATION = 2.5, 30.0
# With fewer expected jumps per path, their effect on the error is negligible.
MIN_EXPECTED_JUMPS = 0.003
# The maximum odds of a jump in one step, so that enough paths stay to represent the local part.
MAX_ODDS = 9
# The limit on the part of u at a step's start that its own non-local terms contribute.
MAX_IMPLICIT_FRACTION = 0.5


class JumpSchedule:
    """Decides at each step whether the adjoint jumps.

    Jumps of opposite sign cancel on average but inflate the variance. Where all paths estimate one
    value, the adjoint is then `pooled`: replaced by its regression on the state. Otherwise jumping
    stops, and the error at y is assumed proportional to u.
    """

    def __init__(
        self, engine: Engine, model: ValueFunction, pooled: bool, max_inflation: float
    ) -> None:
        self.engine, self.model, self.pooled = engine, model, pooled
        self.inflation, self.max_inflation = 1.0, max_inflation
        self.has_relative_errors = model.log_link or model.exponentiates

    def plan_step(
        self,
        current: dict[str, Shards],
        path: dict[str, Shards],
        weights: Shards | None,
        h: float,
        rng: np.random.Generator,
    ) -> tuple[Shards, dict[str, Any]]:
        """Return the adjoint, pooled if necessary, and the argument `jumping` of `apply_jumps`."""
        engine, horizon = self.engine, self.engine.equation.horizon
        adjoint, shard_sums = path["adjoint"], path.get("flux_sums")
        if self.pooled and self.inflation > POOLING_INFLATION:
            adjoint, shard_sums = self._regress_adjoint(current, adjoint, weights), None
            self.inflation = 1.0
        shard_sums = (
            shard_sums
            or engine.run(compute_flux_sums, current=select_draws(current), adjoint=adjoint)[
                "flux_sums"
            ]
        )
        local_square, nonlocal_square, cross_product, absolute_product, u_square, row_count = (
            engine.replicas.sum_shards(shard_sums)
        )
        rate, signed_rate, absolute_rate = 1 / horizon, 0.0, 0.0
        if local_square > 0:
            rate = np.sqrt(nonlocal_square / local_square)
            signed_rate, absolute_rate = np.array([cross_product, absolute_product]) / local_square
        jumps = rate * horizon > MIN_EXPECTED_JUMPS and (
            self.pooled or self.inflation <= self.max_inflation
        )
        if jumps:
            self.inflation *= (1 + h * min(rate, 2 * absolute_rate)) / max(
                abs(1 + h * signed_rate), 0.1
            )
            floor = 0 if self.has_relative_errors else np.sqrt(u_square / row_count)
            coefficients = [max(1, (rate * horizon) ** -0.5), floor, 0, signed_rate]
        else:
            coefficients = [0, 1, signed_rate, signed_rate]
        engine.cost.add(operations=100 * len(adjoint), elements=40 * adjoint.size)
        inputs = {"seed": adjoint.draw_seeds(rng), "numbers": np.array(coefficients, np.float64)}
        if engine.equation.coupling and not self.model.log_link:
            # Components may have different units, so a common floor would keep paths from the
            # smaller.
            inputs["floors"] = self.model.diagnostics.sizes
        return adjoint, inputs

    def _regress_adjoint(
        self, current: dict[str, Shards], adjoint: Shards, weights: Shards | None
    ) -> Shards:
        """Return the fit of `adjoint` on the model's basis, with importance `weights`."""
        engine, map_shards = self.engine, self.engine.replicas.map_shards
        ones = map_shards(tf.ones_like, adjoint)
        # With a logarithmic link the errors are relative, so it is adjoint * u that is smooth.
        unit = (
            map_shards(lambda u: tf.maximum(to_float64(u), 1e-300), current["u"])
            if self.has_relative_errors
            else ones
        )
        design = engine.build_design(self.model, current["x"])
        columns = design.get("basis", design["features"])
        target = map_shards(lambda *factors: zero_non_finite(tf.multiply(*factors)), adjoint, unit)
        # Each component of a system has its own regression.
        component_count = engine.equation.component_count
        members = map_shards(
            lambda x: tf.one_hot(
                get_component_index(x, component_count), component_count, 1.0 + np.float64(0)
            ),
            current["x"],
        )
        coefficients = np.zeros((columns[0].shape[1], component_count), engine.dtype)
        for index, row_count in enumerate(
            engine.replicas.sum_shards(map_shards(lambda m: tf.reduce_sum(m, 0), members))
        ):
            if row_count:
                component_weights = map_shards(
                    lambda m, weight, i=index: m[:, i] * weight, members, weights or ones
                )
                sums = run_and_sum(
                    engine, compute_gram, features=columns, weight=component_weights, target=target
                )
                coefficients[:, index] = solve_ridge(
                    engine, sums[:-1, :-1], sums[:-1, -1], sums[-1, -1], row_count
                )[0]
        pooled = engine.run(project_features, features=columns, matrix=coefficients)["product"]
        return map_shards(
            lambda p, m, unit: tf.reduce_sum(to_float64(p) * m, 1) / unit, pooled, members, unit
        )


def select_draws(evaluation: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `evaluation` that hold u and the draws of the non-local terms."""
    return {
        k: v
        for k, v in evaluation.items()
        if k == "u" or k.startswith(("y", "u_y", "nonlocal_rate"))
    }


def _replace_log_u(equation: Equation, draws: Tensors) -> Tensors:
    """Return `draws` with 1 for each value of log u, whose error does not scale with its value."""
    is_log = equation.is_logarithm
    return {k: tf.ones_like(v) if is_log and k.startswith("u") else v for k, v in draws.items()}


@block
def compute_flux_sums(equation: Equation, current: Tensors, adjoint: Tensor) -> Tensors:
    """Return the sums of squares and products that compare adjoint * u at x with its flux to y."""
    terms = range(equation.source.nonlocal_count)
    current = _replace_log_u(equation, current)
    u = zero_non_finite(to_float64(current["u"]))
    local = zero_non_finite(adjoint * u)
    fluxes = [
        zero_non_finite(adjoint * to_float64(current[f"nonlocal_rate{j}"] * current[f"u_y{j}"]))
        for j in terms
    ]
    squares = len(fluxes) * tf.add_n([tf.square(flux) for flux in fluxes])
    products = local * tf.stack(fluxes)
    columns = [tf.square(local), squares, *(tf.reduce_sum(p, 0) for p in (products, abs(products)))]
    columns += [tf.square(u), tf.ones_like(u)]
    return {"flux_sums": tf.reduce_sum(tf.stack(columns), 1)}


@block
def apply_jumps(
    equation: Equation,
    current: Tensors,
    jumping: Tensors,
    rule: Tensor,
    staying: Tensor,
    x: Tensor,
    rate: Tensor | None = None,
) -> Tensors:
    """Sample the adjoint's jumps in one step.

    Return the next `x`, the adjoint of the paths that are `staying`, as `landing` what the
    non-local terms add to it, and the `gain` on the step's defect.
    """
    boost, floor, local_rate, mean_rate = tf.unstack(jumping["numbers"], 4)
    z = tf.zeros_like(staying) if rate is None else rule[0] * rule[1] * to_float64(rate)
    duration, gain = _weight_jumps(equation, rule, z, mean_rate)
    term_count, current = equation.source.nonlocal_count, _replace_log_u(equation, current)

    # The integer part selects the term, and the fractional part decides whether to jump.
    uniform_samples = term_count * tf.random.stateless_uniform(
        tf.shape(staying), jumping["seed"], dtype=tf.float64, alg="philox"
    )
    derivative, u_y, y = (current[f"{name}0"] for name in ("nonlocal_rate", "u_y", "y"))
    for j in range(1, term_count):
        derivative, u_y = (
            tf.where(uniform_samples >= j, current[f"{n}{j}"], v)
            for n, v in (("nonlocal_rate", derivative), ("u_y", u_y))
        )
        y = tf.where(uniform_samples[:, None] >= j, current[f"y{j}"], y)
    flux = duration * term_count * to_float64(derivative)
    # At these odds a path carries the same importance weight whether it stays or jumps.
    floor_y = floor
    if "floors" in jumping:
        components = (get_component_index(each, equation.component_count) for each in (x, y))
        floor, floor_y = (tf.gather(jumping["floors"], component) for component in components)
    odds = (
        tf.abs(flux)
        * (tf.abs(to_float64(u_y)) + floor_y)
        / (tf.abs(to_float64(current["u"])) + floor)
    )
    odds = boost * tf.where(odds > 0, tf.minimum(odds, MAX_ODDS), np.float64(0))
    probability = odds / (1 + odds)
    jumps = uniform_samples - tf.floor(uniform_samples) < probability
    return {
        "x": tf.where(tf.expand_dims(jumps, 1), y, x),
        "staying": tf.where(jumps, np.float64(0), staying * (1 + odds)),
        "landing": staying * tf.where(jumps, flux / probability, duration * local_rate),
        "gain": gain,
    }


def _weight_jumps(
    equation: Equation, rule: Tensor, z: Tensor, mean_rate: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the duration that multiplies a jump's rate, and the factor on the step's defect.

    The scheme is implicit in the non-local terms, so its adjoint may jump repeatedly in a step.
    Jumps after the first are replaced by growth at their `mean_rate`. `z` is step * dF/du.
    """
    (h, is_second_order), (phi1, phi2) = tf.unstack(rule, 2), compute_phi(z)
    if equation.coupling:
        # Fast exchange between components must transfer exactly what the decay removes.
        return h * phi1, tf.ones_like(z)
    gain = 1 / (1 - tf.minimum(is_second_order * h * mean_rate * phi2, MAX_IMPLICIT_FRACTION))
    return h * gain * (phi1 + z * phi1 * phi2), gain
