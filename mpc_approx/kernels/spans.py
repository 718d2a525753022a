"""The blocks of an attention matrix that a public mask leaves visible."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from mpc_approx.circuit.fixed import Fixed, concatenate

# Rows `start:stop` are hidden outside the columns `first:last`. No spans at all mean that nothing is.
Span = tuple[int, int, int, int]

# These many steps cover a triangle with 56% and 53% of its square. Each step lengthens compilation.
_FEW_SPANS, _MANY_SPANS = 8, 16


def visible_spans(visible: np.ndarray) -> tuple[Span, ...]:
    """Blocks that cover the entries of the last two axes that are ever visible, if that leaves any out."""
    visible = np.atleast_2d(visible)
    visible = visible.any(tuple(range(visible.ndim - 2)))
    rows, columns = visible.shape
    spans: list[Span] = []
    step = math.ceil(rows / (_MANY_SPANS if rows >= 8 * _MANY_SPANS else _FEW_SPANS))
    for start, stop in itertools.pairwise([*range(0, rows, step), rows]):
        seen = np.flatnonzero(visible[start:stop].any(0))
        first, last = (int(seen[0]), int(seen[-1]) + 1) if len(seen) else (0, 1)
        merges = spans and spans[-1][2:] == (first, last)
        spans.append((spans.pop()[0] if merges else start, stop, first, last))
    return () if spans == [(0, rows, 0, columns)] else tuple(spans)


def visible_count(shape: Sequence[int], spans: Sequence[Span]) -> int:
    """How many entries of an array of this shape the spans cover."""
    if not spans:
        return math.prod(shape)
    return math.prod(shape[:-2]) * sum((stop - start) * (last - first) for start, stop, first, last in spans)


def to_blocks(x: Fixed, spans: Sequence[Span]) -> list[Fixed]:
    return [x.slice(start, stop, axis=-2).slice(first, last) for start, stop, first, last in spans] or [x]


def from_blocks(blocks: Sequence[Fixed], spans: Sequence[Span], width: int) -> Fixed:
    """The whole matrix, with zeros outside the blocks."""
    if not spans:
        return blocks[0]
    return concatenate(
        [block.padded(first, width - last) for block, (*_, first, last) in zip(blocks, spans, strict=True)], -2
    )
