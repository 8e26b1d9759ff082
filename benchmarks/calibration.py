"""Measure the coverage of the error bounds on the suite, with no setting but the tolerance.

python -m benchmarks.calibration [--rtol 1e-2 1e-3] [--seeds 5] [--cases NAME_OR_GROUP ...]

With `--reads`, also check `gradient_error` and `surface_error` where all of u is known.
"""

import argparse
from dataclasses import astuple, dataclass
from statistics import fmean, median

import highdim_tf as hd
from benchmarks import harness, surface_errors
from benchmarks.suite import (
    control,
    coupled,
    coupled_held_out,
    desk,
    edges,
    further,
    options,
    systems,
    tuning,
)
from benchmarks.suite.case import Case

GROUPS = {
    "original": (*tuning.CASES, *further.CASES),
    "coupled": coupled.CASES,
    "coupled, held out": coupled_held_out.CASES,
    "options": options.CASES,
    "edges": edges.CASES,
    "control": control.CASES,
    "systems": systems.CASES,
    "desk": desk.CASES,
}


@dataclass(frozen=True)
class Run:
    case: str
    # Both relative to the reference value.
    error: float
    error_bound: float
    converged: bool
    seconds: float
    surface: surface_errors.SurfaceErrors | None = None


def run(case: Case, rtol: float, seed: int, with_surface: bool) -> Run:
    try:
        solution = hd.solve(problem := case.problem(), rtol=rtol, seed=seed, verbose=False)
    except hd.DivergenceError:
        return Run(case.name, float("nan"), float("nan"), False, float("nan"))
    solution = solution[case.component] if case.component else solution
    error, error_bound = (
        abs(size / case.truth()) for size in (solution.value - case.truth(), solution.error)
    )
    surface = (
        surface_errors.measure_surface_errors(problem, solution, case.surface)
        if with_surface and case.surface
        else None
    )
    return Run(case.name, error, error_bound, solution.converged, solution.seconds, surface)


def print_summary(label: str, runs: list[Run], rtol: float) -> None:
    by_case = [
        [r for r in runs if r.case == name and r.error_bound == r.error_bound]
        for name in {r.case for r in runs}
    ]
    widths = [
        median(r.error_bound for r in own) / harness.rms(r.error for r in own)
        for own in by_case
        if own
    ]
    coverage_flags = [
        (r.inside, r.u[0] <= r.u[1], r.gradient[0] <= r.gradient[1])
        for run in runs
        if (r := run.surface)
    ]
    harness.row(
        *(label, f"{rtol:g}", len(runs)),
        f"{sum(r.error <= r.error_bound for r in runs) / len(runs):.0%}",
        f"{max((r.error for r in runs if r.converged), default=0) / rtol:.2f}",
        f"{sum(r.converged for r in runs) / len(runs):.0%}",
        f"{median(widths or [float('nan')]):.1f}",
        f"{median(r.seconds for r in runs):.1f}",
        *(f"{fmean(item):.0%}" for item in zip(*coverage_flags, strict=True)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rtol", type=float, nargs="+", default=[1e-2, 1e-3])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--reads", action="store_true")
    settings = parser.parse_args()
    columns = ("rtol", "Runs", "Within bound", "Worst converged error / rtol")
    columns += ("Converged", "Median bound / RMS error", "Median s")
    columns += (
        "Gradient's entries in bound",
        "u in bound",
        "Its gradient in bound",
    ) * settings.reads
    harness.start_table("Equation", *columns)
    results: dict[tuple[str, float], list[Run]] = {}
    for rtol in settings.rtol:
        for group, cases in GROUPS.items():
            for case in (c for c in cases if {c.name, group} & {*(settings.cases or [group])}):
                runs = [run(case, rtol, seed, settings.reads) for seed in range(settings.seeds)]
                print_summary(case.description, runs, rtol)
                for label in (group, "all"):
                    results.setdefault((label, rtol), []).extend(runs)
                harness.record(
                    "calibration", [(*key, *astuple(r)) for key in results for r in results[key]]
                )
    harness.start_table("Suite", *columns)
    for (label, rtol), runs in sorted(results.items()):
        print_summary(label, runs, rtol)


if __name__ == "__main__":
    main()
