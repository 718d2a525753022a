"""The arithmetic of `profile`, which computes a bill."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from mpc_approx.circuit.cost import Cost, price
from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.format import MAX_BITS_AT_ONCE, Format
from mpc_approx.circuit.reals import Reals
from mpc_approx.support.arrays import AnyArray


class Meter(Reals):
    """Adds up what a kernel would cost on SPU."""

    oblivious = rounds = True

    def __init__(self, ring_bits: int = 64, xp: Any = jnp) -> None:
        super().__init__(np.float32, xp)
        self.format, self.ring_bits, self.cost = Format(ring_bits), ring_bits, Cost()

    def charge(self, step: str, result: Fixed, turns: int = 1) -> None:
        if result.secret:
            self.cost += price(step, self.ring_bits).stacked(math.prod(result.shape) / turns).repeated(turns)

    def charge_extra(self, cost: Cost) -> None:
        self.cost += cost

    def load(self, array: AnyArray, secret: bool = True) -> Fixed:
        value = super().load(array, secret)
        if array.dtype == bool:
            self.charge("convert_bit", value, math.ceil(array.size / MAX_BITS_AT_ONCE))
        return value
