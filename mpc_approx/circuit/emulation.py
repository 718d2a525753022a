"""The arithmetic of `check` and the fitter."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.circuit.format import Format
from mpc_approx.circuit.reals import Reals
from mpc_approx.support.arrays import AnyArray, SameArray


class Emulation(Reals):
    """Doubles that round and wrap as SPU's ring does. With JAX it needs 64-bit mode."""

    rounds = True

    def __init__(self, format: Format, xp: Any = jnp) -> None:
        super().__init__(np.float64, xp)
        self.format = format

    def encode(self, value: AnyArray, degree: int = 1) -> Array:
        """SPU rounds towards zero, saturates, and turns NaN into 0."""
        limit, ulp = self.format.limit(1), self.format.ulp
        if not degree:
            return self.unwrap(value)
        value = self.unwrap(self.xp.clip(self.xp.nan_to_num(value), -limit, limit).astype(np.float32))
        return self.xp.trunc(value / ulp) * ulp

    def wrap(self, data: SameArray, degree: int) -> SameArray:
        ring = 4 * self.format.limit(degree)
        return data - ring * self.xp.floor(data / ring + 0.5)

    def overflow(self, product: SameArray) -> SameArray:
        """Beyond its limit, a truncated product is off by a multiple of the limit."""
        return self.wrap(2 * product, 2) / 2

    def truncate(self, data: Array) -> Array:
        """SPU rounds up with a probability equal to the dropped fraction. The golden ratio makes our dice."""
        dice = (self.xp.arange(data.size, dtype=np.float64) * 0.6180339887498949 % 1).reshape(data.shape)
        return self.xp.floor(self.overflow(data) / self.format.ulp + dice) * self.format.ulp

    def round(self, data: Array) -> Array:
        return self.truncate(data * self.format.ulp) / self.format.ulp
