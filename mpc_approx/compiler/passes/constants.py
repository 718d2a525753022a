"""Arithmetic with constants that SPU's encoding would spoil, or that stock SPU pays too much for."""

from __future__ import annotations

import math

import numpy as np
from jax import lax

from mpc_approx.circuit.format import MAX_SHIFT, Format
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.patterns import either, op, rewrite, rule, scalar, var
from mpc_approx.kernels.products import SMALL_FACTOR, Scale
from mpc_approx.kernels.rows import compact

_ULP = Format().ulp
# The relative error of the smallest factor that is left as it is.
_TOLERANCE = _ULP / SMALL_FACTOR

# What SPU computes, as opposed to the compiler or the weights' owner.
_X = var("x", dtype="float").where(lambda node: not node.is_constant and not node.is_weight)
_CONSTANT = var("constant", dtype="float", role="constant")
_BILINEAR = {"dot_general", "conv_general_dilated"}


def exact_constants(graph: Graph) -> Graph:
    return rewrite(graph, _times_number, _times_small_array, _product_with_small_matrix, _tiny_bound)


def invert_known_divisors(graph: Graph) -> Graph:
    """A division by a constant or a weight becomes a product. It runs before divisions get their kernel."""
    return rewrite(graph, _divide_by_known)


def reciprocal(builder: Builder, x: Node) -> Node:
    """1/x for a constant or a weight. It is 0 where x is, because an infinity could not be shared."""
    zero, one = (builder.broadcast(builder.literal(value, x.dtype), x.shape) for value in (0, 1))
    return builder.bind(lax.select_n_p, builder.bind(lax.eq_p, x, zero), builder.bind(lax.div_p, one, x), zero)


@rule(_X * scalar("factor"))
def _times_number(builder: Builder, root: Node, x: Node, factor: float) -> Node | None:
    is_moderate = SMALL_FACTOR <= abs(factor) <= 1 / SMALL_FACTOR
    if not math.isfinite(factor) or (is_moderate and not factor.is_integer()):
        return None
    return builder.broadcast(builder.kernel(Scale(factor), x), root.shape)


@rule(_X * _CONSTANT)
def _times_small_array(builder: Builder, root: Node, constant: Node) -> Node | None:
    """A vector scales each feature by itself, so each entry counts. In a table, such as of sines, the largest does."""
    values = compact(constant.value)
    is_vector = values.size == max(values.shape, default=1)
    counting = values if is_vector else np.abs(values).max(initial=0)
    if not _loses_digits(counting):
        return None
    return _in_two_parts(builder, root, constant)


@rule(either(op(_BILINEAR, _X, _CONSTANT), op(_BILINEAR, _CONSTANT, _X)))
def _product_with_small_matrix(builder: Builder, root: Node, constant: Node) -> Node | None:
    values = compact(constant.value)
    is_small = np.abs(values).max(initial=0) < SMALL_FACTOR
    return _in_two_parts(builder, root, constant) if is_small and _loses_digits(values) else None


@rule(_X / var("divisor").where(lambda node: node.is_constant or node.is_weight))
def _divide_by_known(builder: Builder, x: Node, divisor: Node) -> Node:
    """A weight may have any size, so its reciprocal always takes two parts. That costs a tenth of a division."""
    inverse = reciprocal(builder, divisor)
    product = builder.bind(lax.mul_p, x, inverse)
    if inverse.is_constant and not _loses_digits(compact(inverse.value)):
        return product
    return _in_two_parts(builder, product, inverse)


def _loses_digits(values: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.any(np.abs(np.fmod(values, _ULP)) > _TOLERANCE * np.abs(values)))


def _in_two_parts(builder: Builder, product: Node, factor: Node) -> Node:
    """The product with one operand split into what SPU can encode, and the rest scaled up until it can too."""
    units = builder.bind(lax.floor_p, builder.times(factor, 1 / _ULP))
    coarse = builder.times(units, _ULP)
    fine = builder.times(builder.bind(lax.sub_p, factor, coarse), 2.0**MAX_SHIFT)
    first, second = (
        builder.with_inputs(product, [part if x is factor else x for x in product.inputs]) for part in (coarse, fine)
    )
    return builder.bind(lax.add_p, first, builder.kernel(Scale(2.0**-MAX_SHIFT), second))


_TINY = scalar("bound", dtype="float").where(lambda node: 0 < abs(node.scalar or 0) < _ULP)
_POSITIVE, _NEGATIVE = _TINY.where(lambda node: node.value.max() > 0), _TINY.where(lambda node: node.value.max() < 0)
# The comparison that differs from each only where its operands are equal.
_COUNTERPARTS = {"lt": lax.le_p, "le": lax.lt_p, "gt": lax.ge_p, "ge": lax.gt_p}


@rule(
    either(
        op({"lt", "ge"}, _X, _POSITIVE),
        op({"gt", "le"}, _X, _NEGATIVE),
        op({"gt", "le"}, _POSITIVE, _X),
        op({"lt", "ge"}, _NEGATIVE, _X),
    )
)
def _tiny_bound(builder: Builder, root: Node, x: Node, bound: float) -> Node:
    """SPU encodes 1e-8 as 0, so x < 1e-8 would be false at 0. x ≤ the float before 1e-8 means the same, and is true."""
    nearer = builder.literal(np.nextafter(np.asarray(bound, x.dtype), np.zeros((), x.dtype)))
    operands = [each if each is x else nearer for each in root.inputs]
    return builder.broadcast(builder.bind(_COUNTERPARTS[root.op], *operands), root.shape)
