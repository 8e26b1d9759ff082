"""Combine a problem with an existing solution, perhaps loaded or for other parameter values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from highdim_tf._core import checks
from highdim_tf._core.names import normalize_name, resolve_keys, resolve_name
from highdim_tf._core.process_state import full_precision
from highdim_tf._core.types import Array
from highdim_tf._core.watched_variable import WatchedVariable
from highdim_tf._equation.components import COMPONENT
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.frozen import FrozenEquation, get_field_names
from highdim_tf._equation.logarithm import LogEquation
from highdim_tf._equation.system import SystemEquation
from highdim_tf._model.conditions import Events
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._pilot.adjoint_decay import estimate_truncation
from highdim_tf._pilot.pilot_run import PilotRun
from highdim_tf._pilot.time_scan import TimeScan
from highdim_tf._problem.problem import PIDEProblem
from highdim_tf._problem.system import PIDESystem
from highdim_tf._runtime.job import Job
from highdim_tf._solution.solution import PIDESolution
from highdim_tf._solution.surface import Domain
from highdim_tf._solution.system import SystemSolution

# Enough to adapt the proposals of the non-local terms.
PILOT_PATHS = 1024


def build_matching_equation(
    problem: Any,
    solution: Any,
    component: str | None,
    watched_variable: WatchedVariable | None = None,
    needs_solution: bool = True,
    may_freeze: bool = False,
) -> tuple[Equation, Any]:
    """Validate the arguments, and return the equation and its `PIDESolution`.

    For a system, these are those of `component`. With `may_freeze`, a coupled problem takes the
    field of its solution.
    """
    if not isinstance(problem, PIDEProblem | PIDESystem):
        raise TypeError(
            f"problem must be a PIDEProblem or a PIDESystem, got {checks.format_value(problem)}."
        )
    names = list(problem.problems) if isinstance(problem, PIDESystem) else None
    component = resolve_name(component, names or ())
    if (component not in names) if names else component is not None:
        expected = f"one of {names}" if names else "None for a PIDEProblem"
        raise ValueError(f"component must be {expected}, got {component!r}.")
    if names and isinstance(solution, SystemSolution):
        if list(solution) != names:
            raise ValueError(f"solution has the components {list(solution)}, not {names}.")
        solution = solution[str(component)]
    if not isinstance(solution, PIDESolution) and (needs_solution or solution is not None):
        raise TypeError(
            f"solution must come from solve or load, got {checks.format_value(solution)}."
        )
    dtype = "float32" if solution is None else solution._domain.dtype
    with full_precision:
        if isinstance(problem, PIDESystem):
            index = list(problem.problems).index(str(component))
            equation: Equation = SystemEquation(problem, dtype, watched_variable).select_component(
                index
            )
        elif field_names := get_field_names(problem):
            field = solution and solution._record.frozen_field
            if not (may_freeze and field and field.outputs.keys() == {*field_names}):
                remedy = "call solve for each value of a variable, or evaluate the solution"
                raise ValueError(
                    "A problem with mean_field or a sigma that names u or an integral "
                    + ("needs its own solution." if may_freeze else f"has no estimate; {remedy}.")
                )
            equation = FrozenEquation(problem, dtype, field)
        else:
            policy = solution._model.policy if solution and problem.control else None
            equation = Equation(problem, dtype, watched_variable, policy)
    if solution is not None:
        check_match(equation, solution._domain, solution._model, "solution")
    return equation, solution


def check_match(
    equation: Equation, domain: Domain, model: ValueFunction | None, argument: str
) -> None:
    """Raise `ValueError`, naming `argument`, unless its `domain` and `model` fit `equation`.

    A steady state takes over the model's grid.
    """
    problem = equation.problem
    if model and equation.is_stationary and domain.is_stationary:
        equation.set_horizon(domain.horizon, 0)
        steps = np.diff(model.nodes)
        equation.add_breakpoints(model.nodes[1:-1][~np.isclose(steps[1:], steps[:-1])])
    agreements = {
        "dimension": domain.dim == problem.dim,
        "tspan": np.allclose(domain.tspan, equation.tspan, 0, domain.time_tolerance)
        and domain.is_stationary == equation.is_stationary,
        "terminal": domain.terminal == problem.terminal,
        "parameters": [*map(normalize_name, domain.parameters)]
        == [*map(normalize_name, get_parameter_names(equation))],
    }
    if model:
        may_stop = [equation.may_stop(s) for s in model.nodes]
        periods = [cell.period if cell else 0 for cell in (model.cell, equation.periodic)]
        agreements |= {
            "periodic": np.array_equal(periods[0], periods[1]),
            "system": (model.component is None) != isinstance(equation, SystemEquation),
            "dirichlet": bool(model.edge) == bool(equation.dirichlet),
            "set of events": bool(model.events) == bool(equation.events)
            and all(equation.is_time_in(s, model.nodes) for s in equation.event_times),
            "control": not equation.feedback or equation.policy is model.policy,
            "obstacle": bool(model.obstacle) == bool(equation.obstacle),
            "exercise_times": np.array_equal(may_stop[1:], model.exercise_nodes[1:])
            and all(equation.is_time_in(s, model.nodes) for s in equation.exercise_times),
        }
    remedy = "omit initial" if argument == "initial" else "solve this problem first"
    for name in (name for name, agrees in agreements.items() if not agrees):
        raise ValueError(f"{argument} is of a problem with another {name}; {remedy}.")


def adapt_model(job: Job, model: ValueFunction) -> ValueFunction:
    """Return a copy of `model` with this equation's g, reward, boundary data and events.

    A new pilot run supplies its statistics.
    """
    equation, model = job.engine.equation, model.copy()
    equation.add_breakpoints(TimeScan(job).find_breakpoints())
    modelled = LogEquation(equation) if model.exponentiates else equation
    changes: dict[str, Any] = {"g": modelled.g.traced, "anchor": None, "component": None}
    changes |= {"is_nonnegative": False, "start_network": None}
    if model.obstacle and equation.obstacle:
        changes["obstacle"] = model.obstacle.replace(reward=equation.obstacle.traced)
    changes["policy"] = equation.policy
    if model.edge and equation.dirichlet:
        changes["edge"] = model.edge.replace(
            geometry=equation.dirichlet.geometry, value=equation.dirichlet.value.traced
        )
    if equation.events:
        changes["events"] = Events.from_equation(modelled, model.nodes)
    scale = np.r_[model.diagnostics.scale, np.ones(int(model.component is not None))]
    original, model = model, model.replace(**changes)

    model.__dict__["diagnostics"] = replace(model.diagnostics, scale=scale)
    pilot = PilotRun(job.engine, model.nodes, PILOT_PATHS, job.create_rng("pilot"), None, None)
    model.pilot_stats, model.progress = replace(pilot.pilot_stats, scale=scale), None
    if equation.is_stationary:
        tail = estimate_truncation(job.engine, model, job.create_rng("tail"))["truncation"]
        model.pilot_stats = replace(model.pilot_stats, truncation=float(tail))
    if model.obstacle and np.isfinite(model.obstacle.floor):
        # The floor was g's lowest value.
        x = pilot.main_paths.points[-1]
        lowest = [np.min(each.g("value", x=x)[0]) for each in (model, original)]
        model.obstacle.assign(floor=model.obstacle.floor + min(lowest[0] - lowest[1], 0))
    return model


def get_parameter_names(equation: Equation) -> list[str]:
    return [name for name in equation.parameters if name != COMPONENT]


def build_states(equation: Equation, x: Any, parameters: Any) -> tuple[Array, bool]:
    """Return states `[point_count, state_dim]` of `x` and `parameters`, and if they are a batch."""
    dim, names = equation.dim, get_parameter_names(equation)
    x = equation.centre[:dim] if x is None else checks.to_real_array("x", x, max_rank=2)
    if dim == 1 and x.ndim <= 1:
        x = x.reshape(-1, 1) if x.size > 1 else x.reshape(1)
    if x.shape[-1:] != (dim,):
        raise ValueError(f"x must have shape [{dim}] or [n, {dim}], got {list(x.shape)}.")
    equation.problem.check_inside("x", x)
    if not isinstance(parameters := {} if parameters is None else parameters, Mapping):
        raise TypeError('parameters must be a dict such as {"strike": 100}.')
    parameters = resolve_keys(parameters, names)
    for name in parameters.keys() - set(names):
        raise ValueError(f"parameters has {name!r}, but the problem's parameters are {names}.")
    columns = [
        checks.to_real_array(f"parameters[{name!r}]", parameters.get(name, middle))
        for name, middle in zip(equation.parameters, equation.centre[dim:], strict=True)
    ]
    try:
        shape = np.broadcast_shapes(x.shape[:-1], *(column.shape for column in columns))
    except ValueError:
        raise ValueError("Each of parameters must be a number or one per point of x.") from None
    blocks = [x, *(column[..., None] for column in columns)]
    states = np.concatenate([np.broadcast_to(b, (*shape, b.shape[-1])) for b in blocks], -1)
    return states.reshape(-1, equation.state_dim).astype(np.float64), bool(shape)
