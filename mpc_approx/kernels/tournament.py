"""Maxima by rounds of comparisons, in which all comparisons of a round share their messages.

Each round splits the rows into groups of two to four neighbours, and keeps the largest of each group.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from mpc_approx.circuit.cost import Cost, price
from mpc_approx.circuit.fixed import Fixed, concatenate
from mpc_approx.circuit.together import together

_LARGEST_GROUP = 4


def maxima(blocks: Sequence[Fixed]) -> list[Fixed]:
    """The maximum along the last axis of each block, with that axis kept."""
    if not blocks[0].arithmetic.oblivious:
        return [block.map(lambda a: a.max(-1, keepdims=True)) for block in blocks]
    (values,) = _reduce([list(blocks)])
    return values


def first_maximum(x: Fixed) -> Fixed:
    """The index of the first maximum along the last axis."""
    all_indices = x.constant(np.arange(x.shape[-1])).broadcast_to(x.shape)
    _, (indices,) = _reduce([[x], [all_indices]])
    return indices.reshape(*x.shape[:-1])


def _reduce(operands: list[list[Fixed]]) -> list[list[Fixed]]:
    """Reduces each row of each block to one entry.

    The first operand holds the values that are compared. Any others, such as indices, have blocks of the same shapes,
    and keep their entries at the places where the values are kept.
    """
    rows = np.array([math.prod(block.shape[:-1]) for block in operands[0]])
    widths = np.array([block.shape[-1] for block in operands[0]])
    while widths.max() > 1:
        size = _group_size(rows, widths)
        grouped = widths // size * size  # The last few entries of a row may fill no group, and wait for the next round.
        flat = _largest_of_groups([_flattened(blocks, grouped) for blocks in operands], size)
        remaining = grouped // size
        if np.array_equal(grouped, widths):
            flat, remaining = _rounds_in_place(flat, rows, remaining)
        operands = [_as_blocks(kept, remaining, blocks, grouped) for kept, blocks in zip(flat, operands, strict=True)]
        widths = remaining + widths - grouped
    return operands


def _rounds_in_place(flat: list[Fixed], rows: np.ndarray, widths: np.ndarray) -> tuple[list[Fixed], np.ndarray]:
    """While every row splits into whole groups, a round needs no cutting and joining, which keeps the program short."""
    while widths.max() > 1:
        size = _group_size(rows, widths)
        if np.any(widths % size):
            break
        flat, widths = _largest_of_groups(flat, size), widths // size
    return flat, widths


def _flattened(blocks: Sequence[Fixed], widths: np.ndarray) -> Fixed:
    """The first `widths` entries of each block's rows, end to end."""
    pairs = zip(blocks, widths.tolist(), strict=True)
    return concatenate([block.slice(0, width).reshape(-1) for block, width in pairs if width])


def _as_blocks(kept: Fixed, widths: np.ndarray, before: Sequence[Fixed], grouped: np.ndarray) -> list[Fixed]:
    """Cuts the kept entries back into rows, each followed by the entries that were in no group."""
    blocks, start = [], 0
    for block, width, first_ungrouped in zip(before, widths.tolist(), grouped.tolist(), strict=True):
        *outer, old_width = block.shape
        stop, parts = start + math.prod(outer) * width, []
        if width:
            parts.append(kept.slice(start, stop).reshape(*outer, width))
        if first_ungrouped < old_width:
            parts.append(block.slice(first_ungrouped))
        blocks.append(concatenate(parts))
        start = stop
    return blocks


def _largest_of_groups(operands: list[Fixed], size: int) -> list[Fixed]:
    """For each run of `size` values, each operand's entry at the largest. The first wins a tie."""
    members = [[operand.slice(place, None, size) for place in range(size)] for operand in operands]
    is_largest = _is_largest(members[0])
    # The result is the first member, plus its difference to the largest. Read as integers, any degrees can be stacked.
    differences = [(member - group[0]).relabelled(0) for group in members for member in group[1:]]
    changes = iter(together(Fixed.__mul__, is_largest * len(members), differences))
    return [sum((next(changes).relabelled(first.degree) for _ in others), first) for first, *others in members]


def _is_largest(values: list[Fixed]) -> list[Fixed]:
    """For each of the values but the first: 1 where it is above all before it, and not below any after it."""
    pairs = list(itertools.combinations(range(len(values)), 2))
    rises = together(Fixed.__lt__, [values[i] for i, _ in pairs], [values[j] for _, j in pairs])
    rises_to = dict(zip(pairs, rises, strict=True))

    def beats(place: int, other: int) -> Fixed:
        return rises_to[other, place] if other < place else 1 - rises_to[place, other]

    wins = [[beats(place, other) for other in range(len(values)) if other != place] for place in range(1, len(values))]
    first_wins, *later_wins = map(list, zip(*wins, strict=True))
    all_won = first_wins
    for factors in later_wins:
        all_won = together(Fixed.__mul__, all_won, factors)
    return all_won


def _group_size(rows: np.ndarray, widths: np.ndarray) -> int:
    """Comparing all pairs of a larger group takes fewer rounds but more bytes, which pays only for few entries."""
    entries, width = int(rows @ widths), int(widths.max())

    def weight_per_halving(size: int) -> float:
        comparisons = (price("compare") + price("convert_bit")).stacked(math.comb(size, 2))
        group: Cost = comparisons + price("multiply").stacked(size - 1).repeated(size - 1)
        rounds = math.ceil(math.log(width, size) - 1e-9)
        return Cost(group.bytes * entries / (size - 1) / 2, group.messages * rounds / math.log2(width)).weight

    return min(range(2, min(width, _LARGEST_GROUP) + 1), key=weight_per_halving)
