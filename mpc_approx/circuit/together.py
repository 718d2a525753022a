"""SPU runs one step at a time. Independent steps share their messages if they are done on one long array."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from mpc_approx.circuit.fixed import Fixed, concatenate


def together(step: Callable[..., Fixed], *operands: Sequence[Fixed]) -> list[Fixed]:
    """`map(step, *operands)` for an elementwise step, done on one long array so that all share its messages."""
    if len(operands[0]) == 1:
        return [step(*(group[0] for group in operands))]
    shapes = [np.broadcast_shapes(*(part.shape for part in parts)) for parts in zip(*operands, strict=True)]
    joined = [
        concatenate([part.broadcast_to(shape).reshape(-1) for part, shape in zip(group, shapes, strict=True)])
        for group in operands
    ]
    result = step(*joined)
    ends = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
    return [result.slice(*span).reshape(*shape) for span, shape in zip(ends, shapes, strict=True)]


def truncate_together(parts: Sequence[Fixed]) -> list[Fixed]:
    return together(lambda x: x.truncated, parts)


def negative_together(parts: Sequence[Fixed]) -> list[Fixed]:
    """`part < 0` for parts of any degrees. A sign needs no common scale, and raising one could overflow."""
    return together(lambda x: x < 0, [part.relabelled(0) for part in parts])


def sum_of_products(pairs: Sequence[tuple[Fixed, Fixed]]) -> Fixed:
    """Σ a·b in one message, for pairs of one shape whose degrees add up to at most 2."""
    lefts = [a.at_degree(2 - b.degree).relabelled(0) for a, b in pairs]
    products = together(lambda a, b: a * b, lefts, [b.relabelled(0) for _, b in pairs])
    return sum(products[1:], products[0]).relabelled(2)
