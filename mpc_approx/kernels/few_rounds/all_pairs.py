"""Maxima by comparing all pairs of a group at once. The messages then grow with the logarithm of the group's size."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from mpc_approx.circuit.cost import Cost, Network, price
from mpc_approx.circuit.fixed import Fixed, concatenate
from mpc_approx.circuit.together import together
from mpc_approx.kernels.selection import Argmax

LARGEST_GROUP = 64
_GROUP_SIZES = (2, 3, 4, 5, 6, 7, 9, 13, 17, 25, 33, 49)


@dataclass(frozen=True)
class GroupArgmax(Argmax):
    """Argmax in one round of comparisons for each of these sizes of group."""

    sizes: tuple[int, ...] = ()

    def circuit(self, x: Fixed) -> Fixed:
        indices = x.constant(np.arange(x.shape[-1])).broadcast_to(x.shape)
        for size in self.sizes:
            x, indices = largest_of_groups([x, indices], size)
        return indices.reshape(*x.shape[:-1])


def group_sizes(rows: int, width: int, network: Network) -> tuple[int, ...]:
    """The sizes of group, round by round, that reduce these rows soonest."""

    @functools.cache
    def best(remaining: int) -> tuple[float, tuple[int, ...]]:
        if remaining == 1:
            return 0.0, ()
        options = []
        for size in {min(size, remaining) for size in (*_GROUP_SIZES, LARGEST_GROUP)}:
            groups = math.ceil(remaining / size)
            seconds, later = best(groups)
            options.append((seconds + network.total_seconds(_round_cost(rows * groups, size)), (size, *later)))
        return min(options)

    return best(width)[1]


def _round_cost(groups: int, size: int) -> Cost:
    comparisons = (price("compare") + price("convert_bit")).stacked(groups * size * (size // 2))
    return comparisons + Cost(price("multiply").bytes * groups * size**2, math.ceil(math.log2(size - 1)) + 1)


def largest_of_groups(operands: list[Fixed], size: int) -> list[Fixed]:
    """For each run of `size` values of the first operand, each operand's entry at the largest. The first wins a tie."""
    groups = [_grouped(operand, size) for operand in operands]
    is_largest = _all(_beats_each_other(_order_margins(groups[0]) < 0))
    return _at(is_largest, groups)


def largest_and_far_below(x: Fixed, depth: float) -> tuple[Fixed, Fixed]:
    """For rows that are one group each: the maximum, and which entries lie more than `depth` below it."""
    size = x.shape[-1]
    depth_margins = (_as_row(x) - _rotations(x, size - 1) + depth).relabelled(0)
    bits = concatenate([_order_margins(x), depth_margins], axis=-2) < 0
    beats, is_near = _beats_each_other(bits.slice(0, size // 2, axis=-2)), 1 - bits.slice(size // 2, axis=-2)
    both = _all(concatenate([beats, is_near]))
    (largest,) = _at(both.slice(0, size), [x])
    return largest.column, 1 - both.slice(size)


def _grouped(x: Fixed, size: int) -> Fixed:
    """A last group that is not full repeats the last entry, which then loses the tie with it."""
    *outer, width = x.shape
    if spare := -width % size:
        x = concatenate([x, x.slice(width - 1).broadcast_to((*outer, spare))])
    return x.reshape(*outer, -1, size)


def _as_row(x: Fixed) -> Fixed:
    return x.reshape(*x.shape[:-1], 1, x.shape[-1])


def _rotations(x: Fixed, count: int) -> Fixed:
    """(..., count, size): at [k, i], the entry k + 1 places after entry i, wrapping round."""
    *outer, size = x.shape
    # Copies that are laid end to end, and read back at a pitch of size + 1, drift by one place each.
    copies = _as_row(x).broadcast_to((*outer, count + 2, size)).reshape(*outer, -1)
    return copies.slice(1, 1 + count * (size + 1)).reshape(*outer, count, size + 1).slice(0, size)


def _order_margins(x: Fixed) -> Fixed:
    """Negative where an entry loses to one of the size/2 after it. That covers every pair."""
    size, integers = x.shape[-1], x.relabelled(0)
    comes_earlier = np.arange(1, size // 2 + 1)[:, None] + np.arange(size) >= size  # It wrapped, so it wins a tie.
    return _as_row(integers) - _rotations(integers, size // 2) - comes_earlier.astype(int)


def _beats_each_other(loses: Fixed) -> Fixed:
    """(..., size − 1, size): whether each entry beats each of the others, from the signs of `_order_margins`."""
    *outer, count, size = loses.shape
    earlier = size - 1 - count
    if not earlier:
        return 1 - loses
    # Where entry i loses to entry i + k + 1, that one beats it. So row k drifts back by k + 1 places.
    doubled = concatenate([loses, loses]).reshape(*outer, -1).padded(0, size)
    drifted = doubled.slice(size - 1, size - 1 + earlier * (2 * size - 1)).reshape(*outer, earlier, 2 * size - 1)
    return concatenate([1 - loses, drifted.slice(0, size)], axis=-2)


def _all(bits: Fixed) -> Fixed:
    """The product along the last axis but one."""
    while (count := bits.shape[-2]) > 1:
        half = math.ceil(count / 2)  # Of an odd number, the middle one is in both halves.
        bits = bits.slice(0, half, axis=-2) * bits.slice(count - half, axis=-2)
    return bits.reshape(*bits.shape[:-2], bits.shape[-1])


def _at(hot: Fixed, operands: list[Fixed]) -> list[Fixed]:
    """Each operand's entry at the one-hot. Only secret ones take a product, and they share its message."""
    secret = [operand.relabelled(0) for operand in operands if operand.secret]
    products = iter(together(Fixed.__mul__, [hot] * len(secret), secret) if secret else [])
    return [(next(products).relabelled(x.degree) if x.secret else hot * x).sum() for x in operands]
