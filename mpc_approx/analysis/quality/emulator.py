"""Runs a graph in doubles that round, wrap and approximate as SPU does, and notes where that departs from the truth."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import enable_x64

from mpc_approx.circuit.emulation import Emulation
from mpc_approx.circuit.settings import SpuSettings
from mpc_approx.compiler import clear
from mpc_approx.compiler.estimate import is_whole
from mpc_approx.compiler.graph import Graph, Node, hashable
from mpc_approx.compiler.tracing import capture
from mpc_approx.kernels.matmul import Matmul
from mpc_approx.kernels.normalization import Normalize

_PRODUCTS = ("mul", "dot_general", "conv_general_dilated", "integer_pow")
_COMPARISONS = ("lt", "le", "gt", "ge")


@dataclass(frozen=True)
class Step:
    """One node's result against the exact operation on the same operands, at the element where they differ most."""

    error: float  # Relative to the exact result's typical size, or to the element's own if that is larger.
    got: float
    expected: float
    operand: float
    # The largest value that must fit, and what it must fit under.
    largest: float
    limit: float


class Emulator:
    def __init__(self, graph: Graph, settings: SpuSettings) -> None:
        self.graph, self.settings = graph, settings
        self.steps: dict[Node, Step] = {}

    def run(
        self, arrays: Sequence[Any], mended: Collection[Node] = (), watch: Callable[..., None] | None = None
    ) -> list[np.ndarray]:
        """The outputs. Nodes in `mended` are computed exactly. The first run fills `steps`."""
        record = not self.steps

        def step(node: Node, operands: list[Any]) -> list[Any]:
            if node.op in clear.MOVES or not any(x.is_float for x in (node, *node.inputs)):
                return node.apply(operands)
            results, figures = _compiled(_Operation(node, self.settings, node in mended), record)(*operands)
            if record and figures:
                self.steps[node] = Step(*map(float, figures))
            if watch:
                watch(node, operands, results[node.result])
            return results

        with enable_x64():
            return [np.asarray(y) for y in self.graph.evaluate(arrays, step)]


class _Operation:
    """A node as a key for compiled code: all layers share theirs."""

    def __init__(self, node: Node, settings: SpuSettings, exact: bool) -> None:
        self.settings, self.exact, self.numbers = settings, exact, Emulation(settings.format)
        self.op, self.primitive, self.params, self.kernel = node.op, node.primitive, node.params, node.kernel
        self.whole = any(map(is_whole, node.inputs))
        self.key = self.primitive, hashable(node.params), self.whole, settings, exact

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Operation) and self.key == other.key

    def true(self, *operands: Array) -> list[Array]:
        if self.kernel:
            return jax.tree.leaves(self.kernel.exact(*operands))
        if self.op in capture.CONTROL_FLOW:  # Loops run as they are, in float32.
            return self.primitive.bind(
                *(x.astype(np.float32) if x.dtype == np.float64 else x for x in operands), **self.params
            )
        params = {
            name: np.dtype(np.float64) if isinstance(value, np.dtype) and value == np.float32 else value
            for name, value in self.params.items()
        }
        return jax.tree.leaves(self.primitive.bind(*operands, **params))

    def emulated(self, true: list[Array], *operands: Array) -> list[Array]:
        numbers, x = self.numbers, operands[0]
        if self.kernel:
            return self.kernel.run(numbers, operands)
        if self.op in _COMPARISONS:
            return [self.primitive.bind(numbers.wrap(x - operands[1], 1), jnp.zeros(()))]
        if not jnp.issubdtype(true[0].dtype, jnp.floating) or self.op in capture.CONTROL_FLOW:
            return true
        if self.op in _PRODUCTS and not self.whole:
            return [numbers.truncate(true[0])]
        # SPU normalises by at most f bits, and gives 0 beyond.
        reach = 2.0**self.settings.format.fraction_bits
        stock: dict[str, Callable[[], Array]] = {
            "exp": lambda: self._exp(x),
            "expm1": lambda: self._exp(x) - 1,
            "logistic": lambda: jnp.where(jnp.abs(below := 1 + self._exp(-x)) > reach, 0, 1 / below),
            "div": lambda: jnp.where(jnp.abs(operands[-1]) > reach, 0, numbers.overflow(true[0])),
            "rsqrt": lambda: jnp.where(x >= reach / 2, 0, true[0]),
            "sqrt": lambda: jnp.where(x >= reach / 2, 0, true[0]),
            "tanh": lambda: _pade_tanh(jnp.clip(x, -3, 3)),
        }
        y = stock[self.op]() if self.op in stock else true[0]
        ulp = self.settings.format.ulp
        return [numbers.wrap(jnp.floor(jnp.nan_to_num(y, posinf=0, neginf=0) / ulp) * ulp, 1), *true[1:]]

    def _exp(self, x: Array) -> Array:
        y = 1 + self.numbers.truncate(x * 2.0**-self.settings.exp_squarings)
        for _ in range(self.settings.exp_squarings):
            y = self.numbers.truncate(y * y)
        return y

    def headroom(self, y: Array, x: Array) -> tuple[Array, float]:
        format = self.settings.format
        if isinstance(self.kernel, Normalize):
            rows = x - x.mean(-1, keepdims=True) if self.kernel.centre else x
            return jnp.square(rows).sum(-1).max(), Normalize.largest_sum_of_squares(format.limit(2))
        if self.op in ("rsqrt", "sqrt"):
            return x.max(), 2.0 ** (format.fraction_bits - 1)
        is_product = isinstance(self.kernel, Matmul) or (self.op in _PRODUCTS and not self.whole)
        if is_product or getattr(self.kernel, "fused", False):
            return jnp.abs(y).max(), format.limit(2)
        return jnp.zeros(()), format.limit(1)


