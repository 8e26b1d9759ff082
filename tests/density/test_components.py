"""The controller, the grid and the density fit, without a solve."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.stats import logistic, norm

from highdim_tf._density import goodness_of_fit
from highdim_tf._density.controller import Action, Sizes, plan_sizes
from highdim_tf._density.model import Support
from highdim_tf._density.pilot import distribute_nodes
from highdim_tf._density.product import fit_product


@pytest.mark.parametrize(
    ("kind", "growth", "affordable_count", "expected"),
    [
        ("sample", 3, 1e9, (32, 1024)),
        ("sample", 3, 1024, None),
        ("enlarge", 9, 1e9, (16, 8192)),
        ("enlarge", 1e6, 1e9, (16, 32768)),
        ("enlarge", 9, 20_000, (20, 1024)),
        ("refine", 0.1, 1e9, (16, 2048)),
        ("refine", 0.1, 10_000, None),
        ("lengthen", 1, 1e9, (16, 1024)),
    ],
)
def test_planned_sizes_follow_the_request_and_the_budget(kind, growth, affordable_count, expected):
    assert (
        plan_sizes(Action(kind, growth, ""), Sizes(16, 1024), affordable_count, 2**20) == expected
    )


@pytest.mark.parametrize("seed", range(5))
def test_grid_contains_the_required_times_and_follows_the_counts(seed):
    rng = np.random.default_rng(seed)
    required, counts = np.r_[0, np.sort(rng.random(3)), 1], rng.uniform(5, 50, 4)
    nodes = distribute_nodes(np.linspace(0, 1, 5), counts, required)
    assert np.isin(required, nodes).all()
    assert np.diff(nodes).min() > 0
    np.testing.assert_allclose(np.histogram(nodes, 4)[0], counts, atol=5)


def test_product_fit_finds_hidden_independent_axes():
    rng = np.random.default_rng(0)
    mixing, sources = rng.normal(size=(3, 3)), rng.logistic(size=(100_000, 3))
    x = sources @ mixing
    product = fit_product(x, np.full(len(x), 1e-5))
    expected = logistic.logpdf(sources).sum(1) - np.linalg.slogdet(mixing)[1]
    assert np.sqrt(np.mean((product.evaluate(product.transform(x)) - expected) ** 2)) < 0.04


def test_goodness_of_fit_measures_a_known_log_ratio():
    z = np.random.default_rng(0).normal(size=(8, 20_000, 5))
    log_ratio = 0.1 * (z[..., 0] ** 2 - 1) / 2**0.5 * z[..., 3].clip(-3, 3)
    weights = (1 + log_ratio) / (1 + log_ratio).sum(1, keepdims=True)
    rows = [goodness_of_fit.compute_coefficients(*pair) for pair in zip(z, weights, strict=True)]
    square, standard_error = goodness_of_fit.estimate_squared_norm(np.array(rows))
    assert square == pytest.approx(0.01, abs=0.003)
    assert standard_error < 0.001


@pytest.mark.parametrize("ends", [(0, 2), (0, np.inf), (-np.inf, 2)])
def test_support_map_preserves_the_integral(ends):
    faces = np.array(ends, float)[:, None]
    x = np.linspace(*np.clip(ends, -200, 200), 400_001)[1:-1]
    z, log_determinant = Support(faces, faces, np.ones(1), np.zeros(1)).transform(
        tf.constant(x[:, None])
    )
    assert np.trapezoid(norm.pdf(z[:, 0]) * np.exp(log_determinant), x) == pytest.approx(
        1, abs=2e-3
    )
