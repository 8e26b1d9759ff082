"""Coupled equations, against Fourier integrals, finite differences and exact solutions."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy.linalg import expm

import highdim_tf as hd
from benchmarks.suite import systems
from tests.support import BUMP, assert_right, growing_bump, norm2, relative_rms, solve


def assert_components_within_bounds(solution, expected_values, within):
    assert solution.converged
    for build_component, expected in zip(solution.values(), expected_values, strict=True):
        assert_right(build_component, expected, within)


@pytest.fixture(scope="module")
def predation():
    return solve(systems.predation(10), rtol=3e-3)


@pytest.mark.slow
def test_predator_and_prey_matches_reference(predation):
    assert_components_within_bounds(predation, systems.predation_values(10), 3e-3)
    for build_component in predation.values():
        assert build_component(1) == pytest.approx(build_component.value, rel=1e-5)
        assert build_component.gradient(1).shape == (10,)
        assert build_component.covers(1)


@pytest.mark.slow
def test_system_solution_is_saved_pickled_and_exported(predation, tmp_path):
    x = np.float32(np.random.default_rng(0).normal(0, 0.3, (5, 10)))
    predation.save(tmp_path / "saved")
    predation["prey"].save(tmp_path / "prey")
    predation.export(tmp_path / "model")
    served = tf.saved_model.load(tmp_path / "model").signatures["serving_default"]
    outputs = served(t=tf.constant(0.5), x=x)
    for name, build_component in predation.items():
        u = build_component(0.5, x)
        for copy in (hd.load(tmp_path / "saved"), pickle.loads(pickle.dumps(predation))):
            assert copy[name].error == build_component.error
            np.testing.assert_array_equal(copy[name](0.5, x), u)
        np.testing.assert_allclose(outputs[f"{name}_u"], u, 1e-4)
        np.testing.assert_allclose(
            outputs[f"{name}_grad_u"], build_component.gradient(0.5, x), atol=1e-4
        )
        np.testing.assert_allclose(
            build_component.networks[len(build_component.ts) // 2](x)[:, 0], u, 1e-4
        )
    assert hd.load(tmp_path / "prey")(0.5) == predation["prey"](0.5)


def test_call_in_three_regimes_matches_reference():
    expected_values = systems.regimes_values()
    np.testing.assert_allclose(expected_values, [10.617444, 12.458553, 14.505122], atol=1e-6)
    assert_components_within_bounds(solve(systems.regimes(), rtol=1e-2), expected_values, 1e-2)


@pytest.mark.slow
def test_gradients_and_integrals_of_other_components_match_reference():
    system, expected = systems.waves(3)
    assert_components_within_bounds(
        solve(system, rtol=3e-2), expected(1, system.problems["a"].x0), 3e-2
    )


@pytest.mark.slow
def test_fast_exchange_between_unequal_scales_matches_reference():
    system = hd.PIDESystem(
        {
            "a": {"g": lambda x: 1e5 * tf.cos(x[..., 0]), "f": lambda a, b: 2e6 * b - 20 * a},
            "b": {"g": 0, "f": lambda a, b: 1e-4 * a - 10 * b, "sigma": 1},
        },
        sigma=0.2,
        x0=[0.3],
        tspan=(0, 1),
    )
    expected_values = expm(np.array([[-20.02, 20], [10, -10.5]]))[:, 0] * [1e5, 1] * np.cos(0.3)
    assert_components_within_bounds(solve(system, rtol=2e-2), expected_values, 2e-2)
    with pytest.raises(ValueError, match=r"exchange at a rate of 14\.1.*lower dt"):
        solve(system, dt=0.25)


@pytest.mark.slow
def test_per_component_dynamics_over_region_and_parameter_match_reference():
    """Each component multiplies a wave by a number, so a matrix exponential solves it."""
    jumps = hd.Jumps(1, tfp.distributions.Normal(0.0, 0.5))
    system = hd.PIDESystem(
        {
            "still": {"f": lambda moving, leak: leak * moving, "sigma": [[0.3], [0.4]]},
            "moving": {"f": lambda u, still: still - u, "sigma": 0.5, "jumps": jumps},
        },
        g=lambda x: tf.cos(x[..., 0]),
        x0_sample=hd.UniformSampling([-1, -1], [1, 1]),
        tspan=(0, 0.5),
        parameters={"leak": (0, 1)},
    )
    solution, x = solve(system, rtol=2e-2), np.random.default_rng(0).uniform(-1, 1, (300, 3))
    x, leak = x[:, :2], np.abs(x[:, 2])
    rates = [[[-0.045, item], [1, -1.125 + np.expm1(-0.125)]] for item in leak]
    expected_values = expm(0.5 * np.array(rates)).sum(2).T * np.cos(x[:, 0])
    for build_component, expected in zip(solution.values(), expected_values, strict=True):
        assert (
            relative_rms(build_component(0.5, x, leak=leak), expected)
            < 1.6 * build_component.region_error
            < 0.04
        )


@pytest.mark.slow
def test_switching_matches_finite_differences():
    """At this price the plant starts up at once."""
    solution = solve(systems.plant(0.6, dates=4), rtol=1e-2)
    assert_components_within_bounds(solution, systems.plant_values(0.6, 4), 1e-2)
    np.testing.assert_array_equal(solution["off"].exercise(0.5, [0.0, 1.0]), [False, True])
    on, off = (item(0.5, 1.0) for item in solution.values())
    assert on - off == pytest.approx(systems.START_UP, abs=1e-5)
    assert solution["off"].gradient(0.5, 1.0) == pytest.approx(1.5, abs=0.1)


@pytest.mark.slow
def test_switches_chain_within_one_date():
    system = hd.PIDESystem(
        {
            "first": {"obstacle": lambda second: second - 0.1},
            "second": {"obstacle": lambda third: third - 0.2},
            "third": {"f": lambda x: x[..., 0] ** 2},
        },
        g=0,
        sigma=1,
        x0=[2],
        tspan=(0, 1),
        terminal=True,
        exercise_times=[0.5],
    )
    # From t = 1/2 the third earns x^2 / 2 + 1 / 8, which nearly always pays for both switches.
    x, weights = np.polynomial.hermite_e.hermegauss(200)
    later = (2 + x / np.sqrt(2)) ** 2 / 2 + 1 / 8
    expected_values = [
        np.average(np.maximum(later - cost, 0), weights=weights) for cost in (0.3, 0.2)
    ]
    assert_components_within_bounds(solve(system, rtol=1e-2), [*expected_values, 4.5], 1e-2)


@pytest.mark.slow
def test_per_component_dirichlet_values_and_events_match_reference():
    """Each component is its boundary value plus a multiple of one cosine; an event halves one."""

    def build_component(level, **arguments):
        boundary = hd.Dirichlet(hd.Box(-1, 1), level)
        return {
            "g": lambda x: level + tf.cos(np.pi / 2 * x[..., 0]),
            "dirichlet": boundary,
        } | arguments

    harvest = hd.Event([0.25], value=lambda u: 1 + (u - 1) / 2)
    system = hd.PIDESystem(
        {
            "a": build_component(0.0, f=lambda b: b - 1, sigma=0.5),
            "b": build_component(1.0, f=lambda a: -a, sigma=1, events=[harvest]),
        },
        x0=[0.4],
        tspan=(0, 0.5),
    )
    flow = expm(0.25 * (np.array([[0, 1], [-1, 0]]) - np.pi**2 / 8 * np.diag([0.25, 1])))
    expected_values = [0, 1] + flow @ np.diag([1, 0.5]) @ flow.sum(1) * np.cos(0.2 * np.pi)
    solution = solve(system, rtol=1e-2)
    assert_components_within_bounds(solution, expected_values, 1e-2)
    assert [item(0.5, 1.0) for item in solution.values()] == [0, 1]


def test_one_component_is_a_single_equation(tmp_path):
    bump = growing_bump()
    system = hd.PIDESystem(
        {"bump": {"f": lambda bump: 0.5 * bump}}, g=bump.g, sigma=9, x0=bump.x0, tspan=(0, 1)
    )
    first, again = (
        solve(system.replace(sigma=0.5), rtol=1e-2, checkpoint_dir=tmp_path) for _ in range(2)
    )
    assert_components_within_bounds(first, [BUMP], 1e-2)
    assert again["bump"].value == first["bump"].value
    with pytest.raises(KeyError, match="The components are"):
        first["u"]


GBM = hd.GeometricBrownianMotion(0, 0.2)


@pytest.mark.parametrize(
    ("components", "message"),
    [
        ({}, "components must be a dict"),
        ({"a": growing_bump()}, "'a' must be a dict of PIDEProblem arguments"),
        ({"a": {"sgima": 1}}, "'a' has the unknown argument 'sgima'"),
        ({"u": {}, "v": {}}, "the name 'u' is already taken"),
        ({"a b": {}}, "cannot be a Python argument name"),
        ({"a": {}, "grad_a": {}}, "needs the argument name 'grad_a'"),
        ({"a": {}, "b": {"parameters": {"a_y": (0, 1)}}}, "needs the argument name 'a_y'"),
        ({"a": {}, "b": {"x0": [0, 0, 0]}}, "same dimension, got {'a': 2, 'b': 3}"),
        ({"a": {}, "b": {"sigma": [1, 2, 3]}}, "In the component 'b': sigma has shape"),
        ({"a": {}, "b": {"tspan": (0, 2)}}, "'a' and 'b' differ in tspan"),
        ({"a": {}, "b": {"neumann": (0, 2)}}, "differ in the box of neumann"),
        ({"a": {}, "b": {"sigma": None, "process": GBM}}, "differ in the kind of process"),
        ({"a": {"f": lambda c: c}, "b": {}}, "f of 'a' has the unknown argument 'c'"),
        ({"a": {"f": lambda b_y: b_y}, "b": {}}, "f of 'a' has the unknown argument 'b_y'"),
        ({"a": {}, "b": {"f": lambda grad_a: grad_a}}, "f of 'b' returned shape"),
        ({"a": {"obstacle": lambda b: -b}, "b": {}}, "An obstacle must not fall"),
        ({"a": {"obstacle": lambda a: a}}, "obstacle of 'a' has the unknown argument 'a'"),
        ({"a": {"dirichlet": hd.Dirichlet(hd.Box(0, 2))}, "b": {}}, "differ in the domain"),
        ({"a": {"control": hd.Control(0, 1)}}, "A PIDESystem cannot have control"),
    ],
)
def test_invalid_systems_are_rejected(components, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hd.solve(hd.PIDESystem(components, g=norm2, sigma=1, x0=[1, 1], tspan=(0, 1)))


@pytest.mark.parametrize(
    "solver", [hd.DeepBSDE(), hd.MultilevelPicard(), hd.DeepSplitting(maxiters=9)]
)
def test_only_least_squares_fits_a_system(solver):
    with pytest.raises(ValueError, match="PIDESystem"):
        hd.solve(systems.predation(2), solver)
