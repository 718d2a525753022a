"""Arithmetic, activations, comparisons and conversions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from mpc_approx.compiler.tracing.pytorch.operations.table import Out, Tensor, cast, operation


def _in_result_dtype(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """PyTorch converts the operands of arithmetic to the result's dtype first."""
    return lambda out, *operands: function(*(jnp.asarray(cast(x, out.dtype)) for x in operands))


def _comparison(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def compare(_: Out, x: ArrayLike, y: ArrayLike) -> Tensor:
        has_float = any(jnp.issubdtype(jnp.result_type(each), jnp.floating) for each in (x, y))
        dtype = jnp.result_type(x, y, np.float32 if has_float else np.int32)
        return function(jnp.asarray(cast(x, dtype)), cast(y, dtype))

    return compare


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "abs": jnp.abs,
    "neg": jnp.negative,
    "sign": jnp.sign,
    "floor": lambda x: jnp.floor(x) if jnp.issubdtype(x.dtype, jnp.floating) else x,
    "ceil": lambda x: jnp.ceil(x) if jnp.issubdtype(x.dtype, jnp.floating) else x,
    "trunc": lambda x: jnp.trunc(x) if jnp.issubdtype(x.dtype, jnp.floating) else x,
    "round": jnp.round,
    "reciprocal": lambda x: 1 / x,
    "sqrt": jnp.sqrt,
    "rsqrt": lax.rsqrt,
    "exp": jnp.exp,
    "exp2": jnp.exp2,
    "expm1": jnp.expm1,
    "log": jnp.log,
    "log2": lambda x: jnp.log(x) * (1 / math.log(2)),
    "log10": lambda x: jnp.log(x) * (1 / math.log(10)),
    "log1p": jnp.log1p,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "tan": jnp.tan,
    "asin": jnp.arcsin,
    "acos": jnp.arccos,
    "atan": jnp.arctan,
    "atan2": jnp.arctan2,
    "sinh": jnp.sinh,
    "cosh": jnp.cosh,
    "asinh": jnp.arcsinh,
    "acosh": jnp.arccosh,
    "atanh": jnp.arctanh,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "log_sigmoid": jax.nn.log_sigmoid,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "mul.Tensor": jnp.multiply,
    "mul.Scalar": jnp.multiply,
    "div.Tensor": jnp.divide,
    "div.Scalar": jnp.divide,
    "floor_divide": jnp.floor_divide,
    "remainder.Tensor": jnp.remainder,
    "remainder.Scalar": jnp.remainder,
    "fmod.Tensor": jnp.fmod,
    "fmod.Scalar": jnp.fmod,
    "pow.Tensor_Tensor": jnp.power,
    "pow.Scalar": jnp.power,
    "logical_not": jnp.logical_not,
    "logical_and": jnp.logical_and,
    "logical_or": jnp.logical_or,
    "logical_xor": jnp.logical_xor,
    "bitwise_not": jnp.bitwise_not,
    **{
        f"bitwise_{name}.{overload}": getattr(jnp, f"bitwise_{name}")
        for name in ("and", "or", "xor")
        for overload in ("Tensor", "Scalar")
    },
}
for _name, _function in _ARITHMETIC.items():
    operation(_name)(_in_result_dtype(_function))
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    operation(f"{_name}.Tensor", f"{_name}.Scalar")(_comparison(getattr(operator, _name)))
operation("isnan")(lambda _, x: jnp.isnan(x))
operation("isinf")(lambda _, x: jnp.isinf(x))
operation("isfinite")(lambda _, x: jnp.isfinite(x))


def times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else jnp.multiply(x, cast(factor, x.dtype))


@operation("add.Tensor", "add.Scalar")
def add(out: Out, x: ArrayLike, y: ArrayLike, alpha: float = 1) -> Tensor:
    return jnp.add(cast(x, out.dtype), times(cast(y, out.dtype), alpha))


@operation("sub.Tensor", "sub.Scalar")
def sub(out: Out, x: ArrayLike, y: ArrayLike, alpha: float = 1) -> Tensor:
    return jnp.subtract(cast(x, out.dtype), times(cast(y, out.dtype), alpha))


@operation("rsub.Tensor", "rsub.Scalar")
def rsub(out: Out, x: ArrayLike, y: ArrayLike, alpha: float = 1) -> Tensor:
    return sub(out, y, x, alpha)


@operation("div.Tensor_mode", "div.Scalar_mode")
def div_rounded(out: Out, x: ArrayLike, y: ArrayLike, *, rounding_mode: str | None) -> Tensor:
    x, y = cast(x, out.dtype), cast(y, out.dtype)
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    quotient = lax.div(*jnp.broadcast_arrays(x, y))  # Of integers, it is truncated already.
    return jnp.trunc(quotient) if rounding_mode == "trunc" and jnp.issubdtype(out.dtype, jnp.floating) else quotient


@operation("pow.Tensor_Scalar")
def power(out: Out, x: Tensor, exponent: float) -> Tensor:
    x = cast(x, out.dtype)
    return lax.integer_pow(x, int(exponent)) if float(exponent).is_integer() else jnp.power(x, exponent)


@operation("clamp", "clamp.Tensor")
def clamp(out: Out, x: Tensor, low: ArrayLike | None = None, high: ArrayLike | None = None) -> Tensor:
    x = cast(x, out.dtype)
    x = x if low is None else jnp.maximum(x, cast(low, out.dtype))
    return x if high is None else jnp.minimum(x, cast(high, out.dtype))


@operation("hardtanh")
def hardtanh(out: Out, x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return clamp(out, x, low, high)


@operation("gelu")
def gelu(_: Out, x: Tensor, *, approximate: str = "none") -> Tensor:
    return jax.nn.gelu(x, approximate=approximate == "tanh")


@operation("softplus")
def softplus(_: Out, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    smooth = times(jax.nn.softplus(times(x, beta)), 1 / beta)
    # From PyTorch's default threshold up, float32 cannot tell softplus(x) from x.
    return smooth if threshold >= 20 else jnp.where(times(x, beta) > threshold, x, smooth)


@operation("elu")
def elu(_: Out, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    if input_scale == 1:
        return times(jax.nn.elu(x, alpha), scale)
    return times(jnp.where(x > 0, x, alpha * jnp.expm1(jnp.minimum(x, 0) * input_scale)), scale)


@operation("leaky_relu")
def leaky_relu(_: Out, x: Tensor, slope: float = 0.01) -> Tensor:
    return jax.nn.leaky_relu(x, slope)


@operation("where.self")
def where(out: Out, condition: Tensor, x: ArrayLike, y: ArrayLike) -> Tensor:
    return jnp.where(condition, cast(x, out.dtype), cast(y, out.dtype))


@operation("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(out: Out, x: Tensor, mask: Tensor, value: ArrayLike) -> Tensor:
    return where(out, mask, value, x)


@operation("clone", "_to_copy", "alias", "detach")
def same_values(_: Out, x: Tensor, **_placement: object) -> Tensor:
    return x


@operation("copy", "fill.Scalar", "fill.Tensor")
def overwritten(out: Out, _: Tensor, values: ArrayLike, non_blocking: bool = False) -> Tensor:
    return jnp.broadcast_to(cast(values, out.dtype), out.shape)


@operation("native_dropout")
def dropout_in_evaluation(outs: list[Out], x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x, np.ones(outs[1].shape, bool)
