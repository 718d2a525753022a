"""Arrays, dtypes and containers, between PyTorch and JAX."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from mpc_approx.errors import UsageError

_PLAIN = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _PLAIN} | {torch.bfloat16: np.dtype(jnp.bfloat16)}
_TORCH_DTYPES = {numpy_dtype: dtype for dtype, numpy_dtype in _NUMPY_DTYPES.items()}


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    if dtype not in _NUMPY_DTYPES:
        raise UsageError(f"SPU has no numbers of type {dtype}. Use ordinary floats, signed integers or Booleans.")
    return _NUMPY_DTYPES[dtype]


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    if dtype not in _TORCH_DTYPES:
        raise UsageError(f"A PyTorch module cannot take an array of {dtype}. Convert it to int32 or float32.")
    return _TORCH_DTYPES[dtype]


def widened(dtype: torch.dtype) -> torch.dtype:
    """SPU keeps all floats in one ring, so half precision would only lose digits there."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def shape_of(tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(tensor.shape), numpy_dtype(tensor.dtype))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's values, in the same memory if that is the CPU's."""
    dtype = numpy_dtype(tensor.dtype)
    if tensor.layout != torch.strided:
        raise UsageError("A sparse tensor cannot be shared. Convert it with to_dense().")
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtype)
    return tensor.numpy()


def plain(tree: Any, *, omit: Callable[[Any], bool] = lambda _: False) -> Any:
    """The same values in containers that JAX knows."""
    if isinstance(tree, Mapping):
        entries = {name: plain(value, omit=omit) for name, value in tree.items() if not omit(value)}
        # JAX sorts a dict's keys, but the logits should stay a model's first output.
        return OrderedDict(entries) if isinstance(tree, OrderedDict) else entries
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return plain({field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}, omit=omit)
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*(plain(value, omit=omit) for value in tree))
    if isinstance(tree, tuple | list):
        values = [plain(value, omit=omit) for value in tree if not omit(value)]
        return values if isinstance(tree, list) else tuple(values)
    return tree
