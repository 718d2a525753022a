"""Patterns over the graph, so that a rewrite reads as what it looks for, beside what it puts there.

    @rule(op("div", var("x"), scalar("divisor"), dtype="float"))
    def multiply_by_the_reciprocal(builder: Builder, x: Node, divisor: float) -> Node | None:
        return builder.times(x, 1 / divisor) if divisor else None

    graph = rewrite(graph, multiply_by_the_reciprocal)

A name that appears twice in a pattern must stand for one node. The builder makes equal nodes once, so that is the same
as standing for equal expressions. `+`, `-`, `*` and `/` build patterns too, and a plain number matches itself.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType, SimpleNamespace
from typing import Any, Literal

import jax.numpy as jnp

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node

Dtype = Literal["float", "int", "bool"]
Role = Literal["constant", "public", "secret", "weight", "activation"]
Test = Callable[[Node], object]
Captures = dict[str, Any]

_DTYPES: dict[str, Test] = {
    "float": lambda node: node.is_float,
    "int": lambda node: jnp.issubdtype(node.dtype, jnp.integer),
    "bool": lambda node: node.dtype == bool,
}
_ROLES: dict[str, Test] = {
    "constant": lambda node: node.is_constant,
    "public": lambda node: not node.is_secret,
    "secret": lambda node: node.is_secret,
    # A secret is one of these two: the weights' owner can compute it alone, or it takes the parties.
    "weight": lambda node: node.is_weight,
    "activation": lambda node: node.is_secret and not node.is_weight,
}
_COMMUTATIVE = frozenset({"add", "mul", "max", "min", "and", "or", "xor", "eq", "ne"})


@dataclass(frozen=True, eq=False, kw_only=True)
class Pattern:
    """Matches any node that passes its tests. Subclasses also look at how the node is computed."""

    name: str | None = None
    tests: tuple[Test, ...] = ()

    @property
    def root_ops(self) -> frozenset[str] | None:
        """The operations that can match, or None for all. It lets `rewrite` skip most rules at most nodes."""
        return None

    def named(self, name: str) -> Pattern:
        """The same pattern, which also captures the node that it matches."""
        return _Either(options=(self,), name=name)

    def where(self, test: Test) -> Pattern:
        """The same pattern, for nodes that also pass a test."""
        return dataclasses.replace(self, tests=(*self.tests, test))

    def match(self, node: Node) -> SimpleNamespace | None:
        """The captures of the first way in which the node matches, as attributes."""
        return next(self.matches(node), None)

    def matches(self, node: Node) -> Iterator[SimpleNamespace]:
        """The captures of every way in which the node matches."""
        return (SimpleNamespace(**captures) for captures in self._bind(node, {}))

    def _bind(self, node: Node, captures: Captures) -> Iterator[Captures]:
        """Each extension of the captures so far under which the node matches."""
        if not self._fits(node) or not all(test(node) for test in self.tests):
            return
        if self.name is not None:
            captured = self._captured(node)
            if self.name in captures and captures[self.name] != captured:
                return
            captures = {**captures, self.name: captured}
        yield from self._bind_inside(node, captures)

    def _fits(self, node: Node) -> bool:
        return True

    def _captured(self, node: Node) -> Any:
        return node

    def _bind_inside(self, node: Node, captures: Captures) -> Iterator[Captures]:
        yield captures

    def __add__(self, other: Operand) -> Pattern:
        return op("add", self, other)

    def __radd__(self, other: float) -> Pattern:
        return op("add", other, self)

    def __sub__(self, other: Operand) -> Pattern:
        return op("sub", self, other)

    def __rsub__(self, other: float) -> Pattern:
        return op("sub", other, self)

    def __mul__(self, other: Operand) -> Pattern:
        return op("mul", self, other)

    def __rmul__(self, other: float) -> Pattern:
        return op("mul", other, self)

    def __truediv__(self, other: Operand) -> Pattern:
        return op("div", self, other)

    def __rtruediv__(self, other: float) -> Pattern:
        return op("div", other, self)

    def __neg__(self) -> Pattern:
        return op("neg", self)


Operand = Pattern | float


@dataclass(frozen=True, eq=False, kw_only=True)
class _Scalar(Pattern):
    def _fits(self, node: Node) -> bool:
        return node.scalar is not None

    def _captured(self, node: Node) -> Any:
        return node.scalar


@dataclass(frozen=True, eq=False, kw_only=True)
class _Operation(Pattern):
    ops: frozenset[str]
    operands: tuple[Pattern, ...]
    # Whether the node may have further operands, which are not looked at.
    open_ended: bool

    @property
    def root_ops(self) -> frozenset[str]:
        return self.ops

    def _fits(self, node: Node) -> bool:
        surplus = len(node.inputs) - len(self.operands)
        return node.op in self.ops and (surplus >= 0 if self.open_ended else surplus == 0)

    def _bind_inside(self, node: Node, captures: Captures) -> Iterator[Captures]:
        yield from _bind_each(self.operands, node.inputs, captures)
        if self.operands and node.op in _COMMUTATIVE and node.inputs[0] is not node.inputs[1]:
            yield from _bind_each(self.operands, node.inputs[::-1], captures)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Either(Pattern):
    options: tuple[Pattern, ...]

    @property
    def root_ops(self) -> frozenset[str] | None:
        ops: frozenset[str] = frozenset()
        for option in self.options:
            if option.root_ops is None:
                return None
            ops |= option.root_ops
        return ops

    def _bind_inside(self, node: Node, captures: Captures) -> Iterator[Captures]:
        for option in self.options:
            yield from option._bind(node, captures)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Behind(Pattern):
    """A pattern behind any number of these operations, which have one operand. The innermost reading comes first."""

    ops: frozenset[str]
    inner: Pattern

    @property
    def root_ops(self) -> frozenset[str] | None:
        return None if self.inner.root_ops is None else self.inner.root_ops | self.ops

    def _bind_inside(self, node: Node, captures: Captures) -> Iterator[Captures]:
        if node.op in self.ops:
            yield from self._bind_inside(node.inputs[0], captures)
        yield from self.inner._bind(node, captures)


def _bind_each(patterns: Sequence[Pattern], nodes: Sequence[Node], captures: Captures) -> Iterator[Captures]:
    if not patterns:
        yield captures
        return
    for extended in patterns[0]._bind(nodes[0], captures):
        yield from _bind_each(patterns[1:], nodes[1:], extended)


def _as_pattern(operand: Operand) -> Pattern:
    return operand if isinstance(operand, Pattern) else _Scalar(tests=(lambda node: node.scalar == operand,))


def _tests(dtype: Dtype | None, role: Role | None) -> tuple[Test, ...]:
    return (*([_DTYPES[dtype]] if dtype else []), *([_ROLES[role]] if role else []))


def var(name: str | None = None, *, dtype: Dtype | None = None, role: Role | None = None) -> Pattern:
    """Any node of this dtype and role."""
    return Pattern(name=name, tests=_tests(dtype, role))


def scalar(name: str | None = None, *, dtype: Dtype | None = None) -> Pattern:
    """A constant that is filled with one number. It captures that number, not the node."""
    return _Scalar(name=name, tests=_tests(dtype, None))


def op(
    ops: str | Collection[str],
    *operands: Operand | EllipsisType,
    name: str | None = None,
    dtype: Dtype | None = None,
    role: Role | None = None,
) -> Pattern:
    """One of these primitives, on these operands. A commutative one matches in either order.

    With no operands given, any will do; `...` at the end stands for any further ones. The dtype and role are the
    result's. Elementwise operands broadcast, so a captured one may be smaller than the result.
    """
    return _Operation(
        ops=frozenset([ops] if isinstance(ops, str) else ops),
        operands=tuple(_as_pattern(each) for each in operands if not isinstance(each, EllipsisType)),
        open_ended=not operands or operands[-1] is ...,
        name=name,
        tests=_tests(dtype, role),
    )


def kernel(
    kind: type | tuple[type, ...],
    *operands: Operand | EllipsisType,
    name: str | None = None,
    dtype: Dtype | None = None,
    role: Role | None = None,
) -> Pattern:
    """A kernel of this class or of a subclass. The rest is as for `op`."""
    call = op("mpc_kernel", *operands, name=name, dtype=dtype, role=role)
    return call.where(lambda node: isinstance(node.kernel, kind))


def either(*options: Operand) -> Pattern:
    """The first of these that leads to a match. `either(p + scalar("c"), p)` makes a step optional."""
    return _Either(options=tuple(map(_as_pattern, options)))


def reshaped(inner: Pattern) -> Pattern:
    """The pattern, with or without a reshape round it. The rule must check that the axes mean what it needs."""
    return _Behind(ops=frozenset({"reshape"}), inner=inner)


def broadcast(inner: Pattern) -> Pattern:
    """The pattern, with or without a broadcast round it."""
    return _Behind(ops=frozenset({"broadcast_in_dim"}), inner=inner)


def moved(inner: Pattern) -> Pattern:
    """The pattern behind any reshapes, transposes, broadcasts and slices."""
    return _Behind(ops=frozenset(clear.MOVES), inner=inner)


class Rule:
    """A pattern, and a function that builds a replacement for what it matches or returns None to decline.

    The function's parameters say what it gets: any captures by name, with the parameter's default for one that did not
    take part, and any of these:
      builder: makes the new nodes.
      root: the node that matched. Its operands are already rewritten.
      graph, original: the graph before this pass, and `root` as it was there, for looking up `graph.users`.
    """

    def __init__(self, pattern: Pattern, replace: Callable[..., Node | None]) -> None:
        self.pattern, self.replace = pattern, replace
        self._wanted = tuple(inspect.signature(replace).parameters)

    def apply(self, graph: Graph, root: Node, original: Node) -> Node | None:
        """The replacement from the first way of matching that the function accepts."""
        for captures in self.pattern._bind(root, {}):
            offered = {"builder": graph.builder, "root": root, "graph": graph, "original": original, **captures}
            replacement = self.replace(**{name: offered[name] for name in self._wanted if name in offered})
            if replacement is not None:
                return replacement
        return None


def rule(pattern: Pattern) -> Callable[[Callable[..., Node | None]], Rule]:
    """Makes the decorated function a `Rule` for this pattern."""
    return lambda replace: Rule(pattern, replace)


def rewrite(graph: Graph, *rules: Rule, repeat: bool = False) -> Graph:
    """One pass from the inputs to the outputs. At each node, the first rule that gives a replacement wins.

    With `repeat`, the replacement is offered to the rules again, until none applies or it stays the same.
    """
    by_op: dict[str, list[Rule]] = {}

    def replacement_for(node: Node, original: Node) -> Node:
        if node.op not in by_op:
            by_op[node.op] = [each for each in rules if node.op in (each.pattern.root_ops or [node.op])]
        replacements = (each.apply(graph, node, original) for each in by_op[node.op])
        return next(filter(None, replacements), node)

    def visit(_: Builder, node: Node, original: Node) -> Node:
        new = replacement_for(node, original)
        while repeat and new is not node:
            node, new = new, replacement_for(new, original)
        return new

    return graph.rewritten_knowing(visit)
