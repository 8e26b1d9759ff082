"""Compare values, Greeks and bounds with references that are independent of the library.

python -m benchmarks.greeks [--items reads basket ...] [--seeds 0 1 2 3 4]

Times are those of the call, with its tracing.
"""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import tensorflow as tf

import highdim_tf as hd
from benchmarks import harness
from benchmarks.harness import relative
from benchmarks.suite import options
from benchmarks.suite.classical import Array


def check_surface(settings: argparse.Namespace) -> None:
    """Check every covered value of a call and a put after a default solve, to 98% of the span."""
    columns = ("Worst error / price at x0", "Worst error of delta", "Two deviations covered")
    harness.start_table("Option", "Seed", *columns)
    spots = np.linspace(1, 500, 2000)[:, None]
    usual = np.abs(np.log(spots[:, 0] / 100) - 0.03) <= 0.4
    for name in ("call", "put"):
        for seed in settings.seeds:
            problem, truth = options.ONE_ASSET[name](1, seed)
            solution, result = hd.solve(problem, seed=seed, verbose=False), []
            for t in np.linspace(0, 0.98, 99):
                x = spots[covered := solution.covers(t, spots)]
                u, delta = truth(x, 1 - t)
                deviations = solution(t, x) - u, solution.gradient(t, x) - delta
                result.append(
                    [
                        *(np.abs(deviation).max() for deviation in deviations),
                        not covered[usual].all(),
                    ]
                )
            price, delta, gaps = np.max(result, 0)
            harness.row(name, seed, f"{price / solution.value:.2%}", f"{delta:.3f}", not gaps)


def start_estimate_table() -> None:
    columns = ("rtol", "Converged", "Worst error", "Widest bound", "Entries inside", "Median s")
    harness.start_table("Quantity", *columns)


def print_estimate_row(
    label: str,
    problem: hd.PIDEProblem,
    solutions: dict[int, Any],
    quantity: Any,
    truth: Array,
    rtol: float,
) -> float:
    """Print one row over `solutions`, which are keyed by seed. Return the median time."""
    runs = [
        harness.timed(hd.estimate, problem, solution, quantity, rtol=rtol, seed=seed)
        for seed, solution in solutions.items()
    ]
    result, seconds = [run[0] for run in runs], median(run[1] for run in runs)
    harness.row(
        *(label, f"{rtol:g}", f"{sum(entry.converged for entry in result)}/{len(result)}"),
        f"{max(relative(entry.value - truth, truth) for entry in result):.2%}",
        f"{max(relative(entry.error, truth) for entry in result):.2%}",
        f"{np.mean([np.abs(entry.value - truth) <= entry.error for entry in result]):.0%}",
        f"{seconds:.1f}",
    )
    return seconds


def solve_seeds(problem: hd.PIDEProblem, seeds: list[int], rtol: float) -> dict[int, Any]:
    solutions = {seed: hd.solve(problem, rtol=rtol, seed=seed, verbose=False) for seed in seeds}
    for solution in solutions.values():
        # The second fit belongs to the solve, and not to whichever estimate comes first.
        assert len(solution.ts)
    return solutions


def basket(settings: argparse.Namespace) -> None:
    """Measure the Greeks of a basket of ten assets."""
    assets = options.Basket.drawn(10)
    volatility, truth = tf.Variable(assets.volatilities), assets.greeks()
    problem = assets.problem(volatility)
    solutions = solve_seeds(problem, settings.seeds, 3e-3)
    start_estimate_table()
    quantities = {
        "deltas": ("gradient", 5e-3),
        "vegas": (volatility, 1e-2),
        "gammas": ("hessian", 3e-2),
    }
    for name, (quantity, rtol) in quantities.items():
        print_estimate_row(f"Basket's {name}", problem, solutions, quantity, truth[name], rtol)


def volatilities(settings: argparse.Namespace) -> None:
    """Measure vegas of 100 assets, with a variable per volatility or one that scales them all."""
    assets = options.Basket.drawn(100)
    entry, level, truth = (
        tf.Variable(assets.volatilities),
        tf.Variable(1.0),
        assets.greeks()["vegas"],
    )
    many = assets.problem(entry)
    one = assets.problem(lambda: level * assets.volatilities.astype(np.float32))
    solutions = solve_seeds(many, settings.seeds, 1e-2)
    start_estimate_table()
    first = print_estimate_row(
        "One volatility", one, solutions, level, truth @ assets.volatilities, 1e-2
    )
    second = print_estimate_row("100 volatilities", many, solutions, entry, truth, 1e-2)
    harness.row("Ratio", *[""] * 5, f"{second / first:.1f}x")


def gradient(
    label: str, case: Callable[[], tuple[Any, Array]], rtol: float, settings: argparse.Namespace
) -> None:
    problem, truth = case()
    solutions = solve_seeds(problem, settings.seeds, rtol)
    start_estimate_table()
    print_estimate_row(label, problem, solutions, "gradient", truth, 1e-2)


def bounds(settings: argparse.Namespace) -> None:
    """Measure the bounds of the Bermudan call on the maximum of five assets."""
    columns = ("Value", "Bounds", "Apart", "Overlap the published", "Solve s", "Bounds s")
    harness.start_table("Seed", *columns)
    for seed in settings.seeds:
        solution = hd.solve(options.max_call(), seed=seed, verbose=False)
        (lower, upper), seconds = harness.timed(getattr, solution, "bounds")
        harness.row(
            *(seed, f"{solution.value:.3f} +/- {solution.error:.3f}", f"{lower:.3f}, {upper:.3f}"),
            f"{upper / lower - 1:.2%}",
            lower <= options.MAX_CALL[1] and upper >= options.MAX_CALL[0],
            *(f"{solution.seconds:.1f}", f"{seconds:.1f}"),
        )


ITEMS: dict[str, Callable[[argparse.Namespace], None]] = {
    "reads": check_surface,
    "basket": basket,
    "volatilities": volatilities,
    "heston": partial(gradient, "Heston's gradient", options.heston, 1.5e-2),
    "default_risk": partial(gradient, "Default-risk deltas", options.default_risk, 1e-3),
    "bounds": bounds,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", nargs="+", choices=ITEMS, default=list(ITEMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(5)))
    settings = parser.parse_args()
    for item in settings.items:
        ITEMS[item](settings)


if __name__ == "__main__":
    main()
