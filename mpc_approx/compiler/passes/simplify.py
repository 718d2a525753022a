"""Puts arithmetic into one form, so that the other rewrites have few cases to match. Some of it also saves traffic.

Afterwards, an elementwise operation runs before its operands are broadcast, x/c is x·(1/c), x² is x·x, a chain of
constant factors is one, and indexing by constants is slicing.
"""

from __future__ import annotations

import numpy as np
from jax import lax

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.patterns import either, op, rewrite, rule, scalar, var

_X, _FLOAT = var("x"), var("x", dtype="float")
_MULTIPLE = _FLOAT * scalar("factor")
# Beyond this, SPU's logarithm and exponential are cheaper than repeated products.
_LARGEST_POWER = 8


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, *_LAYOUT, *_ARITHMETIC, _product_without_a_sum, *_INDEXING, repeat=True)


def scaled(node: Node) -> tuple[Node, float]:
    """The node as another one of its shape, times a number."""
    found = _MULTIPLE.match(node)
    return (found.x, found.factor) if found and found.x.shape == node.shape else (node, 1.0)


def unshaped(node: Node) -> Node:
    return node.inputs[0] if node.op == "reshape" else node


def unbroadcast(node: Node) -> Node:
    return node.inputs[0] if node.op == "broadcast_in_dim" else node


@rule(op("reshape", _X))
def _merge_reshapes(builder: Builder, root: Node, x: Node) -> Node:
    return builder.reshape(x, root.shape)


@rule(op("transpose", _X))
def _merge_transposes(builder: Builder, root: Node, x: Node) -> Node:
    return builder.transpose(x, root.params["permutation"])


@rule(op("broadcast_in_dim", _X))
def _merge_broadcasts(builder: Builder, root: Node, x: Node) -> Node:
    return builder.broadcast(x, root.shape)


@rule(op(clear.ELEMENTWISE).where(lambda node: not node.is_constant))
def _before_broadcasts(builder: Builder, graph: Graph, root: Node) -> Node | None:
    """Does an elementwise operation once for all copies of its operands."""
    operands = [unbroadcast(x) if x.scalar is None else builder.literal(x.scalar, x.dtype) for x in root.inputs]
    if root.op in ("select_n", "clamp"):  # These two do not broadcast by themselves.
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        operands = [builder.broadcast(x, shape) for x in operands]
    if tuple(operands) == root.inputs:
        return None
    small = builder.bind(root.primitive, *operands, **root.params)
    # No rule would be offered the operation once it is behind the broadcast.
    while simpler := next(filter(None, (each.apply(graph, small, small) for each in _ARITHMETIC)), None):
        small = simpler
    return builder.broadcast(small, root.shape)


@rule(op("select_n", scalar("which"), ...))
def _known_choice(root: Node, which: int) -> Node:
    cases = root.inputs[1:]
    return cases[int(np.clip(which, 0, len(cases) - 1))]


@rule(either(_X + 0, _X - 0, _X * 1, op("or", _X, 0), op("and", var("x", dtype="bool"), 1)))
def _neutral_operand(builder: Builder, root: Node, x: Node) -> Node:
    return builder.broadcast(x, root.shape)


@rule(either(op("and", var(), 0, dtype="bool"), op("or", var(), 1, dtype="bool")))
def _deciding_operand(builder: Builder, root: Node) -> Node:
    return builder.broadcast(builder.literal(root.op == "or"), root.shape)


@rule(either(op("pow", _FLOAT, scalar("exponent")), op("integer_pow", _FLOAT)))
def _known_power(builder: Builder, root: Node, x: Node, exponent: float | None = None) -> Node | None:
    exponent = root.params["y"] if exponent is None else exponent
    if exponent == 2:
        power = builder.bind(lax.mul_p, x, x)
    elif exponent == -1:
        power = builder.bind(lax.div_p, builder.literal(1, x.dtype), x)
    elif exponent in (0.5, -0.5):
        power = builder.bind(lax.sqrt_p if exponent > 0 else lax.rsqrt_p, x)
    elif root.op == "pow" and exponent in range(3, _LARGEST_POWER + 1):
        power = builder.bind(lax.integer_pow_p, x, y=int(exponent))
    else:
        return None
    return builder.broadcast(power, root.shape)


@rule((_FLOAT / scalar("divisor")).where(lambda node: not node.is_constant))
def _divide_by_number(builder: Builder, root: Node, x: Node, divisor: float) -> Node | None:
    if divisor == 0 or not _is_normal(1 / divisor, root):
        return None
    return builder.broadcast(builder.times(x, 1 / divisor), root.shape)


