"""The derivative of a curve, as curves that run on SPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from jax import Array
from numpy.polynomial import polynomial

from mpc_approx.fits.curve import AnyCurve, Line, Piece, Symmetry

_SYMMETRY_OF_DERIVATIVE: dict[Symmetry, Symmetry] = {"none": "none", "even": "odd", "odd": "even"}


def slope(curve: AnyCurve, evaluate: Callable[[AnyCurve], Array]) -> Array:
    """The curve's slope at the points where `evaluate` computes any curve."""
    result = evaluate(_differentiated(curve))
    if curve.squarings:
        # With n = 2^squarings, the derivative of p^n is n·p'·p·p²·p⁴···p^(n/2). On the tails these factors are 1.
        left, right = (line and Line(1) for line in (curve.left, curve.right))
        power = evaluate(dataclasses.replace(curve, squarings=0, left=left, right=right))
        for _ in range(curve.squarings):
            result, power = result * power, power * power
    return result


def _differentiated(curve: AnyCurve) -> AnyCurve:
    """The tails' slopes, and between them n·p'."""

    def differentiate(piece: Piece) -> Piece:
        coefficients = polynomial.polyder(piece.coefficients) * piece.gain * 2**curve.squarings
        return dataclasses.replace(piece, coefficients=tuple(coefficients.tolist()))

    left, right = (line and Line(line.slope) for line in (curve.left, curve.right))
    pieces = tuple(map(differentiate, curve.pieces))
    return type(curve)(curve.breaks, pieces, left, right, _SYMMETRY_OF_DERIVATIVE[curve.symmetry])
