"""A choice of circuit, and the coefficients that make it meet a target."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mpc_approx.circuit.cost import Cost
from mpc_approx.fits.curve import Piece, Scheme, Symmetry
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.fits.solver import sparse
from mpc_approx.fits.solver.bound import worst_error
from mpc_approx.fits.solver.frames import Frame
from mpc_approx.fits.solver.polynomials import Interval

# A fit that favours samples leans on the budget elsewhere. SPU's rounding takes part of that, so it must stop short.
_SHARES_FOR_SAMPLES = (0.985, 0.95, 0.85, 0.6)
_GAINS_TRIED = 3
_LARGEST_LEAD = 2**24  # float32 holds whole numbers up to here.


@dataclass(frozen=True)
class Layout:
    """A circuit without its coefficients."""

    symmetry: Symmetry
    squarings: int
    scheme: Scheme
    degree: int
    # For several pieces, the inner breaks.
    cuts: tuple[float, ...] = ()
    # Whether the square scheme goes without t³, as `solver.sparse` describes.
    is_sparse: bool = False

    def suits(self, frame: Frame) -> bool:
        return (frame.symmetry, frame.squarings) == (self.symmetry, self.squarings)

    def least_cost(self, frame: Frame) -> Cost:
        """The cost if the input needs no scaling. It is metered on coefficients that are fractions and all differ."""
        breaks = tuple(map(float, range(len(self.cuts) + 2)))
        pieces = [Piece(0, 1, (edge + 0.3,) * (self.degree + 1)) for edge in breaks[1:]]
        if self.scheme != "horner":
            pieces = [Piece(0, 1, (*pieces[0].coefficients[:-1], 1.0))]
        if self.is_sparse:
            quartic = [0.3, 0.3, 0.3, 0, 1]
            pieces = [Piece(0, 1, tuple(np.convolve(quartic, quartic) + np.pad([0.3] * 3, (0, 6))))]
        return self._assemble(frame, breaks, pieces).cost

    def solve(self, frame: Frame, *, favour_samples: bool = False) -> Piecewise | None:
        """The cheapest coefficients that meet the budget on SPU, if any do."""
        breaks = (frame.start, *(cut for cut in self.cuts if frame.start < cut < frame.stop), frame.stop)
        intervals = [Interval(frame, *ends, self.degree) for ends in itertools.pairwise(breaks)]
        if any(interval.least_squares().at_least > 1 for interval in intervals):
            return None
        if self.is_sparse:
            return self._first_within_budget(frame, breaks, sparse.pieces(intervals[0], _falling_gains(intervals[0])))
        solutions = [interval.minimax() for interval in intervals]
        if any(solution.error > 1 for solution in solutions):
            return None
        for share in _SHARES_FOR_SAMPLES if favour_samples else (None,):
            series = [
                interval.favour_samples(solution.series, share, keep_top=False) if share else solution.series
                for interval, solution in zip(intervals, solutions, strict=True)
            ]
            if self.scheme == "horner":
                scalings = _horner_pieces(intervals, series)
            else:
                scalings = _pieces_with_whole_lead(intervals[0], series[0], share)
            if fit := self._first_within_budget(frame, breaks, scalings):
                return fit
        return None

    def _first_within_budget(
        self, frame: Frame, breaks: Sequence[float], choices: Iterator[list[Piece]]
    ) -> Piecewise | None:
        for pieces in choices:
            candidate = self._assemble(frame, breaks, pieces)
            if (error := worst_error(candidate, frame.target)) <= frame.target.budget:
                return dataclasses.replace(candidate, max_error=error)
        return None

    def _assemble(self, frame: Frame, breaks: Sequence[float], pieces: Sequence[Piece]) -> Piecewise:
        target = frame.target
        return Piecewise(
            tuple(breaks),
            tuple(pieces),
            *target.tails,
            frame.symmetry,
            self.scheme,
            self.squarings,
            floor=target.floor,
            format=target.format,
        )


def _unit_gain(interval: Interval) -> float:
    """The power of two that brings the interval within ±1."""
    return 2.0 ** -math.ceil(math.log2(interval.radius))


def _falling_gains(interval: Interval) -> Iterator[float]:
    return (max(1.0, _unit_gain(interval)) * 2.0**-shift for shift in range(32))


def _horner_pieces(intervals: Sequence[Interval], series: Sequence[np.ndarray]) -> Iterator[list[Piece]]:
    """First under one whole gain, which is free. Then under a gain for each piece, which rounds better."""
    own_gains = [_unit_gain(interval) for interval in intervals]
    shared_gains = [max(1.0, min(own_gains))] * len(intervals)
    for gains in shared_gains, own_gains:
        yield list(map(Interval.horner_piece, intervals, series, gains))


def _pieces_with_whole_lead(interval: Interval, series: np.ndarray, share: float | None) -> Iterator[list[Piece]]:
    """Scales the input down until the lead can be a whole number, and fits the other coefficients again around it."""
    top = series[-1]
    gains = _falling_gains(interval)
    usable = (gain for gain in gains if 0.5 <= abs(top * interval.lead_per_top(gain)) < _LARGEST_LEAD)
    for gain in itertools.islice(usable, _GAINS_TRIED):
        lead = round(top * interval.lead_per_top(gain)) or math.copysign(1, top)
        refitted, error = interval.minimax(lead / interval.lead_per_top(gain))
        if error > 1:
            continue
        if share:
            refitted = interval.favour_samples(refitted, share, keep_top=True)
        yield [interval.piece(refitted, gain, whole_lead=True)]
