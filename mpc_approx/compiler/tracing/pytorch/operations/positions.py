"""Reads and writes at public positions. Slices come first: they are free on SPU, and rewrites see through them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from mpc_approx.compiler.tracing.pytorch.operations.table import Tensor

# Beyond this many slices, one gather makes a shorter program.
_MAX_SLICES = 32


def take(x: Tensor, indices: Sequence[int] | np.ndarray, axis: int) -> Tensor:
    """The entries at these indices along an axis."""
    indices = np.asarray(indices)
    copies = len(indices) // max(x.shape[axis], 1)
    if copies > 1 and np.array_equal(indices, np.arange(x.shape[axis]).repeat(copies)):
        return jnp.repeat(x, copies, axis)
    runs = _runs(indices.tolist())
    if not 0 < len(runs) <= _MAX_SLICES:
        return jnp.take(x, indices.astype(np.int32), axis, mode="clip")
    parts = [lax.slice_in_dim(x, run.start, run[-1] + 1, run.step, axis) for run in runs]
    return parts[0] if len(parts) == 1 else lax.concatenate(parts, axis)


def _runs(indices: list[int]) -> list[range]:
    """The indices as evenly rising runs."""
    runs: list[range] = []
    for index in indices:
        step = index - runs[-1][-1] if runs else 0
        if step > 0 and (len(runs[-1]) == 1 or step == runs[-1].step):
            runs[-1] = range(runs[-1].start, index + 1, step)
        else:
            runs.append(range(index, index + 1))
    return runs


class _Block(NamedTuple):
    """A strided slice of an array, which equals a view once the view's axes are put in `order`."""

    ranges: list[range]
    order: list[int]


def _as_block(shape: tuple[int, ...], positions: np.ndarray) -> _Block | None:
    if not positions.size or not shape:
        return None
    first = positions.flat[0]
    steps = [positions.take(min(size - 1, 1), axis).flat[0] - first for axis, size in enumerate(positions.shape)]
    order = np.argsort(np.negative(steps), kind="stable").tolist()
    ordered = positions.transpose(order).ravel()
    runs = [_runs(np.unique(each).tolist()) for each in np.unravel_index(ordered, shape)]
    ranges = [each[0] for each in runs]
    is_block = all(len(each) == 1 for each in runs) and math.prod(map(len, ranges)) == ordered.size
    return _Block(ranges, order) if is_block and np.all(np.diff(ordered) > 0) else None


def read(x: Tensor, positions: np.ndarray) -> Tensor:
    """`x.flat[positions]`."""
    block = _as_block(x.shape, positions)
    if block is None:
        return take(x.reshape(-1), positions.ravel(), 0).reshape(positions.shape)
    ranges = block.ranges
    part = lax.slice(
        x, [each.start for each in ranges], [each[-1] + 1 for each in ranges], [each.step for each in ranges]
    )
    return part.reshape([positions.shape[axis] for axis in block.order]).transpose(np.argsort(block.order).tolist())


def write(x: Tensor, positions: np.ndarray, values: Tensor) -> Tensor:
    """A copy of x with `x.flat[positions] = values`."""
    block = _as_block(x.shape, positions)
    if block is None:
        sources = np.arange(x.size)
        sources[positions.ravel()] = x.size + np.arange(values.size)
        return take(jnp.concatenate([x.reshape(-1), values.reshape(-1)]), sources, 0).reshape(x.shape)
    return _write_block(x, block.ranges, values.transpose(block.order).reshape([len(each) for each in block.ranges]))


def _write_block(x: Tensor, ranges: list[range], values: Tensor) -> Tensor:
    """Splices the values in along one axis after another."""
    axis = next((axis for axis, each in enumerate(ranges) if len(each) < x.shape[axis]), None)
    if axis is None:
        return values
    span, size = ranges[axis], x.shape[axis]
    inner = [*ranges[:axis], range(len(span)), *ranges[axis + 1 :]]
    values = _write_block(take(x, span, axis), inner, values)
    if span.step > 1:
        sources = np.arange(size)
        sources[span] = size + np.arange(len(span))
        return take(lax.concatenate([x, values], axis), sources, axis)
    parts = lax.slice_in_dim(x, 0, span.start, axis=axis), values, lax.slice_in_dim(x, span[-1] + 1, size, axis=axis)
    return lax.concatenate([part for part in parts if part.shape[axis]], axis)
