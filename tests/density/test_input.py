"""Bad input to a `DensityProblem` is rejected by name, before any simulation."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import highdim_tf as hd

tfd = tfp.distributions


def with_kernel(kernel):
    return {"growth": lambda c: -c, "interactions": {"c": hd.Interaction(kernel)}}


def with_observations(times, log_likelihood=lambda x: -x[..., 0]):
    return {"observations": hd.Observations(times, [0.0], log_likelihood)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"initial": [0, 1, 2]}, r"points need shape \[n, d\]"),
        ({"initial": lambda x: x}, "not a function"),
        ({"initial": [[0, np.nan]]}, "initial holds NaN"),
        ({"initial": tfd.Normal(tf.zeros([2, 2]), 1.0)}, "initial draws arrays"),
        ({"initial": tfd.Normal([0.0, np.nan], 1.0)}, "initial drew NaN"),
        ({"initial": np.zeros((1, 1001))}, "the limit is 1,000"),
        ({"mass": 0}, "mass must be positive"),
        ({"sigma": None}, "sigma is missing"),
        ({"drift": [1, 2, 3]}, "drift has shape"),
        ({"drift": lambda x, crowd: x}, "drift has the unknown argument 'crowd'"),
        ({"growth": lambda x: x}, "growth returned shape"),
        ({"neumann": (5, 6)}, "outside the neumann box"),
        ({"dirichlet": hd.Dirichlet(hd.Box(-1, 1), 1)}, "value must be 0"),
        ({"interactions": {"c": lambda y: y}}, "interactions must be a dict"),
        ({"interactions": {"x": hd.Interaction(1)}}, "already taken"),
        ({"interactions": {"c": hd.Interaction(1)}}, "no function names it"),
        (with_kernel(lambda x, z: x), "kernel of interactions.'c'. has the unknown argument"),
        (with_kernel(lambda x, y: tf.reduce_sum(x - y)), "other points of the batch"),
        (with_observations([2]), "must lie within tspan"),
        (with_observations([1], lambda x: x), "log_likelihood returned shape"),
        (with_observations([1]) | {"tspan": (0, np.inf)}, "need a finite tspan"),
        ({"growth": lambda t: t, "tspan": (0, np.inf)}, "growth names t"),
    ],
)
def test_bad_argument_is_named(changes, message, monkeypatch):
    monkeypatch.delattr("highdim_tf._density.simulation.PopulationBatch.simulate")
    arguments = {"initial": tfd.Normal([0.0, 0.0], 1.0), "sigma": 1, "tspan": (0, 1)} | changes
    with pytest.raises((ValueError, TypeError), match=message):
        hd.solve(hd.DensityProblem(**arguments))


def test_observations_need_one_row_per_time():
    with pytest.raises(ValueError, match="one row of values per time"):
        hd.Observations([1, 2], [[0, 0, 0]], lambda x: x[..., 0])
