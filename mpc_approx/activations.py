"""Activations and elementary functions for SPU, with the signatures of `jax.nn` and `jax.numpy`.

All run on SPU and on plain JAX, are differentiable, and keep their input's dtype. Errors and bytes per element are
for ABY3 with a 64-bit ring and 18 fraction bits.

Activations hold on ±2^25, and their errors are absolute. On more than 49,984 elements, GELU, quick-GELU, SiLU and
softplus spend 16 bytes more, so that their messages do not grow with the size.

Elementary functions hold for all operands and results up to 2^44. Their error is 1e-3 of the result, plus 2e-5.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mpc_approx.errors import UsageError
from mpc_approx.fits.piecewise import as_floating
from mpc_approx.kernels.activation import Activation, SoftCap
from mpc_approx.kernels.division import Quotient
from mpc_approx.kernels.exponential import Exp, Expm1, Log
from mpc_approx.kernels.log_softmax import LogAddExp, LogSoftmax, LogSumExp
from mpc_approx.kernels.powers import BoundedPower, OverRoot, Sqrt
from mpc_approx.kernels.products import Scale
from mpc_approx.kernels.rows import Axes, reduce_rows
from mpc_approx.kernels.softmax import MAX_ROW, Softmax
from mpc_approx.kernels.softmax_axes import apply_softmax


def _activate(function: str, x: ArrayLike) -> Array:
    return Activation(function, choice="default")(as_floating(x))


def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """x·Φ(x), in the tanh form if `approximate` and else the erf form. Error 2.1e-3, 460 bytes."""
    return _activate("gelu" if approximate else "gelu_erf", x)


def quick_gelu(x: ArrayLike) -> Array:
    """x·sigmoid(1.702·x). Error 2.1e-3, 512 bytes."""
    return _activate("quick_gelu", x)


def silu(x: ArrayLike) -> Array:
    """x·sigmoid(x). Error 1.1e-3, 564 bytes."""
    return _activate("silu", x)


def mish(x: ArrayLike) -> Array:
    """x·tanh(softplus(x)). Error 2.6e-3, 832 bytes."""
    return _activate("mish", x)


def sigmoid(x: ArrayLike) -> Array:
    """1/(1 + exp(−x)), within [0, 1]. Error 7.5e-4, 512 bytes."""
    return _activate("sigmoid", x)


def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent. Error 1.5e-3, 564 bytes."""
    return _activate("tanh", x)


def erf(x: ArrayLike) -> Array:
    """The error function. Error 4.9e-4, 564 bytes."""
    return _activate("erf", x)


def softplus(x: ArrayLike) -> Array:
    """log(1 + exp(x)), never negative. Error 7.3e-4, 512 bytes."""
    return _activate("softplus", x)


def log_sigmoid(x: ArrayLike) -> Array:
    """log(sigmoid(x)), never positive. Error 1e-3·max(|result|, 0.03), 616 bytes."""
    return _activate("log_sigmoid", x)


def elu(x: ArrayLike, alpha: float = 1.0) -> Array:
    """x above 0, and alpha·(exp(x) − 1) below, for alpha from 1/64 to 8. Error 7e-4·max(alpha, 1), 564 bytes."""
    return Activation("elu", alpha=float(alpha), choice="default")(as_floating(x))


def celu(x: ArrayLike, alpha: float = 1.0) -> Array:
    """x above 0, and alpha·(exp(x/alpha) − 1) below, with the range of alpha, the error and the cost of `elu`."""
    return Activation("celu", alpha=float(alpha), choice="default")(as_floating(x))


def selu(x: ArrayLike) -> Array:
    """1.0507·elu(x, 1.6733). Error 1.2e-3, and 4e-6·x above 0; 592 bytes."""
    return _activate("selu", x)


def soft_cap(x: ArrayLike, cap: float) -> Array:
    """cap·tanh(x/cap), which bounds logits. Error 1.2e-4·cap; about 750 bytes."""
    if not 1 <= cap <= 2**20:
        raise UsageError(f"cap must be from 1 to 2^20, not {cap}.")
    squashed = SoftCap(choice="default")(Scale(1 / float(cap))(as_floating(x)))
    return Scale(float(cap))(squashed)


def exp(x: ArrayLike) -> Array:
    """e^x for any x, held at 1.6e13. 748 bytes."""
    return Exp(choice="default")(as_floating(x))


def expm1(x: ArrayLike) -> Array:
    """e^x − 1 for any x, held at 1.6e13. 912 bytes."""
    return Expm1(choice="default")(as_floating(x))


def log(x: ArrayLike) -> Array:
    """The natural logarithm, which is never positive up to 1, and about −15 at 0. 1,495 bytes."""
    return Log(choice="default")(as_floating(x))


def log1p(x: ArrayLike) -> Array:
    """log(1 + x). 1,495 bytes."""
    return Log(plus_one=True, choice="default")(as_floating(x))


def sqrt(x: ArrayLike) -> Array:
    """√x, and on SPU 0 for a negative x. 1,711 bytes."""
    return Sqrt(choice="default")(as_floating(x))


