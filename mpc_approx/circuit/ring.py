"""The arithmetic that runs on SPU."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import batching, mlir

from mpc_approx.circuit.arithmetic import Arithmetic
from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.format import MAX_BITS_AT_ONCE

# SPU's `prefer_a` turns a Boolean share into an arithmetic one and is otherwise the identity. XLA cannot see through
# it, so it also keeps XLA from reading a constant's bits as IEEE, from folding integers at 32 bits, and from merging
# two factors into one that encodes as 0.
_opaque_p = jax.core.Primitive("opaque")
_opaque_p.def_abstract_eval(lambda x, declared=None: x if declared is None else x.update(dtype=np.dtype(declared)))
batching.defvectorized(_opaque_p)
mlir.register_lowering(
    _opaque_p,
    lambda context, x, **_: (
        mlir.custom_call(
            "spu.prefer_a", result_types=[mlir.aval_to_ir_type(context.avals_out[0])], operands=[x]
        ).results
    ),
)
_opaque = _opaque_p.bind


def _to_integer(x: Array) -> Array:
    if x.dtype != bool or x.size <= MAX_BITS_AT_ONCE:
        return _opaque(x.astype(np.int32))
    parts = jnp.split(x.astype(np.int32).ravel(), np.arange(MAX_BITS_AT_ONCE, x.size, MAX_BITS_AT_ONCE))
    return lax.concatenate(list(map(_opaque, parts)), 0).reshape(x.shape)


class Ring(Arithmetic):
    """SPU's ring. A bitcast only relabels a ring element there, and products of integers are not truncated."""

    oblivious = rounds = True

    def unwrap(self, held: Array) -> Array:
        if jnp.issubdtype(held.dtype, jnp.floating):
            return lax.bitcast_convert_type(_opaque(jnp.asarray(held, np.float32)), np.int32)
        return held

    def load(self, array: Array, secret: bool = True) -> Fixed:
        if jnp.issubdtype(array.dtype, jnp.floating):
            return Fixed(self, array.astype(np.float32), 1, secret)
        return Fixed(self, _to_integer(array), 0, secret)

    def store(self, value: Fixed, dtype: Any) -> Array:
        if not jnp.issubdtype(dtype, jnp.floating):
            return value.data.astype(dtype)
        data = _opaque(value.truncated.at_degree(1).data)
        if dtype == np.float16:  # SPU aborts on a cast to float16, but lets us relabel.
            return lax.bitcast_convert_type(data.astype(np.int16), dtype)
        return lax.bitcast_convert_type(data, np.float32).astype(dtype)

    def encode(self, value: np.ndarray, degree: int) -> Array:
        return self.unwrap(value) if degree else _opaque(jnp.asarray(value, np.int32))

    def settle(self, data: Array) -> Array:
        # XLA would push each reshape down the elementwise steps after it, with all its passes run for every step.
        return _opaque(data)

    def raise_degree(self, data: Array) -> Array:
        return data * self.unwrap(np.ones(()))

    def truncate(self, data: Array) -> Array:
        # The ring element 1, read as a float, is 2^-f whatever f turns out to be at run time.
        ulp = lax.bitcast_convert_type(self.encode(np.ones(()), 0), np.float32)
        return lax.bitcast_convert_type(lax.bitcast_convert_type(data, np.float32) * ulp, np.int32)

    def is_negative(self, data: Array) -> Array:
        return _to_integer(data < np.int32(0))

    def gate(self, sign: Array, data: Array) -> Array:
        return sign * data

    def native_matmul(self, a: Fixed, b: Fixed, degree: int) -> Array:
        def operand(x: Fixed) -> Array:
            if degree == 2 and x is min(a, b, key=lambda each: each.held.size):
                # SPU does not truncate a product with an integer. Relabelling the larger operand too would copy it,
                # so this one passes for a float until the run, where only SPU's optional type checker minds.
                return _opaque(x.data, declared=np.float32)
            dtype = np.float32 if degree else np.int32
            return lax.bitcast_convert_type(x.held, dtype) if x.degree else x.held.astype(dtype)

        # Left in sight of a transpose, the product would have its operands swapped by XLA.
        product = operand(a) @ operand(b)
        return self.unwrap(product) if degree else _opaque(product)
