"""Numbers that know their scale and truncate as late as they can.

With f fraction bits, a value v of *degree* d is the ring element v·2^(d·f). Integers have degree 0, SPU's floats
degree 1, and their products degree 2. Sums of products stay at degree 2, and are truncated once, when they enter
another product or leave the kernel.

A kernel is written once, over `Fixed`. Its `Arithmetic` decides what that means: ring operations on SPU (`Ring`),
floats (`Reals`), floats that round and wrap as SPU does (`Emulation`), or a bill (`Meter`).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array, lax

from mpc_approx.circuit.format import MAX_BITS_AT_ONCE, MAX_SHIFT
from mpc_approx.support.arrays import AnyArray

if TYPE_CHECKING:
    from mpc_approx.circuit.arithmetic import Arithmetic


class Fixed:
    """An array of fixed-point numbers. Python and NumPy operands are public constants."""

    __array_ufunc__ = None  # NumPy operands on the left defer to our operators.

    def __init__(self, arithmetic: Arithmetic, held: AnyArray, degree: int, secret: bool, moved: bool = False) -> None:
        self.arithmetic, self.held, self.degree, self.secret, self.moved = arithmetic, held, degree, secret, moved
        self.shape: tuple[int, ...] = held.shape

    @functools.cached_property
    def data(self) -> Array:
        """The array to compute on. It is made on demand because that copies `held`, which may be a large weight."""
        return self.arithmetic.unwrap(self.held)

    @functools.cached_property
    def operand(self) -> Array:
        """`data`, for an elementwise step."""
        return self.arithmetic.settle(self.data) if self.moved else self.data

    @functools.cached_property
    def truncated(self) -> Fixed:
        """The same value at degree 0 or 1."""
        if self.degree < 2:
            return self
        self.arithmetic.charge("truncate", self)
        return Fixed(self.arithmetic, self.arithmetic.truncate(self.operand), 1, self.secret)

    @functools.cached_property
    def rounded(self) -> Fixed:
        """A whole number next to the value, at degree 0. SPU picks either one at random, the nearer more often."""
        if not self.degree:
            return self
        self.arithmetic.charge("truncate", self)
        return Fixed(self.arithmetic, self.arithmetic.round(self.truncated.operand), 0, self.secret)

    def constant(self, value: Any) -> Fixed:
        """A public constant. Whole numbers get degree 0, so that multiplying by them is free."""
        if isinstance(value, Fixed):
            return value
        value = np.asarray(value, np.float64)
        degree = 0 if np.all((value == np.round(value)) & (np.abs(value) < 2**31)) else 1
        return Fixed(self.arithmetic, self.arithmetic.encode(value, degree), degree, False)

    def fine_constant(self, value: Any) -> Fixed:
        """A small constant at degree 2, where it keeps digits that one scale would lose."""
        return self.constant(np.multiply(value, 2.0**MAX_SHIFT)).at_degree(1) * 2.0**-MAX_SHIFT

    def at_degree(self, degree: int) -> Fixed:
        if degree <= self.degree:
            return self
        raised = Fixed(self.arithmetic, self.arithmetic.raise_degree(self.operand), self.degree + 1, self.secret)
        return raised.at_degree(degree)

    def __add__(self, other: Any) -> Fixed:
        if np.isscalar(other) and other == 0:
            return self
        other = self.constant(other)
        degree = max(self.degree, other.degree)
        total = self.at_degree(degree).operand + other.at_degree(degree).operand
        return Fixed(self.arithmetic, total, degree, self.secret or other.secret)

    def __neg__(self) -> Fixed:
        return Fixed(self.arithmetic, -self.operand, self.degree, self.secret)

    def __sub__(self, other: Any) -> Fixed:
        return self + -other

    def __rsub__(self, other: Any) -> Fixed:
        return -self + other

    def __mul__(self, other: Any) -> Fixed:
        if np.isscalar(other) and other == 1:
            return self
        return self._product(self.constant(other), lambda a, b: a * b)

    __radd__ = __add__
    __rmul__ = __mul__

    def __matmul__(self, other: Fixed) -> Fixed:
        """A matrix product, or a stack of them. It pays per output element, and one message per matrix."""
        return self._product(other, self.arithmetic.matmul, stack=math.prod(self.shape[:-2]))

    def _product(self, other: Fixed, multiply: Callable[[Array, Array], Array], stack: int = 1) -> Fixed:
        a, b = (self.truncated, other.truncated) if self.degree + other.degree > 2 else (self, other)
        product = Fixed(self.arithmetic, multiply(a.operand, b.operand), a.degree + b.degree, a.secret or b.secret)
        if a.secret and b.secret:
            self.arithmetic.charge("multiply", product, stack)
        return product

    def native_matmul(self, other: Fixed, truncate: bool = True) -> Fixed:
        """`self @ other` with as few copies as SPU allows. Without truncation, neither may be a constant."""
        degree = min(self.degree + other.degree, 1 if truncate else 2)
        held = self.arithmetic.native_matmul(self, other, degree)
        product = Fixed(self.arithmetic, held, degree, self.secret or other.secret)
        if self.secret and other.secret:
            self.arithmetic.charge("multiply", product)
        if degree < self.degree + other.degree:
            self.arithmetic.charge("truncate", product)
        return product

    def __lt__(self, other: Any) -> Fixed:
        """1 where smaller, else 0."""
        difference = self - other
        self.arithmetic.charge("compare", difference)
        self.arithmetic.charge("convert_bit", difference, math.ceil(math.prod(difference.shape) / MAX_BITS_AT_ONCE))
        return Fixed(self.arithmetic, self.arithmetic.is_negative(difference.data), 0, difference.secret)

    def __ge__(self, other: Any) -> Fixed:
        return 1 - (self < other)

    def if_negative(self, value: Fixed) -> Fixed:
        """`(self < 0).gate(value)` with no bit conversion. It takes more bytes, but as few messages at any size."""
        self.arithmetic.charge("compare", self)
        self.arithmetic.charge("bit_times_value", self)
        return Fixed(self.arithmetic, (self.data < np.int32(0)) * value.data, value.degree, self.secret or value.secret)

    def gate(self, value: Any) -> Fixed:
        """`self * value` for a `self` of −1, 0 or 1. Where it is 0 the value may be garbage that overflowed."""
        return self._product(self.constant(value), self.arithmetic.gate)

    def pick(self, table: Any) -> Fixed:
        """The entry of a public table that the one-hot last axis selects."""
        return (self * table).sum()

    def sum(self, keepdims: bool = False) -> Fixed:
        return Fixed(
            self.arithmetic, self.data.sum(-1, keepdims=keepdims, dtype=self.data.dtype), self.degree, self.secret
        )

    def map(self, rearrange: Callable[[Array], Array], moves: bool = True) -> Fixed:
        """Applies a function that only moves, adds or zeroes elements, which is free."""
        held = self.__dict__.get("data", self.held)
        return Fixed(self.arithmetic, rearrange(held), self.degree, self.secret, moves)

    def reshape(self, *shape: int) -> Fixed:
        return self.map(lambda a: a.reshape(shape)) if shape != self.shape else self

    def broadcast_to(self, shape: Sequence[int]) -> Fixed:
        return self.map(lambda a: self.arithmetic.xp.broadcast_to(a, shape), moves=False)

    def slice(self, start: int, stop: int | None = None, step: int = 1, axis: int = -1) -> Fixed:
        return self.map(lambda a: self.arithmetic.slice(a, start, stop, step, axis), moves=False)

    def relabelled(self, degree: int) -> Fixed:
        """The same ring elements read at another degree, which keeps their order and sign but not their values."""
        return Fixed(self.arithmetic, self.data, degree, self.secret, self.moved)

    def padded(self, before: int, after: int, axis: int = -1) -> Fixed:
        widths = [(0, 0, 0)] * len(self.shape)
        widths[axis] = (before, after, 0)
        return self.map(lambda a: lax.pad(a, np.zeros((), a.dtype), widths), moves=False) if before or after else self

    def classify(self, bounds: np.ndarray) -> Fixed:
        """A new last axis, one-hot for the interval between rising bounds that each value falls in."""
        return intervals(self.column < bounds) if len(bounds) else self.constant(1).broadcast_to((*self.shape, 1))

    @property
    def column(self) -> Fixed:
        return self.reshape(*self.shape, 1)

    @property
    def transposed(self) -> Fixed:
        return self.map(lambda a: a.swapaxes(-1, -2))


def concatenate(parts: Sequence[Fixed], axis: int = -1) -> Fixed:
    if len(parts) == 1:
        return parts[0]
    arithmetic, degree = parts[0].arithmetic, max(part.degree for part in parts)
    data = arithmetic.xp.concatenate([part.at_degree(degree).data for part in parts], axis)
    return Fixed(arithmetic, data, degree, any(part.secret for part in parts))


def intervals(below: Fixed) -> Fixed:
    """From comparisons with n rising bounds, a one-hot over the n + 1 intervals. Joining a public column would cost."""
    return below.padded(0, 1) - below.padded(1, 0) + (np.arange(below.shape[-1] + 1) == below.shape[-1])
