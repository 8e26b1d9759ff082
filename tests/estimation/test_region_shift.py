"""The region estimator's correction of the model's mean error."""

import numpy as np

import highdim_tf as hd
from tests.support import growing_bump, growing_bump_truth, relative_rms, solve


def test_constant_error_at_the_answer_time_is_removed(monkeypatch):
    """The offset is five times the tolerance, and no refinement would remove it."""
    fit = hd.DeepSplitting.fit

    def fit_with_offset(*arguments):
        model = fit(*arguments)
        model.shift_initial_value(0, 0.05)
        return model

    monkeypatch.setattr(hd.DeepSplitting, "fit", fit_with_offset)
    solution = solve(growing_bump(x0_sample=hd.UniformSampling(-0.5, 0.5)), rtol=1e-2)
    x = np.random.default_rng(0).uniform(-0.5, 0.5, (1000, 3))
    assert relative_rms(solution(1, x), growing_bump_truth(1, x)) < solution.region_error <= 1e-2
