"""Normalisation, selection and lookup for SPU. All run on plain JAX too.

Errors and bytes per element are for ABY3 with a 64-bit ring and 18 fraction bits.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mpc_approx.errors import UsageError
from mpc_approx.fits.piecewise import as_floating
from mpc_approx.kernels.elementwise import cast
from mpc_approx.kernels.lookup import Embed
from mpc_approx.kernels.normalization import Normalize
from mpc_approx.kernels.norms import Norm
from mpc_approx.kernels.rows import Axes, normalize_axes, reduce_rows
from mpc_approx.kernels.selection import Argmax, TopK


def layer_norm(x: ArrayLike, scale: Array | None = None, bias: Array | None = None, epsilon: float = 1e-5) -> Array:
    """(x − mean)/√(variance + epsilon)·scale + bias along the last axis.

    Error 2e-3, relative above 1, for deviations from 0.03 to 10,000, while a row's squared deviations sum to under
    2^38. About 140 bytes at width 768.
    """
    return _normalize(x, scale, bias, epsilon, centre=True)


def rms_norm(x: ArrayLike, scale: Array | None = None, epsilon: float = 1e-5) -> Array:
    """x/√(mean(x²) + epsilon)·scale along the last axis, with the range, error and cost of `layer_norm`."""
    return _normalize(x, scale, None, epsilon, centre=False)


def _normalize(x: ArrayLike, scale: Array | None, bias: Array | None, epsilon: float, *, centre: bool) -> Array:
    x = as_floating(x)
    if not x.ndim or not 0 <= epsilon <= 1:
        raise UsageError(f"Normalising needs an axis and an epsilon from 0 to 1, not shape {x.shape} and {epsilon}.")
    for name, factor in ("scale", scale), ("bias", bias):
        if factor is not None and jnp.shape(factor)[-1:] not in ((), (1,), x.shape[-1:]):
            raise UsageError(f"{name} has shape {jnp.shape(factor)}, but its last axis must have length {x.shape[-1]}.")
    if not x.size:
        return x
    y = Normalize(centre, float(epsilon), choice="default")(x.astype(jnp.promote_types(x.dtype, np.float32)))
    y = y if scale is None else y * scale
    return cast(y if bias is None else y + bias, x.dtype)


def norm(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """√Σx² over an axis, several, or all of them, for norms up to 2^40.

    The error is 1e-3 of the result, plus 2e-5. It takes 56 bytes per entry, and 2,700 for each norm.
    """
    return reduce_rows(Norm(choice="default"), [as_floating(x)], axis, keepdims=keepdims)


def argmax(x: ArrayLike, axis: int | None = -1) -> Array:
    """The index of the first maximum. Exact; about 170 bytes per entry on long rows."""
    x = jnp.asarray(x)
    x = x.ravel() if axis is None else jnp.moveaxis(x, normalize_axes(axis, x.shape)[0], -1)
    if not x.shape[-1]:
        raise UsageError("An empty axis has no argmax. Check the axis.")
    return Argmax(choice="default")(x)


def top_k(x: ArrayLike, k: int) -> tuple[Array, Array]:
    """The k largest values along the last axis, largest first, and their indices, as `jax.lax.top_k`.

    Exact. The top 5 of 50,257 take 190 bytes per entry, and the top 100 of 1,000 take 4,100.
    """
    x = jnp.asarray(x)
    if not x.ndim or not 0 <= k <= x.shape[-1]:
        raise UsageError(f"k must be from 0 to the length of the last axis, not {k} for the shape {x.shape}.")
    return TopK(int(k), choice="default")(x)


def embed(table: ArrayLike, ids: ArrayLike) -> Array:
    """`table[ids]` for secret ids of any shape, by the method that is cheapest for their number. Exact.

    Ids outside the table are clamped, because raising an error would reveal them.
    """
    public = not isinstance(table, jax.core.Tracer)
    table, ids = jnp.asarray(table), jnp.asarray(ids)
    if not table.ndim or not len(table) or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise UsageError(f"embed needs a table with rows and integer ids, not shape {table.shape} and {ids.dtype} ids.")
    rows = Embed(public, choice="default")(table.reshape(len(table), math.prod(table.shape[1:])), ids)
    return rows.reshape(*ids.shape, *table.shape[1:])