@rule((_MULTIPLE * scalar("more")).where(lambda node: not node.is_constant))
def _merge_factors(builder: Builder, root: Node, x: Node, factor: float, more: float) -> Node | None:
    """One product is cheaper than two, and x·1e-6·1e6 keeps its digits."""
    return builder.broadcast(builder.times(x, factor * more), root.shape) if _is_normal(factor * more, root) else None


@rule(either(op("dot_general", _X, scalar("factor")), op("dot_general", scalar("factor"), _X)))
def _product_without_a_sum(builder: Builder, root: Node, x: Node, factor: float) -> Node | None:
    """An `einsum` that only multiplies by equal numbers, as BERT does with its mask of heads."""
    summed, stacked = root.params["dimension_numbers"]
    if summed[0] or x.size != root.size or x.dtype != root.dtype:
        return None
    first = stacked[root.inputs.index(x)]
    moved = builder.transpose(x, [*first, *(axis for axis in range(len(x.shape)) if axis not in first)])
    return builder.times(builder.reshape(moved, root.shape), factor)


def _is_normal(factor: float, node: Node) -> bool:
    """Whether the node's dtype holds the factor with all its digits. 0·finfo.min·2 is 0, but 0·−inf is NaN."""
    limits = np.finfo(node.dtype)
    return float(limits.tiny) <= abs(factor) <= float(limits.max)


def _has_known_starts(node: Node) -> bool:
    starts = node.inputs[2:] if node.op == "dynamic_update_slice" else node.inputs[1:]
    return node.size > 0 and all(start.is_constant for start in starts)


def _clamped(starts: tuple[Node, ...], x: Node, window: Node) -> list[int]:
    """A dynamic slice moves its window until it lies inside the array."""
    room = np.subtract(x.shape, window.shape)
    return [int(np.clip(start.value, 0, last)) for start, last in zip(starts, room, strict=True)]


@rule(op("dynamic_slice", _X, ...).where(_has_known_starts))
def _known_slice(builder: Builder, root: Node, x: Node) -> Node:
    starts = _clamped(root.inputs[1:], x, root)
    return builder.slice(x, starts, np.add(starts, root.shape).tolist())


@rule(op("dynamic_update_slice", _X, var("update"), ...).where(_has_known_starts))
def _known_update(builder: Builder, root: Node, x: Node, update: Node) -> Node | None:
    """An update along one axis is a concatenation."""
    partial_axes = [axis for axis, size in enumerate(update.shape) if size != x.shape[axis]]
    if not partial_axes:
        return update
    if len(partial_axes) > 1:
        return None
    (axis,) = partial_axes

    def part(start: int, stop: int) -> Node:
        starts, stops = [0] * len(x.shape), list(x.shape)
        starts[axis], stops[axis] = start, stop
        return builder.slice(x, starts, stops)

    start = _clamped(root.inputs[2:], x, update)[axis]
    parts = part(0, start), update, part(start + update.shape[axis], x.shape[axis])
    return builder.bind(lax.concatenate_p, *(each for each in parts if each.size), dimension=axis)


@rule(op("gather", _X, var("indices")).where(_has_known_starts))
def _known_gather(builder: Builder, root: Node, x: Node, indices: Node) -> Node | None:
    """One window, or a run of rows, is a slice. Out of bounds, the gather's mode decides, so it stays."""
    values, sizes = indices.value.ravel().astype(int), list(root.params["slice_sizes"])
    starts = np.zeros(len(sizes), int)
    if len(indices.shape) == 1:
        starts[list(root.params["dimension_numbers"].start_index_map)] = values
    elif _gathers_rows(root) and np.all(np.diff(values) == 1):
        starts[0], sizes[0] = values[0], len(values)
    else:
        return None
    if np.any(starts < 0) or np.any(starts + sizes > x.shape):
        return None
    return builder.reshape(builder.slice(x, starts.tolist(), (starts + sizes).tolist()), root.shape)


def _gathers_rows(node: Node) -> bool:
    """Whether a gather is `table[ids]`."""
    numbers, (table, ids) = node.params["dimension_numbers"], node.inputs
    offsets = tuple(range(len(ids.shape) - 1, len(node.shape)))
    layout = numbers.start_index_map, numbers.collapsed_slice_dims, numbers.offset_dims, node.params["slice_sizes"]
    return layout == ((0,), (0,), offsets, (1, *table.shape[1:]))


_LAYOUT = (_merge_reshapes, _merge_transposes, _merge_broadcasts, _before_broadcasts)
_ARITHMETIC = (_known_choice, _neutral_operand, _deciding_operand, _known_power, _divide_by_number, _merge_factors)
_INDEXING = (_known_slice, _known_update, _known_gather)
