"""Powers and logarithms over a wide range: x = m·2^e with m in [1/2, 1), and a polynomial in m."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from mpc_approx.circuit.fixed import Fixed, concatenate, intervals
from mpc_approx.circuit.format import MAX_SHIFT
from mpc_approx.circuit.together import negative_together, sum_of_products, together
from mpc_approx.fits import catalogue

POWERS = {"reciprocal": -1.0, "rsqrt": -0.5}


class Octaves:
    """Splits x in [2^low, 2^high] by comparing it with every power of two at once.

    That takes the fewest messages, and suits values of which there is one per row. Below the range, results are
    finite but inaccurate. `magnified` is x·2^bits with more digits than x has, and is read only where it is below 1.
    """

    def __init__(self, x: Fixed, low: int, high: int, magnified: Fixed | None = None, bits: int = 0) -> None:
        self.exponents = e = np.arange(low + 1, high + 1)
        # Small bounds need the digits of an untruncated x, and large ones would not fit at its scale.
        small, large = 2.0 ** e[:-1][e[:-1] < 0], 2.0 ** e[:-1][e[:-1] >= 0]
        differences = [x.column - x.fine_constant(small)] if len(small) else []
        differences += [x.truncated.column - large] if len(large) else []
        self.one_hot = intervals(concatenate(negative_together(differences))) if differences else x.classify(large)

        floor = low if magnified is None else -bits
        terms = [(x, self.pick(lambda e: 2.0**-e * (floor < e) * (e <= 0)))] if low < 0 else []
        if magnified is not None:
            terms.append((magnified, self.pick(lambda e: 2.0 ** (floor - e) * (e <= floor))))
        # A factor below 2^-MAX_SHIFT may not be encodable, so the largest values are scaled in two steps.
        for start in range(0, high, MAX_SHIFT):
            x = (x.truncated * 2.0**-MAX_SHIFT if start else x).truncated
            terms.append((x, self.one_hot.pick(2.0 ** (start - e) * (start < e) * (e <= start + MAX_SHIFT))))
        self.mantissa = sum_of_products(terms)

    def pick(self, table: Callable[[np.ndarray], np.ndarray]) -> Fixed:
        """A public function of the exponent."""
        return self.one_hot.pick(table(self.exponents))

    def of_mantissa(self, function: str) -> Fixed:
        return catalogue.entry(f"mantissa/{function}").circuit(self.mantissa.truncated)

    def log(self) -> Fixed:
        return self.of_mantissa("log") + self.pick(lambda e: e * math.log(2))


def reciprocal_by_iteration(x: Fixed, high: float) -> Fixed:
    """1/x on [1, high] to 6e-4 with no comparison, which takes the fewest messages up to a `high` of about 30.

    Goldschmidt's method: multiplying d in [a, b] by a + b − d narrows it to [a·b, (a + b)²/4], and r follows.
    """
    ranges = [(0.99, 1.01 * high)]
    while len(ranges) < 3 or ranges[-1][1] / ranges[-1][0] > 1.0012:
        ranges.append((math.prod(ranges[-1]), sum(ranges[-1]) ** 2 / 4))
    # Each step squares the scale. This one, applied in the first, makes d end at 1.
    scale = (sum(ranges[-1]) / 2) ** -(0.5 ** (len(ranges) - 2))
    r = (scale * sum(ranges[0]) - x * scale).truncated
    d = (x * r).truncated
    for ends in ranges[1:-2]:
        r, d = together(lambda a, b: (a * b).truncated, [r, d], [scale * sum(ends) - d] * 2)
        scale *= scale
    return (r * (scale * sum(ranges[-2]) - d)).truncated


def power_by_bisection(x: Fixed, function: str, low: int, high: int) -> Fixed:
    """1/x or 1/√x on [2^low, 2^high], finding the exponent bit by bit. That takes the fewest bytes."""
    exponent, factor, remaining = -POWERS[function], x.constant(1), high - low - 1
    while remaining > 0:
        step = math.ceil(remaining / 2)
        step += step % 2 * (step > 1)  # An even step has a whole square root, which needs no truncation.
        small = x < 2.0 ** (high - step)
        x = x * (1 + small * (2**step - 1))
        factor = factor * (1 + small * (2 ** (step * exponent) - 1))
        remaining = max(remaining - step, step - 1)
    y = catalogue.entry(f"mantissa/{function}").circuit(_shift_down(x, high)) * factor.truncated
    return _shift_down(y, high * exponent)


def _shift_down(x: Fixed, bits: float) -> Fixed:
    whole = math.floor(bits)
    x = x * 2.0 ** (whole - bits)
    while whole > MAX_SHIFT:
        x, whole = x * 2.0**-MAX_SHIFT, whole - MAX_SHIFT
    return (x * 2.0**-whole).truncated
