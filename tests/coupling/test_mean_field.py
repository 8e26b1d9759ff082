"""Mean-field games and McKean-Vlasov equations, against ODEs and closed forms."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
from scipy.integrate import quad, solve_bvp
from scipy.special import erf
from scipy.stats import foldnorm

import highdim_tf as hd
from highdim_tf._problem.samplers import get_distributions
from tests.support import assert_right, norm2, solve

START, SIGMA = 1.0, 0.5


def create_mean_field(mean=START, **interactions):
    initial = get_distributions().MultivariateNormalDiag([mean], [0.3])
    return hd.MeanField(initial, {name: hd.Interaction(k) for name, k in interactions.items()})


def create_game(attraction=0.5, x0=0.6, **changes):
    """Return a game in which the population's mean enters f, g and mu."""
    arguments = {
        "g": lambda x, centre: norm2(x - centre / 4) / 2,
        "f": lambda x, control, centre: norm2(control) / 2 + norm2(x - attraction * centre),
        "mu": lambda control, centre: control + 0.3 * centre,
        "control": hd.Control(-np.inf, np.inf),
        "mean_field": create_mean_field(centre=lambda y: y),
    }
    return hd.PIDEProblem(**arguments | changes, sigma=SIGMA, x0=[x0], tspan=(0, 1), terminal=True)


def solve_game_odes(attraction=0.5, x0=0.6):
    """Return the value and the final mean of `create_game`, where u = p x^2 / 2 + b x + c."""

    def compute_derivatives(t, unknowns):
        p, b, _, mean = unknowns
        cost = (attraction * mean) ** 2 - b**2 / 2 + 0.3 * mean * b + SIGMA**2 * p / 2
        linear = p * b - 0.3 * mean * p + 2 * attraction * mean
        return np.array([p**2 - 2, linear, -cost, (0.3 - p) * mean - b])

    def compute_conditions(first, last):
        return [last[0] - 1, last[1] + last[3] / 4, last[2] - last[3] ** 2 / 32, first[3] - START]

    times = np.linspace(0, 1, 50)
    result = solve_bvp(compute_derivatives, compute_conditions, times, np.ones((4, 50)), tol=1e-7)
    assert result.success
    return result.y[:3, 0] @ [x0**2 / 2, x0, 1], result.y[3, -1]


def create_uncontrolled(g, f=None, **changes):
    arguments = {"sigma": 1.0, "x0": [0.5], "tspan": (0, 1), "terminal": True}
    return hd.PIDEProblem(g, f, **arguments | changes)


@pytest.fixture(scope="module")
def game():
    return solve(create_game(), rtol=2e-2)


def test_game_matches_its_riccati_equations(game):
    assert_right(game, solve_game_odes()[0], within=2e-2)
    assert any(each.topic == "fixed_point" for each in game.stats.decisions)


@pytest.mark.slow
def test_game_population_simulation_saving_and_export(game, tmp_path):
    assert isinstance(game.population, hd.DensitySolution)
    mean = game.population.mean()
    assert mean.converged
    assert abs(mean.value[0] - solve_game_odes()[1]) <= 1.6 * mean.error[0]
    assert game.population.expectation(lambda x: x[:, 0]).error >= 0.5 * mean.error[0]
    game.save(tmp_path / "game.hdtf")
    game.population.save(tmp_path / "population.hdtf")
    assert hd.load(tmp_path / "population.hdtf").mean().error == pytest.approx(mean.error)
    for copy in (hd.load(tmp_path / "game.hdtf"), pickle.loads(pickle.dumps(game))):
        assert copy.population.mean().error == pytest.approx(mean.error)
        assert copy.policy(0.5, [0.4]) == game.policy(0.5, [0.4])
    payoff = hd.simulate(create_game(), copy, seed=0).payoff
    assert payoff.mean() == pytest.approx(game.value, abs=4 * payoff.std() / 100 + game.error)
    game.export(tmp_path / "export")
    assert tf.saved_model.load(str(tmp_path / "export")).signatures


