"""Roots and powers of each element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.format import MAX_SHIFT
from mpc_approx.circuit.primitive import Replacement
from mpc_approx.circuit.together import negative_together
from mpc_approx.circuit.word import Word
from mpc_approx.fits import catalogue
from mpc_approx.kernels.division import Quotient
from mpc_approx.kernels.elementary import Elementary
from mpc_approx.kernels.exponential import exp, log_magnitude
from mpc_approx.kernels.exponents import Exponent
from mpc_approx.kernels.guards import Guard, restore_epsilon
from mpc_approx.kernels.octaves import power_by_bisection
from mpc_approx.kernels.wide import wide_product


def over_root(numerator: Fixed, exponent: Exponent, factor: float = 1.0) -> Fixed:
    """factor·numerator/√|x|, from the exponent of x, for a factor from 1 to 2."""
    return exponent.root_normalizer(unit_power=-1).times(numerator, _inverse_root_of_mantissa(exponent, factor))


def square_root(exponent: Exponent) -> Fixed:
    """√x as x/√x, from the exponent of x, and 0 for a negative x."""
    positive_part = (1 - exponent.is_negative).gate(exponent.x)
    return exponent.root_normalizer(unit_power=1).times(positive_part, _inverse_root_of_mantissa(exponent, 1.0))


def _inverse_root_of_mantissa(exponent: Exponent, factor: float) -> Fixed:
    """The root of an odd exponent leaves a factor of √2, which goes in here."""
    left_over = factor + exponent.is_odd * (factor * (2**0.5 - 1))
    return (catalogue.entry("mantissa/rsqrt").circuit(exponent.mantissa) * left_over).truncated


@dataclass(frozen=True)
class Sqrt(Elementary):
    """√x, and 0 for a negative x, which rounding can make of 0."""

    guard: Guard | None = None

    @property
    def name(self) -> str:
        return "sqrt"

    def exact(self, x: Array) -> Array:
        return lax.sqrt(x)

    def circuit(self, x: Fixed) -> Fixed:
        return square_root(Exponent(*restore_epsilon(x, self.guard)))

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        return OverRoot(choice=self.choice)(jnp.full_like(result, 0.5), *operands) * tangents[0]


@dataclass(frozen=True)
class OverRoot(Elementary):
    """a/√x, which keeps the digits that 1/√x alone would lose. 0 acts as a ninth of the resolution."""

    guard: Guard | None = None

    @property
    def name(self) -> str:
        return "rsqrt"

    def exact(self, a: Array, x: Array) -> Array:
        return a * lax.rsqrt(x)

    def circuit(self, a: Fixed, x: Fixed) -> Fixed:
        return over_root(a, Exponent(*restore_epsilon(x, self.guard)))

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        x = operands[1]
        return self(jnp.ones_like(x), x) * tangents[0] - Quotient(choice=self.choice)(result, 2 * x) * tangents[1]


@dataclass(frozen=True)
class FineProduct(Elementary):
    """x·factor/MAGNIFICATION, for a small factor that was magnified to keep its digits."""

    MAGNIFICATION = 2.0**MAX_SHIFT
    # No policy is asked: this is a product, and stands for no stock function.
    choice: str = "default"

    @property
    def name(self) -> str:
        return "multiply"

    def exact(self, x: Array, factor: Array) -> Array:
        return x * (factor / self.MAGNIFICATION)

    def circuit(self, x: Fixed, factor: Fixed) -> Fixed:
        return wide_product(x, factor * (1 / self.MAGNIFICATION))


@dataclass(frozen=True)
class ConstantPower(Elementary):
    """|x|^power, with the sign of x if `odd`. The error grows by 2e-5 for each unit of the power."""

    power: float
    odd: bool = False

    @property
    def name(self) -> str:
        return "pow"

    def exact(self, x: Array) -> Array:
        y = jnp.abs(x) ** self.power
        return jnp.where(x < 0, -y, y) if self.odd else y

    def circuit(self, x: Fixed) -> Fixed:
        negated = Exponent(-x, precise=True)
        y = exp(log_magnitude(negated).truncated, self.power)
        if self.power < 0 and not self.odd:
            return y
        # The logarithm of 0 is finite here, so a small power of it would not be 0.
        is_positive, is_negative = negated.is_negative, x < 0
        if self.power < 0:
            return (1 - 2 * is_negative) * y
        return (is_positive - is_negative if self.odd else is_positive + is_negative) * y


@dataclass(frozen=True)
class Power(Elementary):
    """x^y, where y is whole if x is negative. The error grows by 2e-5 for each unit of y."""

    @property
    def name(self) -> str:
        return "pow"

    def exact(self, x: Array, y: Array) -> Array:
        return jnp.power(x, y)

    def circuit(self, x: Fixed, y: Fixed) -> Fixed:
        negated = Exponent(-x, precise=True)
        magnitude = exp(wide_product(y, log_magnitude(negated)))
        x_is_negative, y_is_positive = negative_together([x, -y])
        x_is_zero = 1 - negated.is_negative - x_is_negative
        y_is_odd = (Word.of(y) & Word.of(y.constant(1).at_degree(1))).parity.field()
        return (1 - 2 * x_is_negative * y_is_odd - x_is_zero * y_is_positive) * magnitude


@dataclass(frozen=True)
class BoundedPower(Replacement):
    """1/x or 1/√x for x in [2^low, 2^high], which takes fewer bytes if that range is narrow."""

    function: str
    low: int
    high: int
    mixed_axes = 0

    @property
    def name(self) -> str:
        return self.function

    def exact(self, x: Array) -> Array:
        return lax.rsqrt(x) if self.function == "rsqrt" else 1 / x

    def circuit(self, x: Fixed) -> Fixed:
        return power_by_bisection(x, self.function, self.low, self.high)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        slope = -0.5 * result**3 if self.function == "rsqrt" else -(result**2)
        return slope * tangents[0]
