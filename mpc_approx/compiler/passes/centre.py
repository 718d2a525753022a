"""Lets the weights' owner take the mean out of a residual stream, so that each LayerNorm on it runs as an RMSNorm.

Taking out a row's mean is linear. If every layer that writes to the stream has weights whose rows sum to zero, the
stream's rows do too. What enters otherwise, such as a tied embedding, is centred once on SPU.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from jax import lax

from mpc_approx.compiler.graph import Builder, Graph, Node, in_order
from mpc_approx.compiler.passes.fold_weights import is_tied
from mpc_approx.compiler.patterns import either, kernel, op, var
from mpc_approx.kernels.normalization import Normalize
from mpc_approx.kernels.products import Scale

# 1/width has few digits on SPU, so a second pass takes out what the first leaves. Each costs what one norm saves.
_PASSES = 2

_LAYER_NORM = kernel(Normalize, role="activation").where(lambda node: node.kernel.centre)
_DENSE = op("dot_general", var(dtype="float", role="activation"), var(dtype="float", role="weight")).where(
    lambda node: not node.params["dimension_numbers"][1][0] and _free_axes(node)
)
# These keep rows whole, and commute with taking out their means.
_LINEAR = either(op({"add", "sub"}), op({"reshape", "slice"})).where(
    lambda node: node.shape and all(x.shape[-1:] == node.shape[-1:] for x in node.inputs)
)


class _Stream(NamedTuple):
    layers: set[Node]
    # The sums of the layers' results.
    steps: set[Node]
    # All else that those sums read.
    entering: set[Node]


def centre_residual_streams(graph: Graph) -> Graph:
    stream = _Stream(set(), set(), set())
    free = _free_to_shift(graph)
    for norm in reversed(graph.nodes):
        if _LAYER_NORM.match(norm) and norm.inputs[0] not in stream.steps:
            found = _stream_into(graph, norm.inputs[0], free)
            if _pays(graph, found):
                for known, more in zip(stream, found, strict=True):
                    known |= more

    def visit(builder: Builder, node: Node, original: Node) -> Node | None:
        if original in stream.layers:
            x, matrix = node.inputs
            return builder.with_inputs(node, [x, _centred(builder, matrix, _free_axes(node)[-1])])
        is_norm = _LAYER_NORM.match(original) and any(original.inputs[0] in part for part in stream)
        if not is_norm and original not in stream.steps:
            return None
        if is_norm:
            builder.like = dataclasses.replace(original, part_of=original.kind)
        operands = [
            x if was in stream.layers or was in stream.steps else _centred(builder, x, len(x.shape) - 1)
            for x, was in zip(node.inputs, original.inputs, strict=True)
        ]
        if is_norm:
            return builder.kernel(dataclasses.replace(node.kernel, centre=False), *operands)
        return builder.with_inputs(node, operands)

    return graph.rewritten_knowing(visit) if stream.layers else graph


def _free_to_shift(graph: Graph) -> set[Node]:
    """The nodes that only LayerNorms read in the end, so that adding a number to a row changes nothing."""
    free: set[Node] = set()
    for node in reversed(graph.nodes):
        if all(
            user and (_LAYER_NORM.match(user) or (user in free and _LINEAR.match(user))) for user in graph.users[node]
        ):
            free.add(node)
    return free


def _stream_into(graph: Graph, end: Node, free: set[Node]) -> _Stream:
    def is_step(node: Node) -> bool:
        return node in free and not node.is_weight and bool(_LINEAR.match(node))

    sums = in_order([end], skip=lambda node: not is_step(node))
    terms = {end, *(x for node in sums for x in node.inputs)}
    layers = {x for x in terms if x in free and _DENSE.match(x) and not is_tied(graph, x.inputs[1])}
    steps: set[Node] = set()
    for node in sums:
        if any(x in layers or x in steps for x in node.inputs):
            steps.add(node)
    return _Stream(layers, steps, {x for node in steps for x in node.inputs} - layers - steps)


def _pays(graph: Graph, stream: _Stream) -> bool:
    if any(node.is_weight and not _is_known(node) for node in stream.entering):
        return False
    norms = {user for part in stream for node in part for user in graph.users[node] if user and _LAYER_NORM.match(user)}
    return len(norms) > _PASSES * sum(not _is_known(node) for node in stream.entering)


def _is_known(node: Node) -> bool:
    """A constant or a bias. Other weights may be cut to the input's length, which their shares must not depend on."""
    return node.is_constant or (node.is_weight and node.size == node.shape[-1])


def _free_axes(dense: Node) -> list[int]:
    """The matrix's axes that are not summed. The last of them is the result's last."""
    summed = dense.params["dimension_numbers"][0][1]
    return [axis for axis in range(len(dense.inputs[1].shape)) if axis not in summed]


def _centred(builder: Builder, x: Node, axis: int) -> Node:
    width = x.shape[axis]

    def total(values: Node) -> Node:
        summed = builder.bind(lax.reduce_sum_p, values, axes=(axis,))
        return builder.reshape(summed, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))

    if _is_known(x):  # A subtraction at the end would be left to SPU, with the bias and its mean shared apart.
        return builder.times(builder.bind(lax.sub_p, builder.times(x, width), total(x)), 1 / width)
    if x.is_weight:
        return builder.bind(lax.sub_p, x, builder.times(total(x), 1 / width))
    for _ in range(_PASSES):
        x = builder.bind(lax.sub_p, x, builder.kernel(Scale(1 / width), total(x)))
    return x
