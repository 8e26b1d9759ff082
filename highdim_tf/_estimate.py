"""Monte Carlo estimates of u and its derivatives, with a solution as the control variate."""

import math
import secrets
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core import checks
from highdim_tf._core.accuracy import Estimate
from highdim_tf._core.errors import ConvergenceWarning
from highdim_tf._core.names import resolve_name
from highdim_tf._core.settings import Settings
from highdim_tf._core.traced import compute_digest
from highdim_tf._core.types import Array
from highdim_tf._core.watched_variable import WatchedVariable
from highdim_tf._equation.components import COMPONENT
from highdim_tf._equation.equation import Equation
from highdim_tf._estimation import quantities
from highdim_tf._estimation.readout import NODE_TOLERANCE
from highdim_tf._problem.problem import PIDEProblem
from highdim_tf._problem.samplers import get_distributions
from highdim_tf._problem.system import PIDESystem
from highdim_tf._solve import solve
from highdim_tf._solvers.completion import run_locally
from highdim_tf._solvers.queries import Answer, Query, answer_query
from highdim_tf._solvers.reuse import build_matching_equation, build_states, get_parameter_names
from highdim_tf._solvers.warm_start import find_unsupported_feature

QUANTITIES: dict[str, type[quantities.Quantity]] = {
    "u": quantities.Value,
    "gradient": quantities.Gradient,
    "hessian": quantities.Hessian,
    "time_derivative": quantities.TimeDerivative,
}
EXPECTED_QUANTITY = (
    f"quantity must be one of {list(QUANTITIES)}, the name of a parameter, a floating-point "
    "tf.Variable, or a list of such names or of such variables"
)
# The group means of more entries would not fit in memory.
MAX_ENTRIES = 2**20
# The arguments of a problem in which a variable is differentiated without a function around it.
COEFFICIENTS = ("mu", "sigma", "process", "jumps")
# The rtol of an auxiliary solve whose model only reduces the variance.
AFFINE_RTOL = 0.2
# A model's error enters an estimate in second order, so a region's rtol is this times sqrt(rtol).
REGION_RTOL_FACTOR = 0.3
# If the model limits an estimate, its rtol is divided by the first number, at most this often.
TIGHTENING_FACTOR, MAX_TIGHTENINGS = 3, 3
# A model is fitted again once u costs this multiple of the work that it cost after the last fit.
STALE_WORK_MULTIPLE = 2


def estimate(
    problem: PIDEProblem | PIDESystem,
    solution: Any = None,
    quantity: str | tf.Variable | Sequence[str] | Sequence[tf.Variable] = "u",
    *,
    t: float | None = None,
    x: Any = None,
    parameters: Mapping[str, Any] | None = None,
    component: str | None = None,
    rtol: float = 1e-2,
    atol: float = 0.0,
    seed: int | None = None,
    max_seconds: float | None = None,
) -> Estimate:
    """Estimate until the norm of the error is within `atol + rtol *` the norm of the value.

    Args:
        problem: The equation. Its variables are read now.
        solution: Of this problem, or of one close to it. It only reduces the noise and the bias.
            With None, a rough solve at the points comes first.
        quantity: "u", "gradient", "hessian" or "time_derivative"; or what to differentiate u in:
            the name of one of the problem's `parameters`, or a `tf.Variable` that its functions
            capture or that was given as a coefficient. For a list of names or of variables,
            `value` and `error` are lists, and the norms are over all of them.
        t: One time; by default that of `solution.value`.
        x: `[d]` or `[n, d]`; by default x0. Several points add a leading axis to the result.
        parameters: A number, or one per point, for each; by default mid-range. Points with
            different parameters share their Brownian increments.
        component: The name of one, for a `PIDESystem`.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        seed: The same seed gives the same answer.
        max_seconds: Return the best answer after about this long.

    Warns:
        ConvergenceWarning: The tolerance was missed.
    """
    checks.require_eager_execution("estimate")
    variables, names = _parse_quantity(quantity)
    rtol, atol = checks.check_tolerances(rtol, atol)
    seed = secrets.randbits(31) if seed is None else checks.check_integer("seed", seed, minimum=0)
    max_seconds = None if max_seconds is None else checks.check_positive("max_seconds", max_seconds)
    watched = WatchedVariable(*variables)
    equation, solution = build_matching_equation(
        problem, solution, component, watched, needs_solution=False
    )
    check_is_differentiable(problem, variables)
    if not watched.read_variables.keys() >= set(map(id, watched.variables)):
        raise ValueError(
            "quantity is or has a variable that the problem does not read. Use the variable itself "
            "inside its functions or as a coefficient, not a tensor or array computed from it."
        )
    points, is_batch = build_states(equation, x, parameters)
    axes = _find_parameter_axes(equation, names)
    kind: type[quantities.Quantity]
    if variables:
        kind, shape = quantities.Sensitivity, watched.value.shape
    elif axes:
        kind, shape = quantities.ParameterDerivative, (len(axes),)
    else:
        kind = QUANTITIES[str(quantity)]
        shape = () if kind is quantities.TimeDerivative else (equation.dim,) * kind.order
    if math.prod(shape) > MAX_ENTRIES:
        raise ValueError(
            f"quantity has {math.prod(shape):,} entries; the limit is {MAX_ENTRIES:,}."
        )
    query = Query(kind, _to_path_time(equation, t), points, parameter_axes=axes)
    _check_exists(equation, kind, query.s)
    options: dict[str, Any] = {"rtol": rtol, "atol": atol, "max_seconds": max_seconds}
    if solution is None:
        auxiliary = AuxiliarySolution(problem, rtol or 1e-2, seed, component)
        answer = auxiliary.answer(equation, variables, query, seed, **options)
    else:
        answer = _run_query(equation, solution, query, seed, **options)
    if answer.limit:
        warnings.warn(answer.describe_shortfall(), ConvergenceWarning, stacklevel=2)

    def format_entries(entries: Array) -> Any:
        entries = entries.reshape((-1,) * is_batch + shape)
        parts = list(np.moveaxis(entries, -1, 0)) if axes else [entries]
        parts = [part[()] for part in (watched.split_entries(entries) if variables else parts)]
        return parts if isinstance(quantity, list | tuple) else parts[0]

    return Estimate(format_entries(answer.value), format_entries(answer.error), not answer.limit)


