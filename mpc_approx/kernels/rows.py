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
    kept = [axis for axis in range(len(shape)) if axis not in moved]
    outer, inner = [shape[axis] for axis in kept], [shape[axis] for axis in moved]
    rows = [x.transpose(kept + moved).reshape(*outer, math.prod(inner)) for x in operands]
    return function(*rows).reshape(outer + inner).transpose(np.argsort(kept + moved).tolist())


def compact(array: np.ndarray) -> np.ndarray:
    """A broadcast array with its repeated axes cut back to length 1."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides)] if array.ndim else array
