"""Leaves out the blocks of a softmax that a public mask hides, even where a secret mask is combined with it.

An entry counts as hidden only if interval arithmetic puts it further below its row than any product can make up.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node, in_order
from mpc_approx.compiler.patterns import kernel, moved, rewrite, rule, var
from mpc_approx.kernels.products import Scale
from mpc_approx.kernels.rows import compact
from mpc_approx.kernels.softmax import Softmax
from mpc_approx.kernels.spans import visible_spans

# A term of the scores that we know nothing about is taken to lie within the range of a product.
_UNKNOWN = 2.0**26
# Hidden entries lie at least this far below both 0 and the highest entry of their row.
_GAP = 4 * _UNKNOWN
# Half-precision models mask with this, the lowest number that they have.
_LOWEST_HALF = float(np.finfo(np.float16).min)
# Stands for infinity, so that intervals can be multiplied by 0 and subtracted.
_HUGE = 2.0**44
# In (1 − mask)·big, the mask is taken to hold zeros and ones.
_COMPLEMENT_TIMES_MASK = kernel(Scale, moved(1 - var())).where(lambda node: node.kernel.factor <= -_GAP)


class _Interval(NamedTuple):
    """Bounds on each entry, as arrays that broadcast to the node's shape. Booleans count as 0 and 1."""

    low: np.ndarray
    high: np.ndarray


def skip_hidden_scores(graph: Graph) -> Graph:
    return rewrite(graph, _skip)


@rule(kernel(Softmax, var("scores"), ...).where(lambda node: node.kernel.name == "softmax" and len(node.shape) > 1))
def _skip(builder: Builder, root: Node, scores: Node) -> Node | None:
    if root.kernel.spans or not root.size:
        return None
    high = np.atleast_1d(_bounds(scores, functools.partial(_term_of_scores, root.kernel.scale)).high)
    if len(root.inputs) > 1:
        high = np.where(_bounds(root.inputs[1], _any_value).high == 0, -np.inf, high)
    # A row that is all masked hides nothing, because its softmax is not zero. One that `where` excludes is zero.
    hidden = high <= np.minimum(high.max(-1, keepdims=True), 0) - _GAP
    spans = visible_spans(np.broadcast_to(~hidden, np.broadcast_shapes(hidden.shape, root.shape[-2:])))
    return builder.kernel(dataclasses.replace(root.kernel, spans=spans), *root.inputs)


def _bounds(root: Node, leaf: Callable[[Node], _Interval]) -> _Interval:
    """`leaf` bounds constants and what we cannot see into. In a sum of floats, it also bounds each condition."""
    known: dict[Node, _Interval] = {}

    def is_leaf(node: Node) -> bool:
        return node.is_constant or _step(node) is None or (root.is_float and node.dtype == bool)

    for node in in_order([root], skip=is_leaf):
        step = _step(node)
        assert step is not None
        known[node] = _Interval(*map(np.asarray, step(*(known.get(x) or leaf(x) for x in node.inputs))))
    return known.get(root) or leaf(root)


def _any_value(node: Node) -> _Interval:
    """Assumes nothing. A constant beyond the ring is only known to lie there."""
    if not node.is_constant:
        return _between(0, 1) if node.dtype == bool else _between(-2 * _HUGE, 2 * _HUGE)
    values = np.clip(compact(node.value).astype(np.float64), -_HUGE, _HUGE)
    return _Interval(np.where(values == -_HUGE, 2 * values, values), np.where(values == _HUGE, 2 * values, values))


def _term_of_scores(scale: float, node: Node) -> _Interval:
    if node.dtype == bool:
        return _bounds(node, _any_value)
    if not node.is_constant:
        return _between(-_UNKNOWN, _UNKNOWN)
    values = np.clip(compact(node.value).astype(np.float64), -_HUGE, _HUGE)
    is_half_mask = np.isclose(values * scale, _LOWEST_HALF, rtol=1e-6)
    if np.all(is_half_mask | (values == 0)):
        values = np.where(is_half_mask, -_HUGE, values)
    return _Interval(values, values)


def _between(low: float, high: float) -> _Interval:
    return _Interval(np.array(low, float), np.array(high, float))


def _step(node: Node) -> Callable[..., tuple[np.ndarray, np.ndarray]] | None:
    """How the node's bounds follow from those of its operands, if we know."""
    if _COMPLEMENT_TIMES_MASK.match(node):
        factor = _between(node.kernel.factor, node.kernel.factor)
        return lambda flags: _product(factor, _Interval(flags.low.clip(0, 1), flags.high.clip(0, 1)))
    if isinstance(node.kernel, Scale):
        return functools.partial(_product, _between(node.kernel.factor, node.kernel.factor))
    if node.kernel:
        return _product if node.kernel.name == "multiply" else None
    if node.op in (*clear.MOVES, "concatenate"):
        return functools.partial(_moved, node)
    if node.op == "convert_element_type":
        if node.dtype == bool:
            return lambda x: _STEPS["ne"](x, _between(0, 0))
        return (lambda x: x) if node.is_float or node.inputs[0].dtype == bool else None
    if node.op in ("and", "or", "not", "select_n") and node.inputs[0].dtype != bool:
        return None
    return _STEPS.get(node.op)


def _moved(node: Node, *operands: _Interval) -> tuple[np.ndarray, np.ndarray]:
    def move(*bounds: np.ndarray) -> np.ndarray:
        whole = [np.broadcast_to(bound, x.shape) for bound, x in zip(bounds, node.inputs, strict=True)]
        if node.op == "concatenate":
            return np.concatenate(whole, node.params["dimension"])
        return compact(clear.move(node.op, whole[0], node.params, node.shape))

    return move(*(x.low for x in operands)), move(*(x.high for x in operands))


def _product(a: _Interval, b: _Interval) -> tuple[np.ndarray, np.ndarray]:
    corners = [x * y for x, y in itertools.product(a, b)]
    return functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners)


def _select(which: _Interval, if_false: _Interval, if_true: _Interval) -> tuple[np.ndarray, np.ndarray]:
    def bound(either: np.ufunc, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.where(which.high == 0, first, np.where(which.low == 1, second, either(first, second)))

    return bound(np.minimum, if_false.low, if_true.low), bound(np.maximum, if_false.high, if_true.high)


def _negation(x: _Interval) -> _Interval:
    return _Interval(1.0 - x.high, 1.0 - x.low)


def _less(a: _Interval, b: _Interval) -> _Interval:
    return _Interval((a.high < b.low).astype(float), (a.low < b.high).astype(float))


def _lower(a: _Interval, b: _Interval) -> _Interval:
    return _Interval(np.minimum(a.low, b.low), np.minimum(a.high, b.high))


def _higher(a: _Interval, b: _Interval) -> _Interval:
    return _Interval(np.maximum(a.low, b.low), np.maximum(a.high, b.high))


_STEPS: dict[str, Callable[..., tuple[np.ndarray, np.ndarray]]] = {
    "add": lambda a, b: (a.low + b.low, a.high + b.high),
    "sub": lambda a, b: (a.low - b.high, a.high - b.low),
    "neg": lambda x: (-x.high, -x.low),
    "mul": _product,
    "min": _lower,
    "max": _higher,
    "select_n": _select,
    "and": _lower,
    "or": _higher,
    "not": _negation,
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "ge": lambda a, b: _negation(_less(a, b)),
    "le": lambda a, b: _negation(_less(b, a)),
    "ne": lambda a, b: _higher(_less(a, b), _less(b, a)),
    "eq": lambda a, b: _negation(_higher(_less(a, b), _less(b, a))),
}
