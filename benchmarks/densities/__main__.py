"""Do the bounds of densities hold? Each model is solved with no setting but the tolerance.

python -m benchmarks.densities [names...] [--seeds 5] [--rtol 1e-2] [--density]

Each error is shown over its bound. `--density` adds the RMS error of log p at the end of the span.
"""

import argparse
import warnings

import numpy as np

import highdim_tf as hd
from benchmarks import harness
from benchmarks.densities import combined, models
from benchmarks.densities.grid import Reference

MODELS = {
    name.removeprefix("define_"): function
    for name, function in (vars(models) | vars(combined)).items()
    if name.startswith("define_")
}


def measure_errors(solution: hd.DensitySolution, reference: Reference) -> list[float]:
    """Return the errors of the mass or growth rate, mean and covariance, over their bounds."""
    first = (
        (solution.mass(), reference.mass)
        if reference.mass
        else (solution.growth_rate, reference.growth_rate)
    )
    pairs = first, (solution.mean(), reference.mean), (solution.covariance(), reference.covariance)
    # The grids conserve mass to about seven digits.
    return [
        np.linalg.norm(e.value - value) / (np.linalg.norm(e.error) + 1e-7 * np.linalg.norm(value))
        for e, value in pairs
    ]


def measure_density_error(solution: hd.DensitySolution, reference: Reference) -> float:
    x = solution.sample(20_000, seed=0).astype(np.float64)
    errors = solution.log_density(solution.ts[-1], x) - reference.compute_log_density(x)
    return float(np.sqrt(np.nanmean(errors**2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=MODELS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rtol", type=float, default=1e-2)
    parser.add_argument("--density", action="store_true")
    settings = parser.parse_args()
    warnings.simplefilter("ignore")
    columns = "Converged", "Mass or rate", "Mean", "Covariance", "Work", "Seconds"
    harness.start_table("Model", "Seed", *columns, *["log p", "Its bound"] * settings.density)
    for name in settings.names or MODELS:
        problem, reference = MODELS[name]()
        for seed in range(settings.seeds):
            solution = hd.solve(problem, rtol=settings.rtol, seed=seed, verbose=False)
            figures = [*measure_errors(solution, reference), solution.stats.work, solution.seconds]
            if settings.density:
                figures.append(measure_density_error(solution, reference))
                figures.append(solution._get_model(solution.ts[-1]).error)
            harness.row(name, seed, solution.converged, *(f"{each:.3g}" for each in figures))


if __name__ == "__main__":
    main()
