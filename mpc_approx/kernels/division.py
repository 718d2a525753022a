"""Division by a secret, of floats and of integers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.together import negative_together
from mpc_approx.fits import catalogue
from mpc_approx.fits.piecewise import Piecewise
from mpc_approx.kernels.elementary import Elementary
from mpc_approx.kernels.exponents import Exponent
from mpc_approx.kernels.guards import Guard, restore_epsilon
from mpc_approx.kernels.polynomials import monic_fit

# Each estimate of an integer quotient gets at least this many more of its bits right, from 16 fraction bits up.
_BITS_PER_ESTIMATE = 12.5


@functools.cache
def _precise_reciprocal() -> Piecewise:
    return monic_fit(np.reciprocal, 0.5, 1, 6)


class Divisor:
    """A number made ready to divide by, to 6e-4, or to 5e-5 if `precise`. 0 acts as an eighth of the resolution."""

    def __init__(self, x: Fixed, guard: Guard | None = None, *, precise: bool = False) -> None:
        self.exponent = Exponent(*restore_epsilon(x, guard), precise=precise)
        reciprocal = _precise_reciprocal() if precise else catalogue.entry("mantissa/reciprocal")
        self._inverse_mantissa = reciprocal.circuit(self.exponent.mantissa)

    def into(self, dividend: Fixed) -> Fixed:
        return self.exponent.normalizer.times(dividend, self._inverse_mantissa)


@dataclass(frozen=True)
class Quotient(Elementary):
    """a/b^power, for a whole power from 1 up. The cost of a divisor that broadcasts is paid once."""

    power: int = 1
    guard: Guard | None = None

    @property
    def name(self) -> str:
        return "divide"

    def exact(self, a: Array, b: Array) -> Array:
        return a / (b if self.power == 1 else b**self.power)

    def circuit(self, a: Fixed, b: Fixed) -> Fixed:
        divisor = Divisor(b, self.guard, precise=self.power > 1 or self.choice == "precise")
        for _ in range(self.power):
            a = divisor.into(a)
        return a

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        b, divide = operands[1], Quotient(choice=self.choice)
        return self(jnp.ones_like(b), b) * tangents[0] - self.power * divide(result, b) * tangents[1]


@dataclass(frozen=True)
class IntegerQuotient(Elementary):
    """`lax.div` on integers, which rounds towards 0. Exact, for divisors other than 0 with magnitudes below 2^44."""

    bits: int
    is_exact = True

    @property
    def name(self) -> str:
        return "divide"

    def exact(self, a: Array, b: Array) -> Array:
        return lax.div(*jnp.broadcast_arrays(a, b))

    def circuit(self, a: Fixed, b: Fixed) -> Fixed:
        return _divide_integers(a, b, self.bits)


@dataclass(frozen=True)
class Remainder(Elementary):
    """`lax.rem` on floats. Exact on the numbers as encoded, for divisors other than 0 with magnitudes below 2^26."""

    is_exact = True

    @property
    def name(self) -> str:
        return "divide"

    def exact(self, a: Array, b: Array) -> Array:
        return lax.rem(*jnp.broadcast_arrays(a, b))

    def circuit(self, a: Fixed, b: Fixed) -> Fixed:
        # Both ring elements carry the same scale, so their quotient is that of the numbers.
        return a - _divide_integers(a.relabelled(0), b.relabelled(0), bits=62) * b


def _divide_integers(a: Fixed, b: Fixed, bits: int) -> Fixed:
    """Estimates the quotient, then that of what remains, and so on. Comparisons settle the last unit."""
    divisor = Divisor(b.at_degree(1), precise=True)
    divisor_sign, dividend_sign = 1 - 2 * divisor.exponent.is_negative, 1 - 2 * (a < 0)
    # From here the remainder starts positive, and the quotient has the divisor's sign.
    remainder, quotient = dividend_sign * a, a.constant(0)
    for estimates_left in range(math.ceil(bits / _BITS_PER_ESTIMATE), 0, -1):
        if estimates_left > 1:
            # Read as a float, the remainder is 2^f times smaller, so it fits, and the result's ring element is the
            # quotient. That is off by a few units, which the last estimate is not.
            estimate = divisor.into(remainder.relabelled(1)).relabelled(0)
        else:
            estimate = divisor.into(remainder.at_degree(1)).rounded
        remainder, quotient = remainder - estimate * b, quotient + estimate
    # The remainder now lies between −2|b| and 2|b|.
    magnitude = divisor_sign * b
    below = negative_together([remainder + magnitude, remainder, remainder - magnitude])
    return dividend_sign * (quotient + divisor_sign * (1 - below[0] - below[1] - below[2]))
