"""Moves a constant factor to where it is free: into a softmax or an exp, past a maximum, or out of an argmax.

A mask under such a factor, as in `softmax(logits / temperature)`, then meets no product at all.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from jax import lax

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node, in_order
from mpc_approx.compiler.passes.masks.levels import LARGE
from mpc_approx.compiler.passes.simplify import scaled
from mpc_approx.compiler.patterns import Rule, kernel, op, rewrite, rule, scalar, var
from mpc_approx.kernels.exponential import Exp
from mpc_approx.kernels.rows import compact
from mpc_approx.kernels.selection import Argmax
from mpc_approx.kernels.softmax import Softmax

# The softmax multiplies its input by a constant anyway. Outside this range, that constant or the input keeps too few
# digits.
_SMALLEST_SCALE, _LARGEST_SCALE = 1 / 32, 8
# Dividing every operand of these by a positive number divides the result by it.
_HOMOGENEOUS = {*clear.MOVES, "add", "sub", "neg", "max", "min", "select_n", "concatenate"}

_POSITIVE_MULTIPLE = var("x", dtype="float") * scalar("factor").where(lambda node: 0 < (node.scalar or 0) < math.inf)


def absorb_scales(graph: Graph, stays_a_kernel: Callable[[Node], bool]) -> Graph:
    """Only our own softmax takes a scale, so `stays_a_kernel` says whether the policy will choose it at a node."""
    softmax = kernel(Softmax, var("scores"), ...).where(lambda node: node.kernel.name == "softmax")
    into_softmax = Rule(softmax.where(stays_a_kernel), _into_softmax)
    return rewrite(graph, into_softmax, _into_exp, _out_of_argmax, _past_maximum, _past_floor)


@rule(kernel(Argmax, _POSITIVE_MULTIPLE))
def _out_of_argmax(builder: Builder, root: Node, x: Node) -> Node:
    return builder.with_inputs(root, [x])


@rule(op({"reduce_max", "reduce_min"}, _POSITIVE_MULTIPLE))
def _past_maximum(builder: Builder, graph: Graph, original: Node, root: Node, x: Node, factor: float) -> Node | None:
    is_only_reader = len(graph.users[original.inputs[0]]) == 1
    return builder.times(builder.with_inputs(root, [x]), factor) if is_only_reader else None


@rule(op("max", _POSITIVE_MULTIPLE.named("product"), scalar("floor")))
def _past_floor(
    builder: Builder, graph: Graph, original: Node, root: Node, product: Node, x: Node, factor: float, floor: float
) -> Node | None:
    """max(c·x, floor) is c·max(x, floor/c), where the floor removes an input's masks before they meet the product."""
    keeps_digits = floor == 0 or (floor < 0 and _SMALLEST_SCALE <= factor <= _LARGEST_SCALE and floor > -LARGE)
    is_only_reader = len(graph.users[original.inputs[root.inputs.index(product)]]) == 1
    if not keeps_digits or not is_only_reader or x.op not in {"input", *_HOMOGENEOUS} or root.is_constant:
        return None
    floored = builder.bind(lax.max_p, x, builder.literal(floor / factor, x.dtype))
    return builder.broadcast(builder.times(floored, factor), root.shape)


@rule(kernel(Exp, var("x") * scalar("factor")).where(lambda node: node.kernel.pending))
def _into_exp(builder: Builder, root: Node, x: Node, factor: float) -> Node | None:
    rate = root.kernel.rate * factor
    return builder.kernel(Exp(rate), x) if _SMALLEST_SCALE <= abs(rate) <= _LARGEST_SCALE else None


def _into_softmax(builder: Builder, root: Node, scores: Node) -> Node | None:
    """softmax(c·s + masks) is softmax with the scale c of s + masks/c. That repeats for a temperature round it."""
    scale = root.kernel.scale
    while (found := _common_factor(builder, scores)) and _SMALLEST_SCALE <= scale * found[1] <= _LARGEST_SCALE:
        scores, scale = found[0], scale * found[1]
    if scale == root.kernel.scale:
        return None
    return builder.kernel(dataclasses.replace(root.kernel, scale=scale), scores, *root.inputs[1:])


def _common_factor(builder: Builder, scores: Node) -> tuple[Node, float] | None:
    """The scores over c, and c, if each of their terms is a mask or carries the same factor c."""

    def is_term(node: Node) -> bool:
        return node.is_constant or node.is_weight or not node.is_float or node.op not in _HOMOGENEOUS

    steps = in_order([scores], skip=is_term)
    terms = dict.fromkeys(x for x in (scores, *(x for step in steps for x in step.inputs)) if is_term(x) and x.is_float)
    bare = {term: _unscaled(builder, term) for term in terms if not _is_mask(term)}
    factor, *others = {factor for _, factor in bare.values()} or {1.0}
    if others or factor == 1 or not _SMALLEST_SCALE <= factor <= _LARGEST_SCALE:
        return None
    divided = {term: bare[term][0] if term in bare else _divided_mask(builder, term, factor) for term in terms}
    for step in steps:
        divided[step] = builder.with_inputs(step, [divided.get(x, x) for x in step.inputs])
    return divided[scores], factor


def _is_mask(node: Node) -> bool:
    """A constant, or flags times a large number. Either can be divided at no cost."""
    return node.is_constant or abs(scaled(node)[1]) >= LARGE


def _divided_mask(builder: Builder, node: Node, divisor: float) -> Node:
    def divide(values: np.ndarray) -> np.ndarray:
        largest = np.finfo(node.dtype).max  # `finfo.min` must not turn into −inf.
        quotients = np.clip(values.astype(np.float64) / divisor, -largest, largest)
        return np.where(np.isinf(values), values, quotients).astype(node.dtype)

    if node.is_constant:
        return builder.literal(np.broadcast_to(divide(compact(node.value)), node.shape))
    flags, factor = scaled(node)
    return builder.times(flags, divide(np.array(factor)).item())


def _unscaled(builder: Builder, node: Node) -> tuple[Node, float]:
    """The node without the numbers that multiply it or the operands of its matrix product, and their product."""
    inner, factor = scaled(node)
    if node.is_weight or node.is_constant:
        return node, 1.0
    if inner is not node:
        bare, more = _unscaled(builder, inner)
        return bare, factor * more
    if node.op == "dot_general" and not any(x.is_weight for x in node.inputs):
        parts = [(x, 1.0) if x.op == "dot_general" else _unscaled(builder, x) for x in node.inputs]
    elif node.op in clear.MOVES:
        parts = [_unscaled(builder, node.inputs[0])]
    else:
        return node, 1.0
    return builder.with_inputs(node, [x for x, _ in parts]), math.prod(factor for _, factor in parts)
