"""The public description of one equation, and its validation."""

import keyword
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from types import MappingProxyType
from typing import Any

import numpy as np

from highdim_tf._core import checks
from highdim_tf._core.labels import check_same_order
from highdim_tf._core.names import check_distinct_names, normalize_name
from highdim_tf._core.settings import Settings
from highdim_tf._core.types import Array
from highdim_tf._problem.boundaries import Dirichlet, Robin
from highdim_tf._problem.control import Control
from highdim_tf._problem.events import Event
from highdim_tf._problem.integrals import NonLocal, label_integrals
from highdim_tf._problem.processes import Jumps, Process, check_correlation
from highdim_tf._problem.samplers import (
    check_sampler,
    get_distributions,
    get_draw_shape,
    get_sampler_arguments,
)

RESERVED_NAMES = ("t", "x", "y", "z", "u", "u_y", "grad_u", "grad_u_y")
# The private parameter that holds the index of a system's component.
COMPONENT = "_component"
# Above this dimension, the minimum path count of a fit exceeds the memory.
MAX_DIM = 100_000
# The limit on control.size * max(control.size, dim). Classifying the Hamiltonian evaluates it once
# per entry of the control on each trial point, which takes about 6 GB at this size.
MAX_CONTROL_ELEMENTS = 25_000_000
# Dates computed as k * dt may lie outside tspan by this fraction of its length.
DATE_TOLERANCE = 1e-6
# The relative distance by which float32 rounding may move a point off a Neumann boundary.
NEUMANN_TOLERANCE = 2e-7


