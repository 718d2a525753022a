"""Finds norms, and products with a reciprocal or an inverse root.

Both hold a value that the format cannot: a sum of squares may be too large or too small for it, and the reciprocal of a
large number keeps few digits. So each is computed together with what is done to it next.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jax import lax

from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.passes.simplify import scaled, unshaped
from mpc_approx.compiler.patterns import either, kernel, op, reshaped, rewrite, rule, scalar, var
from mpc_approx.compiler.recognize.operands import as_rows, broadcasting, guard_of
from mpc_approx.kernels.division import Quotient
from mpc_approx.kernels.exponential import Exp
from mpc_approx.kernels.norms import Norm
from mpc_approx.kernels.powers import FineProduct, OverRoot, Sqrt

_X = var("x", dtype="float")
_SECRET = var("v", dtype="float", role="activation")
_SQUARE = _X * _X
_AT_LEAST = reshaped(op("max", var("sum"), scalar("least")))
_SCALED_SQUARE = (_X * scalar("factor")) * _X
# Adam's correction of its bias, 1 − 0.999^t.
_CORRECTED = var("sum") / reshaped(1 - kernel(Exp)).named("correction").where(lambda node: node.size == 1)
_GAIN = 2.0**7
# A weight must leave its root and inverse root room in a product, and so must its ratio to an offset's weight.
_MAX_WEIGHT, _MAX_WEIGHT_RATIO = 2.0**36, 2.0**18
_MAX_TERMS = 1024
# A cosine's denominator may ignore an epsilon up to this: that is two norms of 30 units of resolution.
_NEGLIGIBLE = 2.0**-26


class _Term(NamedTuple):
    """weight·node. The node has as many elements as the sum that it is part of, or is a scalar."""

    weight: float
    node: Node


@dataclass(frozen=True)
class _Squares:
    """Σx² over some axes, or over none."""

    x: Node
    axes: tuple[int, ...]

    @staticmethod
    def of(node: Node) -> _Squares | None:
        if found := _SQUARE.match(node):
            return _Squares(found.x, ())
        if found := op("reduce_sum", _SQUARE).match(node):
            return _Squares(found.x, tuple(node.params["axes"]))
        if found := op("dot_general", _X, _X).match(node):
            (summed, other_summed), (stacked, other_stacked) = node.params["dimension_numbers"]
            in_order = list(stacked) == [axis for axis in range(len(found.x.shape)) if axis not in summed]
            if in_order and (summed, stacked) == (other_summed, other_stacked):
                return _Squares(found.x, tuple(summed))
        return None


def recognize_roots(graph: Graph) -> Graph:
    graph = rewrite(graph, _cosine)
    # A constant factor waits for the second pass. Taken first, it would hide the reciprocal from an array outside it.
    return rewrite(rewrite(graph, _array_times_reciprocal, _over_root), _number_times_reciprocal, _sqrt)


def square_root(builder: Builder, v: Node) -> Node:
    if norm := _as_norm(builder, v):
        return norm
    if (found := _AT_LEAST.match(v)) and found.least >= 0 and (norm := _as_norm(builder, found.sum)):
        least = builder.literal(math.sqrt(found.least), v.dtype)
        return builder.reshape(builder.bind(lax.max_p, norm, least), v.shape)
    # Adam divides its second moment by a small number. The root of the moment alone keeps few digits unless magnified.
    if (found := _CORRECTED.match(v)) and (norm := _as_norm(builder, found.sum, gain=_GAIN)):
        return builder.times(broadcasting(builder, OverRoot(), norm, found.correction), 1 / _GAIN)
    return builder.kernel(Sqrt(guard_of(v)), v)


def over_root(builder: Builder, x: Node, v: Node) -> Node:
    """x/√v."""
    if x.size <= v.size and (norm := _as_norm(builder, v, numerator=builder.broadcast(x, v.shape))):
        return norm
    if (root := square_root(builder, v)).kind != "sqrt":
        return quotient(builder, x, root)
    if x.size > v.size:  # One inverse root serves many products. Magnified, it has digits enough for any v.
        magnified = over_root(builder, builder.literal(FineProduct.MAGNIFICATION, v.dtype), v)
        return broadcasting(builder, FineProduct(), x, magnified)
    return broadcasting(builder, OverRoot(guard_of(v)), x, v)


def quotient(builder: Builder, x: Node, divisor: Node, power: int = 1) -> Node:
    return broadcasting(builder, Quotient(power, guard_of(divisor, may_be_negative=True)), x, divisor)


def _as_norm(builder: Builder, v: Node, numerator: Node | None = None, gain: float = 1.0) -> Node | None:
    """gain·√v, or numerator/√v, if v is a sum that holds squares."""
    terms = [_Term(weight * gain**2, node) for weight, node in _terms(builder, v)]
    squares = {term: found for term in terms if term.node.is_secret and (found := _Squares.of(term.node))}
    weight = next((term.weight for term in squares), 0.0)
    if not 1 / _MAX_WEIGHT <= weight <= _MAX_WEIGHT:
        return None
    column = (*v.shape, 1)
    rows, offsets, epsilon = [], [], 0.0
    for term in terms:
        if term in squares and term.weight == weight:
            rows.append(as_rows(builder, squares[term].x, squares[term].axes))
        elif term.node.scalar is not None:
            epsilon += term.weight * term.node.scalar
        else:
            offsets.append(_Term(term.weight, builder.reshape(term.node, column)))
    if len(offsets) > 1:
        parts = (builder.times(node, each) for each, node in offsets)
        offsets = [_Term(1.0, functools.reduce(functools.partial(builder.bind, lax.add_p), parts))]
    offset_weight = offsets[0].weight if offsets else 0.0
    if not 0 <= epsilon / weight <= _MAX_WEIGHT or abs(offset_weight / weight) > _MAX_WEIGHT_RATIO:
        return None
    rows = [builder.reshape(x, (*v.shape, x.shape[-1])) for x in rows]
    operands = [builder.bind(lax.concatenate_p, *rows, dimension=len(v.shape)) if len(rows) > 1 else rows[0]]
    operands += [builder.reshape(numerator, column)] if numerator else []
    operands += [offsets[0].node] if offset_weight else []
    norm = Norm(weight, epsilon, offset_weight, inverse=numerator is not None)
    return builder.reshape(builder.kernel(norm, *operands), v.shape)


def _terms(builder: Builder, total: Node) -> Iterator[_Term]:
    """The total as a weighted sum, read through additions, constant factors and reshapes."""
    waiting, opened = [_Term(1.0, total)], 0
    while waiting:
        weight, node = waiting.pop()
        inner, factor = scaled(node)
        opened += 1
        if node.is_constant or opened > _MAX_TERMS:
            yield _Term(weight, node)
        elif inner is not node:
            waiting.append(_Term(weight * factor, inner))
        elif node.op == "reshape" or (node.op == "reduce_sum" and node.size == node.inputs[0].size):
            waiting.append(_Term(weight, node.inputs[0]))
        elif found := _SCALED_SQUARE.match(node):
            yield _Term(weight * found.factor, builder.bind(lax.mul_p, found.x, found.x))
        elif node.op == "add":
            operands = (x if x.scalar is not None else builder.broadcast(x, node.shape) for x in node.inputs[::-1])
            waiting += [_Term(weight, x) for x in operands]
        else:
            yield _Term(weight, node)


_RECIPROCAL = either(
    op("rsqrt", _SECRET, name="reciprocal"),
    op("div", scalar("numerator"), _SECRET, name="reciprocal"),
    op("integer_pow", _SECRET, name="reciprocal").where(lambda node: node.params["y"] in (-1, -2)),
)
_SCALED_RECIPROCAL = reshaped(either(reshaped(_RECIPROCAL) * scalar("factor"), _RECIPROCAL)).named("operand")


def _times_reciprocal(
    builder: Builder, x: Node, operand: Node, reciprocal: Node, v: Node, numerator: float = 1.0, factor: float = 1.0
) -> Node:
    v = builder.reshape(v, operand.shape)
    # A factor above 1 goes first and one below 1 last, so that neither magnifies a rounding error.
    before, after = (numerator * factor, 1.0) if abs(numerator * factor) > 1 else (1.0, numerator * factor)
    x = builder.times(x, before)
    if reciprocal.op == "rsqrt":
        return builder.times(over_root(builder, x, v), after)
    if reciprocal.op == "div" and unshaped(v).op == "sqrt":
        return builder.times(over_root(builder, x, builder.reshape(unshaped(v).inputs[0], v.shape)), after)
    if reciprocal.op == "div" and x.size > v.size and not guard_of(v):
        # The program takes one reciprocal for many products to save traffic, so it keeps that, with more digits.
        magnified = quotient(builder, builder.literal(FineProduct.MAGNIFICATION, v.dtype), v)
        return builder.times(broadcasting(builder, FineProduct(), x, magnified), after)
    return builder.times(quotient(builder, x, v, -reciprocal.params.get("y", -1)), after)


_array_times_reciprocal = rule(_X.where(lambda node: node.scalar is None) * _SCALED_RECIPROCAL)(_times_reciprocal)
_number_times_reciprocal = rule(
    _X.where(lambda node: node.scalar is not None and abs(node.scalar) > 1) * _SCALED_RECIPROCAL
)(_times_reciprocal)


@rule(_X.where(lambda node: node.scalar is None) / reshaped(op("sqrt", _SECRET)).named("divisor"))
def _over_root(builder: Builder, x: Node, divisor: Node, v: Node) -> Node:
    return over_root(builder, x, builder.reshape(v, divisor.shape))


@rule(op("sqrt", _SECRET).where(lambda node: node.size))
def _sqrt(builder: Builder, v: Node) -> Node:
    return square_root(builder, v)


_NORMS = reshaped(op("sqrt", reshaped(var("squares")))).named("norm") * reshaped(op("sqrt")).named("other_norm")
_DOT = either(op("reduce_sum", (var() * var()).named("product")), op("dot_general")).named("dot")


@rule(_DOT / either(_NORMS + scalar("epsilon"), op("max", _NORMS, scalar("epsilon")), _NORMS))
def _cosine(
    builder: Builder,
    root: Node,
    dot: Node,
    squares: Node,
    norm: Node,
    other_norm: Node,
    product: Node | None = None,
    epsilon: float = 0.0,
) -> Node | None:
    """a·b/(‖a‖·‖b‖) as (a/‖a‖)·b/‖b‖, in which no step is of the size of a square."""
    found, operands = _Squares.of(squares), (product or dot).inputs
    if found is None or found.x not in operands or not 0 <= epsilon <= _NEGLIGIBLE or dot.shape != root.shape:
        return None
    a, side = found.x, operands.index(found.x)
    if not a.is_secret or a.is_weight or _axes_in_dot(dot, product, side) != (found.axes, _at_rank(norm.shape, dot)):
        return None
    own_norm = builder.reshape(norm, [1 if axis in found.axes else size for axis, size in enumerate(a.shape)])
    units = [quotient(builder, a, own_norm) if i == side else x for i, x in enumerate(operands)]
    dot = builder.with_inputs(dot, [builder.with_inputs(product, units)] if product else units)
    return builder.bind(lax.div_p, dot, other_norm)


def _at_rank(shape: tuple[int, ...], dot: Node) -> tuple[int, ...]:
    return shape or (1,) * len(dot.shape)


def _axes_in_dot(dot: Node, product: Node | None, side: int) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The summed axes of one operand, and the shape of its other axes in the result, if they keep their order."""
    if product:
        a, summed = product.inputs[side], tuple(dot.params["axes"])
        is_whole = len(a.shape) == len(product.shape) and all(a.shape[axis] == product.shape[axis] for axis in summed)
        return (summed, tuple(size for axis, size in enumerate(a.shape) if axis not in summed)) if is_whole else None
    a, (summed, stacked) = dot.inputs[side], (tuple(each[side]) for each in dot.params["dimension_numbers"])
    free = [axis for axis in range(len(a.shape)) if axis not in (*summed, *stacked)]
    if [*stacked, *free] != sorted([*stacked, *free]):
        return None
    own, others = [a.shape[axis] for axis in free], [1] * (len(dot.shape) - len(stacked) - len(free))
    return summed, (*(a.shape[axis] for axis in stacked), *(own + others if side == 0 else others + own))
