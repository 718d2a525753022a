"""A fit with the shape of ReLU, such as GELU's or SiLU's, in one product less than `Piecewise.circuit` takes.

That circuit spends two products outside its polynomial: one makes ReLU, and one zeroes the polynomial beyond the fit's
interval. Here a single one zeroes the polynomial's *input*, and the polynomial's own last product also yields |x|:

    fit(x) = odd part + even part,    odd part = x·(mean of the tails' slopes),
    even part = (lead·root + |t|)·root + lower terms,    with t = gain·x.

Inside the interval, `root` is a polynomial of half the fit's degree, much as in `schemes.by_square`. Outside, it is
the constant `kink`, the lower terms are 0, and the product is kink·|t|, which is the even part of the tails.

The price is that the tails pass through a truncation. That limits x to what a product can hold, and leaves an error
of a few ulps where the plain circuit is exact.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from numpy.polynomial import Polynomial

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.fits.circuits import Comparisons
from mpc_approx.fits.piecewise import Piecewise

# Where u is 0, in multiples of the piece's centre. The centre itself rounds best, but the root may have no real factor
# there.
_ORIGINS = (1, 0.5, 1.5, 0, 2)
# The circuit divides by the kink, so tails of nearly one slope would magnify its rounding.
_LEAST_BEND = 0.5
_U = Polynomial([0, 1])


@dataclass(frozen=True)
class Fused:
    """The constants of the circuit. With u = |t| − origin, inside the interval:

    p[0] = u, and p[j + 1] = u·(p[j] + steps[j]),
    root = p[-1]·(|t| − zero) + offset,
    even part = (lead·root + |t|)·root + Σ weights[j]·p[j] + rest.
    """

    fit: Piecewise
    kink: float
    origin: float
    steps: tuple[float, ...]
    zero: float
    offset: float
    weights: tuple[float, ...]
    rest: float

    def circuit(self, x: Fixed) -> Fixed:
        return self.evaluate(Comparisons(x))

    def evaluate(self, compared: Comparisons) -> Fixed:
        """The fit at `compared.x`. It asks only for `positive` and `signed_inside`.

        |t| would take a product. So both factors of the last product are multiplied by the sign of x, which turns |t|
        into t, and leaves their product as it is.
        """
        (piece,), left, right = self.fit.pieces, self.fit.left, self.fit.right
        assert left is not None and right is not None
        x, sign = compared.x, compared.sign
        # The sign of x where it is inside the interval, and where it is outside. Each is 0 elsewhere.
        inside = compared.signed_inside(self.fit.breaks[-1])
        outside = sign - inside

        # Outside, u and all that is made from it are 0. ABY3 truncates that without error.
        t = (x * piece.gain).truncated
        u = inside.gate(t - sign * self.origin)
        powers = [u]
        for step in self.steps:
            powers.append((u * (powers[-1] + step)).truncated)
        signed_root = (powers[-1] * (t - sign * self.zero)).truncated + inside * self.offset

        # `rest` is added everywhere below, so outside this product must be kink·|t| − rest.
        first_factor = signed_root * piece.coefficients[-1] + t - outside * (self.rest / self.kink)
        product = first_factor * (signed_root + outside * self.kink)
        odd_part = x * ((right.slope + left.slope) / 2) + compared.positive * (right.intercept - left.intercept)
        total = product + odd_part + (self.rest + left.intercept)
        for power, weight in zip(powers, self.weights, strict=True):
            total = total + power * weight
        return total


@functools.lru_cache(maxsize=256)
def fuse(fit: Piecewise) -> Fused | None:
    """None if the fit has no such form."""
    if (fit.symmetry, fit.scheme, fit.squarings) != ("even", "square", 0) or not fit.left or not fit.right:
        return None
    (piece,), bend = fit.pieces, fit.right.slope - fit.left.slope
    # The tails are computed from t, which is exact only if the gain is a power of two.
    if fit.degree < 4 or abs(bend) < _LEAST_BEND or not math.log2(piece.gain).is_integer():
        return None
    kink = bend / 2 / piece.gain
    forms = (_about_origin(fit, kink, multiple * piece.centre * piece.gain) for multiple in _ORIGINS)
    return next(filter(None, forms), None)


def _about_origin(fit: Piecewise, kink: float, origin: float) -> Fused | None:
    """Solves for the constants, with polynomials in u. None if the root has no real factor."""
    (piece,), half_degree = fit.pieces, fit.degree // 2
    lead, magnitude = piece.coefficients[-1], _U + origin
    even_part = Polynomial(piece.coefficients)(magnitude - piece.centre * piece.gain) + kink * magnitude

    def lower_terms(root: Polynomial) -> Polynomial:
        return even_part - (lead * root + magnitude) * root

    # From the top down, each coefficient of the root cancels the highest term that is left.
    root = Polynomial.basis(half_degree)
    for power in reversed(range(half_degree)):
        root += _U**power * _coefficient(lower_terms(root), half_degree + power) / (2 * lead)

    # The root needs the sign of x. A linear factor |t| − zero takes it for free, as t − sign·zero.
    real_zeros = [zero.real for zero in (root // _U).roots() if not zero.imag]
    if not real_zeros:
        return None
    zero = min(real_zeros, key=abs)
    last_power = root // _U // (_U - zero) * _U
    steps = tuple(last_power.coef[-2:0:-1].tolist())

    # The p[j] are Horner's partial results for `last_power`. They have one degree each, so they span the lower terms.
    rest = lower_terms(root)
    weights: list[float] = []
    for degree in reversed(range(1, half_degree)):
        weights.insert(0, _coefficient(rest, degree))
        rest -= weights[0] * (last_power // _U ** (half_degree - degree) * _U)
    return Fused(fit, kink, origin, steps, origin + zero, root(0), tuple(weights), rest(0))


def _coefficient(polynomial: Polynomial, power: int) -> float:
    return float(polynomial.coef[power]) if power < len(polynomial.coef) else 0.0
