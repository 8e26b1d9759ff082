"""Integrands that return vectors, and a sigma that names an integral."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.integrate import solve_ivp

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from tests.support import assert_right, norm2, solve


def create_moment_problem(dim, **changes):
    """Return u_t = moment . grad u + ..., where `moment` is the mean of y u(y) for a normal y."""
    moment = hd.Expectation(lambda y, u_y: y * u_y[..., None], hd.NormalSampling(1.0))
    arguments = {"sigma": 0.5, "x0": [0.5] * dim, "tspan": (0, 0.5), "integral": {"moment": moment}}
    slopes = np.arange(1, dim + 1, dtype=np.float32)
    return hd.PIDEProblem(lambda x: tf.reduce_sum(slopes * x, -1), **arguments | changes)


@pytest.mark.parametrize(
    ("dim", "f", "expected"),
    [
        (2, lambda x, moment: tf.reduce_sum([1.0, 10.0] * x * moment, -1), 16),
        (1, lambda x, moment: tf.reduce_sum(x * moment, -1), 1),
        (1, lambda u, moment: u * moment, 2),
    ],
)
def test_source_receives_the_entries_of_a_vector_in_order(dim, f, expected):
    source = Equation(create_moment_problem(dim, f=f), "float32").source
    inputs = {"x": tf.fill([3, dim], 0.5), "u": tf.ones(3)}
    integrals = [tf.fill([3], 2.0 + index) for index in range(dim)]
    np.testing.assert_allclose(source.evaluate(inputs, integrals), [expected] * 3)


@pytest.mark.slow
def test_vector_integral_in_f_and_mu():
    # u = a . x + c has moment = a, so a' = a and c' = |a|^2.
    problem = create_moment_problem(
        3, f=lambda x, moment: tf.reduce_sum(x * moment, -1), mu=lambda moment: moment
    )
    expected = 3 * np.exp(0.5) + 7 * np.expm1(1)
    assert_right(solve(problem, rtol=2e-2), expected, within=2e-2)


@pytest.mark.slow
def test_sigma_that_names_a_vector_integral(tmp_path):
    # u = a |x|^2 + c, with a' = -a / 2. The entries of `means` are 2 a + c and a + c / 4.
    def integrand(y, u_y):
        return tf.stack([u_y, u_y * y[..., 0] ** 2 / 4], -1)

    problem = hd.PIDEProblem(
        norm2,
        lambda u, means: -u / 2 + means[..., 1] / 2,
        sigma=lambda means: tf.sqrt(tf.abs(means)) / 2,
        x0=[0.3, 0],
        tspan=(0, 1),
        integral={"means": hd.Expectation(integrand, hd.NormalSampling(1.0))},
    )

    def compute_derivatives(t, unknowns):
        a, c = unknowns
        first, second = 2 * a + c, a + c / 4
        return [-a / 2, a * (first + second) / 4 - c / 2 + second / 2]

    expected = solve_ivp(compute_derivatives, (0, 1), [1, 0], rtol=1e-8).y[:, -1] @ [0.09, 1]
    solution = solve(problem, rtol=2e-2)
    assert_right(solution, expected, within=2e-2)
    solution.save(tmp_path / "solution.hdtf")
    assert hd.simulate(problem, hd.load(tmp_path / "solution.hdtf"), seed=0).payoff.std() > 0


@pytest.mark.slow
def test_sigma_that_names_the_mass_between_dirichlet_boundaries():
    # u = a sin(x) has the mass 2 a, so a' = -2 a^2 if sigma^2 is twice the mass.
    problem = hd.PIDEProblem(
        lambda x: tf.sin(x[..., 0]),
        sigma=lambda mass: tf.sqrt(2 * tf.abs(mass)),
        x0=[1.0],
        tspan=(0, 0.5),
        dirichlet=hd.Dirichlet(hd.Box(0, np.pi)),
        integral={"mass": hd.Integral(lambda u_y: u_y, hd.UniformSampling(0, np.pi))},
    )
    assert_right(solve(problem, rtol=2e-2), np.sin(1) / 2, within=2e-2)


@pytest.mark.slow
def test_sigma_that_names_a_shifted_integral():
    problem = hd.PIDEProblem(
        lambda x: tf.exp(-norm2(x)),
        sigma=lambda average: (0.3 + average**2)[..., None],
        x0=[0.2],
        tspan=(0, 1),
        integral={"average": hd.Expectation(lambda u_y: u_y, hd.NormalSampling(0.5, shifted=True))},
    )
    x, spacing = np.linspace(-6, 6, 121, retstep=True)
    kernel = np.exp(-2 * np.subtract.outer(x, x) ** 2) * spacing * np.sqrt(2 / np.pi)

    def compute_derivatives(t, u):
        return (0.3 + (kernel @ u) ** 2) ** 2 / 2 * np.pad(np.diff(u, 2), 1) / spacing**2

    expected = solve_ivp(compute_derivatives, (0, 1), np.exp(-(x**2)), rtol=1e-6).y[62, -1]
    assert_right(solve(problem, rtol=2e-2), expected, within=2e-2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dim": 33, "mu": lambda moment: moment}, "returns 33 entries"),
        ({}, "'moment', which f does not name"),
        ({"sigma": lambda moment: moment, "obstacle": 0.0}, "an integral cannot be combined"),
        (
            {
                "sigma": lambda mass: mass,
                "integral": {"mass": hd.Integral(lambda u_y: u_y, hd.NormalSampling(1.0))},
            },
            "extends over all of space",
        ),
    ],
)
def test_unsupported_integral_raises_value_error(changes, message):
    with pytest.raises(ValueError, match=message):
        solve(create_moment_problem(**{"dim": 2} | changes))
