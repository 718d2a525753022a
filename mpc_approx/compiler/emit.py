"""Turns a graph back into JAX operations, with runs of equal layers rolled into loops.

SPU takes about 2 ms to compile an operation, and parses the whole program again at each run. A loop has one layer's
text. Each layer's weights wait in a queue among the loop's variables, so they are neither stacked nor copied.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from mpc_approx.compiler.graph import Graph, Node, hashable, in_order

_MIN_REPEATS = 3


@dataclass(frozen=True)
class Loop:
    """Equal runs of nodes. Each row of `feeds` has, for each run, the node that one of its operands reads."""

    runs: list[list[Node]]
    feeds: list[tuple[Node, ...]]


def emit(graph: Graph, arrays: Sequence[Any]) -> list[Any]:
    """Evaluates the graph on arrays that may still be in half precision."""
    values = {
        node: x if getattr(x, "dtype", None) == node.dtype else jnp.asarray(x, node.dtype)
        for node, x in zip(graph.inputs, arrays, strict=True)
    }

    def compute(nodes: Sequence[Node], kept: Sequence[Node] = ()) -> list[Any]:
        results = Graph(graph.builder, tuple(values), (*nodes, *kept)).evaluate(list(values.values()))
        values.update(zip((*nodes, *kept), results, strict=True))
        return results[: len(nodes)]

    for loop in find_loops(graph):
        inside = set(itertools.chain(*loop.runs))
        needed = list(dict.fromkeys(x for feed in loop.feeds for x in feed if x not in inside))
        earlier = in_order(needed, skip=lambda node: node.is_constant or node in values)
        compute(needed, earlier)
        values.update(_run_loop(graph, loop, values))
    return compute(graph.outputs)


def find_loops(graph: Graph) -> list[Loop]:
    deepest_first = sorted(graph.outputs, key=lambda node: -node.depth)
    # What comes before any real work, such as masks, is left out. The first layer then looks like the others.
    body: dict[Node, None] = {}
    for node in in_order(deepest_first, skip=lambda node: node.is_constant):
        if (
            node.op == "dot_general"
            or (node.kernel and node.kernel.mixed_axes != 0)
            or any(x in body for x in node.inputs)
        ):
            body[node] = None
    order = list(body)
    kinds: dict[Any, int] = {}
    signatures = [
        (node.primitive, hashable(node.params), node.result, node.aval, node.is_secret, *(x.aval for x in node.inputs))
        for node in order
    ]
    return _split(order, np.array([kinds.setdefault(signature, len(kinds)) for signature in signatures]))


def _split(order: list[Node], kinds: np.ndarray) -> list[Loop]:
    """The loop that saves the most kernels, and those before and after it."""
    is_kernel = np.array([node.kernel is not None for node in order], bool)
    places = [np.flatnonzero(kinds == kind) for kind in set(kinds[is_kernel].tolist())]
    periods = {int(gap) for each in places for step in range(1, 5) for gap in each[step:] - each[:-step]}
    candidates = []
    for period in periods:
        edges = np.flatnonzero(np.diff(np.concatenate([[0], kinds[period:] == kinds[:-period], [0]]))).reshape(-1, 2)
        for start, stop in edges[edges[:, 1] - edges[:, 0] >= (_MIN_REPEATS - 1) * period].tolist():
            for first in start, start + period:  # The first layer often reads its input in a way of its own.
                repeats = (stop - first) // period + 1
                candidates.append((-is_kernel[first : first + period].sum() * (repeats - 1), period, first, repeats))
    for loss, period, first, repeats in sorted(candidates):
        end = first + period * repeats
        loop = loss and repeats >= _MIN_REPEATS and _as_loop([order[i : i + period] for i in range(first, end, period)])
        if loop:
            return [*_split(order[:first], kinds[:first]), loop, *_split(order[end:], kinds[end:])]
    return []


def _as_loop(runs: list[list[Node]]) -> Loop | None:
    """A loop, if each operand lies at one place of its own run, at one place of the run before, or outside them all."""
    place = {node: (i, j) for i, run in enumerate(runs) for j, node in enumerate(run)}
    feeds = dict.fromkeys(
        feed for column in zip(*runs, strict=True) for feed in zip(*(node.inputs for node in column), strict=True)
    )
    outer = []
    for feed in feeds:
        found, column = [place.get(x) for x in feed], place.get(feed[-1], (0, 0))[1]
        if found == [(i, column) for i in range(len(runs))]:
            continue
        if any(found) and found != [None, *((i, column) for i in range(len(runs) - 1))]:
            return None
        outer.append(feed)
    # The body is written from the last run, so its operands must tell the feeds apart.
    return Loop(runs, outer) if len({feed[-1] for feed in outer}) == len(outer) else None


def _run_loop(graph: Graph, loop: Loop, values: dict[Node, Any]) -> dict[Node, Any]:
    inside, last = set(itertools.chain(*loop.runs)), loop.runs[-1]
    carried = [feed for feed in loop.feeds if feed[-1] in inside]
    queued = [feed for feed in loop.feeds if feed[-1] not in inside and len(set(feed)) > 1]
    fixed = [feed[-1] for feed in loop.feeds if len(set(feed)) == 1 and not feed[-1].is_constant]
    # For each result that is read after the loop, the nodes from the first run that needs it onwards.
    columns = [
        list(itertools.dropwhile(lambda node: inside.issuperset(graph.users[node]), column))
        for column in zip(*loop.runs, strict=True)
    ]
    kept = [column for column in columns if column]
    handed_on = [last[loop.runs[-2].index(feed[-1])] for feed in carried]
    body = Graph(
        graph.builder,
        (*(feed[-1] for feed in (*carried, *queued)), *fixed),
        (*handed_on, *(column[-1] for column in kept)),
    )

    def step(state: Any, _: None) -> Any:
        carry, queues, history = state
        results = body.evaluate([*carry, *(queue[0] for queue in queues), *(values[x] for x in fixed)])
        history = [[*older[1:], newest] for older, newest in zip(history, results[len(carry) :], strict=True)]
        return (results[: len(carry)], [[*queue[1:], queue[0]] for queue in queues], history), None

    def placeholder(node: Node) -> Any:
        """Anything will do, but SPU charges for turning public zeros into a secret."""
        secrets = (
            values[x] for x, *_ in carried if x.is_secret and node.is_secret and x.dtype == node.dtype and x.size
        )
        return jnp.broadcast_to(next(secrets, np.zeros(1, node.dtype)).ravel()[0], node.shape)

    blank = [[placeholder(column[0])] * len(column) for column in kept]
    start = [values[feed[0]] for feed in carried], [[values[x] for x in feed] for feed in queued], blank
    (_, _, history), _ = lax.scan(step, start, None, length=len(loop.runs))
    return dict(zip(itertools.chain(*kept), itertools.chain(*history), strict=True))
