"""The public `solve`: validate the arguments, run a solver, and assemble the solution."""

import os
import secrets
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from highdim_tf._core import checks
from highdim_tf._core.errors import ConvergenceWarning, DivergenceError
from highdim_tf._core.process_state import full_precision, numerical_context, reuse_freed_memory
from highdim_tf._core.time_limit import (
    binding_max_seconds,
    compute_allowed_seconds,
    create_time_limit_error,
)
from highdim_tf._core.traced import compute_digest
from highdim_tf._coupling.equation import CoupledEquation
from highdim_tf._coupling.solution import create_solution
from highdim_tf._coupling.solver import CoupledSolver
from highdim_tf._density.completion import solve_density
from highdim_tf._density.equation import DensityEquation
from highdim_tf._density.solution import DensitySolution
from highdim_tf._equation.components import COMPONENT
from highdim_tf._equation.displacements import resolves_displacements
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.frozen import FrozenEquation, get_field_names
from highdim_tf._equation.system import SystemEquation
from highdim_tf._problem.density import DensityProblem
from highdim_tf._problem.problem import PIDEProblem
from highdim_tf._problem.system import PIDESystem
from highdim_tf._runtime.checkpoints import Checkpoints
from highdim_tf._runtime.deadline import MIN_INTERRUPTED_WORK, DeadlineCost, DeadlineExceededError
from highdim_tf._runtime.job import Job
from highdim_tf._runtime.journal import Journal
from highdim_tf._runtime.monitor import Monitor
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.replicas import Replicas
from highdim_tf._solution.pending import DeferredWork
from highdim_tf._solution.record import Record
from highdim_tf._solution.solution import PIDESolution
from highdim_tf._solution.surface import Domain
from highdim_tf._solution.system import SystemSolution
from highdim_tf._solvers.affine import may_skip_model, prefers_payoffs
from highdim_tf._solvers.deep_splitting import DeepSplitting
from highdim_tf._solvers.first_switch import apply_initial_switch
from highdim_tf._solvers.network_solver import NetworkSolver
from highdim_tf._solvers.policy_iteration import PolicyIteration
from highdim_tf._solvers.solver import Outcome, Solver
from highdim_tf._solvers.system_splitting import SystemSplitting
from highdim_tf._solvers.time_forecast import check_time_limit
from highdim_tf._solvers.validity import validate_bound
from highdim_tf._solvers.warm_start import check_initial


