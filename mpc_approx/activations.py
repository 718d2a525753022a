"""Activation functions for SPU, with the signatures of `jax.nn`.

All run on SPU and on plain JAX, are differentiable, and keep their input's dtype. Errors and bytes per element are
for ABY3 with a 64-bit ring and 18 fraction bits. Where no range is given, it is ±2^25. On more than 49,984 elements,
GELU, quick-GELU, SiLU and softplus spend 16 bytes more, so that their messages do not grow with the size.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.errors import UsageError
from mpc_approx.fits.piecewise import as_floating
from mpc_approx.kernels.activation import Activation, SoftCap
from mpc_approx.kernels.log_softmax import LogSoftmax
from mpc_approx.kernels.powers import BoundedPower
from mpc_approx.kernels.products import Scale
from mpc_approx.kernels.rows import Axes
from mpc_approx.kernels.softmax import Softmax
from mpc_approx.kernels.softmax_axes import apply_softmax


def _activate(function: str, x: Array) -> Array:
    return Activation(function, choice="default")(as_floating(x))


def gelu(x: Array, approximate: bool = True) -> Array:
    """x·Φ(x), in the tanh form if `approximate` and else the erf form. Error 2.1e-3, 460 bytes."""
    return _activate("gelu" if approximate else "gelu_erf", x)


def quick_gelu(x: Array) -> Array:
    """x·sigmoid(1.702·x). Error 2.1e-3, 512 bytes."""
    return _activate("quick_gelu", x)


def silu(x: Array) -> Array:
    """x·sigmoid(x). Error 1.1e-3, 564 bytes."""
    return _activate("silu", x)


def mish(x: Array) -> Array:
    """x·tanh(softplus(x)). Error 2.6e-3, 832 bytes."""
    return _activate("mish", x)


def sigmoid(x: Array) -> Array:
    """1/(1 + exp(−x)). Error 7.5e-4, 512 bytes."""
    return _activate("sigmoid", x)


def tanh(x: Array) -> Array:
    """The hyperbolic tangent. Error 1.5e-3, 512 bytes."""
    return _activate("tanh", x)


def erf(x: Array) -> Array:
    """The error function. Error 4.9e-4, 512 bytes."""
    return _activate("erf", x)


def softplus(x: Array) -> Array:
    """log(1 + exp(x)). Error 7.3e-4, 512 bytes."""
    return _activate("softplus", x)


def exp(x: Array) -> Array:
    """e^x for x ≤ 16, and e^16 above. Error 2e-3, relative above 0.03; 644 bytes."""
    return _activate("exp", x)


def soft_cap(x: Array, cap: float) -> Array:
    """cap·tanh(x/cap), which bounds logits. Error 1.2e-4·cap; about 750 bytes."""
    if not 1 <= cap <= 2**20:
        raise UsageError(f"cap must be from 1 to 2^20, not {cap}.")
    return SoftCap(choice="default")(Scale(1 / float(cap))(as_floating(x))) * cap


def reciprocal(x: Array, *, domain: tuple[float, float] = (2.0**-8, 2.0**8)) -> Array:
    """1/x on a positive `domain` within [2^-18, 2^26]. Error 1e-3, relative above 0.01. A wider one costs more."""
    return _power("reciprocal", x, domain)


def rsqrt(x: Array, *, domain: tuple[float, float] = (2.0**-8, 2.0**24)) -> Array:
    """1/√x on a positive `domain` within [2^-18, 2^26]. Error 1e-3, relative above 0.01. A wider one costs more."""
    return _power("rsqrt", x, domain)


def _power(function: str, x: Array, domain: tuple[float, float]) -> Array:
    low, high = domain
    if not 2.0**-18 <= low < high <= 2.0**26:
        raise UsageError(f"The domain must run from low to high within [2^-18, 2^26], not {domain}.")
    return BoundedPower(function, math.floor(math.log2(low)), math.ceil(math.log2(high)), choice="default")(
        as_floating(x)
    )


def swiglu(x: Array, y: Array | None = None) -> Array:
    """silu(x)·y. Without `y`, the last axis of `x` is split in two: the gate, then the value."""
    return _gated(silu, x, y)


def geglu(x: Array, y: Array | None = None) -> Array:
    """gelu(x)·y. Without `y`, the last axis of `x` is split in two: the gate, then the value."""
    return _gated(gelu, x, y)


def _gated(activation: Callable[[Array], Array], x: Array, y: Array) -> Array:
    x = as_floating(x)
    if y is None:
        if not x.ndim or x.shape[-1] % 2:
            raise UsageError(f"Cannot split the last axis of shape {x.shape} in two. Give it an even size, or pass y.")
        x, y = jnp.split(x, 2, axis=-1)
    try:
        np.broadcast_shapes(x.shape, jnp.shape(y))
    except ValueError:
        raise UsageError(f"The shapes {x.shape} and {jnp.shape(y)} must broadcast together.") from None
    return activation(x) * y


def softmax(x: Array, axis: Axes = -1, where: Array | None = None, initial: object = None) -> Array:
    """exp(x)/Σ exp(x), for any spread of scores and any mask value. Error 1e-3; 675 bytes on rows of 128.

    Args:
      x: the scores, with up to 2^20 in a row.
      axis: an axis, several, or None for all.
      where: false where the result should be 0. SPU skips blocks that a concrete array hides, such as a causal mask.
      initial: ignored, as in `jax.nn`.
    """
    return apply_softmax(lambda spans: Softmax(spans=spans, choice="default"), x, axis, where)


def log_softmax(x: Array, axis: Axes = -1, where: Array | None = None, initial: object = None) -> Array:
    """x − log Σ exp(x), with the arguments of `softmax`. Error 4e-3."""
    return apply_softmax(lambda _: LogSoftmax(choice="default"), x, axis, where)
