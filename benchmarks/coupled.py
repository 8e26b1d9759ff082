"""Compare the default solve with the trained baseline on the coupled families.

python -m benchmarks.coupled [--rtol 3e-3] [--seeds 5] [--dims 20 100] [--families NAME ...]

Each solve runs in a new process, so tracing and compilation count. Imports do not. A seed selects
the member of the family as well as the noise. The baseline does the same work on every seed, so
it runs on the first alone.
"""

import argparse
from statistics import geometric_mean, median

import numpy as np

import highdim_tf as hd
from benchmarks import harness, trained
from benchmarks.suite.coupled import FAMILIES

# The baseline supports no integrals, obstacles or state-dependent sigma.
SHARED = ("rotated_wells", "regulator", "ring")


def run_baseline(name: str, dim: int, seed: int) -> dict[str, float]:
    return dict(trained.report(*FAMILIES[name](dim, seed), 80, 24, seed))


def run_library(
    name: str, dim: int, seed: int, rtol: float, seconds: float | None
) -> dict[str, float]:
    """Solve one member, and evaluate its gradient at the baseline's points near x0."""
    problem, truth = FAMILIES[name](dim, seed)
    solution, took = harness.timed(hd.solve, problem, rtol=rtol, seed=seed, max_seconds=seconds)
    x0, sigma = (
        np.asarray(problem.x0, float)[None],
        0.5 if callable(problem.sigma) else problem.sigma,
    )
    near = x0 + np.ravel(sigma)[0] / 4 * np.random.default_rng(1).normal(size=(32, dim))
    gradients, t = truth(near)[1], problem.tspan[not problem.terminal]
    return {
        "error": solution.value / truth(x0)[0][0] - 1,
        "gradient_error": np.linalg.norm(solution.gradient(t, near) - gradients)
        / np.linalg.norm(gradients),
        "seconds": took,
        "converged": solution.converged,
        "gigabytes": harness.peak_gigabytes(),
    }


def format_cells(runs: list[dict[str, float]]) -> list[str]:
    if not runs:
        return [""] * 3
    errors = (harness.rms(run[key] for run in runs) for key in ("error", "gradient_error"))
    return [*(f"{error:.2%}" for error in errors), f"{median(run['seconds'] for run in runs):.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rtol", type=float, default=3e-3)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--dims", type=int, nargs="+", default=[20, 100])
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=SHARED)
    parser.add_argument("--max-seconds", type=float)
    parser.add_argument("--alone", action="store_true", help="leave the yardstick out")
    options = parser.parse_args()
    columns = (
        "Baseline's error",
        "Its gradient's",
        "s",
        "Our RMS error",
        "Our gradient's",
        "s",
    )
    harness.start_table("Family", "d", *columns, "Converged", "GB", "Ratio")
    ratios, results = [], []
    for name in options.families:
        for dim in options.dims:
            baseline_runs, library_runs = [], []
            for seed in range(options.seeds):
                if name in SHARED and not (options.alone or seed):
                    baseline_runs.append(harness.in_fresh_process(run_baseline, name, dim, seed))
                settings = (name, dim, seed, options.rtol, options.max_seconds)
                library_runs.append(harness.in_fresh_process(run_library, *settings))
            pairs = [a["seconds"] / b["seconds"] for a in baseline_runs for b in library_runs]
            ratios += pairs
            harness.row(
                *(name, dim, *format_cells(baseline_runs), *format_cells(library_runs)),
                f"{sum(run['converged'] for run in library_runs)}/{len(library_runs)}",
                f"{max(run['gigabytes'] for run in library_runs):.2f}",
                f"{geometric_mean(pairs):.1f}x" if pairs else "",
            )
            results.append(
                {"family": name, "dim": dim, "yardstick": baseline_runs, "ours": library_runs}
            )
            harness.record("coupled", results)
    if ratios:
        harness.row("Geometric mean", *[""] * 9, f"{geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    main()
