"""Numbers that know their scale and truncate as late as they can.

With f fraction bits, a value v of *degree* d is the ring element v·2^(d·f). Integers have degree 0, SPU's floats
degree 1, and their products degree 2. Sums of products stay at degree 2, and are truncated once, when they enter
another product or leave the kernel.

A kernel is written once, over `Fixed`. Its `Arithmetic` decides what that means: ring operations on SPU (`Ring`),
floats (`Reals`), floats that round and wrap as SPU does (`Emulation`), or a bill (`Meter`).
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching, mlir

from mpc_approx.cost import Cost, price
from mpc_approx.errors import UsageError, require_choice

Array = Any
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


class Fixed:
    """An array of fixed-point numbers. Python and NumPy operands are public constants."""

    __array_ufunc__ = None  # NumPy operands on the left defer to our operators.

    def __init__(self, arithmetic: Arithmetic, held: Array, degree: int, secret: bool, moved: bool = False) -> None:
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


def together(step: Callable[..., Fixed], *operands: Sequence[Fixed]) -> list[Fixed]:
    """`map(step, *operands)` for an elementwise step, done on one long array so that all share its messages."""
    if len(operands[0]) == 1:
        return [step(*(group[0] for group in operands))]
    shapes = [np.broadcast_shapes(*(part.shape for part in parts)) for parts in zip(*operands, strict=True)]
    joined = [
        concatenate([part.broadcast_to(shape).reshape(-1) for part, shape in zip(group, shapes, strict=True)])
        for group in operands
    ]
    result = step(*joined)
    ends = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
    return [result.slice(*span).reshape(*shape) for span, shape in zip(ends, shapes, strict=True)]


def truncate_together(parts: Sequence[Fixed]) -> list[Fixed]:
    return together(lambda x: x.truncated, parts)


def negative_together(parts: Sequence[Fixed]) -> list[Fixed]:
    """`part < 0` for parts of any degrees. A sign needs no common scale, and raising one could overflow."""
    return together(lambda x: x < 0, [part.relabelled(0) for part in parts])


def sum_of_products(pairs: Sequence[tuple[Fixed, Fixed]]) -> Fixed:
    """Σ a·b in one message, for pairs of one shape whose degrees add up to at most 2."""
    lefts = [a.at_degree(2 - b.degree).relabelled(0) for a, b in pairs]
    products = together(lambda a, b: a * b, lefts, [b.relabelled(0) for _, b in pairs])
    return sum(products[1:], products[0]).relabelled(2)


def reciprocal_factors(divisor: float) -> tuple[float, float]:
    """Two factors of 1/divisor that encode well. 1/divisor itself would keep few significant bits."""
    exact = 2.0 ** -min(math.floor(math.log2(abs(divisor))), MAX_SHIFT)
    return exact, 1 / (divisor * exact)


class Arithmetic:
    """The steps that `Fixed` is made of, on arrays that hold real values."""

    xp: Any = jnp
    # Whether maxima and lookups must be spelt out as comparisons and products.
    oblivious = False
    # Whether numbers are in fixed point, where adding a large one and taking it away again loses nothing.
    rounds = False

    def load(self, array: Array, secret: bool = True) -> Fixed:
        return Fixed(self, array, int(jnp.issubdtype(array.dtype, jnp.floating)), secret)

    def store(self, value: Fixed, dtype: Any) -> Array:
        return value.truncated.data.astype(dtype)

    def unwrap(self, held: Array) -> Array:
        raise NotImplementedError

    def encode(self, value: np.ndarray, degree: int) -> Array:
        return self.unwrap(value)

    def settle(self, data: Array) -> Array:
        """Marks the end of a run of reshapes and transposes."""
        return data

    def raise_degree(self, data: Array) -> Array:
        return data

    def truncate(self, data: Array) -> Array:
        return data

    def is_negative(self, data: Array) -> Array:
        return (data < 0).astype(data.dtype)

    def gate(self, sign: Array, data: Array) -> Array:
        return self.xp.where(sign == 0, 0, sign * data)

    def matmul(self, a: Array, b: Array) -> Array:
        return self.xp.matmul(a, b)

    def native_matmul(self, a: Fixed, b: Fixed, degree: int) -> Array:
        product = self.matmul(a.data, b.data)
        return self.truncate(product) if degree < a.degree + b.degree else product

    def slice(self, data: Array, start: int, stop: int | None, step: int, axis: int) -> Array:
        if self.xp is np:
            return np.moveaxis(np.moveaxis(data, axis, 0)[start:stop:step], 0, axis)
        return lax.slice_in_dim(data, start, stop, step, axis % data.ndim)

    def charge(self, step: str, result: Fixed, turns: int = 1) -> None:
        """Notes a step that communicates if `result` is secret."""

    def charge_extra(self, cost: Cost) -> None:
        """Notes work that SPU does by a protocol of its own."""


class Reals(Arithmetic):
    """Plain floats, in JAX or NumPy."""

    def __init__(self, dtype: Any = np.float32, xp: Any = jnp) -> None:
        self.dtype, self.xp = dtype, xp

    def unwrap(self, held: Array) -> Array:
        return self.xp.asarray(held, self.dtype)


class Emulation(Reals):
    """Doubles that round and wrap as SPU's ring does. With JAX it needs 64-bit mode."""

    rounds = True

    def __init__(self, format: Format, xp: Any = jnp) -> None:
        super().__init__(np.float64, xp)
        self.format = format

    def encode(self, value: Array, degree: int = 1) -> Array:
        """SPU rounds towards zero, saturates, and turns NaN into 0."""
        limit, ulp = self.format.limit(1), self.format.ulp
        if not degree:
            return self.unwrap(value)
        value = self.unwrap(self.xp.clip(self.xp.nan_to_num(value), -limit, limit).astype(np.float32))
        return self.xp.trunc(value / ulp) * ulp

    def wrap(self, data: Array, degree: int) -> Array:
        ring = 4 * self.format.limit(degree)
        return data - ring * self.xp.floor(data / ring + 0.5)

    def overflow(self, product: Array) -> Array:
        """Beyond its limit, a truncated product is off by a multiple of the limit."""
        return self.wrap(2 * product, 2) / 2

    def truncate(self, data: Array) -> Array:
        """SPU rounds up with a probability equal to the dropped fraction. The golden ratio makes our dice."""
        dice = (self.xp.arange(data.size, dtype=np.float64) * 0.6180339887498949 % 1).reshape(data.shape)
        return self.xp.floor(self.overflow(data) / self.format.ulp + dice) * self.format.ulp


