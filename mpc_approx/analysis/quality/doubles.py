"""A graph's operations computed exactly, in doubles and 64-bit integers. It needs JAX's 64-bit mode.

The common ones run in NumPy, because XLA would take longer to compile them than a small program takes to run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from mpc_approx.circuit.primitive import Kernel
from mpc_approx.compiler import clear
from mpc_approx.compiler.graph import Node

# From this many elements on, compiling a kernel pays.
LARGE = 2**15

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs, "sign": np.sign,
    "max": np.maximum, "min": np.minimum, "floor": np.floor, "ceil": np.ceil,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "exp": np.exp, "log": np.log, "log1p": np.log1p, "sqrt": np.sqrt, "tanh": np.tanh, "erf": special.erf,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
}  # fmt: skip
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "reduce_sum": np.sum, "reduce_max": np.max, "reduce_min": np.min, "reduce_and": np.all, "reduce_or": np.any,
}  # fmt: skip


def wide_dtype(dtype: Any) -> Any:
    """SPU keeps every number in the whole ring, so an integer does not wrap at its own width."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float64)
    return np.dtype(np.int64) if jnp.issubdtype(dtype, jnp.integer) else dtype


def widened(x: Any) -> np.ndarray:
    return np.asarray(x, wide_dtype(x.dtype))


def is_large(node: Node) -> bool:
    return max(x.size for x in (node, *node.inputs)) >= LARGE


def apply(node: Node, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """All results of the node's primitive, or of the function that its kernel stands for."""
    return [widened(y) for y in jax.tree.leaves(_results(node, operands))]


def _results(node: Node, operands: Sequence[np.ndarray]) -> Any:
    op, params = node.op, node.params
    if node.kernel:
        return (compiled_exact(node.kernel) if is_large(node) else node.kernel.exact)(*map(jnp.asarray, operands))
    if op in clear.MOVES:
        return clear.move(op, operands[0], params, node.shape)
    if op in _ELEMENTWISE:
        return _ELEMENTWISE[op](*operands)
    if op in _REDUCTIONS and operands[0].size:
        return _REDUCTIONS[op](operands[0], axis=tuple(params["axes"]))
    if op == "convert_element_type":
        return operands[0].astype(wide_dtype(node.dtype))
    if op == "concatenate":
        return np.concatenate(operands, params["dimension"])
    if op == "dot_general":
        return dot_general(operands[0], operands[1], params["dimension_numbers"])
    wide = {name: wide_dtype(value) if isinstance(value, np.dtype) else value for name, value in params.items()}
    return node.primitive.bind(*operands, **wide)


def dot_general(a: np.ndarray, b: np.ndarray, dimensions: Any) -> np.ndarray:
    (a_summed, b_summed), (a_stacked, b_stacked) = dimensions
    if not a_stacked:
        return np.tensordot(a, b, (a_summed, b_summed))
    a_axes, b_axes = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip((*a_summed, *a_stacked), (*b_summed, *b_stacked), strict=True):
        b_axes[j] = i
    free = [axis for axis in (*a_axes, *b_axes) if axis not in (*a_summed, *a_stacked)]
    return np.einsum(a, a_axes, b, b_axes, [*a_stacked, *free], optimize=a.size >= LARGE)


@functools.lru_cache(maxsize=512)
def compiled_exact(kernel: Kernel) -> Callable[..., Any]:
    return jax.jit(kernel.exact)
