"""Rewrites what feeds a softmax: masks that could wrap the ring, the attention scale, and hidden scores."""

from __future__ import annotations

import collections
import dataclasses
import functools

import numpy as np
from jax import lax

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.passes.simplify import scaled
from mpc_approx.kernels.log_softmax import LogSoftmax
from mpc_approx.kernels.rows import compact
from mpc_approx.kernels.softmax import Softmax
from mpc_approx.kernels.spans import visible_spans

# Below any score, while hundreds of such masks still add up within the ring. SPU would saturate −inf at its very edge.
_MASK = 2.0**30
# The mildest value that models use as a mask.
_MILDEST_MASK = 1e4
# The softmax multiplies its input by a constant anyway. Smaller scales would leave that constant too few digits.
_SMALLEST_SCALE = 1 / 32


def tame_masks(graph: Graph) -> Graph:
    """Bounds every term of the scores' sum, and moves the attention scale into the softmax, where it is free."""

    def tame(builder: Builder, node: Node) -> Node | None:
        if not isinstance(node.kernel, Softmax):
            return None
        terms, scale = _terms(node.inputs[0]), 1.0
        # Products are small. Anything else may hold a saturated mask, and the ring has room for just one of those.
        risky = sorted((x for x in terms if x.op not in ("dot_general", "mul") and not x.kernel), key=lambda x: -x.size)
        replaced = {x: builder.bind(lax.max_p, x, builder.literal(-_MASK, x.dtype)) for x in risky[1:]}
        if len(terms) == 1 and not isinstance(node.kernel, LogSoftmax):
            bare, factor = _unscaled(builder, terms[0])
            if _SMALLEST_SCALE <= factor * node.kernel.scale <= 1:
                replaced, scale = {terms[0]: bare}, factor
        scores = _rebuilt(builder, node.inputs[0], replaced, 1 / scale)
        return builder.kernel(
            dataclasses.replace(node.kernel, scale=node.kernel.scale * scale), scores, *node.inputs[1:]
        )

    return graph.rewritten(tame)


def skip_hidden_scores(graph: Graph) -> Graph:
    """Leaves out the blocks of a softmax that a public mask hides, even where a secret mask is combined with it."""

    def skip(builder: Builder, node: Node) -> Node | None:
        if type(node.kernel) is not Softmax or node.kernel.spans or len(node.shape) < 2:
            return None
        hidden = _hidden(node.inputs[0], -_MILDEST_MASK / node.kernel.scale)
        hidden = hidden & ~hidden.all(-1, keepdims=True)  # Softmax of a row that is all masked is not zero.
        if len(node.inputs) > 1:
            hidden = hidden | _zero(node.inputs[1])
        spans = visible_spans(
            np.broadcast_to(~compact(hidden), np.broadcast_shapes(compact(hidden).shape, node.shape[-2:]))
        )
        return builder.kernel(dataclasses.replace(node.kernel, spans=spans), *node.inputs)

    return graph.rewritten(skip)


def _summands(node: Node) -> range:
    """Which operands end up added into the node."""
    if node.is_constant or not (node.op in ("add", "sub", "select_n") or node.op in clear.MOVES):
        return range(0)
    return range(node.op == "select_n", len(node.inputs))


def _is_scaled_mask(node: Node) -> bool:
    return abs(scaled(node)[1]) >= _MILDEST_MASK


def _terms(scores: Node) -> list[Node]:
    """The terms of a sum that are not plainly masks. One that is added more than once is listed twice."""

    @functools.cache
    def terms(node: Node) -> tuple[Node, ...]:
        if node.is_constant or _is_scaled_mask(node):
            return ()
        counts = collections.Counter(term for i in _summands(node) for term in terms(node.inputs[i]))
        return (
            tuple(term for term, count in counts.items() for _ in range(min(count, 2))) if _summands(node) else (node,)
        )

    return list(terms(scores))


def _rebuilt(builder: Builder, scores: Node, replaced: dict[Node, Node], stretch: float) -> Node:
    @functools.cache
    def rebuild(node: Node) -> Node:
        if node.is_constant:
            value = np.clip(compact(node.value).astype(np.float64) * stretch, -_MASK, _MASK)
            return builder.literal(np.broadcast_to(value.astype(node.dtype), node.shape))
        if _is_scaled_mask(node):
            x, factor = scaled(node)
            return builder.times(x, float(np.clip(factor * stretch, -_MASK, _MASK).round()))
        operands = [rebuild(x) if i in _summands(node) else x for i, x in enumerate(node.inputs)]
        return replaced.get(node) or builder.with_inputs(node, operands)

    return rebuild(scores)


def _unscaled(builder: Builder, node: Node) -> tuple[Node, float]:
    """The node without the numbers that multiply it, or the operands of its product, and those numbers' product."""
    inner, factor = scaled(node)
    if inner is not node:
        bare, more = _unscaled(builder, inner)
        return bare, factor * more
    if node.op == "dot_general" and not any(x.is_weight for x in node.inputs):
        parts = [(x, 1.0) if x.op == "dot_general" else _unscaled(builder, x) for x in node.inputs]
    elif node.op in clear.MOVES:
        parts = [_unscaled(builder, node.inputs[0])]
    else:
        return node, 1.0
    return builder.with_inputs(node, [x for x, _ in parts]), float(np.prod([factor for _, factor in parts]))


def _unknown(node: Node) -> np.ndarray:
    return np.broadcast_to(False, node.shape)


def _combined(node: Node, combine: np.ufunc, *parts: np.ndarray) -> np.ndarray:
    return np.broadcast_to(functools.reduce(combine, map(compact, parts)), node.shape)


def _zero(node: Node) -> np.ndarray:
    """Where the node is zero or false, whatever the inputs."""
    if node.is_constant:
        return np.broadcast_to(compact(node.value) == 0, node.shape)
    if node.op in clear.MOVES:
        return clear.move(node.op, _zero(node.inputs[0]), node.params, node.shape)
    if node.op in ("and", "mul"):
        return _combined(node, np.logical_or, *map(_zero, node.inputs))
    if node.op == "convert_element_type" or (node.op in ("gt", "ne") and node.inputs[1].scalar == 0):
        return _zero(node.inputs[0])
    return _unknown(node)


def _hidden(node: Node, threshold: float) -> np.ndarray:
    """Where the node holds a mask, whatever the inputs."""
    if node.is_constant:
        return np.broadcast_to(compact(node.value) <= threshold, node.shape)
    if node.op in clear.MOVES:
        return clear.move(node.op, _hidden(node.inputs[0], threshold), node.params, node.shape)
    if node.op == "add":
        return _combined(node, np.logical_or, *(_hidden(x, threshold) for x in node.inputs))
    if node.op == "sub" and node.inputs[1].is_constant:
        return _combined(
            node, np.logical_or, _hidden(node.inputs[0], threshold), -compact(node.inputs[1].value) <= threshold
        )
    if node.op == "select_n" and node.inputs[0].dtype == bool:
        which, if_false, if_true = node.inputs
        certainly_true = which.value if which.is_constant else _unknown(which)
        first = _combined(node, np.logical_and, _zero(which), _hidden(if_false, threshold))
        return _combined(
            node, np.logical_or, first, _combined(node, np.logical_and, certainly_true, _hidden(if_true, threshold))
        )
    return _unknown(node)
