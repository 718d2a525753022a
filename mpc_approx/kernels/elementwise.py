"""Kernels that treat each element alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax import lax

from mpc_approx import catalogue
from mpc_approx.fixed_point import MAX_BITS_AT_ONCE, Array, Fixed, reciprocal_factors
from mpc_approx.functions import FUNCTIONS
from mpc_approx.kernels.fused import fuse
from mpc_approx.kernels.octaves import POWERS, power_by_bisection
from mpc_approx.piecewise import Piecewise
from mpc_approx.primitive import Kernel, Replacement


@dataclass(frozen=True)
class Activation(Replacement):
    """`function(stretch·x)`. The choice is a preset's name or a fit."""

    function: str
    stretch: float = 1.0
    # Whether to take the cheaper circuit, which needs an input within the range of a product.
    fused: bool = False
    mixed_axes = 0

    @property
    def name(self) -> str:
        return self.function.removesuffix("_erf")

    @property
    def fit(self) -> Piecewise:
        if isinstance(self.choice, Piecewise):
            return self.choice
        return catalogue.activation(self.function, self.choice or "default")

    def exact(self, x: Array) -> Array:
        return FUNCTIONS[self.function](self._stretched(x))

    def circuit(self, x: Fixed) -> Fixed:
        fit = self.fit.stretched(self.stretch)
        if self.fused and x.arithmetic.rounds and (fused := fuse(fit)):
            return fused.circuit(x)
        # A user's fit keeps the bytes that it states.
        is_large = (
            x.arithmetic.oblivious and math.prod(x.shape) > MAX_BITS_AT_ONCE and not isinstance(self.choice, Piecewise)
        )
        return fit.large_circuit(x) if is_large else fit.circuit(x)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        return self.fit.tangent([self._stretched(operands[0])], [self._stretched(tangents[0])], result)

    def _stretched(self, x: Array) -> Array:
        return x if self.stretch == 1 else x * self.stretch


@dataclass(frozen=True)
class SoftCap(Activation):
    """The tanh in cap·tanh(x/cap). The cap multiplies its error, so every preset takes the precise fit."""

    function: str = "tanh"

    @property
    def name(self) -> str:
        return "soft_cap"

    @property
    def fit(self) -> Piecewise:
        if isinstance(self.choice, Piecewise):
            return self.choice
        return catalogue.activation("tanh", "precise").with_unit_lead()


@dataclass(frozen=True)
class Power(Replacement):
    """1/x or 1/√x for x in [2^low, 2^high]."""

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
        return POWERS[self.function] * result ** round(1 - 1 / POWERS[self.function]) * tangents[0]


@dataclass(frozen=True)
class Divide(Kernel):
    """Division by a large public number, such as the count in a mean."""

    divisor: float
    mixed_axes = 0

    @property
    def name(self) -> str:
        return "divide"

    def exact(self, x: Array) -> Array:
        return x / self.divisor

    def circuit(self, x: Fixed) -> Fixed:
        first, second = reciprocal_factors(self.divisor)
        return x * first * second


@dataclass(frozen=True)
class Multiply(Kernel):
    """Multiplication by a public whole number, which needs no truncation and so has no limit of 2^26."""

    factor: float
    mixed_axes = 0

    @property
    def name(self) -> str:
        return "multiply"

    def exact(self, x: Array) -> Array:
        return x * self.factor

    def circuit(self, x: Fixed) -> Fixed:
        return x * self.factor


@dataclass(frozen=True)
class Select(Kernel):
    """`lax.select_n` with a Boolean, whose conversion is safe at any size."""

    mixed_axes = 0
    is_exact = True

    @property
    def name(self) -> str:
        return "select"

    def exact(self, which: Array, if_false: Array, if_true: Array) -> Array:
        return lax.select_n(which, if_false, if_true)

    def circuit(self, which: Fixed, if_false: Fixed, if_true: Fixed) -> Fixed:
        return if_false + which * (if_true - if_false)


@dataclass(frozen=True)
class Cast(Kernel):
    """A cast between floats that SPU survives even if it goes to float16."""

    dtype: Any
    mixed_axes = 0
    is_exact = True

    @property
    def name(self) -> str:
        return "cast"

    def exact(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def circuit(self, x: Fixed) -> Fixed:
        return x

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        return tangents[0].astype(self.dtype)


def cast(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else Cast(dtype)(x)
