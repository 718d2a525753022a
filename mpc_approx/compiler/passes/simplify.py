"""Puts arithmetic into one form, so that the other rewrites have few cases to match. Some of it also saves traffic."""

from __future__ import annotations

import math

import numpy as np
from jax import lax

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node


def simplify(graph: Graph) -> Graph:
    return graph.rewritten(_simplify)


def scaled(node: Node) -> tuple[Node, float]:
    """The node as another one times a number."""
    if node.op == "mul" and node.is_float:
        for x, factor in node.inputs, node.inputs[::-1]:
            if factor.scalar is not None and x.shape == node.shape:
                return x, factor.scalar
    return node, 1.0


def unshaped(node: Node) -> Node:
    return node.inputs[0] if node.op == "reshape" else node


def unbroadcast(node: Node) -> Node:
    return node.inputs[0] if node.op == "broadcast_in_dim" else node


def _simplify(builder: Builder, node: Node) -> Node | None:
    if node.op in clear.ELEMENTWISE and not node.is_constant:
        return builder.broadcast(_arithmetic(builder, _before_broadcasts(builder, node)), node.shape)
    if node.op == "reshape":
        return builder.reshape(node.inputs[0], node.shape)
    if node.op == "transpose":
        return builder.transpose(node.inputs[0], node.params["permutation"])
    if node.op == "broadcast_in_dim":
        return builder.broadcast(node.inputs[0], node.shape)
    if node.op in ("dynamic_slice", "dynamic_update_slice", "gather"):
        return _with_known_indices(builder, node)
    return None


def _before_broadcasts(builder: Builder, node: Node) -> Node:
    """Does an elementwise operation once for all copies of its operands."""
    operands = [unbroadcast(x) if x.scalar is None else builder.literal(x.scalar, x.dtype) for x in node.inputs]
    if node.op in ("select_n", "clamp"):  # These two do not broadcast by themselves.
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        operands = [builder.broadcast(x, shape) for x in operands]
    return builder.bind(node.primitive, *operands, **node.params)


def _arithmetic(builder: Builder, node: Node) -> Node:
    op, first, last = node.op, node.inputs[0], node.inputs[-1]
    if op == "select_n" and first.scalar is not None:
        return node.inputs[1 + int(first.scalar)]
    if op in ("add", "sub") and last.scalar == 0:
        return first
    if op == "add" and first.scalar == 0:
        return last
    if not node.is_float:
        return node
    exponent = last.scalar if op == "pow" else node.params["y"] if op == "integer_pow" else None
    if exponent == 2:
        return builder.bind(lax.mul_p, first, first)
    if exponent in (0.5, -0.5):
        return builder.bind(lax.sqrt_p if exponent > 0 else lax.rsqrt_p, first)
    if (
        op == "pow" and exponent is not None and exponent in range(3, 9)
    ):  # SPU would take a logarithm and an exponential.
        return builder.bind(lax.integer_pow_p, first, y=int(exponent))
    if op == "div" and last.scalar and math.isfinite(last.scalar):
        return _arithmetic(builder, builder.bind(lax.mul_p, first, builder.literal(1 / last.scalar, node.dtype)))
    x, factor = scaled(node)
    if x is not node:
        inner, more = scaled(x)
        return builder.times(inner, factor * more) if 2**-30 < abs(factor * more) < 2**30 else node
    return node


def _with_known_indices(builder: Builder, node: Node) -> Node | None:
    """Indexing by constants is slicing, which other rewrites can see through."""
    x, *others = node.inputs
    indices = others[node.op == "dynamic_update_slice" :]
    if not all(index.is_constant for index in indices) or not node.size:
        return None
    if node.op == "gather":
        return _gather_as_slice(builder, node)
    sizes = node.shape if node.op == "dynamic_slice" else others[0].shape
    starts = [int(np.clip(i.value, 0, whole - size)) for i, whole, size in zip(indices, x.shape, sizes, strict=True)]
    if node.op == "dynamic_slice":
        return builder.slice(x, starts, np.add(starts, sizes).tolist())
    axes = [axis for axis, size in enumerate(sizes) if size != x.shape[axis]]
    if len(axes) != 1:
        return None if axes else others[0]
    axis, origin = axes[0], [0] * len(sizes)
    before = builder.slice(x, origin, [*x.shape[:axis], starts[axis], *x.shape[axis + 1 :]])
    after = builder.slice(x, [*origin[:axis], starts[axis] + sizes[axis], *origin[axis + 1 :]], x.shape)
    return builder.bind(lax.concatenate_p, *(part for part in (before, others[0], after) if part.size), dimension=axis)


def gathers_rows(node: Node) -> bool:
    """Whether a gather is `table[ids]`."""
    numbers, (table, ids) = node.params["dimension_numbers"], node.inputs
    offsets = tuple(range(len(ids.shape) - 1, len(node.shape)))
    layout = numbers.start_index_map, numbers.collapsed_slice_dims, numbers.offset_dims, node.params["slice_sizes"]
    return layout == ((0,), (0,), offsets, (1, *table.shape[1:]))


def _gather_as_slice(builder: Builder, node: Node) -> Node | None:
    x, indices = node.inputs
    values, sizes = indices.value.ravel().astype(int), list(node.params["slice_sizes"])
    starts = np.zeros(len(sizes), int)
    if len(indices.shape) == 1:
        starts[list(node.params["dimension_numbers"].start_index_map)] = values
    elif gathers_rows(node) and np.all(np.diff(values) == 1):
        starts[0], sizes[0] = values[0], len(values)
    else:
        return None
    if np.any(starts < 0) or np.any(starts + sizes > x.shape):
        return None
    return builder.reshape(builder.slice(x, starts.tolist(), (starts + sizes).tolist()), node.shape)