@dataclass(frozen=True, eq=False, repr=False)
class PIDEProblem(Settings):
    """du/dt = mu . grad u + 1/2 tr(sigma sigma^T Hess u) + f + integral, with u(t0, x) = g(x).

    Points have shape `[..., d]`, values `[...]`, and t is a scalar. Functions use TensorFlow
    operations and declare the arguments that they use. A number denotes a constant function.

    Args:
        g: The initial condition `g(x)`, or the terminal one.
        f: A function naming any of `t, x, u, grad_u`; `grad_u` is the plain gradient.
        mu: The drift: a number, `[d]`, or a function naming what `f` may. Default 0.
        sigma: A number, `[d]` (diagonal), `[d, m]`, or a function of `t, x, u` and the keys of
            `integral` that returns one.
        x0: The point of interest, `[d]`.
        tspan: `(t0, t1)`, or `(0, np.inf)` for the steady state. g, which may then be None, is
            only the initial guess.
        process: `GeometricBrownianMotion` or `OrnsteinUhlenbeck`, in place of `mu` and `sigma`.
        x0_sample: A sampler or tfp distribution: solve over that whole region.
        integral: An `Integral` or `Expectation`; a list of them, which is summed; or a dict of
            them, whose keys `f`, `mu` and `sigma` name as arguments.
        neumann: `(low, high)`: a box with du/dx_i = 0 on face i. Ends may be infinite.
            Or `Robin(low, high, flux)`, for an outward normal derivative `flux`.
        breakpoints: Times at which a coefficient jumps.
        terminal: Solve du/dt + (the right-hand side) = 0 with u(t1, x) = g(x) for u(t0, x0).
        obstacle: A function naming any of `t, x` that u may not fall below.
        exercise_times: The only times at which the obstacle applies.
        parameters: `{"name": (low, high)}`: solve for all these values at once.
        jumps: A `Jumps` term.
        control: A `Control` for `mu`, `sigma` and `f` to name; the right-hand side is its optimum.
        dirichlet: A `Dirichlet` boundary, on and beyond which u is given.
        events: A list of `Event`s: changes of x and of u on given dates.
        mean_field: A `MeanField`, whose interactions `g`, `f`, `mu` and `sigma` may name.
        periodic: `(low, high)`: u has the period `high - low`. Infinite ends exempt a coordinate.
    """

    g: Any
    f: Any = None
    mu: Any = None
    sigma: Any = None
    x0: Any = None
    tspan: Any = None
    _: KW_ONLY
    process: Process | None = None
    x0_sample: Any = None
    integral: Any = None
    neumann: Any = None
    breakpoints: Any = None
    terminal: bool = False
    obstacle: Any = None
    exercise_times: Any = None
    parameters: Any = None
    jumps: Jumps | None = None
    control: Control | None = None
    dirichlet: Dirichlet | None = None
    events: Any = None
    mean_field: Any = None
    periodic: Any = None

    def __post_init__(self) -> None:
        get_distributions()
        self._check_times()
        for name in ("g", "f", "obstacle"):
            if isinstance(value := getattr(self, name), Real):
                self._set(name, Constant(float(checks.to_real_array(name, value))))
            elif value is not None or (name == "g" and not self.is_stationary):
                checks.check_callable(name, value)
        self._check_start()
        self._check_dynamics()
        self._check_control()
        self._check_integral()
        self._check_neumann()
        self._check_dirichlet()
        self._check_periodic()
        self._check_events()
        self._check_parameters()
        self._check_labels()
        self._check_mean_field()
        if self.x0 is not None:
            self.check_inside("x0", self.x0)

    @property
    def dim(self) -> int:
        """The number of coordinates of x."""
        if self.x0 is not None:
            return int(self.x0.size)
        return get_draw_shape("x0_sample", self.x0_sample)[0]

    @property
    def is_stationary(self) -> bool:
        return bool(self.tspan[1] == np.inf)

    @property
    def neumann_ends(self) -> tuple[Array, Array] | None:
        """The ends of the reflecting box, with or without a flux."""
        neumann = self.neumann
        return (neumann.low, neumann.high) if isinstance(neumann, Robin) else neumann

    def _check_times(self) -> None:
        if self.tspan is None:
            raise ValueError("tspan is missing; give (t0, t1).")
        endpoints = checks.check_pair("tspan", self.tspan, "(t0, t1)")
        t0 = float(checks.to_real_array("tspan", endpoints[0], max_rank=0))
        t1 = float(checks.to_real_array("tspan", endpoints[1], max_rank=0, allow_infinite=True))
        if t0 >= t1:
            raise ValueError(
                f"tspan needs t0 < t1, got ({t0:.12g}, {t1:.12g}). To solve backward from g, "
                "keep the times ascending and pass terminal=True."
            )
        self._set("tspan", (t0, t1))
        self._set("terminal", checks.check_bool("terminal", self.terminal))
        if self.breakpoints is not None and np.size(self.breakpoints) == 0:
            self._set("breakpoints", None)
        if self.exercise_times is not None and self.obstacle is None:
            raise ValueError("exercise_times needs an obstacle: the payoff for stopping.")
        for name in ("breakpoints", "exercise_times"):
            if getattr(self, name) is not None:
                times = checks.to_real_array(name, getattr(self, name)).reshape(-1)
                self._check_dates(name, times)
                self._set(name, times)

    def _check_dates(self, name: str, times: Array) -> None:
        t0, t1 = self.tspan
        if self.is_stationary:
            raise ValueError(f"{name} need a finite tspan: a steady state has no dates.")
        tolerance = DATE_TOLERANCE * (t1 - t0)
        if times.min() < t0 - tolerance or times.max() > t1 + tolerance:
            raise ValueError(f"{name} must lie within tspan ({t0:.12g}, {t1:.12g}).")

    def _check_start(self) -> None:
        if self.x0 is not None:
            self._set("x0", np.atleast_1d(checks.to_real_array("x0", self.x0)))
        elif self.x0_sample is None:
            raise ValueError("x0 is missing; give the point of interest, or a region as x0_sample.")
        elif not get_draw_shape("x0_sample", self.x0_sample):
            raise ValueError(
                "x0_sample does not tell the dimension; give it one entry per coordinate, as in "
                "UniformSampling([-1] * 10, [1] * 10), or give x0 too."
            )
        elif getattr(self.x0_sample, "shifted", False):
            raise ValueError("A shifted x0_sample is centred on x0; give x0 too.")
        if self.dim > MAX_DIM:
            raise ValueError(f"x0 has {self.dim:,} dimensions; the limit is {MAX_DIM:,}.")
        if self.x0_sample is not None:
            check_sampler("x0_sample", self.x0_sample, self.dim)

    def _check_dynamics(self) -> None:
        if self.jumps is not None and not isinstance(self.jumps, Jumps):
            raise TypeError(f"jumps must be Jumps(rate, sizes), got {self.jumps!r}.")
        if self.process is None:
            if self.sigma is None:
                raise ValueError("sigma is missing; give sigma (0 for no diffusion) or a process.")
            for name, max_rank in (("mu", 1), ("sigma", 2)):
                value = getattr(self, name)
                if value is not None and not callable(value):
                    self._set(name, checks.to_real_array(name, value, max_rank=max_rank))
                    checks.check_dimension(name, getattr(self, name), self.dim)
            return
        if not isinstance(self.process, Process):
            raise TypeError("process must be GeometricBrownianMotion or OrnsteinUhlenbeck.")
        if self.mu is not None or self.sigma is not None:
            raise ValueError("process takes the place of mu and sigma; give one or the other.")
        for name, value in self.process.coefficients.items():
            if not callable(value):
                checks.check_dimension(f"process {name}", value, self.dim)
        if isinstance(correlation := getattr(self.process, "correlation", None), np.ndarray):
            check_correlation(correlation, self.dim)

    def _check_control(self) -> None:
        if not isinstance(self.control, Control | None):
            raise TypeError(
                f"control must be Control(low, high), got {checks.format_value(self.control)}."
            )
        size = self.control.size if self.control else 0
        if (element_count := size * max(size, self.dim)) > MAX_CONTROL_ELEMENTS:
            raise ValueError(
                f"control has {size:,} entries in {self.dim:,} dimensions, so size * max(size, "
                f"dim) is {element_count:,}; the limit is {MAX_CONTROL_ELEMENTS:,}. Use fewer "
                "entries, or write the optimised Hamiltonian as f(grad_u)."
            )

    @property
    def _reserved_names(self) -> tuple[str, ...]:
        return (*RESERVED_NAMES, "control") if self.control else RESERVED_NAMES

    def _check_neumann(self) -> None:
        if self.neumann is None:
            return
        ends = self._check_ends("neumann", self.neumann_ends)
        if not isinstance(self.neumann, Robin):
            self._set("neumann", ends)

    def _check_ends(self, name: str, value: Any) -> tuple[Array, Array]:
        ends = checks.check_interval(name, value, allow_infinite=True)
        for end in ends:
            checks.check_dimension(name, end, self.dim)
        return ends

    def _check_periodic(self) -> None:
        if self.periodic is None:
            return
        low, high = self._check_ends("periodic", self.periodic)
        self._set("periodic", (low, high))
        if self.process:
            raise ValueError(
                "periodic cannot be combined with a process, whose exact steps do not wrap around. "
                "Write mu and sigma instead."
            )
        is_periodic = np.isfinite(low)
        if (is_periodic != np.isfinite(high)).any():
            raise ValueError(
                "periodic has a coordinate with one infinite end. Give two finite ends, or "
                "(-np.inf, np.inf) to exempt it."
            )
        if any((is_periodic & np.isfinite(end)).any() for end in self.neumann_ends or ()):
            raise ValueError(
                "periodic and neumann bound the same coordinate. Give that coordinate infinite "
                "ends in one of them."
            )
        for shape in self.dirichlet.shapes if self.dirichlet else ():
            first, last = shape.bounds
            is_valid = (np.isinf(first) & np.isinf(last)) | ((low < first) & (last < high))
            if (is_periodic & ~is_valid).any():
                raise ValueError(
                    f"dirichlet has {shape!r}, which is not strictly between the ends of periodic. "
                    "Shift those ends, give a Box infinite ends in the periodic coordinates, or "
                    "use a Domain with a periodic distance."
                )

    def _check_dirichlet(self) -> None:
        if self.dirichlet is None:
            return
        if not isinstance(self.dirichlet, Dirichlet):
            raise TypeError(
                "dirichlet must be Dirichlet(domain, value), got "
                f"{checks.format_value(self.dirichlet)}."
            )
        for shape in self.dirichlet.shapes:
            for name, array in shape.by_coordinate.items():
                checks.check_dimension(name, array, self.dim)

    def _check_events(self) -> None:
        events = [self.events] if isinstance(self.events, Event) else self.events
        if events is None:
            return
        if not (isinstance(events, list | tuple) and all(isinstance(e, Event) for e in events)):
            raise TypeError(
                "events must be a list of Event(times, move, value), got "
                f"{checks.format_value(events)}."
            )
        self._set("events", tuple(events) or None)
        for index, event in enumerate(events):
            self._check_dates(f"The times of events[{index}]", event.times)
            if (np.diff(np.sort(event.times)) <= DATE_TOLERANCE * np.ptp(self.tspan)).any():
                raise ValueError(
                    f"events[{index}] has a date twice; list the event twice if you mean that."
                )
            if event.move and self.neumann:
                raise ValueError(
                    f"events[{index}] has a move, which cannot be combined with neumann."
                )
        if events and self.obstacle is not None and not self.terminal:
            raise ValueError("events with an obstacle need the backward form; pass terminal=True.")

    def _check_mean_field(self) -> None:
        # `MeanField` depends on this module, so it is recognised by its method.
        if hasattr(self.mean_field, "check_problem"):
            self.mean_field.check_problem(self)
        elif self.mean_field is not None:
            raise TypeError(
                "mean_field must be MeanField(initial, interactions), got "
                f"{checks.format_value(self.mean_field)}."
            )

    def _check_labels(self) -> None:
        inputs = {"x0": self.x0, "mu": self.mu, "sigma": self.sigma}
        inputs |= self.process.by_coordinate if self.process else {}
        inputs |= zip(("neumann low", "neumann high"), self.neumann_ends or (), strict=False)
        inputs |= zip(("periodic low", "periodic high"), self.periodic or (), strict=False)
        for index, shape in enumerate(self.dirichlet.shapes if self.dirichlet else ()):
            inputs |= {f"{name} of domain {index}": a for name, a in shape.by_coordinate.items()}
        inputs |= get_sampler_arguments("x0_sample", self.x0_sample)
        inputs |= get_sampler_arguments("jumps sizes", self.jumps and self.jumps.sizes)
        for label, term in label_integrals(self.integral).items():
            inputs |= get_sampler_arguments(f"{label} sampler", term.sampler)
        check_same_order(inputs)

    def check_inside(self, name: str, points: Array) -> None:
        """Raise `ValueError` if `points` lie outside the Neumann box, beyond rounding error."""
        if ends := self.neumann_ends:
            low, high = ends
            tolerance = NEUMANN_TOLERANCE * np.abs(points)
            if ((points + tolerance < low) | (points - tolerance > high)).any():
                raise ValueError(f"{name} lies outside the neumann box; move it or widen the box.")

    def _check_integral(self) -> None:
        for label, term in label_integrals(self.integral).items():
            if not isinstance(term, NonLocal):
                raise TypeError(f"{label} must be Integral(h, sampler) or Expectation(h, sampler).")
            check_sampler(f"The sampler of {label}", term.sampler, self.dim)
        if isinstance(self.integral, list):
            self._set("integral", tuple(self.integral))
        elif isinstance(self.integral, Mapping):
            self._set("integral", MappingProxyType(dict(self.integral)))
            for key in self.integral:
                check_name("integral", key, self._reserved_names)
            check_distinct_names("integral", self.integral)

    def _check_parameters(self) -> None:
        if self.parameters is None:
            return
        if not isinstance(self.parameters, Mapping):
            raise TypeError('parameters must be a dict such as {"strike": (80, 120)}.')
        keys = tuple(self.integral) if isinstance(self.integral, Mapping) else ()
        ranges = {}
        for name, endpoints in self.parameters.items():
            check_name("parameters", name, (*self._reserved_names, *keys, "self", "ax", "wrt"))
            low, high = checks.check_interval(f"parameters[{name!r}]", endpoints, max_rank=0)
            ranges[name] = (float(low), float(high))
        check_distinct_names("parameters", ranges)
        self._set("parameters", MappingProxyType(ranges))


@dataclass(frozen=True)
class Constant:
    """A constant function, for a number given as g, f or the obstacle."""

    number: float

    def __call__(self, x: Any) -> float:
        return self.number

    def __repr__(self) -> str:
        return f"{self.number:g}"


def check_name(argument: str, name: Any, taken: tuple[str, ...]) -> None:
    """Raise `ValueError` unless `name` is a valid Python argument name that is not in `taken`."""
    is_identifier = isinstance(name, str) and name.isidentifier()
    if not is_identifier or keyword.iskeyword(normalize_name(name)):
        raise ValueError(f"{argument}: {name!r} cannot be a Python argument name; rename it.")
    if normalize_name(name) in map(normalize_name, taken):
        raise ValueError(f"{argument}: the name {name!r} is already taken; rename it.")
