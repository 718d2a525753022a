"""Runs a graph in the clear so that it rounds, wraps and approximates as SPU does.

Floats are held as doubles on the format's grid, and integers in 64 bits. Inputs and constants stay in float32 until an
operation reads them, so what their encoding loses counts as that operation's error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import enable_x64
from jax.typing import ArrayLike

from mpc_approx.analysis.quality import doubles
from mpc_approx.analysis.quality.stock_functions import StockFunctions
from mpc_approx.circuit.emulation import Emulation
from mpc_approx.circuit.format import Format
from mpc_approx.circuit.integers import Integers
from mpc_approx.circuit.primitive import Kernel
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.compiler import clear
from mpc_approx.compiler.estimate import is_whole
from mpc_approx.compiler.graph import Graph, Node
from mpc_approx.compiler.tracing.capture import CONTROL_FLOW
from mpc_approx.compiler.tracing.control_flow import bodies
from mpc_approx.support.arrays import is_random_key

# Sees a node, its operands before they are encoded, and its result.
Watch = Callable[[Node, list[np.ndarray], np.ndarray], None]

_PRODUCTS = {"mul", "dot_general", "conv_general_dilated", "integer_pow", "reduce_prod", "cumprod"}
_REARRANGEMENTS = {*clear.MOVES, "concatenate", "rev"}
# Operations that SPU computes without error, unless a value leaves the ring.
_EXACT = {
    *_REARRANGEMENTS, "add", "sub", "neg", "abs", "sign", "floor", "ceil", "round", "clamp", "select_n", "eq", "ne",
    "and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic", "convert_element_type",
    "pad", "gather", "scatter", "scatter-add", "dynamic_slice", "dynamic_update_slice", "sort", "top_k",
    "argmax", "argmin", "reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "cumsum", "cummax",
    "cummin", "reduce_xor", "scatter-min", "scatter-max", "eq_to", "lt_to", "le_to", "select_and_scatter_add",
    "reduce_window_sum", "reduce_window_max", "reduce_window_min",
}  # fmt: skip


class Emulator:
    """Its rounding is random like SPU's, but seeded, so equal runs give equal results."""

    def __init__(self, graph: Graph, settings: SpuSettings) -> None:
        self.graph, self.settings = graph, settings
        self._bodies: dict[Node, list[Graph]] = {}
        self.nodes = list(self._with_bodies(graph))

    def run(
        self, arrays: Sequence[ArrayLike], mended: Collection[Node] = (), watch: Watch | None = None
    ) -> list[np.ndarray]:
        """The graph's outputs. Nodes in `mended` are computed exactly."""
        run = _Run(self.settings, self._bodies, mended, watch)
        with enable_x64(), np.errstate(all="ignore"):
            outputs = run.evaluate(
                self.graph, [_as_given(x, node) for x, node in zip(arrays, self.graph.inputs, strict=True)]
            )
            # Revealing an integer cuts it to its width.
            return [
                run.encoded(y) if node.is_float else y.astype(node.dtype)
                for y, node in zip(outputs, self.graph.outputs, strict=True)
            ]

    @functools.cached_property
    def unmodelled(self) -> list[Node]:
        """The operations for which we do not know what SPU gives. They are computed exactly."""
        known = {*_EXACT, *_PRODUCTS, *CONTROL_FLOW, *StockFunctions(self.settings, np.random.default_rng(0)).by_name}

        def is_unknown(node: Node) -> bool:
            if node.op == "while":  # SPU cannot loop on a secret condition.
                return self._bodies[node][0].outputs[0].is_secret
            if _has_keys(node) or jnp.issubdtype(node.dtype, jnp.complexfloating):
                return True
            return node.is_secret and (node.op not in known or _is_unusual_convolution(node))

        return [
            node for node in self.nodes if node.inputs and not node.is_constant and not node.kernel and is_unknown(node)
        ]

    def _with_bodies(self, graph: Graph) -> Iterator[Node]:
        of_call: dict[Any, list[Graph]] = {}
        for node in graph.nodes:
            if node.op in CONTROL_FLOW and not node.is_constant:
                call = id(node.params), node.inputs  # Each result of one loop is a node of its own.
                if call not in of_call:
                    of_call[call] = bodies(node)
                    for body in of_call[call]:
                        yield from self._with_bodies(body)
                self._bodies[node] = of_call[call]
            yield node


