"""Keeps large arrays of secret bits from the conversion that SPU gets wrong: see `circuit.format.MAX_BITS_AT_ONCE`."""

from __future__ import annotations

from mpc_approx.circuit.format import MAX_BITS_AT_ONCE
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.kernels.elementwise import Select


def convert_bits_safely(graph: Graph) -> Graph:
    return graph.rewritten(_replace)


def _replace(builder: Builder, node: Node) -> Node | None:
    if node.op not in ("select_n", "convert_element_type") or node.dtype == bool or node.is_weight:
        return None
    which, *cases = node.inputs
    if which.dtype != bool or not which.is_secret or which.size <= MAX_BITS_AT_ONCE:
        return None
    cases = cases or [builder.broadcast(builder.literal(value, node.dtype), node.shape) for value in (0, 1)]
    return builder.kernel(Select(), which, *cases)
