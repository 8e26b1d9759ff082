"""Compare our time with that of NumPy deep splitting with random features, at equal RMS error.

python -m benchmarks.rival [--max-time-ratio 2.5] [--targets 1e-3 ...] [--cases default_risk ...]

The baseline is tuned for each case, and abandoned once a solve takes that ratio times our time.
"""

import argparse
from collections.abc import Sequence
from statistics import median

from benchmarks import harness, random_features

CASES = [(name, dim) for name in ("semilinear_heat", "allen_cahn") for dim in (10, 100, 1000)]
CASES.append(("default_risk", 100))
TARGETS = (1e-3, 2e-4)


def run_library(
    name: str, dim: int, target: float, seeds: Sequence[int] = random_features.SEEDS
) -> tuple[float, float, float, float]:
    """Return the reference, our RMS error, and the seconds of the first and median solves."""
    # Imported here so that the baseline's process has the cores to itself.
    import highdim_tf as hd

    problem, truth = hd.problems.get(name, dim), hd.problems.reference(name, dim).value
    # A 95% bound is about twice the RMS error.
    runs = [harness.timed(hd.solve, problem, rtol=2 * target, seed=seed) for seed in seeds]
    error = harness.rms(solution.value / truth - 1 for solution, _ in runs)
    return truth, error, runs[0][1], median(seconds for _, seconds in runs)


def time_init() -> float:
    """Return the seconds of a minimal TensorFlow program: one traced product of tiny matrices."""
    import tensorflow as tf

    square = tf.function(lambda x: x @ x, autograph=False)
    return harness.timed(lambda: square(tf.ones([16, 16])).numpy())[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-time-ratio", type=float, default=2.5)
    parser.add_argument("--targets", type=float, nargs="+", default=TARGETS)
    names = list(random_features.EQUATIONS)
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    print(
        f"TensorFlow's start-up: {min(harness.in_fresh_process(time_init) for _ in range(5)):.3f} s"
    )
    harness.start_table(
        "Case",
        "d",
        "Target",
        "Our error",
        "Our s",
        "Again, s",
        "Baseline s",
        "Steps, paths, width",
        "Baseline / ours",
    )
    for target in options.targets:
        for name, dim in (case for case in CASES if case[0] in options.cases):
            truth, error, first, again = harness.in_fresh_process(run_library, name, dim, target)
            # Only a fresh process traces, so each further timing of a first solve needs its own.
            more = [
                harness.in_fresh_process(run_library, name, dim, target, [seed]) for seed in (1, 2)
            ]
            seconds = median([first, *(item[2] for item in more)])
            limit = options.max_time_ratio * seconds
            best = harness.in_fresh_process(random_features.tune, name, dim, truth, target, limit)
            baseline = (f"over {limit:.1f}", "none found", f"over {options.max_time_ratio:g}")
            if best:
                settings = f"{best.steps}, {best.paths}, {best.width}"
                baseline = (f"{best.seconds:.2g}", settings, f"{best.seconds / seconds:.2g}")
            own = (f"{error:.4%}", f"{seconds:.2f}", f"{again:.2f}")
            harness.row(name, dim, f"{target:.2%}", *own, *baseline)


if __name__ == "__main__":
    main()
