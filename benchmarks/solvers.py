"""The three solvers on the whole catalogue: relative error +/- its bound, and seconds.

python -m benchmarks.solvers [--rtol 3e-3] [--max-seconds 5]
"""

import argparse
from itertools import combinations

import highdim_tf as hd
from benchmarks import harness

SOLVERS = (hd.DeepSplitting, hd.DeepBSDE, hd.MultilevelPicard)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rtol", type=float, default=3e-3)
    parser.add_argument("--max-seconds", type=float, default=5)
    options = vars(parser.parse_args())
    harness.start_table("Problem", *(solver.__name__ for solver in SOLVERS))
    covered, agreed = [], []
    for name in hd.problems.names():
        reference, cells, solutions = hd.problems.reference(name), [], []
        for solver in SOLVERS:
            try:
                solution = hd.solve(
                    hd.problems.get(name), solver(), seed=0, verbose=False, **options
                )
            except (ValueError, hd.DivergenceError) as error:
                cells.append("refused" if isinstance(error, ValueError) else "diverged")
                continue
            deviation, size = abs(solution.value - reference.value), abs(reference.value)
            cells.append(
                f"{deviation / size:.0e} ± {solution.error / size:.0e}, {solution.seconds:.1f} s"
            )
            covered.append(deviation <= solution.error + (reference.uncertainty or 0))
            solutions.append(solution)
        agreed += [
            abs(a.value - b.value) <= a.error + b.error for a, b in combinations(solutions, 2)
        ]
        harness.row(name, *cells)
    print(f"\n{sum(covered)} of {len(covered)} bounds cover the reference.")
    print(f"{sum(agreed)} of {len(agreed)} pairs of solvers agree within their bounds.")


if __name__ == "__main__":
    main()
