"""Bad input is refused by name before any training, and odd but valid input works."""

import functools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._simulation.engine import Engine
from tests.support import BUMP, assert_right, growing_bump, norm2, ones, solve, solve_loosely

CUBE = hd.UniformSampling(-1, 1)
BAD_PROBLEMS = [
    ({"g": None}, "g must be a function"),
    ({"g": lambda x: x}, "g returned shape"),
    ({"g": lambda x: tf.reduce_sum(x**2)}, "g gives a point a value that depends"),
    ({"g": lambda x: tf.reduce_sum(x, 0)}, "g returned shape"),
    ({"g": lambda x: np.exp(x).sum(-1)}, "g cannot be traced.*tf.exp"),
    ({"g": lambda x: norm2(x) * math.nan}, "g returned NaN"),
    ({"g": lambda t, x: t}, "g has the unknown argument 't'"),
    ({"f": lambda u, x: u * x}, "f (failed|returned shape)"),
    ({"f": lambda u, x: u * norm2(x)[:, None]}, "f returned shape"),
    ({"f": lambda u, x: u * tf.reduce_max(x)}, "f gives a point a value that depends"),
    ({"f": lambda u, du: u}, "f has the unknown argument 'du'"),
    ({"f": lambda u: np.sin(u)}, "f cannot be traced"),
    ({"f": lambda t, u: math.sin(t) * u}, "f cannot be traced"),
    ({"f": lambda u: tf.maximum(0, u)}, "f cannot be traced. Write whole numbers as floats"),
    ({"f": lambda u: max(u, 0)}, "f failed.*tf.maximum"),
    ({"f": lambda x, u: norm2(x * u)}, r"f failed.*u\[..., None\]"),
    ({"f": lambda u, z: u}, "sigma\\^T grad_u"),
    ({"f": math.inf}, "f holds NaN or infinity"),
    ({"g": lambda x: x.sum(-1)}, "g failed.*tf.reduce_sum"),
    ({"g": lambda x: 2 * (x[..., 0] > 1)}, "g failed.*tf.cast"),
    ({"sigma": lambda x: x[..., :2]}, "sigma returned shape"),
    ({"sigma": [1, 2]}, "sigma has shape"),
    ({"sigma": np.ones((2, 3))}, "sigma has shape"),
    ({"sigma": None}, "sigma is missing"),
    ({"sigma": "0.1"}, "sigma must hold real numbers"),
    ({"mu": math.nan}, "mu holds NaN"),
    ({"mu": lambda y: y}, "mu has the unknown argument 'y'"),
    ({"x0": [0, math.nan, 0]}, "x0 holds NaN"),
    ({"x0": None}, "x0 is missing"),
    ({"x0": [[0, 0], [0, 0]]}, "x0 must be a number or a flat list"),
    ({"x0": None, "x0_sample": CUBE}, "x0_sample does not tell the dimension"),
    ({"neumann": (0.5, 1)}, "x0 lies outside the neumann box"),
    ({"neumann": (1, -1)}, "neumann needs low < high"),
    ({"neumann": (0, 1), "x0_sample": CUBE}, "x0_sample lies outside"),
    ({"tspan": (1, 1)}, "tspan needs t0 < t1"),
    ({"tspan": (1, 0)}, "terminal=True"),
    ({"tspan": 1}, "tspan must be a pair"),
    ({"tspan": (0, math.nan)}, "tspan holds NaN"),
    ({"terminal": "no"}, "terminal must be True or False"),
    ({"breakpoints": [2]}, "breakpoints must lie within tspan"),
    ({"exercise_times": [1]}, "exercise_times needs an obstacle"),
    ({"process": hd.OrnsteinUhlenbeck(1, 0, 1)}, "process takes the place of mu and sigma"),
    ({"integral": lambda u_y: u_y}, "integral must be Integral"),
    ({"integral": hd.Integral(lambda uy: uy, CUBE)}, "h of integral has the unknown argument"),
    ({"integral": hd.Integral(lambda u: u, hd.NormalSampling([1, 1]))}, "draws 2 coordinates"),
    ({"integral": {"total": hd.Integral(lambda u_y: u_y, CUBE)}}, "which f does not name"),
    ({"parameters": {"u": (0, 1)}}, "'u' is already taken"),
    ({"parameters": {"rate": (0, 1)}}, "no function names it"),
]


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(Engine, "run", lambda *_, **__: pytest.fail("Work began."))


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(("changes", "message"), BAD_PROBLEMS, ids=[m for _, m in BAD_PROBLEMS])
def test_invalid_problem_is_rejected(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(growing_bump(**changes))


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize("dim", [1, 2, 3, 4, 7, 8])
def test_wrong_axis_is_caught_whatever_the_dimension(dim):
    with pytest.raises(ValueError, match=r"^g "):
        solve(growing_bump(dim, g=lambda x: tf.reduce_sum(x, 0)))


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    "option",
    [
        {"dt": 0},
        {"dt": 1e-9},
        {"rtol": -1},
        {"rtol": 0},
        {"atol": math.nan},
        {"seed": 0.5},
        {"dtype": "int32"},
        {"max_seconds": 0},
        {"strategy": "gpu"},
        {"verbose_rate": 0},
        {"callbacks": [print]},
        {"solver": hd.DeepSplitting},
    ],
    ids=str,
)
def test_invalid_option_is_rejected(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        hd.solve(growing_bump(), **option)


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    "setting",
    [
        {"order": 3},
        {"mc_draws": 0},
        {"mc_draws": 10**8},
        {"maxiters": (1, 2, 3)},
        {"learning_rates": [1e-3, -1]},
        {"optimizer": "gradient ascent"},
        {"network": "dense"},
        {"explore_drift": [1, 2]},
    ],
    ids=str,
)
def test_invalid_setting_is_rejected(setting):
    with pytest.raises((ValueError, TypeError), match=next(iter(setting))):
        solve(growing_bump(), hd.DeepSplitting(**setting))


