"""Wrapping a function must not change the structure that the solver detects, or its values."""

import gc
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._core.watched_variable import WatchedVariable
from highdim_tf._equation.determinism import is_deterministic
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.logarithm import build_log_g
from highdim_tf._equation.minimisers import QuadraticMinimiser

RATE = 0.05
U = np.float32([-1.5, 0.5, 2.0])
X = np.float32([[0.1, 0.2], [0.3, -0.4], [1.0, 2.0]])
jit_function = partial(tf.function, jit_compile=True)
each_wrapper = pytest.mark.parametrize("wrap", [tf.function, jit_function], ids=["graph", "xla"])


def create_equation(live=None, **changes):
    arguments = {"g": lambda x: x[..., 0], "sigma": 0.3, "x0": [1, 1], "tspan": (0, 1)}
    return Equation(hd.PIDEProblem(**arguments | changes), "float32", live)


def evaluate_source(equation):
    return equation.source.f.traced("value", "d_u", x=X, u=U)


def discount(rate, u):
    return -rate * u


class Discount:
    def __call__(self, u):
        return -RATE * u


class DiscountModule(tf.Module):
    def __init__(self):
        self.rate = tf.Variable(RATE)

    @tf.function(input_signature=[tf.TensorSpec(None)])
    def __call__(self, u):
        return -self.rate * u


class DiscountLayer(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(-RATE))

    def call(self, u):
        return self.dense(u[..., None])


def create_nested_function():
    inner = jit_function(discount)
    return tf.function(lambda u: inner(tf.constant(RATE), u / 2) + inner(RATE, u) / 2)


def create_compiled_layer():
    layer = DiscountLayer()
    return jit_function(lambda u: layer(u))


DISCOUNT_FACTORIES = {
    "tf_function": lambda: tf.function(lambda u: -RATE * u),
    "jit_compile": lambda: jit_function(lambda u: -RATE * u),
    "nested": create_nested_function,
    "partial": lambda: partial(discount, RATE),
    "partial_of_tf_function": lambda: partial(tf.function(discount), RATE),
    "tf_function_of_partial": lambda: tf.function(partial(discount, RATE)),
    "callable_object": Discount,
    "tf_module": DiscountModule,
    "keras_layer": DiscountLayer,
    "compiled_keras_layer": create_compiled_layer,
}


@pytest.mark.parametrize("name", DISCOUNT_FACTORIES)
def test_wrapped_discounting_is_affine(name):
    equation = create_equation(f=DISCOUNT_FACTORIES[name]())
    assert equation.is_affine
    assert equation.has_exact_steps
    np.testing.assert_allclose(evaluate_source(equation), [-RATE * U, [-RATE] * 3], 1e-6)


def test_function_from_saved_model_is_affine(tmp_path):
    tf.saved_model.save(DiscountModule(), str(tmp_path))
    module = tf.saved_model.load(str(tmp_path))
    equation = create_equation(f=lambda u: module(u))
    assert equation.is_affine
    np.testing.assert_allclose(evaluate_source(equation)[0], -RATE * U, 1e-6)


@each_wrapper
def test_wrapped_nonlinear_source_is_not_affine(wrap):
    equation = create_equation(f=wrap(lambda u: u * (1 - u)))
    assert not equation.is_affine
    np.testing.assert_allclose(evaluate_source(equation), [U * (1 - U), 1 - 2 * U], 1e-6)


@each_wrapper
def test_wrapped_quadratic_cost_has_closed_form_minimiser(wrap):
    equation = create_equation(
        mu=wrap(lambda control: control),
        f=wrap(lambda control: tf.reduce_sum(control**2, -1)),
        control=hd.Control([-np.inf] * 2, np.inf),
    )
    assert isinstance(equation.hamiltonian.minimiser, QuadraticMinimiser)


