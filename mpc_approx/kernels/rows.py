"""Kernels work on the last axis. This lets them take any axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array

from mpc_approx.errors import UsageError

Axes = int | Sequence[int] | None


def normalize_axes(axes: Axes, shape: Sequence[int]) -> list[int]:
    rank = len(shape)
    listed = list(range(rank)) if axes is None else np.atleast_1d(axes).tolist()
    if any(not -rank <= axis < rank for axis in listed):
        raise UsageError(f"axis {axes} is out of bounds for the shape {tuple(shape)}.")
    return sorted({axis % rank for axis in listed})


def along_rows(function: Callable[..., Array], operands: Sequence[Array], axes: Axes) -> Array:
    """Merges `axes` into a last axis, applies a function that keeps the shape, and undoes the merge."""
    shape = operands[0].shape
    moved = normalize_axes(axes, shape)
    if moved == [len(shape) - 1]:
        return function(*operands)
    order = [axis for axis in range(len(shape)) if axis not in moved] + moved
    y = function(*(_as_rows(x, moved) for x in operands))
    return y.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def reduce_rows(function: Callable[..., Array], operands: Sequence[Array], axes: Axes, *, keepdims: bool) -> Array:
    """Merges `axes` into a last axis, and applies a function that leaves one number for each row."""
    shape = operands[0].shape
    reduced = normalize_axes(axes, shape)
    y = function(*(_as_rows(x, reduced) for x in operands))
    if keepdims:
        return y.reshape([1 if axis in reduced else size for axis, size in enumerate(shape)])
    return y.reshape(y.shape[:-1])


def _as_rows(x: Array, axes: list[int]) -> Array:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return x.transpose(kept + axes).reshape(
        *(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in axes)
    )


def compact(array: np.ndarray) -> np.ndarray:
    """A broadcast array with its repeated axes cut back to length 1."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides)] if array.ndim else array
