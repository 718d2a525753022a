"""Conversions between secret bits and numbers."""

from __future__ import annotations

from mpc_approx.circuit.format import MAX_BITS_AT_ONCE
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.patterns import either, moved, op, rewrite, rule, var
from mpc_approx.kernels.elementwise import Select

_MANY_BITS = var("bits", dtype="bool", role="secret").where(lambda node: node.size > MAX_BITS_AT_ONCE)


def keep_booleans(graph: Graph) -> Graph:
    """Flax turns each mask into floats, and compares those with 0 to get it back. That takes no conversion at all."""
    return rewrite(graph, _back_to_booleans)


def convert_bits_safely(graph: Graph) -> Graph:
    """Keeps large arrays of bits from the conversion that SPU gets wrong: see `circuit.format.MAX_BITS_AT_ONCE`."""
    return rewrite(graph, _selection, _conversion)


_FLAGS = moved(op("convert_element_type", var(dtype="bool", role="activation"))).named("flags")


@rule(either(op({"gt", "ne"}, _FLAGS, 0), op("convert_element_type", _FLAGS, dtype="bool")))
def _back_to_booleans(builder: Builder, root: Node, flags: Node) -> Node:
    def unconverted(node: Node) -> Node:
        (x,) = node.inputs
        if node.op == "convert_element_type":
            return x
        return builder.bind(node.primitive, unconverted(x), **node.params)

    return builder.broadcast(unconverted(flags), root.shape)


def _is_number(node: Node) -> bool:
    return node.dtype != bool


@rule(op("select_n", _MANY_BITS, var("if_false"), var("if_true"), role="activation").where(_is_number))
def _selection(builder: Builder, bits: Node, if_false: Node, if_true: Node) -> Node:
    return builder.kernel(Select(), bits, if_false, if_true)


@rule(op("convert_element_type", _MANY_BITS, role="activation").where(_is_number))
def _conversion(builder: Builder, root: Node, bits: Node) -> Node:
    zeros, ones = (builder.broadcast(builder.literal(value, root.dtype), root.shape) for value in (0, 1))
    return builder.kernel(Select(), bits, zeros, ones)
