"""Turns each matrix product into the form that SPU runs fastest."""

from __future__ import annotations

import math

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.patterns import op, rewrite, rule, var
from mpc_approx.kernels.matmul import Matmul
from mpc_approx.kernels.selection import Argmax
from mpc_approx.kernels.softmax import Softmax
from mpc_approx.kernels.spans import Span

_OPERAND = var(dtype="float").where(lambda node: node.size)
_PRODUCT = op("dot_general", _OPERAND, _OPERAND).where(
    lambda node: not node.is_weight and not node.is_constant and all(x.dtype == node.dtype for x in node.inputs)
)


def lay_out_products(graph: Graph) -> Graph:
    return rewrite(graph, _stack_of_products, _single_product)


@rule(_PRODUCT.where(lambda node: node.params["dimension_numbers"][1][0]))
def _stack_of_products(builder: Builder, graph: Graph, original: Node, root: Node) -> Node:
    """Such as attention's heads. They share messages, and blocks that a mask hides are not truncated."""
    summed, stacked = root.params["dimension_numbers"]
    return builder.kernel(Matmul((summed, stacked), spans=_spans_read(graph, original)), *root.inputs)


@rule(_PRODUCT)
def _single_product(builder: Builder, graph: Graph, original: Node, root: Node) -> Node:
    """Operands are read as they lie in memory, and logits for an argmax are not truncated."""
    summed, stacked = root.params["dimension_numbers"]
    (a, a_summed), (b, b_summed) = (_as_stored(builder, x, axes) for x, axes in zip(root.inputs, summed, strict=True))
    order_only = _is_only_ranked(graph, original) and not (a.is_constant or b.is_constant)
    return builder.reshape(builder.kernel(Matmul(((a_summed, b_summed), stacked), order_only), a, b), root.shape)


def _is_only_ranked(graph: Graph, node: Node) -> bool:
    def ranks(reader: Node | None) -> bool:
        if reader is None:
            return False
        if reader.op in ("reshape", "transpose"):
            return _is_only_ranked(graph, reader)
        return isinstance(reader.kernel, Argmax)

    return all(map(ranks, graph.users[node]))


def _spans_read(graph: Graph, node: Node) -> tuple[Span, ...]:
    """The spans of the one softmax that the node feeds, if each entry keeps its row and column on the way."""
    reader, *others = graph.users[node]
    if others or reader is None or reader.size != node.size or reader.shape[-2:] != node.shape[-2:]:
        return ()
    if isinstance(reader.kernel, Softmax):
        return reader.kernel.spans
    is_elementwise = reader.op in clear.ELEMENTWISE or (reader.kernel and reader.kernel.mixed_axes == 0)
    return _spans_read(graph, reader) if is_elementwise or reader.op == "reshape" else ()


def _as_stored(builder: Builder, x: Node, summed: tuple[int, ...]) -> tuple[Node, tuple[int, ...]]:
    """The operand as it lies in memory. The owner stores a weight with its summed axes last, which is fastest."""
    if x.is_weight:
        free = [axis for axis in range(len(x.shape)) if axis not in summed]
        shape = [math.prod(x.shape[axis] for axis in free), *(x.shape[axis] for axis in summed)]
        return builder.reshape(builder.transpose(x, [*free, *summed]), shape), tuple(range(1, len(shape)))
    if x.op == "transpose" and len(x.shape) == 2 and len(summed) == 1:
        return x.inputs[0], (1 - summed[0],)
    return x, tuple(summed)
