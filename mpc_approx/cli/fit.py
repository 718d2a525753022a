"""Find the cheapest SPU circuit for a function within an error budget.

mpc-approx fit mish --max-error 1e-3 --save mish.json
mpc-approx fit "x*sigmoid(1.5*x)" --domain -8 8 --plot fit.png
mpc-approx fit my_module:my_function --domain 0.1 100 --relative
mpc-approx fit points.csv --max-error 5e-3
"""

from __future__ import annotations

import argparse
import math
import re
from pathlib import Path

from mpc_approx.cli import common

_POINT_FILES = (".csv", ".tsv", ".txt", ".npy")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser._negative_number_matcher = re.compile(r"-(\d|\.\d|inf)")  # So that -1e3 and -inf are not taken for options.
    parser.add_argument(
        "function",
        help="a name such as gelu, an expression in x, module:function, or points (x, y) in a .csv or .npy file",
    )
    parser.add_argument(
        "--domain",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="default: all inputs, or the range of the points",
    )
    parser.add_argument("--max-error", type=float, default=1e-3, metavar="E", help="the bound on SPU (default: 1e-3)")
    parser.add_argument("--relative", action="store_true", help="divide errors by max(|f(x)|, FLOOR)")
    parser.add_argument("--floor", type=float, default=0.0, help="see --relative (default: 0)")
    parser.add_argument(
        "--limits",
        type=float,
        nargs=2,
        default=(-math.inf, math.inf),
        metavar=("LOWEST", "HIGHEST"),
        help="values that the fit must never pass, such as 0 1",
    )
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
    parser.add_argument(
        "--plot", metavar="FILE", help="draw the function, the error and the costs (.png, .svg or .pdf)"
    )
    common.add_json(parser)


def run(options: argparse.Namespace) -> None:
    from mpc_approx import fitting
    from mpc_approx.analysis import frontier
    from mpc_approx.fits import expressions, points
    from mpc_approx.reports import fit_tables, terminal
    from mpc_approx.support import files

    files.require_writable(options.save, options.export, options.plot)
    if options.plot:
        from mpc_approx.reports import plots

        plots.kind_of(options.plot)
    is_file = Path(options.function).suffix.lower() in _POINT_FILES
    function = points.read_points(options.function) if is_file else expressions.parse(options.function)
    fit = fitting.fit(
        function,
        domain=options.domain,
        max_error=options.max_error,
        relative=options.relative,
        floor=options.floor,
        limits=options.limits,
        samples=files.read_numbers(options.samples) if options.samples else None,
        minimize=options.minimize,
        elements=options.elements,
        ring_bits=options.ring_bits,
        fraction_bits=options.fraction_bits,
    )
    if options.save:
        fit.save(options.save)
    if options.export:
        files.write_text(options.export, fit.export())
    comparison = frontier.compare_fit(fit, function, minimize=options.minimize, elements=options.elements)
    if options.plot:
        plots.plot_fit(fit, function, options.plot, beside=comparison)
    if options.json:
        common.print_json({"max_error": fit.max_error, **vars(fit.cost), "fit": fit, "frontier": comparison.points})
    else:
        terminal.print_tables(fit_tables.of_fit(fit, options.function), fit_tables.of_costs(comparison))
