"""Reading at secret indices, with one-hots.

SPU's own read opens words from which the other parties can work out most bits of the index, so no kernel uses it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.circuit.cost import Cost, price
from mpc_approx.circuit.fixed import Fixed, concatenate
from mpc_approx.circuit.primitive import Replacement
from mpc_approx.kernels.matmul import stacked_matmul, weighted_rows

_BIT = price("compare") + price("convert_bit")
_PRODUCT = price("multiply")
# Each block of an embedding table takes a message of its own.
_MAX_BLOCKS = 64


def one_hot(index: Fixed, size: int) -> Fixed:
    """A new last axis with a 1 at the index. Indices outside it are clamped."""
    count = math.prod(index.shape)
    if not index.secret or _cost_by_comparisons(size, count).weight <= _cost_by_digits(size, count).weight:
        return _digit(index, size, 1)[0]
    base = math.isqrt(size - 1) + 1
    high, remainder = _digit(index, math.ceil(size / base), base)
    low, _ = _digit(remainder, base, 1)
    outer_product = high.column * low.reshape(*index.shape, 1, base)
    return _clamp(outer_product.reshape(*index.shape, -1), size)


def one_hot_or_zeros(index: Fixed, size: int) -> Fixed:
    """As `one_hot`, but all zeros for an index outside the axis."""
    return one_hot(index + 1, size + 2).slice(1, -1)


def _cost_by_comparisons(size: int, count: int) -> Cost:
    return _BIT.stacked(count * size)


def _cost_by_digits(size: int, count: int) -> Cost:
    """The outer product of two short one-hots, one for each digit of the index in base √size."""
    return _BIT.stacked(count * math.sqrt(size)).repeated(2) + _PRODUCT.stacked(count * size)


def one_hot_cost(size: int, count: int) -> Cost:
    return min(_cost_by_comparisons(size, count), _cost_by_digits(size, count), key=lambda cost: cost.weight)


def _digit(index: Fixed, size: int, unit: int) -> tuple[Fixed, Fixed]:
    """index // unit as a one-hot of this size, and the remainder."""
    hot = index.classify(np.arange(1, size) * unit)
    return hot, index - hot.pick(np.arange(size) * unit)


def _clamp(hot: Fixed, size: int) -> Fixed:
    """Shortens a one-hot, and moves a 1 from the part that is cut off to the last place."""
    if hot.shape[-1] == size:
        return hot
    last = hot.slice(size - 1).sum(keepdims=True)
    return concatenate([hot.slice(0, size - 1), last]) if size > 1 else last


@dataclass(frozen=True)
class Embed(Replacement):
    """`table[ids]` for a matrix and ids of any shape. A kernel cannot see which operands are public, so it is told."""

    public_table: bool = False
    is_exact = True

    @property
    def name(self) -> str:
        return "embed"

    def exact(self, table: Array, ids: Array) -> Array:
        return jnp.take(table, ids, axis=0, mode="clip")

    def circuit(self, table: Fixed, ids: Fixed) -> Fixed:
        """One short one-hot reads the same row of each block of the table, and a second one picks the block."""
        (rows, width), count = table.shape, math.prod(ids.shape)
        if rows == 1:
            return table.reshape(width).broadcast_to((*ids.shape, width))
        options = range(1, min(math.isqrt(rows), _MAX_BLOCKS) + 1)
        length = math.ceil(rows / min(options, key=lambda blocks: self._cost(rows, width, count, blocks).weight))
        blocks = [table.slice(start, min(start + length, rows), axis=0) for start in range(0, rows, length)]

        which_block, remainder = _digit(ids.reshape(count), len(blocks), length)
        which_row = one_hot(remainder, length)
        candidates = concatenate([_clamp(which_row, block.shape[0]).native_matmul(block) for block in blocks])
        return weighted_rows(which_block, candidates.reshape(count, len(blocks), width)).reshape(*ids.shape, width)

    def _cost(self, rows: int, width: int, count: int, blocks: int) -> Cost:
        cost = one_hot_cost(math.ceil(rows / blocks), count)
        if not self.public_table:
            cost += _PRODUCT.stacked(count * width).repeated(blocks)
        if blocks > 1:
            cost += _BIT.stacked(count * blocks) + _PRODUCT.stacked(count * width)
        return cost


@dataclass(frozen=True)
class Take(Replacement):
    """From each of a stack of tables, `window` rows in a row at each of its own starts, which are clamped.

    Tables (stack, rows, width) and starts (stack, count) give (stack, count, window, width).
    """

    window: int = 1
    is_exact = True

    @property
    def name(self) -> str:
        return "take_along_axis"

    def exact(self, tables: Array, starts: Array) -> Array:
        places = jnp.clip(starts, 0, tables.shape[1] - self.window)[..., None] + np.arange(self.window, dtype=np.int32)
        return jax.vmap(lambda table, rows: jnp.take(table, rows, axis=0, mode="clip"))(tables, places)

    def circuit(self, tables: Fixed, starts: Fixed) -> Fixed:
        (stack, rows, width), count = tables.shape, starts.shape[1]
        by_one_hot = one_hot_cost(rows, stack * count)
        base = math.isqrt(rows - 1) + 1
        by_blocks = _BIT.stacked(stack * count * base).repeated(2) + _PRODUCT.stacked(stack * count * base * width)
        if self.window == 1 and by_blocks.weight < by_one_hot.weight:
            found = _take_by_blocks(tables, starts, base)
        else:
            hot = _sliding(one_hot(starts, rows - self.window + 1), self.window)
            found = stacked_matmul(hot.reshape(stack, count * self.window, rows), tables)
        return found.reshape(stack, count, self.window, width)


def _sliding(hot: Fixed, window: int) -> Fixed:
    """`window` copies of a one-hot on a new axis, each one place further right than the one before."""
    if window == 1:
        return hot
    *outer, starts = hot.shape
    rows = starts + window - 1
    # Copies that are laid end to end at a pitch of rows + 1, and read back at a pitch of rows, drift to the right.
    copies = hot.padded(0, window).reshape(*outer, 1, rows + 1).broadcast_to((*outer, window, rows + 1))
    return copies.reshape(*outer, -1).slice(0, window * rows).reshape(*outer, window, rows)


def _take_by_blocks(tables: Fixed, ids: Fixed, length: int) -> Fixed:
    """Reads the block that holds each row, and then the row. For narrow tables that spares a one-hot of all rows."""
    (stack, rows, width), count = tables.shape, ids.shape[1]
    blocks = math.ceil(rows / length)
    if spare := blocks * length - rows:  # An id past the end finds the last row again.
        tables = concatenate([tables, tables.slice(rows - 1, axis=1).broadcast_to((stack, spare, width))], axis=1)
    which_block, remainder = _digit(ids, blocks, length)
    block = stacked_matmul(which_block, tables.reshape(stack, blocks, length * width))
    return weighted_rows(one_hot(remainder, length), block.reshape(stack, count, length, width))


@dataclass(frozen=True)
class OneHot(Replacement):
    """`jax.nn.one_hot`, which gives zeros for an index outside the range."""

    size: int
    dtype: Any
    is_exact = True
    mixed_axes = 0

    @property
    def name(self) -> str:
        return "one_hot"

    def exact(self, index: Array) -> Array:
        return (index[..., None] == np.arange(self.size, dtype=np.int32)).astype(self.dtype)

    def circuit(self, index: Fixed) -> Fixed:
        return one_hot_or_zeros(index, self.size)