def _pade_tanh(x: Array) -> Array:
    """SPU's tanh, a Padé approximant."""
    square = x * x
    return x * (945 + square * (105 + square)) / (945 + square * (420 + 15 * square))


@functools.lru_cache(maxsize=512)
def _compiled(operation: _Operation, record: bool) -> Callable[..., Any]:
    def run(*operands: Array) -> Any:
        is_float = [jnp.issubdtype(x.dtype, jnp.floating) for x in operands]
        # Inputs and constants arrive in float32, and are encoded here. All else is in doubles already.
        given = [x.astype(np.float64) if flag else x for x, flag in zip(operands, is_float, strict=True)]
        held = [operation.numbers.encode(x) if x.dtype == np.float32 else x for x in operands]
        limit = operation.settings.format.limit(1)
        meant = [jnp.clip(x, -limit, limit) if flag else x for x, flag in zip(given, is_float, strict=True)]
        results = operation.true(*meant) if operation.exact else operation.emulated(operation.true(*held), *held)
        results = [y.astype(np.float64) if jnp.issubdtype(y.dtype, jnp.floating) else y for y in results]
        if not record or results[0].dtype != np.float64 or not results[0].size:
            return results, ()
        got, expected = results[0], operation.true(*meant)[0]
        if getattr(operation.kernel, "spans", ()):
            expected = jnp.where(got == 0, 0, expected) if isinstance(operation.kernel, Matmul) else expected
        typical = jnp.maximum(jnp.sqrt(jnp.mean(jnp.square(expected))), 2.0**-10)
        typical = jnp.maximum(typical, 1) if operation.kernel or operation.op in clear.TRANSCENDENTAL else typical
        errors = jnp.nan_to_num(jnp.abs(got - expected) / jnp.maximum(jnp.abs(expected), typical)).ravel()
        worst = errors.argmax()
        decisive = meant[-1] if operation.op == "div" else meant[0]
        if operation.op == "mul":
            decisive = min(meant, key=lambda x: x.size)
        operand = (
            jnp.broadcast_to(decisive, got.shape).ravel()[worst]
            if operation.op in clear.ELEMENTWISE
            else jnp.abs(decisive).max()
        )
        return results, (
            errors[worst],
            got.ravel()[worst],
            expected.ravel()[worst],
            operand,
            *operation.headroom(expected, meant[0]),
        )

    return jax.jit(run)
