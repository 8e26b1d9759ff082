"""Matplotlib plots of a solution. Each function takes `ax` and returns it."""

from typing import Any

import numpy as np

from highdim_tf._core import checks
from highdim_tf._core.names import resolve_keys, resolve_name
from highdim_tf._core.types import Array
from highdim_tf._solution.surface import Surface

RESOLUTION = {1: 201, 2: 81}
# The ends of a logarithmic axis are at least this factor apart.
MIN_LOG_RANGE = 100
MAX_TICKS = 5
BAND_LABEL = "RMS error bound"


def get_axes(ax: Any) -> Any:
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1] if ax is None else ax


def plot_over_time(solution: Any, ax: Any) -> Any:
    ts, us, errors = solution.ts, solution.us, solution.us_error
    ax = get_axes(ax)
    (line,) = ax.plot(ts, us, marker="o", markersize=3, label="u(t, x0)")
    ax.fill_between(
        ts, us - errors, us + errors, color=line.get_color(), alpha=0.25, linewidth=0, label="error"
    )
    ax.set(xlabel="t", ylabel="u")
    ax.legend()
    return ax


def plot_slice(
    solution: Any,
    surface: Surface,
    axes: Any,
    t: float | None,
    through: Any,
    span: Any,
    parameters: dict[str, float],
    ax: Any,
) -> Any:
    """Plot u over one or two `axes`; see `PIDESolution.plot_slice`."""
    domain = surface.domain
    names = [*range(domain.dim), *domain.parameters]
    selected_axes = [axes] if isinstance(axes, str) or np.ndim(axes) == 0 else list(axes)
    selected_axes = [resolve_name(axis, domain.parameters) for axis in selected_axes]
    parameters = resolve_keys(parameters, domain.parameters)
    if (
        len(selected_axes) not in (1, 2)
        or len(set(selected_axes)) < len(selected_axes)
        or any(a not in names for a in selected_axes)
    ):
        raise ValueError(
            f"axes must be one or two coordinates from 0 to {domain.dim - 1}, or parameters; "
            f"got {axes!r}."
        )
    columns = [names.index(axis) for axis in selected_axes]
    t = domain.to_user_time(0.0) if t is None else t
    base_state = np.array(domain.centre)
    if through is not None:
        through = checks.to_real_array("through", through)
        checks.check_dimension("through", through, domain.dim)
        base_state[: domain.dim] = through
    spans = (
        _compute_spans(surface, base_state, columns)
        if span is None
        else checks.to_real_array("span", span, max_rank=2)
    )
    if spans.shape not in ((2,), (len(columns), 2)):
        raise ValueError("span must be (low, high), or one such pair per axis.")
    ticks = [
        np.linspace(low, high, RESOLUTION[len(columns)])
        for low, high in np.broadcast_to(spans, (len(columns), 2))
    ]
    mesh = np.meshgrid(*ticks)
    states = np.tile(base_state, (*mesh[0].shape, 1))
    states[..., columns] = np.stack(mesh, -1)
    values = {name: states[..., names.index(name)] for name in domain.parameters} | parameters
    x = states[..., : domain.dim]
    covered = solution.covers(t, x, **values)
    u = np.full(covered.shape, np.nan)
    covered_values = {
        name: np.broadcast_to(value, covered.shape)[covered] for name, value in values.items()
    }
    u[covered] = solution(t, x[covered], **covered_values)
    if not covered.any():
        raise ValueError(
            "No point of this slice lies where the networks were trained; change through or span."
        )

    ax = get_axes(ax)
    labels = [axis if isinstance(axis, str) else f"x[{axis}]" for axis in selected_axes]
    if len(columns) == 1:
        (line,) = ax.plot(ticks[0], u, label=f"t = {t:g}")
        if solution.surface_error and np.isfinite(relative_error := solution.surface_error.u):
            band = relative_error * np.sqrt(np.nanmean(u**2))
            style = {"color": line.get_color(), "alpha": 0.25, "linewidth": 0}
            # With several slices on one axes, only the first labels its band.
            label = None if BAND_LABEL in ax.get_legend_handles_labels()[1] else BAND_LABEL
            ax.fill_between(ticks[0], u - band, u + band, label=label, **style)
        ax.set(xlabel=labels[0], ylabel="u")
        ax.legend()
    else:
        ax.figure.colorbar(ax.contourf(*mesh, u, levels=16), ax=ax, label="u")
        ax.set(xlabel=labels[0], ylabel=labels[1], title=f"t = {t:g}")
    return ax


