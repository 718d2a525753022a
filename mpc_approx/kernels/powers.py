"""Reciprocals and inverse roots of each element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array, lax

from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.primitive import Replacement
from mpc_approx.kernels.octaves import POWERS, power_by_bisection


@dataclass(frozen=True)
class Power(Replacement):
    """1/x or 1/√x for x in [2^low, 2^high]."""

    function: str
    low: int
    high: int
    mixed_axes = 0

    @property
    def name(self) -> str:
        return self.function

    def exact(self, x: Array) -> Array:
        return lax.rsqrt(x) if self.function == "rsqrt" else 1 / x

    def circuit(self, x: Fixed) -> Fixed:
        return power_by_bisection(x, self.function, self.low, self.high)

    def tangent(self, operands: Sequence[Array], tangents: Sequence[Array], result: Array) -> Array:
        return POWERS[self.function] * result ** round(1 - 1 / POWERS[self.function]) * tangents[0]
