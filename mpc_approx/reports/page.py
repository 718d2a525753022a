"""A report as one HTML file, with no script and nothing to fetch."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jinja2

from mpc_approx.analysis.profiling import Profile, Usage
from mpc_approx.analysis.quality import Check
from mpc_approx.errors import UsageError
from mpc_approx.reports import plots, tables
from mpc_approx.reports.terminal import plain
from mpc_approx.support import files


class _Chart(NamedTuple):
    """The arguments of `plots.bars`."""

    title: str
    unit: str
    series: Mapping[str, Mapping[str, float | None]]
    log: bool = False


def write_report(result: Check | Profile, path: files.PathLike, title: str = "") -> None:
    """Writes what `check` or `profile` returned as a page with tables and plots."""
    if isinstance(result, Check):
        heading, mood, charts = "Check", "pass" if result.ok else "fail", _charts_of_check(result)
    elif isinstance(result, Profile):
        heading, mood, charts = "Profile", "", _charts_of_profile(result)
    else:
        raise UsageError(f"A report is of what check or profile returned, not of a {type(result).__name__}.")
    *details, summary = tables.of_result(result)
    faults = [table for table in details if table.title.startswith("Fault")]
    page = _template().render(
        title=f"{heading} of {title}" if title else heading,
        mood=mood,
        summary=[summary, *faults],
        details=[table for table in details if table not in faults],
        images={chart.title: base64.b64encode(plots.render(plots.bars(*chart), "svg")).decode() for chart in charts},
    )
    files.write_text(path, page)


def _template() -> jinja2.Template:
    def as_text(value: object) -> object:
        return plain(value) if type(value) is str else value  # A subclass of `str` is the template's own markup.

    environment = jinja2.Environment(autoescape=True, finalize=as_text)
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))


def _charts_of_check(check: Check) -> list[_Chart]:
    if not check.layers:
        return []
    errors = {layer.name: layer.error for layer in check.layers}
    limits = {layer.name: layer.limit for layer in check.layers}
    largest = {layer.name: layer.largest for layer in check.layers}
    megabytes = {layer.name: layer.bytes / 1e6 for layer in check.layers}
    return [
        _Chart("Error by layer", "distance from exact, over the output's size", {"error": errors}, log=True),
        _Chart("Ranges against limits", "value of the tightest step", {"limit": limits, "largest": largest}, log=True),
        _Chart("Cost by layer", "MB sent by all parties, estimated", {"bytes": megabytes}),
    ]


def _charts_of_profile(profile: Profile) -> list[_Chart]:
    def megabytes(parts: dict[str, Usage]) -> dict[str, float]:
        return {name: usage.bytes / 1e6 for name, usage in parts.items()}

    sides = {
        f"baseline: {profile.baseline.recipe}": profile.baseline,
        f"patched: {profile.patched.recipe}": profile.patched,
    }
    unit = "MB sent by all parties"
    return [
        _Chart("Cost by layer", unit, {label: megabytes(side.by_layer) for label, side in sides.items()}),
        _Chart("Cost by operation", unit, {label: megabytes(side.by_operation) for label, side in sides.items()}),
    ]
