"""Powers and logarithms in few messages, for values of which there is one per row.

An octave is the range from 2^(e − 1) to 2^e. Comparing x with every power of two at once finds its octave, and so
x = mantissa·2^e with a mantissa in [1/2, 1). A polynomial in the mantissa and a public table of e do the rest.
`exponents` does the same in fewer bytes and more messages.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpc_approx.circuit.fixed import Fixed, concatenate, intervals
from mpc_approx.circuit.format import MAX_SHIFT
from mpc_approx.circuit.together import negative_together, sum_of_products, together
from mpc_approx.fits import catalogue

_POWERS = {"reciprocal": 1.0, "rsqrt": 0.5}


class Octaves:
    """Splits x in [2^low, 2^high] into its octave and its mantissa. Below that, results are finite but inaccurate.

    Args:
      x: the numbers. At degree 2, their extra digits are used.
      low, high: the exponents of the range's ends.
      magnified: x·2^bits, with more digits than x has. It is read only where it is below 1, and may overflow elsewhere.
      bits: see `magnified`.
    """

    def __init__(self, x: Fixed, low: int, high: int, magnified: Fixed | None = None, bits: int = 0) -> None:
        self.exponents = np.arange(low + 1, high + 1)
        self.one_hot = _which_octave(x, self.exponents)

        # The mantissa is x·2^-e. No one factor serves all octaves, so each band of them has its own version of x, and
        # a factor that is 0 outside the band.
        lowest_for_x = low if magnified is None else -bits
        terms = []
        if low < 0:
            terms.append((x, self._factor(version=0, above=lowest_for_x, up_to=0)))
        if magnified is not None:
            terms.append((magnified, self._factor(version=-bits, above=low, up_to=-bits)))
        for start in range(0, high, MAX_SHIFT):  # A factor below 2^-MAX_SHIFT may not be encodable.
            x = (x.truncated * 2.0**-MAX_SHIFT if start else x).truncated
            terms.append((x, self._factor(version=start, above=start, up_to=start + MAX_SHIFT)))
        self.mantissa = sum_of_products(terms)

    def _factor(self, *, version: int, above: int, up_to: int) -> Fixed:
        """What turns x/2^version into the mantissa for exponents in this band, and 0 for the others."""
        return self.pick(lambda e: np.where((above < e) & (e <= up_to), 2.0 ** (version - e), 0))

    def pick(self, table: Callable[[np.ndarray], np.ndarray]) -> Fixed:
        """A public function of the exponent."""
        return self.one_hot.pick(table(self.exponents))

    def of_mantissa(self, function: str) -> Fixed:
        """The "reciprocal", "rsqrt" or "log" of the mantissa."""
        return catalogue.entry(f"mantissa/{function}").circuit(self.mantissa.truncated)

    def log(self) -> Fixed:
        return self.of_mantissa("log") + self.pick(lambda e: e * math.log(2))


def _which_octave(x: Fixed, exponents: np.ndarray) -> Fixed:
    """A new last axis, one-hot over the octaves that end at these exponents."""
    bounds = 2.0 ** exponents[:-1]
    # Small bounds need the digits of an untruncated x, and large ones would not fit at its scale.
    small, large = bounds[bounds < 1], bounds[bounds >= 1]
    differences = []
    if len(small):
        differences.append(x.column - x.fine_constant(small))
    if len(large):
        differences.append(x.truncated.column - large)
    return intervals(concatenate(negative_together(differences))) if differences else x.classify(bounds)


class _Range(NamedTuple):
    low: float
    high: float

    @property
    def mirror(self) -> float:
        """Multiplying d by mirror − d takes both ends of the range to one value."""
        return self.low + self.high

    @property
    def narrowed(self) -> _Range:
        return _Range(self.low * self.high, self.mirror**2 / 4)


def reciprocal_by_iteration(x: Fixed, high: float) -> Fixed:
    """1/x on [1, high] to 6e-4 with no comparison, which takes the fewest messages up to a `high` of about 30.

    Goldschmidt's method keeps denominator = x·reciprocal, and multiplies both by factors that narrow the denominator's
    range until it is 1.
    """
    ranges = [_Range(0.99, 1.01 * high)]
    while len(ranges) < 3 or ranges[-1].high / ranges[-1].low > 1.0012:
        ranges.append(ranges[-1].narrowed)
    first, *middle, last, reached = ranges
    # Each step squares the denominator's scale. This one, applied in the first, makes it end at 1.
    scale = (reached.mirror / 2) ** -(0.5 ** (len(middle) + 1))
    reciprocal = (scale * first.mirror - x * scale).truncated
    denominator = (x * reciprocal).truncated
    for each in middle:
        factor = scale * each.mirror - denominator
        reciprocal, denominator = together(lambda a, b: (a * b).truncated, [reciprocal, denominator], [factor, factor])
        scale *= scale
    return (reciprocal * (scale * last.mirror - denominator)).truncated


def power_by_bisection(x: Fixed, function: str, low: int, high: int) -> Fixed:
    """The "reciprocal" or "rsqrt" of x in [2^low, 2^high], in few bytes if that range is narrow.

    Each comparison halves the number of octaves that x may be in, by moving the lower ones up, until only the top one
    is left. `factor` collects what undoes those moves in the result.
    """
    power, factor, octaves_below_top = _POWERS[function], x.constant(1), high - low - 1
    while octaves_below_top > 0:
        step = math.ceil(octaves_below_top / 2)
        if step > 1 and step % 2:  # An even step has a whole square root, which needs no truncation.
            step += 1
        is_small = x < 2.0 ** (high - step)
        x = x * (1 + is_small * (2**step - 1))
        factor = factor * (1 + is_small * (2 ** (step * power) - 1))
        octaves_below_top = max(octaves_below_top - step, step - 1)
    y = catalogue.entry(f"mantissa/{function}").circuit(_shift_down(x, high)) * factor.truncated
    return _shift_down(y, high * power)


def _shift_down(x: Fixed, bits: float) -> Fixed:
    """x/2^bits, in steps that can be encoded."""
    whole = math.floor(bits)
    x = x * 2.0 ** (whole - bits)
    while whole > MAX_SHIFT:
        x, whole = x * 2.0**-MAX_SHIFT, whole - MAX_SHIFT
    return (x * 2.0**-whole).truncated
