"""Tests for NaN, which the ring cannot hold: each becomes a test of the operands that would have made one."""

from __future__ import annotations

import functools

import numpy as np
from jax import lax

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node, in_order
from mpc_approx.compiler.patterns import either, kernel, op, rewrite, rule, var
from mpc_approx.kernels.rows import compact
from mpc_approx.kernels.softmax import Softmax

_X = var("x", dtype="float")
# The result of these is NaN wherever an operand is.
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "abs", "max", "min", "sqrt", "rsqrt", "log"}
_REARRANGEMENTS = {*clear.MOVES, "select_n", "concatenate", "rev"}
_PLAIN_SOFTMAX = kernel(Softmax, var("scores")).where(lambda node: node.kernel.name != "logsumexp")


def spell_out_nan_tests(graph: Graph) -> Graph:
    return rewrite(graph, _is_nan, _is_finite, _is_infinite)


@rule(op({"ne", "eq"}, _X, _X).where(lambda node: not node.is_constant and not node.is_weight))
def _is_nan(builder: Builder, root: Node, x: Node) -> Node:
    nans = _Flags(builder).nans(x)
    return nans if root.op == "ne" else builder.bind(lax.not_p, nans)


@rule(op("is_finite", _X).where(lambda node: not node.is_constant and not node.is_weight))
def _is_finite(builder: Builder, x: Node) -> Node:
    flags = _Flags(builder)
    return builder.bind(lax.not_p, flags.any(x, flags.nans(x), flags.infinities(x)))


@rule(op("eq", op("abs", either(op("div"), op("log")).named("x"), role="activation"), np.inf))
def _is_infinite(builder: Builder, x: Node) -> Node:
    return _Flags(builder).infinities(x)


class _Flags:
    """Builds Boolean arrays. The tests for infinity among them come to nothing unless a mask can reach them."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def nans(self, x: Node) -> Node:
        """Where x is NaN on plain JAX. Inputs hold none, and the search ends at a matrix product or a kernel."""
        found: dict[Node, Node] = {}

        def of(node: Node) -> Node:
            return found.get(node) or self._made_here(node)

        for node in in_order([x], skip=_ends_the_search):
            if node.op in _ARITHMETIC:
                found[node] = self.any(node, self._made_here(node), *map(of, node.inputs))
            else:
                operands = [of(each) if each.is_float else each for each in node.inputs]
                is_clean = all(
                    each.scalar == 0 for each, was in zip(operands, node.inputs, strict=True) if was.is_float
                )
                found[node] = (
                    self.any(node) if is_clean else self.builder.bind(node.primitive, *operands, **node.params)
                )
        return of(x)

    def _made_here(self, node: Node) -> Node:
        """Where the node is NaN though its operands are not."""
        if node.is_constant:
            return self.builder.literal(np.broadcast_to(np.isnan(compact(node.value)), node.shape))
        if found := _PLAIN_SOFTMAX.match(node):  # In a row that is all −inf.
            top = self.builder.bind(lax.reduce_max_p, found.scores, axes=(len(node.shape) - 1,))
            return self.any(node, self.builder.reshape(self._equals(top, -np.inf), (*top.shape, 1)))
        if node.op in ("sqrt", "rsqrt", "log"):
            return self.builder.bind(lax.lt_p, node.inputs[0], self.builder.literal(0, node.dtype))
        if node.op == "div":
            return self._both(node, 0, 0)
        if node.op in ("add", "sub"):
            cancelling = -np.inf if node.op == "add" else np.inf
            return self.any(node, self._both(node, np.inf, cancelling), self._both(node, -np.inf, -cancelling))
        return self.any(node)

    def infinities(self, x: Node) -> Node:
        """Our quotients and logarithms stay finite at 0, so their operands are asked."""
        builder = self.builder
        is_mask = self.any(x, self._equals(x, np.inf), self._equals(x, -np.inf))
        if x.op == "log":
            return self._equals(x.inputs[0], 0)
        if x.op == "div":
            numerator, divisor = x.inputs
            is_pole = builder.bind(
                lax.and_p, self._equals(divisor, 0), builder.bind(lax.not_p, self._equals(numerator, 0))
            )
            return self.any(x, is_pole, is_mask)
        return is_mask

    def any(self, like: Node, *flags: Node) -> Node:
        possible = [each for each in flags if each.scalar != 0] or [self.builder.literal(False)]
        return self.builder.broadcast(
            functools.reduce(functools.partial(self.builder.bind, lax.or_p), possible), like.shape
        )

    def _both(self, node: Node, first: float, second: float) -> Node:
        flags = self._equals(node.inputs[0], first), self._equals(node.inputs[1], second)
        if any(each.scalar == 0 for each in flags):
            return self.any(node)
        return self.any(node, self.builder.bind(lax.and_p, *flags))

    def _equals(self, x: Node, value: float) -> Node:
        return self.builder.bind(lax.eq_p, x, self.builder.literal(value, x.dtype))


def _ends_the_search(node: Node) -> bool:
    return node.is_constant or not node.is_float or (node.op not in _ARITHMETIC and node.op not in _REARRANGEMENTS)