def divide(a: ArrayLike, b: ArrayLike) -> Array:
    """a/b, which on SPU is finite for b = 0. 1,723 bytes, or about 400 where one b serves many."""
    return Quotient(choice="default")(*_at_one_rank(a, b))


def reciprocal(x: ArrayLike, *, domain: tuple[float, float] | None = None) -> Array:
    """1/x, in 1,459 bytes.

    A positive `domain` within [2^-18, 2^26] makes it cheaper: 912 bytes on [2^-8, 2^8]. The error is then 1e-3,
    relative above 0.01, and results outside the domain are wrong.
    """
    return divide(1, x) if domain is None else _power("reciprocal", x, domain)


def rsqrt(x: ArrayLike, *, domain: tuple[float, float] | None = None) -> Array:
    """1/√x, in 1,583 bytes. `domain` is as for `reciprocal`: 1,156 bytes on [2^-8, 2^24]."""
    return OverRoot(choice="default")(*_at_one_rank(1, x)) if domain is None else _power("rsqrt", x, domain)


def logaddexp(a: ArrayLike, b: ArrayLike) -> Array:
    """log(e^a + e^b), of which either may be a mask. Absolute error 7.3e-4, 512 bytes."""
    return LogAddExp(choice="default")(*_at_one_rank(a, b))


def _at_one_rank(a: ArrayLike, b: ArrayLike) -> list[Array]:
    """Two operands as floats of one dtype and rank, still to be broadcast."""
    rank = len(_broadcast_shape(a, b))
    dtype = as_floating(jnp.zeros((), jnp.result_type(a, b))).dtype
    return [jnp.array(x, dtype, copy=False, ndmin=rank) for x in (a, b)]


def _broadcast_shape(a: ArrayLike, b: ArrayLike) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(np.shape(a), np.shape(b))
    except ValueError:
        raise UsageError(f"The shapes {np.shape(a)} and {np.shape(b)} must broadcast together.") from None


def _power(function: str, x: ArrayLike, domain: tuple[float, float]) -> Array:
    low, high = domain
    if not 2.0**-18 <= low < high <= 2.0**26:
        raise UsageError(f"The domain must run from low to high within [2^-18, 2^26], not {domain}.")
    return BoundedPower(function, math.floor(math.log2(low)), math.ceil(math.log2(high)), choice="default")(
        as_floating(x)
    )


def swiglu(x: ArrayLike, y: ArrayLike | None = None) -> Array:
    """silu(x)·y. Without `y`, the last axis of `x` is split in two: the gate, then the value."""
    return _gated(silu, x, y)


def geglu(x: ArrayLike, y: ArrayLike | None = None) -> Array:
    """gelu(x)·y. Without `y`, the last axis of `x` is split in two: the gate, then the value."""
    return _gated(gelu, x, y)


def _gated(activation: Callable[[Array], Array], x: ArrayLike, y: ArrayLike | None) -> Array:
    x = as_floating(x)
    if y is None:
        if not x.ndim or x.shape[-1] % 2:
            raise UsageError(f"Cannot split the last axis of shape {x.shape} in two. Give it an even size, or pass y.")
        x, y = jnp.split(x, 2, axis=-1)
    _broadcast_shape(x, y)
    return activation(x) * y


def softmax(x: ArrayLike, axis: Axes = -1, where: Array | None = None, initial: object = None) -> Array:
    """exp(x)/Σ exp(x), for any spread of scores and any mask value. Error 1e-3; 675 bytes on rows of 128.

    Args:
      x: the scores, with up to 2^20 in a row.
      axis: an axis, several, or None for all.
      where: false where the result should be 0. SPU skips blocks that a concrete array hides, such as a causal mask.
      initial: ignored, as in `jax.nn`.
    """
    return apply_softmax(lambda spans: Softmax(spans=spans, choice="default"), x, axis, where)


def log_softmax(x: ArrayLike, axis: Axes = -1, where: Array | None = None, initial: object = None) -> Array:
    """x − log Σ exp(x), never positive, with the arguments of `softmax`. Error 4e-3."""
    return apply_softmax(lambda _: LogSoftmax(choice="default"), x, axis, where)


def logsumexp(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None) -> Array:
    """log Σ exp(x), for any scores and masks, with up to 2^20 in a sum. Absolute error 1e-3; 603 bytes on rows of 128.

    Args:
      x: the scores.
      axis: an axis, several, or None for all.
      keepdims: whether the summed axes stay, with length 1.
      where: false for entries to leave out.
    """
    operands = [as_floating(x)]
    if where is not None:
        shape = _broadcast_shape(x, where)
        operands = [jnp.broadcast_to(each, shape) for each in (*operands, jnp.asarray(where, bool))]

    def on_rows(scores: Array, *shown: Array) -> Array:
        if not 0 < scores.shape[-1] <= MAX_ROW:
            raise UsageError(
                f"logsumexp takes 1 to {MAX_ROW} entries in a sum, not {scores.shape[-1]}. Check the axis."
            )
        return LogSumExp(choice="default")(scores, *shown)

    return reduce_rows(on_rows, operands, axis, keepdims=keepdims)
