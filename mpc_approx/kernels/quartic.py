"""An even fit of degree 4, such as GELU's, in one product less than `Piecewise.circuit` takes.

The last product yields the polynomial inside the fit's interval and the tails' |x| outside it, so no product is spent
on ReLU. The tails then pass through a truncation, which limits the input to what a product can hold.
"""

from __future__ import annotations

import math

from numpy.polynomial import Polynomial

from mpc_approx.fixed_point import Fixed
from mpc_approx.piecewise import Piecewise


def suits(fit: Piecewise) -> bool:
    """The tails are computed from the scaled input, which is exact only for a power of two."""
    return (
        (fit.symmetry, fit.scheme, fit.degree, fit.squarings) == ("even", "square", 4, 0)
        and fit.left is not None
        and fit.right is not None
        and abs(fit.right.slope - fit.left.slope) >= 0.5
        and math.log2(fit.pieces[0].gain).is_integer()
    )


def circuit(fit: Piecewise, x: Fixed) -> Fixed:
    """With a = |t| and root = a² + b·a + c, the fit is (lead·root + a)·root + d·a + e, plus an odd part of the tails.

    Both factors are multiplied by the sign of x, which turns a into t and leaves their product as it is.
    """
    assert fit.left is not None and fit.right is not None
    (piece,), left, right = fit.pieces, fit.left, fit.right
    kink = (right.slope - left.slope) / 2 / piece.gain
    even = Polynomial(piece.coefficients)(Polynomial([-piece.centre * piece.gain, 1])) + Polynomial([0, kink])
    q0, q1, q2, q3, lead = even.coef.tolist()
    b = (q3 - 1) / (2 * lead)
    c = ((q2 - b) / lead - b * b) / 2
    d, e = q1 - (2 * lead * b + 1) * c, q0 - lead * c * c

    positive = x >= 0
    sign = 2 * positive - 1
    # The sign of x where it is inside the interval, and where it is outside. Each is 0 elsewhere.
    inside = positive - (x >= sign * fit.breaks[-1])
    outside = sign - inside
    t = (x * piece.gain).truncated
    a = inside.gate(t)
    # Outside, this truncates an exact 0, which ABY3 does without error.
    root = (a * (t + sign * b)).truncated + inside * c
    # Outside, root is 0, and this is kink·|t| − e.
    product = (root * round(lead) + t - outside * (e / kink)) * (root + outside * kink)
    odd = x * ((right.slope + left.slope) / 2) + positive * (right.intercept - left.intercept)
    return product + a * d + odd + (e + left.intercept)
