"""Rewrites highdim_tf/problems/values.json by methods that share no code with the library.

    python references/compute.py [name ...]

With names, only those problems are recomputed. Closed forms are not stored. An uncertainty from
a grid is the change between two grids, rounded up to a power of ten, and never below a floor
that covers time stepping and rounding. It is an estimate, not a bound.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import extremes
import numpy as np
import spectral
from spectral import Array, Map, Reaction

Row = tuple[int, float, float, float]  # dim, horizon, value, uncertainty

TARGET = Path(__file__).parents[1] / "highdim_tf" / "problems" / "values.json"
TIMES = (0.2, 0.5, 1.0)

CUBE = "Gauss-Lobatto tensor grid reduced by symmetry, at two resolutions."
RADIAL = "Radial Chebyshev collocation, at two resolutions."
KERNEL = "Radial Chebyshev collocation with the kernel as a heat flow, at two resolutions."
NEWTON = "Quadrature for the equation without f, then one simulated Newton step for f."


def row(dim: int, horizon: float, value: float, error: float) -> Row:
    digits = -math.ceil(math.log10(error))
    return dim, horizon, round(float(value), digits + 1), float(f"1e{-digits}")


def solve_on_two_grids(
    solver: Callable[[int, int, Sequence[float]], Array],
    nodes_by_dim: Mapping[int, tuple[int, int]],
    times: Sequence[float],
    floor: float,
) -> Iterator[Row]:
    for dim, sizes in nodes_by_dim.items():
        coarse, fine = (solver(dim, nodes, times) for nodes in sizes)
        error = max(
            *abs(fine - coarse), floor
        )  # maximum over the horizons: a single one can agree by coincidence
        for horizon, value in zip(times, fine, strict=True):
            yield row(dim, horizon, value, error)


def in_cube(f: Reaction) -> Iterator[Row]:
    nodes = {1: (20, 24), 5: (10, 12), 10: (8, 9)}
    return solve_on_two_grids(partial(spectral.neumann_cube, f), nodes, TIMES, 1e-9)


def with_kernel(f: Reaction, dims: Sequence[int] = (1, 5, 10)) -> Iterator[Row]:
    nodes = dict.fromkeys(dims, (48, 64))
    return solve_on_two_grids(partial(spectral.radial_nonlocal, f), nodes, TIMES, 1e-9)


def local(f: Map) -> Iterator[Row]:
    nodes: dict[int, tuple[int, int]] = dict.fromkeys((10, 100, 1000, 10000), (56, 80))
    return solve_on_two_grids(partial(spectral.radial_local, f), nodes, [0.3], 1e-10)


def double_well(u: Array) -> Array:
    return u - u * u * u


def strong_competition() -> Iterator[Row]:
    for dim in (1, 5, 10):
        mass = (0.01 * math.pi) ** (dim / 2)
        yield from with_kernel(lambda u, kernel, mass=mass: u * (1 - kernel @ u / mass), [dim])


def allen_cahn_arctan() -> Iterator[Row]:
    for dim, paths in ((10, 40000), (100, 3000), (1000, 500)):
        estimate = extremes.reaction(
            double_well, np.arctan, lambda top: 1 / (1 + top**2), math.sqrt(2), dim, 0.3, paths
        )
        yield row(dim, 0.3, *estimate)


def default_risk() -> Iterator[Row]:
    def f(u: Array) -> Array:
        return -(np.interp(u, (50, 70), (0.2, 0.02)) / 3 + 0.02) * u

    def compute_expected_minimum(top: Array) -> Array:
        """-log(x_i / 100) is a Brownian motion: the drift 0.02 cancels volatility^2 / 2."""
        return 100 * np.exp(-top)

    estimate = extremes.reaction(
        f, compute_expected_minimum, lambda top: -compute_expected_minimum(top), 0.2, 100, 1.0, 3000
    )
    yield row(100, 1.0, *estimate)


def different_rates() -> Iterator[Row]:
    yield row(100, 0.5, *extremes.different_rates(100, 0.5, 8000))


TABLES: dict[str, tuple[str, Callable[[], Iterator[Row]]]] = {
    "fisher_kpp": (CUBE, lambda: in_cube(lambda u, _: u * (1 - u))),
    "nonlocal_allen_cahn": (CUBE, lambda: in_cube(lambda u, w: (a := double_well(u)) - w @ a)),
    "nonlocal_competition": (KERNEL, lambda: with_kernel(lambda u, k: u * (1 - k @ u))),
    "nonlocal_sine_gordon": (KERNEL, lambda: with_kernel(lambda u, k: np.sin(u) - k @ u)),
    "strong_competition": (KERNEL, strong_competition),
    "allen_cahn": (
        f"{RADIAL} The often quoted 0.052802 for d=100 is 0.04% too high.",
        lambda: local(double_well),
    ),
    "semilinear_heat": (RADIAL, lambda: local(lambda u: (1 - u**2) / (1 + u**2))),
    "sine_gordon": (RADIAL, lambda: local(np.sin)),
    "allen_cahn_arctan": (NEWTON, allen_cahn_arctan),
    "default_risk": (
        f"{NEWTON} The published 57.300, which we have not verified, is 0.014% higher.",
        default_risk,
    ),
    "different_rates": (
        "Quadrature for the price at 5%, plus the simulated gain of a near-optimal borrowing "
        "policy: a lower bound whose gap is of second order in the spread of the rates. "
        "The published 21.299, which we have not verified, is 0.6% higher.",
        different_rates,
    ),
}


def rewrite(names: Sequence[str]) -> None:
    tables = json.loads(TARGET.read_text()) if TARGET.exists() else {}
    for name in names:
        method, compute = TABLES[name]
        tables[name] = {"method": method, "values": list(compute())}
    entries = [
        f'"{name}": {{\n  "method": {json.dumps(table["method"])},\n  "values": [\n    '
        + ",\n    ".join(map(json.dumps, table["values"]))
        + "\n  ]\n}"
        for name, table in sorted(tables.items())
    ]
    TARGET.write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Recompute the catalogue's reference values.")
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(TABLES)}")
    chosen = parser.parse_args().names or list(TABLES)
    if unknown := set(chosen) - set(TABLES):
        parser.error(f"no stored table for {', '.join(sorted(unknown))}")
    rewrite(chosen)
