"""The best polynomial on one interval."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev, polynomial
from scipy import linalg, optimize

from mpc_approx.fits.circuits import BLUR
from mpc_approx.fits.curve import Piece
from mpc_approx.fits.solver.frames import Frame

_NODES = -np.cos(np.linspace(0, np.pi, 129))


class Estimate(NamedTuple):
    """A quick fit, and what it tells about the worst error of the best one."""

    series: np.ndarray
    at_least: float
    at_most: float


class Solution(NamedTuple):
    series: np.ndarray
    error: float


class Interval:
    """Polynomials of one degree on [start, stop], as Chebyshev series, with errors in units of the room allowed.

    Where the target's zero must be kept, the polynomial is its value at 0 plus x times a series of one degree less.
    """

    def __init__(self, frame: Frame, start: float, stop: float, degree: int) -> None:
        self.frame, self.start, self.stop, self.degree = frame, start, stop, degree
        if frame.target.blurred:
            start, stop = start - BLUR, stop + BLUR
        # A round centre is encoded exactly whatever the number of fraction bits.
        step = 2.0 ** math.floor(math.log2((stop - start) / 16))
        self.centre = round((start + stop) / 2 / step) * step
        self.radius = max(self.centre - start, stop - self.centre)
        # The stop itself belongs to the next piece or to the tail, which matters where the function jumps.
        grid, last = frame.target.grid, stop - frame.target.format.ulp
        inside = grid[np.searchsorted(grid, start) : np.searchsorted(grid, last)]
        self.x = np.concatenate([(start + last + (last - start) * _NODES) / 2, inside[:: len(inside) // 96 + 1]])
        self.is_anchored = frame.target.keeps_zero and start <= 0 <= stop
        self.anchor = float(frame.band(np.zeros(1)).ideal[0]) if self.is_anchored else 0.0
        if self.is_anchored:
            self.x = np.where(self.x == 0, (start + stop) / 2, self.x)  # The band has no width at 0.
        ideal, self.below, self.above = frame.narrowed_band(self.x)
        self.y = ideal - self.anchor
        self.basis = self._basis(self.x)

    def _basis(self, x: np.ndarray) -> np.ndarray:
        basis = chebyshev.chebvander((x - self.centre) / self.radius, self.degree)
        return basis[:, :-1] * (x / self.radius)[:, None] if self.is_anchored else basis

    def least_squares(self) -> Estimate:
        room = np.maximum(self.below, self.above)
        series = np.linalg.lstsq(self.basis / room[:, None], self.y / room, rcond=None)[0]
        error = self.basis @ series - self.y
        return Estimate(
            series,
            linalg.norm(error / room, check_finite=False) / math.sqrt(len(room)),
            np.max(np.maximum(error / self.above, -error / self.below)),
        )

    def _constraints(self, origin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows r and offsets b such that r·change − b is the error of `origin + change`, above and then below."""
        rest = self.y - self.basis @ origin
        rows = np.concatenate([self.basis / self.above[:, None], -self.basis / self.below[:, None]])
        return rows, np.concatenate([rest / self.above, -rest / self.below])

    def minimax(self, top: float | None = None) -> Solution:
        """The series with the least worst error, by linear programming. `top` fixes the last term."""
        origin = self.least_squares().series
        if top is not None:
            origin[-1] = top
        rows, offsets = self._constraints(origin)
        if top is not None:
            rows = rows[:, :-1]
        unit = 1 / np.median(np.abs(rows[:, 0]))  # Solve for a change of order 1, which suits the solver's tolerances.
        matrix = np.column_stack([rows * unit, -np.ones(len(rows))])
        result = optimize.linprog(
            np.eye(matrix.shape[1])[-1], matrix, offsets, bounds=(None, None), options={"presolve": False}
        )
        if not result.success:
            return Solution(origin, math.inf)
        origin[: rows.shape[1]] += result.x[:-1] * unit
        return Solution(origin, result.x[-1])

    def favour_samples(self, series: np.ndarray, limit: float, *, keep_top: bool) -> np.ndarray:
        """Lowers the error on the target's samples, keeping the worst error within `limit`."""
        target, symmetry = self.frame.target, self.frame.symmetry
        assert target.samples is not None
        x, mixing = target.samples
        position = x if symmetry == "none" else np.abs(x)
        inside = (position >= self.start) & (position < self.stop)
        if not np.any(mixing[:, inside]):
            return series
        ideal, below, above = self.frame.band(position[inside])
        y = ideal - self.anchor
        weighted = mixing[:, inside] * np.where((symmetry == "odd") & (x[inside] < 0), -1, 1) / np.maximum(below, above)
        rows, offsets = self._constraints(series)
        free = len(series) - 1 if keep_top else len(series)
        unit = 1 / np.median(np.abs(rows[:, 0]))
        rows, basis = rows[:, :free] * unit, self._basis(position[inside])
        # The tails' errors are fixed, but the polynomial's may cancel them.
        effect = weighted @ basis[:, :free] * unit
        rest = weighted @ (y - basis @ series) - mixing @ self.frame.tail_errors(x)
        result = optimize.minimize(
            lambda change: np.sum((effect @ change - rest) ** 2),
            np.zeros(free),
            jac=lambda change: 2 * effect.T @ (effect @ change - rest),
            constraints={"type": "ineq", "fun": lambda change: limit + offsets - rows @ change, "jac": lambda _: -rows},
            method="SLSQP",
            options={"ftol": 1e-12},
        )
        return series + np.pad(result.x * unit, (0, len(series) - free)) if result.success else series

    def lead_per_top(self, gain: float) -> float:
        """The lead that a squaring scheme multiplies by, for each unit of the series' last term."""
        degree = self.degree - 1 if self.is_anchored else self.degree
        lead = 2.0 ** (degree - 1) / (self.radius * gain) ** degree
        return lead / self.radius if self.is_anchored else lead

    def piece(self, series: np.ndarray, gain: float, *, whole_lead: bool = False) -> Piece:
        """The series in powers of t = (x − centre)·gain."""
        powers = chebyshev.cheb2poly(series)
        coefficients = np.pad(powers, (0, len(series) - len(powers))) / (self.radius * gain) ** np.arange(len(series))
        if self.is_anchored:
            coefficients /= self.radius
        if whole_lead:
            coefficients[-1] = round(coefficients[-1])
        if self.is_anchored:
            coefficients = np.convolve(coefficients, [self.centre, 1 / gain])  # This multiplies by x.
            coefficients[0] += self.anchor
        return Piece(self.centre, gain, tuple(coefficients.tolist()))

    def horner_piece(self, series: np.ndarray, gain: float) -> Piece:
        """A piece for Horner's rule, which is exact only at the centre. So a kept zero becomes the centre."""
        piece = self.piece(series, gain)
        if not self.is_anchored:
            return piece
        shifted = polynomial.Polynomial(piece.coefficients)(polynomial.Polynomial([-self.centre * gain, 1])).coef
        higher = np.pad(shifted, (0, self.degree + 1 - len(shifted)))[1:]
        return Piece(0.0, gain, (self.anchor, *higher.tolist()))
