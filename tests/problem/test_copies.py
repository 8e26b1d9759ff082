"""Problems and solvers pickle and deep-copy as far as the user's own functions do."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from highdim_tf._problem.samplers import get_distributions
from tests.support import norm2, solve

COPIES = pytest.mark.parametrize(
    "copied",
    [copy.deepcopy, lambda original: pickle.loads(pickle.dumps(original))],
    ids=["deepcopy", "pickle"],
)


def neighbour(u_y):
    return u_y


def reaction(u, mean, rate):
    return rate * (mean - u)


def build_full_problem():
    return hd.PIDEProblem(
        g=2,
        f=reaction,
        x0=[1, 2],
        tspan=(0, 1),
        process=hd.GeometricBrownianMotion(0, [0.1, 0.2], [[1, 0.5], [0.5, 1]]),
        x0_sample=hd.UniformSampling(1, [2, 3]),
        integral={"mean": hd.Expectation(neighbour, hd.NormalSampling(0.1, shifted=True))},
        neumann=(0, np.inf),
        breakpoints=[0.3],
        obstacle=1,
        exercise_times=[0.5],
        parameters={"rate": (0, 1)},
        jumps=hd.Jumps(1, get_distributions().Normal(0.0, 0.1)),
    )


@COPIES
def test_copy_has_the_same_equation_and_is_immutable(copied):
    original = build_full_problem()
    counterpart = copied(original)
    assert Equation(counterpart, "float32").fingerprint == Equation(original, "float32").fingerprint
    assert not any(
        array.flags.writeable for array in (counterpart.x0, counterpart.process.correlation)
    )
    with pytest.raises(TypeError):
        counterpart.parameters["rate"] = (0, 2)


def test_captured_tensors_do_not_change_the_fingerprint():
    """Otherwise a checkpoint would be rejected by the solve that wrote it."""

    def fingerprint():
        level, other, table = tf.constant(2.0), tf.constant(3.0), tf.range(500.0)
        rates = [tf.Variable(0.1), tf.Variable(0.2)]

        def f(t, x, u):
            with tf.name_scope("scope"):
                grown = level * tf.cond(t > 0.5, lambda: other * u, lambda: rates[0] * u)
            return grown + table[7] * rates[1] * norm2(x)

        return Equation(hd.problems.hjb(2).replace(f=f), "float32").fingerprint

    assert len({fingerprint() for _ in range(6)}) == 1


@pytest.mark.parametrize("name", hd.problems.names())
def test_catalogue_pickles(name):
    original = hd.problems.get(name, dim=2)
    counterpart = pickle.loads(pickle.dumps(original))
    assert Equation(counterpart, "float32").fingerprint == Equation(original, "float32").fingerprint


@COPIES
def test_solvers_keep_their_settings(copied):
    network = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    solver = hd.DeepSplitting(network, optimizer=keras.optimizers.SGD(0.3), maxiters=(9, 3))
    counterpart = copied(solver)
    equation = Equation(hd.problems.hjb(2), "float32")
    assert counterpart.fingerprint(equation) == solver.fingerprint(equation)
    for other in (
        hd.DeepSplitting(order=1),
        hd.DeepBSDE(maxiters=5),
        hd.MultilevelPicard(levels=3),
    ):
        assert repr(copied(other)) == repr(other)


def solve_for_value(problem, solver):
    return solve(problem, solver, rtol=3e-2).value


@pytest.mark.slow
def test_process_pool_gives_the_same_answers():
    problems = [hd.problems.hjb(3), hd.PIDEProblem(norm2, 0.5, sigma=1, x0=[0], tspan=(0, 1))]
    solvers = [hd.DeepSplitting(), hd.MultilevelPicard()]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        actual = pool.map(solve_for_value, problems, solvers)
        assert list(actual) == list(map(solve_for_value, problems, solvers, strict=True))
