"""The polynomials inside the elementary functions, each solved for when it is first needed."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from mpc_approx.circuit.format import MAX_SHIFT
from mpc_approx.fits.piecewise import Piece, Piecewise

_NODES = 64
Function = Callable[[np.ndarray], np.ndarray]


def monic_fit(function: Function, low: float, high: float, degree: int, leeway: Function | None = None) -> Piecewise:
    """A polynomial of even degree on [low, high], in degree/2 products, whose error is small beside `leeway`.

    That is the function itself unless given. Least squares at Chebyshev's nodes comes close to the best maximum error.
    The input is scaled so that the leading coefficient is ±1, which costs no product and does not magnify rounding.
    """
    # Rounding does least harm at the centre. If the range holds 0, the function is small there and needs that most.
    centre = 0.0 if low < 0 < high else _encodable((low + high) / 2)
    x = (low + high) / 2 + chebyshev.chebpts1(_NODES) * (high - low) / 2
    y, weights = function(x), 1 / (leeway or function)(x)
    lead = polynomial.polyfit(x - centre, y, degree, w=weights)[-1]
    gain, sign = _encodable(abs(lead) ** (1 / degree)), math.copysign(1, lead)
    t = (x - centre) * gain
    lower = polynomial.polyfit(t, y - sign * t**degree, degree - 1, w=weights)
    return Piecewise((low, high), (Piece(centre, gain, (*lower.tolist(), sign)),), scheme="square")


def _encodable(value: float) -> float:
    """The nearest number that is exact in every format that kernels support."""
    return round(value * 2**MAX_SHIFT) / 2**MAX_SHIFT
