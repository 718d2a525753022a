"""What each node of a graph costs on SPU under ABY3, from shapes alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import jax

from mpc_approx.circuit.cost import Cost, price, secret_slice_price
from mpc_approx.circuit.primitive import Kernel
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Graph, Node, hashable
from mpc_approx.compiler.tracing import capture, control_flow

# Stock SPU 0.9.5 with a 64-bit ring: bytes per secret element, and messages. `benchmarks/kernels.py` measures them.
STOCK = {
    "abs": (164, 10), "sign": (426, 19), "max": (172, 11), "min": (172, 11), "clamp": (344, 22),
    "lt": (108, 8), "le": (108, 8), "gt": (108, 8), "ge": (108, 8), "eq": (62, 7), "ne": (62, 7),
    "floor": (704, 18), "ceil": (704, 18), "round": (984, 37), "rem": (3388, 111), "pow": (4483, 112),
    "div": (1388, 53), "rsqrt": (1548, 47), "sqrt": (1784, 60), "log": (2524, 40), "log1p": (2524, 40),
    "tanh": (868, 49), "logistic": (1780, 74), "erf": (1944, 83), "erfc": (5196, 241), "sin": (1076, 37),
    "cos": (1076, 37), "shift_right_logical": (704, 17), "shift_right_arithmetic": (704, 17),
    "atan": (2076, 78), "atan2": (2052, 80), "asin": (3888, 138), "acos": (4202, 150),
    "sort": (11209, 1049), "top_k": (309, 67),
}  # fmt: skip
_BIT_TIMES_BIT, _FLOAT_TO_INT = Cost(3, 1), Cost(844, 27)
# An equality leaves eight bits, and all eight are converted.
_EQUALITY_TO_INT = Cost(224, 3)
_MAX_WITH_INDEX = Cost(821, 39)
# For each entry of a window, and for each halving of it.
_POOLING_GRADIENT = Cost(465, 17)
_FLOAT_PRODUCT = price("multiply") + price("truncate")


def node_costs(graph: Graph, settings: SpuSettings) -> dict[Node, Cost]:
    """Each operation's cost, at the first of its results that the graph holds."""
    first = {(node.primitive, node.inputs, hashable(node.params)): node for node in reversed(graph.nodes)}
    payers = set(first.values())
    return {node: _call_cost(node, settings) for node in graph.nodes if node in payers}


def graph_cost(graph: Graph, settings: SpuSettings) -> Cost:
    return sum(node_costs(graph, settings).values(), Cost())


def node_cost(node: Node, settings: SpuSettings) -> Cost:
    """For one node alone. An operation with several results is charged to its first."""
    return Cost() if node.result else _call_cost(node, settings)


def is_whole(node: Node) -> bool:
    """Whether SPU multiplies by the node as an integer, with no truncation."""
    source = node
    while source.op in ("reshape", "transpose", "slice"):
        source = source.inputs[0]
    is_cast = source.op == "convert_element_type" and not source.inputs[0].is_float and not source.is_constant
    return is_cast or not node.is_float


def _call_cost(node: Node, settings: SpuSettings) -> Cost:
    if not node.is_secret or not node.inputs:
        return Cost()
    if node.kernel:
        operands = tuple(x.aval for x in node.inputs), tuple(x.is_secret for x in node.inputs)
        return _kernel_cost(node.kernel, *operands, settings.format.ring_bits)
    if node.op in capture.CONTROL_FLOW:  # A `while` counts once, because shapes do not say how long it runs.
        once = sum((graph_cost(body, settings) for body in control_flow.bodies(node)), Cost())
        return once.repeated(node.params.get("length", 1))
    cost = _RULES.get(node.op, _from_table)(node, settings)
    return Cost(cost.bytes * settings.format.ring_bits / 64, cost.messages)


@functools.lru_cache(maxsize=1024)
def _kernel_cost(
    kernel: Kernel, avals: tuple[jax.core.ShapedArray, ...], secret: tuple[bool, ...], ring_bits: int
) -> Cost:
    return kernel.bill(avals, secret, ring_bits)


def _from_table(node: Node, _: SpuSettings) -> Cost:
    elements = node.inputs[0].size if node.op == "top_k" else node.size
    return Cost(*STOCK.get(node.op, (0, 0))).stacked(elements)


def _product(node: Node, _: SpuSettings) -> Cost:
    """It pays for each output element, however many terms that sums, and for each matrix of a stack in turn."""
    a, b = node.inputs
    stacked_axes = node.params["dimension_numbers"][1][0] if node.op == "dot_general" else ()
    stack = max(math.prod(a.shape[axis] for axis in stacked_axes), 1)
    each = price("multiply") if a.is_secret and b.is_secret else Cost()
    if not (is_whole(a) or is_whole(b)):
        each += price("truncate")
    return each.stacked(node.size / stack).repeated(stack)


