"""Travelling fronts and local optima in systems and in non-local equations.

Each equation depends on its first coordinate alone, so a grid in one variable gives the reference.
"""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit

import highdim_tf as hd
from benchmarks.generator.reference import draw_solved_equation
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.system import SystemEquation
from highdim_tf._pilot.fronts import search_fronts
from highdim_tf._runtime import job
from highdim_tf._solvers.branches import find_branches
from highdim_tf._solvers.completion import run_locally
from tests.support import slow, solve_loosely

SPACING, SPAN, X0, X0_KERNEL = 0.005, 4.0, 1.3, 1.0
GRID = np.arange(-1000, 1001) * SPACING
RATE, SIGMA, WIDTH, KERNEL_RATE, KERNEL_SCALE = 40.0, 0.2, 0.05, 4.0, 0.1


def solve_on_grid(u, compute_source, sigmas, x0, span=SPAN, step_count=2000):
    """Return each component of `u` at `x0` after `span`, by splitting with Heun's rule."""
    u, step = np.array(u), span / step_count
    for _ in range(step_count):
        source = np.array(compute_source(*u))
        u = u + step / 2 * (source + compute_source(*(u + step * source)))
        u = np.array([smooth(each, s * step**0.5) for each, s in zip(u, sigmas, strict=True)])
    return np.array([np.interp(x0, GRID, each) for each in u])


def smooth(u, scale):
    return gaussian_filter1d(u, scale / SPACING, mode="nearest", truncate=6) if scale else u


def compute_bistable(u):
    return RATE * (u - 1) * (2 - u) * (u - 1.2)


def compute_step(x):
    return 1 + tf.sigmoid(-x[..., 0] / WIDTH)


def build_front(kind):
    """Return a problem whose front travels to x0, and each component's value there."""
    sigma, x0 = (0.02, X0_KERNEL) if kind == "kernel" else (SIGMA, X0)
    step = 1 + expit(-GRID / WIDTH)
    settings = {"sigma": sigma, "x0": [x0, 0], "tspan": (0, SPAN)}
    kernel = hd.NormalSampling(KERNEL_SCALE, shifted=True)
    if kind in ("kernel", "integral", "jumps"):
        rate = KERNEL_RATE if kind == "kernel" else 0.5
        if kind == "jumps":
            settings["jumps"] = hd.Jumps(rate, tfp.distributions.Normal([0.0, 0], KERNEL_SCALE))
        else:
            settings["integral"] = hd.Expectation(lambda u, u_y: rate * (u_y - u), kernel)
        problem = hd.PIDEProblem(compute_step, lambda u: compute_bistable(u), **settings)
        return problem, solve_on_grid(
            [step],
            lambda u: [compute_bistable(u) + rate * (smooth(u, KERNEL_SCALE) - u)],
            [sigma],
            x0,
        )
    if kind == "event":
        event = hd.Event([SPAN / 2], move=lambda x: x - [0.5, 0], value=lambda u: 0.1 + 0.95 * u)
        problem = hd.PIDEProblem(
            compute_step, lambda u: compute_bistable(u), events=[event], **settings
        )
        arguments = lambda u: [compute_bistable(u)], [sigma]
        first = solve_on_grid([step], *arguments, GRID - 0.5, SPAN / 2)
        expected = solve_on_grid(0.1 + 0.95 * first, *arguments, x0 + 0.7, SPAN / 2)
        return problem.replace(x0=[x0 + 0.7, 0]), expected
    if kind == "passive":
        components = {
            "b": {"g": 1.0, "f": lambda a, b: 5 * (a - b), "sigma": 0.02},
            "a": {"g": compute_step, "f": lambda a: compute_bistable(a)},
        }
        return hd.PIDESystem(components, **settings), solve_on_grid(
            [np.ones_like(step), step],
            lambda b, a: [5 * (a - b), compute_bistable(a)],
            [0.02, sigma],
            x0,
        )

    # Neither component is unstable in its own value: each drives the other.
    def compute_mutual(own, other):
        return compute_bistable(other) + 20 * (other - own)

    components = {
        "a": {"f": lambda a, b: compute_mutual(a, b)},
        "b": {"f": lambda a, b: compute_mutual(b, a)},
    }
    return hd.PIDESystem(components, g=compute_step, **settings), solve_on_grid(
        [step, step], lambda a, b: [compute_mutual(a, b), compute_mutual(b, a)], [sigma] * 2, x0
    )


