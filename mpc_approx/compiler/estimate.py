"""What each node of a graph costs on SPU under ABY3, from shapes alone."""

from __future__ import annotations

import functools
import math
from typing import Any

from mpc_approx.circuit.cost import Cost, price, secret_slice_price
from mpc_approx.circuit.primitive import Kernel
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Node
from mpc_approx.compiler.tracing import capture

# Stock SPU 0.9.5 with a 64-bit ring: bytes per secret element, and messages. `benchmarks/kernels.py` measures them.
STOCK = {
    "abs": (164, 10), "sign": (426, 19), "max": (172, 11), "min": (172, 11), "clamp": (344, 22),
    "lt": (108, 8), "le": (108, 8), "gt": (108, 8), "ge": (108, 8), "eq": (62, 7), "ne": (62, 7),
    "floor": (704, 18), "ceil": (704, 18), "round": (984, 37), "rem": (3388, 111), "pow": (4483, 112),
    "div": (1388, 53), "rsqrt": (1548, 47), "sqrt": (1784, 60), "log": (2524, 40), "log1p": (2524, 40),
    "tanh": (868, 49), "logistic": (1780, 74), "erf": (1944, 83), "erfc": (5196, 241), "sin": (1076, 37),
    "cos": (1076, 37), "shift_right_logical": (704, 17), "shift_right_arithmetic": (704, 17),
    "sort": (11209, 1049), "top_k": (309, 67),
}  # fmt: skip
_BIT_TIMES_BIT, _FLOAT_TO_INT = Cost(3, 1), Cost(844, 27)
# An equality leaves eight bits, and all eight are converted.
_EQUALITY_TO_INT = Cost(224, 3)
_MAX_WITH_INDEX = Cost(821, 39)


def node_cost(node: Node, settings: SpuSettings) -> Cost:
    if not node.is_secret or node.result or not node.inputs:
        return Cost()
    if node.kernel:
        operands = tuple(x.aval for x in node.inputs), tuple(x.is_secret for x in node.inputs)
        return _kernel_cost(node.kernel, *operands, settings.format.ring_bits)
    if node.op in capture.CONTROL_FLOW:  # A `while` counts once, because shapes do not say how long it runs.
        bodies: list[Any] = []
        capture.map_bodies(node.params, lambda body: bodies.append(body) or body)  # type: ignore[func-returns-value]
        once = sum((node_cost(step, settings) for body in bodies for step in body.nodes), Cost())
        return once.repeated(node.params.get("length", 1))
    cost = _stock_cost(node, settings)
    return Cost(cost.bytes * settings.format.ring_bits / 64, cost.messages)


@functools.lru_cache(maxsize=1024)
def _kernel_cost(kernel: Kernel, avals: tuple[Any, ...], secret: tuple[bool, ...], ring_bits: int) -> Cost:
    return kernel.bill(avals, secret, ring_bits)


def origin(node: Node) -> Node:
    """The node before any moves."""
    return origin(node.inputs[0]) if node.op in clear.MOVES else node


def is_whole(node: Node) -> bool:
    """Whether SPU multiplies by the node as an integer, with no truncation."""
    source = node
    while source.op in ("reshape", "transpose", "slice"):
        source = source.inputs[0]
    return not node.is_float or (
        source.op == "convert_element_type" and not source.inputs[0].is_float and not source.is_constant
    )


def _stock_cost(node: Node, settings: SpuSettings) -> Cost:
    op, first, last = node.op, node.inputs[0], node.inputs[-1]
    float_product = price("multiply") + price("truncate")
    if op in ("mul", "dot_general", "conv_general_dilated"):
        stack = (
            math.prod(first.shape[axis] for axis in node.params["dimension_numbers"][1][0])
            if op == "dot_general"
            else 1
        )
        each = price("multiply") if first.is_secret and last.is_secret else Cost()
        each += Cost() if is_whole(first) or is_whole(last) else price("truncate")
        return each.stacked(node.size / stack).repeated(stack)
    if op == "integer_pow":
        power = abs(node.params["y"])
        each = float_product.repeated(max(power.bit_length() + power.bit_count() - 2, 0))
        return (each + Cost(*STOCK["div"]) if node.params["y"] < 0 else each).stacked(node.size)
    if op in ("exp", "expm1"):
        return (price("truncate") + float_product.repeated(settings.exp_squarings)).stacked(node.size)
    if op == "div" and node.is_float and not last.is_secret:
        return price("truncate").stacked(node.size)
    if op == "div" and node.is_float and settings.invert_before_broadcast and last.size < node.size:
        return Cost(*STOCK["div"]).stacked(last.size) + Cost(float_product.bytes * node.size)
    if op in ("and", "or") and first.is_secret and last.is_secret:
        return _BIT_TIMES_BIT.stacked(node.size)
    if op == "select_n" and first.is_secret:
        if origin(first).op in ("eq", "ne"):
            return _EQUALITY_TO_INT.stacked(node.size)
        return price("bit_times_value" if any(x.is_secret for x in node.inputs[1:]) else "convert_bit").stacked(
            node.size
        )
    if op == "convert_element_type" and (
        node.dtype == bool or first.dtype == bool or (first.is_float and not node.is_float)
    ):
        each = (
            Cost(*STOCK["ne"]) if node.dtype == bool else price("convert_bit") if first.dtype == bool else _FLOAT_TO_INT
        )
        return each.stacked(node.size)
    if op in ("reduce_max", "reduce_min", "reduce_and", "reduce_or", "argmax", "argmin") and node.size:
        row = first.size // node.size
        each = (
            _MAX_WITH_INDEX if op.startswith("arg") else _BIT_TIMES_BIT if node.dtype == bool else Cost(*STOCK["max"])
        )
        return Cost(each.bytes * (first.size - node.size), each.messages * (row.bit_length() + row.bit_count() - 2))
    if op in ("gather", "dynamic_slice") and any(x.is_secret for x in node.inputs[1:]):
        width = math.prod(node.params["slice_sizes"])
        return secret_slice_price(first.size // width, width * first.is_secret).repeated(node.size / width)
    return Cost(*STOCK.get(op, (0, 0))).stacked(first.size if op == "top_k" else node.size)
