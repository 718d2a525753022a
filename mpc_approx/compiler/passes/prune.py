"""Computes only the part of each array that is used. Taking the last token's logits prunes most of the last layer."""

from __future__ import annotations

import dataclasses
import itertools
import math

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.kernels.lookup import Embed

Box = tuple[tuple[int, int], ...]
# For each axis of an operand, the axis of the result that it runs along, or None if all of it is needed.
Links = list[int | None]


def prune(graph: Graph) -> Graph:
    wanted: dict[Node, Box] = {node: _whole(node) for node in graph.outputs}
    plans: dict[Node, tuple[Box, list[Box]]] = {}
    for node in reversed(graph.nodes):
        plans[node] = _plan(node, wanted[node])
        for x, box in zip(node.inputs, plans[node][1], strict=True):
            pairs = zip(wanted.get(x, box), box, strict=True)
            wanted[x] = tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in pairs)

    builder, new = graph.builder, dict[Node, Node]()
    for node in graph.nodes:
        builder.like = node
        box, needs = plans[node]
        operands = [_cut(builder, new[x], plans[x][0], need) for x, need in zip(node.inputs, needs, strict=True)]
        new[node] = _rebuild(builder, node, operands, tuple(stop - start for start, stop in box))
    return dataclasses.replace(graph, outputs=tuple(new[node] for node in graph.outputs))


def _whole(node: Node) -> Box:
    return tuple((0, size) for size in node.shape)


def _cut(builder: Builder, x: Node, held: Box, need: Box) -> Node:
    offsets = [start for start, _ in held]
    return builder.slice(
        x, *([ends[side] - offset for ends, offset in zip(need, offsets, strict=True)] for side in (0, 1))
    )


def _is_plain_slice(node: Node) -> bool:
    return node.op == "slice" and set(node.params["strides"] or ()) <= {1}


def _plan(node: Node, wanted: Box) -> tuple[Box, list[Box]]:
    """The part of the node to compute, and the part of each operand which that takes."""
    if _is_plain_slice(node):
        starts = node.params["start_indices"]
        return wanted, [tuple((a + start, b + start) for (a, b), start in zip(wanted, starts, strict=True))]
    # Weights stay whole, so that programs for different shapes share them.
    links = None if node.is_weight or not node.size else _links(node)
    if links is None:
        return _whole(node), [_whole(x) for x in node.inputs]
    free = range(len(node.shape)) if node.op == "broadcast_in_dim" else set(itertools.chain(*links))
    box = tuple(wanted[axis] if axis in free else whole for axis, whole in enumerate(_whole(node)))
    return box, [
        tuple(whole if link is None else box[link] for link, whole in zip(each, _whole(x), strict=True))
        for x, each in zip(node.inputs, links, strict=True)
    ]


def _links(node: Node) -> list[Links] | None:
    def matching(x: Node, count: int) -> Links:
        return [i if i < count and size == node.shape[i] else None for i, size in enumerate(x.shape)]

    def numbered(x: Node, skipped: tuple[int, ...], first: int = 0) -> Links:
        places = itertools.count(first)
        return [None if axis in skipped else next(places) for axis in range(len(x.shape))]

    op, params = node.op, node.params
    if op in clear.ELEMENTWISE or op == "broadcast_in_dim":
        return [matching(x, len(node.shape)) for x in node.inputs]
    if op == "concatenate":
        return [[None if i == params["dimension"] else i for i in range(len(node.shape))] for _ in node.inputs]
    if op == "transpose":
        return [[params["permutation"].index(axis) for axis in range(len(node.shape))]]
    if op == "reshape":  # An axis survives if it has the same length and as many elements before it.
        before, after = ([(math.prod(x.shape[:i]), n) for i, n in enumerate(x.shape)] for x in (node.inputs[0], node))
        return [[after.index(axis) if axis in after and axis[1] > 1 else None for axis in before]]
    if op in ("reduce_sum", "reduce_max", "reduce_min"):
        return [numbered(node.inputs[0], params["axes"])]
    if op == "dot_general":
        links, first = [], len(params["dimension_numbers"][1][0])
        for x, summed, stacked in zip(node.inputs, *params["dimension_numbers"], strict=True):
            each = numbered(x, (*summed, *stacked), first)
            links.append([stacked.index(axis) if axis in stacked else link for axis, link in enumerate(each)])
            first += len(x.shape) - len(summed) - len(stacked)
        return links
    if isinstance(node.kernel, Embed):
        return [[None, None], matching(node.inputs[1], len(node.shape))]
    if node.kernel and node.kernel.mixed_axes is not None:
        return [matching(x, len(x.shape) - node.kernel.mixed_axes) for x in node.inputs]
    return None


def _rebuild(builder: Builder, node: Node, operands: list[Node], shape: tuple[int, ...]) -> Node:
    if _is_plain_slice(node):
        return operands[0]
    if shape == node.shape:
        return builder.with_inputs(node, operands)
    if node.op in ("reshape", "broadcast_in_dim"):
        return (builder.reshape if node.op == "reshape" else builder.broadcast)(operands[0], shape)
    return builder.bind(node.primitive, *operands, result=node.result, **node.params)
