"""Problems stated with `control=`, beside the same with the minimum worked out by hand.

    python -m benchmarks.policies [--cases NAME ...] [--seeds 0 1 2 3 4]

Each policy is also simulated. Both forms are solved in one process, after a warm-up.
"""

import argparse
from functools import partial

import numpy as np

import highdim_tf as hd
from benchmarks import harness
from benchmarks.suite import control

CASES = {
    "regulator": (lambda by_hand: control.regulator(50, by_hand)[0], 1e-3),
    "swing_up": (partial(control.pendulums, 1, np.pi - 0.1, 4), 1e-2),
    "ten_pendulums": (partial(control.pendulums, 10, 0.5, 2), 1e-2),
}
PATHS = 10_000


def format_cell(solution: hd.PIDESolution) -> tuple[str, str]:
    missed = "" if solution.converged else ", missed"
    return f"{solution.value:.4f} +/- {solution.error:.4f}{missed}", f"{solution.seconds:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(5)))
    settings = parser.parse_args()
    hd.solve(hd.problems.sine_gordon(10), rtol=0.1)
    harness.start_table("Problem", "Seed", "With control=", "s", "By hand", "s", "Simulated cost")
    for name in settings.cases:
        state, rtol = CASES[name]
        for seed in settings.seeds:
            stated, derived = (
                hd.solve(state(by_hand), rtol=rtol, seed=seed, verbose=False)
                for by_hand in (False, True)
            )
            costs = hd.simulate(state(False), stated, paths=PATHS, seed=seed).payoff
            simulated = f"{costs.mean():.4f} +/- {2 * costs.std() / PATHS**0.5:.4f}"
            harness.row(name, seed, *format_cell(stated), *format_cell(derived), simulated)


if __name__ == "__main__":
    main()
