"""Finds reads at secret indices, and one-hots."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.passes.simplify import gathers_rows, unbroadcast
from mpc_approx.kernels.lookup import Embed, OneHot


def recognize_indexing(graph: Graph) -> Graph:
    return graph.rewritten(_primitive)


def _primitive(builder: Builder, node: Node) -> Node | None:
    if not node.is_secret or not node.inputs or not node.size:
        return None
    x = node.inputs[0]
    if node.op == "gather" and gathers_rows(node) and node.inputs[1].is_secret:
        table, ids = builder.reshape(x, (x.shape[0], x.size // x.shape[0])), node.inputs[1]
        return builder.reshape(
            builder.kernel(Embed(not x.is_secret), table, builder.reshape(ids, ids.shape[:-1])), node.shape
        )
    if node.op == "convert_element_type" and node.dtype != bool and node.shape:
        for ids, places in (x.inputs, x.inputs[::-1]) if x.op == "eq" else ():
            ids, counting = unbroadcast(ids), np.arange(node.shape[-1])
            fits = ids.shape == (*node.shape[:-1], 1) and jnp.issubdtype(ids.dtype, jnp.integer)
            if fits and places.is_constant and np.all(places.value == counting):
                return builder.kernel(OneHot(node.shape[-1], node.dtype), builder.reshape(ids, ids.shape[:-1]))
    return None
