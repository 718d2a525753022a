"""What an arithmetic must provide to give `Fixed` a meaning."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpc_approx.circuit.cost import Cost
from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.format import Format
from mpc_approx.support.arrays import AnyArray


class Arithmetic:
    """The steps that `Fixed` and `Word` are made of.

    Here numbers are arrays of their real values, and words are arrays with a last axis of bits, lowest first.
    """

    format = Format()
    xp: Any = jnp
    # Whether maxima and lookups must be spelt out as comparisons and products.
    oblivious = False
    # Whether numbers are in fixed point, where adding a large one and taking it away again loses nothing.
    rounds = False

    def load(self, array: AnyArray, secret: bool = True) -> Fixed:
        return Fixed(self, array, int(jnp.issubdtype(array.dtype, jnp.floating)), secret)

    def store(self, value: Fixed, dtype: Any) -> Array:
        return value.truncated.data.astype(dtype)

    def unwrap(self, held: AnyArray) -> Array:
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

    def round(self, data: Array) -> Array:
        """From degree 1 to a whole number."""
        return self.xp.round(data)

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
            return self.xp.moveaxis(self.xp.moveaxis(data, axis, 0)[start:stop:step], 0, axis)
        return lax.slice_in_dim(data, start, stop, step, axis % data.ndim)

    def ring_element(self, data: Array, degree: int) -> Array:
        """The integer that SPU holds for a number of this degree."""
        return self.xp.floor(data * 2.0 ** (degree * self.format.fraction_bits))

    def to_word(self, lanes: Sequence[Array], width: int) -> Array:
        """The word Σ lanes[i]·2^(i·width). A float could not hold that sum, so each lane gives its bits in turn."""
        parts, carry = [], jnp.zeros((), lanes[0].dtype)
        for i, lane in enumerate(jnp.broadcast_arrays(*lanes)):
            count = width if i < len(lanes) - 1 else max(self.format.ring_bits - i * width, 0)
            total = lane + carry
            parts.append(jnp.floor(total[..., None] * 2.0 ** -np.arange(count)) % 2 == 1)
            carry = jnp.floor(total * 2.0**-width)
        return jnp.concatenate(parts, -1)[..., : self.format.ring_bits]

    def encode_word(self, patterns: np.ndarray) -> Array:
        """Public words, from an array of Python integers."""
        places = np.arange(self.format.ring_bits).astype(object)
        return jnp.asarray(((patterns[..., None] >> places) & 1).astype(bool))

    def from_word(self, word: Array, width: int) -> Array:
        """The integer in a word of which only the lowest `width` bits may be set."""
        return (self.unwrap(word[..., :width]) * self.unwrap(2.0 ** np.arange(width))).sum(-1)

    def word_shape(self, word: Array) -> tuple[int, ...]:
        return word.shape[:-1]

    def shift_word(self, word: Array, left: int) -> Array:
        left = int(np.clip(left, -word.shape[-1], word.shape[-1]))
        padding = [(0, 0, 0)] * (word.ndim - 1) + [(left, -left, 0)]
        return lax.pad(word, False, padding)

    def spread_sign(self, word: Array) -> Array:
        return jnp.broadcast_to(word[..., -1:], word.shape)

    def move_words(self, rearrange: Callable[..., Array], *words: Array) -> Array:
        return jax.vmap(rearrange, in_axes=-1, out_axes=-1)(*words)

    def charge(self, step: str, result: Fixed, turns: int = 1) -> None:
        """Notes a step that communicates if `result` is secret."""

    def charge_extra(self, cost: Cost) -> None:
        """Notes work that SPU does by a protocol of its own."""
