"""A solution inside another problem may be evaluated only where it was trained."""

import re

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import highdim_tf as hd
from tests.support import growing_bump, solve


def decaying_wave(dim=1, **changes):
    """u(1, x) = (2 + exp(-0.005) cos(x_0)) / e."""
    arguments = {"sigma": 0.1, "x0": [0] * dim, "tspan": (0, 1)} | changes
    return hd.PIDEProblem(lambda x: 2 + tf.cos(x[..., 0]), lambda u: -u, **arguments)


def wide(dim=1, **functions):
    arguments = {"g": lambda x: x[..., 0], "sigma": 2, "x0": [0] * dim, "tspan": (0, 1)}
    return hd.PIDEProblem(**arguments | functions)


@pytest.fixture(scope="module")
def narrow():
    return solve(decaying_wave())


USES = {
    "g": lambda s: wide(g=lambda x: s(1.0, x)),
    "g by its gradient": lambda s: wide(g=lambda x: s.gradient(1.0, x)[..., 0]),
    "g by a comparison": lambda s: wide(g=lambda x: tf.cast(s(1.0, x) > 1, x.dtype)),
    "g in a compiled branch": lambda s: wide(
        g=tf.function(lambda x: tf.cond(tf.size(x) > 0, lambda: s(1.0, x), lambda: x[..., 0]))
    ),
    "g by a network": lambda s: wide(g=lambda x: s.networks[-1](x)),
    "f": lambda s: wide(f=lambda t, x, u: u * s(t, x)),
    "mu": lambda s: wide(mu=lambda t, x: s.gradient(t, x)),
    "obstacle": lambda s: wide(obstacle=lambda x: s(1.0, x), exercise_times=[0.3]),
    "h": lambda s: wide(
        sigma=0.1, integral=hd.Expectation(lambda y: s(1, y), hd.NormalSampling(2))
    ),
    "f past the end of the span": lambda s: wide(sigma=0.01, f=lambda t, x: s(1.5 * t, x)),
}


@pytest.mark.filterwarnings("ignore::highdim_tf.CoverageWarning")
@pytest.mark.parametrize("use", USES)
@pytest.mark.slow
def test_uncovered_nested_evaluation_is_rejected(narrow, use):
    with pytest.raises(ValueError, match=f"^{use.split()[0]} .*reads a solution.*x0_sample="):
        solve(USES[use](narrow))


@pytest.mark.parametrize("solver", [hd.DeepBSDE(), hd.MultilevelPicard()])
def test_every_solver_rejects_uncovered_nested_evaluation(narrow, solver):
    with pytest.raises(ValueError, match="g reads a solution"):
        solve(USES["g"](narrow), solver)


def test_nested_network_is_accepted_inside_its_training_region(narrow):
    outer = solve(wide(g=lambda x: narrow.networks[-1](x), sigma=0.05))
    assert outer.value == pytest.approx((2 + np.exp(-0.005 - 0.00125)) / np.e, rel=2e-3)


def test_masked_nested_evaluations_are_ignored(narrow):
    def g(x):
        return tf.where(narrow.covers(1.0, x), narrow(1.0, x), (2 + tf.cos(x[..., 0])) / np.e)

    assert solve(wide(g=g), rtol=1e-2).value == pytest.approx((2 + np.exp(-2)) / np.e, rel=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [1, 10])
def test_suggested_region_gives_the_reference_value(narrow, dim):
    inner = narrow if dim == 1 else solve(decaying_wave(dim))
    with pytest.raises(ValueError, match="holds t = 1") as refusal:
        solve(wide(dim, g=lambda x: inner(1.0, x)))
    region = eval(re.search("x0_sample=(.*) and", str(refusal.value))[1], {"hd": hd, "tfp": tfp})
    wider = solve(decaying_wave(dim, x0_sample=region))
    outer = solve(wide(dim, g=lambda x: wider(1.0, x)))
    expected = (2 + np.exp(-0.005 - 2)) / np.e
    assert outer.value == pytest.approx(expected, abs=outer.error + wider.region_error * expected)


@pytest.mark.filterwarnings("ignore::highdim_tf.CoverageWarning")
def test_suggested_region_matches_the_evaluated_points(bump):
    with pytest.raises(ValueError, match=r"UniformSampling\(\[4\d\.[^]]*\], \[5\d\."):
        solve(growing_bump(g=lambda x: bump(1, x + 50)))
