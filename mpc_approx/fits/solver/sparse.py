"""Degree 8 in three products, for a positive function: a quartic's square, plus a quadratic.

About the right centre a quartic has no cubic term, so `schemes.by_square` needs only t², t⁴ and the square. The
coefficients enter nonlinearly, and are found by a sequence of linear programmes within a trust region.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy import optimize

from mpc_approx.fits.curve import Piece
from mpc_approx.fits.solver.polynomials import Interval

DEGREE = 8
# The unknowns are two Chebyshev series: five terms of the quartic, then three of the quadratic.
_QUARTIC, _QUADRATIC, _TOP = slice(0, 5), slice(5, 8), 4
_MAX_STEPS = 40
_LEAST_PROGRESS = 1e-3


class _Trial(NamedTuple):
    unknowns: np.ndarray
    error: float


def pieces(interval: Interval, gains: Iterator[float]) -> Iterator[list[Piece]]:
    """For each gain under which the lead can be a whole number, the piece, if it keeps within the band."""
    if np.any(interval.y <= 0):
        return
    root = np.sqrt(interval.y)
    weights = root / np.minimum(interval.below, interval.above)
    quartic = np.linalg.lstsq(interval.basis[:, _QUARTIC] * weights[:, None], root * weights, rcond=None)[0]
    free = _descend(interval, np.concatenate([quartic, np.zeros(3)]), keep_top=False)
    if free.error > 1:
        return
    for gain in gains:
        per_top = 8 / (interval.radius * gain) ** 4  # T₄(u) begins with 8u⁴.
        lead = round((free.unknowns[_TOP] * per_top) ** 2)
        if lead >= 2**16:  # It would magnify SPU's rounding beyond any use.
            return
        if lead:
            start = free.unknowns.copy()
            start[_TOP] = math.copysign(math.sqrt(lead) / per_top, start[_TOP])
            whole = _descend(interval, start, keep_top=True)
            if whole.error <= 1:
                yield [_as_piece(interval, whole.unknowns, gain, lead)]


def _descend(interval: Interval, start: np.ndarray, *, keep_top: bool) -> _Trial:
    quartic_basis, quadratic_basis = interval.basis[:, :5], interval.basis[:, :3]
    rooms = np.concatenate([interval.above, -interval.below])

    def errors(unknowns: np.ndarray) -> np.ndarray:
        y = (quartic_basis @ unknowns[_QUARTIC]) ** 2 + quadratic_basis @ unknowns[_QUADRATIC]
        return np.tile(y - interval.y, 2) / rooms

    best, radius = _Trial(start, errors(start).max()), 0.01 * np.abs(start).max()
    for _ in range(_MAX_STEPS):
        slopes = np.hstack([2 * (quartic_basis @ best.unknowns[_QUARTIC])[:, None] * quartic_basis, quadratic_basis])
        rows = np.column_stack([np.tile(slopes, (2, 1)) / rooms[:, None] * radius, -np.ones(len(rooms))])
        bounds = [(0, 0) if keep_top and i == _TOP else (-1, 1) for i in range(len(start))]
        step = optimize.linprog(np.eye(len(start) + 1)[-1], rows, -errors(best.unknowns), bounds=[*bounds, (0, None)])
        if not step.success or step.x[-1] > best.error * (1 - _LEAST_PROGRESS):
            break
        moved = best.unknowns + step.x[:-1] * radius
        if (error := errors(moved).max()) < best.error:
            best, radius = _Trial(moved, error), radius * 1.5
        else:
            radius /= 3
    return best


def _as_piece(interval: Interval, unknowns: np.ndarray, gain: float, lead: int) -> Piece:
    quartic, quadratic = (Chebyshev(unknowns[part]).convert(kind=Polynomial) for part in (_QUARTIC, _QUADRATIC))
    no_cubic = -quartic.coef[3] / (4 * quartic.coef[4])
    in_t = (quartic**2 + quadratic)(Polynomial([no_cubic, 1 / (interval.radius * gain)]))
    return Piece(float(interval.centre + no_cubic * interval.radius), gain, (*in_t.coef[:-1].tolist(), float(lead)))
