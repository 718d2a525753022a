"""Finds reads and writes at secret indices, which SPU's own would leak, and one-hots."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np
from jax import lax

from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.indexing import Read, Windows, Write
from mpc_approx.compiler.patterns import Rule, broadcast, op, rewrite, rule, var
from mpc_approx.compiler.tracing.capture import inline_function
from mpc_approx.kernels.lookup import OneHot

_SCATTERS = ("scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max")
_DYNAMIC = ("dynamic_slice", "dynamic_update_slice")
# The operands of each indexing primitive that hold its indices.
_INDICES = {
    "gather": slice(1, 2),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    **dict.fromkeys(_SCATTERS, slice(1, 2)),
}


def has_secret_index(node: Node) -> bool:
    return node.op in _INDICES and any(index.is_secret for index in node.inputs[_INDICES[node.op]])


def recognize_indexing(graph: Graph) -> Graph:
    """Makes pending kernels, which the policy then counts."""
    return rewrite(graph, _one_hot, *indexing_rules(None))


def indexing_rules(choice: str | None) -> list[Rule]:
    """Rules that replace all indexing at secret indices by kernels with this choice."""
    at_secret_indices = op(_INDICES).where(has_secret_index)
    return [
        Rule(at_secret_indices.where(lambda node: not node.size), _nothing),
        Rule(op("gather", role="secret").where(lambda node: node.size), functools.partial(_gather, choice)),
        Rule(op(_SCATTERS).where(has_secret_index), functools.partial(_scatter, choice)),
        Rule(op(_DYNAMIC).where(has_secret_index), functools.partial(_dynamic_window, choice)),
    ]


_EQUALS_PLACE = op("eq", broadcast(var("ids", dtype="int", role="secret")), var("places", role="constant"))


@rule(op("convert_element_type", _EQUALS_PLACE))
def _one_hot(builder: Builder, root: Node, ids: Node, places: Node) -> Node | None:
    """(ids[..., None] == arange(n)).astype(dtype)"""
    if not root.shape or not root.size or ids.shape != (*root.shape[:-1], 1):
        return None
    if not np.all(places.value == np.arange(root.shape[-1])):
        return None
    return builder.kernel(OneHot(root.shape[-1], root.dtype), builder.reshape(ids, ids.shape[:-1]))


def _nothing(builder: Builder, root: Node) -> Node:
    return builder.literal(np.zeros(root.shape, root.dtype))


def _gather(choice: str | None, builder: Builder, root: Node) -> Node | None:
    (operand, indices), numbers = root.inputs, root.params["dimension_numbers"]
    windows = Windows(
        tuple(root.params["slice_sizes"]), numbers.start_index_map, numbers.offset_dims, numbers.collapsed_slice_dims
    )
    windows = _with_known_columns(windows, operand, indices)
    if windows.varying and not indices.is_secret:  # With no varying axis, a gather only moves elements.
        return None
    fill = root.params["fill_value"] if root.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP else None
    if fill is not None:
        # The ring has no NaN, which is the default for floats. There the index is clamped, which costs nothing.
        fill = None if math.isnan(fill) else np.asarray(fill, root.dtype).item()
    return inline_function(builder, Read(windows, fill, not operand.is_secret, choice), operand, indices)[0]


def _scatter(choice: str | None, builder: Builder, root: Node) -> Node | None:
    (operand, indices, updates), numbers = root.inputs, root.params["dimension_numbers"]
    if root.op == "scatter" and root.params["update_jaxpr"] is not None:  # `.at[].apply`, which the audit refuses.
        return None
    if not updates.size:
        return operand
    lengths = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    sizes = tuple(1 if axis in numbers.inserted_window_dims else next(lengths) for axis in range(len(operand.shape)))
    windows = Windows(
        sizes, numbers.scatter_dims_to_operand_dims, numbers.update_window_dims, numbers.inserted_window_dims
    )
    clip = root.params["mode"] == lax.GatherScatterMode.CLIP
    write = Write(_with_known_columns(windows, operand, indices), root.op, clip, root.params["unique_indices"], choice)
    return inline_function(builder, write, *root.inputs)[0]


def _dynamic_window(choice: str | None, builder: Builder, root: Node) -> Node:
    """`dynamic_slice` and `dynamic_update_slice` are a gather and a scatter of one window, which they clip."""
    operand, is_read = root.inputs[0], root.op == "dynamic_slice"
    window = root if is_read else root.inputs[1]
    starts = root.inputs[_INDICES[root.op]]
    axes = tuple(axis for axis, size in enumerate(window.shape) if size < operand.shape[axis])
    if not axes or not window.size:
        return window if not is_read and window.size else operand
    indices = builder.bind(lax.concatenate_p, *(builder.reshape(starts[axis], (1,)) for axis in axes), dimension=0)
    windows = Windows(window.shape, axes, tuple(range(len(window.shape))), ())
    if is_read:
        read = Read(_with_known_columns(windows, operand, indices), None, not operand.is_secret, choice)
        return inline_function(builder, read, operand, indices)[0]
    return inline_function(builder, Write(windows, "scatter", True, True, choice), operand, indices, window)[0]


def _with_known_columns(windows: Windows, operand: Node, indices: Node) -> Windows:
    """Notes the columns that need no lookup, because they hold one number or count along an axis."""
    batched: dict[int, int] = {}
    fixed: dict[int, int] = {}
    for axis, column in zip(windows.columns, np.moveaxis(_known_entries(indices), -1, 0), strict=True):
        first, last_start = column.flat[0], operand.shape[axis] - windows.sizes[axis]
        if np.all(column == first) and 0 <= first <= last_start:
            fixed[axis] = int(first)
        elif windows.sizes[axis] == 1:
            for along, counting in enumerate(np.indices(column.shape, sparse=True)):
                is_free = along not in batched.values() and counting.size == operand.shape[axis]
                if is_free and np.all(column == counting):
                    batched[axis] = along
    return dataclasses.replace(windows, batched=tuple(batched.items()), fixed=tuple(fixed.items()))


def _known_entries(node: Node) -> np.ndarray:
    """The value of an array of indices, with NaN wherever it depends on an input."""
    if node.is_constant:
        return node.value.astype(np.float64)
    if node.op in clear.MOVES:
        return clear.move(node.op, _known_entries(node.inputs[0]), node.params, node.shape)
    if node.op == "concatenate":
        return np.concatenate([_known_entries(part) for part in node.inputs], node.params["dimension"])
    return np.broadcast_to(np.nan, node.shape)
