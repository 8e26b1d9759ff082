"""Other numbers and arrays in a problem reuse the traced kernels, and never give stale results."""

import pickle
from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import highdim_tf as hd
from highdim_tf._core.constants import get_code
from highdim_tf._core.traced import Traced
from highdim_tf._equation.equation import Equation
from highdim_tf._runtime import job
from highdim_tf._simulation import blocks, kernel_cache, model_eval
from highdim_tf._simulation.engine import Engine
from tests.support import growing_bump, growing_bump_truth, norm2, slow, solve_loosely


def create_bump(c, **changes):
    arguments = {"g": lambda x: tf.exp(-c * norm2(x) / 2), "f": lambda u: -0.4 * c * u**2}
    return growing_bump(2, **arguments | {"sigma": 0.5 * c} | changes)


def create_basket(c, **changes):
    weights, correlation = np.float32([0.4, 0.6 * c]), [[1, 0.3 * c], [0.3 * c, 1]]
    arguments = {
        "g": lambda x: tf.nn.relu(100 * c - tf.linalg.matvec(x, weights)),
        "f": lambda u: -0.05 * c * u,
        "process": hd.GeometricBrownianMotion(0.05 * c, [0.2, 0.3 * c], correlation),
    }
    return hd.PIDEProblem(**arguments | changes, x0=[100, 100], tspan=(0, 1), terminal=True)


def create_heston(c):
    def compute_sigma(x):
        root = tf.sqrt(tf.nn.relu(x[..., 1]))
        return [[root * x[..., 0], 0.0], [-0.2 * c * root, 0.3 * c * root]]

    return hd.PIDEProblem(
        g=lambda x: tf.nn.relu(x[..., 0] - 100 * c),
        mu=lambda x: [0.03 * c * x[..., 0], 1.5 * c * (0.04 - x[..., 1])],
        sigma=compute_sigma,
        x0=[100, 0.04],
        tspan=(0, 1),
        terminal=True,
    )


def create_control(c, cost, **changes):
    arguments = {"mu": lambda control: c * control, "control": hd.Control([-1, -1], [1, 1])}
    return create_bump(c, f=lambda control: c * cost(control), terminal=True, **arguments | changes)


def create_system(c):
    components = {
        "prey": {"f": lambda u, predator: c * u * (1 - predator)},
        "predator": {"f": lambda u, prey: 0.5 * c * u * (prey - 1), "sigma": 0.3 * c},
    }
    return hd.PIDESystem(
        components, g=lambda x: tf.exp(-c * norm2(x)), sigma=0.5 * c, x0=[0.3], tspan=(0, 1)
    )


def create_density(c):
    return hd.DensityProblem(
        tfp.distributions.Normal([0.0], 1.0),
        drift=lambda x: -c * x,
        sigma=0.5 * c,
        growth=lambda x, crowding: -0.2 * c * norm2(x) - crowding,
        interactions={"crowding": hd.Interaction(lambda x, y: tf.exp(-c * norm2(x - y)))},
        tspan=(0, 1),
    )


