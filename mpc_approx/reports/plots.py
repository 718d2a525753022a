"""Figures. They use no global matplotlib state, and read no label as math."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mpc_approx.analysis import frontier
from mpc_approx.errors import require_choice
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.fitting import Fittable
from mpc_approx.support import files

_GREY, _BLUE = "#9aa3ad", "#1f6fb2"


def bars(title: str, unit: str, series: Mapping[str, Mapping[str, float | None]], log: bool = False) -> Figure:
    """A bar for each series at each name. The last series is ours."""
    names = list(dict.fromkeys(name for values in series.values() for name, value in values.items() if value))
    figure = Figure(figsize=(8, 1.3 + 0.17 * len(names) * max(len(series), 1.5)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(series)
    for i, (label, values) in enumerate(series.items()):
        places = np.arange(len(names)) + (i - (len(series) - 1) / 2) * height
        axes.barh(
            places,
            [values.get(name) or 0 for name in names],
            height,
            label=label,
            color=_BLUE if i == len(series) - 1 else _GREY,
            log=log and bool(names),
        )
    axes.set_yticks(range(len(names)), [name[-48:] for name in names], parse_math=False, fontsize=8)
    axes.set(xlabel=unit, ylim=(len(names) - 0.4, -0.6))
    axes.set_title(title, loc="left", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    for text in figure.legend(loc="outside upper right", ncols=2, frameon=False).get_texts() if len(series) > 1 else ():
        text.set_parse_math(False)
    return figure


def plot_fit(
    fit: Piecewise, fn: Fittable, path: files.PathLike | None = None, *, beside: frontier.Comparison | None = None
) -> Figure:
    """Draws a function with its fit, the fit's error bound, and its cost beside stock SPU's.

    Args:
      fit: what `mpc_approx.fit` returned.
      fn: the function or the points that it was given.
      path: a .png, .svg or .pdf file to write.
      beside: what `compare_fit` returned, to draw those costs.
    """
    if path is not None:
        kind_of(path)
    curves = frontier.curves(fit, fn)
    figure = Figure(figsize=(14, 4), layout="constrained")
    values, errors, costs = figure.subplots(1, 3)
    values.plot(curves.x, curves.function, color=_GREY, linewidth=4, label="function")
    values.plot(curves.x, curves.fitted, color=_BLUE, linewidth=1.2, label="fit")
    values.set(title="Function and fit", xlabel="x")
    values.legend(frameon=False)
    errors.plot(curves.x, curves.error_bound, color=_BLUE, linewidth=1)
    errors.axhline(fit.max_error, color=_GREY, linestyle="--", label="stated")
    errors.set(title="Error bound on SPU", xlabel="x", ylim=(0, 1.2 * fit.max_error or None))
    errors.legend(frameon=False)
    _draw_costs(costs, (beside or frontier.compare_fit(fit, fn, other_budgets=False)).points)
    if path is not None:
        save(figure, path)
    return figure


def _draw_costs(axes: Axes, points: Sequence[frontier.Point]) -> None:
    ours = [point for point in points if point.name in (frontier.THIS_FIT, frontier.OTHER_FIT)]
    sizes, errors = [point.bytes for point in ours], [point.max_error for point in ours]
    axes.plot(sizes, errors, "o-", color=_BLUE, label="mpc-approx")
    for point in points:
        if point not in ours:
            axes.plot(point.bytes, point.max_error, "o", color=_GREY)
        if point.name != frontier.OTHER_FIT:
            axes.annotate(point.name, (point.bytes, point.max_error), xytext=(5, 5), textcoords="offset points")
    axes.set(title="Cost against error", xlabel="bytes per element", ylabel="max error", yscale="log")
    axes.margins(0.15)
    axes.legend(frameon=False)


def render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=110)
    return buffer.getvalue()


def kind_of(path: files.PathLike) -> str:
    kind = Path(path).suffix.lower().lstrip(".")
    require_choice("ending for a plot", kind, ("png", "svg", "pdf"))
    return kind


def save(figure: Figure, path: files.PathLike) -> None:
    files.write_bytes(path, render(figure, kind_of(path)))