def _compute_spans(surface: Surface, base: Array, columns: list[int]) -> Array:
    """Return default plot ranges `[column, 2]`: three standard deviations around `base`."""
    domain, half_width = surface.domain, 3 * surface.model.diagnostics.scale
    limits = np.c_[base - half_width, base + half_width]
    if domain.neumann:
        low, high = np.array(domain.neumann)[..., None]
        limits[: domain.dim] = limits[: domain.dim].clip(low, high)
    limits[domain.dim :] = np.reshape(list(domain.parameters.values()), (-1, 2))
    return np.asarray(limits[columns])


def plot_losses(solution: Any, ax: Any) -> Any:
    fitted = [
        (t, history)
        for t, history in zip(solution.ts, solution.losses, strict=False)
        if history.any()
    ]
    if not solution.losses:
        raise ValueError("MultilevelPicard trains nothing, so it has no losses.")
    ax = get_axes(ax)
    if all(len(history) == 1 for _, history in fitted):
        ax.plot([t for t, _ in fitted], [history[0] for _, history in fitted], marker="o")
        ax.set(xlabel="t")
    else:
        from matplotlib import cm, colors

        palette = cm.ScalarMappable(colors.Normalize(solution.ts[0], solution.ts[-1]), "viridis")
        for t, history in fitted:
            ax.plot(
                np.arange(1, len(history) + 1), history, color=palette.to_rgba(t), linewidth=0.7
            )
        ax.figure.colorbar(palette, ax=ax, label="t")
        ax.set(xlabel="iteration")
    ax.set(ylabel="mean squared loss", yscale="log" if fitted else "linear")
    _widen_log_axis(ax)
    return ax


def plot_convergence(history: list[list[float]], reference: float | None, ax: Any) -> Any:
    """Plot the error bound of each (seconds, value, error) in `history`."""
    seconds, values, errors = np.array(history).T
    if reference is not None:
        reference = float(checks.to_real_array("reference", reference, max_rank=0))
    ax = get_axes(ax)
    # The first estimate comes after the fit, so on a time axis all would cluster at its end.
    order = np.arange(1, len(seconds) + 1)
    tick_indices = np.unique(np.linspace(0, len(seconds) - 1, MAX_TICKS).round().astype(int))
    ax.plot(order, errors, marker="o", label="error bar")
    if reference is not None:
        ax.plot(
            order,
            np.abs(values - reference),
            marker="s",
            linestyle="--",
            label="distance from the reference",
        )
    ax.set(
        xlabel="estimate, and when it was made",
        ylabel="absolute error",
        yscale="log" if errors.any() else "linear",
    )
    ax.set(
        xticks=tick_indices + 1, xticklabels=[f"{k + 1}\n{seconds[k]:.3g} s" for k in tick_indices]
    )
    ax.set_xlim(0.5, len(seconds) + 0.5)
    _widen_log_axis(ax)
    ax.legend()
    return ax


def _widen_log_axis(ax: Any) -> None:
    """Widen a narrow logarithmic y axis, which would magnify noise."""
    low, high = ax.get_ylim()
    if ax.get_yscale() == "log" and high < MIN_LOG_RANGE * low:
        factor = np.sqrt(MIN_LOG_RANGE * low / high)
        ax.set_ylim(low / factor, high * factor)
