"""Importance sampling of an integral of a density."""

import numpy as np
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._equation.equation import Equation
from highdim_tf._equation.logarithm import LogEquation
from highdim_tf._pilot.proposals import ProposalAdaptation
from highdim_tf._solvers.completion import run_locally


def test_log_equation_adapts_a_moderately_efficient_sampler():
    """The sampler's efficiency for g is (3 / 4) ** 2.5 = 0.49."""
    problem = hd.PIDEProblem(
        lambda x: tf.exp(-tf.reduce_sum(x * x, -1)),
        integral=hd.Integral(lambda u, u_y: -u * u_y, hd.NormalSampling(1.0)),
        sigma=0.5,
        x0=[0] * 5,
        tspan=(0, 1),
    )

    def adapt_proposal(job):
        x = job.engine.to_device(np.zeros((4096, 5), np.float32), 1)
        return ProposalAdaptation(job.engine, 0, None, 0.5, x, job.create_rng()).adapt()

    proposal, draws = run_locally(LogEquation(Equation(problem, "float32")), adapt_proposal, 0)
    np.testing.assert_allclose(proposal.scale, 0.5**0.5, rtol=0.2)
    assert draws.efficiency > 0.8
