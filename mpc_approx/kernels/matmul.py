"""Matrix products: operands in the order that SPU runs fastest, and stacks of them in few messages."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.primitive import Kernel
from mpc_approx.circuit.together import truncate_together
from mpc_approx.kernels.spans import Span, from_blocks, to_blocks

# Merging g products saves messages but multiplies local work by g. These bound the multiply-adds that the last saved
# message may cost, and the size of the merged operand.
_MAX_MERGED_WORK = 2**22
_MAX_MERGED_SIZE = 2**18


def stacked_matmul(a: Fixed, b: Fixed) -> Fixed:
    """`a @ b` for shapes (stack, m, k) and (stack, k, n), not truncated.

    SPU sends a message for each product of a stack. With `a` spread along a diagonal, many become one product with
    the same outputs, so with the same bytes.
    """
    (stack, m, k), n = a.shape, b.shape[-1]
    if m > n:
        return stacked_matmul(b.transposed, a.transposed).transposed
    size = min(stack, math.isqrt(_MAX_MERGED_WORK // (m * k * n)), math.isqrt(_MAX_MERGED_SIZE // (m * k)))
    if size < 2 or not (a.arithmetic.oblivious and a.secret and b.secret):
        return a @ b
    groups = math.ceil(stack / size)
    size = math.ceil(stack / groups)
    a, b = (x.padded(0, groups * size - stack, axis=0) for x in (a, b))
    # Rows padded to (size + 1)·k entries and read back at size·k each start k entries further right.
    rows = a.reshape(groups, size, m, k).map(lambda x: x.swapaxes(1, 2)).padded(0, size * k)
    diagonal = rows.reshape(groups, m, -1).slice(0, size * size * k).reshape(groups, m * size, size * k)
    product = (diagonal @ b.reshape(groups, size * k, n)).reshape(groups, m, size, n)
    return product.map(lambda x: x.swapaxes(1, 2)).reshape(-1, m, n).slice(0, stack, axis=0)


def weighted_rows(weights: Fixed, rows: Fixed) -> Fixed:
    """Σᵢ weights[..., i]·rows[..., i, :], which costs one product per output instead of one per term."""
    *outer, terms, width = rows.shape
    return stacked_matmul(weights.reshape(-1, 1, terms), rows.reshape(-1, terms, width)).reshape(*outer, width)


@dataclass(frozen=True)
class Matmul(Kernel):
    """`lax.dot_general`."""

    dimensions: Any
    # Leave the result at double scale, which is all that an argmax needs.
    order_only: bool = False
    # Only these blocks of the result are read, so the rest need no truncation.
    spans: tuple[Span, ...] = ()

    @property
    def name(self) -> str:
        return "matmul"

    def exact(self, a: Array, b: Array) -> Array:
        return lax.dot_general(a, b, self.dimensions)

    def circuit(self, a: Fixed, b: Fixed) -> Fixed:
        (a_sum, b_sum), (a_stack, b_stack) = self.dimensions
        left, a_shape = _as_matrices(a, a_stack, a_sum)
        right, b_shape = _as_matrices(b, b_stack, b_sum)
        if left.shape[0] > 1:
            product = stacked_matmul(left, right.transposed)
        else:
            left, right = left.reshape(*left.shape[1:]), right.reshape(*right.shape[1:])
            # SPU is fast only if it reads a large operand as stored: first if its last axis is summed, else second.
            b_is_larger = math.prod(b.shape) > math.prod(a.shape)
            larger, summed = (b, b_sum) if b_is_larger else (a, a_sum)
            swap = b_is_larger == (len(larger.shape) - 1 in summed)
            first, second = (right, left) if swap else (left, right)
            product = first.native_matmul(second.transposed, truncate=not (self.order_only and a.arithmetic.oblivious))
            product = product.transposed if swap else product
        product = product.reshape(*(a.shape[axis] for axis in a_stack), *a_shape, *b_shape)
        if self.spans and product.arithmetic.oblivious:
            return from_blocks(truncate_together(to_blocks(product, self.spans)), self.spans, product.shape[-1])
        return product.relabelled(1) if self.order_only else product


def _as_matrices(x: Fixed, stacked: tuple[int, ...], summed: tuple[int, ...]) -> tuple[Fixed, list[int]]:
    """`x` as (stack, free, summed), and the shape of its free axes."""
    free = [axis for axis in range(len(x.shape)) if axis not in (*stacked, *summed)]
    sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (stacked, free, summed)]
    return x.map(lambda a: jnp.transpose(a, (*stacked, *free, *summed)).reshape(sizes)), [x.shape[i] for i in free]