def _integer_power(node: Node, _: SpuSettings) -> Cost:
    exponent = node.params["y"]
    each = _FLOAT_PRODUCT.repeated(_tree_steps(abs(exponent)))
    return (each + Cost(*STOCK["div"]) if exponent < 0 else each).stacked(node.size)


def _exponential(node: Node, settings: SpuSettings) -> Cost:
    each = price("truncate") + _FLOAT_PRODUCT.repeated(settings.exp_squarings)
    return (each + price("truncate") if node.op == "exp2" else each).stacked(node.size)


def _division(node: Node, settings: SpuSettings) -> Cost:
    divisor = node.inputs[1]
    if node.is_float and not divisor.is_secret:
        return price("truncate").stacked(node.size)
    if node.is_float and settings.invert_before_broadcast and divisor.size < node.size:
        return Cost(*STOCK["div"]).stacked(divisor.size) + Cost(_FLOAT_PRODUCT.bytes * node.size)
    return _from_table(node, settings)


def _logic(node: Node, _: SpuSettings) -> Cost:
    return _BIT_TIMES_BIT.stacked(node.size) if all(x.is_secret for x in node.inputs) else Cost()


def _selection(node: Node, _: SpuSettings) -> Cost:
    which, *cases = node.inputs
    if not which.is_secret:
        return Cost()
    while which.op in clear.MOVES:
        which = which.inputs[0]
    if which.op in ("eq", "ne"):
        return _EQUALITY_TO_INT.stacked(node.size)
    return price("bit_times_value" if any(x.is_secret for x in cases) else "convert_bit").stacked(node.size)


def _conversion(node: Node, _: SpuSettings) -> Cost:
    (x,) = node.inputs
    if node.dtype == bool:
        return Cost(*STOCK["ne"]).stacked(node.size)
    if x.dtype == bool:
        return price("convert_bit").stacked(node.size)
    return _FLOAT_TO_INT.stacked(node.size) if x.is_float and not node.is_float else Cost()


def _reduction(node: Node, _: SpuSettings) -> Cost:
    """SPU halves the rows or the windows again and again, and then takes in what each halving left over."""
    if not node.size:
        return Cost()
    window = node.params.get("window_dimensions")
    if node.op.startswith("cum"):  # JAX makes each entry the reduction of a window as long as the row.
        window = (node.shape[node.params["axis"]],)
    length = math.prod(window) if window else node.inputs[0].size // node.size
    if node.op in ("argmax", "argmin"):
        each = _MAX_WITH_INDEX
    elif node.dtype == bool:
        each = _BIT_TIMES_BIT
    else:
        each = _FLOAT_PRODUCT if node.op.endswith("prod") else Cost(*STOCK["max"])
    return Cost(each.bytes * node.size * (length - 1), each.messages * _tree_steps(length))


def _pooling_gradient(node: Node, _: SpuSettings) -> Cost:
    windows, length = node.inputs[0].size, math.prod(node.params["window_dimensions"])
    return Cost(_POOLING_GRADIENT.bytes * windows * length, _POOLING_GRADIENT.messages * _tree_steps(length))


def _sort(node: Node, _: SpuSettings) -> Cost:
    """SPU sorts one row after another."""
    length = max(node.shape[node.params["dimension"]], 1)
    return Cost(*STOCK["sort"]).stacked(length).repeated(node.size / length)


def _read(node: Node, _: SpuSettings) -> Cost:
    table, *indices = node.inputs
    if not any(x.is_secret for x in indices):
        return Cost()
    width = math.prod(node.params["slice_sizes"])
    return secret_slice_price(table.size // width, width if table.is_secret else 0).repeated(node.size / width)


def _tree_steps(count: int) -> int:
    """The steps that combine this many like things by halving, or that raise to this power by squaring."""
    return max(count.bit_length() + count.bit_count() - 2, 0)


_RULES: dict[str, Callable[[Node, SpuSettings], Cost]] = {
    **dict.fromkeys(("mul", "dot_general", "conv_general_dilated"), _product),
    **dict.fromkeys(("exp", "exp2", "expm1"), _exponential),
    **dict.fromkeys(("and", "or"), _logic),
    **dict.fromkeys(("reduce_max", "reduce_min", "reduce_and", "reduce_or", "reduce_prod"), _reduction),
    **dict.fromkeys(("argmax", "argmin", "reduce_window_max", "reduce_window_min"), _reduction),
    **dict.fromkeys(("gather", "dynamic_slice"), _read),
    **dict.fromkeys(("cummax", "cummin", "cumprod"), _reduction),
    "select_and_scatter_add": _pooling_gradient,
    "sort": _sort,
    "integer_pow": _integer_power,
    "div": _division,
    "select_n": _selection,
    "convert_element_type": _conversion,
}
