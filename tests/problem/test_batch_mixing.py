"""A forgotten axis or a complex result is refused however flat the function is near x0."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._equation import batch_mixing
from highdim_tf._equation.equation import Equation

relu = tf.nn.relu
CUBE = hd.UniformSampling(-1, 1)


def bind(dim=3, **changes):
    settings = {"g": lambda x: x[..., 0], "sigma": 20, "x0": [100] * dim, "tspan": (0, 1)}
    return Equation(hd.PIDEProblem(**settings | changes), "float32")


def window(value):
    """Return a window function that is too narrow for any trial point to hit."""
    return tf.cast(tf.abs(value - 137) < 1e-3, value.dtype)


def on_host(function):
    return lambda x: tf.numpy_function(function, [x], x.dtype)


MIXING = [
    ("g", {"g": lambda x: relu(x[0] - 120), "dim": 1}),
    ("g", {"g": lambda x: relu(tf.reduce_mean(x) - 130)}),
    ("g", {"g": lambda x: window(tf.norm(x))}),
    ("g", {"g": lambda x: x[..., 0] + window(tf.reduce_max(x))}),
    ("g", {"g": lambda x: x[..., 0] * window(x[0, 1])}),
    ("g", {"g": lambda x: x[..., 0] + relu(50 - tf.reduce_min(x)) * 1e-6}),
    ("g", {"g": lambda x: relu(tf.cumsum(x)[..., -1] - 2000)}),
    ("g", {"g": lambda x: relu(x[::-1, 0] - 200)}),
    ("g", {"g": lambda x: x[..., 1] + relu(x[:1, 0] - 200)}),
    ("g", {"g": lambda x: relu(tf.sort(x, 0)[..., 0] - 200)}),
    ("g", {"g": tf.function(lambda x: relu(tf.reduce_mean(x) - 130))}),
    ("g", {"g": tf.function(lambda x: x[..., 0] + relu(50 - tf.reduce_min(x)))}),
    ("g", {"g": on_host(lambda x: np.float32(max(x.mean() - 130, 0)))}),
    ("g", {"g": lambda x, k: relu(x[..., 0] - k[0]), "parameters": {"k": (120, 130)}}),
    ("f", {"f": lambda u: -u + relu(tf.reduce_max(u) - 500)}),
    ("f", {"f": lambda grad_u: relu(tf.norm(grad_u) - 5)}),
    ("f", {"f": lambda t, u: tf.where(t > 0.9, tf.reduce_mean(u), u)}),
    ("h of integral", {"integral": hd.Integral(lambda y, u_y: u_y * window(y[0, 0]), CUBE)}),
    ("obstacle", {"obstacle": lambda x: relu(80 - tf.reduce_mean(x))}),
    ("mu", {"mu": lambda x: relu(x[0] - 150)}),
    ("mu", {"mu": lambda x: [x[..., 1], window(x[0, 0]), 0]}),
    ("sigma", {"sigma": lambda x: tf.minimum(tf.norm(x), 20)}),
    ("jumps rate", {"jumps": hd.Jumps(lambda x: window(x[0, 0]), CUBE)}),
    ("jumps apply", {"jumps": hd.Jumps(1, CUBE, lambda x, z: x + relu(z[0] - 5))}),
]


@pytest.mark.parametrize(("label", "changes"), MIXING)
def test_forgotten_axis_is_rejected(label, changes):
    with pytest.raises(ValueError, match=f"^{label} gives a point a value that depends"):
        bind(**changes)


def shifted_log_sum_exp(x):
    top = tf.reduce_max(x)
    return top + tf.math.log(tf.reduce_sum(tf.exp(x - top), -1))


def newton_root(x):
    def step(root):
        return [(root + x[..., 0] / root) / 2]

    def unsettled(root):
        return tf.reduce_any(tf.abs(root**2 - x[..., 0]) > 1e-3)

    return tf.while_loop(unsettled, step, [x[..., 0]])[0]


@pytest.mark.parametrize(
    "changes",
    [
        {"g": shifted_log_sum_exp},
        {"g": newton_root},
        {"g": lambda x: 1 + 0 * tf.reduce_sum(x)},
        {"g": lambda x: tf.map_fn(tf.reduce_max, x)},
        {"g": lambda x: tf.vectorized_map(tf.reduce_max, x)},
        {"g": lambda x: tf.reduce_sum(tf.transpose(x), 0)},
        {"g": lambda x: tf.reduce_max(tf.stack([x[..., 0], x[..., 1]]), 0)},
        {"g": lambda x: tf.sort(x)[..., 1]},
        {"g": lambda x: tf.math.real(tf.exp(tf.complex(0.0, x[..., 0])))},
        {"g": tf.function(lambda x: tf.sqrt(200 - x[..., 0]))},
        {"g": tf.function(lambda x: tf.sin(x @ np.float32([[1], [2], [3]])))},
        {"g": tf.function(lambda x: tf.gather(tf.range(200.0), tf.cast(x[..., 0], tf.int32)))},
        {"g": tf.function(lambda x: 2.0)},
        {"g": on_host(lambda x: np.log(x[:, 0]))},
        {"sigma": lambda x: tf.ones_like(x[0])},
        {"sigma": lambda x: tf.eye(tf.shape(x)[-1])},
        {"mu": lambda x: 0 * x},
    ],
)
def test_unusual_functions_of_one_point_pass(changes):
    bind(**changes)


def test_usual_functions_are_not_probed_at_distant_points(monkeypatch):
    monkeypatch.setattr(
        batch_mixing, "_mixes_at_large_scales", lambda *_: pytest.fail("It was tried.")
    )
    layer = keras.layers.Dense(1)
    bind(
        g=lambda x: tf.reduce_logsumexp(tf.cumsum(x, -1), -1) + tf.nn.softmax(x)[:, 0],
        f=lambda t, x, u, k: tf.reduce_sum(x * u[..., None], -1) * k + tf.sin(t),
        obstacle=lambda x: layer(x),
        mu=lambda x: [x[..., 1], 1, 0],
        parameters={"k": (0, 1)},
    )


@pytest.mark.parametrize(
    ("label", "changes"),
    [
        ("g", {"g": lambda x: tf.exp(tf.complex(0.0, x[..., 0]))}),
        ("g", {"g": lambda x: 1j}),
        ("f", {"f": lambda u: tf.cast(u, tf.complex64)}),
        ("sigma", {"sigma": lambda: np.emath.sqrt([1, -1, 1])}),
        ("mu", {"mu": lambda x: [x[..., 0], 1j, 0]}),
    ],
)
def test_complex_result_is_rejected(label, changes):
    with pytest.raises(ValueError, match=f"^{label} returned complex numbers"):
        bind(**changes)