def build_equation(problem):
    return (SystemEquation if isinstance(problem, hd.PIDESystem) else Equation)(problem, "float32")


def compute_wells(y, xp):
    """Return a shallow well at 0, and a deep one 7 standard deviations away."""
    return 2 - 0.5 * xp.exp(-2 * y**2) - 2 * xp.exp(-4 * (y - 2.1) ** 2)


def build_regimes(kind):
    """Return a system whose control should leave the shallow well, and its values at x0."""
    sigma, rate = 0.3, 0.5
    gains = {"regimes": (2.0, 3.0), "reader": (0.0, 2.0)}[kind]

    def compute_sources(a, b):
        slopes = np.gradient([a, b], SPACING, axis=1)
        coupling = rate * np.array([b - a, (a - b) * (kind == "regimes")])
        return coupling - np.array(gains)[:, None] * slopes**2

    components = {
        "a": {"f": lambda a, b, grad_a: rate * (b - a) - gains[0] * grad_a[..., 0] ** 2},
        "b": {"f": lambda a, b, grad_b: rate * (a - b) - gains[1] * grad_b[..., 0] ** 2},
    }
    if kind == "reader":
        components["a"] = {"f": lambda a, b: rate * (b - a)}
        components["b"] = {"f": lambda grad_b: -gains[1] * grad_b[..., 0] ** 2}
    system = hd.PIDESystem(
        components, g=lambda x: compute_wells(x[..., 0], tf), sigma=sigma, x0=[0, 0], tspan=(0, 1)
    )
    g = compute_wells(GRID, np)
    return system, solve_on_grid([g, g], compute_sources, [sigma] * 2, 0, 1, 4000)


def assert_bounds_hold(problem, expected, monkeypatch, work=3):
    monkeypatch.setattr(job, "DEFAULT_WORK", work)
    result = solve_loosely(problem, rtol=1e-2)
    solutions = result.values() if isinstance(problem, hd.PIDESystem) else [result]
    for solution, value in zip(solutions, expected, strict=True):
        assert abs(solution.value - value) <= solution.error


@pytest.mark.parametrize(
    "kind", ["passive", *slow("mutual", "integral", "kernel", "jumps", "event")]
)
def test_front_search_predicts_the_value_at_x0(kind):
    problem, expected = build_front(kind)
    equation = build_equation(problem)
    run_locally(equation, search_fronts, 0)
    (front,) = equation.fronts
    assert front.value_without == pytest.approx(1, abs=0.01)
    assert front.value_with == pytest.approx(expected[0], abs=0.05)


@pytest.mark.slow
def test_density_under_an_integral_gets_no_front_and_no_growth_rate():
    equation = build_equation(hd.problems.replicator_mutator())
    run_locally(equation, search_fronts, 0)
    assert not equation.fronts and not equation.rate_profile.rates.any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["passive", "integral"])
def test_error_bound_holds_behind_a_front(kind, monkeypatch):
    assert_bounds_hold(*build_front(kind), monkeypatch)


@pytest.mark.slow
def test_error_bound_holds_for_a_component_that_reads_a_local_optimum(monkeypatch):
    assert_bounds_hold(*build_regimes("reader"), monkeypatch, work=5)


@pytest.mark.slow
def test_search_finds_the_distant_optimum_of_each_coupled_component():
    system, expected = build_regimes("regimes")
    branches = run_locally(build_equation(system), lambda job: find_branches(job, None), 0)
    best_rows = [rows[0] for rows in branches.rows_by_start]
    assert branches.table["states"][best_rows, -1, 0] == pytest.approx([2, 2], abs=0.15)
    # The rollouts omit the noise and approximate the coupling. The shallow well costs 1.5.
    assert branches.table["costs"][best_rows] == pytest.approx(expected, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("index", [1323, 1388])
def test_nonlinear_reaction_adds_no_spurious_optimum(index):
    equation = build_equation(draw_solved_equation(index)[0].build_problem())
    assert run_locally(equation, lambda job: find_branches(job, None), index) is None
