"""A report as one HTML file, with no script and nothing to fetch."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any

import jinja2

from mpc_approx.reports import plots, tables
from mpc_approx.reports.terminal import plain
from mpc_approx.support import files


def write_report(result: Any, path: files.PathLike, title: str = "") -> None:
    """Writes what `check` or `profile` returned as a page with tables and plots."""
    *details, summary = tables.of_result(result)
    is_check = hasattr(result, "faults")
    if is_check:

        def by_layer(field: str, unit: float = 1) -> dict[str, float | None]:
            return {layer.name: getattr(layer, field) and getattr(layer, field) / unit for layer in result.layers}

        figures = {
            "Error by layer": ("distance from exact, over the output's size", {"error": by_layer("error")}, True),
            "Ranges against limits": (
                "value of the tightest step",
                {"limit": by_layer("limit"), "largest": by_layer("largest")},
                True,
            ),
            "Cost by layer": ("MB sent by all parties, estimated", {"bytes": by_layer("bytes", 1e6)}, False),
        }
    else:
        sides = {
            f"baseline: {result.baseline.recipe}": result.baseline,
            f"patched: {result.patched.recipe}": result.patched,
        }
        figures = {
            f"Cost by {what}": (
                "MB sent by all parties",
                {
                    label: {name: usage.bytes / 1e6 for name, usage in getattr(side, f"by_{what}").items()}
                    for label, side in sides.items()
                },
                False,
            )
            for what in ("layer", "operation")
        }
    images = {
        name: base64.b64encode(plots.render(plots.bars(name, *figure), "svg")).decode()
        for name, figure in figures.items()
    }
    environment = jinja2.Environment(
        autoescape=True, finalize=lambda value: plain(value) if type(value) is str else value
    )
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    faults = [table for table in details if table.title.startswith("Fault")]
    page = template.render(
        title=f"{'Check' if is_check else 'Profile'}{' of ' + title if title else ''}",
        mood=("pass" if result.ok else "fail") if is_check else "",
        summary=[summary, *faults],
        details=[table for table in details if table not in faults],
        images=images,
    )
    files.write_text(path, page)
