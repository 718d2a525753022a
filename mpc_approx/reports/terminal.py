"""Printing. Text from users and models never acts as markup or as a control sequence."""

from __future__ import annotations

import re

import rich.table
from rich import box
from rich.console import Console

from mpc_approx.reports import tables

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    return _CONTROLS.sub(lambda found: found.group().encode("unicode_escape").decode(), text)


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 160  # Into a file or a pipe, rows should not wrap.
    return made


def print_tables(*shown: tables.Table) -> None:
    out = console()
    for table in shown:
        out.print(plain(table.title), style="bold")
        if table.rows:
            grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for heading in table.headings:
                grid.add_column(
                    plain(heading.removeprefix(">")),
                    justify="right" if heading.startswith(">") else "left",
                    overflow="fold",
                )
            for row in table.rows:
                grid.add_row(*(plain(cell).replace("\n", "\\n") for cell in row))
            out.print(grid)
        out.print(plain(table.note) + "\n" if table.note else "")


def show(result: object) -> None:
    """Prints a fit, or what `check`, `profile` or `compare_fit` returned."""
    from mpc_approx.reports import fit_tables  # Printing an error must not load JAX.

    print_tables(*(fit_tables.of_result(result) or tables.of_result(result)))
