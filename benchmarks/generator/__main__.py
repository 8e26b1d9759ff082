"""Do the error bounds hold on random equations? Each is solved with no setting but the tolerance.

python -m benchmarks.generator [--first 2500] [--count 300] [--rtol 1e-2] [--budget 1]

`--budget` is the fraction of the default work that each solve may take.
Equations below index 2500 have informed fixes.
"""

import argparse

import numpy as np

import highdim_tf as hd
from benchmarks import harness
from benchmarks.generator.reference import draw_solved_equation
from highdim_tf._runtime import job


def solve_equation(index: int, rtol: float) -> tuple[float, bool]:
    """Print one row. Return the error in units of the bound, and whether the solve converged."""
    equation, expected = draw_solved_equation(index)
    label = index, " + ".join(equation.features), equation.dim, f"{expected:.6g}"
    try:
        solution = hd.solve(equation.build_problem(), rtol=rtol, seed=index, verbose=False)
    except hd.DivergenceError:
        harness.row(*label, "DivergenceError", "", "", "False", "")
        return np.inf, False
    ratio = abs(solution.value - expected) / max(solution.error, 1e-300)
    result = f"{solution.value:.6g}", f"{solution.error:.2g}", f"{ratio:.2f}", solution.converged
    harness.row(*label, *result, f"{solution.seconds:.1f}")
    return ratio, solution.converged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=2500)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--rtol", type=float, default=1e-2)
    parser.add_argument("--budget", type=float, default=1)
    settings = parser.parse_args()
    job.DEFAULT_WORK *= settings.budget
    columns = "Expected", "Value", "Bound", "Error / bound", "Converged", "Seconds"
    harness.start_table("Index", "Features", "d", *columns)
    indices = range(settings.first, settings.first + settings.count)
    ratios, converged = np.transpose([solve_equation(index, settings.rtol) for index in indices])
    harness.start_table(
        "Equations", "Converged", "Inside the bound", "Worst converged error / bound"
    )
    worst = ratios[converged > 0].max(initial=0)
    harness.row(
        len(ratios), f"{converged.mean():.1%}", f"{np.mean(ratios <= 1):.1%}", f"{worst:.2f}"
    )


if __name__ == "__main__":
    main()
