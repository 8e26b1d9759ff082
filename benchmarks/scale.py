"""Time and memory as the dimension, the steps and the draws grow, and over many solves.

python -m benchmarks.scale
"""

import math
import subprocess
import sys
from statistics import median
from typing import Any

import numpy as np
import tensorflow as tf

import highdim_tf as hd
from benchmarks import harness
from benchmarks.suite.classical import solve_line


def front(dim: int) -> tuple[hd.PIDEProblem, float]:
    """A Fisher-KPP front along the diagonal. Its reaction raises the answer by more than half."""
    problem = hd.PIDEProblem(
        g=lambda x: tf.sigmoid(2 * tf.reduce_sum(x, -1) / math.sqrt(dim) - 1),
        f=lambda u: u * (1 - u),
        sigma=np.full(dim, 0.6),
        x0=np.zeros(dim),
        tspan=(0, 1),
    )
    truth = solve_line(
        lambda z: 1 / (1 + np.exp(1 - 2 * z)),
        lambda t, z, u, u_z, u_zz: 0.18 * u_zz + u * (1 - u),
        (-7, 7),
        0.0,
        1.0,
    )
    return problem, truth


def measure(name: str, dim: int, draws: int | None, options: dict[str, Any]) -> tuple[str, ...]:
    if name == "front":
        problem, truth = front(dim)
    else:
        problem, truth = hd.problems.get(name, dim), hd.problems.reference(name, dim).value
    solution = hd.solve(problem, hd.DeepSplitting(mc_draws=draws), seed=0, **options)
    errors = (abs(size / truth) for size in (solution.value - truth, solution.error))
    return (
        *(f"{e:.1e}" for e in errors),
        f"{solution.seconds:.1f}",
        f"{harness.peak_gigabytes():.2f}",
    )


def sweep() -> list[str]:
    problem, peaks = hd.problems.fisher_kpp(), []
    for index in range(100):
        hd.solve(problem.replace(x0=problem.x0 + index / 1000), seed=index)
        peaks.append(f"{harness.peak_gigabytes():.3f}")
    return [peaks[index] for index in (9, 49, 99)]


def measure_import_seconds() -> float:
    """Return the seconds that importing the package adds to importing TensorFlow."""
    code = "import tensorflow, timeit; print(timeit.timeit('import highdim_tf', number=1))"
    return median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def main() -> None:
    harness.start_table("Case", "d", "Setting", "Error", "Bound", "s", "GB")
    runs = [(n, d, None, {}) for n in ("allen_cahn", "hjb", "front") for d in (1000, 10_000)]
    runs += [("allen_cahn", 100, None, {"dt": dt}) for dt in (0.03, 0.003)]
    runs += [("nonlocal_allen_cahn", 10, draws, {}) for draws in (10, 100)]
    for name, dim, draws, options in runs:
        setting = f"mc_draws={draws}" if draws else f"dt={options['dt']}" if options else ""
        harness.row(
            name, dim, setting, *harness.in_fresh_process(measure, name, dim, draws, options)
        )
    print("\nPeak GB after 10, 50 and 100 solves:", *harness.in_fresh_process(sweep))
    print(f"The import adds {measure_import_seconds():.2f} s")


if __name__ == "__main__":
    main()
