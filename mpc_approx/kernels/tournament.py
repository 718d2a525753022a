"""Maxima by knockout, in which all matches of a round share their messages."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpc_approx.circuit.cost import Cost, price
from mpc_approx.circuit.fixed import Fixed, concatenate
from mpc_approx.circuit.together import together


def maxima(blocks: Sequence[Fixed]) -> list[Fixed]:
    """The maximum along the last axis of each block, with that axis kept."""
    if not blocks[0].arithmetic.oblivious:
        return [block.map(lambda a: a.max(-1, keepdims=True)) for block in blocks]
    return _knockout([list(blocks)])[0]


def first_maximum(x: Fixed) -> Fixed:
    """The index of the first maximum along the last axis."""
    indices = x.constant(np.arange(x.shape[-1])).broadcast_to(x.shape)
    return _knockout([[x], [indices]])[1][0].reshape(*x.shape[:-1])


def _knockout(teams: list[list[Fixed]]) -> list[list[Fixed]]:
    """Plays neighbours against each other. `teams[0]` decides, and the other teams follow its winners."""
    rows = np.array([math.prod(block.shape[:-1]) for block in teams[0]])
    while (widths := np.array([block.shape[-1] for block in teams[0]])).max() > 1:
        size = _match_size(rows @ widths, widths.max())
        playing = widths // size * size
        lines = [
            concatenate([block.slice(0, n).reshape(-1) for block, n in zip(team, playing.tolist(), strict=True) if n])
            for team in teams
        ]
        lines, left = _play(lines, size), playing // size
        # While no entry sits a round out, the winners are already in line for the next.
        while (
            np.all(playing == widths)
            and left.max() > 1
            and not np.any(left % (size := _match_size(rows @ left, left.max())))
        ):
            lines, left = _play(lines, size), left // size
        ends = list(itertools.pairwise([0, *np.cumsum(rows * left).tolist()]))
        teams = [
            [_advance(block, n, line, *span) for block, n, span in zip(team, playing.tolist(), ends, strict=True)]
            for team, line in zip(teams, lines, strict=True)
        ]
    return teams


def _advance(block: Fixed, played: int, winners: Fixed, start: int, stop: int) -> Fixed:
    """A block's winners, then its entries that had no match."""
    won = [winners.slice(start, stop).reshape(*block.shape[:-1], -1)] if played else []
    return concatenate(won + ([block.slice(played)] if played < block.shape[-1] else []))


def _play(lines: list[Fixed], size: int) -> list[Fixed]:
    """The winner of each run of `size` entries. The earliest wins a tie."""
    seats = [[line.slice(i, None, size) for i in range(size)] for line in lines]
    pairs = list(itertools.combinations(range(size), 2))
    later_wins = together(lambda a, b: a < b, *([seats[0][pair[side]] for pair in pairs] for side in (0, 1)))
    outcomes = [
        [bit if seat == j else 1 - bit for (i, j), bit in zip(pairs, later_wins, strict=True) if seat in (i, j)]
        for seat in range(1, size)
    ]
    won, *others = zip(*outcomes, strict=True)
    for factors in others:
        won = tuple(together(lambda a, b: a * b, won, factors))
    leads = [(entry - team[0]).relabelled(0) for team in seats for entry in team[1:]]
    gains = iter(together(lambda bit, lead: bit * lead, won * len(seats), leads))
    return [sum((next(gains).relabelled(team[0].degree) for _ in won), team[0]) for team in seats]


def _match_size(entries: Any, width: Any) -> int:
    """All-against-all matches take fewer rounds but more comparisons, which pays only for few entries."""

    def weight_per_halving(size: int) -> float:
        comparisons = (price("compare") + price("convert_bit")).stacked(math.comb(size, 2))
        match: Cost = comparisons + price("multiply").stacked(size - 1).repeated(size - 1)
        rounds = math.ceil(math.log(width, size) - 1e-9)
        return Cost(match.bytes * entries / (size - 1) / 2, match.messages * rounds / math.log2(width)).weight

    return min(range(2, min(width, 4) + 1), key=weight_per_halving)
