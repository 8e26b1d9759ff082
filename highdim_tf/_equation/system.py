"""A system as one equation, with the component index as an additional, discrete coordinate.

A dependence on another component is then a non-local term that needs no sampling.
"""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from highdim_tf._core.settings import Settings
from highdim_tf._core.traced import compute_digest
from highdim_tf._core.types import Array
from highdim_tf._core.watched_variable import WatchedVariable
from highdim_tf._equation.arguments import get_arguments, match_arguments
from highdim_tf._equation.binding import Binder, BoundFunction
from highdim_tf._equation.component_keywords import expand_component_keywords
from highdim_tf._equation.components import (
    AT_Y,
    COMPONENT,
    GRADIENT,
    NO_OBSTACLE,
    VALUE,
    Coupling,
    PerComponent,
    adapt_to_roles,
    get_slot_roles,
)
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.source import get_integral_keys
from highdim_tf._problem.boundaries import Dirichlet, Robin
from highdim_tf._problem.integrals import NonLocal, label_integrals
from highdim_tf._problem.problem import Constant, PIDEProblem
from highdim_tf._problem.processes import Jumps, Process
from highdim_tf._problem.system import PIDESystem, get_argument_names

# Arguments that must be equal for all components, and those that may differ.
SHARED_FIELDS = ("x0", "x0_sample", "tspan", "terminal", "parameters", "periodic")
COMPONENT_FIELDS = (
    "g",
    "f",
    "mu",
    "sigma",
    "process",
    "integral",
    "jumps",
    "obstacle",
    "dirichlet",
    "neumann",
    "events",
)
DATE_FIELDS = ("breakpoints", "exercise_times")
# The number of times at which the coupling rate is measured.
RATE_SAMPLE_COUNT = 5
ZERO = Constant(0.0)


