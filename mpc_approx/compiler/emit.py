"""Turns a graph back into JAX operations, with runs of equal layers rolled into loops.

SPU takes about 2 ms to compile an operation, and parses the whole program again at each run. A loop has one layer's
text. Each layer's weights wait in a queue among the loop's variables, so they are neither stacked nor copied.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpc_approx.compiler.graph import Graph, Node, in_order
from mpc_approx.compiler.repeats import Loop, find_loops


def emit(graph: Graph, arrays: Sequence[Any]) -> list[Array]:
    """Evaluates the graph on arrays that may still be in half precision."""
    values = {
        node: x if getattr(x, "dtype", None) == node.dtype else jnp.asarray(x, node.dtype)
        for node, x in zip(graph.inputs, arrays, strict=True)
    }

    def compute(nodes: Sequence[Node]) -> list[Array]:
        return Graph(graph.builder, tuple(values), tuple(nodes)).evaluate(list(values.values()))

    for loop in find_loops(graph):
        operands = list(dict.fromkeys(x for feed in loop.feeds for x in feed if x not in loop.nodes))
        # The steps on the way to these are kept too, since what follows the loop may read them.
        on_the_way = in_order(operands, skip=lambda node: node.is_constant or node in values)
        before = [*operands, *on_the_way]
        values.update(zip(before, compute(before), strict=True))
        values.update(_run_loop(graph, loop, values))
    return compute(graph.outputs)


class _State(NamedTuple):
    """The variables of a loop.

    Attributes:
      carries: what each iteration hands to the next.
      queues: for each operand that differs between iterations, such as a weight, its values. The next is in front.
      histories: for each result that is read after the loop, its latest values. The newest is at the back.
    """

    carries: list[Array]
    queues: list[list[Array]]
    histories: list[list[Array]]


def _run_loop(graph: Graph, loop: Loop, values: dict[Node, Array]) -> dict[Node, Array]:
    """Runs the iterations as one `scan`, and returns the values of their nodes that are read after it."""
    carried = [feed for feed in loop.feeds if feed[-1] in loop.nodes]
    queued = [feed for feed in loop.feeds if feed[-1] not in loop.nodes and len(set(feed)) > 1]
    invariant = [feed[-1] for feed in loop.feeds if len(set(feed)) == 1 and not feed[-1].is_constant]
    read_later = _read_later(graph, loop)

    # The last iteration stands for them all. What it reads from the one before it, it hands on from the same place.
    *_, next_to_last, last = loop.iterations
    handed_on = [last[next_to_last.index(feed[-1])] for feed in carried]
    body = Graph(
        graph.builder,
        inputs=(*(feed[-1] for feed in carried), *(feed[-1] for feed in queued), *invariant),
        outputs=(*handed_on, *(nodes[-1] for nodes in read_later)),
    )

    def iterate(state: _State, _: None) -> tuple[_State, None]:
        fronts = [queue[0] for queue in state.queues]
        results = body.evaluate([*state.carries, *fronts, *(values[x] for x in invariant)])
        carries, newest = results[: len(carried)], results[len(carried) :]
        queues = [[*queue[1:], queue[0]] for queue in state.queues]
        histories = [[*history[1:], value] for history, value in zip(state.histories, newest, strict=True)]
        return _State(carries, queues, histories), None

    first_carries = {feed[0]: values[feed[0]] for feed in carried}
    start = _State(
        carries=[values[feed[0]] for feed in carried],
        queues=[[values[x] for x in feed] for feed in queued],
        histories=[[_placeholder(nodes[0], first_carries)] * len(nodes) for nodes in read_later],
    )
    end, _ = lax.scan(iterate, start, None, length=len(loop.iterations))
    return dict(zip(itertools.chain(*read_later), itertools.chain(*end.histories), strict=True))


def _read_later(graph: Graph, loop: Loop) -> list[list[Node]]:
    """For each step of the body that is read after the loop, its nodes from the first iteration that is so read."""

    def is_read_only_inside(node: Node) -> bool:
        return loop.nodes.issuperset(graph.users[node])

    steps = zip(*loop.iterations, strict=True)
    return [nodes for step in steps if (nodes := list(itertools.dropwhile(is_read_only_inside, step)))]


def _placeholder(node: Node, at_hand: dict[Node, Array]) -> Array:
    """Fills a history before the loop. Any value will do, but SPU charges for turning public zeros into a secret."""
    secrets = (value for x, value in at_hand.items() if x.is_secret and x.dtype == node.dtype and x.size)
    zeros = np.zeros(1, node.dtype)
    source = next(secrets, zeros) if node.is_secret else zeros
    return jnp.broadcast_to(source.ravel()[0], node.shape)
