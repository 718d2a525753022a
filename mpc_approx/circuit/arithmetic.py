"""What an arithmetic must provide to give `Fixed` a meaning."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpc_approx.circuit.cost import Cost
from mpc_approx.circuit.fixed import Fixed


class Arithmetic:
    """The steps that `Fixed` is made of, on arrays that hold real values."""

    xp: Any = jnp
    # Whether maxima and lookups must be spelt out as comparisons and products.
    oblivious = False
    # Whether numbers are in fixed point, where adding a large one and taking it away again loses nothing.
    rounds = False

    def load(self, array: Array, secret: bool = True) -> Fixed:
        return Fixed(self, array, int(jnp.issubdtype(array.dtype, jnp.floating)), secret)

    def store(self, value: Fixed, dtype: Any) -> Array:
        return value.truncated.data.astype(dtype)

    def unwrap(self, held: Array) -> Array:
        raise NotImplementedError

    def encode(self, value: np.ndarray, degree: int) -> Array:
        return self.unwrap(value)

    def settle(self, data: Array) -> Array:
        """Marks the end of a run of reshapes and transposes."""
        return data

    def raise_degree(self, data: Array) -> Array:
        return data

    def truncate(self, data: Array) -> Array:
        return data

    def is_negative(self, data: Array) -> Array:
        return (data < 0).astype(data.dtype)

    def gate(self, sign: Array, data: Array) -> Array:
        return self.xp.where(sign == 0, 0, sign * data)

    def matmul(self, a: Array, b: Array) -> Array:
        return self.xp.matmul(a, b)

    def native_matmul(self, a: Fixed, b: Fixed, degree: int) -> Array:
        product = self.matmul(a.data, b.data)
        return self.truncate(product) if degree < a.degree + b.degree else product

    def slice(self, data: Array, start: int, stop: int | None, step: int, axis: int) -> Array:
        if self.xp is np:
            return np.moveaxis(np.moveaxis(data, axis, 0)[start:stop:step], 0, axis)
        return lax.slice_in_dim(data, start, stop, step, axis % data.ndim)

    def charge(self, step: str, result: Fixed, turns: int = 1) -> None:
        """Notes a step that communicates if `result` is secret."""

    def charge_extra(self, cost: Cost) -> None:
        """Notes work that SPU does by a protocol of its own."""
