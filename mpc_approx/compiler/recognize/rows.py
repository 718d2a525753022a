"""Finds hand-written normalisations and softmax."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

from jax import lax

from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.passes.simplify import scaled, unshaped
from mpc_approx.compiler.tracing.capture import inline_function
from mpc_approx.kernels.normalization import Normalize
from mpc_approx.kernels.rows import along_rows
from mpc_approx.kernels.softmax import MAX_ROW, Softmax

Axes = tuple[int, ...]


def recognize_rows(graph: Graph) -> Graph:
    return graph.rewritten(_inverse_root).rewritten(
        lambda builder, node: _normalization(builder, node) or _softmax(builder, node)
    )


def _inverse_root(builder: Builder, node: Node) -> Node | None:
    if node.op != "div" or unshaped(node.inputs[1]).op != "sqrt":
        return None
    x, root = node.inputs
    inverse = builder.reshape(builder.bind(lax.rsqrt_p, *unshaped(root).inputs), root.shape)
    return builder.broadcast(inverse, node.shape) if x.scalar == 1 else builder.bind(lax.mul_p, x, inverse)


def _either_way(node: Node, op: str) -> Iterator[tuple[Node, Node]]:
    if node.op == op:
        yield from ((node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0]))


def _reduction(node: Node, op: str) -> tuple[Node, Axes, float] | None:
    """Reads the node as a reduction times a number."""
    node, factor = scaled(unshaped(node))
    node = unshaped(node)
    return (node.inputs[0], tuple(node.params["axes"]), factor) if node.op == op else None


def _mean(node: Node) -> tuple[Node, Axes] | None:
    x, axes, factor = _reduction(node, "reduce_sum") or (node, (), 0)
    return (x, axes) if abs(factor * math.prod(x.shape[axis] for axis in axes) - 1) < 1e-5 else None


def _lines_up(statistic: Node, x: Node, axes: Axes) -> bool:
    """Whether each row of x meets its own statistic, and not that of another row."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return statistic.shape == kept or statistic.size == math.prod(kept) == 1


def _centred(node: Node, axes: Axes) -> Node | None:
    """The x of x − mean(x)."""
    if (
        node.op == "sub"
        and _mean(node.inputs[1]) == (node.inputs[0], axes)
        and _lines_up(node.inputs[1], node.inputs[0], axes)
    ):
        return node.inputs[0]
    return None


def _squared(node: Node) -> Node | None:
    return node.inputs[0] if node.op == "mul" and node.inputs[0] is node.inputs[1] else None


def _spread(node: Node) -> tuple[Node, Axes, bool] | None:
    """Reads the node as the mean square of some x, or as its variance (True)."""
    node = unshaped(node)
    node = next((unshaped(x) for x, zero in _either_way(node, "max") if zero.scalar == 0), node)
    squares, axes = _mean(node.inputs[0] if node.op == "sub" else node) or (node, ())
    x = _squared(squares)
    if x is None or not axes:
        return None
    if node.op == "sub":
        mean = _squared(unshaped(node.inputs[1]))
        return (x, axes, True) if mean and _mean(mean) == (x, axes) and node.shape == node.inputs[1].shape else None
    return _centred(x, axes) or x, axes, _centred(x, axes) is not None


def _normalization(builder: Builder, node: Node) -> Node | None:
    """rows·rsqrt(spread + epsilon), with a scale that may be multiplied into either factor first."""
    for rows, factor in _either_way(node, "mul") if node.is_secret else ():
        options: list[tuple[Node, Node, Node | None]] = [(rows, factor, None)]
        options += [(rows, inner, scale) for inner, scale in _either_way(factor, "mul")]
        options += [(inner, factor, scale) for inner, scale in _either_way(rows, "mul")]
        for values, inverse, scale in options:
            if unshaped(inverse).op != "rsqrt":
                continue
            inside = unshaped(unshaped(inverse).inputs[0])
            sums = [(spread, epsilon.scalar) for spread, epsilon in _either_way(inside, "add")]
            spread, epsilon = next((pair for pair in sums if pair[1] is not None), (inside, 0.0))
            x, axes, centre = _spread(spread) or (None, (), False)
            if x is None or not 0 <= epsilon <= 1 or not _lines_up(inverse, x, axes):  # type: ignore[operator]
                continue
            if x is (_centred(values, axes) if centre else values):
                y = _along(builder, Normalize(centre, epsilon), x, axes)  # type: ignore[arg-type]
                return builder.broadcast(y if scale is None else builder.bind(lax.mul_p, y, scale), node.shape)
    return None


def _softmax(builder: Builder, node: Node) -> Node | None:
    """exp(x)/sum(exp(x)), with or without the row's maximum taken off first."""
    if node.op != "div" or node.inputs[0].op != "exp" or not node.is_secret:
        return None
    exps, total = node.inputs
    summed, axes, factor = _reduction(total, "reduce_sum") or (None, (), 0)
    row = math.prod(exps.shape[axis] for axis in axes)
    if summed is not exps or factor != 1 or not _lines_up(total, exps, axes) or row > MAX_ROW:
        return None
    x = exps.inputs[0]
    if x.op == "sub" and x.inputs[0].shape == x.shape and _lines_up(x.inputs[1], x, axes):
        x = x.inputs[0]  # Softmax ignores any shift of a whole row.
    return _along(builder, Softmax(), x, axes)


def _along(builder: Builder, kernel: Any, x: Node, axes: Axes) -> Node:
    return inline_function(builder, functools.partial(_apply_along, kernel, axes), x)[0]


def _apply_along(kernel: Any, axes: Axes, x: Any) -> Any:
    return along_rows(kernel, [x], axes)
