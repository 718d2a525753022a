"""Operations that only move elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from mpc_approx.compiler.tracing.pytorch.operations import positions
from mpc_approx.compiler.tracing.pytorch.operations.table import Out, Tensor, axis_of, cast, operation


@operation("view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
def reshape(out: Out, x: Tensor, *_: object) -> Tensor:
    return lax.reshape(x, out.shape)


@operation("expand")
def expand(out: Out, x: Tensor, _: Sequence[int], *, implicit: bool = False) -> Tensor:
    return jnp.broadcast_to(x, out.shape)


@operation("permute")
def permute(_: Out, x: Tensor, dims: Sequence[int]) -> Tensor:
    return lax.transpose(x, [axis_of(x, dim) for dim in dims])


@operation("transpose.int", "t")
def transpose(_: Out, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    return jnp.swapaxes(x, first, second) if x.ndim else x


@operation("slice.Tensor")
def slice_(_: Out, x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, axis_of(x, dim))


@operation("select.int")
def select(_: Out, x: Tensor, dim: int, index: int) -> Tensor:
    return lax.index_in_dim(x, index, axis_of(x, dim), keepdims=False)


@operation("split.Tensor", "unsafe_split.Tensor", "split_with_sizes")
def split(outs: list[Out], x: Tensor, _: object, dim: int = 0) -> list[Tensor]:
    edges = itertools.accumulate((out.shape[dim] for out in outs), initial=0)
    return [lax.slice_in_dim(x, start, end, axis=axis_of(x, dim)) for start, end in itertools.pairwise(edges)]


@operation("unbind.int")
def unbind(outs: list[Out], x: Tensor, dim: int = 0) -> list[Tensor]:
    return [select(out, x, dim, index) for index, out in enumerate(outs)]


@operation("cat")
def cat(out: Out, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [cast(x, out.dtype) for x in tensors if x.size]  # An empty one may have another rank.
    return lax.concatenate(parts, dim % out.ndim) if parts else np.zeros(out.shape)


@operation("stack")
def stack(out: Out, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat(out, [jnp.expand_dims(x, dim) for x in tensors], dim)


@operation("repeat")
def repeat(_: Out, x: Tensor, repeats: Sequence[int]) -> Tensor:
    return jnp.tile(x, repeats)


@operation("flip")
def flip(_: Out, x: Tensor, dims: Sequence[int]) -> Tensor:
    return lax.rev(x, [axis_of(x, dim) for dim in dims]) if x.ndim else x


@operation("roll")
def roll(out: Out, x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    x = x if dims else x.reshape(-1)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        x = positions.take(x, np.roll(np.arange(x.shape[dim]), shift), axis_of(x, dim))
    return x.reshape(out.shape)


@operation("tril")
def tril(_: Out, x: Tensor, diagonal: int = 0) -> Tensor:
    return jnp.tril(x, diagonal)


@operation("triu")
def triu(_: Out, x: Tensor, diagonal: int = 0) -> Tensor:
    return jnp.triu(x, diagonal)


def _margins(x: Tensor, padding: Sequence[int]) -> list[tuple[int, int]]:
    """What to add before and after each axis. PyTorch lists the last axis first, and crops by negative amounts."""
    pairs = list(zip(padding[::2], padding[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


@operation("constant_pad_nd")
def constant_pad(_: Out, x: Tensor, padding: Sequence[int], value: float = 0) -> Tensor:
    return pad(x, _margins(x, padding), value)


def pad(x: Tensor, margins: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    """Pads with a number, or crops where a margin is negative."""
    for axis, (before, after) in enumerate(margins):
        if min(before, after) < 0:
            x = lax.slice_in_dim(x, max(-before, 0), x.shape[axis] + min(after, 0), axis=axis)
    widths = [(max(before, 0), max(after, 0), 0) for before, after in margins]
    return lax.pad(x, cast(value, x.dtype), widths) if np.any(widths) else x


def _pad_with_own_entries(x: Tensor, padding: Sequence[int], mode: str) -> Tensor:
    for axis, (before, after) in enumerate(_margins(x, padding)):
        last = x.shape[axis] - 1
        wanted = np.arange(-before, last + 1 + after)
        sources = last - np.abs(last - np.abs(wanted)) if mode == "reflect" else np.clip(wanted, 0, last)
        x = positions.take(x, sources, axis) if before or after else x
    return x


@operation("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(_: Out, x: Tensor, padding: Sequence[int]) -> Tensor:
    return _pad_with_own_entries(x, padding, "reflect")


@operation("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(_: Out, x: Tensor, padding: Sequence[int]) -> Tensor:
    return _pad_with_own_entries(x, padding, "replicate")


@operation("slice_scatter")
def slice_scatter(
    out: Out, x: Tensor, values: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    indices = range(x.shape[dim])[start:end:step]
    return positions.write(x, np.arange(x.size).reshape(x.shape).take(indices, dim), cast(values, out.dtype))


@operation("select_scatter")
def select_scatter(out: Out, x: Tensor, values: Tensor, dim: int, index: int) -> Tensor:
    return positions.write(x, np.asarray(np.arange(x.size).reshape(x.shape).take(index, dim)), cast(values, out.dtype))


# These two are the recorder's own. They stand for writes through views, and for views with unusual strides.
operation("read_view")(lambda _, x, places: positions.read(x, places))
operation("write_view")(lambda _, x, places, values: positions.write(x, places, values))