def _has_keys(node: Node) -> bool:
    return any(is_random_key(x.dtype) for x in (node, *node.inputs))


def _is_unusual_convolution(node: Node) -> bool:
    """SPU convolves along at most two axes, and XLA adds one for groups, unless each has a single channel."""
    if node.op != "conv_general_dilated":
        return False
    params = node.params
    channels = node.inputs[1].shape[params["dimension_numbers"].rhs_spec[1]]
    has_groups = params["batch_group_count"] > 1 or (params["feature_group_count"] > 1 and channels > 1)
    return has_groups or len(params["window_strides"]) > 2


def truncates(node: Node) -> bool:
    """Whether a stock operation is a product of floats, which must fit at twice the scale."""
    return node.op in _PRODUCTS and node.is_float and not any(map(is_whole, node.inputs))


def exact_results(node: Node, operands: Sequence[np.ndarray], format: Format) -> list[np.ndarray]:
    """What the node should give, for operands as a `Watch` sees them. Masks are taken as SPU saturates them."""
    limit = format.limit(1)
    meant = [np.clip(doubles.widened(x), -limit, limit) if x.dtype == np.float32 else x for x in operands]
    return doubles.apply(node, meant)


def _as_given(x: Any, node: Node) -> np.ndarray:
    return np.asarray(x, np.float32) if node.is_float else doubles.widened(np.asarray(x, node.dtype))