# Each maps a factor to a problem in which all kinds of coefficients depend on it.
PROBLEMS = {
    "reaction": create_bump,
    "basket": create_basket,
    "heston": create_heston,
    "system": create_system,
    "density": create_density,
    "matrices": lambda c: create_bump(
        c, mu=lambda x: x @ np.array([[-c, 0.2], [0.1, -c]]), sigma=[[0.5, 0.1 * c], [0, 0.4]]
    ),
    "mean_reversion": lambda c: create_bump(
        c, sigma=None, process=hd.OrnsteinUhlenbeck(c, [0.1, 0.2 * c], 0.5 * c)
    ),
    "exponent": lambda c: create_bump(c, f=lambda u: -(tf.abs(u) ** (1.3 * c))),
    "logarithm": lambda c: create_bump(
        c, g=lambda x: tf.exp(8 * c * x[..., 0]), f=lambda x, u: c * u * tf.sin(x[..., 1])
    ),
    "integral": lambda c: create_bump(
        c,
        integral=hd.Integral(lambda u, u_y: -c * u * u_y, hd.UniformSampling(-1, 1)),
        neumann=(-1, 1),
    ),
    "distribution": lambda c: create_bump(
        c, integral=hd.Expectation(lambda u_y: c * u_y, tfp.distributions.Laplace(0.1, 0.5 * c))
    ),
    "jumps": lambda c: create_bump(
        c, jumps=hd.Jumps(c, tfp.distributions.Normal(-0.2 * c, 0.3 * c))
    ),
    "dirichlet": lambda c: create_bump(c, dirichlet=hd.Dirichlet(hd.Box(-1, 1), 0.3 * c)),
    "robin": lambda c: create_bump(c, neumann=hd.Robin(-1, 1, lambda u: c * (0.5 - u))),
    "periodic": lambda c: create_bump(
        c, g=lambda x: c + tf.cos(x[..., 0]), periodic=(0, 2 * np.pi)
    ),
    "events": lambda c: create_bump(
        c, events=[hd.Event([0.5], move=lambda x: 0.8 * c * x, value=lambda u: c * u + 0.1)]
    ),
    "bermudan": lambda c: create_basket(
        c, obstacle=lambda x: 100 * c - x[..., 0] * 0.4 - x[..., 1] * 0.7, exercise_times=[0.5]
    ),
    "steady_state": lambda c: create_bump(
        c, f=lambda x, u: tf.exp(-c * norm2(x)) - 2 * c * u, tspan=(0, np.inf)
    ),
    "parameters": lambda c: create_bump(
        c, f=lambda u, rate: -c * rate * u**2, parameters={"rate": (0.2, 0.6)}
    ),
    "quadratic_control": lambda c: create_control(c, norm2),
    "control_in_sigma": lambda c: create_bump(
        c, sigma=lambda control: c * control, control=hd.Control(0.3, 0.5 * c), terminal=True
    ),
    "searched_control": lambda c: create_control(c, lambda a: tf.cosh(a[..., 0]) + norm2(a) ** 2),
}
# These kernels call graphs that `Equation.code_fingerprint` does not cover.
SPECIALISED_KERNELS = {"searched_control": {"_compute_gap"}}


@pytest.fixture
def traced_kernels(monkeypatch):
    """The names of the kernels that were traced, starting from an empty cache."""
    names, call_traced, kernel_class = [], blocks._call_traced, blocks.Kernel
    running = []

    def record_call(function, *arguments):
        running.append(function.__name__)
        return call_traced(function, *arguments)

    monkeypatch.setattr(blocks, "_call_traced", record_call)
    monkeypatch.setattr(blocks, "Kernel", lambda *a: names.append(running[-1]) or kernel_class(*a))
    # Fusing a step that has run often is a trace too, whatever the constants are.
    monkeypatch.setattr(blocks, "CALLS_BEFORE_FUSION", np.inf)
    monkeypatch.setattr(kernel_cache, "_cache", OrderedDict())
    return names


def create_engine(problem):
    return Engine(Equation(problem, "float32"), tf.distribute.get_strategy())


def compute_code(**changes):
    return get_code(Equation(growing_bump(2, **changes), "float32").code_fingerprint)


@pytest.mark.parametrize("xla", [False, True])
def test_nested_kernels_read_the_constants_of_the_calling_equation(xla, traced_kernels):
    def evaluate_nested(equation, x):
        return model_eval.evaluate_g(equation, x=x)

    engines = [create_engine(create_bump(c)) for c in (1.0, 2.0, 3.0)]
    # The inner kernel is traced for another equation than the outer one.
    engines[2].run(model_eval.evaluate_g, x=engines[2].tile_x0())
    values = [e.run(evaluate_nested, x=e.tile_x0(), xla=xla)["u"].values() for e in engines]
    np.testing.assert_allclose(np.ravel(values), np.exp(-0.09 * np.arange(1, 4)), 1e-6)
    assert len(traced_kernels) == 2 + xla


