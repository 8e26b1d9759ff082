"""The normalised form of a problem that all solvers use.

Solvers work in the path time s, which is 0 at x0 and `horizon` at g, in both time directions.
"""

from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from highdim_tf._core.constants import ConstantTable
from highdim_tf._core.traced import Traced, compute_digest
from highdim_tf._core.types import Array, Tensor
from highdim_tf._core.watched_variable import WatchedVariable
from highdim_tf._equation.bang_bang import has_discontinuous_control
from highdim_tf._equation.binding import Binder, BoundFunction
from highdim_tf._equation.boundary import Boundary, DirichletBoundary, NeumannBoundary
from highdim_tf._equation.box import Box
from highdim_tf._equation.clock import TIME_TOLERANCE, Clock
from highdim_tf._equation.dependence import find_polynomial_terms
from highdim_tf._equation.drift_term import move_drift_to_source
from highdim_tf._equation.dynamics import create_stepper, with_parameters
from highdim_tf._equation.events import DatedEvent
from highdim_tf._equation.feedback import Feedback
from highdim_tf._equation.front import Front
from highdim_tf._equation.hamiltonian import Hamiltonian
from highdim_tf._equation.jump_process import JumpProcess
from highdim_tf._equation.objective import takes_control
from highdim_tf._equation.periodic import PeriodicBoundary
from highdim_tf._equation.rate_profile import RateProfile
from highdim_tf._equation.robin import RobinBoundary
from highdim_tf._equation.source import Source
from highdim_tf._equation.vanishing_noise import VanishingNoise
from highdim_tf._equation.vector_integrals import split_vector_integrals
from highdim_tf._problem.boundaries import Robin
from highdim_tf._problem.problem import Constant, PIDEProblem
from highdim_tf._problem.samplers import BuiltinSampler, UniformSampling, draw_points

# Substeps per time step for a first-order process, to bring its bias near that of the other terms.
SUBSTEPS = 4
# One-sided limits are evaluated this many ulps from a breakpoint, beyond a function's rounding.
BREAKPOINT_OFFSET_ULPS = 4
# The sample size for estimating the mean of a region that has no closed form for it.
CENTRE_DRAWS = 256
# Trial points lie within this relative distance of x0, where the functions should be defined.
TRIAL_RADIUS = 0.05
# The trial time as a fraction of the span. At round times, functions often vanish or jump.
TRIAL_TIME = 0.37
# The step size of a stationary problem doubles at most this many times over the horizon.
MAX_OCTAVES = 10
# The key in `Equation.call_counts` that counts failed XLA compilations.
XLA_FAILURES = "XLA failures"


