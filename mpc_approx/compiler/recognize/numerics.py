"""Finds the numerical primitives that have cheaper or more accurate kernels."""

from __future__ import annotations

from jax import lax

from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.kernels.powers import Power
from mpc_approx.kernels.selection import Argmax, TopK


def recognize_numerics(graph: Graph) -> Graph:
    return graph.rewritten(_primitive)


def _primitive(builder: Builder, node: Node) -> Node | None:
    if not node.is_secret or not node.inputs or not node.size:
        return None
    x = node.inputs[0]
    if node.op == "rsqrt":
        return builder.kernel(Power("rsqrt", -18, 26), x)
    if node.op == "top_k":
        return builder.kernel(TopK(node.params["k"]), x, result=node.result)
    if node.op == "argmax" or (node.op == "argmin" and x.is_float):
        (axis,) = node.params["axes"]
        x = builder.transpose(x, [*(i for i in range(len(x.shape)) if i != axis), axis])
        return builder.kernel(Argmax(node.dtype), x if node.op == "argmax" else builder.bind(lax.neg_p, x))
    return None