def test_kernel_that_calls_a_derived_graph_is_traced_for_each_value(traced_kernels):
    @blocks.block
    def add_sigma(equation, x):
        sigma = float(equation.problem.sigma)
        specs = equation.binder.make_specs(["x"])
        derived = Traced.from_function(lambda inputs: {"x": inputs["x"] + sigma}, specs)
        return {"x": derived("x", x=x)[0]}

    def call_nested(equation, x):
        return add_sigma(equation, x=x)

    for c in (1.0, 2.0, 1.0):
        engine = create_engine(create_bump(c))
        actual = engine.run(call_nested, x=engine.tile_x0())["x"].values()
        np.testing.assert_allclose(actual, 0.3 + 0.5 * c, 1e-6)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("mu", 0.0, 0.1),
        ("sigma", np.diag([0.5, 0.4]), [[0.5, 0.1], [0, 0.4]]),
        ("f", lambda u: 0.0 * u, lambda u: 0.1 * u),
        ("f", lambda u: u**2, lambda u: u**3),
        ("f", lambda u: u ** tf.cast(np.float64(2), u.dtype), lambda u: u**2.1),
        ("g", *(lambda x, n=n: norm2(x) * tf.reduce_sum(tf.range(n)) for n in (3.0, 4.0))),
    ],
)
def test_values_that_kernels_specialise_on_change_the_code(name, first, second):
    assert compute_code(**{name: first}) != compute_code(**{name: second})


def test_checkpoint_fingerprint_includes_the_constants():
    # The two functions agree at all trial points.
    first, second = (
        Equation(growing_bump(g=lambda x, c=c: tf.minimum(norm2(x), c)), "float32")
        for c in (50.0, 60.0)
    )
    assert first.fingerprint != second.fingerprint
    assert get_code(first.code_fingerprint) == get_code(second.code_fingerprint)


@pytest.mark.parametrize("name", slow(*PROBLEMS))
def test_second_solve_equals_one_in_an_empty_cache(name, traced_kernels, monkeypatch):
    def solve_all(c):
        result = solve_loosely(PROBLEMS[name](c), rtol=3e-2)
        if name == "density":
            return [result.mass().value, result.mass().error]
        solutions = result.values() if name == "system" else [result]
        return [(each.value, each.error) for each in solutions]

    monkeypatch.setattr(job, "DEFAULT_WORK", 2)
    first = solve_all(1.05)
    traced_kernels.clear()
    second, retraced = solve_all(1.08), list(traced_kernels)
    assert len(kernel_cache._cache) <= 2
    kernel_cache._cache.clear()
    np.testing.assert_array_equal(second, solve_all(1.08))
    assert not np.array_equal(first, second)
    assert set(retraced) <= SPECIALISED_KERNELS.get(name, set())


@pytest.mark.slow
def test_estimate_with_the_solution_of_other_constants(traced_kernels):
    def create_problem(rate):
        return growing_bump(f=lambda u: rate * u)

    solution = hd.solve(create_problem(0.45), rtol=1e-2, seed=0)
    hd.estimate(create_problem(0.48), solution, seed=0)
    traced_kernels.clear()
    actual = hd.estimate(create_problem(0.5), solution, seed=0)
    assert not traced_kernels
    assert actual.value == pytest.approx(growing_bump_truth(1, [0.3] * 3), rel=3e-3)


@pytest.mark.slow
def test_deferred_stages_files_and_exports_have_the_constants_of_their_solve(tmp_path):
    hd.solve(growing_bump(g=lambda x: tf.exp(-norm2(x) / 3), sigma=0.7), rtol=1e-2, seed=0)
    solution = hd.solve(growing_bump(), seed=0)
    hd.solve(growing_bump(f=lambda u: 0.1 * u, sigma=0.3), rtol=1e-2, seed=0)
    solution.export(tmp_path / "export")
    x = np.float32([[0.3] * 3])
    served = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    for t in (0.0, 1.0):
        values = solution(t, x), pickle.loads(pickle.dumps(solution))(t, x)
        values += (served(t=tf.constant(t), x=tf.constant(x))["u"],)
        np.testing.assert_allclose(np.ravel(values), growing_bump_truth(t, x[0]), 3e-3)
    np.testing.assert_allclose(solution.gradient(1), -0.24 * solution.value, 0.03)
