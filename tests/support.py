"""Equations and checks that several test files share."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import ndtr

import highdim_tf as hd
from benchmarks.suite.classical import riccati

ROOT = Path(__file__).parents[1]


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def norm2(x):
    return tf.reduce_sum(tf.square(x), -1)


def ones(x):
    return tf.ones_like(x[..., 0])


def geometric_mean(x):
    return tf.exp(tf.reduce_mean(tf.math.log(x), -1))


def relative_rms(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def growing_bump(dim=3, **changes):
    arguments = {"g": lambda x: tf.exp(-norm2(x) / 2), "f": lambda u: 0.5 * u, "sigma": 0.5}
    return hd.PIDEProblem(**arguments | {"x0": [0.3] * dim, "tspan": (0, 1)} | changes)


def growing_bump_truth(t, x):
    x, variance = np.asarray(x), 1 + 0.25 * t
    return np.exp(0.5 * t - (x**2).sum(-1) / (2 * variance)) * variance ** (-x.shape[-1] / 2)


BUMP = growing_bump_truth(1, [0.3] * 3)


def regulator(dim, coupled_by):
    """Linear-quadratic control with a diagonal g, and the P and c of u(0, x) = x.Px + c."""
    mixing, final = np.cos(np.arange(dim * dim) ** 2).reshape(dim, dim) / dim**0.5, np.eye(dim) / 2
    drift = mixing * (coupled_by == "drift")
    inputs = np.eye(dim) + mixing * (coupled_by == "control")
    problem = hd.PIDEProblem(
        g=lambda x: norm2(x) / 2,
        f=lambda grad_u: -norm2(grad_u @ inputs) / 4,
        mu=lambda x: x @ drift.T,
        sigma=0.5,
        x0=np.sin(np.arange(dim) + 1),
        tspan=(0, 1),
        terminal=True,
    )
    return problem, *riccati(drift, inputs, 0 * final, final, 0.5, 1)


def solve(problem, solver=None, **options):
    return hd.solve(problem, solver, **{"seed": 0} | options)


def solve_loosely(problem, solver=None, **options):
    """Solve without `ConvergenceWarning`, for settings that may miss the tolerance."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hd.ConvergenceWarning)
        return solve(problem, solver, **options)


def assert_right(solution, truth, within=1e-3):
    """Assert that the error is within the bound, allowing for the runs that a 95% bound misses."""
    assert abs(solution.value - truth) <= 1.6 * solution.error
    assert solution.error <= 1.05 * within * abs(truth)


def start_python(code, *arguments, env=None, **options):
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}),
        stdout=subprocess.PIPE,
        text=True,
        **options,
    )


def run_python(code, *arguments, **options):
    with start_python(code, *arguments, **options) as process:
        output = process.stdout.read()
    assert process.returncode == 0
    return output


def option(payoff, spot=100, interest=0.05, **changes):
    process = hd.GeometricBrownianMotion(interest, 0.2)
    arguments = {"x0": [spot], "tspan": (0, 1), "terminal": True, "process": process}
    return hd.PIDEProblem(payoff, lambda u: -interest * u, **arguments | changes)


def european(g, x0=(100,), volatility=0.2, **changes):
    """Return the problem that pays g after a year, at a rate of 5%."""
    process = hd.GeometricBrownianMotion(0.05, volatility)
    return hd.PIDEProblem(
        g, lambda u: -0.05 * u, x0=x0, tspan=(0, 1), process=process, terminal=True, **changes
    )


def black_scholes(spot, years, strike=100, volatility=0.2):
    """Return the price and the delta of a call on that `european`."""
    spread = volatility * np.sqrt(years)
    d = (np.log(spot / strike) + 0.05 * years) / spread + spread / 2
    return spot * ndtr(d) - strike * np.exp(-0.05 * years) * ndtr(d - spread), ndtr(d)
