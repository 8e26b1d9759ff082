"""matplotlib figures of a `DensitySolution`. Each takes `ax` and returns it."""

from typing import Any

import numpy as np

from highdim_tf._core.types import Array
from highdim_tf._density.history import History
from highdim_tf._solution.plots import get_axes

MAX_LEGEND_ENTRIES, GRID_SIZE = 6, 160
# A marginal's axis leaves out this fraction of the population on each side.
TAIL_FRACTION = 2e-4
# The mass is drawn on a logarithmic axis if it varies by more than this factor.
MAX_LINEAR_RATIO = 100
DENSITY_LABEL = "density / mass"


def get_labels(names: Any, dim: int) -> list[str]:
    """Return one label per coordinate. Dollar signs in `names` stay text."""
    if names is None:
        return [f"x[{index}]" for index in range(dim)]
    names = [names] if isinstance(names, str) else list(names)
    if len(names) != dim:
        raise ValueError(f"names has {len(names)} entries but the problem has {dim} dimensions.")
    return [str(name).replace("$", r"\$") for name in names]


def plot_moments(history: History, labels: list[str], ax: Any) -> Any:
    import matplotlib.pyplot as plt

    if ax is None:
        ax = plt.subplots(3, sharex=True, layout="constrained", figsize=(6.4, 6.4))[1]
    if np.shape(ax) != (3,):
        raise ValueError("ax must hold three axes: for the mass, the means and the deviations.")
    is_linear = np.abs(history.log_mass).max() < np.log(MAX_LINEAR_RATIO)
    ax[0].plot(history.times, np.exp(history.log_mass) if is_linear else history.log_mass, "k")
    ax[0].set_ylabel("mass" if is_linear else "log mass")
    ax[0].set_ylim(bottom=0 if is_linear else None)
    changes = np.ptp(history.mean, axis=0) + np.ptp(history.deviation, axis=0)
    named = np.sort(np.argsort(-changes)[:MAX_LEGEND_ENTRIES])
    for own, values, label in zip(
        ax[1:], (history.mean, history.deviation), ("mean", "standard deviation"), strict=True
    ):
        own.plot(history.times, np.delete(values, named, 1), color="0.8", linewidth=0.8)
        lines = own.plot(history.times, values[:, named])
        own.set_ylabel(label)
    ax[1].legend(
        lines, [labels[k] for k in named], loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
    ax[2].set(xlabel="t", ylim=(0, None))
    return ax


def plot_marginal(
    x: Array, weights: Array, axes: Any, labels: list[str], title: str, ax: Any
) -> Any:
    from scipy.ndimage import gaussian_filter

    columns = _resolve_axes("axes", axes, labels, max_count=2)
    x, ax = x[:, columns].astype(np.float64), get_axes(ax)
    ranges = np.quantile(
        x, [TAIL_FRACTION, 1 - TAIL_FRACTION], 0, weights=weights, method="inverted_cdf"
    )
    histogram, edges = np.histogramdd(
        x, GRID_SIZE, ranges.T.tolist(), density=True, weights=weights
    )
    centres = [(each[1:] + each[:-1]) / 2 for each in edges]
    # Scott's rule for a range of eight standard deviations.
    bandwidth = GRID_SIZE / 8 * (weights @ weights) ** (1 / (len(columns) + 4))
    smoothed = gaussian_filter(histogram, bandwidth)
    if len(columns) == 1:
        (line,) = ax.plot(centres[0], smoothed, label=title)
        ax.fill_between(centres[0], smoothed, color=line.get_color(), alpha=0.15, linewidth=0)
        ax.set(xlabel=labels[columns[0]], ylabel=DENSITY_LABEL)
        ax.autoscale()
        ax.set_ylim(bottom=0)
        ax.legend(frameon=False)
    else:
        filled = ax.contourf(*centres, smoothed.T, levels=12, cmap="Blues")
        ax.figure.colorbar(filled, ax=ax, label=DENSITY_LABEL)
        ax.set(xlabel=labels[columns[0]], ylabel=labels[columns[1]], title=title)
    return ax


def plot_history(history: History, axis: Any, labels: list[str], ax: Any) -> Any:
    from scipy.ndimage import gaussian_filter1d

    (column,) = _resolve_axes("axis", axis, labels, max_count=1)
    ranges, histograms = history.ranges[:, :, column], history.histograms[:, column]
    edges, ax = np.linspace(ranges.min(), ranges.max(), GRID_SIZE + 1), get_axes(ax)
    cumulative = [
        np.interp(edges, np.linspace(ends[0], ends[1], len(row) + 1), np.r_[0, np.cumsum(row)])
        for ends, row in zip(ranges, histograms, strict=True)
    ]
    density = gaussian_filter1d(np.diff(cumulative) / np.diff(edges), 1)
    # A narrow founder would otherwise set the whole colour scale.
    limit = 2 * np.median(density.max(1))
    mesh = ax.pcolormesh(
        *(history.times, (edges[1:] + edges[:-1]) / 2, density.T),
        shading="gouraud",
        cmap="Blues",
        vmin=0,
        vmax=min(limit, density.max()),
        rasterized=True,
    )
    extend = "max" if limit < density.max() else "neither"
    ax.figure.colorbar(mesh, ax=ax, label=DENSITY_LABEL, extend=extend)
    ax.set(xlabel="t", ylabel=labels[column])
    return ax


def _resolve_axes(argument: str, axes: Any, labels: list[str], max_count: int) -> list[int]:
    chosen = [axes] if np.ndim(axes) == 0 else list(axes)
    known = {label.replace(r"\$", "$"): index for index, label in enumerate(labels)}
    columns = [known.get(each, each) for each in chosen]
    if not 0 < len(set(columns)) == len(columns) <= max_count or any(
        each not in range(len(labels)) for each in columns
    ):
        raise ValueError(
            f"{argument} must be {('one coordinate', 'one or two coordinates')[max_count - 1]}, by "
            f"index from 0 to {len(labels) - 1} or by one of names; got {axes!r}."
        )
    return list(map(int, columns))