@pytest.mark.usefixtures("no_training")
def test_network_with_two_outputs_is_rejected():
    with pytest.raises(ValueError, match=r"network must map \[batch, 3\] to \[batch, 1\]"):
        solve(growing_bump(), hd.DeepSplitting(keras.Sequential([keras.layers.Dense(2)])))


@pytest.mark.usefixtures("no_training")
def test_sizes_above_the_limits_are_rejected_with_the_requirement():
    with pytest.raises(ValueError, match="200,000 dimensions; the limit is 100,000"):
        growing_bump(200_000)
    with pytest.raises(ValueError, match=r"would need 51\.\d GB"):
        solve(growing_bump(10_000), dt=2e-4)


@pytest.mark.parametrize("correlation", [-0.9, [[1, 2, 0], [2, 1, 0], [0, 0, 1]], 2 * np.eye(3)])
def test_impossible_correlation_is_rejected(correlation):
    with pytest.raises(ValueError, match="correlation must"):
        growing_bump(sigma=None, process=hd.GeometricBrownianMotion(0, 1, correlation))


def test_nan_from_g_on_the_paths_raises_naming_g():
    with pytest.raises(ValueError, match="g is NaN or infinite"):
        solve(growing_bump(g=lambda x: tf.math.log(x[..., 0])))


def branching(t, u):
    if t < 0:
        return u
    return 0.5 * u


@pytest.mark.parametrize(
    "changes",
    [
        {"g": lambda point: tf.exp(-norm2(point) / 2)[..., None]},
        {"f": functools.partial(lambda u, rate: rate * u, rate=0.5), "mu": 0},
        {"f": lambda u, t=0.5, **_: t * u, "x0": tf.constant([0.3] * 3), "tspan": np.array([0, 1])},
        {"sigma": np.float16(0.5) * np.eye(3, dtype=np.float16)},
        {"sigma": lambda: [0.5] * 3},
        {"sigma": lambda x: 0.5 * ones(x)},
        {"sigma": lambda x: 0.5 * tf.eye(3, 5, batch_shape=tf.shape(x)[:-1])},
        {"g": lambda x: tf.exp(-norm2(tf.linalg.matvec(np.eye(3), x)) / 2)},
        {"f": branching},
        {"f": tf.function(lambda u: 0.5 * u)},
        {"f": lambda u: tf.numpy_function(lambda v: 0.5 * v, [u], u.dtype)},
        {
            "g": lambda x: tf.py_function(
                lambda v: np.exp(-(v.numpy() ** 2).sum(1) / 2), [x], x.dtype
            )
        },
    ],
)
@pytest.mark.slow
def test_equivalent_argument_forms_give_the_same_answer(changes):
    assert_right(solve(growing_bump(**changes), rtol=3e-3), BUMP, 3e-3)


def test_numbers_are_treated_as_constant_functions():
    assert_right(solve(growing_bump(g=2, f=0.5)), 2.5)


def test_lists_of_entries_make_a_drift_and_a_matrix():
    # X0 gains the integral of X1 and the noise X1 dW, where X1 = 2 + t. Transposed, X1 would.
    problem = hd.PIDEProblem(
        g=lambda x: x[..., 0] ** 2,
        mu=lambda x: [x[..., 1], 1],
        sigma=lambda x: [[0, x[..., 1]], [0, 0.0]],
        x0=[1, 2],
        tspan=(0, 1),
    )
    assert_right(solve(problem, rtol=3e-3), 3.5**2 + 19 / 3, 3e-3)


def test_problem_is_frozen_and_copies_its_arrays():
    x0 = np.zeros(3)
    problem = growing_bump(x0=x0)
    x0[0] = 1
    assert problem.x0[0] == 0
    with pytest.raises(AttributeError):
        problem.sigma = 2
    assert problem.replace(sigma=2).sigma == 2


@pytest.mark.parametrize(("horizon", "dt", "steps"), [(0.3, 0.1, 3), (0.3, 5, 1), (1, 0.3, 4)])
def test_dt_is_a_maximum(horizon, dt, steps):
    problem = hd.PIDEProblem(norm2, lambda u: u, 0, 1, 0.5, (0, horizon))
    solution = solve_loosely(problem, dt=dt)
    np.testing.assert_allclose(solution.ts, np.linspace(0, horizon, steps + 1))
    assert_right(solution, math.exp(horizon) * (0.25 + horizon))


def test_public_names_and_reprs_are_stable():
    assert sorted(hd.__all__) == sorted(name for name in vars(hd) if not name.startswith("_"))
    problem = growing_bump(100, integral=hd.Integral(norm2, CUBE))
    assert "x0=<array [100]>" in repr(problem)
    assert "Integral(h=norm2, sampler=UniformSampling(low=-1, high=1))" in repr(problem)
    assert repr(hd.DeepSplitting(order=1)) == "DeepSplitting(order=1)"


def test_annotations_may_name_what_only_a_type_checker_imports():
    def g(x: Points) -> Values:  # noqa: F821
        return tf.reduce_sum(x * x, -1)

    def f(t: Time, u: Values) -> Values:  # noqa: F821
        if t < 0.5:
            return -u
        return 2 * u

    solution = hd.solve(hd.PIDEProblem(g, f, sigma=1, x0=[0, 0], tspan=(0, 1)), rtol=1e-2, seed=0)
    assert solution.value == pytest.approx(2 * np.exp(0.5), rel=1e-2)
