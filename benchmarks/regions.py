"""Solves over a whole region at rtol=1e-2, against the exact solution there.

python -m benchmarks.regions [--cases NAME ...] [--seeds 0 1 2 3 4]
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow_probability as tfp

import highdim_tf as hd
from benchmarks import harness
from benchmarks.suite import coupled, edges
from benchmarks.suite.classical import Array

POINTS = 2000
# The problem, points of its region, and u there.
Region = tuple[hd.PIDEProblem, Array, Array]


def committor(seed: int) -> Region:
    """Radii are uniform between the spheres."""
    tfd = tfp.distributions
    sphere = tfd.SphericalUniform(10)
    radii = np.linspace(1, 2, 65, dtype=np.float32)
    shells = tfd.TransformedDistribution(
        tfd.BatchBroadcast(sphere, [64]), tfp.bijectors.Scale((radii[1:] + radii[:-1])[:, None] / 2)
    )
    sampler = tfd.MixtureSameFamily(tfd.Categorical(np.zeros(64, np.float32)), shells)
    x = sampler.sample(POINTS, seed=(seed, 1)).numpy()
    problem = edges.committor().replace(x0_sample=sampler)
    return problem, x, edges.committor_at(np.linalg.norm(x, axis=1))


def poisson(seed: int) -> Region:
    x = np.random.default_rng(seed).random((POINTS, 50))
    return edges.poisson().replace(x0_sample=hd.UniformSampling(0, 1)), x, (x * x).sum(1)


def around_x0(name: str, seed: int) -> Region:
    """One standard deviation of the noise over the span, in 20 dimensions."""
    problem, truth = coupled.FAMILIES[name](20, seed)
    std = float(np.ravel(problem.sigma)[0])
    x = problem.x0 + std * np.random.default_rng(seed).standard_normal((POINTS, 20))
    return problem.replace(x0_sample=hd.NormalSampling(std, shifted=True)), x, truth(x)[0]


CASES: dict[str, Callable[[int], Region]] = {"committor": committor, "poisson": poisson} | {
    name: partial(around_x0, name) for name in ("rotated_wells", "regulator", "ring")
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(5)))
    settings = parser.parse_args()
    harness.start_table("Problem", "Seed", "RMS error", "region_error", "Converged", "s")
    for name in settings.cases:
        for seed in settings.seeds:
            problem, x, u = CASES[name](seed)
            solution = hd.solve(problem, rtol=1e-2, seed=seed, verbose=False)
            t = 0 if problem.terminal or problem.is_stationary else problem.tspan[1]
            errors = harness.rms(solution(t, x) - u) / harness.rms(u), solution.region_error
            cells = (f"{error:.2%}" for error in errors)
            harness.row(name, seed, *cells, solution.converged, f"{solution.seconds:.1f}")


if __name__ == "__main__":
    main()
