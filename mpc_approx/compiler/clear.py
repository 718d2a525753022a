"""Evaluates primitives in the clear, for constants and for the weights' owner. NumPy spares a compilation for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpc_approx.circuit.primitive import kernel_p
from mpc_approx.kernels.rows import compact

_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "max": np.maximum, "min": np.minimum,
    "abs": np.abs, "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "sqrt": np.sqrt,
    "convert_element_type": lambda x: x, "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}  # fmt: skip
TRANSCENDENTAL = {"tanh", "logistic", "erf", "erfc", "exp", "log", "log1p", "expm1"}
ELEMENTWISE = {
    *_UFUNCS, *TRANSCENDENTAL, "div", "rem", "pow", "integer_pow", "rsqrt", "sign", "floor", "ceil", "round", "xor",
    "sin", "cos", "clamp", "is_finite",
}  # fmt: skip
# Operations that only move elements, and have one operand.
MOVES = {"reshape", "transpose", "broadcast_in_dim", "slice"}

_KNOWN = {kernel_p, *(getattr(lax, name) for name in dir(lax) if name.endswith("_p"))}


def knows(primitive: Any, aval: Any) -> bool:
    return primitive in _KNOWN and not jnp.issubdtype(aval.dtype, jax.dtypes.extended)


def move(op: str, x: np.ndarray, params: dict[str, Any], shape: tuple[int, ...]) -> np.ndarray:
    if op == "transpose":
        return x.transpose(params["permutation"])
    if op == "slice":
        return x[tuple(map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim))]
    return x.reshape(shape) if op == "reshape" else np.broadcast_to(x, shape)


def apply(primitive: Any, operands: Sequence[np.ndarray], params: dict[str, Any], aval: Any, result: int) -> np.ndarray:
    op = primitive.name
    if op in MOVES:
        return np.asarray(move(op, operands[0], params, aval.shape))
    if op in ELEMENTWISE:
        operands = np.broadcast_arrays(*map(compact, operands))
    if op == "dot_general" and not params["dimension_numbers"][1][0]:
        value = np.tensordot(operands[0], operands[1], params["dimension_numbers"][0])
    elif op in _UFUNCS and not (
        op == "convert_element_type" and operands[0].dtype.kind == "f" and aval.dtype.kind in "iu"
    ):
        with np.errstate(all="ignore"):
            value = _UFUNCS[op](*operands)
    else:
        with jax.core.eval_context():
            exact = (
                params["kernel"].exact if primitive is kernel_p else lambda *arrays: primitive.bind(*arrays, **params)
            )
            value = jax.tree.leaves(exact(*map(jnp.asarray, operands)))[result]
    return np.broadcast_to(np.asarray(value, aval.dtype), aval.shape)