class Equation:
    """A problem with its functions validated and traced, and the structure detected in them."""

    # For a system: the number of equations, and the `Coupling` between them.
    component_count = 1
    coupling: Any = None
    # Whether the obstacle depends on other components (optimal switching).
    is_switching = False
    # The rate of the coupling between components, or of a kernel that drives a front.
    exchange_rate = 0.0
    # Whether the unknown is log u, for which errors are relative and paths drift to rare events.
    is_logarithm = False
    # Whether pilot paths met a concave kink or a jump of an American obstacle.
    has_obstacle_kink = False
    # dF/du where g is zero, if it would amplify the errors of least squares; otherwise 0.
    growth_rate_at_zero = 0.0
    # Travelling fronts that reach x0 from outside the sampled region; None before the search.
    fronts: list[Front] | None = None
    # Whether paths may use a periodic cell around `centre`, in place of the problem's own.
    may_shift_cell = True
    # In the copy that shares its `traces` with other equations, its `code_fingerprint`.
    kernel_fingerprint = ""

    def __init__(
        self,
        problem: PIDEProblem,
        dtype: str,
        watched_variable: WatchedVariable | None = None,
        policy: Traced | None = None,
    ) -> None:
        """`policy` fixes a control that enters sigma. Any other control is optimised pointwise."""
        self.watched_variable = watched_variable
        self.problem, self.dtype, self.dim = problem, dtype, problem.dim
        self.parameters: dict[str, tuple[float, float]] = dict(problem.parameters or {})
        self.state_dim = self.dim + len(self.parameters)
        self.is_stationary = problem.is_stationary
        # For a stationary problem, `set_horizon` replaces this.
        self.tspan: tuple[float, float] = (0.0, 1.0) if self.is_stationary else problem.tspan
        self.horizon = self.tspan[1] - self.tspan[0]
        self.clock = Clock(self.tspan, dtype)
        self.is_region = problem.x0_sample is not None or bool(self.parameters)
        self.box = Box(problem.neumann_ends, dtype) if problem.neumann_ends else None
        self.breakpoints = self._to_path_times(problem.breakpoints)
        self.exercise_times = self._to_path_times(problem.exercise_times)
        self.is_american = problem.obstacle is not None and problem.exercise_times is None
        self.centre = self._compute_centre()
        # Pilot paths measure it; see `measure_rate_profile`.
        self.rate_profile = RateProfile()
        # The cache of traced graph code that kernels share; see `block`.
        self.traces: dict[Any, Any] = {}
        self.call_counts: Counter[Any] = Counter()
        self._constant_tables: dict[tuple[str, ...], ConstantTable] = {}

        self.binder = binder = self._create_binder(watched_variable)
        self.boundary = NeumannBoundary(self.box, self.dim) if self.box else Boundary()
        self.periodic = self._create_periodic_boundary() if problem.periodic else None
        g = Constant(0.0) if problem.g is None else problem.g
        self.g = binder.bind("g", g, ("x",), derivatives=("x",), positional=True)
        u = np.nan_to_num(np.resize(self.g.sample, len(binder.trial["x"])), posinf=1, neginf=-1)
        binder.trial.update(u=u, u_y=u[::-1])
        self.hamiltonian = self.feedback = self.policy = None
        problem = move_drift_to_source(split_vector_integrals(binder, problem))
        if problem.control and takes_control(problem.sigma):
            self.feedback = Feedback(binder, problem, policy)
        elif problem.control:
            self.hamiltonian = Hamiltonian(binder, problem)
        if controlled := self.feedback or self.hamiltonian:
            problem, self.policy = controlled.problem, controlled.policy
        self.diffusion = create_stepper(binder, problem, self.box)
        self.source = Source(binder, problem, self.box)
        self.jump_process = (
            JumpProcess(binder, problem.jumps, self.box, self.periodic) if problem.jumps else None
        )
        self.obstacle = None
        if problem.obstacle is not None:
            self.obstacle = binder.bind(
                "obstacle", problem.obstacle, ("t", "x"), derivatives=("x",)
            )
        self.boundary = self.periodic or self.boundary
        self.dirichlet = None
        if problem.dirichlet:
            reward = self.obstacle if self.is_american else None
            self.dirichlet = DirichletBoundary(
                binder, problem.dirichlet, self.diffusion, self.boundary, reward
            )
            self.boundary = self.dirichlet
        self.diffusion = VanishingNoise.wrap_if_needed(self.diffusion, binder, self.dirichlet)
        self.robin = None
        if self.box and isinstance(problem.neumann, Robin) and problem.neumann.flux != 0:
            self.robin = RobinBoundary(binder, problem.neumann, self.box)
            self.diffusion.neumann_order = self.robin.get_weak_order(
                self.diffusion, bool(self.jump_process), self.has_gradient_term
            )
        # Path time increases with t only in the terminal-value form.
        self.events = [
            DatedEvent.from_event(
                binder, index, event, self._to_path_times(event.times), self.periodic
            )
            for index, event in enumerate(problem.events or ())
        ][:: 1 if problem.terminal else -1]
        self.event_times = np.unique(np.concatenate([[], *(e.times for e in self.events)]))
        used_names = {name for bound in binder.bound.values() for name in bound.names}
        for name in self.parameters.keys() - used_names:
            raise ValueError(
                f"parameters has {name!r}, but no function names it as an argument without a "
                "default; use it or remove it."
            )
        if self.is_stationary:
            self._check_stationary()
        # The smallest time difference that the kernels and every user function can resolve.
        self.time_spacing = max(
            [float(np.spacing(max(abs(self.to_time(0)), abs(self.to_time(self.horizon)))))]
            + [
                self.clock.get_spacing(b.form.time_dtype)
                for b in binder.bound.values()
                if "t" in b.names
            ]
        )

    @property
    def target_g(self) -> BoundFunction:
        """The g of the component that is being solved for."""
        return self.g

    @property
    def has_gradient_term(self) -> bool:
        """Whether a gradient term acts as a drift that the paths should follow."""
        return "grad_u" in self.source.names

    @property
    def needs_substeps(self) -> bool:
        """Whether one step of the process is only first-order accurate, and substeps would help."""
        if self.robin:
            # The flux needs u, which is known only at the ends of a whole step.
            return False
        if self.box and (self.has_gradient_term or self.diffusion.neumann_order == 1):
            return True
        # No control variate can track a policy that switches within a step.
        return self.diffusion.weak_order < 2 and not self.feedback

    @cached_property
    def is_bang_bang(self) -> bool:
        """Whether the drift dF/d(grad u) is discontinuous in the gradient."""
        f = self.source.f
        return bool(
            f
            and not self.coupling
            and has_discontinuous_control(f.traced, self.binder.trial, self.dtype)
        )

    @property
    def is_first_order(self) -> bool:
        """Whether the bias is of first order in the step size, for any scheme."""
        is_low_order = self.diffusion.weak_order < 2 and not self.needs_substeps
        # A Dirichlet boundary has its own reduced order, which suits a bang-bang control better.
        is_low_order = is_low_order or self.rate_profile.is_singular
        is_low_order = is_low_order or bool(self.robin and self.diffusion.neumann_order == 1)
        return self.is_american or is_low_order or (not self.dirichlet and self.is_bang_bang)

    @property
    def substeps(self) -> int:
        return SUBSTEPS if self.needs_substeps else 1

    @property
    def has_exact_paths(self) -> bool:
        """Whether the paths have no discretisation bias."""
        return self.diffusion.is_exact and not (
            self.has_inexact_reflection or self.jump_process or self.dirichlet
        )

    @property
    def has_inexact_reflection(self) -> bool:
        """Whether reflecting a step at a Neumann boundary introduces a bias."""
        return bool(self.box and (self.has_gradient_term or self.diffusion.neumann_order < np.inf))

    @property
    def has_exact_steps(self) -> bool:
        """Whether both the transition and the discount factor are exact for any step length."""
        return self.has_exact_paths and self._has_constant_rate

    @cached_property
    def has_exact_payoffs(self) -> bool:
        """Whether a single step between consecutive dates gives an unbiased discounted payoff."""
        f, dirichlet_boundary = self.source.f, self.dirichlet
        if self.is_american or not self._has_constant_rate:
            return False
        if not dirichlet_boundary or self.box or self.jump_process:
            return self.has_exact_paths
        if not (dirichlet_boundary.is_constant and dirichlet_boundary.has_exact_probabilities):
            return False
        # The exit time is not exact, so the boundary value and the running payoff must be zero.
        inputs = {"t": self.to_time(0), "x": self.centre[None], "u": np.zeros(1, self.dtype)}
        has_exit_payoff = bool(self.parameters) or dirichlet_boundary.value.sample.any()
        return not (f and (has_exit_payoff or np.any(f.traced("value", **inputs)[0])))

    @property
    def has_dirichlet_or_events(self) -> bool:
        """Whether the model incorporates a Dirichlet boundary or events."""
        return bool(self.dirichlet or self.events)

    @property
    def is_linear(self) -> bool:
        """Whether u is a plain expectation: no source, flux, obstacle or event that names u."""
        return self.source.is_zero and not (
            self.robin or self.obstacle or any(e.depends_on_u for e in self.events)
        )

    @property
    def is_affine(self) -> bool:
        """Whether u is the expectation of a discounted payoff, given the stopping time."""
        if self.source.nonlocal_count or self.has_gradient_term:
            return False
        flux = self.robin.flux if self.robin else None
        functions = filter(None, (self.source.f, flux, *(event.value for event in self.events)))
        return all(
            max(find_polynomial_terms(each.traced, "value", ["u"]))[0] <= 1 for each in functions
        )

    @property
    def may_decay(self) -> bool:
        """Whether the source or a Robin flux depends on u, and so may damp the influence of g."""
        return bool({"u", "u_y"} & self.source.names or (self.robin and self.robin.depends_on_u))

    @property
    def is_xla_unsupported(self) -> bool:
        """Whether XLA failed to compile one of the `traces`."""
        return bool(self.call_counts[XLA_FAILURES])

    @property
    def code_fingerprint(self) -> str:
        """A `Fingerprint` of what compiled code depends on, which excludes x0 and the times."""
        return compute_digest(
            *(self.dtype, self.dim, self.state_dim, self.is_american, self.diffusion.fingerprint),
            *(self.g.traced.fingerprint, self.source.fingerprint),
            *((self.box.low, self.box.high) if self.box else ()),
            self.jump_process and self.jump_process.fingerprint,
            self.obstacle and self.obstacle.traced.fingerprint,
            *["stationary"] * self.is_stationary,
            *["feedback"] * bool(self.feedback),
            *(each.fingerprint for each in (self.dirichlet, *self.events) if each),
            *(each.fingerprint for each in (self.robin, self.periodic, self.policy) if each),
            *(term.frozen_density.fingerprint for term in self.source.terms if term.frozen_density),
        )

    @property
    def fingerprint(self) -> str:
        """A hash of the whole problem, including its start points and times."""
        return compute_digest(
            *(self.code_fingerprint, self.problem.tspan, self.problem.terminal, self.parameters),
            *(
                self.breakpoints,
                self.exercise_times,
                self.sample_starts(16, np.random.default_rng(0)),
            ),
            *(self.centre, *(bound.sample for bound in self.binder.bound.values())),
            *(event.times for event in self.events),
            *([self.feedback.fingerprint] if self.feedback else []),
        )

    def get_constant_table(self, *model_fingerprints: str) -> ConstantTable:
        """Return the run-time constants of a kernel of this equation and of a model."""
        key = self.kernel_fingerprint, *model_fingerprints
        if key not in self._constant_tables:
            self._constant_tables[key] = ConstantTable(key)
        return self._constant_tables[key]

    def to_user_time(self, s: float) -> float:
        """Convert the path time `s` to the user's t, for messages and logs."""
        t0, t1 = self.tspan
        return float(t0 + s if self.problem.terminal else t1 - s)

    def to_time(self, s: float | Array, side: int = 0) -> Array:
        """Convert the path time `s` to the `t` of traced functions, relative to the clock's origin.

        At a breakpoint, `side` selects the limit from smaller (-1) or larger (1) s.
        """
        t0, t1 = (end - self.clock.origin for end in self.tspan)
        t = np.asarray(t0 + s if self.problem.terminal else t1 - s, self.dtype)
        if side and self.is_time_in(s, self.breakpoints):
            shift = (
                BREAKPOINT_OFFSET_ULPS
                * self.time_spacing
                * side
                * (1 if self.problem.terminal else -1)
            )
            return np.asarray(t + shift, self.dtype)
        return t

    def set_horizon(self, horizon: float, onset: float) -> None:
        """Set the `horizon` of a stationary problem. Steps grow from `onset`, when exits begin."""
        self.tspan, self.horizon = (0.0, horizon), horizon
        self.rate_profile, self.fronts = RateProfile(), None
        octaves = min(np.log2(horizon / onset), MAX_OCTAVES) if self.dirichlet and onset else 0
        self.breakpoints = horizon * 2.0 ** np.arange(-int(octaves), 0)

    def add_breakpoints(self, times: Array) -> None:
        new = [s for s in times if not self.is_time_in(s, self.breakpoints)]
        self.breakpoints = np.union1d(self.breakpoints, new)

    def is_time_in(self, s: float | Array, times: Array) -> bool:
        """Return whether `s` equals one of `times`, within `TIME_TOLERANCE` of the horizon."""
        return bool(times.size and np.abs(times - s).min() <= TIME_TOLERANCE * self.horizon)

    def may_stop(self, s: float) -> bool:
        """Return whether the obstacle applies at the path time `s`."""
        return self.is_american or self.is_time_in(s, self.exercise_times)

    def get_event_mask(self, s: float) -> Array:
        """Return a mask of the `events` that occur at the path time `s`."""
        return np.array([self.is_time_in(s, event.times) for event in self.events], bool)

    def sample_starts(self, count: int, rng: np.random.Generator) -> Array:
        """Sample `count` states at s = 0: x0 or points of the region, with uniform parameters."""
        states = np.tile(self.centre, (count, 1))
        if self.problem.x0_sample is not None:
            states[:, : self.dim] = self._sample_region(count, rng)
        for index, ends in enumerate(self.parameters.values()):
            states[:, self.dim + index] = rng.uniform(*ends, count)
        return np.array(self.wrap(states)) if self.periodic else states

    def sample_pilot_starts(self, count: int, rng: np.random.Generator) -> Array:
        """Sample states at s = 0 for pilot paths, which in a system cover all components."""
        return self.sample_starts(count, rng)

    def step(self, t: Tensor, t_end: Tensor, h: Tensor, state: Tensor, noise: Tensor) -> Tensor:
        """Return the state after one step of the diffusion, before boundary conditions apply."""
        x = self.diffusion.step(t, t_end, h, state, noise)
        return with_parameters(tf.ensure_shape(x, [None, self.dim]), state)

    def confine(self, state: Tensor) -> Tensor:
        return self.boundary.confine(state)

    def wrap(self, state: Tensor) -> Tensor:
        """Return `state` in the paths' periodic cell, if there is one."""
        return self.periodic.wrap(state) if self.periodic else state

    def _create_periodic_boundary(self) -> PeriodicBoundary:
        """Return the paths' cell, and make `binder` wrap x and y into the problem's."""
        problem = self.problem
        periodic = PeriodicBoundary.from_ends(problem.periodic, self.binder, self.boundary)
        self.binder.wrap = periodic.wrap
        if self.may_shift_cell:
            shapes = problem.dirichlet.shapes if problem.dirichlet else ()
            periodic = periodic.centre_on(self.centre, shapes, self.dim)
        self.centre = np.array(periodic.wrap(self.centre))
        return periodic

    @property
    def _has_constant_rate(self) -> bool:
        return not {"t", "x"} & self.source.names and self.is_affine

    def _create_binder(self, watched_variable: WatchedVariable | None) -> Binder:
        return Binder(
            self.dim,
            tuple(self.parameters),
            self.dtype,
            self.clock,
            self._make_trial_inputs(),
            watched_variable,
        )

    def _check_time_independent(self) -> None:
        for label, bound in self.binder.bound.items():
            if "t" in bound.names:
                raise ValueError(
                    f"{label} names t, but tspan=(0, np.inf) asks for a steady state. Remove t, or "
                    "give a finite tspan."
                )

    def _check_stationary(self) -> None:
        self._check_time_independent()
        if self.obstacle and not self.dirichlet:
            raise ValueError(
                "An obstacle with tspan=(0, np.inf) needs a dirichlet edge. Add a distant one, or "
                "give a long finite tspan."
            )
        if not (self.dirichlet or self.may_decay):
            raise ValueError(
                "tspan=(0, np.inf) needs a dirichlet edge, or discounting such as f=lambda u: "
                "-0.05 * u, or a Robin flux that falls with u; otherwise there is no steady state."
            )

    def _sample_region(self, count: int, rng: np.random.Generator) -> Array:
        sampler, seed = self.problem.x0_sample, rng.integers(2**31, size=2, dtype=np.int32)
        points = draw_points(sampler, count, self.dim, self.dtype, tf.constant(seed))
        points = np.array(points, self.dtype)
        if getattr(sampler, "shifted", False):
            points += self.problem.x0
        if not np.isfinite(points).all():
            raise ValueError("x0_sample drew NaN or infinity; check its parameters.")
        if isinstance(sampler, UniformSampling):
            self.problem.check_inside("x0_sample", points)
        return np.asarray(self.box.reflect(points) if self.box else points)

    def _compute_centre(self) -> Array:
        """Return the state at which `value` is reported.

        That is x0 or the region's mean, with each parameter at the midpoint of its range.
        """
        x0, sampler = self.problem.x0, self.problem.x0_sample
        if sampler is not None:
            points = self._sample_region(CENTRE_DRAWS, np.random.default_rng(0))
        if x0 is None:
            try:
                is_builtin_sampler = isinstance(sampler, BuiltinSampler)
                x0 = np.asarray(
                    (sampler.distribution("float64") if is_builtin_sampler else sampler).mean()
                )
            except NotImplementedError:
                x0 = points.mean(0)
            x0 = np.where(np.isfinite(x0), x0, np.median(points, 0))
            self.problem.check_inside("The mean of x0_sample", x0)
        midpoints = [sum(ends) / 2 for ends in self.parameters.values()]
        return np.concatenate([x0, midpoints]).astype(self.dtype)

    def _to_path_times(self, times: Array | None) -> Array:
        """Convert the user's `times` to sorted path times."""
        if times is None:
            return np.zeros(0)
        t0, t1 = self.tspan
        return np.sort(times - t0 if self.problem.terminal else t1 - times).clip(0, self.horizon)

    def _make_trial_inputs(self) -> dict[str, Array]:
        """Return trial arguments by role for validating user functions: x0 and nearby points."""
        rng = np.random.default_rng(0)
        row_count = 7 if self.dim != 7 else 8
        offsets = rng.uniform(0, TRIAL_RADIUS, (4, row_count, self.state_dim))
        offsets[0, 0] = 0
        x, y = self.centre + offsets[:2] * np.where(self.centre == 0, 1, self.centre)
        if self.box:
            for points in (x, y):
                points[:, : self.dim] = points[:, : self.dim].clip(self.box.low, self.box.high)
        for index, ends in enumerate(self.parameters.values()):
            x[:, self.dim + index] = np.linspace(*ends, row_count)
        t = np.asarray(self.to_time(TRIAL_TIME * self.horizon))
        return {"t": t, "x": x, "y": y, "grad_u": offsets[2], "grad_u_y": offsets[3]}
