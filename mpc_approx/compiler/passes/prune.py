"""Computes only the part of each array that is used. Taking the last token's logits prunes most of the last layer.

A backward pass finds the box of each node that its readers need, and a forward pass rebuilds each node on that box.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from mpc_approx.circuit.primitive import Kernel
from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.patterns import Pattern, kernel, op
from mpc_approx.kernels.lookup import Embed

# A range of places on each axis.
Box = tuple[range, ...]
# For each axis of an operand, the axis of the result that it runs along, or None if all of it is needed.
Links = list[int | None]

_PLAIN_SLICE = op("slice").where(lambda node: set(node.params["strides"] or ()) <= {1})


class _Plan(NamedTuple):
    computed: Box
    # The part of each operand which that takes.
    needs: list[Box]


def prune(graph: Graph) -> Graph:
    wanted: dict[Node, Box] = {node: _whole(node) for node in graph.outputs}
    plans: dict[Node, _Plan] = {}
    for node in reversed(graph.nodes):
        plans[node] = _plan(node, wanted[node])
        for x, need in zip(node.inputs, plans[node].needs, strict=True):
            wanted[x] = _enclosing(wanted.get(x, need), need)

    builder = graph.builder
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        builder.like = node
        needs = zip(node.inputs, plans[node].needs, strict=True)
        operands = [_cut(builder, new[x], plans[x].computed, need) for x, need in needs]
        new[node] = _rebuild(builder, node, operands, tuple(map(len, plans[node].computed)))
    return dataclasses.replace(graph, outputs=tuple(new[node] for node in graph.outputs))


def _whole(node: Node) -> Box:
    return tuple(map(range, node.shape))


def _enclosing(first: Box, second: Box) -> Box:
    return tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def _cut(builder: Builder, x: Node, computed: Box, need: Box) -> Node:
    """The box `need` of an array, of which x holds the box `computed`."""
    starts = [part.start - held.start for part, held in zip(need, computed, strict=True)]
    return builder.slice(x, starts, [start + len(part) for start, part in zip(starts, need, strict=True)])


def _plan(node: Node, wanted: Box) -> _Plan:
    if _PLAIN_SLICE.match(node):
        offsets = zip(wanted, node.params["start_indices"], strict=True)
        return _Plan(wanted, [tuple(range(part.start + offset, part.stop + offset) for part, offset in offsets)])
    # Weights stay whole, so that programs for different shapes share them.
    links = None if node.is_weight or not node.size else _links(node)
    if links is None:
        return _Plan(_whole(node), [_whole(x) for x in node.inputs])
    # An axis can be cut if an operand runs along it, or if it only repeats.
    can_cut = range(len(node.shape)) if node.op == "broadcast_in_dim" else set(itertools.chain(*links))
    computed = tuple(wanted[axis] if axis in can_cut else whole for axis, whole in enumerate(_whole(node)))
    needs = [
        tuple(whole if link is None else computed[link] for link, whole in zip(each, _whole(x), strict=True))
        for x, each in zip(node.inputs, links, strict=True)
    ]
    return _Plan(computed, needs)


def _rebuild(builder: Builder, node: Node, operands: list[Node], shape: tuple[int, ...]) -> Node:
    if _PLAIN_SLICE.match(node):
        return operands[0]
    if shape == node.shape:
        return builder.with_inputs(node, operands)
    if node.op == "reshape":
        return builder.reshape(operands[0], shape)
    if node.op == "broadcast_in_dim":
        return builder.broadcast(operands[0], shape)
    return builder.bind(node.primitive, *operands, result=node.result, **node.params)


def _links(node: Node) -> list[Links] | None:
    """The links of each operand, or None for an operation that we do not cut."""
    return next((links(node) for pattern, links in _LINKS if pattern.match(node)), None)


def _in_place(x: Node, result: Node, axes: int) -> Links:
    """The first axes run along the result's, except those of length 1 that broadcast."""
    return [axis if axis < axes and size == result.shape[axis] else None for axis, size in enumerate(x.shape)]


def _in_turn(x: Node, skipped: tuple[int, ...], first: int = 0) -> Links:
    """The axes that are not skipped run along the result's, from `first` on."""
    places = itertools.count(first)
    return [None if axis in skipped else next(places) for axis in range(len(x.shape))]


def _elementwise(node: Node) -> list[Links]:
    return [_in_place(x, node, len(node.shape)) for x in node.inputs]


def _concatenate(node: Node) -> list[Links]:
    return [[None if axis == node.params["dimension"] else axis for axis in range(len(x.shape))] for x in node.inputs]


def _transpose(node: Node) -> list[Links]:
    return [[node.params["permutation"].index(axis) for axis in range(len(node.shape))]]


def _reshape(node: Node) -> list[Links]:
    (x,) = node.inputs
    return [[same_axis(x.shape, axis, node.shape) if size > 1 else None for axis, size in enumerate(x.shape)]]


def same_axis(shape: tuple[int, ...], axis: int, new_shape: tuple[int, ...]) -> int | None:
    """Where a reshape puts an axis, if it survives: with the same length, and as many elements before it."""
    place = math.prod(shape[:axis]), shape[axis]
    return next((i for i, size in enumerate(new_shape) if (math.prod(new_shape[:i]), size) == place), None)


def _reduction(node: Node) -> list[Links]:
    return [_in_turn(node.inputs[0], node.params["axes"])]


def _matrix_product(node: Node) -> list[Links]:
    """The result has the stacked axes, then the other axes of the first operand, then those of the second."""
    links, first = [], len(node.params["dimension_numbers"][1][0])
    for x, summed, stacked in zip(node.inputs, *node.params["dimension_numbers"], strict=True):
        free = _in_turn(x, (*summed, *stacked), first)
        links.append([stacked.index(axis) if axis in stacked else link for axis, link in enumerate(free)])
        first += len(x.shape) - len(summed) - len(stacked)
    return links


def _embedding(node: Node) -> list[Links]:
    return [[None, None], _in_place(node.inputs[1], node, len(node.shape))]


def _rowwise_kernel(node: Node) -> list[Links]:
    return [_in_place(x, node, len(x.shape) - node.kernel.mixed_axes) for x in node.inputs]


_LINKS: list[tuple[Pattern, Callable[[Node], list[Links]]]] = [
    (op({*clear.ELEMENTWISE, "broadcast_in_dim"}), _elementwise),
    (op("concatenate"), _concatenate),
    (op("transpose"), _transpose),
    (op("reshape"), _reshape),
    (op({"reduce_sum", "reduce_max", "reduce_min"}), _reduction),
    (op("dot_general"), _matrix_product),
    (kernel(Embed), _embedding),
    (kernel(Kernel).where(lambda node: node.kernel.mixed_axes is not None), _rowwise_kernel),
]