def _run_query(
    equation: Equation, solution: Any, query: Query, seed: int, **options: Any
) -> Answer:
    model = solution._model
    return run_locally(equation, lambda job: answer_query(job, model, query), seed, **options)


class AuxiliarySolution:
    """A rough solution that serves as the control variate of estimates to the tolerance `rtol`.

    It is solved on first use, and again, from the last one, when it limits an estimate.
    """

    def __init__(
        self,
        problem: PIDEProblem | PIDESystem,
        rtol: float,
        seed: int,
        component: str | None = None,
    ) -> None:
        self.problem, self.rtol, self.seed, self.component = problem, rtol, seed, component
        self.solution: Any = None
        self.tightenings = 0
        # A hash of the points and variables of the last fit.
        self.fitted_inputs = ""
        # The work of the first estimate of u after that fit, and whether a later one was
        # so much more expensive that a new fit pays.
        self.reference_work: float | None = None
        self.is_stale = False

    def build_equation(self, variables: Sequence[Any]) -> Equation:
        """Return the equation at the variables' current values, differentiable in `variables`."""
        arguments = self.problem, self.solution, self.component, WatchedVariable(*variables)
        return build_matching_equation(*arguments, needs_solution=False)[0]

    def answer(
        self,
        equation: Equation,
        variables: Sequence[Any],
        query: Query,
        seed: int,
        max_seconds: float | None = None,
        **tolerances: float,
    ) -> Answer:
        """Answer `query`, after any fits that it needs. `equation` is from `build_equation`."""
        assert equation.watched_variable
        inputs = compute_digest(
            query.points, equation.watched_variable.value, equation.code_fingerprint
        )
        deadline = time.monotonic() + (max_seconds or math.inf)

        def get_seconds(fraction: float) -> float | None:
            return max_seconds and fraction * max(deadline - time.monotonic(), max_seconds / 4)

        needs_fit = self.solution is None or (self.is_stale and inputs != self.fitted_inputs)
        while True:
            if needs_fit:
                self._fit(equation, query, get_seconds(0.5))
                equation, self.fitted_inputs = self.build_equation(variables), inputs
            solution = self.solution if self.component is None else self.solution[self.component]
            answer = _run_query(
                equation, solution, query, seed, max_seconds=get_seconds(1), **tolerances
            )
            may_tighten = answer.limit == "fit" and self.tightenings < MAX_TIGHTENINGS
            needs_fit = bool(answer.limit) and (inputs != self.fitted_inputs or may_tighten)
            if not needs_fit or time.monotonic() > deadline:
                break
            self.tightenings += inputs == self.fitted_inputs
        if query.kind is quantities.Value:
            self.reference_work = self.reference_work or answer.work
            self.is_stale = answer.work > STALE_WORK_MULTIPLE * self.reference_work
        return answer

    def _fit(self, equation: Equation, query: Query, max_seconds: float | None) -> None:
        problem, points = _restrict_to_points(self.problem, equation, query), query.points
        is_region = len(equation.parameters) > bool(equation.coupling) or np.ptp(points, 0).any()
        rtol = REGION_RTOL_FACTOR * math.sqrt(self.rtol) if is_region else self.rtol
        if equation.is_affine and not (equation.obstacle or equation.feedback):
            rtol = AFFINE_RTOL
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self.solution = solve(
                problem,
                rtol=rtol / TIGHTENING_FACTOR**self.tightenings,
                seed=self.seed,
                verbose=False,
                max_seconds=max_seconds,
                initial=None if find_unsupported_feature(equation) else self.solution,
            )
        self.reference_work, self.is_stale = None, False


