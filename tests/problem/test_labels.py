"""pandas inputs are read by position, so labels in different orders are refused."""

import copy
import math
import pickle

import numpy as np
import pandas as pd
import pytest

import highdim_tf as hd
from highdim_tf._problem.samplers import get_distributions
from tests.support import assert_right, norm2, solve

NAMES = ["oil", "gas", "coal"]
SPOT = pd.Series([1.0, 2.0, 3.0], NAMES)
VOLATILITY = pd.Series([0.1, 0.2, 0.4], NAMES)
CORRELATION = pd.DataFrame([[1, 0.8, 0], [0.8, 1, 0.3], [0, 0.3, 1]], NAMES, NAMES)
SORTED = VOLATILITY.sort_index()


def product(x):
    return x[..., 0] * x[..., 1]


def problem(**changes):
    return hd.PIDEProblem(**{"g": product, "sigma": 1, "x0": SPOT, "tspan": (0, 1)} | changes)


def assets(drift=0, volatility=VOLATILITY, correlation=CORRELATION):
    return {"sigma": None, "process": hd.GeometricBrownianMotion(drift, volatility, correlation)}


@pytest.mark.parametrize(
    ("first", "second", "changes"),
    [
        ("correlation's index", "process volatility", lambda: assets(volatility=SORTED)),
        (
            "correlation's index",
            "correlation's header",
            lambda: assets(correlation=CORRELATION.sort_index()),
        ),
        (
            "correlation's header",
            "process volatility",
            lambda: assets(0, SORTED, CORRELATION.reset_index(drop=True)),
        ),
        ("x0", "process drift", lambda: assets(SORTED, 0.2, None)),
        (
            "x0",
            "process mean",
            lambda: {"sigma": None, "process": hd.OrnsteinUhlenbeck(1, SORTED, 1)},
        ),
        ("x0", "mu", lambda: {"mu": SORTED}),
        ("x0", "mu", lambda: {"mu": SPOT.rename({"gas": "wind"})}),
        (
            "x0",
            "mu",
            lambda: {"x0": pd.Series([3, 1, 2]), "mu": pd.Series([3, 1, 2]).sort_values()},
        ),
        ("x0", "sigma", lambda: {"sigma": CORRELATION.sort_index()}),
        ("x0", "neumann high", lambda: {"neumann": (0, SPOT.sort_index() + 0.1)}),
        ("neumann low", "neumann high", lambda: {"neumann": (SPOT - 0.1, SPOT.sort_index())}),
        ("x0", "x0_sample scale", lambda: {"x0_sample": hd.NormalSampling(SORTED)}),
        (
            "x0",
            "x0_sample loc",
            lambda: {"x0_sample": get_distributions().MultivariateNormalDiag(SORTED)},
        ),
        ("x0", "jumps sizes high", lambda: {"jumps": hd.Jumps(1, hd.UniformSampling(0, SORTED))}),
        (
            "x0",
            "integral sampler scale",
            lambda: {"integral": hd.Integral(norm2, hd.NormalSampling(SORTED))},
        ),
    ],
)
def test_labels_that_disagree_are_rejected(first, second, changes):
    with pytest.raises(ValueError, match=rf"^{first} is labelled .* but {second} is .*\.reindex"):
        problem(**changes())


@pytest.mark.parametrize(
    "copied",
    [lambda same: same.replace(), copy.deepcopy, lambda same: pickle.loads(pickle.dumps(same))],
)
def test_labels_survive_copies(copied):
    original = copied(problem(**assets()))
    with pytest.raises(ValueError, match=r"^x0 is labelled \['coal', 'gas', 'oil'\]"):
        original.replace(x0=SORTED)
    with pytest.raises(ValueError, match="process volatility is labelled"):
        original.process.replace(volatility=SORTED)
    with pytest.raises(ValueError, match=r"^x0 is labelled \['oil', 'gas', 'coal'\]"):
        original.replace(process=None, sigma=SORTED)
    original.replace(x0=[3, 2, 1]).replace(process=None, sigma=SORTED)


def test_consistent_or_default_labels_are_accepted():
    changes = assets(drift=pd.Series(np.zeros(3)), volatility=SORTED.reindex(NAMES))
    assert_right(solve(problem(**changes)), 2 * math.exp(0.8 * 0.1 * 0.2))
    factors = pd.DataFrame([[0.3, 0], [0.5, 0.1], [0, 1]], NAMES, ["market", "weather"])
    boundaries, region = (SPOT - 9, SPOT + 9), hd.UniformSampling(SPOT - 0.1, SPOT + 0.1)
    assert_right(
        solve(problem(sigma=factors, neumann=boundaries, x0_sample=region), rtol=1e-2), 2.15, 1e-2
    )
