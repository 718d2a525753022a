"""The best polynomial on one interval."""

from __future__ import annotations

import math

import numpy as np
from numpy.polynomial import chebyshev
from scipy import linalg, optimize

from mpc_approx.fits.piecewise import Piece
from mpc_approx.fits.solver.target import Frame

_NODES = -np.cos(np.linspace(0, np.pi, 129))


class Interval:
    """Polynomials of one degree on [start, stop], as Chebyshev series, with errors in units of the room allowed."""

    def __init__(self, frame: Frame, start: float, stop: float, degree: int) -> None:
        self.frame, self.start, self.stop, self.degree = frame, start, stop, degree
        # A round centre is encoded exactly whatever the number of fraction bits.
        step = 2.0 ** math.floor(math.log2((stop - start) / 16))
        self.centre = round((start + stop) / 2 / step) * step
        self.radius = max(self.centre - start, stop - self.centre)
        # The stop itself belongs to the next piece or to the tail, which matters where the function jumps.
        grid, last = frame.target.grid, stop - frame.target.format.ulp
        inside = grid[np.searchsorted(grid, start) : np.searchsorted(grid, last)]
        self.x = np.concatenate([(start + last + (last - start) * _NODES) / 2, inside[:: len(inside) // 96 + 1]])
        self.y, self.below, self.above = frame.band(self.x)
        self.basis = self._basis(self.x)

    def _basis(self, x: np.ndarray) -> np.ndarray:
        return chebyshev.chebvander((x - self.centre) / self.radius, self.degree)

    def least_squares(self) -> tuple[np.ndarray, float, float]:
        """A quick fit, with a lower and an upper bound on the error of the best one."""
        room = np.maximum(self.below, self.above)
        series = np.linalg.lstsq(self.basis / room[:, None], self.y / room, rcond=None)[0]
        error = self.basis @ series - self.y
        return (
            series,
            linalg.norm(error / room, check_finite=False) / math.sqrt(len(room)),
            np.max(np.maximum(error / self.above, -error / self.below)),
        )

    def _constraints(self, origin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows r and offsets b such that r·change − b is the error of `origin + change`, above and then below."""
        rest = self.y - self.basis @ origin
        rows = np.concatenate([self.basis / self.above[:, None], -self.basis / self.below[:, None]])
        return rows, np.concatenate([rest / self.above, -rest / self.below])

    def minimax(self, top: float | None = None) -> tuple[np.ndarray, float]:
        """The series with the least worst error, and that error. `top` fixes the last term."""
        origin = self.least_squares()[0]
        if top is not None:
            origin[-1] = top
        rows, offsets = self._constraints(origin)
        rows = rows[:, : self.degree + (top is None)]
        unit = 1 / np.median(np.abs(rows[:, 0]))  # Solve for a change of order 1, which suits the solver's tolerances.
        matrix = np.column_stack([rows * unit, -np.ones(len(rows))])
        result = optimize.linprog(
            np.eye(matrix.shape[1])[-1], matrix, offsets, bounds=(None, None), options={"presolve": False}
        )
        if not result.success:
            return origin, math.inf
        origin[: rows.shape[1]] += result.x[:-1] * unit
        return origin, result.x[-1]

    def favour_samples(self, series: np.ndarray, limit: float, keep_top: bool) -> np.ndarray:
        """Lowers the error on the target's samples, keeping the worst error within `limit`."""
        target, symmetry = self.frame.target, self.frame.symmetry
        assert target.samples is not None
        x, mixing = target.samples
        position = x if symmetry == "none" else np.abs(x)
        inside = (position >= self.start) & (position < self.stop)
        if not np.any(mixing[:, inside]):
            return series
        y, below, above = self.frame.band(position[inside])
        weighted = mixing[:, inside] * np.where((symmetry == "odd") & (x[inside] < 0), -1, 1) / np.maximum(below, above)
        rows, offsets = self._constraints(series)
        free, unit = self.degree + (not keep_top), 1 / np.median(np.abs(rows[:, 0]))
        rows, basis = rows[:, :free] * unit, self._basis(position[inside])
        # The tails' errors are fixed, but the polynomial's may cancel them.
        design, rest = (
            weighted @ basis[:, :free] * unit,
            weighted @ (y - basis @ series) - mixing @ self.frame.tail_errors(x),
        )
        result = optimize.minimize(
            lambda change: np.sum((design @ change - rest) ** 2),
            np.zeros(free),
            jac=lambda change: 2 * design.T @ (design @ change - rest),
            constraints={"type": "ineq", "fun": lambda change: limit + offsets - rows @ change, "jac": lambda _: -rows},
            method="SLSQP",
            options={"ftol": 1e-12},
        )
        return series + np.pad(result.x * unit, (0, len(series) - free)) if result.success else series

    def lead_per_top(self, gain: float) -> float:
        """The leading coefficient in t = (x − centre)·gain, for each unit of the series' last term."""
        return 2.0 ** (self.degree - 1) / (self.radius * gain) ** self.degree

    def piece(self, series: np.ndarray, gain: float, whole_lead: bool = False) -> Piece:
        powers = chebyshev.cheb2poly(series)
        coefficients = np.pad(powers, (0, len(series) - len(powers))) / (self.radius * gain) ** np.arange(len(series))
        if whole_lead:
            coefficients[-1] = round(coefficients[-1])
        return Piece(self.centre, gain, tuple(coefficients.tolist()))