def _restrict_to_points(problem: PIDEProblem | PIDESystem, equation: Equation, query: Query) -> Any:
    """Return `problem` with paths that start at the states of `query`."""
    points = query.points
    x = np.unique(points[:, : equation.dim], axis=0)
    # The mean itself might lie outside the domain.
    changes: dict[str, Any] = {"x0": x[np.square(x - x.mean(0)).sum(1).argmin()], "x0_sample": None}
    if len(x) > 1:
        changes["x0_sample"] = get_distributions().Empirical(x, event_ndims=1)
    ranges: dict[str, Any] = {}
    for axis, (name, ends) in enumerate(equation.parameters.items(), equation.dim):
        values = points[:, axis]
        if axis in query.parameter_axes or not np.ptp(values):
            values = np.r_[values, ends]
        ranges |= {name: (values.min(), values.max())} if name != COMPONENT else {}
    return problem.replace(**changes, parameters=ranges or None)


def _check_exists(equation: Equation, kind: type[quantities.Quantity], s: float) -> None:
    if s == equation.horizon and kind not in (quantities.Value, quantities.Gradient):
        raise ValueError(
            "At the time of g, quantity must be 'u' or 'gradient'. Choose a t inside tspan, or "
            "differentiate g itself."
        )
    is_date = equation.is_time_in(s, np.r_[equation.event_times, equation.exercise_times])
    if kind is quantities.TimeDerivative and (is_date or equation.is_stationary):
        raise ValueError(
            "quantity 'time_derivative' is 0 in a steady state, and does not exist on the date of "
            "an event or of exercise. Choose a finite tspan and a t between the dates."
        )


def _parse_quantity(quantity: Any) -> tuple[list[Any], list[str]]:
    """Return the variables in `quantity`, and the names that must be those of parameters."""
    if isinstance(quantity, str) and quantity in QUANTITIES:
        return [], []
    entries = list(quantity) if isinstance(quantity, list | tuple) else [quantity]
    if entries and all(isinstance(each, str) for each in entries):
        return [], entries
    variables = list(map(checks.find_variable, entries))
    if not variables or any(each is None or not each.dtype.is_floating for each in variables):
        raise TypeError(f"{EXPECTED_QUANTITY}, got {checks.format_value(quantity)}.")
    if len(set(map(id, variables))) < len(variables):
        raise ValueError("quantity lists a variable twice; list each once.")
    return entries, []


def _find_parameter_axes(equation: Equation, names: list[str]) -> tuple[int, ...]:
    """Return the coordinates in the state of the parameters `names`."""
    known = get_parameter_names(equation)
    names = [resolve_name(name, known) for name in names]
    for name in (name for name in names if name not in known):
        raise ValueError(f"{EXPECTED_QUANTITY}, got {name!r}. The parameters are {known}.")
    if len(set(names)) < len(names):
        raise ValueError("quantity lists a parameter twice; list each once.")
    return tuple(equation.dim + known.index(name) for name in names)


def find_coefficient_variables(problem: PIDEProblem) -> list[tf.Variable]:
    """Return the variables that `problem` was given directly as coefficients."""
    found = _find_variables([getattr(problem, name) for name in COEFFICIENTS])
    return [each for each in found if each is not None]


def check_is_differentiable(problem: PIDEProblem | PIDESystem, variables: Sequence[Any]) -> None:
    """Raise `ValueError` if a use of `variables` in `problem` is not differentiated."""
    ids = {id(checks.find_variable(each)) for each in variables}
    if isinstance(problem, PIDESystem) and ids & {*map(id, _find_variables(problem.problems))}:
        raise ValueError(
            "quantity is a variable that was given as an argument of a PIDESystem; let a function "
            "capture it instead, as in sigma=lambda: variable."
        )
    for name, value in vars(problem).items():
        if name not in COEFFICIENTS and ids & {*map(id, _find_variables(value))}:
            raise ValueError(
                f"A differentiated variable was given in {name}, which is not differentiated. "
                "For x0 use the gradient in x; for a sampler, use a tfp distribution."
            )


def _find_variables(value: Any) -> Iterator[Any]:
    """Yield the variable, or `None`, for each leaf of nested settings and containers."""
    if isinstance(value, Settings | Mapping):
        value = list((value if isinstance(value, Mapping) else vars(value)).values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _find_variables(item)
    else:
        yield checks.find_variable(value)


def _to_path_time(equation: Equation, t: Any) -> float:
    """Convert the user's `t` to path time, rounded to an end of the span if it is close."""
    if t is None or equation.is_stationary:
        return 0.0
    t, (t0, t1) = float(checks.to_real_array("t", t, max_rank=0)), equation.problem.tspan
    s = t - t0 if equation.problem.terminal else t1 - t
    tolerance = NODE_TOLERANCE * equation.horizon
    if not -tolerance <= s <= equation.horizon + tolerance:
        raise ValueError(f"t must lie within tspan ({t0:.12g}, {t1:.12g}), got {t:.12g}.")
    return (
        0.0
        if s < tolerance
        else equation.horizon
        if s > equation.horizon - 2 * tolerance
        else float(s)
    )
