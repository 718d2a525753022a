"""Each result as tables of text, which the terminal and the HTML report both show."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mpc_approx.errors import UsageError

if TYPE_CHECKING:
    from mpc_approx.analysis.calibration import Calibration
    from mpc_approx.analysis.profiling import Profile, Usage
    from mpc_approx.analysis.quality import Check
    from mpc_approx.analysis.quality.faults import Fault


@dataclass(frozen=True)
class Table:
    title: str
    # A heading that starts with ">" marks a column of numbers.
    headings: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    note: str = ""


def number(value: float | None, form: str = ".3g") -> str:
    return "" if value is None else format(value, form)


def size(count: float) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= scale:
            return f"{count / scale:,.{1 if count >= 10 * scale else 2}f} {unit}"
    return f"{count:.0f} B"


def of_result(result: Any) -> list[Table]:
    """It goes by the fields, so that printing a fit does not import `check` and `profile`."""
    if hasattr(result, "faults"):
        return of_check(result)
    if hasattr(result, "patched"):
        return of_profile(result)
    raise UsageError(
        f"Cannot show a {type(result).__name__}. Pass a fit, or what check, profile or compare_fit returned."
    )


def of_check(check: Check) -> list[Table]:
    """The last table is the verdict."""
    last = list(check.stages)[-1]
    verdict = f"{'PASS' if check.ok else 'FAIL'}: recipe {check.recipe} under {check.under}"
    if last in ("exact", "plain JAX"):
        return [*map(_of_fault, check.faults), Table(f"{verdict} cannot run")]
    judgements = [
        [
            each.output,
            each.kind,
            each.measure,
            number(each.value),
            number(each.threshold),
            "" if each.passes else "fails",
        ]
        for each in check.stages[last].judgements
    ]
    return [
        _of_stages(check),
        *(_of_texts(check, prompt) for prompt in dict.fromkeys(text.prompt for text in check.texts)),
        *([_of_layers(check)] if check.layers else []),
        *_operations(check.replaced, check.remaining),
        *map(_of_fault, check.faults),
        Table(
            f"{verdict}, judged at the stage {last}",
            ["Output", "Kind", "Measure", ">Value", ">Threshold", ""],
            judgements,
        ),
    ]


def _of_stages(check: Check) -> Table:
    columns = {
        ">Mean KL": [number(each.mean_kl, ".1e") for each in check.stages.values()],
        ">Same top token": [number(each.top_agreement, ".1%") for each in check.stages.values()],
        ">Perplexity": [number(each.perplexity, ".5g") for each in check.stages.values()],
        ">Worst error": [number(each.max_error) for each in check.stages.values()],
    }
    filled = {heading: cells for heading, cells in columns.items() if any(cells)}
    rows = [list(row) for row in zip(check.stages, *filled.values(), strict=True)]
    return Table(f"Stages against {check.reference}", ["Stage", *filled], rows)


def _of_texts(check: Check, prompt: str) -> Table:
    rows = [
        [each.stage, each.text, number(each.first_difference, "d"), number(each.margin, ".3f"), each.verdict]
        for each in check.texts
        if each.prompt == prompt
    ]
    return Table(
        f"After the prompt: {prompt}", ["Stage", "Continuation", ">First difference", ">Margin", "Verdict"], rows
    )


def _of_layers(check: Check) -> Table:
    headings = ["Layer", ">Error", "Tightest step", ">Largest", ">Limit", ">Spare bits", ">Bytes"]
    rows = [
        [
            each.name,
            number(each.error, ".1e"),
            each.operation,
            number(each.largest),
            number(each.limit),
            f"{each.headroom_bits:.1f}",
            size(each.bytes),
        ]
        for each in check.layers
    ]
    return Table("Layers, in emulated fixed point", headings, rows)


def _of_fault(fault: Fault) -> Table:
    place = f"In {fault.layer or 'the model'}" + (f", at {fault.operation}" if fault.operation else "")
    return Table(f"Fault: {fault.cause}", note=f"{place}. {fault.explanation}\nRemedy: {fault.remedy}")


def of_profile(profile: Profile) -> list[Table]:
    sides = profile.baseline, profile.patched
    headings = [f">{side.recipe} {what}" for what in ("bytes", "messages", "seconds") for side in sides]

    def cells(usages: list[Usage | None]) -> list[str]:
        forms: dict[str, Any] = {"bytes": size, "messages": "{:,.0f}".format, "seconds": "{:,.2f}".format}
        return [form(getattr(usage, what)) if usage else "" for what, form in forms.items() for usage in usages]

    def breakdown(title: str, heading: str, parts: list[dict[str, Usage]]) -> Table:
        names = dict.fromkeys(name for part in parts for name in part)
        return Table(
            title, [heading, *headings], [[name, *cells([part.get(name) for part in parts])] for name in names]
        )

    totals = [
        [
            side.recipe,
            *cells([side.total]),
            f"{side.lan_seconds:,.1f}",
            f"{side.wan_seconds:,.1f}",
            f"{side.peak_memory_bytes / 2**30:,.1f} GiB",
        ]
        for side in sides
    ]
    note = (
        "Bytes are those that all three parties send, together. "
        "Messages are those of the busiest party. Seconds and memory "
        "are for three parties on one machine. LAN (5 Gbit/s, 0.4 ms), "
        "WAN (400 Mbit/s, 40 ms) and memory are always estimates."
    )
    title = "Totals, measured on SPU" if profile.measured else "Totals, estimated from shapes"
    return [
        breakdown("By layer", "Layer", [side.by_layer for side in sides]),
        breakdown("By operation", "Operation", [side.by_operation for side in sides]),
        *_operations(profile.patched.replaced, profile.patched.remaining),
        Table(title, ["Recipe", ">Bytes", ">Messages", ">Seconds", ">LAN s", ">WAN s", ">Peak memory"], totals, note),
    ]


def of_calibration(calibration: Calibration) -> Table:
    rows = [
        [
            each.path,
            each.function,
            *(number(x) for x in (each.lowest, each.quartiles[1], each.highest)),
            *(f"{x:.1e}" for x in (each.default_error, each.calibrated_error)),
        ]
        for each in calibration.layers
    ]
    note = "Every party sees the policy, and learns from it roughly where each layer's inputs fall."
    return Table(
        "Inputs, and each layer's estimated share of the KL divergence",
        ["Module", "Function", ">Lowest", ">Median", ">Highest", ">Default", ">Calibrated"],
        rows,
        note,
    )


def _operations(replaced: dict[str, int], remaining: list[str]) -> list[Table]:
    counts = ", ".join(f"{count} × {name}" for name, count in replaced.items()) or "nothing"
    return [Table("Replaced", note=counts), *([Table("Not replaced", note="\n".join(remaining))] if remaining else [])]
