"""Graph functions that evaluate a model and the source F at a batch of points.

Their argument `at`, from `Engine.prepare_source`, gives the time and determines the draws of y.
"""

import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.lattices import Lattice
from highdim_tf._equation.source import repeat_per_draw
from highdim_tf._model.approximant import Approximant
from highdim_tf._simulation import coupling
from highdim_tf._simulation.blocks import block

# The model outputs that `evaluate_all` returns.
MODEL_OUTPUTS: tuple[str, ...] = (
    "u",
    "gradient",
    "curvature",
    "margin",
    "reward",
    "continuation",
    "inside",
)
MODEL_OUTPUTS += ("transfer", "boundary_jump", "reward_gradient")


def evaluate_all(
    equation: Equation,
    approximant: Approximant,
    x: Tensor,
    weights: Tensors,
    at: Tensors,
    at_g: bool = False,
    with_source: bool = True,
) -> Tensors:
    """Return `x` and the outputs of `value` and `source`. With `at_g`, g replaces the model."""
    if at_g:
        outputs = evaluate_g(equation, x=x)
        outputs["curvature"] = tf.zeros([tf.shape(x)[0], 2], x.dtype)
    else:
        outputs = evaluate_model(equation, approximant, x=x, weights=weights, when=at["when"])
    if with_source and not equation.source.is_zero:
        outputs |= evaluate_source(
            equation,
            approximant,
            x=x,
            u=outputs["u"],
            gradient=outputs["gradient"] if equation.has_gradient_term else None,
            weights=weights if equation.source.nonlocal_count else None,
            at=at,
        )
    return outputs | {"x": x}


def select_keys(outputs: Tensors, *names: str) -> Tensors:
    """Return the entries of `outputs` among `names`.

    Each argument of a block lengthens its trace, and each new set of names needs another trace.
    """
    return {name: outputs[name] for name in names if name in outputs}


@block
def evaluate_g(equation: Equation, x: Tensor) -> Tensors:
    """Return g as `u`, and its `gradient`."""
    g, *gradient = equation.g.traced(*equation.g.traced.outputs, x=x)
    return {"u": g, "gradient": gradient[0] if gradient else tf.zeros_like(x)}


@block
def evaluate_model(
    equation: Equation, approximant: Approximant, x: Tensor, weights: Tensors, when: Tensor
) -> Tensors:
    results = approximant.evaluate(weights, x, when, gradient=True)
    return select_keys(results, *MODEL_OUTPUTS)


@block
def evaluate_source(
    equation: Equation,
    approximant: Approximant,
    x: Tensor,
    u: Tensor,
    at: Tensors,
    gradient: Tensor | None = None,
    weights: Tensors | None = None,
) -> Tensors:
    """Return F in float64 as `source`, dF/du as `rate`, and dF/d(grad u) as `control`.

    For each non-local term j, also return one draw `yj`, u there (`u_yj`), and F's derivative in
    that (`nonlocal_ratej`). Derivatives use independent draws, since a correlation with F would
    bias every step.
    """
    inputs = {"t": tf.cast(at["when"][2], x.dtype), "x": x, "u": u}
    if gradient is not None:
        inputs["grad_u"] = gradient
    coupled_inputs: Tensors = {}
    if is_coupled := equation.source.nonlocal_count > len(equation.source.terms):
        coupled_inputs = coupling.evaluate_at_x(equation, approximant, weights or {}, x, at)
    inputs |= coupled_inputs
    terms = []
    if equation.source.terms:
        names = [term.proposal_name for term in equation.source.terms]
        samples = _draw_points(
            equation, x=x, **select_keys(at, "seed", "main_seed", "lattice", *names)
        )
        terms = [
            _sample_term(equation, approximant, index, inputs, samples, weights or {}, at)
            for index in range(len(names))
        ]
    means, auxiliary_means = ([term[name] for term in terms] for name in ("mean", "auxiliary"))
    results = {"source": equation.source.evaluate(inputs, means)}
    derivatives = equation.source.differentiate(
        inputs, auxiliary_means, unknowns := ("u", "grad_u", *coupled_inputs)
    )
    if equation.source.keys:
        pooled = equation.source.evaluate(
            inputs, [(a + b) / 2 for a, b in zip(means, auxiliary_means, strict=True)]
        )
        results["draw_bias"] = (
            results["source"] + equation.source.evaluate(inputs, auxiliary_means) - 2 * pooled
        )
    outer_derivatives = [derivatives[key] for key in equation.source.keys] or [
        tf.ones_like(u) for _ in terms
    ]
    draws = []
    for term, outer in zip(terms, outer_derivatives, strict=True):
        for name in unknowns:
            if (derivative := term.get(f"d_{name}")) is not None:
                factor = outer if derivative.shape.rank == 1 else outer[:, None]
                derivatives[name] = derivatives.get(name, 0) + factor * derivative
        draws.append((term["y"], term["u_y"], outer * term.get("d_u_y", 0)))
    if is_coupled:
        draws += coupling.find_adjoint_targets(
            equation, inputs, derivatives, terms, outer_derivatives, at
        )
    for index, draw in enumerate(draws):
        results |= zip((f"y{index}", f"u_y{index}", f"nonlocal_rate{index}"), draw, strict=True)
    if "u" in derivatives:
        results["rate"] = derivatives["u"]
    if "grad_u" in derivatives:
        # Any control gives the same equation, so one that would move a path too far is clipped.
        excess = tf.norm(derivatives["grad_u"] * at["inverse_limit"], axis=1, keepdims=True)
        results["control"] = tf.math.divide_no_nan(derivatives["grad_u"], tf.maximum(excess, 1))
    return results