class _Run:
    """One pass over a graph and the bodies of its loops."""

    def __init__(
        self,
        settings: SpuSettings,
        bodies: dict[Node, list[Graph]],
        mended: Collection[Node],
        watch: Watch | None,
    ) -> None:
        self.format, self.bodies, self.mended, self.watch = settings.format, bodies, mended, watch
        self.random = np.random.default_rng(0)
        self.stock = StockFunctions(settings, self.random)

    def evaluate(self, graph: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        # Given as inputs, the constants never pass through JAX.
        read = (x for node in graph.nodes if not node.is_constant for x in node.inputs)
        constants = tuple(dict.fromkeys(x for x in (*read, *graph.outputs) if x.is_constant))
        values = [x.value if x.dtype == np.float32 else doubles.widened(x.value) for x in constants]
        return Graph(graph.builder, (*graph.inputs, *constants), graph.outputs).evaluate([*arrays, *values], self.step)

    def encoded(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.stock.numbers.encode(x)) if x.dtype == np.float32 else x

    def step(self, node: Node, operands: list[np.ndarray]) -> list[np.ndarray]:
        if node.op in clear.MOVES and not _has_keys(node):
            return [np.asarray(clear.move(node.op, operands[0], node.params, node.shape))]
        if node.op in CONTROL_FLOW:
            return {"scan": self._scan, "while": self._while, "cond": self._cond}[node.op](node, operands)
        if _has_keys(node):  # JAX's generators take only their own dtypes.
            given = zip(operands, node.inputs, strict=True)
            results = node.apply([x if is_random_key(of.dtype) else x.astype(of.dtype) for x, of in given])
            return [y if is_random_key(y.dtype) else doubles.widened(y) for y in results]
        if node in self.mended:
            results = exact_results(node, operands, self.format)
        else:
            compute = self._kernel if node.kernel else self._stock
            results = [doubles.widened(y) for y in compute(node, operands)]
        if self.watch:
            self.watch(node, operands, results[node.result])
        return results

    def _kernel(self, node: Node, operands: list[np.ndarray]) -> list[Any]:
        if self.format.ring_bits != 64 or doubles.is_large(node):
            return _compiled_circuit(node.kernel, self.format)(*operands)
        return self._bit_for_bit(node.kernel, [self.encoded(x) for x in operands])

    def _bit_for_bit(self, kernel: Any, operands: list[Any]) -> list[Any]:
        if not hasattr(kernel, "inner"):
            return kernel.run(Integers(self.format, self.random), operands)
        # This is a kernel under `vmap`, which NumPy cannot trace.
        pairs = list(zip(operands, kernel.axes, strict=True))
        slices = [
            self._bit_for_bit(kernel.inner, [x if axis is None else x[i, ...] for x, axis in pairs])
            for i in range(len(operands[kernel.axes.index(0)]))
        ]
        return [np.stack(each) for each in zip(*slices, strict=True)]

    def _stock(self, node: Node, operands: list[np.ndarray]) -> list[np.ndarray]:
        op, stock, held = node.op, self.stock, [self.encoded(x) for x in operands]
        if op == "div" and node.is_float and node.inputs[1].is_constant:  # XLA multiplies by the reciprocal.
            return [stock.times(held[0], 1 / operands[1])]
        if op == "integer_pow" and node.is_float:
            return [self._integer_power(held[0], node.params["y"])]
        if op in stock.by_name and node.is_secret:
            return [stock.by_name[op](*held)]
        if op == "bitcast_convert_type" and node.is_float != node.inputs[0].is_float:  # It relabels a ring element.
            return [held[0] * self.format.ulp if node.is_float else (held[0] / self.format.ulp).astype(np.int64)]
        results = doubles.apply(node, held)
        if truncates(node):
            return [stock.truncate(results[0])]
        if op not in _EXACT:
            results = [
                self.encoded(y.astype(np.float32)) if y.dtype.kind == "f" and op not in _PRODUCTS else y
                for y in results
            ]
        return [stock.numbers.wrap(y, 1) if y.dtype.kind == "f" else y for y in results]

    def _integer_power(self, x: np.ndarray, exponent: int) -> np.ndarray:
        """By squaring, as JAX lowers it."""
        if exponent < 0:
            return self.stock.divide(np.ones(()), self._integer_power(x, -exponent))
        if exponent < 2:
            return x**exponent
        even = self._integer_power(self.stock.truncate(x * x), exponent // 2)
        return self.stock.truncate(even * x) if exponent % 2 else even

    def _scan(self, node: Node, operands: list[np.ndarray]) -> list[np.ndarray]:
        (body,), fixed, carried = self.bodies[node], node.params["num_consts"], node.params["num_carry"]
        constants, carry, stacks = operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :]
        length = node.params["length"]
        stacked = [np.zeros((length, *y.shape), doubles.wide_dtype(y.dtype)) for y in body.outputs[carried:]]
        for i in reversed(range(length)) if node.params["reverse"] else range(length):
            results = self.evaluate(body, [*constants, *carry, *(stack[i, ...] for stack in stacks)])
            carry = results[:carried]
            for stack, y in zip(stacked, results[carried:], strict=True):
                stack[i] = self.encoded(y)
        return [*carry, *stacked]

    def _while(self, node: Node, operands: list[np.ndarray]) -> list[np.ndarray]:
        condition, body = self.bodies[node]
        first = node.params["cond_nconsts"]
        second = first + node.params["body_nconsts"]
        carry = operands[second:]
        while self.evaluate(condition, [*operands[:first], *carry])[0].any():
            carry = self.evaluate(body, [*operands[first:second], *carry])
        return carry

    def _cond(self, node: Node, operands: list[np.ndarray]) -> list[np.ndarray]:
        branches = self.bodies[node]
        return self.evaluate(branches[int(np.clip(operands[0], 0, len(branches) - 1))], operands[1:])


class _Doubles(Emulation):
    def store(self, value: Any, dtype: Any) -> Any:
        return super().store(value, doubles.wide_dtype(dtype))


@functools.lru_cache(maxsize=512)
def _compiled_circuit(kernel: Kernel, format: Format) -> Callable[..., list[Any]]:
    """All layers that have this kernel share its compiled code."""
    numbers = _Doubles(format)
    return jax.jit(
        lambda *operands: kernel.run(numbers, [numbers.encode(x) if x.dtype == np.float32 else x for x in operands])
    )
