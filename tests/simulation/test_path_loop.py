"""`simulate_paths` with given increments, where the result is exact."""

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from highdim_tf._simulation.engine import Engine
from highdim_tf._simulation.noise import Noise
from highdim_tf._simulation.paths import PayoffAccumulator, simulate_paths

NODES = np.array([0, 0.5, 1])
# `[fine step, path]`, with two fine steps per step of `NODES`.
INCREMENTS = np.array([[0.1, -0.2], [0.2, 0.1], [-0.1, 0.4], [0.3, 0.1]])


def simulate_payoffs(poll=lambda: None, **arguments):
    problem = hd.PIDEProblem(
        lambda x: x[..., 0], sigma=1.0, x0=[1.0], tspan=(0, 1), terminal=True, **arguments
    )
    engine = Engine(Equation(problem, "float64"), tf.distribute.get_strategy())
    noise = Noise(np.linspace(0, 1, 5), [engine.to_device(row[:, None], 1) for row in INCREMENTS])
    x = engine.tile_x0(rows=2)
    return simulate_paths(engine, NODES, x, noise, PayoffAccumulator(), poll=poll).payoff


def test_steps_sum_fine_increments_and_apply_events_at_every_node():
    payoffs = simulate_payoffs(events=[hd.Event(NODES, move=lambda x: 2 * x)])
    expected = 2 * (2 * (2 + INCREMENTS[:2].sum(0)) + INCREMENTS[2:].sum(0))
    np.testing.assert_allclose(payoffs, expected)


def test_exited_paths_receive_the_boundary_value():
    boundary = hd.Dirichlet(hd.Box(-np.inf, 2), 7.0)
    np.testing.assert_allclose(simulate_payoffs(mu=10.0, dirichlet=boundary), 7)


def test_poll_runs_before_each_step_and_may_raise():
    results = iter([None])
    with pytest.raises(StopIteration):
        simulate_payoffs(poll=lambda: next(results))
