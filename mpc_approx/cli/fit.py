"""Find the cheapest SPU circuit for a function within an error budget.

mpc-approx fit mish --max-error 1e-3 --save mish.json
mpc-approx fit "x*sigmoid(1.5*x)" --domain -8 8 --plot fit.png
mpc-approx fit my_module:my_function --domain 0.1 100 --relative
"""

from __future__ import annotations

import argparse
import math
import re

from mpc_approx.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser._negative_number_matcher = re.compile(r"-(\d|\.\d|inf)")  # So that -1e3 and -inf are not taken for options.
    parser.add_argument("function", help="a name such as gelu, an expression in x, or module:function")
    parser.add_argument(
        "--domain",
        type=float,
        nargs=2,
        default=(-math.inf, math.inf),
        metavar=("LOW", "HIGH"),
        help="default: all inputs",
    )
    parser.add_argument("--max-error", type=float, default=1e-3, metavar="E", help="the bound on SPU (default: 1e-3)")
    parser.add_argument("--relative", action="store_true", help="divide errors by max(|f(x)|, FLOOR)")
    parser.add_argument("--floor", type=float, default=0.0, help="see --relative (default: 0)")
    parser.add_argument(
        "--samples", metavar="FILE", help="typical inputs: a .npy file, or text with one number on each line"
    )
    parser.add_argument(
        "--minimize",
        default="bytes",
        choices=("bytes", "messages", "lan", "wan"),
        help="lan and wan mean the time there (default: bytes)",
    )
    parser.add_argument(
        "--elements",
        type=int,
        default=100_000,
        metavar="N",
        help="elements in one call, for lan and wan (default: 100000)",
    )
    common.add_format(parser)
    parser.add_argument("--save", metavar="FILE", help="write the fit as JSON")
    parser.add_argument("--export", metavar="FILE", help="write it as a Python function that needs only JAX")
    parser.add_argument("--plot", metavar="FILE", help="draw the error curve and the frontier (.png, .svg or .pdf)")
    common.add_json(parser)


def run(options: argparse.Namespace) -> None:
    from mpc_approx import fitting
    from mpc_approx.analysis import frontier
    from mpc_approx.fits import expressions
    from mpc_approx.reports import tables, terminal
    from mpc_approx.support import files

    files.require_writable(options.save, options.export, options.plot)
    if options.plot:
        from mpc_approx.reports import plots

        plots.kind_of(options.plot)
    function = expressions.parse(options.function)
    names = ("domain", "max_error", "relative", "floor", "minimize", "elements", "ring_bits", "fraction_bits")
    settings = {name: getattr(options, name) for name in names} | {
        "samples": options.samples and files.read_numbers(options.samples)
    }
    fit = fitting.fit(function, **settings)
    if options.save:
        fit.save(options.save)
    if options.export:
        files.write_text(options.export, fit.export())
    points = frontier.frontier(function, fit, options.function, **settings)
    if options.plot:
        plots.save(
            plots.fit(*frontier.error_curve(fit, function, options.domain), options.max_error, points), options.plot
        )
    if options.json:
        return common.print_json({"max_error": fit.max_error, **vars(fit.cost), "fit": fit, "frontier": points})
    squarings = f", squared {fit.squarings} times" if fit.squarings else ""
    shape = (
        f"{len(fit.pieces)} piece(s) of degree {fit.degree}{squarings} on [{fit.breaks[0]:.4g}, "
        f"{fit.breaks[-1]:.4g}], symmetry {fit.symmetry}"
    )
    tails = " and ".join(
        f"{line.intercept:.4g}" + (f" {line.slope:+.4g}·x" if line.slope else "")
        for line in (fit.left, fit.right)
        if line
    )
    cost = (
        f"Error at most {fit.max_error:.2e}, "
        f"at {fit.cost.bytes:.0f} bytes per element and {fit.cost.messages:.0f} messages."
    )
    terminal.print_tables(
        tables.Table(options.function, note=f"{shape}; tails {tails}.\n{cost}"), tables.of_frontier(points)
    )
