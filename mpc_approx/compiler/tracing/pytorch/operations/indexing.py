"""Reads and writes at indices.

PyTorch raises an error for an index out of range. So do we if it is public. A secret one is clamped, because an error
would reveal it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mpc_approx.compiler.tracing.pytorch.operations import positions
from mpc_approx.compiler.tracing.pytorch.operations.table import Out, Tensor, along, axis_of, cast, operation
from mpc_approx.errors import UsageError


def _checked(index: Tensor, size: int, *, from_end: bool = False) -> Tensor:
    if not isinstance(index, np.ndarray):
        return index
    outside = index[(index >= size) | (index < (-size if from_end else 0))]
    if outside.size:
        raise UsageError(
            f"Index {outside.flat[-1]} is out of range for {size} entries. If these are positions, shorten the input."
        )
    return np.where(index < 0, index + size, index)


def _take(x: Tensor, index: Tensor, axis: int) -> Tensor:
    if not isinstance(index, np.ndarray):
        return jnp.take(x, index, axis, mode="clip")
    return positions.take(x, index.ravel(), axis).reshape(*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


@operation("embedding")
def embedding(_: Out, table: Tensor, ids: Tensor, *_for_training: object) -> Tensor:
    return _take(table, _checked(ids, len(table)), 0)


@operation("index_select")
def index_select(out: Out, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = jnp.atleast_1d(x)
    return _take(x, _checked(index, x.shape[dim]), axis_of(x, dim)).reshape(out.shape)


def _subscript(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    pairs = zip(indices, x.shape, strict=False)
    return tuple(slice(None) if index is None else _checked(index, size, from_end=True) for index, size in pairs)


def _public_positions(x: Tensor, subscript: tuple[Any, ...]) -> np.ndarray | None:
    if any(isinstance(index, jax.Array) for index in subscript):
        return None
    return np.asarray(np.arange(x.size).reshape(x.shape)[subscript])


@operation("index.Tensor", "_unsafe_index.Tensor")
def index(_: Out, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    subscript = _subscript(x, indices)
    axis, *other_axes = (axis for axis, index in enumerate(indices) if index is not None)
    if not other_axes and isinstance(subscript[axis], np.ndarray):
        return _take(x, subscript[axis], axis)
    places = _public_positions(x, subscript)
    return jnp.asarray(x).at[subscript].get(mode="clip") if places is None else positions.read(x, places)


@operation("index_put")
def index_put(
    out: Out, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    values = cast(values, out.dtype)
    if any(index is not None and index.dtype == bool for index in indices):
        return _put_under_mask(x, indices, values, accumulate)
    return _put(x, _subscript(x, indices), values, "add" if accumulate else "set")


def _put(x: Tensor, subscript: tuple[Any, ...], values: Tensor, how: str) -> Tensor:
    """`how` names a method of JAX's `x.at[...]`."""
    places = _public_positions(x, subscript) if how == "set" else None
    if places is None:
        return getattr(jnp.asarray(x).at[subscript], how)(values, mode="clip")
    surplus_axes = max(values.ndim - places.ndim, 0)
    return positions.write(x, places, jnp.broadcast_to(values.reshape(values.shape[surplus_axes:]), places.shape))


