"""Reads users' inputs from lines of text, CSV, TSV, JSONL or JSON. What is ambiguous is refused, by its line."""

from __future__ import annotations

import csv
import io
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mpc_approx.errors import UsageError
from mpc_approx.support import files

STANDARD_INPUT = "-"
_FORMAT_OF_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
# A spreadsheet may have a title and notes above its header.
_ROWS_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Columns:
    """The names under which a file holds the parts of an input."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


@dataclass(frozen=True)
class Record:
    """One input.

    Attributes:
      place: where it stands, for messages.
      parts: the values of the columns that were asked for.
      cells: all of its columns, such as an id.
    """

    place: str
    parts: tuple[Any, ...]
    cells: dict[str, Any]


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]


def from_arguments(words: Sequence[str], columns: Columns) -> list[Record]:
    names = columns.required
    if len(words) % len(names):
        raise UsageError(f"Each input takes {len(names)} arguments: {' and '.join(names)}. Put quotes round each.")
    groups = [words[start : start + len(names)] for start in range(0, len(words), len(names))]
    return [_record(f"Input {n}", dict(zip(names, each, strict=True)), columns) for n, each in enumerate(groups, 1)]


def read(path: str, columns: Columns, format: str | None = None, *, must_have_columns: bool = False) -> list[Record]:
    """The records of a file or of standard input. Without a format, the file's suffix says which it is."""
    name, text = ("Standard input", _standard_input()) if path == STANDARD_INPUT else (path, files.read_text(path))
    format = format or _FORMAT_OF_SUFFIX.get(Path(path).suffix.lower(), "text")
    if must_have_columns and format == "text":
        raise UsageError(f"{name} is read as lines of text, which have no columns. Pass --input-format csv or jsonl.")
    if not text.strip():
        records = []
    elif format in _DELIMITERS:
        records = list(_from_table(name, text, columns, _DELIMITERS[format]))
    else:
        records = list({"text": _from_lines, "jsonl": _from_jsonl, "json": _from_json}[format](name, text, columns))
    if not records:
        raise UsageError(f"{name} holds no inputs. Put one on each line.")
    return records


def _standard_input() -> str:
    try:
        content = sys.stdin.buffer.read(files.MAX_BYTES + 1)
        if len(content) > files.MAX_BYTES:
            raise UsageError(f"Standard input is over the limit of {files.MAX_BYTES // 2**20} MiB. Split it.")
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise UsageError("Standard input is not UTF-8 text. Convert it, for instance with iconv.") from None
    if "\0" in text:
        raise UsageError("Standard input holds NUL bytes, as UTF-16 and binary files do. Convert it to UTF-8 text.")
    return text


def _numbered_lines(name: str, text: str) -> Iterator[tuple[str, str]]:
    """Only a line feed ends a line. `splitlines` would also split a text at a form feed or a line separator."""
    for number, line in enumerate(text.split("\n"), 1):
        # Joining files leaves byte-order marks at the start of later lines.
        if line := line.removeprefix("\ufeff").strip():
            yield f"{name}, line {number}", line


def _from_lines(name: str, text: str, columns: Columns) -> Iterator[Record]:
    names = columns.required
    for place, line in _numbered_lines(name, text):
        parts = line.split("\t") if len(names) > 1 else [line]
        if len(parts) != len(names):
            raise UsageError(f"{place}: expected {' and '.join(names)} with one tab between. Or use CSV or JSONL.")
        yield _record(place, dict(zip(names, parts, strict=True)), columns)


def _from_jsonl(name: str, text: str, columns: Columns) -> Iterator[Record]:
    for place, line in _numbered_lines(name, text):
        yield _from_value(place, _parsed(place, line, "Put one JSON value on each line."), columns)


def _from_json(name: str, text: str, columns: Columns) -> Iterator[Record]:
    value = _parsed(name, text, "Correct it. For one value on each line, pass --input-format jsonl.")
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        yield _from_value(f"{name}, item {number}", item, columns)


def _parsed(place: str, text: str, remedy: str) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{place}: bad JSON: {error}. {remedy}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return fields


def _from_value(place: str, value: Any, columns: Columns) -> Record:
    if not isinstance(value, dict):
        parts, names = value if isinstance(value, list) else [value], columns.required + columns.optional
        if not len(columns.required) <= len(parts) <= len(names):
            raise UsageError(f"{place}: expected an object with {_quoted(columns.required)}.")
        value = dict(zip(names, parts, strict=False))
    return _record(place, value, columns)


def _from_table(name: str, text: str, columns: Columns, delimiters: str) -> Iterator[Record]:
    delimiter, header = _find_header(name, text, columns, delimiters)
    names = [cell.strip() for cell in header.cells]
    width = max(place for place, each in enumerate(names, 1) if each)
    names = [each or f"column {place}" for place, each in enumerate(names[:width], 1)]
    if len(set(names)) < len(names):
        raise UsageError(f"{name}, line {header.line}: two columns have one name. Rename one.")
    for line, cells in _csv_rows(name, text, delimiter, strict=True):
        place = f"{name}, line {line}"
        if line <= header.line or cells == header.cells:
            continue
        if any(cell.strip() for cell in cells[width:]):
            raise UsageError(f"{place} has more cells than the header. Put quotes round a text with {delimiter!r}.")
        values = [cell.strip() for cell in cells[:width]]
        yield _record(place, dict(itertools.zip_longest(names, values, fillvalue="")), columns)


def _find_header(name: str, text: str, columns: Columns, delimiters: str) -> tuple[str, _CsvRow]:
    """The first row that names the columns, and the delimiter under which it does."""
    wanted, found = set(map(_folded, columns.required)), []
    for delimiter in delimiters:
        rows = itertools.islice(_csv_rows(name, text, delimiter, strict=False), _ROWS_ABOVE_HEADER + 1)
        found += [(delimiter, row) for row in rows if wanted <= set(map(_folded, row.cells))][:1]
    if not found:
        raise UsageError(
            f"{name} has no header row with {_quoted(columns.required)}. Add one, name the columns to read with "
            "--column, or for plain lines pass --input-format text."
        )
    return min(found, key=lambda each: each[1].line)


def _csv_rows(name: str, text: str, delimiter: str, *, strict: bool) -> Iterator[_CsvRow]:
    """Those that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_BYTES))
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield _CsvRow(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{name}, line {line}: {error}. Close each quote, and double those within a text.") from None


def _record(place: str, cells: dict[str, Any], columns: Columns) -> Record:
    parts = []
    for name in columns.required + columns.optional:
        keys = [name] if name in cells else [key for key in cells if _folded(key) == _folded(name)]
        if len(keys) > 1:
            raise UsageError(f"{place}: {_quoted(keys)} could both be {name!r}. Choose one with --column.")
        value = cells[keys[0]] if keys else None
        if value not in (None, ""):
            parts.append(value)
        elif name in columns.required:
            remedy = "Fill it in, or remove that input." if keys else "Name the one to read with --column."
            raise UsageError(f"{place}: {name!r} is {'empty' if keys else 'missing'}. {remedy}")
    return Record(place, tuple(parts), cells)


def _folded(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def _quoted(names: Sequence[str]) -> str:
    return " and ".join(map(repr, names))
