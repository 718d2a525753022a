"""A fit, and its cost beside others, as tables."""

from __future__ import annotations

from mpc_approx.analysis.frontier import STOCK, Comparison
from mpc_approx.fits.curve import Line
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.reports.tables import Table


def of_result(result: object) -> list[Table]:
    """The tables of a fit or of what `compare_fit` returned. Anything else has none."""
    if isinstance(result, Comparison):
        return [of_fit(result.fit), of_costs(result)]
    return [of_fit(result)] if isinstance(result, Piecewise) else []


def of_fit(fit: Piecewise, title: str = "Fit") -> Table:
    squarings = f", squared {fit.squarings} times" if fit.squarings else ""
    tails = " and ".join(_formula(line) for line in (fit.left, fit.right) if line) or "none"
    kind = "Error" if fit.floor is None else "Relative error"
    lines = [
        f"{len(fit.pieces)} piece(s) of degree {fit.degree}{squarings} on [{fit.span[0]:.4g}, {fit.span[1]:.4g}], "
        f"symmetry {fit.symmetry}; tails {tails}.",
        f"{kind} at most {fit.max_error:.2e}, "
        f"at {fit.cost.bytes:.0f} bytes per element and {fit.cost.messages:.0f} messages.",
    ]
    if fit.domain:
        lines.append(f"That holds from {fit.domain[0]:g} to {fit.domain[1]:g}. Beyond, the fit only follows its tails.")
    return Table(title, note="\n".join(lines))


def of_costs(comparison: Comparison) -> Table:
    rows = [
        [point.name, f"{point.max_error:.1e}", f"{point.bytes:,.0f}", f"{point.messages:.0f}"]
        for point in comparison.points
    ]
    if any(point.name == STOCK for point in comparison.points):
        note = "Our errors are bounds on SPU. The others are from emulated fixed point, around the fit's pieces only."
    else:
        note = "Stock SPU is not shown, because this function has no form that it can run."
    return Table("Cost against error", ["Method", ">Max error", ">Bytes per element", ">Messages"], rows, note)


def _formula(line: Line) -> str:
    return f"{line.intercept:.4g}" + (f" {line.slope:+.4g}·x" if line.slope else "")
