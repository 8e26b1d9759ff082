"""`validate_bound` widens or withdraws an error bound, and records that decision."""

import math

import numpy as np
import pytest

from highdim_tf import ErrorParts, UniformSampling
from highdim_tf._core.accuracy import Evidence
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.front import Front
from highdim_tf._solvers.completion import run_locally
from highdim_tf._solvers.solver import Outcome
from highdim_tf._solvers.validity import validate_bound
from tests.support import growing_bump

# The value is 1 without this front and 2 with it, so the value 1 is off by 1, times a margin.
FRONT = Front(np.ones(1), 2.0, 1.0)


def validate(value, region_error=None, evidence=None, fronts=()):
    """Return the validated outcome, and the choices that were recorded."""
    changes = {} if region_error is None else {"x0_sample": UniformSampling(-1, 1)}
    equation = Equation(growing_bump(1, **changes), "float32")
    equation.fronts = list(fronts)
    outcome = Outcome(value, ErrorParts(1e-3), "", None, region_error, None, evidence or Evidence())
    outcome.region_norm = region_error and 3.0

    def run(job):
        return validate_bound(job, outcome), [each.choice for each in job.decisions]

    return run_locally(equation, run, 0, rtol=1e-2)


@pytest.mark.parametrize("evidence", [Evidence(9), Evidence(0, True), Evidence(0, False, True)])
def test_unsupported_bound_is_withdrawn(evidence):
    outcome, choices = validate(1.0, 1e-3, evidence)
    assert outcome.error_parts.total == outcome.region_error == math.inf
    assert "no bound" in outcome.message and choices == ["withdrawn"]


def test_missed_front_widens_the_error():
    outcome, choices = validate(1.0, fronts=[FRONT])
    assert outcome.error_parts.total > 1 and outcome.region_error is None
    assert outcome.message.startswith("The error 1.5") and choices == ["widened by 1.5"]


def test_missed_front_widens_the_region_error():
    outcome, _ = validate(1.0, 1e-3, fronts=[FRONT])
    assert outcome.region_error == pytest.approx(1e-3 + outcome.error_parts.fit / 3)
    assert outcome.message.startswith("The region_error 0.5")


def test_captured_front_changes_nothing():
    outcome, choices = validate(2.0, 1e-3, fronts=[FRONT])
    assert (outcome.error_parts.total, outcome.region_error, choices) == (1e-3, 1e-3, [])
