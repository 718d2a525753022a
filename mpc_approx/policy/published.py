"""Published approximations that a `Policy` can name, written in stock JAX from their papers' formulas.

PUMA: Dong et al., 2023, arXiv:2307.12533. SHAFT: Kei and Chow, NDSS 2025. The tutorial is SecretFlow's GPT-2 example.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def horner(x: Array, coefficients: Sequence[ArrayLike]) -> Array:
    y = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        y = y * x + coefficient
    return y


def _puma(x: Array, edges: Sequence[float], low: Sequence[float], middle: Sequence[float]) -> Array:
    """0, then two polynomials, then x. The powers are shared, and only even ones are needed above the third."""
    square = x * x
    fourth = square * square
    powers: dict[int, ArrayLike] = {0: 1, 1: x, 2: square, 3: square * x, 4: fourth, 6: fourth * square}
    low_piece, middle_piece = (sum(c * powers[i] for i, c in enumerate(each) if c) for each in (low, middle))
    first, second, third = (x < edge for edge in edges)
    return jnp.where(first ^ second, low_piece, 0) + jnp.where(second ^ third, middle_piece, 0) + jnp.where(third, 0, x)


def puma_gelu(x: Array) -> Array:
    low = (-0.5054031199708174, -0.42226581151983866, -0.11807612951181953, -0.011034134030615728)
    middle = (0.008526321541038084, 0.5, 0.3603292692789629, 0, -0.037688200365904236, 0, 0.0018067462606141187)
    return _puma(x, (-4, -1.95, 3), low, middle)


def puma_silu(x: Array) -> Array:
    low = (-0.3067541139982155, -0.0819767021525476, -0.0055465625580307)
    middle = (0.0085064025895951, 0.5, 0.2281430841728270, 0, -0.011113046708173, 0, 0.0002743776353465)
    return _puma(x, (-8, -4, 4), low, middle)


def around_relu(x: Array, edge: float, correction: Callable[[Array], Array]) -> Array:
    """relu(x) + [|x| < edge]·correction(|x|)."""
    relu = jnp.where(x < 0, 0, x)
    magnitude = relu + relu - x
    return relu + jnp.where(magnitude < edge, correction(magnitude), 0)


def shaft_gelu(x: Array) -> Array:
    return around_relu(x, 3, lambda a: horner(a, (0.00410626, -0.55386347, 0.5658561, -0.19719836, 0.02328962)))


def _clipped_softmax(x: Array, where: Array | None, *, clip_before_sum: bool) -> Array:
    x = x if where is None else jnp.where(where, x, -jnp.inf)
    shifted = x - x.max(-1, keepdims=True)
    exps = jnp.exp(shifted)
    kept = jnp.where(shifted > -14, exps, 0)
    return kept / (kept if clip_before_sum else exps).sum(-1, keepdims=True)


def puma_softmax(x: Array, where: Array | None = None) -> Array:
    return _clipped_softmax(x, where, clip_before_sum=True)


def tutorial_softmax(x: Array, where: Array | None = None) -> Array:
    """Wrong on SPU: the exponentials of masked scores explode, and enter the sum before they are zeroed."""
    return _clipped_softmax(x, where, clip_before_sum=False)


PUBLISHED: dict[str, dict[str, Callable[..., Array]]] = {
    "gelu": {"puma": puma_gelu, "shaft": shaft_gelu},
    "silu": {"puma": puma_silu},
    "softmax": {"puma": puma_softmax, "tutorial": tutorial_softmax},
}
