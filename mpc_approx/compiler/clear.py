"""Evaluates primitives in the clear, for constants and for the weights' owner. NumPy spares a compilation for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Primitive, ShapedArray

from mpc_approx import _compat
from mpc_approx.circuit.primitive import kernel_p
from mpc_approx.circuit.tables import table_p
from mpc_approx.kernels.rows import compact
from mpc_approx.support.arrays import is_random_key

_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "max": np.maximum, "min": np.minimum,
    "abs": np.abs, "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "sqrt": np.sqrt,
}  # fmt: skip
TRANSCENDENTAL = {"tanh", "logistic", "erf", "erfc", "exp", "log", "log1p", "expm1"}
ELEMENTWISE = {
    *_UFUNCS, *TRANSCENDENTAL, "convert_element_type", "select_n", "div", "rem", "pow", "integer_pow", "rsqrt", "sign",
    "floor", "ceil", "round", "xor", "sin", "cos", "clamp", "is_finite",
}  # fmt: skip
# Operations that only move elements, and have one operand.
MOVES = {"reshape", "transpose", "broadcast_in_dim", "slice"}

_KNOWN = {
    kernel_p,
    table_p,
    *_compat.RANDOM_PRIMITIVES,
    *(value for home in (lax, lax.linalg) for value in vars(home).values() if isinstance(value, Primitive)),
}


def knows(primitive: Primitive) -> bool:
    """Whether the primitive is one of JAX's own or ours, and so may be evaluated ahead of time."""
    return primitive in _KNOWN


def move(op: str, x: np.ndarray, params: dict[str, Any], shape: tuple[int, ...]) -> np.ndarray:
    """One of `MOVES`, as a view where NumPy can make one."""
    if op == "transpose":
        return x.transpose(params["permutation"])
    if op == "slice":
        return x[tuple(map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim))]
    return x.reshape(shape) if op == "reshape" else np.broadcast_to(x, shape)


def apply(
    primitive: Primitive, operands: Sequence[np.ndarray], params: dict[str, Any], aval: ShapedArray, result: int
) -> np.ndarray:
    """One result of a primitive, whose shape and dtype are `aval`. A random key stays a JAX array."""
    op = primitive.name
    if is_random_key(aval.dtype) or any(is_random_key(x.dtype) for x in operands):
        value = _in_jax(primitive, operands, params)[result]
        return value if is_random_key(aval.dtype) else np.asarray(value)
    if primitive is table_p:
        return operands[0]
    if op in MOVES:
        return np.asarray(move(op, operands[0], params, aval.shape))
    if op in ELEMENTWISE:  # Once for all the repeats of a broadcast.
        operands = np.broadcast_arrays(*map(compact, operands))
    with np.errstate(all="ignore"):
        value = _in_numpy(op, operands, params, aval.dtype)
        if value is None:
            value = _in_jax(primitive, operands, params)[result]
        return np.broadcast_to(np.asarray(value, aval.dtype), aval.shape)


def _in_numpy(op: str, operands: Sequence[np.ndarray], params: dict[str, Any], dtype: np.dtype) -> np.ndarray | None:
    """The result, if NumPy has the operation and treats all values as JAX does."""
    if op in _UFUNCS:
        return _UFUNCS[op](*operands)
    if op == "select_n" and len(operands) == 3:
        which, if_false, if_true = operands
        return np.where(which, if_true, if_false)
    if op == "convert_element_type":
        is_rounded = operands[0].dtype.kind not in "biu" and dtype.kind in "iu"  # JAX saturates, and NumPy wraps.
        return None if is_rounded else operands[0].astype(dtype)
    if op == "dot_general":
        summed, (stacked, _) = params["dimension_numbers"]
        left, right = (x.astype(dtype, copy=False) for x in operands)
        return None if stacked else np.tensordot(left, right, summed)
    return None


def _in_jax(primitive: Primitive, operands: Sequence[np.ndarray], params: dict[str, Any]) -> list[Any]:
    with jax.core.eval_context():  # Even inside a trace, this gives values.
        arrays = list(map(jnp.asarray, operands))
        results = params["kernel"].exact(*arrays) if primitive is kernel_p else primitive.bind(*arrays, **params)
    return jax.tree.leaves(results)
