"""The function to fit: where to sample it, whether it can be fitted, and its tails and symmetry."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from mpc_approx.circuit.format import Format
from mpc_approx.errors import UsageError
from mpc_approx.fits.piecewise import Line, Symmetry

Function = Callable[[np.ndarray], np.ndarray]

# A tail with a steeper, fractional slope would overflow within the range that fits promise.
_MAX_FRACTIONAL_SLOPE = 2


@dataclass(frozen=True)
class Target:
    """`fn` on [low, high], to within `budget` times `scale`."""

    fn: Function
    low: float
    high: float
    budget: float
    floor: float | None = None
    format: Format = field(default_factory=Format)
    # Inputs x and a matrix M. Within the budget, the fit makes |M·error(x)|² small.
    samples: tuple[np.ndarray, np.ndarray] | None = None
    # Whether inputs can fall below and above the domain. Each guard costs a comparison.
    guarded: tuple[bool, bool] = (True, True)
    # The budget's multiplier as a function of x, for needs that neither absolute nor relative error describes.
    leeway: Function | None = None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            y = np.asarray(self.fn(x))
        if y.dtype.kind not in "biuf" or y.shape not in (x.shape, ()):
            raise UsageError("The function must map an array of reals to reals of the same shape, element by element.")
        return np.broadcast_to(y.astype(np.float64), x.shape)

    def scale(self, x: np.ndarray) -> np.ndarray:
        if self.leeway is not None:
            return self.leeway(x)
        return np.ones_like(x) if self.floor is None else np.maximum(np.abs(self(x)), max(self.floor, 1e-300))

    @functools.cached_property
    def grid(self) -> np.ndarray:
        """Points across the domain: even steps, and finer ones near 0 and near both ends."""
        near = np.geomspace(self.format.ulp, self.high - self.low + 1, 1500)
        around_zero = np.sinh(np.linspace(np.arcsinh(self.low), np.arcsinh(self.high), 16385))
        parts = [np.linspace(self.low, self.high, 8193), around_zero, self.low + near, self.high - near, [0, 1, -1]]
        points = np.unique(np.concatenate(parts))
        return points[(points >= self.low) & (points <= self.high)]

    def check(self) -> None:
        """Refuses a function that is undefined or unbounded in the domain."""
        x, y = self.grid, self(self.grid)
        limit = self.format.limit(2)
        for _ in range(4):  # A pole hides between grid points, so zoom in on the largest value.
            bad = ~(np.abs(y) <= limit)
            if bad.any():
                where = x[np.argmax(bad)]
                what = "is NaN" if np.isnan(y[np.argmax(bad)]) else f"has a pole or exceeds ±{limit:.3g}"
                raise UsageError(f"The function {what} near x = {where:.6g}. {self._usable_domain(where)}")
            peak = int(np.argmax(np.abs(y)))
            x = np.linspace(x[max(peak - 1, 0)], x[min(peak + 1, len(x) - 1)], 1001)
            y = self(x)

    def _usable_domain(self, bad: float) -> str:
        good = (np.abs(self(self.grid)) <= 2**10) & (np.abs(self.grid - bad) > (self.high - self.low) / 100)
        runs = np.flatnonzero(np.diff(np.concatenate([[0], good, [0]]))).reshape(-1, 2)
        if not len(runs):
            return "Choose a domain where it is finite."
        start, stop = max(runs, key=lambda run: self.grid[run[1] - 1] - self.grid[run[0]])
        return f"Choose a domain without it, such as ({self.grid[start]:.4g}, {self.grid[stop - 1]:.4g})."

    @functools.cached_property
    def tails(self) -> tuple[Line | None, Line | None]:
        left, right = (
            (self._asymptote(edge, side) or Line(float(self(np.array([edge]))[0]))) if guarded else None
            for edge, side, guarded in zip((self.low, self.high), (-1, 1), self.guarded, strict=True)
        )
        return left, right

    def _asymptote(self, edge: float, side: int) -> Line | None:
        """The line that the function follows from this edge outwards, if there is one."""
        x = edge + side * max(abs(edge), 1) * np.linspace(0, 32, 257)
        try:
            y = self(x)
        except (ArithmeticError, ValueError):  # The function need not be defined outside its domain.
            return None
        finite = np.logical_and.accumulate(np.isfinite(y))
        x, y = x[finite], y[finite]
        if len(x) < 32:
            return None
        slope = (y[-1] - y[len(y) // 2]) / (x[-1] - x[len(x) // 2])
        if abs((slope - round(slope)) * (x[-1] - edge)) < self.budget:
            slope = round(slope)
        elif abs(slope) > _MAX_FRACTIONAL_SLOPE:
            return None
        intercept = y[-1] - slope * x[-1]
        line = Line(float(round(intercept) if abs(intercept - round(intercept)) < 1e-6 else intercept), float(slope))
        return line if np.all(np.abs(y - line(x)) <= self.budget * self.scale(x)) else None

    def frames(self, tail_share: float) -> Iterator[Frame]:
        """The ways to lay out the polynomials, when the tails may use this share of the budget."""
        x, y = self.grid, self(self.grid)
        allowed = tail_share * self.budget * self.scale(x)
        left, right = self.tails
        off_left = np.flatnonzero(np.abs(y - left(x)) > allowed) if left else [0]
        off_right = np.flatnonzero(np.abs(y - right(x)) > allowed) if right else [len(x) - 1]
        start = x[max(off_left[0] - 1, 0)] if len(off_left) else self.high
        stop = x[min(off_right[-1] + 1, len(x) - 1)] if len(off_right) else self.low
        ulp = self.format.ulp
        start, stop = (math.ceil(end / ulp) * ulp for end in sorted((start, stop)))
        stop = max(stop, start + ulp)
        if left and right and start < 0 < stop:
            reach = min(-self.low, self.high)
            a = np.linspace(0, min(max(-start, stop), reach), 513)[1:]
            for symmetry, sign in ("even", 1), ("odd", -1):
                mismatch = np.abs(self(a) - right(a) - sign * (self(-a) - left(-a)))
                if np.all(mismatch <= self.budget / 100 * self.scale(a)) and max(-start, stop) <= reach * 1.01:
                    yield Frame(self, symmetry, 0.0, float(a[-1]))  # type: ignore[arg-type]
        yield Frame(self, "none", float(start), float(stop))
        if np.all(y[(x >= start) & (x <= stop)] > 0):
            yield from (Frame(self, "none", float(start), float(stop), squarings) for squarings in range(1, 6))


@dataclass(frozen=True)
class Frame:
    """What the polynomials must do on [start, stop], once tails, symmetry and squarings are taken out."""

    target: Target
    symmetry: Symmetry
    start: float
    stop: float
    squarings: int = 0

    def band(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ideal value, and how far below and above it a polynomial may be."""
        y, room = self.target(x), self.target.budget * self.target.scale(x)
        right = self.target.tails[1]
        if self.symmetry != "none" and right is not None:
            return y - right(x), room, np.minimum(room, self.target.budget * self.target.scale(-x))
        if not self.squarings:
            return y, room, room
        power = 2.0**-self.squarings
        root = np.maximum(y, 0) ** power
        return root, np.maximum(root - np.maximum(y - room, 0) ** power, 1e-12), (y + room) ** power - root

    def tail_errors(self, x: np.ndarray) -> np.ndarray:
        """The error in units of the budget where a tail holds, and 0 elsewhere."""
        target, errors = self.target, np.zeros_like(x)
        start = self.start if self.symmetry == "none" else -self.stop
        for line, beyond in zip(target.tails, (x < start, x >= self.stop), strict=True):
            if line is not None and beyond.any():
                errors[beyond] = (line(x[beyond]) - target(x[beyond])) / target.scale(x[beyond]) / target.budget
        return errors
