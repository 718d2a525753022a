"""Finds hand-written normalisations and softmax by their structure.

The patterns find the steps. The rules then establish that all of them run over the same rows: that a factor is one over
the row's length, and that each row meets its own statistic.
"""

from __future__ import annotations

import functools
import math

from jax import Array, lax

from mpc_approx.circuit.primitive import Kernel
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.patterns import Pattern, either, op, reshaped, rewrite, rule, scalar, var
from mpc_approx.compiler.tracing.capture import inline_function
from mpc_approx.kernels.normalization import Normalize
from mpc_approx.kernels.rows import along_rows
from mpc_approx.kernels.softmax import MAX_ROW, Softmax

Axes = tuple[int, ...]

# How far length·(1/length) may be from 1 once the factor is rounded to float32.
_ROUNDING = 1e-6


def recognize_rows(graph: Graph) -> Graph:
    return rewrite(graph, _normalization, _softmax)


def _mean(of: Pattern, name: str) -> Pattern:
    """Captures the sum as `name`."""

    def divides_by_the_length(node: Node) -> bool:
        found = pattern.match(node)
        return found is not None and abs(found.factor * _row_length(found.total) - 1) < _ROUNDING

    pattern = reshaped(op("reduce_sum", name="total")) * scalar("factor")
    return reshaped((reshaped(op("reduce_sum", of, name=name)) * scalar()).where(divides_by_the_length))


def _square(of: Pattern) -> Pattern:
    return (of * var()).where(lambda node: node.inputs[0] is node.inputs[1])


_X = var("x", dtype="float", role="secret")
_CENTRED = (_X - _mean(_X, "total")).where(lambda node: node.shape == node.inputs[0].shape)
_ONE_PASS_VARIANCE = (_mean(_square(_X), "squares") - reshaped(_square(_mean(_X, "total")))).where(
    lambda node: node.inputs[0].shape == node.inputs[1].shape
)
_VARIANCE = reshaped(either(_mean(_square(_CENTRED.named("centred_inside")), "squares"), _ONE_PASS_VARIANCE))


def _normalized(rows: Pattern, spread: Pattern) -> Pattern:
    """rows/√(spread + epsilon), with a scale that may be multiplied into either side first."""
    spread = either(reshaped(op("max", spread, 0)), spread)
    inside = reshaped(either(spread + scalar("epsilon"), spread))
    root = reshaped(op("sqrt", inside))
    inverse = reshaped(either(op("rsqrt", inside), 1 / root)).named("statistic")
    divisor, scale = root.named("statistic"), var("scale")
    return either(
        rows * inverse, rows / divisor,
        rows * (inverse * scale), rows * (scale / divisor), (rows * scale) * inverse, (rows * scale) / divisor,
    )  # fmt: skip


@rule(either(_normalized(_CENTRED.named("centred"), _VARIANCE), _normalized(_X, _mean(_square(_X), "squares"))))
def _normalization(
    builder: Builder,
    root: Node,
    x: Node,
    squares: Node,
    statistic: Node,
    total: Node | None = None,
    centred: Node | None = None,
    centred_inside: Node | None = None,
    epsilon: float = 0.0,
    scale: Node | None = None,
) -> Node | None:
    axes = _axes(squares)
    means = [each.inputs[1] for each in (centred, centred_inside) if each is not None]
    if not 0 <= epsilon <= 1 or (total is not None and _axes(total) != axes):
        return None
    if not all(_lines_up(each, x, axes) for each in (statistic, *means)):
        return None
    y = _along(builder, Normalize(centred is not None, epsilon), x, axes)
    return builder.broadcast(y if scale is None else builder.bind(lax.mul_p, y, scale), root.shape)


_EXPS = op("exp", var("x"), name="exps", dtype="float", role="secret")
_TOTAL = reshaped(op("reduce_sum", _EXPS, name="total"))


@rule(either(_EXPS / _TOTAL.named("statistic"), _EXPS * reshaped(1 / _TOTAL).named("statistic")))
def _softmax(builder: Builder, x: Node, total: Node, statistic: Node) -> Node | None:
    """exp(x)/sum(exp(x)), with or without the row's maximum taken off first."""
    axes = _axes(total)
    if not _lines_up(statistic, x, axes) or not 0 < _row_length(total) <= MAX_ROW:
        return None
    shifted = (var("scores") - var("shift")).match(x)
    if shifted and shifted.scores.shape == x.shape and _lines_up(shifted.shift, x, axes):
        x = shifted.scores  # Softmax ignores any shift of a whole row.
    return _along(builder, Softmax(), x, axes)


def _axes(reduction: Node) -> Axes:
    return tuple(sorted(reduction.params["axes"]))


def _row_length(reduction: Node) -> int:
    return math.prod(reduction.inputs[0].shape[axis] for axis in _axes(reduction))


def _lines_up(statistic: Node, x: Node, axes: Axes) -> bool:
    """Whether each row of x meets its own statistic, and not that of another row."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return bool(axes) and (statistic.shape == kept or statistic.size == math.prod(kept) == 1)


def _along(builder: Builder, kernel: Kernel, x: Node, axes: Axes) -> Node:
    return inline_function(builder, functools.partial(_apply_along, kernel, axes), x)[0]


def _apply_along(kernel: Kernel, axes: Axes, x: Array) -> Array:
    return along_rows(kernel, [x], axes)
