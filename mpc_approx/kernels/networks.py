"""A comparator network for the k largest of n, built from Batcher's odd-even merges (1968).

Which wires are compared depends on n and k alone, so it gives nothing away.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple


class Comparator(NamedTuple):
    """Leaves the larger value on the wire `upper`, and the other on `lower`."""

    upper: int
    lower: int
    # Whether the upper wire's value is sure to come from an earlier input, so that a tie needs no look at the indices.
    in_order: bool


@dataclass(frozen=True)
class SelectionNetwork:
    """Input i starts on wire i. The comparators of one layer share no wire."""

    layers: tuple[tuple[Comparator, ...], ...]
    # The wires that end up with the k largest, largest first.
    outputs: tuple[int, ...]


@functools.lru_cache(maxsize=16)
def selection_network(n: int, k: int) -> SelectionNetwork:
    comparators: list[Comparator] = []

    def top(wires: range) -> list[int]:
        if len(wires) == 1:
            return list(wires)
        half = len(wires) // 2
        return merge(top(wires[:half]), top(wires[half:]))[:k]

    def merge(first: list[int], second: list[int]) -> list[int]:
        if not first or not second:
            return first + second
        if len(first) == len(second) == 1:
            comparators.append(Comparator(first[0], second[0], in_order=True))
            return first + second
        evens, odds = merge(first[::2], second[::2]), merge(first[1::2], second[1::2])
        # Interleaved, the two are sorted but for neighbours.
        pairs = list(zip(odds, evens[1:], strict=False))
        comparators.extend(Comparator(*pair, in_order=False) for pair in pairs)
        return [evens[0], *itertools.chain(*pairs), *odds[len(pairs) :], *evens[len(pairs) + 1 :]]

    outputs = top(range(n))
    return SelectionNetwork(_in_layers(_needed(comparators, outputs), n), tuple(outputs))


def _needed(comparators: list[Comparator], outputs: list[int]) -> list[Comparator]:
    """Those that some output depends on."""
    wires, kept = set(outputs), []
    for each in reversed(comparators):
        if each.upper in wires or each.lower in wires:
            wires |= {each.upper, each.lower}
            kept.append(each)
    return kept[::-1]


def _in_layers(comparators: list[Comparator], n: int) -> tuple[tuple[Comparator, ...], ...]:
    """Puts each comparator in the first layer after those that last used its wires."""
    layers: list[list[Comparator]] = []
    free_from = [0] * n
    for each in comparators:
        depth = max(free_from[each.upper], free_from[each.lower])
        if depth == len(layers):
            layers.append([])
        layers[depth].append(each)
        free_from[each.upper] = free_from[each.lower] = depth + 1
    return tuple(map(tuple, layers))
