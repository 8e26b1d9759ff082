"""Our default solve and the textbook baseline, side by side on the baseline's six cases.

    python -m benchmarks.speed [--plot docs/error-against-time.png]

Each first solve runs in a fresh process, so tracing and compilation count. Imports do not.
"""

import argparse
from statistics import geometric_mean, median
from typing import Any

import keras
import numpy as np

import highdim_tf as hd
from benchmarks import harness, textbook

SEEDS = 5
# A first solve takes seconds, so its time is the median over this many processes.
PROCESS_COUNT = 3


def run_baseline(name: str) -> tuple[float, float, float]:
    keras.utils.set_random_seed(0)
    value, seconds = harness.timed(textbook.solve, textbook.CASES[name], 1.0)
    return value, seconds, harness.peak_gigabytes()


def run_library(
    name: str, rtol: float, seeds: int
) -> tuple[list[tuple[float, float, bool]], float, float]:
    """Return (value, seconds, converged) by seed, peak memory, and the seconds from another x0."""
    problem, runs = hd.problems.get(name), []
    for seed in range(seeds):
        solution, seconds = harness.timed(hd.solve, problem, rtol=rtol, seed=seed)
        runs.append((solution.value, seconds, solution.converged))
    memory = harness.peak_gigabytes()
    moved = problem.replace(x0=problem.x0 + 0.01)
    return runs, memory, harness.timed(hd.solve, moved, rtol=rtol, seed=0)[1] if seeds > 1 else 0


def compare(name: str) -> dict[str, Any]:
    truth = hd.problems.reference(name).value
    value, seconds, memory = harness.in_fresh_process(run_baseline, name)
    runs, own_memory, moved = harness.in_fresh_process(run_library, name, 1e-3, SEEDS)
    error = harness.rms(run[0] / truth - 1 for run in runs)
    repeats = (
        harness.in_fresh_process(run_library, name, 1e-3, 1) for _ in range(PROCESS_COUNT - 1)
    )
    first = median([runs[0][1], *(repeat[0][0][1] for repeat in repeats)])
    again = median([moved, *(run[1] for run in runs[1:])])
    harness.row(
        *(name, f"{abs(value / truth - 1):.2%}", f"{seconds:.1f}", f"{memory:.2f}"),
        *(f"{error:.4%}", f"{first:.2f}", f"{own_memory:.2f}", f"{seconds / first:.0f}x"),
        *(f"{again:.2f}", f"{seconds / again:.0f}x"),
    )
    return {
        "name": name,
        "baseline": (seconds, abs(value / truth - 1)),
        "ours": (first, error),
        "again": again,
    }


def plot(results: list[dict[str, Any]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
    for result in results:
        (line,) = ax.plot(*np.transpose([result["ours"], result["baseline"]]), ":", linewidth=0.8)
        ax.plot(*result["ours"], "o", color=line.get_color(), label=result["name"])
        ax.plot(*result["baseline"], "X", color=line.get_color())
    ax.axhline(1e-3, color="grey", linewidth=0.8, label="rtol")
    ax.set(
        xscale="log", yscale="log", xlabel="seconds, compilation included", ylabel="relative error"
    )
    ax.set_title("highdim_tf (dots) and the textbook method (crosses)")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", help="write error against time to this picture")
    options = parser.parse_args()
    harness.start_table(
        *(
            "Case",
            "Baseline error",
            "s",
            "GB",
            "Our RMS error",
            "s",
            "GB",
            "Ratio",
            "Again, s",
            "Ratio",
        )
    )
    results = [compare(name) for name in textbook.CASES]
    first = geometric_mean(r["baseline"][0] / r["ours"][0] for r in results)
    again = geometric_mean(r["baseline"][0] / r["again"] for r in results)
    harness.row("Geometric mean", *[""] * 6, f"{first:.0f}x", "", f"{again:.0f}x")
    if options.plot:
        plot(results, options.plot)

    harness.start_table("Case at rtol=1e-4", "Error", "Converged", "s")
    for name in ("nonlocal_competition", "nonlocal_sine_gordon", "fisher_kpp", "allen_cahn", "hjb"):
        ((value, seconds, converged),), *_ = harness.in_fresh_process(run_library, name, 1e-4, 1)
        error = abs(value / hd.problems.reference(name).value - 1)
        harness.row(name, f"{error:.1e}", converged, f"{seconds:.2f}")


if __name__ == "__main__":
    main()
