"""The optimum over the control, against closed forms and brute force."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.optimize import lsq_linear

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from tests.support import norm2

INF = np.inf
MIXING = np.float32(np.eye(4) + 0.6 * np.cos(np.arange(16) ** 2).reshape(4, 4))


def total(x):
    return tf.reduce_sum(x, -1)


def build_control_problem(f, control, mu=lambda control: control, dim=4, **changes):
    arguments = {"sigma": 0.5, "x0": [0.3] * dim, "tspan": (0, 1), "control": control}
    return hd.PIDEProblem(norm2, f, mu, **arguments | changes)


def box(low, high, size=4):
    return hd.Control([low] * size, [high] * size)


def minimise_on_grid(cost, push, low, high):
    grid = np.linspace(low, high, 20_001)
    return lambda x, p: grid[np.argmin(cost(grid) + p[..., None] * push(grid), -1)]


def least_squares(x, p):
    targets = -np.linalg.solve(MIXING, p.T).T
    return np.array([lsq_linear(MIXING.T, item, (-1, 1), "bvls").x for item in targets])


def huber(control):
    return total(tf.where(tf.abs(control) < 3, control**2 / 2, 3 * tf.abs(control) - 4.5))


# The problem, the optimal control for each point and gradient, and whether it has a closed form.
CASES = {
    "quadratic": (
        build_control_problem(lambda control: norm2(control - 0.5), box(-1, 1)),
        lambda x, p: (0.5 - p / 2).clip(-1, 1),
        True,
    ),
    "bang-bang": (
        build_control_problem(None, box(-1, 2)),
        lambda x, p: np.where(p > 0, -1, 2),
        True,
    ),
    "concave": (
        build_control_problem(lambda control: -norm2(control), box(-1, 2)),
        lambda x, p: np.where(p > 1, -1, 2),
        True,
    ),
    "coupled and free": (
        build_control_problem(
            lambda control: total(tf.tensordot(control, MIXING, 1) ** 2) / 2, box(-INF, INF)
        ),
        lambda x, p: -p @ np.linalg.inv(MIXING @ MIXING.T),
        True,
    ),
    "coupled in a box": (
        build_control_problem(lambda control: norm2(control @ MIXING) / 2, box(-1, 1)),
        least_squares,
        False,
    ),
    "a price that varies": (
        build_control_problem(lambda x, control: total((1 + x**2) * control**2), box(-INF, INF)),
        lambda x, p: -p / (2 + 2 * x**2),
        False,
    ),
    "quartic": (
        build_control_problem(lambda control: total(control**4) / 4, box(-INF, INF)),
        lambda x, p: -np.cbrt(p),
        False,
    ),
    "a kink": (
        build_control_problem(lambda control: total(tf.abs(control) + control**2 / 2), box(-5, 5)),
        lambda x, p: (-np.sign(p) * np.maximum(np.abs(p) - 1, 0)).clip(-5, 5),
        False,
    ),
    "quadratic only near 0": (
        build_control_problem(huber, box(-9, 9)),
        lambda x, p: np.where(np.abs(p) < 3, -p, -9 * np.sign(p)),
        False,
    ),
    "singular at an end": (
        build_control_problem(lambda control: total(control * tf.math.log(control)), box(0, INF)),
        lambda x, p: np.exp(-1 - p),
        False,
    ),
    "several valleys in each entry": (
        build_control_problem(
            lambda control: norm2(control) / 9, box(-3, 3), lambda control: tf.sin(2 * control)
        ),
        minimise_on_grid(lambda a: a**2 / 9, lambda a: np.sin(2 * a), -3, 3),
        False,
    ),
    "a heading": (
        build_control_problem(
            None,
            hd.Control(-np.pi, np.pi),
            lambda control: [tf.cos(control[..., 0]), tf.sin(control[..., 0])],
            dim=2,
        ),
        lambda x, p: np.arctan2(-p[:, 1:], -p[:, :1]),
        False,
    ),
    "a smooth norm": (
        build_control_problem(lambda control: tf.square(norm2(control)) / 4, box(-INF, INF)),
        lambda x, p: -p / np.linalg.norm(p, axis=1, keepdims=True) ** (2 / 3),
        False,
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_hamiltonian_optimum_and_gradient_match_reference(name):
    problem, best, is_closed = CASES[name]
    equation = Equation(problem, "float32")
    x, p = np.float32(np.random.default_rng(1).normal(0, 2, (2, 200, problem.dim)))
    hamiltonian, inputs = equation.hamiltonian, {"x": x, "grad_u": p}
    assert hamiltonian.is_searched != is_closed
    actual = hamiltonian.policy("control", **inputs)[0].numpy()
    assert ((problem.control.low <= actual) & (actual <= problem.control.high)).all()

    def height(control):
        return hamiltonian.objective("value", **inputs, control=np.float32(control))[0].numpy()

    excess = (height(actual) - height(best(x, p))) / (1 + np.abs(height(actual)))
    assert excess.mean() < 2e-5 and excess.max() < 2e-3
    drift = hamiltonian.mu.traced("value", x=x, control=actual)[0] - equation.diffusion.mu(0, x)
    np.testing.assert_allclose(equation.source.f.traced("d_grad_u", **inputs)[0], drift, atol=1e-5)


def test_audit_detects_a_minimum_that_the_search_misses():
    def f(control):
        return total(control**2 - 2 * tf.exp(-(((control - 0.53) / 0.01) ** 2)))

    hamiltonian = Equation(
        build_control_problem(f, hd.Control(-1, 1), dim=1), "float32"
    ).hamiltonian
    zeros = np.zeros((3, 1), np.float32)
    gap = tf.function(hamiltonian.compute_search_gap, autograph=False)(
        {"x": zeros, "grad_u": zeros}
    )
    np.testing.assert_allclose(gap, 1.719, atol=2e-3)


@pytest.mark.parametrize(
    ("f", "control"),
    [
        (lambda control: -norm2(control), box(0, INF)),
        (lambda control: norm2(control), hd.Control([-INF] * 4, INF, maximize=True)),
        (lambda control: control[..., 0] * control[..., 1], box(-INF, INF)),
        (None, box(-INF, INF)),
        (lambda control: total(tf.sqrt(1 + control**2)) / 9, box(-INF, INF)),
    ],
)
def test_unbounded_hamiltonian_raises(f, control):
    with pytest.raises(ValueError, match="Hamiltonian is unbounded"):
        hd.solve(build_control_problem(f, control), seed=0)


def test_unsupported_control_is_rejected():
    usual = build_control_problem(lambda control: norm2(control), box(-1, 1))
    crowd = {"crowd": hd.Expectation(lambda u_y: u_y, hd.NormalSampling(1))}
    for changes, message in [
        ({"sigma": lambda control: control, "integral": crowd["crowd"]}, "reads u at y"),
        ({"f": None, "mu": 1}, "none of mu, sigma and f names it"),
        ({"control": None}, "unknown argument 'control'"),
        ({"control": (0, 1)}, r"must be Control\(low, high\)"),
        ({"control": box(-1, 1, 3)}, "mu returned shape"),
        ({"parameters": {"control": (0, 1)}}, "already taken"),
        ({"f": lambda control, crowd: crowd * norm2(control), "integral": crowd}, "on an integral"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            hd.solve(usual.replace(**changes))
    with pytest.raises(ValueError, match="Control needs low < high"):
        hd.Control(1, 0)
    Equation(
        usual.replace(
            control=None, mu=0, f=lambda control: control, parameters={"control": (0, 1)}
        ),
        "float32",
    )