def solve(
    problem: PIDEProblem | PIDESystem | DensityProblem,
    solver: Solver | None = None,
    *,
    dt: float | None = None,
    rtol: float = 1e-3,
    atol: float = 0.0,
    seed: int | None = None,
    dtype: Any = "float32",
    strategy: tf.distribute.Strategy | None = None,
    verbose: bool | None = None,
    verbose_rate: int = 100,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    checkpoint_dir: str | os.PathLike[str] | None = None,
    max_seconds: float | None = None,
    initial: PIDESolution | None = None,
) -> Any:
    """Solve `problem` until `error <= atol + rtol * abs(value)`.

    Args:
        problem: The equation, or a `PIDESystem`, whose components must each meet the tolerance.
        solver: `DeepSplitting` (the default), `DeepBSDE` or `MultilevelPicard`.
        dt: The longest time step. By default the library chooses and extrapolates.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        seed: The same seed gives the same answer on the same devices.
        dtype: "float32" or "float64". The solve takes float64 in any case if x0 is so far from 0
            that float32 would round away the steps of the paths.
        strategy: Splits the work over devices or workers. By default one device does it all,
            a GPU if one is visible.
        verbose: True prints each step and estimate, and False nothing. By default a long solve
            shows a progress bar in a terminal or notebook.
        verbose_rate: With `verbose`, the optimizer iterations between printed losses.
        callbacks: Keras callbacks. Each fitted time step is one epoch.
        checkpoint_dir: A directory in which to record progress. The same call resumes from it.
        max_seconds: Stop refining after this long, and return within `1.5 * max_seconds + 2`
            seconds. By default a solve may do about a minute's work for two cores.
        initial: A solution of the same or a nearby problem to start from. The error bound does
            not depend on its accuracy.

    Returns:
        A `PIDESolution`, or for a system a `SystemSolution` with one for each component.

    Raises:
        DivergenceError: The computation blew up.
        ValueError: `max_seconds` is too short for a first answer.

    Warns:
        ConvergenceWarning: The tolerance was missed.
    """
    start_time = time.monotonic()
    checks.check_keras_backend()
    checks.require_eager_execution("solve")
    if isinstance(problem, DensityProblem) and solver is not None:
        raise ValueError("A DensityProblem is solved by weighted particles; omit solver.")
    if isinstance(problem, DensityProblem) and initial is not None:
        raise ValueError("initial cannot be used with a DensityProblem; omit initial.")
    solver = DeepSplitting() if solver is None else solver
    callbacks = (
        [callbacks] if isinstance(callbacks, keras.callbacks.Callback) else list(callbacks or ())
    )
    _check_objects(problem, solver, strategy, callbacks)
    dt, max_seconds = (
        None if value is None else checks.check_positive(name, value)
        for name, value in (("dt", dt), ("max_seconds", max_seconds))
    )
    rtol, atol = checks.check_tolerances(rtol, atol)
    seed = None if seed is None else checks.check_integer("seed", seed, minimum=0)
    if verbose is not None:
        verbose = verbose > 0 if isinstance(verbose, int) else checks.check_bool("verbose", verbose)
    verbose_rate = checks.check_integer("verbose_rate", verbose_rate)
    options = _Options(
        dt, rtol, atol, _parse_dtype(dtype), strategy, verbose, verbose_rate, callbacks, initial
    )
    with full_precision, binding_max_seconds.set(max_seconds):
        if isinstance(problem, PIDESystem):
            system_solver = SystemSplitting.from_solver(solver)
            build_equation: Callable[[str], Equation] = partial(SystemEquation, problem)
        elif isinstance(problem, DensityProblem):
            build_equation = partial(DensityEquation, problem)
        else:
            kind = CoupledEquation if get_field_names(problem) else Equation
            build_equation = partial(kind, problem)
        equation = build_equation(options.dtype)
        if equation.dtype == "float32" and not resolves_displacements(equation):
            equation = build_equation("float64")
        if not isinstance(problem, DensityProblem):
            (system_solver if isinstance(problem, PIDESystem) else solver).check(equation, dt)
        if initial is not None:
            check_initial(initial, equation, solver)
    if isinstance(equation, DensityEquation):
        job, _ = _create_job(
            equation, solver, options, seed, checkpoint_dir, start_time, max_seconds
        )
        return _warn_if_unconverged(_solve_density(job))
    if not isinstance(equation, SystemEquation):
        result = _solve_equation(
            equation, solver, options, seed, checkpoint_dir, start_time, max_seconds
        )
        return _warn_if_unconverged(create_solution(*result))
    records, completions = [], []
    for index in range(equation.component_count):
        directory = checkpoint_dir and os.path.join(checkpoint_dir, f"component{index}")
        # The first component also pays for the fits that the others reuse.
        component_seconds = max_seconds and max_seconds * (1 + (index == 0)) / (
            equation.component_count + 1
        )
        record, deferred = _solve_equation(
            equation.select_component(index),
            system_solver,
            options,
            seed,
            directory,
            start_time,
            component_seconds,
        )
        records.append(record)
        completions.append(deferred)
        seed, start_time = record.seed, time.monotonic()
    views = (
        partial(_to_component_record, index, repr(solver))
        for index in range(equation.component_count)
    )
    records = apply_initial_switch(equation, records, rtol, atol)
    solutions = map(PIDESolution, records, completions, views, strict=True)
    return _warn_if_unconverged(SystemSolution(dict(zip(equation.names, solutions, strict=True))))


class _Options(NamedTuple):
    dt: float | None
    rtol: float
    atol: float
    dtype: str
    strategy: tf.distribute.Strategy | None
    verbose: bool | None
    verbose_rate: int
    callbacks: list[Any]
    initial: PIDESolution | None


