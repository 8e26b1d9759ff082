"""Simulate paths and payoffs under a solution's control and exercise rule."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from highdim_tf._core import checks
from highdim_tf._core.types import Array
from highdim_tf._equation.grid import make_grid
from highdim_tf._estimation.closed_loop import ClosedLoop
from highdim_tf._pilot.time_scan import TimeScan
from highdim_tf._problem.problem import PIDEProblem
from highdim_tf._problem.system import PIDESystem
from highdim_tf._runtime.job import Job
from highdim_tf._solvers.completion import run_locally
from highdim_tf._solvers.reuse import adapt_model, build_matching_equation, build_states

# Without a solution, paths are recorded on about this many steps.
STEP_COUNT = 32
MAX_BYTES = 6e9


@dataclass(frozen=True)
class Simulation:
    """Paths start at the time of the solution's `value`, and keep their last x and u once stopped.

    Attributes:
        ts: The times, ascending.
        x: `[paths, len(ts), d]`.
        u: `[paths, len(ts)]`; None without a solution.
        controls: `[paths, len(ts), k]`; None for a problem without `control`.
        stopped_at: `[paths]`: when each path was exercised, left the domain or was ended by an
            event; else the time of g.
        payoff: `[paths]`: g or the reward, plus the source on the way, discounted at the rate
            -dF/du. Its mean estimates `value`. None if F needs u and there is no solution.
    """

    ts: Array
    x: Array
    u: Array | None
    controls: Array | None
    stopped_at: Array
    payoff: Array | None


def simulate(
    problem: PIDEProblem | PIDESystem,
    solution: Any = None,
    *,
    paths: int = 10_000,
    parameters: Mapping[str, float] | None = None,
    component: str | None = None,
    seed: int | None = None,
) -> Simulation:
    """Simulate from x0, or from draws of `x0_sample`.

    Args:
        problem: The equation.
        solution: Paths follow the drift dF/d(grad u) that it implies, and its exercise rule.
            Without one they follow the process alone, to the end.
        paths: The number of paths.
        parameters: A number for each; by default mid-range.
        component: The name of one, for a `PIDESystem`.
        seed: The same seed gives the same paths.
    """
    checks.require_eager_execution("simulate")
    count = checks.check_integer("paths", paths)
    seed = secrets.randbits(31) if seed is None else checks.check_integer("seed", seed, minimum=0)
    equation, solution = build_matching_equation(
        problem, solution, component, needs_solution=False, may_freeze=True
    )
    if equation.is_switching:
        raise ValueError("simulate cannot follow an obstacle that names other components.")
    features: dict[str, object] = {"a control": equation.policy, "events": equation.events}
    features |= {"an infinite tspan": equation.is_stationary}
    for name in (name for name, present in features.items() if present and solution is None):
        raise ValueError(f"solution is missing; paths of a problem with {name} need one.")
    state, is_batch = build_states(equation, None, parameters)
    if is_batch:
        raise ValueError("Each value in parameters must be one number, got an array.")

    def work(job: Job) -> dict[str, Any]:
        if solution is None:
            equation.add_breakpoints(TimeScan(job).find_breakpoints())
        model = None if solution is None else adapt_model(job, solution._model)
        nodes = model.nodes if model else make_grid(equation, equation.horizon / STEP_COUNT)
        if (byte_count := count * len(nodes) * state.size * equation.centre.itemsize) > MAX_BYTES:
            raise ValueError(
                f"{count:,} paths would need {byte_count / 1e9:,.1f} GB; the limit is "
                f"{MAX_BYTES / 1e9:g} GB. Lower paths."
            )
        rng = job.create_rng("simulate")
        starts = equation.sample_starts(count, rng)
        starts[:, equation.dim :] = state[:, equation.dim :]
        outputs = ClosedLoop(job.engine, model, nodes, rng).run(starts)
        if wrap := equation.binder.wrap:
            outputs["x"] = np.asarray(wrap(outputs["x"]))
        return {"nodes": nodes} | outputs

    outputs = run_locally(equation, work, seed)
    order = slice(None, None, 1 if equation.problem.terminal or equation.is_stationary else -1)
    ts = equation.tspan[order.step < 0] + order.step * outputs["nodes"]
    return Simulation(
        ts[order],
        outputs["x"][:, order, : equation.dim],
        None if solution is None else outputs["u"][:, order],
        outputs["controls"][:, order] if "controls" in outputs else None,
        ts[0] + outputs["stop"] * (1 if order.step > 0 else -1),
        outputs["payoff"] if np.isfinite(outputs["payoff"]).any() else None,
    )
