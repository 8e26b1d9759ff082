"""Graph functions that advance paths by one step. `Engine.prepare_step` builds their inputs."""

import tensorflow as tf

from highdim_tf._core.types import Tensor, Tensors
from highdim_tf._equation.boundary import Exit, FreeStep
from highdim_tf._equation.equation import Equation
from highdim_tf._simulation.blocks import block

# A step's outputs at a Dirichlet boundary: the `exit_probability` and that of `survival`; the
# former times the boundary value (`exit_payoff`), and times the fraction of the step before the
# exit (`elapsed`); and the mean increment after the exit (`overshoot`).
EXIT_OUTPUTS = ("exit_probability", "survival", "exit_payoff", "elapsed", "overshoot")


@block
def advance(
    equation: Equation, x: Tensor, step_inputs: Tensors, control: Tensor | None = None
) -> Tensors:
    """Return `x` after one step, with `control` added to the drift.

    With jumps, also return the number of `jump_rounds`, which a kernel passes on for `Engine.run`
    to count, and the `log_ratio` of `JumpProcess` if some paths are boosted. With a Dirichlet
    boundary, also return `EXIT_OUTPUTS` and the most probable `exit` point; `x` is then conditional
    on survival. With a Robin boundary, also return the diffusion's `contact` with it.
    """
    noise, times = step_inputs["noise"], step_inputs["times"]
    if not (equation.needs_substeps or equation.jump_process):
        return _diffuse(equation, _initialise_paths(equation, x), noise, times[0], control)
    start, substep_count = _initialise_paths(equation, x), tf.shape(times)[0]

    def take_substep(index: Tensor, paths: Tensors) -> Tensors:
        increment = noise[index] if equation.needs_substeps else noise
        return match_shapes(
            _diffuse(equation, paths, increment, times[index], control, index, substep_count), start
        )

    if not (jump_process := equation.jump_process):
        loop = tf.while_loop(
            lambda index, _: index < substep_count,
            lambda index, path_state: (index + 1, take_substep(index, path_state)),
            (0, start),
        )
        return dict(loop[1])
    # Jumps are drawn per half of a fine step, so that all step sizes share the same ones.
    half_count = tf.shape(step_inputs["jump_times"])[0]
    stride, boundary = half_count // substep_count, equation.dirichlet

    def take_half_step(
        index: Tensor, paths: Tensors, log_ratio: Tensor, rounds: Tensor
    ) -> tuple[Tensor, ...]:
        paths = tf.cond(
            index % stride == stride // 2,
            lambda: take_substep(index // stride, paths),
            lambda: paths,
        )
        t, h = tf.unstack(step_inputs["jump_times"][index], 2)
        boost = step_inputs.get("extra_rate"), step_inputs.get("boosted")
        seed = step_inputs["jump_seeds"][index]
        x, change, new_rounds = jump_process(
            t, h, paths["x"], seed, *boost, boundary.contains if boundary else None
        )
        if boundary:
            fraction = (tf.cast(index, tf.float64) + 0.5) / tf.cast(half_count, tf.float64)
            paths = _apply_jump_exit(
                equation, paths, x, tf.reduce_any(x != paths["x"], 1), t, fraction
            )
        return (
            index + 1,
            match_shapes(paths, start) if boundary else paths | {"x": x},
            log_ratio + change,
            rounds + new_rounds,
        )

    initial = (
        match_shapes(_apply_jump_exit(equation, start, x, True, times[0, 0], 0.0), start)
        if boundary
        else start
    )
    counters = tf.zeros_like(x[:, 0]), tf.zeros([], x.dtype)
    _, path_state, log_ratio, rounds = tf.while_loop(
        lambda index, *_: index < half_count, take_half_step, (0, initial, *counters)
    )
    return (
        path_state
        | {"jump_rounds": rounds}
        | ({"log_ratio": log_ratio} if "boosted" in step_inputs else {})
    )


def take_single_step(equation: Equation, x: Tensor, noise: Tensor, times: Tensor) -> Tensors:
    """Like `advance`, without jumps or substeps. Exits trace slowly, so they reuse its trace."""
    if equation.dirichlet and not (equation.needs_substeps or equation.jump_process):
        return advance(equation, x=x, step_inputs={"noise": noise, "times": times[None]})
    return _diffuse(equation, _initialise_paths(equation, x), noise, times, None)


def _initialise_paths(equation: Equation, x: Tensor) -> Tensors:
    """Return the outputs of `advance` for a step of size zero."""
    outputs = {"x": x}
    if equation.robin:
        outputs["contact"] = equation.robin.create_empty_contact(x)
    if not equation.dirichlet:
        return outputs
    zeros = tf.zeros_like(x[:, 0], tf.float64)
    overshoot = tf.zeros([tf.shape(x)[0], equation.diffusion.noise_dim], x.dtype)
    outputs |= {"exit": x, "survival": zeros + 1, "overshoot": overshoot}
    return dict.fromkeys(EXIT_OUTPUTS, zeros) | outputs


def match_shapes(outputs: Tensors, template: Tensors) -> Tensors:
    """Return the entries of `outputs` that `template` has, with its static shapes."""
    return {name: tf.ensure_shape(outputs[name], each.shape) for name, each in template.items()}


def _diffuse(
    equation: Equation,
    path_state: Tensors,
    noise: Tensor,
    times: Tensor,
    control: Tensor | None,
    index: Tensor = 0,
    substeps: Tensor = 1,
) -> Tensors:
    """Return `path_state` after the diffusion substep `index` of `substeps`."""
    x, boundary_exit, contact = take_step(equation, path_state["x"], noise, times, control)
    path_state = path_state if contact is None else path_state | {"contact": contact}
    if boundary_exit is None:
        return path_state | {"x": x}
    survival = tf.cast(path_state["survival"], x.dtype)[:, None]
    noise *= times[3]
    overshoot = (1 - survival) * noise + tf.math.multiply_no_nan(
        noise - boundary_exit.noise, survival * boundary_exit.probability[:, None]
    )
    index, substeps, fraction = (
        tf.cast(n, tf.float64) for n in (index, substeps, boundary_exit.step_fraction)
    )
    path_state = _record_exit(
        path_state, boundary_exit._replace(step_fraction=(index + fraction) / substeps)
    )
    return path_state | {"x": x, "overshoot": path_state["overshoot"] + overshoot}


def _apply_jump_exit(
    equation: Equation,
    path_state: Tensors,
    x: Tensor,
    has_jumped: Tensor,
    t: Tensor,
    fraction: Tensor,
) -> Tensors:
    """Return `path_state` after jumps to `x`. A jump out of the domain exits where it lands."""
    assert equation.dirichlet
    has_exited = has_jumped & ~equation.dirichlet.contains(t, x)
    boundary_exit = Exit(has_exited, fraction, x, equation.dirichlet.evaluate_value(t, x), None)
    return _record_exit(path_state, boundary_exit) | {
        "x": tf.where(has_exited[:, None], path_state["x"], x)
    }


def _record_exit(paths: Tensors, exit_event: Exit) -> Tensors:
    """Add the exit `exit_event` to the probability-weighted sums in `paths`."""
    probability, fraction, value = (
        tf.cast(each, tf.float64)
        for each in (exit_event.probability, exit_event.step_fraction, exit_event.value)
    )
    mass = paths["survival"] * probability
    return paths | {
        "exit_probability": paths["exit_probability"] + mass,
        "survival": paths["survival"] - mass,
        "exit_payoff": paths["exit_payoff"] + tf.math.multiply_no_nan(value, mass),
        "elapsed": paths["elapsed"] + tf.math.multiply_no_nan(fraction, mass),
        "exit": tf.where(
            (mass > paths["exit_probability"])[:, None], exit_event.point, paths["exit"]
        ),
    }


def take_step(
    equation: Equation, x: Tensor, noise: Tensor, times: Tensor, control: Tensor | None = None
) -> tuple[Tensor, Exit | None, Tensor | None]:
    """Return the state after one step without jumps, any exit, and any Robin contact.

    `times` is (t at the start, t at the end, step size, factor on the noise).
    """
    t, t_end, h, sign = tf.unstack(times, 4)

    def advance_freely(h: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        if robin := equation.robin:
            end, contact = robin.advance(equation.diffusion, (t, t_end, h), x, noise, control)
            return equation.wrap(end), contact
        if control is None:
            return equation.confine(equation.step(t, t_end, h, x, noise)), None
        middle = equation.step(t, t_end, h, apply_control(equation, x, control, h / 2)["x"], noise)
        return apply_control(equation, middle, control, h / 2)["x"], None

    end, contact = advance_freely(h, noise := sign * noise)
    free_step = FreeStep(x, end, t, t_end, h, noise, lambda *inputs: advance_freely(*inputs)[0])
    return *equation.boundary.step(free_step), contact


def step_with_exit(
    equation: Equation, x: Tensor, noise: Tensor, times: Tensor, control: Tensor | None = None
) -> tuple[Tensor, Exit | None]:
    """Return the state and any exit from `take_step`."""
    return take_step(equation, x, noise, times, control)[:2]


def move_paths(
    equation: Equation, x: Tensor, noise: Tensor, times: Tensor, control: Tensor | None = None
) -> Tensor:
    """Return the state from `step_with_exit`, which is conditional on survival."""
    return step_with_exit(equation, x, noise, times, control)[0]


def apply_control(equation: Equation, x: Tensor, control: Tensor, h: Tensor) -> Tensors:
    """Return `x` displaced by `h * control` and confined to the Neumann box."""
    return {"x": equation.confine(x + h * control)}
