"""Matrix products, normalisation and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpc_approx.compiler.tracing.pytorch.operations.elementwise import times
from mpc_approx.compiler.tracing.pytorch.operations.table import Out, Tensor, along, operation
from mpc_approx.errors import UsageError


@operation("matmul", "mm", "bmm", "mv", "dot")
def matmul(_: Out, x: Tensor, y: Tensor) -> Tensor:
    return jnp.matmul(x, y)


@operation("addmm", "baddbmm")
def addmm(out: Out, addend: Tensor, x: Tensor, y: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = times(matmul(out, x, y), alpha)
    return product + times(addend, beta) if beta else product


@operation("linear")
def linear(_: Out, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = lax.dot_general(x, weight, (([x.ndim - 1], [weight.ndim - 1]), ([], [])))
    return product if bias is None else product + bias


def _normalized(x: Tensor, axes: Sequence[int], epsilon: float, *, centre: bool = True) -> list[Tensor]:
    """The normalised values, their mean and their inverse deviation, as the compiler recognises them."""
    mean = jnp.mean(x, axes, keepdims=True)
    x = x - mean if centre else x
    factor = lax.rsqrt(jnp.mean(jnp.square(x), axes, keepdims=True) + epsilon)
    return [x * factor, mean, factor]


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    return [None if vector is None else along(vector, 1, x.ndim) for vector in vectors]


@operation("native_layer_norm")
def layer_norm(
    _: list[Out], x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> list[Tensor]:
    y, *statistics = _normalized(x, tuple(range(x.ndim - len(shape), x.ndim)), epsilon)
    return [_affine(y, weight, bias), *statistics]


@operation("rms_norm")
def rms_norm(
    out: Out, x: Tensor, shape: Sequence[int], weight: Tensor | None = None, epsilon: float | None = None
) -> Tensor:
    epsilon = float(np.finfo(out.dtype).eps) if epsilon is None else epsilon
    return _affine(_normalized(x, tuple(range(x.ndim - len(shape), x.ndim)), epsilon, centre=False)[0], weight, None)


@operation("native_group_norm")
def group_norm(
    outs: list[Out],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    _batch: int,
    _channels: int,
    _area: int,
    groups: int,
    epsilon: float,
) -> list[Tensor]:
    y, *statistics = _normalized(x.reshape(len(x), groups, -1), [2], epsilon)
    return [_affine(y.reshape(x.shape), *_by_channel(x, weight, bias)), *(each[..., 0] for each in statistics)]


@operation("batch_norm")
def batch_norm(
    _: Out,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    _momentum: float,
    epsilon: float,
    _cudnn_enabled: bool = False,
) -> Tensor:
    if mean is None or variance is None:
        return _affine(_normalized(x, (0, *range(2, x.ndim)), epsilon)[0], *_by_channel(x, weight, bias))
    if training:
        raise UsageError("In training mode it updates its statistics. Call the module's eval() first.")
    # The factor depends on weights alone, so their owner computes it in the clear.
    factor = _affine(lax.rsqrt(variance + epsilon), weight, None)
    return _affine(x - along(mean, 1, x.ndim), *_by_channel(x, factor, bias))


@operation("_native_batch_norm_legit_no_training")
def batch_norm_in_evaluation(
    outs: list[Out],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    y = batch_norm(outs[0], x, weight, bias, mean, variance, False, momentum, epsilon)
    return [y, *(np.zeros(out.shape) for out in outs[1:])]  # Only gradients read the other two.


@operation("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    _: list[Out],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    _training: bool,
    _momentum: float,
    epsilon: float,
) -> list[Tensor]:
    y, *statistics = _normalized(x, (0, *range(2, x.ndim)), epsilon)
    return [_affine(y, *_by_channel(x, weight, bias)), *(each.reshape(-1) for each in statistics)]


@operation("scaled_dot_product_attention")
def attention(
    out: Out,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    _dropout: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], axis=-3) for x in (key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = times(jnp.matmul(query, jnp.swapaxes(key, -1, -2)), scale)
    mask = np.tri(query.shape[-2], key.shape[-2], dtype=bool) if is_causal else mask
    if mask is None:
        return jnp.matmul(jax.nn.softmax(scores), value)
    # An added mask is worked out once for all heads and layers.
    bias = jnp.where(mask, 0, np.finfo(out.dtype).min).astype(out.dtype) if mask.dtype == bool else mask
    result = jnp.matmul(jax.nn.softmax(scores + bias), value)
    # PyTorch gives zeros for a query that may see no key.
    sees_a_key = (mask if mask.dtype == bool else mask != -np.inf).any(-1, keepdims=True)
    return result if isinstance(sees_a_key, np.ndarray) and sees_a_key.all() else jnp.where(sees_a_key, result, 0)
