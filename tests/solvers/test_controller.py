"""The controller's decisions on synthetic histories. No test here solves an equation."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from highdim_tf import ErrorParts
from highdim_tf._solvers.actions import (
    Action,
    AttemptSummary,
    GridLimits,
    History,
    assess_variance_trial,
    choose_action,
)
from highdim_tf._solvers.controller import Candidate, select_candidate
from highdim_tf._solvers.controller_settings import SETTINGS
from highdim_tf._solvers.discretisation import Discretisation
from highdim_tf._solvers.forecast import EstimateSummary

INITIAL = Discretisation()


def make_estimate(setup_work=0.1, sampling_work=1.0, **errors):
    """Return an estimate with the target error 1, so that `errors` are in units of the target."""
    return EstimateSummary(
        errors=ErrorParts(**errors),
        significant_errors=ErrorParts(**errors),
        magnitude=1000.0,
        target_error=1.0,
        setup_work=setup_work,
        sampling_work=sampling_work,
    )


def make_attempt(discretisation=INITIAL, **arguments):
    return AttemptSummary(make_estimate(**arguments), discretisation)


def make_history(latest, previous=None, **changes):
    defaults = {
        "attempted": (latest.discretisation,),
        "work_ratios": dict(SETTINGS.initial_work_ratios),
        "spent_work": 1.0,
        "remaining_work": 50.0,
        "grid_limits": GridLimits(8, SETTINGS.max_halvings),
    }
    return History(latest=latest, previous=previous or latest, **defaults | changes)


def plan(latest, previous=None, **changes):
    return choose_action(make_history(latest, previous, **changes)).discretisation


@pytest.mark.parametrize(("outlier_fraction", "expected"), [(0, 15), (1, 3)])
def test_sampling_work_follows_the_convergence_rate(outlier_fraction, expected):
    estimate = replace(make_estimate(sampling=2, fit=0.5), outlier_fraction=outlier_fraction)
    assert estimate.estimate_sampling_work(1) == pytest.approx(expected)


def test_forecast_error_meets_the_target_after_the_estimated_work():
    estimate = make_estimate(sampling=3, time_step=0.2)
    assert estimate.forecast_error(estimate.estimate_sampling_work(1)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("sampling", "remaining_work", "expected"),
    [(0.9, 50, 0), (1.01, 50, 0.25), (1.5, 50, 1.25), (9, 50, 3), (9, 2, 2), (9, 0, 0)],
)
def test_sampling_growth_is_bounded(sampling, remaining_work, expected):
    growth = make_estimate(sampling=sampling).choose_sampling_growth(1, remaining_work)
    assert growth == pytest.approx(expected)


def test_small_sampling_excess_needs_no_refinement():
    assert choose_action(make_history(make_attempt(sampling=1.1))) == Action()


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ({"time_step": 3}, Discretisation(1)),
        ({"time_step": 9}, Discretisation(2)),
        ({"fit": 3}, Discretisation(0, 1)),
        ({"time_step": 3, "fit": 3}, Discretisation(1, 1)),
        ({"draws": 3}, Discretisation(0, 0, 13)),
    ],
)
def test_large_bias_component_is_refined(errors, expected):
    action = choose_action(make_history(make_attempt(**errors), has_named_integrals=True))
    assert action.discretisation == expected and not action.variance_trial
    assert all(name in action.reason for name in errors)


def test_uncertain_bias_is_sampled_before_it_is_refined():
    assert plan(make_attempt(sampling=10, time_step=2, sampling_work=0.1)) is None
    assert plan(make_attempt(sampling=10, time_step=2, sampling_work=1)) == Discretisation(1)


def test_rounding_error_is_not_refined():
    estimate = replace(make_estimate(fit=3), rounding_error=2)
    assert plan(AttemptSummary(estimate, INITIAL)) is None


def test_pinned_component_raises_the_target_and_is_not_refined():
    history = make_history(make_attempt(fit=3), pinned_components=("fit",))
    assert history.target_error == pytest.approx(3 * SETTINGS.pinned_bias_margin)
    assert choose_action(history).discretisation is None


@pytest.mark.parametrize(("limit", "expected"), [(1, Discretisation(1)), (0, None)])
def test_halvings_respect_the_grid_limit(limit, expected):
    assert plan(make_attempt(time_step=9), grid_limits=GridLimits(8, limit)) == expected


def test_small_budget_drops_the_refinement_of_the_smaller_component():
    attempt = make_attempt(time_step=2, fit=3, setup_work=1)
    assert plan(attempt, remaining_work=5) == Discretisation(0, 1)


@pytest.mark.parametrize(("spent_work", "expected"), [(1, Discretisation(1)), (3, None)])
def test_last_refinement_may_exceed_the_remaining_work_early_in_a_solve(spent_work, expected):
    attempt = make_attempt(time_step=3, setup_work=1)
    assert plan(attempt, remaining_work=1.9, spent_work=spent_work) == expected


def test_fit_error_that_a_larger_model_did_not_halve_also_halves_the_steps():
    latest = make_attempt(Discretisation(0, 1), fit=3, time_step=0.01)
    assert plan(latest, make_attempt(fit=4)) == Discretisation(1, 2)
    assert plan(latest, make_attempt(fit=9)) == Discretisation(0, 2)


def test_fixed_dt_pins_a_fit_error_that_does_not_fall():
    latest = make_attempt(Discretisation(0, 1), fit=3, time_step=4)
    history = make_history(latest, make_attempt(fit=3.1), pinned_components=("time_step",))
    assert choose_action(history) == Action(pins_fit=True)


@pytest.mark.parametrize(
    ("training_work", "flags", "trains"),
    [
        (5, {}, True),
        (40, {}, False),
        (math.inf, {}, False),
        (5, {"has_kink": True}, False),
        (5, {"has_kink": True, "lacks_features": True}, True),
        (5, {"has_log_link": True}, False),
    ],
)
def test_network_replaces_stalled_least_squares(training_work, flags, trains):
    latest = replace(make_attempt(Discretisation(0, 2), fit=3), **flags)
    previous = make_attempt(Discretisation(0, 1), fit=4)
    actual = plan(latest, previous, estimate_training_work=lambda draws: training_work)
    assert actual == (replace(Discretisation(1), trained=True) if trains else Discretisation(0, 3))


def test_expensive_sampling_starts_the_most_promising_variance_trial():
    history = make_history(make_attempt(sampling=5), work_ratios={"time_step": 0.8, "fit": 0.5})
    action = choose_action(history)
    assert (action.discretisation, action.variance_trial) == (Discretisation(0, 1), "fit")
    assert (
        choose_action(replace(history, settings=replace(SETTINGS, max_work_ratio=0.4))) == Action()
    )


def test_network_is_regridded_once_before_expensive_sampling():
    current = replace(INITIAL, trained=True)
    latest = make_attempt(current, sampling=10, time_step=0.9, sampling_work=0.1)
    finer = plan(latest)
    assert finer == replace(Discretisation(1), trained=True)
    assert plan(latest, attempted=(current, finer)) is None


@pytest.mark.parametrize(
    ("errors", "is_kept", "work_ratio"),
    [
        ({"sampling": 3, "fit": 0.3}, True, 0.5625),
        ({"sampling": 1, "fit": 0.3}, True, SETTINGS.min_work_ratio),
        ({"sampling": 5, "fit": 0.3}, False, 1),
        ({"sampling": 5, "fit": 0.1}, True, 1),
    ],
)
def test_variance_trial_is_reverted_unless_it_reduces_variance_or_bias(errors, is_kept, work_ratio):
    history = make_history(make_attempt(**errors), make_attempt(sampling=4, fit=0.3))
    expected_ratios = history.work_ratios | {"fit": pytest.approx(work_ratio)}
    assert assess_variance_trial(history, "fit") == (is_kept, expected_ratios)
    assert history.work_ratios == dict(SETTINGS.initial_work_ratios)


@pytest.mark.parametrize(("score", "expected"), [(1, "second"), (2, "first"), (3, "first")])
def test_lowest_score_is_selected_and_recorded(score, expected):
    decisions = []
    job = SimpleNamespace(record_decision=lambda *decision: decisions.append(decision))
    candidates = Candidate("FIRST", "first", 2), Candidate("SECOND", "second", score)
    assert select_candidate(job, "model", "error", *candidates) == expected.upper()
    assert decisions == [("model", expected, f"error: 2 for first, {score} for second")]