class SystemEquation(Equation):
    """A system solved for component `index`. Pilot paths start in all, unless `pinned`."""

    def __init__(
        self, system: PIDESystem, dtype: str, watched_variable: WatchedVariable | None = None
    ) -> None:
        self.names, self.index, self.pinned = tuple(system.problems), 0, False
        reduction = _Reduction(system.problems)
        super().__init__(reduction.build_problem(), dtype, watched_variable)
        self.component_count, self.coupling = len(self.names), reduction.coupling
        coupling, source = reduction.coupling, self.source
        at_y = [get_slot_roles(slot)[AT_Y] for slot in coupling.get_slots(AT_Y)]
        source.nonlocal_count += len(coupling.get_slots(VALUE)) + 2 * len(
            coupling.get_slots(GRADIENT)
        )
        source.nonlocal_count += sum(role in term.h.names for term in source.terms for role in at_y)
        # The adjoint only approximates terms in another component's gradient, so the error bound
        # includes them too.
        source.names |= {"grad_u_y"} if coupling.get_slots(GRADIENT) else set()
        self.is_region = self.problem.x0_sample is not None or len(self.parameters) > 1
        self.exchange_rate = self._estimate_exchange_rate()
        if self.obstacle and (others := self.problem.obstacle.roles):
            if self.has_dirichlet_or_events:
                raise ValueError(
                    "An obstacle that names another component cannot be combined with dirichlet "
                    "or events."
                )
            self.is_switching = True
            _check_monotone(self.binder, self.obstacle, others)

    def _estimate_exchange_rate(self) -> float:
        """Return the largest spectral radius of |dF / d(other components)| at the trial points.

        g substitutes for u. Unlike the entries, the radius does not depend on the components'
        units.
        """
        count, slots, f = self.component_count, self.coupling.get_slots(VALUE), self.source.f
        roles = {k: role for k in slots if f and (role := get_slot_roles(k)[VALUE]) in f.names}
        if not (f and roles):
            return 0.0
        x = np.repeat(self.binder.trial["x"].astype(self.dtype), count, 0)
        x[:, -1] = np.arange(len(x)) % count
        u, gradient = self.g.traced("value", "d_x", x=x)
        inputs = {"x": x, "u": u, "grad_u": gradient} | dict.fromkeys(self.source.keys, u)
        jacobians = np.zeros((RATE_SAMPLE_COUNT, len(x) // count, count, count))
        for jacobian, s in zip(
            jacobians, np.linspace(0, self.horizon, RATE_SAMPLE_COUNT), strict=True
        ):
            derivatives = f.traced(
                *(f"d_{role}" for role in roles.values()), t=self.to_time(s), **inputs
            )
            for slot, derivative in zip(roles, derivatives, strict=True):
                magnitudes = np.abs(derivative).reshape(-1, count)
                jacobian[:, range(count), self.coupling.partners[:, slot]] += magnitudes
        return float(np.abs(np.linalg.eigvals(jacobians)).max())

    @property
    def target_g(self) -> BoundFunction:
        function = self.problem.g.functions[self.names[self.index]]
        binder = dataclasses.replace(self.binder, bound={})
        return binder.bind("g", function, ("x",), derivatives=(), positional=True)

    def select_component(self, index: int, pinned: bool = False) -> Self:
        """Return a view for the component `index` that shares this equation's compiled code."""
        view = copy.copy(self)
        view.index, view.pinned = index, pinned
        view.centre = np.append(self.centre[:-1], index).astype(self.dtype)
        return view

    @property
    def code_fingerprint(self) -> str:
        return compute_digest(super().code_fingerprint, self.coupling and self.coupling.partners)

    def sample_starts(self, count: int, rng: np.random.Generator) -> Array:
        states = super().sample_starts(count, rng)
        states[:, -1] = self.index
        return states

    def sample_pilot_starts(self, count: int, rng: np.random.Generator) -> Array:
        states = self.sample_starts(count, rng)
        if not self.pinned:
            states[:, -1] = rng.permutation(count) % self.component_count
        return states


class _Reduction:
    """Merges the components' `problems` into one `PIDEProblem`."""

    def __init__(self, problems: Mapping[str, PIDEProblem]) -> None:
        self.names = list(problems)
        self.problems = problems = {
            name: expand_component_keywords(problem, name, self.names)
            for name, problem in problems.items()
        }
        self.first = problems[self.names[0]]
        self.parameters = tuple(self.first.parameters or ())
        for field in dataclasses.fields(PIDEProblem):
            if field.name in SHARED_FIELDS:
                self._require_shared(field.name, self._get_by_component(field.name))
            elif field.name not in (*COMPONENT_FIELDS, *DATE_FIELDS) and self._get_by_component(
                field.name, given=True
            ):
                raise ValueError(f"A PIDESystem cannot have {field.name}; only a PIDEProblem can.")
        if np.isinf(self.first.tspan[1]):
            raise ValueError("A PIDESystem cannot be stationary; give tspan a finite end.")
        self.is_keyed = any(map(get_integral_keys, problems.values()))
        self.coupling = self._build_coupling()

    def build_problem(self) -> PIDEProblem:
        terms, slots = self._merge_terms()
        obstacles, breakpoints = (
            self._get_by_component(name, given=True) for name in ("obstacle", DATE_FIELDS[0])
        )
        dates = {name: self.problems[name].exercise_times for name in obstacles}
        ends = (-0.5, len(self.names) - 0.5)
        return self.first.replace(
            g=PerComponent(self._get_by_component("g")),
            f=self._merge_f(slots),
            integral={f"_integral{j}": t for j, t in enumerate(terms)} if self.is_keyed else terms,
            jumps=self._merge_jumps(),
            dirichlet=self._merge_dirichlet(),
            neumann=self._merge_neumann(),
            events=self._merge_events(),
            obstacle=self._merge_obstacles() if obstacles else None,
            exercise_times=self._require_shared("exercise_times", dates) if obstacles else None,
            breakpoints=np.unique(np.concatenate([[], *breakpoints.values()])),
            parameters={**(self.first.parameters or {}), COMPONENT: ends},
            **self._merge_dynamics(),
        )

    def _get_by_component(self, argument: str, given: bool = False) -> dict[str, Any]:
        """Return `argument` by component name; with `given`, omit values that are None."""
        values = {name: getattr(problem, argument) for name, problem in self.problems.items()}
        return {name: value for name, value in values.items() if not (given and value is None)}

    def _require_shared(self, argument: str, values: dict[str, Any]) -> Any:
        """Return the common entry of `values`; raise `ValueError` if the components differ."""
        (name, value), *others = values.items()
        for other in (other for other, each in others if not _is_same(each, value)):
            raise ValueError(
                f"The components {name!r} and {other!r} differ in {argument}, which must be the "
                "same for all."
            )
        return value

    def _merge_values(self, values: dict[str, Any], absent: Any = 0.0) -> Any:
        """Return the common entry of `values`, or a `PerComponent` if they differ."""
        values = {name: values.get(name, absent) for name in self.names}
        first, *others = values.values()
        return first if all(_is_same(each, first) for each in others) else PerComponent(values)

    def _merge_dynamics(self) -> dict[str, Any]:
        processes = self._get_by_component("process")
        kinds = {name: type(process) for name, process in processes.items()}
        if self._require_shared("the kind of process (write mu and sigma instead)", kinds) is type(
            None
        ):
            return {
                n: self._merge_values(self._get_by_component(n, given=True))
                for n in ("mu", "sigma")
            }
        first: Process = processes[self.names[0]]
        correlations = {name: vars(each).get("correlation") for name, each in processes.items()}
        self._require_shared("the correlation (write mu and sigma instead)", correlations)
        coefficients = {
            key: self._merge_values({name: getattr(each, key) for name, each in processes.items()})
            for key in first.coefficients
        }
        return {"process": first.replace(**coefficients)}

    def _merge_jumps(self) -> Jumps | None:
        if not (jumps := self._get_by_component("jumps", given=True)):
            return None
        jump_sizes = {name: each.sizes for name, each in jumps.items()}
        moves = {name: each.apply or _add for name, each in jumps.items()}
        return Jumps(
            self._merge_values({name: each.rate for name, each in jumps.items()}),
            self._require_shared(
                "the sizes of their jumps (share one and rescale it in apply)", jump_sizes
            ),
            self._merge_values(moves, _add),
        )

    def _merge_dirichlet(self) -> Dirichlet | None:
        boundaries = self._get_by_component("dirichlet")
        domains = {name: boundary and boundary.shapes for name, boundary in boundaries.items()}
        if not (domain := self._require_shared("the domain of dirichlet", domains)):
            return None
        return Dirichlet(
            domain, self._merge_values({name: e.value for name, e in boundaries.items()})
        )

    def _merge_neumann(self) -> Any:
        """Merge the reflecting boundaries, which share a box. A plain one has the flux 0."""
        ends = self._require_shared("the box of neumann", self._get_by_component("neumann_ends"))
        boundaries = self._get_by_component("neumann").items()
        fluxes = {name: each.flux for name, each in boundaries if isinstance(each, Robin)}
        return Robin(ends[0], ends[1], self._merge_values(fluxes)) if fluxes else ends

    def _merge_events(self) -> Any:
        """Merge the events. Those of one component act as the identity on the others."""
        events = self._merge_values(self._get_by_component("events"), None)
        if not isinstance(events, PerComponent):
            return events
        return [
            event.replace(
                move=event.move and self._merge_values({name: event.move}, lambda x: x),
                value=event.value and self._merge_values({name: event.value}, lambda u: u),
            )
            for name, component_events in self._get_by_component("events", given=True).items()
            for event in component_events
        ]

    def _merge_obstacles(self) -> Any:
        """Merge the obstacles. Slot k of an obstacle holds component k."""
        obstacles, used = self._get_by_component("obstacle", given=True), set()
        functions: dict[str, Any] = dict.fromkeys(self.names, Constant(NO_OBSTACLE))
        for name, obstacle in obstacles.items():
            others = {
                other: get_slot_roles(k)[VALUE]
                for k, other in enumerate(self.names)
                if other != name
            }
            label, roles = f"obstacle of {name!r}", {"t": "t", "x": "x"} | others
            functions[name] = adapt_to_roles(
                label, obstacle, roles, self.parameters, self.first.dim
            )
            used |= {*get_arguments(functions[name])} & {*others.values()}
        return PerComponent(functions, roles=sorted(used))

    def _list_functions(self, name: str) -> Iterator[tuple[str, Any, bool]]:
        """Yield (label, function, takes y) for the f and each h of the component `name`."""
        problem = self.problems[name]
        if problem.f is not None:
            yield f"f of {name!r}", problem.f, False
        for label, term in label_integrals(problem.integral).items():
            yield f"h of {label} of {name!r}", term.h, True

    def _map_roles(self, name: str, has_y: bool, partners: list[str]) -> dict[str, str]:
        """Map each argument name that a function of the component `name` may take to its role."""
        own_roles = ("t", "x", "u", "grad_u", *(("y", "u_y", "grad_u_y") if has_y else ()))
        roles = {role: role for role in own_roles}
        for other in self.names:
            slot = partners.index(other) if other in partners else -1
            component_roles = ("u", "grad_u", "u_y") if other == name else get_slot_roles(slot)
            roles |= zip(get_argument_names(other)[: 2 + has_y], component_roles, strict=False)
        return roles

    def _build_coupling(self) -> Coupling:
        """Assign a slot to each other component that a component's f or h takes."""
        self.partners: dict[str, list[str]] = {}
        used = set()
        for name, problem in self.problems.items():
            named: set[str] = set()
            for label, function, has_y in self._list_functions(name):
                allowed = (
                    *self._map_roles(name, has_y, []),
                    *(() if has_y else get_integral_keys(problem)),
                )
                named |= {
                    *match_arguments(label, function, allowed, self.parameters, positional=False)[0]
                }
            others = [o for o in self.names if o != name and named & {*get_argument_names(o)}]
            roles = self._map_roles(name, True, others)
            self.partners[name] = others
            used |= {
                roles[each] for other in others for each in named & {*get_argument_names(other)}
            }
        slots = max(map(len, self.partners.values()))
        rows = [(others + [name] * slots)[:slots] for name, others in self.partners.items()]
        table = np.array([[self.names.index(name) for name in row] for row in rows], np.int32)
        return Coupling(table, frozenset(used))

    def _couple_functions(self, functions: dict[str, Any]) -> PerComponent:
        all_functions = {name: functions.get(name, ZERO) for name in self.names}
        return PerComponent(all_functions, self.coupling, sorted(self.coupling.roles))

    def _merge_terms(self) -> tuple[list[NonLocal], dict[str, list[int]]]:
        """Return the merged non-local terms, and each component's indices into them.

        Terms of different components share their draws if they have the same type and sampler.
        """
        shared: list[tuple[NonLocal, dict[str, Any]]] = []
        slots: dict[str, list[int]] = {name: [] for name in self.names}
        for name, problem in self.problems.items():
            roles = self._map_roles(name, True, self.partners[name])
            for label, term in label_integrals(problem.integral).items():
                compatible_indices = (
                    j
                    for j, (shared_term, owners) in enumerate(shared)
                    if type(shared_term) is type(term)
                    and _is_same(shared_term.sampler, term.sampler)
                    if name not in owners
                )
                if (j := next(compatible_indices, len(shared))) == len(shared):
                    shared.append((term, {}))
                shared[j][1][name] = adapt_to_roles(
                    label, term.h, roles, self.parameters, problem.dim
                )
                slots[name].append(j)
        return [
            shared_term.replace(h=self._couple_functions(owners)) for shared_term, owners in shared
        ], slots

    def _merge_f(self, slots: dict[str, list[int]]) -> PerComponent | None:
        """Merge the f's. If any takes its integrals by name, the others have theirs added to f."""
        functions = {}
        for name, problem in self.problems.items():
            keys, terms = get_integral_keys(problem), [f"_integral{j}" for j in slots[name]]
            added = terms if self.is_keyed and not keys else []
            roles = self._map_roles(name, False, self.partners[name]) | dict(
                zip(keys, terms, strict=False)
            )
            if problem.f is not None or added or keys:
                arguments = problem.f or ZERO, roles, self.parameters, problem.dim, added
                functions[name] = adapt_to_roles(f"f of {name!r}", *arguments)
                named = match_arguments(
                    "f", problem.f or ZERO, tuple(roles), self.parameters, False
                )[0]
                for key in (key for key in keys if key not in named):
                    raise ValueError(
                        f"The integral of {name!r} has the key {key!r}, which its f does not name. "
                        "A dict of integrals is passed to f, not added; use a list to add them."
                    )
        return self._couple_functions(functions) if functions else None


def _check_monotone(binder: Binder, obstacle: BoundFunction, others: list[str]) -> None:
    """Raise `ValueError` if `obstacle` decreases in one of the components `others`."""
    trial = {role: binder.trial[role].astype(binder.dtype) for role in obstacle.traced.inputs}
    value, *derivatives = obstacle.traced("value", *(f"d_{role}" for role in others), **trial)
    (value_without_others,) = obstacle.traced(
        "value", **{k: v for k, v in trial.items() if k not in others}
    )
    if np.any(np.array(derivatives) < 0) or np.any(value_without_others > value):
        raise ValueError(
            "An obstacle must not fall when a component that it names rises: its derivative in "
            "that component must be >= 0, as in `lambda other: other - switching_cost`."
        )


def _add(x: Any, z: Any) -> Any:
    return x + z


def _is_same(left: Any, right: Any) -> bool:
    """Compare settings, containers, arrays and constants by value, and the rest by identity."""
    if isinstance(left, Settings) and type(left) is type(right):
        left, right = vars(left), vars(right)
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        left, right = tuple(left.items()), tuple(right.items())
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(_is_same, left, right, strict=True))
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return np.array_equal(left, right)
    return left is right or (isinstance(left, str | float | Constant) and left == right)
