"""Non-local populations and filters that are stated as a `PIDEProblem`."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.integrate import solve_ivp

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.logarithm import LogEquation
from highdim_tf._pilot.growth_rates import measure_exchange_rate
from highdim_tf._pilot.positivity import find_positive_g_maximum
from highdim_tf._solvers.completion import run_locally
from highdim_tf._solvers.refinement import Refinement
from tests.support import assert_right, norm2, relative_rms, solve

KERNEL = hd.NormalSampling(0.4, shifted=True)


def evaluate_peak(x):
    return tf.exp(-8 * norm2(x))


def create_equation(f=None, **changes):
    settings = {"sigma": 0.5, "x0": [0.0, 0.0], "tspan": (0, 2)} | changes
    return Equation(hd.PIDEProblem(evaluate_peak, f, **settings), "float32")


def create_grid(low, high, cell_count):
    """Return cell centres, their spacing, and the Laplacian with Neumann ends."""
    spacing = (high - low) / cell_count
    difference = np.diff(np.eye(cell_count), axis=0) / spacing
    return low + spacing * (np.arange(cell_count) + 0.5), spacing, -difference.T @ difference


def integrate_ode(compute_rate, initial, end_time):
    return solve_ivp(compute_rate, (0, end_time), initial, rtol=1e-7, atol=1e-13).y[:, -1]


@pytest.mark.parametrize("is_named", [False, True])
def test_log_source_is_the_source_over_u(is_named):
    def compute_integrand(u, u_y, grad_u, grad_u_y):
        return u * u_y**2 + tf.reduce_sum(grad_u * grad_u_y, -1)

    term = hd.Expectation(compute_integrand, KERNEL)
    f, integral = ((lambda total: 3 * total), {"total": term}) if is_named else (None, term)
    source = LogEquation(create_equation(f, integral=integral)).source
    inputs = {"x": [[0, 0]], "u": [-3], "u_y": [0.5], "grad_u": [[1, 2]], "grad_u_y": [[3, -1]]}
    inputs = {name: np.float32(value) for name, value in (inputs | {"t": 0}).items()}
    integrals = source.terms[0].evaluate_integrand(inputs, tf.ones(1, tf.float64), "value")
    expected = 0.5**2 * 5 / 2 + (3 if is_named else 1) * (np.exp(1) + np.exp(0.5))
    np.testing.assert_allclose(source.evaluate(inputs, integrals), [expected], rtol=1e-5)


def test_log_event_is_exact_where_u_underflows_and_nan_where_it_is_negative():
    event = hd.Event([1], value=lambda x, u: u * tf.exp(-norm2(x)) * (1 + x[..., 1]))
    (log_event,) = LogEquation(create_equation(events=[event])).events
    x, log_u = np.float32([[1, 1], [20, 0], [0, -2]]), np.float32([2, -300, 0])
    (actual,) = log_event.value.traced("value", x=x, u=log_u, t=np.float32(1))
    np.testing.assert_allclose(actual, [np.log(2), -700, np.nan], rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"integral": hd.Expectation(lambda u, u_y: -u * u_y, KERNEL)}, True),
        ({"integral": hd.Expectation(lambda u_y: -u_y, KERNEL)}, False),
        (
            {
                "f": lambda crowding: -crowding,
                "integral": {"crowding": hd.Expectation(lambda u_y: u_y, KERNEL)},
            },
            False,
        ),
        ({"events": [hd.Event([1], value=lambda u: u / 2)]}, True),
        ({"events": [hd.Event([1], value=lambda u: u - 0.1)]}, False),
    ],
)
def test_log_transform_needs_terms_that_keep_u_positive(changes, expected):
    assert bool(run_locally(create_equation(**changes), find_positive_g_maximum, 0)) == expected


@pytest.mark.parametrize(("death_rate", "expected"), [(1, 3), (3, 0)])
def test_steps_resolve_a_kernel_only_if_u_grows(death_rate, expected):
    integral = hd.Expectation(lambda u_y: 3 * u_y, KERNEL)
    equation = create_equation(lambda u: -death_rate * u, integral=integral)
    run_locally(equation, measure_exchange_rate, 0)
    assert equation.exchange_rate == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("transform", ["none", "log"])
def test_concentrated_population_under_a_wide_sampler(tmp_path, monkeypatch, transform):
    """u is a spreading normal density times a logistic mass. A fit of u itself needs limits."""
    if transform == "log":
        monkeypatch.setattr(Refinement, "_may_stabilise", lambda *_: False)

    def compute_density(x, variance):
        return tf.exp(-norm2(x - 0.2) / (2 * variance)) / (2 * np.pi * variance) ** 2

    problem = hd.PIDEProblem(
        lambda x: 0.4 * compute_density(x, 0.004),
        lambda u, mass: u * (1.5 - mass),
        integral={"mass": hd.Integral(lambda u_y: u_y, hd.NormalSampling(1.0))},
        sigma=0.06,
        x0=[0.25] * 4,
        tspan=(0, 1),
    )
    solution, mass = solve(problem, rtol=1e-2), 1.5 / (1 + 2.75 * np.exp(-1.5))
    assert solution.stats.transform == transform
    assert_right(solution, mass * float(compute_density(np.full(4, 0.25), 0.0076)), 1e-2)
    x = np.random.default_rng(0).normal(0.2, 0.3, (200, 4))
    solution.save(tmp_path / "population.hdtf")
    assert hd.load(tmp_path / "population.hdtf")(1.0, x).min() >= 0


@pytest.mark.slow
def test_filter_with_events_and_estimate_from_its_model():
    """Three observations of 0 with unit noise, of a Brownian motion in four dimensions."""
    problem = hd.PIDEProblem(
        lambda x: tf.exp(-norm2(x) / 2),
        sigma=1,
        x0_sample=hd.UniformSampling([-2] * 4, [2] * 4),
        tspan=(0, 1),
        events=[hd.Event([0.25, 0.5, 0.75], value=lambda x, u: u * tf.exp(-norm2(x) / 2))],
    )
    height, variance = 1.0, 1.0
    for is_observed in (True, True, True, False):
        height, variance = height * (variance / (variance + 0.25)) ** 2, variance + 0.25
        variance = variance / (1 + variance * is_observed)
    solution = solve(problem, rtol=2e-2)
    x = np.random.default_rng(0).uniform(-2, 2, (4000, 4))
    assert solution.converged and solution.stats.transform == "log"
    expected = height * np.exp(-np.sum(x * x, 1) / (2 * variance))
    assert relative_rms(solution(1.0, x), expected) < 1.6 * solution.region_error
    estimate = hd.estimate(problem, solution, "u", x=[0.0] * 4, rtol=2e-2, seed=0)
    assert abs(estimate.value - height) < 1.6 * estimate.error < 0.04 * height


@pytest.mark.slow
def test_long_competition_is_bounded_by_independent_fits():
    grid, spacing, laplacian = create_grid(-1, 1, 200)

    def compute_rate(_, u):
        return 0.005 * laplacian @ u + u * (1 - grid**2 - spacing * u.sum())

    u = integrate_ode(compute_rate, np.exp(-4 * (grid - 0.4) ** 2), 16)
    problem = hd.PIDEProblem(
        lambda x: tf.exp(-4 * norm2(x - 0.4)),
        lambda x, u: u * (1 - norm2(x)),
        integral=hd.Integral(lambda u, u_y: -u * u_y, hd.UniformSampling(-1, 1)),
        sigma=0.1,
        neumann=(-1, 1),
        x0_sample=hd.UniformSampling([-1], [1]),
        tspan=(0, 16),
    )
    solution = solve(problem, rtol=3e-2)
    assert solution.converged and solution.stats.estimator == "refits"
    assert relative_rms(solution(16.0, grid[:, None]), u) < solution.region_error
    assert abs(solution.value - np.interp(0, grid, u)) < solution.error


@pytest.mark.slow
def test_slowly_relaxing_shape_is_refused_and_solved_as_a_density():
    """With weak selection, the shape relaxes far more slowly than the mass, whose rate is 1."""
    grid, _, laplacian = create_grid(-1, 1, 200)
    rates = np.linalg.eigvalsh(0.005 * laplacian + np.diag(1 - 0.05 * grid**2))
    problem = hd.PIDEProblem(
        0.5,
        lambda x, u: u * (1 - 0.05 * norm2(x)),
        integral=hd.Integral(lambda u, u_y: -u * u_y, hd.UniformSampling(-1, 1)),
        sigma=0.1,
        neumann=(-1, 1),
        x0=[0],
        tspan=(0, np.inf),
    )
    with pytest.raises(hd.DivergenceError, match=r"too slowly.*DensityProblem"):
        solve(problem, rtol=2e-2)
    density = hd.DensityProblem(
        tfp.distributions.Uniform(-1.0, 1.0),
        sigma=0.1,
        growth=lambda x, total: 1 - 0.05 * norm2(x) - total,
        interactions={"total": hd.Interaction(1)},
        neumann=(-1, 1),
        tspan=(0, np.inf),
    )
    mass = solve(density, rtol=2e-2).mass()
    # Without selection the mass would be 1.
    assert abs(mass.value - rates[-1]) < mass.error < (1 - rates[-1]) / 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_front_that_a_kernel_drives(seed):
    grid, spacing, _ = create_grid(-12, 12, 480)
    kernel = np.exp(-((grid[:, None] - grid) ** 2) / 0.32) * spacing / np.sqrt(0.32 * np.pi)
    u = integrate_ode(lambda _, u: 2 * kernel @ u - u * (0.5 + u), np.exp(-(grid**2)), 3)
    problem = hd.PIDEProblem(
        lambda x: tf.exp(-norm2(x)),
        lambda u: -u * (0.5 + u),
        integral=hd.Expectation(lambda u_y: 2 * u_y, KERNEL),
        sigma=0,
        x0=[3.5],
        tspan=(0, 3),
    )
    solution = solve(problem, rtol=2e-2, seed=seed)
    assert_right(solution, np.interp(3.5, grid, u), 2e-2)
    with pytest.warns(hd.CoverageWarning):
        assert min(solution(t, grid[:, None]).min() for t in (0.2, 1.0, 3.0)) == 0