def _create_job(
    equation: Equation,
    solver: Solver,
    options: _Options,
    seed: int | None,
    checkpoint_dir: str | os.PathLike[str] | None,
    start_time: float,
    max_seconds: float | None,
) -> tuple[Job, bool]:
    """Return the job, and whether it resumes from a checkpoint."""
    dt, rtol, atol, requested_dtype, strategy, verbose, verbose_rate, callbacks, initial = options
    monitor = Monitor(equation, verbose, verbose_rate, callbacks, isinstance(solver, NetworkSolver))

    engine = Engine(equation, strategy or tf.distribute.get_strategy())
    replicas = engine.replicas
    journal = None if checkpoint_dir is None else Journal(checkpoint_dir, replicas.worker_index)
    checkpoints = Checkpoints(journal, replicas)
    common_options = {
        "dt": dt,
        "rtol": rtol,
        "atol": atol,
        "seed": seed,
        "max_seconds": max_seconds,
    }
    _check_workers_agree(replicas, common_options | {"dtype": equation.dtype})
    if seed is None:
        recorded = journal.manifest.get("seed") if journal else None
        chosen = np.array(str(secrets.randbits(31) if recorded is None else recorded))
        seed = int(replicas.broadcast({"seed": chosen}, checkpoints.primary_worker)["seed"])
    is_resumed = bool(replicas.sum_workers(bool(journal and journal.manifest)))
    if journal:
        journal.initialise(
            {"problem": equation.fingerprint, "solver": solver.fingerprint(equation), "seed": seed}
            | {
                "dt": dt,
                "rtol": rtol,
                "atol": atol,
                "number of replicas": [replicas.worker_count, replicas.local_count],
            }
            | ({"initial": compute_digest(initial.value, initial.error)} if initial else {})
        )
    reuse_freed_memory()
    job = Job(engine, monitor, checkpoints, seed, dt, rtol, atol, start_time, max_seconds)
    job.initial = initial
    if equation.dtype != requested_dtype:
        reason = f"{requested_dtype} cannot resolve the displacements of the paths at x0"
        job.record_decision("dtype", equation.dtype, reason)
    return job, is_resumed


def _solve_density(job: Job) -> DensitySolution:
    with job.monitor, numerical_context():
        completion = solve_density(job)
    return DensitySolution(completion.record, completion)


def _solve_equation(
    equation: Equation,
    solver: Solver,
    options: _Options,
    seed: int | None,
    checkpoint_dir: str | os.PathLike[str] | None,
    start_time: float,
    max_seconds: float | None,
) -> tuple[Record, DeferredWork | None]:
    """Solve one equation or component. Return its record, and the work left for first use."""
    job, is_resumed = _create_job(
        equation, solver, options, seed, checkpoint_dir, start_time, max_seconds
    )
    engine, monitor, replicas = job.engine, job.monitor, job.engine.replicas
    seed, callbacks = job.seed, options.callbacks
    with monitor, numerical_context():
        is_checked = not (is_resumed or isinstance(equation, CoupledEquation))
        if max_seconds and isinstance(solver, NetworkSolver) and is_checked:
            is_model_free = may_skip_model(job, solver) and prefers_payoffs(job, solver)
            # Callbacks watch the fit, so it is not deferred.
            has_callbacks = bool(replicas.sum_workers(bool(callbacks)))
            check_time_limit(job, solver, fits_model=has_callbacks or not is_model_free)
        equation, outcome = _run_solver(job, solver)
        outcome = validate_bound(job, outcome)
        _record_termination(job, outcome)
        monitor.report_estimate(
            outcome.value, outcome.error_parts.total, job.get_tolerance(abs(outcome.value))
        )
    if outcome.model and equation.policy:
        outcome.model = outcome.model.replace(policy=equation.policy)
    assert outcome.stats
    stats = replace(
        outcome.stats, dtype=equation.dtype, work=float(engine.work), decisions=tuple(job.decisions)
    )
    record = Record(
        _build_domain(equation),
        outcome.error_parts,
        outcome.model,
        outcome.value,
        outcome.region_error,
        outcome.message,
        repr(solver),
        seed,
        time.monotonic() - start_time,
        monitor.history,
        stats=stats,
        frozen_field=equation.frozen if isinstance(equation, FrozenEquation) else None,
    )
    if outcome.completion is None:
        return record, None
    return record, DeferredWork(outcome.completion, engine.tile_x0()[0].device, max_seconds)