@each_wrapper
def test_logarithm_of_wrapped_exponential_does_not_underflow(wrap):
    equation = create_equation(g=wrap(lambda x: 2 * tf.exp(-tf.reduce_sum(x**2, -1))))
    (value,) = build_log_g(equation).traced("value", x=np.float32([[30, 40]]))
    np.testing.assert_allclose(value, [np.log(2) - 2500], 1e-6)


@each_wrapper
def test_coordinates_read_by_wrapped_function_are_detected(wrap):
    equation = create_equation(g=wrap(lambda x: tf.sin(x[..., 0])))
    assert is_deterministic(equation, np.array([False, True]))
    assert not is_deterministic(equation, np.array([True, False]))


@each_wrapper
def test_control_flow_in_wrapped_function_is_preserved(wrap):
    scale = tf.Variable(2.0)

    def compute_source(t, u):
        for _ in tf.range(2):
            u = 2 * u
        return scale * u if t < 0.5 else -u

    equation = create_equation(f=wrap(compute_source))
    traced = equation.source.f.traced
    assert not equation.is_affine
    for t, factor in [(0.25, 8), (0.75, -4)]:
        outputs = traced("value", "d_u", t=np.float32(t), x=X, u=U)
        np.testing.assert_allclose(outputs, [factor * U, [factor] * 3])


def test_source_with_differentiated_loop_can_be_analysed():
    def compute_source(u):
        return tf.while_loop(lambda count, _: count < 2, lambda i, v: (i + 1, v * v), (0, u))[1]

    assert not create_equation(f=compute_source).is_affine


def test_custom_gradient_in_wrapped_function_is_preserved():
    @tf.custom_gradient
    def round_with_unit_gradient(u):
        return tf.round(u), lambda cotangent: cotangent

    equation = create_equation(f=tf.function(lambda u: round_with_unit_gradient(u)))
    np.testing.assert_allclose(evaluate_source(equation), [np.round(U), [1] * 3])


def test_numpy_function_in_wrapped_function_is_differenced():
    f = tf.function(lambda u: tf.reshape(tf.numpy_function(np.sin, [u], u.dtype), tf.shape(u)))
    equation = create_equation(f=f)
    gc.collect()
    np.testing.assert_allclose(evaluate_source(equation), [np.sin(U), np.cos(U)], atol=1e-3)


def test_assertion_in_wrapped_function_is_preserved():
    @tf.function
    def compute_source(u):
        tf.debugging.assert_positive(u, "u must be positive")
        return -u

    equation = create_equation(f=compute_source)
    with pytest.raises(tf.errors.InvalidArgumentError, match="u must be positive"):
        evaluate_source(equation)


def test_function_with_xla_only_operation_stays_compiled():
    xla = pytest.importorskip("tensorflow.compiler.tf2xla.python.xla")
    traced = create_equation(mu=jit_function(lambda x: xla.sort(x))).diffusion.mu.bound.traced
    np.testing.assert_array_equal(traced("value", x=X)[0], np.sort(X))


def test_watched_variable_in_wrapped_function_stays_an_input():
    module = DiscountModule()
    watched = WatchedVariable(module.rate)
    equation = create_equation(watched, f=module)
    with watched.perturb(np.array(RATE)):
        np.testing.assert_allclose(evaluate_source(equation)[0], -2 * RATE * U, 1e-6)


def test_float32_cast_of_large_t_in_wrapped_function_raises_value_error():
    f = tf.function(lambda t, u: u * tf.cast(tf.sin(tf.cast(t, tf.float32)), u.dtype))
    with pytest.raises(ValueError, match="must take t in float64"):
        create_equation(f=f, tspan=(1.7e9, 1.7e9 + 1))


def test_fingerprint_of_wrapped_function_depends_only_on_content():
    def compute_fingerprint(rate):
        variable, weights = tf.Variable(rate), tf.constant([1.0, 2.0])
        f = tf.function(lambda x, u: -variable * u * tf.reduce_sum(weights * x, -1))
        return create_equation(f=f).code_fingerprint

    assert compute_fingerprint(0.1) == compute_fingerprint(0.1) != compute_fingerprint(0.2)