@block
def _draw_points(
    equation: Equation,
    x: Tensor,
    seed: Tensor,
    main_seed: Tensor,
    lattice: Tensor,
    **proposals: Tensor,
) -> Tensors:
    """Return each term j's draws `yj` and their `weightj`. All models share this trace."""
    origins, results = tf.ensure_shape(tf.tile(x, [tf.shape(lattice)[0], 1]), x.shape), {}
    for term in equation.source.terms:
        sample = term.draw(origins, seed, proposals, Lattice(lattice, main_seed))
        results[f"y{term.index}"] = equation.wrap(sample["y"])
        results[f"weight{term.index}"] = sample["weight"]
    return results


def _sample_term(
    equation: Equation,
    approximant: Approximant,
    index: int,
    current: Tensors,
    samples: Tensors,
    weights: Tensors,
    at: Tensors,
) -> Tensors:
    """Estimate the non-local term `index` twice, as `mean` and `auxiliary`, from independent draws.

    Also return `y`, `u_y` and the integrand's derivatives at the first of the auxiliary draws.
    """
    term, dtype = equation.source.terms[index], equation.dtype
    lattice, draw_count, tilt, when = (at[name] for name in ("lattice", "draws", "tilt", "when"))
    total_draw_count = tf.shape(lattice)[0]
    arguments = repeat_per_draw(current, total_draw_count)
    arguments["x"] = tf.ensure_shape(arguments["x"], current["x"].shape)
    sample = {name: samples[f"{name}{index}"] for name in ("y", "weight")}
    evaluation = approximant.evaluate(
        weights, sample["y"], when, gradient="grad_u_y" in term.h.names
    )
    # Outside the training region g replaces u: a volume times an extrapolation could overflow.
    inside = evaluation["inside"]
    evaluation["u"] = tf.where(inside, evaluation["u"], evaluation["g"])
    factor = tf.cast(tilt[0], dtype)
    u_y = (
        evaluation["u"] + tf.math.log(factor) if equation.is_logarithm else evaluation["u"] * factor
    )
    arguments |= {"y": sample["y"], "u_y": u_y}
    if "gradient" in evaluation:
        arguments["grad_u_y"] = evaluation["gradient"] * tf.cast(tilt[1], dtype)
    coupled_inputs, coupled_masks = coupling.evaluate_at_y(
        equation, approximant, weights, sample["y"], at, term.h.names
    )
    arguments |= coupled_inputs
    names = list(term.h.traced.outputs)
    outputs = dict(
        zip(names, term.evaluate_integrand(arguments, sample["weight"], *names), strict=True)
    )
    for name, is_inside in (coupled_masks | {"u_y": inside}).items():
        if f"d_{name}" in outputs:
            outputs[f"d_{name}"] *= tf.cast(is_inside, tf.float64)
    row_count = tf.shape(current["x"])[0]
    values = tf.reshape(outputs.pop("value"), [total_draw_count, row_count])
    results = {"mean": tf.reduce_mean(values[-draw_count:], 0)}
    results["auxiliary"] = tf.reduce_mean(values[:-draw_count], 0)
    if equation.is_logarithm and "d_grad_u" in outputs:
        drifts = tf.reshape(outputs["d_grad_u"], [total_draw_count, row_count, equation.state_dim])
        outputs["d_grad_u"] = tf.reduce_mean(drifts[:-draw_count], 0)
    results |= {
        name: tf.cast(derivative[:row_count], dtype) for name, derivative in outputs.items()
    }
    results |= {role: value[:row_count] for role, value in coupled_inputs.items()}
    return results | {
        "y": sample["y"][:row_count],
        "u_y": evaluation["u"][:row_count],
    }
