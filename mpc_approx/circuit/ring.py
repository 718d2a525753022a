"""The arithmetic that runs on SPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import batching, mlir

from mpc_approx.circuit.arithmetic import Arithmetic
from mpc_approx.circuit.cost import MAX_BITS_BY_TRANSFER
from mpc_approx.circuit.fixed import Fixed
from mpc_approx.circuit.format import MAX_BITS_AT_ONCE, Format
from mpc_approx.support.arrays import AnyArray


def _result_type(context: Any) -> Any:
    return mlir.aval_to_ir_type(context.avals_out[0])


# SPU's `prefer_a` turns a Boolean share into an arithmetic one and is otherwise the identity. XLA cannot see through
# it, so it also keeps XLA from reading a constant's bits as IEEE, from folding integers at 32 bits, and from merging
# two factors into one that encodes as 0.
_opaque_p = jax.core.Primitive("opaque")
_opaque_p.def_abstract_eval(lambda x, declared=None: x if declared is None else x.update(dtype=np.dtype(declared)))
batching.defvectorized(_opaque_p)
mlir.register_lowering(
    _opaque_p,
    lambda context, x, **_: (
        mlir.custom_call("spu.prefer_a", result_types=[_result_type(context)], operands=[x]).results
    ),
)
_opaque = _opaque_p.bind

# XLA takes our integers for 32 bits wide, and so they are in the smallest ring. Constants and shifts stay below that.
_STEP_BITS = 30


def unseen_by_xla(public: Array) -> Array:
    """The same numbers, which XLA can neither fold nor rearrange."""
    return _opaque(public)


def _to_integer(x: AnyArray) -> Array:
    return _convert_in_parts(jnp.asarray(x, np.int32)) if x.dtype == bool else _opaque(x.astype(np.int32))


def _convert_in_parts(bits: Array) -> Array:
    """Boolean shares of a few bits as arithmetic shares, in parts that SPU converts safely."""
    if bits.size <= MAX_BITS_AT_ONCE:
        return _opaque(bits)
    parts = jnp.split(bits.ravel(), np.arange(MAX_BITS_AT_ONCE, bits.size, MAX_BITS_AT_ONCE))
    return lax.concatenate(list(map(_opaque, parts)), 0).reshape(bits.shape)


def _hidden(integers: Any) -> Array:
    """Public integers that XLA cannot fold at 32 bits."""
    return _opaque(jnp.asarray(np.asarray(integers, np.int32)))


def _shifted(shift: Callable[[Array, Array], Array], x: Array, count: int) -> Array:
    """A shift by any count. In one step, a count beyond the size of the ring would be undefined."""
    for done in range(0, count, _STEP_BITS):
        x = shift(x, jnp.broadcast_to(_hidden(min(count - done, _STEP_BITS)), x.shape))
    return x


class Ring(Arithmetic):
    """SPU's ring. A bitcast only relabels a ring element there, and products of integers are not truncated."""

    oblivious = rounds = True
    # The real format is known only at run time. Words are written for the widest ring, and work in the others.
    format = Format(128)

    def unwrap(self, held: AnyArray) -> Array:
        if jnp.issubdtype(held.dtype, jnp.floating):
            return lax.bitcast_convert_type(_opaque(jnp.asarray(held, np.float32)), np.int32)
        return jnp.asarray(held)

    def load(self, array: AnyArray, secret: bool = True) -> Fixed:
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

    def round(self, data: Array) -> Array:
        # Right after a truncation, XLA would merge the two factors into one that encodes as 0.
        return self.truncate(_opaque(data))

    def ring_element(self, data: Array, degree: int) -> Array:
        return data

    def to_word(self, lanes: Sequence[Array], width: int) -> Array:
        total = lanes[0]
        for i, lane in enumerate(lanes[1:], 1):
            total = total + lane * self.encode_word(np.asarray(1 << i * width, object))
        # Any gate makes SPU convert its operand. This one does nothing else, so the gates after it share the result.
        return total ^ _hidden(0)

    def encode_word(self, patterns: np.ndarray) -> Array:
        low = _hidden(patterns % (1 << _STEP_BITS))
        high = np.asarray(patterns >> _STEP_BITS, object)
        return low + self.encode_word(high) * _hidden(1 << _STEP_BITS) if high.any() else low

    def from_word(self, word: Array, width: int) -> Array:
        return _convert_in_parts(word) if width <= MAX_BITS_BY_TRANSFER else _opaque(word)

    def word_shape(self, word: Array) -> tuple[int, ...]:
        return word.shape

    def shift_word(self, word: Array, left: int) -> Array:
        return _shifted(lax.shift_left if left > 0 else lax.shift_right_logical, word, abs(left))

    def spread_sign(self, word: Array) -> Array:
        return _shifted(lax.shift_right_arithmetic, word, self.format.ring_bits - 1)

    def move_words(self, rearrange: Callable[..., Array], *words: Array) -> Array:
        return rearrange(*words)

    def is_negative(self, data: Array) -> Array:
        return _to_integer(data < np.int32(0))

    def gate(self, sign: Array, data: Array) -> Array:
        return sign * data

    def native_matmul(self, a: Fixed, b: Fixed, degree: int) -> Array:
        def operand(x: Fixed) -> AnyArray:
            if degree == 2 and x is min(a, b, key=lambda each: each.held.size):
                # SPU does not truncate a product with an integer. Relabelling the larger operand too would copy it,
                # so this one passes for a float until the run, where only SPU's optional type checker minds.
                return _opaque(x.data, declared=np.float32)
            dtype = np.float32 if degree else np.int32
            return lax.bitcast_convert_type(x.held, dtype) if x.degree else x.held.astype(dtype)

        # Left in sight of a transpose, the product would have its operands swapped by XLA.
        product = operand(a) @ operand(b)
        return self.unwrap(product) if degree else _opaque(product)
