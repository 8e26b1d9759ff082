"""`PIDELayer` against closed forms, eagerly, in `tf.function` and in `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from tests.support import growing_bump, relative_rms
from tests.workflow.support import (
    create_call_problem,
    create_competition_problem,
    differentiate_competition,
    price_call,
    solve_competition_exactly,
)


def test_value_and_gradients_in_tf_function():
    volatility = tf.Variable(0.3)
    layer = hd.PIDELayer(create_call_problem(volatility), seed=0)
    spots, strikes, upstream = np.array([[90, 100, 110], [100, 95, 105], [1, -0.5, 2]], "float32")

    @tf.function
    def differentiate(x):
        volatility.assign(0.2)
        with tf.GradientTape() as tape:
            tape.watch(x)
            u = layer(x, strike=strikes)
        return u, *tape.gradient(u, [x, volatility], tf.constant(upstream))

    u, by_x, by_volatility = differentiate(tf.constant(spots[:, None]))
    prices, deltas, vegas = price_call(spots, strikes, 0.2)
    assert relative_rms(u, prices) < 1e-2
    assert relative_rms(by_x[:, 0], upstream * deltas) < 3e-2
    assert float(by_volatility) == pytest.approx(upstream @ vegas, rel=3e-2)


@pytest.mark.slow
def test_nonlocal_equation_follows_its_variables():
    variables = [tf.Variable(value) for value in (0.8, 0.5, 0.9)]
    layer = hd.PIDELayer(create_competition_problem(*variables), rtol=3e-2, seed=0)
    x = np.array([0.3, 1.5, 2.5])
    layer(x[:, None])
    variables[0].assign(1.0)
    with tf.GradientTape() as tape:
        u = layer(x[:, None])
    values = np.array([1.0, 0.5, 0.9])
    assert relative_rms(u, solve_competition_exactly(*values, x)) < 3e-2
    expected = differentiate_competition(values, x).sum(1)
    assert relative_rms(np.array(tape.gradient(u, variables)), expected) < 9e-2


@pytest.mark.slow
def test_fit_recovers_the_volatility():
    volatility, strikes = tf.Variable(0.3), np.linspace(80, 120, 8)
    inputs = [keras.Input((1,)), keras.Input(())]
    layer = hd.PIDELayer(create_call_problem(volatility), seed=0)
    model = keras.Model(inputs, layer(inputs[0], strike=inputs[1]))
    model.compile(keras.optimizers.SGD(4e-4), "mse")
    model.fit(
        [np.full((8, 1), 100), strikes], price_call(100, strikes, 0.2)[0], epochs=6, verbose=0
    )
    assert float(volatility) == pytest.approx(0.2, rel=2e-2)


@pytest.mark.slow
def test_gradient_of_neural_volatility_matches_quadrature():
    """A volatility that depends on t alone acts through its RMS."""
    keras.utils.set_random_seed(0)
    network = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)]
    )

    def compute_volatility(t):
        return 0.2 + 0.1 * tf.tanh(network(tf.reshape(t, [-1, 1]))[:, 0])

    problem = create_call_problem(
        0.2, process=None, mu=lambda x: 0.05 * x, sigma=lambda t, x: compute_volatility(t) * x
    )
    layer, strikes = hd.PIDELayer(problem, seed=0), np.linspace(80, 120, 8)
    with tf.GradientTape(persistent=True) as tape:
        u = layer(np.full((8, 1), 100.0), strike=strikes)
        rms = tf.sqrt(tf.reduce_mean(compute_volatility(tf.range(0.005, 1, 0.01)) ** 2))
    actual, by_rms = (
        np.concatenate(list(map(np.ravel, tape.gradient(each, layer.trainable_weights))))
        for each in (u, rms)
    )
    assert relative_rms(actual, price_call(100, strikes, float(rms))[2].sum() * by_rms) < 3e-2


def test_weights_are_the_keras_variables_that_the_problem_reads():
    dense, frozen = keras.layers.Dense(3), tf.Variable(0.5, trainable=False)
    dense.build((None, 3))
    layer = hd.PIDELayer(growing_bump(mu=lambda x: dense(x), sigma=frozen))
    assert set(map(id, layer.trainable_weights)) == {id(dense.kernel), id(dense.bias)}
    assert [weight.value for weight in layer.non_trainable_weights] == [frozen]
    assert layer(keras.Input((3,))).shape == (None,)
    with pytest.raises(ValueError, match=r"x must have shape \[n, 3\]"):
        layer(np.zeros((2, 4)))
    with pytest.raises(TypeError, match="problem must be a PIDEProblem"):
        hd.PIDELayer(None)
