"""Primitives that stock SPU gets wrong, written with others that have kernels or that it gets right."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpc_approx.compiler.graph import Builder, Graph, Node
from mpc_approx.compiler.patterns import broadcast, op, rewrite, rule, scalar, var
from mpc_approx.compiler.tracing.capture import inline_function

# From here up, √(x² ± 1) is x to six digits. Below it, x² fits the ring.
_LARGE = 1024


def apply_identities(graph: Graph) -> Graph:
    floats = _hyperbolic, _running_logsumexp, _grouped_convolution, _pooling_gradient
    return rewrite(graph, *floats, _sign_bit, _logical_shift, _narrow_integer)


def _sinh(x: Array) -> Array:
    grown = jnp.expm1(jnp.stack([x, -x]))
    return (grown[0] - grown[1]) / 2


def _cosh(x: Array) -> Array:
    return jnp.exp(jnp.stack([x, -x]) - math.log(2)).sum(0)


def _asinh(x: Array) -> Array:
    size = jnp.abs(x)
    square = jnp.square(jnp.minimum(size, _LARGE))
    root_less_one = jnp.where(size < _LARGE, square / (1 + jnp.sqrt(1 + square)), size - 1)
    return jnp.sign(x) * jnp.log1p(size + root_less_one)


def _acosh(x: Array) -> Array:
    excess = jnp.minimum(x, _LARGE) - 1
    return jnp.log1p(x - 1 + jnp.where(x < _LARGE, jnp.sqrt(excess * (excess + 2)), x))


def _atanh(x: Array) -> Array:
    logs = jnp.log1p(jnp.stack([x, -x]))
    return (logs[0] - logs[1]) / 2


_HYPERBOLIC: dict[str, Callable[[Array], Array]] = {
    "sinh": _sinh, "cosh": _cosh, "asinh": _asinh, "acosh": _acosh, "atanh": _atanh,
}  # fmt: skip


@rule(op(_HYPERBOLIC, var("x"), dtype="float", role="activation"))
def _hyperbolic(builder: Builder, root: Node, x: Node) -> Node:
    """XLA would expand these after our rewrites, into stock exponentials and logarithms."""
    return inline_function(builder, _HYPERBOLIC[root.op], x)[0]


@rule(op("cumlogsumexp", var("x"), dtype="float", role="activation"))
def _running_logsumexp(builder: Builder, root: Node, x: Node) -> Node:
    scan = functools.partial(
        lax.associative_scan, jnp.logaddexp, reverse=root.params["reverse"], axis=root.params["axis"]
    )
    return inline_function(builder, scan, x)[0]


@rule(op("shift_right_arithmetic", op("bitcast_convert_type", var("x", dtype="float", role="secret")), 31))
def _sign_bit(builder: Builder, root: Node, x: Node) -> Node:
    """How `jnp.signbit` and `jnp.copysign` read a sign. SPU holds no IEEE bits."""
    return inline_function(builder, lambda x: -(x < 0).astype(root.dtype), x)[0]


@rule(op("shift_right_logical", var("x", role="secret"), broadcast(scalar("places"))))
def _logical_shift(builder: Builder, root: Node, x: Node, places: int) -> Node | None:
    """SPU shifts a whole ring element, whose sign fills more bits than the dtype has."""
    width = jnp.iinfo(root.dtype).bits
    if not jnp.issubdtype(root.dtype, jnp.signedinteger) or not 0 <= places < width:
        return None
    shifted = inline_function(builder, lambda x: (x >> places) & (2 ** (width - places) - 1), x)[0] if places else x
    return builder.broadcast(shifted, root.shape)


@rule(op("conv_general_dilated", var("x"), var("filters"), role="activation"))
def _grouped_convolution(builder: Builder, root: Node, x: Node, filters: Node) -> Node | None:
    """XLA would give the groups a third spatial axis, which SPU lacks. It treats depthwise ones otherwise."""
    groups, (x_axes, filter_axes, result_axes) = root.params["feature_group_count"], root.params["dimension_numbers"]
    if len(x.shape) != 4 or groups in (1, x.shape[x_axes[1]]):
        return None

    def group_by_group(x: Array, filters: Array) -> Array:
        pairs = zip(jnp.split(x, groups, x_axes[1]), jnp.split(filters, groups, filter_axes[0]), strict=True)
        parts = [root.primitive.bind(*pair, **root.params | {"feature_group_count": 1}) for pair in pairs]
        return jnp.concatenate(parts, result_axes[1])

    return inline_function(builder, group_by_group, x, filters)[0]


@rule(op("select_and_scatter_add", var("gradient"), var("x"), role="activation"))
def _pooling_gradient(builder: Builder, root: Node, gradient: Node, x: Node) -> Node | None:
    """Each window's gradient goes to its first extreme. SPU's own form is wrong on padded, overlapping windows."""
    sizes, strides, padding = (root.params[name] for name in ("window_dimensions", "window_strides", "padding"))
    if np.min(padding) < 0:
        return None
    spans = [(count - 1) * stride + 1 for count, stride in zip(gradient.shape, strides, strict=True)]
    find_extreme = jnp.argmax if root.params["select_prim"] is lax.ge_p else jnp.argmin

    def windows(x: Array) -> Array:
        padded = jnp.pad(x, padding, mode="edge")  # A copy of the edge changes no window's extreme.
        corners = np.ndindex(*sizes)
        return jnp.stack([lax.slice(padded, at, np.add(at, spans).tolist(), strides) for at in corners], -1)

    def scattered(gradient: Array, x: Array) -> Array:
        entries, scatter = jax.vjp(windows, x)
        wins = find_extreme(entries, -1)[..., None] == np.arange(entries.shape[-1])
        return scatter(jnp.where(wins, gradient[..., None], 0))[0]

    return inline_function(builder, scattered, gradient, x)[0]


_MAY_OVERFLOW = ("add", "sub", "neg", "mul", "shift_left", "dot_general", "reduce_sum", "cumsum", "integer_pow", "not")


@rule(op((*_MAY_OVERFLOW, "convert_element_type"), dtype="int", role="activation"))
def _narrow_integer(builder: Builder, root: Node) -> Node | None:
    """Integers of 8 and 16 bits wrap round, which they would not in SPU's ring."""
    limits, source = jnp.iinfo(root.dtype), root.inputs[0]
    if limits.bits > 16:
        return None
    if root.op == "convert_element_type" and (source.is_float or np.can_cast(source.dtype, root.dtype)):
        return None

    def wrapped(y: Array) -> Array:
        return (((y.astype(np.int32) - limits.min) & (2**limits.bits - 1)) + limits.min).astype(root.dtype)

    return inline_function(builder, wrapped, root)[0]
