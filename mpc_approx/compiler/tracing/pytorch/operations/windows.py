"""Convolution, pooling and interpolation, in any number of dimensions.

All are written as slices, sums and matrix products. SPU's own convolution does the same inside, but it takes only some
shapes and groupings, and the compiler's rewrites and estimates know products best.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from mpc_approx.compiler.tracing.pytorch.operations import positions
from mpc_approx.compiler.tracing.pytorch.operations.shapes import pad
from mpc_approx.compiler.tracing.pytorch.operations.table import Out, Tensor, along, operation
from mpc_approx.compiler.tracing.secrecy import public

Sizes = Sequence[int]
# For each entry of the result along one axis, the indices that it reads.
Windows = list[Sequence[int]]


def _each_axis(values: int | Sizes, count: int) -> list[int]:
    return np.broadcast_to(values, count).tolist()


@operation("convolution")
def convolution(
    out: Out,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    count = x.ndim - 2
    stride, padding, dilation = (_each_axis(each, count) for each in (stride, padding, dilation))
    margins = [(size, size) for size in padding]
    if transposed:  # It is a plain convolution of the input with zeros between its entries, by the mirrored kernel.
        x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, step - 1) for step in (1, 1, *stride)])
        edges = np.multiply(dilation, np.subtract(weight.shape[2:], 1)) - padding
        margins, stride = list(zip(edges.tolist(), (edges + output_padding).tolist(), strict=True)), [1] * count
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = lax.rev(by_group.reshape(out.shape[1], -1, *weight.shape[2:]), range(2, x.ndim))
    x = pad(x, [(0, 0), (0, 0), *margins])
    for axis, size, step, gap in zip(range(2, x.ndim), weight.shape[2:], stride, dilation, strict=True):
        x = _taps_into_channels(x, axis, np.arange(size) * gap, np.arange(out.shape[axis]) * step)
    y = _mix_channels(jnp.moveaxis(x, 1, -1), weight.reshape(len(weight), -1), groups)
    return jnp.moveaxis(y if bias is None else y + bias, -1, 1)


def _taps_into_channels(x: Tensor, axis: int, offsets: np.ndarray, starts: np.ndarray) -> Tensor:
    """Gives each channel one copy for each tap of the kernel along an axis, in the order that the weights have."""
    taps = jnp.stack([positions.take(x, starts + offset, axis) for offset in offsets], axis=2)
    return taps.reshape(len(x), x.shape[1] * len(offsets), *taps.shape[3:])


def _mix_channels(patches: Tensor, weight: Tensor, groups: int) -> Tensor:
    if groups == 1:
        return lax.dot_general(patches, weight, (([patches.ndim - 1], [1]), ([], [])))
    width = weight.shape[1]
    y = jnp.einsum("pgi,goi->pgo", patches.reshape(-1, groups, width), weight.reshape(groups, -1, width))
    return y.reshape(*patches.shape[:-1], len(weight))


def _sliding(
    out: Out, count: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)
) -> list[Windows]:
    """The windows along each of the last axes. They reach into the padding."""
    settings = (_each_axis(each, count) for each in (kernel, stride or kernel, padding, dilation))
    return [
        [range(i * step - margin, i * step - margin + size * gap, gap) for i in range(length)]
        for length, size, step, margin, gap in zip(out.shape[-count:], *settings, strict=True)
    ]


def _adaptive(out: Out, x: Tensor, count: int) -> list[Windows]:
    return [
        [range(i * size // length, math.ceil((i + 1) * size / length)) for i in range(length)]
        for size, length in zip(x.shape[-count:], out.shape[-count:], strict=True)
    ]


def _inside(windows: Windows, start: int, stop: int) -> Windows:
    return [[index for index in window if start <= index < stop] for window in windows]


def _taps(windows: Windows, filler: Callable[[Sequence[int]], int]) -> np.ndarray:
    """A row for each tap, with its index in each window. Short windows are filled up."""
    longest = max(map(len, windows))
    return np.array([[*window, *[filler(window)] * (longest - len(window))] for window in windows]).T


def _stacked_taps(x: Tensor, taps: np.ndarray, axis: int) -> Tensor:
    """The taps along a new first axis."""
    if np.array_equal(taps.T.ravel(), np.arange(x.shape[axis])):  # The windows tile the axis.
        return jnp.moveaxis(x.reshape(*x.shape[:axis], *taps.T.shape, *x.shape[axis + 1 :]), axis + 1, 0)
    return jnp.stack([positions.take(x, indices, axis) for indices in taps])


def _max_pool(x: Tensor, windows: list[Windows]) -> list[Tensor]:
    """The maxima, and their flat indices. Going axis by axis takes fewer comparisons than whole windows do."""
    first = x.ndim - len(windows)
    places: Tensor = np.broadcast_to(
        np.arange(math.prod(x.shape[first:]), dtype=np.int32).reshape(x.shape[first:]), x.shape
    )
    for axis in reversed(range(first, x.ndim)):  # In this order, a tie goes to the first entry, as in PyTorch.
        # Repeating an entry leaves a maximum as it is, whereas a padding of −inf lies at the very edge of the ring.
        taps = _taps(_inside(windows[axis - first], 0, x.shape[axis]), lambda window: window[-1])
        candidates = _stacked_taps(x, taps, axis)
        is_chosen = jnp.argmax(candidates, 0) == along(np.arange(len(taps), dtype=np.int32), 0, candidates.ndim)
        x, places = candidates.max(0), (_stacked_taps(places, taps, axis) * is_chosen).sum(0)
    return [x, places]


def _mean_pool(x: Tensor, windows: list[Windows], counts: list[list[int]]) -> Tensor:
    first = x.ndim - len(windows)
    for axis in range(first, x.ndim):
        size = x.shape[axis]
        taps = _taps(_inside(windows[axis - first], 0, size), lambda _, size=size: size)  # type: ignore[misc]
        padded = pad(x, [(0, int(each == axis and taps.max() == size)) for each in range(x.ndim)])
        x = _stacked_taps(padded, taps, axis).sum(0)
    divisors = functools.reduce(np.multiply.outer, map(np.array, counts))
    return x / (divisors.flat[0].item() if np.all(divisors == divisors.flat[0]) else divisors.astype(x.dtype))


def _register_pools(count: int) -> None:
    @operation(f"max_pool{count}d_with_indices")
    def max_pool(
        outs: list[Out],
        x: Tensor,
        kernel: Sizes,
        stride: Sizes = (),
        padding: Sizes = (0,),
        dilation: Sizes = (1,),
        _ceil_mode: bool = False,
    ) -> list[Tensor]:
        return _max_pool(x, _sliding(outs[0], count, kernel, stride, padding, dilation))

    @operation(f"adaptive_max_pool{count}d")
    def adaptive_max_pool(outs: list[Out], x: Tensor, _: Sizes) -> list[Tensor]:
        return _max_pool(x, _adaptive(outs[0], x, count))

    @operation(f"avg_pool{count}d")
    def avg_pool(
        out: Out,
        x: Tensor,
        kernel: Sizes,
        stride: Sizes = (),
        padding: Sizes = (0,),
        _ceil_mode: bool = False,
        count_padding: bool = True,
        divisor: int | None = None,
    ) -> Tensor:
        windows = _sliding(out, count, kernel, stride, padding)
        margins = _each_axis(padding if count_padding else 0, count)
        counts = [
            [len(window) for window in _inside(each, -margin, size + margin)]
            for each, margin, size in zip(windows, margins, x.shape[-count:], strict=True)
        ]
        return _mean_pool(x, windows, [[divisor]] if divisor else counts)

    @operation(f"_adaptive_avg_pool{count}d")
    def adaptive_avg_pool(out: Out, x: Tensor, _: Sizes) -> Tensor:
        windows = _adaptive(out, x, count)
        return _mean_pool(x, windows, [[len(window) for window in each] for each in windows])


_register_pools(2)  # PyTorch pools one axis as two.
_register_pools(3)


def _interpolate(name: str, out: Out, x: Tensor, _size: Sizes | None, *settings: Any) -> Tensor:
    count = x.ndim - 2
    *corners, scales = settings  # Nearest neighbours have no `align_corners`.
    for axis, scale in enumerate(scales or [None] * count, start=2):
        matrix = _interpolation_matrix(name, count, x.shape[axis], out.shape[axis], corners, scale)
        if np.all((matrix == 0) | (matrix == 1)):
            x = positions.take(x, matrix.argmax(0), axis)
        else:
            x = jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 0)), -1, axis)
    return x


def _interpolation_matrix(
    name: str, count: int, size: int, length: int, corners: list[bool], scale: float | None
) -> np.ndarray:
    """Every mode is linear and treats all axes alike. So PyTorch itself gives the matrix, by resizing an identity."""
    others = count - 1
    identity = torch.eye(size, dtype=torch.float32, device="cpu").reshape(size, 1, *[1] * others, size)
    resize = getattr(torch.ops.aten, name).default
    resized = resize(identity, [*[1] * others, length], *corners, *[None] * others, scale)
    return public(resized.reshape(size, length).numpy())


for _name in (
    *(f"upsample_nearest{count}d" for count in (1, 2, 3)),
    *(f"_upsample_nearest_exact{count}d" for count in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
):
    operation(f"{_name}.vec")(functools.partial(_interpolate, _name))
