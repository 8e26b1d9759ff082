"""The functions of `Jumps` are bound by name, and rates that cannot be simulated are refused."""

import math

import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._problem.samplers import get_distributions
from tests.support import assert_right, solve


def build_jump_problem(rate, apply=None, mean=-0.1, scale=0.1, sigma=0.1):
    jumps = hd.Jumps(rate, get_distributions().Normal(mean, scale), apply)
    return hd.PIDEProblem(lambda x: x[..., 0], sigma=sigma, x0=[1], tspan=(0, 1), jumps=jumps)


@pytest.mark.parametrize(
    "apply",
    [
        lambda size, x: x * (1 + size),
        lambda z, price: price * (1 + z),
        lambda z, x: x * (1 + z),
        lambda price, size: price * (1 + size),
    ],
)
def test_roles_bind_by_name_and_the_rest_by_position(apply):
    assert_right(solve(build_jump_problem(1, apply), rtol=1e-2), math.exp(-0.1), 1e-2)


@pytest.mark.parametrize(
    "rate", [lambda t: t - 0.1, lambda x: x[..., 0], lambda x: tf.sqrt(x[..., 0])]
)
def test_rate_that_goes_negative_on_the_paths_is_rejected(rate):
    with pytest.raises(ValueError, match=r"^jumps rate is negative or NaN"):
        solve(build_jump_problem(rate, sigma=1))


@pytest.mark.parametrize(
    "rate", [lambda x: 1 - tf.sin(x) ** 2 - tf.cos(x) ** 2, lambda x: -0.0 * x]
)
def test_rate_that_is_negative_by_rounding_is_zero(rate):
    assert_right(solve(build_jump_problem(rate)), 1)


@pytest.mark.parametrize("rate", [lambda x: 3 * x[..., 0] ** 2, lambda x: tf.exp(x[..., 0]), 1e9])
@pytest.mark.slow
def test_explosive_rate_is_rejected(rate):
    with pytest.raises(ValueError, match=r"^jumps rate is so high.*10,000 jumps"):
        solve(build_jump_problem(rate, mean=1.0))


def test_high_rate_solves():
    assert_right(solve(build_jump_problem(1000, mean=1e-3, scale=1e-3), rtol=1e-2), 2, 1e-2)
