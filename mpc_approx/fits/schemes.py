"""The circuits of one polynomial. Coefficients come lowest degree first."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.fits.curve import Piece

# A weight below this is the noise of doubles.
_NEGLIGIBLE = 1e-11


def by_horner(t: Fixed, coefficients: Sequence[Fixed | float]) -> Fixed:
    """Degree n in n − 1 products of secrets, or n if the coefficients are secret too."""
    y = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        y = t * y + coefficient
    return t.constant(y)


def by_square(t: Fixed, coefficients: Sequence[float]) -> Fixed:
    """Degree 2n in n products, as lead·root(t)² + rest(t) with a monic root of degree n and a rest of lower degree.

    After Paterson and Stockmeyer (1973). The lead is a whole number, so multiplying by it is free. A power
    that neither root nor rest needs is not computed.
    """
    lead, n = round(coefficients[-1]), len(coefficients) // 2
    # From the top down, each coefficient of the root is the one that gives its square the next coefficient wanted.
    root = np.zeros(n + 1)
    root[n] = 1
    for i in reversed(range(n)):
        root[i] = (coefficients[n + i] / lead - np.convolve(root, root)[n + i]) / 2
    rest = (np.array(coefficients) - lead * np.convolve(root, root))[:n]

    @functools.cache
    def power(exponent: int) -> Fixed:
        if exponent < 2:
            return t.truncated if exponent else t.constant(1)
        return power(exponent // 2).truncated * power(math.ceil(exponent / 2)).truncated

    def combine(weights: np.ndarray) -> Fixed | int:
        terms = enumerate(weights.tolist())
        return sum(power(exponent).truncated * weight for exponent, weight in terms if abs(weight) > _NEGLIGIBLE)

    half = power(1) + root[0] if n == 1 else power(n) + combine(root[:n])
    return half * half * lead + combine(rest)


def by_factor(x: Fixed, t: Fixed, piece: Piece) -> Fixed:
    """Degree 2n + 1 in n + 1 products, as c + x·q(t).

    All rounding in q is multiplied by x. So the value at 0 is exactly c, and close to 0 the error shrinks with x.
    """
    at_zero, quotient = piece.factored()
    return x * by_square(t, quotient.coefficients) + at_zero
