"""Ring elements as Boolean shares, on which a gate acts on all bits at once.

Under ABY3 with a 64-bit ring, taking a number apart costs as much as three comparisons. After that `^`, shifts and
public masks are free, `&` costs as much as a product, and each bit that becomes an integer again costs a little more.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from jax import Array

from mpc_approx.circuit.cost import MAX_BITS_BY_TRANSFER, Cost, field_price, gate_price, price
from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.format import MAX_BITS_AT_ONCE

if TYPE_CHECKING:
    from mpc_approx.circuit.arithmetic import Arithmetic

# Integers, or an array of them, that are not negative and may have any number of bits.
Pattern = int | np.ndarray
_WIDEST_RING = 128


@dataclass(frozen=True, eq=False)
class Word:
    """An array of words with as many bits as the ring. Operands broadcast, and plain integers are public masks."""

    arithmetic: Arithmetic
    data: Array
    secret: bool
    # All bits from this one up are known to be 0. SPU keeps the same count, and sends less for a narrow word.
    width: int

    @staticmethod
    def of(x: Fixed) -> Word:
        """The ring element in two's complement: x·2^(degree·f)."""
        return Word.packed([x], x.arithmetic.format.ring_bits)

    @staticmethod
    def packed(lanes: Sequence[Fixed], width: int) -> Word:
        """Σ lanes[i]·2^(i·width) in one conversion. A lane outside [0, 2^width) carries into those above it."""
        arithmetic = lanes[0].arithmetic
        data = arithmetic.to_word([arithmetic.ring_element(lane.operand, lane.degree) for lane in lanes], width)
        word = Word(arithmetic, data, any(lane.secret for lane in lanes), arithmetic.format.ring_bits)
        word._charge(price("to_word", arithmetic.format.ring_bits))
        return word

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arithmetic.word_shape(self.data)

    def constant(self, pattern: Word | Pattern) -> Word:
        if isinstance(pattern, Word):
            return pattern
        patterns = np.asarray(pattern).astype(object)
        width = min(int(patterns.max()).bit_length(), self.arithmetic.format.ring_bits)
        return Word(self.arithmetic, self.arithmetic.encode_word(patterns), False, width)

    def __xor__(self, other: Word | Pattern) -> Word:
        other = self.constant(other)
        return Word(self.arithmetic, self.data ^ other.data, self.secret or other.secret, max(self.width, other.width))

    def __and__(self, other: Word | Pattern) -> Word:
        other = self.constant(other)
        both = Word(self.arithmetic, self.data & other.data, self.secret or other.secret, min(self.width, other.width))
        if self.secret and other.secret:
            both._charge(gate_price(both.width))
        return both

    def __or__(self, other: Word | Pattern) -> Word:
        return self ^ other ^ (self & other)

    def __lshift__(self, count: int) -> Word:
        width = min(self.width + count, self.arithmetic.format.ring_bits)
        return replace(self, data=self.arithmetic.shift_word(self.data, count), width=width)

    def __rshift__(self, count: int) -> Word:
        """Zeros come in at the top."""
        return replace(self, data=self.arithmetic.shift_word(self.data, -count), width=max(self.width - count, 0))

    @property
    def sign(self) -> Word:
        """The top bit in every place, of a word that no mask or right shift has narrowed."""
        return replace(self, data=self.arithmetic.spread_sign(self.data))

    @property
    def parity(self) -> Word:
        """1 where an odd number of bits is set, else 0. It is free."""
        folded = self
        for count in _halvings(self.width):
            folded = folded ^ (folded >> count)
        return folded & 1

    @property
    def filled_down(self) -> Word:
        """All bits set from the highest set bit down."""
        filled = self
        # The same steps in any ring, since the ring is not known when SPU's program is written.
        for count in _halvings(_WIDEST_RING):
            # A shift by the whole ring leaves no bits, which Cheetah refuses in a gate. The lowest bit does no harm.
            filled = filled | ((filled >> count) ^ (filled & 1))
        return filled

    def map(self, rearrange: Callable[..., Array], *others: Word) -> Word:
        """Applies a JAX function that only moves words, of this array and of any others.

        That is free, but for a reversal: XLA moves it before the conversion, which then runs twice.
        """
        words = (self, *others)
        data = self.arithmetic.move_words(rearrange, *(word.data for word in words))
        return Word(self.arithmetic, data, any(word.secret for word in words), max(word.width for word in words))

    def field(self, start: int = 0, width: int = 1) -> Fixed:
        """The integer that `width` bits spell, from bit `start` up. Up to 8 bits are cheap."""
        bits = (self >> start) & ((1 << width) - 1)
        count = math.prod(self.shape)
        calls = math.ceil(count / MAX_BITS_AT_ONCE) if width <= MAX_BITS_BY_TRANSFER else 1
        bits._charge(field_price(width, self.arithmetic.format.ring_bits), calls)
        return Fixed(self.arithmetic, self.arithmetic.from_word(bits.data, width), 0, self.secret)

    def _charge(self, each: Cost, calls: int = 1) -> None:
        if self.secret:
            self.arithmetic.charge_extra(Cost(each.bytes * math.prod(self.shape), each.messages * calls))


def _halvings(width: int) -> list[int]:
    """The powers of two below `width`, largest first."""
    return [1 << step for step in reversed(range(max(width - 1, 0).bit_length()))]
