"""Many 16-bit integers as bit planes, on which a comparison takes a tenth of the bytes of SPU's own.

Four integers share one conversion to Boolean shares. Transposed, a word then holds one bit of 64 integers, so one
`&` is 64 gates. An integer outside [0, 2^16) would corrupt the three beside it, so its range must be proven.

Every step slices arrays along their first axis only, where SPU copies nothing. That leaves the planes in bit-reversed
order, and it is why `_unpack` takes its shifts in an odd order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.word import Word

LANE_BITS = 16
_LANES = 4
_PER_WORD = LANE_BITS * _LANES
_ALL_SET = 2**_PER_WORD - 1
# Which bit of the integers each plane holds. Planes i and i + 8 hold neighbouring bits, and so on for each half.
_BIT_OF_PLANE = np.array([int(f"{plane:04b}"[::-1], 2) for plane in range(LANE_BITS)])


@dataclass(frozen=True)
class Planes:
    """Integers of the shape (..., count), held as words of the shape (16, ..., ⌈count/64⌉)."""

    words: Word
    count: int

    @staticmethod
    def of(integers: Fixed) -> Planes:
        count = integers.shape[-1]
        lanes = integers.map(_into_lanes)
        packed = Word.packed([lanes.map(functools.partial(_row, lane)) for lane in range(_LANES)], LANE_BITS)
        return Planes(_transposed(packed), count)

    def public(self, values: np.ndarray) -> Word:
        """Planes of the shape (16, len(values), 1) that hold one value in every place."""
        bits = (np.asarray(values)[None, :, None] >> _BIT_OF_PLANE[:, None, None]) & 1
        return self.words.constant(bits.astype(object) * _ALL_SET)

    @property
    def top_bit(self) -> Word:
        return self.words.map(functools.partial(_row, LANE_BITS - 1))

    @property
    def integers(self) -> Fixed:
        """Back in arithmetic shares. That costs 16 bit conversions each, so it suits one value for each row."""
        bits = self.as_integers(self.words)
        return bits.map(lambda a: jnp.moveaxis(a, 0, -1)).pick(2**_BIT_OF_PLANE)

    def as_integers(self, bits: Word) -> Fixed:
        """Words (..., ⌈count/64⌉) with a bit for each of these integers, as zeros and ones (..., count)."""
        return _unpack(bits).map(lambda a: _from_lanes(a, self.count)).field()

    def maximum(self) -> Planes:
        """The largest along the first axis of the integers, which goes."""
        words = self.words
        while (length := words.shape[1]) > 1:
            half = math.ceil(length / 2)  # Of an odd number, the middle one is in both halves.
            first, second = _part(words, 0, half, axis=1), _part(words, length - half, length, axis=1)
            words = first ^ ((first ^ second) & less(first, second).map(lambda a: a[None]))
        return Planes(words.map(lambda a: a.squeeze(1)), self.count)

    def rearranged(self, rearrange: Callable[[Array], Array]) -> Planes:
        """Applies a function that only moves or repeats the integers. It sends nothing."""
        packed = _transposed(self.words)
        first, *others = (packed >> lane * LANE_BITS for lane in range(_LANES))
        singly = first.map(lambda *lanes: _from_lanes(jnp.concatenate(lanes), self.count), *others)
        moved = (singly & (2**LANE_BITS - 1)).map(rearrange)
        lanes = moved.map(_into_lanes)
        shifted = (lanes.map(functools.partial(_row, lane)) << lane * LANE_BITS for lane in range(_LANES))
        return Planes(_transposed(functools.reduce(Word.__xor__, shifted)), moved.shape[-1])


def flipped(bits: Word) -> Word:
    return bits ^ _ALL_SET


def less(a: Word, b: Word) -> Word:
    """A bit for each pair of integers in two sets of planes: whether the first is smaller. It takes five rounds."""
    differ = a ^ b
    smaller, equal = differ & b, flipped(differ)
    while (half := smaller.shape[0] // 2) > 1:
        # Join neighbouring runs of bits. The higher run decides unless it is equal.
        low = _part(smaller, 0, half).map(_joined, _part(equal, 0, half))
        high_is_equal = _part(equal, half, 2 * half)
        passed = low & high_is_equal.map(_joined, high_is_equal)
        smaller, equal = _part(smaller, half, 2 * half) ^ _part(passed, 0, half), _part(passed, half, 2 * half)
    result = _part(smaller, 1, 2) ^ (_part(equal, 1, 2) & _part(smaller, 0, 1))
    return result.map(lambda a: a.squeeze(0))


def lengthened(values: Array, length: int) -> Array:
    """Pads the last axis with copies of its first value. Public zeros would make SPU leave the Boolean shares."""
    *outer, count = values.shape
    if count == length:
        return values
    return jnp.concatenate([values, jnp.broadcast_to(values[..., :1], (*outer, length - count))], -1)


def _transposed(words: Word) -> Word:
    """Transposes the 16 × 16 bits in each lane of 16 words, by swapping ever larger blocks. It is its own inverse."""
    for distance in 1, 2, 4, 8:
        lower_bits = sum(1 << place for place in range(_PER_WORD) if not place & distance)
        first, second = _part(words, 0, LANE_BITS // 2), _part(words, LANE_BITS // 2, LANE_BITS)
        swapped = ((first >> distance) ^ second) & lower_bits
        words = (first ^ (swapped << distance)).map(_interleaved, second ^ swapped)
    return words


def _unpack(bits: Word) -> Word:
    """A new first axis of 64, along which each of a word's bits comes to the lowest place."""
    bits = bits.map(lambda a: a[None])
    for distance in 8, 4, 2, 1, 16, 32:
        bits = bits.map(_joined, bits >> distance)
    return bits


def _into_lanes(values: Array) -> Array:
    """(..., count) as (lane, word of its group of 16, ..., group)."""
    *outer, count = values.shape
    padded = lengthened(values, count + -count % _PER_WORD)
    return jnp.moveaxis(padded.reshape(*outer, _PER_WORD, -1), -2, 0).reshape(_LANES, LANE_BITS, *outer, -1)


def _from_lanes(values: Array, count: int) -> Array:
    """(64, ..., group) as (..., count)."""
    return lax.slice_in_dim(jnp.moveaxis(values, 0, -2).reshape(*values.shape[1:-1], -1), 0, count, axis=-1)


def _row(index: int, array: Array) -> Array:
    return lax.index_in_dim(array, index, keepdims=False)


def _part(words: Word, start: int, stop: int, axis: int = 0) -> Word:
    return words.map(lambda a: lax.slice_in_dim(a, start, stop, axis=axis))


def _joined(*parts: Array) -> Array:
    return jnp.concatenate(parts)


def _interleaved(first: Array, second: Array) -> Array:
    return jnp.stack([first, second], 1).reshape(-1, *first.shape[1:])