def _run_solver(job: Job, solver: Solver) -> tuple[Equation, Outcome]:
    """Return the solved equation and its outcome, unless no estimate exists at the time limit."""
    engine = job.engine
    # One worker of several cannot stop alone.
    if job.max_seconds and engine.replicas.worker_count == 1:
        deadline = job.start_time + compute_allowed_seconds(job.max_seconds)
        engine.cost = DeadlineCost(
            engine.cost, deadline, MIN_INTERRUPTED_WORK, lambda: bool(job.monitor.history)
        )
    try:
        if isinstance(engine.equation, CoupledEquation):
            return CoupledSolver(job, solver).solve()
        if engine.equation.feedback:
            return PolicyIteration(job).solve(solver)
        return engine.equation, solver.run(job)
    except DeadlineExceededError:
        seconds = time.monotonic() - job.start_time
        if job.divergences:
            raise DivergenceError(
                f"{job.divergences[-1]} max_seconds ended a retry after {seconds:.0f} s."
            ) from None
        reason = f"or more: the solve was interrupted without one after {seconds:.0f} s"
        raise create_time_limit_error(
            2 * seconds, reason, engine.equation.component_count
        ) from None


def _record_termination(job: Job, outcome: Outcome) -> None:
    """Record why the solve ended. This makes no collective call."""
    if not outcome.message:
        choice, reason = "converged", "the error is within the tolerance"
    elif job.monitor.is_stop_requested:
        choice, reason = "not converged", "a callback set stop_training"
    else:
        choice, reason = "not converged", outcome.message
    job.record_decision("termination", choice, reason)


def _warn_if_unconverged[T: (PIDESolution, SystemSolution, DensitySolution)](solution: T) -> T:
    if solution.message:
        warnings.warn(solution.message, ConvergenceWarning, stacklevel=3)
    return solution


def _to_component_record(index: int, solver: str, record: Record) -> Record:
    """Return `record` for component `index`, without the component as a coordinate."""
    assert record.model
    domain, model = record.domain, record.model.replace(component=index)
    parameters = {name: ends for name, ends in domain.parameters.items() if name != COMPONENT}
    domain = replace(domain, parameters=parameters, centre=domain.centre[:-1])
    model.__dict__["diagnostics"] = replace(model.diagnostics, scale=model.diagnostics.scale[:-1])
    return replace(record, domain=domain, model=model, solver=solver)


def _check_objects(problem: Any, solver: Any, strategy: Any, callbacks: list[Any]) -> None:
    if not isinstance(problem, PIDEProblem | PIDESystem | DensityProblem):
        raise TypeError(
            f"problem must be a PIDEProblem, a PIDESystem or a DensityProblem, got {problem!r}."
        )
    if not isinstance(solver, Solver):
        raise TypeError(
            f"solver must be DeepSplitting(), DeepBSDE() or MultilevelPicard(), got {solver!r}."
        )
    if (
        not isinstance(strategy, tf.distribute.Strategy | None)
        and strategy is not tf.distribute.get_strategy()
    ):
        raise TypeError(f"strategy must be a tf.distribute.Strategy, got {strategy!r}.")
    if not all(isinstance(callback, keras.callbacks.Callback) for callback in callbacks):
        raise TypeError("callbacks must be Keras callbacks.")


def _check_workers_agree(replicas: Replicas, options: dict[str, Any]) -> None:
    """Raise `ValueError` if `options` differ between workers, which would deadlock them."""
    first = replicas.broadcast({name: np.array(repr(value)) for name, value in options.items()})
    differs = replicas.sum_workers([first[name] != repr(value) for name, value in options.items()])
    if names := [name for name, count in zip(options, differs, strict=True) if count]:
        raise ValueError(f"{' and '.join(names)} must be the same on every worker.")


def _parse_dtype(dtype: Any) -> str:
    try:
        name = np.dtype(
            dtype.lower() if isinstance(dtype, str) else getattr(dtype, "as_numpy_dtype", dtype)
        ).name
    except TypeError:
        name = ""
    if name not in ("float32", "float64") or dtype is None:
        raise ValueError(f'dtype must be "float32" or "float64", got {dtype!r}.')
    return name


def _build_domain(equation: Equation) -> Domain:
    problem = equation.problem
    neumann_bounds = problem.neumann_ends and [
        np.broadcast_to(end, equation.dim).tolist() for end in problem.neumann_ends
    ]
    centre = equation.centre.tolist()
    return Domain(
        equation.dim,
        equation.tspan,
        problem.terminal,
        equation.dtype,
        equation.parameters,
        centre,
        neumann_bounds,
        equation.is_stationary,
    )
