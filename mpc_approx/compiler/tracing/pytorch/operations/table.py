"""The table of operations.

An entry is named after an overload of PyTorch's, without "aten." and ".default". Its function takes `out`, the shape
and dtype of the result (a list, if there are several), then PyTorch's own arguments. An operand is a NumPy array if it
is a public constant. Results are cast to `out`'s dtype afterwards. PyTorch has already checked the arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from mpc_approx.errors import UsageError
from mpc_approx.kernels.rows import compact

Out = jax.ShapeDtypeStruct
Tensor: TypeAlias = jax.Array | np.ndarray
Entry = TypeVar("Entry", bound=Callable[..., Any])

OPERATIONS: dict[str, Callable[..., Any]] = {}


def operation(*names: str) -> Callable[[Entry], Entry]:
    def register(function: Entry) -> Entry:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def cast(x: ArrayLike, dtype: DTypeLike) -> Tensor:
    """Converts an operand. The extremes of 64-bit types, which serve as masks, become those of 32-bit ones."""
    dtype = np.dtype(dtype)
    if isinstance(x, jax.Array):
        return x if x.dtype == dtype and not x.weak_type else jax.lax.convert_element_type(x, dtype)
    x = np.asarray(x)
    if x.dtype == dtype:
        return x
    values = compact(x)
    if (x.dtype, dtype) == (np.float64, np.float32):
        largest = np.finfo(dtype).max
        values = np.where(np.isinf(values), values, np.clip(values, -largest, largest))
    elif (x.dtype, dtype) == (np.int64, np.int32):
        clipped = np.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max)
        if np.any((clipped != values) & (values != np.iinfo(np.int64).min) & (values != np.iinfo(np.int64).max)):
            raise UsageError("An integer does not fit in 32 bits, which is all that JAX keeps. Use smaller integers.")
        values = clipped
    return np.broadcast_to(np.asarray(values).astype(dtype), x.shape)


def axis_of(x: Tensor, dim: int) -> int:
    return dim % max(x.ndim, 1)


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis."""
    return values.reshape([-1 if each == axis else 1 for each in range(rank)])
