"""Which of the arrays that a function closes over are secret."""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

import jax
import numpy as np

from mpc_approx.errors import UsageError

T = TypeVar("T")

# By `id`, because arrays cannot be hashed. An entry goes when its array does.
_marked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def public(array: T) -> T:
    """Marks an array that a function closes over as one that all parties may read, and returns it.

        TABLE = mpc_approx.public(np.load("positions.npy"))

    The mark is on this very object, and not on copies or views of it. Set it before the function is traced.

    Args:
      array: a NumPy, JAX or PyTorch array, or a tree of them.
    """
    leaves = jax.tree.leaves(array)
    arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray | jax.Array) or is_from_torch(leaf)]
    if not arrays and not isinstance(array, np.generic | int | float):
        raise UsageError(f"public() marks arrays, and found none in this {type(array).__name__}.")
    _marked.update((id(each), each) for each in arrays)
    return array


def is_public(array: object) -> bool:
    return _marked.get(id(array)) is array


def is_from_torch(value: object) -> bool:
    """Whether the value's class comes from PyTorch, which this does not import."""
    return any(str(kind.__module__).partition(".")[0] == "torch" for kind in type(value).__mro__)
