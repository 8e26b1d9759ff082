"""The error model, the Richardson weights and the accumulator, on synthetic data."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from highdim_tf._core.accuracy import MAX_STEP_RATIO, Evidence, bound_two_level_bias
from highdim_tf._estimation import error_model
from highdim_tf._estimation.error_model import LevelDifferences, Measurement
from highdim_tf._estimation.residual import Level
from highdim_tf._estimation.richardson import Richardson
from highdim_tf._estimation.running_mean import RunningMean

STRIDES = np.array([1.0, 2.0, 4.0])


def make_richardson(step_count=32, order=2.0, **fields):
    levels = tuple(Level(np.linspace(0, 1, step_count // k + 1), 1, 2) for k in (1, 2, 4))
    return replace(Richardson(levels, 0, True, tuple(STRIDES**order)), **fields)


def make_differences(richardson, biases, standard_error=0.0):
    """Return the differences of levels with `biases`, `[level, ...]`, and independent noise."""
    return LevelDifferences(
        *(
            Measurement(value, np.full_like(value, standard_error * np.linalg.norm(weights)))
            for weights in error_model.compute_difference_weights(richardson)
            for value in [weights @ np.asarray(biases, float)]
        )
    )


@pytest.mark.parametrize("main", [0, 2])
@pytest.mark.parametrize("order", [0.5, 1, 1.5, 2])
def test_richardson_weights_cancel_the_leading_term(order, main):
    values = 7 + 0.3 * STRIDES**order
    correction, change, outer = make_richardson(order=order, main=main).build_contrasts() @ values
    assert values[main] + correction == pytest.approx(7)
    assert values[main] + outer == pytest.approx(7)
    assert change == pytest.approx(0, abs=1e-12)


def test_second_order_weights_match_the_closed_form():
    expected = [[1 / 3, -1 / 3, 0], [4 / 3, -5 / 3, 1 / 3], [1 / 15, 0, -1 / 15]]
    np.testing.assert_allclose(make_richardson().build_contrasts(), expected, atol=1e-15)


def test_levels_with_similar_biases_are_not_extrapolated_from_each_other():
    correction, _, outer = make_richardson(biases=(1, 1.1, 3)).build_contrasts()
    np.testing.assert_array_equal(correction, outer)


def test_single_step_level_has_no_weight():
    richardson = make_richardson()
    richardson = replace(richardson, levels=(*richardson.levels, Level(np.arange(2.0), 1, 1)))
    assert not error_model.compute_difference_weights(richardson)[:, 3].any()


@pytest.mark.parametrize("level_count", [1, 2])
def test_exact_levels_have_no_bias(level_count):
    richardson = Richardson(make_richardson().levels[:level_count], 0, False)
    differences = make_differences(richardson, np.ones((level_count, 4)), 0.1)
    assert not np.any(error_model.bound_entrywise_bias(richardson, differences, False))


@pytest.mark.parametrize("extrapolates", [True, False])
@pytest.mark.parametrize("actual_order", [0.6, 1, 1.5, 2, 3])
def test_bound_covers_the_bias_at_another_order(actual_order, extrapolates):
    richardson, biases = make_richardson(extrapolates=extrapolates), STRIDES**actual_order
    differences = make_differences(richardson, biases)
    ((weights, bound, _),) = error_model.list_level_combinations(richardson, differences, False, 0)
    assert abs(weights @ biases) <= bound
    if actual_order <= 2:
        assert bound < 4 * abs(weights @ biases) + 0.2


@pytest.mark.parametrize(
    ("step_count", "mixed", "expected"), [(4, 0, 0.5), (16, 0, 0.25), (256, 0, 0.03), (16, 1, 1)]
)
def test_levels_that_match_the_order_keep_a_fraction_of_the_correction(step_count, mixed, expected):
    richardson = make_richardson(step_count, mixed_order_bias=mixed)
    differences = make_differences(richardson, STRIDES**2)
    bound, _ = error_model.bound_extrapolation_bias(richardson, differences)
    assert bound == pytest.approx(expected)


def test_noise_adds_the_extrapolation_from_the_outer_levels():
    richardson = make_richardson()
    differences = make_differences(richardson, 0.01 * STRIDES**2, 1.0)
    near, outer = error_model.list_level_combinations(richardson, differences, False, 0)
    np.testing.assert_allclose(outer[0], [16 / 15, 0, -1 / 15])
    assert outer[1] < near[1]


def test_unresolved_rate_is_covered_at_order_one_half():
    richardson, biases = make_richardson(), np.sqrt(STRIDES)
    differences = make_differences(richardson, biases)
    assert error_model.has_unresolved_rate(0.06, differences.outer)
    assert not error_model.has_unresolved_rate(0.04, differences.outer)
    ((weights, bound, _),) = error_model.list_level_combinations(richardson, differences, True, 0)
    assert abs(weights @ biases) <= bound
    bound, _ = error_model.bound_entrywise_bias(richardson, differences, True)
    assert biases[0] + differences.correction.value <= bound


@pytest.mark.parametrize("is_unresolved", [False, True])
@pytest.mark.parametrize("step_count", [4, 64])
def test_entrywise_bound_is_at_least_the_scalar_bound(step_count, is_unresolved):
    richardson, biases = make_richardson(step_count), np.random.default_rng(0).normal(size=(3, 99))
    differences = make_differences(richardson, biases, 0.05)
    bounds, _ = error_model.bound_entrywise_bias(richardson, differences, is_unresolved)
    for entry, bound in zip(biases.T, bounds, strict=True):
        scalar = make_differences(richardson, entry, 0.05)
        single, _ = error_model.bound_entrywise_bias(richardson, scalar, is_unresolved)
        assert bound == pytest.approx(single)
        options = error_model.list_level_combinations(richardson, scalar, is_unresolved, 0)
        assert bound >= options[0][1] - 1e-12


@pytest.mark.parametrize(("may_refine", "expected"), [(True, 0.5), (False, 0.2)])
def test_entrywise_bound_allows_for_coincidence_if_steps_can_be_refined(may_refine, expected):
    richardson = make_richardson(8, may_refine=may_refine)
    differences = make_differences(richardson, STRIDES**2)
    bound, _ = error_model.bound_entrywise_bias(richardson, differences, False)
    assert bound == pytest.approx(expected)


def test_pure_noise_is_not_a_significant_bias():
    richardson, biases = make_richardson(), np.random.default_rng(0).normal(size=(3, 10_000))
    differences = make_differences(richardson, biases, 1.0)
    bounds, errors = error_model.bound_entrywise_bias(richardson, differences, False)
    assert np.mean(bounds > error_model.SIGNIFICANCE_FACTOR * errors) < 0.1


@pytest.mark.parametrize(
    ("error", "correction", "expected"), [(2, 1, 0.5), (2, 5, 2), (2, 0, 0), (0, 1, 0)]
)
def test_grid_part_of_a_region_error_is_at_most_that_error(error, correction, expected):
    assert error_model.bound_region_bias(error, correction, 0.2) == (expected, 0.1)


@pytest.mark.parametrize("order", [0.75, 1, 2])
def test_two_level_bound_covers_the_bias(order):
    assert bound_two_level_bias(1 - 2**order, 0) >= 1


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        (Evidence(MAX_STEP_RATIO), ""),
        (Evidence(1.01 * MAX_STEP_RATIO, lacks_variance=True), "time_step"),
        (Evidence(is_truncated=True), "time_step"),
        (Evidence(lacks_variance=True), "variance"),
    ],
)
def test_violated_assumption_is_named(evidence, expected):
    assert error_model.find_violated_assumption(evidence) == expected


@pytest.mark.parametrize("offset", [0, 1e9])
def test_tally_matches_weighted_moments_without_cancellation(offset):
    means, tally = offset + np.random.default_rng(0).normal(size=(2, 12, 3)), RunningMean()
    tally.add(list(means[:, :4]), 10, 1.0)
    tally.add(list(means[:, 4:]), 30, 2.0)
    weights = np.repeat([10, 30], [4, 8])
    mean = np.average(means, 1, weights)
    error = np.sqrt(np.average((means - mean[:, None]) ** 2, 1, weights) / 11)
    assert (tally.groups, tally.paths, tally.work) == (12, 280, 3)
    np.testing.assert_allclose(tally.mean, mean)
    np.testing.assert_allclose(tally.standard_error, error, rtol=1e-6)
    np.testing.assert_allclose(1.96 * tally.student_error, 2.201 * error, rtol=1e-4)


def test_tally_of_sums_matches_the_standard_error_of_the_samples():
    samples, tally = np.random.default_rng(0).normal(3, size=100), RunningMean()
    for batch in np.split(samples, [30]):
        tally.add_sums(np.array([len(batch), batch.sum(), batch @ batch]))
    assert (tally.mean, tally.standard_error) == pytest.approx((samples.mean(), stats.sem(samples)))


@pytest.mark.parametrize(
    ("correction", "standard_error", "expected"),
    [(0.1, 0, 0.01), (-0.5, 0, 0.25), (3, 0, 3), (0.5, 0.2, 0)],
)
def test_next_order_grows_with_a_significant_correction(correction, standard_error, expected):
    actual = error_model.bound_next_order(Measurement(correction, standard_error), magnitude=2)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(("remainder", "expected"), [(0, 1), (0.5, 2), (0.95, 10), (5, 10)])
def test_newton_margin_grows_as_the_remainder_nears_the_step(remainder, expected):
    assert error_model.compute_newton_margin(remainder, 2) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("error", "linear_effect", "expected"),
    [(1e-3, 1e-5, 0.999), (1e-6, 1e-5, 0), (1e-3, 5, 0)],
    ids=["saturated", "too small to saturate", "counted in first order"],
)
def test_spurious_growth_counts_once_it_saturates(error, linear_effect, expected):
    times, u, rates = np.array([[1, 10], [1, 1e-3], [0, 1]])
    actual = error_model.bound_spurious_growth(
        times, u, rates, np.array([0, error]), np.full(2, linear_effect)
    )
    assert actual == pytest.approx(expected)
