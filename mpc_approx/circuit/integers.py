"""The arithmetic in which `check` follows a small circuit bit for bit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from mpc_approx.circuit.arithmetic import Arithmetic
from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.format import Format


class Integers(Arithmetic):
    """A 64-bit ring in NumPy's int64, which wraps in the same way. Operands and results are doubles or integers.

    It takes the same branches of a circuit as SPU does, and compiles nothing. Large matrix products are slow in it.
    """

    xp = np
    oblivious = rounds = True

    def __init__(self, format: Format, random: np.random.Generator) -> None:
        assert format.ring_bits == 64
        self.format, self.random = format, random

    def load(self, array: Any, secret: bool = True) -> Fixed:
        degree = 1 if jnp.issubdtype(array.dtype, jnp.floating) else 0
        scaled = np.asarray(array, np.float64) / self.format.ulp if degree else array
        return Fixed(self, self.unwrap(scaled), degree, secret)

    def store(self, value: Fixed, dtype: Any) -> Any:
        if jnp.issubdtype(dtype, jnp.floating):
            return value.truncated.at_degree(1).data * self.format.ulp
        return value.data != 0 if dtype == np.bool_ else value.data

    def unwrap(self, held: Any) -> Any:
        return np.asarray(held).astype(np.int64, copy=False)

    def encode(self, value: np.ndarray, degree: int) -> Any:
        if not degree:
            return self.unwrap(value)
        limit = self.format.limit(1)
        single = np.clip(np.nan_to_num(value), -limit, limit).astype(np.float32)
        return np.minimum(self.unwrap(single.astype(np.float64) / self.format.ulp), 2**62 - 1)

    def raise_degree(self, data: Any) -> Any:
        return data << self.format.fraction_bits

    def truncate(self, data: Any) -> Any:
        """SPU rounds up with a probability equal to the dropped fraction, and needs the top bit to spare."""
        dice = self.random.integers(2**self.format.fraction_bits, size=np.shape(data))
        return ((data << 1 >> 1) + dice) >> self.format.fraction_bits

    def round(self, data: Any) -> Any:
        return self.truncate(data)

    def gate(self, sign: Any, data: Any) -> Any:
        return sign * data

    def ring_element(self, data: Any, degree: int) -> Any:
        return data

    def to_word(self, lanes: Sequence[Any], width: int) -> Any:
        return sum(self.shift_word(lane, i * width) for i, lane in enumerate(lanes))

    def encode_word(self, patterns: np.ndarray) -> Any:
        return np.asarray(patterns % 2**64, np.uint64).astype(np.int64)

    def from_word(self, word: Any, width: int) -> Any:
        return word

    def word_shape(self, word: Any) -> tuple[int, ...]:
        return np.shape(word)

    def shift_word(self, word: Any, left: int) -> Any:
        bits, count = np.asarray(word).astype(np.uint64), np.uint64(abs(left))
        return (bits << count if left > 0 else bits >> count).astype(np.int64)

    def spread_sign(self, word: Any) -> Any:
        return word >> 63

    def move_words(self, rearrange: Callable[..., Any], *words: Any) -> Any:
        return np.asarray(rearrange(*words))
