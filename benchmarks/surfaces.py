"""Solve over a whole region to a tight tolerance, each time in a new process.

python -m benchmarks.surfaces [--cases NAME:DIM ...] [--seeds 0] [--rtol 1e-3] [--max-seconds S]

A seed selects the member of the family as well as the noise. The region is x0 +- 1, unless the
family has its own. The gradient's error is in x, and for the basket the worst over its parameters.
"""

import argparse

import numpy as np
import tensorflow as tf

import highdim_tf as hd
from benchmarks import harness
from benchmarks.suite import coupled, surfaces

FAMILIES = coupled.FAMILIES | surfaces.HELD_OUT
FAMILIES |= {
    family.__name__: family
    for family in (surfaces.chain, surfaces.wave_products, surfaces.drifting_mixture)
}
CUBES = ("ring", "rotated_wells", "regulator", "chain", "wave_products", *surfaces.HELD_OUT)
CASES = [
    *(f"{name}:{dim}" for name in CUBES for dim in (10, 20)),
    "drifting_mixture:100",
    "basket:3",
]
POINT_COUNT = 2000


def measure_basket(solution: hd.PIDESolution, rng: np.random.Generator) -> tuple[float, float]:
    """Return the relative RMS errors of the price and of its worst derivative in a parameter."""
    spots, ranges = rng.uniform(80, 120, (POINT_COUNT, 3)), surfaces.BASKET_RANGES
    values = {name: rng.uniform(*ends, POINT_COUNT) for name, ends in ranges.items()}
    tensors = {name: tf.constant(each, tf.float32) for name, each in values.items()}
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        u = solution(0, spots, **tensors)
    expected, errors = surfaces.price_basket(spots, values), []
    for name, derivative in tape.gradient(u, tensors).items():
        bumped = surfaces.price_basket(spots, values | {name: values[name] + 1e-6})
        slope = (bumped - expected) / 1e-6
        errors.append(harness.relative(derivative.numpy() - slope, slope))
    return harness.relative(u.numpy() - expected, expected), max(errors)


def run_case(case: str, seed: int, rtol: float, max_seconds: float | None) -> list[str]:
    (name, dim), rng = case.split(":"), np.random.default_rng(1)
    if name == "basket":
        problem = surfaces.geometric_basket()
    else:
        problem, truth = FAMILIES[name](int(dim), seed)
        if problem.x0_sample:
            x = rng.normal(0, 2, (POINT_COUNT, problem.dim))
        else:
            x = problem.x0 + rng.uniform(-1, 1, (POINT_COUNT, problem.dim))
            problem = problem.replace(x0_sample=hd.UniformSampling(-1, 1, shifted=True))
    solution, seconds = harness.timed(
        hd.solve, problem, rtol=rtol, seed=seed, max_seconds=max_seconds, verbose=False
    )
    if name == "basket":
        errors = measure_basket(solution, rng)
    else:
        t, (u, gradient) = problem.tspan[not problem.terminal], truth(x)
        errors = (
            harness.relative(solution(t, x) - u, u),
            harness.relative(solution.gradient(t, x) - gradient, gradient),
        )
    figures = f"{errors[0]:.3%}", f"{solution.region_error:.3%}", f"{errors[1]:.1%}"
    return [*figures, "yes" if solution.converged else "no", f"{seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--rtol", type=float, default=1e-3)
    parser.add_argument("--max-seconds", type=float)
    options = parser.parse_args()
    columns = "RMS error", "region_error", "Gradient's error", "Converged", "s"
    harness.start_table("Case", "Seed", *columns)
    for case in options.cases:
        for seed in options.seeds:
            settings = case, seed, options.rtol, options.max_seconds
            harness.row(case, seed, *harness.in_fresh_process(run_case, *settings))


if __name__ == "__main__":
    main()
