"""Figures. They use no global matplotlib state, and read no label as math."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure

from mpc_approx.errors import require_choice
from mpc_approx.support import files

if TYPE_CHECKING:
    from mpc_approx.analysis.frontier import Point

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


def fit(x: np.ndarray, errors: np.ndarray, budget: float, points: Sequence[Point]) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    curve, frontier = figure.subplots(1, 2)
    curve.plot(x, errors, color=_BLUE, linewidth=1)
    curve.axhline(budget, color=_GREY, linestyle="--", label="budget")
    curve.set(title="Error bound on SPU", xlabel="x", ylim=(0, budget * 1.15))
    curve.legend(frameon=False)
    ours = [point for point in points if point.design in ("mpc-approx", "this fit")]
    frontier.plot(
        [point.bytes for point in ours], [point.max_error for point in ours], "o-", color=_BLUE, label="mpc-approx"
    )
    for point in points:
        if point.design != "mpc-approx":
            frontier.plot(point.bytes, point.max_error, "o", color=_BLUE if point in ours else _GREY)
            frontier.annotate(point.design, (point.bytes, point.max_error), xytext=(5, 5), textcoords="offset points")
    frontier.set(title="Cost against error", xlabel="bytes per element", ylabel="max error", yscale="log")
    frontier.margins(0.12)
    frontier.legend(frameon=False)
    return figure


def render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=110)
    return buffer.getvalue()


def kind_of(path: Any) -> str:
    kind = Path(path).suffix.lower().lstrip(".")
    require_choice("ending for a plot", kind, ("png", "svg", "pdf"))
    return kind


def save(figure: Figure, path: Any) -> None:
    files.write_bytes(path, render(figure, kind_of(path)))
