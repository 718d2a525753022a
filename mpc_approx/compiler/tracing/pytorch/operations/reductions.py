"""Sums, extremes, statistics and rankings along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpc_approx.compiler.tracing.pytorch.operations.table import Out, Tensor, axis_of, cast, operation

Dims = int | Sequence[int] | None


def _axes(x: Tensor, dims: Dims) -> tuple[int, ...]:
    """To PyTorch, no axes means all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return tuple(axis_of(x, dim) for dim in listed) if x.ndim else ()


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(out: Out, x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: object = None) -> Tensor:
        return function(cast(x, out.dtype), _axes(x, dims), keepdims=keepdim)

    return reduce


def _truth(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """These two differ: an empty list of axes reduces none."""
    return lambda _, x, dims=None, keepdim=False: function(x, () if dims == [] else _axes(x, dims), keepdims=keepdim)


operation("sum", "sum.dim_IntList")(_reduction(jnp.sum))
operation("mean", "mean.dim")(_reduction(jnp.mean))
operation("prod", "prod.dim_int")(_reduction(jnp.prod))
operation("max", "amax")(_reduction(jnp.max))
operation("min", "amin")(_reduction(jnp.min))
operation("logsumexp")(_reduction(lambda x, axes, keepdims: jax.nn.logsumexp(x, axes, keepdims=keepdims)))
operation("any", "any.dim", "any.dims")(_truth(jnp.any))
operation("all", "all.dim", "all.dims")(_truth(jnp.all))


@operation("var.correction")
def variance(_: Out, x: Tensor, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    axes = _axes(x, dims)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    squares = jnp.square(x - jnp.mean(x, axes, keepdims=True))
    return jnp.sum(squares, axes, keepdims=keepdim) / max(count, 0)


@operation("var_mean.correction")
def variance_and_mean(
    outs: list[Out], x: Tensor, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    spread = variance(outs[0], x, dims, correction=correction, keepdim=keepdim)
    return spread, jnp.mean(x, _axes(x, dims), keepdims=keepdim)


@operation("linalg_vector_norm")
def vector_norm(
    out: Out, x: Tensor, order: float = 2, dims: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Tensor:
    x, axes = cast(x, out.dtype), _axes(x, dims)
    if order == 2:
        return jnp.sqrt(jnp.sum(jnp.square(x), axes, keepdims=keepdim))
    if math.isinf(order):
        return (jnp.max if order > 0 else jnp.min)(jnp.abs(x), axes, keepdims=keepdim)
    if order in (0, 1):
        return jnp.sum(jnp.abs(x) if order else x != 0, axes, keepdims=keepdim)
    return jnp.sum(jnp.abs(x) ** order, axes, keepdims=keepdim) ** (1 / order)


@operation("_cdist_forward")
def distances(out: Out, x: Tensor, y: Tensor, order: float, _compute_mode: int | None) -> Tensor:
    return vector_norm(out, x[..., :, None, :] - y[..., None, :, :], order, -1)


def _along_one_axis(name: str, module: Any) -> Callable[..., Tensor]:
    def apply(out: Out, x: Tensor, dim: int, _conversion: object = None, *, dtype: object = None) -> Tensor:
        return getattr(module, name)(jnp.atleast_1d(cast(x, out.dtype)), axis=dim).reshape(out.shape)

    return apply


operation("cumsum")(_along_one_axis("cumsum", jnp))
operation("cumprod")(_along_one_axis("cumprod", jnp))
operation("_softmax")(_along_one_axis("softmax", jax.nn))
operation("_log_softmax")(_along_one_axis("log_softmax", jax.nn))


@operation("argmax")
def argmax(out: Out, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return jnp.argmax(jnp.atleast_1d(x), dim).reshape(out.shape)


@operation("argmin")
def argmin(out: Out, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return jnp.argmin(jnp.atleast_1d(x), dim).reshape(out.shape)


@operation("max.dim")
def max_and_index(outs: list[Out], x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return jnp.max(x, _axes(x, dim), keepdims=keepdim), argmax(outs[1], x, dim)


@operation("min.dim")
def min_and_index(outs: list[Out], x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return jnp.min(x, _axes(x, dim), keepdims=keepdim), argmin(outs[1], x, dim)


@operation("topk")
def top_k(
    outs: list[Out], x: Tensor, k: int, dim: int = -1, largest: bool = True, _sorted: bool = True
) -> list[Tensor]:
    rows = jnp.moveaxis(jnp.atleast_1d(x), dim, -1)
    rows = jnp.asarray(cast(rows, jnp.promote_types(rows.dtype, np.int32)))  # So that they can be negated.
    values, indices = lax.top_k(rows if largest else -rows, k)
    results = values if largest else -values, indices
    return [jnp.moveaxis(y, -1, dim).reshape(out.shape) for y, out in zip(results, outs, strict=True)]


@operation("sort", "sort.stable")
def sort(outs: list[Out], x: Tensor, dim: int = -1, descending: bool = False, *, stable: object = None) -> list[Tensor]:
    """JAX's `top_k` keeps equal entries in order, and has a kernel."""
    return top_k(outs, x, x.shape[dim] if x.ndim else 1, dim, descending)
