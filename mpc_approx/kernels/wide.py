"""Products whose results may fill the ring.

An ordinary product passes through degree 2, so it must stay below 2^26 in the default format. The whole part of a
number multiplies with no truncation, and its fraction is small, so a product taken in these two parts may reach 2^44.
"""

from __future__ import annotations

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.together import sum_of_products

# From here up, rounding a factor costs under 4e-5 of it.
_NEARLY_WHOLE = 2**14


def wide_product(x: Fixed, factor: Fixed) -> Fixed:
    """x·factor to within two units of resolution, for any x.

    The factor must be within the range of a product. At degree 2 it keeps its extra digits, so it may be tiny.
    """
    x = x.truncated
    whole, coarse = x.rounded, factor.truncated
    fraction = x - whole
    if factor.degree < 2:
        return whole * coarse + (fraction * coarse).truncated
    if not (x.secret and factor.secret):
        return whole * coarse + (fraction * coarse + whole * (factor - coarse)).truncated
    return whole * coarse + sum_of_products([(fraction, coarse), (whole, factor - coarse)]).truncated


def wide_multiple(x: Fixed, factor: float) -> Fixed:
    """x times a public number, from 2^-20 to 2^31."""
    if _NEARLY_WHOLE <= abs(factor) < 2**31 - 1 or factor == round(factor):
        return x * round(factor)
    return wide_product(x, x.fine_constant(factor))
