"""Tells activations when their input is a product, and so lies within a product's range."""

from __future__ import annotations

import dataclasses

from mpc_approx.compiler import host
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.kernels.elementwise import Activation


def bound_activations(graph: Graph) -> Graph:
    return graph.rewritten(_bound)


def _bound(builder: Builder, node: Node) -> Node | None:
    if not isinstance(node.kernel, Activation) or not _is_dense_layer(node.inputs[0]):
        return None
    return builder.kernel(dataclasses.replace(node.kernel, bounded=True), *node.inputs)


def _is_dense_layer(node: Node) -> bool:
    """A product, and any biases. Anything else that is added might be a mask."""
    if node.op == "add":
        return any(_is_dense_layer(x) and _is_bias(bias) for x, bias in (node.inputs, node.inputs[::-1]))
    if node.op in host.MOVES:
        return _is_dense_layer(node.inputs[0])
    return node.op in ("dot_general", "conv_general_dilated")


def _is_bias(node: Node) -> bool:
    if node.op in host.MOVES:
        return _is_bias(node.inputs[0])
    return node.is_weight or (node.op == "input" and len(node.shape) == 1)
