"""Invalid boundaries, events and horizons are rejected by name before any work."""

import copy

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from tests.support import growing_bump, norm2

BOUNDARY, INFINITE_SPAN = hd.Dirichlet(hd.Ball(0, 1)), (0, np.inf)
HALVE = hd.Event([0.5], lambda x: x / 2)


def within(distance):
    return growing_bump(dirichlet=hd.Dirichlet(hd.Domain(distance)))


BAD = {
    "Box needs low < high": lambda: hd.Box(1, 0),
    "Box has no edge": lambda: hd.Box(-np.inf, np.inf),
    "Ball radius must be positive": lambda: hd.Ball(0, 0),
    "Ball inside must be True or False": lambda: hd.Ball(0, 1, "no"),
    "Domain distance must be a function": lambda: hd.Domain(1),
    "Dirichlet domain must be": lambda: hd.Dirichlet((0, 1)),
    "or a list of them": lambda: hd.Dirichlet([]),
    "Dirichlet value": lambda: hd.Dirichlet(hd.Ball(0, 1), np.nan),
    "dirichlet must be Dirichlet": lambda: growing_bump(dirichlet=hd.Ball(0, 1)),
    "Ball center has shape": lambda: growing_bump(dirichlet=hd.Dirichlet(hd.Ball([0, 0], 1))),
    "domain 0 returned shape": lambda: within(lambda x: 1 - x),
    "must depend on x": lambda: within(lambda t: 1 - t),
    "is flat around x0": lambda: within(lambda x: norm2(x) < 1),
    "must be differentiable": lambda: within(
        lambda x: tf.numpy_function(lambda x: 1 - x[:, 0], [x], x.dtype)
    ),
    "dirichlet value has the unknown argument": lambda: growing_bump(
        dirichlet=hd.Dirichlet(hd.Ball(0, 1), lambda u: u)
    ),
    "Event changes nothing": lambda: hd.Event([0.5]),
    "Event move must be a function": lambda: hd.Event([0.5], 2),
    "events must be a list": lambda: growing_bump(events=[0.5]),
    "must lie within tspan": lambda: growing_bump(events=[HALVE.replace(times=2)]),
    "has a date twice": lambda: growing_bump(events=[HALVE.replace(times=[0.5, 0.5])]),
    "must return the new x": lambda: growing_bump(events=[hd.Event(0.5, lambda x: norm2(x))]),
    "combined with neumann": lambda: growing_bump(events=[HALVE], neumann=(0, 1)),
    "need the backward form": lambda: growing_bump(events=[HALVE], obstacle=0),
    "g must be a function": lambda: growing_bump(g=None),
    "a steady state has no dates": lambda: growing_bump(tspan=INFINITE_SPAN, events=[HALVE]),
    "f names t": lambda: growing_bump(tspan=INFINITE_SPAN, f=lambda t, u: t - u),
    "needs a dirichlet edge, or discounting": lambda: growing_bump(tspan=INFINITE_SPAN, f=1),
    "An obstacle with tspan": lambda: growing_bump(tspan=INFINITE_SPAN, obstacle=0),
    "tspan holds NaN or infinity": lambda: growing_bump(tspan=(-np.inf, 0)),
}


@pytest.mark.parametrize("message", BAD)
def test_invalid_boundary_or_event_is_rejected(message):
    with pytest.raises((ValueError, TypeError), match=message):
        Equation(BAD[message](), "float32")


@pytest.mark.parametrize("solver", [hd.DeepBSDE(), hd.MultilevelPicard()])
@pytest.mark.parametrize(
    ("name", "value"), [("dirichlet", BOUNDARY), ("events", [HALVE]), ("tspan", INFINITE_SPAN)]
)
def test_other_solvers_reject_boundaries_and_events(solver, name, value):
    with pytest.raises(ValueError, match=f"{type(solver).__name__} cannot solve .* {name}"):
        hd.solve(growing_bump(**{name: value}), solver)


def test_fingerprints_distinguish_dates_and_survive_copies():
    problem = growing_bump(dirichlet=BOUNDARY, events=[HALVE])
    others = copy.deepcopy(problem), problem.replace(events=[HALVE.replace(times=0.6)])
    first, same, other = (Equation(p, "float32").fingerprint for p in (problem, *others))
    assert first == same != other
