"""Turns each matrix product into the form that SPU runs fastest."""

from __future__ import annotations

import math

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.kernels.matmul import Matmul
from mpc_approx.kernels.selection import Argmax
from mpc_approx.kernels.softmax import Softmax
from mpc_approx.kernels.spans import Span


def lay_out_products(graph: Graph) -> Graph:
    def only_ranked(node: Node | None) -> bool:
        users = graph.users[node] if node else []
        moved = all(
            user and (isinstance(user.kernel, Argmax) or (user.op in ("reshape", "transpose") and only_ranked(user)))
            for user in users
        )
        return bool(users) and moved

    def spans_read(node: Node) -> tuple[Span, ...]:
        """The spans of the one softmax that the node feeds, entry by entry."""
        user, *others = graph.users[node]
        if others or user is None or user.shape != node.shape:
            return ()
        return (
            user.kernel.spans
            if isinstance(user.kernel, Softmax)
            else spans_read(user)
            if user.op in clear.ELEMENTWISE
            else ()
        )

    def lay_out(builder: Builder, node: Node, old: Node) -> Node | None:
        usable = node.op == "dot_general" and all(x.dtype == node.dtype and x.is_float and x.size for x in node.inputs)
        if not usable or node.is_weight or node.is_constant:
            return None
        summed, stacked = node.params["dimension_numbers"]
        if stacked[0]:
            return builder.kernel(Matmul((summed, stacked), spans=spans_read(old)), *node.inputs)
        (a, a_sum), (b, b_sum) = (_as_stored(builder, x, axes) for x, axes in zip(node.inputs, summed, strict=True))
        order_only = only_ranked(old) and not (a.is_constant or b.is_constant)
        return builder.reshape(builder.kernel(Matmul(((a_sum, b_sum), stacked), order_only), a, b), node.shape)

    return graph.rewritten_knowing(lay_out)


def _as_stored(builder: Builder, x: Node, summed: tuple[int, ...]) -> tuple[Node, tuple[int, ...]]:
    """The operand as it lies in memory. The owner stores a weight with its summed axes last, which is fastest."""
    if x.is_weight:
        free = [axis for axis in range(len(x.shape)) if axis not in summed]
        shape = [math.prod(x.shape[axis] for axis in free), *(x.shape[axis] for axis in summed)]
        return builder.reshape(builder.transpose(x, [*free, *summed]), shape), tuple(range(1, len(shape)))
    if x.op == "transpose" and len(x.shape) == 2 and len(summed) == 1:
        return x.inputs[0], (1 - summed[0],)
    return x, tuple(summed)
