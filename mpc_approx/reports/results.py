"""Writes a task's results as a table, JSONL or CSV, row by row. Text stays text in a terminal and in a spreadsheet."""

from __future__ import annotations

import contextlib
import csv
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import rich.table
from rich import box
from rich.console import Console

from mpc_approx.errors import UsageError
from mpc_approx.reports.terminal import plain
from mpc_approx.support import files

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\n]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


class ResultWriter:
    """Takes results in any order, and writes each as soon as those before it are written. Leaving it writes the rest.

    Args:
      format: "table", "jsonl" or "csv".
      inputs: the cells of each input, which are repeated beside its result.
      columns: the keys of a result's entries, or the one name of a result that is a bare value.
    """

    def __init__(self, out: TextIO, format: str, inputs: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
        self._out, self._format, self._inputs, self._columns = out, format, inputs, columns
        self._input_columns = list(dict.fromkeys(name for cells in inputs for name in cells))
        self._waiting: dict[int, Any] = {}
        self._table: list[list[Any]] = []
        self.written = 0

    def __enter__(self) -> ResultWriter:
        return self

    def __exit__(self, *_: object) -> None:
        for index in sorted(self._waiting):
            self.write(index, self._waiting.pop(index))
        if self._table:
            self._print_table()

    def add(self, index: int, result: Any) -> None:
        self._waiting[index] = result
        while self.written in self._waiting:
            self.write(self.written, self._waiting.pop(self.written))

    def write(self, index: int, result: Any) -> None:
        """At once, whatever its place."""
        if self._format == "jsonl":
            # Escaping all but ASCII keeps control sequences from the terminal.
            print(json.dumps({"row": index + 1, "input": self._inputs[index], "result": result}), file=self._out)
        elif self._format == "csv":
            rows = self._rows(index, result) if self.written else [self._headings(), *self._rows(index, result)]
            # With all text in quotes, a spreadsheet that splits at semicolons finds no formula in mid-text.
            writer = csv.writer(self._out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
            writer.writerows(map(_for_spreadsheet, row) for row in rows)
        else:
            self._table += self._rows(index, result)
        self._out.flush()
        self.written += 1

    def _headings(self) -> list[str]:
        """An input's own `label` becomes `input_label`."""
        taken, headings = {"row", *self._columns}, []
        for name in self._input_columns:
            heading = name
            while heading in taken or (heading != name and heading in self._input_columns):
                heading = f"input_{heading}"
            headings.append(heading)
        return ["row", *headings, *self._columns]

    def _rows(self, index: int, result: Any) -> list[list[Any]]:
        """One for each label, entity or candidate, and a blank one if there is none."""
        given = [index + 1, *(self._inputs[index].get(name) for name in self._input_columns)]
        entries = self._entries(result) or [{}]
        return [[*given, *(entry.get(name) for name in self._columns)] for entry in entries]

    def _entries(self, result: Any) -> list[Mapping[str, Any]]:
        if isinstance(result, Mapping):
            return [result]
        if isinstance(result, list) and all(isinstance(item, Mapping | list) for item in result):
            return [entry for item in result for entry in self._entries(item)]
        return [{self._columns[0]: result}]

    def _print_table(self) -> None:
        grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in self._headings():
            grid.add_column(_for_terminal(heading), overflow="fold")
        for row in self._table:
            grid.add_row(*map(_for_terminal, row))
        console = Console(file=self._out, markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = 160
        console.print(grid)


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return plain(value) if isinstance(value, str) else json.dumps(value)


def _for_terminal(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else _as_text(value).replace("\n", "\\n")


def _for_spreadsheet(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    text = _as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def require_free(path: str, *, overwrite: bool, inputs: Sequence[str]) -> None:
    """Refuses before long work an output that cannot be written, or that would destroy something."""
    files.require_writable(path)
    if not os.path.exists(path):
        return
    if not os.path.isfile(path):
        raise UsageError(f"Cannot write {path}: it is not a regular file. Choose another path, or leave --output out.")
    if any(os.path.exists(each) and os.path.samefile(each, path) for each in inputs):
        raise UsageError(f"{path} is an input too. Choose another path for the results.")
    if not overwrite:
        raise UsageError(f"{path} exists. Choose another path, or pass --overwrite.")


@contextlib.contextmanager
def draft_of(path: str) -> Iterator[TextIO]:
    """A new private file beside `path`, which takes its place if the block succeeds, and else stays unless empty."""
    target = Path(path).resolve()
    try:
        draft = tempfile.NamedTemporaryFile(  # noqa: SIM115
            "w", encoding="utf-8", dir=target.parent, prefix=f"{target.name}.", suffix=".partial", delete=False
        )
    except OSError as error:
        raise UsageError(f"Cannot write beside {path}: {error.strerror}. Choose another path.") from None
    try:
        with draft:
            yield draft  # type: ignore[misc]
            draft.flush()
            os.fsync(draft.fileno())
    except BaseException:
        if not os.path.getsize(draft.name):
            os.unlink(draft.name)
        raise
    os.replace(draft.name, target)
