"""A term that is large only at states that take many jumps to reach."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import integrate, stats

import highdim_tf as hd


def test_source_that_needs_eight_jumps():
    threshold, height, jump_counts = 2.5, 1e6, np.arange(40)

    def compute_tail_probability(t):
        deviations = np.sqrt(0.01 * t + 1e-4 * jump_counts)
        tails = stats.norm.sf(threshold, 0.3 * jump_counts, deviations)
        return stats.poisson.pmf(jump_counts, t) @ tails

    problem = hd.PIDEProblem(
        g=lambda x: 1 + 0.1 * x[..., 0],
        f=lambda x: height * tf.cast(x[..., 0] > threshold, x.dtype),
        sigma=0.1,
        x0=[0.0],
        tspan=(0, 1),
        jumps=hd.Jumps(1.0, tfp.distributions.Normal(0.3, 0.01)),
    )
    expected = 1.03 + height * integrate.quad(compute_tail_probability, 0, 1, epsabs=0)[0]
    solution = hd.solve(problem, rtol=5e-2, seed=0)
    assert solution.converged
    assert abs(solution.value - expected) <= solution.error


@pytest.mark.parametrize("term", ["event", "obstacle"])
def test_payment_on_a_date_that_needs_eight_jumps(term):
    jump_counts = np.arange(40)

    def compute_payment(x):
        return 1e5 * tf.cast(x[..., 0] > 2.5, x.dtype)

    arguments = {
        "event": {"events": [hd.Event([1], value=lambda x, u: u + compute_payment(x))]},
        "obstacle": {"obstacle": compute_payment, "exercise_times": [1]},
    }
    problem = hd.PIDEProblem(
        g=lambda x: 1 + 0.1 * x[..., 0],
        sigma=0.1,
        x0=[0.0],
        tspan=(0, 1.1),
        terminal=True,
        jumps=hd.Jumps(1.0, tfp.distributions.Normal(0.3, 0.01)),
        **arguments[term],
    )
    tails = stats.norm.sf(2.5, 0.3 * jump_counts, np.sqrt(0.01 + 1e-4 * jump_counts))
    expected = 1.033 + 1e5 * stats.poisson.pmf(jump_counts, 1) @ tails
    solution = hd.solve(problem, rtol=5e-2, seed=0)
    assert abs(solution.value - expected) <= solution.error
