"""Finds the layers that a graph repeats, so that they can be emitted as loops.

The graph's nodes are put in a line, and each is given a number that is equal for nodes that do the same operation on
the same shapes. Repeated layers then show as a stretch of numbers with a period.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpc_approx.compiler.graph import Graph, Node, hashable, in_order

_MIN_ITERATIONS = 3
# A period is sought among the gaps between equal kernels. One layer may hold a kernel up to this many times.
_MAX_USES_IN_A_LAYER = 4

# One operand of one step of a loop's body: the node that it is in each iteration.
Feed = tuple[Node, ...]


@dataclass(frozen=True)
class Loop:
    """Equal runs of nodes.

    Attributes:
      iterations: the nodes of each run, in the same order.
      feeds: the operands that come from outside their own iteration.
    """

    iterations: list[list[Node]]
    feeds: list[Feed]

    @functools.cached_property
    def nodes(self) -> set[Node]:
        return set(itertools.chain(*self.iterations))


class _Stretch(NamedTuple):
    """A part of the line that repeats."""

    start: int
    period: int
    iterations: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.iterations


class _Place(NamedTuple):
    iteration: int
    step: int


def find_loops(graph: Graph) -> list[Loop]:
    """The graph's loops, in the order in which they run."""
    line = _line_of_work(graph)
    numbers: dict[Hashable, int] = {}
    return _loops_in(line, np.array([numbers.setdefault(_signature(node), len(numbers)) for node in line]))


def _line_of_work(graph: Graph) -> list[Node]:
    """The nodes in order, less what precedes any real work, such as masks. The first layer then looks like the rest."""
    deepest_first = sorted(graph.outputs, key=lambda node: -node.depth)
    line: dict[Node, None] = {}
    for node in in_order(deepest_first, skip=lambda node: node.is_constant):
        is_work = node.op == "dot_general" or (node.kernel and node.kernel.mixed_axes != 0)
        if is_work or any(x in line for x in node.inputs):
            line[node] = None
    return list(line)


def _signature(node: Node) -> Hashable:
    # SPU's compiler never ends on a loop that passes public and secret values through one variable in turn.
    operands = tuple((x.aval, x.is_secret) for x in node.inputs)
    return node.primitive, hashable(node.params), node.result, node.aval, node.is_secret, operands


def _loops_in(line: list[Node], numbers: np.ndarray) -> list[Loop]:
    """The loop that saves the text of the most kernels, and the loops before and after it."""
    is_kernel = np.array([node.kernel is not None for node in line], bool)

    def kernels_saved(stretch: _Stretch) -> int:
        in_one_iteration = np.count_nonzero(is_kernel[stretch.start : stretch.start + stretch.period])
        return in_one_iteration * (stretch.iterations - 1)

    stretches = (each for period in _periods(numbers, is_kernel) for each in _stretches(numbers, period))
    for stretch in sorted(filter(kernels_saved, stretches), key=lambda s: (-kernels_saved(s), s.period, s.start)):
        start, stop, period = stretch.start, stretch.stop, stretch.period
        if loop := _as_loop([line[first : first + period] for first in range(start, stop, period)]):
            return [*_loops_in(line[:start], numbers[:start]), loop, *_loops_in(line[stop:], numbers[stop:])]
    return []


def _periods(numbers: np.ndarray, is_kernel: np.ndarray) -> set[int]:
    periods: set[int] = set()
    for number in np.unique(numbers[is_kernel]):
        places = np.flatnonzero(numbers == number)
        for uses in range(1, _MAX_USES_IN_A_LAYER + 1):
            periods.update((places[uses:] - places[:-uses]).tolist())
    return periods


def _stretches(numbers: np.ndarray, period: int) -> Iterator[_Stretch]:
    """The stretches with this period that are long enough for a loop."""
    recurs = numbers[:-period] == numbers[period:]
    # Where each run of nodes that recur one period later starts and stops. Its last recurrence adds one more period.
    edges = np.flatnonzero(np.diff(recurs, prepend=False, append=False))
    starts, stops = edges[::2], edges[1::2] + period
    is_long = stops - starts >= _MIN_ITERATIONS * period
    for start, stop in zip(starts[is_long].tolist(), stops[is_long].tolist(), strict=True):
        iterations = (stop - start) // period
        yield _Stretch(start, period, iterations)
        if iterations > _MIN_ITERATIONS:  # The first layer often reads its input in a way of its own.
            yield _Stretch(start + period, period, iterations - 1)


def _as_loop(iterations: list[list[Node]]) -> Loop | None:
    """A loop, if each operand is one step of its own iteration, one step of the one before, or outside them all."""
    places = {node: _Place(i, step) for i, nodes in enumerate(iterations) for step, node in enumerate(nodes)}
    outer_feeds = []
    for feed in _feeds(iterations):
        found = [places.get(x) for x in feed]
        if any(found):
            step = found[-1].step if found[-1] else 0
            in_each_iteration = [_Place(i, step) for i in range(len(iterations))]
            if found == in_each_iteration:
                continue
            if found != [None, *in_each_iteration[:-1]]:
                return None
        outer_feeds.append(feed)
    # The body is written from the last iteration, so its operands must tell the feeds apart.
    are_distinct = len({feed[-1] for feed in outer_feeds}) == len(outer_feeds)
    return Loop(iterations, outer_feeds) if are_distinct else None


def _feeds(iterations: list[list[Node]]) -> list[Feed]:
    steps = zip(*iterations, strict=True)
    return list(dict.fromkeys(feed for step in steps for feed in zip(*(node.inputs for node in step), strict=True)))
