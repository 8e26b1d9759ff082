"""A control that switches makes the scheme one of first order."""

import pytest
import tensorflow as tf

import highdim_tf as hd
from benchmarks.suite import tuning
from highdim_tf._equation.equation import Equation
from tests.support import norm2, solve


def clipped(grad_u):
    push = tf.clip_by_value(-grad_u, -2, 2)
    return tf.reduce_sum(push**2 / 2 + push * grad_u, -1)


GRADIENT_TERM_PROBLEM = {"mu": lambda control: control, "control": hd.Control([-1] * 3, 1)}


@pytest.mark.parametrize(
    ("terms", "jumps"),
    [
        ({"f": lambda grad_u: -tf.reduce_sum(abs(grad_u), -1)}, True),
        ({"f": lambda grad_u: tf.minimum(0.0, 40 - grad_u[..., 1] ** 2)}, True),
        (GRADIENT_TERM_PROBLEM, True),
        ({"f": clipped}, False),
        ({"f": lambda grad_u: -tf.nn.relu(tf.norm(grad_u, axis=-1))}, False),
        ({"f": lambda u, grad_u: abs(u) - norm2(grad_u)}, False),
        (GRADIENT_TERM_PROBLEM | {"f": lambda control: norm2(control)}, False),
    ],
)
def test_drift_discontinuity_is_distinguished_from_a_kink(terms, jumps):
    problem = hd.PIDEProblem(norm2, sigma=1, x0=[0.3] * 3, tspan=(0, 1), terminal=True, **terms)
    assert Equation(problem, "float32").is_first_order == jumps


@pytest.mark.slow
def test_bang_bang_control_leaves_no_bias_on_few_steps():
    case = tuning.bounded_steering()
    solution = solve(case.problem(), rtol=1e-2, seed=3)
    assert solution.value == pytest.approx(case.truth(), rel=4e-3)
