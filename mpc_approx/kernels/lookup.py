"""Reading rows of a table at secret indices."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.circuit.cost import Cost, price, secret_slice_price
from mpc_approx.circuit.fixed import Fixed, concatenate
from mpc_approx.circuit.primitive import Replacement
from mpc_approx.kernels.matmul import weighted_rows

_BIT = price("compare") + price("convert_bit")


def one_hot(index: Fixed, size: int) -> Fixed:
    """A new last axis with a 1 at the index. Indices outside it are clamped."""
    if not index.secret or _one_hot_cost(size, math.prod(index.shape)) == _BIT.stacked(math.prod(index.shape) * size):
        return _digit(index, size, 1)[0]
    base = math.isqrt(size - 1) + 1
    high, rest = _digit(index, math.ceil(size / base), base)
    low, _ = _digit(rest, base, 1)
    return _clamp((high.column * low.reshape(*index.shape, 1, base)).reshape(*index.shape, -1), size)


def _one_hot_cost(size: int, count: int) -> Cost:
    """The cheaper of a comparison per entry, and the outer product of two short one-hots."""
    by_digits = _BIT.stacked(count * math.sqrt(size)).repeated(2) + price("multiply").stacked(count * size)
    return min(_BIT.stacked(count * size), by_digits, key=lambda cost: cost.weight)


def _digit(index: Fixed, size: int, unit: int) -> tuple[Fixed, Fixed]:
    """index // unit as a one-hot of this size, and the remainder."""
    hot = index.classify(np.arange(1, size) * unit)
    return hot, index - hot.pick(np.arange(size) * unit)


def _clamp(hot: Fixed, size: int) -> Fixed:
    if hot.shape[-1] == size:
        return hot
    return concatenate([*([hot.slice(0, size - 1)] if size > 1 else []), hot.slice(size - 1).sum(keepdims=True)])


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
        (rows, width), count = table.shape, math.prod(ids.shape)

        def by_blocks(blocks: int) -> Cost:
            """A one-hot reads the same row of each block, and a second one picks the block."""
            reads = price("multiply").stacked(count * width * (not self.public_table)).repeated(blocks)
            choice = _BIT.stacked(count * blocks) + price("multiply").stacked(count * width) if blocks > 1 else Cost()
            return _one_hot_cost(math.ceil(rows / blocks), count) + reads + choice

        blocks = min(range(1, min(math.isqrt(rows), 64) + 1), key=lambda blocks: by_blocks(blocks).weight)
        by_spu = secret_slice_price(rows, width).repeated(count)
        if by_spu.weight < by_blocks(blocks).weight:
            table.arithmetic.charge_extra(by_spu if ids.secret else Cost())
            found = table.map(lambda a: self.exact(a, ids.data.astype(np.int32)))
            return Fixed(table.arithmetic, found.held, table.degree, table.secret or ids.secret)

        length = math.ceil(rows / blocks)
        starts = range(0, rows, length)
        block, rest = _digit(ids.reshape(count), len(starts), length)
        hot = one_hot(rest, length)
        parts = [table.slice(start, min(start + length, rows), axis=0) for start in starts]
        found = concatenate([_clamp(hot, part.shape[0]).native_matmul(part) for part in parts])
        return weighted_rows(block, found.reshape(count, len(parts), width)).reshape(*ids.shape, width)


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
        return (index[..., None] == jnp.arange(self.size, dtype=index.dtype)).astype(self.dtype)

    def circuit(self, index: Fixed) -> Fixed:
        return one_hot(index + 1, self.size + 2).slice(1, -1)


@dataclass(frozen=True)
class TakeAlong(Replacement):
    """`take_along_axis` on the last axis, for operands that agree on the others."""

    is_exact = True
    mixed_axes = 1

    @property
    def name(self) -> str:
        return "take_along_axis"

    def exact(self, x: Array, indices: Array) -> Array:
        return jnp.take_along_axis(x, jnp.maximum(indices, 0), axis=-1, mode="clip")

    def circuit(self, x: Fixed, indices: Fixed) -> Fixed:
        return weighted_rows(x, one_hot(indices, x.shape[-1]).transposed)
