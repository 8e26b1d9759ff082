"""Compare the default solve with QuantLib's Monte Carlo and with contract-specific NumPy code.

python -m benchmarks.desk [--cases NAME ...] [--seed 0]

All aim at a 95% half-width of 0.1%. Each run has a new process. Tracing counts; imports do not.
"""

import argparse
from collections.abc import Callable
from functools import partial

import highdim_tf as hd
from benchmarks import harness, quantlib, sobol
from benchmarks.suite import desk, edges, options

CASES: dict[str, tuple[Callable[[], hd.PIDEProblem], Callable[[], float]]] = {
    "basket": (desk.basket, desk.basket_value),
    "heston": (desk.WILD_HESTON.problem, desk.WILD_HESTON.price),
    "asian": (
        partial(edges.asian_call, *desk.MONTHLY_ASIAN),
        partial(edges.asian_call_value, *desk.MONTHLY_ASIAN),
    ),
    "barrier": (partial(edges.down_and_out, 90), partial(edges.down_and_out_value, 90)),
    "max_call": (options.max_call, lambda: sum(options.MAX_CALL) / 2),
}


def run_library(name: str, seed: int) -> tuple[float, float, float]:
    solution, seconds = harness.timed(hd.solve, CASES[name][0](), seed=seed, verbose=False)
    return solution.value, solution.error, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seed", type=int, default=0)
    settings = parser.parse_args()
    columns = ("Our error", "Our bound", "s", "QuantLib's error", "s", "Ratio")
    harness.start_table("Contract", *columns, "NumPy's error", "s", "Ratio")
    for name in settings.cases:
        truth = CASES[name][1]()
        value, error_bound, took = harness.in_fresh_process(run_library, name, settings.seed)
        cells = [f"{value / truth - 1:.2%}", f"{error_bound / truth:.2%}", f"{took:.2g}"]
        for rival in (quantlib, sobol):
            if name not in rival.CASES:
                cells += [""] * 3
                continue
            price, seconds = harness.in_fresh_process(rival.measure, name, settings.seed)
            cells += [f"{price / truth - 1:.2%}", f"{seconds:.2g}", f"{seconds / took:.2g}"]
        harness.row(name, *cells)


if __name__ == "__main__":
    main()
