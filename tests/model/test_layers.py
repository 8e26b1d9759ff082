"""The layers that u is made of."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from highdim_tf._equation.equation import Equation
from highdim_tf._model import bodies, features
from highdim_tf._model.links import Link, LogLink
from highdim_tf._model.time_basis import TimeBasis
from highdim_tf._model.value_function import ValueFunction
from highdim_tf._solution import migration
from tests.support import growing_bump

DOUBLE = {"dtype": "float64"}
WHEN = tf.constant([0.4, 0.4, 0.4], tf.float64)
X = np.random.default_rng(1).uniform(0, 2, (200, 3))


def every_layer(log_link=False, stopping=None, units=5):
    rng = np.random.default_rng(0)

    def random(*shape):
        return rng.normal(0, 0.4, shape)

    rights = {"obstacle": lambda x: tf.sin(3 * x[..., 0]) + 1.5} if stopping else {}
    rights |= {"exercise_times": [0.5]} if stopping == "dates" else {}
    equation = Equation(growing_bump(terminal=True, **rights), "float64")
    inputs = features.Features(
        **DOUBLE,
        centre=random(3),
        inverse_scale=random(3),
        bias=random(6),
        payoff=features.Payoff(**DOUBLE, kernel=random(6)),
        logarithm=features.LogCoordinates(**DOUBLE, floor=np.array([0.3, 0.3, -1])),
        blocks=[
            features.PolynomialSums(**DOUBLE, kernel=list(random(4, 3, 6))),
            features.SoftExtremes(**DOUBLE, kernel=random(4, 6), rate=1.5 + random(3)),
            features.SoftExtremes(
                **DOUBLE, kernel=random(3, 6), rate=1.5 + random(3), octaves=3, signs=[-1]
            ),
            migration.PairProducts(
                **DOUBLE, kernel=random(3, 6), left=random(3, 3), right=random(3, 3)
            ),
        ],
    )
    hidden = [
        bodies.TanhUnits(**DOUBLE, kernel=random(6, units), bias=random(units)),
        migration.DeepUnits(
            **DOUBLE, kernels=[random(9, 4), random(4, 4)], biases=list(random(2, 4))
        ),
    ]
    model = ValueFunction.from_g(
        equation, TimeBasis.from_nodes(equation, np.linspace(0, 1, 5)), inputs
    )
    return model.replace(
        body=bodies.LinearHeads(**DOUBLE, units=hidden, heads=random(5, 10 + units, 3)),
        link=LogLink(**DOUBLE, active=log_link, ceiling=1.0),
    )


def evaluate_model(model, gradient=False):
    def both(weights, x):
        actual = model.approximant.evaluate(weights, x, WHEN, gradient)
        return actual | ({"automatic": tf.gradients(actual["u"], x)[0]} if gradient else {})

    return tf.function(both, autograph=False)(model.tensors, tf.constant(X))


@pytest.mark.parametrize("stopping", [None, "american", "dates"])
@pytest.mark.parametrize(("log_link", "deep"), [(False, False), (True, False), (True, True)])
@pytest.mark.slow
def test_analytic_gradient_equals_automatic_differentiation(log_link, deep, stopping):
    model = every_layer(log_link, stopping)
    if not deep:
        body = model.body.replace(units=model.body.units[:1], heads=model.body.heads[:, :11])
        model = model.replace(body=body, link=model.link if log_link else Link(**DOUBLE))
    actual = evaluate_model(model, gradient=True)
    np.testing.assert_allclose(actual["gradient"], actual["automatic"], atol=1e-10)
    if stopping == "american":
        np.testing.assert_allclose(actual["reward"], np.sin(3 * X[:, 0]) + 1.5)
        np.testing.assert_allclose(
            actual["u"], np.maximum(actual["continuation"], actual["reward"])
        )


def test_model_runs_as_a_keras_model_on_its_own_variables():
    model = every_layer(True, "dates")
    expected = evaluate_model(model)["u"]
    with tf.GradientTape() as tape:
        u = model(X, WHEN)["u"]
    np.testing.assert_allclose(u, expected)
    assert isinstance(model, keras.Model)
    assert len(model.weights) == len(model.arrays)
    gradients = tape.gradient(u, model.trainable_weights)
    assert len(gradients) == 7
    assert all(np.any(tf.convert_to_tensor(gradient)) for gradient in gradients)
    model.shift_initial_value(1.0, np.e)
    assert model.body.get_step(0)["heads"][0, 0] == every_layer().body.heads[0, 0, 0] + 1


def test_architecture_ignores_numbers_and_sizes_but_not_layers():
    small, wide = every_layer(), every_layer(True, units=9)
    assert small.approximant.fingerprint == wide.approximant.fingerprint
    fewer = small.replace(features=small.features.replace(logarithm=None))
    assert fewer.approximant.fingerprint != small.approximant.fingerprint
    actual = small.approximant.evaluate(wide.tensors, tf.constant(X), WHEN)
    np.testing.assert_allclose(actual["u"], evaluate_model(wide)["u"])


def test_inside_marks_the_truncation_radius():
    model = every_layer()
    radius = evaluate_model(model)["features"][:, features.RADIUS]
    model.assign(truncation_radius=np.median(radius))
    np.testing.assert_array_equal(evaluate_model(model)["inside"], radius < np.median(radius))


class LinearTimeBody(bodies.Body):
    """A body with no weights per step: u = rate * s * g."""

    rate: bodies.Trained

    def call(self, inputs, instants):
        return [(self.rate * item.s * inputs.g)[:, None] * [1, 0, 0] for item in instants]


def test_custom_body_needs_only_one_subclass():
    model = every_layer().replace(body=LinearTimeBody(**DOUBLE, rate=2.0))
    again = ValueFunction.from_state(model.to_state(), model.approximant.graphs)
    actual, g = evaluate_model(again, gradient=True), np.exp(-(X**2).sum(1) / 2)
    np.testing.assert_allclose(actual["u"], 0.8 * g)
    np.testing.assert_allclose(actual["gradient"], -0.8 * g[:, None] * X)
