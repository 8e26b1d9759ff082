"""Every pair of `PIDEProblem` features is solved within its error bound, or rejected by name.

Each equation has two coordinates and depends only on the first, y, so finite differences in one
variable give the reference. `benchmarks.generator` covers some of these pairs at random scales.
"""

import inspect
from itertools import combinations

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.interpolate import CubicSpline
from scipy.stats import norm

import highdim_tf as hd
from tests.support import relative_rms, solve

FEATURES = (
    *("integral", "jumps", "neumann", "dirichlet", "event_value", "event_move", "obstacle"),
    *("exercise_times", "control", "control_in_sigma", "gradient_term", "local_volatility"),
    *("region", "parameters", "steady_state", "system", "robin", "periodic"),
)
# A problem has one obstacle and one `neumann`, so two variants of either do not form a pair.
VARIANTS = [("obstacle", "exercise_times"), ("neumann", "robin")]
PAIRS = [pair for pair in combinations(FEATURES, 2) if pair not in VARIANTS]
REJECTIONS = {
    ("integral", "control_in_sigma"): "control.*integral",
    ("neumann", "event_move"): r"events\[0\].*move.*neumann",
    ("event_value", "steady_state"): "events.*finite tspan",
    ("event_move", "steady_state"): "events.*finite tspan",
    ("obstacle", "steady_state"): "obstacle.*tspan.*dirichlet",
    ("exercise_times", "steady_state"): "exercise_times.*finite tspan",
    ("control", "system"): "PIDESystem.*control",
    ("control_in_sigma", "system"): "PIDESystem.*control",
    ("steady_state", "system"): "PIDESystem.*tspan",
    ("event_move", "robin"): r"events\[0\].*move.*neumann",
    # These boundaries all act on y. `test_periodic.py` combines them in different coordinates.
    ("neumann", "periodic"): "periodic and neumann.*same coordinate",
    ("robin", "periodic"): "periodic and neumann.*same coordinate",
    ("dirichlet", "periodic"): "dirichlet.*periodic",
}
SUPPORTED_PAIRS = [pair for pair in PAIRS if pair not in REJECTIONS]
# With a control in sigma on the circle, `fit` may stay above the tolerance, and the solve warns.
UNCONVERGED_PAIRS = [("control_in_sigma", "periodic")]
MAY_NOT_CONVERGE = pytest.mark.xfail(raises=hd.ConvergenceWarning, strict=False)

RTOL = 1e-2
SIGMA, Y0, REGION, AMPLITUDE_RANGE = 0.7, 0.0, (-0.2, 0.1), (0.5, 1.5)
DIRICHLET_LOW, DIRICHLET_VALUE, NEUMANN_HIGH = -0.3, 0.0, 0.2
JUMP_RATE, JUMP_MEAN, JUMP_SCALE, KERNEL_SCALE = 2.0, -0.5, 0.3, 0.4
VALUE_TIME, MOVE_TIME, MOVE_SHIFT, EXERCISE_TIMES = 0.4, 0.1, 0.4, (0.2, 0.625)
# The bounds of the control's entry in the drift, and of its entry that multiplies sigma.
CONTROL_BOUNDS = {"control": (-1.0, 1.0), "control_in_sigma": (0.3, 1.0)}
# The reaction contracts at a rate above 1, so the reference is stationary after this time.
STEADY_STATE_HORIZON = 8


def warp_coordinate(y, features):
    """Return the argument of the data. With `periodic`, it joins smoothly at y = -1 and 1."""
    return 3 * y * (1 - abs(y)) if "periodic" in features else y


def compute_flux(u):
    return 0.5 - u - u**2 / 2


def compute_g(y, xp):
    return 0.2 + 2 * xp.exp(-((y - 1) ** 2))


def compute_obstacle(y, xp):
    """Return the payoff for stopping, which is at most g, and negative at `DIRICHLET_LOW`."""
    return 2.7 * xp.exp(-((y - 1) ** 2)) - 0.5


def compute_reaction(y, u, amplitude, xp):
    return 2 * amplitude * xp.exp(-4 * (y - 0.3) ** 2) - u - u**2 / 2


def compute_sigma(y, features, xp):
    return SIGMA * (
        1 - 0.6 * ("local_volatility" in features) * xp.exp(-(warp_coordinate(y, features) ** 2))
    )


