"""What counts as an array, and the form in which SPU holds one."""

from __future__ import annotations

import collections
import contextlib
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

_HALF_PRECISION = (np.dtype(np.float16), np.dtype(jnp.bfloat16))

AnyArray = jax.Array | np.ndarray
# For functions that return the kind of array that they are given.
SameArray = TypeVar("SameArray", jax.Array, np.ndarray)


def is_array(leaf: object) -> bool:
    """Whether a leaf of a tree is an array, or the shape of one."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_random_key(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def widened(dtype: Any) -> Any:
    """float32 for half precision. SPU keeps all floats in one ring, and a cast to half aborts its run."""
    return np.dtype(np.float32) if dtype in _HALF_PRECISION else dtype


def dtype_on_spu(dtype: Any) -> np.dtype:
    """The dtype under which an array is shared: the one that JAX traces it with, widened."""
    return dtype if is_random_key(dtype) else widened(jax.dtypes.canonicalize_dtype(dtype))


def numbers_as_arrays(tree: Any) -> Any:
    """The tree with an array for each Python number, so that the number is traced and never becomes a constant."""
    _make_trees_of_mappings(tree)
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, int | float) else leaf, tree)


def _make_trees_of_mappings(tree: Any) -> None:
    """Teaches JAX the mappings that transformers' tokenizers and processors return, so that any device takes them."""
    for kind in {type(leaf) for leaf in jax.tree.leaves(tree) if isinstance(leaf, collections.UserDict)}:
        with contextlib.suppress(ValueError):  # Another thread was first.
            jax.tree_util.register_pytree_node(kind, _flatten_mapping, _unflatten_mapping)


def _flatten_mapping(mapping: collections.UserDict[str, Any]) -> tuple[list[Any], tuple[type, tuple[str, ...]]]:
    keys = tuple(sorted(mapping))
    return [mapping[key] for key in keys], (type(mapping), keys)


def _unflatten_mapping(structure: tuple[type, tuple[str, ...]], values: Any) -> Any:
    kind, keys = structure
    return kind(dict(zip(keys, values, strict=True)))


def arrays_of(tree: Any) -> list[Any]:
    """The arrays and numbers of a tree, in the order in which they are traced."""
    return list(filter(is_array, jax.tree.leaves(numbers_as_arrays(tree))))


def shapes_of(tree: Any) -> Any:
    """The tree with only the shape and dtype of each array and number."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_array(leaf) else leaf, numbers_as_arrays(tree)
    )
