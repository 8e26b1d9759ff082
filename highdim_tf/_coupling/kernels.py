"""Graph code for paths that interact with their population.

`positions` is `[population, particle, d]`, and a `state` has one row per particle.
"""

import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._coupling.correction import QuadraticBasis
from highdim_tf._coupling.equation import CoupledEquation
from highdim_tf._equation.dynamics import with_parameters
from highdim_tf._equation.frozen import SIGMA_FIELD
from highdim_tf._equation.lattices import Lattice
from highdim_tf._model.approximant import Approximant
from highdim_tf._simulation import stepping
from highdim_tf._simulation.blocks import block


def evaluate_uncorrected(
    equation: CoupledEquation, x: Tensor, model: tuple[Approximant, Tensors, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Return u and its gradient from `model`: an approximant, its weights and its times.

    Without one, u is g at the trial value of the field.
    """
    if model:
        outputs = model[0].evaluate(model[1], x, model[2], gradient=True)
        return outputs["u"], outputs["gradient"]
    g, *gradient = equation.g.traced(*equation.g.traced.outputs, x=widen(equation, x))
    return g, gradient[0][:, : equation.dim] if gradient else tf.zeros_like(x)


def widen(equation: CoupledEquation, x: Tensor) -> Tensor:
    """Return the state at `x` with the trial value of the field."""
    return tf.concat([x, equation.centre[equation.dim :] + tf.zeros_like(x[:, :1])], 1)


def impose_exterior(equation: CoupledEquation, t: Tensor, x: Tensor, u: Tensor) -> Tensor:
    """Return `u`, with the Dirichlet value at those of `x` that lie outside the domain."""
    if not (edge := equation.dirichlet):
        return u
    state = widen(equation, x)
    return tf.where(edge.contains(t, state), u, tf.cast(edge.evaluate_value(t, state), u.dtype))


def evaluate_hamiltonian(
    equation: CoupledEquation, t: Tensor, state: Tensor, u: Tensor, gradient: Tensor
) -> Tensors:
    """Return F's linearisation, `rate` * u + `drift` . grad u + `flow`.

    For costates, also return dF/dx as `force`.
    """
    gradient = with_parameters(gradient, tf.zeros_like(state))
    inputs = {"t": t, "x": state, "u": u, "grad_u": gradient}
    derivatives = equation.source.differentiate(
        inputs, [], ("u", "grad_u", *["x"] * equation.uses_costates)
    )
    rate, drift = derivatives.get("u", 0 * u), derivatives.get("grad_u", tf.zeros_like(state))
    source = tf.cast(equation.source.evaluate(inputs, []), u.dtype)
    power = tf.reduce_sum(drift * gradient, 1)
    outputs = {"rate": rate, "drift": drift, "flow": source - rate * u - power, "power": power}
    if equation.uses_costates:
        outputs["force"] = derivatives.get("x", tf.zeros_like(state))[:, : equation.dim]
    return outputs


@block
def interact(
    equation: CoupledEquation, t: Tensor, positions: Tensor, survival: Tensor, partners: Tensor
) -> Tensors:
    """Return the `field` at `positions`, `[population, particle, column]`.

    The first particles are the population, with the weights `survival`; the rest have no weight.
    `partners` is as in `BoundInteraction.evaluate`.
    """
    positions, columns = tf.ensure_shape(positions, [None, None, equation.dim]), []
    count, total_count = tf.shape(survival)[1], tf.shape(positions)[1]
    weights = survival / tf.reduce_sum(survival, 1, keepdims=True)
    weights = tf.pad(tf.where(survival > 0, weights, 0), [[0, 0], [0, total_count - count]])
    for each in equation.interactions.values():
        # Partners are drawn from the population alone.
        factor = tf.cast(count / total_count, weights.dtype) if each.is_pairwise else 1
        mass = tf.reduce_mean(survival, 1)
        columns.append(factor * each.evaluate(t, positions, weights, mass, partners))
    return {"field": tf.concat(columns, 2)}


@block
def integrate(
    equation: CoupledEquation,
    *approximant: Approximant,
    positions: Tensor,
    basis: Tensors,
    coefficients: Tensor,
    when: Tensor,
    lattice: Tensor,
    seed: Tensor,
    weights: Tensors | None = None,
) -> Tensors:
    """Return the named integrals of the corrected u as `field`, with one row per position.

    An integral that is the same at every x takes one draw per particle, and is their mean.
    """
    dim, shape, columns = equation.dim, tf.shape(positions), []
    t, x = tf.cast(when[2], equation.dtype), tf.reshape(positions, [-1, dim])
    model = (approximant[0], weights or {}, when) if approximant else None

    def evaluate_u(points: Tensor) -> tuple[Tensor, Tensor]:
        u, gradient = evaluate_uncorrected(equation, points, model)
        grouped = tf.reshape(points, [-1, shape[0], shape[1], dim])
        change = _evaluate_correction(basis, coefficients, grouped)
        return impose_exterior(equation, t, points, u + change[0]), gradient + change[1]

    for term in equation.integrals.values():
        count = tf.shape(lattice)[0] if term.is_pairwise else 1
        sample = term.draw(tf.tile(x, [count, 1]), seed, None, Lattice(lattice, seed))
        y, weight = sample["y"], sample["weight"]
        if not term.is_pairwise:
            # Keep each shifted lattice within one population.
            order = tf.transpose(tf.reshape(tf.range(tf.shape(x)[0]), [tf.shape(lattice)[0], -1]))
            y, weight = tf.gather(y, order), tf.gather(weight, order)
        values = term.evaluate(evaluate_u, t, x, tf.reshape(y, [count, -1, dim]))
        weight = tf.reshape(weight, [count, -1, 1])
        values = tf.reduce_mean(tf.math.multiply_no_nan(tf.cast(values, tf.float64), weight), 0)
        if not term.is_pairwise:
            means = tf.reduce_mean(tf.reshape(values, [shape[0], shape[1], term.column_count]), 1)
            values = tf.repeat(means, shape[1], 0)
        columns.append(tf.cast(values, x.dtype))
    return {"field": tf.concat(columns, 1)}


@block
def draw_births(equation: CoupledEquation, t: Tensor, positions: Tensor, seed: Tensor) -> Tensors:
    """Return a draw `y` for each position, from the integrals in turn, and whether it is inside."""
    x, terms = tf.reshape(positions, [-1, equation.dim]), equation.integrals.values()
    draws = tf.stack([term.draw(x, seed)["y"] for term in terms], 1)
    y = tf.gather(draws, tf.range(tf.shape(x)[0]) % len(terms), batch_dims=1)
    y, edge = tf.ensure_shape(y, [None, equation.dim]), equation.dirichlet
    is_inside = edge.contains(t, widen(equation, y)) if edge else tf.ones_like(y[:, 0], tf.bool)
    return {"y": y, "is_inside": is_inside}


def _evaluate_correction(basis: Tensors, coefficients: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the correction and its gradient at `x`, with one row per point."""
    dim = x.shape[-1]
    quadratic = QuadraticBasis(*(tf.ensure_shape(basis[k], [dim]) for k in ("centre", "scale")))
    value, gradient = quadratic.evaluate(coefficients, x)
    return tf.reshape(value, [-1]), tf.reshape(gradient, [-1, dim])


@block
def evaluate(
    equation: CoupledEquation,
    t: Tensor,
    positions: Tensor,
    basis: Tensors,
    coefficients: Tensor,
    correction_weight: Tensor,
    model: Tensors | None = None,
    field: Tensor | None = None,
    is_frozen: bool = False,
) -> Tensors:
    """Return the `state`, `u`, its `slope` in x, and the outputs of `evaluate_hamiltonian`.

    u is that of `model`, or else g, plus `correction_weight` times the correction. Unless the field
    `is_frozen`, the u that sigma names is the fully corrected u.
    """
    dim = equation.dim
    positions = tf.ensure_shape(positions, [None, None, dim])
    x = tf.reshape(positions, [-1, dim])
    u, slope = (model["u"], model["slope"]) if model else evaluate_uncorrected(equation, x)
    value, gradient = _evaluate_correction(basis, coefficients, positions)
    columns = [(u + value)[:, None]] * (SIGMA_FIELD in equation.field_names and not is_frozen)
    state = tf.concat([x, *columns, *[field] * (field is not None)], 1)
    state = tf.ensure_shape(state, [None, equation.state_dim])
    u, slope = u + correction_weight * value, slope + correction_weight * gradient
    slope = tf.ensure_shape(slope, [None, dim])
    outputs = evaluate_hamiltonian(equation, t, state, u, slope)
    return outputs | {"state": state, "u": u, "slope": slope}


@block
def evaluate_payoff(equation: CoupledEquation, x: Tensor) -> Tensors:
    g, *gradient = equation.g.traced(
        *list(equation.g.traced.outputs)[: 1 + equation.uses_costates], x=x
    )
    return {
        "g": g,
        "g_gradient": (gradient[0] if gradient else tf.zeros_like(x))[:, : equation.dim],
    }


@block
def advance(
    equation: CoupledEquation,
    x: Tensor,
    noise: Tensor,
    times: Tensor,
    control: Tensor,
    slope: Tensor,
    predictor: Tensor | None = None,
) -> Tensors:
    """Take a step with `control` added to the drift, and the field held at its initial value.

    The state `predictor` at the end of the step adds half of the field's change. Also return the
    probability of `survival`, the boundary value times that of an exit as `exit_payoff`, the
    `martingale` increment of a function with the gradient `slope`, its `variance` rate, and
    sigma times `noise` as `shock`.
    """
    t, t_end, _, _ = tf.unstack(times, 4)
    dim, stepper, zeros = equation.dim, equation.diffusion, tf.zeros_like(x[:, 0])
    noise = tf.ensure_shape(noise, [None, stepper.noise_dim])
    mu = stepper.coefficients[0]
    if predictor is not None and {*equation.field_names} & {*mu.names}:
        predictor = tf.ensure_shape(predictor, x.shape)
        change = mu(t_end, predictor) - mu(t_end, with_parameters(predictor[:, :dim], x))
        control += with_parameters(change / 2 + tf.zeros_like(x[:, :dim]), tf.zeros_like(x))
    if predictor is not None and SIGMA_FIELD in equation.field_names:
        # Of the change of u, only the mean over the paths is independent of the step's noise.
        before, after = tf.abs(x[:, dim]), tf.abs(predictor[:, dim])
        excess = tf.reduce_mean(tf.math.divide_no_nan(after - before, after + before))
        x *= 1 + excess * tf.one_hot(dim, equation.state_dim, dtype=x.dtype)
    moved, boundary_exit = stepping.step_with_exit(equation, x, noise, times, control)
    exposure = stepper.apply_sigma_transpose(t, x, tf.ensure_shape(slope, [None, dim]))
    outputs = {"positions": moved[:, :dim], "survival": 1 + zeros, "exit_payoff": zeros}
    if boundary_exit is not None:
        probability, value = (tf.cast(v, x.dtype) for v in (boundary_exit[0], boundary_exit.value))
        outputs |= {
            "survival": 1 - probability,
            "exit_payoff": tf.math.multiply_no_nan(value, probability),
        }
    return outputs | {
        "shock": stepper.apply_sigma(t, x, noise) + tf.zeros_like(x[:, :dim]),
        "martingale": tf.reduce_sum(exposure * noise, 1),
        "variance": tf.reduce_sum(tf.square(exposure), 1),
    }


@block
def jump(
    equation: CoupledEquation, x: Tensor, step: Tensors, times: Tensor, seed: Tensor
) -> Tensors:
    """Update the outputs `step` of `advance` from the state `x` by the jumps of that step."""
    assert equation.jump_process
    t, t_end, h, _ = tf.unstack(times, 4)
    edge, t = equation.dirichlet, (t + t_end) / 2
    start = with_parameters(tf.ensure_shape(step["positions"], [None, equation.dim]), x)
    state = equation.jump_process(t, h, start, seed, is_active=edge.contains if edge else None)[0]
    if edge:
        is_inside = edge.contains(t, state)
        lost = step["survival"] * tf.cast(~is_inside, x.dtype)
        exit_payoff = tf.math.multiply_no_nan(tf.cast(edge.evaluate_value(t, state), x.dtype), lost)
        step = step | {
            "survival": step["survival"] - lost,
            "exit_payoff": step["exit_payoff"] + exit_payoff,
        }
        state = tf.where(is_inside[:, None], state, start)
    return step | {"positions": state[:, : equation.dim]}
