"""Products whose factors are too large or too small for SPU's own multiplication."""

from __future__ import annotations

import math
from dataclasses import dataclass

from jax import Array

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.format import MAX_SHIFT
from mpc_approx.circuit.primitive import Kernel
from mpc_approx.kernels.wide import wide_product

# With 18 fraction bits, a smaller factor is off by more than 0.05%: a mean over 50,000 values by 5%.
SMALL_FACTOR = 2.0**-7
# Whole factors are 32-bit integers in the program.
_WHOLE_BITS = 30


@dataclass(frozen=True)
class Scale(Kernel):
    """factor·x. A small factor keeps its digits, a large one lets the result fill the ring, and a whole one is free."""

    factor: float
    mixed_axes = 0

    @property
    def name(self) -> str:
        return "multiply"

    def exact(self, x: Array) -> Array:
        return x * self.factor

    def circuit(self, x: Fixed) -> Fixed:
        if 1 < abs(self.factor) < 2**_WHOLE_BITS and self.factor != round(self.factor):
            # Only the fraction's product is truncated, so only that is limited to 2^26.
            return x * round(self.factor) + (x * (self.factor - round(self.factor))).truncated
        for step in encodable_factors(self.factor):
            x = x * step
        return x


@dataclass(frozen=True)
class WideProduct(Kernel):
    """x·y for any x and any result that the ring holds, and y within ±2^25. It costs two ordinary products."""

    mixed_axes = 0
    is_exact = True

    @property
    def name(self) -> str:
        return "multiply"

    def exact(self, x: Array, y: Array) -> Array:
        return x * y

    def circuit(self, x: Fixed, y: Fixed) -> Fixed:
        return wide_product(x, y)


def encodable_factors(factor: float) -> list[float]:
    """Numbers that SPU holds with little error, and whose product is this finite factor."""
    if abs(factor) >= 2**_WHOLE_BITS:
        shift = 2.0 ** (math.frexp(factor)[1] - _WHOLE_BITS)
        return [round(factor / shift), *encodable_factors(shift)]
    if 0 < abs(factor) < SMALL_FACTOR:
        shift = 2.0 ** max(math.frexp(factor)[1], -MAX_SHIFT)
        return [shift, *encodable_factors(factor / shift)]
    return [factor]
