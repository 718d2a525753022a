"""Moves multiplications into the weights, where their owner does them in the clear."""

from __future__ import annotations

import dataclasses

from jax import lax

from mpc_approx.compiler.graph import Builder, Graph, Node, in_order
from mpc_approx.kernels.activation import Activation
from mpc_approx.kernels.normalization import Normalize

# Scaling weights down costs them as many bits as it scales by.
_SMALLEST_GAIN = 1 / 8


def fold_norm_scales(graph: Graph) -> Graph:
    """(normalised·scale + bias) @ W becomes normalised @ (scale·W) + bias @ W."""

    def fold(builder: Builder, node: Node, old: Node) -> Node | None:
        if not _is_dense(old, graph) or not all(user and _is_dense(user, graph) for user in graph.users[old.inputs[0]]):
            return None
        h, weight = node.inputs
        (h_axes, weight_axes), _ = node.params["dimension_numbers"]
        x, bias = _split_vector(h, "add")
        x, scale = _split_vector(x, "mul")
        if scale is None or not isinstance(x.kernel, Normalize) or tuple(h_axes) != (len(h.shape) - 1,):
            return None
        scale = builder.reshape(scale, [size if axis in weight_axes else 1 for axis, size in enumerate(weight.shape)])
        y = builder.with_inputs(node, [x, builder.bind(lax.mul_p, weight, scale)])
        return (
            y if bias is None else builder.bind(lax.add_p, y, builder.bind(node.primitive, bias, weight, **node.params))
        )

    return graph.rewritten_knowing(fold)


def fold_activation_gains(graph: Graph) -> Graph:
    """An activation first scales its input down, which takes a truncation. The layer before it can do that instead."""

    def is_private_layer(node: Node) -> bool:
        inner = _split_weight(node, "add")[0] if node.op != "reshape" else node.inputs[0]
        return len(graph.users[node]) == 1 and (_is_dense(node, graph) if inner is node else is_private_layer(inner))

    def scale_layer(builder: Builder, node: Node, gain: float) -> Node:
        operands = [
            builder.times(x, gain) if x.is_weight else x if node.op == "dot_general" else scale_layer(builder, x, gain)
            for x in node.inputs
        ]
        return builder.with_inputs(node, operands)

    def fold(builder: Builder, node: Node, old: Node) -> Node | None:
        if not isinstance(node.kernel, Activation) or node.kernel.stretch != 1 or not is_private_layer(old.inputs[0]):
            return None
        gain, *others = {piece.gain for piece in node.kernel.fit.pieces}
        if others or not _SMALLEST_GAIN <= gain < 1:
            return None
        return builder.kernel(
            dataclasses.replace(node.kernel, stretch=1 / gain), scale_layer(builder, node.inputs[0], gain)
        )

    return graph.rewritten_knowing(fold)


def _is_dense(node: Node, graph: Graph) -> bool:
    """Whether this is x @ W, for a W that serves nothing else. Changing a tied W would mean sharing it twice."""
    if (
        node.op != "dot_general"
        or node.params["dimension_numbers"][1][0]
        or node.is_weight
        or not node.inputs[1].is_weight
    ):
        return False
    weight = node.inputs[1]
    forms = in_order([weight], skip=lambda form: form.size != weight.size)
    # A product with a folded bias reads the weight too, but only on its owner's side.
    readers = [
        [user for user in graph.users[form] if not (user and user.is_weight and user.size < form.size)]
        for form in forms
    ]
    return all(len(users) == 1 for users in readers)


def _split_weight(node: Node, op: str) -> tuple[Node, Node | None]:
    """Reads the node as `op` of an activation and a weight."""
    for x, weight in (node.inputs, node.inputs[::-1]) if node.op == op else ():
        if weight.is_weight and not x.is_weight and x.shape == node.shape:
            return x, weight
    return node, None


def _split_vector(node: Node, op: str) -> tuple[Node, Node | None]:
    x, weight = _split_weight(node, op)
    return (
        (x, weight)
        if weight is not None and weight.shape and weight.size == weight.shape[-1] == node.shape[-1]
        else (node, None)
    )
