"""Selections and casts that stock SPU gets wrong or aborts on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array, lax
from jax.typing import DTypeLike

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.primitive import Kernel


@dataclass(frozen=True)
class Select(Kernel):
    """`lax.select_n` with a Boolean, whose conversion is safe at any size."""

    mixed_axes = 0
    is_exact = True

    @property
    def name(self) -> str:
        return "select"

    def exact(self, which: Array, if_false: Array, if_true: Array) -> Array:
        return lax.select_n(which, if_false, if_true)

    def circuit(self, which: Fixed, if_false: Fixed, if_true: Fixed) -> Fixed:
        return if_false + which * (if_true - if_false)


@dataclass(frozen=True)
class Cast(Kernel):
    """A cast between floats that SPU survives even if it goes to float16."""

    dtype: DTypeLike
    mixed_axes = 0
    is_exact = True

    @property
    def name(self) -> str:
        return "cast"

    def exact(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def circuit(self, x: Fixed) -> Fixed:
        return x

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        return tangents[0].astype(self.dtype)


def cast(x: Array, dtype: DTypeLike) -> Array:
    return x if x.dtype == dtype else Cast(dtype)(x)
