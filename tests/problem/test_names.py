"""Names that Python normalises, names that collide in an export, and private names."""

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from tests.support import solve

# In source code, the identifier spelled with MICRO becomes MU.
MICRO, MU = "\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}"
HEAT = {"sigma": 0.1, "x0": [0], "tspan": (0, 1)}


def test_parameter_is_found_under_either_spelling():
    problem = hd.PIDEProblem(lambda x, μ: x[..., 0] + μ, parameters={MICRO: (1, 2)}, **HEAT)
    solution = solve(problem, rtol=3e-2)
    assert list(problem.parameters) == [MICRO]
    for name in (MICRO, MU):
        assert solution(1, **{name: 1.8}) == pytest.approx(1.8, rel=0.03)
        assert solution.gradient(1, wrt=name, μ=1.5) == pytest.approx(1, rel=0.1)
    estimate = hd.estimate(problem, solution, parameters={MU: 1.2}, seed=0)
    assert estimate.value == pytest.approx(1.2, rel=0.02)
    paths = hd.simulate(problem, paths=400, parameters={MU: 1.2}, seed=0)
    assert paths.payoff.mean() == pytest.approx(1.2, rel=0.02)


@pytest.mark.slow
def test_component_and_integral_key_are_found_under_either_spelling():
    integral = {"\N{LATIN SMALL LIGATURE FI}": hd.Expectation(lambda: 1.0, hd.NormalSampling(1))}
    components = {MICRO: {"g": 2}, "b": {"g": 1, "f": lambda μ, fi: μ + fi, "integral": integral}}
    system = hd.PIDESystem(components, **HEAT)
    solution = solve(system, rtol=3e-2)
    assert solution[MU] is solution[MICRO]
    assert solution["b"].value == pytest.approx(4, rel=0.03)
    assert hd.estimate(system, solution, component=MU, seed=0).value == pytest.approx(2, rel=0.01)


def test_two_spellings_of_one_name_are_rejected():
    with pytest.raises(ValueError, match="same Python identifier"):
        hd.PIDEProblem(1, parameters={MICRO: (1, 2), MU: (1, 2)}, **HEAT)
    with pytest.raises(ValueError, match="already taken"):
        hd.PIDEProblem(1, parameters={"\N{FULLWIDTH LATIN SMALL LETTER X}": (1, 2)}, **HEAT)
    with pytest.raises(ValueError, match="rename one"):
        hd.PIDESystem({MICRO: {"g": 1}, MU: {"g": 1}}, **HEAT)


@pytest.mark.slow
def test_ambiguous_export_outputs_are_separated_by_a_dot(tmp_path):
    components = {"heat": {"g": lambda x: 1 + 3 * x[..., 0]}, "heat_grad": {"g": 7}}
    solve(hd.PIDESystem(components, **HEAT), rtol=2e-2).export(tmp_path)
    signature = tf.saved_model.load(tmp_path).signatures["serving_default"]
    outputs = signature(t=tf.constant(1.0), x=tf.zeros([1, 1]))
    for name, expected in {"heat_u": 1, "heat.grad_u": 3, "heat_grad.u": 7}.items():
        np.testing.assert_allclose(outputs[name], expected, atol=0.1)


def test_unknown_argument_message_omits_private_names():
    events = [hd.Event([0.5], value=lambda typo: typo)]
    with pytest.raises(ValueError, match=r"It may name t, x, u; give"):
        solve(hd.PIDESystem({"a": {"g": 1}, "b": {"g": 2}}, events=events, **HEAT))
