"""The arithmetic of plain JAX and NumPy."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mpc_approx.circuit.arithmetic import Arithmetic
from mpc_approx.support.arrays import AnyArray


class Reals(Arithmetic):
    """Plain floats, in JAX or NumPy."""

    def __init__(self, dtype: Any = np.float32, xp: Any = jnp) -> None:
        self.dtype, self.xp = dtype, xp

    def unwrap(self, held: AnyArray) -> Array:
        return self.xp.asarray(held, self.dtype)
