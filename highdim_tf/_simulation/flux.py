"""Graph functions that add the flux through a Robin boundary to a step."""

import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.equation import Equation
from highdim_tf._simulation import model_eval, stepping
from highdim_tf._simulation.blocks import block
from highdim_tf._simulation.scheme import to_float64


@block
def integrate_flux(
    equation: Equation,
    x: Tensor,
    moved: Tensors,
    times: Tensor,
    u: Tensor | None = None,
    start_u: Tensor | None = None,
) -> Tensors:
    """Return the `FluxTerms` in float64, for the step from `x` whose outputs are `moved`.

    `u` is the solution at the step's end, and defaults to g. `start_u` defaults to `u`.
    """
    assert equation.robin
    u = model_eval.evaluate_g(equation, x=moved["x"])["u"] if u is None else u
    step_start = {"t": times[0], "x": x, "u": u if start_u is None else start_u}
    step_end = {"t": times[1], "x": moved["x"], "u": u}
    terms = equation.robin.integrate(equation.diffusion, moved["contact"], step_start, step_end)
    return {name: to_float64(term) for name, term in terms._asdict().items()}


def apply_flux(
    equation: Equation, step_start: Tensors, step_end: Tensors, moved: Tensors, times: Tensor
) -> Tensors:
    """Return the evaluation `step_end` as the step's start sees it through the boundary.

    u gains the flux, and the source is scaled like u. `flux_growth` and `flux_variate` are added.
    `step_start` needs only `x`. Without a Robin boundary, `step_end` is returned unchanged.
    """
    if not equation.robin:
        return step_end
    terms = integrate_flux(
        equation,
        x=step_start["x"],
        moved=model_eval.select_keys(moved, "x", "contact"),
        times=times,
        u=step_end["u"],
        start_u=step_start.get("u"),
    )
    growth = terms["growth"]
    results = step_end | {"u": to_float64(step_end["u"]) + terms["change"]}
    if "source" in step_end:
        results["source"] = growth * step_end["source"]
    if "gradient" in step_end:
        results["gradient"] = tf.cast(growth[:, None], equation.dtype) * step_end["gradient"]
    return results | {"flux_growth": growth, "flux_variate": terms["variate"]}


def linearise_flux(
    equation: Equation,
    x: Tensor,
    noise: Tensor,
    times: Tensor,
    control: Tensor | None,
    u: Tensor,
    start_u: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return a step's growth, `[row, 1]`, and what the flux adds to the values that it scales.

    The latter is `[row, 1 + state_dim]`: for `u` at the step's end, and for its gradient in `x`.
    """
    assert equation.robin
    x = tf.identity(x)
    end, _, contact = stepping.take_step(equation, x, noise, times, control)
    step_start, step_end = {"t": times[0], "x": x, "u": start_u}, {"t": times[1], "x": end, "u": u}
    change, growth, _ = equation.robin.integrate(equation.diffusion, contact, step_start, step_end)
    try:
        (gradient,) = tf.gradients(change, x, stop_gradients=x, unconnected_gradients="zero")
    except LookupError:
        gradient = tf.zeros_like(x)
    return growth[:, None], tf.concat([(change - (growth - 1) * u)[:, None], gradient], 1)
