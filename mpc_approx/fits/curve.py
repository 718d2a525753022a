"""An approximation as plain data: polynomial pieces between two straight tails."""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
from numpy.polynomial import polynomial

from mpc_approx.errors import UsageError

MAX_DEGREE = 16
MAX_PIECES = 64
MAX_SQUARINGS = 6
Symmetry = Literal["none", "even", "odd"]
# How a piece is evaluated. `fits.schemes` has the circuits.
Scheme = Literal["horner", "square", "factored"]
AnyCurve = TypeVar("AnyCurve", bound="Curve")


@dataclass(frozen=True)
class Line:
    intercept: float
    slope: float = 0.0

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.intercept + self.slope * x


@dataclass(frozen=True)
class Piece:
    """A polynomial in t = (x − centre)·gain, lowest degree first."""

    centre: float
    gain: float
    coefficients: tuple[float, ...]

    def factored(self) -> tuple[float, Piece]:
        """The value c at x = 0, and the piece q for which this one is c + x·q."""
        quotient, remainder = polynomial.polydiv(self.coefficients, [self.centre * self.gain, 1])
        # The division leaves noise in the last bits, and c must cancel a tail's intercept exactly.
        at_zero = round(float(remainder[0]), 10)
        return at_zero, Piece(self.centre, self.gain, tuple((quotient * self.gain).tolist()))


@dataclass(frozen=True)
class Curve:
    """The fields that decide a fit's values. `Piecewise` describes them."""

    breaks: tuple[float, ...]
    pieces: tuple[Piece, ...]
    left: Line | None = None
    right: Line | None = None
    symmetry: Symmetry = "none"
    scheme: Scheme = "horner"
    squarings: int = 0

    def __post_init__(self) -> None:
        sizes = {len(piece.coefficients) for piece in self.pieces}
        rising = all(a < b for a, b in itertools.pairwise(self.breaks))
        if not (rising and 0 < len(self.pieces) == len(self.breaks) - 1 <= MAX_PIECES):
            raise UsageError(f"A fit needs 1 to {MAX_PIECES} pieces, between breaks that rise")
        if len(sizes) > 1 or not 0 <= self.degree <= MAX_DEGREE or not 0 <= self.squarings <= MAX_SQUARINGS:
            raise UsageError(f"Pieces need one degree, at most {MAX_DEGREE}, and at most {MAX_SQUARINGS} squarings")
        if self.symmetry != "none" and (self.left is None or self.right is None or self.breaks[0] != 0):
            raise UsageError("A symmetric fit needs both tails, and its first break at 0")
        if self.scheme == "horner":
            return
        lead = _lead(self.pieces[0], self.scheme)
        is_whole = round(lead) != 0 and math.isclose(lead, round(lead))
        squared_degree = self.degree if self.scheme == "square" else self.degree - 1
        if len(self.pieces) > 1 or squared_degree < 2 or squared_degree % 2 or not is_whole:
            parity = "even" if self.scheme == "square" else "odd"
            raise UsageError(
                f"The {self.scheme} scheme needs one piece, of {parity} degree, with a whole leading coefficient"
            )

    @property
    def degree(self) -> int:
        return len(self.pieces[0].coefficients) - 1

    @property
    def span(self) -> tuple[float, float]:
        """The interval of x that the pieces cover."""
        start = self.breaks[0] if self.symmetry == "none" else -self.breaks[-1]
        return start, self.breaks[-1]


def stretched(curve: AnyCurve, factor: float, height: float = 1.0) -> AnyCurve:
    """The curve x ↦ height·f(factor·x), for a positive factor. With squarings, the height must be 1."""
    left, right = (
        line and Line(line.intercept * height, line.slope * factor * height) for line in (curve.left, curve.right)
    )
    pieces = tuple(
        Piece(piece.centre / factor, piece.gain * factor, tuple(height * value for value in piece.coefficients))
        for piece in curve.pieces
    )
    if curve.scheme != "horner":
        pieces = (_with_whole_lead(pieces[0], curve.scheme),)
    breaks = tuple(edge / factor for edge in curve.breaks)
    return dataclasses.replace(curve, breaks=breaks, pieces=pieces, left=left, right=right)


def with_unit_lead(curve: AnyCurve) -> AnyCurve:
    """The same curve with its whole lead moved into its gain, so that the lead does not magnify SPU's rounding."""
    if curve.scheme == "horner":
        return curve
    return dataclasses.replace(curve, pieces=(_with_lead(curve.pieces[0], curve.scheme, 1),))


def _lead(piece: Piece, scheme: Scheme) -> float:
    """The leading coefficient of the polynomial that the scheme evaluates by squaring."""
    return piece.coefficients[-1] * (piece.gain if scheme == "factored" else 1)


def _with_whole_lead(piece: Piece, scheme: Scheme) -> Piece:
    lead = abs(_lead(piece, scheme))
    return piece if math.isclose(lead, round(lead)) else _with_lead(piece, scheme, max(round(lead), 1))


def _with_lead(piece: Piece, scheme: Scheme, size: int) -> Piece:
    """The same polynomial, under the gain that makes its lead ±size."""
    squared_degree = len(piece.coefficients) - (2 if scheme == "factored" else 1)
    ratio = (abs(_lead(piece, scheme)) / size) ** (1 / squared_degree)
    coefficients = tuple(value / ratio**power for power, value in enumerate(piece.coefficients))
    return Piece(piece.centre, piece.gain * ratio, coefficients)
