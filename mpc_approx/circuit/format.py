"""SPU's number format, and the limits that it sets for kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mpc_approx.errors import UsageError, require_choice

DEFAULT_FRACTION_BITS = {32: 8, 64: 18, 128: 26}

# Kernels scale down by at most 2^-13 in one step, so they need that many fraction bits.
MAX_SHIFT = 13

# SPU turns more than 50,000 secret bits into integers on several threads, which write to one `std::vector<bool>`
# (`bitDecompose` in its ABY3 conversions). About once in a thousand calls that corrupts the values where their ranges
# meet. So bits are converted at most this many at a time.
MAX_BITS_AT_ONCE = 49_984


@dataclass(frozen=True)
class Format:
    """A ring size and a number of fraction bits; 0 stands for SPU's default."""

    ring_bits: int = 64
    fraction_bits: int = 0

    def __post_init__(self) -> None:
        require_choice("ring size", self.ring_bits, DEFAULT_FRACTION_BITS)
        object.__setattr__(self, "fraction_bits", self.fraction_bits or DEFAULT_FRACTION_BITS[self.ring_bits])
        if not 0 < self.fraction_bits < self.ring_bits // 2 - 1:
            raise UsageError(f"A {self.ring_bits}-bit ring takes 1 to {self.ring_bits // 2 - 2} fraction bits.")

    @property
    def ulp(self) -> float:
        return 2.0**-self.fraction_bits

    def limit(self, degree: int) -> float:
        """The largest magnitude that SPU handles at this degree."""
        return 2.0 ** (self.ring_bits - 2 - degree * self.fraction_bits)


def reciprocal_factors(divisor: float) -> tuple[float, float]:
    """Two factors of 1/divisor that encode well. 1/divisor itself would keep few significant bits."""
    exact = 2.0 ** -min(math.floor(math.log2(abs(divisor))), MAX_SHIFT)
    return exact, 1 / (divisor * exact)
