"""A function that is known only at sampled points, and the files that hold them."""

from __future__ import annotations

import csv
import io
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy import interpolate

from mpc_approx.errors import UsageError
from mpc_approx.support import files

MAX_POINTS = 100_000
# A tail is taken to be straight if this share of the range, at that end, lies on a line.
_TAIL_SHARE = 0.1


class Points:
    """The curve through points (x, y): a cubic between them that never overshoots (PCHIP).

    Beyond an end it holds the last value, or goes on along a line of whole slope if the last points lie on one to
    within `tolerance`. Points that share an x are averaged, and must agree that closely too.
    """

    def __init__(self, x: ArrayLike, y: ArrayLike, tolerance: float) -> None:
        try:
            inputs, values = np.asarray(x, np.float64), np.asarray(y, np.float64)
        except (TypeError, ValueError):
            raise UsageError("Points must be two arrays of real numbers, (x, y).") from None
        if inputs.ndim != 1 or inputs.shape != values.shape:
            raise UsageError(f"x and y must be flat and equally long, not of shapes {inputs.shape} and {values.shape}.")
        if not (np.isfinite(inputs).all() and np.isfinite(values).all()):
            raise UsageError("The points hold NaN or infinity. Remove those first.")
        self.x, groups, counts = np.unique(inputs, return_inverse=True, return_counts=True)
        if not 2 <= len(self.x) <= MAX_POINTS:
            raise UsageError(f"A fit takes points at 2 to {MAX_POINTS:,} different x, not {len(self.x):,}.")
        self.y = np.bincount(groups, values) / counts
        spread = np.abs(values - self.y[groups])
        if spread.max() > tolerance:
            raise UsageError(
                f"The points at x = {inputs[spread.argmax()]:g} lie up to {spread.max():.2g} from their mean. "
                "Give one y for each x, and check that x comes first."
            )
        self._between = interpolate.PchipInterpolator(self.x, self.y)
        self._slopes = _tail_slope(self.x, self.y, tolerance), _tail_slope(self.x[::-1], self.y[::-1], tolerance)

    @property
    def domain(self) -> tuple[float, float]:
        return float(self.x[0]), float(self.x[-1])

    def __call__(self, x: np.ndarray) -> np.ndarray:
        nearest = np.clip(x, *self.domain)
        return self._between(nearest) + np.where(x < nearest, *self._slopes) * (x - nearest)


def _tail_slope(x: np.ndarray, y: np.ndarray, tolerance: float) -> float:
    """The whole slope of the line on which the first points lie, or 0."""
    is_outer = np.abs(x - x[0]) <= _TAIL_SHARE * np.ptp(x)
    run, rise = x[is_outer] - x[0], y[is_outer] - y[0]
    if len(run) < 3:
        return 0.0
    slope = float(round(rise[-1] / run[-1]))
    return slope if np.all(np.abs(rise - slope * run) <= tolerance) else 0.0


def read_points(path: files.PathLike) -> tuple[np.ndarray, np.ndarray]:
    """x and y from a .npy array with two columns or two rows, or from a CSV file."""
    table = np.asarray(files.read_numbers(path)) if Path(path).suffix.lower() == ".npy" else _read_csv(path)
    if table.ndim != 2 or 2 not in table.shape:
        raise UsageError(f"{path} has the shape {table.shape}. Save x and y as two columns, with numpy.column_stack.")
    x, y = table.T if table.shape[1] == 2 else table
    return x, y


def _read_csv(path: files.PathLike) -> np.ndarray:
    """Two columns, or those headed x and y. Titles and headings may come before the numbers."""
    text = files.read_text(path)
    last_line = text.strip().rpartition("\n")[2]
    delimiter = next((mark for mark in ";\t," if mark in last_line), " ")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}. Save it as CSV, with columns x and y.") from None

    def number(cell: str) -> float | None:
        cell = cell.replace("−", "-")
        try:  # Spreadsheets that write decimal commas put semicolons between the cells.
            return float(cell.replace(",", ".") if delimiter == ";" else cell)
        except ValueError:
            return None

    columns: list[int] = []
    rows: list[list[float | None]] = []
    for line, cells in lines:
        is_comment = any(cells) and cells[0].partition(" ")[0] == "#"  # "#N/A" is a spreadsheet's error.
        if not any(cells) or is_comment:
            continue
        if not rows and all(number(cell) is None for cell in cells):
            headings = [cell.lower() for cell in cells]
            if "x" in headings and "y" in headings:
                columns = [headings.index("x"), headings.index("y")]
            continue
        wanted = [cells[i] for i in columns if i < len(cells)] if columns else list(filter(None, cells))
        row = [number(cell) for cell in wanted]
        if len(row) != 2 or None in row:
            raise UsageError(
                f"{path}, line {line}: {delimiter.join(cells)[:40]!r} is not two numbers. Put x and y on each line, "
                "with decimal points. If there are more columns, head two of them x and y."
            )
        rows.append(row)
    if not rows:
        raise UsageError(f"{path} holds no points. Put x and y on each line.")
    return np.array(rows, np.float64)
