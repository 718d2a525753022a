"""The function to fit: where to sample it, whether it can be fitted, and its tails."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import enable_x64

from mpc_approx.circuit.format import Format
from mpc_approx.errors import UsageError
from mpc_approx.fits.curve import Line

Function = Callable[[np.ndarray], np.ndarray]
EVERYWHERE = (-math.inf, math.inf)

# A tail with a steeper, fractional slope would overflow within the range that fits promise.
_MAX_FRACTIONAL_SLOPE = 2
# A domain that we suggest keeps the function below this, where an ordinary budget can be met.
_MODEST_VALUE = 2**10


def reach(format: Format) -> float:
    """The largest input that a fit takes, for which an infinite end of a domain stands."""
    return min(format.limit(2) / 2, 2.0**25)


class Samples(NamedTuple):
    """Typical inputs. Within the budget, the fit makes |mixing @ error(x)|² small."""

    x: np.ndarray
    mixing: np.ndarray


@dataclass(frozen=True)
class Target:
    """`fn` on [low, high], to within `budget` times `scale`."""

    fn: Function
    low: float
    high: float
    budget: float
    floor: float | None = None
    format: Format = field(default_factory=Format)
    samples: Samples | None = None
    # Whether inputs can fall below and above the domain. Each guard costs a comparison.
    guarded: tuple[bool, bool] = (True, True)
    # The budget's multiplier as a function of x, for needs that neither absolute nor relative error describes.
    leeway: Function | None = None
    # The values that the fit must stay between, with SPU's rounding at its worst.
    limits: tuple[float, float] = EVERYWHERE
    # Whether the fit must be exactly 0 at 0, and have the function's sign close by.
    keeps_zero: bool = False
    # Whether the fit must also hold under `BlurredComparisons`.
    blurred: bool = False
    # Inputs that the grid must hold, such as those at which the function was measured.
    landmarks: np.ndarray | None = None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The function in doubles. In JAX's float32, merely rounding an input of 2^25 would be an error of 2."""
        with np.errstate(all="ignore"), enable_x64():
            if self._is_in_jax:  # JAX compiles anew for each length, so keep to a few.
                length = 8 ** math.ceil(math.log(max(len(x), 512), 8))
                return self._checked(np.resize(x, length))[: len(x)]
            return self._checked(x)

    @functools.cached_property
    def _is_in_jax(self) -> bool:
        return isinstance(self.fn(np.linspace(self.low, self.high, 512)), jax.Array)

    def _checked(self, x: np.ndarray) -> np.ndarray:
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
        points = np.unique(np.concatenate(parts if self.landmarks is None else [*parts, self.landmarks]))
        return points[(points >= self.low) & (points <= self.high)]

    @property
    def is_odd(self) -> bool:
        """Whether f(−x) = −f(x) wherever both lie in the domain, with no jump at 0."""
        if not self.low < 0 < self.high:
            return False
        x = self.grid[(self.grid >= 0) & (self.grid <= min(-self.low, self.high))]
        y, room = self(x), self.budget * self.scale(x)
        is_continuous = np.all((np.abs(y) <= room)[x <= 2 * self.format.ulp])
        return bool(is_continuous and np.all(np.abs(y + self(-x)) <= room / 100))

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
        """Advice that names the longest stretch of the domain on which the function is modest, and not just flat."""
        x, y = self.grid, self(self.grid)
        clearance = min(self.high - self.low, max(abs(bad), 1)) / 100
        good = (np.abs(y) <= _MODEST_VALUE) & (np.abs(x - bad) > clearance)
        ends = np.flatnonzero(np.diff(np.concatenate([[0], good, [0]]))).reshape(-1, 2)
        runs = [x[start:stop] for start, stop in ends if np.ptp(y[start:stop]) > 0]
        if not runs:
            return "Choose a domain where it is finite."
        longest = max(runs, key=np.ptp)[[0, -1]]
        low, high = np.where(np.abs(longest) < reach(self.format), longest, np.copysign(np.inf, longest))
        return f"Choose a domain without it, such as ({low:.4g}, {high:.4g})."

    @functools.cached_property
    def asymptotes(self) -> tuple[Line | None, Line | None]:
        """The lines that the function follows beyond each end of the domain, where there are any."""
        return self._asymptote(self.low, -1), self._asymptote(self.high, 1)

    @functools.cached_property
    def tails(self) -> tuple[Line | None, Line | None]:
        """On each guarded side, the asymptote, or else the value at the edge."""
        left, right = (
            (asymptote or Line(float(self(np.array([edge]))[0]))) if guarded else None
            for asymptote, edge, guarded in zip(self.asymptotes, (self.low, self.high), self.guarded, strict=True)
        )
        return left, right

    def _asymptote(self, edge: float, side: int) -> Line | None:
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
            slope = round(slope)  # A product with a whole number is free.
        elif abs(slope) > _MAX_FRACTIONAL_SLOPE:
            return None
        intercept = y[-1] - slope * x[-1]
        line = Line(float(round(intercept) if abs(intercept - round(intercept)) < 1e-6 else intercept), float(slope))
        return line if np.all(np.abs(y - line(x)) <= self.budget * self.scale(x)) else None
