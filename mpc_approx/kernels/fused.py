"""A fit with the shape of ReLU, such as GELU's or SiLU's, in one product less than `Piecewise.circuit` takes.

The last product yields the polynomial inside the fit's interval and the tails' |x| outside it, so no product is spent
on ReLU. The tails then pass through a truncation, which limits the input to what a product can hold.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Polynomial

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.fits.piecewise import Piecewise


@dataclass(frozen=True)
class Fused:
    """With t = gain·x and u = |t| − origin, the fit's even part is (lead·root + |t|)·root + Σ weights[j]·pⱼ + rest.

    Here p₀ = u, each next p is u·(p + step), and root = p·(|t| − zero) + offset for the last p.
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
        """Both factors are multiplied by the sign of x, which turns |t| into t and leaves their product as it is."""
        (piece,), left, right = self.fit.pieces, self.fit.left, self.fit.right
        assert left is not None and right is not None
        positive = x >= 0
        sign = 2 * positive - 1
        # The sign of x where it is inside the interval, and where it is outside. Each is 0 elsewhere.
        inside = positive - (x >= sign * self.fit.breaks[-1])
        outside = sign - inside

        # Outside, u and all that is made from it are 0. ABY3 truncates that without error.
        t = (x * piece.gain).truncated
        powers = [inside.gate(t - sign * self.origin)]
        for step in self.steps:
            powers.append((powers[0] * (powers[-1] + step)).truncated)
        root = (powers[-1] * (t - sign * self.zero)).truncated + inside * self.offset
        # Outside, this is kink·|t| − rest.
        even = (root * piece.coefficients[-1] + t - outside * (self.rest / self.kink)) * (root + outside * self.kink)
        odd = x * ((right.slope + left.slope) / 2) + positive * (right.intercept - left.intercept)
        return sum(map(Fixed.__mul__, powers, self.weights), even + odd + (self.rest + left.intercept))


@functools.lru_cache(maxsize=256)
def fuse(fit: Piecewise) -> Fused | None:
    """None if the fit has no such form."""
    if (fit.symmetry, fit.scheme, fit.squarings) != ("even", "square", 0) or not fit.left or not fit.right:
        return None
    (piece,), n = fit.pieces, fit.degree // 2
    # The tails are computed from t, which is exact only for a power of two.
    if n < 2 or abs(fit.right.slope - fit.left.slope) < 0.5 or not math.log2(piece.gain).is_integer():
        return None
    kink, lead = (fit.right.slope - fit.left.slope) / 2 / piece.gain, piece.coefficients[-1]
    # The centre rounds best, but for an odd n the root may have no real factor there.
    for origin in piece.centre * piece.gain * np.array([1, 0.5, 1.5, 0, 2]):
        u, root = Polynomial([0, 1]), Polynomial.basis(n)
        even = Polynomial(piece.coefficients)(u + origin - piece.centre * piece.gain) + kink * (u + origin)
        for i in reversed(range(n)):
            root += u**i * _coefficient(even - (lead * root + u + origin) * root, n + i) / (2 * lead)
        zeros = [zero.real for zero in (root // u).roots() if not zero.imag]
        if not zeros:
            continue
        zero = min(zeros, key=abs)
        last, rest = root // u // (u - zero) * u, even - (lead * root + u + origin) * root
        weights: list[float] = []
        for j in reversed(range(n - 1)):
            weights.insert(0, _coefficient(rest, j + 1))
            rest -= weights[0] * (last // u ** (n - 1 - j) * u)
        steps = tuple(last.coef[-2:0:-1].tolist())
        return Fused(fit, kink, origin, steps, origin + zero, root(0), tuple(weights), rest(0))
    return None


def _coefficient(polynomial: Polynomial, power: int) -> float:
    return float(polynomial.coef[power : power + 1].sum())