class Meter(Reals):
    """Adds up what a kernel would cost on SPU."""

    oblivious = rounds = True

    def __init__(self, ring_bits: int = 64, xp: Any = jnp) -> None:
        super().__init__(np.float32, xp)
        self.ring_bits, self.cost = ring_bits, Cost()

    def charge(self, step: str, result: Fixed, turns: int = 1) -> None:
        if result.secret:
            self.cost += price(step, self.ring_bits).stacked(math.prod(result.shape) / turns).repeated(turns)

    def charge_extra(self, cost: Cost) -> None:
        self.cost += cost

    def load(self, array: Array, secret: bool = True) -> Fixed:
        value = super().load(array, secret)
        if array.dtype == bool:
            self.charge("convert_bit", value, math.ceil(array.size / MAX_BITS_AT_ONCE))
        return value


# SPU's `prefer_a` turns a Boolean share into an arithmetic one and is otherwise the identity. XLA cannot see through
# it, so it also keeps XLA from reading a constant's bits as IEEE, from folding integers at 32 bits, and from merging
# two factors into one that encodes as 0.
_opaque_p = jax.core.Primitive("opaque")
_opaque_p.def_abstract_eval(lambda x, declared=None: x if declared is None else x.update(dtype=np.dtype(declared)))
batching.defvectorized(_opaque_p)
mlir.register_lowering(
    _opaque_p,
    lambda context, x, **_: (
        mlir.custom_call(
            "spu.prefer_a", result_types=[mlir.aval_to_ir_type(context.avals_out[0])], operands=[x]
        ).results
    ),
)
_opaque = _opaque_p.bind


def _to_integer(x: Array) -> Array:
    if x.dtype != bool or x.size <= MAX_BITS_AT_ONCE:
        return _opaque(x.astype(np.int32))
    parts = jnp.split(x.astype(np.int32).ravel(), np.arange(MAX_BITS_AT_ONCE, x.size, MAX_BITS_AT_ONCE))
    return lax.concatenate(list(map(_opaque, parts)), 0).reshape(x.shape)


class Ring(Arithmetic):
    """SPU's ring. A bitcast only relabels a ring element there, and products of integers are not truncated."""

    oblivious = rounds = True

    def unwrap(self, held: Array) -> Array:
        if jnp.issubdtype(held.dtype, jnp.floating):
            return lax.bitcast_convert_type(_opaque(jnp.asarray(held, np.float32)), np.int32)
        return held

    def load(self, array: Array, secret: bool = True) -> Fixed:
        if jnp.issubdtype(array.dtype, jnp.floating):
            return Fixed(self, array.astype(np.float32), 1, secret)
        return Fixed(self, _to_integer(array), 0, secret)

    def store(self, value: Fixed, dtype: Any) -> Array:
        if not jnp.issubdtype(dtype, jnp.floating):
            return value.data.astype(dtype)
        data = _opaque(value.truncated.at_degree(1).data)
        if dtype == np.float16:  # SPU aborts on a cast to float16, but lets us relabel.
            return lax.bitcast_convert_type(data.astype(np.int16), dtype)
        return lax.bitcast_convert_type(data, np.float32).astype(dtype)

    def encode(self, value: np.ndarray, degree: int) -> Array:
        return self.unwrap(value) if degree else _opaque(jnp.asarray(value, np.int32))

    def settle(self, data: Array) -> Array:
        # XLA would push each reshape down the elementwise steps after it, with all its passes run for every step.
        return _opaque(data)

    def raise_degree(self, data: Array) -> Array:
        return data * self.unwrap(np.ones(()))

    def truncate(self, data: Array) -> Array:
        # The ring element 1, read as a float, is 2^-f whatever f turns out to be at run time.
        ulp = lax.bitcast_convert_type(self.encode(np.ones(()), 0), np.float32)
        return lax.bitcast_convert_type(lax.bitcast_convert_type(data, np.float32) * ulp, np.int32)

    def is_negative(self, data: Array) -> Array:
        return _to_integer(data < np.int32(0))

    def gate(self, sign: Array, data: Array) -> Array:
        return sign * data

    def native_matmul(self, a: Fixed, b: Fixed, degree: int) -> Array:
        def operand(x: Fixed) -> Array:
            if degree == 2 and x is min(a, b, key=lambda each: each.held.size):
                # SPU does not truncate a product with an integer. Relabelling the larger operand too would copy it,
                # so this one passes for a float until the run, where only SPU's optional type checker minds.
                return _opaque(x.data, declared=np.float32)
            dtype = np.float32 if degree else np.int32
            return lax.bitcast_convert_type(x.held, dtype) if x.degree else x.held.astype(dtype)

        # Left in sight of a transpose, the product would have its operands swapped by XLA.
        product = operand(a) @ operand(b)
        return self.unwrap(product) if degree else _opaque(product)