@pytest.mark.slow
@pytest.mark.parametrize(("attraction", "x0"), [(-8.0, 0.6), (0.5, -3.0)])
def test_game_with_strong_repulsion_or_distant_x0(attraction, x0):
    solution = solve(create_game(attraction, x0), rtol=1e-2)
    assert_right(solution, solve_game_odes(attraction, x0)[0], within=1e-2)


@pytest.mark.slow
def test_game_with_a_kernel_that_names_x():
    problem = create_game(
        f=lambda control, offset: norm2(control) / 2 + norm2(offset),
        mean_field=create_mean_field(centre=lambda y: y, offset=lambda x, y: x - y / 2),
    )
    assert_right(solve(problem, rtol=1e-2), solve_game_odes()[0], within=1e-2)


@pytest.mark.slow
def test_game_without_equilibrium_reports_no_bound():
    problem = create_game(
        g=lambda x, centre: tf.reduce_sum(x * tf.sign(centre - START - 0.1), -1),
        f=lambda control: norm2(control) / 2,
        mu=lambda control: control,
    )
    with pytest.warns(hd.ConvergenceWarning, match="did not settle"):
        assert solve(problem, rtol=1e-2).error == np.inf


@pytest.mark.slow
def test_interaction_in_sigma_with_jumps():
    # The second moment solves v' = v / 4 + 2 * 0.09.
    problem = create_uncontrolled(
        norm2,
        sigma=lambda moment: tf.sqrt(moment) / 2,
        jumps=hd.Jumps(2.0, get_distributions().Normal([0.0], 0.3)),
        mean_field=create_mean_field(moment=lambda y: y**2),
    )
    assert_right(solve(problem, rtol=2e-2), 0.25 + (1.09 + 0.72) * np.expm1(0.25), within=2e-2)


@pytest.mark.slow
def test_dirichlet_boundary_removes_the_population():
    problem = create_uncontrolled(
        0.0,
        lambda mass: mass,
        dirichlet=hd.Dirichlet(hd.Box(0, np.inf)),
        mean_field=hd.MeanField([[START]], {"mass": hd.Interaction(1.0)}),
    )
    solution = solve(problem, rtol=2e-2)
    expected = quad(lambda t: erf(0.5 / np.sqrt(2 * t)) * erf(START / np.sqrt(2 * t)), 0, 1)[0]
    assert_right(solution, expected, within=2e-2)
    mass = solution.population.mass()
    assert abs(mass.value - erf(START / np.sqrt(2))) <= 1.6 * mass.error


@pytest.mark.slow
def test_neumann_boundary_reflects_the_population():
    problem = create_uncontrolled(
        lambda x, centre: x[..., 0] + centre[..., 0],
        neumann=(0, np.inf),
        mean_field=hd.MeanField([[0.0]], {"centre": hd.Interaction(lambda y: y)}),
    )
    expected = foldnorm.mean(0.5) + foldnorm.mean(0)
    assert_right(solve(problem, rtol=2e-2), expected, within=2e-2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminal": False}, "terminal=True"),
        ({"x0": [0, 0]}, "1 dimensions, but x0 has 2"),
        ({"obstacle": 0.0}, "cannot be combined with obstacle"),
        ({"x0_sample": hd.UniformSampling(0, 1)}, "give x0 alone"),
        ({"sigma": lambda control: control}, "a sigma that names control"),
        ({"mu": lambda u, control: u[..., None] * control}, "a mu that names u"),
        ({"mean_field": create_mean_field(centre=lambda y: y, spare=1.0)}, "'spare'"),
    ],
)
def test_unsupported_problem_raises_value_error(changes, message):
    with pytest.raises(ValueError, match=message):
        solve(create_game().replace(**changes))


def test_unsupported_calls_raise_value_error(game):
    with pytest.raises(ValueError, match="MultilevelPicard cannot solve"):
        solve(create_game(), hd.MultilevelPicard())
    with pytest.raises(ValueError, match="has no estimate"):
        hd.estimate(create_game(), game)
    with pytest.raises(ValueError, match="needs its own solution"):
        hd.simulate(create_game())
    with pytest.raises(ValueError, match="PIDESystem cannot have a mean_field"):
        hd.PIDESystem({"a": {"g": 1.0}}, mean_field=create_game().mean_field)
