"""The functions of a `PIDESystem` may take `**components`."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from scipy.linalg import expm

import highdim_tf as hd
from highdim_tf._equation.component_keywords import expand_component_keywords
from highdim_tf._equation.system import SystemEquation

SHARED = {"g": 1.0, "sigma": 0.5, "x0": [0.3], "tspan": (0, 1)}


def create_system(**arguments):
    """Return a system of the components a, b and c, of which b has `arguments`."""
    return hd.PIDESystem({"a": {}, "b": arguments, "c": {}}, **SHARED)


def compute_exchange(rates, **components):
    return sum(rate * value for rate, value in zip(rates, components.values(), strict=True))


def test_linear_exchange_matches_matrix_exponential():
    """With g = amplitude * cos(x), u(1, x) = expm(rates - sigma^2 / 2) amplitudes cos(x)."""
    rates = np.array([[-0.9, 0.2, 0.5], [0.6, -0.3, 0.1], [0.1, 0.4, -0.7]])
    amplitudes, sigmas = np.array([1.0, 2.0, 0.5]), np.array([0.2, 0.5, 0.8])
    components = {
        name: {
            "g": lambda x, amplitude=amplitudes[index]: amplitude * tf.cos(x[..., 0]),
            "f": partial(compute_exchange, rates[index].tolist()),
            "sigma": sigmas[index],
        }
        for index, name in enumerate(["west", "centre", "east"])
    }
    solution = hd.solve(hd.PIDESystem(components, **SHARED), rtol=1e-2, seed=0)
    expected = expm(rates - np.diag(sigmas**2) / 2) @ amplitudes * np.cos(0.3)
    assert solution.converged
    np.testing.assert_allclose([solution[name].value for name in components], expected, 1e-2)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["plain", "tf_function"])
def test_only_used_components_are_coupled(wrap):
    names = [f"patch{index}" for index in range(5)]

    def create_source(index):
        return wrap(lambda u, **patches: patches[names[index - 1]] - u)

    components = {name: {"f": create_source(index)} for index, name in enumerate(names)}
    equation = SystemEquation(hd.PIDESystem(components, **SHARED), "float32")
    assert equation.coupling.partners.tolist() == [[4], [0], [1], [2], [3]]


def test_all_components_are_coupled_if_usage_cannot_be_traced():
    def compute_source(t, **components):
        if t < 0.5:
            return components["a"]
        else:
            return components["c"]

    equation = SystemEquation(create_system(f=compute_source), "float32")
    assert equation.coupling.partners[1].tolist() == [0, 2]


def test_keywords_are_the_undeclared_components_in_order():
    received = set()

    def compute_source(t, x, u, grad_a, b, rate=2.0, **components):
        received.add(("f", *components))
        return rate * components["c"]

    def compute_integrand(a_y, **components):
        received.add(("h", *components))
        return a_y * components["c"]

    def compute_obstacle(**components):
        received.add(("obstacle", *components))
        return tf.reduce_max(list(components.values()), 0) - 0.1

    integral = [hd.Expectation(compute_integrand, hd.NormalSampling(0.1))]
    system = create_system(f=compute_source, integral=integral, obstacle=compute_obstacle)
    assert SystemEquation(system, "float32").is_switching
    assert received == {("f", "a", "c"), ("h", "a", "b", "c"), ("obstacle", "a", "c")}


def test_keywords_with_leading_underscore_receive_nothing():
    problem = create_system(f=lambda u, **_: -u).problems["b"]
    assert expand_component_keywords(problem, "b", ["a", "b", "c"]).f is problem.f


def test_unknown_component_raises_value_error():
    with pytest.raises(ValueError, match=r"(?s)f of 'b' failed.*'missing'"):
        SystemEquation(create_system(f=lambda **components: components["missing"]), "float32")