def _put_under_mask(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    """`x[mask] = values`, for a secret mask."""
    (axis, mask), *others = ((axis, index) for axis, index in enumerate(indices) if index is not None)
    later_axes = x.ndim - axis - mask.ndim
    if others or any(size != 1 for size in values.shape[: max(values.ndim - later_axes, 0)]):
        raise UsageError("Under a secret mask, every selected place must get the same values. Use torch.where.")
    values = values.reshape(values.shape[max(values.ndim - later_axes, 0) :])
    return jnp.where(mask.reshape(mask.shape + (1,) * later_axes), x + values if accumulate else values, x)


@operation("masked_scatter")
def masked_scatter(out: Out, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = jnp.broadcast_to(mask, out.shape)
    ranks = jnp.cumsum(mask.ravel().astype(np.int32)).reshape(out.shape) - mask
    return jnp.where(mask, jnp.take(source.reshape(-1), ranks, mode="clip"), x)


def _along_subscript(x: Tensor, dim: int, index: Tensor) -> tuple[Any, ...]:
    """The subscript that `gather` and `scatter` stand for."""
    subscript = [along(np.arange(size), axis, index.ndim) for axis, size in enumerate(index.shape)]
    subscript[dim] = _checked(index, x.shape[dim])
    return tuple(subscript)


@operation("gather")
def gather(out: Out, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    x, index = jnp.atleast_1d(x), index.reshape(index.shape or 1)
    places = _public_positions(x, _along_subscript(x, dim, index))
    if places is not None:
        return positions.read(x, places).reshape(out.shape)
    needed = [slice(None if axis == axis_of(x, dim) else size) for axis, size in enumerate(index.shape)]
    return jnp.take_along_axis(x[tuple(needed)], index, dim, mode="clip").reshape(out.shape)


def _scatter(x: Tensor, dim: int, index: Tensor, source: ArrayLike, how: str) -> Tensor:
    values = cast(source, x.dtype)
    values = values[tuple(map(slice, index.shape))] if values.ndim else values
    return _put(x, _along_subscript(x, dim, index), values, how)


@operation("scatter.src", "scatter.value")
def scatter(_: Out, x: Tensor, dim: int, index: Tensor, source: ArrayLike) -> Tensor:
    return _scatter(x, dim, index, source, "set")


@operation("scatter_add")
def scatter_add(_: Out, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(x, dim, index, source, "add")


@operation("scatter_reduce.two")
def scatter_reduce(
    _: Out, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    how = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    if not include_self:  # Start from something that the reduction ignores. For an extreme, any of the values will do.
        x = _scatter(x, dim, index, {"add": 0, "multiply": 1}.get(how, source), "set")
    result = _scatter(x, dim, index, source, how)
    if reduce != "mean":
        return result
    counts = _scatter(np.full(x.shape, int(include_self), np.int32), dim, index, 1, "add")
    counts = jnp.maximum(counts, 1)
    return result / counts if jnp.issubdtype(x.dtype, jnp.floating) else result // counts


@operation("one_hot")
def one_hot(out: Out, ids: Tensor, classes: int) -> Tensor:
    return jax.nn.one_hot(ids, classes, dtype=out.dtype)


@operation("embedding_bag.padding_idx")
def embedding_bag(
    outs: list[Out],
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _scale_gradients: bool,
    mode: int,
    _sparse: bool,
    factors: Tensor | None,
    has_last_offset: bool,
    padding_id: int | None,
) -> list[Tensor]:
    rows = embedding(outs[0], table, ids)
    rows = rows if factors is None else rows * factors[:, None]
    edges = offsets if has_last_offset else jnp.append(offsets, len(ids))
    has_begun = edges[:, None] <= np.arange(len(ids))
    is_member = has_begun[:-1] & ~has_begun[1:]
    is_member = is_member if padding_id is None else is_member & (ids != padding_id % len(table))
    how = ("sum", "mean", "max")[mode]
    if how == "max":
        bags = jnp.where(is_member[..., None], rows, rows.min(0)).max(1) * is_member.any(1, keepdims=True)
    else:
        bags = is_member.astype(rows.dtype) @ rows
    bags = bags / jnp.maximum(is_member.sum(1, keepdims=True), 1) if how == "mean" else bags
    return [bags, *(np.zeros(out.shape) for out in outs[1:])]  # Only gradients read the others.


@operation("bucketize.Tensor")
def bucketize(_: Out, x: Tensor, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    column = jnp.expand_dims(x, -1)
    return jnp.sum(boundaries <= column if right else boundaries < column, -1)