def bind_names(function, names):
    """Return a function with the arguments `names`, which passes them to `function` as a dict."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def call(*positional, **named):
        return function(signature.bind(*positional, **named).arguments)

    call.__signature__ = signature
    return call


def build_source(features, other_component=None, constant=0.0):
    """Return f, naming only the arguments that `features` use."""

    def compute_source(arguments):
        y, u = warp_coordinate(arguments["x"][..., 0], features), arguments["u"]
        source = constant + compute_reaction(y, u, arguments.get("amplitude", 1.0), tf)
        if "gradient_term" in features:
            source -= arguments["grad_u"][..., 0] ** 2
        if "control" in features:
            source -= arguments["control"][..., 0] ** 2 / 2
        if "control_in_sigma" in features:
            source -= (arguments["control"][..., -1] - 0.4) ** 2
        return source + (arguments[other_component] - u if other_component else 0)

    optional = {
        "grad_u": "gradient_term" in features,
        "amplitude": "parameters" in features,
        "control": any(name in features for name in CONTROL_BOUNDS),
        other_component: other_component is not None,
    }
    return bind_names(compute_source, ["x", "u", *filter(optional.get, optional)])


def build_problem(features):
    def compute_payoff(x):
        return compute_obstacle(warp_coordinate(x[..., 0], features), tf)

    def compute_diffusion(arguments):
        sigma = compute_sigma(arguments["x"][..., :1], features, tf) if "x" in arguments else SIGMA
        return sigma * arguments["control"][..., -1:] if "control" in arguments else sigma

    first_axis = np.float32([1, 0])
    jump_sizes = tfp.distributions.Normal(JUMP_MEAN * first_axis, JUMP_SCALE)
    kernel = hd.NormalSampling(KERNEL_SCALE, shifted=True)
    half_plane = hd.Box([DIRICHLET_LOW, -np.inf], np.inf)
    arguments_by_feature = {
        "integral": {"integral": hd.Expectation(lambda u, u_y: -u * u_y, kernel)},
        "jumps": {"jumps": hd.Jumps(JUMP_RATE, jump_sizes)},
        "neumann": {"neumann": (-np.inf, [NEUMANN_HIGH, np.inf])},
        "robin": {"neumann": hd.Robin(-np.inf, [NEUMANN_HIGH, np.inf], compute_flux)},
        "periodic": {"periodic": ([-1, -np.inf], [1, np.inf])},
        "dirichlet": {"dirichlet": hd.Dirichlet(half_plane, DIRICHLET_VALUE)},
        "obstacle": {"obstacle": compute_payoff},
        "exercise_times": {"obstacle": compute_payoff, "exercise_times": EXERCISE_TIMES},
        "control": {"mu": lambda control: control[..., :1] * first_axis},
        "region": {"x0_sample": hd.UniformSampling([REGION[0], -0.5], [REGION[1], 0.5])},
        "parameters": {"parameters": {"amplitude": AMPLITUDE_RANGE}},
        "steady_state": {"tspan": (0, np.inf)},
    }
    events = {
        "event_value": hd.Event([VALUE_TIME], value=lambda u: 0.1 + u / 2),
        "event_move": hd.Event([MOVE_TIME], move=lambda x: x + MOVE_SHIFT * first_axis),
    }
    arguments = {"sigma": SIGMA, "x0": [Y0, 0], "tspan": (0, 1), "terminal": True}
    arguments |= {"g": lambda x: compute_g(warp_coordinate(x[..., 0], features), tf)}
    arguments |= {"events": [events[name] for name in features if name in events]}
    for name in features:
        arguments |= arguments_by_feature.get(name, {})
    if bounds := [CONTROL_BOUNDS[name] for name in features if name in CONTROL_BOUNDS]:
        arguments["control"] = hd.Control(*np.transpose(bounds), maximize=True)
    sigma_inputs = {"local_volatility": "x", "control_in_sigma": "control"}
    if names := [sigma_inputs[name] for name in features if name in sigma_inputs]:
        arguments["sigma"] = bind_names(compute_diffusion, names)
    if "system" not in features:
        return hd.PIDEProblem(f=build_source(features), **arguments)
    sources = {
        "first": build_source(features, "second"),
        "second": build_source(features, "first", 1),
    }
    return hd.PIDESystem({name: {"f": f} for name, f in sources.items()}, **arguments)


def get_evaluation_points(features):
    """Return the values of y and of the parameter: midpoints of equal cells of their ranges."""
    midpoints = (np.arange(8) + 0.5) / 8
    return (
        np.interp(midpoints, (0, 1), REGION) if "region" in features else np.array([Y0]),
        np.interp(midpoints, (0, 1), AMPLITUDE_RANGE) if "parameters" in features else np.ones(1),
    )


def solve_on_grid(features, refinement):
    """Return u at t = 0, `[component, amplitude, point]`, by explicit finite differences."""
    spacing, steps_per_unit = 0.1 / refinement, 200 * refinement**2
    is_periodic = "periodic" in features
    high = NEUMANN_HIGH if {"neumann", "robin"} & {*features} else 5
    low, high = (-1, 1 - spacing) if is_periodic else (-5, high)
    y = np.arange(round(low / spacing), round(high / spacing) + 1) * spacing
    warped = warp_coordinate(y, features)
    points, amplitudes = get_evaluation_points(features)
    is_inside = y > (DIRICHLET_LOW + spacing / 2 if "dirichlet" in features else -np.inf)
    # Trapezoidal weights. Jumps beyond a Neumann boundary are rejected, and integrals omit it.
    weights = spacing * np.where(is_periodic, 1, np.r_[0.5, np.ones(len(y) - 2), 0.5])[:, None]
    offsets = y[:, None] - y + np.reshape([-2, 0, 2] if is_periodic else [0], (-1, 1, 1))
    jump_kernel = weights * norm.pdf(offsets, JUMP_MEAN, JUMP_SCALE).sum(0)
    integral_kernel = weights * norm.pdf(offsets, 0, KERNEL_SCALE).sum(0)
    half_variance, obstacle = compute_sigma(y, features, np) ** 2 / 2, compute_obstacle(warped, np)
    indices = np.arange(len(y))
    below, above = np.abs(indices - 1), indices[-1] - np.abs(indices[::-1] - 1)
    moved = np.minimum(indices + round(MOVE_SHIFT / spacing), indices[-1])
    if is_periodic:
        below, above, moved = (np.roll(indices, -k) for k in (-1, 1, round(MOVE_SHIFT / spacing)))

    def compute_rate(u):
        u_above = u[..., above]
        if "robin" in features:
            u_above[..., -1] += 2 * spacing * compute_flux(u[..., -1])
        gradient = (u_above - u[..., below]) / (2 * spacing)
        diffusion = half_variance * (u_above - 2 * u + u[..., below]) / spacing**2
        if "control_in_sigma" in features:
            factor = 0.4 / np.maximum(1 - diffusion, 1e-9)
            factor = factor.clip(*CONTROL_BOUNDS["control_in_sigma"])
            diffusion = factor**2 * diffusion - (factor - 0.4) ** 2
        rate = diffusion + compute_reaction(warped, u, amplitudes[:, None], np)
        if "control" in features:
            drift = gradient.clip(*CONTROL_BOUNDS["control"])
            rate += drift * gradient - drift**2 / 2
        if "gradient_term" in features:
            rate -= gradient**2
        if "jumps" in features:
            rate += JUMP_RATE * (u @ jump_kernel - u * jump_kernel.sum(0))
        if "integral" in features:
            rate -= u * (u @ integral_kernel)
        if "system" in features:
            rate += u[::-1] - u + np.array([0, 1])[:, None, None]
        return rate

    u = np.tile(compute_g(warped, np), (1 + ("system" in features), len(amplitudes), 1))
    u = np.where(is_inside, u, DIRICHLET_VALUE)
    horizon = STEADY_STATE_HORIZON if "steady_state" in features else 1
    for index in reversed(range(horizon * steps_per_unit)):
        u, t = u + compute_rate(u) / steps_per_unit, index / steps_per_unit
        if "event_value" in features and t == VALUE_TIME:
            u = 0.1 + u / 2
        if "event_move" in features and t == MOVE_TIME:
            u = u[..., moved]
        if "obstacle" in features or ("exercise_times" in features and t in EXERCISE_TIMES):
            u = np.maximum(u, obstacle)
        u = np.where(is_inside, u, DIRICHLET_VALUE)
    return CubicSpline(y[is_inside], u[..., is_inside], axis=-1)(points)


def compute_reference(features):
    """Return the Richardson extrapolation of two grids, and their relative RMS difference / 3."""
    coarse, fine = (solve_on_grid(features, refinement) for refinement in (1, 2))
    return fine + (fine - coarse) / 3, relative_rms(coarse, fine) / 3


@pytest.mark.parametrize("pair", REJECTIONS, ids="+".join)
def test_unsupported_pair_raises_value_error_naming_the_arguments(pair):
    with pytest.raises(ValueError, match=REJECTIONS[pair]):
        solve(build_problem(pair), rtol=RTOL)


@pytest.mark.parametrize("feature", sorted(set(FEATURES) - {"region", "parameters"}))
def test_each_feature_changes_the_reference_by_five_tolerances(feature):
    assert relative_rms(solve_on_grid((feature,), 1)[0], solve_on_grid((), 1)[0]) > 5 * RTOL


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair",
    [pytest.param(p, marks=[MAY_NOT_CONVERGE] * (p in UNCONVERGED_PAIRS)) for p in SUPPORTED_PAIRS],
    ids="+".join,
)
def test_pair_converges_within_its_error_bound(pair):
    result = solve(build_problem(pair), rtol=RTOL)
    solutions = [result["first"], result["second"]] if "system" in pair else [result]
    references, grid_error = compute_reference(pair)
    assert grid_error < RTOL / 4
    points, amplitudes = get_evaluation_points(pair)
    x = np.stack([points, np.resize([-0.3, 0.3], len(points)) * ("region" in pair)], -1)
    for solution, expected in zip(solutions, references, strict=True):
        if "parameters" in pair:
            actual = np.stack([solution(0, x, amplitude=amplitude) for amplitude in amplitudes])
        else:
            actual = solution(0, x) if "region" in pair else solution.value
        is_surface = "region" in pair or "parameters" in pair
        bound = solution.region_error if is_surface else solution.error / abs(solution.value)
        assert solution.converged
        # The factor is that of `assert_right`: a 95% bound is exceeded in one run of twenty.
        assert relative_rms(actual, expected) <= 1.6 * bound + grid_error
